"""`norm_linear_logprobs` with the entropy and top-1 as metrics, beside plain PyTorch and TRL's head."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import flashnorm
from benchmarks.workload import random_leaf
from flashnorm.verify import timing

Table = dict[str, dict[str, float]]

_METRICS = "entropy", "is_top1"


class Case(NamedTuple):
    rows: int = 16384
    width: int = 1024
    words: int = 151936
    reduction: str = "none"
    frozen: bool = False
    counted: float = 1.0  # the share of the rows that are not ignored


CASES = {
    "Each token's": Case(),
    "Their mean": Case(reduction="mean"),
    "Their mean, three in four ignored": Case(reduction="mean", counted=0.25),
    "A frozen head": Case(frozen=True),
    "A frozen head, 8192 rows": Case(rows=8192, frozen=True),
    "512 rows of 4096": Case(rows=512, width=4096, reduction="mean"),
    "Each token's, 4096 wide": Case(width=4096, words=32000),
    "Each token's, 8192 wide": Case(width=8192, words=32000),
    "262,144 rows, 2 words": Case(rows=262144, words=2, reduction="mean"),
}


def _ours(x: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    outputs = "logprobs", *_METRICS
    return flashnorm.norm_linear_logprobs(x, weight, target, norm=None, outputs=outputs, reduction=reduction).logprobs


def _plain(x: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    return -F.cross_entropy(F.linear(x, weight).float(), target, reduction=reduction)


def _trl(x: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    """As its trainers call it, on the rows that count."""
    from trl.kernels import ChunkedLogProbFunction  # noqa: PLC0415

    counted = target >= 0
    found = ChunkedLogProbFunction.apply(x[counted], weight, None, target[counted], 1.0, 32768, None, 1.0, _METRICS)[0]
    return found.mean() if reduction == "mean" else found.new_zeros(target.shape).masked_scatter(counted, found)


def _steps(case: Case) -> dict[str, timing.Step]:
    x, weight = random_leaf(case.rows, case.width), random_leaf(case.words, case.width, deviation=0.02)
    target = torch.randint(case.words, (case.rows,), device=x.device)
    target[torch.rand(case.rows, device=x.device) >= case.counted] = -100
    leaves = [x, weight.requires_grad_(not case.frozen)][: 2 - case.frozen]
    upstream = torch.randn((case.rows,) if case.reduction == "none" else (), device=x.device)

    def step(function: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(function(x, weight, target, case.reduction), leaves, upstream)

    functions = {"flashnorm": _ours, "PyTorch, with no metrics": _plain}
    functions |= {"TRL": _trl} if importlib.util.find_spec("trl") else {}
    return {name: partial(step, function) for name, function in functions.items()}


def times_and_memory() -> Table:
    table = {}
    for name, case in CASES.items():
        steps = _steps(case)
        table[name] = timing.sustained_microseconds(steps, rounds=4)
        table[name] |= {f"{label}, MiB": timing.peak_bytes(step) / 2**20 for label, step in steps.items()}
        print(name, table[name], flush=True)
    return table
