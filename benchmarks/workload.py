"""What a workload is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashnorm.runtime import gpu
from flashnorm.verify.contenders import Contenders
from flashnorm.verify.invocation import Invocation

EPS = 1e-5


class Workload(Contenders):
    def __init__(self, family: str, moved: list[Tensor], invocation: Invocation, output_bytes: int) -> None:
        """`moved` are the activations among the inputs."""
        super().__init__(invocation)
        self.family, self.floor_bytes = family, sum(x.nbytes for x in moved) + output_bytes


def require_gpu() -> None:
    obstacle = gpu.missing()
    if obstacle is not None:
        raise SystemExit(f"Cannot benchmark: {obstacle}.")


def random_leaf(*shape: int, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(mean, deviation).requires_grad_()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)
