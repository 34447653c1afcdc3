"""`check`, which applies the accuracy rule to a user's own call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flashnorm import torch_private
from flashnorm.fp8_reference import in_every_linear
from flashnorm.fusion import op
from flashnorm.gemm.fp8 import IN_FP8
from flashnorm.integrations.explaining import OWN_CODE, explain_graphs
from flashnorm.runtime.plan import Plan, recording
from flashnorm.spec import Fp8
from flashnorm.torch_private import pytree
from flashnorm.verify.accuracy import Error, Verdict, factor_for, same_masks
from flashnorm.verify.invocation import Invocation
from flashnorm.verify.plain import in_plain_pytorch
from flashnorm.verify.problems import Tensors
from flashnorm.verify.tables import aligned

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_ALL_ROUNDING = 0.25  # a plain error that leaves the rule nothing to judge by


class InFloat64(TorchFunctionMode):
    """Every operation sees fp64 copies of the tensors that exist already, wherever a function keeps them."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # with the original, which keeps its id taken

    def widened(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return torch.float64 if x.is_floating_point else x
        with torch_private.without_torch_function():
            if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype == torch.float64:
                return x
            if id(x) not in self._copies:
                self._copies[id(x)] = x, x.detach().double().requires_grad_(x.requires_grad)
        return self._copies[id(x)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(self.widened, (args, kwargs or {}))
        result = (Tensor.double if func in _CASTS else func)(*args, **kwargs)
        return result.double() if isinstance(result, Tensor) and result.is_floating_point() else result


class FirstRun(NamedTuple):
    results: Tensors
    routes: tuple[str, ...]
    is_random: bool
    device: str


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]


def _trained(invocation: Invocation) -> FirstRun:
    before, results = _random_state(), invocation.train()
    is_random = not all(map(torch.equal, before, _random_state()))
    device = torch.cuda.get_device_name(invocation.device) if invocation.device.type == "cuda" else "the CPU"
    return FirstRun(results, (), is_random, device)


def first_run(invocation: Invocation) -> FirstRun:
    """A training step on the caller's backend, without torch.compile."""
    with recording() as plans, torch.compiler.set_stance("force_eager"):
        run = _trained(invocation)
    if not plans:
        raise ValueError("function must call at least one of flashnorm's functions when it runs without torch.compile")
    forwards = [plan for plan in plans if plan.keeping or plan.program is None] or plans
    routes = [
        plan.route.name + "".join(f" ({reason})" for reason in list(plan.route.unfused.values())[:1])
        if plan.program is None or plan.route.name == "cublas"
        else f"{plan.route.name} kernels"
        for plan in forwards
    ]
    return run._replace(routes=tuple(dict.fromkeys(routes)))


def _compiled_run(invocation: Invocation) -> FirstRun | None:
    """A training step, if it takes our compiler backend."""
    with torch.enable_grad():
        findings = explain_graphs(invocation.function, invocation.args, invocation.kwargs)
    if findings is None:
        return None
    routes = [f"{finding.route}, by the compiler backend" for finding in findings if finding.route != OWN_CODE]
    return _trained(invocation)._replace(routes=tuple(dict.fromkeys(routes)) or ("all left to Inductor",))


def _fp8_in(plans: list[Plan]) -> Fp8:
    """What ran, whatever was allowed."""
    with_fp8 = [plan for plan in plans if any(route.precision == IN_FP8 for route in plan.routes)]
    return any(plan.request.operator is op.forward for plan in with_fp8) or ("backward" if with_fp8 else False)


def heading(call: str, device: str, routes: tuple[str, ...]) -> str:
    return f"{call}\non {device}; route: {'; '.join(routes)}"


def saw_only_the_reference(routes: tuple[str, ...]) -> bool:
    return all(route.startswith("reference") for route in routes)


@dataclass(frozen=True, repr=False)
class Check:
    """True if the accuracy rule holds for every output and gradient."""

    call: str
    device: str
    routes: tuple[str, ...]
    verdicts: dict[str, Verdict]

    def __bool__(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts.values())

    def __repr__(self) -> str:
        rows = [["", "error", "plain", "worst row", "plain", ""]]
        for name, verdict in self.verdicts.items():
            figures = verdict.ours.whole, verdict.plain.whole, verdict.ours.worst_row, verdict.plain.worst_row
            rows.append([name, *(f"{x:.1e}" for x in figures), "ok" if verdict.passed else "FAILS"])
        failed = ", ".join(name for name, verdict in self.verdicts.items() if not verdict.passed)
        rule = "within twice the error of plain PyTorch, against fp64"
        if any(verdict.factor < 2 for verdict in self.verdicts.values()):
            rule += ", and in FP8 within 1.5 times that of PyTorch with rounded operands"
        ending = f"Passed: every output and gradient is {rule}." if self else f"FAILED: not {rule}: {failed}."
        note = "This saw the reference, and no kernel ran.\n" if saw_only_the_reference(self.routes) else ""
        if noise := [name for name, verdict in self.verdicts.items() if verdict.plain.whole > _ALL_ROUNDING]:
            note += f"Plain PyTorch is itself far from fp64 in these, so the rule says little: {', '.join(noise)}.\n"
        return f"{heading(self.call, self.device, self.routes)}\n\n{aligned(rows)}\n\n{note}{ending}"


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Check:
    """Runs `function(*args, **kwargs)` and its backward three ways: as it is, in plain PyTorch, and in fp64.

    `function` is one of flashnorm's, any function or module that calls them, or one that is compiled with
    `backend="flashnorm"`. The result prints as a table, and is true if each output and gradient is within twice the
    plain error, plus 1e-4. With `dropout_p`, all three drop the elements that the kernel does.
    """
    invocation, in_fp64 = Invocation(function, *args, **kwargs), InFloat64()
    with same_masks(), recording() as plans:
        results, routes, is_random, device = _compiled_run(invocation) or first_run(invocation)
    with in_plain_pytorch(), same_masks():
        with in_every_linear(fp8 := _fp8_in(plans)):
            plain, _, plain_is_random, _ = _trained(invocation)
        if is_random or plain_is_random:
            raise ValueError(
                "function must draw no random numbers, which differ between routes, except by the dropout_p of "
                "flashnorm's own kernels: turn other dropout off"
            )
        with in_fp64:
            exact = invocation.train(in_fp64.widened)
    verdicts = {}
    for name in dict.fromkeys([*results, *exact]):
        like = results[name] if name in results else exact[name]
        ours, theirs, truth = (run[name] if name in run else torch.zeros_like(like) for run in (results, plain, exact))
        errors = Error.of(ours, truth.double()), Error.of(theirs, truth.double())
        verdicts[name] = Verdict(name, *errors, factor_for(name, fp8))
    return Check(str(invocation), device, routes, verdicts)
