"""Registers operators in the `flashnorm` namespace."""

from collections.abc import Callable
from typing import Any

import torch

# torch.library.custom_op would cost each call several times the host time, and import the compiler.
_LIBRARY = torch.library.Library("flashnorm", "FRAGMENT")


def define(schema: str, on_gpu: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, on_gpu, "CUDA")
    torch.library.register_fake(f"flashnorm::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.flashnorm, name).default


def differentiate(operator: Any, backward: Callable[..., Any], setup_context: Callable[..., None] | None) -> None:
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_LIBRARY)


def define_backward(schema: str, on_gpu: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator that computes gradients. Left alone, autograd would take their own gradient to be 0."""

    def refuse(*_: object) -> None:
        raise NotImplementedError('flashnorm\'s kernels have no second derivative; use backend("reference")')

    operator = define(schema, on_gpu, fake)
    differentiate(operator, refuse, None)
    return operator
