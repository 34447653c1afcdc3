"""The host's choices: the tiles and clusters, whether to fuse, and the grid. The constants are from an H200."""

import functools
from typing import NamedTuple

from flashnorm.gemm.variant import TILE_ROWS, Tiling, column_tiles
from flashnorm.runtime.routes import runs_while_tracing

MOST_PARTS = 32  # tiles of a row that swap moments
_COLUMNS = (256, 192, 128, 64)
_BAND, _WEIGHT_BYTES_IN_L2 = 8, 16 * 2**20
_DEEPEST_PREFETCH = 1024

# For a norm after a product. The first row that fits counts: (most tiles in a row, most depth, cluster, spans_row)
_CLUSTERS = (
    (1, 2**31, 2, False),
    (2, 512, 2, True),
    (3, 2**31, 1, False),
    (2**31, 2**31, 2, False),
)

# Costs in multiply-adds of the tensor cores: moving a 16-bit value to or from memory, and starting a fused kernel
_MOVE, _START = 185, 1_100_000_000
_SLOWDOWN_PERCENT = 2  # of a fused main loop


def _columns(widths: tuple[int, ...]) -> int:
    """A tile costs about as much as 64 more columns, for its share of A."""
    return min(_COLUMNS, key=lambda columns: sum(-(-width // columns) for width in widths) * (columns + 64))


@functools.lru_cache(maxsize=4096)
def pre_norm_tiling(widths: tuple[int, ...]) -> Tiling:
    return Tiling(_columns(widths), cluster=2, spans_row=False, prefetches=False)


@functools.lru_cache(maxsize=4096)
def post_norm_tiling(depth: int, width: int, multiprocessors: int) -> Tiling:
    columns = _columns((width,))
    parts = -(-width // columns)
    cluster, spans_row = next(row[2:] for row in _CLUSTERS if parts <= row[0] and depth <= row[1])
    if not spans_row and multiprocessors % (cluster * parts) >= max(parts, multiprocessors // 16):
        cluster = 1  # pairs would leave too many multiprocessors idle
    return Tiling(columns, cluster, spans_row, prefetches=depth <= _DEEPEST_PREFETCH)


class Wave(NamedTuple):
    """What a full GPU computes at a time."""

    ctas: int  # 0 if the kernel cannot run
    tiles_in_row: int
    columns: int
    multiprocessors: int


@runs_while_tracing
def pre_norm_wave(widths: tuple[int, ...], multiprocessors: int) -> tuple[int, ...]:
    """The fields of a Wave."""
    tiling = pre_norm_tiling(widths)
    return multiprocessors, sum([column_tiles(width, tiling) for width in widths]), tiling.columns, multiprocessors


@runs_while_tracing
def post_norm_wave(depth: int, width: int, multiprocessors: int) -> tuple[int, ...]:
    tiling = post_norm_tiling(depth, width, multiprocessors)
    parts = column_tiles(width, tiling)
    together = parts if tiling.spans_row else parts * tiling.cluster
    fits = parts <= MOST_PARTS and together <= max(multiprocessors // 2, 2)
    return fits * multiprocessors // together * together, parts, tiling.columns, multiprocessors


def pays(wave: Wave, rows: int, depth: int, width: int, saved_moves: int) -> bool:
    """Whether a fused product beats cuBLAS's plus `saved_moves` values moved. Its finer tiles waste half a wave, but no
    more than a quarter of the work."""
    tile = TILE_ROWS * wave.columns * depth
    waves = ((rows + TILE_ROWS - 1) // TILE_ROWS * wave.tiles_in_row + wave.ctas - 1) // wave.ctas
    fused = waves * (wave.multiprocessors * tile * (100 + _SLOWDOWN_PERCENT) // 100) + _START
    work = rows * width * depth
    excess = fused - work - saved_moves * _MOVE
    return bool(rows > 0) and bool(excess < wave.multiprocessors * tile // 2) and bool(4 * excess < work)


def _cells(tiling: Tiling, rows: int, tiles: int) -> tuple[int, int]:
    row_tiles = -(-rows // TILE_ROWS)
    return (row_tiles, 1) if tiling.spans_row else (-(-row_tiles // tiling.cluster), tiles)


def pre_norm_grid(tiling: Tiling, rows: int, depth: int, widths: tuple[int, ...], ctas: int) -> tuple[int, ...]:
    """The fields of schedule.Grid."""
    height, columns = _cells(tiling, rows, sum([column_tiles(width, tiling) for width in widths]))
    band = _BAND if 2 * depth * sum(widths) > _WEIGHT_BYTES_IN_L2 else 1
    return min(ctas // tiling.cluster, height * columns), height, columns, band


def post_norm_grid(tiling: Tiling, rows: int, width: int, ctas: int) -> tuple[int, ...]:
    """The same with whole rows of clusters, so that the CTAs that share a row reach it together."""
    height, columns = _cells(tiling, rows, column_tiles(width, tiling))
    return min(ctas // tiling.cluster // columns, height) * columns, height, columns, 1
