"""Which kernels the linear functions take, by the real cost model."""

import pytest
import torch

import flashnorm
from flashnorm.gemm import heuristics
from flashnorm.rowwise.limits import obstacle_for_rows
from flashnorm.runtime import gpu, plan
from flashnorm.verify.adaptive_problems import JointProblem
from flashnorm.verify.block_problems import LayerProblem, MlpProblem
from flashnorm.verify.checks import BLOCK_CHECKS, LINEAR_CHECKS, race_of
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import Forward
from tests.support.linear_problems import LAYER, RMS, each_linear, routed
from tests.support.problems import each, leaves_of
from tests.support.rounding_problems import converted_in
from tests.support.stand_in import B200, H100, kernels_in, on_meta, plans_of, stand_in_gpu

BOTH_FUSED, FORWARD_FUSED, BACKWARD_FUSED = ["gemm", "gemm"], ["gemm", "cublas"], ["cublas", "gemm"]
UNFUSED = ["cublas", "cublas"]


@pytest.mark.parametrize(
    ("call", "routes"),
    [
        (("norm_linear", 16384, 4096, (6144,), RMS), BOTH_FUSED),
        (("norm_linear", 2048, 768, (768,), RMS), UNFUSED),
        (("norm_linear", 8192, 8192, (8192,), RMS), BACKWARD_FUSED),
        (("norm_linear", 65536, 512, (512,) * 5, RMS), ["cublas", "row-wise", "row-wise"]),
        (("norm_linear", 65536, 512, (500,), RMS), UNFUSED),
        (("norm_linear", 65536, 16384, (1024,), RMS), FORWARD_FUSED),
        (("linear_norm", 1024, 1024, (3072,), LAYER), UNFUSED),
        (("linear_norm", 16384, 1024, (8192,), LAYER), FORWARD_FUSED),
        (("linear_norm", 16384, 768, (768,), LAYER), FORWARD_FUSED),
        (("linear_norm", 6594, 448, (832,), LAYER), UNFUSED),
        (("linear_norm", 25344, 864, (384,), RMS), FORWARD_FUSED),
        (("linear_norm", 25344, 856, (384,), RMS), UNFUSED),
        (("linear_norm", 16384, 1024, (16384,), LAYER), UNFUSED),
        (("linear_norm", 16384, 4096, (6144,), LAYER), UNFUSED),
        (("linear_norm_linear", 65536, 256, (256, 256), LAYER), BOTH_FUSED),
        (("linear_norm_linear", 65536, 256, (256, 10), LAYER), FORWARD_FUSED),
        (("linear_norm_linear", 65536, 10, (256, 256), LAYER), BACKWARD_FUSED),
        (("linear_norm_linear", 0, 256, (256, 256), LAYER), UNFUSED),
    ],
)
def test_which_route_a_call_takes(call, routes):
    with stand_in_gpu():
        plans = plans_of(LinearProblem(*call))
    assert [one.route.name for one in plans] == routes
    assert all(bool(one.route.unfused) == (one.route.name == "cublas") for one in plans)


@pytest.mark.parametrize(
    ("rows", "depth", "norm", "has_pass"),
    [(1, 768, LAYER, False), (1, 4096, LAYER, True), (32, 768, LAYER, True), (32, 4096, RMS, False)],
)
def test_a_skinny_kernel_leaves_large_statistics_to_a_pass(rows, depth, norm, has_pass):
    with stand_in_gpu():
        (one,) = plans_of(Forward(LinearProblem("norm_linear", rows, depth, (1024,), norm)))
    assert one.kernels == ["NormForward"] * has_pass + ["SkinnyLinear"]
    assert ("norm" in one.route.unfused) == has_pass


@each_linear
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_plan_knows_the_kernels_of_its_backward(problem, is_fused):
    with stand_in_gpu(), routed(fused=is_fused):
        forward, backward, *_ = plans_of(problem)
        assert forward.backward().program.kernels == backward.program.kernels


@pytest.mark.parametrize("card", [H100, B200, B200._replace(sms=160)], ids=lambda card: card.model)
@each(LINEAR_CHECKS | BLOCK_CHECKS)
def test_verify_reaches_the_fused_kernels(problem, card):
    expected = {
        "norm_linear": {"PreNorm", "NormGradient"},
        "linear_norm": {"PostNorm"},
        "linear_norm_linear": {"PostNorm", "NormGradient"},
        "branches": {"PostNorm", "NormGradient", "GemmSum"},
        "norm_mlp": {"Activation", "ActivationGradient", "GemmSum", "NormGradient"},
        "cross_entropy": {"Exponential"},
        "row-wise": set(),
    }
    with stand_in_gpu(card), flashnorm.backend("fused"):
        taken = set(kernels_in(plans_of(problem)))
    if isinstance(problem, LayerProblem):
        expected["branches"] = {"Activation"} | {
            name
            for name, reason in (
                ("PostNorm", problem.out_norm),
                ("NormGradient", problem.norm),
                ("Linear", problem.rank),
            )
            if reason
        }
    if isinstance(problem, JointProblem):
        expected["branches"] |= {"GemmPlaced"}
    assert taken and taken >= expected[race_of(problem).kernels]


def test_a_joint_block_takes_a_pass_only_for_the_norms_that_open_it():
    with stand_in_gpu():
        forward = plans_of(JointProblem(16, (1024, 1024), 1536, 1536, LAYER))[:2]
    start, rest = [one.kernels for one in forward]
    assert (start, rest) == (["NormForward", "GemmPlaced"] * 2, ["PostNorm", "Activation", "GemmSum"])


def values_converted(plans):
    return sum(view.numel() for view in converted_in(plans))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", [MlpProblem, LayerProblem])
def test_fp32_weights_are_rounded_in_the_forward_alone(kind, transposed):
    problem = kind(300, 64, 72, RMS, transposed=transposed, autocast=True)
    tensors = problem.tensors("cpu")
    with stand_in_gpu(), routed(fused=True), plan.recording() as forward:
        problem.call(flashnorm, tensors | leaves_of(tensors))
    with stand_in_gpu(), routed(fused=True):
        both = plans_of(problem, tensors)
    weights = sum(x.numel() for name, x in tensors.items() if name.endswith("weight") and x.dim() == 2)
    assert values_converted(forward) == weights
    assert values_converted(both) == weights + tensors["x"].numel()  # the stream's gradient, where it enters


@each_linear
def test_results_and_gradients_have_their_shapes(problem):
    tensors = on_meta(problem)
    with stand_in_gpu():
        results = problem.run(flashnorm, tensors)
    for name, result in results.items():
        assert result.shape == tensors[f"{name}_upstream" if name.startswith("out") else name[1:]].shape


@pytest.mark.parametrize("width", [0, 16385])
def test_the_widths_that_no_kernel_takes(width):
    assert "1 to 16384" in obstacle_for_rows(torch.empty(9, 64, device="meta"), width)


@pytest.mark.parametrize("sms", [8, 16, 60, 114, 132])
@pytest.mark.parametrize("card", [H100, B200], ids=["Hopper", "Blackwell"])
def test_the_ctas_that_share_a_row_always_run_together(card, sms):
    card = card._replace(sms=sms)
    for width in range(8, 16385, 8):
        if heuristics.post_norm_wave(512, width, card, is_fp32=False).ctas:
            grid = heuristics.post_norm_grid(heuristics.post_norm_tiling(512, width, card), 10**6, width, sms - 2)
            assert grid.clusters > 0
            assert grid.clusters % grid.columns == 0


def test_a_green_context_gets_teams_that_fit_or_else_cublas(monkeypatch):
    with stand_in_gpu(), routed(fused=True), monkeypatch.context() as green:
        green.setattr(gpu, "available_sms", lambda card: 16)
        narrow, wide = (plans_of(LinearProblem("linear_norm", 16384, 1024, (n,), LAYER))[0] for n in (1024, 8192))
    assert narrow.kernels == ["PostNorm"]
    assert "too wide" in wide.route.unfused["norm"]


@pytest.mark.parametrize(
    ("rows", "width", "is_padded"), [(732, 1771, True), (100, 1771, True), (1, 1771, False), (732, 1776, False)]
)
def test_an_odd_product_is_padded_unless_it_has_very_few_rows(rows, width, is_padded):
    with stand_in_gpu():
        plans = plans_of(LinearProblem("linear_norm", rows, width, (384,), RMS))
    assert any("Resize" in name for name in kernels_in(plans)) == is_padded
