"""Every operation in plain PyTorch: the route for CPU, fp32 and fp64 tensors, and the tests' truth.

Norms and rotations compute in fp32 (fp64 for fp64 input) and round once. Everything else runs in the input's dtype.
Arguments are not checked here; the public functions do that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.device import philox
from flashnorm.fp8_reference import linear
from flashnorm.runtime.seeds import fixed_seed
from flashnorm.spec import AttentionOptions, Fp8, KVCache, Norm, Packing, Rope, Side, TokenResults, sides_of

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda s: s,
    "relu": F.relu,
    "relu2": lambda s: F.relu(s) * F.relu(s),
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda s: F.gelu(s, approximate="tanh"),
    "silu": F.silu,
    "hardswish": F.hardswish,
}

Attended = tuple[Tensor, Tensor | None]  # activation(q @ k.T) @ v, and the LSE if it is asked for
# Takes tensors that are normalised and rotated, and 0 outside the sequences. Its output is 0 there too, but
# its gradients there may hold anything.
Core = Callable[[Tensor, Tensor, Tensor, AttentionOptions, Packing | None], Attended]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    span = (-2, -1) if norm.across_heads else (-1,)
    y = _widened(x)
    if norm.kind == "layer":
        y = y - y.mean(span, keepdim=True)
    y = y * torch.rsqrt((y * y).mean(span, keepdim=True) + norm.eps)

    def broadcastable(parameter: Tensor) -> Tensor:
        return (parameter.reshape(x.shape[-2:]) if norm.across_heads else parameter).to(y.dtype)

    if norm.weight is not None:
        y = y * (broadcastable(norm.weight) + norm.weight_offset)
    if norm.bias is not None:
        y = y + broadcastable(norm.bias)

    def over_heads(table: Tensor) -> Tensor:
        return table if table.dim() == x.dim() else table.unflatten(-1, (-1, x.shape[-1]))

    if norm.scale is not None:
        y = y * (1 + over_heads(norm.scale).to(y.dtype))
    if norm.shift is not None:
        y = y + over_heads(norm.shift).to(y.dtype)
    return y.to(x.dtype)


def rotate(x: Tensor, rope: Rope | None) -> Tensor:
    if rope is None:
        return x
    rope = rope.for_tokens(x.shape[-3])
    y, half = _widened(x), rope.half
    cos, sin = (table.detach().to(y.dtype).unsqueeze(-2) for table in (rope.cos, rope.sin))
    turning, rest = y[..., : 2 * half], y[..., 2 * half :]

    def pairs(z: Tensor) -> tuple[Tensor, Tensor]:
        return (z[..., 0::2], z[..., 1::2]) if rope.interleaved else (z[..., :half], z[..., half:])

    (a, b), cosines, sines = pairs(turning), *[pairs(z) if rope.per_channel else (z, z) for z in (cos, sin)]
    halves = a * cosines[0] - b * sines[0], b * cosines[1] + a * sines[1]
    turned = torch.stack(halves, dim=-1 if rope.interleaved else -2).flatten(-2)
    return torch.cat((turned, rest), dim=-1).to(x.dtype)


def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    if rope is not None and rope.before_norm:
        return normalise(rotate(x, rope), norm)
    return rotate(normalise(x, norm), rope)


def multiply_wide(x: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    product = (x.long() & 0xFFFFFFFF) * factor
    return (product >> 32).int(), product.int()


def _dropped_as_by_kernels(x: Tensor, rate: float, sample: Any, head: Any, row: Tensor) -> Tensor:
    seed, digits, factor = philox.Dropout.of(rate, [x.new_full((), fixed_seed.value, dtype=torch.int32)] * 2)
    column = torch.arange(x.shape[-1], device=x.device)
    down, across = (row >> 4) * 4 + (row >> 1) % 4, torch.arange(-(-x.shape[-1] // 16) * 2, device=x.device)
    sample, head, down, across = [torch.as_tensor(i, device=x.device).int() for i in (sample, head, down, across)]
    words = philox.kept_word(seed, digits, (sample, head, down, across), multiply_wide)
    bit = 16 * ((column >> 1) % 2) + 8 * (row % 2) + 4 * (column % 2) + 2 * ((row >> 3) % 2) + (column >> 3) % 2
    dropped = (words[..., (column >> 4) * 2 + (column >> 2) % 2] >> bit.int()) % 2 == 0
    return x.masked_fill(dropped, 0) * float(factor)


def dropout(
    x: Tensor,
    rate: float,
    sample: Any = 0,
    head: Any = 0,
    row: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Under a fixed seed, with the kernels' mask. The indices then say where x's rows are in that mask, and broadcast
    to x. By default its rows are counted through all leading dimensions."""
    if rate == 0:
        return x
    if fixed_seed.value is not None:
        row = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1) if row is None else row
        return _dropped_as_by_kernels(x, rate, sample, head, row)
    if generator is None or rate == 1:
        return F.dropout(x, rate)
    return x.masked_fill(torch.rand(x.shape, generator=generator, device=x.device) < rate, 0) / (1 - rate)


def lengths_of(cu_seqlens: Tensor, seqused: Tensor | None) -> Tensor:
    return cu_seqlens.diff() if seqused is None else cu_seqlens.diff().minimum(seqused.clamp(min=0))


def _sequences_of(rows: Tensor, cu_seqlens: Tensor) -> Tensor:
    """A row after the last sequence gets their number. Inductor cannot search a slice, hence the - 1."""
    return (torch.searchsorted(cu_seqlens.contiguous(), rows, right=True) - 1).clamp(min=0)


def is_owned(count: int, cu_seqlens: Tensor, seqused: Tensor | None) -> Tensor:
    """For each of `count` packed rows, whether it belongs to a sequence."""
    rows = torch.arange(count, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    if seqused is None:
        return (rows >= cu_seqlens[0]) & (rows < cu_seqlens[-1])
    ends = cu_seqlens + F.pad(lengths_of(cu_seqlens, seqused), (0, 1))
    return (rows >= cu_seqlens[0]) & (rows < ends[_sequences_of(rows, cu_seqlens)])


def owned_rows(x: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None = None) -> Tensor:
    """`x` with 0 in the packed rows that belong to no sequence. Their gradient is 0 too, even beside a NaN."""
    if cu_seqlens is None:
        return x
    return torch.where(is_owned(x.shape[0], cu_seqlens, seqused).view([-1] + [1] * (x.dim() - 1)), x, 0)


class Queries(NamedTuple):
    """Where a dense batch of queries is in its call. The tensors broadcast to [B, H, Sq, 1]."""

    sequence: Tensor
    row: Tensor  # in the sequence
    lengths: tuple[Any, Any]  # of the sequence's queries and keys
    is_padded: bool

    @staticmethod
    def of(q: Tensor, k: Tensor, lengths: Sequence[Tensor] | None = None) -> "Queries":
        """Of whole sequences. `lengths` are for a padded batch."""
        sequence, row = [torch.arange(size, device=q.device) for size in q.shape[:2]]
        own = (q.shape[1], k.shape[1]) if lengths is None else [n.view(-1, 1, 1, 1) for n in lengths]
        return Queries(sequence.view(-1, 1, 1, 1), row[:, None], (own[0], own[1]), lengths is not None)

    def distances(self, keys: int, options: AttentionOptions) -> Tensor:
        """To each key, from the one at which the query stands."""
        standing = self.row if options.top_left else self.row + self.lengths[1] - self.lengths[0]
        return torch.arange(keys, device=self.row.device) - standing

    def visible(self, keys: int, options: AttentionOptions) -> Tensor | None:
        """A mask that broadcasts to [B, H, Sq, Sk], or None if the lengths and the window hide nothing."""
        left, right = options.window()
        if not self.is_padded and left is None and right is None:
            return None
        visible: Tensor = (self.row < self.lengths[0]) & (torch.arange(keys, device=self.row.device) < self.lengths[1])
        if left is not None:
            visible = visible & (self.distances(keys, options) >= -left)
        if right is not None:
            visible = visible & (self.distances(keys, options) <= right)
        return visible


def _biased(
    scores: Tensor, visible: Tensor | None, options: AttentionOptions, queries: Queries
) -> tuple[Tensor, Tensor | None]:
    if (bias := options.attn_bias) is not None:
        shown = bias if bias.dtype == torch.bool else bias != -torch.inf
        visible = shown.expand(scores.shape) if visible is None else shown & visible
        scores = scores if bias.dtype == torch.bool else scores + bias
    if (slopes := options.alibi_slopes) is not None:
        scores = scores - slopes.detach()[..., None, None] * queries.distances(scores.shape[-1], options).abs()
    return scores, visible


def _softmax(scores: Tensor, visible: Tensor | None, options: AttentionOptions) -> Attended:
    """The weights, and the LSE."""
    logits = scores
    if visible is not None:
        # Finite in a row that sees nothing, for a finite gradient. In another, a bias may be that low itself.
        lowest = scores.new_full((), torch.finfo(scores.dtype).min)
        logits = torch.where(visible, scores, torch.where(visible.any(-1, keepdim=True), -torch.inf, lowest))
    if options.learnable_sink is None:
        weights, sinks = logits.softmax(-1), scores.new_full((), -torch.inf)
    else:
        sinks = options.learnable_sink.to(_widened(scores[..., :0]).dtype).view(-1, 1)
        sinks = sinks.masked_fill(sinks == -torch.inf, -torch.inf)  # an LSE of -inf passes on no gradient
        finite = sinks.clamp(min=torch.finfo(sinks.dtype).min)
        logits = torch.cat((_widened(logits), finite[..., None].expand(*scores.shape[:-1], 1)), -1)
        weights = logits.softmax(-1)[..., :-1].to(scores.dtype)
    lse = None
    if options.return_lse:
        seen = scores.new_ones(scores.shape[-1], dtype=torch.bool) if visible is None else visible
        lse = torch.where(seen.any(-1), _widened(logits).logsumexp(-1), sinks)
    return weights if visible is None else weights.masked_fill(~visible, 0), lse


def weigh_values(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    queries: Queries | None = None,
    generator: torch.Generator | None = None,
) -> Attended:
    """On dense [B, S, H, D] tensors, whose scores the bias and the slopes broadcast to. `generator` is dropout's."""
    group, lse, queries = q.shape[2] // k.shape[2], None, Queries.of(q, k) if queries is None else queries
    k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    # Two transposes, not one permute: Inductor takes any permute here for `.mT` when it recognises attention.
    scores = (q.transpose(1, 2) @ k.transpose(1, 2).mT) * options.scale(q.shape[-1])
    if options.softcap > 0:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores, visible = _biased(scores, queries.visible(k.shape[1], options), options, queries)
    if options.activation == "softmax":
        weights, lse = _softmax(scores, visible, options)
    else:
        weights = ACTIVATIONS[options.activation](scores if visible is None else scores.masked_fill(~visible, 0))
    weights = weights if weights.dtype == q.dtype or not options.is_biased else weights.to(q.dtype)
    if options.dropout_p > 0:
        head = torch.arange(q.shape[2], device=q.device).view(-1, 1, 1)
        weights = dropout(weights, options.dropout_p, queries.sequence, head, queries.row, generator)
    return (weights @ v.transpose(1, 2)).transpose(1, 2), lse


def _padded(x: Tensor, cu_seqlens: Tensor, lengths: Tensor, width: int) -> Tensor:
    """[T, H, D] as [B, width, H, D], with zeros after each sequence."""
    columns = torch.arange(width, device=x.device)
    rows = cu_seqlens[:-1, None].long() + columns
    rows = torch.where((columns < lengths[:, None]) & (rows >= 0), rows, x.shape[0]).clamp(max=x.shape[0])
    return F.pad(x, (0, 0, 0, 0, 0, 1))[rows]


def plain_core(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    """It holds all scores, and pads a packed batch, without reading a length on the host."""
    if packing is None:
        return weigh_values(q, k, v, options)
    cu_q, cu_k = packing.cu_seqlens_q, packing.cu_seqlens_k
    queries, keys = min(packing.max_seqlen_q, q.shape[0]), min(packing.max_seqlen_k, k.shape[0])
    lengths = lengths_of(cu_q, packing.seqused_q), lengths_of(cu_k, packing.seqused_k)
    padded_q = _padded(q, cu_q, lengths[0], queries)
    padded_k, padded_v = _padded(k, cu_k, lengths[1], keys), _padded(v, cu_k, lengths[1], keys)
    if options.attn_bias is not None:
        options = options._replace(attn_bias=torch.atleast_2d(options.attn_bias)[..., :queries, :keys])
    out, lse = weigh_values(padded_q, padded_k, padded_v, options, Queries.of(padded_q, padded_k, lengths))
    # A sequence longer than its stated maximum was cut short. Make that loud.
    cut_short = ((lengths[0] > queries) | (lengths[1] > keys)).view(-1, 1, 1, 1)
    rows = torch.arange(q.shape[0], device=q.device, dtype=cu_q.dtype)
    sequence, owned = _sequences_of(rows, cu_q), is_owned(q.shape[0], cu_q, packing.seqused_q)
    position = (rows - cu_q[sequence]).clamp(0, queries).long()

    def packed(padded: Tensor, outside: float) -> Tensor:
        padded = F.pad(padded, (0, 0, 0, 0, 0, 1)).masked_fill(cut_short, torch.nan)
        return torch.where(owned[:, None, None], F.pad(padded, (0, 0, 0, 0, 0, 0, 0, 1))[sequence, position], outside)

    return packed(out, 0), None if lse is None else packed(lse.transpose(1, 2)[..., None], -torch.inf)[..., 0].T


def before_attention(x: Tensor, norm: Norm | None, rope: Rope | None, side: Side) -> Tensor:
    """For an `x` that is 0 outside the sequences."""
    if rope is not None and side[0] is not None:
        rope = rope.for_tokens(x.shape[0])
        rope = rope.with_tables(owned_rows(rope.cos, *side), owned_rows(rope.sin, *side))
    return x if norm is None and rope is None else owned_rows(norm_rope(x, _for_owned_rows(norm, side[0]), rope), *side)


def after_attention(out: Tensor, q1: Tensor, q: Tensor, options: AttentionOptions, side: Side) -> Tensor:
    out = normalise(out + q1 if options.inner_residual else out, _for_owned_rows(options.out_norm, side[0]))
    return owned_rows(out + q if options.outer_residual else out, *side).contiguous()


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None, core: Core = plain_core
) -> Any:
    """The output, or with `return_lse` that and the LSE."""
    queries, keys = sides_of(packing)
    q, k, v = owned_rows(q, *queries), owned_rows(k, *keys), owned_rows(v, *keys)
    q1 = before_attention(q, options.q_norm, options.q_rope, queries)
    k1, v1 = before_attention(k, options.k_norm, options.k_rope, keys), before_attention(v, options.v_norm, None, keys)
    out, lse = core(q1, k1, v1, options, packing)
    out = after_attention(out, q1, q, options, queries)
    return out if lse is None else (out, lse.contiguous())


def _for_owned_rows(norm: Norm | None, cu_seqlens: Tensor | None) -> Norm | None:
    """With an eps of 0, the zeroed rows outside every sequence would put NaN into the weight's gradient."""
    if norm is None or cu_seqlens is None or norm.eps > 0:
        return norm
    return Norm(norm.kind, norm.weight, norm.bias, 1e-25, norm.weight_offset, norm.across_heads)


def flashnorm_attn_func(q: Tensor, k: Tensor, v: Tensor, *, core: Core = plain_core, **options: Any) -> Any:
    return attention(q, k, v, AttentionOptions(**options), None, core)


def flashnorm_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    core: Core = plain_core,
    **options: Any,
) -> Any:
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
    return attention(q, k, v, AttentionOptions(**options), packing, core)


def rope_at_places(rope: Rope | None, cache: KVCache, new: int, tokens: int) -> Rope | None:
    """With a row for each of a sequence's last `tokens`, once it has `new` more."""
    if rope is not None and rope.positions is None:
        steps = torch.arange(new - tokens, new, device=cache.lengths.device)
        rope = rope.with_tables(rope.cos, rope.sin, cache.lengths[:, None] + steps)
    return None if rope is None else rope.for_tokens(tokens)


def _located(cache: KVCache, places: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """For places of [B, n]: a safe index of the cache's first two dimensions, and whether it is that place's."""
    count, size = cache.keys.shape[:2]
    rows = places.clamp(0, cache.capacity - 1)
    if cache.page_table is not None:
        outer = cache.page_table.long().gather(1, rows // size)
    else:
        outer = torch.arange(len(places), device=places.device) if cache.entries is None else cache.entries.long()
        outer = outer[:, None].expand_as(places)
    return (outer.clamp(0, count - 1), rows % size), (rows == places) & (outer >= 0) & (outer < count)


def _append(cache: KVCache, k: Tensor, v: Tensor) -> None:
    """With no sync, nothing can be left out of an indexed write. So a row that has no place repeats one that has."""
    index, exists = _located(cache, cache.lengths[:, None] + torch.arange(k.shape[1], device=k.device))
    exists = (exists & (cache.lengths[:, None] >= 0)).flatten()
    sources = torch.where(exists, torch.arange(len(exists), device=k.device), exists.int().argmax())
    outer, rows = [x.flatten()[sources] for x in index]
    for stored, new in ((cache.keys, k), (cache.values, v)):
        stored[outer, rows] = torch.where(exists.any(), new.flatten(0, 1)[sources], stored[outer, rows])


def _as_packed(cache: KVCache, first: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keys, values and cu_seqlens, in which each sequence starts at its place `first`. Last, whether all its places
    up to `ends` exist. It copies only a cache whose sequences do not follow each other."""
    batch, room = len(first), cache.capacity
    starts = room * torch.arange(batch + 1, device=first.device)
    if cache.page_table is None and cache.entries is None:
        keys, values = [x[:batch].flatten(0, 1) for x in cache[:2]]
        return keys, values, starts + F.pad(first, (0, 1)), ends <= room
    places = first[:, None] + torch.arange(room, device=first.device)
    index, exists = _located(cache, places)
    is_whole = (exists | (places >= ends[:, None])).all(1) & (ends <= room)
    is_whole = (
        is_whole if cache.entries is None else is_whole & (cache.entries >= 0) & (cache.entries < len(cache.keys))
    )
    return cache.keys[index].flatten(0, 1), cache.values[index].flatten(0, 1), starts, is_whole


def _rounded_norm_rope(x: Tensor, norm: Norm | None, rope: Rope | None, dtype: torch.dtype) -> Tensor:
    return norm_rope(x, norm, rope).to(dtype)


def append_and_pack(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: KVCache,
    options: AttentionOptions,
    prepare: Callable[..., Tensor] = _rounded_norm_rope,
) -> tuple[list[Tensor], Packing, Tensor]:
    """Writes the new rows. Returns q and the cache as a packed batch, and whether each sequence has all its rows."""
    (batch, queries), new, dtype = q.shape[:2], 0 if k is None else k.shape[1], cache.keys.dtype
    if k is not None and v is not None and k.numel() > 0:
        k = prepare(k, options.k_norm, rope_at_places(options.k_rope, cache, new, new), dtype)
        _append(cache, k, prepare(v, options.v_norm, None, dtype))
    q = prepare(q, options.q_norm, rope_at_places(options.q_rope, cache, new, queries), dtype)
    lengths, left = cache.lengths.long(), options.window()[0]
    ends, first = lengths + new, torch.zeros_like(lengths) if cache.leftpad is None else cache.leftpad.long()
    first = first if left is None else first.maximum(ends - queries - left)
    first = first.minimum(lengths).clamp(0, cache.capacity)
    keys, values, cu_seqlens_k, is_whole = _as_packed(cache, first, ends)
    is_whole, cu_seqlens_q = is_whole & (lengths >= 0), queries * torch.arange(batch + 1, device=q.device)
    used = torch.where(is_whole, ends - first, 0).int()
    packing = Packing(cu_seqlens_q.int(), cu_seqlens_k.int(), queries, cache.capacity, None, used)
    return [q.flatten(0, 1), keys, values], packing, is_whole


def cached_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: KVCache,
    options: AttentionOptions,
    pack: Callable[..., Any] = append_and_pack,
    attend: Callable[..., Any] = attention,
) -> Any:
    (batch, queries), (packed, packing, is_whole) = q.shape[:2], pack(q, k, v, cache, options)
    found = attend(*packed, options._replace(q_norm=None, k_norm=None, v_norm=None, q_rope=None, k_rope=None), packing)
    out = (found[0] if options.return_lse else found).unflatten(0, (batch, queries))
    out = out.masked_fill(~is_whole.view(-1, 1, 1, 1), torch.nan)
    return (out, found[1].unflatten(1, (batch, queries)).transpose(0, 1).contiguous()) if options.return_lse else out


@torch.no_grad()
def flashnorm_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: int | Tensor,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    **options: Any,
) -> Any:
    lengths = torch.as_tensor(cache_seqlens, device=q.device).expand(len(q))
    cache = KVCache(k_cache, v_cache, lengths, cache_batch_idx, cache_leftpad, page_table)
    return cached_attention(q, k, v, cache, AttentionOptions(**options))


def norm_linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: Norm,
    fp8: Fp8 = False,
) -> Tensor | tuple[Tensor, ...]:
    normed = normalise(x, norm)
    if isinstance(weight, Tensor):
        assert bias is None or isinstance(bias, Tensor)
        return linear(normed, weight, bias, fp8)
    biases = [None] * len(weight) if bias is None else bias
    return tuple(linear(normed, w, b, fp8) for w, b in zip(weight, biases, strict=True))


def plus_residual(branch: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
    """An fp32 gate does not widen the sum."""
    if residual is None:
        return branch
    if gate is None:
        return branch + residual
    return (gate * branch + residual).to(torch.promote_types(branch.dtype, residual.dtype))


def _sum_and_result(
    h: Tensor, norm: Norm, residual: Tensor | None, gate: Tensor | None, rate: float, residual_after_norm: bool
) -> tuple[Tensor, Tensor]:
    if residual is not None and residual_after_norm:
        return h, residual + dropout(normalise(h, norm), rate)
    h = plus_residual(dropout(h, rate), residual, gate)
    return h, normalise(h, norm)


def _changeable(h: Tensor) -> Tensor:
    """The norm's backward may read `h`, and the user may change what is returned in place."""
    return h.clone() if torch.is_grad_enabled() else h


def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm,
    residual: Tensor | None = None,
    residual_after_norm: bool = False,
    return_prenorm: bool = False,
    residual_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    fp8: Fp8 = False,
) -> Tensor | tuple[Tensor, Tensor]:
    h, result = _sum_and_result(
        linear(x, weight, bias, fp8), norm, residual, residual_gate, dropout_p, residual_after_norm
    )
    return (result, _changeable(h)) if return_prenorm else result


def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    *,
    norm: Norm,
    residual: Tensor | None = None,
    return_prenorm: bool = False,
    residual_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    fp8: Fp8 = False,
) -> Tensor | tuple[Tensor, Tensor]:
    h, normed = _sum_and_result(
        linear(x, weight1, bias1, fp8), norm, residual, residual_gate, dropout_p, residual_after_norm=False
    )
    result = linear(normed, weight2, bias2, fp8)
    return (result, _changeable(h)) if return_prenorm else result


def norm_mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    norm: Norm | None,
    activation: str,
    gate_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_gate: Tensor | None = None,
    dropout_p: float = 0.0,
    fp8: Fp8 = False,
) -> Tensor:
    normed, activate = normalise(x, norm), ACTIVATIONS[activation]
    up = linear(normed, up_weight, up_bias, fp8)
    hidden = activate(up) if gate_weight is None else activate(linear(normed, gate_weight, gate_bias, fp8)) * up
    return plus_residual(dropout(linear(hidden, down_weight, down_bias, fp8), dropout_p), residual, residual_gate)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float, temperature: float, fp8: Fp8) -> Tensor:
    is_wider = bias is not None and bias.dtype != weight.dtype
    logits = _widened(linear(x, weight, None if is_wider else bias, "backward" if fp8 else False))
    logits = (logits + bias if bias is not None and is_wider else logits).reshape(-1, weight.shape[0])
    logits = softcap * torch.tanh(logits / softcap) if softcap > 0 else logits
    return logits if temperature == 1 else logits / temperature


def norm_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    norm: Norm | None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    temperature: float = 1.0,
    fp8: Fp8 = False,
    **options: Any,
) -> Tensor:
    logits = _logits(normalise(x, norm), weight, bias, softcap, temperature, fp8)
    loss = F.cross_entropy(logits, target.flatten().long(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def norm_linear_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    norm: Norm | None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    temperature: float = 1.0,
    ignore_index: int = -100,
    outputs: Sequence[str] = ("logprobs",),
    reduction: str = "none",
    fp8: Fp8 = False,
) -> TokenResults:
    logits, words = _logits(normalise(x, norm), weight, bias, softcap, temperature, fp8), target.flatten().long()
    every, counted = logits.log_softmax(-1), target != ignore_index

    def by_token(values: Tensor) -> Tensor:
        return values.view(target.shape).masked_fill(~counted, 0)

    def logprobs() -> Tensor:
        losses = F.nll_loss(every, words, ignore_index=ignore_index, reduction=reduction)
        return by_token(-losses) if reduction == "none" else -losses

    formulas: dict[str, Callable[[], Tensor]] = {
        "logprobs": logprobs,
        # A word that a bias of -inf rules out adds nothing.
        "entropy": lambda: by_token(-(every.exp() * every.clamp(min=-1000.0)).sum(-1)),
        "lse": lambda: by_token(logits.logsumexp(-1)),
        "is_top1": lambda: by_token(logits.argmax(-1) == words),
    }
    return TokenResults(**{name: formulas[name]() for name in outputs})
