"""The compile cache, on the smallest kernel. Compiling and loading need no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashnorm
from flashnorm.rowwise.launch import SUM
from flashnorm.runtime import cache

pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")

PROGRAM = f"import torch; from flashnorm.runtime import cache; cache.get_kernel({SUM!r}, (torch.float32,), 'sm_90a')"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Gets the kernel as a new process would, and returns whether that took a compile."""
    monkeypatch.setenv("FLASHNORM_CACHE_DIR", str(tmp_path / "cache"))
    calls, original = [], cache.compile_kernel
    monkeypatch.setattr(cache, "compile_kernel", lambda *arguments: calls.append(1) or original(*arguments))

    def get(dtype=torch.float32):
        calls.clear()
        assert callable(cache.get_kernel.__wrapped__(SUM, (dtype,), "sm_90a"))
        return bool(calls)

    return get


def test_each_variant_is_compiled_once(compiles):
    assert [compiles(), compiles(), compiles(torch.float16), compiles(torch.float16)] == [True, False, True, False]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:999] + b"?!" + b[1001:]])
def test_a_damaged_entry_is_replaced(compiles, tmp_path, damage):
    compiles()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_unwritable_directory_costs_only_the_caching(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file in the way stops root too")
    with pytest.warns(UserWarning, match="FLASHNORM_CACHE_DIR"):
        assert compiles()


def test_several_processes_on_a_cold_cache(compiles, tmp_path):
    children = [subprocess.Popen([sys.executable, "-c", PROGRAM]) for _ in range(3)]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert not compiles()


def test_an_edited_source_never_gets_a_stale_kernel(compiles, tmp_path):
    shutil.copytree(Path(flashnorm.__file__).parent, tmp_path / "flashnorm")
    compiles()
    with (tmp_path / "flashnorm/device/pieces.py").open("a") as source:
        source.write("EDITED = True\n")
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ, check=True)
    assert len(list((tmp_path / "cache").iterdir())) == 2
