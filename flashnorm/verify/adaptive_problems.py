"""Calls with an adaptive norm, with seeded random inputs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flashnorm.spec import Rope
from flashnorm.verify.linear_problems import CallProblem, Sampler, norm_from
from flashnorm.verify.problems import RandomNorm, Tensors

_HEAD_DIM = 8  # for norm_rope


@dataclasses.dataclass(frozen=True)
class AdaptiveProblem(CallProblem):
    """x is [samples, tokens, width]. Some scales are exactly -1, and some gates exactly 0."""

    function: str
    samples: int
    tokens: int
    width: int
    inner: int  # of a layer's other side
    norm: RandomNorm
    dtype: torch.dtype = torch.bfloat16
    per_token: bool = False
    tables: tuple[str, ...] = ("scale", "shift", "residual_gate")  # as far as the function takes them
    autocast: bool = False  # with an fp32 stream and fp32 parameters

    @property
    def rows(self) -> int:
        return self.samples * self.tokens

    @property
    def has_residual(self) -> bool:
        return self.function in ("linear_norm", "linear_norm_linear", "norm_mlp")

    def _weights(self) -> dict[str, tuple[int, int]]:
        opening, closing = (self.inner, self.width), (self.width, self.inner)
        shapes = {"norm_linear": [opening], "linear_norm": [closing], "linear_norm_linear": [closing, opening]}
        return {f"{{}}{i}": x for i, x in enumerate((shapes | {"norm_mlp": [opening, closing]}).get(self.function, []))}

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        sampler = Sampler(device, seed, torch.float32 if self.autocast else self.dtype)
        rows, closes = (self.samples, self.tokens), self.function.startswith("linear")
        tensors = {"x": sampler.normal((*rows, self.inner if closes else self.width), 0.25, 1.5)}
        tensors |= {"residual": sampler.normal((*rows, self.width), -0.2, 1.0)} if closes else {}
        for name, shape in self._weights().items():
            tensors |= sampler.layer(name, *shape, bias=True)
        for name in self.tables:
            if name != "residual_gate" or self.has_residual:
                sizes = self.samples, self.tokens if self.per_token else 1, self.width
                tensors[name] = sampler.normal(sizes, 0.0, 0.5, torch.float32 if self.norm.fp32 else self.dtype)
                tensors[name][..., ::7] = -1 if name == "scale" else 0
        is_inner = self.function in ("norm_linear", "linear_norm_linear")
        out = sampler.normal(
            (*rows, self.inner if is_inner else self.width), 0.0, 1.0, self.dtype if is_inner else None
        )
        prenorm = {"out1_upstream": sampler.normal((*rows, self.width), 0.0, 1.0)} if closes else {}
        return tensors | sampler.norm(self.norm, self.width) | {"out0_upstream": out} | prenorm

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        x, weights, biases = (
            tensors["x"],
            *[[tensors[f"{x}{i}"] for i in range(len(self._weights()))] for x in ("weight", "bias")],
        )
        norm = norm_from(self.norm, tensors)
        norm = norm.with_tensors(norm.weight, norm.bias, tensors.get("scale"), tensors.get("shift"))
        gate, device = tensors.get("residual_gate"), "cuda" if x.device.type == "cuda" else "cpu"
        with torch.autocast(device, self.dtype, enabled=self.autocast):
            if self.function == "norm_rope":
                angles = (
                    torch.arange(self.tokens * _HEAD_DIM // 2, device=x.device)
                    .view(self.tokens, _HEAD_DIM // 2)
                    .float()
                )
                heads, rope = x.unflatten(-1, (-1, _HEAD_DIM)), Rope(angles.cos(), angles.sin())
                found = library.norm_rope(heads, dataclasses.replace(norm, across_heads=True), rope)
                found = found.flatten(-2) if isinstance(found, Tensor) else found
            elif self.function == "norm_linear":
                found = library.norm_linear(x, *weights, *biases, norm=norm)
            elif self.function == "norm_mlp":
                options: dict[str, Any] = {
                    "up_bias": biases[0],
                    "down_bias": biases[1],
                    "residual": x,
                    "residual_gate": gate,
                }
                found = library.norm_mlp(x, *weights, norm=norm, activation="gelu_tanh", **options)
            else:
                options = {"residual": tensors["residual"], "residual_gate": gate, "return_prenorm": True}
                found = getattr(library, self.function)(x, *weights, *biases, norm=norm, **options)
        return found if isinstance(found, tuple) else (found,)
