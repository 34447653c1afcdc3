"""Dropout where no epilogue applies it. The pass draws the same mask as they do."""

from collections.abc import Sequence

from flashnorm.gemm.call import Mask
from flashnorm.gemm.kernels import config as kernels
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import View

PASS = "flashnorm.gemm.kernels.dropout:DropoutPass"


def for_kernel(build: Builder, mask: Mask | None) -> kernels.Mask | None:
    return None if mask is None else kernels.Mask(mask.dropout.for_kernel(build), mask.head)


def add_dropout(build: Builder, sources: Sequence[tuple[View | None, Mask | None]], outs: Sequence[View]) -> None:
    """Each source goes to its own of `outs`, which it may be. A single one gets their sum. Any of them may be fp32."""
    if outs[0].numel() > 0:
        present = [(x, mask) for x, mask in sources if x is not None]
        inputs, results = [[build.in_pieces(build.flattened(x)) for x in xs] for xs in ([x for x, _ in present], outs)]
        masks = [for_kernel(build, mask) for _, mask in present]
        build.launch(PASS, outs[0].shape[-1], sources=inputs, masks=masks, outs=results)
        build.allow_in_place(results[0].view, inputs[0].view)
