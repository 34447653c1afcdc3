"""Runs the installed flash-attn and quack, through their own entry points, on the emulator.

They and the DSL read the target once from the environment, so each target needs a process of its own.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from flashnorm.verify import accuracy

MULTIPROCESSORS = 4
_run = SimpleNamespace(settings=None, edit=None, ptx=[])  # their caches keep a function from one run to the next


def process_for(architecture, multiprocessors=MULTIPROCESSORS):
    """`architecture` is 90, 100, 103 or 120. Submit this module's `attention` and `gemm` to it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (architecture, multiprocessors))


def _set_up(architecture, multiprocessors):
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        CUTE_DSL_ARCH=f"sm_{architecture}a",
        FLASH_ATTENTION_ARCH=f"sm_{architecture}",
        FLASH_ATTENTION_NUM_SMS=str(multiprocessors),
        FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
        QUACK_ARCH=str(architecture),
        QUACK_CACHE_ENABLED="0",
    )


def _aligned(allocate):
    """A GPU's allocations start on 512-byte boundaries, and flash-attn counts on it for its tensor maps."""

    def empty(*size, **options):
        like = allocate(*size, **options)
        padded = allocate(like.numel() + 512, dtype=like.dtype)
        return like.set_(padded.untyped_storage(), -padded.data_ptr() % 512 // like.element_size(), like.shape)

    return empty


@contextlib.contextmanager
def _without_a_gpu(compile_with):
    """`compile_with` gets a function that compiles with more options, and returns what stands for the kernel."""
    import cutlass.utils  # noqa: PLC0415
    from cutlass import cute  # noqa: PLC0415

    from tests.emulator import host  # noqa: PLC0415

    importlib.import_module("flash_attn.cute")  # before it can import a stand-in by name
    real_compile = cute.compile

    def compile_differently(*arguments, options):
        return compile_with(lambda more: real_compile(*arguments, options=f"{options} {more}"))

    def from_dlpack(x, **options):
        return cute.runtime.from_dlpack(host.as_gpu_tensor(x), **options)

    multiprocessors = int(os.environ["FLASH_ATTENTION_NUM_SMS"])
    hardware = SimpleNamespace(
        get_device_multiprocessor_count=lambda: multiprocessors,
        get_max_active_clusters=lambda cluster_size: max(multiprocessors // cluster_size, 1),
    )
    with (
        mock.patch.object(cute, "compile", compile_differently),
        mock.patch("flash_attn.cute.cute_dsl_utils.from_dlpack", from_dlpack),
        mock.patch("flash_attn.cute.utils.from_dlpack", from_dlpack),
        mock.patch.object(cutlass.utils, "HardwareInfo", lambda *_, **__: hardware),
        mock.patch("flash_attn.cute.tile_scheduler.HardwareInfo", lambda: hardware),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch, "empty", _aligned(torch.empty)),
    ):
        yield


def _for_the_emulator(compile_with_options):
    from tests.emulator import host  # noqa: PLC0415

    folder = tempfile.TemporaryDirectory()
    host.build(compile_with_options, Path(folder.name))
    load = functools.cache(lambda edit: host.Function(Path(folder.name), edit))

    def call(*values):
        _run.ptx.append(load(_run.edit).ptx)
        load(_run.edit)(*values, settings=_run.settings)

    return call


@contextlib.contextmanager
def _emulated(settings, edit):
    _run.settings, _run.edit, _run.ptx = settings._replace(sms=MULTIPROCESSORS), edit, []
    with _without_a_gpu(_for_the_emulator), accuracy.poisoned_allocations():
        yield


def compile_only(run, folder, *arguments):
    """Leaves the machine code and the PTX of each kernel that `run` needs in a folder of its own, and runs none."""

    def keep(compile_with_options):
        folder.mkdir(exist_ok=True)
        compile_with_options(f"--keep-cubin --keep-ptx --dump-dir {tempfile.mkdtemp(dir=folder)}")
        return lambda *values: None

    with _without_a_gpu(keep):
        run(*arguments)


def _flash_attn():
    """With our functions' names."""
    from flash_attn import cute  # noqa: PLC0415

    def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        lengths = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        boundaries = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        return cute.flash_attn_varlen_func(q, k, v, **boundaries, **lengths, **options)[0]

    return SimpleNamespace(
        flashnorm_attn_func=lambda *inputs, **options: cute.flash_attn_func(*inputs, **options)[0],
        flashnorm_attn_varlen_func=packed,
    )


def training_step(problem):
    problem.run(_flash_attn(), problem.tensors("cpu"))


def square_gemm(size, options):
    matrices = (torch.empty(1, size, size, dtype=torch.bfloat16) for _ in range(3))
    importlib.import_module("quack.gemm").gemm(*matrices, None, None, **options)


def attention(problem, settings, edit=None):
    """The accuracy rule's verdicts on flash-attn's output and gradients, and the PTX that ran."""
    tensors = problem.tensors("cpu")
    with _emulated(settings, edit):
        results = problem.run(_flash_attn(), tensors)
    return accuracy.judge(problem, tensors, results), "".join(_run.ptx)


def gemm(shape, options, settings, edit=None):
    """The same for quack's `a @ b.T`. `options` are its own, and `transposed` lists the column-major matrices."""
    rows, columns, depth = shape
    options, generator = dict(options), torch.Generator().manual_seed(0)
    transposed, dtype = options.pop("transposed", ""), options.pop("dtype", torch.bfloat16)
    result_dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype

    def matrix(name, *size):
        x = torch.randn(1, *size, generator=generator).to(result_dtype if name == "d" else dtype)
        return x.mT.contiguous().mT if name in transposed else x

    a, b, d = matrix("a", rows, depth), matrix("b", columns, depth), matrix("d", rows, columns)
    start = d.clone() if options.get("add_to_output") else torch.zeros_like(d)
    with _emulated(settings, edit):
        d.copy_(start if options.get("add_to_output") else torch.nan)
        importlib.import_module("quack.gemm").gemm(a, b, d, None, None, **options)
    exact = start.double() + a.double() @ b.double().mT
    plain = start + (a.float() @ b.float().mT).to(result_dtype)
    return [accuracy.Verdict("d", *(accuracy.Error.of(x, exact) for x in (d, plain)))], "".join(_run.ptx)
