"""Which part of a layer each linear layer belongs to, and why one that is left is not fused."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from flashnorm.fusion.nodes import BranchEnd
from flashnorm.integrations import notes
from flashnorm.integrations.reading.graph import Step
from flashnorm.integrations.transformers.mlps import input_of
from flashnorm.integrations.transformers.modules import NormModule, is_linear_call, is_norm_call
from flashnorm.integrations.transformers.rewrite import Rewrite

SUM = "{} + {}"
_INPUTS = ("0", "hidden_states")  # the argument whose dtype a program is for
_STAYS_FP32 = "autocast or its weight's dtype keeps this norm in fp32"


def is_attention_path(path: str) -> bool:
    return any(word in path.split(".", maxsplit=1)[0].lower() for word in ("attn", "attention", "mixer"))


def _first_reason(*found: object) -> str | None:
    return next((x for x in found if isinstance(x, str)), None)


class Left(NamedTuple):
    step: Step  # a linear layer
    part: str
    reason: str | None  # None if there is nothing to fuse
    norm: NormModule | None = None  # before it, if a pass of ours can still take that


class Reasons:
    """It reads the steps before any of them is replaced."""

    def __init__(self, rewrite: Rewrite, of_attention: set[Step]) -> None:
        self.rewrite, self.modules, self.of_attention = rewrite, rewrite.modules, of_attention
        linears = [*filter(is_linear_call, rewrite.graph.steps)]
        self.starts = {step: found for step in linears if (found := self.of_start(step)) is not None}
        self.ends = {step: found for step in linears if (found := self.of_end(step)) is not None}

    def part(self, step: Step, *, is_input: bool) -> str:
        of_attention, of_mlp = (notes.ATTENTION_INPUT, notes.ATTENTION_OUTPUT), (notes.MLP_INPUT, notes.MLP_OUTPUT)
        return (of_attention if step in self.of_attention else of_mlp)[not is_input]

    def norm(self, step: Step | None) -> NormModule | str | None:
        found = None if step is None else self.modules.norm(step)
        is_by_head = isinstance(found, NormModule) and found.weight_rank > 1
        return "its norm has a weight for each head" if is_by_head else found

    def after(self, step: Step) -> Step | None:
        """Its only user, past a dropout that can be fused."""
        user = self.rewrite.only_user(step)
        return self.rewrite.only_user(user) if user and self.modules.dropout(user) is not None else user

    def is_fp32(self, step: Any) -> bool:
        """Whether it is known to be: the layer's fp32 input, or what sums and norms have made of that."""
        if is_norm_call(step):
            return isinstance(norm := self.norm(step), NormModule) and norm.keeps_fp32 and self.is_fp32(input_of(step))
        if isinstance(step, Step) and step.template == SUM:
            return any(map(self.is_fp32, step.operands))
        return isinstance(step, Step) and step.name in _INPUTS and self.modules.dtypes.stream == torch.float32

    def keeps_dtype(self, step: Step, norm: NormModule) -> bool:
        """An fp32 result that only goes into an fp32 sum is as good. And a post-norm keeps an fp32 stream in fp32."""
        user, dtypes, uses = self.after(step), self.modules.dtypes, self.rewrite.uses
        is_post_norm = len(uses(input_of(step))) == 1 and not all(map(is_linear_call, uses(step)))
        is_summed = is_linear_call(input_of(step)) and user is not None and user.template == SUM
        return (
            norm.keeps_dtype or (is_summed and dtypes.stream != dtypes.compute) or (is_post_norm and self.is_fp32(step))
        )

    def linear(self, step: Step) -> str | None:
        return _first_reason(self.modules.linear(step))

    def of_start(self, step: Step) -> Left | None:
        """For the first of the linear layers on a norm, or on the residual stream."""
        source = input_of(step)
        uses = self.rewrite.uses(source)
        siblings = [*filter(is_linear_call, uses)]
        is_stream = source.kind or is_norm_call(source) or any(user.template == SUM for user in uses)
        if step is not siblings[0] or not is_stream:
            return None
        norm = self.norm(source) if is_norm_call(source) and len(siblings) == len(uses) else None
        reason = _first_reason(norm, *map(self.linear, siblings))
        takes_pass = reason is not None and isinstance(norm, NormModule) and norm.keeps_dtype
        return Left(step, self.part(step, is_input=True), reason, norm if takes_pass else None)  # type: ignore[arg-type]

    def of_end(self, step: Step) -> Left | None:
        """For a linear layer that a residual's sum follows, or that something else parts from one."""
        only_user, part = self.rewrite.only_user, self.part(step, is_input=False)
        early = user if is_norm_call(user := only_user(step)) else None
        total = self.after(early or step)
        if total is not None and total.template != SUM:
            following = only_user(total)
            is_between = following is not None and following.template == SUM and not is_linear_call(total)
            return Left(step, part, self.in_between(total)) if is_between or self.is_dropout(total) else None
        if total is None:
            return None
        beside = early or (late if is_norm_call(late := only_user(total)) else None)
        stays_fp32 = isinstance(norm := self.norm(beside), NormModule) and beside and not self.keeps_dtype(beside, norm)
        return Left(step, part, _first_reason(self.linear(step), norm, _STAYS_FP32 if stays_fp32 else None))

    @staticmethod
    def is_dropout(step: Step) -> bool:
        return step.callee is not None and (isinstance(step.callee.value, nn.Dropout) or step.callee.name == "dropout")

    def in_between(self, step: Step) -> str:
        if step.callee is not None and self.is_dropout(step):
            return step.located(f"{step.callee.name} has hooks, works in place, or has a rate that the layer computes")
        what = "another operation" if step.callee is None else step.callee.name
        return step.located(f"{what} stands between its last linear layer and the residual")

    def fused(self, fusion: Any) -> list[tuple[str, str | None]]:
        """The parts that it is. Each comes with the reason why a norm beside it was left, if there is one."""
        if isinstance(fusion, BranchEnd):
            if fusion.add is None and fusion.norm is None:
                return []
            left, part = self.ends.pop(fusion.linear.result, None), self.part(fusion.linear.result, is_input=False)
            reason = left.reason if left and fusion.norm is None and fusion.gate is None else None
            return [(part, None), (part, reason)] if reason else [(part, None)]
        steps = [linear.result for linear in fusion.linears]
        reasons = [left.reason for step in steps if (left := self.starts.pop(step, None))]
        return [(part, _first_reason(*reasons)) for part in dict.fromkeys(self.part(x, is_input=True) for x in steps)]

    def left(self) -> Iterator[Left]:
        for left in self.ends.values():
            yield left._replace(reason=left.reason or left.step.located("other code runs between it and the sum"))
        for left in self.starts.values():
            if left.step in self.rewrite.graph.steps:
                is_fused_before = left.norm is not None and not is_norm_call(input_of(left.step))
                reason = f"{left.reason}; its norm is fused into the GEMM before" if is_fused_before else left.reason
                yield Left(left.step, left.part, reason, None if is_fused_before else left.norm)
