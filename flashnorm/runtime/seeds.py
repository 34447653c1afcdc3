"""Dropout's seeds. Each dropout draws its own from the device's default generator, however the calls around it are
fused or replayed. So `manual_seed`, checkpointing and CUDA graphs work as they do for `F.dropout`."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashnorm.device.philox import Dropout
from flashnorm.runtime.backend import Switch
from flashnorm.runtime.fields import MaybeOperand
from flashnorm.runtime.placeholders import current_rehearsal
from flashnorm.runtime.program import Builder

fixed_seed = Switch(None)  # with an int here, the kernels and the reference drop the same elements in every call


def new_seed(device: torch.device) -> Tensor:
    if (rehearsal := current_rehearsal()) is not None:
        seed: Tensor = rehearsal.seed(device)
        return seed
    if fixed_seed.value is not None:
        return torch.full((2,), fixed_seed.value, dtype=torch.int32, device=device)
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


class DropoutFields(NamedTuple):
    """An active dropout, as a field of a call."""

    rate: float
    seed: MaybeOperand = None  # until the call runs

    def seeded(self, device: torch.device) -> "DropoutFields":
        return DropoutFields(self.rate, new_seed(device))

    def for_kernel(self, build: Builder) -> Dropout:
        return Dropout.of(self.rate, build.rows(self.seed))
