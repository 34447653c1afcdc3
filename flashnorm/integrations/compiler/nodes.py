"""What a node of Dynamo's graph computes, however it was spelled. Whatever is not known here matches nothing."""

import contextlib
import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from flashnorm.torch_private import FakeTensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SDPA = "scaled_dot_product_attention"
FULL_PRECISION = (torch.float32, torch.float64, torch.complex64, torch.complex128)

_SPELLINGS = {
    "add": "__add__ __radd__",
    "sub": "subtract __sub__",
    "mul": "multiply __mul__ __rmul__",
    "div": "truediv divide true_divide __truediv__",
    "pow": "__pow__",
    "neg": "negative __neg__",
    "cat": "concat concatenate",
    "transpose": "swapaxes swapdims",
    "reshape": "view view_as reshape_as flatten unflatten squeeze unsqueeze",
    "cast": "to type type_as float double half bfloat16",
    "copy": "contiguous clone",
    "getitem": "__getitem__",
    "expand": "expand_as broadcast_to",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_ASSIGNMENTS = {f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod", "matmul")}
_ASSIGNMENTS |= {f"i{name}": name for name in ("and", "or", "xor", "lshift", "rshift", "concat")}
# In the names of the operations that change a tensor, but are not spelled as in-place ones
_CHANGING = (
    "setitem",
    "delitem",
    "backward",
    "batch_norm",
    "instance_norm",
    "embedding",
    "fake_quant",
    "hook",
    "stream",
)
_FRESH = frozenset(["linear", "matmul", "add", "sub", "mul", "div", "pow", "square", "mean", "var", "rsqrt", "sqrt"])
_FRESH |= {"ones", "zeros", "full", "ones_like", "zeros_like", "full_like", "tril", "triu"}
_FRESH |= {"bmm", "einsum", "masked_fill", "where", "silu", "gelu"}
_READ_SIZES = frozenset(["size", "dim", "numel", "empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros"])
_RESHAPE_IN_PLACE = frozenset(
    [
        "t_",
        "transpose_",
        "swapaxes_",
        "swapdims_",
        "squeeze_",
        "unsqueeze_",
        "resize_",
        "resize_as_",
        "as_strided_",
        "set_",
    ]
)
_DEEPEST_PRODUCT, _LARGEST_EXPONENT = 8, 8
_REQUIRED = object()

# The parameters after the first, with their defaults
_SIGNATURES: dict[str, dict[str, Any]] = {
    **{name: {"other": _REQUIRED} for name in ("add", "sub", "mul", "div", "matmul")},
    **{name: {"dim": None, "keepdim": False} for name in ("mean", "sum", "logsumexp")},
    **{name: {"dim": 0} for name in ("cat", "stack", "unbind")},
    **{name: {"inplace": False} for name in ("relu", "silu", "hardswish")},
    **{
        name: {"dim": None, "unbiased": True, "keepdim": False, "correction": None}
        for name in ("var", "var_mean", "std")
    },
    **{name: {} for name in ("neg", "square", "sqrt", "rsqrt", "reciprocal", "tanh", "sigmoid")},
    **{name: {} for name in ("view_as_real", "view_as_complex", "t")},
    **{name: {"diagonal": 0} for name in ("tril", "triu")},
    "bmm": {"mat2": _REQUIRED},
    "masked_fill": {"mask": _REQUIRED, "value": _REQUIRED},
    "where": {"input": _REQUIRED, "other": _REQUIRED},  # as a method, it has the condition in `input`'s place
    "addmm": {"mat1": _REQUIRED, "mat2": _REQUIRED},
    "addcmul": {"tensor1": _REQUIRED, "tensor2": _REQUIRED},
    "pow": {"exponent": _REQUIRED},
    "getitem": {"index": _REQUIRED},
    "getattr": {"name": _REQUIRED},
    "transpose": {"dim0": _REQUIRED, "dim1": _REQUIRED},
    "chunk": {"chunks": _REQUIRED, "dim": 0},
    "split": {"split_size_or_sections": _REQUIRED, "dim": 0},
    "repeat_interleave": {"repeats": _REQUIRED, "dim": None, "output_size": None},
    "dropout": {"p": 0.5, "training": True, "inplace": False},
    "gelu": {"approximate": "none"},
    "leaky_relu": {"negative_slope": 0.01, "inplace": False},
    "linear": {"weight": _REQUIRED, "bias": None},
    "embedding": {"weight": _REQUIRED, "padding_idx": None, "max_norm": None, "norm_type": 2.0}
    | {"scale_grad_by_freq": False, "sparse": False},
    "layer_norm": {"normalized_shape": _REQUIRED, "weight": None, "bias": None, "eps": 1e-5},
    "rms_norm": {"normalized_shape": _REQUIRED, "weight": None, "eps": None},
    SDPA: {"key": _REQUIRED, "value": _REQUIRED, "attn_mask": None, "dropout_p": 0.0}
    | {"is_causal": False, "scale": None, "enable_gqa": False},
    "cross_entropy": {"target": _REQUIRED, "weight": None, "size_average": None, "ignore_index": -100, "reduce": None}
    | {"reduction": "mean", "label_smoothing": 0.0},
    "nll_loss": {"target": _REQUIRED, "weight": None, "size_average": None, "ignore_index": -100, "reduce": None}
    | {"reduction": "mean"},
    "log_softmax": {"dim": _REQUIRED, "_stacklevel": None, "dtype": None},  # or as a method, the dtype is second
    "gather": {"dim": _REQUIRED, "index": _REQUIRED, "sparse_grad": False},
}
_FIRST_PARAMETERS = ("input", "tensors", "query")
_PURE = frozenset([*_SIGNATURES, *_SPELLINGS, *_READ_SIZES, "permute", "narrow", "cos", "sin", "detach", "complex"])


def value(node: Any) -> Any:
    """Dynamo's example of its result."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """A plain one: no subclass, under no transform, and with sizes that do not depend on values."""
    example = value(node)
    if type(example) is not FakeTensor or example.layout != torch.strided or example.is_nested:
        return False
    marks = getattr(node, "meta", ())
    return "reshaped" not in marks and ("may be picked" in marks or not has_free_unbacked_symbols(example))


@contextlib.contextmanager
def with_picked_rows(steps: list[Node]) -> Iterator[None]:
    """Inside, a tensor is plain even if its sizes depend on values. Only the head takes those."""
    for node in steps:
        node.meta["may be picked"] = True
    yield
    for node in steps[0].graph.nodes:
        node.meta.pop("may be picked", None)


def mark_reshaped(steps: list[Node]) -> None:
    """A tensor that is reshaped in place has one example for all its nodes, which shows only its last shape."""
    examples = {id(value(node)) for node in steps if spelling(node) in _RESHAPE_IN_PLACE}
    for node in steps:
        if id(value(node)) in examples:
            node.meta["reshaped"] = True


def is_float(node: Any) -> bool:
    return is_tensor(node) and value(node).dtype in FLOATS


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def same_sizes(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """For every call of the graph."""
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


def is_marked_dynamic(size: Any) -> bool:
    """By `torch._dynamo.mark_dynamic`, which makes it an error to fix that size."""
    if not isinstance(size, torch.SymInt):
        return False
    inputs: list[Any] = size.node.shape_env.tracked_fakes or []
    marked = [
        own.node.expr
        for tracked in inputs
        if isinstance(value(tracked.fake), Tensor)
        for own, constraint in zip(tracked.fake.shape, tracked.symbolic_context.constraint_sizes or (), strict=False)
        if constraint is not None and not constraint.warn_only and isinstance(own, torch.SymInt)
    ]
    return not size.node.expr.free_symbols.isdisjoint(marked)


def number(argument: Any, *, fixes: bool = False) -> float | None:
    """A constant. With `fixes`, also a symbolic float such as a module's eps, for which the graph then gets a guard."""
    example = value(argument)
    if isinstance(example, (torch.SymFloat, torch.SymInt)):
        may_fix = fixes and isinstance(example, torch.SymFloat) and example.node.hint is not None
        is_setting = may_fix and not any(symbol.is_integer for symbol in example.node.expr.free_symbols)
        return float(example) if is_setting or example.node.expr.is_number else None
    return float(example) if isinstance(example, (int, float)) and not isinstance(example, bool) else None


def with_tokens_outermost(x: Tensor) -> Tensor:
    """[B, S, N], laid out as `nn.MultiheadAttention` returns it. In a graph it counts as a copy."""
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def spelling(node: Any) -> str:
    """The name of PyTorch's function or method, or "" for anything else."""
    if not isinstance(node, Node):
        return ""
    if node.target is with_tokens_outermost:
        return "contiguous"
    if node.op == "call_method":
        return str(node.target) if isinstance(value(node.args[0]), Tensor) else ""
    name: str = getattr(node.target, "__name__", "")
    is_known = node.target is getattr or any(getattr(home, name, None) is node.target for home in (torch, F, operator))
    return name if node.op == "call_function" and is_known else ""


def is_in_place(node: Node) -> bool:
    name = spelling(node)
    if (
        name
        and inspect.isfunction(node.target)
        and "inplace" in (signature := inspect.signature(node.target)).parameters
    ):
        return bool(signature.bind(*node.args, **node.kwargs).arguments.get("inplace", False))
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def name_of(node: Any, depth: int = 0) -> str:
    """A change in place counts as the plain operation if nothing else can see it, and otherwise as unknown."""
    name = spelling(node)
    if not name or "out" in node.kwargs or "reshaped" in node.meta:
        return ""
    if name == "einsum" and len(node.all_input_nodes) < 2 and len(node.args) < 3:  # it may be a view
        return "einsum of one"
    if is_in_place(node):
        is_fresh = node.args and depth < _DEEPEST_PRODUCT and name_of(node.args[0], depth + 1) in _FRESH
        name = _ASSIGNMENTS.get(name, name.removesuffix("_")) if is_fresh and len(node.args[0].users) == 1 else ""
    return _NAMES.get(name, name)


def changes_nothing(node: Node) -> bool:
    name = name_of(node)
    if node.target is F.embedding and (found := match(node, "embedding")):
        return found[3] is None  # `max_norm` rescales the weight
    return bool(name) and not name.startswith("_") and not any(word in name for word in _CHANGING)


def is_pure(node: Node) -> bool:
    """Whether it is known to change nothing, and to draw no random numbers."""
    name = name_of(node)
    return name in _PURE and changes_nothing(node) and (name != "dropout" or copied(node) is not None)


def match(node: Any, name: str) -> tuple[Any, ...] | None:
    """Its arguments in order, if it is this operation, with none that we do not know."""
    if name_of(node) != name:
        return None
    signature, given = _SIGNATURES[name], dict(node.kwargs)
    args = node.args or tuple(given.pop(first) for first in _FIRST_PARAMETERS if first in given)
    if not args or len(args) > 1 + len(signature) or not given.keys() <= signature.keys():
        return None
    rest = [given.get(parameter, default) for parameter, default in [*signature.items()][len(args) - 1 :]]
    return None if any(x is _REQUIRED for x in rest) else (*args, *rest)


def either_order(node: Any, name: str) -> list[tuple[Any, ...]]:
    operands = match(node, name)
    return [] if operands is None else [operands, operands[::-1]]


def writes_to(node: Any) -> list[Node]:
    """Those that fill an empty tensor before anything else uses it, if nothing writes to it later."""
    users = sorted(node.users) if name_of(node) == "empty_like" else []
    writes = [user for user in users if name_of(user) == "setitem" and user.args[0] is node is not user.args[2]]
    return writes if writes == users[: len(writes)] else []


def is_sym_size(node: Node) -> bool:
    return node.target is torch.ops.aten.sym_size.int


def operands(node: Node) -> list[Node]:
    """Those whose values it reads. It may read only the sizes or the dtype of others."""
    name = name_of(node)
    if writes := writes_to(node):
        return writes
    if name == "setitem" and node in writes_to(node.args[0]):
        return [node.args[2]] if isinstance(node.args[2], Node) else []
    reads_sizes = name in _READ_SIZES or is_sym_size(node)
    if reads_sizes or (name == "getattr" and node.args[1] in ("shape", "dtype", "device", "ndim")):
        return []
    if name in ("cast", "reshape", "expand") and node.args:
        return [node.args[0]]  # type: ignore[list-item]
    return node.all_input_nodes


def _lingers(node: Node) -> bool:
    return "replaced" in node.meta and "fusion" not in node.meta and not readers(node)


def readers(node: Node) -> list[Node]:
    """A node that a call of ours has replaced may linger, for its sizes. Its values are never computed."""
    if name_of(node) == "setitem" and node in writes_to(node.args[0]):
        return [node.args[0]]  # type: ignore[list-item]
    return [user for user in node.users if node in operands(user) and not _lingers(user)]


def only_reader(node: Node) -> Node | None:
    found = readers(node)
    return found[0] if len(found) == 1 else None


def first_operand(node: Any, name: str) -> Node | None:
    """For an operation that the shapes and dtypes describe. `view(dtype)` is no reshape."""
    if name_of(node) != name or not node.args or not (is_tensor(node) and is_tensor(node.args[0])):
        return None
    source: Node = node.args[0]
    keeps_dtype = name == "cast" or value(source).dtype == value(node).dtype
    return source if keeps_dtype and value(source).device == value(node).device else None


def reshaped(node: Any) -> Node | None:
    """Its operand, if it is a reshape, or an index that only adds dimensions."""
    if not (item := match(node, "getitem")):
        return first_operand(node, "reshape")
    index = item[1] if isinstance(item[1], tuple) else (item[1],)
    return first_operand(node, "getitem") if all(part in (None, ..., slice(None)) for part in index) else None


def _times_1(node: Any) -> Node | None:
    """Its operand, if it has a factor or a divisor of 1, as diffusers' attention does. No other number gets a guard."""
    for x, factor in [*either_order(node, "mul"), *filter(None, [match(node, "div")])]:
        example = value(factor)
        is_1 = example.node.hint == 1 if isinstance(example, torch.SymFloat) else number(factor) == 1
        if is_1 and is_float(x) and number(factor, fixes=True) == 1:
            return x  # type: ignore[no-any-return]
    return None


def scaled(node: Any) -> Node | None:
    """Its operand, if it multiplies or divides that by a number, which may be symbolic."""
    for x, factor in [*either_order(node, "mul"), *filter(None, [match(node, "div")])]:
        if is_float(x) and isinstance(value(factor), (int, float, torch.SymInt, torch.SymFloat)):
            return x  # type: ignore[no-any-return]
    return None


def scale_of(node: Node) -> float | None:
    """For one that is `scaled`. A symbolic float gets a guard."""
    factor = number(node.args[node.args[0] is scaled(node)], fixes=True) if len(node.args) == 2 else None
    return 1 / factor if factor and name_of(node) == "div" else factor


def copied(node: Any) -> Node | None:
    """Its operand, if it has that operand's values and dtype."""
    if (dropout := match(node, "dropout")) and (dropout[2] is False or number(dropout[1], fixes=True) == 0):
        return dropout[0]  # type: ignore[no-any-return]
    source = first_operand(node, "copy") or first_operand(node, "cast") or _times_1(node)
    return source if source is not None and value(source).dtype == value(node).dtype else None


def dropped(node: Any) -> tuple[Node, float] | None:
    """Its operand and its rate, if it is an active dropout."""
    found = match(node, "dropout")
    if found is None or found[2] is not True or found[3] is not False or not is_float(found[0]):
        return None
    return (found[0], rate) if (rate := number(found[1], fixes=True)) and 0 < rate <= 1 else None


def converted(node: Any, *, widening: bool = False) -> Node | None:
    """Its operand, if it has that operand's values but for rounding."""
    if (source := copied(node)) is not None:
        return source
    source = first_operand(node, "cast")
    is_allowed = is_float(source) and is_float(node) and (not widening or value(node).dtype in FULL_PRECISION)
    return source if is_allowed else None


def uncast(node: Any, *, widening: bool = False) -> Any:
    while (source := converted(node, widening=widening)) is not None:
        node = source
    return node


def axis(dim: Any, node: Node) -> int | None:
    """From 0, for one dimension of the node's tensor."""
    dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
    return dim % len(shape(node)) if type(dim) is int and shape(node) else None


def permutation(node: Any) -> tuple[Node, list[int]] | None:
    """Its operand, and for each of its own dimensions the operand's."""
    attribute = match(node, "getattr")
    swap = (attribute[0], -2, -1) if attribute and attribute[1] == "mT" else match(node, "transpose")
    if swap and is_tensor(swap[0]):
        order, dims = list(range(len(shape(node)))), [axis(dim, node) for dim in swap[1:]]
        if dims[0] is None or dims[1] is None:
            return None
        order[dims[0]], order[dims[1]] = dims[1], dims[0]
        return swap[0], order
    if (source := first_operand(node, "permute")) is None:
        return None
    given = node.kwargs.get("dims") or (node.args[1] if isinstance(node.args[1], (tuple, list)) else node.args[1:])
    found = [axis(dim, node) for dim in given]
    return None if None in found else (source, found)  # type: ignore[return-value]


Factor = tuple[Any, float]  # and its exponent
_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


def power(node: Any) -> Factor | None:
    if (found := match(node, "pow")) and is_tensor(found[0]) and (exponent := number(found[1])) is not None:
        return (found[0], exponent) if abs(exponent) <= _LARGEST_EXPONENT else None
    name = name_of(node)
    return (found[0], _EXPONENTS[name]) if name in _EXPONENTS and (found := match(node, name)) else None


def factors(node: Any, exponent: float = 1.0, depth: int = 0) -> list[Factor]:
    """Of a product. One that something else reads stays whole, as does one under a root, whose sign would matter."""
    is_root = (base := power(node)) is not None and abs(base[1]) == 0.5
    if not is_float(node) or depth > _DEEPEST_PRODUCT or not (depth == 0 or is_root or len(readers(node)) == 1):
        return [(node, exponent)]
    if (source := converted(node)) is not None:
        inner = factors(source, exponent, depth + 1)
        return [(node, exponent)] if inner == [(source, exponent)] else inner
    if exponent != int(exponent):
        return [(node, exponent)]
    for name, sign in (("mul", 1), ("div", -1)):
        if found := match(node, name):
            return factors(found[0], exponent, depth + 1) + factors(found[1], sign * exponent, depth + 1)
    return [(node, exponent)] if base is None else factors(base[0], exponent * base[1], depth + 1)


def coefficient(terms: list[Factor], *, fixes: bool = False) -> tuple[float, list[Factor]]:
    """The product of the numbers among them, and the others."""
    product, others = 1.0, []
    for base, exponent in terms:
        if (
            (constant := number(base, fixes=fixes)) is not None
            and 1e-30 < constant < 1e30
            and abs(exponent) <= _LARGEST_EXPONENT
        ):
            product *= constant**exponent
        else:
            others.append((base, exponent))
    return product, others


def plus_number(node: Any, *, fixes: bool = False) -> tuple[Node, float] | None:
    """A tensor, and the number that is added to it."""
    for tensor, other in either_order(uncast(node), "add"):
        if is_float(tensor) and (constant := number(other, fixes=fixes)) is not None:
            return tensor, constant
    return None
