"""The head's public functions: the loss, and each token's results."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.functional import counted_rows
from flashnorm.functional import linear_arguments as checks
from flashnorm.functional import sharded_linear as sharded
from flashnorm.functional.arguments import check_device, check_shape, is_readable
from flashnorm.functional.sharding import Shards, mesh_of, own_dimensions
from flashnorm.fusion.chains import normalise
from flashnorm.gemm.call import Layer
from flashnorm.loss import op
from flashnorm.loss.call import Call, Head, Results, has_own_gradient
from flashnorm.rowwise.limits import common_obstacle
from flashnorm.runtime import trust
from flashnorm.runtime.backend import choose_route, known, product_dtype, public, substitute
from flashnorm.runtime.descriptions import mapped
from flashnorm.spec import Fp8, Norm, TokenResults, as_fp8, require_finite, require_integer, require_type

REDUCTIONS = ("mean", "sum", "none")
OUTPUTS = TokenResults._fields
_MOST_UNPADDED_LOGITS = 2**23


class Options(NamedTuple):
    softcap: float = 0.0
    temperature: float = 1.0
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    outputs: Sequence[str] | None = None  # with none, the results' first field is the loss
    expects_sum: bool = False  # all rows' log-probabilities will probably get the same gradient


def _check_options(options: Options) -> None:
    require_finite("softcap", options.softcap, non_negative=True)
    require_finite("temperature", options.temperature)
    if options.temperature < 1e-37:
        raise ValueError(f"temperature must be positive, with an inverse that fp32 holds, got {options.temperature}")
    require_integer("ignore_index", options.ignore_index, -(2**63))
    if options.reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, got {options.reduction!r}")
    require_finite("label_smoothing", options.label_smoothing, non_negative=True)
    if options.label_smoothing > 1:
        raise ValueError(f"label_smoothing must be at most 1, got {options.label_smoothing}")


def _check_outputs(outputs: Sequence[str]) -> None:
    require_type("outputs", outputs, (tuple, list), 'a tuple of names, such as ("logprobs",)')
    if not outputs or any([name not in OUTPUTS for name in outputs]):
        raise ValueError(f"outputs must name some of {OUTPUTS}, got {outputs!r}")


def _checked_target(target: Tensor, x: Tensor, words: int, ignore_index: int) -> Tensor:
    require_type("target", target, Tensor, "a tensor")
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"target must hold class numbers in torch.int64 or torch.int32, got {target.dtype}")
    check_device("target", target, "x", x)
    check_shape("target", target, [tuple(x.shape[:-1])])
    if words == 0:
        raise ValueError("weight must have a row for each class, got none")
    target = target.long()
    if is_readable(target) and (outside := (target != ignore_index) & ((target < 0) | (target >= words))).any():
        raise IndexError(f"target must be ignore_index or from 0 to {words - 1}, got {target[outside][0].item()}")
    return target


@public
def norm_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    norm: Norm | None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    temperature: float = 1.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    fp8: Fp8 = False,
) -> Tensor:
    """`F.cross_entropy` of `softcap(linear(norm(x))) / temperature`, in fp32. `x` is [..., K], and `target` is [...].

    The kernels hold only a chunk of the logits. For them, a target that is out of range gives NaN. Either mode
    of `fp8` takes FP8 for the gradients alone.
    """
    options = Options(softcap, temperature, ignore_index, reduction, label_smoothing)
    return run_head(x, norm, Layer(weight, bias, fp8=as_fp8(fp8)), target, options)[0]  # type: ignore[return-value]


@public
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
    """Each token's results of `z = softcap(linear(norm(x))) / temperature`, in fp32 and in `target`'s shape.

    `outputs` names some of "logprobs", which is `log_softmax(z)[target]`; "entropy"; "lse"; and "is_top1", which is
    `z.argmax(-1) == target`. A `reduction` of "sum" or "mean" makes `logprobs` a scalar, and its gradient faster.
    """
    _check_outputs(outputs)
    options = Options(softcap, temperature, ignore_index, reduction, outputs=outputs)
    if reduction != "none" and "logprobs" not in outputs:
        raise ValueError(f'reduction={reduction!r} needs "logprobs" among the outputs, got {outputs!r}')
    return run_head(x, norm, Layer(weight, bias, fp8=as_fp8(fp8)), target, options)


def run_head(x: Tensor, norm: Norm | None, head: Layer, target: Tensor, options: Options) -> TokenResults:
    """A head with an adapter comes with no norm."""
    x = checks.checked_input(x)
    checks.check_norm(norm, x.shape[-1], x, optional=True)
    _check_options(options)
    checked = checks.checked_layer("{}", *head[:2], x.shape[-1], x, fp32_bias=True)
    head = head._replace(weight=checked.weight, bias=checked.bias)
    target = _checked_target(target, x, head.weight.shape[0], options.ignore_index)
    if (mesh := mesh_of([x, target, *head[:4]], norm)) is not None:
        return _on_mesh(mesh, x, norm, head, target, options)
    return _local(x, norm, head, target, options)


def _obstacle(x: Tensor) -> str | None:
    return "x has no channels" if x.shape[-1] == 0 else common_obstacle(x, token_dimensions=1)


def _low_rank(x: Tensor, head: Layer, dtype: torch.dtype) -> Tensor:
    if (mask := head.lora_mask) is not None:
        x = reference.dropout(x, mask.dropout.rate, head=mask.head)
    return F.linear(x, head.lora_a.to(dtype)) * head.lora_scale


def _by_reference(x: Tensor, norm: Norm | None, head: Layer, target: Tensor, options: Options) -> TokenResults:
    library, bias, dtype = substitute.value or reference, head.bias, product_dtype(x)
    if head.lora_a is not None:
        adapted = F.linear(_low_rank(x, head, dtype), head.lora_b.to(dtype))
        bias = adapted if bias is None else adapted + bias
    given = {"norm": norm, "bias": bias, "softcap": options.softcap, "temperature": options.temperature}
    given |= {"ignore_index": options.ignore_index, "reduction": options.reduction}
    if options.outputs is not None:
        return library.norm_linear_logprobs(x, head.weight, target, outputs=options.outputs, **given)  # type: ignore[no-any-return]
    smoothing = options.label_smoothing
    return TokenResults(library.norm_linear_cross_entropy(x, head.weight, target, label_smoothing=smoothing, **given))


def _padding_pays(x: Tensor, weight: Tensor) -> bool:
    """The fused route spares the logits, so they must be larger than each copy, and worth its launches."""
    are_few = known(x.shape[0] * weight.shape[0] <= _MOST_UNPADDED_LOGITS)
    return not (are_few or any([known(y.shape[0] <= 2 * y.shape[1]) for y in (x, weight)]))


def _by_kernels(x: Tensor, head: Layer, targets: Tensor, options: Options, expects_sum: bool) -> Results:
    """`x` is a matrix of the products' dtype."""
    weight, inputs, weights = head.weight, [], []
    if head.lora_a is not None:
        up = head.lora_b if head.lora_b.dtype in (x.dtype, torch.float32) else head.lora_b.float()
        inputs, weights = [_low_rank(x, head, x.dtype)], [up]
    if (spare := -x.shape[1] % 8) and _padding_pays(x, weight):
        x, weight = F.pad(x, (0, spare)), F.pad(weight, (0, spare))
    operands = Head((x, *inputs), (weight, *weights), head.bias)
    trained = mapped(operands, lambda tensor: tensor is not None and tensor.requires_grad)
    expects_sum = expects_sum and torch.is_grad_enabled() and has_own_gradient(trained)
    results = op.forward(
        Call(
            operands,
            targets,
            trained,
            trust.clearance(x.get_device(), "cross_entropy"),
            float(options.softcap),
            float(options.temperature),
            float(options.label_smoothing),
            int(options.ignore_index),
            "sum" if expects_sum else options.reduction,
            tuple([name for name in OUTPUTS[1:] if name in (options.outputs or ())]),
            bool(head.fp8),
            1.0 if options.outputs is None else -1.0,
        )
    )
    if not expects_sum:
        return results
    losses = counted_rows.through_total(results.losses, results.total, targets != options.ignore_index)
    return results._replace(losses=losses, total=None)


def _local(x: Tensor, norm: Norm | None, head: Layer, target: Tensor, options: Options) -> TokenResults:
    dtype = product_dtype(x)
    if choose_route(x, lambda: _obstacle(x), dtype) != "fused":
        return _by_reference(x, norm, head, target, options)
    if norm is not None:  # folding its weight into the head's would move more than this pass does
        x = normalise(x, norm, dtype)
    x, targets = x.to(dtype).reshape(-1, x.shape[-1]), target.flatten()
    syncs = counted_rows.may_sync(targets, head.weight)
    if (rows := counted_rows.find(targets, options.ignore_index) if syncs else None) is not None:
        x, targets = x.index_select(0, rows), targets[rows]
    results = _by_kernels(x, head, targets, options, options.expects_sum and syncs)

    def by_token(values: Tensor | None) -> Any:
        if values is not None and rows is not None:
            values = values.new_zeros(target.numel()).index_copy(0, rows, values)
        return None if values is None else values.view(target.shape)

    if options.outputs is not None and "logprobs" not in options.outputs:
        first = None
    else:
        first = by_token(results.losses) if results.total is None else results.total
    is_top1 = None if results.is_top1 is None else results.is_top1.bool()
    return TokenResults(first, by_token(results.entropy), by_token(results.lse), by_token(is_top1))


def _mean(total: Tensor, counted: Tensor) -> Tensor:
    """With no row to count it is NaN, and the gradients are 0, as in PyTorch."""
    count = counted.sum()
    return total / count.clamp(min=1) + torch.where(count == 0, math.nan, 0.0)


def _on_mesh(mesh: Any, x: Tensor, norm: Norm | None, head: Layer, target: Tensor, options: Options) -> TokenResults:
    """Each rank takes its own rows and the whole head."""
    shards, rows, sums = Shards(mesh, sharded.row_axes(x, mesh)), own_dimensions(target), options.reduction != "none"
    local, own = shards.local(x, own_dimensions(x)), Layer._make([*[shards.local(y, {}) for y in head[:4]], *head[4:]])
    arranged, own_options = shards.arranged(target, rows), options._replace(reduction="sum" if sums else "none")
    first, *others = _local(local, shards.norm(norm), own, arranged.to_local(), own_options)

    def by_token(values: Tensor | None) -> Tensor | None:
        return None if values is None else shards.whole(values, rows, target.shape)

    if first is None or not sums:
        return TokenResults(by_token(first), *map(by_token, others))
    parts = [shards.ranks_along(axis) for axis in rows]
    total = shards.arranged(shards.whole(first.view([1] * len(parts)), rows, parts), {}).sum()
    if options.reduction == "mean":
        total = _mean(total, shards.arranged(arranged, {}) != options.ignore_index)
    return TokenResults(total, *map(by_token, others))
