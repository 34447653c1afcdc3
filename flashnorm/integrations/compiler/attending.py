"""What a rewritten graph calls in place of attention and the steps around it."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from flashnorm.functional.attention.interface import attend
from flashnorm.functional.norm_rope import joined_norm_rope
from flashnorm.integrations import notes, parts
from flashnorm.integrations.compiler.layouts import Order
from flashnorm.integrations.compiler.rotations import rope_for
from flashnorm.integrations.graph_calls import in_graph
from flashnorm.runtime.backend import product_dtype
from flashnorm.runtime.plan import take_latest
from flashnorm.spec import AttentionOptions, Norm, Packing, Rope

Steps = tuple[Tensor, Norm | None, Rope | None]


class Heads(NamedTuple):
    """q, k or v, whose norm and rotation are still to be done."""

    x: Any  # or two `Heads`, such as the text's and the image's, that follow each other along the tokens
    order: Order
    norm: parts.Fields | None = None
    head_dim: Any = None  # if the norm spans the heads, and so x has no dimension for them
    rope: tuple[Any, ...] | None = None  # the arguments of `rope_for`

    @property
    def streams(self) -> list["Heads"]:
        return [Heads(*stream) for stream in self.x] if isinstance(self.x, tuple) else [self]


def _joined(heads: Heads) -> Tensor:
    streams = [_unpacked(stream) for stream in heads.streams]
    if heads.rope is not None:
        rope, counts = rope_for(streams[0][0], *heads.rope), [x.shape[1] for x, _, _ in streams]
        tables = zip(streams, rope.cos.split(counts, -2), rope.sin.split(counts, -2), strict=True)
        streams = [(x, norm, rope.with_tables(cos, sin)) for (x, norm, _), cos, sin in tables]
    return joined_norm_rope(streams)


def _unpacked(heads: Heads) -> Steps:
    if isinstance(heads.x, tuple):
        return _joined(heads), None, None
    x = heads.x if heads.head_dim is None else heads.x.unflatten(-1, (-1, heads.head_dim))
    x = x.permute(*heads.order, -1).to(product_dtype(x))  # a norm's input has that dtype already
    norm = None if heads.norm is None else replace(Norm(*heads.norm), across_heads=heads.head_dim is not None)
    return x, norm, None if heads.rope is None else rope_for(x, *heads.rope)


@in_graph
def attend_to_heads(
    handle: notes.Handle,
    site: int,
    group: tuple[tuple[Any, ...], ...],
    settings: dict[str, Any],
    packing: tuple[Any, ...] | None,
    out_norm: parts.Fields | None,
    order: Order,
) -> Tensor:
    """`order` is the result's. Any site before `site` is that of the steps."""
    take_latest()
    (q, q_norm, q_rope), (k, k_norm, k_rope), (v, v_norm, _) = [_unpacked(Heads(*heads)) for heads in group]
    norms = {"q_norm": q_norm, "k_norm": k_norm, "v_norm": v_norm, "out_norm": out_norm and Norm(*out_norm)}
    passes = take_latest()
    options = AttentionOptions(**settings, **norms, q_rope=q_rope, k_rope=k_rope)  # type: ignore[arg-type]
    out: Tensor = attend(q, k, v, options, None if packing is None else Packing(*packing))
    notes.note(handle, site, take_latest())
    if passes is not None:
        notes.note(handle, 0, passes)
    return out.permute(*[order.index(dim) for dim in range(len(order))], -1)
