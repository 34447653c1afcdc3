"""The tiles and clusters, the grid, and the cost model that says whether to fuse. The constants are from an H200."""

from typing import NamedTuple

from flashnorm.gemm.kernels.config import TILE_M, Grid, Tiling, column_tiles

MOST_PARTS = 32  # tiles of a row that swap moments
_COLUMNS = (256, 192, 128, 64)
_BAND, _WEIGHT_BYTES_IN_L2 = 8, 16 * 2**20
_DEEPEST_PREFETCH = 1024
_FEWEST_TEAMS = 4


class _Clustering(NamedTuple):
    most_parts: int
    most_k: int
    cluster: int
    spans_row: bool


# For a norm after a GEMM. The first that fits counts.
_CLUSTERINGS = (
    _Clustering(1, 2**31, 2, False),
    _Clustering(2, 512, 2, True),
    _Clustering(3, 2**31, 1, False),
    _Clustering(2**31, 2**31, 2, False),
)

# Costs in multiply-adds of the tensor cores: moving a 16-bit value to or from memory, and one more launch
_MOVE, _START = 185, 1_100_000_000
_SLOWDOWN_PERCENT = 2  # of a fused main loop


def _columns(widths: tuple[int, ...]) -> int:
    """A tile costs about as much as 64 more columns, for its share of A."""
    return min(_COLUMNS, key=lambda columns: sum(-(-width // columns) for width in widths) * (columns + 64))


def pre_norm_tiling(widths: tuple[int, ...]) -> Tiling:
    return Tiling(_columns(widths), cluster=2, spans_row=False, prefetches=False)


def post_norm_tiling(k: int, width: int, sms: int) -> Tiling:
    columns = _columns((width,))
    parts = -(-width // columns)
    chosen = next(x for x in _CLUSTERINGS if parts <= x.most_parts and k <= x.most_k)
    idles_many = not chosen.spans_row and sms % (chosen.cluster * parts) >= max(parts, sms // 16)
    # A team runs whole or not at all, so beside another kernel a large one leaves many SMs idle too.
    idles_many |= not chosen.spans_row and chosen.cluster * parts > max(sms // _FEWEST_TEAMS, 2)
    return Tiling(columns, 1 if idles_many else chosen.cluster, chosen.spans_row, prefetches=k <= _DEEPEST_PREFETCH)


class Wave(NamedTuple):
    """What a full GPU computes at a time."""

    ctas: int  # 0 if the kernel cannot run
    tiles_in_row: int
    columns: int
    sms: int


def pre_norm_wave(widths: tuple[int, ...], sms: int) -> Wave:
    tiling = pre_norm_tiling(widths)
    return Wave(sms, sum([column_tiles(width, tiling) for width in widths]), tiling.columns, sms)


def post_norm_wave(k: int, width: int, sms: int) -> Wave:
    tiling = post_norm_tiling(k, width, sms)
    parts = column_tiles(width, tiling)
    together = parts if tiling.spans_row else parts * tiling.cluster
    fits = parts <= MOST_PARTS and together <= max(sms // 2, 2)
    return Wave(fits * sms // together * together, parts, tiling.columns, sms)


def pays(wave: Wave, m: int, n: int, k: int, saved_moves: int, gemms: int) -> bool:
    """Whether a fused GEMM beats `gemms` of cuBLAS's plus `saved_moves` values moved. cuBLAS's finer tiles waste half a
    wave, but no more than a quarter of the work."""
    tile = TILE_M * wave.columns * k
    waves = ((m + TILE_M - 1) // TILE_M * wave.tiles_in_row + wave.ctas - 1) // wave.ctas
    fused = waves * (wave.sms * tile * (100 + _SLOWDOWN_PERCENT) // 100) + _START * (2 - gemms)
    excess = fused - m * n * k - saved_moves * _MOVE
    return excess < wave.sms * tile // 2 and 4 * excess < m * n * k


def _cells(tiling: Tiling, rows: int, tiles: int) -> tuple[int, int]:
    row_tiles = -(-rows // TILE_M)
    return (row_tiles, 1) if tiling.spans_row else (-(-row_tiles // tiling.cluster), tiles)


def pre_norm_grid(tiling: Tiling, rows: int, k: int, widths: tuple[int, ...], ctas: int) -> Grid:
    height, columns = _cells(tiling, rows, sum([column_tiles(width, tiling) for width in widths]))
    band = _BAND if 2 * k * sum(widths) > _WEIGHT_BYTES_IN_L2 else 1
    return Grid(min(ctas // tiling.cluster, height * columns), height, columns, band, queue=None)


def post_norm_grid(tiling: Tiling, rows: int, width: int, ctas: int) -> Grid:
    """With whole rows of clusters, so that the CTAs that share a row reach it together."""
    height, columns = _cells(tiling, rows, column_tiles(width, tiling))
    return Grid(min(ctas // tiling.cluster // columns, height) * columns, height, columns, band=1, queue=None)
