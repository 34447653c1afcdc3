"""The layout of a call of transformers' attention functions, which each take their mask in their own way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm import torch_private
from flashnorm.integrations.transformers import captured_masks, contents, masks
from flashnorm.integrations.transformers.mask_limits import Limit
from flashnorm.integrations.transformers.masks import MASKED, Layout, Window
from flashnorm.runtime.backend import warn_once
from flashnorm.runtime.operator import PLAIN_TYPES
from flashnorm.torch_private import runs_while_tracing

Sizes = tuple[Any, ...]  # the rows of the batch, the heads, and the queries and keys of each row

_BROKEN = "flashnorm: padding_at_ends=True, but a row has padding between real tokens, or the mask is of another kind"
_NO_BOUNDARIES = "cu_seqlens does not divide one row of tokens into sequences"
_DENSE, _PADDED, _PACKED = "dense", "padded", "packed"


class Use(NamedTuple):
    """What attention does with its mask. The first four only help a graph to foresee it."""

    causal: bool
    hint: int | None  # of a window
    promised: bool
    boundaries: Any
    is_given: bool  # to the layer, which does not compute it
    has_sinks: bool
    has_dropout: bool


@runs_while_tracing
def _unreadable(what: str, remedy: str) -> str:
    reason = f"a compiled or captured model cannot read its {what}; {remedy}"
    warn_once(f"flashnorm is leaving attention to the model: {reason}")
    return reason


def _hint(limits: tuple[Limit, ...] | None, given: int | None) -> int | None:
    """A window's size, from the mask's own code where that is in sight."""
    return given if limits is None else min([x.reach + 1 for x in limits if x.reach is not None], default=None)


@runs_while_tracing
def _foresee(causal: bool, hint: int | None, promised: bool, has_boundaries: bool) -> tuple[Any, ...] | None:
    """The window and the kind of every mask that this graph will see, from the one it is traced with. Last comes any
    length up to which that holds."""
    values, inputs, limits = contents.take_example()
    from_padding = all(["mask" in name or name == "unknown" for name in inputs])
    if inputs and not has_boundaries and not (promised and from_padding):
        return None
    kind = _DENSE if not inputs else _PACKED if has_boundaries else _PADDED
    if values is None:
        reach = None if hint is None else hint - 1
        return (reach, 0 if causal else reach), kind, None
    example = masks.read_mask(values[0], _hint(limits, hint))
    if example.needs_mask:
        is_broken = kind == _PADDED and masks.has_holes(masks.visible_in(values[0]).diagonal(dim1=1, dim2=2))
        return ((None, 0 if causal else None), kind, None) if is_broken else None  # the assertion will say so
    is_packed = example.queries is not None and torch.equal(example.queries, example.keys)  # type: ignore[arg-type]
    if example.blocks or (example.queries is not None and (kind == _DENSE or is_packed != (kind == _PACKED))):
        return None
    longest = min([x.size for x in limits or () if x.reach is None or x.reach not in example.window], default=None)
    return None if longest is not None and values[0].shape[-1] > longest else (example.window, kind, longest)


def _in_graph(mask: Tensor, rows: int, use: Use, is_biased: bool) -> Layout:
    """It cannot wait for the mask's values, so it checks its layout against them on the device."""
    contents.look_at(mask, with_limits=True)
    if (foreseen := _foresee(use.causal, use.hint, use.promised, use.boundaries is not None)) is None:
        return MASKED
    window, kind, longest = foreseen
    if longest is not None and mask.shape[-1] > longest:  # never true here, but it gives longer batches another graph
        return MASKED
    averages = mask.dtype != torch.bool and not use.has_sinks
    if (is_biased and kind != _DENSE) or (averages and kind == _PADDED and window != (None, None)):
        return MASKED  # a later batch may have left padding
    width, layout, message = mask.shape[-1], Layout(None, window), "flashnorm: the mask has changed its kind"
    if kind == _PADDED:
        real = masks.visible_in(mask).diagonal(dim1=1, dim2=2).expand(rows, width)
        layout, message = masks.padded(real, window), _BROKEN
    elif kind == _PACKED:
        layout = Layout(None, window, use.boundaries.int(), use.boundaries.int(), width)
        message = "flashnorm: cu_seq_lens_q does not agree with position_ids"
    spans = masks.spans_of(layout, 1 if kind == _DENSE else rows, width, mask.device)
    holds = masks.shows(mask, spans)
    torch_private.assert_on_device(holds & (spans[1] > 0).all() if averages else holds, message)
    return layout


def is_readable(mask: Any) -> bool:
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.requires_grad or mask.numel() == 0:
        return False
    return mask.dtype == torch.bool or mask.is_floating_point()


def _is_bias(x: Any, sizes: Sizes) -> bool:
    is_plain = type(x) in PLAIN_TYPES or (isinstance(x, Tensor) and torch.compiler.is_exporting())
    if not is_plain or not 2 <= x.dim() <= 4 or not (x.dtype == torch.bool or x.is_floating_point()):
        return False
    return all([own == size or own == 1 for own, size in zip(x.shape, sizes[4 - x.dim() :], strict=True)])  # noqa: PLR1714


def _read(mask: Tensor, sizes: Sizes, reading: Layout | None, use: Use, is_biased: bool) -> Layout:
    if not is_readable(mask) or mask.shape[2] != sizes[2] or mask.shape[3] != sizes[3]:
        return MASKED
    if reading is not None:
        return reading
    # A mask that the layer computes may be learned. That does not show in a reentrant checkpoint's forward, which must
    # drop the same weights as its recomputation.
    if not use.is_given and (mask.shape[1] > 1 or (use.has_dropout and mask.dtype != torch.bool)):
        return MASKED
    if contents.can_read(mask):
        return contents.read(masks.read_mask, mask)
    if mask.shape[1] > 1 or mask.shape[2] != mask.shape[3]:
        return MASKED
    twin = None if torch.compiler.is_compiling() else captured_masks.twin_of(mask)
    if twin is not None:
        layout = contents.read(masks.read_mask, twin)
        if layout.queries is None and layout.blocks is None:
            return layout
    return _in_graph(mask, sizes[0], use, is_biased)


def _serves(layout: Layout, mask: Tensor, position_bias: Any, rows: int, use: Use) -> bool:
    if layout.needs_mask or (layout.averages and not use.has_sinks):
        return False
    if layout.queries is None and layout.blocks is None:
        return position_bias is None or layout.bias is None
    if position_bias is None:
        return bool(mask.shape[0] == rows)
    is_shared = position_bias.dim() < 4 or position_bias.shape[0] == 1
    return bool(mask.shape[0] == rows and is_shared and layout.blocks is None and layout.is_aligned)


def of_mask(mask: Any, position_bias: Any, sizes: Sizes, reading: Layout | None, use: Use) -> Layout:
    """For sdpa and eager attention. One of `mask` and `position_bias` may be None."""
    if not all([x is None or _is_bias(x, sizes) for x in (mask, position_bias)]):
        return Layout("its mask or bias is no plain tensor that broadcasts to [batch, heads, queries, keys]")
    if position_bias is not None and position_bias.dtype == torch.bool:
        return Layout("its position_bias holds bools")
    if mask is None:
        return Layout()
    layout = _read(mask, sizes, reading, use, position_bias is not None)
    if _serves(layout, mask, position_bias, sizes[0], use):
        return layout
    is_small = is_readable(mask) and mask.shape[1] == 1 and mask.shape[2] > 1
    if position_bias is not None or not (use.is_given and is_small) or mask.dtype == torch.bool:
        return MASKED
    hidden = contents.read(masks.with_keys_hidden, mask) if contents.can_read(mask) else masks.with_keys_hidden(mask)
    return Layout(bias=hidden)


def of_boundaries(cu_seqlens: Any, sizes: Sizes, reading: tuple[Layout, int | None] | None) -> Layout:
    """For a vision tower that attends to each image or window in turn."""
    rows, _, tokens, keys = sizes
    if not are_boundaries(cu_seqlens) or rows != 1 or tokens != keys:
        return Layout(_NO_BOUNDARIES)
    if reading is not None or contents.can_read(cu_seqlens):
        layout, count = contents.read(masks.read_boundaries, cu_seqlens) if reading is None else reading
        return layout if count == tokens else Layout(_NO_BOUNDARIES)
    boundaries = (cu_seqlens - cu_seqlens[0]).int()
    holds = (boundaries[-1] == tokens) & (boundaries.diff() >= 0).all()
    torch_private.assert_on_device(holds, f"flashnorm: {_NO_BOUNDARIES}")
    return Layout(None, (None, None), boundaries, boundaries, tokens)


def are_boundaries(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 1 and x.shape[0] > 1 and x.dtype in (torch.int32, torch.int64)


def of_flash_attn(
    mask: Any, sizes: Sizes, reading: Layout | None, promised: bool, sequences: tuple[Any, ...]
) -> Layout:
    """With no window yet. `sequences` has position_ids, their reading, both cu_seq_lens and both max_length."""
    (rows, _, width, _), (positions, of_positions, queries, keys, *longest) = sizes, sequences
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[0] != rows or mask.shape[1] != width:
            return Layout("the mask is not [batch, tokens]")
        if reading is not None or contents.can_read(mask):
            return contents.read(masks.read_padding, mask) if reading is None else reading
        if not promised:
            return MASKED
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
