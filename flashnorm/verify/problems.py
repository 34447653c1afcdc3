"""Calls with seeded random inputs."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from flashnorm.functional.arguments import parameter_shapes
from flashnorm.spec import Norm, Rope

Tensors = dict[str, Tensor]

_TABLE_ROWS = 1000


class Runnable(Protocol):
    def tensors(self, device: str, seed: int = 0) -> Tensors: ...

    def run(self, library: Any, tensors: Tensors) -> Tensors: ...


class RandomNorm(NamedTuple):
    kind: str
    across_heads: bool = False
    weight: bool = False
    bias: bool = False
    shape_with_heads: bool = False  # [H, D] parameters
    fp32: bool = False
    eps: float = 1e-5
    weight_offset: float = 0.0


class RandomRope(NamedTuple):
    channels: int | None = None  # that turn; by default all
    interleaved: bool = False
    before_norm: bool = False
    batched: bool = False  # [B, S, R/2] tables, for a dense batch
    fp32: bool = True
    picked: bool = False  # by positions, from a longer table
    per_channel: bool = False  # with another angle for each of a pair


class RandomBias(NamedTuple):
    axes: str = "hqk"  # of "bhqk", those along which it varies
    dtype: torch.dtype | None = None  # by default the activations'. A bool one is a mask.
    hidden: float = 0.0  # the share of its entries that hide their key
    block: int = 1  # those come in squares of this size


def under_autocast(x: Tensor, dtype: torch.dtype, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """On x's device. Unless `enabled`, the caller's autocast stays as it is."""
    device = "cuda" if x.device.type == "cuda" else "cpu"
    return torch.autocast(device, dtype) if enabled and dtype != torch.float32 else contextlib.nullcontext()


def is_differentiable(name: str) -> bool:
    return not name.endswith(
        ("upstream", "_cos", "_sin", "_positions", "target", "attn_mask", "alibi_slopes", "frozen")
    )


@dataclasses.dataclass(frozen=True)
class Problem:
    """A dense batch if `queries` and `keys` are ints, and a packed one if they list each sequence's length."""

    heads: int
    head_dim: int
    queries: int | tuple[int, ...]
    keys: int | tuple[int, ...]
    batch: int = 2  # if dense
    tail: int = 0  # packed rows past the last sequence
    group: int = 1
    dtype: torch.dtype = torch.bfloat16
    norms: Mapping[str, RandomNorm] = dataclasses.field(default_factory=dict)  # "q", "k", "v" or "out"
    ropes: Mapping[str, RandomRope] = dataclasses.field(default_factory=dict)  # "q" or "k"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    value_dim: int | None = None  # if it is not `head_dim`
    sinks: bool = False
    unused: tuple[int | None, int | None] = (None, None)  # rows at the end of each packed sequence, on either side
    autocast: bool = False  # then all inputs are fp32, and `dtype` is the products'
    bias: RandomBias | None = None
    alibi: str = ""  # the axes of its slopes: "h" or "bh"

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.head_dim, self.value_dim or self.head_dim

    def _rows(self, lengths: int | tuple[int, ...]) -> tuple[int, ...]:
        return (self.batch, lengths) if isinstance(lengths, int) else (sum(lengths) + self.tail,)

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        """q, k, v, the norms' parameters, the rotations' tables, and the upstream gradient."""
        generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(seed)

        def normal(shape: tuple[int, ...], mean: float, deviation: float, dtype: torch.dtype = self.dtype) -> Tensor:
            values = mean + deviation * torch.randn(shape, generator=generator, device=device)
            return values if self.autocast else values.to(dtype)

        key_heads = self.heads // self.group
        queries, keys, value_dim = self._rows(self.queries), self._rows(self.keys), self.head_sizes[1]
        # Scores of order 1 keep softmax soft, and the activations off their straight stretches.
        key_size = min(1.0, 1 / (abs(self.options.get("softmax_scale") or 1e-9) * self.head_dim**0.5))
        tensors = {
            "q": normal((*queries, self.heads, self.head_dim), 0.25, 1.5),
            "k": normal((*keys, key_heads, self.head_dim), 0.1 * key_size, key_size),
            "v": normal((*keys, key_heads, value_dim), -0.1, 0.7),
            "upstream": normal((*queries, self.heads, value_dim), 0.0, 1.0),
        }
        for place, norm in self.norms.items():
            heads = key_heads if place in ("k", "v") else self.heads
            shape = parameter_shapes(heads, self.head_sizes[place in ("v", "out")], norm.across_heads)[
                norm.shape_with_heads
            ]
            dtype = torch.float32 if norm.fp32 else self.dtype
            if norm.weight:
                tensors[f"{place}_weight"] = normal(shape, 1 - norm.weight_offset, 0.3, dtype)
            if norm.bias:
                tensors[f"{place}_bias"] = normal(shape, 0.0, 0.3, dtype)
        for place, rope in self.ropes.items():
            rows = tensors[place].shape[0 if rope.batched else -3 : -2]
            if rope.picked:
                tensors[f"{place}_positions"] = torch.randint(_TABLE_ROWS, rows, generator=generator, device=device)
                rows = torch.Size([_TABLE_ROWS])
            angles = normal(
                (*rows, (rope.channels or self.head_dim) // (2 - rope.per_channel)), 0.0, 2.0, torch.float32
            )
            for name, table in (("cos", angles.cos()), ("sin", angles.sin())):
                tensors[f"{place}_{name}"] = table.to(torch.float32 if rope.fp32 else self.dtype)
        if self.sinks:
            tensors["sinks"] = normal((self.heads,), 2.0, 2.0, torch.float32)
        if self.options.get("return_lse"):
            tensors["lse_upstream"] = normal((*queries[:-1], self.heads, queries[-1]), 0.0, 1.0, torch.float32)
        return tensors | self._biases(generator, device)

    def _biases(self, generator: torch.Generator, device: str) -> Tensors:
        longest = [x if isinstance(x, int) else max(x, default=0) for x in (self.queries, self.keys)]
        batch, tensors = self.batch if isinstance(self.queries, int) else len(self.queries), {}
        sizes = dict(zip("bhqk", (batch, self.heads, *longest), strict=True))
        if self.alibi:
            shape = [sizes[axis] for axis in self.alibi]
            tensors["alibi_slopes"] = 0.1 * torch.rand(shape, generator=generator, device=device)
        if (bias := self.bias) is not None:
            shape = [size if axis in bias.axes else 1 for axis, size in sizes.items()]
            rows, columns = [torch.arange(size, device=device) // bias.block for size in shape[2:]]
            shown = torch.rand(shape, generator=generator, device=device)[:, :, rows][..., columns] >= bias.hidden
            values = torch.randn(shape, generator=generator, device=device).masked_fill(~shown, -torch.inf)
            dtype = bias.dtype or (torch.float32 if self.autocast else self.dtype)
            tensors |= {"attn_mask": shown} if dtype == torch.bool else {"attn_bias": values.to(dtype)}
        return tensors

    def packing(self, device: torch.device | str) -> tuple[Any, ...]:
        """The packed function's four extra arguments; none for a dense batch."""
        if isinstance(self.queries, int) or isinstance(self.keys, int):
            return ()
        sides = (self.queries, self.keys)
        boundaries = [
            torch.tensor([0, *itertools.accumulate(side)], dtype=torch.int32, device=device) for side in sides
        ]
        return (*boundaries, *(max(side, default=0) for side in sides))

    def steps(self, tensors: Tensors) -> dict[str, Any]:
        """The norms and rotations, as keyword arguments."""
        steps: dict[str, Any] = {}
        for place, norm in self.norms.items():
            parameters = tensors.get(f"{place}_weight"), tensors.get(f"{place}_bias")
            steps[f"{place}_norm"] = Norm(norm.kind, *parameters, norm.eps, norm.weight_offset, norm.across_heads)
        for place, rope in self.ropes.items():
            tables = tensors[f"{place}_cos"], tensors[f"{place}_sin"]
            steps[f"{place}_rope"] = Rope(
                *tables, rope.interleaved, rope.before_norm, tensors.get(f"{place}_positions"), rope.per_channel
            )
        return steps

    def keywords(self, tensors: Tensors) -> dict[str, Any]:
        names = {"sinks": "learnable_sink", "attn_mask": "attn_bias"} | {x: x for x in ("attn_bias", "alibi_slopes")}
        given = {keyword: tensors[name] for name, keyword in names.items() if name in tensors}
        keywords = self.steps(tensors) | dict(self.options) | given
        for side, lengths, unused in zip("qk", (self.queries, self.keys), self.unused, strict=True):
            if unused is not None and isinstance(lengths, tuple):
                used = [max(length - unused, 0) for length in lengths]
                keywords[f"seqused_{side}"] = torch.tensor(used, dtype=torch.int32, device=tensors["q"].device)
        return keywords

    def call(self, library: Any, tensors: Tensors, packing: tuple[Any, ...] | None = None) -> Any:
        """`library` is flashnorm or its reference."""
        packing = self.packing(tensors["q"].device) if packing is None else packing
        function = library.flashnorm_attn_varlen_func if packing else library.flashnorm_attn_func
        with under_autocast(tensors["q"], self.dtype, self.autocast):
            return function(tensors["q"], tensors["k"], tensors["v"], *packing, **self.keywords(tensors))

    def run(self, library: Any, tensors: Tensors, packing: tuple[Any, ...] | None = None) -> Tensors:
        """The output and every gradient."""
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if is_differentiable(name)}
        found = self.call(library, tensors | leaves, packing)
        results = dict(zip(("out", "lse"), found, strict=True)) if isinstance(found, tuple) else {"out": found}
        upstreams = [tensors[name] for name in ("upstream", "lse_upstream")[: len(results)]]
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), upstreams)
        detached = {name: x.detach() for name, x in results.items()}
        return detached | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


class NormRopeProblem(Problem):
    """`norm_rope` on q alone. Packed queries give it three dimensions."""

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        return {name: x for name, x in super().tensors(device, seed).items() if name not in ("k", "v")}

    def call(self, library: Any, tensors: Tensors, packing: tuple[Any, ...] | None = None) -> Tensor:
        steps = self.steps(tensors)
        out: Tensor = library.norm_rope(tensors["q"], steps.get("q_norm"), steps.get("q_rope"))
        return out


class Forward(NamedTuple):
    """A problem without its gradients."""

    problem: Any

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        tensors: Tensors = self.problem.tensors(device, seed)
        return tensors

    def run(self, library: Any, tensors: Tensors) -> Tensors:
        with torch.no_grad():
            found = self.problem.call(library, tensors)
        return {f"out{i}": x for i, x in enumerate(found if isinstance(found, tuple) else (found,))}


def qk_norm(heads: int, queries: int | tuple[int, ...], keys: int | tuple[int, ...], **rest: Any) -> Problem:
    """A weighted RMSNorm on each head of q and k, then RoPE."""
    norms, ropes = dict.fromkeys("qk", RandomNorm("rms", weight=True)), dict.fromkeys("qk", RandomRope())
    return Problem(heads, rest.pop("head_dim", 128), queries, keys, norms=norms, ropes=ropes, **rest)


def pffn(
    heads: int, queries: int | tuple[int, ...], keys: int | tuple[int, ...], *, affine: bool, **rest: Any
) -> Problem:
    norms = {"q": RandomNorm("layer", True, affine, affine), "out": RandomNorm("rms", True, affine)}
    options = {"activation": "gelu_tanh", "softmax_scale": 1.0, "inner_residual": True, "outer_residual": True}
    return Problem(heads, rest.pop("head_dim", 128), queries, keys, norms=norms, options=options, **rest)


def everywhere(norm: RandomNorm) -> dict[str, RandomNorm]:
    return dict.fromkeys(("q", "k", "v", "out"), norm)
