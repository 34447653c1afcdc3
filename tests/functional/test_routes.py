"""The backend switch, the composed route, and tracing, as far as they show without a GPU."""

import subprocess
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

import flashnorm
from flashnorm import reference
from flashnorm.attention import limits
from flashnorm.functional.attention import composed
from flashnorm.runtime import backend as routes
from flashnorm.spec import AttentionOptions, Packing
from flashnorm.verify import accuracy
from flashnorm.verify.checks import CHECKS
from flashnorm.verify.problems import Problem, RandomNorm, RandomRope, everywhere, pffn, qk_norm
from tests.support.adaptive_problems import ADAPTIVE
from tests.support.autocast_problems import UNDER_AUTOCAST, with_large_means
from tests.support.block_problems import BLOCK_FAMILIES
from tests.support.linear_problems import LINEAR_FAMILIES
from tests.support.problems import assert_passed, each
from tests.support.stand_in import plans_of, stand_in_gpu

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
def hopper():
    with stand_in_gpu():
        yield


@pytest.mark.parametrize(
    ("q", "k", "reason"),
    [
        ((2, 9, 4, 96), (2, 70000, 4, 96), None),
        ((2, 9, 4, 32), (2, 9, 4, 32), None),
        ((2, 9, 4, 36), (2, 9, 4, 36), "head sizes"),
        ((2**30, 1, 64), (9, 1, 64), "tokens"),
        ((9, 1, 64), (2**30, 1, 64), "tokens"),
        ((1, 9, 128, 128), (1, 9, 1, 128), None),
        ((1, 9, 129, 128), (1, 9, 1, 128), "16384"),
    ],
)
def test_the_kernels_limits(hopper, q, k, reason):
    options = AttentionOptions(q_norm=flashnorm.Norm("rms", across_heads=True))
    obstacle = limits.obstacle(*(torch.empty(shape, device="meta") for shape in (q, k, k)), options)
    assert obstacle is None if reason is None else reason in obstacle


@pytest.mark.parametrize(
    ("problem", "kernels", "unfused"),
    [
        (qk_norm(4, 9, 128), ["ResidentForward"], []),
        (qk_norm(4, 9, 129), ["NormForward", "StreamingForward"], ["k_norm"]),
        (qk_norm(4, 9, 256, head_dim=64), ["ResidentForward"], []),
        (qk_norm(4, 9, 257, head_dim=64), ["NormForward", "StreamingForward"], ["k_norm"]),
        (Problem(4, 96, 9, 9, norms=everywhere(RandomNorm("rms"))), ["StreamingForward"], []),
        (qk_norm(4, (9, 9), (128, 128)), ["ResidentForward"], []),
        (qk_norm(4, (9, 9), (129, 1)), ["NormForward", "StreamingForward"], ["k_norm"]),
        (pffn(8, 9, 128, affine=False), ["ResidentForward"], []),
        (pffn(8, 9, 129, affine=False), ["NormForward", "StreamingForward", "NormForward"], ["q_norm", "out_norm"]),
        (Problem(4, 128, 9, 9, ropes={"k": RandomRope(24)}), ["NormForward", "ResidentForward"], ["k_norm"]),
    ],
)
def test_which_kernels_serve_a_call(hopper, problem, kernels, unfused):
    forward, backward = plans_of(problem)
    assert (forward.kernels, list(forward.route.unfused)) == (kernels, unfused)
    assert forward.backward().program.kernels == backward.program.kernels


def test_a_call_is_planned_once(hopper):
    first, second = (plans_of(qk_norm(4, 9, 300)) for _ in range(2))
    assert all(a is b for a, b in zip(first, second, strict=True))


def test_new_lengths_and_scalars_need_no_new_kernel(hopper):
    def kernels(problem):
        return {kernel for plan in plans_of(problem) for kernel in plan.program.kernels}

    options = {"softmax_scale": 0.3, "window_size": (40, 0)}
    assert kernels(qk_norm(4, 700, 900, batch=3, options=options)) == kernels(
        qk_norm(4, 999, 600, options={"causal": True})
    )


def test_backend_blocks_that_overlap_in_two_threads_leave_no_trace():
    entered, may_leave, seen = threading.Event(), threading.Event(), []

    def other():
        with flashnorm.backend("reference"):
            entered.set()
            may_leave.wait()
            seen.append(routes.current_backend())

    thread = threading.Thread(target=other)
    with flashnorm.backend("fused"):
        thread.start()
        entered.wait()
    may_leave.set()
    thread.join()
    assert [*seen, routes.current_backend()] == ["reference", "auto"]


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


@each(UNDER_AUTOCAST)
def test_under_autocast_fp32_inputs_reach_norms_and_sums_unrounded(problem):
    tensors = with_large_means(problem, "cpu")
    assert_passed(accuracy.judge(problem, tensors, problem.run(flashnorm, tensors)))


def test_under_autocast_the_other_16_bit_dtype_keeps_its_digits():
    x, weight, norm = (100 + torch.randn(9, 2, 64)).half(), torch.randn(8, 64), flashnorm.Norm("layer")
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(*[flashnorm.norm_linear(y, weight, norm=norm) for y in (x, x.float())])
        q = x[None]
        assert torch.equal(*[flashnorm.flashnorm_attn_func(y, q - 100, q, q_norm=norm) for y in (q, q.float())])


@pytest.mark.parametrize("name", ["pffn", "layernorm-window-softcap"])
def test_the_reference_route_compiles_without_a_graph_break(name):
    problem = CHECKS[name]
    arguments = (flashnorm, problem.tensors("cpu"), problem.packing("cpu"))
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True, dynamic=True, backend="eager")
    assert torch.equal(compiled(*arguments), problem.call(*arguments))


@each(LINEAR_FAMILIES | BLOCK_FAMILIES | ADAPTIVE)
def test_the_linear_functions_reference_compiles_without_a_graph_break(problem):
    tensors = problem.tensors("cpu")
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(flashnorm, tensors), problem.call(flashnorm, tensors), atol=0, rtol=0)
