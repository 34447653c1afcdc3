"""The GEMM kernels under PyTorch's own machinery."""

import gc
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashnorm
from flashnorm.verify import accuracy
from tests.support.linear_problems import LINEAR_FAMILIES, each_linear, routed
from tests.support.problems import assert_identical, assert_opcheck, assert_passed, leaves_of


@pytest.fixture(autouse=True)
def fused():
    with routed(fused=True):
        yield


def upstreams_of(tensors):
    return [x for name, x in tensors.items() if name.endswith("upstream")]


def results_of(outputs, leaves, tensors):
    torch.autograd.backward(outputs, upstreams_of(tensors))
    return {f"out{i}": out.detach() for i, out in enumerate(outputs)} | {f"d{n}": x.grad for n, x in leaves.items()}


def test_autocast_with_fp32_parameters():
    layers = torch.nn.Sequential(
        flashnorm.nn.NormLinear(64, 128, norm="rms"),
        flashnorm.nn.LinearNorm(128, 64, norm="layer"),
        flashnorm.nn.LinearNormLinear(64, 128, 64, norm="rms"),
    ).cuda()
    x, gradients = torch.randn(4, 100, 64, device="cuda", requires_grad=True), []
    for route, casts in (("fused", True), ("reference", False)):
        with flashnorm.backend(route), torch.autocast("cuda", torch.bfloat16, enabled=casts):
            out = layers(x)
        assert out.dtype == (torch.bfloat16 if casts else torch.float32)
        gradients.append(torch.autograd.grad(out.float().square().sum(), [x, *layers.parameters()]))
    for ours, exact in zip(*gradients, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - exact).norm() < 0.03 * exact.norm()


@each_linear
def test_any_one_input_alone_can_want_a_gradient(problem):
    tensors, results = problem.tensors("cuda"), {}
    for name, leaf in leaves_of(tensors).items():
        pairs = zip(problem.call(flashnorm, tensors | {name: leaf}), upstreams_of(tensors), strict=True)
        torch.autograd.backward(*zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True))
        results[f"d{name}"] = leaf.grad
    assert_passed(accuracy.judge(problem, tensors, results))


@pytest.mark.parametrize("family", ["rms-shared", "post-late", "regrouped-affine"])
def test_only_the_last_result_is_used(family):
    problem = LINEAR_FAMILIES[family]
    tensors = problem.tensors("cuda")
    leaves, (*unused, last) = leaves_of(tensors), upstreams_of(tensors)
    problem.call(flashnorm, tensors | leaves)[-1].backward(last)
    for upstream in unused:
        upstream.zero_()
    results = {f"d{name}": torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()}
    assert_passed(accuracy.judge(problem, tensors, results))


@each_linear
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_kept_without_gradients(problem, mode):
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)
    expected = problem.call(flashnorm, leaves)[0].detach()
    gc.collect()  # or an earlier test's tensors could be freed in between
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with mode():
        outputs = problem.call(flashnorm, tensors | leaves)
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] - before == sum(out.nbytes for out in outputs)
    assert torch.equal(outputs[0], expected)


@each_linear
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(problem, reentrant):
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)

    def call(*values):
        return problem.call(flashnorm, dict(zip(leaves, values, strict=True)))

    outputs = checkpoint(call, *leaves.values(), use_reentrant=reentrant)
    assert_identical(results_of(outputs, leaves, tensors), problem.run(flashnorm, tensors))


@each_linear
def test_retain_graph(problem):
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)
    outputs = problem.call(flashnorm, leaves)
    torch.autograd.grad(outputs[0], leaves["x"], torch.randn_like(outputs[0]), retain_graph=True)
    assert_identical(results_of(outputs, leaves, tensors), problem.run(flashnorm, tensors))


@each_linear
def test_a_second_derivative_is_refused(problem):
    leaves = leaves_of(problem.tensors("cuda"))
    (dx,) = torch.autograd.grad(problem.call(flashnorm, leaves)[0].sum(), leaves["x"], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dx.square().sum().backward()


def test_a_second_derivative_through_the_saved_result_is_refused():
    problem = LINEAR_FAMILIES["regrouped"]
    leaves = leaves_of(tensors := problem.tensors("cuda"))
    out = problem.call(flashnorm, leaves)[0]
    (dweight,) = torch.autograd.grad(out, leaves["weight1"], tensors["out0_upstream"], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(dweight.square().sum(), leaves["x"])


@each_linear
def test_a_side_stream_without_a_host_sync(problem):
    tensors = problem.tensors("cuda")
    expected, late = problem.run(flashnorm, tensors), {name: torch.zeros_like(x) for name, x in tensors.items()}
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            torch._foreach_copy_(list(late.values()), list(tensors.values()))
            results = problem.run(flashnorm, late)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_identical(results, expected)


@each_linear
def test_cuda_graph_replay_with_new_values(problem):
    tensors = problem.tensors("cuda")
    problem.run(flashnorm, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = problem.run(flashnorm, tensors)
    for seed in (1, 2):
        for name, fresh in problem.tensors("cuda", seed).items():
            tensors[name].copy_(fresh)
        graph.replay()
        assert_identical(results, problem.run(flashnorm, tensors))


@pytest.mark.parametrize("family", ["rms-shared", "post", "regrouped"])
def test_torch_compile_with_changing_rows(family):
    problem = LINEAR_FAMILIES[family]
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True)
    for step, rows in enumerate((300, 77, 1000)):
        tensors = replace(problem, rows=rows).tensors("cuda")
        leaves = leaves_of(tensors)
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            outputs = compiled(flashnorm, leaves)
        assert_passed(accuracy.judge(problem, tensors, results_of(outputs, leaves, tensors)))


@pytest.mark.parametrize("family", ["rms-shared", "post", "regrouped"])
def test_opcheck(family):
    assert_opcheck(LINEAR_FAMILIES[family])
