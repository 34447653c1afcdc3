"""What `patch` makes of attention, its output projection and the residual, with seeded random inputs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.functional.attention.interface import attend
from flashnorm.fusion import nodes
from flashnorm.fusion.replay import replayed
from flashnorm.gemm.call import Layer
from flashnorm.spec import AttentionOptions, Packing
from flashnorm.verify.linear_problems import CallProblem, Sampler, norm_from, run_chain
from flashnorm.verify.problems import Problem, RandomNorm, Tensors, under_autocast


def _project(library: Any, heads: Tensor, layer: Layer, residual: Tensor, norm: Any, norm_first: bool) -> Tensor:
    end = nodes.branch_end("%", heads.flatten(-2), layer, residual, None, norm, residual_after_norm=norm_first)
    return run_chain(library, [end], [nodes.nodes_of(end)[-1].result])[0]


@replayed
def _attend_and_project(q: Tensor, k: Tensor, v: Tensor, options: Any, packing: Any, after: Any) -> Tensor:
    """As one block."""
    return _project(None, attend(q, k, v, options, packing), *after)


@dataclasses.dataclass(frozen=True)
class ProjectedProblem(CallProblem):
    attention: Problem
    width: int  # of the stream
    norm: RandomNorm | None = None
    norm_first: bool = False
    bias: bool = False
    transposed: bool = False
    rank: int = 0  # of an adapter
    autocast: bool = False  # with an fp32 stream and an fp32 layer

    def tensors(self, device: str, seed: int = 0) -> Tensors:
        tensors = self.attention.tensors(device, seed)
        *tokens, heads, head_dim = tensors.pop("upstream").shape
        sampler = Sampler(device, seed + 1, torch.float32 if self.autocast else self.attention.dtype)
        tensors |= sampler.layer("{}", self.width, heads * head_dim, self.bias, self.transposed)
        if self.rank:
            tensors["a"] = sampler.normal((self.rank, heads * head_dim), 0.0, 0.1)
            tensors["b"] = sampler.normal((self.width, self.rank), 0.0, 0.1)
        stream = {name: sampler.normal((*tokens, self.width), 0.0, 1.0) for name in ("residual", "out0_upstream")}
        return tensors | stream | sampler.norm(self.norm, self.width)

    def call(self, library: Any, tensors: Tensors) -> tuple[Tensor, ...]:
        with under_autocast(tensors["q"], self.attention.dtype, self.autocast):
            return (self._result(library, tensors),)

    def _result(self, library: Any, tensors: Tensors) -> Tensor:
        layer = Layer._make([*map(tensors.get, ("weight", "bias", "a", "b")), 1.5, None, False, ""])
        after = layer, tensors["residual"], norm_from(self.norm, tensors), self.norm_first
        if library is reference:
            return _project(reference, self.attention.call(reference, tensors), *after)
        q, k, v = [tensors[name] for name in "qkv"]
        options, lengths = AttentionOptions(**self.attention.keywords(tensors)), self.attention.packing(q.device)
        return _attend_and_project(q, k, v, options, Packing(*lengths) if lengths else None, after)
