"""A function's syntax tree, if it is certain to be that of the code which runs."""

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Collection
from types import CodeType, FunctionType
from typing import Any

from flashnorm.integrations.reading.graph import Graph, Known, Unreadable
from flashnorm.probing import nested_codes

REPLACED = "has a forward that is wrapped or replaced"


def is_from(function: Any, module: str, name: str | None = None) -> bool:
    """By its code, since `functools.wraps` copies the names of what it wraps."""
    in_module = isinstance(function, FunctionType) and function.__globals__.get("__name__") == module
    return in_module and name in (None, function.__code__.co_name)


def closure_of(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)


def without_checkpointing(function: Any) -> Any:
    """transformers wraps the forward of each subclass of a layer, and only the outermost wrapper does anything."""
    while is_from(function, "transformers.modeling_layers", "forward_with_checkpointing"):
        function = function.__wrapped__
    return function


def _is_from_hub_kernels(function: Any, name: str) -> bool:
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    return bool(home.startswith("kernels.") and function.__code__.co_qualname.startswith(name))


def unwrapped(graph: Graph, module: Known, method: Any, keywords: Collection[str]) -> Any:
    """Without the decorators that do nothing in a call with these keywords."""
    if is_from(method, "transformers.utils.deprecation", "wrapped_func"):
        if (old := closure_of(method)["old_name"]) in keywords:
            raise Unreadable(f"is given {old}, which is deprecated")
    elif _is_from_hub_kernels(method, "use_kernelized_func"):
        for name in module.value._kernel_funcs:
            if graph.assume(f"'forward' in {module.source}._kernel_funcs[{name!r}].__dict__"):
                raise Unreadable(f"has a kernel from the hub for {name}")
    else:
        return method
    return unwrapped(graph, module, method.__wrapped__, keywords)


def plain_function(function: Any) -> Any:
    """If the `kernels` package is installed, transformers wraps some functions in modules."""
    forward = getattr(type(function), "forward", None)
    return closure_of(forward)["func"] if _is_from_hub_kernels(forward, "_create_func_module") else function


def require_own(function: Any, cls: type) -> None:
    """That one of the class's bases was written with this method."""
    modules = {base.__module__ for base in cls.__mro__}
    home = function.__globals__.get("__name__") if isinstance(function, FunctionType) else None
    owner = function.__code__.co_qualname.split(".")[-2:-1] if home else None
    if home not in modules or owner not in [[base.__name__] for base in cls.__mro__]:
        raise Unreadable(REPLACED)
    if function.__code__.co_freevars or getattr(sys.modules.get(home), "__dict__", None) is not function.__globals__:
        raise Unreadable("uses super() or variables of an enclosing function")


@functools.lru_cache(maxsize=4)
def _parsed(file: str, text: str) -> tuple[ast.Module, set[CodeType]]:
    """A notebook compiles statement by statement, which can give other bytecode than the whole file does."""
    tree = ast.parse(text)
    units = tree, ast.Module([x for x in tree.body if not isinstance(x, (ast.Import, ast.ImportFrom))], [])
    return tree, {code for unit in units for code in nested_codes(compile(unit, file, "exec", dont_inherit=True))}


@functools.cache
def _definition(code: CodeType, file: str) -> ast.FunctionDef | None:
    try:
        tree, codes = _parsed(file, "".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    for node in ast.walk(tree) if code in codes else ():
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *[decorator.lineno for decorator in node.decorator_list]])
            if first_line == code.co_firstlineno:
                return node
    return None


def definition(function: FunctionType) -> ast.FunctionDef:
    if (found := _definition(function.__code__, function.__code__.co_filename)) is None:
        raise Unreadable("has no source file, or one that has changed since it was imported")
    return found
