"""Plans the skinny kernel, for layers on a few rows that need no gradient. It reads the weights where they lie."""

from collections.abc import Sequence
from typing import Any

from flashnorm.gemm.call import Layer, PostNormCall, PreNormCall, total_rank
from flashnorm.gemm.conversions import add_rounding, is_transposed
from flashnorm.gemm.kernels.skinny.config import STRIP, TILE_ROWS, SkinnyConfig, SkinnyLayer, SkinnyTensors
from flashnorm.gemm.products import adapters_in
from flashnorm.rowwise import plan as rowwise
from flashnorm.runtime import trust
from flashnorm.runtime.fields import NO_NORM, NormFields
from flashnorm.runtime.groups import group_count
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View

NAME = "skinny"  # of the route, and in `verify`'s record
SKINNY_LINEAR = "flashnorm.gemm.kernels.skinny.linear:SkinnyLinear"
MOST_ROWS = 64

_MOST_TILES = 4  # more rows take a second CTA, which finds the weights in L2
_PREFETCHED_BYTES = 2**24  # by all CTAs that run at once. Much more would push itself out of L2.
_CTAS_ON_AN_SM = 2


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
    is_few = build.by_size("skinny", 0 < rows <= MOST_ROWS)
    return is_few and (clearance == trust.OPEN or trust.is_open(build.gpu.number, NAME, None))


def _ctas(config: SkinnyConfig, rows: int, widths: Sequence[int]) -> int:
    return -(-rows // config.rows) * sum([-(-width // config.columns) for width in widths])


def _with_strips(config: SkinnyConfig, widths: Sequence[int], sms: int) -> SkinnyConfig:
    """So that the busiest SM reads the least. All batches with as many tiles take the same kernel."""
    choices = [config._replace(strips=strips) for strips in (1, 2, 4)[config.gated :]]
    read = 1 if config.tiles == 1 else config.rows
    return min(choices, key=lambda x: -(-_ctas(x, 1, widths) // sms) * (STRIP * x.strips + read))


def _alike(build: Builder, matrices: Sequence[View | None]) -> list[Any]:
    """Where some layers have one, the others get an empty one."""
    like = next(filter(None, matrices), None)
    return [like and build.matrix(x or build.scratch((0, 0), like.dtype)) for x in matrices]


def _launch(
    build: Builder,
    config: SkinnyConfig,
    x: View,
    norm: NormFields,
    columns: Sequence[Sequence[View | None]],
    scales: Sequence[float],
    residual: View | None = None,
) -> None:
    """`columns` has each matrix of a `SkinnyLayer`, for all layers."""
    layers = [*map(SkinnyLayer._make, zip(*[_alike(build, column) for column in columns], scales, strict=True))]
    rows, widths = rowwise.count_tokens(x, 1), [y.weight.view.shape[0] for y in layers[config.gated :]]
    config = _with_strips(config, widths, build.gpu.sms)
    ctas, weight = _ctas(config, rows, widths), layers[0].weight.view
    running_rows = min(ctas, _CTAS_ON_AN_SM * build.gpu.sms) * STRIP * config.strips
    inputs = [*map(build.matrix, (x, norm.weight, norm.bias))]
    build.launch(
        SKINNY_LINEAR,
        config,
        tensors=SkinnyTensors(*inputs, norm.eps, norm.weight_offset, layers, build.matrix(residual)),  # type: ignore[call-arg, arg-type]
        ctas=ctas,
        prefetched_bytes=min(weight.shape[1] * weight.dtype.itemsize, _PREFETCHED_BYTES // running_rows),
    )


def _add_layers(
    build: Builder,
    call: PreNormCall,
    dtype: Any,
    outs: Sequence[View],
    activation: str | None = None,
    residual: View | None = None,
) -> None:
    """Any adapters' first products take a launch of their own."""
    x, layers, norm, rows = call.x, call.layers, call.norm, rowwise.count_tokens(call.x, 1)
    tiles = 1 if build.by_size("one tile", rows <= TILE_ROWS) else _MOST_TILES
    config = SkinnyConfig(dtype, 1, tiles, norm.centred if norm.present else None, None, False)
    whole = build.scratch((rows, total_rank(layers)), dtype)
    low_ranks = {i: whole.narrow(1, first, layers[i].rank) for i, first in adapters_in(layers)}
    if low_ranks:
        downs, nothing = [layers[i].lora_a for i in low_ranks], [None] * len(low_ranks)
        scales = [layers[i].lora_scale for i in low_ranks]
        _launch(build, config, x, norm, [downs, nothing, nothing, nothing, [*low_ranks.values()]], scales)
    weights, biases, _, ups = zip(*[layer[:4] for layer in layers], strict=True)
    config = config._replace(activation=activation, gated=activation is not None and len(layers) == 2)
    columns = weights, biases, [*map(low_ranks.get, range(len(layers)))], ups, outs
    _launch(build, config, x, norm, columns, [1.0] * len(layers), residual)


def add_start(build: Builder, call: PreNormCall, outs: Sequence[View], activation: str | None) -> Route:
    """With an activation, each of `outs` is its result."""
    _add_layers(build, call, outs[0].dtype, outs, activation)
    return Route(NAME)


def add_end(build: Builder, call: PostNormCall, dtype: Any) -> Route:
    """A norm takes a pass, since a CTA has only a few of a row's columns."""
    total, late = call.out, call.residual_after_norm
    if call.norm.present:
        total = call.prenorm or build.scratch(total.shape, dtype if late else total.dtype)
    layer = PreNormCall(call.x, [call.layer], call.clearance, None, NO_NORM)
    _add_layers(build, layer, dtype, [total], residual=None if late else call.residual)
    if not call.norm.present:
        return Route(NAME)
    rowwise.add_norm(build, total, call.norm, call.out, residual=call.residual if late else None)
    if call.rounded_out is not None:
        add_rounding(build, call.out, call.rounded_out)
    return Route(NAME, {"norm": "the skinny kernel's CTAs each hold only a few of a row's columns"})
