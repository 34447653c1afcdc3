"""The gradient of attention's output, from the projection after it. That GEMM's epilogue can do the first pass of
attention's backward: it sums `dO · O` for each head, and zeroes dQ's sums."""

import torch

from flashnorm.attention import operands
from flashnorm.attention import plan as attention
from flashnorm.attention.call import BackwardCall
from flashnorm.attention.streaming_plan import Prepared
from flashnorm.gemm import backward as gemm
from flashnorm.gemm import heuristics, launches, limits
from flashnorm.gemm.kernels.config import TILE_K, DeltaTensors
from flashnorm.gemm.products import Product
from flashnorm.rowwise.plan import count_tokens
from flashnorm.runtime import trust
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

DELTA = "flashnorm.gemm.kernels.epilogues.delta:SoftmaxDelta"
_SHORTEST_SUM = 1024  # with less, the epilogue would take longer than the products


def _has_epilogue(build: Builder, clearance: str, product: Product, rows: int, head_dim: int) -> bool:
    width, depths = product.width, product.depths
    if build.gpu.generation != "sm90" or (depths[0] < _SHORTEST_SUM and clearance != trust.ALWAYS):
        return False
    if head_dim % TILE_K != 0 or heuristics.table_tiling((width,), build.gpu).columns % head_dim != 0:
        return False  # a head must be whole fragments of one tile
    return limits.for_table(build, clearance, rows, [width], depths, (2 * len(depths) - 1) * rows * width) is None


def add_product(
    build: Builder, clearance: str, product: Product, attended: View, call: BackwardCall
) -> Prepared | None:
    """Writes the call's upstream gradient. `attended` is the output with its heads merged."""
    forward, dout = call.forward, call.upstream.view(*attended.shape)
    remainders = attention.remainders_for_delta(build, call)
    if remainders is None or not _has_epilogue(build, clearance, product, count_tokens(dout, 1), forward.v.shape[-1]):
        gemm.add_sum(build, clearance, product, None, dout)
        return None
    # Beside a bias's sums, the zeros would spill.
    zeroes = forward.q.numel() == dout.numel() and not any(product.input_sums)
    sums = build.scratch(forward.q.shape, torch.float32) if zeroes else None
    halves = [] if sums is None else sums.carved(0, Shape((2, *dout.shape), dout.dtype)).unbind()
    delta = build.allocate(operands.statistics_shape(forward, 1))
    matrices = map(build.matrix, (attended, remainders.view(*dout.shape), dout))
    tensors = DeltaTensors._make([*matrices, delta.unbind()[0], [*map(build.matrix, halves)]])
    launches.TableGemm(build, [product], sums=True).launch(DELTA, tensors, forward.v.shape[-1])
    return Prepared(delta, sums)
