"""The public row-wise function."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from flashnorm import reference
from flashnorm.functional import arguments as checks
from flashnorm.functional.sharding import Shards, mesh_of, own_dimensions, sharded_dimensions
from flashnorm.fusion import calls, nodes
from flashnorm.fusion.replay import replayed
from flashnorm.rowwise import limits
from flashnorm.rowwise.call import Call
from flashnorm.runtime.backend import choose_route, public, substitute
from flashnorm.runtime.fields import NormFields, RopeFields
from flashnorm.spec import Norm, Rope


@public
@replayed
def norm_rope(x: Tensor, norm: Norm | None = None, rope: Rope | None = None) -> Tensor:
    """The norm and rotation that attention applies to q and k, alone. `x` is [B, S, H, D] or [T, H, D]."""
    checks.check_floating("x", x)
    if x.dim() not in (3, 4) or x.shape[-1] == 0 or x.shape[-2] == 0:
        raise ValueError(f"x must have shape [B, S, H, D] or [T, H, D] with H and D at least 1, got {list(x.shape)}")
    checks.check_head_norm("norm", norm, "x", x, may_adapt=True)
    if norm is not None and norm.is_adaptive:
        checks.check_adaptation(norm, x, (*x.shape[:-2], x.shape[-1] * (x.shape[-2] if norm.across_heads else 1)))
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
    if norm is not None and norm.is_adaptive:
        return _adaptively(x, norm, rope)
    return x if norm is None and rope is None else calls.norm_rope(x, norm, rope)


def _adaptively(x: Tensor, norm: Norm, rope: Rope | None) -> Tensor:
    """The norm is a pass over rows, and a rotation is another."""
    if rope is not None:
        if rope.before_norm:
            return _adaptively(calls.norm_rope(x, None, rope), norm, None)
        return calls.norm_rope(_adaptively(x, norm, None), None, rope)
    if norm.across_heads:
        weight, bias = [None if y is None else y.flatten() for y in (norm.weight, norm.bias)]
        rows = Norm(norm.kind, weight, bias, norm.eps, norm.weight_offset, False, norm.scale, norm.shift)
        return calls.normalise_rows(x.flatten(-2), rows).view(x.shape)
    tables = [None if table is None else table.unsqueeze(-2) for table in (norm.scale, norm.shift)]
    return calls.normalise_rows(x, norm.with_tensors(norm.weight, norm.bias, *tables))


def joined_norm_rope(streams: Sequence[tuple[Tensor, Norm | None, Rope | None]]) -> Tensor:
    """Two streams' `norm_rope`, along the tokens. Each pass writes its part of the result, so nothing concatenates."""
    passes: list[nodes.NormRope] = []
    for x, norm, given in streams:
        checks.check_head_norm("norm", norm, "x", x)
        rope = checks.checked_rope("rope", given, "x", x)
        if choose_route(x, partial(limits.obstacle, x, norm, rope)) == "fused":
            call = Call(x, NormFields.of(norm), RopeFields.of(rope, norm))
            passes.append(nodes.NormRope(f"%stream{len(passes)}", call))
    if len(passes) < len(streams):
        return torch.cat([_norm_rope(*stream) for stream in streams], 1)
    join = nodes.Join("%out", tuple([node.result for node in passes]))
    return calls.execute([*passes, join], [join.result], streams[0][0], streams[0][0].dtype)[0]
