"""What the GPU is, and how much of it a launch can count on."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flashnorm import torch_private
from flashnorm.torch_private import runs_while_tracing

ARCHITECTURES = {(9, 0): "sm_90a", (10, 0): "sm_100a", (10, 3): "sm_103a"}
ARCHITECTURES |= {
    (8, 0): "sm_80",
    (8, 6): "sm_86",
    (8, 9): "sm_89",
    (12, 0): "sm_120",
}  # for the row-wise kernels alone
ROWWISE_ONLY = "the attention and GEMM kernels need a Hopper GPU, or a B200 or B300"
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


class Gpu(NamedTuple):
    number: int
    name: str
    architecture: str  # to compile for
    sms: int
    obstacle: str | None = None  # why it cannot run the kernels

    @property
    def generation(self) -> str:
        """The ending of its attention and GEMM kernels' files, or "other"."""
        return (
            "sm100" if self.architecture.startswith("sm_10") else "sm90" if self.architecture == "sm_90a" else "other"
        )

    @property
    def fuses(self) -> bool:
        return self.generation != "other"

    @property
    def model(self) -> str:
        return f"{self.name} with {self.sms} SMs"


def _installation_obstacle() -> str | None:
    if torch.version.hip is not None:
        return "the kernels need an NVIDIA GPU, and this PyTorch is built for ROCm"
    if int((torch.version.cuda or "0").partition(".")[0]) < 13:
        return f"the kernels need a CUDA 13 build of PyTorch, and this one is for CUDA {torch.version.cuda}"
    if importlib.util.find_spec("cutlass") is None:
        return "the kernels need nvidia-cutlass-dsl, which is not installed, and exists for Linux only"
    return None


@functools.cache
def describe(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    architecture, obstacle = ARCHITECTURES.get((card.major, card.minor), ""), _installation_obstacle()
    if not architecture and torch.version.hip is None:
        known = ", ".join(f"{major}.{minor}" for major, minor in sorted(ARCHITECTURES))
        obstacle = f"the kernels need compute capability {known}, and {card.name} is {card.major}.{card.minor}"
    return Gpu(index, card.name, architecture, card.multi_processor_count, obstacle)


@runs_while_tracing
def generation(index: int) -> str:
    return describe(index).generation


@runs_while_tracing
def unsupported(index: int) -> str | None:
    return describe(index).obstacle


@runs_while_tracing
def fuses(index: int) -> bool:
    return describe(index).fuses


def missing(*, fused: bool = True) -> str | None:
    """Why the first GPU, which may not exist, cannot run all kernels, or without `fused` the row-wise ones."""
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA GPU"
    return unsupported(0) or (ROWWISE_ONLY if fused and not fuses(0) else None)


def current_stream(index: int) -> int:
    return torch_private.current_stream(index)


def is_captured(x: torch.Tensor) -> bool:
    """Whether work on it goes into a CUDA graph."""
    return x.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_current(index: int) -> bool:
    return torch_private.current_device() == index


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver  # noqa: PLC0415

    return driver


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status!r}")
    return results[0] if results else None


@functools.cache
def _primary_context(index: int) -> Any:
    return _checked(_driver().cuDevicePrimaryCtxRetain, _checked(_driver().cuDeviceGet, index))


def available_sms(gpu: Gpu) -> int:
    """Those of the current stream's context, which are fewer than the GPU's if it is a green one."""
    driver = _driver()
    # This fails for the default stream in a thread that has no context yet, and will get the primary one.
    failed, context = driver.cuStreamGetCtx(current_stream(gpu.number))
    if failed or int(context) == int(_primary_context(gpu.number)):
        return gpu.sms
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    return int(_checked(driver.cuCtxGetDevResource, context, kind).sm.smCount)


@functools.cache
def concurrent_ctas(gpu: Gpu, cluster: int) -> int:
    """How many CTAs that each fill an SM run at once. A cluster cannot span two GPCs, so some SMs idle."""
    if cluster == 1:
        return gpu.sms
    # The driver answers only for a given kernel. The DSL's own query would compile one in every process.
    driver, call = _driver(), _checked
    device = call(driver.cuDeviceGet, gpu.number)
    call(driver.cuCtxPushCurrent, _primary_context(gpu.number))
    try:
        kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, _EMPTY_KERNEL), b"empty")
        config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster, 1, 1
        config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
        most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        config.sharedMemBytes = call(driver.cuDeviceGetAttribute, most, device)
        config.attrs, config.numAttrs = [attribute], 1
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, kernel, limit, config.sharedMemBytes)
        clusters = int(call(driver.cuOccupancyMaxActiveClusters, kernel, config))
        return cluster * max(min(clusters, gpu.sms // cluster), 1)
    finally:
        call(driver.cuCtxPopCurrent)
