"""Attention with dropout, a bias or ALiBi, small enough for the emulator."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashnorm
from flashnorm.attention import families
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem, RandomBias, RandomNorm, everywhere, pffn, qk_norm
from tests.support.problems import (
    AFFINE_LAYER,
    CAUSAL,
    DROPOUT,
    LSE,
    RESIDUALS,
    assert_identical,
    assert_passed,
    with_options,
)

_RMS, _FP16, _SILU = RandomNorm("rms", weight=True), torch.float16, {"activation": "silu"}
_MASK, _BLOCKS = RandomBias("bqk", torch.bool, 0.4), RandomBias("bhqk", torch.bool, 0.5, block=128)

RESIDENT = {
    "dropout": Problem(2, 64, (140, 0, 9), (150, 5, 20), tail=3, options=DROPOUT),
    "dropout-residuals": Problem(2, 128, 70, 90, group=2, norms=everywhere(_RMS), options=DROPOUT | RESIDUALS),
    "dropout-pffn": with_options(pffn(2, 70, 40, affine=True, batch=1), **DROPOUT),
    "mask-alibi": Problem(2, 64, (70, 30), (150, 20), bias=_MASK, alibi="bh", options={"softcap": 3.0} | DROPOUT),
    "mask-silu": Problem(1, 128, 40, 50, dtype=_FP16, bias=_MASK, options=_SILU),
}
STREAMING = {
    "dropout": Problem(2, 64, 200, 300, batch=1, options=DROPOUT | {"window_size": (70, 30)}),
    "t5": Problem(2, 64, (150, 0, 20), (140, 9, 33), tail=3, bias=RandomBias(), options=DROPOUT),
    "dropout-llm": qk_norm(2, (150, 20), (150, 20), group=2, sinks=True, options=CAUSAL | DROPOUT | LSE),
    "dropout-256": Problem(1, 256, 70, 100, batch=1, options=DROPOUT),
    "dropout-capped": Problem(1, 96, 70, 100, batch=1, dtype=_FP16, options=DROPOUT | {"softcap": 2.0}),
    "dropout-split": Problem(2, 64, 1, 2100, batch=1, group=2, options=DROPOUT),
    "blocks": Problem(2, 64, 300, 400, batch=1, group=2, bias=_BLOCKS),
    "blocks-packed": qk_norm(2, (290, 140), (300, 400), bias=_BLOCKS._replace(axes="qk"), options=CAUSAL),
    "blocks-split": Problem(1, 64, 3, 2100, batch=1, bias=RandomBias("qk", hidden=0.5, block=256)),
    "padding": Problem(1, 64, 150, 400, bias=RandomBias("bk", hidden=0.4, block=130)),
    "queries": Problem(1, 64, 150, 140, bias=RandomBias("q", hidden=0.3), options=_SILU),
    "hstu": Problem(2, 32, (150, 9), (150, 9), bias=RandomBias("bqk"), options=_SILU | CAUSAL | DROPOUT),
    "swin": Problem(3, 32, 49, 49, batch=5, bias=RandomBias(dtype=torch.float32)),
    "own-bias": Problem(2, 72, 70, 131, norms=everywhere(_RMS), bias=RandomBias("bhqk"), options={"softcap": 2.0}),
    "bias-256": Problem(1, 256, 70, 100, bias=RandomBias(), sinks=True, options=LSE),
    "alibi": Problem(2, 128, 100, 300, batch=1, alibi="h", options=CAUSAL),
    "alibi-gelu": Problem(1, 64, (70, 30), (260, 20), alibi="bh", options={"activation": "gelu", "softcap": 2.0}),
}
# Each head hides tiles of its own, and one CTA takes several heads.
GROUPED = replace(STREAMING["blocks"], heads=4, group=4, norms={"k": _RMS})
# These are too few for the plan, which `with_few_sequences` overrules.
SHORT = {
    "swin": STREAMING["swin"],
    "plain": Problem(4, 64, 64, 64, batch=3, group=2, options=CAUSAL),
    "t5": Problem(2, 40, 17, 30, batch=7, bias=RandomBias(), options=DROPOUT),
    "capped": Problem(3, 8, 60, 7, dtype=_FP16, bias=RandomBias("bk"), alibi="h", options={"softcap": 2.0} | DROPOUT),
    "own-bias": Problem(
        2, 16, 40, 9, bias=RandomBias("bhqk", hidden=0.3), options={"window_size": (5, 2), "softcap": 2.0}
    ),
    "hstu": Problem(2, 32, 33, 33, batch=3, bias=RandomBias("bqk"), options=_SILU | CAUSAL | DROPOUT),
    "mask": Problem(1, 24, 5, 64, bias=_MASK, options={"softmax_scale": -0.3}),
    "tiny": Problem(4, 256, 3, 16, group=2, bias=RandomBias(), options=DROPOUT),
    "qk-norm": qk_norm(2, 20, 20, options=CAUSAL),
    "all-norms": Problem(2, 40, 15, 9, norms=everywhere(AFFINE_LAYER), options={"outer_residual": True} | DROPOUT),
    "residual": Problem(1, 96, 50, 50, options={"outer_residual": True} | _SILU),
}
PACKED_SHORT = {
    "packed": Problem(4, 64, (5, 0, 64, 17, 3), (40, 9, 33, 0, 3), tail=4, group=2, options=CAUSAL),
    "padded": Problem(2, 40, (30, 30, 2), (30, 30, 2), unused=(7, 13), alibi="bh", options=DROPOUT),
    "packed-norms": qk_norm(1, (3, 16, 1), (3, 16, 1), head_dim=256, tail=2, options={"window_size": (4, 2)}),
    "packed-silu": Problem(2, 32, (20, 7), (9, 31), dtype=_FP16, unused=(3, None), options=_SILU | DROPOUT),
}


def understated(problem, tiles):
    """Its first sequence is about so many tiles longer than `max_seqlen` says. Empty ones keep the mean down."""
    packing, more = problem.packing("cpu"), max(problem.packing("cpu")[2:]) * tiles
    sides = [(x[0] + more + extra, *x[1:], *[0] * 2 * tiles) for x, extra in ((problem.queries, 0), (problem.keys, 9))]
    return replace(problem, queries=sides[0], keys=sides[1]), packing[2:]


def with_few_sequences():
    return mock.patch.object(families, "FEWEST_SHORT_ITEMS", 1)


# Hard inputs. `run` takes a problem, its tensors and any packing, and gives flashnorm's results under the fixed seed.

_T5, _BLOCKED = STREAMING["t5"], STREAMING["blocks"]
_DENSE = Problem(1, 64, 40, 300, bias=RandomBias("bqk", torch.float32))


def _assert_rule(run, problem, tensors):
    assert_passed(accuracy.judge(problem, tensors, run(problem, tensors)))


def the_lowest_number_is_an_ordinary_bias(run, device):
    """As in transformers' masks, where padding sees the mean of all values."""
    for problem in (_DENSE, replace(_DENSE, sinks=True, options=LSE)):
        tensors = problem.tensors(device)
        bias = tensors["attn_bias"]
        bias[0, :, :9] = bias[1, :, :, :140] = torch.finfo(torch.float32).min
        results = run(problem, tensors)
        assert_passed(accuracy.judge(problem, tensors, results))
        expected = 0 * tensors["v"][0, 0] if problem.sinks else tensors["v"][0].mean(0)
        torch.testing.assert_close(results["out"][0, 0], expected, atol=2e-3, rtol=1e-2)


def a_query_that_sees_nothing_gives_zero(run, device):
    tensors = _DENSE.tensors(device)
    tensors["attn_bias"][0] = tensors["attn_bias"][1, :, 7] = -torch.inf
    results = run(_DENSE, tensors)
    assert_passed(accuracy.judge(_DENSE, tensors, results))
    assert not (results["out"][0].any() or results["out"][1, 7].any() or results["dattn_bias"][0].any())


def any_strides_will_do(run, device):
    tensors = _DENSE.tensors(device)
    bias = tensors["attn_bias"]
    for other in (bias.mT.contiguous().mT, bias[:1, :, :1].expand_as(bias), bias[0, 0], bias[0, 0, 0]):
        _assert_rule(run, _DENSE, tensors | {"attn_bias": other})


def nan_outside_a_sequence_reaches_nothing(run, device):
    problem = replace(_T5, bias=RandomBias("bhqk"))
    tensors = problem.tensors(device)
    expected = run(problem, tensors)
    for sequence, (queries, keys) in enumerate(zip(problem.queries, problem.keys, strict=True)):
        tensors["attn_bias"][sequence, :, queries:] = tensors["attn_bias"][sequence, :, :, keys:] = torch.nan
    for name in ("q", "k", "v", "upstream"):
        tensors[name][-problem.tail :] = torch.nan
    assert_identical(run(problem, tensors), expected)


def hidden_blocks_are_not_read(run, device):
    tensors = _BLOCKED.tensors(device)
    tensors["attn_mask"][..., :128], tensors["attn_mask"][..., 128:256] = True, False
    expected = run(_BLOCKED, tensors)
    tensors["v"][:, 128:256] = torch.nan
    assert_identical(run(_BLOCKED, tensors), expected)


def a_maximum_may_be_overstated_and_is_loud_if_understated(run, device):
    tensors, (cu_q, cu_k, queries, keys) = _T5.tensors(device), _T5.packing(device)
    expected, roomy = run(_T5, tensors), torch.nn.functional.pad(tensors["attn_bias"], (0, 200, 0, 100), value=1.0)
    results = run(_T5, tensors | {"attn_bias": roomy}, (cu_q, cu_k, queries + 100, keys + 200))
    gradient = torch.nn.functional.pad(expected["dattn_bias"], (0, 200, 0, 100))
    assert_identical(results, expected | {"dattn_bias": gradient})
    results = run(_T5, tensors | {"attn_bias": tensors["attn_bias"][..., :99]}, (cu_q, cu_k, queries, 99))
    assert results["out"][:queries].isnan().all()


def no_keys_and_no_queries(run, device):
    for problem in (replace(_DENSE, keys=0), replace(_DENSE, queries=0)):
        assert not any(x.any() for x in run(problem, problem.tensors(device)).values())


def a_rate_of_one_drops_all(run, device):
    problem = with_options(RESIDENT["dropout"], dropout_p=1.0)
    assert not any(x.any() for x in run(problem, problem.tensors(device)).values())


each_hard_input = pytest.mark.parametrize(
    "hard_input",
    [
        the_lowest_number_is_an_ordinary_bias,
        a_query_that_sees_nothing_gives_zero,
        any_strides_will_do,
        nan_outside_a_sequence_reaches_nothing,
        hidden_blocks_are_not_read,
        a_maximum_may_be_overstated_and_is_loud_if_understated,
        no_keys_and_no_queries,
        a_rate_of_one_drops_all,
    ],
)


def assert_dropout_follows_the_default_generator(device):
    """The first call is rehearsed, and the others are replayed."""
    problem = replace(RESIDENT["dropout"], heads=1, queries=(20,), keys=(20,))
    tensors = problem.tensors(device)

    def step(wrap=lambda call, q: call(q), seed=0):
        if seed is not None:
            torch.manual_seed(seed)
        q = tensors["q"].detach().requires_grad_()
        out = wrap(lambda q: problem.call(flashnorm, tensors | {"q": q}), q)
        out.backward(tensors["upstream"])
        return {"out": out.detach(), "dq": q.grad}

    first = step()
    assert not torch.equal(step(seed=None)["out"], first["out"])
    assert_identical(step(), first)
    for reentrant in (False, True):
        assert_identical(step(lambda call, q, reentrant=reentrant: checkpoint(call, q, use_reentrant=reentrant)), first)
