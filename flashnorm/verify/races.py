"""What `verify` times: each family against the route that needs no record, and the GPU's costs."""

import json

import torch
import torch.nn.functional as F

import flashnorm
from flashnorm.gemm import heuristics
from flashnorm.runtime import gpu, trust
from flashnorm.verify import accuracy, timing
from flashnorm.verify.block_problems import LossProblem, MlpProblem
from flashnorm.verify.checks import has_kernel, race_of
from flashnorm.verify.linear_problems import BranchesProblem, LinearProblem
from flashnorm.verify.problems import Problem, RandomNorm, Runnable, Tensors, everywhere, qk_norm

_RMS, _LAYER = RandomNorm("rms", weight=True), RandomNorm("layer", weight=True, bias=True)
_MOST_DISAGREEMENT = 0.05  # between two routes in half precision; the checks are the fine judge
_LAUNCHES = 50


def _attention_races(causal: bool) -> list[Runnable]:
    options = {"causal": causal}
    return [
        Problem(16, 64, 256, 256, batch=256, norms=everywhere(_RMS), options=options),
        Problem(8, 128, 128 if causal else 1024, 128, batch=256, norms=everywhere(_RMS), options=options),
        *[qk_norm(32, 2048, 2048, head_dim=size, batch=8, group=4, options=options) for size in (64, 128, 256)],
    ]


def _linear_races(rows: int, width: int, inner: int) -> list[Runnable]:
    """The norm spans `width`."""
    return [
        LinearProblem("norm_linear", rows, width, (inner,), _RMS),
        LinearProblem("linear_norm", rows, inner, (width,), _LAYER, bias=True, residual=True),
        LinearProblem("linear_norm_linear", rows, inner, (width, inner), _LAYER),
        BranchesProblem("linear_norm_linear", rows, width, (width, inner), _LAYER, bias=True),
        MlpProblem(rows, width, inner, _RMS, activation="gelu", gated=False),
        LossProblem(rows, width, inner, None),
    ]


# Each fills the GPU.
_PROBLEMS = [
    *_attention_races(causal=False),
    *_attention_races(causal=True),
    *[Problem(16, size, 64, 4096, batch=32, norms=everywhere(_RMS)) for size in (64, 128)],
    qk_norm(12, 32, 32, head_dim=64, batch=4096),
    *_linear_races(131072, 768, 1024),
    *_linear_races(65536, 1024, 3072),
    *_linear_races(32768, 2048, 4096),
]


def races() -> dict[str, Runnable]:
    """By their names in the record."""
    return {trust.race_name(*race_of(problem)): problem for problem in _PROBLEMS if has_kernel(problem, "sm100")}


def race_here(name: str) -> bool:
    """Prints the µs of a training step, fused and not. False if their results differ."""
    problem = races()[name]
    tensors = problem.tensors("cuda")

    def fused() -> Tensors:
        with flashnorm.backend("fused"), trust.forced():
            return problem.run(flashnorm, tensors)

    def unfused() -> Tensors:
        with trust.withheld():
            return problem.run(flashnorm, tensors)

    print(json.dumps(timing.side_by_side({"fused": fused, "unfused": unfused}, spins=2)))
    ours = fused()
    return all(accuracy.Error.of(ours[key], x.double()).whole < _MOST_DISAGREEMENT for key, x in unfused().items())


def costs_from(times: dict[str, float], bytes_per_microsecond: float, work: int, wave_work: int) -> trust.Costs:
    """cuBLAS did `work` multiply-adds. Our kernel's whole waves have room for `wave_work`."""
    rate = work / times["cublas"]
    return trust.Costs(
        move=round(rate / (bytes_per_microsecond / 2)),
        launch=round(rate * times["launches"] / _LAUNCHES),
        slowdown_percent=round(100 * (rate * times["fused"] / wave_work - 1)),
    )


def costs_here(_: str) -> bool:
    """Prints them. The GEMM is so deep that its epilogue hardly counts."""
    m, n, k = 32768, 2048, 4096
    x, weight, speck = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), 1))
    steps: dict[str, timing.Step] = {
        "cublas": lambda: F.linear(x, weight),
        "fused": lambda: flashnorm.linear_norm(x, weight, norm=flashnorm.Norm("rms")),
        "launches": lambda: [speck.neg_() for _ in range(_LAUNCHES)],
    }
    with flashnorm.backend("fused"), trust.forced():
        times = timing.side_by_side(steps)
    wave_work = heuristics.wave_work(heuristics.post_norm_wave(k, n, gpu.describe(0), is_fp32=False), m, k)
    print(json.dumps(costs_from(times, timing.copy_bytes_per_microsecond(), m * n * k, wave_work)._asdict()))
    return True
