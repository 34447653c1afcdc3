"""The compile cache, on the smallest kernel. Compiling and loading need no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashnorm
from flashnorm.rowwise.plan import add_reduction
from flashnorm.runtime import cache
from flashnorm.runtime.program import Builder
from tests.support.stand_in import H100

pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")


def kernel_for(dtype=torch.float32):
    build = Builder(H100, torch.device("cpu"), [], deterministic=False)
    add_reduction(build, build.scratch((1, 1, 1, 8), torch.float32), [build.scratch((8,), dtype)])
    return build.finish([]).kernels[0]


PROGRAM = "from tests.runtime.test_cache import *; cache.load(kernel_for())"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Gets the kernel as a new process would, and returns whether that took a compile in this one."""
    monkeypatch.setenv("FLASHNORM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FLASHNORM_QUIET", raising=False)
    for name, empty in (("_loaded", {}), ("_workers", {}), ("_announced", set())):
        monkeypatch.setattr(cache, name, empty)
    calls, original = [], cache._compile
    monkeypatch.setattr(cache, "_compile", lambda *arguments: calls.append(1) or original(*arguments))

    def get(dtype=torch.float32):
        calls.clear()
        cache._loaded.clear()
        assert callable(cache.load(kernel_for(dtype)))
        return bool(calls)

    return get


def test_each_variant_is_compiled_once(compiles):
    assert [compiles(), compiles(), compiles(torch.float16), compiles(torch.float16)] == [True, False, True, False]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:999] + b"?!" + b[1001:]])
def test_a_damaged_entry_is_replaced(compiles, tmp_path, damage):
    compiles()
    (entry,) = (tmp_path / "cache").glob("*.o")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_unwritable_directory_costs_only_the_caching(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file in the way stops root too")
    with pytest.warns(UserWarning, match="FLASHNORM_CACHE_DIR"):
        assert compiles()


def started(program):
    """Once it has said that it is ready."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(
        [sys.executable, "-u", "-c", f"from tests.runtime.test_cache import *\n{program}"], **pipes
    )
    assert child.stdout.readline() == "ready\n"
    return child


def test_one_of_several_processes_compiles_even_after_another_was_killed_at_it(compiles):
    killed = started("held = cache.entries.claim(cache.entry_of(kernel_for()), waits=True); print('ready'); input()")
    telling = "real = cache._compile; cache._compile = lambda *given: print('compiled') or real(*given)"
    ranks = [started(f"{telling}; cache.fingerprint(); print('ready'); cache.load(kernel_for())") for _ in range(2)]
    killed.kill()
    killed.communicate()
    assert sorted(rank.communicate()[0] for rank in ranks) == ["", "compiled\n"]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert not compiles()


def test_no_worker_starts_on_an_entry_that_is_claimed(compiles, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    with cache.entries.claim(cache.entry_of(kernel_for(torch.float16)), waits=False):
        cache.start_compiling([kernel_for(), kernel_for(torch.float16)])
    assert not cache._workers


@pytest.mark.parametrize("executable", ["/absent/python", None, shutil.which("false")])
def test_a_worker_that_cannot_start_is_no_error(compiles, monkeypatch, executable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(sys, "path", [Path("ignored by Python"), *sys.path])
    monkeypatch.setattr(sys, "executable", executable)
    cache.start_compiling([kernel_for(), kernel_for(torch.float16)])
    assert compiles(torch.float16)


@pytest.mark.parametrize(
    ("edited", "entries"), [(["device/fragments.py"], 2), (["gemm/plan.py", "runtime/program.py", "spec.py"], 1)]
)
def test_only_an_edited_kernel_source_is_compiled_again(compiles, tmp_path, edited, entries):
    root = Path(flashnorm.__file__).parent.parent
    shutil.copytree(root / "flashnorm", tmp_path / "flashnorm")
    compiles()
    for path in edited:
        with (tmp_path / "flashnorm" / path).open("a") as source:
            source.write("EDITED = True\n")
    subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(root)}, check=True
    )
    assert len(list((tmp_path / "cache").glob("*.o"))) == entries


def test_the_key_has_the_compiler_that_the_dsl_chose(monkeypatch):
    before = cache.fingerprint.__wrapped__()
    monkeypatch.setattr("cutlass.CUDA_VERSION", "another")
    assert cache.fingerprint.__wrapped__() != before


def test_kernels_compile_side_by_side_and_are_announced_once(compiles, capsys, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    dtypes = torch.float32, torch.float16, torch.bfloat16
    for _ in range(2):
        cache.start_compiling(map(kernel_for, dtypes))
    assert [compiles(dtype) for dtype in dtypes] == [True, False, True]  # there was a core for one worker
    (line,) = capsys.readouterr().err.splitlines()
    assert "compiling SumParameterGradients" in line
    assert "FLASHNORM_QUIET" in line


def test_nothing_is_announced_if_quiet_or_cached(compiles, capsys, monkeypatch):
    compiles()
    cache._loaded.clear()
    cache.start_compiling([kernel_for()])
    monkeypatch.setenv("FLASHNORM_QUIET", "1")
    cache.start_compiling([kernel_for(torch.float16)])
    assert capsys.readouterr().err == ""
