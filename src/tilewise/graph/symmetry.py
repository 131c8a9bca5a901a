"""Contractions that equal their own transpose, such as `x @ x.T`, so that half of their tiles need not be computed.

An element and its mirror image are sums of the same products in the same order, so they have the same bits.
"""

import functools
import math

from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Read, Value

_SHORTEST_DEPTH = 16
"""Below this, reading an element across its layout costs as much as computing it again."""


def mirror(value: Value) -> tuple[int, ...] | None:
    """The permutation of a value's axes that leaves it unchanged, if it is a contraction that has one."""
    if not isinstance(value, Contract) or (value.left.source, value.left.part) != (
        value.right.source,
        value.right.part,
    ):
        return None
    return _mirror(value.shape, value.reduced, value.left.index, value.right.index)


@functools.lru_cache(maxsize=1024)
def _mirror(
    shape: nodes.Shape, reduced: nodes.Shape, left: tuple[ix.Index, ...], right: tuple[ix.Index, ...]
) -> tuple[int, ...] | None:
    swaps: dict[int, int] = {}
    for one, other in zip(left, right, strict=True):
        by_factor = (sorted(ix.positions(index), key=index.coefficient) for index in (one, other))
        for a, b in zip(*by_factor, strict=False):
            swaps |= {a: b, b: a}
    variables = ix.axes(shape + reduced)
    order = [swaps.get(axis, axis) for axis in range(len(variables))]
    swapped = tuple(variables[axis] for axis in order)
    if (
        order[len(shape) :] == list(range(len(shape), len(order)))
        and sorted(order) == list(range(len(order)))
        and [shape[axis] for axis in order[: len(shape)]] == list(shape)
        and all(ix.substitute(a, swapped) is b for a, b in zip(left + right, right + left, strict=True))
        and math.prod(reduced) >= _SHORTEST_DEPTH
    ):
        return tuple(order[: len(shape)])
    return None


def mirrored(read: Read) -> Read:
    """The read of the same number from the other half."""
    order = mirror(read.source)
    if order is None:
        raise ValueError("the value is not symmetric")
    return Read(read.source, tuple(read.index[axis] for axis in order))
