"""The emulator must notice a fault planted in a kernel that the GPU has confirmed."""

import re

import pytest

from tests.emulated.common import (
    WRONG_RESULT,
    Plant,
    dropped,
    dropped_mbarrier_wait,
    emulated_verdicts,
    first_symptom,
    wrong_byte_count,
    wrong_descriptor_stride,
)
from tests.emulated.test_resident import PFFN, SOFTMAX

pytestmark = pytest.mark.emulated

FORWARD, BACKWARD = "resident_forward", "resident_backward"

FAULTS = {
    "no wait for a query tile": (dropped_mbarrier_wait(FORWARD, only=5), f"{WRONG_RESULT}|Fault|Deadlock"),
    "no wait for an MMA": (dropped(FORWARD, "wgmma.wait_group", only=0), WRONG_RESULT),
    "no proxy fence": (dropped(FORWARD, "fence.proxy.async"), "no fence.proxy.async"),
    "no barrier before the exit": (dropped(FORWARD, "barrier.cluster.wait", only=-1), "which has exited"),
    "no barrier after the start": (Plant(FORWARD, r"barrier\.cluster[^;]*;", ""), "no initialised mbarrier"),
    "too many bytes": (wrong_byte_count(FORWARD, 16), r"(?s)Deadlock.*lacks 0 of 1 arrivals and 16 bytes"),
    "too few bytes": (wrong_byte_count(FORWARD, -16384), f"{WRONG_RESULT}|Fault|Deadlock"),
    "a wrong descriptor stride": (wrong_descriptor_stride(FORWARD), WRONG_RESULT),
    "stores past the last row": (
        Plant(FORWARD, r"@%p\d+ (st\.global\.L1::no_allocate)", r"\1"),
        "global access out of bounds",
    ),
}


@pytest.mark.parametrize(("plant", "symptom"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(plant, symptom):
    assert re.search(symptom, first_symptom(lambda settings: emulated_verdicts(PFFN, settings, plant)))


def test_a_dropped_wait_for_thread_copies_is_caught():
    plant = dropped(BACKWARD, "cp.async.wait_group")
    symptom = first_symptom(lambda settings: emulated_verdicts(SOFTMAX, settings, plant))
    assert re.search(f"{WRONG_RESULT}|which has exited", symptom)
