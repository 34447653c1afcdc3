"""The loop by which a vision tower attends to each image or window, which the reader takes as one step."""

import ast
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LOOP = re.compile(
    r"lengths = (?P<boundaries>\w+)\[1:\] - (?P=boundaries)\[:-1\]\n"
    r"splits = \[torch\.split\(tensor, lengths\.tolist\(\), dim=2\) for tensor in \((?P<qkv>\w+, \w+, \w+)\)\]\n"
    r"attn_outputs = \[(?P<function>\w+)\(self, q, k, v, (?P<rest>.*)\)\[0\] for q, k, v in zip\(\*splits\)\]\n"
    r"(?P<result>\w+) = torch\.cat\(attn_outputs, dim=1\)"
)
LOCALS = ("lengths", "splits", "attn_outputs")


def attend_to_each(
    function: Callable[..., Any], cu_seqlens: Tensor, module: Any, q: Tensor, k: Tensor, v: Tensor, /, **kwargs: Any
) -> tuple[Tensor, None]:
    lengths = cu_seqlens.diff().tolist()
    sequences = zip(*[x.split(lengths, 2) for x in (q, k, v)], strict=True)
    return torch.cat([function(module, *sequence, **kwargs)[0] for sequence in sequences], 1), None


class Loop(NamedTuple):
    result: str  # its variable
    call: ast.Call  # with the arguments of `attend_to_each`


def loop_in(statements: list[ast.stmt]) -> Loop | None:
    """If they are that loop and no more."""
    found = _LOOP.fullmatch("\n".join(map(ast.unparse, statements))) if len(statements) == 4 else None
    if found is None:
        return None
    call: Any = ast.parse(
        "_({function}, {boundaries}, self, {qkv}, {rest})".format(**found.groupdict()), mode="eval"
    ).body
    inner = [x for keyword in call.keywords for x in ast.walk(keyword)]
    varies = any(isinstance(x, ast.Call) or getattr(x, "id", None) in ("q", "k", "v", *LOCALS) for x in inner)
    return None if varies or len(call.args) != 6 else Loop(found["result"], call)
