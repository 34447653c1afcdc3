"""An operator for attention in linear memory without our kernels: by PyTorch's packed kernels, or in chunks.

A graph holds it as one node, so that neither the number of chunks nor any length puts a guard on it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashnorm import reference, torch_private
from flashnorm.attention.kernels.config import NO_LIMIT
from flashnorm.functional.attention import chunks, pytorch_packed
from flashnorm.runtime.descriptions import SIGNATURE, pack, unpack
from flashnorm.runtime.fields import Length, MaybeOperand, Operand
from flashnorm.runtime.revision import OVERLOAD
from flashnorm.runtime.seeds import fixed_seed
from flashnorm.spec import AttentionOptions, Packing, sides_of


class _Call(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    sinks: MaybeOperand
    bias: MaybeOperand  # of four dimensions
    slopes: MaybeOperand
    cu_seqlens_q: Operand
    cu_seqlens_k: Operand
    seqused_q: MaybeOperand
    seqused_k: MaybeOperand
    seed: MaybeOperand
    max_seqlen_q: Length
    max_seqlen_k: Length
    window_left: Length
    window_right: Length
    activation: str
    scale: float
    softcap: float
    dropout_p: float
    top_left: bool
    deterministic: bool
    return_lse: bool
    by_pytorch: bool

    def arguments(self) -> tuple[Tensor, Tensor, Tensor, AttentionOptions, Packing]:
        window = self.window_left, self.window_right
        options = AttentionOptions(self.scale, False, window, self.softcap, self.deterministic)._replace(
            activation=self.activation,
            top_left=self.top_left,
            learnable_sink=self.sinks,
            return_lse=self.return_lse,
            dropout_p=self.dropout_p,
            attn_bias=self.bias,
            alibi_slopes=self.slopes,
        )
        longest = self.max_seqlen_q, self.max_seqlen_k
        packing = Packing(self.cu_seqlens_q, self.cu_seqlens_k, *longest, self.seqused_q, self.seqused_k)
        return self.q, self.k, self.v, options, packing


_TENSORS = 11  # the call's first fields. They stay arguments of their own, which PyTorch's batched gradients need.
_DIFFERENTIABLE = 5  # the first of those
_SCHEMA = ", ".join([*[f"Tensor? {name}" for name in _Call._fields[:_TENSORS]], SIGNATURE])


def _flattened(call: _Call) -> tuple[Any, ...]:
    sizes, reals, text = pack(tuple(call[_TENSORS:]))[1]
    return *call[:_TENSORS], [*sizes], [*reals], text


def _call_of(flat: Sequence[Any]) -> _Call:
    return _Call(*flat[:_TENSORS], *unpack((), *flat[_TENSORS:]))


def _forward(*flat: Any) -> tuple[Tensor, Tensor]:
    call = _call_of(flat)
    return (
        pytorch_packed.forward(*call.arguments()) if call.by_pytorch else chunks.forward(*call.arguments(), call.seed)
    )


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    summed = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], q.shape[0], dtype=summed)


def _learned(call: _Call, learns_bias: bool) -> list[Tensor | None]:
    return [call.q, call.k, call.v, call.sinks, call.bias if learns_bias else None]


def _backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor | None, lse: Tensor | None, learns_bias: bool, *flat: Any
) -> tuple[Tensor, ...]:
    call = _call_of([x.detach() if isinstance(x, Tensor) else x for x in flat])
    if out is not None and lse is not None:
        found = pytorch_packed.backward(*call.arguments(), (out, lse), dout, dlse)
    else:
        # An operator runs below autograd, which the chunks need.
        with torch_private.with_autograd():
            found = chunks.backward(*call.arguments(), call.seed, dout.detach(), dlse, learns_bias)
    learned = _learned(call, learns_bias)
    return tuple([call.q.new_empty(0) if x is None else found.pop(0).to(x.dtype).contiguous() for x in learned])


def _fake_backward(
    dout: Tensor, dlse: object, out: object, lse: object, learns_bias: bool, *flat: Any
) -> tuple[Tensor, ...]:
    call = _call_of(flat)
    return tuple([call.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in _learned(call, learns_bias)])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.scalars = inputs[_TENSORS:]
    ctx.save_for_backward(*(output if _call_of(inputs).by_pytorch else (None, None)), *inputs[:_TENSORS])


def _with_a_graph(call: _Call, upstreams: list[Tensor]) -> list[Tensor | None]:
    """For a second derivative, which holds all scores."""
    if call.dropout_p > 0:
        raise NotImplementedError("at this size, attention with dropout has no second derivative")
    leaves: list[Any] = [x if x is None else x.view_as(x) for x in _learned(call, True)]  # apart, even if q is k
    results = reference.plain_core(*_Call._make([*leaves, *call[_DIFFERENTIABLE:]]).arguments())
    pairs = [(x, upstream) for x, upstream in zip(results, upstreams, strict=True) if x is not None and x.requires_grad]
    wanted = [x is not None and x.requires_grad for x in leaves]
    inputs = [x for x, wants in zip(leaves, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad([x for x, _ in pairs], inputs, [x for _, x in pairs], create_graph=True))
    return [next(found) if wants else None for wants in wanted]


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    call, wanted = _call_of(flat := (*tensors, *ctx.scalars)), ctx.needs_input_grad[:_DIFFERENTIABLE]
    if torch.is_grad_enabled():
        found = _with_a_graph(call, [dout, dlse])
    else:
        upstreams = dout, dlse if call.return_lse else None
        found = torch.ops.flashnorm.linear_memory_backward(*upstreams, out, lse, wanted[-1], *flat)
    return *[x if wants else None for x, wants in zip(found, wanted, strict=True)], *[None] * (len(flat) - len(wanted))


_LIBRARY = torch.library.Library("flashnorm", "FRAGMENT")
for _name, _signature, _run, _fake in (
    ("linear_memory", f"({_SCHEMA}) -> (Tensor, Tensor)", _forward, _fake_forward),
    (
        "linear_memory_backward",
        f"(Tensor dout, Tensor? dlse, Tensor? out, Tensor? lse, bool learns_bias, {_SCHEMA})"
        f" -> ({', '.join(['Tensor'] * _DIFFERENTIABLE)})",
        _backward,
        _fake_backward,
    ),
):
    _LIBRARY.define(f"{_name}.{OVERLOAD}{_signature}", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(f"{_name}.{OVERLOAD}", _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flashnorm::{_name}.{OVERLOAD}", _fake, lib=_LIBRARY)
_OPERATOR = getattr(torch.ops.flashnorm.linear_memory, OVERLOAD)
torch.library.register_autograd(_OPERATOR, _differentiate, setup_context=_save, lib=_LIBRARY)


def as_packed(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Packing]:
    counting = torch.arange(q.shape[0] + 1, device=q.device, dtype=torch.int32)
    packing = Packing(counting * q.shape[1], counting * k.shape[1], q.shape[1], k.shape[1])
    return q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), packing


def made_safe(q: Tensor, k: Tensor, packing: Packing) -> tuple[Packing, Tensor]:
    """Peers trust the boundaries and the maxima. This gives safe ones, and whether a maximum was understated."""
    cu_q = packing.cu_seqlens_q.clamp(0, q.shape[0]).cummax(0).values
    cu_k = packing.cu_seqlens_k.clamp(0, k.shape[0]).cummax(0).values
    understated = (reference.lengths_of(cu_q, packing.seqused_q) > packing.max_seqlen_q).any()
    understated = understated | (reference.lengths_of(cu_k, packing.seqused_k) > packing.max_seqlen_k).any()
    return packing._replace(cu_seqlens_q=cu_q * ~understated, cu_seqlens_k=cu_k * ~understated), understated


def _packed_core(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing, by_pytorch: bool
) -> tuple[Tensor, Tensor]:
    has_dropout, (left, right), bias = options.dropout_p > 0, options.window(), options.attn_bias
    if by_pytorch and has_dropout and not options.return_lse and options.learnable_sink is None:
        out, lse = pytorch_packed.attend(q, k, v, options, packing)
        return reference.owned_rows(out, *sides_of(packing)[0]), lse
    call = _Call(
        q, k, v, options.learnable_sink, None if bias is None else bias[(None,) * (4 - bias.dim())],
        None if options.alibi_slopes is None else options.alibi_slopes.detach(),
        packing.cu_seqlens_q, packing.cu_seqlens_k, packing.seqused_q, packing.seqused_k,
        torch.randint(2**62, (), device="cpu") if has_dropout and fixed_seed.value is None else None,
        packing.max_seqlen_q, packing.max_seqlen_k,
        NO_LIMIT if left is None else left, NO_LIMIT if right is None else right,
        options.activation, options.scale(q.shape[-1]), float(options.softcap), float(options.dropout_p),
        options.top_left, bool(options.deterministic), bool(options.return_lse), by_pytorch and not has_dropout,
    )  # fmt: skip
    results: tuple[Tensor, Tensor] = _OPERATOR(*_flattened(call))
    return results


def core(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None, may_use_flash: bool = False
) -> reference.Attended:
    by_pytorch = may_use_flash and pytorch_packed.serves(q, k, v, options, packing)
    if packing is None:
        flat_q, flat_k, flat_v, whole = as_packed(q, k, v)
        out, lse = _packed_core(flat_q, flat_k, flat_v, options, whole, by_pytorch)
        out = out.unflatten(0, q.shape[:2])
        return out, lse.unflatten(1, q.shape[:2]).transpose(0, 1).clone() if options.return_lse else None
    packing, understated = made_safe(q, k, packing)
    out, lse = _packed_core(q, k, v, options, packing, by_pytorch and packing.cu_seqlens_q.shape[0] > 1)
    return out.masked_fill(understated, torch.nan), lse.masked_fill(
        understated, torch.nan
    ) if options.return_lse else None
