"""compute-sanitizer over every kernel."""

import contextlib
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import flashnorm
from tests.linear_problems import LINEAR_FAMILIES, routed
from tests.problems import FAMILIES


def on_cpu(product):
    def run(*matrices, out=None):
        result = product(*(x.cpu().float() for x in matrices)).to(matrices[0])
        return result if out is None else out.copy_(result)

    return run


@contextlib.contextmanager
def without_cublas():
    """Its kernels crash racecheck."""
    with (
        mock.patch.object(torch.Tensor, "__matmul__", on_cpu(torch.mm)),
        mock.patch.object(torch, "mm", on_cpu(torch.mm)),
        mock.patch.object(torch, "addmm", on_cpu(torch.addmm)),
    ):
        yield


def run_kernels(family):
    problem = (FAMILIES | LINEAR_FAMILIES)[family]
    # Autograd's thread could still be freeing tensors when the process exits, and abort it.
    one_thread = torch.autograd.set_multithreading_enabled(False)
    with flashnorm.backend("fused"), routed(fused=True), without_cublas(), one_thread:
        problem.run(flashnorm, problem.tensors("cuda"))
    torch.cuda.synchronize()


def run_with_nonsense_boundaries(family):
    problem = FAMILIES[family]
    cu_seqlens = torch.tensor([9, -5, 2**31 - 1, 200, 10**6, 0], dtype=torch.int32, device="cuda")
    with flashnorm.backend("fused"):
        problem.run(flashnorm, problem.tensors("cuda"), (cu_seqlens, cu_seqlens, 300, 128))
    torch.cuda.synchronize()


GROUPS = {
    "resident": ["softmax-packed", "wide-packed", "rope-dense"],
    "cluster": ["pffn-packed", "pffn-dense"],
    "streaming": ["streaming-packed", "streaming-gdpa-dense"],
    "linear": list(LINEAR_FAMILIES),
}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(tool, group):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer on the PATH")
    families = GROUPS[group]
    for family in families:
        run_kernels(family)  # compiles outside the sanitizer
    calls = [f"run_kernels({family!r})" for family in families]
    if tool == "memcheck":
        calls += [f"run_with_nonsense_boundaries({family!r})" for family in families if "packed" in family]
    program = "; ".join(["from tests.gpu.test_sanitizer import *", *calls])
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    command += ["--print-limit", "8", "--kernel-name", "kns=flashnorm", sys.executable, "-c", program]
    # Without PyTorch's pool, each tensor is an allocation whose edges the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout[-4000:] + child.stderr[-1000:]
    assert "SUMMARY: 0 " in child.stdout
