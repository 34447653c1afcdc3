"""Cluster launch control: a running cluster takes over the work of one that has not started."""

import numpy as np

from tests.emulator.instructions.bulk_copies import (
    COMPLETES_BYTES,
    deliver,
    for_each_lane,
    run_of,
)
from tests.emulator.instructions.mbarriers import in_ranks
from tests.emulator.instructions.moves import computation
from tests.emulator.instructions.registry import decodes
from tests.emulator.values import POISON, TYPES, address_reader, filled

_WORD = TYPES["b32"]


@decodes("clusterlaunchcontrol.try_cancel.async")
def _try_cancel(instruction, _):
    """The answer's format is opaque to a kernel. Ours is four words: x, y, z, and whether it succeeded."""
    instruction.ignore("shared::cta", COMPLETES_BYTES, "b128")
    multicast = instruction.take("multicast::cluster::all")

    def issue(warp, lane, to, barrier):
        gpu, answer = warp.gpu, filled(POISON, _WORD, 4)
        answer[3] = bool(gpu.unstarted)
        if gpu.unstarted:
            answer[:3] = np.multiply(gpu.unstarted.popleft(), gpu.launch.cluster)
        mask = (1 << len(warp.cluster.ctas)) - 1 if multicast else 1 << warp.cta.rank
        for start, own_barrier in zip(in_ranks(to, mask), in_ranks(barrier, mask), strict=True):
            deliver(warp, run_of(start, 16, _WORD), _WORD, lambda: answer, own_barrier)

    return for_each_lane([address_reader(x) for x in instruction.operands], issue)


@decodes("clusterlaunchcontrol.query_cancel")
def _query_cancel(instruction, _):
    fields = [*(f"get_first_ctaid::{axis}" for axis in "xyz"), "is_canceled"]
    word = fields.index(instruction.need(*fields))
    dtype = TYPES[instruction.need("b32", "pred")]
    return computation(
        instruction, [instruction.need("b128")], lambda answer: answer.view(_WORD)[word::4].astype(dtype)
    )
