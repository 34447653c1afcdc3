"""Compiles a kernel on first use, and keeps it in memory and on disk.

An entry's name hashes everything that went into it, so a stale one is never found. It ends with its own checksum and
appears by an atomic rename, so processes need no locks and a damaged one is compiled again.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import os
import platform
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from flashnorm.runtime import gpu

_SYMBOL = "launch"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PACKAGE = Path(__file__).parent.parent
_TOOLCHAIN = (
    "nvidia-cutlass-dsl",
    "nvidia-cutlass-dsl-libs-cu12",
    "nvidia-cutlass-dsl-libs-cu13",
    "apache-tvm-ffi",
    "quack-kernels",
)
_COMPILER = threading.Lock()  # the DSL keeps its state in globals


def cache_directory() -> Path:
    if chosen := os.environ.get("FLASHNORM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "flashnorm"


@functools.cache
def fingerprint() -> str:
    digest = hashlib.sha256(f"{sys.implementation.cache_tag} {platform.machine()} {torch.version.cuda}".encode())
    digest.update(torch.backends.cpu.get_cpu_capability().encode())  # the host code is compiled for this CPU
    for name in _TOOLCHAIN:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{name} {importlib.metadata.version(name)}".encode())
    digest.update(repr(sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))).encode())
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(f"{source.relative_to(_PACKAGE)}\0".encode() + source.read_bytes())
    return digest.hexdigest()


def compile_kernel(name: str, variant: Hashable, architecture: str, options: str = "") -> Any:
    """`name` is "module:Class", with {} for the generation. The class takes the variant, and its `stand_ins()` are the
    arguments to trace."""
    from cutlass import cute  # noqa: PLC0415

    module, _, class_name = name.format(gpu.generation_of(architecture)).partition(":")
    kernel = getattr(importlib.import_module(module), class_name)(variant)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch {architecture} {options}"
    with _COMPILER:
        return cute.compile(kernel, *kernel.stand_ins(), stream, options=options)


def _is_whole(entry: Path) -> bool:
    try:
        content = entry.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _save(compiled: Any, entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch) / entry.name
        compiled.export_to_c(object_file_path=str(draft), function_name=_SYMBOL)
        content = draft.read_bytes()
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(entry)


def entry_name(name: str, variant: Hashable, architecture: str) -> str:
    """The variant's repr must identify it."""
    return hashlib.sha256(f"{fingerprint()} {architecture} {name} {variant!r}".encode()).hexdigest()


@functools.cache
def get_kernel(name: str, variant: Hashable, architecture: str) -> Callable[..., None]:
    entry = cache_directory() / f"{entry_name(name, variant, architecture)}.o"
    if _is_whole(entry):
        from cutlass import cute  # noqa: PLC0415

        loaded: Callable[..., None] = cute.runtime.load_module(str(entry), enable_tvm_ffi=True)[_SYMBOL]
        return loaded
    compiled: Callable[..., None] = compile_kernel(name, variant, architecture)
    try:
        _save(compiled, entry)
    except OSError as error:
        message = f"flashnorm cannot write to {entry.parent} ({error.strerror}), so every process compiles afresh"
        warnings.warn(f"{message}; set FLASHNORM_CACHE_DIR", stacklevel=1)
    return compiled


def launch(name: str, variant: Hashable, device: int, *arguments: object) -> None:
    """Runs a kernel on the current stream of GPU `device`."""
    with contextlib.nullcontext() if torch.cuda.current_device() == device else torch.cuda.device(device):
        get_kernel(name, variant, gpu.architecture(device))(*arguments)
