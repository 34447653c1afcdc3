"""Why a GEMM is left to cuBLAS. Each function returns the reason, or None. `saved` counts the 16-bit values that fusing
would keep from moving to or from memory."""

from collections.abc import Sequence

from flashnorm.gemm import heuristics
from flashnorm.gemm.heuristics import Wave
from flashnorm.gemm.products import Product
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.program import Builder

SLOWER = "that is faster at this shape"


def _obstacle(
    build: Builder, clearance: str, m: int, ns: Sequence[int], ks: Sequence[int], wave: Wave, saved: int
) -> str | None:
    """The clearance comes last: it may warn."""
    if not build.gpu.fuses:
        return gpu.ROWWISE_ONLY
    if m == 0 or any([size == 0 or size % 8 != 0 for size in (*ns, *ks)]):
        return "a size of the layer is 0, or no multiple of 8"
    if wave.ctas == 0:
        return "a row is too wide for the SMs that would share it"
    n, k, costs = sum(ns), sum(ks), trust.measured_costs(build.gpu) or heuristics.H200_COSTS
    pays = heuristics.pays(wave, m, n, k, saved, len(ns) * len(ks), costs)
    if clearance != trust.ALWAYS and not build.by_size((*ns, *ks), pays):
        return SLOWER
    return None if trust.is_open(build.gpu.number, clearance, heuristics.size_class(n, k)) else trust.SWITCHED_OFF


def for_table(
    build: Builder, clearance: str, m: int, ns: Sequence[int], ks: Sequence[int], saved: int, *, gated: bool = False
) -> str | None:
    wave = heuristics.table_wave(heuristics.table_widths(ns, gated), build.gpu, gated)
    return _obstacle(build, clearance, m, ns, ks, wave, saved)


def for_sum(build: Builder, clearance: str, m: int, product: Product, has_addend: bool, saved: int) -> str | None:
    """cuBLAS reads and writes the result again for each further term, and for an addend. `saved` comes on top."""
    saved += 2 * m * product.width * (len(product.inputs) - 1 + has_addend)
    return for_table(build, clearance, m, [product.width], product.depths, saved) if saved or product.fp8 else SLOWER


def for_whole_rows(
    build: Builder, clearance: str, m: int, n: int, ks: Sequence[int], saved: int, is_fp32: bool = False
) -> str | None:
    wave = heuristics.post_norm_wave(sum(ks), max(n, 1), build.gpu, is_fp32)
    return _obstacle(build, clearance, m, [n], ks, wave, saved)


def for_lazy_norm(build: Builder, clearance: str, saved: int, multiply_adds: int, centred: bool) -> str | None:
    """In a GEMM that is fused anyway."""
    costs = trust.measured_costs(build.gpu) or heuristics.H200_COSTS
    pays = heuristics.lazy_norm_pays(saved, multiply_adds, centred, costs)
    return None if clearance == trust.ALWAYS or build.by_size("lazy norm", pays) else SLOWER
