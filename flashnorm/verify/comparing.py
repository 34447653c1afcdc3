"""`compare`, which puts the peers beside a user's own call: values, time and memory."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from flashnorm.integrations.unpatching import is_patched
from flashnorm.verify import chart, model_steps, timing
from flashnorm.verify.accuracy import Error
from flashnorm.verify.chart import MODES, best
from flashnorm.verify.checking import FirstRun, first_run, heading, saw_only_the_reference
from flashnorm.verify.contenders import OURS, Contenders
from flashnorm.verify.invocation import Invocation
from flashnorm.verify.tables import aligned

_LARGEST_DIFFERENCE = 0.05  # several times what rounding to bf16 gives
_NEGLIGIBLE = 2**-16  # of the largest gradient: what fp32's rounding leaves where terms cancel
_LEVEL = 1.02  # times that are closer than this are within the noise
_ROLES = {
    "fused": "{}",
    "unfused": "{} + norms",
    "bare": "{}, no norms",
    "own unfused": "{} + norms",
    "own bare": "{}, no norms",
}


def _label(contender: str) -> str:
    role, implementation = contender.split(": ")
    return _ROLES[role].format(implementation)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Figures are by contender. True unless a peer's values differ from ours by more than rounding explains."""

    call: str
    device: str
    routes: tuple[str, ...]
    microseconds: dict[str, dict[str, float]]  # of "forward" and "train"
    peak_bytes: dict[str, int]  # of a training step, on a GPU
    differences: dict[str, dict[str, float]]  # relative L2, of each output and gradient
    agree: bool
    notes: dict[str, str]  # why a peer is missing, or what it computes instead
    model: model_steps.ModelSteps | None = None  # for a patched model: its step beside the stock model's

    def speedup(self, mode: str) -> float:
        """Over the fastest peer with compiled norms."""
        return best(self.microseconds[mode], "unfused") / self.microseconds[mode][OURS]

    def hidden(self, mode: str) -> float | None:
        """The share of the norms' time that is gone, or None if they took too little to tell."""
        bare, unfused = (best(self.microseconds[mode], role) for role in ("bare", "unfused"))
        return (unfused - self.microseconds[mode][OURS]) / (unfused - bare) if unfused > _LEVEL * bare else None

    def _verdict_on(self, mode: str) -> str:
        times, ratio, hidden = self.microseconds[mode], self.speedup(mode), self.hidden(mode)
        peer = _label(min((name for name in times if name.startswith("unfused")), key=times.__getitem__))
        if ratio < 1 / _LEVEL:
            return f"{MODES[mode]}: flashnorm is SLOWER, taking {1 / ratio:.2f} times as long as {peer}."
        if ratio <= _LEVEL:
            return f"{MODES[mode]}: flashnorm is level with {peer}."
        share = "" if hidden is None else f", and hides {hidden:.0%} of the norms' time"
        return f"{MODES[mode]}: flashnorm is {ratio:.2f} times as fast as {peer}{share}."

    @property
    def verdict(self) -> str:
        lines = [self._verdict_on(mode) for mode in MODES] + ([self.model.verdict] if self.model else [])
        if saw_only_the_reference(self.routes):
            lines = ["This saw the reference, and no kernel ran, so the times say nothing about flashnorm's speed."]
        differ = "The values DIFFER by more than rounding explains: flashnorm.check tells whether ours are right."
        return "\n".join(lines if self.agree else [*lines, differ])

    def __bool__(self) -> bool:
        return self.agree

    def __repr__(self) -> str:
        costs = [["", "forward, µs", "training step, µs", "peak MiB" if self.peak_bytes else ""]]
        for name in self.microseconds["train"]:
            memory = f"{self.peak_bytes[name] / 2**20:.0f}" if self.peak_bytes else ""
            costs.append([_label(name), *(f"{self.microseconds[mode][name]:.0f}" for mode in MODES), memory])
        sections = [heading(self.call, self.device, self.routes), aligned(costs)]
        if self.differences:
            columns = self.differences.values()
            rows = [[name, *(f"{column[name]:.1e}" for column in columns)] for name in next(iter(columns))]
            sections.insert(1, aligned([["difference from", *map(_label, self.differences)], *rows]))
        sections += [aligned(self.model.rows())] if self.model else []
        notes = "\n".join(f"{name}: {note}" for name, note in self.notes.items())
        return "\n\n".join(filter(None, [*sections, notes, self.verdict]))

    def write_json(self, path: str | os.PathLike[str]) -> None:
        ratios = {name: {mode: getattr(self, name)(mode) for mode in MODES} for name in ("speedup", "hidden")}
        figures = (
            dataclasses.asdict(self) | ratios | {"verdict": self.verdict, "model": self.model and self.model._asdict()}
        )
        Path(path).write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Needs matplotlib. The path's ending picks the format."""
        chart.draw({"": self.microseconds}, f"{self.call}\non {self.device}", path)


def _progress(message: str) -> None:
    if not os.environ.get("FLASHNORM_QUIET"):
        print(f"flashnorm: {message}", file=sys.stderr, flush=True)


def _root_mean_square(x: torch.Tensor) -> float:
    return float(x.float().square().mean().sqrt().nan_to_num(posinf=0.0))


class _Field:
    """The contenders that can run a call, and how their values differ from ours."""

    def __init__(self, contenders: Contenders, ours: FirstRun) -> None:
        self.contenders, self.ours, self.names, self.agree = contenders, ours, [OURS], True
        self.differences: dict[str, dict[str, float]] = {}
        self.notes: dict[str, str] = {}

    def enter(self, implementation: str, prefix: str = "") -> bool:
        """Returns whether it ran, and computed what we do."""
        unfused, bare = (f"{prefix}{role}: {implementation}" for role in ("unfused", "bare"))
        _progress(f"running {implementation}, which may compile first")
        try:
            values = self.contenders.values(unfused)
            self.contenders.train(bare)
        except Exception as error:  # each peer refuses in its own way
            if implementation in ("PyTorch", "cuBLAS"):
                raise
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            self.notes[implementation] = f"left out: {reason}"
            return False
        self.names += [unfused, bare]
        if implementation == "flash-attn" and self.contenders.peer(unfused).activations != {"softmax"}:
            self.notes[implementation] = "it has only softmax, so its times are for that, over the same shapes"
            return False
        if self.contenders.peer(unfused).gathers_cache:
            self.notes[implementation] = "its times include gathering the cache, which it might read in place"
        if not self.ours.is_random:
            self._compare_values(unfused, values)
        return True

    def _compare_values(self, contender: str, values: Mapping[str, torch.Tensor]) -> None:
        found = self.differences[contender] = {}
        pairs = {name: (x, values.get(name, torch.zeros_like(x))) for name, x in self.ours.results.items()}
        sizes = {name: max(map(_root_mean_square, pair)) for name, pair in pairs.items() if name.startswith("d ")}
        for name, (x, other) in pairs.items():
            found[name] = Error.of(x, other.double()).whole
            # An exact gradient may be 0, as for a key's bias or a query with one key. Both sides then hold rounding.
            is_rounding = name in sizes and (
                x.dim() == 1 or name.endswith("bias") or 0 < sizes[name] < _NEGLIGIBLE * max(sizes.values())
            )
            self.agree &= is_rounding or found[name] < _LARGEST_DIFFERENCE


def measure(
    contenders: Contenders, names: list[str], runs: int = 30
) -> tuple[dict[str, dict[str, float]], dict[str, int]]:
    """Each mode's µs, and the peak bytes of a training step."""
    steps: dict[str, dict[str, timing.Step]] = {
        mode: {name: functools.partial(getattr(contenders, mode), name) for name in names} for mode in MODES
    }
    if contenders.invocation.device.type != "cuda":
        return {mode: timing.cpu_microseconds(steps[mode]) for mode in MODES}, {}
    with torch.cuda.device(contenders.invocation.device):
        times = {mode: timing.side_by_side(steps[mode], runs) for mode in MODES}
        return times, {name: timing.peak_bytes(step) for name, step in steps["train"].items()}


def compare_invocation(
    invocation: Invocation, *, with_own_attention: bool = False, with_all: bool = False
) -> Comparison:
    """`with_own_attention` adds our kernel as a peer, which shows what fusion alone is worth. `with_all` adds
    PyTorch's own kernels even where flash-attn or cuDNN serves the call."""
    _progress("running flashnorm")
    field = _Field(Contenders(invocation), ours := first_run(invocation))
    on_gpu = invocation.device.type == "cuda"
    attends = on_gpu and field.contenders.has_attention()
    if not attends:
        field.enter("cuBLAS" if on_gpu else "PyTorch")
    elif field.contenders.peer("bare: nothing").has_bias:
        for implementation in ("PyTorch", "FlexAttention", "Inductor"):
            field.enter(implementation)
    elif not any([field.enter("flash-attn"), field.enter("cuDNN")]) or ours.is_random or with_all:
        for implementation in ("PyTorch", "efficient attention")[: 1 + with_all]:
            field.enter(implementation)
    if attends and with_own_attention:
        field.enter("flashnorm", "own ")
    if ours.is_random:
        field.notes["values"] = "not compared, since the call draws random numbers"
    _progress(f"timing {len(field.names)} contenders in turns")
    times, peaks = measure(field.contenders, field.names)
    steps = model_steps.measure(invocation) if is_patched(invocation.function) else None
    figures = times, peaks, field.differences, field.agree, field.notes, steps
    return Comparison(str(invocation), ours.device, ours.routes, *figures)


def compare(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `function(*args, **kwargs)` as it is, and with flash-attn, cuDNN or cuBLAS in place of our functions.

    Each peer runs bare, and with its norms under torch.compile. The result prints as tables of differences, times and
    memory, and ends with a verdict. For a patched model it also times the stock model's step by the wall clock.
    Progress goes to stderr, unless FLASHNORM_QUIET is set.
    """
    return compare_invocation(Invocation(function, *args, **kwargs))
