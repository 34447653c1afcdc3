"""The public row-wise function."""

from torch import Tensor

from flashnorm import reference
from flashnorm.rowwise import limits, op
from flashnorm.runtime import checks
from flashnorm.runtime.backend import choose_route, substitute
from flashnorm.runtime.sharding import Shards, mesh_of, own_dimensions, sharded_dimensions
from flashnorm.spec import Norm, Rope


def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    """The norm and rotation that attention applies to q and k, alone. `x` is [B, S, H, D] or [T, H, D]."""
    checks.check_floating("x", x)
    if x.dim() not in (3, 4) or x.shape[-1] == 0 or x.shape[-2] == 0:
        raise ValueError(f"x must have shape [B, S, H, D] or [T, H, D] with H and D at least 1, got {list(x.shape)}")
    checks.check_head_norm("norm", norm, "x", x)
    rope = checks.checked_rope("rope", rope, "x", x)
    if (mesh := mesh_of([x], norm, rope)) is None:
        return _norm_rope(x, norm, rope)
    heads, axes = x.dim() - 2, sharded_dimensions(x, mesh)
    splits_heads = x.shape[-2] % Shards(mesh, axes).ranks_along(heads) == 0 and not (
        norm is not None and norm.across_heads
    )
    shards = Shards(mesh, [axis if axis is not None and axis < heads + splits_heads else None for axis in axes])
    out = _norm_rope(shards.local(x, own_dimensions(x)), shards.norm(norm, heads), shards.rope(rope, x.dim()))
    return shards.whole(out, own_dimensions(x), x.shape)


def _norm_rope(x: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
    if choose_route(x, lambda: limits.obstacle(x, norm, rope)) != "fused":
        unfused: Tensor = (substitute.value or reference).norm_rope(x, norm, rope)
        return unfused
    return x if norm is None and rope is None else op.norm_rope(x, norm, rope)
