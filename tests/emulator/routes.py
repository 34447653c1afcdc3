"""Sends flashnorm's launches to the emulator, with CPU tensors standing in for a GPU's."""

import contextlib
import functools
import hashlib
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import flashnorm
from flashnorm.runtime import cache, gpu
from tests.emulator import host
from tests.emulator.machine import Settings

ARCHITECTURE = "sm_90a"  # the `architecture` fixture changes it
_BUILDS = Path(__file__).parents[2] / "build" / "emulator"


def _built(key, compile_with_options):
    """The folder of a build that all test processes share."""
    sources = b"".join(path.read_bytes() for path in (Path(host.__file__), host.ENTRY_POINTS))
    folder = _BUILDS / hashlib.sha256(key.encode() + sources).hexdigest()[:24]
    if not folder.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=_BUILDS))
        host.build(compile_with_options, draft)
        with contextlib.suppress(OSError):  # another process was first
            draft.rename(folder)
    return folder


@functools.lru_cache(maxsize=16)
def _our_function(name, variant, architecture, edit):
    kernel = name, variant, architecture
    folder = _built(cache.entry_name(*kernel), functools.partial(cache.compile_kernel, *kernel))
    return host.Function(folder, edit)


@contextlib.contextmanager
def emulated_gpu(settings=Settings(), edit=None):  # noqa: B008
    """Yields the names of the kernels as they are launched. `edit` rewrites each one's PTX."""
    launched = []

    def launch(name, variant, device, *arguments):
        launched.append(name.partition(":")[2])
        _our_function(name, variant, ARCHITECTURE, edit)(*arguments, settings=settings)

    (major, minor), *_ = (key for key, name in gpu.ARCHITECTURES.items() if name == ARCHITECTURE)
    properties = SimpleNamespace(
        name="An emulated GPU", major=major, minor=minor, multi_processor_count=settings.multiprocessors
    )
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(cache, "launch", launch),
        mock.patch.object(gpu, "_properties", lambda index: properties),
        mock.patch.object(gpu, "concurrent_ctas", lambda index, size: max(settings.multiprocessors // size, 1) * size),
        flashnorm.backend("fused"),
    ):
        yield launched
