"""Measurements that each answer one question, as tables of µs: a label for each row, and a figure for each column."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

import flashnorm
from benchmarks import attention, linear, timing
from benchmarks.attention import LLM, POOLING, VIT, Shape, plain_norm_rope, softmax, tables
from benchmarks.holding import holding
from benchmarks.report import MODES
from benchmarks.workload import EPS, OURS, Workload, compiled, random_leaf
from flashnorm.attention import streaming_grid as plan
from flashnorm.attention.kernels.streaming.config import HEAD_DIMS
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.operator import forget_plans

Table = dict[str, dict[str, float]]
_SHARING = (
    "pffn-h2",
    "pffn-h4",
    "pffn-h8",
    "vit",
    "llm-4k",
    "llm-1k",
    "pooling",
    "pre-256x256",
    "pre-1024x1024",
    "post-1024x1024",
    "regrouped-1024x1024",
    "pre-affine-768x2304",
    "post-affine-3072x768",
    "post-affine-4096x4096",
)
_BARE = {"flashnorm": "own bare: flashnorm", "flash-attn": "bare: flash-attn"}


def head_sizes() -> Table:
    table = {}
    for head_dim in HEAD_DIMS[gpu.generation(0)]:
        workload = softmax(LLM._replace(head_dim=head_dim), everywhere=False)
        row = table[str(head_dim)] = {}
        for mode in MODES:
            steps = {f"{label}, {mode}": partial(getattr(workload, mode), name) for label, name in _BARE.items()}
            row |= timing.side_by_side(steps)
    return table


def key_routes() -> Table:
    table: Table = {}
    for everywhere in (True, False):
        for reads in (1, 2, 3, 4, 8):
            workload = softmax(POOLING._replace(batch=32, queries=128 * reads), everywhere)
            row = table[f"{'K and V' if everywhere else 'K with RoPE'}, {reads}"] = {}
            for label, on_load in (("On load", True), ("Own pass", False)):
                with mock.patch.object(plan, "normalises_on_load", return_value=on_load):
                    forget_plans()
                    row[label] = timing.gpu_microseconds(partial(workload.forward, OURS))
    forget_plans()
    return table


def norm_rope() -> Table:
    table = {}
    for label, shape, across_heads in (
        ("32 heads", (4, 4096, 32, 128), False),
        ("8 heads", (4, 4096, 8, 128), False),
        ("Across 40 heads", (4, 4096, 40, 128), True),
    ):
        x, rope = torch.randn(shape, device="cuda", dtype=torch.bfloat16), tables(shape[1], shape[3])
        weight = x.new_ones(shape[2:] if across_heads else shape[3:])
        norm = flashnorm.Norm("rms", weight, across_heads=across_heads)
        steps = {
            "flashnorm": partial(flashnorm.norm_rope, x, norm, rope),
            "torch.compile": partial(torch.compile(plain_norm_rope, dynamic=False), x, weight, rope),
            "Copy": partial(torch.empty_like(x).copy_, x),
        }
        table[label] = timing.side_by_side(steps)
    return table


def _time_route(step: timing.Step, *, fused: bool) -> float:
    with trust.forced() if fused else trust.withheld():
        return timing.gpu_microseconds(step)


def linear_routes() -> Table:
    table: Table = {}
    for shape in (
        (2048, 768, 768),
        (8192, 768, 768),
        (1024, 1024, 3072),
        (4096, 2048, 2048),
        (4096, 4096, 4096),
        (16384, 4096, 6144),
        (16384, 1024, 8192),
        (8192, 8192, 8192),
        (16384, 16384, 1024),
    ):
        row = table[" by ".join(map(str, shape))] = {}
        for name, make in (("Pre", linear.pre), ("Post", linear.post)):
            step = partial(make(*shape, 1, affine=name == "Pre").forward, OURS)
            row |= {f"{name}, {label}": _time_route(step, fused=label == "fused") for label in ("fused", "unfused")}
    return table


def _beside_quack(depth: int, width: int) -> dict[str, float]:
    from quack.gemm_interface import gemm_norm_act, gemm_rms  # noqa: PLC0415

    x, first, second = (tensor.detach() for tensor in linear.regrouped(linear.ROWS, depth, width, 1).inputs)
    norm, rstd_of = flashnorm.Norm("rms"), compiled(lambda x: (x.float().square().mean(-1) + EPS).rsqrt())

    def between() -> object:
        h, rstd = gemm_rms(x, first.T, eps=EPS, tuned=False)
        return gemm_norm_act(h, second.T, rstd, tuned=False)

    steps = {
        "`norm_linear`": partial(flashnorm.norm_linear, x, first, norm=norm),
        "Compiled rstd, `gemm_norm_act`": lambda: gemm_norm_act(x, first.T, rstd_of(x), tuned=False),
        "`linear_norm_linear`": partial(flashnorm.linear_norm_linear, x, first, second, norm=norm),
        "`gemm_rms`, `gemm_norm_act`": between,
    }
    return timing.side_by_side(steps)


def quack() -> Table:
    return {f"{depth} by {width}": _beside_quack(depth, width) for depth, width in linear.SIZES}


def host() -> Table:
    causal, short = softmax(Shape(1, 512, 512, 4, 4, causal=True), False), softmax(VIT._replace(batch=1), True)
    x, weight, gamma = random_leaf(16384, 256), random_leaf(256, 256), random_leaf(256)
    norm = flashnorm.Norm("rms", gamma)
    layers = {
        "`F.rms_norm`, then `F.linear`": lambda: F.linear(F.rms_norm(x, (256,), gamma, EPS), weight),
        "`norm_linear`": lambda: flashnorm.norm_linear(x, weight, norm=norm),
        "`linear_norm`": lambda: flashnorm.linear_norm(x, weight, norm=norm),
    }
    linears = Workload("", [x, weight, gamma], layers, x.shape, [x])
    calls = {
        "512 keys, causal: flash-attn": (causal, _BARE["flash-attn"]),
        "512 keys, causal: no norms": (causal, _BARE["flashnorm"]),
        "512 keys, causal: QK-norm and RoPE": (causal, OURS),
        "256 keys: four weighted norms": (short, OURS),
        **{label: (linears, label) for label in layers},
    }
    times = {
        title: timing.host_microseconds({label: partial(getattr(x, mode), name) for label, (x, name) in calls.items()})
        for mode, title in MODES.items()
    }
    return {label: {title: times[title][label] for title in times} for label in calls}


def sharing() -> Table:
    table: Table = {}
    workloads = attention.WORKLOADS | linear.WORKLOADS
    for name in _SHARING:
        workload = workloads[name](1)
        peer = next(contender for contender in workload.contenders if contender.startswith("bare"))
        steps = {"flashnorm": partial(workload.train, OURS), "Bare": partial(workload.train, peer)}
        table[name] = {f"{label}, alone": time for label, time in timing.side_by_side(steps, runs=10).items()}
        for sms in (16, 32):
            with holding(sms):
                table[name] |= {
                    f"{label}, {sms} held": time for label, time in timing.side_by_side(steps, runs=10).items()
                }
    return table


# name: (title, the first column's heading, measurement)
STUDIES: dict[str, tuple[str, str, Callable[[], Table]]] = {
    "head-sizes": ("No norms, at the shape of llm-4k", "Head size", head_sizes),
    "key-routes": (
        "Where to normalise K and V: the forward over 4096 keys",
        "Norms, and tiles that read a key",
        key_routes,
    ),
    "norm-rope": ("`norm_rope` forward, on 16,384 tokens", "Norm", norm_rope),
    "linear-routes": ("Fused, or cuBLAS and a row-wise kernel: the forward", "M, K and N", linear_routes),
    "quack": ("Beside quack's epilogues: the forward with RMSNorm", "K and N", quack),
    "sharing": ("A training step beside a kernel that holds SMs", "Workload", sharing),
    "host": ("Host time of a warm call", "Call", host),
}
