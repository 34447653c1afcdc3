"""`explain`, which reports what each part of a patched model did in a call."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from flashnorm.integrations import generations
from flashnorm.integrations.patching import REPLACED, known_layers, overrides_forward
from flashnorm.runtime.plan import Plan
from flashnorm.spec import require_type

FUSED, ROWWISE, OWN_CODE, PYTORCH = "fused", "row-wise", "own code", "pytorch"
REFERENCE, NOTHING = "reference", "nothing to fuse"
_UNFUSED = {
    "norm": (ROWWISE, "a row-wise pass beside cuBLAS"),
    "activation": (ROWWISE, "the activation takes a pass beside cuBLAS"),
    "residual": (PYTORCH, "cuBLAS adds the residual"),
    "adapters": (PYTORCH, "cuBLAS adds the adapters"),
    "softmax": (ROWWISE, "a row-wise pass over each chunk of logits"),
}


class _Fields(NamedTuple):
    layer: str
    part: str
    reason: str | None  # why it is not fused


class Finding(_Fields):
    """Beside its three fields it has a `route`, and the `text` that is printed."""

    route: str
    text: str


def _finding(layer: str, part: str, route: str, text: str, reason: str | None = None, remark: str = "") -> Finding:
    finding = Finding(layer, part, reason)
    finding.route, finding.text = route, (text if reason is None else f"{text}, since {reason}") + remark
    return finding


class Report(tuple[Finding, ...]):
    """Prints a line for each kind of finding, and for each list of layers if the model has several."""

    def __str__(self) -> str:
        towers = {finding.layer: re.sub(r"\.?\d+$", "", finding.layer) for finding in self}
        has_towers = len({tower for layer, tower in towers.items() if tower != layer}) > 1
        names: dict[tuple[str, str, str], list[str]] = {}
        for finding in self:
            names.setdefault((towers[finding.layer] * has_towers, finding.part, finding.text), []).append(finding.layer)
        lines = []
        for (tower, part, text), alike in names.items():
            layers = f"{len(alike)} layers{' of ' * bool(tower)}{tower}" if len(alike) > 1 else alike[0]
            lines.append(f"{part:<17} {layers}: {text}")
        return "\n".join(lines)

    __repr__ = __str__


class _Outcome(NamedTuple):
    route: str
    text: str
    reason: str | None = None
    remark: str = ""


def _without_kernels(plan: Plan, on_gpu: bool) -> _Outcome | None:
    (reason, *_), name = [*plan.route.unfused.values(), None], plan.route.name
    if name == "reference" and not on_gpu:
        return _Outcome(REFERENCE, "fused on a GPU; here the reference runs")
    return _Outcome(PYTORCH, "PyTorch's operators", reason) if name in ("reference", "composed", "pytorch") else None


def _of_linears(plan: Plan | None, on_gpu: bool) -> _Outcome:
    if plan is None or (plan.route.name == "cublas" and not plan.route.unfused):
        return _Outcome(NOTHING, "plain linear layers, with no norm to fuse")
    if (outcome := _without_kernels(plan, on_gpu)) is not None:
        return outcome
    if unfused := plan.route.unfused:
        part = next(iter(unfused))
        beside = (
            "a skinny GEMM, then a row-wise pass"
            if plan.route.name == "skinny"
            else "a row-wise pass, then a fused GEMM"
        )
        route, text = _UNFUSED[part] if plan.route.name == "cublas" else (ROWWISE, beside)
        return _Outcome(route, text, unfused[part])
    backward = plan.backward()
    late = backward is not None and backward.route.unfused
    return _Outcome(FUSED, "fused into the GEMM" + ("; its backward is a row-wise pass" if late else ""))


def _precisions(is_head: bool, plan: Plan | None) -> str:
    """Where FP8 is allowed."""
    passes = {"forward": plan, "backward": plan and plan.backward()}
    found = {name: x.route.precision for name, x in passes.items() if x and x.route.precision}
    if is_head and "forward" in found:  # which computes the gradients too, and only those take FP8
        found = {"backward": found["forward"]}
    return "".join([f"; {name} in {precision}" for name, precision in found.items()])


def _of_qk(passes: Plan | None, attention: Plan | None, on_gpu: bool) -> _Outcome:
    """`passes` is the plan of a norm or rotation that ran before attention."""
    if (plan := attention or passes) is None:
        return _Outcome(NOTHING, "no norm or rotation that the kernels take")
    if (outcome := _without_kernels(plan, on_gpu)) is not None:
        return outcome
    unfused = dict(attention.route.unfused) if attention else {"q_norm": "attention keeps its code"}
    if passes is not None and passes.route.unfused:
        unfused = dict(passes.route.unfused)
    elif passes is not None:
        unfused.setdefault("k_norm", "the cache or a later layer takes its result")
    if "q_norm" in unfused:
        return _Outcome(ROWWISE, "row-wise passes beside attention", unfused["q_norm"])
    keys = f"; k takes a row-wise pass, since {unfused['k_norm']}" if "k_norm" in unfused else ""
    return _Outcome(FUSED, f"fused into attention{keys}")


def _outcomes(handle: Any) -> Iterator[tuple[str, _Outcome]]:
    from flashnorm.integrations import notes  # noqa: PLC0415

    taken = notes.resolve(handle)
    found = {site: x if isinstance(x, str) else notes.plan_in(x) for site, x in taken.outcomes.items()}
    by_part: dict[str, list[tuple[str | None, Plan | None]]] = {}
    for number, site in enumerate(taken.sites):
        known = found.get(number)
        entry = (known, None) if isinstance(known, str) else (None, known)
        by_part.setdefault(site.part, []).append((site.obstacle or entry[0], entry[1]))
    attention = by_part.get(notes.ATTENTION, [(None, None)])[0][1]
    for part in [part for part in notes.EVERY_PART if part in by_part]:
        entries = by_part[part]
        if part == notes.QK:
            entries = [(next((reason for reason, _ in entries if reason), None), entries[0][1])]
        for reason, plan in entries:
            if reason is not None and part != notes.QK and plan is not None and plan.route.name == "row-wise":
                yield part, _Outcome(ROWWISE, "a row-wise pass beside the model's linear layers", reason)
            elif reason is not None:
                yield part, _Outcome(OWN_CODE, OWN_CODE, reason)
            elif part == notes.QK:
                yield part, _of_qk(plan, attention, taken.on_gpu)
            elif part == notes.ATTENTION and plan is not None:
                fused = _Outcome(FUSED, f"fused, in the {plan.route.name} kernels")
                yield part, _without_kernels(plan, taken.on_gpu) or fused
            else:
                outcome = _of_linears(plan, taken.on_gpu)
                yield part, outcome._replace(remark=_precisions(part == notes.LOSS, plan))


def _of_last_call(name: str, module: nn.Module, state: Any, whole: str) -> list[Finding]:
    if state.last is None:
        return [_finding(name, whole, OWN_CODE, OWN_CODE, REPLACED if "forward" in vars(module) else "it did not run")]
    return [_finding(name, part, *outcome) for part, outcome in _outcomes(state.last)]


def _findings(name: str, layer: Any) -> list[Finding]:
    if hasattr(layer, "flashnorm_recipe"):
        return _of_last_call(name, layer, layer.flashnorm_state, "whole layer")
    reason = REPLACED if "forward" in vars(layer) or overrides_forward(layer) else "it is not patched"
    return [_finding(name, "whole layer", OWN_CODE, OWN_CODE, reason)]


def _of_generate(name: str, module: nn.Module) -> list[Finding]:
    """If that was its last call."""
    memory = generations.of_models.get(module)
    if memory is None or memory.last is None or memory.notes_after != generations.latest_notes(module):
        return []
    is_served, reason = memory.last
    text = f"{'captured' if reason is None else 'eager'} steps on a preallocated cache"
    if is_served and not next(module.parameters()).is_cuda:
        return [_finding(name, "generate", REFERENCE, f"{text} on a GPU; here the reference runs", reason)]
    return [_finding(name, "generate", *(FUSED, text) if is_served else (OWN_CODE, OWN_CODE), reason)]


def _layer_of(*paths: str) -> str:
    """A path up to its first number, as in "blocks.3"."""
    numbered = [found[0] for path in paths if (found := re.match(r"(.*?\.)??\d+(?=\.|$)", path))]
    return next(filter(None, (*numbered, *reversed(paths))), "model")


def _is_compiled(model: Any) -> bool:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    wrapped = [model, *modules, *[x.forward for x in modules], *[x._compiled_call_impl for x in modules]]
    is_patched = any(hasattr(x, "flashnorm_recipe") for x in modules)
    return not is_patched and any(hasattr(x, "_torchdynamo_orig_callable") for x in wrapped)


def explain_graphs(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Report | None:
    """None unless the call runs a graph of our backend. Blocks share a graph, so its parameters tell them apart."""
    if not _is_compiled(model):
        return None
    from flashnorm.integrations import notes  # noqa: PLC0415

    calls: list[Any] = []
    notes.listeners.append(calls)
    try:
        model(*args, **kwargs)
    finally:
        notes.listeners[:] = [other for other in notes.listeners if other is not calls]
    parameters = model.named_parameters() if isinstance(model, nn.Module) else ()
    owners = {id(x): name.replace("_orig_mod.", "").split(".")[:-1] for name, x in parameters}
    findings = []
    for places, arguments in calls:
        scope = ".".join(os.path.commonprefix([owners[id(x)] for x in arguments if id(x) in owners]))  # noqa: RUF071
        findings += [
            _finding(_layer_of(scope, place.module), part, *outcome)
            for place in places
            for part, outcome in _outcomes(place.notes)
        ]
    return Report(findings) if calls else None


def explain(model: nn.Module, *args: Any, **kwargs: Any) -> Report:
    """Tells for each part of each layer whether it was fused, or why not.

    With no inputs, it reports on the model's last real call, compiled or not. With inputs, it runs
    `model(*args, **kwargs)` eagerly and without gradients; mode, autocast and backend are the caller's.

    A model or function that is compiled with `backend="flashnorm"` needs its inputs, and runs as it would in training.
    """
    if (args or kwargs) and (report := explain_graphs(model, args, kwargs)) is not None:
        return report
    require_type("model", model, nn.Module, "a torch.nn.Module")
    layers = known_layers(model)
    states = {
        layer.flashnorm_state: layer.flashnorm_state.last for _, layer in layers if hasattr(layer, "flashnorm_state")
    }
    losses = [(name or "model", x) for name, x in model.named_modules() if "flashnorm_loss" in vars(x)]
    states |= {x.flashnorm_loss: x.flashnorm_loss.last for _, x in losses}
    if not args and not kwargs and not any(states.values()):
        raise ValueError("explain needs the model's inputs too, as in explain(model, **batch), until it has run")
    try:
        if args or kwargs:
            for state in states:
                state.last = None
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                model(*args, **kwargs)
        findings = [finding for name, layer in layers for finding in _findings(name, layer)]
        for name, module in losses:
            findings += _of_last_call(name, module, module.flashnorm_loss, "loss")
        findings += [x for name, module in model.named_modules() for x in _of_generate(name or "model", module)]
        return Report(findings)
    finally:
        for state, last in states.items():
            state.last = last
