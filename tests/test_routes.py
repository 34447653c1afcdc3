"""The backend switch, the composed route, and tracing, as far as they show without a GPU."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import flashnorm
from flashnorm import reference
from flashnorm.attention import composed
from flashnorm.attention.resident import route as resident
from flashnorm.runtime import gpu, routes
from flashnorm.spec import AttentionOptions, Packing
from flashnorm.verify.problems import Problem, RandomNorm, everywhere
from flashnorm.verify.runner import CHECKS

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
    monkeypatch.setattr(gpu, "not_hopper", lambda index: None)


@pytest.mark.parametrize(
    ("q", "k", "max_seqlen_k", "reason"),
    [
        ((2, 9, 4, 128), (2, 128, 4, 128), None, None),
        ((2, 9, 4, 128), (2, 129, 4, 128), None, "128 keys"),
        ((2, 9, 4, 64), (2, 256, 4, 64), None, None),
        ((2, 9, 4, 64), (2, 257, 4, 64), None, "256 keys"),
        ((2, 9, 4, 96), (2, 9, 4, 96), None, "head sizes"),
        ((9, 4, 128), (999, 4, 128), 128, None),
        ((9, 4, 128), (999, 4, 128), 129, "128 keys"),
        ((9, 4, 128), (100, 4, 128), 999, None),
        ((2**30, 1, 64), (9, 1, 64), 9, "tokens"),
        ((1, 9, 129, 128), (1, 9, 1, 128), None, "16384 channels"),
    ],
)
def test_the_kernels_limits(hopper, q, k, max_seqlen_k, reason):
    packing = None if max_seqlen_k is None else Packing(None, None, 9, max_seqlen_k)
    options = AttentionOptions(q_norm=flashnorm.Norm("rms", across_heads=True))
    obstacle = resident.obstacle(torch.empty(q, device="meta"), torch.empty(k, device="meta"), options, packing)
    assert obstacle is None if reason is None else reason in obstacle


def test_forward_mode_derivatives_stay_off_the_kernels(hopper):
    x = torch.ones(1, 2, 1, 64)
    with torch.autograd.forward_ad.dual_level():
        assert "forward-mode" in resident.obstacle(x, x, AttentionOptions(), None)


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
def test_the_operators_trace_forward_and_backward(hopper, monkeypatch, name):
    """Meta tensors run the fake implementations and the autograd formulas."""
    monkeypatch.setattr("flashnorm.attention.interface.choose_route", lambda x, obstacle: obstacle() or "fused")
    problem = CHECKS[name]
    tensors = {name: x.to("meta") for name, x in problem.tensors("cpu").items()}
    for key, result in problem.run(flashnorm, tensors).items():
        like = tensors["q" if key == "out" else key[1:]]
        assert (result.shape, result.dtype) == (like.shape, like.dtype)
