"""One thread's part in a row-wise kernel. It keeps its head and channels, and takes every so many tokens."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from flashnorm.device import ptx, statistics, vectors
from flashnorm.device.control import Invariant, when
from flashnorm.device.dependent_launch import IS_SUPPORTED, wait_at_start
from flashnorm.device.fragments import Fragment, Source, across_lanes, elementwise
from flashnorm.device.jagged import Sequences, rows_first
from flashnorm.device.norm import RowNorm, RowStatistics
from flashnorm.device.tiles import GlobalRows, lane_index
from flashnorm.device.vectors import Vector
from flashnorm.rowwise.kernels.config import Config, Layout, Settings
from flashnorm.rowwise.kernels.share import RowShare

_SECTOR = 32  # bytes


def launch_shape(config: Config, settings: Settings, like: cute.Tensor) -> dict[str, object]:
    layout, ctas = config.layout, settings.token_stride
    if config.spanned_heads == 1:
        ctas = cute.ceil_div(settings.token_stride * like.shape[2] * layout.lanes, layout.threads)
    return {"grid": (ctas, 1, 1), "block": (layout.threads, 1, 1), "use_pdl": IS_SUPPORTED.get()}


def all_rows_first(*tensors: cute.Tensor | None) -> tuple[cute.Tensor | None, ...]:
    return tuple(None if tensor is None else rows_first(tensor) for tensor in tensors)


class Token(NamedTuple):
    batch: Int32
    row: Int32
    exists: Boolean
    owned: Boolean  # by a sequence; the other packed rows read as zeros, and get zeros


class ThreadSlots(Invariant):
    """Shared memory as an extension of each thread's registers, with a value for each of its columns."""

    def __init__(self, smem: cutlass.memory.SmemAllocator, layout: Layout) -> None:
        self.run, self.layout = min(layout.vector, 4), layout
        size = 4 * layout.vector * layout.fragments * layout.threads
        self.start = Int32(smem.allocate(size, byte_alignment=16).toint())

    def _runs(self, thread: Int32, j: int) -> list[tuple[int, Int32]]:
        own, (vector, *_, threads, _) = self.start + 4 * self.run * thread, self.layout
        return [(first, own + 4 * threads * (j * vector + first)) for first in range(0, vector, self.run)]

    def write(self, thread: Int32, fragments: list[list[Float32]]) -> None:
        for j, values in enumerate(fragments):
            for first, address in self._runs(thread, j):
                ptx.store("shared", address, values[first : first + self.run])

    def read(self, thread: Int32, j: int) -> list[Float32]:
        return [x for _, address in self._runs(thread, j) for x in ptx.load("shared", address, Float32, self.run)]


class RowThread(RowShare):
    def __init__(self, config: Config, settings: Settings, like: cute.Tensor, *read: cute.Tensor | None) -> None:
        """The first token of the tensors that it will `read` is on its way while the parameters are staged."""
        wait_at_start()
        super().__init__(config, Int32(cute.arch.thread_idx()[0]))
        self.settings, block = settings, Int32(cute.arch.block_idx()[0])
        self.rows, self.tokens, heads = Int32(like.shape[0]), Int32(like.shape[0] * like.shape[3]), Int32(like.shape[2])
        row = ptx.divide(self.thread, self.layout.lanes)[0]
        if config.spanned_heads == 1:
            row += block * (self.layout.threads // self.layout.lanes)
            self.first_token, self.head = self.first_token_and_head(row, heads)
            self.works = self.first_token < settings.token_stride
        else:
            self.first_token, self.head, self.works = block, cutlass.min(row, heads - 1), row < heads
        count = Int32(0 if settings.cu_seqlens is None else cute.size(settings.cu_seqlens) - 1)
        self.sequences = Sequences(settings.cu_seqlens, count, self.rows, settings.seqused)
        self.first_owned, self.end_owned = self.sequences.owned()
        self.smem = cutlass.memory.SmemAllocator()
        self.warp_sums = Int32(self.smem.allocate(8 * 32, byte_alignment=16).toint())
        parameters = settings.weight, settings.bias
        for tensor in read if any(x is not None for x in parameters) else ():
            if tensor is not None:
                self.prefetch(tensor, self.token(self.first_token))
        self.slots = [None if x is None else ThreadSlots(self.smem, self.layout) for x in parameters]
        for slots, parameter, offset in zip(self.slots, parameters, (settings.weight_offset, 0.0), strict=True):
            if slots is not None:
                slots.write(self.thread, [[x + offset for x in self.parameter(parameter, j)] for j in self.fragments])
        weight, bias = [None if slots is None else partial(slots.read, self.thread) for slots in self.slots]
        self.norm = config.norm and RowNorm(
            centred=config.norm.centred,
            width=config.spanned_heads * config.head_dim,
            fragments=len(self.fragments),
            total=self.total,
            eps=settings.eps,
            weight=weight,
            bias=bias,
        )

    def first_token_and_head(self, row: Int32, heads: Int32) -> tuple[Int32, Int32]:
        """Of the grid's `row`-th group of lanes."""
        return row // heads, row % heads

    def parameter(self, tensor: cute.Tensor, j: int) -> list[Float32]:
        column = Int32(cutlass.min(self.column(j), self.config.head_dim - self.layout.vector))
        if cute.rank(tensor) == 2:
            return vectors.load_pieces(tensor, self.head, column, count=self.layout.vector)
        first = self.head * self.config.head_dim % cute.size(tensor)
        return vectors.load_pieces(tensor, first + column, count=self.layout.vector)

    def total(self, values: list[Float32]) -> list[Float32]:
        if self.config.spanned_heads == 1 and self.layout.lanes <= 32:
            return self.head_total(values)
        values, warps = across_lanes(values, 32, operator.add), self.layout.threads // 32
        if warps == 1:
            return values
        cute.arch.sync_threads()  # everyone has read the previous sums
        ptx.store("shared", self.warp_sums + 8 * (self.thread >> 5), values, wanted=lane_index() == 0)
        cute.arch.sync_threads()
        sums = ptx.load("shared", self.warp_sums + 8 * cutlass.min(lane_index(), warps - 1), Float32, len(values))
        return across_lanes([ptx.select(lane_index() < warps, x, 0.0) for x in sums], 32, operator.add)

    @cute.jit
    def for_each_token(self, action: cutlass.Constexpr[Callable[[Int32], None]]) -> None:
        """All threads go round equally often, so an index may be past the last token."""
        for first in cutlass.range(0, self.tokens, self.settings.token_stride, unroll=1):
            action(first + self.first_token)

    def token(self, index: Int32) -> Token:
        batch = Int32(cutlass.Uint32(index) // cutlass.Uint32(self.rows)) if self.config.rank == 4 else Int32(0)
        row, exists = index - batch * self.rows, index < self.tokens
        owned = exists & (row >= self.first_owned) & (row < self.end_owned) if self.config.packed else exists
        return Token(batch, row, exists, owned if self.settings.seqused is None else owned & self.sequences.uses(row))

    def row_address(self, tensor: cute.Tensor, token: Token) -> Int64:
        return GlobalRows.of(tensor, token.batch, self.head, token.row, Int32(1)).address

    def addresses(self, tensor: cute.Tensor, token: Token) -> list[Int64]:
        start = self.row_address(tensor, token)
        return [start + Int64(self.column(j) * (tensor.element_type.width // 8)) for j in self.fragments]

    def load(self, tensor: cute.Tensor, token: Token) -> list[Vector]:
        return [
            Vector.load(address, tensor.element_type, self.layout.vector, token.owned & self.has(j))
            for j, address in enumerate(self.addresses(tensor, token))
        ]

    def prefetch(self, tensor: cute.Tensor, token: Token) -> None:
        """Each sector of the row once, whichever lane will read it: the requests alone can saturate L2."""
        start = self.row_address(tensor, token)
        size = self.config.head_dim * tensor.element_type.width // 8
        for first in range(0, size, _SECTOR * self.layout.lanes):
            offset = first + _SECTOR * self.lane
            ptx.prefetch_to_l2(start + Int64(offset), token.owned & self.works & (offset < size))

    def read(self, tensor: cute.Tensor, token: Token) -> Source:
        return self.source(self.load(tensor, token))

    def write(self, tensor: cute.Tensor, token: Token, fragments: Iterable[Fragment]) -> None:
        for j, (address, (values,)) in enumerate(zip(self.addresses(tensor, token), fragments, strict=True)):
            kept = [ptx.select(token.owned, x, 0.0) for x in values] if self.config.packed else values
            vectors.store(address, kept, tensor.element_type, token.exists & self.has(j))

    def statistics(self, x: Source, token: Token) -> RowStatistics:
        assert self.norm is not None
        mean, (rstd,), _ = self.moments(self.norm, x)
        return RowStatistics(mean, [ptx.select(token.owned & self.works, rstd, 0.0)])

    def statistic(self, token: Token) -> Int32:
        """Its place among a GEMM's rows, whose groups are the heads here."""
        return self.head * self.rows + token.row

    def save(self, moments: RowStatistics, token: Token) -> None:
        if self.settings.statistics is not None:
            statistics.save(
                self.settings.statistics, [self.statistic(token)], moments, self.works & token.exists & (self.lane == 0)
            )

    def rotation(self, token: Token) -> Callable[[Source, bool], Source]:
        return self.rotation_by(self.settings.tables, token.batch, token.row, token.owned)


class ParameterSums(Invariant):
    """A thread's columns of a weight's or a bias's gradient, over its tokens."""

    def __init__(self, thread: RowThread) -> None:
        self.thread, self.vector = thread, thread.layout.vector
        self.sums = cute.make_rmem_tensor(self.vector * len(thread.fragments), Float32)
        self.sums.fill(0.0)

    def __call__(self, j: int, fragment: Fragment) -> None:
        for i, value in enumerate(fragment[0]):
            self.sums[self.vector * j + i] += value

    def write(self, destination: cute.Tensor, slots: ThreadSlots) -> None:
        """`destination` is a contiguous [partial, head, channel]. The parameter in `slots` is used up."""
        thread, (vector, lanes, _, threads, _) = self.thread, self.thread.layout
        own = [[self.sums[vector * j + i] for i in range(vector)] for j in thread.fragments]
        share = RowShare(thread.config, ptx.fresh("tid.x"))

        def store(part: Int32, head: Int32 | int, j: int, values: list[Float32], wanted: Boolean) -> None:
            vectors.store(vectors.address_of(destination, part, head, share.column(j)), values, Float32, wanted)

        if not thread.config.sums_by_cta:
            for j, values in enumerate(own):
                store(thread.first_token, thread.head, j, values, thread.has(j))
            return
        for step in range(lanes.bit_length() - 1, 5):
            own = elementwise(lambda x, step=step: x + ptx.butterfly(x, 1 << step), own)
        slots.write(share.thread, own)
        cute.arch.sync_threads()

        def add_up(j: int) -> None:
            terms = (slots.read(first + share.lane, j) for first in ptx.paced(range(0, threads, 32), every=4))
            totals = reduce(lambda a, b: [*map(operator.add, a, b)], terms)
            store(cute.arch.block_idx()[0], 0, j, totals, share.fits(j) & (lane_index() < lanes))

        for j in thread.fragments:
            when(share.thread >> 5 == j % (threads // 32), partial(add_up, j))


class NormGradient(Invariant):
    """Takes gradients back through the thread's norm, and keeps the sums for its parameters."""

    def __init__(self, thread: RowThread) -> None:
        self.thread = thread
        self.sums = [
            None if x is None else ParameterSums(thread) for x in (thread.settings.weight, thread.settings.bias)
        ]

    def __call__(
        self, x: Source, upstream: Source, token: Token, mNormalised: cute.Tensor | None = None
    ) -> Iterable[Fragment]:
        """`mNormalised` gets the norm's result once more."""
        norm, saved = self.thread.norm, self.thread.settings.statistics
        assert norm is not None
        moments = (
            self.thread.statistics(x, token)
            if saved is None
            else statistics.load(saved, [self.thread.statistic(token)], centred=False)
        )
        if mNormalised is not None:
            self.thread.write(mNormalised, token, (norm.apply(j, x(j), moments) for j in self.thread.fragments))
        weight_sums, bias_sums = self.sums
        return norm.backward(
            x, upstream, moments, weight_sums=weight_sums, bias_sums=bias_sums, normalised=saved is not None
        )

    def write_sums(self, mSums: cute.Tensor) -> None:
        """`mSums` is [parameter, partial, head, channel]."""
        pairs = zip(filter(None, self.sums), filter(None, self.thread.slots), strict=True)
        for index, (sums, slots) in enumerate(pairs):
            sums.write(mSums[index, None, None, None], slots)
