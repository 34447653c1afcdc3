"""The decoding steps of one call of `generate`. Its graphs end with it, so they never hold an outdated model."""

import contextlib
import math
from typing import Any

from torch import Tensor, nn

from flashnorm.integrations.generations import Generations
from flashnorm.integrations.transformers.generation import capturing
from flashnorm.integrations.transformers.generation.cache import DecodingCache
from flashnorm.runtime.backend import autocast_dtype

_MOST_VERDICTS = 64


class Steps:
    """After each growth of the cache, one runs eagerly and the next is captured. If the model is new to us, a watched
    one comes between them."""

    def __init__(
        self, model: Any, inputs: dict[str, Any], cache_name: str, cache: DecodingCache, memory: Generations
    ) -> None:
        """`inputs` are those of the first."""
        self.model, self.cache, self.memory, self.cache_name = model, cache, memory, cache_name
        self.ids, self.positions = inputs["input_ids"].clone(), inputs["position_ids"].clone()
        own = {"input_ids": self.ids, "position_ids": self.positions, "attention_mask": cache.mask, cache_name: cache}
        self.inputs, self.may_capture = inputs | own, capturing.can_capture(self.ids)
        self.graph: Any = None
        self.logits: Tensor | None = None  # that the graph fills
        self.why_uncaptured: str | None = None
        self.ahead: capturing.EarlyReplay | None = None  # the next step, if it has started
        self.first_positions, self.first_tokens = inputs["position_ids"].clone(), cache.tokens
        # Past the end of a learned table, a step that nobody wants would fail.
        self.most_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        modules: list[nn.Module] = [*model.modules()]
        structure = tuple([(type(x), x.training) for x in modules])
        self.kind: Any = len(self.ids), autocast_dtype(self.ids), repr(vars(model.config)), structure
        # A graph may not outlive what it reads, even if a logits processor replaces it.
        self.weights = [x.data for module in modules for x in (*module.parameters(False), *module.buffers(False))]

    def _run(self) -> Tensor:
        self.cache.taken.clear()
        logits: Tensor = self.model(**self.inputs).logits
        self.cache.end_step()
        self.positions.add_(1)
        return logits

    def _watched(self) -> Tensor:
        with capturing.SyncWatch() as watch:  # type: ignore[no-untyped-call]
            logits = self._run()
        if len(self.memory.capture_obstacles) >= _MOST_VERDICTS:
            self.memory.capture_obstacles.clear()
        self.memory.capture_obstacles[self.kind] = self.why_uncaptured = watch.found
        return logits

    def _capture(self) -> None:
        spent = None
        with contextlib.suppress(IndexError):  # another thread may take the last one
            spent = self.memory.spent_graphs.pop()
        found = capturing.capture(self._run, self.ids.device, spent)
        if isinstance(found, str):
            self.why_uncaptured = found
        else:
            self.graph, self.logits = found

    def run_ahead(self, ids: Tensor) -> None:
        """Starts the step for these tokens before the loop knows whether it wants one. If it does not, the step has
        only written past the end of the cache."""
        has_position = self.cache.tokens + self.cache.steps < self.most_positions
        if self.graph is not None and self.cache.steps < self.cache.room and has_position and self.ahead is None:
            self.ids.copy_(ids)
            self.ahead = capturing.EarlyReplay(self.graph, self.ids.device)

    def _catch_up(self) -> bool:
        """Whether a step had run ahead."""
        ahead, self.ahead = self.ahead, None
        if ahead is not None:
            ahead.join()
        return ahead is not None

    def retire_graph(self) -> None:
        self._catch_up()
        graph, self.graph, self.logits = self.graph, None, None
        self.memory.spent_graphs.extend(filter(None, [graph]))

    def _next_logits(self) -> Tensor:
        if self.graph is None and self.may_capture and self.why_uncaptured is None and self.cache.steps > 0:
            if self.kind not in self.memory.capture_obstacles:
                return self._watched()
            self.why_uncaptured = self.memory.capture_obstacles.get(self.kind)
            if self.why_uncaptured is None:
                self._capture()
        if self.logits is None:
            return self._run()
        self.graph.replay()
        return self.logits

    def foresaw(self, inputs: dict[str, Any]) -> bool:
        """Whether the next step stands for a call with these. It syncs."""
        if inputs.keys() | {"attention_mask"} != self.inputs.keys():
            return False
        others = {**inputs, self.cache_name: inputs[self.cache_name] is self.cache.stock}
        ids, positions, mask = [others.pop(name, None) for name in ("input_ids", "position_ids", "attention_mask")]
        expected = self.inputs | {self.cache_name: True}
        return (
            all([type(x) is type(expected[name]) and x == expected[name] for name, x in others.items()])
            and all([type(x) is Tensor for x in (ids, positions)])
            and (mask is None or mask.shape == (len(ids), self.cache.tokens + self.cache.steps + 1))
            and ids.shape == self.ids.shape
            and positions.equal(self.first_positions + (self.cache.tokens + self.cache.steps - self.first_tokens))
            and (self.ahead is None or ids.equal(self.ids))
        )

    def logits_after(self, ids: Tensor) -> Tensor:
        """They last until the next step."""
        if self._catch_up() and self.logits is not None:
            logits = self.logits
        else:
            self.ids.copy_(ids)
            if self.cache.steps == self.cache.room:
                self.retire_graph()
                self.cache.grow()
            logits = self._next_logits()
        self.cache.steps += 1
        return logits
