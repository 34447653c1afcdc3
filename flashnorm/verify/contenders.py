"""What `compare` runs in place of our functions: a peer's attention or cuBLAS, bare or with compiled norms."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashnorm import reference, torch_private
from flashnorm.functional.attention import composed, linear_memory
from flashnorm.fusion import calls
from flashnorm.reference import Attended
from flashnorm.runtime.backend import HALF_DTYPES, backend, product_dtype, substitute, without_autocast
from flashnorm.spec import AttentionOptions, KVCache, Norm, Packing, Rope, TokenResults, sides_of
from flashnorm.verify.invocation import Invocation
from flashnorm.verify.problems import Tensors

OURS = "fused: flashnorm"
_MOST_GRAPHS = 256  # beyond its limit torch.compile runs a function eagerly, which would make a weak peer


def _flash_attn(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    """For GDPA, which it lacks, softmax over the same shapes."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func  # noqa: PLC0415

    if options.dropout_p > 0 or options.is_biased or options.top_left:
        raise NotImplementedError("it has no dropout and no bias, and aligns masks only to the bottom right")
    (left, right), sinks = options.window(), options.learnable_sink
    keywords = {
        "softmax_scale": options.softmax_scale if options.activation == "softmax" else None,
        "causal": right == 0,
        "window_size": (left, None if right == 0 else right),
        "softcap": float(options.softcap),
        "learnable_sink": None if sinks is None else sinks.to(q.dtype),
        "deterministic": bool(options.deterministic),
        "return_lse": bool(options.return_lse),
        "num_splits": 0,  # as many as it thinks best
    }
    if packing is None:
        out, lse = flash_attn_func(q, k, v, **keywords)
    else:
        out, lse = flash_attn_varlen_func(q, k, v, **packing._asdict(), **keywords)
    return out, lse if options.return_lse else None


def _sdpa(
    kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None
) -> Attended:
    left, right = options.window()
    causal = right == 0 and q.shape[1] == k.shape[1]
    is_masked = left is not None or not (right is None or causal or q.shape[1] == 1)
    has_more = options.softcap > 0 or options.learnable_sink is not None or options.return_lse or options.deterministic
    if packing is not None or is_masked or has_more or options.is_biased or options.activation != "softmax":
        raise NotImplementedError("through PyTorch it takes only dense softmax attention, causal or not")
    with sdpa_kernel(kernel):
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=options.dropout_p,
            is_causal=causal,
            scale=options.softmax_scale,
            enable_gqa=q.shape[2] != k.shape[2],
        )
    return out.transpose(1, 2), None


def _pytorch(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    if q.is_cuda and q.dtype in HALF_DTYPES and options.is_biased:
        return composed.fastest_core(q, k, v, options, packing)
    if q.is_cuda and q.dtype in HALF_DTYPES:
        return linear_memory.core(q, k, v, options, packing, may_use_flash=True)
    return composed.reference_core(q, k, v, options, packing)


def _flex_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    from torch.nn.attention.flex_attention import flex_attention  # noqa: PLC0415

    bias = options.attn_bias
    has_more = options.dropout_p > 0 or options.softcap > 0 or options.return_lse or options.window() != (None, None)
    has_tensors = packing is not None or options.learnable_sink is not None or options.alibi_slopes is not None
    if bias is None or not bias.is_floating_point() or has_more or has_tensors or options.activation != "softmax":
        raise NotImplementedError("here it takes only dense softmax attention with a bias, and no dropout or window")
    table = bias.squeeze()  # so that its gradient is no larger than the bias
    axes = [axis for axis in range(-bias.dim(), 0) if bias.shape[axis] != 1]
    out = _compiled(flex_attention, "max-autotune-no-cudagraphs")(
        *[x.transpose(1, 2) for x in (q, k, v)],
        score_mod=lambda score, *index: score + table[tuple([index[axis] for axis in axes])],
        scale=options.softmax_scale,
        enable_gqa=q.shape[2] != k.shape[2],
    )
    return out.transpose(1, 2), None


def _inductor(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    """It holds all scores."""
    results: Attended = _compiled(reference.plain_core)(q, k, v, options, packing)
    return results


def _own(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    steps = dict.fromkeys(("q_norm", "k_norm", "v_norm", "out_norm", "q_rope", "k_rope"))
    found = calls.attend(q, k, v, options._replace(**steps, inner_residual=False, outer_residual=False), packing)  # type: ignore[arg-type]
    return found if options.return_lse else (found, None)


def _nothing(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Attended:
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    return out, out[..., 0].transpose(-1, -2).float() if options.return_lse else None


# cuBLAS is for a call with no attention.
CORES: dict[str, reference.Core] = {
    "flash-attn": _flash_attn,
    "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "efficient attention": functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "PyTorch": _pytorch,
    "FlexAttention": _flex_attention,
    "Inductor": _inductor,
    "cuBLAS": _pytorch,
    "flashnorm": _own,
    "nothing": _nothing,
}


def _prepared(steps: list[tuple[Tensor, Norm | None, Rope | None]], dtype: torch.dtype | None = None) -> list[Tensor]:
    return [reference.norm_rope(*step).to(dtype=dtype) for step in steps]


def _finished(
    x: Tensor,
    before: Tensor | None,
    norm: Norm | None,
    after: Tensor | None,
    gate: Tensor | None = None,
    rate: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The result, and the norm's input."""
    x = reference.plus_residual(reference.dropout(x, rate) if after is None else x, before, gate)
    normalised = reference.normalise(x, norm)
    return normalised if after is None else reference.dropout(normalised, rate) + after, x


def _result_alone(*given: Any) -> Tensor:
    return _finished(*given)[0]


class _InPlaceOfPass(torch.autograd.Function):
    """For a bare peer. It moves no memory, but keeps every product in the backward."""

    @staticmethod
    def forward(ctx: Any, loss_shape: tuple[int, ...] | None, *products: Tensor) -> Tensor:
        ctx.count, ctx.logits = len(products), None if loss_shape is None else products[0].detach()
        first = products[0]
        return first.view_as(first) if loss_shape is None else first.new_zeros(loss_shape, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[upstream if ctx.logits is None else ctx.logits] * ctx.count


@functools.cache
def _compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    limits = torch_private.dynamo.config.patch(recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS)
    return limits(torch.compile(function, dynamic=False, fullgraph=True, mode=mode))  # type: ignore[no-any-return]


def _passes(function: Callable[..., Any], like: Tensor) -> Callable[..., Any]:
    return _compiled(function) if like.is_cuda else function


class Peer:
    """It has the reference's functions. If it is `bare`, they leave out all but the products and attention."""

    def __init__(self, core: reference.Core, bare: bool) -> None:
        self.core, self.bare = core, bare
        self.activations: set[str] = set()  # of the attention calls so far
        self.has_bias = self.gathers_cache = False  # in one of them
        self.masks_unowned_rows = False  # which peers leave unwritten. That is for comparing values, and is not timed.

    def attention(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, packing: Packing | None) -> Any:
        self.activations.add(options.activation)
        self.has_bias |= options.is_biased
        queries, keys = sides_of(packing if self.masks_unowned_rows else None)
        inputs = [q := reference.owned_rows(q, *queries), *(reference.owned_rows(x, *keys) for x in (k, v))]
        norms, ropes = (options.q_norm, options.k_norm, options.v_norm), (options.q_rope, options.k_rope, None)
        dtype = product_dtype(q)
        if places := [i for i in range(3) if not self.bare and (norms[i] or ropes[i])]:
            steps = [(inputs[i], norms[i], ropes[i]) for i in places]
            for place, x in zip(
                places, _passes(_prepared, q)(steps, None if options.inner_residual else dtype), strict=True
            ):
                inputs[place] = x
        with without_autocast(q):
            out, lse = self.core(inputs[0].to(dtype), inputs[1].to(dtype), inputs[2].to(dtype), options, packing)
        out = reference.owned_rows(out, *queries)
        if not self.bare and (options.out_norm or options.inner_residual or options.outer_residual):
            before, after = inputs[0] if options.inner_residual else None, q if options.outer_residual else None
            out = reference.owned_rows(_passes(_result_alone, q)(out, before, options.out_norm, after), *queries)
        if lse is not None and queries[0] is not None:
            lse = lse.masked_fill(~reference.is_owned(len(q), queries[0], queries[1]), -torch.inf)
        return out if lse is None else (out, lse)

    def cached_attention(self, q: Tensor, k: Any, v: Any, cache: KVCache, options: AttentionOptions) -> Any:
        """A bare peer still appends."""
        if self.bare:
            options = options._replace(q_norm=None, k_norm=None, v_norm=None, q_rope=None, k_rope=None)
        self.gathers_cache |= cache.page_table is not None or cache.entries is not None
        pack = _passes(reference.append_and_pack, q)
        return reference.cached_attention(q, k, v, cache, options, pack, self.attention)

    def norm_rope(self, x: Tensor, norm: Norm | None, rope: Rope | None = None) -> Tensor:
        return x if self.bare else _passes(_prepared, x)([(x, norm, rope)])[0]

    normalise = norm_rope

    def norm_linear(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm) -> Any:
        normalised = self.normalise(x, norm)
        return [F.linear(normalised, weight, bias) for weight, bias in zip(weights, biases, strict=True)]

    def linear_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm,
        residual: Tensor | None,
        residual_after_norm: bool,
        return_prenorm: bool,
        residual_gate: Tensor | None,
        dropout_p: float,
    ) -> Any:
        h = F.linear(x, weight, bias)
        if self.bare:
            return (h, h) if return_prenorm else h
        before, after = (None, residual) if residual_after_norm else (residual, None)
        return _passes(_finished if return_prenorm else _result_alone, x)(
            h, before, norm, after, residual_gate, dropout_p
        )

    def norm_mlp(self, x: Tensor, up_weight: Tensor, down_weight: Tensor, **given: Any) -> Any:
        if not self.bare:
            return _passes(reference.norm_mlp, x)(x, up_weight, down_weight, **given)
        layers = (up_weight, given["up_bias"]), (given.get("gate_weight"), given.get("gate_bias"))
        products = [F.linear(x, weight, bias) for weight, bias in layers if weight is not None]
        return F.linear(_InPlaceOfPass.apply(None, *products), down_weight, given["down_bias"])  # type: ignore[no-untyped-call]

    def norm_linear_cross_entropy(self, x: Tensor, weight: Tensor, target: Tensor, **given: Any) -> Any:
        if not self.bare:
            return _passes(reference.norm_linear_cross_entropy, x)(x, weight, target, **given)
        shape = tuple(target.shape) if given["reduction"] == "none" else ()
        return _InPlaceOfPass.apply(shape, F.linear(x, weight, given["bias"]))  # type: ignore[no-untyped-call]

    def norm_linear_logprobs(self, x: Tensor, weight: Tensor, target: Tensor, **given: Any) -> TokenResults:
        if not self.bare:
            return _passes(reference.norm_linear_logprobs, x)(x, weight, target, **given)  # type: ignore[no-any-return]
        first, *others = sorted(given["outputs"], key=TokenResults._fields.index)
        results = {name: target.new_zeros(target.shape, dtype=torch.float32) for name in others}
        results[first] = self.norm_linear_cross_entropy(x, weight, target, **given)
        return TokenResults(**{name: y.bool() if name == "is_top1" else y for name, y in results.items()})


class Contenders:
    """Runs a call in any of them. They are named "role: implementation", as in "unfused: cuDNN" or "bare: cuDNN"."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self._peers = invocation, dict[str, Peer]()

    def peer(self, name: str) -> Peer:
        role, implementation = name.split(": ")
        if name not in self._peers:
            self._peers[name] = Peer(CORES[implementation], bare=role.endswith("bare"))
        return self._peers[name]

    @contextlib.contextmanager
    def _running(self, name: str) -> Iterator[None]:
        torch.clear_autocast_cache()  # a peer rounds its weights once in each step, and not once for all steps
        if name == OURS:
            yield
        else:
            with backend("reference"), substitute.set_to(self.peer(name)):
                yield

    def forward(self, name: str) -> Tensors:
        with self._running(name):
            return self.invocation.forward()

    def train(self, name: str) -> Tensors:
        with self._running(name):
            return self.invocation.train()

    def has_attention(self) -> bool:
        self.forward(name := "bare: nothing")
        return bool(self.peer(name).activations)

    def values(self, name: str) -> Tensors:
        """Of a peer's training step."""
        self.peer(name).masks_unowned_rows = True
        try:
            return self.train(name)
        finally:
            self.peer(name).masks_unowned_rows = False
