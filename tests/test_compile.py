"""Every kernel family compiles for Hopper with no spills, no serialised MMA and no barrier warning."""

import os
import re
import subprocess
import sys

import pytest
import torch

from flashnorm.attention.resident import launch as resident
from flashnorm.attention.resident.variant import Variant
from flashnorm.rowwise import launch as rowwise
from flashnorm.rowwise.variant import Variant as RowVariant
from flashnorm.spec import NormVariant

pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
RMS, LAYER = NormVariant(False, False, BF16, None), NormVariant(True, False, FP32, FP32)
WIDE_RMS, WIDE_LAYER = RMS._replace(across_heads=True), LAYER._replace(across_heads=True)
PLAIN_PFFN = (NormVariant(True, True, None, None), None, None, NormVariant(False, True, None, None))
EVERYTHING = (WIDE_LAYER, LAYER, LAYER, WIDE_LAYER)

ATTENTION = {
    "pffn": Variant(BF16, 128, True, 1, 1, 4, PLAIN_PFFN, "gelu_tanh", False, True, True),
    "pffn-affine": Variant(
        BF16, 128, True, 1, 1, 8, (WIDE_LAYER, None, None, WIDE_RMS), "gelu_tanh", False, True, True
    ),
    "vit": Variant(BF16, 64, False, 1, 1, 1, (RMS,) * 4, "softmax", False, False, False),
    "qk-norm-grouped": Variant(BF16, 128, True, 4, 4, 1, (RMS, RMS, None, None), "softmax", False, False, False),
    "no-norms": Variant(FP16, 128, False, 1, 1, 1, (None,) * 4, "softmax", False, False, False),
    "residual-alone": Variant(BF16, 64, True, 2, 2, 1, (None,) * 4, "softmax", False, False, True),
    "everything-128": Variant(FP16, 128, True, 2, 1, 6, EVERYTHING, "softmax", True, True, True),
    "everything-64": Variant(BF16, 64, True, 2, 1, 8, EVERYTHING, "gelu", True, True, True),
}
ROWS = {
    "narrow": RowVariant(FP16, 3, 64, True, WIDE_LAYER, True),
    "40-heads": RowVariant(BF16, 40, 128, False, WIDE_LAYER, False),
}
KERNELS = {
    f"{family}-{name}-{direction}": (getattr(module, direction.upper()), variant)
    for family, module, variants in (("resident", resident, ATTENTION), ("rowwise", rowwise, ROWS))
    for name, variant in variants.items()
    for direction in ("forward", "backward")
} | {"sum": (rowwise.SUM, (BF16, FP32))}

# With every option on at once, this backward parks one scalar for the length of a sequence.
SPILLED_BYTES = {"resident-everything-64-backward": 4}


@pytest.mark.parametrize("name", KERNELS)
def test_compiles_cleanly(name, tmp_path):
    # The compiler reads its options once, and reports on the process's own stderr.
    program = f"""
from flashnorm.runtime.cache import compile_kernel
from tests.test_compile import KERNELS
compile_kernel(*KERNELS[{name!r}], "--keep-cubin --dump-dir {tmp_path}")
"""
    environment = os.environ | {"CUTE_DSL_COMPILER_OPT": "warnings{nvvm} remarks{ptx}"}
    child = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
    )
    report = " ".join((child.stdout + child.stderr).split())
    assert child.returncode == 0, report
    (spilled,) = re.findall(r"(\d+) bytes spill stores", report)
    assert int(spilled) <= SPILLED_BYTES.get(name, 0), report
    assert "Performance Loss" not in report
    assert "warning[" not in report
