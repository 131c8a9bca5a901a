"""Positions near the ends of a sort, as reductions that keep the k smallest or the k largest elements.

The order is that of NumPy's stable sort: NaN comes last, and equal elements keep their order.
"""

from collections.abc import Sequence

from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element, Iota, Literal
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.view import View

MOST_KEPT = 32
"""The largest k. Code grows as k log k, and so does the time to compile it."""


def is_near_ends(positions: Sequence[int], extent: int) -> bool:
    return all(min(position, extent - 1 - position) < MOST_KEPT for position in positions)


def sort_at(x: View, axis: int, positions: Sequence[int], indirect: bool, location: Location | None) -> View:
    """`sort`, or if `indirect` then `argsort`. Along `axis` it is right only at `positions`, which ascend."""
    rank, extent = len(x.shape), x.shape[axis]
    rows = x.transpose([*range(axis), *range(axis + 1, rank), axis])
    counter = build.position_dtype(extent)
    low, high = _counts(positions, extent)
    found = dict(enumerate(_kept("smallest", rows, low, counter if indirect else None, location)[:low]))
    largest = _kept("largest", rows, high, counter if indirect else None, location)[:high]
    found |= {extent - 1 - place: view for place, view in enumerate(largest)}
    variables = ix.axes(x.shape)
    body: Element = Literal(0, counter if indirect else x.dtype)
    for position in positions:
        element = found[position].reindex(x.shape, variables[:axis] + variables[axis + 1 :]).element
        here = Apply("equal", (Iota(variables[axis], counter), Literal(position, counter)), "bool")
        body = Apply("where", (here, element, body), body.dtype)
    result = build.tabulate(View(x.shape, body), location)
    return build.cast(result, "int64", location) if indirect else result


def _counts(positions: Sequence[int], extent: int) -> tuple[int, int]:
    """How many of the smallest and of the largest elements to keep: as few as cover the positions."""
    choices = zip([0, *(p + 1 for p in positions)], [*(extent - p for p in positions), 0], strict=True)
    return min((counts for counts in choices if max(counts) <= MOST_KEPT), key=sum)


def _kept(end: str, rows: View, count: int, counter: str | None, location: Location | None) -> list[View]:
    """At least `count` elements from one end of each sorted row, or with a `counter` dtype their positions."""
    if not count:
        return []
    *shape, extent = rows.shape
    entry = [rows.element]
    if counter:
        entry.append(build.iota(extent, counter).broadcast(rows.shape).element)
    name = f"arg{end}" if counter else end
    # The rewrites take a state of one number to be merged by a scalar operation.
    dtypes = [element.dtype for element in entry] * max(count, 2 // len(entry))
    padding = [*map(Literal, REDUCERS[name].initial(*dtypes), dtypes)][len(entry) :]
    state = build.fold_all(name, tuple(shape), (extent,), (*entry, *padding), location)
    return state[len(entry) - 1 :: len(entry)]
