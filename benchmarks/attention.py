"""The attention workloads, each with flashnorm and its peers as functions of the same inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashnorm
from benchmarks.workload import EPS, Contender, Workload, compiled, random_leaf
from flashnorm import Norm, Rope


def _flash_attn(name: str, *inputs: Tensor, **options: Any) -> Tensor:
    from flash_attn import cute  # noqa: PLC0415

    out: Tensor = getattr(cute, name)(*inputs, **options)[0]
    return out


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2])
    return out.transpose(1, 2)


def tables(length: int, head_dim: int) -> Rope:
    frequencies = 10000.0 ** -(torch.arange(0, head_dim, 2, device="cuda") / head_dim)
    angles = torch.arange(length, device="cuda")[:, None] * frequencies
    return Rope(angles.cos(), angles.sin())


def plain_norm_rope(x: Tensor, weight: Tensor, rope: Rope | None) -> Tensor:
    y = F.rms_norm(x, weight.shape, weight, EPS)
    if rope is None:
        return y
    (a, b), cos, sin = y.chunk(2, dim=-1), rope.cos[:, None], rope.sin[:, None]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).to(x.dtype)


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_dim: int = 128
    causal: bool = False

    def times(self, factor: int) -> "Shape":
        return self._replace(batch=self.batch * factor)


def pffn(heads: int, sequences: int = 768, affine: bool = False) -> Workload:
    """Sequences of 1 to 1024 queries and 128 keys."""
    lengths = torch.randint(1, 1025, (sequences,), generator=torch.Generator().manual_seed(0))
    packing: dict[str, Any] = {
        "cu_seqlens_q": F.pad(lengths.cumsum(0), (1, 0)).to("cuda", torch.int32),
        "cu_seqlens_k": torch.arange(sequences + 1, device="cuda", dtype=torch.int32) * 128,
        "max_seqlen_q": 1024,
        "max_seqlen_k": 128,
    }
    q = random_leaf(int(lengths.sum()), heads, 128)
    k, v = (random_leaf(sequences * 128, heads, 128, deviation=128**-0.5) for _ in range(2))
    parameters = [random_leaf(heads * 128, mean=mean, deviation=0.1) for mean in (1, 0, 1) if affine]
    q_weight, q_bias, out_weight = parameters or (None, None, None)
    gdpa = functools.partial(flashnorm.flashnorm_attn_varlen_func, activation="gelu_tanh", softmax_scale=1.0, **packing)
    flash = functools.partial(_flash_attn, "flash_attn_varlen_func", **packing)

    @compiled
    def before(q: Tensor) -> Tensor:
        return F.layer_norm(q.flatten(1), (heads * 128,), q_weight, q_bias, EPS).view_as(q)

    @compiled
    def after(out: Tensor, q1: Tensor, q: Tensor) -> Tensor:
        return F.rms_norm((out + q1).flatten(1), (heads * 128,), out_weight, EPS).view_as(q) + q

    def unfused(attention: Callable[..., Tensor]) -> Tensor:
        q1 = before(q)
        out: Tensor = after(attention(q1, k, v), q1, q)
        return out

    block: dict[str, Any] = {
        "q_norm": Norm("layer", q_weight, q_bias, across_heads=True),
        "out_norm": Norm("rms", out_weight, across_heads=True),
        "inner_residual": True,
        "outer_residual": True,
    }
    contenders: dict[str, Contender] = {
        "fused: flashnorm": lambda: gdpa(q, k, v, **block),
        "bare: flash-attn": lambda: flash(q, k, v),
        "unfused: flash-attn": lambda: unfused(flash),
        "own bare: flashnorm": lambda: gdpa(q, k, v),
        "own unfused: flashnorm": lambda: unfused(gdpa),
    }
    return Workload("Attention", [q, k, v, *parameters], contenders, q.shape, [q, k, v])


def softmax(shape: Shape, everywhere: bool) -> Workload:
    """A weighted RMSNorm on each head of q and k, then RoPE; or, if `everywhere`, on q, k, v and the output."""
    q = random_leaf(shape.batch, shape.queries, shape.heads, shape.head_dim)
    k, v = (random_leaf(shape.batch, shape.keys, shape.key_heads, shape.head_dim) for _ in range(2))
    places = ("q", "k", "v", "out") if everywhere else ("q", "k")
    weights = [random_leaf(shape.head_dim, mean=1.0, deviation=0.1) for _ in places]
    ropes = [None if everywhere else tables(x.shape[1], shape.head_dim) for x in (q, k)] + [None]
    flash = functools.partial(_flash_attn, "flash_attn_func", causal=shape.causal)
    cudnn = functools.partial(_cudnn, causal=shape.causal)
    ours = functools.partial(flashnorm.flashnorm_attn_func, causal=shape.causal)

    @compiled
    def before(*inputs: Tensor) -> list[Tensor]:
        return [plain_norm_rope(x, weights[place], ropes[place]) for place, x in enumerate(inputs)]

    @compiled
    def after(out: Tensor) -> Tensor:
        return plain_norm_rope(out, weights[3], None)

    def unfused(attention: Callable[..., Tensor]) -> Tensor:
        out: Tensor = after(attention(*before(q, k, v))) if everywhere else attention(*before(q, k), v)
        return out

    steps: dict[str, Any] = {f"{p}_norm": Norm("rms", weight) for p, weight in zip(places, weights, strict=True)}
    contenders: dict[str, Contender] = {
        "fused: flashnorm": lambda: ours(q, k, v, q_rope=ropes[0], k_rope=ropes[1], **steps),
        "bare: flash-attn": lambda: flash(q, k, v),
        "bare: cuDNN": lambda: cudnn(q, k, v),
        "unfused: flash-attn": lambda: unfused(flash),
        "unfused: cuDNN": lambda: unfused(cudnn),
        "own bare: flashnorm": lambda: ours(q, k, v),
        "own unfused: flashnorm": lambda: unfused(ours),
    }
    return Workload("Attention", [q, k, v, *weights], contenders, q.shape, [q, k, v])


VIT = Shape(256, 256, 256, 16, 16, head_dim=64)
LLM = Shape(4, 4096, 4096, 32, 8, causal=True)
POOLING = Shape(64, 128, 4096, 8, 8)

# Each takes a multiplier for the number of sequences.
WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "pffn-h2": lambda times: pffn(2, 768 * times),
    "pffn-h4": lambda times: pffn(4, 768 * times),
    "pffn-h8": lambda times: pffn(8, 768 * times),
    "pffn-h4-affine": lambda times: pffn(4, 768 * times, affine=True),
    "vit": lambda times: softmax(VIT.times(times), everywhere=True),
    "llm-4k": lambda times: softmax(LLM.times(times), everywhere=False),
    "llm-1k": lambda times: softmax(Shape(16 * times, 1024, 1024, 32, 8, causal=True), everywhere=False),
    "dit": lambda times: softmax(Shape(2 * times, 4608, 4608, 24, 24), everywhere=False),
    "llm-4k-all": lambda times: softmax(LLM.times(times), everywhere=True),
    "pooling": lambda times: softmax(POOLING.times(times), everywhere=True),
}
