"""What a patched layer calls in place of its QK-norm, RoPE and attention.

Until attention takes them, q, k and v are `Heads`, whose norm and rotation are still to be done. See `parts` for the
form of a norm, and for why these are plain tuples.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.attention.families import keys_stay_on_chip
from flashnorm.attention.limits import head_size_obstacle
from flashnorm.functional.attention.clearance import is_trusted
from flashnorm.functional.attention.interface import attend as attend_with
from flashnorm.functional.norm_rope import norm_rope
from flashnorm.integrations.gains import NOTHING_TO_FUSE
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.integrations.notes import Handle, note
from flashnorm.integrations.transformers import layouts, rotations
from flashnorm.integrations.transformers.masks import Layout
from flashnorm.runtime import gpu, trust
from flashnorm.runtime.backend import autocast_dtype, known
from flashnorm.runtime.placeholders import end_rehearsal, in_every_call
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope
from flashnorm.torch_private import runs_while_tracing

# x of [B, S, H, D]; its norm and the width of that norm's input; and (cos, sin, form). The last three may be None.
Heads = tuple[Tensor, Any, Any, Any]

SDPA, EAGER, FLASH_ATTN, PYTORCH = "sdpa", "eager", "flash-attn", "pytorch"


class Scores(NamedTuple):
    scale: float | None = None
    softcap: float = 0.0
    dropout: float = 0.0
    deterministic: bool = False
    sinks: Any = None


def unpacked(heads: Heads, flat: bool = False) -> tuple[Tensor, Norm | None, Rope | None]:
    """A norm that no kernel takes is applied here. With `flat`, the tables are for the batch's tokens in one row."""
    x, fields, width, tables = heads
    norm = None
    if fields is not None:
        per_head = width is None or width == x.shape[-1]
        spans_token = not per_head and x.dim() == 4 and width == x.shape[-2] * x.shape[-1]
        kind, weight, bias, eps, weight_offset = fields
        norm = Norm(kind, weight, bias, eps, weight_offset, across_heads=bool(spans_token))
        if x.dim() != 4 or not (per_head or spans_token) or autocast_dtype(x) not in (None, x.dtype):
            rows = x if per_head else x.reshape(-1, width)
            x, norm = reference.normalise(rows, Norm(*fields)).reshape(x.shape), None
    if tables is None:
        return x, norm, None
    x = x if x.dtype == torch.float64 else x.to(autocast_dtype(x) or x.dtype)
    return x, norm, rotations.rope_for(x, *tables, flat=flat)


@in_graph
def finish(notes: Handle, site: int, heads: Heads) -> Tensor:
    """The norm and the rotation as a pass of their own."""
    x, norm, rope = unpacked(heads)
    if norm is None and rope is None:
        return x
    take_latest()
    x = norm_rope(x, norm, rope)
    note(notes, site, take_latest())
    return x


def rotate(
    notes: Handle,
    sites: tuple[int, int],
    own_code: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], str],
    number: int,
    group: tuple[Heads, ...],
    cos: Any,
    sin: Any,
    reading: Any,
) -> list[Heads]:
    """`own_code` is the model's function, its further arguments, and the dimensions that it takes."""
    x = group[0][0]
    form = rotations.form_of(number, x, cos, sin)
    if form is None or any([other[0].shape[:2] != x.shape[:2] or other[0].shape[3:] != x.shape[3:] for other in group]):
        obstacle = "the model's RoPE is not one that the kernels have"
    elif cos.requires_grad or sin.requires_grad:
        obstacle = "RoPE's tables need gradients"
    elif not in_every_call(rotations.tables_repeat, cos, sin, form[0], reading):
        obstacle = "RoPE's tables have two angles for a pair of channels"
    else:
        return [(heads[0], heads[1], heads[2], (cos, sin, form)) for heads in group]
    end_rehearsal()
    if number is not None:  # otherwise the program has the reason
        note(notes, sites[1], obstacle)
    function, args, kwargs, dimensions = own_code
    xs = [finish(notes, sites[0], heads) for heads in group]
    return [(x, None, None, None) for x in rotations.call(function, xs, dimensions, cos, sin, *args, **kwargs)]


def _over_blocks(out: Tensor, inputs: list[Tensor], options: AttentionOptions, blocks: Any, width: int) -> Tensor:
    """Their queries attend again, each to the end of its block."""
    queries, keys, cu_seqlens_q, cu_seqlens_k = blocks
    q, k, v = [x.flatten(0, 1).index_select(0, rows) for x, rows in zip(inputs, (queries, keys, keys), strict=True)]
    options = options._replace(causal=False, top_left=False)
    again = attend_with(q, k, v, options, Packing(cu_seqlens_q, cu_seqlens_k, width, width))
    return out.flatten(0, 1).index_copy(0, queries, again).view(out.shape)


@in_graph
def _fused(
    notes: Handle,
    site: int,
    group: tuple[Heads, ...],
    layout: tuple[Any, ...],
    bias: Tensor | None,
    scores: tuple[Any, ...],
    bottom_right: bool,
) -> Tensor:
    """`layout` has a `Layout`'s fields from its window to its blocks, and `scores` those of `Scores`."""
    window, queries, keys, longest, blocks = layout
    flat = queries is not None and blocks is None
    (q, q_norm, q_rope), (k, k_norm, k_rope), (v, v_norm, _) = [unpacked(heads, flat) for heads in group]
    left, right = [None if side is None else int(side) for side in window]  # a graph may have made them symbolic
    scale, softcap, dropout, deterministic, sinks = scores
    if blocks is not None:
        q, k, v = norm_rope(q, q_norm, q_rope), norm_rope(k, k_norm, k_rope), norm_rope(v, v_norm)
        q_norm = k_norm = v_norm = q_rope = k_rope = None
    top_left = queries is not None and queries is not keys and not bottom_right and (left, right) != (None, None)
    window = left, None if right == 0 else right
    options = AttentionOptions(scale, right == 0, window, softcap, deterministic, q_norm, k_norm, v_norm)
    options = options._replace(q_rope=q_rope, k_rope=k_rope, top_left=top_left, learnable_sink=sinks)
    options = options._replace(dropout_p=dropout, attn_bias=bias)
    is_whole = bias is not None or q.shape[1] != k.shape[1]  # then no sequence is longer than a row
    lengths = (q.shape[1], k.shape[1]) if is_whole else (longest, longest)
    packing = None if queries is None else Packing(queries, keys, *lengths)
    inputs: Any = (q, k, v) if packing is None else [x.flatten(0, 1) for x in (q, k, v)]
    take_latest()
    found = attend_with(inputs[0], inputs[1], inputs[2], options, packing)
    note(notes, site, take_latest())
    out: Tensor = found if packing is None else found.unflatten(0, q.shape[:2])
    return out if blocks is None else _over_blocks(out, [q, k, v], options, blocks, q.shape[1])


@runs_while_tracing
def _is_hopper(index: int) -> bool:
    return gpu.generation(index) == "sm90"


def shape_obstacle(q: Tensor, k: Tensor, v: Tensor, sinks: Any, autocast: bool) -> str | None:
    if (
        q.dim() != 4
        or k.dim() != 4
        or k.shape[:3] != v.shape[:-1]
        or k.shape[0] != q.shape[0]
        or k.shape[3] != q.shape[3]
    ):
        return "q, k and v differ in their head size or batch"
    if not autocast and (q.dtype != k.dtype or q.dtype != v.dtype):
        return "q, k and v differ in their dtype"
    if sinks is not None and not _are_sinks(sinks, q):
        return "its sinks are not one number for each head, in fp32 or q's dtype"
    if not q.is_cuda:
        return None
    index = q.get_device()
    if (obstacle := head_size_obstacle(index, operator.index(q.shape[3]), operator.index(v.shape[3]))) or _is_hopper(
        index
    ):
        return obstacle
    return None if is_trusted(q, k, v, AttentionOptions(learnable_sink=sinks), None) else trust.SWITCHED_OFF


def _are_sinks(sinks: Any, q: Tensor) -> bool:
    is_alike = isinstance(sinks, Tensor) and sinks.device == q.device and sinks.shape == q.shape[2:3]
    return is_alike and sinks.dtype in (torch.float32, autocast_dtype(q) or q.dtype)


def _bias(layout: Layout, mask: Any, position_bias: Any, kind: str, q: Tensor) -> Tensor | None:
    """All that the model adds to the scores or hides, and the layout does not."""
    dtype, bias = autocast_dtype(q) or q.dtype, position_bias if layout.bias is None else layout.bias
    if layout.needs_mask and kind == FLASH_ATTN:
        bias = mask[:, None, None] != 0
    elif layout.needs_mask and position_bias is None:
        bias = mask
    elif layout.needs_mask and mask.dtype == torch.bool:
        bias = torch.where(mask, bias, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min))
    elif layout.needs_mask:
        bias = bias + mask
    if bias is None or bias.dtype in (torch.bool, dtype):
        return bias
    # Under autocast, sdpa rounds its mask. That turns fp32's lowest number into -inf.
    rounds = kind != EAGER and bias is not position_bias and autocast_dtype(q) is not None
    return bias.to(dtype if rounds else torch.float32)


def _layout(
    kind: str,
    sizes: layouts.Sizes,
    given: tuple[Any, Any, Any],
    reading: Any,
    use: layouts.Use,
    sequences: tuple[Any, ...],
) -> Layout:
    mask, position_bias, cu_seqlens = given
    if kind == FLASH_ATTN:
        layout = in_every_call(layouts.of_flash_attn, mask, sizes, reading, use.promised, sequences)
        if layout.needs_mask and use.hint is not None:
            return Layout("flash-attn's window counts only real tokens, and padding may lie between them")
        return layout._replace(window=layouts.flash_attn_window(use.causal, use.hint))
    if kind == EAGER and isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return Layout("eager attention adds a bool mask to its scores")
    layout = Layout()
    if cu_seqlens is not None:
        layout = in_every_call(layouts.of_boundaries, cu_seqlens, sizes, reading)
    elif mask is not None or position_bias is not None:
        layout = in_every_call(layouts.of_mask, mask, position_bias, sizes, reading, use)
    return layout._replace(window=(None, 0)) if mask is None and use.causal and kind != EAGER else layout


def attend(
    notes: Handle,
    sites: tuple[int, int],
    own_code: tuple[Callable[..., Any], tuple[Any, ...], tuple[Any, ...], dict[str, Any]],
    group: tuple[Heads, ...],
    given: tuple[Any, Any, Any],
    reading: Any,
    kind: str,
    settings: tuple[Any, ...],
    of_mask: tuple[Any, ...],
    cached: bool,
    autocast: bool,
    sequences: tuple[Any, ...],
) -> Any:
    """`own_code` is the model's function, its arguments before and after q, k and v, and its keywords. It returns what
    that would. `given` has any mask, position bias, and cu_seqlens that the model loops over. `settings` are the fields
    of `Scores`, and `of_mask` the first ones of a `Use`."""
    q, k, v = group[0][0], group[1][0], group[2][0]
    scores, (mask, position_bias, _), (causal, hint, promised, boundaries, is_given) = Scores(*settings), given, of_mask
    use = layouts.Use(causal, hint, promised, boundaries, is_given, scores.sinks is not None, scores.dropout > 0)
    obstacle, layout = shape_obstacle(q, k, v, scores.sinks, autocast), Layout()
    if obstacle is None and k.shape[1] != q.shape[1]:
        is_bare = mask is None and position_bias is None and group[1][3] is None
        if kind == SDPA and is_bare and causal and 1 < q.shape[1] < k.shape[1]:
            # As sdpa does. It happens when a checkpoint recomputes a layer whose cache has kept the first run's keys.
            group = group[0], (k[:, : q.shape[1]], *group[1][1:]), (v[:, : q.shape[1]], *group[2][1:])
        elif cached and kind == FLASH_ATTN and mask is not None:
            obstacle = "under flash-attn, it has both a mask and a cache with earlier tokens"
        elif (causal or kind == FLASH_ATTN) and not (
            cached and (mask is not None or kind != PYTORCH) and q.shape[1] < k.shape[1]
        ):
            obstacle = f"it has other keys than queries, and is {'causal' if causal else 'set to flash-attn'}"
    if obstacle is None:
        sizes = q.shape[0], q.shape[2], q.shape[1], group[1][0].shape[1]
        layout = _layout(kind, sizes, given, reading, use, sequences)
        obstacle = layout.obstacle
    function, before, after, kwargs = own_code
    bias = None if obstacle is not None else _bias(layout, mask, position_bias, kind, q)
    is_plain = obstacle is None and bias is None and scores.dropout == 0
    if is_plain and kind in (SDPA, PYTORCH) and q.is_cuda and _gains_nothing(group, layout):
        obstacle = NOTHING_TO_FUSE
        if kind == SDPA:  # a compiled model makes a mask even where it hides nothing more, and that is slow
            after, kwargs = (None,), {**kwargs, "is_causal": layout.window[1] == 0}
    if obstacle is None:
        spans = layout.window, layout.queries, layout.keys, layout.longest, layout.blocks
        out = _fused(notes, sites[1], group, spans, bias, settings, kind == FLASH_ATTN)
        if kind == FLASH_ATTN and layout.needs_mask:
            out = out.masked_fill(mask[:, :, None, None] == 0, 0)
        return out.transpose(1, 2) if kind == PYTORCH else (out, None)
    end_rehearsal()
    note(notes, sites[1], obstacle)
    inputs = [finish(notes, sites[0], x).transpose(1, 2) for x in group]
    return function(*before, *inputs, *after, **kwargs)


def _gains_nothing(group: tuple[Heads, ...], layout: Layout) -> bool:
    """An eager layer always gains: with our attention it is one operator."""
    if not torch.compiler.is_compiling():
        return False
    for heads in group:
        if heads[1] is not None or heads[3] is not None:
            return False
    if layout.queries is not None or layout.blocks is not None or layout.window not in ((None, None), (None, 0)):
        return False
    k = group[1][0]
    return not known(keys_stay_on_chip(k.shape[1], operator.index(k.shape[3])))
