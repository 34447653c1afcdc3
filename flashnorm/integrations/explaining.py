"""`explain`, which runs a patched model and reports the plans that its calls took."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashnorm.integrations.patching import known_layers, overrides_forward
from flashnorm.integrations.transformers import plan as layers
from flashnorm.integrations.transformers.families import Branch
from flashnorm.integrations.transformers.layer import LayerCall
from flashnorm.runtime.plan import Plan, recording
from flashnorm.spec import Norm, require_type

FUSED, ROWWISE, OWN_CODE, PYTORCH = "fused", "row-wise", "own code", "pytorch"
REFERENCE, NOTHING = "reference", "nothing to fuse"


class _Fields(NamedTuple):
    layer: str
    part: str
    reason: str | None  # why it is not fused


class Finding(_Fields):
    """Beside its three fields it has a `route`, and the `text` that is printed."""

    route: str
    text: str


def _finding(layer: str, part: str, route: str, text: str, reason: str | None = None) -> Finding:
    finding = Finding(layer, part.replace("_", " "), reason)
    finding.route, finding.text = route, text if reason is None else f"{text}, since {reason}"
    return finding


def _own_code(layer: str, part: str, reason: str) -> Finding:
    return _finding(layer, part, OWN_CODE, OWN_CODE, reason)


class Report(tuple[Finding, ...]):
    """Prints a line for each kind of finding."""

    def __str__(self) -> str:
        names: dict[tuple[str, str], list[str]] = {}
        for finding in self:
            names.setdefault((finding.part, finding.text), []).append(finding.layer)
        return "\n".join(
            f"{part:<17} {f'{len(alike)} layers' if len(alike) > 1 else alike[0]}: {text}"
            for (part, text), alike in names.items()
        )

    __repr__ = __str__


class _Outcome(NamedTuple):
    route: str
    text: str
    reason: str | None = None


def _without_kernels(plan: Plan, on_gpu: bool) -> _Outcome | None:
    (reason, *_), name = [*plan.route.unfused.values(), None], plan.route.name
    if name == "reference" and not on_gpu:
        return _Outcome(REFERENCE, "fused on a GPU; here the reference runs")
    return _Outcome(PYTORCH, "PyTorch's operators", reason) if name in ("reference", "composed", "pytorch") else None


def _of_linears(plans: list[Plan], on_gpu: bool) -> _Outcome:
    if not plans or (plans[0].route.name == "cublas" and not plans[0].route.unfused):
        return _Outcome(NOTHING, "plain linear layers, with no norm to fuse")
    plan = plans[0]
    if (outcome := _without_kernels(plan, on_gpu)) is not None:
        return outcome
    if "residual" in plan.route.unfused:
        return _Outcome(PYTORCH, "cuBLAS adds the residual", plan.route.unfused["residual"])
    if "norm" in plan.route.unfused:
        return _Outcome(ROWWISE, "a row-wise pass beside cuBLAS", plan.route.unfused["norm"])
    backward = plan.backward()
    late = backward is not None and backward.route.unfused
    return _Outcome(FUSED, "fused into the GEMM" + ("; its backward is a row-wise pass" if late else ""))


def _of_attention(plans: list[Plan], on_gpu: bool) -> _Outcome:
    return _without_kernels(plans[-1], on_gpu) or _Outcome(FUSED, f"fused, in the {plans[-1].route.name} kernels")


def _of_qk(plans: list[Plan], on_gpu: bool, own_attention: bool) -> _Outcome:
    if (outcome := _without_kernels(plans[-1], on_gpu)) is not None:
        return outcome
    unfused = {"q_norm": "attention keeps its code"} if own_attention else dict(plans[-1].route.unfused)
    if len(plans) > 1:
        unfused.setdefault("k_norm", "the cache stores its result")
    if "q_norm" in unfused:
        return _Outcome(ROWWISE, "row-wise passes beside attention", unfused["q_norm"])
    keys = f"; k takes a row-wise pass, since {unfused['k_norm']}" if "k_norm" in unfused else ""
    return _Outcome(FUSED, f"fused into attention{keys}")


class _WatchedCall(LayerCall):
    """Leaves the layer's findings in `findings`."""

    def __init__(self, name: str, findings: list[Finding], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name, self.findings = name, findings
        self.plans: dict[str, list[Plan]] = {}

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        with recording() as self.plans[name]:
            yield

    def open(self, branch: Branch, x: Tensor, obstacle: str | None) -> tuple[Sequence[Tensor], Tensor]:
        with self.part("attention_input" if branch is self.family.attention else "mlp_input"):
            return super().open(branch, x, obstacle)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with self.part("attention"):
            return super().attend(q, k, v)

    def join_at_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Sequence[Tensor], Tensor]:
        with self.part("attention_output"):
            return super().join_at_norm(x, residual, norm)

    def close(self, branch: Branch, x: Tensor, residual: Tensor, obstacle: str | None) -> Tensor:
        with self.part("attention_output" if branch is self.family.attention else "mlp_output"):
            return super().close(branch, x, residual, obstacle)

    def outcome(self, part: str, on_gpu: bool) -> _Outcome:
        if part == "attention":
            return _of_attention(self.plans[part], on_gpu)
        if part == "qk_norm_and_rope":
            return _of_qk(self.plans["attention"], on_gpu, own_attention=self.plan.attention is not None)
        return _of_linears(self.plans.get(part, []), on_gpu)

    def run(self) -> Tensor:
        out, obstacles = super().run(), self.plan._asdict()
        if self.family.rms_norm is None:
            del obstacles["qk_norm_and_rope"]
        self.findings[:] = [
            _own_code(self.name, part, reason)
            if reason
            else _finding(self.name, part, *self.outcome(part, out.is_cuda))
            for part, reason in obstacles.items()
        ]
        return out


def _watch(name: str, findings: list[Finding], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recipe = layer.flashnorm_recipe
    inputs = layers.by_name(recipe.names, args, kwargs)
    if reason := layers.gains_nothing(recipe.family, inputs["hidden_states"]) or layers.layer_obstacle(
        layer, recipe, inputs
    ):
        findings[:] = [_own_code(name, "whole layer", reason)]
    return args, kwargs | {"flashnorm_call": functools.partial(_WatchedCall, name, findings)}


def explain(model: nn.Module, *args: Any, **kwargs: Any) -> Report:
    """Runs `model(*args, **kwargs)` without gradients, and tells for each part of each layer whether it was fused,
    or why not. Mode, autocast and backend are the caller's."""
    require_type("model", model, nn.Module, "a torch.nn.Module")
    if not args and not kwargs:
        raise ValueError("explain needs the model's inputs too, as in explain(model, **batch), got none")
    found: list[list[Finding]] = []
    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for name, layer, family in known_layers(model):
            findings, reason, patched = list[Finding](), "it did not run", hasattr(layer, "flashnorm_recipe")
            if "forward" in layer.__dict__ or (not patched and overrides_forward(layer, family.layer)):
                reason = "its forward has been replaced"
            elif not patched:
                reason = "it is not patched"
            else:
                watch = functools.partial(_watch, name, findings)
                hooks.enter_context(layer.register_forward_pre_hook(watch, with_kwargs=True))
            findings.append(_own_code(name, "whole layer", reason))
            found.append(findings)
        model(*args, **kwargs)
    return Report(finding for findings in found for finding in findings)
