"""A patched model's step beside the stock model's, for `compare`."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from flashnorm.integrations.unpatching import as_stock
from flashnorm.verify import timing
from flashnorm.verify.chart import MODES
from flashnorm.verify.invocation import Invocation

PATCHED, STOCK = "patched", "stock"


class ModelSteps(NamedTuple):
    milliseconds: dict[str, dict[str, float]]  # by mode, then by PATCHED and STOCK
    peak_bytes: dict[str, int]  # of a training step, on a GPU

    def speedup(self, mode: str) -> float:
        return self.milliseconds[mode][STOCK] / self.milliseconds[mode][PATCHED]

    def rows(self) -> list[list[str]]:
        rows = [["by the wall clock", "forward, ms", "training step, ms", "peak MiB" if self.peak_bytes else ""]]
        for name in (PATCHED, STOCK):
            memory = f"{self.peak_bytes[name] / 2**20:.0f}" if self.peak_bytes else ""
            rows.append([f"{name} model", *(f"{self.milliseconds[mode][name]:.1f}" for mode in MODES), memory])
        return rows

    @property
    def verdict(self) -> str:
        train, forward = self.speedup("train"), self.speedup("forward")
        return (
            f"The patched model runs at {train:.2f} times the stock one's speed in training, and {forward:.2f} forward."
        )


def _train(invocation: Invocation) -> None:
    """From the first output alone, which is the loss if there is one: only the stock model may have logits."""
    with torch.enable_grad():
        first = next(iter(invocation.outputs().values()))
    if first.requires_grad:
        torch.autograd.grad(first, [*invocation.leaves.values()], torch.ones_like(first), allow_unused=True)


def measure(invocation: Invocation) -> ModelSteps:
    """For a patched model that has run. The one model takes both roles in turn, so this needs no copy of it."""
    model: Any = invocation.function
    with contextlib.ExitStack() as unpatched:
        role = PATCHED

        def step_as(name: str, step: timing.Step) -> None:
            """An untimed step comes before each timed one, and pays for the change."""
            nonlocal role
            if name != role:
                unpatched.enter_context(as_stock(model)) if name == STOCK else unpatched.close()
                role = name
            step()

        own: dict[str, timing.Step] = {"forward": invocation.forward, "train": functools.partial(_train, invocation)}
        steps: Any = {mode: {x: functools.partial(step_as, x, own[mode]) for x in (PATCHED, STOCK)} for mode in MODES}
        if invocation.device.type != "cuda":
            times, peaks = {mode: timing.cpu_microseconds(steps[mode]) for mode in MODES}, {}
        else:
            with torch.cuda.device(invocation.device):
                times = {mode: timing.wall_microseconds(steps[mode]) for mode in MODES}
                peaks = {name: timing.peak_bytes(step) for name, step in steps["train"].items()}
    return ModelSteps({mode: {name: time / 1e3 for name, time in times[mode].items()} for mode in MODES}, peaks)
