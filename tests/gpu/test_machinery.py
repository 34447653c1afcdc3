"""Views, hooks, changes in place and transforms, on every route."""

import contextlib
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime import trust
from flashnorm.runtime.plan import recording
from flashnorm.verify.problems import Problem, qk_norm
from tests.support import machinery
from tests.support.linear_problems import LINEAR_FAMILIES, each_linear, routed
from tests.support.problems import FAMILIES, NORM_ROPE, each, leaves_of

pytestmark = pytest.mark.filterwarnings("ignore::flashnorm.FallbackWarning", "ignore:There is a performance drop")

ATTENTION = {
    name: FAMILIES[name] for name in ("pffn-packed", "rope-dense", "wide-dense", "streaming-dense", "streaming-packed")
}
CALLS = ATTENTION | {"norm-rope": NORM_ROPE["qwen"]}
WINDOW = {"window_size": (9, 0)}
PEERS = {"by sdpa": Problem(2, 20, 70, 70), "by PyTorch's packed kernels": Problem(2, 20, 70, 70, options=WINDOW)}


def each_check(checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.__name__)


@each_check(machinery.ON_THE_KERNELS)
@each(CALLS)
def test_attention(problem, check):
    check(problem, problem.tensors("cuda"))


@each_check(machinery.ON_THE_KERNELS)
@each_linear
@pytest.mark.parametrize("fused", [False, True])
def test_linear_layers(problem, fused, check):
    with routed(fused=fused):
        check(problem, problem.tensors("cuda"))


@each_check(machinery.ON_THE_KERNELS)
@each(PEERS | {"unverified": qk_norm(2, 70, 70, head_dim=64), "by flash-attn": Problem(2, 64, 70, 70, options=WINDOW)})
def test_the_routes_through_a_peer(problem, check):
    with flashnorm.backend("auto"), trust.withheld() if problem.head_dim == 64 else contextlib.nullcontext():
        check(problem, problem.tensors("cuda"))


@each_check(machinery.UNDER_AUTO)
@each(CALLS | PEERS | {name: LINEAR_FAMILIES[name] for name in ("rms-shared", "post", "regrouped")})
def test_transforms_are_right_by_default_and_refused_when_fused(problem, check):
    tensors = problem.tensors("cuda")
    with flashnorm.backend("auto"):
        check(problem, tensors)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        check(problem, tensors)


@pytest.mark.parametrize(
    "problem", [FAMILIES["streaming-dense"], LINEAR_FAMILIES["post-late"]], ids=["attention", "linear"]
)
def test_a_result_changed_in_place_inside_a_compiled_function(problem):
    def changed(tensors):
        return [out.mul_(2) for out in machinery.outputs_of(problem, flashnorm, tensors).values()]

    torch.compiler.reset()
    tensors = problem.tensors("cuda")
    leaves, upstreams = leaves_of(tensors), [x / 2 for name, x in tensors.items() if name.endswith("upstream")]
    with routed(fused=True):
        outs = torch.compile(changed, fullgraph=True)(tensors | leaves)
    machinery.assert_gradients(problem, tensors, torch.autograd.grad(outs, list(leaves.values()), upstreams))


@pytest.mark.parametrize(("name", "depth"), [("post", 512), ("rms-shared", 4096), ("regrouped", 512)])
def test_one_graph_takes_the_fused_and_the_unfused_route(name, depth):
    torch.compiler.reset()
    problem = replace(LINEAR_FAMILIES[name], depth=depth)
    compiled, routes = torch.compile(problem.call, fullgraph=True, dynamic=True), set()
    for step, rows in enumerate((301, 100_000, 7)):
        shaped = replace(problem, rows=rows)
        tensors = shaped.tensors("cuda")
        leaves, upstreams = leaves_of(tensors), [x for name, x in tensors.items() if name.endswith("upstream")]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"), recording() as plans:
            outs = compiled(flashnorm, leaves)
        machinery.assert_gradients(shaped, tensors, torch.autograd.grad(outs, list(leaves.values()), upstreams))
        routes.add(plans[0].route.name)
    assert routes == {"gemm", "cublas"}


def test_a_block_of_our_functions_is_one_dynamic_graph():
    def block(x, qkv, out):
        q, k, v = flashnorm.norm_linear(x, qkv, norm=flashnorm.Norm("rms")).unflatten(-1, (3, 4, 64)).unbind(2)
        attended = flashnorm.flashnorm_attn_func(q, k, v, causal=True).flatten(2)
        return flashnorm.linear_norm(attended, out, norm=flashnorm.Norm("layer"), residual=x)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    qkv, out = (0.05 * torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16) for rows in (768, 256))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [(7, 100), (60, 700), (9, 300), (33, 129), (8, 513)]:
            x = torch.randn(*sizes, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            torch.testing.assert_close(result := compiled(x, qkv, out), block(x, qkv, out), atol=0, rtol=0)
            result.sum().backward()
