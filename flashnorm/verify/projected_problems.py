"""What `patch` makes of attention, its output projection and the residual, with seeded random inputs."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.gemm import branches, fused
from flashnorm.gemm.call import Layer
from flashnorm.projected.branch import Closed, Closing, attend_and_close
from flashnorm.spec import AttentionOptions, Packing
from flashnorm.verify.linear_problems import CallProblem, Sampler, norm_from
from flashnorm.verify.problems import Problem, RandomNorm, Tensors, under_autocast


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
        layer = Layer._make([*map(tensors.get, ("weight", "bias", "a", "b")), 1.5])
        residual, norm = tensors["residual"], norm_from(self.norm, tensors)
        if library is reference:
            product = fused.linear(self.attention.call(reference, tensors).flatten(-2), layer)
            if self.norm_first:
                return reference.normalise(product, norm) + residual
            return reference.normalise(product + residual, norm)
        q, k, v = [tensors[name] for name in "qkv"]
        options, lengths = AttentionOptions(**self.attention.keywords(tensors)), self.attention.packing(q.device)
        closing = Closing(layer, residual, norm, self.norm_first)
        found = attend_and_close(q, k, v, options, Packing(*lengths) if lengths else None, closing)
        if isinstance(found, Closed):
            return found.out
        return branches.close_branch(found.flatten(-2), layer, residual, norm, norm_first=self.norm_first)
