"""The reference's attention, a few rows of queries at a time, so that its memory is linear in the tokens.

No length is read on the host. The batch becomes slots that each hold some queries of one sequence, beside as many keys
as the longest sequence has. A chunk is a run of slots. The backward computes each chunk again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.runtime import gpu
from flashnorm.spec import AttentionOptions, Packing

FEWEST_SCORES, MOST_SCORES = 2**24, 2**26  # in a chunk. Between them, as many as q has values.
_FEWEST_ROWS = 64


class _Chunk(NamedTuple):
    queries: Tensor  # [slot, row]: rows of q
    keys: Tensor
    has_query: Tensor
    has_key: Tensor
    places: reference.Queries

    def gather(self, x: Tensor, of_keys: bool = False) -> Tensor:
        rows, exists = (self.keys, self.has_key) if of_keys else (self.queries, self.has_query)
        return x[rows].masked_fill_(~exists.view(*exists.shape, *[1] * (x.dim() - 1)), 0)

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.gather(q), self.gather(k, of_keys=True), self.gather(v, of_keys=True)

    def bias_indices(self, bias: Tensor) -> tuple[Tensor, ...]:
        """Into a bias of four dimensions. Places that do not exist are hidden, so any entry will do for them."""
        head, key = [torch.arange(size, device=bias.device) for size in (bias.shape[1], self.keys.shape[1])]
        indices = self.places.sequence, head.view(-1, 1, 1), self.places.row, key
        return tuple([i.clamp(max=size - 1) for i, size in zip(indices, bias.shape, strict=True)])

    def options(self, options: AttentionOptions) -> AttentionOptions:
        """With its own part of the bias and the slopes."""
        bias, slopes = options.attn_bias, options.alibi_slopes
        return options._replace(
            attn_bias=None if bias is None else bias[self.bias_indices(bias)],
            alibi_slopes=slopes if slopes is None or slopes.dim() == 1 else slopes[self.places.sequence.flatten()],
        )

    def scatter(self, values: Tensor, result: Tensor) -> None:
        """`result` has a spare last row, for the queries that do not exist."""
        result[torch.where(self.has_query, self.queries, len(result) - 1)] = values

    def add_to_keys(self, values: Tensor, sums: Tensor, deterministic: bool) -> None:
        values = values.masked_fill(~self.has_key[..., None, None], 0).flatten(0, 1).to(sums.dtype)
        if deterministic:
            sums.index_put_((self.keys.flatten(),), values, accumulate=True)
        else:
            sums.index_add_(0, self.keys.flatten(), values)


def _chunks(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing) -> Iterator[_Chunk]:
    (tokens, heads, head_dim), sequences = q.shape, len(packing.cu_seqlens_q) - 1
    longest, keys = min(packing.max_seqlen_q, tokens), min(packing.max_seqlen_k, len(k))
    if longest == 0 or sequences == 0:
        return
    most = min(max(q.numel(), FEWEST_SCORES), MOST_SCORES) // (heads * max(keys, 1))  # queries in a chunk
    is_even = tokens == sequences * longest
    rows = max(min(longest, most, longest if is_even else max(tokens // (2 * sequences), _FEWEST_ROWS)), 1)
    slots = min(tokens // rows + sequences, sequences * -(-longest // rows))

    lengths = [reference.lengths_of(packing.cu_seqlens_q, packing.seqused_q).long()]
    lengths += [reference.lengths_of(packing.cu_seqlens_k, packing.seqused_k).long()]
    counts = (lengths[0].clamp(0, longest) + (rows - 1)) // rows
    slot, ends = torch.arange(slots, device=q.device), counts.cumsum(0)
    sequence = torch.searchsorted(ends, slot, right=True).clamp(max=sequences - 1)
    first = (slot - (ends - counts)[sequence]) * rows
    starts = packing.cu_seqlens_q[sequence] + first, packing.cu_seqlens_k[sequence]
    fields = torch.stack([sequence, first, *starts, *[x[sequence] for x in lengths]])[..., None]
    row, key = torch.arange(rows, device=q.device), torch.arange(keys, device=q.device)
    for part in fields.split(max(most // max(rows, head_dim, v.shape[-1]), 1), dim=1):
        sequence, first, first_query, first_key, own_queries, own_keys = part
        sequence, position, *own = [x[:, None, :, None] for x in (sequence, first + row, own_queries, own_keys)]
        places = reference.Queries(sequence, position, (own[0], own[1]), is_padded=True)
        # Rows that do not exist wrap round: if all pointed at one row, adding to it would take most of the time.
        indices = (first_query + row) % tokens, (first_key + key) % max(len(k), 1)
        yield _Chunk(*indices, first + row < own_queries, key < own_keys, places)


def _generator(seed: Tensor | None, q: Tensor) -> torch.Generator | None:
    if seed is not None and gpu.is_captured(q):
        raise NotImplementedError("no kernel takes this attention call, and a CUDA graph would repeat its dropout mask")
    return None if seed is None else torch.Generator(q.device).manual_seed(int(seed))


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, and an LSE of [H, T] that is filled in if it is asked for. `seed` is dropout's, on the CPU."""
    out, generator = q.new_zeros(len(q) + 1, q.shape[1], v.shape[2]), _generator(seed, q)
    lse = q.new_full(out.shape[:2], -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for chunk in _chunks(q, k, v, options, packing):
        own_out, own_lse = reference.weigh_values(
            *chunk.inputs(q, k, v), chunk.options(options), chunk.places, generator
        )
        chunk.scatter(own_out, out)
        if own_lse is not None:
            chunk.scatter(own_lse.transpose(1, 2), lse)
    return out[:-1], lse[:-1].T.contiguous()


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    packing: Packing,
    seed: Tensor | None,
    dout: Tensor,
    dlse: Tensor | None,
    learns_bias: bool,
) -> list[Tensor]:
    """The gradients of q, k, v, any sinks, and the bias if it `learns_bias`."""
    summed, generator = torch.promote_types(q.dtype, torch.float32), _generator(seed, q)
    dq, dk, dv = (
        q.new_zeros(len(q) + 1, *q.shape[1:]),
        k.new_zeros(k.shape, dtype=summed),
        v.new_zeros(v.shape, dtype=summed),
    )
    sinks = [] if options.learnable_sink is None else [options.learnable_sink.detach().to(summed).requires_grad_()]
    dsinks = [torch.zeros_like(x) for x in sinks]
    options = options._replace(learnable_sink=next(iter(sinks), None), return_lse=dlse is not None)
    dbias = [torch.zeros_like(x, dtype=summed) for x in [options.attn_bias] if x is not None and learns_bias]
    for chunk in _chunks(q, k, v, options, packing):
        leaves, own = [x.requires_grad_() for x in chunk.inputs(q, k, v)], chunk.options(options)
        bias = [x.requires_grad_() for x in [own.attn_bias] if x is not None and learns_bias]
        with torch.enable_grad():
            results = reference.weigh_values(leaves[0], leaves[1], leaves[2], own, chunk.places, generator)
        upstreams = [chunk.gather(dout), *([] if dlse is None else [chunk.gather(dlse.T).transpose(1, 2)])]
        found = torch.autograd.grad([x for x in results if x is not None], leaves + sinks + bias, upstreams)
        chunk.scatter(found[0], dq)
        chunk.add_to_keys(found[1], dk, options.deterministic)
        chunk.add_to_keys(found[2], dv, options.deterministic)
        dsinks = [total + x for total, x in zip(dsinks, found[3:], strict=False)]
        for total in dbias:
            total.index_put_(chunk.bias_indices(total), found[-1].to(summed), accumulate=True)
    return [dq[:-1], dk.to(k.dtype), dv.to(v.dtype), *dsinks, *dbias]
