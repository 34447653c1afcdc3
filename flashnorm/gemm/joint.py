"""Two streams' layers on their adaptive norms, as before joint attention over text and an image.

Each stream is a `PreNormCall` on [B, S, K]. The results of their first layers follow each other along the tokens. Each
GEMM writes its own part, so nothing concatenates.
"""

from collections import namedtuple
from collections.abc import Iterable, Set
from typing import Any, NamedTuple

from torch import Tensor

from flashnorm.gemm import launches, obstacles, op, plan
from flashnorm.gemm.call import LAYERS, Opened, PreNormCall, PreNormResults, opened_in
from flashnorm.gemm.products import Product, add_by_cublas, rounded_first
from flashnorm.rowwise.plan import count_tokens
from flashnorm.runtime import autograd
from flashnorm.runtime.operator import Operator
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import Shape, View

STREAMS = ("leading", "trailing")


def _in_both(names: Iterable[str]) -> list[str]:
    return [f"{stream}_{name}" for stream in STREAMS for name in names]


class Call(NamedTuple):
    leading: PreNormCall
    trailing: PreNormCall
    for_backward: bool = False

    @property
    def streams(self) -> list[PreNormCall]:
        return [stream._replace(for_backward=self.for_backward) for stream in (self.leading, self.trailing)]


# `leading_first` is the joined result, and `trailing_first` is None.
Results = namedtuple("Results", _in_both(PreNormResults._fields))  # type: ignore[misc]


def by_stream(results: Any) -> list[PreNormResults]:
    count = len(PreNormResults._fields)
    return [PreNormResults(*results[:count]), PreNormResults(*results[count:])]


def _with_own_tokens(results: Any, leading_tokens: int) -> list[PreNormResults]:
    """Of results or of their gradients. Each stream's `first` is its part of the joined one."""
    streams, joined = by_stream(results), results.leading_first
    if joined is None:
        return streams
    spans = (0, leading_tokens), (leading_tokens, joined.shape[1] - leading_tokens)
    return [own._replace(first=joined.narrow(1, *span)) for own, span in zip(streams, spans, strict=True)]


def _shapes(call: Call) -> list[Shape | None]:
    leading, trailing = map(op.pre_norm_shapes, call.streams)
    sizes = call.leading.x.shape[0], call.leading.x.shape[1] + call.trailing.x.shape[1]
    joined = Shape((*sizes, call.leading.first.weight.shape[0]), call.leading.dtype)
    return [joined, *leading[1:], None, *trailing[1:]]


def _add_in_place(build: Builder, gate: str, product: Product, out: View) -> None:
    rows = count_tokens(out, 1)
    if out.as_matrix() is not None:
        add_by_cublas(build, product, out)
    elif obstacles.for_table(build, gate, rows, [product.width], product.depths, 2 * out.numel()) is None:
        launches.add_placed(build, product, out)
    else:
        add_by_cublas(build, product, whole := build.scratch_like(out))
        build.call(Tensor.copy_, out, whole)


def _plan(build: Builder, call: Call, results: Any) -> Route:
    count_tokens(results.leading_first, 1)
    for stream, own in zip(call.streams, _with_own_tokens(results, call.leading.x.shape[1]), strict=True):
        first, *others = rounded_first(build, plan.open_products(build, stream, opened_in(own), lazily=False))
        _add_in_place(build, stream.gate, first, own.first)
        for product, out in zip(others, own[1:], strict=False):
            add_by_cublas(build, product, out)
    return Route(plan.CUBLAS, {"norm": plan.NOT_FOLDED})


def _kept(call: Call) -> autograd.Kept:
    streams = zip(STREAMS, call.streams, strict=True)
    arguments = [f"{prefix}_{name}" for prefix, stream in streams for name in op.kept_for_opening(stream, LAYERS)]
    return autograd.Kept(arguments, _in_both(Opened._fields))


def _gradients(restore: autograd.Restore, upstreams: Any, wanted: Set[str]) -> autograd.Gradients:
    call, results = restore()
    leading = results.leading_normalised if call.leading.x is None else call.leading.x
    gradients: dict[str, Tensor | None] = {}
    streams = zip(STREAMS, call.streams, by_stream(results), _with_own_tokens(upstreams, leading.shape[1]), strict=True)
    for prefix, stream, own, upstream in streams:
        names = {name.removeprefix(f"{prefix}_") for name in wanted if name.startswith(prefix)}
        found = op.opening_gradients(stream, opened_in(own), upstream[: len(LAYERS)], upstream.tap, names)
        gradients |= {f"{prefix}_{name}": gradient for name, gradient in found.items()}
    return gradients


def _expected_backward(call: Call, results: Any) -> Any:
    """That of the longer stream."""
    streams = zip(call.streams, _with_own_tokens(results, call.leading.x.shape[1]), strict=True)
    return op.expected_pre_norm_backward(*max(streams, key=lambda pair: pair[0].x.shape[1]))


forward = Operator(
    "joint_norm_linear",
    Call,
    Results,
    shapes=_shapes,
    planner=_plan,
    derivative=autograd.Derivative(
        _kept,
        _gradients,
        op.input_gradient,
        _expected_backward,
        constant_results=_in_both(["statistics"]),
        private_results=_in_both(op.PRIVATE),
    ),
    flops=lambda call: sum([op.flops(stream.x, stream.layers.values()) for stream in call.streams]),
)
