"""Measurements that each answer one question, as tables of µs: a label for each row, and a figure for each column."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

import flashnorm
from benchmarks import attention, blocks, head, linear
from benchmarks.attention import LLM, POOLING, VIT, Shape, softmax, tables
from benchmarks.holding import holding
from benchmarks.workload import EPS, Workload, compiled, random_leaf
from flashnorm import reference
from flashnorm.attention import streaming_grid as plan
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.operator import forget_plans
from flashnorm.verify import timing
from flashnorm.verify.chart import MODES
from flashnorm.verify.contenders import OURS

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


HEAD_SIZES = (*[(size, size) for size in (32, 40, 48, 64, 72, 80, 96, 104, 112, 128, 192, 256)], (192, 128))


def head_sizes() -> Table:
    table = {}
    for head_dim, value_dim in HEAD_SIZES:
        key_heads = LLM.key_heads if head_dim == value_dim else LLM.heads  # or flash-attn has no backward
        workload = softmax(LLM._replace(head_dim=head_dim, value_dim=value_dim, key_heads=key_heads), everywhere=False)
        row = table[f"{head_dim}" if head_dim == value_dim else f"{head_dim}, values of {value_dim}"] = {}
        for mode in MODES:
            steps = {f"{label}, {mode}": partial(getattr(workload, mode), name) for label, name in _BARE.items()}
            row |= timing.side_by_side(steps, runs=15)
    return table


def few_queries() -> Table:
    table, names = {}, _BARE | {"cuDNN": "bare: cuDNN"}
    for batch, queries, key_heads in ((1, 1, 8), (1, 1, 32), (8, 1, 8), (1, 16, 8)):
        workload = softmax(Shape(batch, queries, 32768, 32, key_heads), everywhere=False)
        steps = {label: partial(workload.forward, name) for label, name in names.items()}
        table[f"{batch}, {queries}, {key_heads}"] = timing.side_by_side(steps)
    return table


def skewed() -> Table:
    batches = {"1024 of 128": [128] * 1024, "1 of 65,600, 1023 of 64": [65600] + [64] * 1023}
    workloads = {label: attention.packed_pffn(4, torch.tensor(lengths), 64) for label, lengths in batches.items()}
    times = {
        title: timing.side_by_side({label: partial(getattr(x, mode), OURS) for label, x in workloads.items()})
        for mode, title in MODES.items()
    }
    return {label: {title: times[title][label] for title in times} for label in batches}


def composed_steps(workload: Workload, name: str, mode: str) -> dict[str, timing.Step]:
    """As on a GPU that has only the row-wise kernels. The peer is cuDNN, or for PFFN flash-attn's softmax."""
    run = getattr(workload, mode)

    def in_passes() -> None:
        with flashnorm.backend("auto"), mock.patch.object(gpu, "fuses", return_value=False):
            run(OURS)

    peer = "unfused: flash-attn" if name.startswith("pffn") else "unfused: cuDNN"
    return {f"Composed, {mode}": in_passes, f"Peer, {mode}": partial(run, peer)}


def composed() -> Table:
    table: Table = {}
    for name in ("llm-4k", "vit", "pffn-h4"):
        workload, row = attention.WORKLOADS[name](1), table.setdefault(name, {})
        for mode in MODES:
            row |= timing.side_by_side(composed_steps(workload, name, mode), runs=10)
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
            "torch.compile": partial(compiled(reference.norm_rope), x, norm, rope),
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

    x, first, second = (tensor.detach() for tensor in linear.regrouped(linear.ROWS, depth, width, 1).invocation.args)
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


def _steps_of(call: Callable[[], torch.Tensor], leaves: list[torch.Tensor]) -> dict[str, timing.Step]:
    """With nothing around the call, which would count as its time."""
    upstream = torch.randn_like(call())
    forward = torch.no_grad()(call)
    return {"forward": forward, "train": lambda: torch.autograd.grad(call(), leaves, upstream, allow_unused=True)}


def host() -> Table:
    from flash_attn.cute import flash_attn_func  # noqa: PLC0415

    long, short = ([random_leaf(1, *shape) for _ in range(3)] for shape in ((512, 4, 128), (256, 16, VIT.head_dim)))
    weights, narrow = [random_leaf(128) for _ in range(2)], [random_leaf(VIT.head_dim) for _ in range(4)]
    norms = {f"{place}_norm": flashnorm.Norm("rms", w) for place, w in zip("qk", weights, strict=True)}
    four = {f"{place}_norm": flashnorm.Norm("rms", w) for place, w in zip([*"qkv", "out"], narrow, strict=True)}
    ours, rope = flashnorm.flashnorm_attn_func, tables(512, 128)
    x, weight, gamma = layer = [random_leaf(16384, 256), random_leaf(256, 256), random_leaf(256)]
    norm = flashnorm.Norm("rms", gamma)
    calls = {
        "512 keys, causal: flash-attn": (lambda: flash_attn_func(*long, causal=True)[0], long),
        "512 keys, causal: no norms": (lambda: ours(*long, causal=True), long),
        "512 keys, causal: QK-norm and RoPE": (
            lambda: ours(*long, causal=True, q_rope=rope, k_rope=rope, **norms),
            long + weights,
        ),
        "256 keys: four weighted norms": (lambda: ours(*short, **four), short + narrow),
        "`F.rms_norm`, then `F.linear`": (lambda: F.linear(F.rms_norm(x, (256,), gamma, EPS), weight), layer),
        "`norm_linear`": (lambda: flashnorm.norm_linear(x, weight, norm=norm), layer),
        "`linear_norm`": (lambda: flashnorm.linear_norm(x, weight, norm=norm), layer),
    }
    steps = {label: _steps_of(*call) for label, call in calls.items()}
    times = {title: timing.host_microseconds({x: steps[x][mode] for x in steps}) for mode, title in MODES.items()}
    return {label: {title: times[title][label] for title in times} for label in calls}


def sharing() -> Table:
    table: Table = {}
    workloads = attention.WORKLOADS | linear.WORKLOADS
    for name in _SHARING:
        workload = workloads[name](1)
        peer = "bare: flash-attn" if name in attention.WORKLOADS else "bare: cuBLAS"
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
    "few-queries": ("A few queries over 32,768 keys: the forward", "Batch, queries, key heads", few_queries),
    "skewed": ("PFFN on even and skewed batches", "Queries in a sequence", skewed),
    "composed": ("The composed route", "Workload", composed),
    "key-routes": (
        "Where to normalise K and V: the forward over 4096 keys",
        "Norms, and tiles that read a key",
        key_routes,
    ),
    "norm-rope": ("`norm_rope` forward, on 16,384 tokens", "Norm", norm_rope),
    "linear-routes": ("Fused, or cuBLAS and a row-wise kernel: the forward", "M, K and N", linear_routes),
    "quack": ("Beside quack's epilogues: the forward with RMSNorm", "K and N", quack),
    "mlps": ("A norm, an MLP and the residual", "Shape", blocks.mlps),
    "losses": ("The final norm, the head and the loss: a training step", "Shape", blocks.losses),
    "logprobs": ("The head's per-token results: a training step", "Log-probabilities", head.times_and_memory),
    "sharing": ("A training step beside a kernel that holds SMs", "Workload", sharing),
    "host": ("Host time of a warm call", "Call", host),
}
