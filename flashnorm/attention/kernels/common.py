"""What the kernels of all families share: their sequences, their norms, and the saved statistics."""

import math

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.attention.kernels.config import OUT, AttentionConfig, Q, Settings
from flashnorm.device import ptx, vectors
from flashnorm.device.affine import StagedChannels
from flashnorm.device.control import Invariant
from flashnorm.device.fragments import quad_total
from flashnorm.device.jagged import Sequences
from flashnorm.device.norm import PaddedNorm, RowNorm
from flashnorm.device.rope import TileRotation
from flashnorm.device.tiles import FRAGMENT_COLUMNS, WarpRows, lane_index, read_accumulator, thread_rows
from flashnorm.device.transform import Transform


def sequences_of(settings: Settings, queries: cute.Tensor) -> tuple[Sequences, Sequences]:
    """The query side and the key side. `queries` is (row, channel, head, batch)."""
    count = Int32(queries.shape[3] if settings.cu_seqlens_q is None else cute.size(settings.cu_seqlens_q) - 1)
    return (
        Sequences(settings.cu_seqlens_q, count, Int32(queries.shape[0]), settings.seqused_q),
        Sequences(settings.cu_seqlens_k, count, settings.key_rows, settings.seqused_k),
    )


def allocate_parameter(
    config: AttentionConfig, smem: cutlass.memory.SmemAllocator, index: int, count: int = 1
) -> StagedChannels | None:
    """`index` counts each place's weight, then its bias."""
    if config.parameter_dtypes[index] is None:
        return None
    return StagedChannels.allocate(smem, config.tile_width(index // 2), count, config.channels_at(index // 2))


class Norms(Invariant):
    """A CTA's norms and rotations, with the parameters in shared memory."""

    def __init__(self, config: AttentionConfig, settings: Settings, staged: list[StagedChannels | None]) -> None:
        self.config, self.settings, self.staged = config, settings, staged

    def offset(self, index: int) -> Float32:
        """What to add to a parameter as it is staged."""
        place, is_bias = divmod(index, 2)
        return Float32(0.0) if is_bias else self.settings.weight_offsets[place]

    def stage(self, head: Int32, key_head: Int32) -> None:
        """For the whole CTA."""
        for index, staged in enumerate(self.staged):
            if staged is not None:
                own_head = head if index // 2 in (Q, OUT) else key_head
                staged.stage(self.settings.parameters[index], own_head, self.offset(index))

    def __getitem__(self, place: int) -> RowNorm | None:
        norm = self.config.norms[place]
        if norm is None:
            return None
        channels, width = self.config.channels_at(place), self.config.tile_width(place)
        return (RowNorm if channels == width else PaddedNorm)(
            centred=norm.centred,
            width=channels,
            fragments=width // FRAGMENT_COLUMNS,
            total=quad_total,
            eps=self.settings.eps[place],
            weight=self.staged[2 * place],
            bias=self.staged[2 * place + 1],
        )

    def transform(self, place: int, rows: WarpRows, batch: Int32, first: Int32, count: Int32) -> Transform:
        """For rows that stand at `first` in their tensor, of which `count` exist."""
        rope = self.config.rope(place)
        rotation = rope and TileRotation(rope, self.settings.tables[place], batch, first, count)
        return Transform(self[place], rotation, rows)


class SavedStatistics:
    """A warp's rows in the fp32 tensor [statistic, batch, head, row]. A first size of 0 turns saving off."""

    def __init__(
        self, names: list[str], tensor: cute.Tensor, batch: Int32, head: Int32, first: Int32, count: Int32
    ) -> None:
        self.names, self.tensor, self.count = names, tensor, count
        offset = Int64(batch) * tensor.stride[1] + Int64(head) * tensor.stride[2] + Int64(first)
        self.start = Int64(tensor.iterator.toint()) + 4 * offset

    def _address(self, name: str, row: Int32) -> Int64:
        return self.start + 4 * self.names.index(name) * self.tensor.stride[0] + Int64(4 * row)

    def write(self, values: dict[str, list[Float32]]) -> None:
        # Every lane of a quad has both rows' values. Its first two lanes store one row each.
        in_quad = lane_index() & 3
        row = (lane_index() >> 2) + 8 * in_quad
        wanted = (in_quad < 2) & (row < self.count) & (self.tensor.shape[0] > 0)
        for name, (top, bottom) in values.items():
            ptx.store("global", self._address(name, row), [ptx.select(in_quad == 0, top, bottom)], wanted)

    def put(self, row: Int32, values: dict[str, Float32], wanted: Boolean | bool = True) -> None:
        """For a single thread."""
        for name, value in values.items():
            ptx.store("global", self._address(name, row), [value], (self.tensor.shape[0] > 0) & wanted)

    def zero(self, row: Int32) -> None:
        """For a row outside every sequence."""
        self.put(row, {name: Float32(-math.inf if name == "lse" else 0.0) for name in self.names})

    def read(
        self, rows: list[Int32], prefixes: str | tuple[str, ...] = "", path: str = ".nc"
    ) -> dict[str, list[Float32]]:
        """Rows that do not exist get values that make all their gradients 0. See `ptx.load_or` for `path`."""
        return {
            name: [
                ptx.load_or(
                    math.inf if name == "log_sum" else 0.0, self._address(name, row), row < self.count, path=path
                )[0]
                for row in rows
            ]
            for name in self.names
            if name.startswith(prefixes)
        }

    def prefetch(self) -> None:
        """Brings up to 128 rows into L1."""
        row = lane_index() * 4
        ptx.prefetch_to_l1([self._address(name, row) for name in self.names], row < self.count)


def store_bias_gradient(sums: cute.Tensor, partials: cute.Tensor, corner: tuple[Int32 | int, ...]) -> None:
    """A warp's rows, into [part, sequence, head, query, key]."""
    (*outer, first_row, first_column), dtype = corner, partials.element_type
    first = first_column + 2 * (lane_index() & 3)
    for half, offset in enumerate(thread_rows()):
        start = vectors.address_of(partials, *outer, first_row + offset, first)
        columns = ptx.select(first_row + offset < partials.shape[3], partials.shape[4] - first, 0, Int32)
        for j, fragment in enumerate(read_accumulator(sums)):
            for column, x in zip((0, 1, 8, 9), fragment[half], strict=True):
                at = j * FRAGMENT_COLUMNS + column
                vectors.store(start + at * dtype.width // 8, [x], dtype, at < columns)
