"""Calls of the linear functions with seeded random inputs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.fusion import chains, nodes
from flashnorm.gemm.call import Layer
from flashnorm.spec import Fp8, Norm
from flashnorm.verify.problems import RandomNorm, Tensors, is_differentiable, under_autocast


class Sampler:
    def __init__(self, device: str, seed: int, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(seed)

    def normal(self, shape: tuple[int, ...], mean: float, deviation: float, dtype: torch.dtype | None = None) -> Tensor:
        empty = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        return empty.normal_(mean, deviation, generator=self.generator)

    def layer(self, name: str, width: int, depth: int, bias: bool, transposed: bool = False) -> Tensors:
        """`name` has {} for "weight" or "bias"."""
        weight = self.normal((width, depth), 0.0, max(depth, 1) ** -0.5)
        tensors = {name.format("weight"): weight.T.contiguous().T if transposed else weight}
        return tensors | ({name.format("bias"): self.normal((width,), 0.3, 0.5)} if bias else {})

    def norm(self, norm: RandomNorm | None, width: int, name: str = "norm") -> Tensors:
        tensors, dtype = {}, torch.float32 if norm and norm.fp32 else None
        if norm and norm.weight:
            tensors[f"{name}_weight"] = self.normal((width,), 1 - norm.weight_offset, 0.3, dtype)
        if norm and norm.bias:
            tensors[f"{name}_bias"] = self.normal((width,), 0.0, 0.3, dtype)
        return tensors


def norm_from(norm: RandomNorm | None, tensors: Tensors, name: str = "norm") -> Any:
    """A Norm, or None."""
    parameters = tensors.get(f"{name}_weight"), tensors.get(f"{name}_bias")
    return None if norm is None else Norm(norm.kind, *parameters, norm.eps, norm.weight_offset)


def run_chain(library: Any, fusions: list[Any], outputs: list[Any]) -> list[Tensor]:
    """As a patched layer does, or for the reference by PyTorch."""
    return chains.run_plain(fusions, outputs) if library is reference else chains.run(fusions, outputs)[0]


def branch_start(x: Any, norm: Norm | None, layers: list[Layer], prefix: str = "%") -> nodes.BranchStart:
    """Its results are named by the prefix, "out" and their number."""
    before = None if norm is None else nodes.Norm(f"{prefix}input", x, norm)
    source = x if before is None else before.result
    return nodes.BranchStart(before, tuple([nodes.Linear(f"{prefix}out{i}", source, y) for i, y in enumerate(layers)]))


class CallProblem:
    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def run(self, library: Any, tensors: Tensors) -> Tensors:
        """The results and every gradient."""
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if is_differentiable(name)}
        results = {f"out{index}": out for index, out in enumerate(self.call(library, tensors | leaves))}
        upstreams = [tensors[f"{name}_upstream"] for name in results]
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), upstreams)
        detached = {name: out.detach() for name, out in results.items()}
        return detached | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


@dataclasses.dataclass(frozen=True)
class LinearProblem(CallProblem):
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
    autocast: bool = False  # then all inputs are fp32, and `dtype` is the products'
    dropout: float = 0.0
    fp8: Fp8 = False

    @property
    def norm_width(self) -> int:
        return self.depth if self.function == "norm_linear" else self.widths[0]

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        """The inputs, and an upstream gradient for each result."""
        sampler, chained = (
            Sampler(device, seed, torch.float32 if self.autocast else self.dtype),
            self.function == "linear_norm_linear",
        )
        normal, tensors = sampler.normal, {"x": sampler.normal((self.rows, self.depth), 0.25, 1.5)}
        for index, width in enumerate(self.widths):
            depth = self.widths[0] if chained and index else self.depth
            tensors |= sampler.layer(f"{{}}{index}", width, depth, self.bias, self.transposed)
        if self.residual:
            tensors["residual"] = normal((self.rows, self.widths[0]), -0.2, 1.0)
        tensors |= sampler.norm(self.norm, self.norm_width)
        for index, width in enumerate((*self.widths[chained:], *[self.widths[0]] * self.return_prenorm)):
            tensors[f"out{index}_upstream"] = normal((self.rows, width), 0.0, 1.0)
        return tensors

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        """`library` is flashnorm or its reference."""
        with under_autocast(tensors["x"], self.dtype, self.autocast):
            return self.results(library, tensors)

    def results(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        norm = norm_from(self.norm, tensors)
        weights, biases = ([tensors.get(f"{name}{i}") for i in range(len(self.widths))] for name in ("weight", "bias"))
        options: dict[str, Any] = {
            "norm": norm,
            "residual": tensors.get("residual"),
            "return_prenorm": self.return_prenorm,
        }
        options |= {"dropout_p": self.dropout, "fp8": self.fp8}
        if self.function == "norm_linear":
            results = library.norm_linear(tensors["x"], weights, biases, norm=norm, fp8=self.fp8)
        elif self.function == "linear_norm":
            late = self.residual_after_norm
            results = library.linear_norm(tensors["x"], *weights, *biases, residual_after_norm=late, **options)
        else:
            results = library.linear_norm_linear(tensors["x"], *weights, *biases, **options)
        return results if isinstance(results, tuple) else (results,)


class BranchesProblem(LinearProblem):
    """What `patch` makes of a BERT layer's linear layers, as "linear_norm_linear" with x as wide as the norm."""

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        x, weights = tensors["x"], [tensors["weight0"], tensors["weight1"]]
        biases = [tensors.get("bias0"), tensors.get("bias1")]
        norm = Norm(self.norm.kind, tensors.get("norm_weight"), tensors.get("norm_bias"))
        opened, residual = run_chain(library, [branch_start(x, None, [Layer(weights[0])])], ["%out0", x])
        end = nodes.branch_end("%", opened, Layer(weights[0], biases[0]), residual, norm=norm)
        start = branch_start("%normalised", None, [Layer(weights[1], biases[1])])
        hidden, residual = run_chain(library, [end, start], ["%out0", "%normalised"])
        return (*run_chain(library, [nodes.branch_end("%", hidden, Layer(weights[1].T), residual)], ["%sum"]),)

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        tensors = super().tensors(device, seed)
        return tensors | {"out0_upstream": tensors["x"].flip(0)}
