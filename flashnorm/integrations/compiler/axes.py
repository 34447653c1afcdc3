"""Names a tensor's axes by letters, and follows them through permutations and reshapes.

A layout has the letters of each dimension, as ("bh", "q", "d") does for [B * H, S, D]. An axis of size 1 has none.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from flashnorm.integrations.compiler import nodes
from flashnorm.integrations.compiler.nodes import same_sizes, shape

Layout = tuple[str, ...]
Sizes = Mapping[str, Any]  # by letter


def is_1(size: Any) -> bool:
    return same_sizes((size,), (1,))


def regrouped(layout: Layout, sizes: Sizes, reshaped: tuple[Any, ...]) -> Layout | None:
    """For a shape with as many elements. None if that cuts an axis."""
    letters, found = "".join(layout), list[str]()
    for index, size in enumerate(reshaped):
        takes_all = not is_1(size) and all(map(is_1, reshaped[index + 1 :]))  # which symbolic sizes may not show
        counts = [len(letters)] if takes_all else range(len(letters) + 1)
        fitting = [n for n in counts if takes_all or same_sizes((math.prod(sizes[x] for x in letters[:n]),), (size,))]
        if not fitting:
            return None
        found.append(letters[: fitting[0]])
        letters = letters[fitting[0] :]
    return tuple(found)


def broadcast(layout: Layout, sizes: tuple[Any, ...]) -> Layout:
    """Of a tensor that broadcasts to one of this layout."""
    return tuple(
        ["" if is_1(size) else dim for dim, size in zip(layout[len(layout) - len(sizes) :], sizes, strict=True)]
    )


def moved(node: Any) -> Node | None:
    """Its operand, if it has that operand's values in another order or shape."""
    permuted = nodes.permutation(node)
    return permuted[0] if permuted else nodes.copied(node) or nodes.reshaped(node)


def after(move: Node, layout: Layout, sizes: Sizes) -> Layout | None:
    """The layout of a move or a cast, whose operand has this one."""
    if (permuted := nodes.permutation(move)) is not None:
        return tuple([layout[dim] for dim in permuted[1]])
    return regrouped(layout, sizes, shape(move)) if nodes.reshaped(move) else layout


def sources(node: Node, layout: Layout, sizes: Sizes) -> list[tuple[Node, Layout]]:
    """It, and what it was moved from, as far back as the axes stay whole. An expanded batch or head is dropped."""
    source: Node | None
    found: Layout | None
    if (permuted := nodes.permutation(node)) is not None:
        source, found = permuted[0], tuple([layout[permuted[1].index(dim)] for dim in range(len(layout))])
    elif (source := moved(node)) is not None:
        found = regrouped(layout, sizes, shape(source)) if nodes.is_tensor(source) else None
    elif (source := nodes.first_operand(node, "expand")) is not None:
        found = broadcast(layout, shape(source))
        found = found if {*"".join(layout)} - {*"".join(found)} <= {*"bh"} else None
    else:
        found = None
    return [
        (node, layout),
        *([] if source is None or found is None or not can_split(found) else sources(source, found, sizes)),
    ]


def views(node: Node, layout: Layout, sizes: Sizes) -> dict[Node, Layout]:
    """It, and all that is moved or cast from it."""
    found = {node: layout}
    for reader in nodes.readers(node):
        is_view = (moved(reader) or nodes.converted(reader)) is node
        if is_view and (own := after(reader, layout, sizes)) is not None:
            found |= views(reader, own, sizes)
    return found


def can_split(layout: Layout) -> bool:
    """Whether the heads and the channels, which a graph may fix, tell the size of every other axis."""
    return all(len({*dim} - {*"hd"}) <= 1 for dim in layout)


def fixed_sizes(layout: Layout, sizes: Sizes) -> dict[str, int]:
    """Those that `split` needs. The graph gets a guard on them."""
    needed = [x for dim in layout if len(dim) > 1 for x in ("d" if {*dim} == {*"hd"} else "hd") if x in dim]
    return {x: int(sizes[x]) for x in needed}


def split(x: Tensor, layout: Layout, fixed: Mapping[str, int], letters: str) -> Tensor:
    """A view with a dimension for each letter."""
    sizes = {
        letter: fixed.get(letter) or size // math.prod([fixed[other] for other in dim if other != letter])
        for dim, size in zip(layout, x.shape, strict=True)
        for letter in dim
    }
    sizes |= {letter: 1 for letter in letters if letter not in sizes}
    return x.reshape([*sizes.values()]).permute([[*sizes].index(letter) for letter in letters])


def merged(x: Tensor, letters: str, layout: Layout) -> Tensor:
    """The reverse of `split`."""
    sizes, order = dict(zip(letters, x.shape, strict=True)), dict.fromkeys("".join(layout) + letters)
    x = x.permute([letters.index(letter) for letter in order])
    return x.reshape([math.prod([sizes[letter] for letter in dim]) for dim in layout])
