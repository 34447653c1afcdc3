"""What the kernels of both families share: their arguments, their norms, and the saved statistics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from cutlass import Float32, Int32, Int64, cute

from flashnorm.attention.features import OUT, Features, Q
from flashnorm.device import ptx
from flashnorm.device.affine import StagedChannels
from flashnorm.device.control import Invariant
from flashnorm.device.dtypes import stand_in
from flashnorm.device.jagged import Sequences
from flashnorm.device.norm import RowNorm
from flashnorm.device.pieces import quad_total
from flashnorm.device.rope import Tables, TileRotation
from flashnorm.device.tiles import PIECE_COLUMNS, WarpRows, lane_index
from flashnorm.device.transform import Transform


class Settings(NamedTuple):
    """The run-time arguments that the kernels take besides the activations."""

    cu_seqlens_q: cute.Tensor | None
    cu_seqlens_k: cute.Tensor | None
    parameters: Sequence[cute.Tensor | None]
    tables: tuple[Tables, Tables]
    eps: Sequence[Float32]
    weight_offsets: Sequence[Float32]
    scale: Float32
    softcap: Float32
    window: tuple[Int32, Int32]
    key_rows: Int32  # not k's own size, which is never 0: TMA cannot describe an empty tensor

    @classmethod
    def stand_in(cls, variant: Features) -> "Settings":
        cu_q, cu_k = (stand_in(torch.int32 if variant.packed else None, 1) for _ in range(2))
        parameters = tuple(stand_in(dtype, 1) for dtype in variant.parameter_dtypes)
        q_tables, k_tables = map(Tables.stand_in, variant.ropes)
        eps, offsets = (tuple(Float32(0) for _ in variant.norms) for _ in range(2))
        return cls(
            cu_q,
            cu_k,
            parameters,
            (q_tables, k_tables),
            eps,
            offsets,
            Float32(0),
            Float32(0),
            (Int32(0), Int32(0)),
            Int32(0),
        )

    def sequences(self, queries: cute.Tensor) -> tuple[Sequences, Sequences]:
        """The query side and the key side. `queries` is (row, channel, head, batch)."""
        count = Int32(queries.shape[3] if self.cu_seqlens_q is None else cute.size(self.cu_seqlens_q) - 1)
        return (
            Sequences(self.cu_seqlens_q, count, Int32(queries.shape[0])),
            Sequences(self.cu_seqlens_k, count, self.key_rows),
        )


class Norms(Invariant):
    """A CTA's norms and rotations, with the parameters in shared memory."""

    def __init__(self, variant: Features, settings: Settings, staged: list[StagedChannels | None]) -> None:
        self.variant, self.settings, self.staged = variant, settings, staged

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
        norm = self.variant.norms[place]
        if norm is None:
            return None
        return RowNorm(
            centred=norm.centred,
            width=self.variant.head_dim,
            pieces=self.variant.head_dim // PIECE_COLUMNS,
            total=quad_total,
            eps=self.settings.eps[place],
            weight=self.staged[2 * place],
            bias=self.staged[2 * place + 1],
        )

    def transform(self, place: int, rows: WarpRows, batch: Int32, first: Int32, count: Int32) -> Transform:
        """For rows that stand at `first` in their tensor, of which `count` exist."""
        rope = self.variant.rope(place)
        rotation = rope and TileRotation(rope, Tables(*self.settings.tables[place]), batch, first, count)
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

    def zero(self, row: Int32) -> None:
        for name in self.names:
            ptx.store("global", self._address(name, row), [Float32(0.0)], self.tensor.shape[0] > 0)

    def read(self, rows: list[Int32], prefixes: str | tuple[str, ...] = "") -> dict[str, list[Float32]]:
        """Rows that do not exist get values that make all their gradients 0."""
        return {
            name: [
                ptx.load_or(math.inf if name == "log_sum" else 0.0, self._address(name, row), row < self.count)[0]
                for row in rows
            ]
            for name in self.names
            if name.startswith(prefixes)
        }

    def prefetch(self) -> None:
        """Brings up to 128 rows into L1."""
        row = lane_index() * 4
        ptx.prefetch_to_l1([self._address(name, row) for name in self.names], row < self.count)
