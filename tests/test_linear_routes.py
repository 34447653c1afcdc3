"""Which kernels the linear functions take, and their tracing, as far as they show without a GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import flashnorm
from flashnorm.gemm import plan, route
from flashnorm.runtime import gpu
from flashnorm.verify.checks import LINEAR_CHECKS, RACES, kernels_of
from flashnorm.verify.linear_problems import LinearProblem
from tests.linear_problems import LAYER, RMS, each_linear, routed
from tests.problems import OurOperators, each, leaves_of

ROWWISE = ["norm_rope", "norm_rope_backward"]


@pytest.fixture(autouse=True)
def hopper_on_meta(monkeypatch):
    """Meta tensors run the fake implementations and the autograd formulas."""
    monkeypatch.setattr(gpu, "_properties", lambda index: SimpleNamespace(major=9, minor=0, multi_processor_count=132))
    for module in ("interface", "branches"):
        monkeypatch.setattr(f"flashnorm.gemm.{module}.choose_route", lambda x, obstacle: obstacle() or "fused")


def operators_of(problem):
    tensors = problem.tensors("meta")
    with OurOperators() as recorded:
        results = problem.run(flashnorm, tensors)
    for name, result in results.items():
        assert result.shape == tensors[f"{name}_upstream" if name.startswith("out") else name[1:]].shape
    return [operator.name().partition("::")[2] for operator, _ in recorded.calls]


@pytest.mark.parametrize(
    ("call", "operators"),
    [
        (("norm_linear", 16384, 4096, (6144,), RMS), ["norm_linear", "norm_linear_backward"]),
        (("norm_linear", 2048, 768, (768,), RMS), ROWWISE),
        (("norm_linear", 8192, 8192, (8192,), RMS), ROWWISE),
        (("norm_linear", 65536, 512, (512,) * 4, RMS), ROWWISE),
        (("norm_linear", 65536, 512, (500,), RMS), ROWWISE),
        (("norm_linear", 65536, 16384, (1024,), RMS), ["norm_linear", *ROWWISE]),
        (("linear_norm", 1024, 1024, (3072,), LAYER), ROWWISE),
        (("linear_norm", 16384, 1024, (8192,), LAYER), ["linear_norm", "norm_rope_backward"]),
        (("linear_norm", 16384, 1024, (16384,), LAYER), ROWWISE),
        (("linear_norm", 16384, 4096, (6144,), LAYER), ROWWISE),
        (("linear_norm_linear", 65536, 256, (256, 256), LAYER), ["linear_norm_linear", "norm_linear_backward"]),
        (("linear_norm_linear", 65536, 256, (256, 10), LAYER), ["linear_norm", "norm_rope_backward"]),
        (("linear_norm_linear", 0, 256, (256, 256), LAYER), ROWWISE),
    ],
)
def test_which_kernels_serve_a_call(call, operators):
    assert operators_of(LinearProblem(*call)) == operators


@pytest.mark.parametrize(("major", "multiprocessors"), [(9, 132), (10, 148), (10, 160)])
@each({**LINEAR_CHECKS, **{f"race-{name}": x for name, x in RACES.items() if isinstance(x, LinearProblem)}})
def test_verify_reaches_the_fused_kernels(problem, major, multiprocessors, monkeypatch):
    properties = SimpleNamespace(major=major, minor=0, multi_processor_count=multiprocessors)
    monkeypatch.setattr(gpu, "_properties", lambda index: properties)
    with flashnorm.backend("fused"):
        operators = set(operators_of(problem))
    expected = {"branches": {"linears", "joined_branches", "linear_sum"}, "row-wise": set(ROWWISE)}
    expected["norm_linear"] = {"norm_linear", "norm_linear_backward"}
    assert operators >= expected.get(kernels_of(problem), {problem.function})


@pytest.mark.parametrize("width", [0, 100, 16392])
def test_the_widths_that_no_kernel_takes(width):
    assert "multiple of 8" in route.obstacle(torch.empty(9, 64, device="meta"), width)


@pytest.mark.parametrize("multiprocessors", [16, 60, 114, 132])
def test_the_ctas_that_share_a_row_always_run_together(multiprocessors):
    for width in range(8, 16385, 8):
        tiling, wave = (
            plan.post_norm_tiling(512, width, multiprocessors),
            plan.Wave(*plan.post_norm_wave(512, width, multiprocessors)),
        )
        if wave.ctas:
            clusters, _, columns, _ = plan.post_norm_grid(tiling, 10**6, width, multiprocessors - 2)
            assert clusters > 0
            assert clusters % columns == 0


@each_linear
def test_it_compiles_once_for_any_number_of_rows(problem):
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, rows in enumerate((200_001, 300_000)):
        tensors = replace(problem, rows=rows).tensors("meta")
        leaves = leaves_of(tensors)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            sum(out.sum() for out in compiled(flashnorm, tensors | leaves)).backward()
        assert all(x.grad.shape == x.shape for x in leaves.values())


@each_linear
def test_a_graph_traced_without_gradients_still_has_them(problem):
    tensors = problem.tensors("meta")
    with routed(fused=True), torch.no_grad(), OurOperators() as recorded:
        problem.call(flashnorm, tensors)
    ((operator, arguments),) = recorded.calls
    inputs = [x.detach().requires_grad_() if isinstance(x, torch.Tensor) else x for x in arguments]
    operator(*inputs)[0].sum().backward()
    x = next(x for x in inputs if isinstance(x, torch.Tensor))
    assert x.grad.shape == x.shape
