"""Tests draw on a few families of problems, because each new set of options costs a compile."""

import random
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flashnorm
from flashnorm import reference
from flashnorm.verify import accuracy
from flashnorm.verify.problems import (
    NormRopeProblem,
    Problem,
    RandomBias,
    RandomNorm,
    RandomRope,
    everywhere,
    is_differentiable,
    pffn,
    qk_norm,
)

QUERIES, KEYS = (200, 1, 129, 64, 300), (128, 5, 127, 40, 77)
AFFINE_LAYER = RandomNorm("layer", weight=True, bias=True, fp32=True)
DROPOUT = {"dropout_p": 0.2}
RESIDUALS = {"inner_residual": True, "outer_residual": True}
SAME_BITS = {"deterministic": True}

_DENSE = {
    "pffn": pffn(4, 200, 100, affine=True),
    "softmax": Problem(4, 64, 200, 100, group=2, norms=everywhere(AFFINE_LAYER)),
    "wide": Problem(10, 64, 200, 100, norms=everywhere(AFFINE_LAYER._replace(across_heads=True)), options=RESIDUALS),
    "rope": qk_norm(4, 200, 100, group=2, options=SAME_BITS),
    # At these head sizes, every length takes the streaming kernels.
    "streaming": qk_norm(4, 400, 300, head_dim=96, group=2, options=SAME_BITS),
    "streaming-gdpa": Problem(
        2,
        256,
        200,
        100,
        norms=everywhere(AFFINE_LAYER),
        ropes=dict.fromkeys("qk", RandomRope(64, interleaved=True, before_norm=True)),
        options={"activation": "silu", **RESIDUALS, **SAME_BITS},
    ),
}
_PACKED = {name: replace(problem, queries=QUERIES, keys=KEYS, tail=7) for name, problem in _DENSE.items()}
FAMILIES = {f"{name}-dense": p for name, p in _DENSE.items()} | {f"{name}-packed": p for name, p in _PACKED.items()}

_WEIGHTED = RandomNorm("rms", weight=True)
_BY_HEAD, LSE, CAUSAL = AFFINE_LAYER._replace(shape_with_heads=True), {"return_lse": True}, {"causal": True}
_PER_CHANNEL = {"q": RandomRope(per_channel=True), "k": RandomRope(32, True, fp32=False, per_channel=True)}
# What only the streaming kernels have, small enough to emulate
OPTIONS = {
    "sinks-lse-seqused": qk_norm(
        2, (150, 0, 40), (140, 30, 0), head_dim=64, group=2, tail=3, sinks=True, unused=(7, 9), options=CAUSAL | LSE
    ),
    "72": Problem(2, 72, (150, 20), (140, 30), tail=2, norms=everywhere(_BY_HEAD), options=RESIDUALS),
    "24-gdpa": Problem(2, 24, 100, 140, batch=1, norms=everywhere(AFFINE_LAYER), options={"activation": "silu"}),
    "200-96": Problem(1, 200, 110, 140, batch=1, value_dim=96, norms=everywhere(AFFINE_LAYER)),
    "256-64": qk_norm(1, (110, 9), (140, 30), head_dim=256, value_dim=64, options=CAUSAL),
    "192-128": Problem(1, 192, (100, 9), (140, 30), value_dim=128, norms=everywhere(AFFINE_LAYER), options=CAUSAL),
    "72-bare": Problem(1, 72, 250, 200, batch=1, options=CAUSAL),
    "72-small-tiles": Problem(2, 72, 106, 137, batch=1, options=CAUSAL),
    "96-small-tiles": Problem(2, 96, (60, 9), (140, 30), tail=2, norms=everywhere(_BY_HEAD)),
    "72-packed-bare": Problem(2, 72, (200, 9, 0), (100, 130, 7), tail=3, options=CAUSAL),
    "192-128-bare": Problem(2, 192, (100, 9), (140, 30), group=2, value_dim=128, options=CAUSAL),
    "160-rope": Problem(1, 160, 100, 140, batch=1, ropes={"k": RandomRope(64)}),
    "192-bare": Problem(1, 192, 100, 140, batch=1),
    "152": Problem(1, 152, (100, 9), (140, 30), options=CAUSAL),
    "40-104": Problem(1, 40, 100, 140, batch=1, value_dim=104, ropes=dict.fromkeys("qk", RandomRope(32, picked=True))),
    "per-channel": Problem(2, 64, 100, 300, batch=1, norms=dict.fromkeys("qk", _WEIGHTED), ropes=_PER_CHANNEL),
    "per-channel-resident": Problem(
        2, 128, (100, 9), (70, 30), ropes=dict(zip("kq", _PER_CHANNEL.values(), strict=True))
    ),
    "48-8": Problem(1, 48, 150, 140, batch=1, value_dim=8),
}
SPLIT_KEYS = {
    "one-query": qk_norm(4, 1, 2100, batch=1, head_dim=64, group=4, sinks=True, options=LSE),
    "packed": Problem(
        1,
        72,
        (3, 0, 9),
        (2100, 30, 0),
        tail=2,
        unused=(1, 5),
        norms=everywhere(_WEIGHTED),
        options={"outer_residual": True, "softcap": 3.0, **LSE},
    ),
}
NORM_ROPE = {
    name: NormRopeProblem(*shape, 0, dtype=dtype, norms={"q": norm} if norm else {}, ropes={"q": rope} if rope else {})
    for name, shape, dtype, norm, rope in [
        ("qwen", (8, 128, 37), torch.bfloat16, _WEIGHTED, RandomRope()),
        ("gemma", (3, 256, (21,)), torch.bfloat16, _WEIGHTED._replace(weight_offset=1.0), RandomRope(fp32=False)),
        ("wan", (40, 128, 3), torch.bfloat16, _WEIGHTED._replace(across_heads=True), RandomRope(interleaved=True)),
        ("wide", (5, 96, (9,)), torch.float16, AFFINE_LAYER._replace(across_heads=True), RandomRope(24, False, True)),
        (
            "odd",
            (3, 40, 9),
            torch.float16,
            AFFINE_LAYER._replace(shape_with_heads=True),
            RandomRope(10, batched=True, fp32=False),
        ),
        ("rope-alone", (3, 80, 9), torch.bfloat16, None, RandomRope(20, interleaved=True)),
        ("per-channel", (3, 40, 9), torch.bfloat16, _WEIGHTED, RandomRope(12, per_channel=True)),
        ("flux", (3, 128, 9), torch.bfloat16, _WEIGHTED, RandomRope(interleaved=True, per_channel=True)),
        ("wide-heads", (2, 1064, 5), torch.bfloat16, AFFINE_LAYER, RandomRope(64)),
        ("head-100", (3, 100, 9), torch.bfloat16, _WEIGHTED, RandomRope(20, interleaved=True)),
        ("head-35", (3, 35, 9), torch.float16, AFFINE_LAYER._replace(across_heads=True), None),
        ("head-36", (3, 36, 150), torch.bfloat16, AFFINE_LAYER, None),
        ("head-8", (3, 8, 150), torch.bfloat16, _WEIGHTED, None),
        ("norm-alone", (1, 1024, 9), torch.bfloat16, AFFINE_LAYER, None),
    ]
}


class Compiled:
    """flashnorm's functions under torch.compile, as a problem's library."""

    def __getattr__(self, name):
        return torch.compile(getattr(flashnorm, name), fullgraph=True)


def each(problems):
    return pytest.mark.parametrize("problem", problems.values(), ids=problems.keys())


each_dense, each_packed, each_family = each(_DENSE), each(_PACKED), each(FAMILIES)


def with_options(problem, **options):
    return replace(problem, options={**problem.options, **options})


def random_problem(seed, streaming=False):
    draw = random.Random(seed)
    head_dim = draw.choice([64, 96, 128, 128, 256] if streaming else [64, 128])
    key_heads, group = draw.choice([1, 2, 3, 5]), draw.choice([1, 1, 2, 4])

    def coin(chance=0.5):
        return draw.random() < chance

    def norm():
        weight = coin(0.7)
        offset = draw.choice([0.0, 1.0]) if weight else 0.0
        eps = draw.choice([1e-6, 1e-5, 0.1])
        return RandomNorm(draw.choice(["rms", "layer"]), coin(0.4), weight, coin(), coin(), coin(), eps, offset)

    problem = Problem(
        key_heads * group,
        head_dim,
        *(((), ()) if coin() else (0, 0)),
        group=group,
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        norms={place: norm() for place in ("q", "k", "v", "out") if coin(0.6)},
        options={
            "activation": "softmax" if coin() else draw.choice(list(reference.ACTIVATIONS)),
            "softcap": draw.choice([0.0, 0.0, 4.0]),
            "inner_residual": coin(),
            "outer_residual": coin(),
        },
    )

    def rope():
        channels = draw.choice([None, None, 32, 64, 20])
        return RandomRope(channels, coin(), coin(0.3), problem.queries == 0 and coin(), coin())

    norms = dict(problem.norms)
    if "out" in norms and problem.options["activation"] != "softmax" and not problem.options["inner_residual"]:
        # A row with one key can be all but 0. With a small eps, it alone would decide both sides of the rule.
        norms["out"] = norms["out"]._replace(eps=0.1)
    return replace(problem, norms=norms, ropes={place: rope() for place in "qk" if coin(0.6 if streaming else 0.3)})


def random_problem_of_any_size(seed, largest=256):
    """With any head sizes, and the options that only the streaming kernels have. It has no lengths yet."""
    problem, draw = random_problem(seed, streaming=True), random.Random(f"sizes {seed}")
    head_dim, options = draw.randrange(16, largest + 1, 8), problem.options
    has_residual, is_softmax = (
        options["inner_residual"] or options["outer_residual"],
        options["activation"] == "softmax",
    )
    ropes = {
        place: rope._replace(channels=min(rope.channels or head_dim, head_dim), picked=draw.random() < 0.5)
        for place, rope in problem.ropes.items()
    }
    return replace(
        with_options(problem, return_lse=is_softmax and draw.random() < 0.5),
        head_dim=head_dim,
        value_dim=None if has_residual else draw.randrange(16, largest + 1, 8),
        ropes=ropes,
        sinks=is_softmax and draw.random() < 0.5,
        unused=tuple(draw.choice([None, 0, 11]) for _ in "qk") if problem.queries == () else (None, None),
    )


def leaves_of(tensors):
    return {name: x.detach().requires_grad_() for name, x in tensors.items() if is_differentiable(name)}


def assert_passed(verdicts):
    assert all(verdict.passed for verdict in verdicts), "\n" + "\n".join(map(str, verdicts))


def assert_rule(problem, tensors=None):
    assert_passed(accuracy.check(problem, problem.tensors("cuda") if tensors is None else tensors))


def assert_identical(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert torch.equal(result, expected[name]), name


class OurOperators(TorchDispatchMode):
    """Records each call as (operator, arguments)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "flashnorm":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def assert_opcheck(problem, device="cuda"):
    """Of a training step's operators. `opcheck` would differentiate what a forward only keeps, which is refused."""
    with OurOperators() as recorded:
        problem.run(flashnorm, problem.tensors(device))
    assert {"backward" in operator.name() for operator, _ in recorded.calls} == {False, True}
    for operator, (tensors, *rest) in recorded.calls:
        with accuracy.poisoned_allocations():  # so that the padding in the saved bytes is equal too
            outcomes = torch.library.opcheck(operator, ([x.detach() for x in tensors], *rest))
        assert set(outcomes.values()) == {"SUCCESS"}


def with_offset_keys_and_values(problem, device, seed=0):
    """The output is then far larger than what it varies by, and dq multiplies its error by the keys' mean."""
    tensors = problem.tensors(device, seed)
    return tensors | {"k": tensors["k"] + 8, "v": tensors["v"] + 20}


def assert_an_empty_rows_lse_gradient_reaches_nothing(run, device):
    """Merging partial results by their LSEs gives NaN there."""
    problem = Problem(2, 64, (50, 9), (40, 0), options={"return_lse": True, "deterministic": True})
    tensors = problem.tensors(device)
    expected = run(problem, tensors)
    spoiled = tensors["lse_upstream"].masked_fill(expected["lse"] == -torch.inf, torch.nan)
    assert spoiled.isnan().any()
    assert_identical(run(problem, tensors | {"lse_upstream": spoiled}), expected)


def with_score_changes(problem, seed):
    """With at least one of dropout, a bias and ALiBi."""
    draw = random.Random(seed)
    chosen = draw.choice(["d", "b", "b", "a", "db", "db", "da", "ba", "dba"])
    if "b" in chosen:
        axes = draw.choice(["bhqk", "hqk", "hqk", "bqk", "qk", "bk", "hq", "k"])
        dtype = draw.choice([None, None, torch.float32, torch.bool])
        hidden = draw.choice([0.2, 0.5] if dtype is torch.bool else [0.0, 0.0, 0.3])
        # Softmax does not change with a bias that all keys share, so its gradient would be only rounding.
        is_idle = "k" not in axes and problem.options.get("activation", "softmax") == "softmax" and not problem.sinks
        bias = RandomBias(axes + "k" * (is_idle and dtype is not torch.bool), dtype, hidden, draw.choice([1, 1, 150]))
        problem = replace(problem, bias=bias)
    problem = replace(problem, alibi=draw.choice(["h", "bh"]) if "a" in chosen else "")
    return with_options(problem, dropout_p=draw.choice([0.1, 0.4])) if "d" in chosen else problem
