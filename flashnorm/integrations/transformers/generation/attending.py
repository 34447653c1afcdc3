"""What a patched layer calls in place of its cache's update and its attention, in a step on our cache."""

from typing import Any

from torch import Tensor

from flashnorm.functional.attention.cached import KERNELS, attend_cached
from flashnorm.integrations.notes import Handle, note
from flashnorm.integrations.transformers.attending import Heads, Scores, shape_obstacle, unpacked
from flashnorm.integrations.transformers.generation.cache import Held, Unserved
from flashnorm.runtime import trust
from flashnorm.runtime.backend import autocast_dtype, product_dtype
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import AttentionOptions


def _obstacle(held: Held, group: tuple[Heads, ...], mask: Any, scores: Scores, window: int | None) -> str | None:
    (q, k, v), cache = [heads[0] for heads in group], held.cache
    if found := shape_obstacle(q, k, v, scores.sinks, autocast_dtype(q) is not None):
        return found
    if q.is_cuda and not trust.allows(q.get_device(), KERNELS):
        return trust.SWITCHED_OFF
    if mask is not held.mask or window not in (None, held.window):
        return "attention gets a mask or a window that the cache does not stand for"
    if scores.dropout > 0:
        return "attention dropout is active"
    pairs = (k, cache.keys), (v, cache.values)
    fits = all([x.shape == (len(y), 1, *y.shape[2:]) and y.dtype == product_dtype(x) for x, y in pairs])
    return None if fits and q.shape[1] == 1 else "a step's keys differ from the cache's in their shape or dtype"


def attend(
    notes: Handle,
    site: int,
    held: Held,
    group: tuple[Heads, ...],
    mask: Any,
    settings: tuple[Any, ...],
    window: int | None,
) -> tuple[Tensor, None]:
    """`settings` are the fields of `Scores`, and `window` is any that attention is told of."""
    scores = Scores(*settings)
    if (obstacle := _obstacle(held, group, mask, scores, window)) is not None:
        raise Unserved(obstacle)
    (q, q_norm, q_rope), (k, k_norm, k_rope), (v, v_norm, _) = map(unpacked, group)
    q_rope, k_rope = [rope and rope.with_tables(rope.cos, rope.sin, 0) for rope in (q_rope, k_rope)]
    reach = None if held.window is None else held.window - 1, None
    options = AttentionOptions(scores.scale, False, reach, scores.softcap, False, q_norm, k_norm, v_norm)
    take_latest()
    out = attend_cached(
        q, k, v, held.cache, options._replace(q_rope=q_rope, k_rope=k_rope, learnable_sink=scores.sinks)
    )
    note(notes, site, take_latest())
    return out, None
