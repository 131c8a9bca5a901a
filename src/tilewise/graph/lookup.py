"""Positions that are data: gathers and scatters.

A gather is a view whose index looks its position up, so only the elements that are picked need be computed. A scatter
is a reduction whose every term chooses its bin, which `nodes.bins` recognises. Positions count from zero, and are
clamped into range so that no memory is at risk: raising `IndexError` is the front end's job.
"""

from collections.abc import Sequence

from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Apply, Iota, Literal, Read, Shape
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.view import View


def gather(table: View, positions: Sequence[View], location: Location | None = None) -> View:
    """`table[positions[0], positions[1], ...]`. The positions are int64 and have one shape, which comes first."""
    leading, count = positions[0].shape, len(positions)
    shape = leading + table.shape[count:]
    if 0 in shape or not table.size:
        return View.empty(shape, table.dtype)
    table = build.untangled(table, location)
    found = [_position(view, extent, location) for view, extent in zip(positions, table.shape, strict=False)]
    return table.reindex(shape, (*found, *ix.axes(shape)[len(leading) :]))


def scatter(reducer: str, extent: int, positions: View, values: View, location: Location | None = None) -> View:
    """`result[j, ...]` reduces those of `values[i, ...]` that have `positions[i, ...] == j`, in the order of `i`.

    The int64 `positions` have the shape of `values`, and may be broadcast. An empty bin has the initial value.
    """
    count, *rest = values.shape
    (neutral,) = REDUCERS[reducer].initial(values.dtype)
    if not values.size or not extent:
        return build.literal(neutral, values.dtype).broadcast((extent, *rest))
    if extent == 1:
        return build.reduce(reducer, values, [0], location).reshape((1, *rest))
    space: Shape = (extent, *rest, count)
    own, *others, term = ix.axes(space)
    position = ix.substitute(_position(positions, extent, location, affine=False), (term, *others))
    dtype = f"u{build.position_dtype(extent)}"
    chosen = Apply("equal", (Iota(own, dtype), Iota(position, dtype)), "bool")
    value = values.reindex(space, (term, *others)).element
    body = Apply("where", (chosen, value, build.literal(neutral, values.dtype).element), values.dtype)
    return build.fold(reducer, space[:-1], (count,), (body,), location)


def _position(view: View, extent: int, location: Location | None, affine: bool = True) -> Index:
    """The index that a view's elements are. With `affine`, that of an `arange` needs no lookup."""
    match view.element:
        case Literal(value) if affine:
            return ix.constant(min(max(int(value), 0), extent - 1))
        case Iota(index) if affine and ix.clamp(index, extent) is index:
            return index
    low, high = (Literal(bound, "int64") for bound in (0, extent - 1))
    body = Apply("minimum", (Apply("maximum", (view.element, low), "int64"), high), "int64")
    if (dtype := build.position_dtype(extent)) != "int64":
        body = Apply("cast", (body,), dtype)
    read = build.tabulate(View(view.shape, body), location).element
    assert isinstance(read, Read)
    return ix.lookup(read.source, read.index, extent)
