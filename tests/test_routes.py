"""The backend switch, the composed route, and tracing, as far as they show without a GPU."""

import subprocess
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import flashnorm
from flashnorm import reference
from flashnorm.attention import composed, route
from flashnorm.runtime import gpu, routes
from flashnorm.spec import AttentionOptions, Packing
from flashnorm.verify.checks import CHECKS
from flashnorm.verify.problems import Problem, RandomNorm, RandomRope, everywhere, pffn, qk_norm
from tests.problems import OurOperators, leaves_of

X = torch.ones(1, 2, 1, 4)
HALF_ON_GPU = SimpleNamespace(is_cuda=True, dtype=torch.bfloat16)


def test_import_loads_no_compiler():
    program = (
        "import sys, flashnorm; print({'cutlass', 'quack', 'flash_attn', 'triton', 'torch._dynamo'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "call",
    [
        lambda: flashnorm.flashnorm_attn_func(X, X, X),
        lambda: flashnorm.norm_rope(X),
        lambda: flashnorm.norm_linear(X, torch.eye(4), norm=flashnorm.Norm("rms")),
        lambda: flashnorm.linear_norm(X, torch.eye(4), norm=flashnorm.Norm("rms")),
        lambda: flashnorm.linear_norm_linear(X, torch.eye(4), torch.eye(4), norm=flashnorm.Norm("rms")),
    ],
)
def test_fused_refuses_the_cpu_and_the_switch_is_restored(call):
    with flashnorm.backend("fused"):
        with flashnorm.backend("reference"):
            assert call().shape == X.shape
        with pytest.raises(NotImplementedError, match="float32 on cpu"):
            call()
    with warnings.catch_warnings(action="error"):
        assert call().shape == X.shape


def test_a_fallback_warns_once_for_each_reason(monkeypatch):
    monkeypatch.setattr(routes, "_warned", set())
    with pytest.warns(flashnorm.FallbackWarning) as caught:
        taken = [routes.choose_route(HALF_ON_GPU, lambda r=reason: r) for reason in ("one", "two", "one", None)]
    assert taken == ["composed"] * 3 + ["fused"]
    assert [str(warning.message)[-3:] for warning in caught] == ["one", "two"]


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(gpu, "architecture", lambda index: "sm_90a")


@pytest.mark.parametrize(
    ("q", "k", "reason"),
    [
        ((2, 9, 4, 96), (2, 70000, 4, 96), None),
        ((2, 9, 4, 32), (2, 9, 4, 32), "head sizes"),
        ((2**30, 1, 64), (9, 1, 64), "tokens"),
        ((9, 1, 64), (2**30, 1, 64), "tokens"),
        ((1, 9, 128, 128), (1, 9, 1, 128), None),
        ((1, 9, 129, 128), (1, 9, 1, 128), "16384"),
    ],
)
def test_the_kernels_limits(hopper, q, k, reason):
    options = AttentionOptions(q_norm=flashnorm.Norm("rms", across_heads=True))
    obstacle = route.obstacle(torch.empty(q, device="meta"), torch.empty(k, device="meta"), options)
    assert obstacle is None if reason is None else reason in obstacle


@pytest.fixture
def fused_on_meta(hopper, monkeypatch):
    """Meta tensors run the fake implementations and the autograd formulas."""
    for module in ("attention", "rowwise"):
        monkeypatch.setattr(f"flashnorm.{module}.interface.choose_route", lambda x, obstacle: obstacle() or "fused")


@pytest.mark.parametrize(
    ("problem", "operators"),
    [
        (qk_norm(4, 9, 128), ["resident_attention"]),
        (qk_norm(4, 9, 129), ["streaming_attention"]),
        (qk_norm(4, 9, 256, head_dim=64), ["resident_attention"]),
        (qk_norm(4, 9, 257, head_dim=64), ["streaming_attention"]),
        (qk_norm(4, 9, 9, head_dim=96), ["streaming_attention"]),
        (qk_norm(4, (9, 9), (128, 128)), ["resident_attention"]),
        (qk_norm(4, (9, 9), (129, 1)), ["streaming_attention"]),
        (pffn(8, 9, 128, affine=False), ["resident_attention"]),
        (pffn(8, 9, 129, affine=False), ["norm_rope", "streaming_attention", "norm_rope"]),
        (Problem(4, 128, 9, 9, ropes={"k": RandomRope(24)}), ["norm_rope", "resident_attention"]),
    ],
)
def test_which_kernels_serve_a_call(fused_on_meta, problem, operators):
    with OurOperators() as recorded:
        problem.call(flashnorm, {name: x.to("meta") for name, x in problem.tensors("cpu").items()})
    assert [operator.name().partition("::")[2] for operator, _ in recorded.calls] == operators


def test_forward_mode_derivatives_stay_off_the_kernels(hopper):
    x = torch.ones(1, 2, 1, 64)
    with torch.autograd.forward_ad.dual_level():
        assert "forward-mode" in route.obstacle(x, x, AttentionOptions())


@pytest.mark.parametrize("lengths", [(6, 6), (9, 4), ((5, 0, 3), (2, 4, 0))], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (1, 2)}, {"softcap": 2.0}, {"activation": "relu"}], ids=str
)
def test_the_composed_route_agrees_with_the_reference(lengths, options):
    def attend(q, k, v, *packing, **options):
        packing = Packing(*packing) if packing else None
        return reference.attention(q, k, v, AttentionOptions(**options), packing, composed.fastest_core)

    library = SimpleNamespace(flashnorm_attn_func=attend, flashnorm_attn_varlen_func=attend)
    norms = everywhere(RandomNorm("rms", weight=True))
    problem = Problem(4, 8, *lengths, tail=2, group=2, dtype=torch.float64, norms=norms, options=options)
    tensors = problem.tensors("cpu")
    torch.testing.assert_close(problem.run(library, tensors), problem.run(reference, tensors))


def test_autocast_casts_the_activations_and_keeps_fp32_parameters():
    x, weight = torch.randn(2, 3, 2, 4), torch.randn(4, requires_grad=True)
    norm = flashnorm.Norm("rms", weight)
    with torch.autocast("cpu", torch.bfloat16):
        out = flashnorm.flashnorm_attn_func(x, x.bfloat16(), x, q_norm=norm)
        linear = flashnorm.linear_norm(x, torch.eye(4), norm=norm, residual=x)
    assert torch.equal(out, flashnorm.flashnorm_attn_func(*[x.bfloat16()] * 3, q_norm=norm))
    assert linear.dtype == torch.bfloat16
    assert torch.autograd.grad(out.sum() + linear.sum(), weight)[0].dtype == torch.float32


@pytest.mark.parametrize("name", ["pffn", "layernorm-window-softcap"])
def test_the_reference_route_compiles_without_a_graph_break(name):
    problem = CHECKS[name]
    arguments = (flashnorm, problem.tensors("cpu"), problem.packing("cpu"))
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True, dynamic=True, backend="eager")
    assert torch.equal(compiled(*arguments), problem.call(*arguments))


@pytest.mark.parametrize("name", CHECKS)
def test_the_operators_trace_forward_and_backward(fused_on_meta, name):
    problem = CHECKS[name]
    tensors = {name: x.to("meta") for name, x in problem.tensors("cpu").items()}
    for key, result in problem.run(flashnorm, tensors).items():
        like = tensors["q" if key == "out" else key[1:]]
        assert (result.shape, result.dtype) == (like.shape, like.dtype)


@pytest.mark.parametrize("name", ["long-d96-softcap", "long-pffn", "norm-rope"])
def test_the_fused_route_compiles_once_for_any_length(fused_on_meta, name):
    torch.compiler.reset()
    compiled = torch.compile(CHECKS[name].call, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, length in enumerate((333, 1000)):
        lengths = length if isinstance(CHECKS[name].queries, int) else (length, 70)
        problem = replace(CHECKS[name], queries=lengths, keys=lengths)
        tensors = {key: x.to("meta") for key, x in problem.tensors("cpu").items()}
        leaves = leaves_of(tensors)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            compiled(flashnorm, tensors | leaves, problem.packing("meta")).backward(tensors["upstream"])
        assert all(x.grad.shape == x.shape for x in leaves.values())
