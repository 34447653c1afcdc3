"""`norm_mlp` and the loss, beside torch.compile, quack and Liger-Kernel. Each table is of µs."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flashnorm
from benchmarks.workload import EPS, compiled, random_leaf
from flashnorm import Norm, reference
from flashnorm.verify import timing

Table = dict[str, dict[str, float]]
Calls = dict[str, Callable[[], Tensor]]

# rows, width, hidden width, whether it is SwiGLU after RMSNorm, or else GELU with biases after LayerNorm
MLPS = {
    "Qwen3-0.6B": (16384, 1024, 3072, True),
    "Llama-3.2-1B": (16384, 2048, 8192, True),
    "ViT-base": (50432, 768, 3072, False),
}
HEADS = {"Qwen3-0.6B": (16384, 1024, 151936), "Llama-3.2-1B": (16384, 2048, 128256)}


def _training_steps(calls: Calls, leaves: list[Tensor]) -> dict[str, timing.Step]:
    upstream = torch.randn_like(calls["flashnorm"]())
    return {
        name: lambda call=call: torch.autograd.grad(call(), leaves, upstream, allow_unused=True)
        for name, call in calls.items()
    }


def _mlp(rows: int, width: int, hidden: int, gated: bool) -> tuple[Calls, list[Tensor]]:
    from quack.mlp import mlp_func  # noqa: PLC0415

    x, down = random_leaf(rows, width), random_leaf(width, hidden, deviation=hidden**-0.5)
    gate, up, both = (random_leaf(count * hidden, width, deviation=width**-0.5) for count in (1, 1, 2))
    gamma, beta, up_bias, down_bias = (random_leaf(size) for size in (width, width, hidden, width))
    given: dict[str, Any] = {"norm": Norm("rms", gamma), "activation": "silu", "gate_weight": gate}
    if not gated:
        given = {"norm": Norm("layer", gamma, beta), "activation": "gelu", "up_bias": up_bias, "down_bias": down_bias}
    normalise = compiled(reference.normalise)

    def by_quack() -> Tensor:
        """It has GELU only by tanh, and wants the gate and up as one matrix."""
        first = (both, down, "swiglu") if gated else (up, down, "gelu_tanh_approx", up_bias, down_bias)
        return mlp_func(normalise(x, given["norm"]), *first, tuned=False) + x

    calls = {
        "flashnorm": partial(flashnorm.norm_mlp, x, up, down, residual=x, **given),
        "torch.compile": partial(compiled(reference.norm_mlp), x, up, down, residual=x, **given),
        "quack": by_quack,
    }
    return calls, [x, gate, up, both, down, gamma, beta, up_bias, down_bias]


def mlps() -> Table:
    table = {}
    for name, shape in MLPS.items():
        calls, leaves = _mlp(*shape)
        table[f"{name}, forward"] = timing.side_by_side({x: torch.no_grad()(call) for x, call in calls.items()}, 15)
        table[f"{name}, training step"] = timing.side_by_side(_training_steps(calls, leaves), 15)
    return table


def _loss(rows: int, width: int, words: int) -> tuple[Calls, list[Tensor]]:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy  # noqa: PLC0415

    x, weight, gamma = random_leaf(rows, width), random_leaf(words, width, deviation=0.02), random_leaf(width)
    target, norm = torch.randint(words, (rows,), device="cuda"), Norm("rms", gamma)
    normalise = partial(F.rms_norm, x, (width,), gamma, EPS)

    def by_quack(chunk_size: int) -> Tensor:
        return chunked_linear_cross_entropy(normalise(), weight, target, chunk_size, use_scaled_exp=True)

    calls = {
        "flashnorm": partial(flashnorm.norm_linear_cross_entropy, x, weight, target, norm=norm),
        "torch.compile": partial(compiled(reference.norm_linear_cross_entropy), x, weight, target, norm=norm),
        **{f"quack, chunks of {size}": partial(compiled(by_quack), size) for size in (4096, 8192)},
    }
    if importlib.util.find_spec("liger_kernel") is not None:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss  # noqa: PLC0415

        calls["Liger"] = lambda: LigerFusedLinearCrossEntropyLoss()(weight, normalise(), target)
    return calls, [x, weight, gamma]


def losses() -> Table:
    return {name: timing.sustained_microseconds(_training_steps(*_loss(*shape))) for name, shape in HEADS.items()}
