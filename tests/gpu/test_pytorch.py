"""The kernels under PyTorch's own machinery."""

import gc
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashnorm
from flashnorm.verify import accuracy
from flashnorm.verify.problems import pffn
from tests.support.problems import (
    FAMILIES,
    KEYS,
    QUERIES,
    assert_identical,
    assert_opcheck,
    each_dense,
    each_family,
    each_packed,
    leaves_of,
)


def results_of(out, leaves, upstream):
    out.backward(upstream)
    return {"out": out.detach()} | {f"d{name}": x.grad for name, x in leaves.items()}


def test_autocast_with_fp32_parameters():
    module = flashnorm.nn.FlashNormAttention.pffn(4, 128, device="cuda")
    q, k, v = (torch.randn(2, 100, 4, 128, device="cuda", requires_grad=True) for _ in range(3))
    with torch.autocast("cuda", torch.bfloat16):
        out = module(q, k, v)
    out.float().square().sum().backward()
    assert out.dtype == torch.float32  # as its residual is
    with torch.autocast("cuda", torch.bfloat16):
        assert flashnorm.check(module, q, k, v)
    for x in (q, k, v, *module.parameters()):
        assert x.grad.dtype == torch.float32
        assert x.grad.isfinite().all()
        assert x.grad.any()


@each_packed
def test_any_one_input_alone_can_want_a_gradient(problem):
    tensors = problem.tensors("cuda")
    expected = problem.run(flashnorm, tensors)
    for name, leaf in leaves_of(tensors).items():
        problem.call(flashnorm, tensors | {name: leaf}).backward(tensors["upstream"])
        assert torch.equal(leaf.grad, expected[f"d{name}"]), name


@each_packed
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_kept_without_gradients(problem, mode):
    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    leaves = leaves_of(tensors)
    gc.collect()  # or an earlier test's tensors could be freed in between
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with mode():
        out = problem.call(flashnorm, tensors | leaves, packing)
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] - before == out.nbytes
    # Last, since autograd's thread can free a backward's tensors after it has returned.
    assert torch.equal(out, problem.run(flashnorm, tensors)["out"])


@each_packed
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(problem, reentrant):
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)

    def call(*values):
        return problem.call(flashnorm, tensors | dict(zip(leaves, values, strict=True)))

    out = checkpoint(call, *leaves.values(), use_reentrant=reentrant)
    assert_identical(results_of(out, leaves, tensors["upstream"]), problem.run(flashnorm, tensors))


@each_packed
def test_retain_graph(problem):
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)
    out = problem.call(flashnorm, tensors | leaves)
    torch.autograd.grad(out, list(leaves.values()), torch.randn_like(out), retain_graph=True)
    assert_identical(results_of(out, leaves, tensors["upstream"]), problem.run(flashnorm, tensors))


@each_dense
def test_a_second_derivative_is_refused(problem):
    tensors = problem.tensors("cuda")
    leaves = leaves_of(tensors)
    (dq,) = torch.autograd.grad(problem.call(flashnorm, tensors | leaves).sum(), leaves["q"], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.square().sum().backward()


@each_packed
def test_a_side_stream_without_a_host_sync(problem):
    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    expected = problem.run(flashnorm, tensors)
    late = {name: torch.zeros_like(x) for name, x in tensors.items()}
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            # A kernel on any other stream would start before its inputs are there.
            torch.cuda._sleep(10**8)
            for name, x in late.items():
                x.copy_(tensors[name])
            results = problem.run(flashnorm, late, packing)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_identical(results, expected)


@each_packed
def test_a_gpu_that_is_not_the_current_one(problem):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = problem.tensors("cuda:0")
    expected = problem.run(flashnorm, tensors)
    results = problem.run(flashnorm, {name: x.to("cuda:1") for name, x in tensors.items()})
    assert torch.cuda.current_device() == 0
    assert_identical({name: x.to("cuda:0") for name, x in results.items()}, expected)


@each_packed
def test_cuda_graph_replay_with_new_values_and_lengths(problem):
    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    problem.run(flashnorm, tensors, packing)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = problem.run(flashnorm, tensors, packing)
    other = replace(problem, queries=QUERIES[::-1], keys=KEYS[::-1])
    fresh = other.tensors("cuda", seed=1)
    for static, new in zip([*tensors.values(), *packing[:2]], [*fresh.values(), *other.packing("cuda")], strict=False):
        static.copy_(new)
    graph.replay()
    assert_identical(results, other.run(flashnorm, fresh))


@pytest.mark.parametrize("family", ["pffn-packed", "softmax-dense", "wide-dense", "streaming-packed"])
def test_torch_compile_with_changing_lengths(family):
    problem = FAMILIES[family]
    torch.compiler.reset()
    compiled = torch.compile(problem.call, fullgraph=True)
    for step, (queries, keys) in enumerate([(200, 100), (77, 60), (333, 128), (500, 31), (400, 700)]):
        lengths = (queries, keys) if family.endswith("dense") else ((queries, 9), (keys, 20))
        shaped = replace(problem, queries=lengths[0], keys=lengths[1])
        tensors = shaped.tensors("cuda")
        leaves = leaves_of(tensors)
        with accuracy.poisoned_allocations():  # for the order of dq's sum
            with torch.compiler.set_stance("fail_on_recompile" if step >= 3 else "default"):
                out = compiled(flashnorm, tensors | leaves, shaped.packing("cuda"))
            assert_identical(results_of(out, leaves, tensors["upstream"]), shaped.run(flashnorm, tensors))


@each_family
def test_opcheck(problem):
    assert_opcheck(problem)


@pytest.mark.parametrize("affine", [False, True])
def test_the_pffn_block_has_no_pass_over_its_queries_besides_the_two_kernels(affine):
    problem = pffn(4, QUERIES * 40, KEYS * 40, affine=affine)
    tensors, packing = problem.tensors("cuda"), problem.packing("cuda")
    problem.run(flashnorm, tensors, packing)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        problem.run(flashnorm, tensors, packing)
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    expected = ["resident_forward", "resident_backward", "add_continuations"] + ["sum_parameter_gradients"] * affine
    assert len(launches) == len(expected), launches
    assert all(name in launch for name, launch in zip(expected, launches, strict=True))


def test_a_second_process_compiles_nothing():
    problem = FAMILIES["pffn-packed"]
    problem.run(flashnorm, problem.tensors("cuda"))
    program = """
import flashnorm
from cutlass import cute
from tests.support.problems import FAMILIES, assert_rule
cute.compile = None
with flashnorm.backend("fused"):
    assert_rule(FAMILIES["pffn-packed"])
"""
    child = subprocess.run([sys.executable, "-c", program], env=os.environ, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
