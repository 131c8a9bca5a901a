"""A step of a symmetric product whose rows and columns are the same tile computes one triangle, and mirrors it.

An orbit halves the work too, but it puts the loops over the result outside the one over the depth. This does not, so
it also serves an operand that is dear to fetch again.
"""

from collections.abc import Sequence

from tilewise.graph.nodes import Contract, Shape
from tilewise.graph.symmetry import mirror
from tilewise.schedule.blocking import Blocking
from tilewise.schedule.layout import MatrixAxes
from tilewise.schedule.sizing import product

_SHORTEST_DEPTH = 128
"""Mirroring goes element by element, which only so deep a step repays."""


def computed_share(
    value: Contract, axes: MatrixAxes, spans: Sequence[object], extents: Shape, block: Blocking
) -> float:
    """The part of its products that a step computes. `spans` are equal for axes that have the same tile."""
    order = mirror(value)
    if order is None or product(extents, axes.depth) < _SHORTEST_DEPTH:
        return 1
    if tuple(order[axis] for axis in axes.batch + axes.rows) != axes.batch + axes.columns:
        return 1
    if any(spans[axis] != spans[order[axis]] for axis in axes.rows):
        return 1
    side = product(extents, axes.rows)
    step = block.lanes if block.fits_diagonal(side) else block.columns
    return min(1, 0.5 + (block.rows + step) / (2 * side))
