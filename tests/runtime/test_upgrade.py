"""torch.compile's cache on disk serves our graphs, but none that other code or settings have traced."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import flashnorm
from tests.support.models import batch, build
from tests.support.stand_in import stand_in_gpu, traced_as_on_a_gpu

RETURNS = "    return [None if i is None else found[i] for i in places]"
PROGRAM = "from tests.runtime.test_upgrade import print_compiled_gradient; print_compiled_gradient()"


def print_compiled_gradient():
    x = torch.ones(1, 2, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    with stand_in_gpu(), traced_as_on_a_gpu():
        out = torch.compile(flashnorm.norm_rope, fullgraph=True)(x, flashnorm.Norm("rms"))
        print(int(torch.autograd.grad(out, x, torch.ones_like(x))[0].max()))


@pytest.mark.sweep
def test_a_changed_derivative_is_traced_again(tmp_path):
    """Each of two releases has a derivative that gives the release's number."""
    package = Path(shutil.copytree(Path(flashnorm.__file__).parent, tmp_path / "flashnorm"))
    source = (package / "fusion/op.py").read_text()
    assert RETURNS in source
    environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "graphs")}
    for number in (1, 20):
        changed = f"    return [upstreams[0] * {number}]"
        (package / "fusion/op.py").write_text(source.replace(RETURNS, changed))
        command = [sys.executable, "-c", PROGRAM]
        assert int(subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment)) == number


@pytest.mark.parametrize("front_end", ["patch", "backend"])
def test_a_second_start_finds_the_traced_graph_unless_the_backend_differs(front_end):
    model, hits = build("Llama", layers=1).model.layers[0].mlp, []
    model, inputs = torch.nn.Sequential(torch.nn.RMSNorm(64), model), {"input": torch.ones(2, 3, 64)}
    if front_end == "patch":
        model, inputs = flashnorm.patch(build("Llama", layers=1).model), batch("Llama")
    with fresh_cache(), torch.no_grad():
        for route in ("auto", "auto", "reference"):
            torch.compiler.reset()
            counters.clear()
            with flashnorm.backend(route):
                torch.compile(model, backend="inductor" if front_end == "patch" else "flashnorm")(**inputs)
            hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]
