"""What a patched layer calls in place of its QK-norm, RoPE and attention.

Until attention takes them, q, k and v are `Heads`, whose norm and rotation are still to be done. See `parts` for the
form of a norm, and for why these are plain tuples.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashnorm import reference
from flashnorm.attention.families import keys_stay_on_chip
from flashnorm.attention.limits import head_size_obstacle
from flashnorm.functional.attention.clearance import is_trusted
from flashnorm.functional.attention.interface import attend as attend_with
from flashnorm.functional.norm_rope import norm_rope
from flashnorm.integrations.gains import NOTHING_TO_FUSE
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.integrations.notes import Handle, note
from flashnorm.integrations.transformers import contents, layouts, rotations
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
_HAS_HISTORY = "the cache holds earlier tokens"


def _unpacked(heads: Heads, flat: bool = False) -> tuple[Tensor, Norm | None, Rope | None]:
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
    x, norm, rope = _unpacked(heads)
    if norm is None and rope is None:
        return x
    take_latest()
    x = norm_rope(x, norm, rope)
    note(notes, site, take_latest())
    return x


def rotate(
    notes: Handle,
    sites: tuple[int, int],
    own_code: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], bool],
    number: int,
    group: tuple[Heads, ...],
    cos: Any,
    sin: Any,
    reading: Any,
) -> list[Heads]:
    """`own_code` is the model's function, its further arguments, and whether it takes [B, H, S, D]."""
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
    function, args, kwargs, heads_first = own_code
    xs = [finish(notes, sites[0], heads) for heads in group]
    found = function(*[x.transpose(1, 2) if heads_first else x for x in xs], cos, sin, *args, **kwargs)
    return [(x.transpose(1, 2) if heads_first else x, None, None, None) for x in (found if len(xs) > 1 else [found])]


def _over_blocks(out: Tensor, inputs: list[Tensor], options: AttentionOptions, blocks: Any, width: int) -> Tensor:
    """Their queries attend again, each to the end of its block."""
    queries, keys, cu_seqlens_q, cu_seqlens_k = blocks
    q, k, v = [x.flatten(0, 1).index_select(0, rows) for x, rows in zip(inputs, (queries, keys, keys), strict=True)]
    options = options._replace(causal=False, top_left=False)
    again = attend_with(q, k, v, options, Packing(cu_seqlens_q, cu_seqlens_k, width, width))
    return out.flatten(0, 1).index_copy(0, queries, again).view(out.shape)


@in_graph
def _fused(notes: Handle, site: int, group: tuple[Heads, ...], layout: tuple[Any, ...], settings: Any) -> Tensor:
    window, queries, keys, longest, blocks = layout
    flat = queries is not None and blocks is None
    (q, q_norm, q_rope), (k, k_norm, k_rope), (v, v_norm, _) = [_unpacked(heads, flat) for heads in group]
    left, right = [None if side is None else int(side) for side in window]  # a graph may have made them symbolic
    scale, softcap, deterministic, bottom_right, sinks = settings
    if blocks is not None:
        q, k, v = norm_rope(q, q_norm, q_rope), norm_rope(k, k_norm, k_rope), norm_rope(v, v_norm)
        q_norm = k_norm = v_norm = q_rope = k_rope = None
    top_left = queries is not None and queries is not keys and not bottom_right and (left, right) != (None, None)
    window = left, None if right == 0 else right
    options = AttentionOptions(scale, right == 0, window, softcap, deterministic, q_norm, k_norm, v_norm)
    options = options._replace(q_rope=q_rope, k_rope=k_rope, top_left=top_left, learnable_sink=sinks)
    packing = None if queries is None else Packing(queries, keys, longest, longest)
    inputs: Any = (q, k, v) if packing is None else [x.flatten(0, 1) for x in (q, k, v)]
    take_latest()
    found = attend_with(inputs[0], inputs[1], inputs[2], options, packing)
    note(notes, site, take_latest())
    out: Tensor = found if packing is None else found.unflatten(0, q.shape[:2])
    return out if blocks is None else _over_blocks(out, [q, k, v], options, blocks, q.shape[1])


@runs_while_tracing
def _is_hopper(index: int) -> bool:
    return gpu.generation(index) == "sm90"


def _shape_obstacle(q: Tensor, k: Tensor, v: Tensor, sinks: Any, autocast: bool) -> str | None:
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


def attend(
    notes: Handle,
    sites: tuple[int, int],
    own_code: tuple[Callable[..., Any], tuple[Any, ...], tuple[Any, ...], dict[str, Any]],
    group: tuple[Heads, ...],
    mask: Any,
    reading: Layout | None,
    kind: str,
    causal: bool,
    window: int | None,
    settings: tuple[Any, ...],
    cached: bool,
    autocast: bool,
    promised: bool,
    sequences: tuple[Any, ...],
) -> Any:
    """`own_code` is the model's function, its arguments before and after q, k and v, and its keywords. It returns what
    that would."""
    q, k, v = group[0][0], group[1][0], group[2][0]
    obstacle, layout = _shape_obstacle(q, k, v, settings[-1], autocast), Layout()
    if obstacle is None and k.shape[1] != q.shape[1]:
        if kind == SDPA and mask is None and causal and 1 < q.shape[1] < k.shape[1] and group[1][3] is None:
            # As sdpa does. It happens when a checkpoint recomputes a layer whose cache has kept the first run's keys.
            group = group[0], (k[:, : q.shape[1]], *group[1][1:]), (v[:, : q.shape[1]], *group[2][1:])
        elif cached or causal or mask is not None or kind == FLASH_ATTN:
            obstacle = _HAS_HISTORY if cached else "it has other keys than queries, and a mask"
    if obstacle is None:
        if kind == FLASH_ATTN:
            layout = in_every_call(layouts.of_flash_attn, mask, (*q.shape[:2],), reading, promised, sequences)
            layout = layout._replace(window=layouts.flash_attn_window(causal, window))
        elif mask is None:
            layout = Layout(None, (None, 0 if causal and kind != EAGER else None))
        elif kind == EAGER and isinstance(mask, Tensor) and mask.dtype == torch.bool:
            layout = Layout("eager attention adds a bool mask to its scores")
        else:
            layout = in_every_call(
                layouts.of_mask, mask, (*q.shape[:2],), reading, causal, window, promised, sequences[2]
            )
        obstacle = layout.obstacle
    function, before, after, kwargs = own_code
    if obstacle is None and kind in (SDPA, PYTORCH) and q.is_cuda and _gains_nothing(group, layout):
        obstacle = NOTHING_TO_FUSE
        if kind == SDPA:  # a compiled model makes a mask even where it hides nothing more, and that is slow
            after, kwargs = (None,), {**kwargs, "is_causal": layout.window[1] == 0}
    if obstacle is None:
        out = _fused(notes, sites[1], group, (*layout[1:],), settings)
        return out.transpose(1, 2) if kind == PYTORCH else (out, None)
    end_rehearsal()
    note(notes, sites[1], obstacle)
    inputs = [finish(notes, sites[0], x).transpose(1, 2) for x in group]
    if layout.obstacle is None or torch.compiler.is_compiling() or not contents.is_captured(q):
        return function(*before, *inputs, *after, **kwargs)
    # The warm-up could read the mask, and fused. cuDNN would start only now, which it cannot do in a capture.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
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
