"""The compile cache's files. An entry ends with its own checksum and appears by an atomic rename, so processes need no
locks, and a damaged one is compiled again."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

SYMBOL = "launch"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def is_whole(entry: Path) -> bool:
    try:
        content = entry.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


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
