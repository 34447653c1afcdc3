"""The public row-wise function."""

from torch import Tensor

from flashnorm import reference
from flashnorm.runtime import checks
from flashnorm.runtime.routes import choose_route
from flashnorm.spec import Norm, Rope


def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    """The norm and rotation that attention applies to q and k, alone. `x` is [B, S, H, D] or [T, H, D]."""
    checks.check_floating("x", x)
    if x.dim() not in (3, 4):
        raise ValueError(f"x must have shape [B, S, H, D] or [T, H, D], got {list(x.shape)}")
    checks.check_head_norm("norm", norm, "x", x)
    checks.check_rope("rope", rope, "x", x)
    choose_route(x, lambda: "norm_rope has no kernel of its own")
    return reference.norm_rope(x, norm, rope)
