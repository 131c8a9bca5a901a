"""Run one loop over short rows and the axis before them, although tests of position or a rim's reads tell them apart.

The channels of a padded image are such rows. A pixel is then the quotient of the loop's counter, which cancels out of
the usual addresses and of the tests, and is computed only on the rim.
"""

import math
from typing import NamedTuple

from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.index import Index
from tilewise.graph.nodes import Map, Reduce, Shape
from tilewise.graph.pieces import shares
from tilewise.loops.operands import place
from tilewise.schedule import regions
from tilewise.schedule.layout import vector_run
from tilewise.schedule.plan import Clear, Compute
from tilewise.schedule.regions import Region

_LONGEST_ROW_VECTORS = 8


class Space(NamedTuple):
    """What a kernel's loops run over: all of it, and the step's tile. `variables` are the value's own, in these."""

    whole: Shape
    region: Region
    extents: Shape
    variables: tuple[Index, ...]

    def is_uncut(self, axes: list[int]) -> bool:
        """Whether every tile has the whole of these axes."""
        return all(not self.region[axis].loops and self.extents[axis] == self.whole[axis] for axis in axes)


def space_of(step: Compute | Clear, has_guest: bool) -> Space:
    whole = step.results[0].value.shape if isinstance(step, Clear) else step.value.extents
    plain = Space(whole, step.region, step.extents, ix.axes(whole))
    if isinstance(step, Clear) or has_guest or len(lump := _lump(step)) < 2:
        return plain
    counter, flat = ix.axis(lump[0], math.prod(whole[axis] for axis in lump)), ix.constant(0)
    wholes, region, extents, variables = [*whole], [*step.region], [*step.extents], [*plain.variables]
    stride = 1
    for axis in lump:
        flat += plain.variables[axis] * stride
        wholes[axis], region[axis], extents[axis] = 1, regions.whole(1), 1
        variables[axis] = counter // stride % whole[axis]
        stride *= whole[axis]
    wholes[lump[0]], region[lump[0]] = stride, regions.interval(flat, step.region)
    extents[lump[0]] = math.prod(step.extents[axis] for axis in lump)
    return Space(tuple(wholes), tuple(region), tuple(extents), tuple(variables))


def _lump(step: Compute) -> list[int]:
    """Innermost first. A sum that is computed twice keeps its loops, and so its bits, whatever its buffers are."""
    value, order, kept = step.value, step.order, len(step.value.shape)
    if not isinstance(value, Map | Reduce) or nodes.bins(value) or not shares(value.elements):
        return []
    if (vector := order.vector) is None or order.woven is not None or (step.repeated and vector >= kept):
        return []
    reads = {
        read: place(buffer, actual.index, step.region).access
        for read, buffer, actual in zip(nodes.reads(value), step.sources, step.reads, strict=True)
    }
    results = [place(buffer, ix.axes(value.shape), step.region, step.slot).access for buffer in step.results]
    same_kind = [axis for axis in order.axes if (axis < kept) == (vector < kept)]
    run = vector_run(vector, same_kind, value.extents, value.elements, reads, results)
    lump, length = list[int](), 1
    for axis, expected in zip(run, reversed(same_kind), strict=False):
        if axis != expected or step.extents[axis] == 1:
            break
        lump.append(axis)
        length *= value.extents[axis]
        if step.region[axis] is not regions.whole(value.extents[axis]) or length > _LONGEST_ROW_VECTORS * order.lanes:
            break
    return lump
