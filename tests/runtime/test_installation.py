"""What an installation that cannot run the kernels, or a peer's, says about it."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import flashnorm
from flashnorm.functional.attention import composed
from flashnorm.runtime import backend, gpu
from flashnorm.verify import accuracy
from flashnorm.verify.problems import Problem
from tests.support.problems import assert_passed
from tests.support.stand_in import B200, stand_in_gpu


@pytest.mark.parametrize(
    ("capability", "cuda", "hip", "architecture", "reason"),
    [
        ((9, 0), "13.0", None, "sm_90a", None),
        ((10, 0), "13.2", None, "sm_100a", None),
        ((10, 3), "13.0", None, "sm_103a", None),
        ((12, 0), "13.0", None, "sm_120", None),
        ((8, 0), "13.0", None, "sm_80", None),
        ((7, 5), "13.0", None, "", "is 7.5"),
        ((9, 0), "12.8", None, "sm_90a", "this one is for CUDA 12.8"),
        ((9, 0), None, "7.0", "sm_90a", "ROCm"),
    ],
)
def test_which_gpus_and_builds_have_kernels(capability, cuda, hip, architecture, reason, monkeypatch):
    pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")
    card = SimpleNamespace(name="A GPU", major=capability[0], minor=capability[1], multi_processor_count=100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    described = gpu.describe.__wrapped__(0)
    assert described.architecture == architecture
    assert described.obstacle is None if reason is None else reason in described.obstacle


def test_an_overwritten_flash_attn_is_passed_over_with_the_reason(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").touch()
    (tmp_path / "flash_attn" / "cute.py").write_text("raise AttributeError('written for an older DSL')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("flash_attn", "flash_attn.cute"):
        monkeypatch.setitem(sys.modules, name, None)  # so that it is restored
        del sys.modules[name]
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(composed, "_flash_attn_imports", composed._flash_attn_imports.__wrapped__)
    problem = Problem(2, 64, (30, 9), (30, 20))
    tensors = problem.tensors("cpu")
    with stand_in_gpu(B200), pytest.warns(flashnorm.FallbackWarning) as caught:
        results = problem.run(flashnorm, tensors)
    assert any("older DSL" in str(x.message) and "flash-attn 2" in str(x.message) for x in caught)
    assert_passed(accuracy.judge(problem, tensors, results))


def test_one_file_has_every_private_name_of_pytorchs():
    private = re.compile(r"^[^#\"]*\btorch[\w.]*(\._[a-zA-Z]| import (.*, )?_[a-z])", re.MULTILINE)
    sources = Path(flashnorm.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["torch_private.py"]
