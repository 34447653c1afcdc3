"""Finds the norms, activations and sums beside a layer's linear layers, and puts calls of `parts` in their place."""

from typing import Any, NamedTuple

from torch import nn

from flashnorm.integrations import notes, parts
from flashnorm.integrations.reading.graph import ITEM, Step
from flashnorm.integrations.transformers import attending
from flashnorm.integrations.transformers.mlps import input_of, mlp_before
from flashnorm.integrations.transformers.modules import Linear, NormModule, is_linear_call, is_norm_call
from flashnorm.integrations.transformers.rewrite import NOTES, Rewrite

_SUM = "{} + {}"
_WIDENS = "autocast or its weight's dtype keeps this norm in fp32"


def is_attention_path(path: str) -> bool:
    return any(word in path.split(".", maxsplit=1)[0].lower() for word in ("attn", "attention", "mixer"))


def _first_obstacle(*found: object) -> str | None:
    return next((x for x in found if isinstance(x, str)), None)


def _argument(linear: Linear) -> tuple[Any, ...]:
    return *linear[:3], tuple([adapter[:3] for adapter in linear.adapters])


class _Closing(NamedTuple):
    """What follows a branch's last linear layer: perhaps a norm, the sum with the residual, and perhaps a norm."""

    early: Step | None
    total: Step
    late: Step | None
    residual: Step
    norm: NormModule | None
    obstacle: str | None

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.early, self.total, self.late) if step is not None]


class Linears:
    def __init__(self, rewrite: Rewrite, attention: list[Step], compiled: bool) -> None:
        """`attention` has the steps that compute it."""
        self.rewrite, self.graph, self.modules, self.compiled = rewrite, rewrite.graph, rewrite.modules, compiled
        self.residuals: set[Step] = set()  # the steps that take a residual, and so never change it
        self.normalised: set[Step] = set()  # results of pre-norms that were fused into the GEMM before them
        calls = [step for step in self.graph.steps if is_linear_call(step) or step in attention]
        self.of_attention = {step for step in calls if step.callee and is_attention_path(step.callee.path or "")}
        if attention:
            self.of_attention |= {*calls[: calls.index(attention[0]) + 2]}

    def run(self) -> None:
        for find in (self.mlp, self.close, self.open):
            for step in filter(is_linear_call, [*self.graph.steps]):
                if step in self.graph.steps:
                    find(step)

    def uses(self, value: Step) -> list[Step]:
        return [step for step in self.graph.users(value) if not step.reads_sizes]

    def feeds_only_linears(self, value: Step) -> bool:
        return all(map(is_linear_call, self.uses(value)))

    def norm(self, step: Step | None) -> NormModule | str | None:
        found = None if step is None else self.modules.norm(step)
        return (
            "its norm has a weight for each head" if isinstance(found, NormModule) and found.weight_rank > 1 else found
        )

    def opened(self, steps: list[Step]) -> list[Linear] | str:
        linears = [self.modules.linear(step) for step in steps]
        if (obstacle := _first_obstacle(*linears)) is not None:
            return obstacle
        found = [x for x in linears if isinstance(x, Linear)]
        dropouts = [adapter.dropout for linear in found for adapter in linear.adapters if adapter.dropout]
        return f"{dropouts[0].path} is active" if dropouts else found

    def closing(self, step: Step) -> _Closing | None:
        rewrite = self.rewrite
        early = user if is_norm_call(user := rewrite.only_user(step)) else None
        total = rewrite.only_user(early) if early else user
        if total is None or total.template != _SUM or not all(isinstance(x, Step) for x in total.operands):
            return None
        residual = next(x for x in total.operands if x is not (early or step))
        following = None if early else next(iter(self.graph.users(total)), None)
        late = following if is_norm_call(following) else None
        norm = self.norm(early or late)
        if late and rewrite.only_user(total) is None:
            # A pre-norm. It costs less in the GEMMs after it, and the sum is worth fusing without it.
            opens = self.feeds_only_linears(late) and not isinstance(self.opened(self.uses(late)), str)
            if opens or not (isinstance(norm, NormModule) and norm.keeps_dtype):
                late = norm = None
        widens = isinstance(norm, NormModule) and not norm.keeps_dtype and (late or not self.sum_is_fp32())
        obstacle = _first_obstacle(norm, _WIDENS if widens else None)
        return _Closing(early, total, late, residual, None if isinstance(norm, str) else norm, obstacle)

    def why_open_ended(self, step: Step) -> str | None:
        user = self.rewrite.only_user(step)
        return (
            f"{user.callee.path} is active"
            if user and user.callee and isinstance(user.callee.value, nn.Dropout)
            else None
        )

    def close(self, step: Step) -> None:
        rewrite, part = self.rewrite, notes.ATTENTION_OUTPUT if step in self.of_attention else notes.MLP_OUTPUT
        if (closing := self.closing(step)) is None:
            if (reason := self.why_open_ended(step)) is not None:
                rewrite.site(part, reason)
            return
        linear = self.modules.linear(step)
        if (obstacle := _first_obstacle(linear, closing.obstacle)) is not None:
            rewrite.site(part, obstacle)
        else:
            assert isinstance(linear, Linear)
            self.fuse_close(rewrite.site(part), step, linear, closing)

    def are_consecutive(self, *steps: Step) -> bool:
        """Then no other step can change a value that they read."""
        places = [self.graph.steps.index(step) for step in steps]
        return all(step in steps or step.reads_sizes for step in self.graph.steps[min(places) : max(places)])

    def closing_of_mlp(self, last: Step, steps: list[Step]) -> _Closing | None:
        """As much of it as can join the MLP's `steps`."""
        rewrite, closing = self.rewrite, self.closing(last)
        if closing is None:
            if (reason := self.why_open_ended(last)) is not None:
                rewrite.site(notes.MLP_OUTPUT, reason)
            return None
        if closing.late and rewrite.only_user(closing.total) is None:
            closing = closing._replace(late=None, norm=None)
        if closing.obstacle is not None:
            rewrite.site(notes.MLP_OUTPUT, closing.obstacle)
            if closing.late is None:
                return None
            closing = closing._replace(late=None, norm=None, obstacle=None)
        return closing if self.are_consecutive(*steps, *closing.steps) else None

    def mlp(self, last: Step) -> None:
        """With the norm before it and the closing after it, as far as those can be fused."""
        rewrite, mlp = self.rewrite, None if last in self.of_attention else mlp_before(self.rewrite, last)
        if mlp is None or not self.are_consecutive(*mlp.steps):
            return
        x, linears, steps = input_of(mlp.opening[0]), self.opened([*mlp.opening, last]), mlp.steps
        others = [user for user in self.uses(x) if user not in mlp.opening]
        if isinstance(linears, str) or any(map(is_linear_call, others)):  # attention shares the norm
            return
        norm = self.norm(x) if is_norm_call(x) and not others and self.are_consecutive(x, *steps) else None
        sites, results = [rewrite.site(notes.MLP_INPUT, _first_obstacle(norm))], {}
        if isinstance(norm, NormModule):
            steps, results, x = [x, *steps], {x: input_of(x)}, input_of(x)
        after: tuple[Any, ...] = None, None, False
        if (closing := self.closing_of_mlp(last, steps)) is not None:
            after = closing.residual, closing.norm and closing.norm.argument, closing.early is not None
            sites.append(rewrite.site(notes.MLP_OUTPUT))
            steps, last = [*steps, *closing.steps], closing.late or closing.total
        before = x, norm.argument if isinstance(norm, NormModule) else None
        given = *before, tuple(map(_argument, linears)), mlp.activated_half, mlp.activation, *after
        call = rewrite.call(last, parts.mlp, NOTES, tuple(sites), *given)
        if closing is not None and closing.residual is not x:
            self.residuals.add(call)
        rewrite.replace({last: call} | results, *steps)

    def sum_is_fp32(self) -> bool:
        return self.modules.dtypes.stream != self.modules.dtypes.compute

    def attention_before(self, x: Step, *later: Step) -> list[Step]:
        """If x is its reshaped output, and nothing else reads that: attention, the reshaping, and the other steps."""
        only_user, copy = self.rewrite.only_user, x.calls_method("contiguous") and not x.args and not x.kwargs
        reshaping = x.operands[0] if copy else x
        if not isinstance(reshaping, Step) or not reshaping.calls_method("reshape", "view") or reshaping.kwargs:
            return []
        output = reshaping.operands[0]
        call = output.operands[0] if isinstance(output, Step) and output.template == ITEM else None
        if not isinstance(call, Step) or call.callee is None or call.callee.value is not attending.attend:
            return []
        others = [user for user in self.graph.users(call) if user is not output]
        is_private = all(map(only_user, (x, reshaping, output))) and not any(map(self.graph.users, others))
        is_output = output.operands[1] == 0 and attending.PYTORCH not in (call.args or ())
        steps = [call, reshaping, output, x, *others]
        are_items = all(other.template == ITEM for other in others)
        return steps if is_private and is_output and are_items and self.are_consecutive(*steps, *later) else []

    def fuse_close(self, site: int, step: Step, linear: Linear, closing: _Closing) -> None:
        rewrite, x, (early, total, late, residual, norm, _) = self.rewrite, input_of(step), closing
        drops = any(adapter.dropout for adapter in linear.adapters)
        dropped = tuple([rewrite.call(step, a.dropout, x) if a.dropout else x for a in linear.adapters if drops])
        given = NOTES, site, x, _argument(linear), dropped, residual, norm and norm.argument
        keeps_sum = late is not None and rewrite.only_user(total) is None
        opening = [user for user in self.uses(late) if is_linear_call(user)] if late and not keeps_sum else []
        second = self.opened(opening) if len(opening) == 1 and not linear.adapters else ""
        if late and not isinstance(second, str) and not second[0].adapters:
            rewrite.site(notes.MLP_INPUT)
            call = rewrite.call(total, parts.join, *given[:4], *given[5:], _argument(second[0]))
            results = {opening[0]: rewrite.item(total, call, 0), late: rewrite.item(total, call, 1)}
        elif late and keeps_sum:
            call = rewrite.call(total, parts.close_and_normalise, *given)
            results = {late: rewrite.item(total, call, 0), total: rewrite.item(total, call, 1)}
            self.normalised.add(results[late])
        elif not dropped and (steps := self.attention_before(x, step, *closing.steps)):
            end = site, _argument(linear), residual, norm and norm.argument, early is not None
            call = rewrite.call(total, attending.attend_and_close, steps[0].args, steps[1].args, end)
            results = {late or total: rewrite.item(total, call, 0)}
            rewrite.replace({}, *steps)
            readers = {*self.uses(late or total)}
            if len(readers) == 1 and (mlp := readers.pop()).callee and mlp.callee.value is parts.mlp:
                mlp.kwargs["taps"] = rewrite.item(total, call, 1)
        else:
            call = rewrite.call(total, parts.close, *given, early is not None)
            results = {late or total: call}
        self.residuals.add(call)
        rewrite.replace(results, step, early, total)

    def open(self, step: Step) -> None:
        """Perhaps a norm, and all the linear layers that read its result."""
        rewrite, source = self.rewrite, input_of(step)
        part = notes.ATTENTION_INPUT if step in self.of_attention else notes.MLP_INPUT
        steps = [user for user in self.uses(source) if is_linear_call(user)]
        first = source if is_norm_call(source) and self.feeds_only_linears(source) else None
        x = input_of(first) if first else source
        others = [user for user in self.uses(x) if user is not first and user not in steps]
        carries = len(others) == 1 and (others[0] in self.residuals or others[0].template == _SUM)
        carries = carries and self.graph.steps.index(others[0]) > self.graph.steps.index(first or step)
        if step is not steps[0]:
            return
        linears, norm = self.opened(steps), self.norm(first)
        obstacle = _first_obstacle(norm, linears)
        if first is None and not carries:
            if source in self.normalised:
                rewrite.site(part, obstacle and f"{obstacle}; its norm is fused into the GEMM before")
            elif source.kind or any(user in self.residuals or user.template == _SUM for user in others):
                rewrite.site(part, obstacle)
        elif obstacle is None:
            assert not isinstance(linears, str) and not isinstance(norm, str)
            given = rewrite.site(part), x, tuple(map(_argument, linears)), norm and norm.argument, carries
            if len({user in self.of_attention for user in steps}) == 2:  # attention and the MLP side by side
                rewrite.site(notes.MLP_INPUT if step in self.of_attention else notes.ATTENTION_INPUT)
            call = rewrite.call(place := first or step, parts.project, NOTES, *given)
            results = {user: rewrite.item(place, call, index) for index, user in enumerate(steps)}
            if carries:
                self.graph.redirect(x, rewrite.item(place, call, len(steps)), within=others)
            rewrite.replace(results | ({first: x} if first else {}))
        elif first and isinstance(norm, NormModule) and norm.keeps_dtype and not self.compiled:
            site = rewrite.site(part, obstacle)
            rewrite.replace({first: rewrite.call(first, parts.normalise, NOTES, site, x, norm.argument)})
        else:
            rewrite.site(part, obstacle)
