"""Finds out which norm or activation a module computes, by running its class on a few inputs that tell them apart."""

import dis
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from flashnorm.torch_private import runs_while_tracing

_Result = TypeVar("_Result")

PLAIN_VALUES = (bool, int, float, str, type(None), tuple, torch.Size)
SCALES = (1e-7, 1e-5, 1e-3, 1e-1, 1e1, 1e3, 1e6)  # the small ones show eps, and the large ones a clamp
_USUAL_EPS = (1e-5, 1e-6, torch.finfo(torch.float32).eps)


class Dependency(NamedTuple):
    """A function that other code looks up by name, and that a user may therefore replace."""

    holder: Any  # a Python module or a class
    name: str
    function: Any


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def _global_functions(function: FunctionType) -> Iterator[Dependency]:
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    for code in nested_codes(function.__code__):
        found: Any = None
        for instruction in dis.get_instructions(code):
            follows = isinstance(found, ModuleType) and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
            holder = found if follows else home if instruction.opname == "LOAD_GLOBAL" else None
            found = None if holder is None else vars(holder).get(instruction.argval)
            if holder in (home, nn.functional) and callable(found) and not isinstance(found, type):
                yield Dependency(holder, instruction.argval, found)


def dependencies(function: Any, owner: type | None = None) -> list[Dependency]:
    """What `function` calls in its own file, in `torch.nn.functional` and in its class, and so on from there."""
    found: dict[tuple[Any, str], Dependency] = {}
    pending = [function] if isinstance(function, FunctionType) else []
    while pending:
        caller = pending.pop()
        methods = [
            Dependency(cls, name, vars(cls)[name])
            for cls in (owner.__mro__ if owner else ())
            for name in caller.__code__.co_names
            if cls is not nn.Module and isinstance(vars(cls).get(name), FunctionType)
        ]
        for dependency in (*methods, *_global_functions(caller)):
            if found.setdefault(dependency[:2], dependency) is dependency:
                nearby = getattr(dependency.function, "__globals__", None) is caller.__globals__
                is_loader = "import" in dependency.name  # what it loads changes with the first call
                pending += [dependency.function] * ((nearby or dependency in methods) and not is_loader)
    return list(found.values())


def mentions(function: Any, owner: type | None = None) -> set[str]:
    """The parameters, attributes and strings in the code of `function` and its dependencies."""
    functions = [function, *[dependency.function for dependency in dependencies(function, owner)]]
    codes = [code for x in functions if isinstance(x, FunctionType) for code in nested_codes(x.__code__)]
    own = function.__code__.co_varnames if isinstance(function, FunctionType) else ()
    return {*own, *[x for code in codes for x in (*code.co_names, *code.co_consts) if isinstance(x, str)]}


def probe(experiment: Callable[[], _Result]) -> _Result | None:
    """None if it fails. A new thread has none of the caller's autocast, grad mode, tracer or checkpoint."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(experiment)
        return None if future.exception() else future.result()


def noise(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def agree(result: Tensor, expected: Tensor, inputs: list[Tensor], tolerance: float = 1e-4) -> bool:
    """In values, for each index of the first dimension, and in the gradients of `inputs`."""
    if result.shape != expected.shape:
        return False

    def close(a: Tensor, b: Tensor) -> bool:
        a, b = (x.detach().double().reshape(len(x) if x.dim() > 2 else 1, -1) for x in (a, b))
        return bool(((a - b).norm(dim=1) <= tolerance * b.norm(dim=1)).all())

    upstream = noise(*result.shape, seed=99)
    gradients = (torch.autograd.grad(x, inputs, upstream.to(x), retain_graph=True) for x in (result, expected))
    return close(result, expected) and all(map(close, *gradients))


class NormForm(NamedTuple):
    kind: str
    eps: float
    weight_offset: float
    dimensions: int  # the last ones, that it spans
    keeps_dtype: bool  # if its parameters have the input's


def _formula(x: Tensor, parameters: dict[str, Tensor], form: NormForm) -> Tensor:
    span, x = tuple(range(-form.dimensions, 0)), x.double()
    x = x - x.mean(span, keepdim=True) if form.kind == "layer" else x
    x = x * (x.square().mean(span, keepdim=True) + form.eps).rsqrt()
    x = x * (parameters["weight"] + form.weight_offset) if "weight" in parameters else x
    return x + parameters["bias"] if "bias" in parameters else x


def _try_forms(cls: type[nn.Module], settings: dict[str, Any], shapes: dict[str, Any]) -> NormForm | None:
    """On a twin of the module with random parameters, since its own may be all ones, sharded or on no device."""
    twin = cls.__new__(cls)
    nn.Module.__init__(twin)
    vars(twin).update(settings)
    for seed, (name, shape) in enumerate(shapes.items()):
        heavy_tailed = None if shape is None else nn.Parameter(noise(*shape, seed=seed) ** 3)
        twin.register_parameter(name, heavy_tailed)
    parameters: dict[str, Tensor] = dict(twin.named_parameters())
    token = tuple(shapes.get("weight") or settings.get("normalized_shape") or (40,))
    inputs = []
    for rows in ((3,), (3, 5))[: 3 - len(token)]:
        x = noise(len(SCALES), *rows, *token, seed=7) ** 3 + 1
        inputs.append((x * torch.tensor(SCALES).view(-1, *[1] * (x.dim() - 1))).requires_grad_())
    results = [twin.forward(x) for x in inputs]
    floats = [value for value in settings.values() if type(value) is float and 0 <= value < math.inf]
    offsets = (0.0, 1.0) if "weight" in parameters else (0.0,)
    for fields in itertools.product(("rms", "layer"), (*floats, *_USUAL_EPS), offsets, range(1, len(token) + 1)):
        form = NormForm(*fields, keeps_dtype=True)
        trials = zip(inputs, results, strict=True)
        if inputs and all(agree(y, _formula(x, parameters, form), [x, *parameters.values()]) for x, y in trials):
            return form._replace(keeps_dtype=twin.bfloat16().forward(inputs[0].bfloat16()).dtype == torch.bfloat16)
    return None


@functools.lru_cache(maxsize=1024)  # a setting may change at every step
def _norm_form(cls: type[nn.Module], settings: Any, shapes: Any, code: object) -> NormForm | None:
    return probe(lambda: _try_forms(cls, dict(settings), dict(shapes)))


@runs_while_tracing
def _setting_names(cls: type[nn.Module]) -> tuple[str, ...]:
    return tuple(sorted(mentions(cls.forward, cls) | {"normalized_shape"}))


@runs_while_tracing
def _form_of_class(cls: Any, settings: Any, shapes: Any) -> tuple[Any, ...] | None:
    if cls.__call__ is not nn.Module.__call__:
        return None
    form = _norm_form(cls, settings, shapes, (cls.forward, *dependencies(cls.forward, cls)))
    return form and tuple(form)


def settings_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    """The plain attributes that its forward may read."""
    own = module.__dict__
    return tuple([(x, own[x]) for x in _setting_names(type(module)) if x in own and type(own[x]) in PLAIN_VALUES])


def norm_form(module: nn.Module) -> NormForm | None:
    """None if its class computes anything else, or reads anything but a weight, a bias and plain attributes."""
    shapes = []
    for name in ("weight", "bias"):
        parameter = getattr(module, name, None)
        if isinstance(parameter, Tensor) or (name in module._parameters and parameter is None):
            shapes.append((name, None if parameter is None else tuple(parameter.shape)))
    settings = settings_of(module)
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # noqa: PLC0415

        settings = tuple([(name, guard_scalar(x) if type(x) in (int, float) else x) for name, x in settings])
    fields = _form_of_class(type(module), settings, tuple(shapes))
    return None if fields is None else NormForm(*fields)


def _try_activations(
    function: Callable[[Tensor], Tensor], known: Mapping[str, Callable[[Tensor], Tensor]]
) -> str | None:
    x = torch.cat([noise(500, seed=3).double() * scale for scale in (1, 4, 30, 1e4)]).requires_grad_()

    def with_slopes(activate: Callable[[Tensor], Tensor]) -> Tensor:
        y = activate(x.clone())  # it may work in place
        return torch.stack([y, *torch.autograd.grad(y.sum(), x)])

    found = with_slopes(function)
    return next((name for name, other in known.items() if torch.allclose(found, with_slopes(other), 1e-6, 1e-7)), None)


def activation_name(
    function: Callable[[Tensor], Tensor], known: Mapping[str, Callable[[Tensor], Tensor]]
) -> str | None:
    """The one among `known` that has the same values and slopes."""
    return probe(lambda: _try_activations(function, known))
