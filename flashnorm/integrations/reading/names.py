"""What a piece of code does with its variables."""

import ast
from collections.abc import Iterable, Sequence


def count(name: str, nodes: Iterable[ast.AST]) -> int:
    return sum(isinstance(x, ast.Name) and x.id == name for x in nodes)


def stored(nodes: Iterable[ast.AST]) -> set[str]:
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}


def root(node: ast.AST) -> ast.AST:
    """Of attributes and items."""
    return root(node.value) if isinstance(node, (ast.Attribute, ast.Subscript)) else node


def always_assigned(statements: Sequence[ast.stmt]) -> set[str]:
    found: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            found |= always_assigned(statement.body) & always_assigned(statement.orelse)
        elif isinstance(statement, ast.Assign):
            found |= stored(x for target in statement.targets for x in ast.walk(target))
    return found


def may_read(name: str, statements: Sequence[ast.stmt]) -> bool:
    """The value that the variable had before them."""
    for statement in statements:
        if isinstance(statement, ast.If):
            branches = statement.body, statement.orelse
            reads = bool(count(name, ast.walk(statement.test))) or any(may_read(name, x) for x in branches)
        else:
            is_assigned = isinstance(statement, ast.Assign)
            reads = bool(count(name, [x for x in ast.walk(statement) if not (is_assigned and stored([x]))]))
        if reads or name in always_assigned([statement]):
            return reads
    return False
