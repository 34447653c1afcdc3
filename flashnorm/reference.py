"""Every operation in plain PyTorch: the route for CPU, fp32 and fp64 tensors, and the tests' truth.

Norms and rotations compute in fp32 (fp64 for fp64 input) and round once. Everything else runs in the input's dtype.
Arguments are not checked here; the public functions do that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm.spec import AttentionOptions, Norm, Packing, Rope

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

# (q, k, v, options, packing) -> activation(q @ k.T) @ v, on tensors that are already normalised and rotated
Core = Callable[[Tensor, Tensor, Tensor, AttentionOptions, Packing | None], Tensor]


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
    return y.to(x.dtype)


def rotate(x: Tensor, rope: Rope | None) -> Tensor:
    if rope is None:
        return x
    y, half = _widened(x), rope.cos.shape[-1]
    cos, sin = (table.detach().to(y.dtype).unsqueeze(-2) for table in (rope.cos, rope.sin))
    turning, rest = y[..., : 2 * half], y[..., 2 * half :]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if rope.interleaved else (turning[..., :half], turning[..., half:])
    turned = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1 if rope.interleaved else -2).flatten(-2)
    return torch.cat((turned, rest), dim=-1).to(x.dtype)


def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    if rope is not None and rope.before_norm:
        return normalise(rotate(x, rope), norm)
    return rotate(normalise(x, norm), rope)


def owned_rows(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`x` with 0 in the packed rows that belong to no sequence. Their gradient is 0 too, even beside a NaN."""
    if cu_seqlens is None:
        return x
    rows = torch.arange(x.shape[0], device=x.device).view([-1] + [1] * (x.dim() - 1))
    return torch.where((rows >= cu_seqlens[0]) & (rows < cu_seqlens[-1]), x, 0)


def visible_keys(
    queries: int, keys: int, lengths: tuple[Tensor, Tensor] | None, options: AttentionOptions, device: torch.device
) -> Tensor | None:
    """A mask that broadcasts to [B, H, Sq, Sk], or None if nothing is hidden. `lengths` are for a padded batch."""
    left, right = options.window()
    if lengths is None and left is None and right is None:
        return None
    row, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    own_queries, own_keys = (queries, keys) if lengths is None else (n.view(-1, 1, 1, 1) for n in lengths)
    visible = (row < own_queries) & (key < own_keys)
    distance = key - (row if options.top_left else row + own_keys - own_queries)
    if left is not None:
        visible = visible & (distance >= -left)
    if right is not None:
        visible = visible & (distance <= right)
    return visible


def weigh_values(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, visible: Tensor | None) -> Tensor:
    """On dense [B, S, H, D] tensors."""
    group = q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)) * options.scale(q.shape[-1])
    if options.softcap > 0:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.activation != "softmax":
        weights = ACTIVATIONS[options.activation](scores if visible is None else scores.masked_fill(~visible, 0))
    elif visible is None:
        weights = scores.softmax(-1)
    else:
        # The lowest finite value, not -inf, so that a row which sees nothing has a finite gradient.
        weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(~visible, 0)
    return (weights @ v.transpose(1, 2)).transpose(1, 2)


def _padded(x: Tensor, cu_seqlens: Tensor, width: int) -> Tensor:
    """[T, H, D] as [B, width, H, D], with zeros after each sequence."""
    rows = cu_seqlens[:-1, None].long() + torch.arange(width, device=x.device)
    rows = torch.where((rows < cu_seqlens[1:, None]) & (rows >= 0), rows, x.shape[0]).clamp(max=x.shape[0])
    return F.pad(x, (0, 0, 0, 0, 0, 1))[rows]


def on_padded_batch(
    dense: Callable[[Tensor, Tensor, Tensor, AttentionOptions, Tensor | None], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    packing: Packing | None,
) -> Tensor:
    """Serves a packed batch with a function for dense ones, without reading a length on the host."""
    if packing is None:
        return dense(q, k, v, options, visible_keys(q.shape[1], k.shape[1], None, options, q.device))
    cu_q, cu_k = packing.cu_seqlens_q, packing.cu_seqlens_k
    queries, keys = min(packing.max_seqlen_q, q.shape[0]), min(packing.max_seqlen_k, k.shape[0])
    lengths = cu_q.diff(), cu_k.diff()
    visible = visible_keys(queries, keys, lengths, options, q.device)
    padded = dense(_padded(q, cu_q, queries), _padded(k, cu_k, keys), _padded(v, cu_k, keys), options, visible)
    # A sequence longer than its stated maximum was cut short. Make that loud.
    cut_short = ((lengths[0] > queries) | (lengths[1] > keys)).view(-1, 1, 1, 1)
    padded = F.pad(padded, (0, 0, 0, 0, 0, 1)).masked_fill(cut_short, torch.nan)
    rows = torch.arange(q.shape[0], device=q.device, dtype=cu_q.dtype)
    sequence = torch.searchsorted(cu_q[1:].contiguous(), rows, right=True)
    position = (rows - cu_q[sequence]).clamp(0, queries).long()
    return F.pad(padded, (0, 0, 0, 0, 0, 0, 0, 1))[sequence, position]


def plain_core(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Tensor:
    return on_padded_batch(weigh_values, q, k, v, options, packing)


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None, core: Core = plain_core
) -> Tensor:
    cu_q, cu_k = (None, None) if packing is None else (packing.cu_seqlens_q, packing.cu_seqlens_k)
    q, k, v = owned_rows(q, cu_q), owned_rows(k, cu_k), owned_rows(v, cu_k)
    q_rope, k_rope = _owned_tables(options.q_rope, cu_q), _owned_tables(options.k_rope, cu_k)
    q1 = norm_rope(q, _for_owned_rows(options.q_norm, cu_q), q_rope)
    k1 = norm_rope(k, _for_owned_rows(options.k_norm, cu_k), k_rope)
    out = core(q1, k1, normalise(v, _for_owned_rows(options.v_norm, cu_k)), options, packing)
    if options.inner_residual:
        out = out + q1
    out = normalise(out, _for_owned_rows(options.out_norm, cu_q))
    if options.outer_residual:
        out = out + q
    return owned_rows(out, cu_q).contiguous()


def _owned_tables(rope: Rope | None, cu_seqlens: Tensor | None) -> Rope | None:
    if rope is None or cu_seqlens is None:
        return rope
    return Rope(owned_rows(rope.cos, cu_seqlens), owned_rows(rope.sin, cu_seqlens), rope.interleaved, rope.before_norm)


def _for_owned_rows(norm: Norm | None, cu_seqlens: Tensor | None) -> Norm | None:
    """With an eps of 0, the zeroed rows outside every sequence would put NaN into the weight's gradient."""
    if norm is None or cu_seqlens is None or norm.eps > 0:
        return norm
    return Norm(norm.kind, norm.weight, norm.bias, 1e-25, norm.weight_offset, norm.across_heads)


def flashnorm_attn_func(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return attention(q, k, v, AttentionOptions(**options), None)


def flashnorm_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Any,
) -> Tensor:
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return attention(q, k, v, AttentionOptions(**options), packing)


def norm_linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: Norm,
) -> Tensor | tuple[Tensor, ...]:
    normed = normalise(x, norm)
    if isinstance(weight, Tensor):
        assert bias is None or isinstance(bias, Tensor)
        return F.linear(normed, weight, bias)
    biases = [None] * len(weight) if bias is None else bias
    return tuple(F.linear(normed, w, b) for w, b in zip(weight, biases, strict=True))


def _sum_and_result(h: Tensor, norm: Norm, residual: Tensor | None, residual_after_norm: bool) -> tuple[Tensor, Tensor]:
    if residual is None:
        return h, normalise(h, norm)
    if residual_after_norm:
        return h, residual + normalise(h, norm)
    h = h + residual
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
) -> Tensor | tuple[Tensor, Tensor]:
    h, result = _sum_and_result(F.linear(x, weight, bias), norm, residual, residual_after_norm)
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
) -> Tensor | tuple[Tensor, Tensor]:
    h, normed = _sum_and_result(F.linear(x, weight1, bias1), norm, residual, residual_after_norm=False)
    result = F.linear(normed, weight2, bias2)
    return (result, _changeable(h)) if return_prenorm else result
