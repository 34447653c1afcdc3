"""From the mask that attention is given to the sequences that the kernels take, with no copy of the tokens.

A layout counts only if it shows each query exactly the keys that the mask does, whoever made or changed that mask.
Any other mask goes to the kernels as a bias, which costs more.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Window = tuple[int | None, int | None]
Spans = tuple[Tensor, Tensor]  # for each query of [B, S], its first key and the one after its last; (0, 0) for none

_ELEMENTS_AT_ONCE = 2**27


class Layout(NamedTuple):
    """Of the batch, flattened to [tokens]. Without `queries`, each row is one sequence. Query i stands at key i."""

    obstacle: str | None = None
    window: Window = (None, None)  # how far a query sees to the left and to the right
    queries: Tensor | None = None  # as cu_seqlens
    keys: Tensor | None = None
    longest: int = 0
    # Tokens that also see ahead, as an image's do in Gemma 3: their rows and their keys' rows, and cu_seqlens for both
    blocks: tuple[Tensor, ...] | None = None
    bias: Tensor | None = None  # the rest of what the mask says
    needs_mask: bool = False  # no layout says what it does
    averages: bool = False  # a query sees no key, and the mask is added: without a sink, that query sees all alike
    is_aligned: bool = False  # each query sees its row's first key, so a sequence's positions are those of its row


MASKED = Layout(needs_mask=True)


def _cumulative(ends: list[Tensor], width: int) -> Tensor:
    starts = width * torch.arange(len(ends[0]), device=ends[0].device)[:, None]
    return F.pad((torch.stack(ends, 1) + starts).flatten(), (1, 0)).int()


def _real_span(real: Tensor) -> tuple[Tensor, Tensor]:
    left = (real.cumsum(1) == 0).sum(1)
    return left, left + real.sum(1)


def padded(real: Tensor, window: Window, query_count: int | None = None) -> Layout:
    """Each row becomes four sequences, so that padding gets the outputs that sdpa gives it:

    queries   none          left padding   the rest   none
    keys      left padding  none           the real   right padding

    With no limit to the right, left padding too sees the real keys. `query_count` is for cross-attention.
    """
    (start, end), width = _real_span(real), real.shape[1]
    zero, count = torch.zeros_like(start), width if query_count is None else query_count
    queries = [zero, zero if window[1] is None else start, zero + count, zero + count]
    return Layout(
        None, window, _cumulative(queries, count), _cumulative([start, start, end, zero + width], width), width
    )


def unpadded(real: Tensor) -> Layout:
    """As flash-attn takes a padded batch: padding sees nothing, and nothing sees it."""
    (start, end), width = _real_span(real), real.shape[1]
    zero = torch.zeros_like(start)
    queries, keys = [start, start, end, zero + width, zero + width], [zero, start, end, end, zero + width]
    return Layout(None, (None, None), _cumulative(queries, width), _cumulative(keys, width), width)


def has_holes(real: Tensor) -> Tensor:
    return (real & (torch.arange(real.shape[1], device=real.device) >= _real_span(real)[1][:, None])).any()


def _packed(starts: Tensor, window: Window) -> Layout:
    boundaries = F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    return Layout(None, window, boundaries, boundaries, int(boundaries.diff().max()))


def spans_of(layout: Layout, rows: int, width: int, device: torch.device) -> Spans:
    tokens = torch.arange(rows * width, device=device)
    row_start = tokens - tokens % width
    first, end, position = row_start, row_start + width, tokens
    if layout.queries is not None and layout.keys is not None:
        queries, keys = layout.queries.long(), layout.keys.long()
        # Inductor cannot search a slice, so this counts the leading 0 too.
        sequence = (torch.searchsorted(queries, tokens, right=True) - 1).clamp(0, len(queries) - 2)
        first, end = keys[sequence], keys[sequence + 1]
        position = tokens - queries[sequence] + first
    left, right = layout.window
    first = first if left is None else torch.maximum(first, position - left)
    end = end if right is None else torch.minimum(end, position + right + 1)
    first, end = (torch.where(first < end, x - row_start, 0).view(rows, width) for x in (first, end))
    return first, end


def visible_in(mask: Tensor) -> Tensor:
    return mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0


def shows(mask: Tensor, spans: Spans) -> Tensor:
    """Whether the mask hides all other keys, and does nothing more. The queries may be some of a row's."""
    columns = torch.arange(mask.shape[-1], device=mask.device)
    within = (columns >= spans[0][..., None]) & (columns < spans[1][..., None])
    if mask.dtype == torch.bool:
        return (within == mask[:, 0]).all()
    return torch.where(within, mask[:, 0] == 0, _is_lowest(mask[:, 0])).all()


def _is_lowest(mask: Tensor) -> Tensor:
    return mask <= torch.finfo(mask.dtype).min


def with_keys_hidden(mask: Tensor) -> Tensor:
    """An added mask with -inf for its lowest number, so that the kernels skip blocks. That changes nothing for a query
    which sees some key, and the others keep their numbers."""
    sees_a_key = mask.amax(-1, keepdim=True) > torch.finfo(mask.dtype).min / 2
    return mask.masked_fill(_is_lowest(mask) & sees_a_key, -torch.inf)


def _read_spans(mask: Tensor) -> tuple[Spans, bool]:
    """On the CPU, and whether they are all that the mask says."""
    pieces = []
    for piece in mask.split(max(_ELEMENTS_AT_ONCE // mask[:, :, 0].numel(), 1), 2):
        visible = visible_in(piece).view(torch.uint8)
        any_key, first = visible.max(-1)
        end = (mask.shape[-1] - visible.flip(-1).argmax(-1)) * any_key
        pieces.append(torch.stack([first * any_key, end, shows(piece, (first, end)).expand_as(end)]))
    first, end, exact = torch.cat(pieces, 2).cpu()
    return (first, end), bool(exact.all())


def _candidates(spans: Spans, hint: int | None) -> Iterator[Layout]:
    """The cheapest first. A batch shorter than the `hint` of a window cannot show it, but a later one may."""
    (first, end), tokens = spans, torch.arange(spans[0].shape[1], device="cpu")
    left, right = [int(torch.where(end > 0, reach, 0).max()) for reach in (tokens - first, end - 1 - tokens)]
    windows: list[Window] = [(None, 0), (left, 0)] if right <= 0 else [(None, None), (left, right)]
    if hint is not None:
        windows.insert(0, (hint - 1, 0 if right <= 0 else hint - 1))
    real = (first <= tokens) & (tokens < end)
    for window in windows:
        yield from (Layout(None, window), _packed(first == tokens, window)) if real.all() else (padded(real, window),)


def _blocks(spans: Spans, ahead: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A run of queries that see as far as its last one is a sequence, aligned to the bottom right."""
    (first, end), width = spans, ahead.shape[1]
    rows, starts = (ahead & ~F.pad(ahead[:, :-1] & (end.diff() == 0), (1, 0))).nonzero().T
    ranges = [(rows * width + low, rows * width + end[rows, starts]) for low in (starts, first[rows, starts])]
    tokens = [torch.cat(list(map(torch.arange, low.tolist(), high.tolist()))) for low, high in ranges]
    queries, keys = [F.pad((high - low).cumsum(0), (1, 0)).int() for low, high in ranges]
    return tokens[0], tokens[1], queries, keys


def _layout_of(spans: Spans, hint: int | None) -> Layout:
    (first, end), (rows, width) = spans, spans[0].shape
    tokens = torch.arange(width)
    ahead = end > tokens + 1
    causal = first, torch.minimum(end, tokens + 1)
    # Each block must end at a token that sees the same last key, so that the block's queries are all of its tokens.
    in_blocks = bool(ahead.any() and (end[:, :-1] == end[:, 1:])[ahead[:, :-1]].all() and (first <= tokens).all())
    for wanted in (spans, causal)[: 1 + in_blocks]:
        for layout in _candidates(wanted, hint):
            if not all(map(torch.equal, spans_of(layout, rows, width, first.device), wanted)):
                continue
            if wanted is spans:
                return layout
            if _keeps_its_first_keys(first, end, ahead, layout.window[0]):
                return layout._replace(blocks=_blocks(spans, ahead))
    return MASKED


def _keeps_its_first_keys(first: Tensor, end: Tensor, ahead: Tensor, left: int | None) -> bool:
    """Whether, within each block, the first key moves only as the window makes it."""
    following = first[:, :-1] if left is None else first[:, :-1].maximum(torch.arange(1, first.shape[1]) - left)
    return bool((first[:, 1:] == following)[ahead[:, :-1]].all())


def _on(device: torch.device, layout: Layout) -> Layout:
    if layout.queries is not None and layout.keys is not None:
        queries = layout.queries.to(device)
        layout = layout._replace(
            queries=queries, keys=queries if layout.keys is layout.queries else layout.keys.to(device)
        )
    return layout._replace(blocks=layout.blocks and tuple([x.to(device) for x in layout.blocks]))


def _read_plain_padding(visible: Tensor) -> Layout | None:
    """The usual mask needs no work on the CPU, which would take milliseconds for a large batch."""
    real = visible.diagonal(dim1=1, dim2=2)
    keys = real[:, None].expand_as(visible)
    facts = [(visible == keys.tril()).all(), (visible == keys).all(), real[:, 0].all(), has_holes(real), real.all()]
    is_causal, is_full, is_aligned, *unlike = torch.stack(facts).tolist()
    if any(unlike) or not (is_causal or is_full):
        return None
    return padded(real, (None, 0 if is_causal else None))._replace(is_aligned=is_aligned)


def _read_padded_keys(mask: Tensor) -> Layout:
    """Of cross-attention."""
    real = visible_in(mask[:, :, :1])[:, 0]
    start, end = _real_span(real)
    facts = [shows(mask, (start[:, None], end[:, None])), (start < end).all(), real[:, 0].all(), real.all()]
    is_padding, has_keys, is_aligned, is_full = torch.stack(facts).tolist()
    if not (is_padding and has_keys):
        return MASKED
    return Layout() if is_full else padded(real, (None, None), mask.shape[2])._replace(is_aligned=is_aligned)


def _read_causal_bias(mask: Tensor) -> Layout:
    """A causal mask that adds the same to all scores of a key and head, as Falcon's ALiBi does."""
    last = mask[:, :, -1:]
    ahead = torch.ones(mask.shape[2:], dtype=torch.bool, device=mask.device).triu(1)
    sees_first_key = (last[..., 0] > torch.finfo(mask.dtype).min / 2).all()
    is_causal = sees_first_key & torch.where(ahead, _is_lowest(mask), mask == last).all()
    return Layout(None, (None, 0), bias=with_keys_hidden(last)) if is_causal else MASKED


def read_mask(mask: Tensor, hint: int | None = None) -> Layout:
    """Of [B, H, Sq, Sk], bool or added to the scores. If B is 1, the layout is that of one row."""
    is_square, is_added = mask.shape[2] == mask.shape[3], mask.dtype != torch.bool
    if mask.shape[1] > 1:
        return _read_causal_bias(mask) if is_square and is_added else MASKED
    if not is_square:
        return _read_padded_keys(mask) if mask.shape[2] > 1 else MASKED  # one row is not worth a sync
    is_usual = hint is None and not is_added and mask.numel() <= _ELEMENTS_AT_ONCE
    if is_usual and (layout := _read_plain_padding(mask[:, 0])) is not None:
        return layout
    spans, exact = _read_spans(mask)
    if not exact:
        return MASKED
    with torch.device("cpu"):
        layout = _layout_of(spans, hint)
    is_blind = bool((spans[1] == 0).any())
    return _on(mask.device, layout)._replace(
        averages=is_added and is_blind, is_aligned=not (is_blind or spans[0].any())
    )


def read_padding(mask: Tensor) -> Layout:
    """Of flash-attn's [B, S]."""
    return MASKED if has_holes(mask != 0) else unpadded(mask != 0)


def read_boundaries(cu_seqlens: Tensor) -> tuple[Layout, int | None]:
    """And the number of tokens, unless they do not rise."""
    lengths = cu_seqlens.diff().tolist()
    boundaries = (cu_seqlens - cu_seqlens[0]).int()
    layout = Layout(None, (None, None), boundaries, boundaries, max(lengths))
    return layout, sum(lengths) if min(lengths) >= 0 else None


def read_positions(positions: Tensor) -> Layout:
    """transformers has flash-attn start a sequence wherever the position is the lowest."""
    lowest = positions == positions.min()
    rises, starts = torch.stack([(positions.diff() == 1).all(), lowest[0, 0]]).tolist()
    if rises or starts:
        return Layout() if rises else _packed(lowest, (None, None))
    return Layout("position_ids does not start with its lowest value")
