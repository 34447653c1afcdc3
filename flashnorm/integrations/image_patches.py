"""A vision model's patch embedding as a matrix product.

It is a convolution whose windows do not overlap. cuDNN pads the few colour channels and changes the layout, in passes
that take several times as long as the product.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashnorm import torch_private
from flashnorm.runtime.backend import HALF_DTYPES, current_backend, product_dtype
from flashnorm.runtime.operator import PLAIN_TYPES

_MOST_CHANNELS = 4
_CONVOLVE = nn.Conv2d._conv_forward


def _cuts_into_patches(conv: nn.Conv2d) -> bool:
    is_dense = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding in ("valid", (0, 0))
    return is_dense and conv.stride == conv.kernel_size and conv.in_channels <= _MOST_CHANNELS


def embeddings_in(model: nn.Module) -> list[nn.Conv2d]:
    owners = [x for x in model.modules() if type(x).__module__.startswith("transformers.models.")]
    children = [child for owner in owners if "Embed" in type(owner).__name__ for child in owner.children()]
    return [child for child in children if type(child) is nn.Conv2d and _cuts_into_patches(child)]


def _takes_cublas(images: Tensor) -> bool:
    return images.is_cuda and product_dtype(images) in HALF_DTYPES and current_backend() != "reference"


def _has_fixed_size(images: Tensor) -> bool:
    """Cutting an image of a traced size would put guards on the graph that the convolution does not."""
    if not torch.compiler.is_compiling():
        return not torch_private.is_jit_tracing()
    from torch.fx.experimental.symbolic_shapes import has_static_value  # noqa: PLC0415

    return has_static_value(images.shape[2]) and has_static_value(images.shape[3])


def is_one_product(conv: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Any other call, a wrong one too, is left to the convolution."""
    if type(images) is not Tensor or not all([type(x) in PLAIN_TYPES for x in (weight, bias) if x is not None]):
        return False
    if not _takes_cublas(images) or nn.Conv2d._conv_forward is not _CONVOLVE or F.conv2d is not torch.conv2d:
        return False
    if images.dim() != 4 or not _has_fixed_size(images) or not (images.is_contiguous() and weight.is_contiguous()):
        return False  # other layouts decide the layout of a convolution's result
    if not _cuts_into_patches(conv) or weight.shape[1:] != (images.shape[1], *conv.stride):
        return False
    return images.shape[2] >= weight.shape[2] and images.shape[3] >= weight.shape[3]


def embed(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    height, width = weight.shape[2:]
    rows, columns = images.shape[2] // height, images.shape[3] // width
    grid = images[:, :, : rows * height, : columns * width].unflatten(3, (columns, width)).unflatten(2, (rows, height))
    patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3)
    return F.linear(patches, weight.flatten(1), bias).permute(0, 3, 1, 2).contiguous()
