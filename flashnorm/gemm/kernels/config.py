"""What the GEMM kernels are compiled for, and their run-time arguments."""

from enum import StrEnum, auto
from typing import Any, NamedTuple

import torch

from flashnorm.device.config import Array, Float, Int, NormConfig
from flashnorm.device.philox import Dropout

TILE_M, TILE_K = 128, 64
STRIPS = MMA_WARPS = 8  # of 16 rows in a tile; on Hopper, each has a warp that multiplies
QUEUE_WORDS = 32
EPILOGUE_WARPS = {"sm90": 3, "sm100": 8}
FP8_ROWS, FP8_COLUMNS = 128, 64  # of a tile of `quantise.py`
FP8_BLOCK = 2 * TILE_K  # one step of a sum in FP8
ADAPTER_WARPS, ADAPTER_ROWS = 4, 32  # of a CTA of `adapters.py`, the rows in the forward


class Tiling(NamedTuple):
    columns: int
    cluster: int
    spans_row: bool  # the cluster has all tiles of a row, and shares A; otherwise it has one column's, and shares B
    prefetches: bool  # the next tile's operands into L2
    paired: bool  # on Blackwell, a cluster of two shares its MMAs, and each CTA holds half of B


class Gemm(NamedTuple):
    generation: str
    dtype: torch.dtype
    k_major: bool  # whether B's rows in memory run along the sum, as those of a forward's weight do
    tiling: Tiling
    gated: bool = False  # a tile's halves are the same columns of two weights
    fp8: bool = False  # the first product's values are each two of e4m3, and its rows and columns have scales

    @property
    def result_columns(self) -> int:
        return self.tiling.columns // (1 + self.gated)


class LazyConfig(NamedTuple):
    centred: bool
    ragged_k: bool  # whether a centred row ends within a tile


class Config(NamedTuple):
    gemm: Gemm
    lazy: LazyConfig | None = None
    width: int = 0  # of the result, if there is an epilogue
    options: Any = None  # the epilogue's own


class FoldConfig(NamedTuple):
    dtype: torch.dtype
    norm: NormConfig

    @property
    def scaled(self) -> bool:
        return self.dtype == torch.float16 and self.norm.weight_dtype is not None


class NormOptions(NamedTuple):
    norm: NormConfig
    residual_after_norm: bool = False
    from_standardised: bool = False  # the backward reads (x - mean) * rstd in place of x


def column_tiles(width: int, tiling: Tiling) -> int:
    return -(-width // tiling.columns)


def exchanges_in_memory(width: int, tiling: Tiling) -> bool:
    """Whether the CTAs that hold a row swap its moments through L2."""
    return column_tiles(width, tiling) > 1 and not tiling.spans_row


class Grid(NamedTuple):
    """The work is a table with a cell for each cluster's tiles. It is walked in bands of rows, column by column, so
    that the cells in progress share what they read."""

    clusters: Int
    rows: Int
    columns: Int
    band: Int
    queue: Array  # zeroed int32 [cluster, QUEUE_WORDS]: see `schedule.py`
    wanted: Array | None = None  # int32. If it has an entry and that is 0, the kernel does nothing.


class TeamTensors(NamedTuple):
    """For CTAs that swap moments through L2: see `team.py`. A set of slots has one for each tile of a row."""

    counters: Array  # zeroed int32 [2]
    slots: Array  # zeroed: two sets for each epilogue warp of a team's column
    slots_apart: Array  # a set for each strip


class FoldLayer(NamedTuple):
    weight: Array
    bias: Array | None
    folded: Array | None
    terms: Array  # [3, N]: gets the inverse scales, the row sums and bias'


class Terms(NamedTuple):
    """For each column of a product. The first two come from `fold.py`, or the scales from `quantise.py`."""

    scales: Array | None = None
    row_sums: Array | None = None
    biases: Array | None = None


class LayerTensors(NamedTuple):
    """A sum of products, each of an input and a weight. A gated layer has two weights for each input, and two terms."""

    inputs: list[Array]
    weights: list[list[Array]]
    terms: list[Terms]
    out: Array | None  # if there is no epilogue


class LazyTensors(NamedTuple):
    x: Array
    statistics: Array  # gets them, unless it has no rows
    eps: Float


class Conversion(NamedTuple):
    """`destination = source * scale * factors`, in the destination's dtype."""

    source: Array
    destination: Array
    scale: Float
    factors: Array | None  # fp32 [rows, 1]


class Resizing(NamedTuple):
    """`destination = source + addend`, cut to the destination's shape or padded with zeros."""

    source: Array
    destination: Array
    addend: Array | None = None


class Fp8Phase(StrEnum):
    """Either the first three launches round a matrix, or the last two."""

    SAMPLE = auto()
    GUESSED = auto()
    REPAIR = auto()
    MEASURE = auto()
    MEASURED = auto()


class Fp8Pass(NamedTuple):
    phase: Fp8Phase
    activation: str | None  # if the matrices are what `HiddenUnits.backward` makes of the inputs


class Fp8Copy(NamedTuple):
    """Its rows have a guess and a peak each. Those of a transposed copy share one, unless they are measured."""

    values: Array  # int8
    guesses: Array  # zeroed int32, like the next
    peaks: Array
    scales: Array  # gets one for each row


class Fp8Target(NamedTuple):
    """What to make of a matrix."""

    by_rows: Fp8Copy | None
    transposed: Fp8Copy | None
    sums: Array | None = None  # of its columns, over each 32 rows
    factors: Array | None = None  # multiply its rows, for a measured transposed copy
    in_16_bits: Array | None = None  # of a matrix that the pass computes


class Compressed(NamedTuple):
    """One or two matrices in e4m3, for a later pass. Each eight neighbours have a scale, so they need no bound. Two
    matrices take turns along a row."""

    values: Array  # with one matrix's shape: int8, or for two of any 16-bit dtype
    exponents: Array  # [row, column / 8], of any 16-bit dtype: a byte for each matrix's scale


class Fp8Blocks(NamedTuple):
    """A matrix in e4m3, with a scale for each `FP8_BLOCK` values of a row. An epilogue can measure so few itself."""

    values: Array  # int8
    exponents: Array  # int8 [row, block]: those bits of each scale. A row is padded to whole words.


class Normalising(NamedTuple):
    """How a pass makes a norm's result of its input."""

    rstd: Array
    mean: Array | None
    weight: Array | None  # like the next, a table of one row or more
    bias: Array | None
    weight_offset: Float
    rows_each: Int | None  # as in `Settings`


class Fp8Job(NamedTuple):
    inputs: list[Array]
    targets: list[Fp8Target]
    compressed: Compressed | None = None  # further inputs
    norm: Normalising | None = None
    stretches: Int = 0  # the CTAs that share a tile's rows


class Settings(NamedTuple):
    """Of an epilogue's norm."""

    weight: Array | None
    bias: Array | None
    statistics: Array
    eps: Float
    weight_offset: Float
    rows_each: Int | None = None  # in a group, if the weight and the bias are tables: see `groups.py`


class Mask(NamedTuple):
    """Of a matrix, which is one head of sample 0 to `philox.py`."""

    dropout: Dropout
    head: Int


class Adapter(NamedTuple):
    """See `adapters.py`."""

    mask: Mask | None
    down: Array
    low_rank: Array


class Gate(NamedTuple):
    """Multiplies the product before a residual is added."""

    table: Array
    rows_each: Int
    product: Array  # gets it without the gate, unless it has no rows


class SumTensors(NamedTuple):
    """The first two may be fp32."""

    residual: Array
    out: Array
    gate: Gate | None
    mask: Mask | None  # of the product


class PlacedTensors(NamedTuple):
    out: Array  # from the stream's first row to its last
    samples: Int
    tokens: Int
    gap: Int  # rows


class PostNormTensors(NamedTuple):
    settings: Settings
    residual: Array | None  # it may be fp32, and then so is all that it is added to
    out: Array
    prenorm: Array  # the norm's input; it has no rows unless it is wanted
    gate: Gate | None
    mask: Mask | None  # of what the residual is added to
    rounded: Array | None  # an fp32 result in 16 bits


class GradientTensors(NamedTuple):
    settings: Settings
    x: Array
    upstream: Array | None  # another gradient of the norm's result
    residual: Array | None  # one of its input, of dx's dtype
    dx: Array  # may be fp32
    normalised: Array | None
    # [parameter, partial, channel], of the parameters' gradients. For an adaptive norm, a list with each one's partials
    # as `GroupSums` takes them, or with its whole gradient if each row is a group.
    partials: Array
    rounded: Array | None  # dx in 16 bits, after any mask
    mask: Mask | None


class ActivationTensors(NamedTuple):
    hidden: Array | None
    kept: list[Array]  # for the backward: nothing, the activation's slope, or the gate's and up's products
    mask: Mask | None  # of the hidden layer, and so of the slope
    compressed: Compressed | None = None  # in the place of `kept`
    in_fp8: Fp8Blocks | None = None  # the hidden layer


class ActivationGradientTensors(NamedTuple):
    kept: list[Array]
    gradients: list[Array]  # of the products
    hidden: Array | None  # is rebuilt here, for a gated layer
    addend: Array | None  # another gradient of the hidden layer
    mask: Mask | None  # of a gated layer


class DeltaTensors(NamedTuple):
    attended: Array
    remainders: Array  # of its rounding
    out: Array  # its gradient
    delta: Array  # [sample, head, token]
    zeroed: list[Array]  # like `out`: the halves of dQ's fp32 sums, or none


class ExponentialTensors(NamedTuple):
    """See `epilogues/exponential.py`. Its option says whether `out` gets the products, and not the exponentials."""

    targets: Array  # int32
    target_logits: Array
    rounded_target_logits: Array | None
    peaks: Array  # from an earlier launch; or it has no rows
    new_peaks: Array  # zeroed int32
    overflowed: Array  # a zeroed int32
    out: Array | None
    sums: Array  # this and the next two are [column tile, row]
    moments: Array | None  # the sums of each exponential times its exponent to base 2
    rivals: Array | None  # above 0 if an argmax would prefer one of the tile's words to the target
    softcap: Float | None
    scale: Float
