"""Follows a forward's syntax tree for one kind of call, and writes down its steps. It runs none of the model's code.

A branch on a setting becomes an assumption. A statement that cannot be followed becomes one step that runs it as it
is, and a submodule whose forward cannot be followed stays a call.
"""

import ast
import builtins
import inspect
import operator
import sys
from collections.abc import Callable, Collection
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashnorm.integrations.reading import hooks, loops, names, source
from flashnorm.integrations.reading.graph import (
    CALL,
    ITEM,
    STORE,
    Graph,
    Known,
    Star,
    Step,
    Unreadable,
    is_static,
    leaves,
)
from flashnorm.probing import PLAIN_VALUES

_PURE_BUILTINS = ("abs", "bool", "float", "hasattr", "int", "isinstance", "len", "list", "max", "min", "tuple", "type")
_PURE_FUNCTIONS = ("get_interface", "is_flash_attention_requested")
_IN_PLACE = {ast.Add: operator.iadd, ast.Sub: operator.isub, ast.Mult: operator.imul, ast.Div: operator.itruediv}
_NOT_ALONE = (ast.Return, ast.Yield, ast.YieldFrom, ast.Delete, ast.Global, ast.Lambda, ast.FunctionDef, ast.Import)
_STORING_CACHES = ("DynamicCache", "StaticCache", "DecodingCache")
_HOLE = ast.Name("{}")


class _Returned(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


def _is_plain(value: Any) -> bool:
    """A tuple or the `**kwargs`, whose items are all in sight."""
    return isinstance(value, (tuple, dict)) and not any(isinstance(x, Star) for x in value)


def _require_no_keywords(*values: Any) -> None:
    """The `**kwargs` stay out of other code's reach, which could change them unseen."""
    if any(isinstance(x, dict) for x in values):
        raise Unreadable("passes its `**kwargs` on as one dict, to code that could change it")


def _only_stores(cache: Any) -> bool:
    """What it is given, and so leaves the `**kwargs` alone."""
    return getattr(getattr(cache, "kind", None), "__name__", None) in _STORING_CACHES


def _conditions_of_cast(node: ast.If) -> list[ast.expr] | None:
    """For `if ... and x.dtype != y: x = x.to(y)`, as in T5, those but the one that `to` checks itself."""
    match node:
        case ast.If(test, [ast.Assign([ast.Name(x)], ast.Call(ast.Attribute(ast.Name(same), "to"), [dtype], []))], []):
            given = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
            others = [y for y in given if ast.unparse(y) != f"{x}.dtype != {ast.unparse(dtype)}"]
            return others if x == same and len(others) < len(given) else None
    return None


def _is_stream(value: Any) -> bool:
    """The layer's input, or a sum with it."""
    if not isinstance(value, Step):
        return False
    return any(map(_is_stream, value.operands)) if value.template == "{} + {}" else value.name in ("0", "hidden_states")


class Reader:
    def __init__(self, graph: Graph, enters: Callable[[Known], bool], dtype: torch.dtype) -> None:
        """`enters` says which submodules' forwards to follow. `dtype` is that of the layer's input."""
        self.graph, self.enters, self.dtype = graph, enters, dtype
        self.kept: dict[str, str] = {}  # the modules that could not be followed, and why
        self.entered: set[str] = set()  # those that were, and gave steps
        self.called: set[str] = set()  # these may have changed their attributes
        self.read: set[str] = set()  # the layer's own attributes that count as they are before it runs
        self.assigned: set[str] = set()  # and those that it may have set by now
        self.line = ""  # of the statement that it is at

    def child(self, module: Known, name: str) -> Known:
        found = self.graph.hoisted(
            f"{self.graph.fields(module)}['_modules'].get({name!r})", f"{module.path}.{name}".lstrip(".")
        )
        self.graph.assume_same(f"type({found.source})")
        return found if found.value is not None else Known(found.source, None)

    def is_idle(self, module: Known) -> bool:
        """Whether it returns its input."""
        cls, name = type(module.value), module.source
        if cls not in (nn.Identity, nn.Dropout) or hooks.call_obstacle(self.graph, module):
            return False
        if not source.is_from(self.graph.assume_same(f"{self.graph.constant(cls).source}.forward"), cls.__module__):
            return False
        return cls is nn.Identity or not self.graph.assume(f"{name}.p > 0 and {name}.training")

    def effects(self, module: Known, name: str, nodes: list[ast.AST], depth: int = 0) -> tuple[set[str], set[str]]:
        """The submodules that this code calls, and the attributes that it sets, of the module that it knows by `name`.
        Raises Unreadable if it may do more than that and read."""
        fields, called, assigned = vars(module.value), set[str](), set[str]()
        heads = [x for x in nodes if isinstance(x, ast.Attribute) and names.count(name, [x.value])]
        callees = [x.func for x in nodes if isinstance(x, ast.Call)]
        targets = [x for x in nodes if isinstance(getattr(x, "ctx", None), (ast.Store, ast.Del))]
        is_deep = any(x not in heads and names.count(name, [names.root(x)]) for x in (*callees, *targets))
        if is_deep or len(heads) != names.count(name, nodes) or depth > 2:
            raise Unreadable("passes itself on")
        for head in heads:
            if head in targets:
                if module.path or head.attr in self.read or type(fields.get(head.attr, ...)) not in PLAIN_VALUES:
                    raise Unreadable("sets an attribute that counts")
                assigned.add(head.attr)
            elif head.attr in module.value._modules:
                if self.enters(child := self.child(module, head.attr)):
                    raise Unreadable("calls a module that is worth following")
                called.add(child.path or "")
            elif head in callees or callable(getattr(type(module.value), head.attr, None)):
                source.require_own(method := self.own_method(module, head.attr), type(module.value))
                body = [*ast.walk(source.definition(method))]
                inner = self.effects(module, method.__code__.co_varnames[0], body, depth + 1)
                called, assigned = called | inner[0], assigned | inner[1]
        return called, assigned

    def own_method(self, module: Known, name: str) -> Any:
        if not name.isidentifier() or self.graph.assume(f"{name!r} in {module.source}.__dict__"):
            raise Unreadable("calls a method that is not its class's")
        return self.graph.assume_same(f"{self.graph.constant(type(module.value)).source}.{name}")

    def call_module(self, owner: str, module: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert module.path is not None
        line = self.line
        if len(args) == 1 and not kwargs and not isinstance(args[0], Star) and self.is_idle(module):
            return args[0]
        if self.enters(module):
            count = len(self.graph.steps)
            try:
                result = self._enter(module, args, kwargs)
                self.line = line
            except Unreadable as error:
                self.line = line
                self.kept[module.path] = f"{module.path} {error}"
                del self.graph.steps[count:]
            else:
                self.entered |= {module.path} if len(self.graph.steps) > count else set()
                return result
        self.called.add(module.path)
        return self.graph.append(Step(CALL, (module,), args, kwargs, owner, line=line))

    def _enter(self, module: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (obstacle := hooks.call_obstacle(self.graph, module)) is not None:
            raise Unreadable(obstacle)
        cls = type(module.value)
        forward = self.graph.assume_same(f"{self.graph.constant(cls).source}.forward")
        if not source.is_from(forward, nn.Sequential.__module__) or cls is not nn.Sequential or kwargs:
            return self.call_method(module, forward, args, kwargs)
        for name in self.graph.assume_same(f"list({module.source}._modules)"):
            args = (self.call_module(module.path or "", self.child(module, name), args, {}),)
        return args[0]

    def call_method(self, module: Known, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = source.unwrapped(self.graph, module, function, kwargs)
        source.require_own(function, type(module.value))
        definition = source.definition(function)
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(module, *args, **kwargs)
        except TypeError as error:
            raise Unreadable("does not take these arguments") from error
        if not _is_plain(args):
            raise Unreadable("is given an unknown number of arguments")
        bound.apply_defaults()
        try:
            _Frame(self, module, function, dict(bound.arguments)).block(definition.body)
        except _Returned as returned:
            return returned.value
        return None


class _Frame:
    """One call of a method."""

    def __init__(self, reader: Reader, module: Known, function: FunctionType, variables: dict[str, Any]) -> None:
        self.reader, self.graph, self.function, self.variables = reader, reader.graph, function, variables
        self.owner = module.path or ""
        self.callers_line = reader.line if function.__module__.startswith("torch.") else ""  # a user cannot edit torch

    def block(self, statements: list[ast.stmt]) -> None:
        loop = loops.loop_in(statements)
        for statement in statements[: 1 if loop else None]:
            count, variables, read = len(self.graph.steps), dict(self.variables), set(self.reader.read)
            own = f"{PurePath(self.function.__code__.co_filename).name}, line {statement.lineno}"
            self.reader.line = line = self.callers_line or own
            try:
                self.statement(statement) if loop is None else self.loop(loop)
            except Unreadable as error:
                error.line = error.line or line
                del self.graph.steps[count:]
                self.variables, self.reader.read, self.reader.line = variables, read, line
                if loop or not self.run_as_it_is(statement):
                    raise

    def loop(self, loop: loops.Loop) -> None:
        if not isinstance(library := self.variable("torch"), Known) or library.value is not torch:
            raise self.unreadable(loop.call)
        callee = self.graph.constant(loops.attend_to_each)
        call = self.step(CALL, (callee,), self.sequence(loop.call.args), self.keywords(loop.call))
        self.variables |= {name: Unreadable(f"reads {name} after its loop") for name in loops.LOCALS}
        self.variables[loop.result] = self.step(ITEM, (call, 0))

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Return(value):
                raise _Returned(value and self.evaluate(value))
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, value=ast.expr() as value):
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(ast.Name(name), operation, value) if type(operation) in _IN_PLACE:
                pair = self.variable(name), self.evaluate(value)
                if isinstance(operation, ast.Add) and all(isinstance(x, tuple) for x in pair):
                    self.variables[name] = pair[0] + pair[1]
                else:
                    self.variables[name] = self.step(CALL, (self.graph.constant(_IN_PLACE[type(operation)]),), pair)
            case ast.If() if (conditions := _conditions_of_cast(node)) is not None:
                self.block(node.body if all(self.truth(self.evaluate(x)) for x in conditions) else [])
            case ast.If(test, body, otherwise):
                self.block(body if self.truth(self.evaluate(test)) else otherwise)
            case ast.Assert(test) if self.truth(self.evaluate(test)):
                pass
            case _:
                raise self.unreadable(node)

    def unreadable(self, node: ast.stmt | ast.expr) -> Unreadable:
        return Unreadable(f"has code that flashnorm does not follow: `{ast.unparse(node).splitlines()[0][:60]}`")

    def keeps_to_itself(self, keywords: str, nodes: list[ast.AST]) -> bool:
        """Whether this code passes the `**kwargs` only to a cache that leaves them alone."""
        stored, safe = names.stored(nodes), 0
        for node in nodes:
            match node:
                case ast.Call(ast.Attribute(ast.Name(cache), "update")) if cache not in stored:
                    arguments = [*node.args, *[x.value for x in node.keywords]]
                    safe += names.count(keywords, [*arguments]) * _only_stores(self.variables.get(cache))
        return safe == names.count(keywords, nodes)

    def run_as_it_is(self, statement: ast.stmt) -> bool:
        """As a function of its own, if all that it can change is its variables, the values in them, and what
        `Reader.effects` finds."""
        nodes = list(ast.walk(statement))
        used = sorted({x.id for x in nodes if isinstance(x, ast.Name)} & {*self.function.__code__.co_varnames})
        stored, loaded = (
            names.stored(nodes),
            {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)},
        )
        lost = {name for name, x in self.variables.items() if isinstance(x, Unreadable)}
        given = [x for x in used if x in self.variables and (x not in lost or names.may_read(x, [statement]))]
        values = {name: self.variables[name] for name in given}
        escapes = any(
            isinstance(x, Unreadable) or (isinstance(x, dict) and not self.keeps_to_itself(name, nodes))
            for name, x in values.items()
        )
        if escapes or any(isinstance(x, _NOT_ALONE) for x in nodes) or loaded & {*used} - {*given} - stored:
            return False
        modules = {name: x for name, x in values.items() if getattr(x, "path", None) is not None}
        if modules.keys() - {*self.function.__code__.co_varnames[:1]}:
            return False
        try:
            effects = [self.reader.effects(module, name, nodes) for name, module in modules.items()]
        except Unreadable:
            return False
        for called, assigned in effects:
            self.reader.called |= called
            self.reader.assigned |= assigned
        # A name that only some of its paths assign must not be read later.
        certain = [name for name in used if name in stored and name in {*given, *names.always_assigned([statement])}]
        template: Any = ast.parse(f"def statement({', '.join(given)}): return [{', '.join(certain)}]")
        template.body[0].body.insert(0, statement)
        namespace: dict[str, Any] = {}
        exec(compile(template, self.function.__code__.co_filename, "exec"), self.function.__globals__, namespace)
        function = self.graph.constant(namespace["statement"])
        results = self.graph.append(Step(CALL, (function,), (*values.values(),), {}, self.owner, line=self.reader.line))
        self.variables |= {name: self.unreadable(statement) for name in stored & {*used}}
        self.variables |= {name: self.step(ITEM, (results, index)) for index, name in enumerate(certain)}
        return True

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name) if name in self.function.__code__.co_varnames + self.function.__code__.co_cellvars:
                self.variables[name] = value
            case ast.Tuple(targets) if not any(isinstance(x, ast.Starred) for x in targets):
                if not (isinstance(value, Step) or (_is_plain(value) and len(value) == len(targets))):
                    raise self.unreadable(target)
                for index, inner in enumerate(targets):
                    self.assign(inner, self.item(value, index))
            case ast.Subscript(base, index) if isinstance(container := self.evaluate(base), Step):
                self.step(STORE, (container, self.evaluate(index), value))
            case _:
                raise self.unreadable(target)

    def step(
        self,
        template: str,
        operands: tuple[Any, ...],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> Step:
        step = Step(template, operands, args, kwargs or {}, self.owner, line=self.reader.line)
        if not (step.calls_method("update") and _only_stores(operands[0])):
            _require_no_keywords(*operands, *(args or ()), *step.kwargs.values())
        return self.graph.append(step)

    def apply(self, template: str, *operands: Any) -> Any:
        if is_static(operands) and not any(isinstance(x, dict) for x in operands):
            return self.graph.known(f"({self.graph.expression(Step(template, operands))})")
        return self.step(template, operands)

    def truth(self, value: Any) -> bool:
        if isinstance(value, Known) and is_static(value):
            return self.graph.assume(value.source)
        if isinstance(value, (Known, Step)) or (isinstance(value, tuple) and not _is_plain(value)):
            raise Unreadable("has an `if` on a tensor or on a size, which only a run could decide")
        return bool(value)

    def variable(self, name: str) -> Any:
        code = self.function.__code__
        if name in code.co_varnames + code.co_cellvars or name in self.variables:
            value = self.variables.get(name, Unreadable(f"reads {name} before it has a value"))
            if isinstance(value, Unreadable):
                raise value
            return value
        if name in self.function.__globals__:
            home = sys.modules[self.function.__globals__["__name__"]]
            return self.graph.known(f"{self.graph.constant(home).source}.{name}")
        if name not in (*_PURE_BUILTINS, "getattr"):
            raise Unreadable(f"calls {name}")
        return Known(name, getattr(builtins, name))

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variable(name)
            case ast.Attribute(base, name) if not name.startswith("__"):
                return self.attribute(self.evaluate(base), name)
            case ast.Tuple(items):
                return self.sequence(items)
            case ast.List(items):
                return self.step(CALL, (Known("list", list),), (self.sequence(items),))
            case ast.Subscript(base, index):
                return self.item(self.evaluate(base), self.evaluate(index))
            case ast.Slice(lower, upper, stride):
                return slice(*[x and self.evaluate(x) for x in (lower, upper, stride)])
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return -value
            case ast.UnaryOp(ast.Not(), operand):
                return not self.truth(self.evaluate(operand))
            case ast.UnaryOp(operation, operand):
                return self.apply(ast.unparse(ast.UnaryOp(operation, _HOLE)), self.evaluate(operand))
            case ast.BinOp(left, operation, right):
                pair = self.evaluate(left), self.evaluate(right)
                if isinstance(operation, ast.Add) and all(isinstance(x, tuple) for x in pair):
                    return pair[0] + pair[1]
                return self.apply(ast.unparse(ast.BinOp(_HOLE, operation, _HOLE)), *pair)
            case ast.BoolOp(operation, [*leading, last]):
                for operand in leading:
                    if self.truth(value := self.evaluate(operand)) == isinstance(operation, ast.Or):
                        return value
                return self.evaluate(last)
            case ast.IfExp(test, body, otherwise):
                return self.evaluate(body if self.truth(self.evaluate(test)) else otherwise)
            case ast.Compare(ast.Attribute(ast.Name(x), "dtype"), [ast.Eq()], [right]) if self.is_no_fp16(x, right):
                return False
            case ast.Compare(left, [operation], [right]):
                return self.compare(self.evaluate(left), operation, self.evaluate(right))
            case ast.Call():
                return self.call(node)
        raise self.unreadable(node)

    def is_no_fp16(self, name: str, dtype: ast.expr) -> bool:
        """Whether `dtype` is fp16, and the variable cannot be: no sum narrows another float to that."""
        is_other = self.reader.dtype != torch.float16 and _is_stream(self.variables.get(name))
        return is_other and ast.unparse(dtype) == "torch.float16" and self.variable("torch").value is torch

    def sequence(self, nodes: Collection[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            items += (
                [value] if not isinstance(node, ast.Starred) else value if isinstance(value, tuple) else [Star(value)]
            )
        return tuple(items)

    def attribute(self, base: Any, name: str) -> Any:
        if isinstance(base, Step) and name in base.parts:
            return base.parts[name]
        if not isinstance(base, Known) or (base.path == "" and name in self.reader.assigned):
            return self.step(f"{{}}.{name}", (base,))
        if base.path is not None and name in base.value._modules:
            return self.reader.child(base, name)
        if base.path in self.reader.called or (isinstance(base.value, Tensor) and name not in ("dtype", "shape")):
            return self.step(f"{{}}.{name}", (base,))
        self.reader.read |= {name} if base.path == "" else set()
        return self.graph.known(f"{base.source}.{name}")

    def item(self, base: Any, index: Any) -> Any:
        literal = not isinstance(index, tuple) and all(type(x) in (int, str, type(None)) for x in leaves(index))
        if _is_plain(base) and literal:
            try:
                return base[index]
            except (LookupError, TypeError) as error:
                raise Unreadable(f"raises {type(error).__name__}") from error
        if isinstance(getattr(base, "value", None), nn.ModuleList) and base.path and type(index) is int:
            position = index + self.graph.assume_same(f"len({base.source})") if index < 0 else index
            return self.reader.child(base, str(position))
        return self.apply(ITEM, base, index)

    def compare(self, left: Any, operation: ast.cmpop, right: Any) -> Any:
        template = ast.unparse(ast.Compare(_HOLE, [operation], [_HOLE]))
        if isinstance(operation, (ast.Is, ast.IsNot)) and right is None:
            if isinstance(left, Known):
                return self.graph.known(f"({template.format(left.source, None)})")
            if not isinstance(left, Step) or left.kind:
                return (left is None) == isinstance(operation, ast.Is)
        if isinstance(operation, (ast.In, ast.NotIn)) and isinstance(right, dict) and isinstance(left, str):
            return (left in right) == isinstance(operation, ast.In)
        return self.apply(template, left, right)

    def call(self, node: ast.Call) -> Any:
        base = self.evaluate(node.func.value) if isinstance(node.func, ast.Attribute) else None
        name = node.func.attr if isinstance(node.func, ast.Attribute) else None
        is_method = name is not None and (not isinstance(base, Known) or isinstance(base.value, Tensor))
        callee = None if is_method else self.attribute(base, name) if name else self.evaluate(node.func)
        args, kwargs = self.sequence(node.args), self.keywords(node)
        looks_up = isinstance(base, dict) and name in ("get", "pop") and args and isinstance(args[0], str)
        if looks_up and (name == "get" or len(args) == 2 or args[0] in cast(Any, base)):
            return getattr(base, str(name))(*args)
        if is_method:
            return self.step(f"{{}}.{name}", (base,), args, kwargs)
        if isinstance(callee, Known):
            return self.call_known(callee, args, kwargs)
        return self.step(CALL, (callee,), args, kwargs)

    def keywords(self, node: ast.Call) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            added = {keyword.arg: value} if keyword.arg else value
            if not isinstance(added, dict) or added.keys() & kwargs.keys() or not all(map(str.isidentifier, added)):
                raise self.unreadable(node)
            kwargs |= added
        return kwargs

    def call_known(self, callee: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph, function = self.graph, callee.value
        if callee.path is not None:
            _require_no_keywords(*args, *kwargs.values())
            return self.reader.call_module(self.owner, callee, args, kwargs)
        if isinstance(function, MethodType) and isinstance(function.__self__, nn.Module):
            return self.call_own_method(callee, args, kwargs)
        if function is getattr and isinstance(args[0], Known) and isinstance(args[1], str) and args[1].isidentifier():
            present = len(args) == 2 or graph.assume(f"hasattr({args[0].source}, {args[1]!r})")
            return self.attribute(args[0], args[1]) if present else args[2]
        if function is isinstance and isinstance(args[0], Step) and args[0].kind and is_static(args[1]):
            return graph.known(f"issubclass({graph.constant(args[0].kind).source}, {graph.render(args[1])})")
        if function is isinstance and isinstance(args[0], Known) and is_static(args[1]):
            return graph.known(graph.expression(Step(CALL, (callee,), args)))
        if function is isinstance and isinstance(args[0], tuple) and getattr(args[1], "value", None) is tuple:
            return True
        is_transformers = str(getattr(function, "__module__", "")).startswith("transformers.")
        pure = callee.source in _PURE_BUILTINS or (
            is_transformers and getattr(function, "__name__", "") in _PURE_FUNCTIONS
        )
        if pure and callee.source != "list" and is_static((args, kwargs)):
            return graph.known(graph.expression(Step(CALL, (callee,), args, kwargs)))
        if function is F.dropout and source.is_from(function, F.__name__) and self.drops_nothing(args, kwargs):
            graph.assume_same(callee.source)
            return args[0]
        chunks = source.is_from(function, "transformers.pytorch_utils", "apply_chunking_to_forward") and not kwargs
        if chunks and isinstance(args[0], Known) and not self.truth(self.apply("{} > {}", args[1], 0)):
            graph.assume_same(callee.source)
            return self.call_known(args[0], args[3:], {})
        return self.step(CALL, (callee,), args, kwargs)

    def drops_nothing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        rate, training = given.get("p", 0.5), given.get("training", True)
        return bool(args) and is_static((rate, training)) and not (self.truth(rate) and self.truth(training))

    def call_own_method(self, callee: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = next(iter(self.variables.values()))
        name = callee.source.removeprefix(f"{getattr(module, 'source', '')}.")
        return self.reader.call_method(module, self.reader.own_method(module, name), args, kwargs)
