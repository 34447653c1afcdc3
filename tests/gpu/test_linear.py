"""The linear functions: the accuracy rule across shapes and options, and hard inputs."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flashnorm
from flashnorm.runtime import backend as routes
from flashnorm.runtime import cache
from flashnorm.verify import accuracy, timing
from flashnorm.verify.checks import LINEAR_CHECKS
from flashnorm.verify.linear_problems import LinearProblem
from tests.support.block_problems import ODD_WIDTHS, each_padding
from tests.support.linear_problems import (
    LAYER,
    LINEAR_FAMILIES,
    RMS,
    TROUBLES,
    each_linear,
    random_linear_problem,
    routed,
    troubled,
)
from tests.support.problems import AFFINE_LAYER, assert_identical, assert_passed, assert_rule, each, leaves_of


@pytest.fixture
def fused():
    with routed(fused=True):
        yield


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def either_route(request):
    with routed(fused=request.param):
        yield


@each(LINEAR_CHECKS)
def test_what_verify_checks(problem):
    assert_rule(problem)


@each_linear
def test_any_number_of_rows(problem, either_route):
    for rows in (1, 127, 129, 257, 65537):
        assert_rule(replace(problem, rows=rows))


@each_linear
def test_no_rows(problem):
    problem = replace(problem, rows=0)
    tensors = problem.tensors("cuda")
    assert_identical(problem.run(flashnorm, tensors), problem.run(flashnorm.reference, tensors))


@pytest.mark.parametrize("width", [8, 72, 4096, 8184, 8200, 16312, 16384])
def test_narrow_and_wide_rows(width, fused):
    assert_rule(LinearProblem("norm_linear", 1500, width, (64,), AFFINE_LAYER))
    assert_rule(LinearProblem("linear_norm_linear", 1500, 64, (width, 8), AFFINE_LAYER, residual=True))


@pytest.mark.parametrize("seed", range(24))
def test_random_options_and_shapes(seed, fused):
    problem = random_linear_problem(seed)
    assert_rule(problem)
    assert_rule(replace(problem, rows=random.Random(seed).randint(10_000, 40_000)))


def test_weights_too_large_for_l2():
    with routed(fused=True):
        assert_rule(LinearProblem("norm_linear", 5000, 2048, (4096, 1024), RMS))


@pytest.mark.parametrize(("depth", "widths"), [(64, (100,)), (64, (8,) * 5)])
def test_layers_that_only_cublas_takes(depth, widths):
    assert_rule(LinearProblem("norm_linear", 300, depth, widths, RMS, bias=True))


@each(ODD_WIDTHS)
@each_padding
def test_widths_that_are_no_multiple_of_8(problem, padding):
    with padding():
        assert_rule(problem)


def test_a_norm_of_an_odd_width_takes_no_more_memory_than_pytorchs():
    tensors = LinearProblem("norm_linear", 16384, 1020, (1024,), AFFINE_LAYER).tensors("cuda")
    x, weight, gain, bias = leaves = [
        tensors[name].requires_grad_() for name in ("x", "weight0", "norm_weight", "norm_bias")
    ]

    def peak(call):
        torch.autograd.grad(call(), leaves, tensors["out0_upstream"])
        return timing.peak_bytes(lambda: torch.autograd.grad(call(), leaves, tensors["out0_upstream"]))

    plain = peak(lambda: F.linear(F.layer_norm(x, (1020,), gain.to(x), bias.to(x)), weight))
    assert peak(lambda: flashnorm.norm_linear(x, weight, norm=flashnorm.Norm("layer", gain, bias))) < 1.5 * plain


def test_a_norm_that_no_kernel_takes_is_composed(monkeypatch):
    monkeypatch.setattr(routes, "_warned", set())
    problem = LinearProblem("linear_norm", 300, 64, (16392,), RMS)
    with pytest.raises(NotImplementedError, match="1 to 16384"):
        problem.call(flashnorm, problem.tensors("cuda"))
    with flashnorm.backend("auto"), pytest.warns(flashnorm.FallbackWarning):
        assert_rule(problem)


@each_linear
@pytest.mark.parametrize("trouble", TROUBLES)
def test_hard_values(problem, trouble, either_route):
    assert_rule(problem, troubled(problem, trouble, "cuda"))


@each_linear
def test_nan_in_one_row_reaches_no_other(problem, fused):
    tensors = problem.tensors("cuda")
    tensors["x"][[130, -1], 5] = torch.nan
    results = problem.run(flashnorm, tensors)
    for name in ("out0", "dx"):
        assert results[name].isnan().any(1).nonzero().flatten().tolist() == [130, problem.rows - 1]


@pytest.mark.parametrize("function", ["norm_linear", "linear_norm_linear"])
def test_more_than_2_to_the_31_elements(function):
    widths = (512,) * (1 + (function == "linear_norm_linear"))
    problem = LinearProblem(function, 2**22 + 300, 512, widths, LAYER)
    tensors = problem.tensors("cuda")
    tensors["out0_upstream"][:-600] = 0  # so that the last rows alone make the weights' gradients
    results = problem.run(flashnorm, tensors)
    tail, results = ({n: x[-600:] if len(x) == problem.rows else x for n, x in d.items()} for d in (tensors, results))
    assert_passed(accuracy.judge(problem, tail, results))


@each_linear
def test_a_stride_past_2_to_the_31(problem, fused):
    problem = replace(problem, rows=2)
    tensors = problem.tensors("cuda")
    expected, memory = problem.run(flashnorm, tensors), tensors["x"].new_empty(2**31 + 16384)
    for index, name in enumerate({"x", "residual", "out0_upstream"} & tensors.keys()):
        tensors[name] = memory.as_strided(tensors[name].shape, (2**31 + 8, 1), 2048 * index).copy_(tensors[name])
    assert_identical(problem.run(flashnorm, tensors), expected)


@each_linear
def test_slices_of_wider_tensors_are_read_in_place(problem, fused):
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    for name in {"x", "residual", "out0_upstream"} & tensors.keys():
        tensors[name] = torch.nn.functional.pad(tensors[name], (8, 16), value=torch.nan)[:, 8:-16]
    with mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError("a copy")):
        assert_identical(problem.run(flashnorm, tensors), expected)


@each_linear
@pytest.mark.parametrize("layout", ["every other", "off by one"])
def test_inputs_that_need_a_copy(problem, layout, either_route):
    def moved(x):
        memory = x.new_empty(2 * x.numel() + 1)
        return (memory[1::2] if layout == "every other" else memory[1 : x.numel() + 1]).view(x.shape).copy_(x)

    assert_rule(problem, {name: moved(x) for name, x in problem.tensors("cuda").items()})


@each_linear
def test_leading_dimensions_and_the_gradient_of_a_sum(problem, either_route):
    tensors = {n: torch.ones_like(x) if n.endswith("upstream") else x for n, x in problem.tensors("cuda").items()}
    leaves = leaves_of(tensors)
    batched = {name: x.view(3, 100, -1) if name in ("x", "residual") else x for name, x in leaves.items()}
    results = problem.call(flashnorm, batched)
    assert all(out.shape[:2] == (3, 100) for out in results)
    sum(out.sum() for out in results).backward()
    assert_passed(accuracy.judge(problem, tensors, {f"d{name}": x.grad for name, x in leaves.items()}))


@each_linear
def test_inputs_are_unchanged(problem, either_route):
    tensors = problem.tensors("cuda")
    problem.run(flashnorm, tensors)
    assert_identical(tensors, problem.tensors("cuda"))


@each_linear
def test_twenty_runs_agree_to_the_bit_on_a_full_gpu(problem, fused):
    problem = replace(problem, rows=150_000)
    tensors = problem.tensors("cuda")
    first = problem.run(flashnorm, tensors)
    for _ in range(19):
        assert_identical(problem.run(flashnorm, tensors), first)


def test_two_streams_that_both_need_the_whole_gpu(fused):
    problem = replace(LINEAR_FAMILIES["regrouped-affine"], rows=100_000)
    tensors = problem.tensors("cuda")
    expected, results = problem.call(flashnorm, tensors), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(priority=-1)] * 5:
        with torch.cuda.stream(stream):
            results.append(problem.call(flashnorm, tensors))
    torch.cuda.synchronize()
    assert all(torch.equal(result[0], expected[0]) for result in results)


@each_linear
def test_new_rows_and_scalars_compile_nothing(problem, fused):
    problem.run(flashnorm, problem.tensors("cuda"))
    other = replace(problem, rows=9000, norm=problem.norm._replace(eps=0.3, weight_offset=0.5 * problem.norm.weight))
    known = set(cache._loaded)
    assert_rule(other)
    assert set(cache._loaded) == known


def test_a_weight_that_changes_behind_autograds_back(fused):
    problem = LINEAR_FAMILIES["rms-shared"]
    tensors = problem.tensors("cuda")
    problem.call(flashnorm, tensors)
    tensors["weight0"].data.neg_()
    tensors["norm_weight"].data.mul_(2)
    assert_rule(problem, tensors)
