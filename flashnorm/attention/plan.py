"""Plans an attention call: which family of kernels serves it, and which of its norms need a pass of their own.

A family is a module with the same few names: `short_plan`, `resident_plan`, `streaming_plan` or `extended_plan`.
`decoding_plan` has only a forward.
"""

from types import ModuleType
from typing import Any

import torch

from flashnorm.attention import (
    decoding_plan,
    extended_plan,
    families,
    operands,
    resident_plan,
    short_plan,
    streaming_plan,
)
from flashnorm.attention.call import PLACES, BackwardCall, Call, Gradients, Results
from flashnorm.attention.kernels.config import OUT, Q
from flashnorm.attention.kernels.resident.config import MAX_KEYS
from flashnorm.rowwise import plan as rowwise
from flashnorm.rowwise.call import Gradients as PassGradients
from flashnorm.runtime.backend import known
from flashnorm.runtime.plan import Route
from flashnorm.runtime.program import Builder
from flashnorm.runtime.views import ALIGNMENT, PADDING, Shape, View, packed_offsets, size_by_sign

_FAMILIES = {family.NAME: family for family in (resident_plan, streaming_plan, extended_plan)}


def _family(build: Builder, call: Call) -> ModuleType:
    if families.may_be_short(call) and build.by_size(families.SHORT, families.is_short(call)):
        return short_plan
    resident = families.may_be_resident(call) and build.by_size(("resident", call.packed), families.is_resident(call))
    return _FAMILIES[families.family_of(call, build.gpu.generation, resident)]


def pass_reason(spanned_heads: int, half: int, interleaved: bool, heads_on_chip: int) -> str | None:
    """Why a norm and a rotation cannot run inside a kernel. `half` is RoPE's, or 0."""
    if half % (8 if interleaved else 16) != 0:
        return "the kernels rotate whole fragments of 16 channels"
    if heads_on_chip == 0:
        return "the sequences are so short that a kernel without norms is faster"
    return "the norm spans more heads than a kernel holds" if spanned_heads > heads_on_chip else None


class _Split:
    """A call as row-wise passes around a core that one family of kernels serves."""

    def __init__(self, call: Call, family: ModuleType) -> None:
        self.call, self.family, self.passes = call, family, {}
        self.is_bare = family.HEADS_ON_CHIP == 0  # then the backward runs the passes again, and keeps none of them
        for place, norm in enumerate(call.norms):
            rope, on_chip = (
                call.rope(place),
                family.HEADS_ON_CHIP if place in (Q, OUT) else min(family.HEADS_ON_CHIP, 1),
            )
            steps = norm.spanned(call.shape(place).sizes[-2]), rope.half if rope.present else 0, rope.interleaved
            if call.transforms(place) and (reason := pass_reason(*steps, on_chip)):
                self.passes[place] = reason
        self.before = [place for place in self.passes if place != OUT]
        # The outer residual is the raw q, and comes after the output's norm.
        self.late_residual = call.outer_residual and (Q in self.passes or OUT in self.passes or self.is_bare)
        self.after = OUT in self.passes or self.late_residual
        self.core = call.without(*self.passes)._replace(outer_residual=call.outer_residual and not self.late_residual)

    def saved_shapes(self) -> dict[str, Shape]:
        """Beside the family's own, the core's inputs and output, under the names of their places."""
        places = self.before + [OUT] * (OUT in self.passes or (self.after and self.family.reads_output(self.core)))
        shapes: dict[str, Shape] = self.family.saved_shapes(self.core)
        return shapes | {PLACES[place]: self.call.shape(place) for place in places if not self.is_bare}

    def saved(self, buffer: View | None) -> dict[str, View]:
        if buffer is None:
            return {}
        shapes = self.saved_shapes()
        return {name: buffer.carved(offset, shapes[name]) for name, offset in packed_offsets(shapes)[0].items()}

    def room(self, build: Builder, saved: dict[str, View], place: int) -> View:
        return saved.get(PLACES[place]) or build.allocate(self.call.shape(place))

    def add_first_passes(self, build: Builder, saved: dict[str, View]) -> dict[int, View]:
        return {p: rowwise.add_forward(build, self.call.as_pass(p), self.room(build, saved, p)) for p in self.before}

    def last_pass(self, x: View) -> Any:
        return (self.call if OUT in self.passes else self.call.without(OUT)).as_pass(OUT, x)


def saved_shape(call: Call) -> Shape:
    """For a traced length this is a formula that holds for both families, and so needs no guard."""

    def size(family: ModuleType) -> int:
        return packed_offsets(_Split(call, family).saved_shapes())[1] + PADDING  # PyTorch guards on sizes of 0 and 1

    keys, head_dim = families.longest_keys(call), int(call.q.shape[-1])
    if not families.may_be_resident(call) or known(keys > MAX_KEYS[head_dim]):
        return Shape((size(streaming_plan),), torch.uint8)
    if known(keys <= MAX_KEYS[head_dim]):
        return Shape((size(resident_plan),), torch.uint8)
    either = size_by_sign(keys - MAX_KEYS[head_dim], size(resident_plan), size(streaming_plan))
    return Shape((torch.sym_max(either, PADDING),), torch.uint8)


def may_read_output(call: Call) -> bool:
    """Whether the backward may need the output itself."""
    return streaming_plan.reads_output(call) and not known(families.is_resident(call))


def _for_this_batch(build: Builder, call: Call, *views: Any) -> tuple[Any, ...]:
    """A model's padded batch is packed, and one that happens to need no padding is not. Only the search for such a
    batch's kernels gets it here: the call and `views` as one row."""
    if not call.packed or call.only_streams or call.scores.config().is_biased or build.by_size("packed", True):
        return call, *views
    q, k, v, *views = [x and x.unsqueeze(0) for x in (call.q, call.k, call.v, *views)]  # type: ignore[assignment]
    return call._replace(q=q, k=k, v=v, cu_seqlens_q=None, cu_seqlens_k=None, top_left=False), *views


def plan_forward(build: Builder, call: Call, results: Results) -> Route:
    call, out = _for_this_batch(build, call, results.out)
    results = results._replace(out=out)
    family = decoding_plan if call.cache is not None else _family(build, call)
    decodes = results.saved is None and family is not short_plan and decoding_plan.takes(build, call)
    split = _Split(call, decoding_plan if decodes else family)
    if rowwise.count_tokens(call.q) == 0 or call.sequences == 0:
        build.zero([results.out, results.saved])
        operands.add_blank_lse(build, results.lse)
        return Route(split.family.NAME)
    rowwise.count_tokens(call.k)
    saved = split.saved(results.saved)
    core = split.core.with_inputs(split.add_first_passes(build, saved))
    core_out = split.room(build, saved, OUT) if split.after else results.out
    unfused = split.family.add_forward(build, core, core_out, results.lse, saved)
    if split.after:
        residual = call.q if split.late_residual else None
        rowwise.add_forward(build, split.last_pass(core_out)._replace(residual=residual), results.out)
    return Route(split.family.NAME, unfused | {f"{PLACES[place]}_norm": why for place, why in split.passes.items()})


def remainders_for_delta(build: Builder, backward: BackwardCall) -> View | None:
    """Those of the output, if the backward's first pass needs nothing else for softmax's delta, and does no more."""
    call, split = backward.forward, _Split(backward.forward, _family(build, backward.forward))
    if split.family is not streaming_plan or split.after or call.only_streams or call.sequences == 0:
        return None
    saved = split.saved(build.contiguous(backward.saved, ALIGNMENT))
    return saved["remainders"] if streaming_plan.reads_output(call) and not call.has_fp32_scores else None


def plan_backward(
    build: Builder, backward: BackwardCall, gradients: Gradients, prepared: streaming_plan.Prepared | None = None
) -> Route:
    """See `remainders_for_delta` for when it may be `prepared`."""
    call, upstream, out, *inputs = _for_this_batch(
        build, backward.forward, backward.upstream, backward.out, *gradients[:3]
    )
    backward, gradients = backward._replace(out=out), Gradients._make([*inputs, *gradients[3:]])
    split = _Split(call, _family(build, call))
    if call.q.numel() == 0 or call.sequences == 0:
        build.zero(gradients)
        return Route(split.family.NAME)
    saved = split.saved(build.contiguous(backward.saved, ALIGNMENT))
    if split.is_bare:
        core = split.core.with_inputs(split.add_first_passes(build, saved))
        if OUT in split.passes:
            split.family.add_forward(build, core, saved.setdefault("out", split.room(build, saved, OUT)), None, {})
    else:
        core = split.core.with_inputs({place: saved[PLACES[place]] for place in split.before})
    core_upstream = build.scratch_like(upstream) if OUT in split.passes else upstream
    if OUT in split.passes:
        rowwise.add_backward(build, split.last_pass(saved["out"]), upstream, gradients.of_pass(OUT, core_upstream))

    later = dict.fromkeys(split.before + [Q] * split.late_residual)  # the inputs whose gradients take another pass
    inner = {PLACES[place]: build.scratch_like(call.input(place)) for place in later}
    core_gradients = gradients.without(*split.passes)._replace(**inner)
    of_core = backward._replace(upstream=core_upstream, out=saved.get("out", backward.out), forward=core)
    if prepared is None:
        split.family.add_backward(build, of_core, saved, core_gradients)
    else:
        streaming_plan.add_backward(build, of_core, saved, core_gradients, prepared)
    for place in later:
        own = place in split.passes
        rowwise.add_backward(
            build,
            (call if own else call.without(place)).as_pass(place),
            inner[PLACES[place]],
            gradients.of_pass(place) if own else PassGradients(gradients.q, None, None),
            addend=upstream if place == Q and split.late_residual else None,
        )
    return Route(split.family.NAME, {f"{PLACES[place]}_norm": why for place, why in split.passes.items()})
