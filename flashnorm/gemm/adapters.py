"""Plans the products of `lora_a` for layers that share an input, if any of their adapters has dropout.

The adapters' ranks lie side by side: along the rows of `down`, and along the columns of `low_rank`. The caller has
multiplied one operand by `factor_of` each layer.
"""

from collections.abc import Iterator, Sequence

import torch

from flashnorm.device.philox import Dropout
from flashnorm.gemm.call import Layer, total_rank
from flashnorm.gemm.dropout import for_kernel
from flashnorm.gemm.kernels.config import ADAPTER_ROWS, ADAPTER_WARPS, STRIPS, TILE_K, TILE_M, Adapter
from flashnorm.rowwise.plan import add_reduction
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View

DOWN = "flashnorm.gemm.kernels.adapters:AdapterDown"
WEIGHT_GRADIENT = "flashnorm.gemm.kernels.adapters:AdapterWeightGradient"
INPUT_GRADIENT = "flashnorm.gemm.kernels.adapters:AdapterInputGradient"
_MOST_RANKS = 64  # of a launch. Each takes a thread up to two registers.


def has_dropout(layers: Sequence[Layer]) -> bool:
    return any([layer.lora_mask is not None for layer in layers])


def factor_of(layer: Layer) -> float:
    """Its scale, and its dropout's."""
    return layer.lora_scale * (
        1.0 if layer.lora_mask is None else Dropout.of(layer.lora_mask.dropout.rate, None).factor
    )


def _launches(build: Builder, layers: Sequence[Layer], down: View, low_rank: View) -> Iterator[list[Adapter]]:
    """The adapters, or the parts of them, that each launch takes."""
    for start in range(0, total_rank(layers), _MOST_RANKS):
        adapters = []
        for i, layer in enumerate(layers):
            first, end = max(total_rank(layers[:i]), start), min(total_rank(layers[: i + 1]), start + _MOST_RANKS)
            if first < end:
                own, ranks = down.narrow(down.dim() - 2, first, end - first), low_rank.narrow(1, first, end - first)
                adapters.append(Adapter(for_kernel(build, layer.lora_mask), own, build.rows(ranks)))
        yield adapters


def _backward_grid(build: Builder, layers: Sequence[Layer], matrix: View) -> tuple[int, int]:
    """One wave, at the occupancy that the ranks' registers leave."""
    (rows, width), resident = matrix.shape, 4 if total_rank(layers) <= _MOST_RANKS // 2 else 2
    across, most = -(-width // TILE_K), -(-rows // (ADAPTER_WARPS * TILE_M // STRIPS))
    return across, max(min(resident * build.gpu.sms // across, most), 1)


def add_down(build: Builder, x: View, layers: Sequence[Layer], down: View, low_rank: View) -> None:
    grid = -(-low_rank.shape[0] // ADAPTER_ROWS), 1
    for adapters in _launches(build, layers, down, low_rank) if low_rank.numel() > 0 else ():
        build.launch(DOWN, None, wide=build.matrix(x), addend=None, adapters=adapters, grid=grid)


def add_weight_gradient(build: Builder, x: View, layers: Sequence[Layer], low_rank: View, out: View) -> None:
    """`out` is contiguous."""
    if x.numel() == 0:
        build.zero([out])
        return
    grid = _backward_grid(build, layers, build.flattened(x))
    partials = build.scratch((grid[1], *out.shape), torch.float32)
    for adapters in _launches(build, layers, partials, low_rank):
        build.launch(WEIGHT_GRADIENT, None, wide=build.matrix(x), addend=None, adapters=adapters, grid=grid)
    add_reduction(build, partials.view(1, grid[1], 1, out.numel()), [out])


def add_input_gradient(
    build: Builder, layers: Sequence[Layer], down: View, low_rank: View, addend: View | None, out: View
) -> None:
    grid = _backward_grid(build, layers, build.flattened(out))
    for adapters in _launches(build, layers, down, low_rank) if out.numel() > 0 else ():
        build.launch(
            INPUT_GRADIENT, None, wide=build.matrix(out), addend=build.matrix(addend), adapters=adapters, grid=grid
        )
        addend = out
