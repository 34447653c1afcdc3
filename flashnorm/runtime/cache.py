"""Compiles kernels on first use, side by side, and keeps them in memory and on disk.

An entry's name hashes everything that went into it, so a stale one is never found.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import platform
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from flashnorm.runtime import entries
from flashnorm.runtime.signature import Kernel

_PACKAGE = Path(__file__).parent.parent
KERNEL_SOURCES = ("device/*.py", "*/kernels/**/*.py", "runtime/compiler.py", "runtime/signature.py")
_MOST_WORKERS = 8
_POLLING_SECONDS = 0.2

_loaded: dict[Kernel, Callable[..., None]] = {}
_workers: dict[Kernel, subprocess.Popen[bytes]] = {}  # the DSL compiles one kernel at a time in a process
_announced: set[Kernel] = set()
_lock = threading.Lock()


def cache_directory() -> Path:
    if chosen := os.environ.get("FLASHNORM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "flashnorm"


def _toolchain() -> str:
    """The DSL may have a compiler for each CUDA version installed. It picks one by the driver, as it is imported."""
    import cutlass  # noqa: PLC0415
    import tvm_ffi  # noqa: PLC0415

    options = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
    cpu = platform.machine(), torch.backends.cpu.get_cpu_capability()  # an entry has host code too
    quack = importlib.metadata.version("quack-kernels")  # flash-attn-4's version is fixed where we extend it
    return f"{cutlass.__version__} {cutlass.CUDA_VERSION} {tvm_ffi.__version__} {quack} {options} {cpu}"


@functools.cache
def fingerprint() -> str:
    """Of the kernels' sources and the compiler. Host code is no part of it."""
    digest = hashlib.sha256(_toolchain().encode())
    for source in sorted(path for pattern in KERNEL_SOURCES for path in _PACKAGE.glob(pattern)):
        digest.update(f"{source.relative_to(_PACKAGE)}\0".encode() + source.read_bytes())
    return digest.hexdigest()


def entry_of(kernel: Kernel) -> Path:
    return cache_directory() / f"{hashlib.sha256(f'{fingerprint()} {kernel!r}'.encode()).hexdigest()}.o"


def _announce(kernels: list[Kernel]) -> None:
    names = ", ".join(dict.fromkeys(kernel.name for kernel in kernels))
    if names and not os.environ.get("FLASHNORM_QUIET"):
        hint = "" if _announced else f". It is kept in {cache_directory()}; FLASHNORM_QUIET=1 hides these lines."
        print(f"flashnorm: compiling {names}{hint}", file=sys.stderr, flush=True)
    _announced.update(kernels)


def _start_worker(kernel: Kernel) -> None:
    """Unless another process is compiling it. If it fails, `load` compiles it here, and any error shows then."""
    entry, silent = entry_of(kernel), subprocess.DEVNULL
    paths = [path for path in sys.path if isinstance(path, str)]  # Python ignores the others
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable or "", "-P", "-m", "flashnorm.runtime.compiler", str(entry)]
    with contextlib.suppress(OSError, ValueError), entries.claim(entry, waits=False) as claim:
        # The worker inherits the claim, and holds it until it ends.
        _workers[kernel] = worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, env=environment, pass_fds=[claim.fileno()]
        )
        with worker.stdin as pipe:  # type: ignore[union-attr]
            pickle.dump(kernel, pipe)


def _free_cores() -> int:
    busy = sum(worker.poll() is None for worker in [*_workers.values()])
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS) - busy


def start_compiling(kernels: Iterable[Kernel]) -> None:
    """Those that are not cached, in the order of their use. The first is left to `load`, which needs no start-up."""
    with _lock:
        new = [x for x in dict.fromkeys(kernels) if x not in _loaded and x not in _announced]
        new = [kernel for kernel in new if not entries.is_whole(entry_of(kernel))]
        _announce(new)
        for kernel in new[1 : max(_free_cores(), 0)]:
            if kernel not in _workers:
                _start_worker(kernel)


def compile_in_background(kernels: Iterable[Kernel]) -> None:
    """Those that are not cached, without a word. One core is left to the caller. The workers keep its priority: a step
    may come to wait for one, and on a busy host a lower priority would make that wait minutes."""
    waiting = [kernel for kernel in kernels if not is_loaded(kernel) and not entries.is_whole(entry_of(kernel))]

    def start_in_turn() -> None:
        while waiting:
            with _lock:
                if _free_cores() > 1:
                    if (kernel := waiting.pop(0)) not in _workers and not entries.is_whole(entry_of(kernel)):
                        _start_worker(kernel)
                    continue
            time.sleep(_POLLING_SECONDS)

    if waiting and len(os.sched_getaffinity(0)) > 1:
        threading.Thread(target=start_in_turn, name="flashnorm compiles ahead", daemon=True).start()


def is_loaded(kernel: Kernel) -> bool:
    return kernel in _loaded


def load(kernel: Kernel) -> Callable[..., None]:
    if kernel not in _loaded:
        if (worker := _workers.pop(kernel, None)) is not None:
            worker.wait()
        if entries.is_whole(entry := entry_of(kernel)):
            return _loaded.setdefault(kernel, entries.load(entry))
        with entries.alone_with(entry):
            _loaded[kernel] = entries.load(entry) if entries.is_whole(entry) else _compile(kernel, entry)
    return _loaded[kernel]


def _compile(kernel: Kernel, entry: Path) -> Callable[..., None]:
    from flashnorm.runtime import compiler  # noqa: PLC0415

    compiled: Callable[..., None] = compiler.compile_kernel(kernel)
    try:
        entries.save(compiled, entry)
    except OSError as error:
        message = f"flashnorm cannot write to {entry.parent} ({error.strerror}), so every process compiles afresh"
        warnings.warn(f"{message}; set FLASHNORM_CACHE_DIR", stacklevel=1)
        return compiled
    return entries.load(entry)
