"""With part of the GPU: beside another stream's kernel, and in a green context."""

import contextlib
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.checks import LINEAR_CHECKS
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import pffn
from tests.support.linear_problems import LINEAR_FAMILIES, RMS, routed
from tests.support.problems import FAMILIES, assert_identical, assert_passed, each
from tests.support.rounding_problems import ROUNDED

PROBLEMS = {
    **{name: replace(problem, rows=20_001) for name, problem in LINEAR_FAMILIES.items()},
    "autocast": replace(ROUNDED["post-norm"], rows=20_001),
    "branches": LINEAR_CHECKS["branches"],
    "8192-wide": LinearProblem("linear_norm", 4000, 64, (8192,), RMS),
    "pffn": replace(FAMILIES["pffn-dense"], batch=900, queries=500),
    "pffn-8-heads": pffn(8, 200, 100, batch=100, affine=True),
    "streaming": replace(FAMILIES["streaming-dense"], batch=40),
}


def assert_ends_well(call):
    """In a process of its own, which a hang would take with it."""
    program = f"from tests.gpu.test_sharing import *; {call}"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=400, check=False)
    assert child.returncode == 0, child.stderr[-3000:]


@each(PROBLEMS)
def test_no_kernel_waits_for_another_stream_and_the_bits_are_the_same(problem):
    from benchmarks.holding import holding  # noqa: PLC0415

    tensors = problem.tensors("cuda")
    with routed(fused=True):
        runs = [problem.run(flashnorm, tensors) for _ in range(2)]
        assert_passed(accuracy.judge(problem, tensors, runs.pop()))
        for sms in (1, 16, 32):
            with holding(sms):
                results = problem.run(flashnorm, tensors)
            assert_identical(results, runs[0])


@pytest.mark.parametrize("free_sms", [4, 20])
def test_the_same_bits_with_fewer_free_sms_than_a_team(free_sms):
    """Only the forward: the few SMs may lie in different GPCs, where cuBLAS's clusters would wait."""
    from benchmarks.holding import holding  # noqa: PLC0415

    problem = PROBLEMS["8192-wide"]
    tensors = problem.tensors("cuda")
    with routed(fused=True):
        (expected,) = problem.call(flashnorm, tensors)
        problem.call(flashnorm, tensors)  # fills the allocator
        with holding(torch.cuda.get_device_properties(0).multi_processor_count - free_sms):
            (result,) = problem.call(flashnorm, tensors)
    assert torch.equal(result, expected)


def run_on_streams_of_rising_priority():
    """Each launch takes SMs as a spinning kernel hands them back, until the next one has the better claim to them."""
    from benchmarks.holding import release_in_steps  # noqa: PLC0415

    problem = replace(PROBLEMS["8192-wide"], depth=1024)
    tensors, streams = problem.tensors("cuda"), [torch.cuda.Stream(priority=-i) for i in range(4)]
    with flashnorm.backend("fused"), routed(fused=True):
        (expected,) = problem.call(flashnorm, tensors)
        for seconds in (0.0, 0.2):  # the first lap loads the kernels and fills the allocator
            results = []
            torch.cuda.synchronize()
            release_in_steps(5, seconds)
            for stream in streams:
                time.sleep(seconds / 2)
                with torch.cuda.stream(stream):
                    results += problem.call(flashnorm, tensors)
                time.sleep(seconds / 2)
            torch.cuda.synchronize()
            assert all(torch.equal(x, expected) for x in results)


def test_streams_of_rising_priority():
    assert_ends_well("run_on_streams_of_rising_priority()")


@contextlib.contextmanager
def as_the_current_context(context):
    """It is this thread's alone. Autograd's thread would run beside it on another stream, and race."""
    context.set_context()
    with torch.autograd.set_multithreading_enabled(False):
        yield
    torch.cuda.synchronize()
    context.pop_context()


def run_in_green_context(sms, by_stream):
    tensors = {name: problem.tensors("cuda") for name, problem in PROBLEMS.items()}
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    inside = torch.cuda.stream(context.Stream()) if by_stream else as_the_current_context(context)
    with inside, flashnorm.backend("fused"), routed(fused=True):
        for name, problem in PROBLEMS.items():
            with recording() as plans:
                results = problem.run(flashnorm, tensors[name])
            assert_passed(accuracy.judge(problem, tensors[name], results))
            forwards = [plan.route for plan in plans if plan.keeping]
            lacks_sms = any("too wide for the SMs" in why for route in forwards for why in route.unfused.values())
            assert lacks_sms == (name == "8192-wide" and sms < 64), name


@pytest.mark.parametrize("by_stream", [False, True])
@pytest.mark.parametrize("sms", [8, 64])
def test_a_green_context(sms, by_stream):
    assert_ends_well(f"run_in_green_context({sms}, {by_stream})")
