"""From a model's padding mask or position ids to the sequences that the kernels take, with no copy of the tokens.

A layer sees only a mask of [batch, 1, query, key]. So the model's inputs are read once, and passed down to it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.runtime.backend import warn_once
from flashnorm.spec import Packing

KEYWORD = "flashnorm_sequences"


class Sequences(NamedTuple):
    """Of the batch, flattened to [tokens]. With neither a packing nor an obstacle, each row is one sequence."""

    packing: Packing | None = None
    obstacle: str | None = None
    padded: bool = False
    from_positions: bool = False  # transformers goes by the position ids only if there is no cache
    width: int | None = None  # of the padding mask
    weights_wanted: bool = False  # `output_attentions`, which not every model hands on


def _can_read(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._get_tracing_state() or type(x) is not Tensor or x.is_meta:
        return False
    return not (x.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _unreadable(what: str, remedy: str) -> str:
    reason = f"a compiled or captured model cannot read its {what}; {remedy}"
    warn_once(f"flashnorm is leaving attention to the model: {reason}")
    return reason


def from_padding(mask: Tensor, *, causal: bool, trusted: bool) -> Sequences:
    """Each row becomes four sequences, so that padding gets the outputs that it has in transformers:

    queries   none          left padding   the rest   none
    keys      left padding  none           the real   right padding

    Without `causal`, left padding too sees the real keys.
    """
    readable = _can_read(mask)
    if not (readable or trusted):
        remedy = "call patch(model, padding_at_ends=True) if no row has padding between two real tokens"
        return Sequences(obstacle=_unreadable("attention_mask", remedy))
    real, (rows, width) = mask != 0, mask.shape
    counts, left = real.sum(1), (real.cumsum(1) == 0).sum(1)
    columns = torch.arange(width, device=mask.device)
    unbroken = ~(real & (columns >= (left + counts)[:, None])).any()
    if not readable:
        torch._assert_async(unbroken, "flashnorm: padding_at_ends=True, but a row has padding between real tokens")
    else:
        is_unbroken, is_full = torch.stack([unbroken, real.all()]).tolist()
        if is_full or not is_unbroken:
            return Sequences(obstacle=None if is_full else "attention_mask has padding between real tokens")
    zero, starts = torch.zeros_like(left), width * torch.arange(rows, device=mask.device)[:, None]
    queries, keys = (
        F.pad((torch.stack(ends, 1) + starts).flatten(), (1, 0)).int()
        for ends in (
            (zero, left if causal else zero, zero + width, zero + width),
            (left, left, left + counts, zero + width),
        )
    )
    return Sequences(Packing(queries, keys, width, width), padded=True)


def from_positions(positions: Tensor, boundaries: Tensor | None) -> Sequences:
    """A sequence starts wherever the position does not rise by 1. `boundaries` are the caller's `cu_seq_lens_q`."""
    width = positions.shape[1]
    starts = F.pad(F.pad(positions.diff() != 1, (1, 0), value=True).flatten(), (0, 1), value=True)
    if _can_read(positions):
        found = starts.nonzero()[:, 0].int()
        if len(found) == len(positions) + 1:
            return Sequences()
        longest = int(found.diff().max())
        return Sequences(Packing(found, found, longest, longest), from_positions=True)
    if boundaries is None:
        remedy = "pass cu_seq_lens_q with packed sequences, and no position_ids otherwise"
        return Sequences(obstacle=_unreadable("position_ids", remedy), from_positions=True)
    stated = torch.zeros_like(starts).index_fill(0, boundaries.long(), True)
    agree = (stated == starts).all() & (boundaries.diff() >= 0).all()
    torch._assert_async(agree, "flashnorm: cu_seq_lens_q does not agree with position_ids")
    return Sequences(Packing(boundaries.int(), boundaries.int(), width, width), from_positions=True)


def describe(inputs: dict[str, Any], tokens: Tensor, *, causal: bool, trusted: bool, cached: bool) -> Sequences:
    """`inputs` are the model's, by name. `tokens` is the first of them that is given."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[0] != tokens.shape[0]:
            return Sequences(obstacle="attention_mask is not [batch, tokens]")
        return from_padding(mask.to(tokens.device), causal=causal, trusted=trusted)._replace(width=mask.shape[1])
    if positions is None or cached:
        return Sequences()
    if not causal or positions.dim() != 2:
        return Sequences(obstacle="position_ids may pack sequences, which is fused for causal models only")
    return from_positions(positions.expand(tokens.shape[0], -1), inputs.get("cu_seq_lens_q"))
