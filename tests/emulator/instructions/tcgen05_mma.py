"""Blackwell's MMA on 16-bit operands, for one CTA or a pair. A warp's MMAs and commits complete in order."""

import functools
from typing import NamedTuple

import numpy as np

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.instructions.bulk_copies import for_each_lane
from tests.emulator.instructions.mbarriers import in_ranks, mbarrier_at
from tests.emulator.instructions.registry import decodes
from tests.emulator.instructions.tensor_memory import cta_group
from tests.emulator.matrices import DEPTH, start_reading_matrix
from tests.emulator.parser import Address
from tests.emulator.values import address_reader, reader, to_float

_SPANS = {0: 16, 2: 128, 4: 64, 6: 32}
_OFFSETS_AND_SWIZZLE = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 61
_VERSION = 1 << 46
_UNUSED_BY_THE_HARDWARE = 3 << 14  # a kernel may leave an address's higher bits here


class _Queue:
    last = None


def _enqueue(warp, action):
    queue = warp.state(_Queue)
    queue.last = warp.later(action, after=queue.last)


class _Shape(NamedTuple):
    """The instruction descriptor."""

    rows: int
    columns: int
    kinds: tuple[str, str]
    transposed: tuple[bool, bool]
    sign: int


@functools.cache
def _shape(bits, ctas):
    known = 1 << 7 | 1 << 10 | 0b1111 << 13 | 0x3F << 17 | 0x1F << 24
    if bits & ~known != 1 << 4:
        raise Unsupported(f"the instruction descriptor {bits:#x}: only dense fp16 or bf16 into fp32 is known")
    rows, columns = (bits >> 24) << 4, (bits >> 17 & 0x3F) << 3
    if rows not in (64 * ctas, 128 * ctas) or not 0 < columns <= 256 or columns % (8 * ctas):
        raise Fault(f"there is no MMA of {rows} by {columns} for {ctas} CTAs")
    kinds = tuple("bf16" if bits >> shift & 1 else "f16" for shift in (7, 10))
    return _Shape(rows, columns, kinds, (bits >> 15 & 1, bits >> 16 & 1), -1 if (bits >> 13 ^ bits >> 14) & 1 else 1)


@functools.cache
def _accumulator_layout(rows, columns, ctas):
    """The lane and column of each of one CTA's elements: the manual's layouts A and D, B, and F."""
    row, column = np.arange(rows // ctas)[:, None], np.arange(columns)
    if rows == 128 * ctas:
        return row, column
    if ctas == 2:
        return row + column // (columns // 2) * 64, column % (columns // 2)
    return row // 16 * 32 + row % 16, column


def _from_shared(cta, descriptor, rows, shape, side):
    if descriptor & ~(_OFFSETS_AND_SWIZZLE | _UNUSED_BY_THE_HARDWARE) != _VERSION or descriptor >> 61 not in _SPANS:
        raise Unsupported(f"the matrix descriptor {descriptor:#x}")
    span = _SPANS[descriptor >> 61]
    return start_reading_matrix(cta, descriptor, span, range(rows), shape.transposed[side], shape.kinds[side])


def _from_tensor_memory(cta, address, rows, shape):
    if rows != 128 or shape.transposed[0]:
        raise Unsupported("A in tensor memory must be K-major, with 128 rows for each CTA")
    memory = cta.tensor_memory
    place = memory.place(address, np.arange(rows)[:, None], np.arange(DEPTH // 2))
    words = memory.cells[place]

    def finish():
        if (memory.cells[place] != words).any():
            raise Fault(f"tensor memory at {address:#x} changed while an MMA was reading it")

    return to_float(words, shape.kinds[0]), finish


@decodes("tcgen05.mma")
def _multiply(instruction, _):
    count = cta_group(instruction)
    instruction.need("kind::f16")
    instruction.ignore("collector::a::discard")
    accumulator, a, b, descriptor, *rest = instruction.operands
    disabled = rest.pop(0) if isinstance(rest[0], list) else []
    if len(rest) != 1:
        raise Unsupported("a scale for the accumulator")
    a_in_shared = not isinstance(a, Address)

    def issue(warp, lane, address, a, b, descriptor, accumulate, *disabled):
        if any(disabled):
            raise Unsupported("disabled output lanes")
        shape, first = _shape(descriptor, count), warp.cta.rank - warp.cta.rank % count
        if first + count > len(warp.cluster.ctas):
            raise Fault("this CTA has no peer")
        # Each CTA of a pair holds half of A's rows and half of B's, and gets its own rows of the result.
        ctas, rows = [warp.cluster.ctas[first + i] for i in range(count)], shape.rows // count
        lefts = [
            _from_shared(cta, a, rows, shape, 0) if a_in_shared else _from_tensor_memory(cta, a, rows, shape)
            for cta in ctas
        ]
        rights = [_from_shared(cta, b, shape.columns // count, shape, 1) for cta in ctas]
        right = np.concatenate([matrix for matrix, _ in rights]).T * np.float32(shape.sign)
        layout = _accumulator_layout(shape.rows, shape.columns, count)
        for cta in ctas:
            cta.tensor_memory.unfinished[cta.tensor_memory.place(address, *layout)] += 1

        def complete():
            for _, finish in lefts + rights:
                finish()
            for cta, (left, _) in zip(ctas, lefts, strict=True):
                memory = cta.tensor_memory
                place, cells = memory.place(address, *layout), memory.cells.view(np.float32)
                cells[place] = left @ right + (cells[place] if accumulate else 0)
                memory.unfinished[place] -= 1

        _enqueue(warp, complete)

    readers = [address_reader(accumulator), reader(a, "u64") if a_in_shared else address_reader(a), reader(b, "u64")]
    readers += [reader(descriptor, "u32"), reader(rest[0], "pred"), *(reader(x, "u32") for x in disabled)]
    return for_each_lane(readers, issue)


@decodes("tcgen05.commit")
def _commit(instruction, _):
    cta_group(instruction)
    instruction.need("mbarrier::arrive::one")
    instruction.need("shared::cluster")
    instruction.ignore("b64")
    multicast = instruction.take("multicast::cluster")

    def issue(warp, lane, barrier, mask):
        # Looked up now: a CTA may exit without waiting for a last arrival that nobody needs, as flash-attn's do.
        barriers = [mbarrier_at(warp.cluster, at) for at in (in_ranks(barrier, mask) if multicast else [barrier])]

        def arrive():
            for each in barriers:
                each.update(arrivals=1)

        _enqueue(warp, arrive)

    barrier, mask = (*instruction.operands, 0)[:2]
    return for_each_lane([address_reader(barrier), reader(mask, "u16")], issue)
