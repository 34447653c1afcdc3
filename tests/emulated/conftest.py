import shutil

import pytest

pytest.importorskip("cutlass", reason="the CuTe DSL is for Linux only")


@pytest.fixture(autouse=True)
def linker():
    if shutil.which("cc") is None:
        pytest.skip("the emulator needs a C compiler to link a kernel's host code")


@pytest.fixture(params=["sm_90a", "sm_100a"])
def architecture(request, monkeypatch):
    monkeypatch.setattr("tests.emulator.launches.ARCHITECTURE", request.param)
    return request.param
