"""torch.compile's cache on disk outlives an upgrade, and must not serve a graph that the old code traced."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashnorm
from tests.stand_in import stand_in_gpu, traced_as_on_a_gpu

RETURNS = "    return gradients\n\n\n_KEPT"
PROGRAM = "from tests.test_upgrade import print_compiled_gradient; print_compiled_gradient()"


def print_compiled_gradient():
    x = torch.ones(1, 2, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    with stand_in_gpu(), traced_as_on_a_gpu():
        out = torch.compile(flashnorm.norm_rope, fullgraph=True)(x, flashnorm.Norm("rms"))
        print(int(torch.autograd.grad(out, x, torch.ones_like(x))[0].max()))


@pytest.mark.sweep
def test_a_changed_derivative_is_traced_again(tmp_path):
    """Each of two releases has a derivative that gives the release's number."""
    package = Path(shutil.copytree(Path(flashnorm.__file__).parent, tmp_path / "flashnorm"))
    source = (package / "rowwise/op.py").read_text()
    assert RETURNS in source
    environment = {"PYTHONPATH": str(Path(__file__).parent.parent), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "graphs")}
    for number in (1, 20):
        changed = RETURNS.replace("gradients", f"{{'x': upstream.out * {number}}}")
        (package / "rowwise/op.py").write_text(source.replace(RETURNS, changed))
        command = [sys.executable, "-c", PROGRAM]
        assert int(subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment)) == number
