"""With part of the GPU: beside another stream's kernel, and in a green context."""

import contextlib
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import flashnorm
from flashnorm.runtime.plan import recording
from flashnorm.verify import accuracy
from flashnorm.verify.checks import LINEAR_CHECKS
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import pffn
from tests.linear_problems import LINEAR_FAMILIES, RMS, routed
from tests.problems import FAMILIES, assert_identical, assert_passed, each
from tests.rounding_problems import ROUNDED

PROBLEMS = {
    **{name: replace(problem, rows=20_001) for name, problem in LINEAR_FAMILIES.items()},
    "rounding": replace(ROUNDED["post-norm"], rows=20_001),
    "branches": LINEAR_CHECKS["branches"],
    "8192-wide": LinearProblem("linear_norm", 4000, 64, (8192,), RMS),
    "pffn": replace(FAMILIES["pffn-dense"], batch=900, queries=500),
    "pffn-8-heads": pffn(8, 200, 100, batch=100, affine=True),
    "streaming": replace(FAMILIES["streaming-dense"], batch=40),
}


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


@contextlib.contextmanager
def as_the_current_context(context):
    """It is this thread's alone. Autograd's thread would run beside it on another stream, and race."""
    context.set_context()
    with torch.autograd.set_multithreading_enabled(False):
        yield
    torch.cuda.synchronize()
    context.pop_context()


def run_in_green_context(sms, by_stream):
    """In a process of its own, which a hang would take with it."""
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
            is_unfused = any(route.name == "cublas" and route.unfused for route in forwards)
            assert is_unfused == (name == "8192-wide" and sms < 64), name


@pytest.mark.parametrize("by_stream", [False, True])
@pytest.mark.parametrize("sms", [8, 64])
def test_a_green_context(sms, by_stream):
    program = f"from tests.gpu.test_sharing import *; run_in_green_context({sms}, {by_stream})"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=400, check=False)
    assert child.returncode == 0, child.stderr[-3000:]
