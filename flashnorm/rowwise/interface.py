"""The public row-wise function."""

from torch import Tensor

from flashnorm import reference
from flashnorm.rowwise import limits, op
from flashnorm.runtime import checks
from flashnorm.runtime.backend import choose_route
from flashnorm.spec import Norm, Rope


def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    """The norm and rotation that attention applies to q and k, alone. `x` is [B, S, H, D] or [T, H, D]."""
    checks.check_floating("x", x)
    if x.dim() not in (3, 4) or x.shape[-1] == 0 or x.shape[-2] == 0:
        raise ValueError(f"x must have shape [B, S, H, D] or [T, H, D] with H and D at least 1, got {list(x.shape)}")
    checks.check_head_norm("norm", norm, "x", x)
    checks.check_rope("rope", rope, "x", x)
    if choose_route(x, lambda: limits.common_obstacle(x) or limits.width_obstacle(x, norm, rope)) != "fused":
        return reference.norm_rope(x, norm, rope)
    return x if norm is None and rope is None else op.norm_rope(x, norm, rope)
