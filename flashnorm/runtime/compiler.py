"""Compiles a kernel behind an entry point that takes only numbers: addresses, constants and the stream.

A plan fixes the constants once, so a launch converts no tensor. As a program, this compiles the pickled kernel on its
standard input into the file that is its argument.
"""

import importlib
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import AddressSpace, Float32, Int32, Int64, cute

from flashnorm.device.dependent_launch import IS_SUPPORTED
from flashnorm.device.dtypes import DSL_DTYPES
from flashnorm.runtime import entries
from flashnorm.runtime.signature import Kernel, TensorType, rebuilt

_LOCK = threading.Lock()  # the DSL keeps its state in globals


def _leaves(parameter: Any) -> Iterator[Any]:
    if isinstance(parameter, tuple) and not isinstance(parameter, TensorType):
        for item in parameter:
            yield from _leaves(item)
    elif parameter is not None:
        yield parameter


def _constants(leaf: Any) -> list[Any]:
    if isinstance(leaf, TensorType):
        return [*(Int32(0) for _ in range(leaf.rank)), *(Int64(0) for _ in range(leaf.rank - 1))]
    return [Int32(0) if leaf is int else Float32(0)]


def _argument(parameter: Any, addresses: Iterator[Int64], constants: Iterator[Any]) -> Any:
    if isinstance(parameter, TensorType):
        dtype, rank, width, unit = parameter
        *outer, last = (next(constants) for _ in range(rank))
        strides = [cute.assume(next(constants), divby=unit // dtype.itemsize) for _ in outer]
        start = cute.make_ptr(DSL_DTYPES[dtype], next(addresses), AddressSpace.gmem, assumed_align=unit)
        return cute.make_tensor(start, cute.make_layout((*outer, width or last), stride=(*strides, 1)))
    if isinstance(parameter, tuple):
        return rebuilt(parameter, [_argument(item, addresses, constants) for item in parameter])
    return None if parameter is None else next(constants)


class _EntryPoint:
    def __init__(self, kernel: Kernel) -> None:
        self.parameters = dict(kernel.parameters)
        self.launcher = getattr(importlib.import_module(kernel.module), kernel.name)(kernel.config)

    @cute.jit
    def __call__(self, addresses: Sequence[Int64], constants: Sequence[Any], stream: CUstream) -> None:
        self.launch(iter(addresses), iter(constants), stream)

    def launch(self, addresses: Iterator[Int64], constants: Iterator[Any], stream: CUstream) -> None:
        self.launcher(
            **{name: _argument(x, addresses, constants) for name, x in self.parameters.items()}, stream=stream
        )


def compile_kernel(kernel: Kernel, options: str = "") -> Any:
    leaves = list(_leaves(tuple(parameter for _, parameter in kernel.parameters)))
    addresses = tuple(Int64(0) for leaf in leaves if isinstance(leaf, TensorType))
    constants = tuple(constant for leaf in leaves for constant in _constants(leaf))
    options = f"--enable-tvm-ffi --gpu-arch {kernel.architecture} {options}"
    with _LOCK:
        IS_SUPPORTED.set(not kernel.architecture.startswith("sm_8"))
        return cute.compile(_EntryPoint(kernel), addresses, constants, cute.runtime.make_fake_stream(), options=options)


if __name__ == "__main__":
    if not entries.is_whole(Path(sys.argv[1])):  # another process may have finished it just before the claim
        entries.save(compile_kernel(pickle.load(sys.stdin.buffer)), Path(sys.argv[1]))
