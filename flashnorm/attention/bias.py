"""Plans the kernels that arrange a bias for the others, and that sum its gradient."""

import dataclasses
import math

import torch
from torch import Tensor

from flashnorm.attention import operands, streaming_grid
from flashnorm.attention.call import Call
from flashnorm.attention.kernels.config import BiasTable, BlockLists, TableConfig
from flashnorm.attention.kernels.streaming.config import BIAS_TILE
from flashnorm.rowwise.plan import add_reduction
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import LAZY, View

ARRANGE = "flashnorm.attention.kernels.bias_table:ArrangeBias"
GRADIENT = "flashnorm.attention.kernels.streaming.bias_gradient_{}:BiasGradient"
_STRIP = 16
_MOST_PARTS_FOR_PYTORCH = 32  # our own sum suits many terms of few values


def with_four_dimensions(x: View) -> View:
    return x.as_strided((1, 1, 1, 1, *x.shape)[-4:], (0, 0, 0, 0, *x.strides)[-4:])


def _lengths(call: Call) -> tuple[int, int]:
    return min(call.max_seqlen_q, call.q.shape[-3]), min(call.max_seqlen_k, call.k.shape[-3])


def _varies(bias: View, axis: int) -> bool:
    return bias.shape[axis] > 1 and bias.strides[axis] != 0


def add_table(
    build: Builder, call: Call, rows: int, columns: int, *, transposed: bool = False, heads_together: int = 1
) -> BiasTable | None:
    """For a kernel whose tiles of scores have these sizes, and whose CTAs take so many heads through the same tiles."""
    if (bias := call.scores.bias) is None:
        return None
    bias, step = with_four_dimensions(build.copy(bias) if bias.misalignment == LAZY else bias), -1 if transposed else 1
    bias, lengths = bias.permute(0, 1, *(2, 3)[::step]), _lengths(call)[::step]
    full = (*bias.shape[:2], *lengths)
    sequences, heads, down, across = [max(size, 1) if _varies(bias, i) else 1 for i, size in enumerate(full)]
    dtype = call.q.dtype if bias.dtype == torch.bool else bias.dtype
    blocks = (sequences, heads, -(-down // _STRIP), -(-across // columns))
    entries = build.rows(build.scratch((*blocks, _STRIP * columns), dtype))
    lists = build.scratch((sequences, heads, -(-down // rows), 2 * blocks[3] + 1), torch.int32)
    table = BiasTable(entries, BlockLists(lists, int(not _varies(bias, 3))))
    source = dataclasses.replace(bias, dtype=torch.int8) if bias.dtype == torch.bool else bias
    packing = (call.cu_seqlens_q, call.cu_seqlens_k)[::step], (call.seqused_q, call.seqused_k)[::step]
    build.launch(
        ARRANGE,
        TableConfig(dtype, rows, columns, call.packed),
        bias=source.as_strided((*bias.shape, 1), (*bias.strides, 1)),
        table=table,
        flags=build.scratch(blocks, torch.int32),
        sides=(lengths, *[[*map(build.vector, pair)] for pair in packing]),
        heads_together=min(heads_together, heads),
    )
    return table


def _sum_partials(partials: Tensor, out: Tensor) -> None:
    out.copy_(partials.sum_to_size(out.shape))


def partials_of(build: Builder, sizes: tuple[int, ...], out: View) -> View:
    """Where a kernel writes the gradient, as [part, sequence, head, query, key]."""
    return out if build.by_size("bias in one part", sizes == out.shape) else build.scratch(sizes, torch.float32)


def add_total(build: Builder, partials: View, out: View) -> None:
    if partials is out:
        return
    is_long = build.by_size("many parts of a bias", partials.shape[0] > _MOST_PARTS_FOR_PYTORCH)
    if is_long and partials.shape[1:] == out.shape[1:] and out.is_contiguous():
        add_reduction(build, partials.view(1, partials.shape[0], 1, out.numel()), [out])
    else:
        build.call(_sum_partials, partials, out)


def add_gradient(build: Builder, call: Call, dout: View, statistics: View, delta: View, gradient: View) -> None:
    """q, k and v have been normalised and rotated. A CTA sums the terms of a tile, or one part of them."""
    out, lengths = with_four_dimensions(gradient), _lengths(call)
    counts = (call.sequences, call.q.shape[-2], *[max(-(-length // BIAS_TILE), 1) for length in lengths])
    is_summed = [size == 1 for size in out.shape]
    tiles = [1 if summed else count for summed, count in zip(is_summed, counts, strict=True)]
    terms = [count if summed else 1 for summed, count in zip(is_summed, counts, strict=True)]
    parts = streaming_grid.parts_of_sums(math.prod(tiles), math.prod(terms), build.gpu.sms)
    extent = [
        min(length, BIAS_TILE) if summed else length for summed, length in zip(is_summed[2:], lengths, strict=True)
    ]
    if any([own < size for own, size in zip(extent, out.shape[2:], strict=True)]):  # a maximum is overstated
        build.zero([gradient])
        out = out.as_strided((*out.shape[:2], *map(min, out.shape[2:], extent)), out.strides)
    if out.numel() == 0:
        return
    sizes, out = (parts, *out.shape[:2], *extent), out.unsqueeze(0)
    partials = partials_of(build, sizes, out)
    build.launch(
        GRADIENT,
        dataclasses.replace(call.config(build.gpu.generation), inner_residual=False, outer_residual=False),
        **operands.inputs_of(build, call),
        dout=build.rows(dout),
        statistics=statistics,
        delta=delta,
        partials=partials,
        settings=operands.settings_of(build, call, add_table(build, call, BIAS_TILE, BIAS_TILE)),
        tiles=tiles,
        terms=terms,
    )
    add_total(build, partials, out)
