"""Every head size, the LSE, sinks, seqused, positions and split keys: the accuracy rule, and the hard inputs."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem, RandomNorm, RandomRope, everywhere, qk_norm
from tests.gpu import test_hard_inputs as hard
from tests.gpu import test_pytorch as under_pytorch
from tests.support.problems import (
    AFFINE_LAYER,
    CAUSAL,
    KEYS,
    LSE,
    OPTIONS,
    QUERIES,
    SAME_BITS,
    SPLIT_KEYS,
    assert_identical,
    assert_passed,
    assert_rule,
    each,
    leaves_of,
    random_problem_of_any_size,
    with_options,
)

# The sinks' gradient has one value for each head, and the error of only a few is mostly chance.
DENSE = Problem(
    16,
    72,
    200,
    100,
    group=2,
    norms=everywhere(AFFINE_LAYER),
    ropes=dict.fromkeys("qk", RandomRope(64)),
    options=LSE | SAME_BITS,
    sinks=True,
    value_dim=40,
)
PACKED = replace(DENSE, queries=QUERIES, keys=KEYS, tail=7, unused=(0, 0))
ALL = OPTIONS | {f"split-{name}": problem for name, problem in SPLIT_KEYS.items()} | {"dense": DENSE, "packed": PACKED}


def of_head_size(head_dim):
    lengths = ((300, 0, 129), (500, 7, 129)) if head_dim % 16 else (300, 500)
    return Problem(2, head_dim, *lengths, tail=3, norms={"k": RandomNorm("layer", weight=True)}, options=CAUSAL)


def shaped(seed):
    problem, draw = random_problem_of_any_size(seed), random.Random(seed)
    if problem.queries == ():
        queries, keys = ((*(draw.randint(0, 700) for _ in range(5)), 300) for _ in "qk")
    else:
        queries, keys = draw.randint(20, 700), draw.randint(257, 900)
    problem = replace(problem, queries=queries, keys=keys, tail=draw.choice([0, 70]))
    window = draw.choice([None, None, 160]), draw.choice([None, None, 20])
    return with_options(problem, causal=draw.random() < 0.3, window_size=window)


@each(ALL)
def test_the_rule_holds(problem):
    assert_rule(problem)


@pytest.mark.parametrize("head_dim", range(8, 257, 8))
def test_every_head_size(head_dim):
    assert_rule(of_head_size(head_dim))


@pytest.mark.parametrize("seed", range(16))
def test_random_options_and_shapes(seed):
    assert_rule(shaped(seed))


@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (hard.test_lengths_around_a_tile, [1]),
        (hard.test_lengths_around_a_tile, [129]),
        (hard.test_65537_batches_or_rows, [65537, 1]),
        (hard.test_65537_batches_or_rows, [1, 65537]),
        (hard.test_a_stride_past_2_to_the_31, []),
        *[(hard.test_an_empty_dense_batch, [{name: 0}]) for name in ("batch", "queries", "keys")],
        (hard.test_causal_rows_that_see_no_key, []),
        (hard.test_inputs_that_need_a_copy, ["last stride 2"]),
        (hard.test_inputs_that_need_a_copy, ["off by one element"]),
        (hard.test_inputs_are_unchanged, []),
        *[(hard.test_degenerate_values, [x]) for x in ("zero rows", "constant rows", "large mean", "outliers")],
        *[(hard.test_unusual_scales, [x]) for x in (-0.125, 0.0, 30.0)],
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_hard_dense_inputs(test, arguments):
    test(DENSE, *arguments)


@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (hard.test_65537_packed_sequences, []),
        (hard.test_empty_sequences, [(), (), 5]),
        (hard.test_empty_sequences, [(70, 9), (0, 0), 0]),
        (hard.test_empty_sequences, [(0, 200, 70, 0), (50, 0, 9, 0), 130]),
        (hard.test_nan_past_the_last_sequence_reaches_nothing, []),
        (hard.test_nan_in_one_sequence_reaches_no_other, []),
        (hard.test_inputs_that_need_a_copy, ["off by one element"]),
        (hard.test_twenty_runs_agree_to_the_bit, [60]),
        (hard.test_understated_maxima_within_the_kernels_limit_do_no_harm, []),
        (hard.test_nonsense_boundaries_neither_hang_nor_write_outside, [[9, -5, 2**31 - 1, -(2**31), 10**6, 0]]),
        (under_pytorch.test_opcheck, []),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_hard_packed_inputs(test, arguments):
    test(PACKED, *arguments)


def test_nan_in_unused_rows_reaches_nothing():
    problem = replace(PACKED, unused=(9, 20))
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    for names, cu_seqlens, unused in zip(("q upstream", "k v"), problem.packing("cpu"), problem.unused, strict=False):
        for name in names.split():
            for start, end in itertools.pairwise(cu_seqlens):
                tensors[name][max(start, end - unused) : end] = torch.nan
    assert_identical(hard.poisoned_run(problem, tensors), expected)
    assert_passed(accuracy.judge(problem, tensors, expected))


def test_seqused_outside_its_sequence_is_clamped():
    tensors, packing = PACKED.tensors("cuda"), PACKED.packing("cuda")
    huge = torch.full((len(QUERIES),), 2**31 - 1, dtype=torch.int32, device="cuda")
    inputs, keywords = [tensors[name] for name in "qkv"], PACKED.keywords(tensors)

    def attend(**used):
        return flashnorm.flashnorm_attn_varlen_func(*inputs, *packing, **(keywords | used))[0]

    assert torch.equal(attend(seqused_q=huge, seqused_k=huge), attend())
    assert not attend(seqused_q=-huge).any()


@pytest.mark.parametrize("problem", [DENSE, SPLIT_KEYS["one-query"]], ids=["whole", "split"])
def test_sinks_that_take_all_or_nothing(problem):
    tensors = problem.tensors("cuda")
    sinks = torch.tensor([-torch.inf, -1e4, 60, 0], device="cuda").repeat(problem.heads // 4)
    assert_rule(problem, tensors | {"sinks": sinks})


def test_a_position_outside_the_table_gives_nan_in_its_row():
    problem = replace(DENSE, ropes={"q": RandomRope(64, picked=True), "k": RandomRope(64)})
    tensors = problem.tensors("cuda")
    tensors["q_positions"][[3, 7]] = torch.tensor([-1, 2**40], device="cuda")
    assert problem.call(flashnorm, tensors)[0].isnan().any(-1)[0, :, 0].nonzero().flatten().tolist() == [3, 7]


@pytest.mark.parametrize(
    ("batch", "queries", "mask"), [(1, 1, CAUSAL), (3, 1, {}), (1, 16, CAUSAL), (1, 130, {"window_size": (9000, 0)})]
)
def test_a_few_queries_over_many_keys_are_split(batch, queries, mask):
    problem = qk_norm(8, queries, 32771, batch=batch, group=4, options=mask)
    with recording() as plans:
        assert_rule(problem)
    assert "CombineSplits" in plans[0].kernels


@pytest.mark.parametrize("problem", [PACKED, SPLIT_KEYS["one-query"]], ids=["packed", "split"])
def test_compiled_and_captured(problem):
    torch.compiler.reset()
    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    keywords, expected = problem.keywords(tensors), problem.call(flashnorm, tensors)
    function = flashnorm.flashnorm_attn_varlen_func if packing else flashnorm.flashnorm_attn_func
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = function(tensors["q"], tensors["k"], tensors["v"], *packing, **keywords)
    graph.replay()
    assert all(map(torch.equal, captured, expected))
    leaves = leaves_of(tensors)
    out, lse = torch.compile(problem.call, fullgraph=True)(flashnorm, tensors | leaves, packing)
    gradients = torch.autograd.grad([out, lse], [*leaves.values()], [tensors["upstream"], tensors["lse_upstream"]])
    results = {"out": out.detach(), "lse": lse.detach()} | dict(zip((f"d{x}" for x in leaves), gradients, strict=True))
    assert_passed(accuracy.judge(problem, tensors, results))


def test_they_mean_what_they_mean_in_flash_attn():
    from flash_attn.cute import flash_attn_varlen_func  # noqa: PLC0415

    problem = Problem(4, 64, (300, 90), (500, 200), group=2, sinks=True, unused=(0, 70), options=CAUSAL | LSE)
    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    tensors["sinks"] = tensors["sinks"].bfloat16()
    named = dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), packing, strict=True))
    theirs = flash_attn_varlen_func(*(tensors[name] for name in "qkv"), **named, **problem.keywords(tensors))
    torch.testing.assert_close(problem.call(flashnorm, tensors), theirs, rtol=2e-2, atol=2e-3)
