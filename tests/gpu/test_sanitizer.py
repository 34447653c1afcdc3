"""compute-sanitizer over every kernel."""

import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flashnorm
from flashnorm.gemm import fp8
from flashnorm.runtime import memory
from flashnorm.verify.linear_problems import BranchesProblem
from flashnorm.verify.problems import Forward, Problem, everywhere, qk_norm
from tests.support.adaptive_problems import ADAPTIVE, JOINT
from tests.support.block_problems import BLOCK_FAMILIES, LAYERS, LOSSES, MLPS
from tests.support.cached_problems import CACHED, FEW_QUERIES
from tests.support.dropout_problems import DROPOUTS
from tests.support.fp8_problems import FP8
from tests.support.head_problems import HEADS
from tests.support.linear_problems import LINEAR_FAMILIES, RMS, routed
from tests.support.problems import FAMILIES, OPTIONS, SPLIT_KEYS
from tests.support.projected_problems import WITH_EPILOGUE
from tests.support.score_problems import PACKED_SHORT, RESIDENT, SHORT, STREAMING
from tests.support.skinny_problems import SKINNY


def on_cpu(product):
    def run(*matrices, out=None, out_dtype=None):
        result = product(*(x.cpu().float() for x in matrices if x is not None))
        result = result.to(matrices[0].device, out_dtype or matrices[0].dtype)
        return result if out is None else out.copy_(result)

    return run


@contextlib.contextmanager
def without_cublas():
    """Its kernels crash racecheck."""
    with (
        mock.patch.object(torch, "mm", on_cpu(torch.mm)),
        mock.patch.object(torch, "addmm", on_cpu(torch.addmm)),
        mock.patch.object(fp8, "multiply", lambda *operands: None),
        mock.patch.object(F, "linear", on_cpu(F.linear)),
    ):
        yield


CAUSAL, LONG = {"causal": True}, ((200, 1, 300), (300, 0, 280))
PROBLEMS = (
    FAMILIES
    | LINEAR_FAMILIES
    | BLOCK_FAMILIES
    | OPTIONS
    | JOINT
    | {f"projected-{name}": problem for name, problem in WITH_EPILOGUE.items()}
    | {f"adaptive-{name}": problem for name, problem in ADAPTIVE.items()}
    | {f"resident-{name}": problem for name, problem in RESIDENT.items()}
    | {f"scores-{name}": problem for name, problem in STREAMING.items()}
    | {f"short-{name}": replace(problem, batch=130) for name, problem in SHORT.items()}
    | {"short-padded": replace(PACKED_SHORT["padded"], queries=(30, 30, 2) * 30, keys=(30, 30, 2) * 30)}
    | {f"dropout-{name}": problem for name, problem in DROPOUTS.items()}
    | {f"head-{name}": problem for name, problem in HEADS.items()}
    | {f"split-{name}": problem for name, problem in SPLIT_KEYS.items()}
    | {f"cached-{name}": problem for name, problem in CACHED.items()}
    | {f"few-{name}": Forward(problem) for name, problem in FEW_QUERIES.items()}
    | {f"fp8-{name}": problem for name, problem in FP8.items()}
    | {f"skinny-{name}": problem for name, problem in SKINNY.items()}
    | {
        "streaming-64-dense": qk_norm(2, 300, 300, head_dim=64, batch=1, group=2, options=CAUSAL),
        "streaming-64-packed": Problem(2, 64, *LONG, norms=everywhere(RMS)),
        "streaming-128-dense": qk_norm(2, 1000, 130, batch=1),
        "streaming-128-packed": qk_norm(2, *LONG, group=2, options=CAUSAL),
        "loss-in-clusters": replace(LOSSES["smoothed"], rows=3, inner=66001),
        "branches": BranchesProblem("linear_norm_linear", 300, 264, (264, 72), RMS, bias=True),
    }
)


def run_kernels(family):
    problem = PROBLEMS[family]
    # Autograd's thread could still be freeing tensors when the process exits, and abort it.
    one_thread = torch.autograd.set_multithreading_enabled(False)
    own_edges = mock.patch.object(memory, "LARGEST_SHARED_BYTES", 0)
    route = contextlib.nullcontext() if family.startswith("skinny") else routed(fused=True)
    with flashnorm.backend("fused"), route, without_cublas(), one_thread, own_edges:
        problem.run(flashnorm, problem.tensors("cuda"))
    torch.cuda.synchronize()


def run_with_nonsense_boundaries(family):
    problem = PROBLEMS[family]
    cu_seqlens = torch.tensor([9, -5, 2**31 - 1, 200, 10**6, 0], dtype=torch.int32, device="cuda")
    cu_seqlens, keys = cu_seqlens[: len(problem.queries) + 1], 3000 if "split" in family else 128
    with flashnorm.backend("fused"):
        longest = (300, keys) if problem.bias is None else problem.packing("cuda")[2:]
        problem.run(flashnorm, problem.tensors("cuda"), (cu_seqlens, cu_seqlens, *longest))
    torch.cuda.synchronize()


GROUPS = {
    "resident": ["softmax-packed", "wide-packed", "rope-dense"],
    "cluster": ["pffn-packed", "pffn-dense"],
    "streaming": ["streaming-packed", "streaming-gdpa-dense"],
    "streaming-64": ["streaming-64-dense", "streaming-64-packed"],
    "streaming-128": ["streaming-128-dense", "streaming-128-packed"],
    "options": ["sinks-lse-seqused", "split-one-query", "split-packed"],
    "resident-scores": ["resident-dropout-residuals", "resident-mask-alibi"],
    "scores": ["scores-t5", "scores-blocks-packed", "scores-padding", "scores-own-bias", "scores-blocks-split"],
    "short": ["short-swin", "short-plain", "short-t5", "short-hstu", "short-padded"],
    "head-sizes": ["72", "72-packed-bare", "72-small-tiles", "24-gdpa", "192-128", "192-128-bare", "40-104"],
    "linear": list(LINEAR_FAMILIES),
    "branches": ["branches"],
    "mlps": list(MLPS),
    "layers": list(LAYERS),
    "linear-dropout": [f"dropout-{name}" for name in DROPOUTS if "lora" not in name],
    "lora-dropout": [f"dropout-{name}" for name in DROPOUTS if "lora" in name],
    "losses": [*LOSSES, "loss-in-clusters"],
    "heads": [f"head-{name}" for name in HEADS],
    "adaptive": [f"adaptive-{name}" for name in ADAPTIVE],
    "joint": list(JOINT),
    "projected": [f"projected-{name}" for name in WITH_EPILOGUE],
    "decoding": [name for name in PROBLEMS if name.startswith(("cached-", "few-"))],
    "fp8": [f"fp8-{name}" for name in FP8],
    "skinny": [f"skinny-{name}" for name in SKINNY],
    "per-channel": ["per-channel", "per-channel-resident"],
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
    script = "; ".join(["from tests.gpu.test_sanitizer import *", *calls])
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    command += ["--print-limit", "8", "--kernel-name", "kns=flashnorm", sys.executable, "-c", script]
    # Without PyTorch's pool, each tensor is an allocation whose edges the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stdout[-4000:] + child.stderr[-1000:]
    assert "SUMMARY: 0 " in child.stdout
