"""Choose the operands that a fused loop prefetches: each line of a distant array once, and few that it won't read."""

import math
from collections.abc import Sequence

from tilewise import ir
from tilewise.graph.nodes import Fold, Shape
from tilewise.loops.operands import Fetch, Place
from tilewise.loops.splitting import Splits
from tilewise.schedule.layout import Access
from tilewise.schedule.sizing import product

PREFETCH_BYTES = 1536
"""How far ahead of itself a loop fetches from memory. The processor's own prefetching stops at each page."""

_LEAST_DENSITY = 0.75


def leaders(
    folds: Sequence[Fold], places: Sequence[Place], splits: Splits, vector: int, tile: Shape, near_bytes: int
) -> set[int]:
    """The numbers of those places. One is left out if a stencil reads a little further on as well, at every point."""
    cases = [{answer.test for answer in case if not answer.side} for case in splits.interiors]
    sure = set.intersection(*cases) if cases else set()
    fetches = (node for node in ir.walk(tuple(folds)) if type(node) is Fetch)
    always = [places[number] for number in {fetch.number for fetch in fetches if sure.issuperset(fetch.guards)}]
    distant = (n for n, place in enumerate(places) if (buffer := place.base.buffer) and buffer.nbytes >= near_bytes)
    return {number for number in distant if _leads(places[number], always, vector, tile)}


def _leads(place: Place, others: list[Place], vector: int, extents: Shape) -> bool:
    (buffer, offset), access = place
    outer = [axis for axis, extent in enumerate(extents) if extent > 1 and axis != vector and access.uses(axis)]
    # A step that reads each line many times finds it in the cache.
    if access.step(vector) <= 0 or math.prod(extents) > 2 * product(extents, [*outer, vector]):
        return False
    alike = (other.base.offset - offset for other in others if (other.base.buffer, other.access) == (buffer, access))
    gaps = {0, *(gap.offset for gap in alike if not gap.terms)}
    rows = _rows(access, outer, vector, extents, gaps)
    return rows is not None and not any(0 < gap <= 2 * PREFETCH_BYTES and _row_of(gap, *rows) == 0 for gap in gaps)


def _rows(access: Access, outer: list[int], vector: int, extents: Shape, gaps: set[int]) -> tuple[int, int] | None:
    """None unless the reads at these gaps go on through memory together. They may take turns, as in pooling.

    Then it gives the bytes of one turn, and the stride after which the first has its turn again.
    """
    run, rows = access.strides[vector] * extents[vector], (1, 1)
    for axis in sorted(outer, key=lambda axis: abs(access.strides[axis])):
        if run >= PREFETCH_BYTES or (stride := access.strides[axis]) <= 0 or axis in access.irregular:
            break
        if run < _LEAST_DENSITY * stride:
            if rows != (1, 1) or run * len({_row_of(gap, run, stride) for gap in gaps}) < _LEAST_DENSITY * stride:
                break
            rows = run, stride
        run = max(run, stride * extents[axis])
    return rows if run >= PREFETCH_BYTES else None


def _row_of(gap: int, run: int, stride: int) -> int:
    return (gap + run // 2) % stride // run
