"""Attention under autocast. Only a product's operands are rounded, so an fp32 input reaches its norm, its rotation and
a residual's sum as it is. The pass for its norm takes the place of the cast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.functional.arguments import checked_operand
from flashnorm.functional.attention import composed
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope, Side, sides_of


def checked_inputs(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> tuple[Tensor, Tensor, Tensor]:
    """Those that go straight into a product are rounded here."""
    has_residual = bool(options.inner_residual or options.outer_residual)
    return (
        checked_operand(
            "q", q, "q", q, unrounded=has_residual or options.q_norm is not None or options.q_rope is not None
        ),
        checked_operand("k", k, "q", q, unrounded=options.k_norm is not None or options.k_rope is not None),
        checked_operand("v", v, "q", q, unrounded=options.v_norm is not None),
    )


def attend_unrounded(
    attend: Callable[..., Any],
    inputs: tuple[Tensor, Tensor, Tensor],
    options: AttentionOptions,
    packing: Packing | None,
    dtype: torch.dtype,
    takes_passes: bool,
) -> Any:
    """For inputs of which some are fp32. `attend` takes those of `dtype`, with the steps that are left."""
    (q, k, v), (queries, keys) = inputs, sides_of(packing)

    def prepared(x: Tensor, norm: Norm | None, rope: Rope | None, side: Side, dtype: torch.dtype) -> Tensor:
        if takes_passes:
            return composed.as_pass(x, norm, rope, side, dtype=dtype)
        return reference.before_attention(reference.owned_rows(x, *side), norm, rope, side).to(dtype)

    if k.dtype != dtype:
        k, options = (
            prepared(k, options.k_norm, options.k_rope, keys, dtype),
            options._replace(k_norm=None, k_rope=None),
        )
    if v.dtype != dtype:
        v, options = prepared(v, options.v_norm, None, keys, dtype), options._replace(v_norm=None)
    if q.dtype == dtype:
        return attend(q, k, v, options, packing)
    q1 = prepared(q, options.q_norm, options.q_rope, queries, q.dtype if options.inner_residual else dtype)
    early, late = (None, options.out_norm) if options.inner_residual else (options.out_norm, None)
    core = options._replace(q_norm=None, q_rope=None, out_norm=early, inner_residual=False, outer_residual=False)
    found = attend(q1.to(dtype), k, v, core, packing)
    if not (options.inner_residual or options.outer_residual):
        return found
    finish = composed.after_attention if takes_passes else reference.after_attention
    out = finish(found[0] if options.return_lse else found, q1, q, options._replace(out_norm=late), queries)
    return (out, found[1]) if options.return_lse else out
