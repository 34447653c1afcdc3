"""What the rewriting of a layer's linear layers and of its attention share."""

from typing import Any

import torch
from torch import Tensor, nn

from flashnorm.integrations.notes import Site
from flashnorm.integrations.reading.graph import CALL, ITEM, Known, Step, inputs_of, leaves
from flashnorm.integrations.transformers.modules import Modules, is_linear_call, is_norm_call

PARAMETERS = "args, kwargs, notes, readings"
NOTES, READINGS = Known("notes", None), Known("readings", None)


class Rewrite:
    def __init__(self, modules: Modules) -> None:
        self.modules, self.graph = modules, modules.graph
        self.sites: list[Site] = []
        self.fused: set[str] = set()  # the paths of the modules that had a step replaced, and of those that it called

    def site(self, part: str, obstacle: str | None = None) -> int:
        self.sites.append(Site(part, obstacle))
        return len(self.sites) - 1

    def call(self, before: Step, function: Any, *args: Any, **kwargs: Any) -> Step:
        callee = function if isinstance(function, Known) else self.graph.constant(function)
        return self.graph.insert(before, Step(CALL, (callee,), args, kwargs))

    def item(self, before: Step, value: Step, index: int) -> Step:
        return self.graph.insert(before, Step(ITEM, (value, index)))

    def replace(self, results: dict[Step, Any], *others: Step | None) -> None:
        """Each of `results` by its value. The `others` served only them."""
        steps = [step for step in (*results, *others) if step is not None]
        self.graph.remove(*steps)
        for old, new in results.items():
            self.graph.redirect(old, new)
        self.fused |= {step.owner for step in steps} | {x.callee.path for x in steps if x.callee and x.callee.path}

    def uses(self, value: Step) -> list[Step]:
        """Of its values, and not only of its sizes."""
        return [step for step in self.graph.users(value) if not step.reads_sizes]

    def changes_nothing(self, step: Step) -> bool:
        function = step.callee and step.callee.value
        is_ours = str(getattr(function, "__module__", "")).startswith("flashnorm.")
        is_view = step.is_view or any(function is x for x in (torch.chunk, torch.split, torch.unbind))
        return is_view or step.is_arithmetic or is_ours or is_linear_call(step) or is_norm_call(step)

    def steps_with_parameters(self) -> set[Step]:
        """Those that are handed a parameter, a module, or what may be a view of a parameter."""
        found: set[Step] = set()
        for step in self.graph.steps:
            if step.is_view or not self.changes_nothing(step):
                given = [*leaves((step.operands[step.callee is not None :], step.args, step.kwargs))]
                values = [getattr(x.value, "__self__", x.value) for x in given if isinstance(x, Known)]
                values += [getattr(step.callee.value, "__self__", None)] if step.callee else []
                if any(isinstance(x, (Tensor, nn.Module)) for x in values) or found.intersection(inputs_of(step)):
                    found.add(step)
        return found

    def only_user(self, value: Step) -> Step | None:
        users = self.graph.users(value)
        return users[0] if len(users) == 1 else None
