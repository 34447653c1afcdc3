"""The tiles and clusters, the grid, and the cost model that says whether to fuse. The constants are from an H200,
but `verify` measures a Blackwell's costs."""

from collections.abc import Sequence
from typing import NamedTuple

from flashnorm.gemm.kernels.config import TILE_M, Grid, Tiling, column_tiles
from flashnorm.runtime.gpu import Gpu
from flashnorm.runtime.trust import Costs

MOST_PARTS = 32  # tiles of a row that swap moments
_COLUMNS, _GATED_COLUMNS = (256, 192, 128, 64), (256, 128)
_FP32_COLUMNS = {"sm90": (192, 128, 64), "sm100": (128, 64)}  # for an epilogue that holds its strip in fp32
_BAND, _WEIGHT_BYTES_IN_L2 = 8, 16 * 2**20
_DEEPEST_PREFETCH = 1024
_FEWEST_TEAMS = 4
_ODD_PENALTY, _EVEN_PENALTY = 6, 3  # what cuBLAS takes longer at such a size, in aligned products
_HALF_A_WAVE = 2**20  # results
_LONGEST_UNSPLIT_SUM, _FEWEST_TILED_ROWS = 1024, 16  # in cuBLAS's kernels for such a size
_FP8_SAVING_PERCENT = 45  # of a product's time
_SHORTEST_GATED_SUM_TO_ROUND, _SHORTEST_SUM_TO_ROUND, _WIDEST_AFTER_BLOCKS = 1024, 3072, 8192
_LAZY_SLOWDOWN_PERCENT, _CENTRED_LAZY_SLOWDOWN_PERCENT = 3, 20  # of a GEMM with an epilogue, on an H100
_NORM_MOVES, _CENTRED_NORM_MOVES = 3, 5  # that take as long as an epilogue does for a value
_STRADDLING_SLOWDOWN_PERCENT = 35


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

H200_COSTS = Costs(move=185, launch=1_100_000_000, slowdown_percent=2)
# Blackwell's races, by the larger of a layer's two sizes, up to which each holds
SIZE_CLASSES = {"narrow": 1024, "medium": 3072, "wide": 2**31}
_FEWEST_COLUMNS_TO_PAIR = 128


def size_class(n: int, k: int) -> str:
    return next(name for name, largest in SIZE_CLASSES.items() if max(n, k) <= largest)


def _can_pair(columns: int, card: Gpu) -> bool:
    return card.generation == "sm100" and columns >= _FEWEST_COLUMNS_TO_PAIR


def _columns(widths: tuple[int, ...], choices: tuple[int, ...] = _COLUMNS) -> int:
    """A tile costs about as much as 64 more columns, for its share of A."""
    return min(choices, key=lambda columns: sum(-(-width // columns) for width in widths) * (columns + 64))


def table_widths(widths: Sequence[int], gated: bool) -> tuple[int, ...]:
    """A gate and its up projection share their tiles, as one layer."""
    return (sum(widths),) if gated else tuple(widths)


def table_tiling(widths: tuple[int, ...], card: Gpu, gated: bool = False, k_of_sum: int | None = None) -> Tiling:
    """An epilogue leaves few stages, so a short sum with a residual prefetches."""
    columns = _columns(widths, _GATED_COLUMNS if gated else _COLUMNS)
    prefetches = k_of_sum is not None and k_of_sum <= _DEEPEST_PREFETCH
    return Tiling(columns, cluster=2, spans_row=False, prefetches=prefetches, paired=_can_pair(columns, card))


def post_norm_tiling(k: int, width: int, card: Gpu, is_fp32: bool = False) -> Tiling:
    columns, sms = _columns((width,), _FP32_COLUMNS.get(card.generation, _COLUMNS) if is_fp32 else _COLUMNS), card.sms
    parts, prefetches = -(-width // columns), k <= _DEEPEST_PREFETCH
    chosen = next(x for x in _CLUSTERINGS if parts <= x.most_parts and k <= x.most_k)
    if chosen.spans_row:
        return Tiling(columns, chosen.cluster, True, prefetches, paired=False)
    # A team runs whole or not at all, so beside another kernel a large one leaves many SMs idle.
    largest_team = max(sms // _FEWEST_TEAMS, 2)
    # Alone, a CTA moves half again as many bytes through shared memory, which costs more than a few idle SMs do.
    if _can_pair(columns, card) and 2 * parts <= largest_team:
        return Tiling(columns, 2, False, prefetches, paired=True)
    idles_many = sms % (chosen.cluster * parts) >= max(parts, sms // 16) or chosen.cluster * parts > largest_team
    return Tiling(columns, 1 if idles_many else chosen.cluster, False, prefetches, paired=False)


class Wave(NamedTuple):
    """What a full GPU computes at a time."""

    ctas: int  # 0 if the kernel cannot run
    tiles_in_row: int
    columns: int
    sms: int


def table_wave(widths: tuple[int, ...], card: Gpu, gated: bool = False) -> Wave:
    tiling, sms = table_tiling(widths, card, gated), card.sms
    return Wave(sms, sum([column_tiles(width, tiling) for width in widths]), tiling.columns, sms)


def post_norm_wave(k: int, width: int, card: Gpu, is_fp32: bool) -> Wave:
    tiling, sms = post_norm_tiling(k, width, card, is_fp32), card.sms
    parts = column_tiles(width, tiling)
    together = parts if tiling.spans_row else parts * tiling.cluster
    fits = parts <= MOST_PARTS and together <= max(sms // 2, 2)
    return Wave(fits * sms // together * together, parts, tiling.columns, sms)


def post_norm_overhead(m: int, k: int, width: int, card: Gpu, *, is_fp32: bool, centred: bool) -> int:
    """In values moved. No product hides the last wave's norm. And rows that straddle sectors slow the loads, unless a
    cluster shares those. On Blackwell, any such loss is part of what `verify` measures."""
    if card.generation != "sm90":
        return 0
    tiling = post_norm_tiling(k, max(width, 1), card, is_fp32)
    last_wave = card.sms * TILE_M * tiling.columns * (_CENTRED_NORM_MOVES if centred else _NORM_MOVES)
    slowdown = _STRADDLING_SLOWDOWN_PERCENT * (k % 16 != 0 and tiling.cluster == 1)
    return last_wave + m * width * k * slowdown // (100 * H200_COSTS.move)


def wave_work(wave: Wave, m: int, k: int) -> int:
    """The multiply-adds that the whole GPU has room for while a fused GEMM's waves run."""
    waves = ((m + TILE_M - 1) // TILE_M * wave.tiles_in_row + wave.ctas - 1) // wave.ctas
    return waves * wave.sms * TILE_M * wave.columns * k


def pays(wave: Wave, m: int, n: int, k: int, saved_moves: int, gemms: int, costs: Costs) -> bool:
    """Whether a fused GEMM beats `gemms` of cuBLAS's plus `saved_moves` values moved. cuBLAS's finer tiles waste half a
    wave, but no more than a quarter of the work."""
    tile = TILE_M * wave.columns * k
    fused = wave_work(wave, m, k) * (100 + costs.slowdown_percent) // 100 + costs.launch * (2 - gemms)
    excess = fused - m * n * k - saved_moves * costs.move
    return excess < wave.sms * tile // 2 and 4 * excess < m * n * k


def lazy_norm_pays(saved_moves: int, multiply_adds: int, centred: bool, costs: Costs) -> bool:
    slowdown = _CENTRED_LAZY_SLOWDOWN_PERCENT if centred else _LAZY_SLOWDOWN_PERCENT
    return 100 * saved_moves * costs.move > slowdown * multiply_adds


def padding_pays(m: int, k: int, n: int, copied: int, is_odd: bool, costs: Costs) -> bool:
    """For a product of cuBLAS's with a size that is no multiple of 8. Its kernels for those have large tiles, so a
    small result takes as long as one that fills half the GPU. Copies of unaligned rows, often made in
    pieces, take 2.5 times as long as reading and writing them would."""
    work = m * n * k
    if min(m, n) >= _FEWEST_TILED_ROWS:
        work = max((m + -m % TILE_M) * (n + -n % TILE_M) * k, _HALF_A_WAVE * min(k, _LONGEST_UNSPLIT_SUM))
    return work * (_ODD_PENALTY if is_odd else _EVEN_PENALTY) > 5 * copied * costs.move + costs.launch


def fp8_pays(m: int, n: int, k: int, products: int, costs: Costs) -> bool:
    """A pass reads each operand, and writes half as much for each product that takes it. A weight's gradient has a
    further operand of m by n."""
    moves = ((2 + products) * m * k + 3 * n * k + 3 * (products - 1) * m * n) // 2
    return products * m * n * k * _FP8_SAVING_PERCENT > 100 * (moves * costs.move + 3 * products * costs.launch)


def epilogue_rounds_faster(k: int, gated: bool, next_width: int) -> bool:
    """Than a pass, for a hidden layer. The products must hide the epilogue, and a wide next layer loses more by
    changes of scale than the pass takes."""
    return (
        k >= (_SHORTEST_GATED_SUM_TO_ROUND if gated else _SHORTEST_SUM_TO_ROUND) and next_width <= _WIDEST_AFTER_BLOCKS
    )


def fp8_pays_in_head(chunk: int, rows: int, words: int, k: int, products: int, costs: Costs) -> bool:
    """For a chunk of the rows. Its logits' gradient is read twice, and the weight is rounded once for all chunks."""
    moves = (4 + products) * chunk * words // 2 + 2 * words * k * chunk // rows + 8 * chunk * k
    return products * chunk * words * k * _FP8_SAVING_PERCENT > 100 * (moves * costs.move + 8 * costs.launch)


def _cells(tiling: Tiling, rows: int, tiles: int) -> tuple[int, int]:
    row_tiles = -(-rows // TILE_M)
    return (row_tiles, 1) if tiling.spans_row else (-(-row_tiles // tiling.cluster), tiles)


def table_grid(tiling: Tiling, rows: int, k: int, widths: tuple[int, ...], ctas: int) -> Grid:
    height, columns = _cells(tiling, rows, sum([column_tiles(width, tiling) for width in widths]))
    band = _BAND if 2 * k * sum(widths) > _WEIGHT_BYTES_IN_L2 else 1
    return Grid(min(ctas // tiling.cluster, height * columns), height, columns, band, queue=None)


def post_norm_grid(tiling: Tiling, rows: int, width: int, ctas: int) -> Grid:
    """Whole teams, and if they are more than a cluster, a spare one: see `kernels/team.py`."""
    height, columns = _cells(tiling, rows, column_tiles(width, tiling))
    teams = min(ctas // tiling.cluster // columns, height) + (columns > 1)
    return Grid(teams * columns, height, columns, band=1, queue=None)
