"""The attention workloads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import flashnorm
from benchmarks.workload import Workload, random_leaf
from flashnorm import Norm, Rope
from flashnorm.verify.invocation import Invocation


def tables(length: int, head_dim: int) -> Rope:
    frequencies = 10000.0 ** -(torch.arange(0, head_dim, 2, device="cuda") / head_dim)
    angles = torch.arange(length, device="cuda")[:, None] * frequencies
    return Rope(angles.cos(), angles.sin())


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_dim: int = 128
    causal: bool = False
    value_dim: int | None = None

    def times(self, factor: int) -> "Shape":
        return self._replace(batch=self.batch * factor)


def pffn(heads: int, sequences: int = 768, affine: bool = False) -> Workload:
    """Sequences of 1 to 1024 queries and 128 keys."""
    return packed_pffn(
        heads, torch.randint(1, 1025, (sequences,), generator=torch.Generator().manual_seed(0)), 128, affine
    )


def packed_pffn(heads: int, lengths: torch.Tensor, keys: int, affine: bool = False) -> Workload:
    q = random_leaf(int(lengths.sum()), heads, 128)
    k, v = (random_leaf(len(lengths) * keys, heads, 128, deviation=128**-0.5) for _ in range(2))
    q_weight, q_bias, out_weight = (
        random_leaf(heads * 128, mean=x, deviation=0.1) if affine else None for x in (1, 0, 1)
    )
    invocation = Invocation(
        flashnorm.flashnorm_attn_varlen_func,
        q,
        k,
        v,
        F.pad(lengths.cumsum(0), (1, 0)).to("cuda", torch.int32),
        torch.arange(len(lengths) + 1, device="cuda", dtype=torch.int32) * keys,
        int(lengths.max()),
        keys,
        activation="gelu_tanh",
        softmax_scale=1.0,
        q_norm=Norm("layer", q_weight, q_bias, across_heads=True),
        out_norm=Norm("rms", out_weight, across_heads=True),
        inner_residual=True,
        outer_residual=True,
    )
    return Workload("Attention", [q, k, v], invocation, q.nbytes)


def softmax(shape: Shape, everywhere: bool) -> Workload:
    """A weighted RMSNorm on each head of q and k, then RoPE; or, if `everywhere`, on q, k, v and the output."""
    q = random_leaf(shape.batch, shape.queries, shape.heads, shape.head_dim)
    sizes = shape.head_dim, shape.value_dim or shape.head_dim
    k, v = (random_leaf(shape.batch, shape.keys, shape.key_heads, size) for size in sizes)
    steps: dict[str, Any] = {
        f"{place}_norm": Norm("rms", random_leaf(shape.head_dim, mean=1.0, deviation=0.1))
        for place in (("q", "k", "v", "out") if everywhere else ("q", "k"))
    }
    if not everywhere:
        steps |= {"q_rope": tables(shape.queries, shape.head_dim), "k_rope": tables(shape.keys, shape.head_dim)}
    invocation = Invocation(flashnorm.flashnorm_attn_func, q, k, v, causal=shape.causal, **steps)
    return Workload("Attention", [q, k, v], invocation, q.nbytes)


def with_score_changes(shape: Shape, *, bias: bool, **options: Any) -> Workload:
    """With no norms. The bias is learned, and the batch shares it."""
    q, k, v = (random_leaf(shape.batch, shape.queries, shape.heads, shape.head_dim) for _ in range(3))
    options |= {"attn_bias": random_leaf(shape.heads, shape.queries, shape.keys)} if bias else {}
    invocation = Invocation(flashnorm.flashnorm_attn_func, q, k, v, causal=shape.causal, **options)
    return Workload("Dropout and bias", [q, k, v], invocation, q.nbytes)


BERT = Shape(64, 512, 512, 12, 12, head_dim=64)
SWIN = Shape(8192, 49, 49, 3, 3, head_dim=32)
HSTU = Shape(32, 1024, 1024, 4, 4, head_dim=64, causal=True)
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
    "dropout": lambda times: with_score_changes(BERT.times(times), bias=False, dropout_p=0.1),
    "bias": lambda times: with_score_changes(BERT.times(times), bias=True),
    "t5": lambda times: with_score_changes(BERT.times(times), bias=True, dropout_p=0.1),
    "swin": lambda times: with_score_changes(SWIN.times(times), bias=True),
    "hstu": lambda times: with_score_changes(HSTU.times(times), bias=True, activation="silu"),
}
