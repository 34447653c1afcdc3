"""What the GPU is, and what our kernels need of a tensor."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashnorm.runtime.routes import runs_while_tracing

ARCHITECTURES = {(9, 0): "sm_90a", (10, 0): "sm_100a", (10, 3): "sm_103a"}
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


@functools.cache
def _properties(index: int) -> Any:
    return torch.cuda.get_device_properties(index)


@runs_while_tracing
def architecture(index: int) -> str:
    """What to compile for, or "" if we have no kernels for this GPU."""
    gpu = _properties(index)
    return ARCHITECTURES.get((gpu.major, gpu.minor), "") if torch.version.hip is None else ""


def generation_of(architecture: str) -> str:
    """The ending of its kernels' files."""
    return "sm100" if architecture.startswith("sm_10") else "sm90"


def generation(index: int) -> str:
    return generation_of(architecture(index))


def is_blackwell(index: int) -> bool:
    return generation(index) == "sm100"


@runs_while_tracing
def unsupported(index: int) -> str | None:
    """Why this GPU cannot run the kernels, or None if it can."""
    if architecture(index):
        return None
    gpu = _properties(index)
    return f"the kernels need compute capability 9.0, 10.0 or 10.3, and {gpu.name} is {gpu.major}.{gpu.minor}"


def missing() -> str | None:
    """The same for the first GPU, which may not exist."""
    return unsupported(0) if torch.cuda.is_available() else "PyTorch sees no CUDA GPU"


def model(index: int) -> str:
    return f"{_properties(index).name} with {multiprocessors(index)} multiprocessors"


@runs_while_tracing
def multiprocessors(index: int) -> int:
    return int(_properties(index).multi_processor_count)


@functools.cache
def concurrent_ctas(index: int, cluster: int) -> int:
    """How many CTAs that each fill a multiprocessor run at once. A cluster cannot span two GPCs, so some idle."""
    if cluster == 1:
        return multiprocessors(index)
    from cuda.bindings import driver  # noqa: PLC0415

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function.__name__} failed with {status}")
        return results[0] if results else None

    # The driver answers only for a given kernel. The DSL's own query would compile one in every process.
    device = call(driver.cuDeviceGet, index)
    call(driver.cuCtxPushCurrent, call(driver.cuDevicePrimaryCtxRetain, device))
    try:
        kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, _EMPTY_KERNEL), b"empty")
        config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster, 1, 1
        config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
        config.sharedMemBytes = _properties(index).shared_memory_per_block_optin
        config.attrs, config.numAttrs = [attribute], 1
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, kernel, limit, config.sharedMemBytes)
        return cluster * max(int(call(driver.cuOccupancyMaxActiveClusters, kernel, config)), 1)
    finally:
        call(driver.cuCtxPopCurrent)
        call(driver.cuDevicePrimaryCtxRelease, device)


def empty_like(x: Tensor) -> Tensor:
    """Contiguous, whatever `x`'s strides."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def aligned_rows(x: Tensor) -> Tensor:
    """`x` if its rows are unbroken and start on 16-byte boundaries, as TMA needs; otherwise a copy."""
    *outer, last = x.stride()
    misalignment = x.data_ptr() >> 1
    for stride in outer:
        misalignment |= stride
    return x if last == 1 and misalignment % 8 == 0 else empty_like(x).copy_(x)


def aligned_table(x: Tensor | None) -> Tensor | None:
    """The same for RoPE's cos or sin, whose rows need be no better aligned than a contiguous table's."""
    if x is None:
        return None
    *outer, last = x.stride()
    size = x.element_size()
    unit = math.gcd(x.shape[-1] * size, 16)
    in_place = last == 1 and math.gcd(unit, x.data_ptr(), *[stride * size for stride in outer]) == unit
    return x if in_place else x.new_empty(x.shape).copy_(x)


def flat(x: Tensor | None) -> Tensor | None:
    """A parameter or a list of boundaries, as the kernels take it."""
    return x if x is None or x.stride() == (1,) else x.contiguous().as_strided((x.numel(),), (1,))
