"""Finds a layer's attention with the norms and RoPE before it, and puts the calls of `attending` in their place."""

from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from flashnorm.integrations import notes
from flashnorm.integrations.reading.graph import ITEM, Known, Step, Unreadable, inputs_of, is_static
from flashnorm.integrations.reading.source import is_from, plain_function
from flashnorm.integrations.transformers import attending, rotations
from flashnorm.integrations.transformers.attention_functions import Settings, first_tensor, settings_of
from flashnorm.integrations.transformers.generation import attending as decoding
from flashnorm.integrations.transformers.generation.cache import DecodingCache
from flashnorm.integrations.transformers.mlps import PRODUCT
from flashnorm.integrations.transformers.modules import NormModule, assume_dependencies, is_linear_call, is_norm_call
from flashnorm.integrations.transformers.rewrite import NOTES, READINGS, Rewrite
from flashnorm.integrations.transformers.rotations import HEADS_FIRST, TOKENS_FIRST, UNBATCHED


@dataclass
class _Chain:
    """The steps from `start` to `end`, one of q, k and v. Nothing else reads what lies between."""

    end: Step
    start: Step
    dimensions: str = HEADS_FIRST  # of `start`; `end` is [B, H, S, D]
    steps: list[Step] = field(default_factory=list)
    rope: Step | None = None
    place: int = 0  # among the rotation's tensors
    rope_dimensions: str = HEADS_FIRST
    norm: NormModule | None = None
    view: Step | None = None  # after the norm


def _swaps_heads(step: Step) -> bool:
    return step.calls_method("transpose") and step.args in ((1, 2), (2, 1)) and not step.kwargs


def _adds_batch(step: Step) -> bool:
    """To [S, H, D], and puts the heads first."""
    if not step.calls_method("unsqueeze") or step.args != (0,) or not isinstance(inner := step.operands[0], Step):
        return False
    return inner.calls_method("transpose") and inner.args in ((0, 1), (1, 0))


def _source_of_item(step: Step) -> tuple[Step, int] | None:
    is_item = step.template == ITEM and isinstance(step.operands[0], Step) and type(step.operands[1]) is int
    return (step.operands[0], step.operands[1]) if is_item else None


def _is_named_rope(step: Step) -> bool:
    return step.callee is not None and any(word in step.callee.name.lower() for word in ("rotary", "rope"))


def _rotated_count(step: Step) -> int:
    """How many tensors stand before cos and sin, if the step looks like RoPE."""
    args = step.args or ()
    count = next((i for i, x in enumerate(args) if not isinstance(x, Step)), len(args)) - 2
    return count if _is_named_rope(step) and step.operands[0].path is None and count in (1, 2) else 0


def _reading(value: Any) -> Any:
    """What was read of one of the layer's own arguments before its graph began."""
    name = value.name if isinstance(value, Step) else None
    return None if name is None else Known(f"{READINGS.source}.get({name!r})", None)


def _update_of(k: Step, v: Step) -> Step | None:
    """The call of a cache that has given both."""
    stored = [_source_of_item(x) for x in (k, v)]
    update = stored[0][0] if stored[0] and stored[1] and stored[0][0] is stored[1][0] else None
    return update if update is not None and update.calls_method("update") else None


class Attention:
    def __init__(self, rewrite: Rewrite, step: Step) -> None:
        self.rewrite, self.graph, self.step = rewrite, rewrite.graph, step
        self.obstacles: list[str] = []  # of the norms and RoPE
        self.held: Known | None = None  # the layer's part of a `DecodingCache`, if attention appends to that
        self.cache = ""  # the source of that cache

    def take_update(self, settings: Settings, start: int) -> None:
        """On our own cache, attention gets the new keys and values, and appends them itself."""
        assert self.step.args is not None
        k, v = self.step.args[start + 1 : start + 3]
        update, only_user = _update_of(k, v), self.rewrite.only_user
        if update is None or getattr(update.operands[0], "kind", None) is not DecodingCache:
            return
        new_k, new_v, index, *_ = *(update.args or ()), None, None, None
        is_private = only_user(k) and only_user(v) and len(self.graph.users(update)) == 2
        is_usual = settings.position_bias is None and settings.cu_seqlens is None and settings.kind != attending.PYTORCH
        has_tensors = isinstance(new_k, Step) and isinstance(new_v, Step) and (k.operands[1], v.operands[1]) == (0, 1)
        if is_private and is_usual and has_tensors and isinstance(index, Known):
            self.rewrite.replace({k: new_k, v: new_v}, update)
            self.cache = update.operands[0].template
            self.held = Known(f"{self.cache}.take({index.source})", None)

    def is_private(self, chain: _Chain, value: Step) -> bool:
        return value is chain.end or self.rewrite.only_user(value) is not None

    def skip_layout(self, chain: _Chain) -> None:
        while self.is_private(chain, step := chain.start):
            if _swaps_heads(step) and chain.dimensions != UNBATCHED:
                chain.dimensions = TOKENS_FIRST if chain.dimensions == HEADS_FIRST else HEADS_FIRST
            elif _adds_batch(step) and chain.dimensions == HEADS_FIRST and self.is_private(chain, step.operands[0]):
                chain.steps.append(step)
                chain.dimensions, step = UNBATCHED, step.operands[0]
            elif not step.calls_method("contiguous"):
                return
            chain.steps.append(step)
            chain.start = step.operands[0]

    def take_rope(self, chain: _Chain) -> None:
        call, place = _source_of_item(chain.start) or (chain.start, 0)
        count = _rotated_count(call)
        if not self.is_private(chain, chain.start) or count != (1 if call is chain.start else 2) or not 0 <= place < 2:
            return
        if count == 2 and sorted(x.operands[-1] for x in self.graph.users(call) if _source_of_item(x)) != [0, 1]:
            return
        assert call.args is not None
        if len(self.graph.users(call)) > 2 and count == 2:
            return
        chain.steps += [chain.start, call]
        chain.rope, chain.place, chain.rope_dimensions, chain.start = call, place, chain.dimensions, call.args[place]

    def take_norm(self, chain: _Chain) -> None:
        step, view = chain.start, None
        if step.calls_method("view", "reshape") and chain.dimensions != HEADS_FIRST and self.is_private(chain, step):
            step, view = step.operands[0], step
        if not is_norm_call(step) or not self.is_private(chain, step):
            return
        norm = self.rewrite.modules.norm(step)
        if isinstance(norm, str):
            self.obstacles.append(norm)
        elif norm.weight_rank == 1 or not (view or chain.dimensions == HEADS_FIRST):
            assert step.args is not None
            chain.steps += [step, *[view] * (view is not None)]  # type: ignore[list-item]
            chain.norm, chain.view, chain.start = norm, view, step.args[0]

    def chain(self, end: Step, rotates: bool) -> _Chain:
        chain = _Chain(end, end)
        self.skip_layout(chain)
        if rotates:
            self.take_rope(chain)
            self.skip_layout(chain)
        self.take_norm(chain)
        return chain

    def chains(self, q: Step, k: Step, v: Step) -> tuple[list[_Chain], bool]:
        """Of k and v as they go into the cache, if there is one."""
        update = _update_of(k, v)
        if update is not None and all(isinstance(x, Step) for x in (update.args or (None,))[:2]):
            k, v = (update.args or ())[:2]
        ends = [q, k, v]
        chains = [self.chain(x, rotates=x is not v) for x in ends]
        pairs = [chain.rope for chain in chains if chain.rope and _rotated_count(chain.rope) == 2]
        orientations = {chain.rope_dimensions for chain in chains if chain.rope}
        if pairs and not (len(pairs) == 2 and pairs[0] is pairs[1] and len(orientations) == 1):
            chains = [self.chain(x, rotates=False) for x in ends]
        if len(set(ends)) < 3:
            chains = [_Chain(x, x) for x in ends]
        return chains, update is not None

    def transposed(self, before: Step, value: Step) -> Step:
        return self.graph.insert(before, Step("{}.transpose", (value,), (1, 2)))

    def heads(self, before: Step, chain: _Chain) -> tuple[Any, ...]:
        x, width = chain.start, None
        if chain.view is not None:
            width = self.graph.insert(before, Step("{}.shape[-1]", (x,)))
            x = self.graph.insert(before, Step("{}.reshape", (x,), chain.view.args, chain.view.kwargs))
        if chain.dimensions == UNBATCHED:
            x = self.graph.insert(before, Step("{}.unsqueeze", (x,), (0,)))
        x = self.transposed(before, x) if chain.dimensions == HEADS_FIRST else x
        return x, chain.norm and chain.norm.argument, width, None

    def rotated(self, call: Step, group: list[_Chain], sites: tuple[int, int]) -> list[Any]:
        assert call.callee is not None and call.args is not None
        graph, count, dimensions = self.graph, len(group), group[0].rope_dimensions
        function, (cos, sin, *args) = plain_function(graph.assume_same(call.callee.source)), call.args[count:]
        name = call.callee.name
        is_own = isinstance(function, FunctionType) and is_from(function, function.__module__, name)
        number = None
        if not is_own or function.__closure__:
            self.obstacles.append(f"{name} has been replaced")
        elif not is_static((tuple(args), call.kwargs)):
            self.obstacles.append(f"{name} takes more than cos and sin")
        else:
            helpers = tuple([x.function for x in assume_dependencies(graph, function)])
            plain = [
                graph.assume_same(graph.render(x)) if isinstance(x, Known) else x
                for x in (*args, *call.kwargs.values())
            ]
            rest, keywords = plain[: len(args)], dict(zip(call.kwargs, plain[len(args) :], strict=True))
            number = rotations.register(rotations.Rotation(function, tuple(rest), keywords, count, dimensions, helpers))
        tables = [_source_of_item(x) for x in (cos, sin)]
        is_pair = tables[0] and tables[1] and tables[0][0] is tables[1][0] and (tables[0][1], tables[1][1]) == (0, 1)
        reading = _reading(tables[0][0]) if is_pair and tables[0] else None
        if reading is not None and tables[0] and self.cache:
            reading = Known(f"{self.cache}.storages_of({tables[0][0].template})", None)
        own_code = graph.constant(call.callee.value), tuple(args), call.kwargs, dimensions
        inputs = tuple([self.heads(call, chain) for chain in group])
        found = self.rewrite.call(call, attending.rotate, NOTES, sites, own_code, number, inputs, cos, sin, reading)
        return [self.rewrite.item(call, found, index) for index in range(count)]

    def settings(self) -> Settings | str:
        if self.rewrite.modules.reader.assigned and not self.step.owner:
            return "the layer sets its own attributes, which attention may read"
        try:
            settings = settings_of(self.graph, self.step)
        except Unreadable as error:
            return str(error)
        uses = [(_source_of_item(x), x) for x in self.graph.users(self.step)]
        reads_weights = any(item is None or (item[1] != 0 and self.graph.users(x)) for item, x in uses)
        return "attention weights are returned" if settings.kind == attending.EAGER and reads_weights else settings

    def take_scale(self, q: Step, settings: Settings) -> Settings:
        """A number that multiplies q's projection, as in Whisper, joins the scores' scale. Eager attention keeps it,
        since its product could overflow in fp16."""
        while self.rewrite.only_user(q) and q.calls_method("view", "reshape", "transpose", "contiguous"):
            q = q.operands[0]
        x, factor = q.operands if q.template == PRODUCT and self.rewrite.only_user(q) else (None, None)
        is_number = isinstance(factor, Known) and type(factor.value) is float
        if not (is_linear_call(x) and is_number and settings.scores.scale and self.step.kwargs.get("scaling")):
            return settings
        if settings.kind == attending.EAGER:
            return settings
        self.step.kwargs["scaling"] = scale = settings.scores.scale * self.graph.assume_same(factor.source)
        self.rewrite.replace({q: x})
        return settings._replace(scores=settings.scores._replace(scale=scale))

    def out_of_reach(self, chains: list[_Chain]) -> list[str]:
        """A reason for each norm or rotation that lies between the linear layers and the chains."""
        found, pending = list[Step](), [chain.start for chain in chains]
        while pending:
            step = pending.pop()
            if step not in found and step.owner == self.step.owner and not (is_linear_call(step) or step.reads_sizes):
                found.append(step)
                pending += inputs_of(step)
        left = [step.operands[0].name for step in found if _is_named_rope(step) or is_norm_call(step)]
        return [f"{name} does not stand right before attention, in a form that the kernels take" for name in left]

    def run(self) -> Step:
        """Returns the step that computes attention now."""
        rewrite, step, start = self.rewrite, self.step, first_tensor(self.step)
        assert step.args is not None and start is not None
        settings = self.settings()
        settings = settings if isinstance(settings, str) else self.take_scale(step.args[start], settings)
        if not isinstance(settings, str):
            self.take_update(settings, start)
        chains, cached = self.chains(*step.args[start : start + 3])
        prepared = [chain for chain in chains if chain.rope or chain.norm]
        qk, own_rope = (rewrite.site(notes.QK), rewrite.site(notes.QK)) if prepared else (-1, -1)
        pending: dict[Step, Any] = {}
        for call in dict.fromkeys(chain.rope for chain in prepared if chain.rope):
            group = sorted([chain for chain in prepared if chain.rope is call], key=lambda chain: chain.place)
            pending |= dict(zip([x.end for x in group], self.rotated(call, group, (qk, own_rope)), strict=True))
        pending |= {chain.end: self.heads(chain.end, chain) for chain in prepared if not chain.rope}
        for obstacle in dict.fromkeys(self.obstacles or self.out_of_reach(chains)):
            rewrite.site(notes.QK, obstacle)
        site = rewrite.site(notes.ATTENTION, settings if isinstance(settings, str) else None)
        for chain in prepared:
            if isinstance(settings, str) or rewrite.only_user(chain.end) is not step:
                finished = rewrite.call(chain.end, attending.finish, NOTES, qk, pending.pop(chain.end))
                rewrite.replace({chain.end: self.transposed(chain.end, finished)})
        if not isinstance(settings, str):
            step = self.fused(settings, chains, pending, (qk, site), cached)
        rewrite.replace({}, *[x for chain in prepared for x in chain.steps])
        return step

    def without_copy(self, x: Step) -> Step:
        """Attention takes any strides."""
        if not x.calls_method("contiguous") or self.step.args.count(x) > 1 or not self.rewrite.only_user(x):  # type: ignore[union-attr]
            return x
        self.rewrite.replace({x: x.operands[0]})
        return x.operands[0]  # type: ignore[no-any-return]

    def fused(
        self, settings: Settings, chains: list[_Chain], pending: dict[Step, Any], sites: tuple[int, int], cached: bool
    ) -> Step:
        rewrite, step, start = self.rewrite, self.step, first_tensor(self.step)
        assert step.args is not None and start is not None
        group = []
        for tensor in step.args[start : start + 3]:
            x = tensor if tensor in pending else self.without_copy(tensor)
            if x not in pending and _swaps_heads(x) and rewrite.only_user(x):
                self.graph.remove(x)
                group.append((x.operands[0], None, None, None))
            else:
                group.append(pending[x] if x in pending else (self.transposed(step, x), None, None, None))
        if self.held is not None:
            given = self.held, tuple(group), settings.mask, (*settings.scores,), settings.window
            rewrite.replace({step: (call := rewrite.call(step, decoding.attend, NOTES, sites[1], *given))})
            return call
        after, kwargs = step.args[start + 3 :], dict(step.kwargs)
        if settings.kind == attending.SDPA and not after:
            after = (kwargs.pop("attention_mask"),)
        (positions, *boundaries), is_flash_attn = settings.sequences, settings.kind == attending.FLASH_ATTN
        promised = Known("layer.flashnorm_options['padding_at_ends']", None)
        call = rewrite.call(
            step,
            attending.attend,
            NOTES,
            sites,
            (self.graph.constant(step.operands[0].value), step.args[:start], after, kwargs),
            tuple(group),
            (settings.mask, settings.position_bias, settings.cu_seqlens),
            _reading(settings.mask if settings.cu_seqlens is None else settings.cu_seqlens),
            settings.kind,
            (*settings.scores,),
            (settings.causal, settings.window, promised, boundaries[0], _reading(settings.mask) is not None),
            cached,
            rewrite.modules.dtypes.autocast is not None,
            (positions, _reading(positions), *boundaries) if is_flash_attn else (),
        )
        rewrite.replace({step: call})
        return call
