"""Makes one replayed function of each run of our calls in an eager layer, with the views between them.

Where its rehearsal succeeds, the run is one operator: often the whole layer.
"""

import itertools
from collections.abc import Callable
from typing import Any

from flashnorm.fusion.replay import Replayed
from flashnorm.integrations import parts
from flashnorm.integrations.notes import Notes
from flashnorm.integrations.reading.graph import ITEM, Known, Step, inputs_of, leaves
from flashnorm.integrations.transformers import attending
from flashnorm.integrations.transformers.generation import attending as decoding
from flashnorm.integrations.transformers.rewrite import NOTES, Rewrite

_OWN_CODE = (
    2  # among the arguments of `attending.attend` and `attending.rotate`, which read it only if they do not fuse
)
_OURS = (parts.run, parts.normalise, attending.attend, attending.rotate, attending.finish, decoding.attend)


class Run:
    def __init__(self, function: Callable[..., Any]) -> None:
        """`function` takes notes first."""

        def with_notes(*arguments: Any) -> tuple[Any, ...]:
            taken = Notes((), on_gpu=False)
            return *function(taken, *arguments), taken

        self.replayed = Replayed(with_notes)

    def __call__(self, notes: Notes, arguments: tuple[Any, ...], unread: tuple[Any, ...]) -> tuple[Any, ...]:
        results: tuple[Any, ...] = self.replayed(arguments, {}, unread)
        notes.outcomes.update(results[-1].outcomes)
        return results


def _is_ours(step: Step) -> bool:
    return step.callee is not None and any(step.callee.value is function for function in _OURS)


def _read_by(step: Step) -> tuple[Any, ...]:
    has_own_code = step.callee is not None and step.callee.value in (attending.attend, attending.rotate)
    args = (*step.args[:_OWN_CODE], *step.args[_OWN_CODE + 1 :]) if has_own_code and step.args else step.args
    return step.operands, args, step.kwargs


def _outline(rewrite: Rewrite, steps: list[Step]) -> None:
    graph = rewrite.graph

    def given(values: Any) -> list[Any]:
        found = [x for x in leaves(values) if isinstance(x, (Step, Known)) and x is not NOTES and x not in steps]
        return [x for x in dict.fromkeys(found) if not graph.is_constant(x)]

    read = given(tuple(map(_read_by, steps)))
    unread = [x for x in given(tuple([step.args for step in steps])) if x not in read]
    results = [step for step in steps if any(user not in steps for user in graph.users(step))]
    call = rewrite.call(
        steps[0], Run(graph.outlined(steps, [NOTES, *read, *unread], results)), NOTES, (*read,), (*unread,)
    )
    items = [rewrite.item(steps[0], call, i) for i in range(len(results))]
    graph.remove(*steps)
    for result, item in zip(results, items, strict=True):
        graph.redirect(result, item)


def outline_runs(rewrite: Rewrite) -> None:
    def may_join(step: Step) -> bool:
        return _is_ours(step) or step.is_view or step.is_arithmetic

    for joins, group in itertools.groupby([*rewrite.graph.steps], may_join):
        steps = [*group]
        ours = [i for i, step in enumerate(steps) if _is_ours(step)]
        if joins and len(ours) > 1:
            last = steps[ours[-1]]
            items = [step for step in steps[ours[-1] :] if step.template == ITEM and inputs_of(step) == [last]]
            _outline(rewrite, steps[ours[0] : ours[-1] + 1] + items)
