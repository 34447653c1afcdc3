"""What the row-wise kernels are compiled for, and how they spread a token over threads.

A head is cut into vectors. With RoPE a thread takes them in units of two, such that the pairs stay within a unit. A
power of two of neighbouring lanes takes a head. A norm across heads gives a whole token to one CTA, as does a head
too wide for a warp; otherwise the heads are independent.
"""

import math
from typing import NamedTuple

import torch

from flashnorm.device.config import Array, Float, Int, NormConfig, RopeConfig, Tables

MAX_THREADS = 512
MAX_VALUES = 32  # of one row in one thread
MAX_WIDTH = MAX_THREADS * MAX_VALUES
MAX_ROWS = 2**30 - 1024  # leaves room to add a window to a row number in 32 bits
MOST_SUMMING_WARPS, TERMS_IN_FLIGHT = 32, 16  # in a CTA of the reduction, and for each of its threads
_THREADS_FOR_HEADS = 256
_WIDEST_FOR_A_WARP = 32 * MAX_VALUES
_USUAL_VALUES, _USUAL_VECTORS = 16, 5  # of a thread, at most


class Layout(NamedTuple):
    vector: int  # values
    lanes: int  # for one head
    fragments: int  # the vectors in one thread
    threads: int
    padded: bool  # whether a row's threads have room for more than its values

    @classmethod
    def of(cls, spanned_heads: int, head_dim: int, half: int, interleaved: bool) -> "Layout | None":
        """`half` is RoPE's, or 0. None if the rows are too wide."""
        vector = (
            math.gcd(8, head_dim, head_dim // 2, 2 * half if interleaved else half) if half else math.gcd(8, head_dim)
        )
        unit, usual = 2 if half else 1, -(-head_dim // _USUAL_VALUES)
        usual = usual if head_dim > _WIDEST_FOR_A_WARP else max(usual, -(-head_dim // (vector * _USUAL_VECTORS)))
        lanes = min(1 << (usual - 1).bit_length(), 32, (1 << (MAX_THREADS // spanned_heads).bit_length()) // 2)
        if spanned_heads == 1 and head_dim > _WIDEST_FOR_A_WARP:
            lanes = min(-(-usual // 32) * 32, MAX_THREADS)
        if lanes == 0 or (fragments := unit * -(-head_dim // (unit * vector * lanes))) * vector > MAX_VALUES:
            return None
        threads = _THREADS_FOR_HEADS if spanned_heads == 1 and lanes <= 32 else 32 * -(-spanned_heads * lanes // 32)
        padded = fragments * vector * lanes != head_dim or (spanned_heads > 1 and threads != spanned_heads * lanes)
        return cls(vector, lanes, fragments, threads, padded)


class Config(NamedTuple):
    dtype: torch.dtype
    spanned_heads: int  # by the norm
    head_dim: int
    rank: int
    packed: bool  # whether there are boundaries, outside which the rows are 0
    norm: NormConfig | None
    rope: RopeConfig | None
    residual: bool  # is added to the result, or to the gradient
    sums_by_cta: bool = False  # a CTA has many rows with the same parameters, and adds up their gradients

    @property
    def layout(self) -> Layout:
        half, interleaved = (0, False) if self.rope is None else (self.rope.half, self.rope.interleaved)
        layout = Layout.of(self.spanned_heads, self.head_dim, half, interleaved)
        assert layout is not None
        return layout


class SumConfig(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # of the gradients
    vector: int  # the channels of a lane


class Settings(NamedTuple):
    """The run-time arguments besides the activations."""

    cu_seqlens: Array | None
    seqused: Array | None
    weight: Array | None  # this and the bias are vectors, which repeat over the heads, or [head, channel]
    bias: Array | None
    tables: Tables
    eps: Float
    weight_offset: Float
    token_stride: Int  # how many tokens the grid takes at a time
    # [statistic, token], for a GEMM beside the norm. The forward writes them. With them, the backward reads
    # (x - mean) * rstd in place of x.
    statistics: Array | None
