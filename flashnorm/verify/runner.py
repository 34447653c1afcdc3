"""`python -m flashnorm verify`. Each check has a process of its own, so that a hang or a fault stays contained."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import flashnorm
from flashnorm.runtime import gpu
from flashnorm.verify import accuracy
from flashnorm.verify.linear_problems import LinearProblem
from flashnorm.verify.problems import (
    NormRopeProblem,
    Problem,
    RandomNorm,
    RandomRope,
    Runnable,
    everywhere,
    pffn,
    qk_norm,
)

_QUERIES, _KEYS = (300, 1, 0, 129, 64, 1000, 77), (128, 5, 40, 0, 127, 128, 16)
_LONG_KEYS = (700, 5, 40, 0, 129, 1000, 256)
_WEIGHTED_RMS = RandomNorm("rms", weight=True)
_AFFINE_LAYER = RandomNorm("layer", weight=True, bias=True, shape_with_heads=True, fp32=True)

CHECKS = {
    "pffn": pffn(4, _QUERIES, _KEYS, affine=False, tail=9),
    "pffn-affine-8-heads": pffn(8, _QUERIES, _KEYS, affine=True),
    "pffn-d64-fp16": pffn(3, 333, 256, affine=True, head_dim=64, dtype=torch.float16),
    "vit": Problem(6, 64, 197, 197, batch=50, norms=everywhere(_WEIGHTED_RMS)),
    "no-norms-causal-grouped": Problem(8, 128, _QUERIES, _KEYS, group=4, options={"causal": True}),
    "layernorm-window-softcap": Problem(
        4,
        128,
        150,
        100,
        group=2,
        dtype=torch.float16,
        norms=everywhere(_AFFINE_LAYER),
        options={"window_size": (40, 7), "softcap": 5.0, "inner_residual": True, "outer_residual": True},
    ),
    "across-12-heads": Problem(
        12,
        64,
        _QUERIES,
        tuple(2 * keys for keys in _KEYS),
        tail=3,
        norms=everywhere(_AFFINE_LAYER._replace(across_heads=True)),
        options={"activation": "silu", "outer_residual": True},
    ),
    "short-qk-norm-rope": qk_norm(4, _QUERIES, _KEYS, group=2, options={"causal": True}),
    "long-qk-norm-rope": qk_norm(8, 1100, 1100, group=4, options={"causal": True}),
    "long-packed-d64-window": qk_norm(4, _QUERIES, _LONG_KEYS, head_dim=64, tail=5, options={"window_size": (200, 9)}),
    "long-d96-softcap": Problem(
        3,
        96,
        700,
        333,
        dtype=torch.float16,
        norms=everywhere(_AFFINE_LAYER),
        ropes={"q": RandomRope(32, before_norm=True), "k": RandomRope(48, interleaved=True, batched=True, fp32=False)},
        options={"softcap": 5.0, "inner_residual": True, "outer_residual": True},
    ),
    "long-d256": qk_norm(4, 600, 600, head_dim=256, group=2, options={"causal": True}),
    "long-pffn": pffn(4, _QUERIES, _LONG_KEYS, affine=True),
    "pooling": Problem(4, 128, 100, 3000, norms=everywhere(_WEIGHTED_RMS)),
    "norm-rope": NormRopeProblem(8, 128, 1000, 0, norms={"q": _WEIGHTED_RMS}, ropes={"q": RandomRope()}),
}
# With enough rows that a whole Hopper GPU takes the fused kernels
_ROWS, _LAYER = 50_001, RandomNorm("layer", weight=True, bias=True)
LINEAR_CHECKS = {
    "rms-linear": LinearProblem("norm_linear", _ROWS, 512, (512, 128, 128), _WEIGHTED_RMS),
    "layernorm-linear-fp16": LinearProblem("norm_linear", _ROWS, 776, (1000,), _LAYER, torch.float16, bias=True),
    "linear-layernorm": LinearProblem("linear_norm", _ROWS, 1024, (768,), _LAYER, bias=True, residual=True),
    "linear-norm-linear": LinearProblem("linear_norm_linear", _ROWS, 256, (512, 256), RandomNorm("layer")),
    "linear-norm-few-rows": LinearProblem("linear_norm", 9, 256, (4096,), _WEIGHTED_RMS),
}
ALL_CHECKS: dict[str, Runnable] = {**CHECKS, **LINEAR_CHECKS}


def run_here(name: str) -> bool:
    problem = ALL_CHECKS[name]
    with flashnorm.backend("fused"):
        verdicts = accuracy.check(problem, problem.tensors("cuda"))
    print(*verdicts, sep="\n")
    return all(verdict.passed for verdict in verdicts)


def _run_apart(name: str, time_limit: float) -> tuple[bool, str]:
    program = f"from flashnorm.verify.runner import run_here; raise SystemExit(not run_here({name!r}))"
    try:
        child = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=time_limit, check=False
        )
    except subprocess.TimeoutExpired:
        return False, f"no result after {time_limit:g} s\n"
    return child.returncode == 0, child.stdout + (child.stderr[-2000:] if child.returncode else "")


def verify(names: list[str], time_limit: float, verbose: bool) -> int:
    """The exit status: 0 if every check passed, 1 if one failed, 2 if there is no GPU to check on."""
    obstacle = gpu.missing()
    if obstacle is not None:
        print(f"Nothing to verify: {obstacle}. Calls still work here, without the kernels.", file=sys.stderr)
        return 2
    print(f"Checking {len(names)} configurations, forward and backward, on {torch.cuda.get_device_name(0)}", flush=True)
    failures = 0
    with ThreadPoolExecutor(max_workers=min(max((os.cpu_count() or 1) // 2, 1), 8)) as pool:
        for name, (passed, report) in zip(names, pool.map(lambda n: _run_apart(n, time_limit), names), strict=True):
            failures += not passed
            print(f"{'ok    ' if passed else 'FAILED'} {name}", flush=True)
            if verbose or not passed:
                print("".join(f"       {line}\n" for line in report.splitlines()), end="")
    print(f"{len(names) - failures} passed, {failures} failed")
    return int(failures > 0)
