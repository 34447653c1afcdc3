"""The parameters of a norm inside one of our modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashnorm.functional.arguments import check_shape
from flashnorm.spec import NORM_KINDS, Norm, require_type


def as_template(name: str, norm: Norm | str, *, or_none: bool = False) -> Norm:
    others = "a flashnorm.Norm or None" if or_none else "or a flashnorm.Norm"
    require_type(name, norm, (Norm, str), f"a norm's kind, {others}")
    if isinstance(norm, str) and norm not in NORM_KINDS:
        raise ValueError(f"{name} must be one of {NORM_KINDS}, {others}, got {norm!r}")
    if isinstance(norm, Norm) and norm.is_adaptive:
        raise ValueError(f"{name} must have no scale or shift, which change with each call: use the module's function")
    return Norm(norm) if isinstance(norm, str) else norm


class NormParameters(torch.nn.Module):
    """One norm's weight and bias, under the names that torch.nn.LayerNorm gives them."""

    def __init__(
        self,
        name: str,
        template: Norm,
        shapes: Sequence[tuple[int, ...]],
        *,
        affine: bool,
        bias: bool,
        factory: dict[str, Any],
    ) -> None:
        """The template's own parameters may have any of `shapes`. New ones have the first."""
        super().__init__()
        for field, given in (("weight", template.weight), ("bias", template.bias)):
            if given is not None:
                check_shape(f"{name}.{field}", given, shapes)
        self.kind, self.eps, self.across_heads = template.kind, template.eps, template.across_heads
        self.weight_offset = template.weight_offset

        def parameter(given: Tensor | None, wanted: bool) -> torch.nn.Parameter | None:
            if given is None and not wanted:
                return None
            return torch.nn.Parameter(torch.empty(shapes[0] if given is None else given.shape, **factory))

        self.weight = parameter(template.weight, affine)
        self.bias = parameter(template.bias, affine and bias and template.kind == "layer")
        self.reset_parameters()
        with torch.no_grad():
            for own, given in ((self.weight, template.weight), (self.bias, template.bias)):
                if own is not None and given is not None:
                    own.copy_(given)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self) -> Norm:
        return Norm(self.kind, self.weight, self.bias, self.eps, self.weight_offset, self.across_heads)

    def extra_repr(self) -> str:
        return f"{self.kind!r}, eps={self.eps}, across_heads={self.across_heads}"
