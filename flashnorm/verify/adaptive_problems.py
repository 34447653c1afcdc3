"""Calls with an adaptive norm, with seeded random inputs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flashnorm.fusion import nodes
from flashnorm.gemm.call import Layer
from flashnorm.spec import Fp8, Norm, Rope
from flashnorm.verify.linear_problems import CallProblem, Sampler, branch_start, norm_from, run_chain
from flashnorm.verify.problems import RandomNorm, Tensors, under_autocast

_HEAD_DIM = 8  # for norm_rope
_STREAMS = ("text", "image")


def _table(sampler: Sampler, name: str, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    table = sampler.normal(sizes, 0.0, 0.5, dtype)
    table[..., ::7] = -1 if name == "scale" else 0
    return table


def _adaptive(norm: RandomNorm, tensors: Tensors, scale: Tensor | None, shift: Tensor | None) -> Norm:
    plain: Norm = norm_from(norm, tensors)
    return plain.with_tensors(plain.weight, plain.bias, scale, shift)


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
    fp8: Fp8 = False  # for the functions that start with a norm

    @property
    def rows(self) -> int:
        return self.samples * self.tokens

    @property
    def has_residual(self) -> bool:
        return self.function in ("linear_norm", "linear_norm_linear", "norm_mlp")

    def _weights(self) -> dict[str, tuple[int, int]]:
        up_shape, down_shape = (self.inner, self.width), (self.width, self.inner)
        shapes = {"norm_linear": [up_shape], "linear_norm": [down_shape], "linear_norm_linear": [down_shape, up_shape]}
        return {
            f"{{}}{i}": x for i, x in enumerate((shapes | {"norm_mlp": [up_shape, down_shape]}).get(self.function, []))
        }

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        sampler = Sampler(device, seed, torch.float32 if self.autocast else self.dtype)
        rows, is_post_norm = (self.samples, self.tokens), self.function.startswith("linear")
        tensors = {"x": sampler.normal((*rows, self.inner if is_post_norm else self.width), 0.25, 1.5)}
        tensors |= {"residual": sampler.normal((*rows, self.width), -0.2, 1.0)} if is_post_norm else {}
        for name, shape in self._weights().items():
            tensors |= sampler.layer(name, *shape, bias=True)
        for name in self.tables:
            if name != "residual_gate" or self.has_residual:
                sizes = self.samples, self.tokens if self.per_token else 1, self.width
                tensors[name] = _table(sampler, name, sizes, torch.float32 if self.norm.fp32 else self.dtype)
        is_inner = self.function in ("norm_linear", "linear_norm_linear")
        out = sampler.normal(
            (*rows, self.inner if is_inner else self.width), 0.0, 1.0, self.dtype if is_inner else None
        )
        prenorm = {"out1_upstream": sampler.normal((*rows, self.width), 0.0, 1.0)} if is_post_norm else {}
        return tensors | sampler.norm(self.norm, self.width) | {"out0_upstream": out} | prenorm

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        x, weights, biases = (
            tensors["x"],
            *[[tensors[f"{x}{i}"] for i in range(len(self._weights()))] for x in ("weight", "bias")],
        )
        norm = _adaptive(self.norm, tensors, tensors.get("scale"), tensors.get("shift"))
        gate = tensors.get("residual_gate")
        with under_autocast(x, self.dtype, self.autocast):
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
                found = library.norm_linear(x, *weights, *biases, norm=norm, fp8=self.fp8)
            elif self.function == "norm_mlp":
                options: dict[str, Any] = {
                    "fp8": self.fp8,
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


@dataclasses.dataclass(frozen=True)
class JointProblem(CallProblem):
    """What the compiler backend makes of a block over text and an image, with a product in attention's place.

    The image's stream goes on through a gated sum and an MLP.
    """

    samples: int
    tokens: tuple[int, int]  # of each stream
    width: int
    inner: int  # of attention and of the hidden layer
    norm: RandomNorm
    dtype: torch.dtype = torch.bfloat16
    per_token: bool = False
    autocast: bool = False  # with fp32 streams and fp32 parameters

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        sampler = Sampler(device, seed, torch.float32 if self.autocast else self.dtype)
        tensors, (words, patches) = sampler.norm(self.norm, self.width), self.tokens
        for stream, tokens in zip(_STREAMS, self.tokens, strict=True):
            tensors[stream] = sampler.normal((self.samples, tokens, self.width), 0.25, 1.5)
            for name in ("scale", "shift", "gate")[: 2 + (stream == "image")]:
                sizes = self.samples, tokens if self.per_token else 1, self.width
                tensors[f"{stream}_{name}"] = _table(sampler, name, sizes, self.dtype)
        for name in ("text_v", "image_v", "image_q", "up"):
            tensors |= sampler.layer(f"{name}_{{}}", self.inner, self.width, bias=True)
        for name in ("o", "down"):
            tensors |= sampler.layer(f"{name}_{{}}", self.width, self.inner, bias=True)
        return tensors | {
            "out0_upstream": sampler.normal((self.samples, words + patches, self.inner), 0.0, 1.0, self.dtype),
            "out1_upstream": sampler.normal(tensors["image"].shape, 0.0, 1.0),
        }

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        def layers(*names: str) -> list[Layer]:
            return [Layer(tensors[f"{name}_weight"], tensors[f"{name}_bias"]) for name in names]

        def norm(stream: str) -> Norm:
            return _adaptive(self.norm, tensors, tensors[f"{stream}_scale"], tensors[f"{stream}_shift"])

        x, gate, (out, up, down) = tensors["image"], tensors["image_gate"], layers("o", "up", "down")
        text = branch_start(tensors["text"], norm("text"), layers("text_v"), "%text_")
        image = branch_start(x, norm("image"), layers("image_v", "image_q"), "%image_")
        join = nodes.Join("%v", ("%text_out0", "%image_out0"))
        with under_autocast(gate, self.dtype, self.autocast):
            v, q, x = run_chain(library, [text, image, join], ["%v", "%image_out1", x])
            attended, on_the_way = q * v[:, tensors["text"].shape[1] :].tanh(), x.dtype == v.dtype
            first = nodes.branch_end("%", attended, out, x, gate, norm("image") if on_the_way else None)
            source = ("%normalised", None) if on_the_way else ("%sum", norm("image"))
            mlp = (
                nodes.start_of_mlp(source[0], source[1], "gelu_tanh", [up]),
                nodes.branch_end("%mlp_", "%hidden", down, "%sum", gate),
            )
            return v, *run_chain(library, [first, *mlp], ["%mlp_sum"])
