"""Calls a compiled function's own host code with CPU tensors, and runs the launches that it makes."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch
import tvm_ffi
from cutlass import cute
from tvm_ffi.libinfo import find_libtvm_ffi

from tests.emulator.errors import Unsupported
from tests.emulator.machine import Gpu, Launch, Settings
from tests.emulator.parser import parse
from tests.emulator.program import Program

ENTRY_POINTS = Path(__file__).with_name("entry_points.c")
_SYMBOL = "launch"
_DLPACK_CUDA, _DLPACK_DEVICE_OFFSET = 2, 8
_CLUSTER_DIMENSION = 4
# Cooperative, cluster scheduling policy, programmatic serialisation and priority change no result of a lone launch.
_IDLE_ATTRIBUTES = (0, 2, 5, 6, 8)


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    """cudaLaunchConfig_t"""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_OnLaunch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Config), ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_gpu_tensor(x):
    """The same memory, labelled as GPU 0's, which is all that the host code looks at."""
    capsule = torch.utils.dlpack.to_dlpack(x.detach())
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET).value = _DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


def extent(address, shape, strides, dtype):
    """The bytes that a kernel may touch, of a tensor that is not empty."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return address, address + (last + 1) * dtype.itemsize


def _relabelled(argument, extents):
    if isinstance(argument, torch.Tensor):
        if argument.numel() > 0:
            extents.append(extent(argument.data_ptr(), argument.shape, argument.stride(), argument.dtype))
        return as_gpu_tensor(argument)
    if isinstance(argument, (tuple, list)):
        return tuple(_relabelled(item, extents) for item in argument)
    return argument


def build(compile_with_options, folder):
    """Compiles, and leaves the PTX and the host code, linked to our entry points, in `folder`."""
    runtime = Path(cute.runtime.find_runtime_libraries(enable_tvm_ffi=False)[0]).parent
    with tempfile.TemporaryDirectory() as scratch:
        compiled = compile_with_options(f"--keep-ptx --dump-dir {scratch}")
        compiled.export_to_c(object_file_path=f"{scratch}/host.o", function_name=_SYMBOL)
        inputs = [f"{scratch}/host.o", ENTRY_POINTS]
        inputs += [runtime / "libcuda_dialect_runtime_static.a", find_libtvm_ffi()]
        # -Bsymbolic, or the real entry points win if some other module has loaded them.
        # The runtime of DSL 4.9 defines one of them too. Ours comes first, and so is taken.
        options = ["-shared", "-fPIC", "-Wl,-Bsymbolic,--no-undefined,--allow-multiple-definition"]
        subprocess.run(["cc", *options, *inputs, "-o", folder / "host.so"], check=True)
        (folder / "kernels.ptx").write_text(compiled.__ptx__)


class Function:
    """What `build` left in a folder, called like the compiled function. `edit` rewrites the PTX, to plant a fault."""

    def __init__(self, folder, edit=None):
        self.ptx = (folder / "kernels.ptx").read_text()
        kernels = parse(self.ptx if edit is None else edit(self.ptx))
        self.programs = {name: Program(kernel) for name, kernel in kernels.items()}
        self._module = tvm_ffi.load_module(str(folder / "host.so"))
        self._hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(folder / "host.so")), "on_launch")

    def __call__(self, *arguments, settings=Settings(), extents=()):  # noqa: B008
        """`extents` are for the tensors that are passed by address."""
        extents, launches = list(extents), []

        # An exception cannot pass through the host code, so this only takes notes.
        @_OnLaunch
        def on_launch(config, name, pointers):
            config, program = config.contents, self.programs[name.decode()]
            block = bytearray(max((place.stop for place in program.parameters), default=0))
            for index, place in enumerate(program.parameters):
                block[place] = ctypes.string_at(pointers[index], place.stop - place.start)
            attributes = {x.id: tuple(x.value[:3]) for x in config.attributes[: config.attribute_count]}
            cluster = attributes.pop(_CLUSTER_DIMENSION, (1, 1, 1))
            launch = Launch(tuple(config.grid), tuple(config.block), cluster, config.shared_bytes, bytes(block))
            launches.append((program, launch, attributes.keys() - _IDLE_ATTRIBUTES))
            return 0

        self._hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
        self._module[_SYMBOL](*_relabelled(arguments, extents))
        for program, launch, unknown in launches:
            if unknown:
                raise Unsupported(f"launch attributes {unknown}")
            Gpu(program, launch, extents, settings).run()
