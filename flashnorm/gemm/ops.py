"""The fused linear layers as operators on matrices, with autograd and fake implementations.

Products with no norm in them are PyTorch's. A result that was not asked for has no rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashnorm.gemm import launch
from flashnorm.gemm.launch import NormFields
from flashnorm.gemm.variant import MOST_WEIGHTS
from flashnorm.rowwise import ops as rowwise
from flashnorm.runtime.library import Operator
from flashnorm.spec import NormCode

_NORM = "Tensor? norm_weight, Tensor? norm_bias, bool centred, float eps, float weight_offset"
Results = tuple[Tensor, ...]
Gradients = tuple[Tensor | None, ...]


def _slots(name: str) -> str:
    return ", ".join(f"Tensor? {name}{index}" for index in range(MOST_WEIGHTS))


def in_slots(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [*tensors, *[None] * (MOST_WEIGHTS - len(tensors))]


def for_cublas(x: Tensor) -> Tensor:
    """It takes strides of 32 bits."""
    return x.contiguous() if x.dim() > 1 and x.stride(-2) >= 2**31 - 1 else x


def _term_slots(terms: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor | None]:
    """The upstream gradients, and then their weights."""
    return [tensor for side in zip(*terms, strict=True) for tensor in in_slots(side)]


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _matrix(x: Tensor, width: int, wanted: bool = True) -> Tensor:
    return x.new_empty((x.shape[0] if wanted else 0, width))


def _tap(x: Tensor, wanted: bool) -> Tensor:
    """A result that takes no memory and holds nothing. Its gradient is added to x's: see `route.carried`."""
    return x.new_empty_strided((x.shape[0] if wanted else 0, x.shape[1]), (0, 0))


def _statistics(x: Tensor, wanted: bool, norm: NormFields) -> Tensor:
    return x.new_empty((1 + norm.centred, x.shape[0] if wanted else 0), dtype=torch.float32)


def _save(ctx: Any, norm: NormFields, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(norm.weight, norm.bias, *tensors)
    ctx.norm_scalars = norm[2:]


def _restore(ctx: Any) -> tuple[NormFields, Sequence[Any]]:
    """Unless the graph is retained, the caller can free each tensor by dropping it."""
    weight, bias, *tensors = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return NormFields(weight, bias, *ctx.norm_scalars), tensors


def _norm_gradients(norm: NormFields, gradients: Sequence[Tensor]) -> Gradients:
    """For the fields of a norm, from those of the parameters that are there."""
    remaining = iter(gradients)
    return *[None if x is None else next(remaining, None) for x in norm[:2]], None, None, None


def _layer_gradients(upstream: Tensor | None, x: Tensor, weight: Tensor | None, wanted: Sequence[bool]) -> Gradients:
    """Of a weight, laid out as it is, and of its bias."""
    if upstream is None or weight is None:
        return None, None
    dweight = None
    if wanted[0]:
        x, upstream = for_cublas(x), for_cublas(upstream)
        dweight = (x.T @ upstream).T if weight.stride(0) == 1 else upstream.T @ x
    return dweight, upstream.sum(0) if wanted[1] else None


def _as_tokens(x: Tensor, norm: NormFields) -> tuple[Any, ...]:
    """The fields of a row-wise call."""
    code = NormCode.PRESENT + NormCode.CENTRED * norm.centred
    return x.unsqueeze(1), None, norm.weight, norm.bias, None, None, code, 0, norm.eps, norm.weight_offset


def _rowwise_gradients(upstream: Tensor, x: Tensor, residual: Tensor | None, norm: NormFields) -> list[Tensor]:
    addend = None if residual is None else residual.unsqueeze(1)
    dx, *rest = rowwise.backward_op(upstream.unsqueeze(1), addend, *_as_tokens(x, norm))
    return [dx.squeeze(1), *rest]


def _linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def _flops(rows: Tensor, weights: Sequence[Tensor | None]) -> int:
    return 2 * rows.shape[0] * sum(weight.numel() for weight in _present(weights))


def _define(
    schema: str,
    allocate: Callable[..., Results],
    run: Callable[..., None],
    save: Callable[[Any, Any, Results], None],
    differentiate: Callable[..., Gradients],
    flops: Callable[..., int],
) -> Operator:
    """The first argument says whether to keep what the backward needs."""

    def on_gpu(*arguments: Any) -> Results:
        results = allocate(*arguments)
        run(results, *arguments)
        return results

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.set_materialize_grads(False)
        ctx.scalars = None if inputs[0] else [None if isinstance(x, Tensor) else x for x in inputs]
        if inputs[0]:
            save(ctx, inputs, output)
        else:
            ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs])

    def backward(ctx: Any, *upstreams: Tensor | None) -> Gradients:
        if ctx.scalars is None:
            return differentiate(ctx, *upstreams)
        # A graph that was traced without gradients, and is now run with them.
        inputs = [
            scalar if x is None else x.detach().requires_grad_()
            for x, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)
        ]
        with torch.enable_grad():
            results = zip(operator(True, *inputs[1:]), upstreams, strict=True)
        used = [(y, dy) for y, dy in results if dy is not None and dy.numel() > 0]
        torch.autograd.backward(*zip(*used, strict=True))
        return tuple(x.grad if isinstance(x, Tensor) else None for x in inputs)

    operator = Operator(schema, on_gpu, allocate, (setup_context, backward), flops)
    return operator


# A norm's backward, as the epilogue of the next layer's


def _allocate_gradient(x: Tensor, wants_normalised: bool) -> list[Tensor]:
    return [_matrix(x, x.shape[1]), _matrix(x, x.shape[1], wants_normalised)]


def _gradient(x: Tensor, statistics: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    late, from_normalised, wants_normalised, *terms = rest[:-5]
    norm, results = NormFields(*rest[-5:]), _allocate_gradient(x, wants_normalised)
    arguments = _present(terms[:MOST_WEIGHTS]), _present(terms[MOST_WEIGHTS:]), x, statistics, residual, norm, results
    return results + launch.norm_gradient(*arguments, from_normalised=from_normalised, residual_after_norm=late)


def _fake_gradient(x: Tensor, *rest: Any) -> list[Tensor]:
    return _allocate_gradient(x, rest[4]) + [p.new_empty(p.shape) for p in NormFields(*rest[-5:]).parameters]


norm_gradient = Operator(
    "norm_linear_backward(Tensor x, Tensor statistics, Tensor? residual, bool residual_after_norm, "
    f"bool from_normalised, bool wants_normalised, {_slots('upstream')}, {_slots('weight')}, {_NORM}) -> Tensor[]",
    _gradient,
    _fake_gradient,
    flops=lambda x, *rest: _flops(x, rest[-5 - MOST_WEIGHTS : -5]),
)


# norm_linear. Its results are one for each slot, the statistics, and a tap.


def _outputs(x: Tensor, weights: Sequence[Tensor | None]) -> list[Tensor]:
    return [_matrix(x, 0, False) if w is None else _matrix(x, w.shape[0]) for w in weights[:MOST_WEIGHTS]]


def _allocate_pre(for_backward: bool, fuses_backward: bool, taps: bool, x: Tensor, *rest: Any) -> Results:
    return *_outputs(x, rest), _statistics(x, for_backward, NormFields(*rest[-5:])), _tap(x, taps)


def _run_pre(results: Results, for_backward: bool, fuses_backward: bool, taps: bool, x: Tensor, *rest: Any) -> None:
    weights = _present(rest[:MOST_WEIGHTS])
    biases = rest[MOST_WEIGHTS : MOST_WEIGHTS + len(weights)]
    launch.pre_norm(x, weights, biases, NormFields(*rest[-5:]), results[: len(weights)], results[-2])


def _save_pre(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    _, ctx.fuses_backward, ctx.taps, x, *rest = inputs
    _save(ctx, NormFields(*rest[-5:]), x, output[-2], *rest[:MOST_WEIGHTS])
    ctx.mark_non_differentiable(*output[len(_present(rest[:MOST_WEIGHTS])) : -1 if ctx.taps else None])


def _used(upstreams: Sequence[Tensor | None], weights: Sequence[Tensor | None]) -> list[tuple[Tensor, Tensor]]:
    return [(dy, w) for dy, w in zip(upstreams, weights, strict=False) if dy is not None and w is not None]


def _shared_gradients(
    upstreams: Sequence[Tensor | None], x: Tensor, weights: Sequence[Tensor | None], wanted: Sequence[bool]
) -> Gradients:
    """For the slots of the weights and the biases."""
    layers = [_layer_gradients(upstreams[i], x, weights[i], wanted[i::MOST_WEIGHTS][:2]) for i in range(MOST_WEIGHTS)]
    return *[dw for dw, _ in layers], *[db for _, db in layers]


def _differentiate_pre(ctx: Any, *upstreams: Tensor | None) -> Gradients:
    (norm, (x, statistics, *weights)), (wants_x, *wanted) = _restore(ctx), ctx.needs_input_grad[3:]
    used, tapped = _used(upstreams, weights), upstreams[-1] if ctx.taps else None
    wants_normalised = any(wanted[:MOST_WEIGHTS])
    dx, normalised, dnorm = tapped, x, []
    through_norm = bool(used) and (wants_x or any(wanted[-5:-3]))
    if through_norm and ctx.fuses_backward:
        slots = _term_slots(used)
        dx, normalised, *dnorm = norm_gradient(x, statistics, tapped, False, False, wants_normalised, *slots, *norm)
    elif wants_normalised:
        normalised = rowwise.forward_op(None, *_as_tokens(x, norm)).squeeze(1)
    del statistics
    layers = _shared_gradients(upstreams, normalised, weights, wanted)
    del normalised
    if through_norm and not ctx.fuses_backward:
        total = for_cublas(used[0][0]) @ used[0][1]
        for dy, weight in used[1:]:
            total.addmm_(for_cublas(dy), weight)
        dx, *dnorm = _rowwise_gradients(total, x, tapped, norm)
    return None, None, None, dx, *layers, *_norm_gradients(norm, dnorm)


norm_linear = _define(
    f"norm_linear(bool for_backward, bool fuses_backward, bool taps, Tensor x, {_slots('weight')}, {_slots('bias')}, "
    f"{_NORM}) -> ({', '.join(['Tensor'] * (MOST_WEIGHTS + 2))})",
    _allocate_pre,
    _run_pre,
    _save_pre,
    _differentiate_pre,
    lambda *arguments: _flops(arguments[3], arguments[4 : 4 + MOST_WEIGHTS]),
)


# linear_norm. Its results are the output and the norm's input.


def _allocate_post(wants_prenorm: bool, late: bool, x: Tensor, weight: Tensor, *_: Any) -> Results:
    return _matrix(x, weight.shape[0]), _matrix(x, weight.shape[0], wants_prenorm)


def _run_post(results: Results, wants_prenorm: bool, late: bool, x: Tensor, *rest: Any) -> None:
    weight, bias, residual, *norm = rest
    results = (*results, _statistics(x, False, NormFields(*norm)))
    launch.post_norm(x, weight, bias, residual, NormFields(*norm), results, residual_after_norm=late)


def _save_post(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    _, ctx.late, x, weight, _, _, *norm = inputs
    _save(ctx, NormFields(*norm), x, weight, output[1])


def _first_layer_gradients(upstream: Tensor | None, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Gradients:
    """Of its input too."""
    dx = for_cublas(upstream) @ weight if upstream is not None and wanted[0] else None
    return dx, *_layer_gradients(upstream, x, weight, wanted[1:])


def _differentiate_post(ctx: Any, upstream: Tensor | None, dh: Tensor | None) -> Gradients:
    (norm, (x, weight, h)), wanted = _restore(ctx), ctx.needs_input_grad[2:]
    dnorm: list[Tensor] = []
    if upstream is not None:
        dh, *dnorm = _rowwise_gradients(upstream, h, dh, norm)
    del h
    dresidual = (upstream if ctx.late else dh) if wanted[3] else None
    return None, None, *_first_layer_gradients(dh, x, weight, wanted), dresidual, *_norm_gradients(norm, dnorm)


linear_norm = _define(
    "linear_norm(bool wants_prenorm, bool residual_after_norm, Tensor x, Tensor weight, Tensor? bias, "
    f"Tensor? residual, {_NORM}) -> (Tensor, Tensor)",
    _allocate_post,
    _run_post,
    _save_post,
    _differentiate_post,
    lambda *arguments: _flops(arguments[2], [arguments[3]]),
)


# linear_norm_linear. Its results are the output, and the norm's result, input and statistics.


def _allocate_regrouped(for_backward: bool, wants_prenorm: bool, x: Tensor, weight1: Tensor, *rest: Any) -> Results:
    width, weight2 = weight1.shape[0], rest[2]
    norm = NormFields(*rest[-5:])
    keeps_input = wants_prenorm or (for_backward and bool(norm.parameters))
    inner = _matrix(x, width), _matrix(x, width, keeps_input), _statistics(x, for_backward, norm)
    return _matrix(x, weight2.shape[0]), *inner


def _run_regrouped(results: Results, for_backward: bool, wants_prenorm: bool, x: Tensor, *rest: Any) -> None:
    weight1, bias1, residual, weight2, bias2, *norm = rest
    launch.post_norm(x, weight1, bias1, residual, NormFields(*norm), results[1:])
    _linear_into(results[0], results[1], weight2, bias2)


def _save_regrouped(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    _, wants_prenorm, x, weight1, _, _, weight2, _, *fields = inputs
    (_, normalised, h, statistics), norm = output, NormFields(*fields)
    _save(ctx, norm, x, weight1, weight2, normalised, h if norm.parameters else None, statistics)
    ctx.mark_non_differentiable(statistics)
    ctx.keeps_input = wants_prenorm or bool(norm.parameters)


def _differentiate_regrouped(
    ctx: Any, upstream: Tensor | None, dn: Tensor | None, dh: Tensor | None, _: None
) -> Gradients:
    (norm, (x, weight1, weight2, normalised, h, statistics)), wanted = _restore(ctx), ctx.needs_input_grad[2:]
    dh, dnorm = dh if ctx.keeps_input else None, []
    second = _layer_gradients(upstream, normalised, weight2, wanted[4:6])
    terms = [] if upstream is None else [(upstream, weight2)]
    if dn is not None:  # only in a second derivative
        terms.append((dn, torch.eye(dn.shape[1], dtype=dn.dtype, device=dn.device)))
    if terms and any([*wanted[:4], *wanted[6:8]]):
        slots = _term_slots(terms)
        dh, _, *dnorm = norm_gradient(
            normalised if h is None else h, statistics, dh, False, h is None, False, *slots, *norm
        )
    del normalised, h, statistics
    first = _first_layer_gradients(dh, x, weight1, wanted)
    return None, None, *first, dh if wanted[3] else None, *second, *_norm_gradients(norm, dnorm)


def _both_flops(*arguments: Any) -> int:
    return _flops(arguments[2], [arguments[3], arguments[6]])


_REGROUPED = (
    "(bool for_backward, bool wants_prenorm, Tensor x, Tensor weight1, Tensor? bias1, Tensor? residual, "
    f"Tensor weight2, Tensor? bias2, {_NORM}) -> (Tensor, Tensor, Tensor, Tensor)"
)
linear_norm_linear = _define(
    f"linear_norm_linear{_REGROUPED}",
    _allocate_regrouped,
    _run_regrouped,
    _save_regrouped,
    _differentiate_regrouped,
    _both_flops,
)


# The same where the norm's result is also the next residual, as in BERT. The backward rebuilds that result.


def _save_joined(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    _, _, x, weight1, _, _, weight2, _, *fields = inputs
    _save(ctx, NormFields(*fields), x, weight1, weight2, *output[2:])
    ctx.mark_non_differentiable(*output[2:])


def _differentiate_joined(ctx: Any, upstream: Tensor | None, dn: Tensor | None, *_: None) -> Gradients:
    (norm, (x, weight1, weight2, h, statistics)), wanted = _restore(ctx), ctx.needs_input_grad[2:]
    upstream = h.new_zeros((h.shape[0], weight2.shape[0])) if upstream is None else upstream
    slots, late = _term_slots([(upstream, weight2)]), dn is not None
    dh, normalised, *dnorm = norm_gradient(h, statistics, dn, late, False, wanted[4], *slots, *norm)
    second = _layer_gradients(upstream, normalised, weight2, wanted[4:6])
    del normalised, h, statistics
    first = _first_layer_gradients(dh, x, weight1, wanted)
    return None, None, *first, dh if wanted[3] else None, *second, *_norm_gradients(norm, dnorm)


joined_branches = _define(
    f"joined_branches{_REGROUPED}",
    _allocate_regrouped,
    _run_regrouped,
    _save_joined,
    _differentiate_joined,
    _both_flops,
)


# A residual's sum as a product's epilogue, with no norm. Without it, fusing a norm would leave that sum a pass of its
# own, which a compiler had folded into the norm.


def _allocate_sum(residual: Tensor | None, bias: Tensor | None, *terms: Any) -> Tensor:
    return _matrix(terms[0], terms[MOST_WEIGHTS].shape[0])


def _sum(residual: Tensor | None, bias: Tensor | None, *terms: Tensor | None) -> Tensor:
    out = _allocate_sum(residual, bias, *terms)
    launch.product_sum(_present(terms[:MOST_WEIGHTS]), _present(terms[MOST_WEIGHTS:]), bias, residual, out)
    return out


def _differentiate_sum(ctx: Any, upstream: Tensor) -> Gradients:
    terms, (wants_residual, wants_bias, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
    pairs = [
        _first_layer_gradients(upstream, terms[i], terms[MOST_WEIGHTS + i], [*wanted[i::MOST_WEIGHTS], False])
        for i in range(MOST_WEIGHTS)
    ]
    dbias = upstream.sum(0) if wants_bias else None
    return upstream if wants_residual else None, dbias, *[pair[0] for pair in pairs], *[pair[1] for pair in pairs]


linear_sum = Operator(
    f"linear_sum(Tensor? residual, Tensor? bias, {_slots('x')}, {_slots('weight')}) -> Tensor",
    _sum,
    _allocate_sum,
    (lambda ctx, inputs, output: ctx.save_for_backward(*inputs[2:]), _differentiate_sum),
    lambda residual, bias, *terms: _flops(terms[0], terms[MOST_WEIGHTS:]),
)


def _linears(x: Tensor, *rest: Any) -> Results:
    outputs = _outputs(x, rest)
    for out, weight, bias in zip(outputs, _present(rest[:MOST_WEIGHTS]), rest[MOST_WEIGHTS:], strict=False):
        _linear_into(out, x, weight, bias)
    return *outputs, _tap(x, True)


def _save_linears(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[: 1 + MOST_WEIGHTS])
    ctx.mark_non_differentiable(*output[len(_present(inputs[1 : 1 + MOST_WEIGHTS])) : -1])


def _differentiate_linears(ctx: Any, *upstreams: Tensor | None) -> Gradients:
    (x, *weights), (wants_x, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
    used, dx = _used(upstreams, weights), upstreams[-1]
    if used and wants_x:
        dx = linear_sum(dx, None, *_term_slots([(dy, weight.T) for dy, weight in used]))
    return dx, *_shared_gradients(upstreams, x, weights, wanted)


# Plain linear layers and a tap, whose backward is one such sum.
linears = Operator(
    f"linears(Tensor x, {_slots('weight')}, {_slots('bias')}) -> ({', '.join(['Tensor'] * (MOST_WEIGHTS + 1))})",
    _linears,
    lambda x, *rest: (*_outputs(x, rest), _tap(x, True)),
    (_save_linears, _differentiate_linears),
    lambda x, *rest: _flops(x, rest[:MOST_WEIGHTS]),
)
