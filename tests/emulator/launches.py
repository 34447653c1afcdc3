"""Sends flashnorm's launches to the emulator, with CPU tensors standing in for a GPU's."""

import contextlib
import functools
import hashlib
import tempfile
from pathlib import Path

import flashnorm
from flashnorm.runtime import cache, compiler, gpu
from tests.emulator import host
from tests.emulator.machine import Settings
from tests.support.stand_in import stand_in_gpu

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


def _waiting_for_its_stores(ptx):
    """flash-attn's backward exits while its last stores still read shared memory, and relies on the GPU to wait."""
    return ptx.replace("\tret;", "\tcp.async.bulk.commit_group;\n\tcp.async.bulk.wait_group.read 0;\n\tret;")


@functools.lru_cache(maxsize=16)
def _our_function(kernel, edit):
    edit = _waiting_for_its_stores if kernel.name == "ExtendedBackward" else edit
    return host.Function(_built(cache.entry_of(kernel).name, functools.partial(compiler.compile_kernel, kernel)), edit)


@contextlib.contextmanager
def emulated_gpu(settings=Settings(), edit=None):  # noqa: B008
    """Yields the names of the kernels as they are launched. `edit` rewrites each one's PTX."""
    launched = []

    def action(launch):
        def run(buffers, stream):
            launched.extend({launch.kernel.name} - {"Zero"})
            addresses = [buffers[view.buffer].data_ptr() + view.offset for view in launch.views]
            extents = [
                host.extent(address, view.shape, view.strides, view.dtype)
                for address, view in zip(addresses, launch.views, strict=True)
                if view.numel() > 0
            ]
            _our_function(launch.kernel, edit)(addresses, launch.constants, stream, settings=settings, extents=extents)

        return run

    with stand_in_gpu(gpu.Gpu(0, "An emulated GPU", ARCHITECTURE, settings.sms), action), flashnorm.backend("fused"):
        yield launched
