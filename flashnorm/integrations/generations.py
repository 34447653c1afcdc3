"""What a patched model remembers of `generate`. It is kept beside the model, so no copy or pickle has it."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    is_served: bool  # on our cache
    reason: str | None  # why not, or why the step was not captured


class Generations:
    def __init__(self) -> None:
        self.last: Outcome | None = None
        self.notes_after: Any = None  # the layers' when that call ended, to tell whether another has followed
        self.capture_obstacles: dict[Hashable, str | None] = {}  # by the model's modules and settings
        self.spent_graphs: list[Any] = []  # never replayed again. A new capture takes over one's memory pool.


of_models: weakref.WeakKeyDictionary[Any, Generations] = weakref.WeakKeyDictionary()


def latest_notes(model: Any) -> Any:
    """Those of its patched layers, which are new in each call."""
    states = [vars(module).get("flashnorm_state") for module in model.modules()]
    return [state.last for state in states if state is not None]
