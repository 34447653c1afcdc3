"""What a workload is."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashnorm.runtime import gpu

Contender = Callable[[], Tensor]
EPS = 1e-5
OURS = "fused: flashnorm"


@dataclasses.dataclass
class Workload:
    """Contenders are named "role: implementation". The fastest of a role stands for it."""

    family: str
    inputs: list[Tensor]
    contenders: dict[str, Contender]
    output_shape: tuple[int, ...]
    activations: list[Tensor]  # among the inputs

    @functools.cached_property
    def upstream(self) -> Tensor:
        return torch.randn(self.output_shape, device="cuda", dtype=torch.bfloat16)

    @property
    def floor_bytes(self) -> int:
        """Reading the activations and writing the output, once."""
        return sum(x.nbytes for x in self.activations) + self.upstream.nbytes

    def forward(self, name: str) -> Tensor:
        with torch.no_grad():
            return self.contenders[name]()

    def train(self, name: str) -> object:
        return torch.autograd.grad(self.contenders[name](), self.inputs, self.upstream, allow_unused=True)


def require_gpu() -> None:
    obstacle = gpu.missing()
    if obstacle is not None:
        raise SystemExit(f"Cannot benchmark: {obstacle}.")


def random_leaf(*shape: int, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(mean, deviation).requires_grad_()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)
