"""TMA: boxes of a tensor to and from shared memory, and changes to a tensor map."""

import numpy as np

from tests.emulator.errors import Fault, Unsupported
from tests.emulator.instructions.access import locator
from tests.emulator.instructions.bulk_copies import (
    deliver,
    direction,
    for_each_lane,
    store_in_group,
)
from tests.emulator.instructions.mbarriers import in_ranks
from tests.emulator.instructions.registry import decodes
from tests.emulator.memory import OFFSET_MASK, RANK_SHIFT
from tests.emulator.tensor_map import SIZE, TensorMap, with_field
from tests.emulator.values import LANE, TYPES, address_reader, reader


@decodes("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(instruction, opcode):
    instruction.ignore("tile")
    instruction.need("1d", "2d", "3d", "4d", "5d")
    loading = direction(instruction)[0] != "global"
    shared, tensor = instruction.operands[:2] if loading else instruction.operands[1::-1]
    locate, corner = locator(None, tensor), [reader(x, "s32") for x in tensor.coordinates]

    def tensor_map(warp, lane):
        space, address = locate(warp, lane == LANE)
        return TensorMap(space.read(address, TYPES["b8"], SIZE).tobytes())

    if not loading:
        reduces = "reduce" in opcode and instruction.need("add")

        def store(warp, lane, start, *coordinates):
            box = tensor_map(warp, lane)
            addresses, inside = box.in_global(coordinates)
            combine = box.add if reduces else None
            store_in_group(warp, lane, box.in_shared(start)[inside], addresses[inside], box.dtype, combine)

        return for_each_lane([address_reader(shared), *corner], store)

    if "reduce" in opcode:
        raise Unsupported("a reduction into shared memory")
    multicast, paired = instruction.take("multicast::cluster"), instruction.take("cta_group::1", "cta_group::2")
    paired = paired == "cta_group::2"

    def load(warp, lane, start, barrier, mask, *coordinates):
        box = tensor_map(warp, lane)
        addresses, inside = box.in_global(coordinates)

        def fetch():
            values = np.zeros(inside.size, box.dtype)
            values[inside] = warp.gpu.memory.read(addresses[inside], box.dtype)[:, 0]
            return values

        if not multicast and (start ^ barrier) >> RANK_SHIFT > paired:
            raise Fault("the mbarrier must be in the destination's CTA, or with .cta_group::2 in its peer")
        # A pair's bytes all count in the one of its two CTAs that the mbarrier's address picks.
        kept = OFFSET_MASK | paired << RANK_SHIFT
        for to in in_ranks(start, mask) if multicast else [start]:
            deliver(warp, box.in_shared(to), box.dtype, fetch, to & ~kept | barrier & kept)

    barrier, mask = address_reader(instruction.operands[2]), reader(instruction.operands[3] if multicast else 0, "u16")
    return for_each_lane([address_reader(shared), barrier, mask, *corner], load)


@decodes("tensormap.replace.tile")
def _replace_field(instruction, _):
    field, kind = instruction.need("global_address", "global_dim", "global_stride"), instruction.need("b32", "b64")
    instruction.need("b1024")
    address, *axis, value = instruction.operands
    locate = locator(instruction.take("global", "shared::cta"), address)

    def replace(warp, lane, value):
        space, at = locate(warp, lane == LANE)
        descriptor = with_field(space.read(at, TYPES["b8"], SIZE).tobytes(), field, sum(axis), value)
        space.store(at, np.frombuffer(descriptor, np.uint8)[None])

    return for_each_lane([reader(value, kind)], replace)
