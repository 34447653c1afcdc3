"""Runs fusions on tensors that have been checked, as one block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashnorm import spec
from flashnorm.attention.call import CacheFields
from flashnorm.attention.call import Call as AttentionCall
from flashnorm.fusion import appending, hidden_width, nodes, op
from flashnorm.fusion.block import Block, block_of
from flashnorm.fusion.nodes import BranchEnd, BranchStart, Fusion
from flashnorm.gemm.call import Mask, has_adapters
from flashnorm.rowwise.call import Call
from flashnorm.runtime import gpu, groups, trust
from flashnorm.runtime.descriptions import pack
from flashnorm.runtime.fields import NormFields, RopeFields
from flashnorm.runtime.operator import wants_gradient
from flashnorm.runtime.placeholders import current_rehearsal


def _placed(linear: nodes.Linear, index: int) -> nodes.Linear:
    if linear.layer.fp8 is not True:
        return linear
    return linear._replace(layer=linear.layer._replace(generation=gpu.generation(index)))


def _lowered(fusion: Any, x: Tensor) -> Any:
    """With its norm, its gate and its masks as the kernels take them."""
    drawn: dict[int, Mask] = {}

    def seeded(mask: Mask) -> Mask:
        if mask.head not in drawn:
            drawn[mask.head] = Mask(mask.dropout.seeded(x.device), mask.head)
        return drawn[mask.head]

    fusion = nodes.with_masks(fusion, seeded)
    if isinstance(fusion, (BranchStart, BranchEnd)) and fusion.norm is not None:
        norm = nodes.Norm(fusion.norm.result, fusion.norm.x, groups.norm_fields(fusion.norm.norm))
        fusion = fusion._replace(norm=norm)
    if isinstance(fusion, BranchEnd) and fusion.gate is not None:
        fusion = fusion._replace(gate=fusion.gate._replace(table=groups.as_table(fusion.gate.table)))
    if isinstance(fusion, BranchStart):
        return fusion._replace(linears=tuple([_placed(linear, x.get_device()) for linear in fusion.linears]))
    return fusion._replace(linear=_placed(fusion.linear, x.get_device())) if isinstance(fusion, BranchEnd) else fusion


def _family(fusions: Sequence[Any], outputs: Sequence[Any], dtype: torch.dtype) -> str:
    """The check of `verify` that covers these GEMM kernels: a public function's, or the one for models."""
    first, last = fusions[0], fusions[-1]
    layers = [node.layer for node in nodes.all_nodes(fusions) if isinstance(node, nodes.Linear)]
    if len(fusions) > 2 or has_adapters(layers):
        return "branches"
    if isinstance(first, BranchStart) and first.activation is not None:
        return "norm_mlp" if last.norm is None else "branches"
    if first.norm is None or any([layer.weight.dtype != dtype for layer in layers]):
        return "branches"
    if len(fusions) == 1:
        return "norm_linear" if isinstance(first, BranchStart) else "linear_norm"
    return "branches" if any([nodes.is_name(x) and x == first.norm.result for x in outputs]) else "linear_norm_linear"


def carried_among(outputs: Sequence[Any], differentiates: bool) -> list[Any]:
    """Without the inputs that get no gradient."""
    return [x for x in outputs if not isinstance(x, Tensor) or (differentiates and x.requires_grad)]


def run_block(block: Block) -> Sequence[Tensor]:
    cache = block.fusions[0].call.cache if isinstance(block.fusions[0], nodes.Attention) else None
    if cache is not None and cache.appends:
        return appending.run(block, cache[:2])
    carried = [(i, int(name[1:])) for i, name in enumerate(block.outputs) if name[1:].isdigit()]
    return op.forward.run(*pack(block), carried)[: len(block.outputs)]


def execute(fusions: Sequence[Fusion], outputs: Sequence[Any], x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """`outputs` are names, then any inputs to carry. `x` is one of the tensors, and `dtype` is the products'."""
    has_gemms = isinstance(fusions[0], (BranchStart, BranchEnd))
    clearance = trust.clearance(x.get_device(), _family(fusions, outputs, dtype)) if has_gemms else trust.OPEN
    clearances = [clearance] * len(fusions)
    fusions = [_lowered(fusion, x) for fusion in hidden_width.padded(fusions, x)]
    if (rehearsal := current_rehearsal()) is not None:
        results: list[Tensor] = rehearsal.add(block_of(fusions, clearances, outputs, dtype))
        return results
    computed = carried_among(outputs, torch.is_grad_enabled())
    results = [*run_block(block_of(fusions, clearances, computed, dtype))]
    return [y if isinstance(y, Tensor) and not wants_gradient([y]) else results.pop(0) for y in outputs]


def run_pass(call: Call) -> Tensor:
    return execute([nodes.NormRope("%out", call)], ["%out"], call.x, call.x.dtype)[0]


def normalise_rows(x: Tensor, norm: spec.Norm, dtype: torch.dtype | None = None) -> Tensor:
    """Over the last dimension. The norm may be adaptive."""
    return run_pass(Call(x, groups.norm_fields(norm), by_groups=True, dtype=dtype))


def norm_rope(
    x: Tensor,
    norm: spec.Norm | None,
    rope: spec.Rope | None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return run_pass(Call(x, NormFields.of(norm), RopeFields.of(rope, norm), cu_seqlens, residual, seqused, dtype=dtype))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: spec.AttentionOptions,
    packing: spec.Packing | None,
    cache: CacheFields | None = None,
) -> Any:
    call = AttentionCall.of(q, k, v, options, packing)._replace(cache=cache)
    if call.scores.dropout is not None:
        call = call._replace(scores=call.scores._replace(dropout=call.scores.dropout.seeded(q.device)))
    if call.return_lse:
        return tuple(execute([nodes.Attention("%out", "%lse", call)], ["%out", "%lse"], q, q.dtype))
    return execute([nodes.Attention("%out", None, call)], ["%out"], q, q.dtype)[0]
