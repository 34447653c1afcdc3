"""Kinds of input that have broken kernel libraries."""

from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.attention.kernels.resident.config import MAX_KEYS
from flashnorm.runtime import cache
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem
from tests.support.problems import (
    FAMILIES,
    assert_identical,
    assert_passed,
    assert_rule,
    each_dense,
    each_family,
    each_packed,
    with_options,
)

ACTIVATIONS = ("q", "k", "v", "upstream")


def poisoned_run(problem, tensors, packing=None):
    with accuracy.poisoned_allocations():
        return problem.run(flashnorm, tensors, packing)


@each_dense
@pytest.mark.parametrize("queries", [1, 127, 129])
def test_lengths_around_a_tile(problem, queries):
    for keys in (1, 127, 128, 129, 255, 256):
        assert_rule(replace(problem, batch=9, queries=queries, keys=keys))


@each_dense
@pytest.mark.parametrize(("batch", "queries"), [(65537, 1), (1, 65537)])
def test_65537_batches_or_rows(problem, batch, queries):
    assert_rule(replace(problem, batch=batch, queries=queries, keys=2 if batch > 1 else 50))


@each_packed
def test_65537_packed_sequences(problem):
    assert_rule(replace(problem, queries=(1, 2, 0) * 21845 + (1, 1), keys=(2,) * 65537))


def test_the_cluster_exchange_holds_under_heavy_traffic():
    """One row for every 64 KiB of keys keeps TMA busy, which holds up reads of a peer's shared memory."""
    problem = replace(FAMILIES["pffn-dense"], batch=65537, queries=1, keys=2)
    tensors = problem.tensors("cuda")
    first = problem.run(flashnorm, tensors)
    for _ in range(30):
        assert_identical(problem.run(flashnorm, tensors), first)


@pytest.mark.parametrize("family", ["pffn-dense", "wide-dense", "streaming-dense"])
def test_more_than_2_to_the_31_elements(family):
    problem = replace(FAMILIES[family], batch=1, queries=4096, keys=64)
    copies = 2**31 // (4096 * problem.heads * problem.head_dim) + 2
    small = problem.tensors("cuda")
    large = small | {name: small[name].repeat(copies, 1, 1, 1) for name in ACTIVATIONS}
    assert large["q"].numel() > 2**31
    results = problem.run(flashnorm, large)
    for entry in (0, copies - 1):
        one = {name: results[name][entry : entry + 1] for name in ("out", "dq", "dk", "dv")}
        assert_passed(accuracy.judge(problem, small, one))


@each_dense
def test_a_stride_past_2_to_the_31(problem):
    tensors, offset = problem.tensors("cuda"), 0
    expected = problem.run(flashnorm, tensors)
    storage = torch.empty(2**31 + 2**24, dtype=problem.dtype, device="cuda")
    for name in ACTIVATIONS:
        x = tensors[name]
        tensors[name] = storage.as_strided(x.shape, (2**31 + 64, *x.stride()[1:]), offset).copy_(x)
        offset += x[0].numel()
    assert_identical(poisoned_run(problem, tensors), expected)


@each_dense
@pytest.mark.parametrize("shape", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_an_empty_dense_batch(problem, shape):
    assert_rule(replace(problem, **shape))


@each_packed
@pytest.mark.parametrize(
    ("queries", "keys", "tail"),
    [((), (), 0), ((), (), 5), ((0, 0), (3, 9), 0), ((70, 9), (0, 0), 0), ((0, 200, 70, 0), (50, 0, 9, 0), 130)],
)
def test_empty_sequences(problem, queries, keys, tail):
    assert_rule(replace(problem, queries=queries, keys=keys, tail=tail))


@each_dense
def test_causal_rows_that_see_no_key(problem):
    assert_rule(with_options(replace(problem, queries=300, keys=20), causal=True))


@each_packed
def test_nan_past_the_last_sequence_reaches_nothing(problem):
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    for name in (*ACTIVATIONS, *(f"{place}_cos" for place in problem.ropes)):
        tensors[name][-problem.tail :] = torch.nan
    results = poisoned_run(problem, tensors)
    assert_identical(results, expected)
    assert not any(results[name][-problem.tail :].any() for name in ("out", "dq", "dk", "dv"))


@each_packed
def test_nan_in_one_sequence_reaches_no_other(problem):
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    cu_q, cu_k = (cu.tolist() for cu in problem.packing("cpu")[:2])
    for name, cu in (("q", cu_q), ("upstream", cu_q), ("k", cu_k), ("v", cu_k)):
        tensors[name][cu[2] : cu[3]] = torch.nan
    results = poisoned_run(problem, tensors)
    for name, cu in (("out", cu_q), ("dq", cu_q), ("dk", cu_k), ("dv", cu_k)):
        assert results[name][cu[2] : cu[3]].isnan().all()
        for others in (slice(cu[2]), slice(cu[3], None)):
            assert torch.equal(results[name][others], expected[name][others]), name


def bytes_allocated_by(step):
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    step()
    return torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before


@each_dense
@pytest.mark.parametrize("layout", ["packed qkv", "heads first", "keys shared by the batch"])
def test_strided_inputs_are_read_in_place(problem, layout):
    problem = replace(problem, queries=100, keys=100)
    tensors = problem.tensors("cuda")
    if layout == "packed qkv":
        inputs = [tensors[name] for name in "qkv"]
        views = dict(zip("qkv", torch.cat(inputs, dim=2).split([x.shape[2] for x in inputs], dim=2), strict=True))
    elif layout == "heads first":
        views = {name: tensors[name].transpose(1, 2).contiguous().transpose(1, 2) for name in ACTIVATIONS}
    else:
        views = {name: tensors[name][:1].expand_as(tensors[name]) for name in "kv"}
    strided, compact = tensors | views, tensors | {name: x.contiguous() for name, x in views.items()}
    assert_identical(poisoned_run(problem, strided), problem.run(flashnorm, compact))
    allocated = [bytes_allocated_by(lambda x=x: problem.run(flashnorm, x)) for x in (strided, compact)]
    assert allocated[0] == allocated[1]


@each_family
@pytest.mark.parametrize("layout", ["last stride 2", "off by one element"])
def test_inputs_that_need_a_copy(problem, layout):
    def awkward(x):
        if layout == "last stride 2":
            return torch.stack([x, x], dim=-1)[..., 0]
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    awkward_packing = (*map(awkward, packing[:2]), *packing[2:])
    results = poisoned_run(problem, {name: awkward(x) for name, x in tensors.items()}, awkward_packing)
    assert_identical(results, problem.run(flashnorm, tensors))


@each_family
def test_the_gradient_of_a_sum(problem):
    tensors = problem.tensors("cuda")
    assert_rule(problem, tensors | {"upstream": tensors["q"].new_ones(()).expand_as(tensors["q"])})


@each_family
def test_inputs_are_unchanged(problem):
    tensors = problem.tensors("cuda")
    problem.run(flashnorm, tensors)
    assert_identical(tensors, problem.tensors("cuda"))


@each_family
@pytest.mark.parametrize("trouble", ["zero rows", "constant rows", "large mean", "zero weights", "outliers"])
def test_degenerate_values(problem, trouble):
    tensors = problem.tensors("cuda")
    for name in problem.norms.keys() - {"out"}:
        x = tensors[name]
        if trouble in ("zero rows", "constant rows"):
            x[..., ::3, :, :] = 0 if trouble == "zero rows" else 100
        elif trouble == "large mean":
            x += 100
        elif trouble == "outliers":
            x[..., ::5, 0, 0] = 1e4
    if trouble == "zero weights":
        for name in problem.norms:
            tensors[f"{name}_weight"][..., ::2] = 0
    assert_rule(problem, tensors)


@pytest.mark.parametrize("keys", [100, 700])
def test_huge_scores_without_a_norm(keys):
    problem = Problem(2, 128, 200, keys)
    tensors = problem.tensors("cuda")
    tensors["q"][:, ::5, :, 0] = 1e4
    tensors["k"][:, ::7, :, 0] = 1e4
    assert_rule(problem, tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("slope", [0.004, 0.03, -0.03])
def test_scores_that_keep_rising_or_falling(dtype, slope):
    """Softmax moves its peak only now and then."""
    problem = Problem(2, 128, 200, 1500, dtype=dtype)
    tensors = problem.tensors("cuda")
    tensors["q"][..., 0] = 128**0.5
    tensors["k"][..., 0] = slope * torch.arange(1500, device="cuda")[:, None]
    assert_rule(problem, tensors)


@each_dense
@pytest.mark.parametrize("scale", [-0.125, 0.0, 30.0])
def test_unusual_scales(problem, scale):
    tensors = problem.tensors("cuda")
    # At this scale, a GDPA row whose only key has a score near 0 would decide both sides of the rule.
    right = 120 if scale == 30 and "activation" in problem.options else 20
    assert_rule(with_options(problem, softmax_scale=scale, window_size=(150, right)), tensors)


@each_packed
def test_an_eps_of_zero(problem):
    norms = {place: norm._replace(eps=0.0) for place, norm in problem.norms.items()}
    assert_rule(replace(problem, norms=norms))


@each_family
def test_new_lengths_and_scalars_compile_nothing(problem):
    dense = isinstance(problem.queries, int)
    for queries in (9, 3000):  # K and V on load, and in a pass of their own
        assert_rule(replace(problem, queries=queries if dense else (queries,) * len(problem.keys)))
    short = (20, 30) if dense else ((20,) * 200, (30,) * 200)  # for the short kernels
    assert_rule(replace(problem, batch=200, queries=short[0], keys=short[1]))
    compiled = set(cache._loaded)
    for queries, keys, batch in ((5000, 128, 1), (17, 9, 300)):
        lengths = (queries, keys) if dense else ((queries,) * batch, (keys,) * batch)
        norms = {place: norm._replace(eps=1e-3, weight_offset=1.0) for place, norm in problem.norms.items()}
        changed = replace(problem, batch=batch, queries=lengths[0], keys=lengths[1], norms=norms)
        assert_rule(with_options(changed, softmax_scale=0.11, window_size=(90, 4)))
    assert set(cache._loaded) == compiled


@each_packed
@pytest.mark.parametrize("repeats", [1, 60])
def test_twenty_runs_agree_to_the_bit(problem, repeats):
    problem = replace(problem, queries=(*problem.queries, 3000) * repeats, keys=(*problem.keys, 99) * repeats)
    problem = with_options(problem, deterministic=True)
    tensors = problem.tensors("cuda")
    first = problem.run(flashnorm, tensors)
    for _ in range(19):
        assert_identical(problem.run(flashnorm, tensors), first)


@each_packed
def test_understated_maxima_within_the_kernels_limit_do_no_harm(problem):
    tensors = problem.tensors("cuda")
    results = poisoned_run(problem, tensors, (*problem.packing("cuda")[:2], 1, 1))
    assert_passed(accuracy.judge(problem, tensors, results))


@each_packed
def test_more_keys_than_stated_give_the_right_result_or_nan(problem):
    problem = replace(problem, queries=(50, 60, 70), keys=(30, 300, 40))
    tensors = problem.tensors("cuda")
    results = poisoned_run(problem, tensors, (*problem.packing("cuda")[:2], 70, 128))
    if problem.head_dim not in MAX_KEYS:
        assert_passed(accuracy.judge(problem, tensors, results))
        return
    for name in ("out", "dq"):
        assert results[name][50:110].isnan().all()
        assert results[name][:50].isfinite().all()
        assert results[name][110:].isfinite().all()


@each_packed
@pytest.mark.parametrize("boundaries", [[0, 500, 100, 400, 3, 650], [9, -5, 2**31 - 1, -(2**31), 10**6, 0]], ids=str)
def test_nonsense_boundaries_neither_hang_nor_write_outside(problem, boundaries):
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device="cuda")
    problem.run(flashnorm, tensors, (cu_seqlens, cu_seqlens, 300, 128))
    assert_identical(problem.run(flashnorm, tensors), expected)


@each_packed
def test_boundaries_on_the_cpu_are_refused(problem):
    with pytest.raises(ValueError, match="cu_seqlens_q must be on q's device"):
        problem.call(flashnorm, problem.tensors("cuda"), problem.packing("cpu"))
