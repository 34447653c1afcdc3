"""Calls of the linear functions with seeded random inputs."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashnorm import reference
from flashnorm.gemm import branches
from flashnorm.gemm.call import Layer
from flashnorm.spec import Norm
from flashnorm.verify.problems import RandomNorm, Tensors, is_differentiable


@dataclasses.dataclass(frozen=True)
class LinearProblem:
    function: str  # "norm_linear", "linear_norm" or "linear_norm_linear"
    rows: int
    depth: int  # x's width
    widths: tuple[int, ...]  # each weight's number of rows
    norm: RandomNorm
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    residual: bool = False
    residual_after_norm: bool = False
    return_prenorm: bool = False
    transposed: bool = False  # the weights' layout

    @property
    def norm_width(self) -> int:
        return self.depth if self.function == "norm_linear" else self.widths[0]

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        """The inputs, and an upstream gradient for each result."""
        generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(seed)

        def normal(shape: tuple[int, ...], mean: float, deviation: float, dtype: torch.dtype = self.dtype) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype).normal_(mean, deviation, generator=generator)

        chained = self.function == "linear_norm_linear"
        tensors = {"x": normal((self.rows, self.depth), 0.25, 1.5)}
        for index, width in enumerate(self.widths):
            depth = self.widths[0] if chained and index else self.depth
            weight = normal((width, depth), 0.0, max(depth, 1) ** -0.5)
            tensors[f"weight{index}"] = weight.T.contiguous().T if self.transposed else weight
            if self.bias:
                tensors[f"bias{index}"] = normal((width,), 0.3, 0.5)
        if self.residual:
            tensors["residual"] = normal((self.rows, self.widths[0]), -0.2, 1.0)
        dtype = torch.float32 if self.norm.fp32 else self.dtype
        if self.norm.weight:
            tensors["norm_weight"] = normal((self.norm_width,), 1 - self.norm.weight_offset, 0.3, dtype)
        if self.norm.bias:
            tensors["norm_bias"] = normal((self.norm_width,), 0.0, 0.3, dtype)
        for index, width in enumerate((*self.widths[chained:], *[self.widths[0]] * self.return_prenorm)):
            tensors[f"out{index}_upstream"] = normal((self.rows, width), 0.0, 1.0)
        return tensors

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        """`library` is flashnorm or its reference."""
        kind, eps, offset = self.norm.kind, self.norm.eps, self.norm.weight_offset
        norm = Norm(kind, tensors.get("norm_weight"), tensors.get("norm_bias"), eps, offset)
        weights, biases = ([tensors.get(f"{name}{i}") for i in range(len(self.widths))] for name in ("weight", "bias"))
        options = {"norm": norm, "residual": tensors.get("residual"), "return_prenorm": self.return_prenorm}
        if self.function == "norm_linear":
            results = library.norm_linear(tensors["x"], weights, biases, norm=norm)
        elif self.function == "linear_norm":
            late = self.residual_after_norm
            results = library.linear_norm(tensors["x"], *weights, *biases, residual_after_norm=late, **options)
        else:
            results = library.linear_norm_linear(tensors["x"], *weights, *biases, **options)
        return results if isinstance(results, tuple) else (results,)

    def run(self, library: Any, tensors: Tensors) -> Tensors:
        """The results and every gradient."""
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if is_differentiable(name)}
        results = {f"out{index}": out for index, out in enumerate(self.call(library, tensors | leaves))}
        upstreams = [tensors[f"{name}_upstream"] for name in results]
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), upstreams)
        detached = {name: out.detach() for name, out in results.items()}
        return detached | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


class BranchesProblem(LinearProblem):
    """What `patch` makes of a BERT layer's linear layers, as "linear_norm_linear" with x as wide as the norm."""

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        x, weights = tensors["x"], [tensors["weight0"], tensors["weight1"]]
        biases = [tensors.get("bias0"), tensors.get("bias1")]
        norm = Norm(self.norm.kind, tensors.get("norm_weight"), tensors.get("norm_bias"))
        if library is reference:
            first = reference.linear_norm(F.linear(x, weights[0]), weights[0], biases[0], norm=norm, residual=x)
            assert isinstance(first, Tensor)
            return (F.linear(F.linear(first, weights[1], biases[1]), weights[1].T) + first,)
        (opened,), residual = branches.open_branch(x, [Layer(weights[0])], None)
        closing, opening = map(Layer, weights, biases)
        hidden, residual = branches.join_branches(opened, closing, residual, norm, opening)
        return (branches.close_branch(hidden, Layer(weights[1].T), residual, None, norm_first=False),)

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        tensors = super().tensors(device, seed)
        return tensors | {"out0_upstream": tensors["x"].flip(0)}
