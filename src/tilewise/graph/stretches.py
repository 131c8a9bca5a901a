"""Fold a long axis as stretches, each of which is short enough to be read twice from the cache."""

import math
from collections.abc import Callable, Iterator

from tilewise.errors import Location
from tilewise.graph import build, conditions, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Element, Shape
from tilewise.graph.view import View

States = Callable[[Shape, Shape, tuple[ix.Index, ...]], tuple[Element, ...]]
"""The state of each stretch.

It is given the kept axes, of which the last counts the stretches, and the axes within one. Then come the positions
along the original reduced axes, in the variables of both.
"""


def fold_stretches(
    reducer: str, shape: Shape, reduced: Shape, length: int, states: States, location: Location | None
) -> list[View]:
    """Every part of the merged state, for stretches of about `length` terms."""
    runs = []
    for start, count, width in _cut(reduced, length):
        kept, within = (*shape, count), (width, *reduced[1:])
        stretch, first, *rest = ix.axes(kept + within)[len(shape) :]
        terms = states(kept, within, (stretch * width + first + start, *rest))
        runs.append(build.fold_all(reducer, shape, (count,), terms, location))
    if len(runs) == 1:
        return runs[0]
    variables, which = ix.axes(shape), ix.axis(len(shape), 2)
    pairs = ([substitution.reindex(part.element, variables) for part in pair] for pair in zip(*runs, strict=True))
    return build.fold_all(reducer, shape, (2,), tuple(conditions.choose(which, pair) for pair in pairs), location)


def _cut(reduced: Shape, length: int) -> Iterator[tuple[int, int, int]]:
    """Runs of equal stretches along the first reduced axis, as (start, count, width)."""
    extent, ideal = reduced[0], max(1, length // math.prod(reduced[1:]))
    even = [
        width
        for width in range(ideal - ideal // 4, 2 * ideal + 1)
        if extent % width == 0 and (ideal < 64 or width % 16 == 0)
    ]
    width = min(even, key=lambda candidate: abs(candidate - ideal), default=ideal)
    yield 0, extent // width, width
    if extent % width:
        yield extent - extent % width, 1, extent % width
