"""Calls of `norm_mlp`, of the head's functions, and of what `patch` makes of a layer, with seeded random inputs.

With `autocast`, the stream and all parameters are fp32, and `dtype` is the products'.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from flashnorm.fusion import nodes
from flashnorm.gemm.call import Layer, Mask
from flashnorm.spec import Fp8
from flashnorm.verify.linear_problems import CallProblem, Sampler, branch_start, norm_from, run_chain
from flashnorm.verify.problems import RandomNorm, Tensors, under_autocast

_ADAPTED = ("q", "v", "o", "gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class _Problem(CallProblem):
    rows: int
    width: int
    inner: int  # the hidden layer's width, or the vocabulary's size
    norm: RandomNorm | None
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    transposed: bool = False  # the weights' layout
    autocast: bool = False

    def start(self, device: str, seed: int) -> tuple[Sampler, Tensors]:
        sampler = Sampler(device, seed, torch.float32 if self.autocast else self.dtype)
        return sampler, {"x": sampler.normal((self.rows, self.width), 0.25, 1.5)} | sampler.norm(self.norm, self.width)

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        with under_autocast(tensors["x"], self.dtype, self.autocast):
            return (self.result(library, tensors),)

    def result(self, library: Any, tensors: Tensors) -> Tensor:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class MlpProblem(_Problem):
    activation: str = "silu"
    gated: bool = True
    residual: str | None = "x"  # or "other"
    dropout: float = 0.0
    fp8: Fp8 = False

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        sampler, tensors = self.start(device, seed)
        for name in ("gate", "up")[not self.gated :]:
            tensors |= sampler.layer(f"{name}_{{}}", self.inner, self.width, self.bias, self.transposed)
        tensors |= sampler.layer("down_{}", self.width, self.inner, self.bias, self.transposed)
        if self.residual == "other":
            tensors["residual"] = sampler.normal((self.rows, self.width), -0.2, 1.0)
        upstream = sampler.normal((self.rows, self.width), 0.0, 1.0, None if self.residual else self.dtype)
        return tensors | {"out0_upstream": upstream}

    def result(self, library: Any, tensors: Tensors) -> Tensor:
        keywords: dict[str, Any] = {
            name: tensors.get(name) for name in ("gate_weight", "up_bias", "gate_bias", "down_bias", "residual")
        }
        keywords |= {"residual": tensors["x"]} if self.residual == "x" else {}
        keywords |= {"fp8": self.fp8}
        given, norm = (tensors[name] for name in ("x", "up_weight", "down_weight")), norm_from(self.norm, tensors)
        return library.norm_mlp(*given, norm=norm, activation=self.activation, dropout_p=self.dropout, **keywords)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class LayerProblem(MlpProblem):
    """A transformer layer, with a product in attention's place. Its layers may have adapters of rank `rank`, all but
    the keys'. `out_norm` comes before each sum if there is a `norm`, as in Gemma, and after it if not, as in BERT."""

    rank: int = 0
    out_norm: RandomNorm | None = None
    hidden_dropout: float = 0.0
    lora_dropout: float = 0.0

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        tensors, sampler = super().tensors(device, seed), self.start(device, seed + 1)[0]
        for name in "qkvo":
            tensors |= sampler.layer(f"{name}_{{}}", self.width, self.width, self.bias, self.transposed)
        for name in _ADAPTED if self.rank else ():
            if (weight := tensors.get(f"{name}_weight")) is not None:
                dtype = torch.float32 if self.dtype == torch.bfloat16 else None  # as PEFT keeps them
                tensors[f"{name}_a"] = sampler.normal((self.rank, weight.shape[1]), 0.0, weight.shape[1] ** -0.5, dtype)
                tensors[f"{name}_b"] = sampler.normal((len(weight), self.rank), 0.0, 0.1, dtype)
        return tensors | sampler.norm(self.out_norm, self.width, "out_norm")

    def result(self, library: Any, tensors: Tensors) -> Tensor:
        def layer(name: str) -> Layer:
            own = [tensors.get(f"{name}_{part}") for part in ("weight", "bias", "a", "b")]
            mask = None if own[2] is None else Mask.of(self.lora_dropout, 1 + _ADAPTED.index(name))
            return Layer._make([*own, 1.5, mask, self.fp8, ""])

        x, qkv, mlp = tensors["x"], [*map(layer, "qkv")], [*map(layer, ("gate", "up", "down")[not self.gated :])]
        norm, out_norm = norm_from(self.norm, tensors), norm_from(self.out_norm, tensors, "out_norm")
        q, k, v, x = run_chain(library, [branch_start(x, norm, qkv)], ["%out0", "%out1", "%out2", x])

        def end(prefix: str, x: Any, own: Layer, residual: Any) -> tuple[nodes.BranchEnd, str]:
            late, mask = norm is not None, Mask.of(self.dropout)
            found = nodes.branch_end(prefix, x, own, residual, None, out_norm, residual_after_norm=late, mask=mask)
            return found, nodes.nodes_of(found)[-1].result

        first, stream = end("%attention_", q * k.tanh() + v, layer("o"), x)
        last, out = end("%mlp_", "%hidden", mlp[-1], stream)
        start = nodes.start_of_mlp(stream, norm, self.activation, mlp[:-1], Mask.of(self.hidden_dropout))
        return run_chain(library, [first, start, last], [out])[0]


@dataclasses.dataclass(frozen=True)
class LossProblem(_Problem):
    """Every seventh target is ignored. With `outputs` among the options, it calls `norm_linear_logprobs`."""

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    frozen: bool = False  # the head's weight
    metrics: tuple[str, ...] = ()  # further outputs, which are computed but not used
    fp8: Literal[False, "backward"] = False  # True means no more to a head

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        sampler, tensors = self.start(device, seed)
        tensors |= sampler.layer("{}", self.inner, self.width, self.bias, self.transposed)
        tensors["weight_frozen" if self.frozen else "weight"] = tensors.pop("weight").mul_(3)
        target = torch.empty(self.rows, dtype=torch.int64, device=device).random_(
            self.inner, generator=sampler.generator
        )
        target[1::5], target[3::7] = self.inner - 1, self.options.get("ignore_index", -100)
        reduces = self.options.get("reduction", "none" if "outputs" in self.options else "mean") != "none"
        for i, name in enumerate(self.options.get("outputs", ["logprobs"])):
            shape = () if reduces and name == "logprobs" else (self.rows,)
            tensors[f"out{i}_upstream"] = sampler.normal(shape, 1.0, 0.5, torch.float32)
        return tensors | {"target": target}

    def results(self, library: Any, tensors: Tensors) -> Any:
        given = tensors["x"], tensors["weight_frozen" if self.frozen else "weight"], tensors["target"]
        keywords = {"norm": norm_from(self.norm, tensors), "bias": tensors.get("bias"), "fp8": self.fp8, **self.options}
        with under_autocast(tensors["x"], self.dtype, self.autocast):
            if "outputs" not in keywords:
                return library.norm_linear_cross_entropy(*given, **keywords)
            keywords["outputs"] = (*self.options["outputs"], *self.metrics)
            return library.norm_linear_logprobs(*given, **keywords)

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        found = self.results(library, tensors)
        return tuple([getattr(found, x) for x in self.options["outputs"]]) if isinstance(found, tuple) else (found,)
