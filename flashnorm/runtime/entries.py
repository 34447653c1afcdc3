"""The compile cache's files. An entry ends with its own checksum and appears by an atomic rename, so readers need no
lock, and a damaged one is compiled again. A writer first claims it, so that other processes wait for its result."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

SYMBOL = "launch"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def is_whole(entry: Path) -> bool:
    try:
        content = entry.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def claim(entry: Path, *, waits: bool) -> BinaryIO:
    """It lasts until every process that has this file has closed it or died. Raises OSError if it cannot be had."""
    import fcntl  # noqa: PLC0415 (Windows has none, and no kernels either)

    (folder := entry.parent / "claims").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context((folder / entry.stem).open("ab"))
        fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        on_failure.pop_all()
    return file


@contextlib.contextmanager
def alone_with(entry: Path) -> Iterator[None]:
    """Where the file system has no locks, or cannot be written, each process compiles for itself."""
    import fcntl  # noqa: PLC0415

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context(claim(entry, waits=True))
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a process that was forked meanwhile has the file too
        yield


def save(compiled: Any, entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch) / entry.name
        compiled.export_to_c(object_file_path=str(draft), function_name=SYMBOL)
        content = draft.read_bytes()
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(entry)


def load(entry: Path) -> Callable[..., None]:
    from cutlass import cute  # noqa: PLC0415

    function: Callable[..., None] = cute.runtime.load_module(str(entry), enable_tvm_ffi=True)[SYMBOL]
    return function
