"""The layout of a call of transformers' attention functions, which each take their mask in their own way."""

from typing import Any

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.integrations.transformers import captured_masks, contents, masks
from flashnorm.integrations.transformers.mask_limits import Limit
from flashnorm.integrations.transformers.masks import Layout, Window
from flashnorm.runtime.backend import warn_once
from flashnorm.torch_private import runs_while_tracing

Sizes = tuple[Any, ...]  # the rows of the batch, and the tokens of each

_PROMISE = "call patch(model, padding_at_ends=True) if no row has padding between two real tokens"
_BOUNDARIES = "pass cu_seq_lens_q with packed sequences, and no position_ids otherwise"
_UNFORESEEN = "it is not one that can be foreseen"
_BROKEN = "flashnorm: padding_at_ends=True, but a row has padding between real tokens, or the mask is of another kind"
_DENSE, _PADDED, _PACKED = "dense", "padded", "packed"


@runs_while_tracing
def _unreadable(what: str, remedy: str) -> str:
    reason = f"a compiled or captured model cannot read its {what}; {remedy}"
    warn_once(f"flashnorm is leaving attention to the model: {reason}")
    return reason


def _hint(limits: tuple[Limit, ...] | None, given: int | None) -> int | None:
    """A window's size, from the mask's own code where that is in sight."""
    return given if limits is None else min([x.reach + 1 for x in limits if x.reach is not None], default=None)


@runs_while_tracing
def _foresee(causal: bool, hint: int | None, promised: bool, has_boundaries: bool) -> tuple[Any, ...]:
    """The obstacle, the window and the kind of every mask that this graph will see, from the one it is traced with.
    Last comes any length up to which that holds."""
    values, inputs, limits = contents.take_example()
    from_padding = all(["mask" in name or name == "unknown" for name in inputs])
    if inputs and not has_boundaries and not (promised and from_padding):
        what = ("attention_mask", _PROMISE) if from_padding else ("position_ids", _BOUNDARIES)
        return _unreadable(*what), None, None, None
    kind = _DENSE if not inputs else _PACKED if has_boundaries else _PADDED
    if values is None:
        reach = None if hint is None else hint - 1
        return None, (reach, 0 if causal else reach), kind, None
    example = masks.read_mask(values[0], _hint(limits, hint))
    if example.obstacle == masks.HOLES and kind == _PADDED:
        return None, (None, 0 if causal else None), kind, None  # the promise is broken, and the assertion will say so
    is_packed = example.queries is not None and torch.equal(example.queries, example.keys)  # type: ignore[arg-type]
    remedy = _BOUNDARIES if is_packed and kind != _DENSE else _UNFORESEEN
    if example.blocks or (example.queries is not None and (kind == _DENSE or is_packed != (kind == _PACKED))):
        return _unreadable("mask", remedy), None, None, None
    longest = min([x.size for x in limits or () if x.reach is None or x.reach not in example.window], default=None)
    if example.obstacle is None and longest is not None and values[0].shape[-1] > longest:
        return _unreadable("mask", _UNFORESEEN), None, None, None
    return example.obstacle, example.window, kind, longest


def _in_graph(mask: Tensor, rows: int, causal: bool, hint: int | None, promised: bool, boundaries: Any) -> Layout:
    """It cannot wait for the mask's values, so it checks its layout against them on the device."""
    contents.look_at(mask, with_limits=True)
    obstacle, window, kind, longest = _foresee(causal, hint, promised, boundaries is not None)
    if obstacle is not None:
        return Layout(obstacle)
    if longest is not None and mask.shape[-1] > longest:  # never true here, but it gives longer batches another graph
        return Layout(_UNFORESEEN)
    width, layout, message = mask.shape[-1], Layout(None, window), "flashnorm: the mask has changed its kind"
    if kind == _PADDED:
        real = masks.visible_in(mask).diagonal(dim1=1, dim2=2).expand(rows, width)
        layout, message = masks.padded(real, window), _BROKEN
    elif kind == _PACKED:
        layout = Layout(None, window, boundaries.int(), boundaries.int(), width)
        message = "flashnorm: cu_seq_lens_q does not agree with position_ids"
    spans = masks.spans_of(layout, 1 if kind == _DENSE else rows, width, mask.device)
    torch_private.assert_on_device(masks.shows(mask, spans), message)
    return layout


def is_square(mask: Any) -> bool:
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.requires_grad or mask.numel() == 0:
        return False
    return (
        mask.shape[1] == 1 and mask.shape[2] == mask.shape[3] and (mask.dtype == torch.bool or mask.is_floating_point())
    )


def of_mask(
    mask: Any, sizes: Sizes, reading: Layout | None, causal: bool, hint: int | None, promised: bool, boundaries: Any
) -> Layout:
    """For sdpa and eager attention. `causal`, the `hint` of a window and the rest only help a graph to foresee it."""
    rows, width = sizes
    if not is_square(mask) or mask.shape[2] != width or (mask.shape[0] != 1 and mask.shape[0] != rows):
        return Layout("the mask is not [batch, 1, tokens, tokens]")
    if reading is None and not contents.can_read(mask):
        twin = None if torch.compiler.is_compiling() else captured_masks.twin_of(mask)
        if twin is not None:
            layout = contents.read(masks.read_mask, twin)
            if layout.queries is None and layout.blocks is None:
                return layout
        return _in_graph(mask, rows, causal, hint, promised, boundaries)
    layout = contents.read(masks.read_mask, mask) if reading is None else reading
    if mask.shape[0] != rows and (layout.queries is not None or layout.blocks is not None):
        return Layout("one mask with padding or packed sequences serves several rows")
    return layout


def of_flash_attn(
    mask: Any, sizes: Sizes, reading: Layout | None, promised: bool, sequences: tuple[Any, ...]
) -> Layout:
    """With no window yet. `sequences` has position_ids, their reading, both cu_seq_lens and both max_length."""
    (rows, width), (positions, of_positions, queries, keys, *longest) = sizes, sequences
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[0] != rows or mask.shape[1] != width:
            return Layout("the mask is not [batch, tokens]")
        if reading is not None or contents.can_read(mask):
            return contents.read(masks.read_padding, mask) if reading is None else reading
        if not promised:
            return Layout(_unreadable("attention_mask", _PROMISE))
        torch_private.assert_on_device(~masks.has_holes(mask != 0), _BROKEN)
        return masks.unpadded(mask != 0)
    given = [x is not None for x in (queries, keys, *longest)]
    if all(given):
        bound = rows * width if any([isinstance(x, Tensor) for x in longest]) else max(longest[0], longest[1])
        return Layout(None, (None, None), queries, keys, bound)
    if any(given):
        return Layout("only some of cu_seq_lens_q, cu_seq_lens_k, max_length_q and max_length_k are given")
    if positions is None or rows != 1:
        return Layout()
    if positions.dim() != 2 or positions.numel() != width:
        return Layout("position_ids is not [1, tokens]")
    if of_positions is not None or contents.can_read(positions):
        return contents.read(masks.read_positions, positions) if of_positions is None else of_positions
    return Layout(_unreadable("position_ids", "pass cu_seq_lens_q, cu_seq_lens_k, max_length_q and max_length_k"))


def flash_attn_window(causal: bool, size: int | None) -> Window:
    reach = None if size is None else size - 1
    return reach, 0 if causal else reach
