"""A warp's turn of the weights: TMA brings it into the warp's own slot, and that warp asks for the next."""

from collections.abc import Callable, Sequence
from functools import partial

import cutlass
from cutlass import AddressSpace, Int32, cute
from cutlass.cute.nvgpu import cpasync

from flashnorm.device import ptx, tma
from flashnorm.device.barriers import Barriers
from flashnorm.device.control import Invariant, for_each, when
from flashnorm.device.tiles import WIDEST_BLOCK, Tile, lane_index
from flashnorm.device.vectors import Vector, address_of
from flashnorm.gemm.kernels.skinny.config import SkinnyConfig

_ROW_BYTES, _HALF_WORD = 2 * WIDEST_BLOCK, cutlass.BFloat16  # TMA moves an fp32 value as two of these


def describe(config: SkinnyConfig, weight: cute.Tensor) -> tma.Descriptor:
    parts = weight.element_type.width // 16
    start = cute.make_ptr(_HALF_WORD, weight.iterator.toint(), AddressSpace.gmem, assumed_align=16)
    stride = cute.assume(weight.stride[0] * parts, divby=8)
    layout = cute.make_layout((weight.shape[0], weight.shape[1] * parts), stride=(stride, 1))
    return tma.describe(cute.make_tensor(start, layout), config.columns, config.tiling.depth * parts)


def prefetch_rows(weight: cute.Tensor, size: Int32, warps: int) -> None:
    """For the whole grid: the first `size` bytes of each row, to L2."""

    def of_warp() -> None:
        first = cute.arch.block_idx()[0] * warps + (cute.arch.thread_idx()[0] >> 5)
        step = cute.arch.grid_dim()[0] * warps
        for_each(first, weight.shape[0], step, lambda row: ptx.prefetch_run_to_l2(address_of(weight, row, 0), size))

    when(lane_index() == 0, of_warp)


def row_of_quad() -> Int32:
    """Among eight rows of a weight. Neighbouring quads take rows four apart, which the swizzle keeps in other banks."""
    return (lane_index() >> 3) + (lane_index() & 4)


class WeightSlot(Invariant):
    def __init__(
        self,
        config: SkinnyConfig,
        sources: Sequence[tma.Descriptor],
        dtype: ptx.DType,
        smem: cutlass.memory.SmemAllocator,
        least_bytes: int,
    ) -> None:
        """Every warp's slot has room for `least_bytes`."""
        self.config, self.sources, self.dtype, self.parts = config, sources, dtype, dtype.width // 16
        self.warp = cute.arch.make_warp_uniform(Int32(cute.arch.thread_idx()[0] >> 5))
        like = Tile(Int32(0), config.columns, config.tiling.depth * self.parts, _HALF_WORD)
        self.loaded_bytes = like.size * (1 + config.gated)
        self.size = -(-max(self.loaded_bytes, least_bytes) // 1024) * 1024
        self.first = Int32(smem.allocate(self.size * config.tiling.warps, byte_alignment=1024).toint())
        like.address = self.first + self.warp * self.size
        self.tiles = [like.nth(i) for i in range(1 + config.gated)]
        self.full = Barriers(smem, config.tiling.warps, warps=1)

    def _for_sources(self, layer: Int32, action: Callable[[tma.Descriptor, Tile], None]) -> None:
        for i, source in enumerate(self.sources):
            if len(self.sources) == len(self.tiles):  # the CTA takes them all
                action(source, self.tiles[i])
            else:
                when(layer == i, partial(action, source, self.tiles[0]))

    def prefetch_descriptors(self) -> None:
        for atom, _ in self.sources:
            cpasync.prefetch_descriptor(atom)

    def prefetch(self, layer: Int32, row: Int32, column: Int32) -> None:
        self._for_sources(layer, partial(tma.prefetch_at, corner=(row, column * self.parts)))

    def start_loading(self, layer: Int32, row: Int32, column: Int32) -> None:
        self.full.expect(self.warp, self.loaded_bytes)
        corner = row, column * self.parts
        self._for_sources(layer, partial(tma.load_at, corner=corner, barrier=self.full.at(self.warp)))

    def wait(self, turn: Int32) -> None:
        self.full.wait(turn * self.config.tiling.warps + self.warp)

    def vector(self, first_row: int, first_column: int) -> Vector:
        """A lane's part of 8 rows and 32 columns. The rows of a gated MLP's second layer follow its first's."""
        (layer, first_row), row, words = divmod(first_row, self.config.columns), row_of_quad(), []
        block, offset = divmod(2 * self.parts * first_column, _ROW_BYTES)
        start = self.tiles[layer].address + (block * self.config.columns + first_row + row) * _ROW_BYTES
        for part in range(self.parts):
            twisted = ((self.parts * (lane_index() & 3) + part) ^ row) << 4
            words += ptx.load("shared", start + (twisted ^ offset), Int32, 4)
        return Vector(words, self.dtype, 8)
