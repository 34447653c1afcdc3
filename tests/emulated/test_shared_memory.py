"""The heaviest variants ask for no more shared memory than there is."""

from unittest import mock

import pytest

from flashnorm.verify.checks import has_kernel
from flashnorm.verify.problems import Problem, RandomNorm, everywhere, qk_norm
from tests.emulated.common import run_emulated
from tests.emulator.machine import MOST_SHARED_BYTES, Gpu
from tests.support.problems import AFFINE_LAYER, each

pytestmark = [pytest.mark.emulated, pytest.mark.sweep, pytest.mark.usefixtures("architecture")]

AFFINE = everywhere(AFFINE_LAYER)
WIDE = AFFINE | dict.fromkeys(("q", "out"), AFFINE_LAYER._replace(across_heads=True))


@each(
    {
        **{f"resident-{size}": Problem(8, size, 9, 9, norms=WIDE) for size in (64, 128)},
        **{
            f"streaming-{size}": Problem(1, size, 9, 300, norms=AFFINE)
            for size in (32, 64, 80, 96, 128, 160, 192, 224, 256)
        },
        "192-bare": Problem(1, 192, 9, 300),
        **{
            f"{size}-{value_size}": Problem(1, size, 9, 300, value_dim=value_size, norms=AFFINE)
            for size in (160, 192, 224, 256)
            for value_size in range(64 - size % 64, size, 64)
        },
        "80-rows": qk_norm(1, (9,), (300,)),
        "pooling": Problem(1, 128, 9, 300, norms=everywhere(RandomNorm("rms", weight=True))),
    }
)
def test_shared_memory_fits(problem, architecture):
    if not has_kernel(problem, architecture.replace("_", "").removesuffix("a")):
        pytest.skip("Blackwell has no kernel for this head size")
    with mock.patch.object(Gpu, "run", autospec=True) as run:
        run_emulated(problem)
    assert 0 < max(call.args[0].launch.shared_bytes for call in run.call_args_list) <= MOST_SHARED_BYTES
