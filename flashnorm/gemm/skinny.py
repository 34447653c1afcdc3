"""Plans the skinny kernel, for layers on a few rows that need no gradient. It reads the weights where they lie."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from flashnorm.gemm.call import Layer, PostNormCall, PreNormCall, total_rank
from flashnorm.gemm.conversions import add_rounding, is_transposed
from flashnorm.gemm.kernels.skinny.config import (
    STRIP,
    TILE_ROWS,
    SkinnyConfig,
    SkinnyLayer,
    SkinnyTensors,
    SkinnyTiling,
    Upcoming,
)
from flashnorm.gemm.products import adapters_in
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.fields import NO_NORM, NormFields
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, View

NAME = "skinny"  # of the route, and in `verify`'s record
SKINNY_LINEAR = "flashnorm.gemm.kernels.skinny.linear:SkinnyLinear"
MOST_ROWS = 64

_MOST_TILES = 4  # more rows take a second CTA, which finds the weights in L2
_SLOTS_BYTES = 96 * 1024  # so that two CTAs share an SM
_PREFETCHED_BYTES = 2**24  # which memory delivers during a short attention
_MOST_WEIGHTS_FOR_TWO_CTAS = 2**23  # beyond, cuBLAS is faster on that many rows
_STRIPS, _SPLITS = (1, 2, 3, 4, 6), (1, 2, 4, 8)
_WARPS_AND_REGISTERS = {1: (8, 80), _MOST_TILES: (4, 176)}  # by the tiles. The registers are for the sums and x.
_SPLITTING_BYTES = 50_000  # that an SM would read in the time that a cluster's sum takes
_SLOWDOWN = 1.4  # like the last, fitted to an H200
_MOST_VALUES_FOR_STATISTICS = 2**14  # that a CTA reads in the time of a norm's pass


def takes(build: Builder, clearance: str, rows: int, layers: Sequence[Layer], norm: NormFields) -> bool:
    """Tests and `verify` force or withhold the tiled kernels, and mean those."""
    if not build.gpu.fuses or clearance in (trust.ALWAYS, trust.NEVER) or group_count(norm) is not None:
        return False
    matrices = [x for layer in layers for x in (layer.weight, layer.lora_a, layer.lora_b) if x is not None]
    if any([is_transposed(x) or x.numel() == 0 or x.shape[0] % 8 or x.shape[1] % 8 for x in matrices]):
        return False
    dtypes = [{x.dtype for x in field if x is not None} for field in zip(*[layer[:4] for layer in layers], strict=True)]
    if any([len(x) > 1 for x in dtypes]) or any([layer.lora_mask is not None for layer in layers]):
        return False
    weights = [layer.weight for layer in layers]
    is_large = sum([x.numel() for x in weights]) > _MOST_WEIGHTS_FOR_TWO_CTAS
    is_few = build.by_size("skinny", 0 < rows <= (TILE_ROWS * _MOST_TILES if is_large else MOST_ROWS))
    return is_few and (clearance == trust.OPEN or trust.is_open(build.gpu.number, NAME, None))


def _tiles(build: Builder, rows: int) -> int:
    return 1 if build.by_size("one tile", rows <= TILE_ROWS) else _MOST_TILES


def _clusters(strips: int, widths: Sequence[int], gated: bool) -> int:
    return sum([-(-width * (1 + gated) // (STRIP * strips)) for width in widths])


def _tilings(tiles: int, depth: int, itemsize: int, input_bytes: Sequence[int]) -> list[SkinnyTiling]:
    """Each has the fewest turns that its slots and registers allow. `input_bytes` are of a value of x, and of each of
    the norm's vectors."""
    (warps, registers), unit, found = _WARPS_AND_REGISTERS[tiles], 128 // itemsize, []
    for strips, splits in itertools.product(_STRIPS, _SPLITS):
        by_slot = _SLOTS_BYTES // (warps * STRIP * strips * itemsize)
        by_registers = 16 * (registers - 4 * strips * tiles) // (tiles * input_bytes[0] + sum(input_bytes[1:]))
        if most := min(by_slot, by_registers) // unit:
            units = -(-depth // (unit * warps * splits))
            found.append(SkinnyTiling(strips, tiles, warps, splits, unit * -(-units // -(-units // most))))
    return found


def _tiling(choices: list[SkinnyTiling], widths: Sequence[int], depth: int, gated: bool, card: gpu.Gpu) -> SkinnyTiling:
    """So that the busiest SM reads the least. All batches with as many tiles take the same kernel."""

    def cost(x: SkinnyTiling) -> float:
        ctas, turns = _clusters(x.strips, widths, gated) * x.splits, -(-depth // (x.splits * x.depth))
        read_bytes = -(-ctas // card.sms) * turns * x.depth * (2 * STRIP * x.strips + (x.tiles > 1) * x.rows / 2)
        # Over several turns, an SM has enough in flight only with two CTAs. A third would have to wait.
        is_slow = ctas > 2 * gpu.concurrent_ctas(card, x.splits) or (ctas <= card.sms and turns > x.warps)
        return read_bytes * _SLOWDOWN**is_slow + (x.splits > 1) * _SPLITTING_BYTES / x.tiles

    return min(choices, key=lambda x: (cost(x), x.splits, -x.strips))


def _upcoming(build: Builder, weights: Sequence[View]) -> list[Upcoming]:
    """As much of each row of those that can be read where they lie."""
    weights = [x for x in weights if x.has_aligned_rows(ALIGNMENT)]
    most = -(-_PREFETCHED_BYTES // (128 * max(sum([x.shape[0] for x in weights]), 1))) * 128
    return [Upcoming(build.matrix(x), min(x.shape[1] * x.dtype.itemsize, most)) for x in weights]


def _alike(build: Builder, matrices: Sequence[View | None]) -> list[Any]:
    """Where some layers have one, the others get an empty one."""
    like = next(filter(None, matrices), None)
    return [like and build.matrix(x or build.scratch((0, 0), like.dtype)) for x in matrices]


def _launch(
    build: Builder,
    dtype: torch.dtype,
    x: View,
    norm: NormFields,
    columns: Sequence[Sequence[View | None]],
    scales: Sequence[float],
    kind: Any,
    activation: str | None = None,
    residual: View | None = None,
    upcoming: Sequence[View] = (),
) -> None:
    """`columns` has each matrix of a `SkinnyLayer`, for all layers, and `kind` is the config's norm."""
    layers = [*map(SkinnyLayer._make, zip(*[_alike(build, column) for column in columns], scales, strict=True))]
    inputs: list[Any] = [*map(build.matrix, (x, norm.weight, norm.bias))]
    tensors = SkinnyTensors(*inputs, norm.eps, norm.weight_offset, layers, build.matrix(residual))  # type: ignore[call-arg]
    (rows, depth), weights = inputs[0].view.shape, [layer.weight.view for layer in layers]
    gated, itemsize = activation is not None and len(layers) == 2, weights[0].dtype.itemsize
    tiles, widths = _tiles(build, rows), [y.shape[0] for y in weights]
    choices = _tilings(tiles, depth, itemsize, [y.view.dtype.itemsize for y in inputs if y is not None])
    tiling = _tiling(choices, widths[gated:], depth, gated, build.gpu)
    ctas = -(-rows // tiling.rows) * _clusters(tiling.strips, widths[gated:], gated) * tiling.splits
    config = SkinnyConfig(dtype, tiling, kind, activation, gated, build.are_settled(weights))
    build.launch(
        SKINNY_LINEAR, config, tensors=tensors, upcoming=_upcoming(build, upcoming if tiles == 1 else ()), ctas=ctas
    )
    build.note_dependent_launch(written=[layer.out.view for layer in layers])


def _kind_of(norm: NormFields, dtype: torch.dtype) -> str | None:
    """fp16 lacks the range for x times the weight. Only these two offsets are sure to be exact in bf16."""
    if not norm.present:
        return None
    is_lazy = dtype == torch.bfloat16 and norm.bias is None and norm.weight_offset in (0, 1)
    return "layer" if norm.centred else "lazy" if is_lazy else "rms"


def _add_layers(
    build: Builder,
    call: PreNormCall,
    dtype: Any,
    outs: Sequence[View],
    activation: str | None = None,
    residual: View | None = None,
    upcoming: Sequence[View] = (),
) -> None:
    """Any adapters' first products take a launch of their own."""
    x, layers, norm, kind = call.x, call.layers, call.norm, _kind_of(call.norm, dtype)
    whole = build.scratch((rowwise.count_tokens(x, 1), total_rank(layers)), dtype)
    low_ranks = {i: whole.narrow(1, first, layers[i].rank) for i, first in adapters_in(layers)}
    if low_ranks:
        downs, nothing = [layers[i].lora_a for i in low_ranks], [None] * len(low_ranks)
        first = downs, nothing, nothing, nothing, [*low_ranks.values()]
        scales = [layers[i].lora_scale for i in low_ranks]
        _launch(build, dtype, x, norm, first, scales, "weighted" if kind == "lazy" else kind)
    weights, biases, _, ups = zip(*[layer[:4] for layer in layers], strict=True)
    columns = weights, biases, [*map(low_ranks.get, range(len(layers)))], ups, outs
    _launch(build, dtype, x, norm, columns, [1.0] * len(layers), kind, activation, residual, upcoming)


def add_start(build: Builder, call: PreNormCall, outs: Sequence[View], activation: str | None) -> Route:
    """With an activation, each of `outs` is its result."""
    x, dtype, unfused = call.x, outs[0].dtype, {}
    reads = {"rms": 1, "layer": 2}.get(_kind_of(call.norm, dtype) or "", 0)
    if reads * TILE_ROWS * _tiles(build, rowwise.count_tokens(x, 1)) * x.shape[-1] > _MOST_VALUES_FOR_STATISTICS:
        call = call._replace(x=rowwise.add_norm(build, x, call.norm, build.scratch(x.shape, dtype)), norm=NO_NORM)
        unfused["norm"] = "each of the skinny kernel's CTAs would compute all rows' statistics"
    _add_layers(build, call, dtype, outs, activation)
    return Route(NAME, unfused)


def add_end(build: Builder, call: PostNormCall, dtype: Any, upcoming: Sequence[View]) -> Route:
    """A norm takes a pass, since a CTA has only a few of a row's columns. The `upcoming` weights are prefetched while
    the kernel before this one runs."""
    total, late = call.out, call.residual_after_norm
    if call.norm.present:
        total = call.prenorm or build.scratch(total.shape, dtype if late else total.dtype)
    layer = PreNormCall(call.x, [call.layer], call.clearance, None, NO_NORM)
    _add_layers(build, layer, dtype, [total], None, None if late else call.residual, upcoming)
    if not call.norm.present:
        return Route(NAME)
    rowwise.add_norm(build, total, call.norm, call.out, residual=call.residual if late else None)
    if call.rounded_out is not None:
        add_rounding(build, call.out, call.rounded_out)
    return Route(NAME, {"norm": "the skinny kernel's CTAs each hold only a few of a row's columns"})
