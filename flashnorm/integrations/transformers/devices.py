"""Whether a model's tensors are where the kernels can take them."""

import torch
from torch import Tensor

from flashnorm.runtime import gpu
from flashnorm.runtime.backend import HALF_DTYPES, autocast_dtype, current_backend


def device_obstacle(x: Tensor) -> str | None:
    """Why the default backend has no kernel for this tensor on a GPU."""
    if current_backend() != "auto" or not x.is_cuda:
        return None
    if x.dtype not in HALF_DTYPES and (x.dtype == torch.float64 or autocast_dtype(x) not in HALF_DTYPES):
        return f"the kernels take bf16 or fp16, not {x.dtype}"
    return gpu.unsupported(x.get_device())
