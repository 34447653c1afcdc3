"""Attention in chunks, and around PyTorch's packed kernels, against the reference that holds all scores."""

import contextlib
import functools
import random
import types
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import flashnorm
from flashnorm import reference
from flashnorm.functional.attention import chunks, linear_memory, pytorch_biased, pytorch_packed
from flashnorm.spec import AttentionOptions, Packing
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem, RandomBias, qk_norm
from tests.support.problems import CAUSAL, LSE, leaves_of, random_problem_of_any_size, with_options, with_score_changes

PACKED = qk_norm(2, (70, 0, 9, 30), (40, 5, 0, 50), head_dim=8, group=2, tail=3, sinks=True, options=CAUSAL | LSE)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEWEST_SCORES", 1)
    monkeypatch.setattr(chunks, "MOST_SCORES", 3000)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 8)


def in_fp64(problem):
    return {name: x.double() if x.is_floating_point() else x for name, x in problem.tensors("cpu").items()}


def shaped(seed):
    problem, draw = random_problem_of_any_size(seed, largest=32), random.Random(seed)
    lengths = [tuple(draw.choice([0, 1, 13, 40]) for _ in range(4)) for _ in "qk"]
    queries, keys = lengths if problem.queries == () else (draw.randint(1, 40), draw.randint(0, 40))
    window = draw.choice([None, None, 5]), draw.choice([None, 0, 3])
    return with_options(replace(problem, queries=queries, keys=keys, tail=draw.choice([0, 5])), window_size=window)


@pytest.mark.parametrize("seed", range(30))
def test_chunks_equal_the_reference(seed):
    problem = with_options(shaped(seed), deterministic=seed % 2 == 0)
    tensors = in_fp64(problem)
    torch.testing.assert_close(problem.run(flashnorm, tensors), problem.run(reference, tensors))


@pytest.mark.parametrize("seed", range(30))
def test_chunks_with_a_bias_and_dropout_equal_the_reference(seed):
    problem = with_score_changes(shaped(seed), seed)
    tensors = in_fp64(problem)
    with accuracy.same_masks():
        torch.testing.assert_close(problem.run(flashnorm, tensors), problem.run(reference, tensors))


@pytest.mark.parametrize(
    "bias", [RandomBias("hqk"), RandomBias("bhqk", hidden=0.3), RandomBias("bqk", torch.bool, 0.5)]
)
def test_pytorchs_kernel_with_a_bias_takes_a_few_samples_at_a_time(bias, monkeypatch):
    monkeypatch.setattr(pytorch_biased, "sdpa_kernel", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(chunks, "MOST_SCORES", 500)
    problem = Problem(4, 8, 11, 20, batch=5, group=2, bias=bias, options={"window_size": (12, 3)})
    by_pytorch = functools.partial(
        reference.flashnorm_attn_func, core=lambda q, k, v, options, _: (pytorch_biased.attend(q, k, v, options), None)
    )
    tensors = in_fp64(problem)
    found = problem.run(types.SimpleNamespace(flashnorm_attn_func=by_pytorch), tensors)
    torch.testing.assert_close(found, problem.run(reference, tensors))


def test_nan_stays_in_its_sequence():
    tensors = in_fp64(PACKED)
    tensors["q"][79:] = tensors["upstream"][79:] = tensors["k"][45:] = tensors["v"][45:] = torch.nan
    results = PACKED.run(flashnorm, tensors)
    for name, rows in (("out", range(79, 109)), ("dq", range(79, 109)), ("dk", range(45, 95)), ("dv", range(45, 95))):
        assert results[name].isnan().flatten(1).any(1).nonzero().flatten().tolist() == list(rows)


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.numel = max(self.numel, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_one_long_sequence_among_short_ones_takes_no_tensor_much_larger_than_q():
    problem = Problem(2, 8, (300,) + (4,) * 40, (300,) + (4,) * 40)
    (q, k, v, dout), packing = problem.tensors("cpu").values(), Packing(*problem.packing("cpu"))
    with LargestTensor() as largest:
        chunks.forward(q, k, v, AttentionOptions(), packing, None)
        chunks.backward(q, k, v, AttentionOptions(), packing, None, dout, None, False)
    assert q.numel() <= largest.numel < 2 * q.numel()


def test_one_graph_serves_all_lengths():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(flashnorm.flashnorm_attn_func, fullgraph=True, dynamic=True, backend=counter)
    library = type("Compiled", (), {"flashnorm_attn_func": staticmethod(compiled)})
    for queries, keys in ((31, 45), (77, 19)):
        problem = Problem(4, 8, queries, keys, batch=3, group=2, sinks=True, options=CAUSAL | LSE)
        tensors = in_fp64(problem)
        with torch.compiler.set_stance("fail_on_recompile" if counter.graphs else "default"):
            torch.testing.assert_close(problem.run(library, tensors), problem.run(reference, tensors))
    assert "linear_memory" in counter.graphs[-1].code


def test_second_derivatives_and_batched_gradients():
    tensors = in_fp64(PACKED)
    found = []
    for library in (flashnorm, reference):
        leaves = leaves_of(tensors)
        out, upstreams = PACKED.call(library, tensors | leaves)[0], torch.stack([tensors["upstream"], tensors["q"]])
        batched = torch.autograd.grad(out, leaves["k"], upstreams, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(out, leaves["q"], tensors["upstream"], create_graph=True)
        found.append((batched, torch.autograd.grad(first.square().sum(), list(leaves.values()))))
    torch.testing.assert_close(*found)


def test_dropout_drops_the_same_weights_in_the_backward():
    tensors = in_fp64(problem := Problem(1, 4, 90, 40, batch=1, options={"dropout_p": 0.3}))

    def attend(v):
        torch.manual_seed(0)
        return problem.call(flashnorm, tensors | {"v": v})

    assert torch.autograd.gradcheck(attend, tensors["v"].requires_grad_(), fast_mode=True)
    assert not torch.equal(attend(tensors["v"]), problem.call(flashnorm, tensors))


def _flash_forward(q, k, v, cu_q, cu_k, *_, scale, window_size_left, window_size_right):
    """What PyTorch's kernel does on a GPU."""
    assert q.shape[-1] == k.shape[-1] == v.shape[-1] and q.shape[-1] % 8 == 0
    options = AttentionOptions(scale, window_size=(window_size_left, window_size_right), return_lse=True)
    out, lse = reference.plain_core(q, k, v, options, Packing(cu_q, cu_k, len(q), len(k)))
    return out.masked_fill(~reference.is_owned(len(q), cu_q, None)[:, None, None], torch.nan), lse.nan_to_num(
        neginf=torch.inf
    )


def _flash_backward(dout, q, k, v, out, lse, cu_q, cu_k, *_, scale, window_size_left, window_size_right):
    options, group = AttentionOptions(window_size=(window_size_left, window_size_right)), q.shape[1] // k.shape[1]
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for rows, columns in zip(map(slice, cu_q, cu_q[1:]), map(slice, cu_k, cu_k[1:]), strict=True):
        keys, values = (x[columns].repeat_interleave(group, 1) for x in (k, v))
        weights = (scale * torch.einsum("qhd,khd->hqk", q[rows], keys) - lse[:, rows, None]).exp()
        visible = reference.Queries.of(q[None, rows], k[None, columns]).visible(len(keys), options)
        weights = weights if visible is None else weights.masked_fill(~visible, 0)
        delta = (dout[rows] * out[rows]).sum(-1).T[..., None]
        slopes = scale * weights * (torch.einsum("qhd,khd->hqk", dout[rows], values) - delta)
        dq[rows] = torch.einsum("hqk,khd->qhd", slopes, keys)
        for result, left, right in ((dk, slopes, q), (dv, weights, dout)):
            result[columns] = torch.einsum("hqk,qhd->khd", left, right[rows]).unflatten(1, (-1, group)).sum(2)
    return dq, dk, dv


@pytest.mark.parametrize(("batch", "is_served"), [(65_535, True), (65_536, False)])
def test_pytorchs_kernels_get_no_more_sequences_than_their_grid_takes(batch, is_served, monkeypatch):
    monkeypatch.setattr(pytorch_packed, "is_available", lambda index: True)
    q, boundaries = torch.empty(batch, 1, 1, 8, device="meta"), torch.empty(batch + 1, device="meta")
    assert pytorch_packed.serves(q, q, q, AttentionOptions(), None) == is_served
    assert pytorch_packed.serves(*[q[0]] * 3, AttentionOptions(), Packing(boundaries, boundaries, 1, 1)) == is_served


@pytest.mark.parametrize("seed", range(20))
def test_what_is_arranged_around_pytorchs_kernels(seed, monkeypatch):
    """They need a GPU, so `tests/gpu/test_fallback.py` has the real ones."""
    monkeypatch.setattr(pytorch_packed, "flash_attention", _flash_forward)
    monkeypatch.setattr(pytorch_packed, "flash_attention_backward", _flash_backward)
    monkeypatch.setattr(pytorch_packed, "is_available", lambda index: True)
    monkeypatch.setattr(chunks, "forward", None)
    monkeypatch.setattr(
        "flashnorm.functional.attention.composed.reference_core", lambda *x: linear_memory.core(*x, True)
    )
    problem = with_options(shaped(seed), activation="softmax", softcap=0.0, return_lse=seed % 2 == 0)
    problem = replace(problem, sinks=seed % 3 == 0, keys=problem.keys or 1, tail=2)
    tensors = {name: x.float() if x.is_floating_point() else x for name, x in problem.tensors("cpu").items()}
    results, expected = problem.run(flashnorm, tensors), problem.run(reference, tensors)
    for name, x in expected.items():
        torch.testing.assert_close(
            results[name], x, rtol=1e-3, atol=1e-4 * max(float(x.nan_to_num(0, 0, 0).abs().max()), 10)
        )
