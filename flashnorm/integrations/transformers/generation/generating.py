"""The class of a patched model that generates. transformers' own loop samples, streams and stops; it only gets a
stand-in for the model, which takes the steps after the prompt."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Cache, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutput

from flashnorm.integrations import generations
from flashnorm.integrations.generations import Generations, Outcome
from flashnorm.integrations.transformers.generation import capturing, obstacles
from flashnorm.integrations.transformers.generation.cache import DecodingCache, Unserved
from flashnorm.integrations.transformers.generation.steps import Steps

_OTHER_MODE = Outcome(False, "it searches with beams, an assistant or code of the caller's")


class _StandIn:
    def __init__(self, model: Any, most_tokens: int, memory: Generations) -> None:
        self.model, self.most_tokens, self.memory = model, most_tokens, memory
        self.steps: Steps | None = None
        self.reason: str | None = None  # why the model takes its own
        self.prepare: Callable[[], dict[str, Any]] = dict
        self.has_own_inputs = obstacles.has_own(model, "prepare_inputs_for_generation")  # as under PEFT
        self.ids: Tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """Of transformers' own inputs, our steps need only the token."""
        self.prepare = functools.partial(self.model.prepare_inputs_for_generation, input_ids, **kwargs)
        self.ids = input_ids
        return self.prepare() if self.steps is None or self.has_own_inputs else {}

    def _start(self, inputs: dict[str, Any]) -> Steps:
        name = next((name for name, value in inputs.items() if isinstance(value, Cache)), "")
        reason = obstacles.of_model(self.model) or obstacles.of_cache(inputs.get(name))
        if reason := reason or obstacles.of_inputs(inputs, name):
            raise Unserved(reason)
        tokens = inputs[name].get_seq_length() + 1
        padding = obstacles.left_padding(inputs.get("attention_mask"), inputs["input_ids"], tokens)
        if isinstance(padding, str):
            raise Unserved(padding)
        cache = DecodingCache(inputs[name], padding, self.most_tokens - self.ids.shape[1])
        return Steps(self.model, inputs, name, cache, self.memory)

    def __call__(self, **inputs: Any) -> Any:
        if self.reason is None:
            try:
                if self.steps is not None and self.has_own_inputs and not self.steps.foresaw(inputs):
                    raise Unserved("its prepare_inputs_for_generation changes a step's inputs")
                self.steps = self.steps or self._start(inputs)
                return CausalLMOutput(logits=self.steps.logits_after(inputs.get("input_ids", self.ids[:, -1:])))
            except Unserved as refusal:
                self.reason = str(refusal)
            self.finish()
            inputs = self.prepare() | {"return_dict": True}  # on a cache that is up to date
        return self.model(**inputs)

    def finish(self) -> None:
        steps, self.steps = self.steps, None
        if steps is not None:
            steps.retire_graph()
            steps.cache.hand_back()
        if steps is not None and self.reason is None:
            self.memory.last = Outcome(True, steps.why_uncaptured)
        else:
            self.memory.last = Outcome(False, self.reason or "it ended with the first token")


class _CriteriaThenStep(StoppingCriteriaList):
    """The loop asks these last, and then waits for their answer. By then the GPU has its next step."""

    stand_in: _StandIn

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        are_done = super().__call__(input_ids, *args, **kwargs)
        if self.stand_in.steps is not None:
            self.stand_in.steps.run_ahead(input_ids[:, -1:])
        return are_done


def patched_class(base: Any, rebuild: Callable[[type], nn.Module]) -> Any:
    """`rebuild` makes an empty model of this class from `base`, for a copy or a pickle."""

    @functools.wraps(base.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        memory = generations.of_models.setdefault(self, Generations())
        memory.last = _OTHER_MODE
        with capturing.generating():
            result = base.generate(self, *args, **kwargs)
        memory.notes_after = generations.latest_notes(self)
        return result

    @functools.wraps(base._sample)
    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        config, memory = kwargs.get("generation_config"), generations.of_models.setdefault(self, Generations())
        is_stock = base._sample.__module__ == "transformers.generation.utils"
        if config is None or not is_stock or kwargs.get("synced_gpus"):
            memory.last = Outcome(False, "its loop is the model's own, or keeps several GPUs in step")
            return base._sample(self, *args, **kwargs)
        stand_in = _StandIn(self, config.max_length, memory)
        if type(criteria := kwargs.get("stopping_criteria")) is StoppingCriteriaList:
            kwargs["stopping_criteria"] = _CriteriaThenStep(criteria)
            kwargs["stopping_criteria"].stand_in = stand_in
        try:
            return base._sample(stand_in, *args, **kwargs)
        finally:
            stand_in.finish()

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return rebuild, (base,), self.__getstate__()

    members = {"generate": generate, "_sample": sample, "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), members | {"flashnorm_base": base, "flashnorm_generates": True})
