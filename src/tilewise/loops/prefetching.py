"""Choose what a fused loop prefetches, and how early: each line of a large array once, and few that it won't read."""

import math
from collections.abc import Sequence

from tilewise import ir
from tilewise.graph.nodes import Fold, Shape
from tilewise.loops.operands import Fetch, Place
from tilewise.loops.shaping import Shaping
from tilewise.loops.splitting import Splits
from tilewise.schedule.layout import Access, LoopOrder
from tilewise.schedule.sizing import product

_FAR_BYTES = 1536
"""How far ahead of itself a loop fetches from memory, at least. The processor's own prefetching stops at each page."""
_NEAR_BYTES = 256
"""For the rows and planes that a stencil reads again, from a cache. More would crowd out the lines from memory."""
_UNDER_WAY_BYTES = 6144
_LONG_RUN_BYTES = 2**16
_LEAST_DENSITY = 0.75


def distances(
    shaping: Shaping, folds: Sequence[Fold], places: Sequence[Place], splits: Splits, tile: Shape, terms: list[int]
) -> dict[int, int]:
    """How many bytes ahead each is fetched, by the numbers of the places. `terms` is the last loop, if it reduces."""
    if (vector := shaping.order.vector) is None:
        return {}
    cases = [{answer.test for answer in case if not answer.side} for case in splits.interiors]
    sure = set.intersection(*cases) if cases else set()
    fetches = (node for node in ir.walk(tuple(folds)) if type(node) is Fetch)
    always = [places[number] for number in {fetch.number for fetch in fetches if sure.issuperset(fetch.guards)}]
    near_bytes, runs, fixed = shaping.near_bytes(), dict[int, int](), dict[int, int]()
    for number, place in enumerate(places):
        if (buffer := place.base.buffer) and buffer.nbytes >= near_bytes:
            gaps = _gaps(place, always)
            if _has_a_row_in_each_lane(place.access, shaping.order, terms, tile):
                fixed[number] = _UNDER_WAY_BYTES
            elif not (run := _run_led(place.access, gaps, vector, tile)):
                continue
            elif any(2 * _FAR_BYTES < gap <= shaping.target.l2_bytes for gap in gaps):
                fixed[number] = _NEAR_BYTES
            else:
                runs[number] = run
    return fixed | {number: _far(run, len(runs)) for number, run in runs.items()}


def _has_a_row_in_each_lane(access: Access, order: LoopOrder, terms: list[int], tile: Shape) -> bool:
    """Whether it gathers from short rows that adjoin, so that each term uses up a vector's worth of their lines."""
    assert order.vector is not None
    if not terms or access.irregular or access.step(order.vector) or access.strides[terms[-1]] != access.itemsize:
        return False
    row_bytes = product(tile, terms) * access.itemsize
    return access.strides[order.vector] == row_bytes and row_bytes * order.lanes <= _UNDER_WAY_BYTES // 2


def _far(run: int, streams: int) -> int:
    """Few streams look further, if their runs are so long that little of that lies past the end."""
    return _FAR_BYTES if run < _LONG_RUN_BYTES else max(_UNDER_WAY_BYTES // max(streams, 2), _FAR_BYTES)


def _gaps(place: Place, others: list[Place]) -> set[int]:
    """How far ahead of this place are those that go through its buffer in step with it, as a stencil's do."""
    (buffer, offset), access = place
    alike = (other.base.offset - offset for other in others if (other.base.buffer, other.access) == (buffer, access))
    return {0, *(gap.offset for gap in alike if not gap.terms)}


def _run_led(access: Access, gaps: set[int], vector: int, extents: Shape) -> int:
    """The bytes in a row that a place is the first to reach: none if another reads a little further on as well."""
    outer = [axis for axis, extent in enumerate(extents) if extent > 1 and axis != vector and access.uses(axis)]
    # A step that reads each line many times finds it in the cache.
    if access.step(vector) <= 0 or math.prod(extents) > 2 * product(extents, [*outer, vector]):
        return 0
    run, rows = _run(access, outer, vector, extents, gaps)
    follows = any(0 < gap <= 2 * _FAR_BYTES and _row_of(gap, *rows) == 0 for gap in gaps)
    return 0 if follows or run < _FAR_BYTES else run


def _run(access: Access, outer: list[int], vector: int, extents: Shape, gaps: set[int]) -> tuple[int, tuple[int, int]]:
    """For how many bytes the reads at these gaps go on through memory together. They may take turns, as in pooling.

    It also gives the bytes of one turn, and the stride after which the first has its turn again.
    """
    run, rows = access.strides[vector] * extents[vector], (1, 1)
    for axis in sorted(outer, key=lambda axis: abs(access.strides[axis])):
        if (stride := access.strides[axis]) <= 0 or axis in access.irregular:
            break
        if run < _LEAST_DENSITY * stride:
            covered = run * len({_row_of(gap, run, stride) for gap in gaps})
            if run >= _FAR_BYTES or rows != (1, 1) or covered < _LEAST_DENSITY * stride:
                break
            rows = run, stride
        run = max(run, stride * extents[axis])
    return run, rows


def _row_of(gap: int, run: int, stride: int) -> int:
    return (gap + run // 2) % stride // run
