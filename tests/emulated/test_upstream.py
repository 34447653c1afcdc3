"""Calibration: kernels that we did not write, and that run on real GPUs, must give the right answers unchanged."""

import re

import pytest
import torch

from flashnorm.verify.problems import Problem
from tests.emulated.common import (
    WRONG_RESULT,
    dropped,
    dropped_mbarrier_wait,
    first_symptom,
    wrong_byte_count,
    wrong_descriptor_stride,
)
from tests.emulator import upstream
from tests.emulator.machine import Settings
from tests.support.problems import assert_passed

pytestmark = pytest.mark.emulated
sweep = pytest.mark.sweep

BLACKWELL, HOPPER, RTX = 100, 90, 120
GEMM_SHAPE = (392, 264, 136)  # ragged in every direction, with more tiles than CTAs
CAUSAL = Problem(1, 128, 300, 300, batch=1, options={"causal": True})
PACKED = Problem(
    2, 64, (200, 1, 130), (260, 7, 130), group=2, dtype=torch.float16, options={"causal": True, "deterministic": True}
)


def tiles(rows, columns, cluster=(1, 1), **options):
    return {"tile_M": rows, "tile_N": columns, "cluster_M": cluster[0], "cluster_N": cluster[1], **options}


@pytest.fixture(scope="module")
def on():
    """Runs one of `upstream`'s functions in the process for an architecture."""
    with upstream.process_for(BLACKWELL) as blackwell, upstream.process_for(HOPPER) as hopper:
        yield lambda architecture, *call: {BLACKWELL: blackwell, HOPPER: hopper}[architecture].submit(*call).result()


@pytest.mark.parametrize(
    ("architecture", "options", "uses"),
    [
        pytest.param(BLACKWELL, tiles(128, 128), "tcgen05.mma.cta_group::1", id="blackwell"),
        pytest.param(BLACKWELL, tiles(256, 128, (2, 1), is_dynamic_persistent=True), "try_cancel", id="blackwell-pair"),
        pytest.param(BLACKWELL, tiles(128, 128, (2, 2), transposed="abd"), "multicast", id="blackwell-transposed"),
        pytest.param(BLACKWELL, tiles(64, 128, (1, 2), dtype=torch.float16), "16x256b", id="blackwell-64-rows"),
        pytest.param(BLACKWELL, tiles(128, 64, add_to_output=True, tile_K=32), "cp.reduce", id="blackwell-reduce"),
        pytest.param(BLACKWELL, tiles(128, 40, transposed="b", tile_K=16), "tcgen05", id="blackwell-narrow-swizzles"),
        pytest.param(HOPPER, tiles(128, 256, (1, 2), transposed="abd"), "wgmma", id="hopper-transposed"),
        pytest.param(HOPPER, tiles(64, 128, pingpong=True), "wgmma", id="hopper-pingpong", marks=sweep),
        pytest.param(HOPPER, tiles(128, 64, add_to_output=True, tile_K=32), "wgmma", id="hopper-reduce", marks=sweep),
    ],
)
def test_upstream_quack_gemm(on, architecture, options, uses):
    for seed in (0, 2):
        verdicts, ptx = on(architecture, upstream.gemm, GEMM_SHAPE, options, Settings(seed))
        assert uses in ptx
        assert_passed(verdicts)


@pytest.mark.parametrize(
    ("architecture", "problem", "seeds"),
    [
        pytest.param(BLACKWELL, CAUSAL, range(3), id="blackwell-causal"),
        pytest.param(BLACKWELL, CAUSAL, range(3, 12), id="blackwell-causal-more-seeds", marks=sweep),
        pytest.param(BLACKWELL, PACKED, range(3), id="blackwell-packed", marks=sweep),
        pytest.param(HOPPER, CAUSAL, range(3), id="hopper-causal", marks=sweep),
        pytest.param(HOPPER, PACKED, range(3), id="hopper-packed", marks=sweep),
    ],
)
def test_upstream_flash_attention_forward_and_backward(on, architecture, problem, seeds):
    for seed in seeds:
        verdicts, ptx = on(architecture, upstream.attention, problem, Settings(seed))
        assert [verdict.name for verdict in verdicts] == ["out", "dq", "dk", "dv"]
        assert set(re.findall(r"\.target (\w+)", ptx)) == {f"sm_{architecture}a"}
        assert_passed(verdicts)


@sweep
def test_upstream_quack_gemm_in_fp8(on):
    verdicts, ptx = on(HOPPER, upstream.gemm, (392, 264, 272), tiles(128, 128, dtype=torch.float8_e4m3fn), Settings())
    assert "k32.f32.e4m3.e4m3" in ptx
    assert_passed(verdicts)


@sweep
def test_upstream_flash_attention_on_warp_level_mmas():
    with upstream.process_for(RTX) as rtx:
        verdicts, ptx = rtx.submit(upstream.attention, CAUSAL, Settings()).result()
    assert all(opcode in ptx for opcode in ("mma.sync.aligned.m16n8k16", "ldmatrix", ".trans", "cp.async.cg"))
    assert_passed(verdicts)


GEMM_FAULTS = {
    "no waits": (dropped_mbarrier_wait("Gemm"), f"{WRONG_RESULT}|Fault"),
    "no wait for the accumulator": (dropped_mbarrier_wait("Gemm", only=-1), "an unfinished MMA"),
    "no wait for a store": (dropped("Gemm", "cp.async.bulk.wait_group"), "changed while|has exited"),
    "no commit": (dropped("Gemm", "tcgen05.commit"), "Deadlock"),
    "memory not freed": (dropped("Gemm", "tcgen05.dealloc"), "still allocated"),
    "too many bytes": (wrong_byte_count("Gemm", 16), "Deadlock"),
    "a wrong descriptor stride": (wrong_descriptor_stride("Gemm"), WRONG_RESULT),
}


@pytest.mark.parametrize(("plant", "symptom"), GEMM_FAULTS.values(), ids=GEMM_FAULTS)
def test_a_fault_planted_in_upstream_blackwell_gemm_is_caught(on, plant, symptom):
    def verdicts(settings):
        return on(BLACKWELL, upstream.gemm, GEMM_SHAPE, tiles(128, 128), settings, plant)[0]

    assert re.search(symptom, first_symptom(verdicts))


def test_a_dropped_wait_for_tensor_memory_in_upstream_attention_is_caught(on):
    plant = dropped("flash_fwd", "tcgen05.wait::st")
    symptom = first_symptom(lambda settings: on(BLACKWELL, upstream.attention, CAUSAL, settings, plant)[0])
    assert re.search(f"{WRONG_RESULT}|tensor memory", symptom)
