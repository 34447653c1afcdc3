"""Our encoding of Blackwell's instruction descriptor, beside flash-attn's, which has run on hardware."""

import itertools

import pytest

cutlass = pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")


def test_instruction_descriptors_equal_flash_attns():
    from flash_attn.cute.mma_sm100_desc import Major, make_instr_desc  # noqa: PLC0415

    from flashnorm.device.tcgen05 import instruction_bits  # noqa: PLC0415

    majors = {True: Major.K, False: Major.MN}
    dtypes = cutlass.BFloat16, cutlass.Float16
    for dtype, rows, columns, a, b in itertools.product(dtypes, (64, 128), (64, 128, 192, 256), majors, majors):
        expected = make_instr_desc(dtype, dtype, cutlass.Float32, rows, columns, majors[a], majors[b])
        assert instruction_bits(dtype, rows, columns, a, b) == expected
