"""Calls of attention over a cache, and the checks that the reference, the emulator and a GPU share."""

import random
from dataclasses import replace

import torch

import flashnorm
from flashnorm import reference
from flashnorm.verify import accuracy
from flashnorm.verify.cached_problems import CachedProblem
from flashnorm.verify.problems import Problem, RandomBias, RandomNorm, RandomRope, everywhere
from tests.support.problems import AFFINE_LAYER, assert_passed

RMS, CAUSAL = RandomNorm("rms", weight=True), {"causal": True}
QK = {"norms": dict.fromkeys("qk", RMS), "ropes": dict.fromkeys("qk", RandomRope())}
BY_HEAD = AFFINE_LAYER._replace(shape_with_heads=True, fp32=True)

CACHED = {
    "qwen": CachedProblem(4, 128, 1, 1, group=2, lengths=(300, 0, 64), leftpad=(37, 0, 64), **QK),
    "paged-speculative": CachedProblem(
        8, 64, 5, 5, group=4, lengths=(270, 14), page_size=16, options=CAUSAL | {"return_lse": True}, sinks=True, **QK
    ),
    "window-softcap": CachedProblem(
        3,
        96,
        3,
        3,
        dtype=torch.float16,
        lengths=(500, 7),
        page_size=32,
        norms=everywhere(BY_HEAD),
        ropes={"q": RandomRope(32, before_norm=True), "k": RandomRope(48, interleaved=True, fp32=False)},
        options={"window_size": (150, 1), "softcap": 5.0},
    ),
    "chunk": CachedProblem(
        3, 72, 50, 50, group=3, lengths=(130, 3), shuffled=True, options=CAUSAL, norms={"k": BY_HEAD}
    ),
    "no-new-keys": CachedProblem(2, 32, 4, 0, value_dim=64, lengths=(333, 2, 0), options=CAUSAL),
    "silu": CachedProblem(2, 64, 2, 3, lengths=(200,), options={"activation": "silu"} | CAUSAL, **QK),
    "gemma": CachedProblem(2, 256, 1, 1, group=2, lengths=(400,), ropes=dict.fromkeys("qk", RandomRope(picked=True))),
    "passes": CachedProblem(
        4,
        40,
        2,
        2,
        group=2,
        lengths=(70, 5),
        norms=dict.fromkeys("qk", RMS._replace(across_heads=True)),
        ropes=dict.fromkeys("qk", RandomRope(20)),
    ),
    "autocast": CachedProblem(2, 64, 1, 1, lengths=(70, 5), autocast=True, **QK),
    "long-chunk": CachedProblem(2, 64, 70, 70, lengths=(100, 0), leftpad=(9, 0), options=CAUSAL, **QK),
    "odd-pages": CachedProblem(2, 64, 2, 2, lengths=(40, 5), page_size=7, options=CAUSAL),
}
BY_OTHER_KERNELS = ("long-chunk", "odd-pages")
# Of `flashnorm_attn_func`, without gradients
FEW_QUERIES = {
    "one": Problem(8, 64, 1, 300, group=4, norms={"q": RMS}, ropes={"q": RandomRope(batched=True)}),
    "masked": Problem(4, 64, 9, 140, group=4, bias=RandomBias("bk", torch.bool, 0.5), options=CAUSAL),
    "biased": Problem(2, 128, 3, 77, bias=RandomBias(hidden=0.3), options={"return_lse": True, "softmax_scale": -0.1}),
    "more-queries-than-keys": Problem(2, 32, 7, 4, bias=RandomBias("hq", torch.float32), options=CAUSAL),
}
TROUBLES = ("a full cache", "a negative length", "a huge length", "an old page", "a new page", "an entry")


def random_cached_problem(seed, most=300):
    draw = random.Random(seed)
    tokens, batch, group = draw.choice([1, 1, 2, 7, 17, 64]), draw.randint(1, 3), draw.choice([1, 2, 5, 8])
    lengths = tuple(draw.choice([0, 1, 63, 64, 65, draw.randint(0, most)]) for _ in range(batch))
    window = draw.choice([None, None, 0, draw.randint(1, most)]), draw.choice([None, 0, 0, 2])
    layout = draw.choice(
        [{"page_size": 16}, {"page_size": 64}, {"leftpad": tuple(draw.randint(0, x) for x in lengths)}]
    )
    heads = group * draw.randint(1, 2)
    return CachedProblem(
        heads, 64, tokens, tokens, group=group, lengths=lengths, options={"window_size": window}, **layout, **QK
    )


def assert_trouble_stays_in_its_sequence(running, device, trouble):
    """The middle one of three."""
    layout = {"page_size": 16} if "page" in trouble else {"shuffled": trouble == "an entry"}
    problem = replace(CACHED["qwen"], head_dim=64, queries=5, keys=5, lengths=(20, 46, 9), leftpad=None, **layout)
    sound = problem.tensors(device)
    tensors = {name: x.clone() for name, x in sound.items()}
    lengths = {"a full cache": sound["k_cache"].shape[1] - 2, "a negative length": -2, "a huge length": 2**31 - 1}
    if trouble in lengths:
        tensors["cache_seqlens"][1] = lengths[trouble]
    elif trouble == "an entry":
        tensors["cache_batch_idx"][1] = 4
    else:
        tensors["page_table"][1, 1 if trouble == "an old page" else 3] = -1 if trouble == "an old page" else 2**30
    with running():
        results = problem.run(flashnorm, tensors)
    expected = problem.run(reference, tensors)
    assert results["out"].isnan().flatten(1).all(1).tolist() == [False, True, False]
    written = {"a full cache": 12, "an old page": 15, "a new page": 12}.get(trouble, 10)
    assert results["v_cache"].flatten(2).any(2).sum() == written
    torch.testing.assert_close(results, expected, equal_nan=True, rtol=0.05, atol=0.05)


def assert_pages_before_the_window_may_be_gone(running, device):
    problem = replace(CACHED["qwen"], lengths=(100,), leftpad=None, page_size=16, options={"window_size": (30, 0)})
    tensors = problem.tensors(device)
    tensors["page_table"][:, :4] = -1
    with running():
        results = problem.run(flashnorm, tensors)
    assert_passed(accuracy.judge(problem, tensors, results))
