"""Check that a plan reads no byte of an argument after it has written a result that lies in the same memory.

A read is safe if it ends in an earlier phase than the first write, if it stays clear of the result's bytes, if the
map or scan that writes an element (or a woven map its strands) is the one that reads it, or if an earlier step of a
tile reads only that tile.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.errors import OverwriteError
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Map, Scan
from tilewise.graph.strands import fixings
from tilewise.schedule.plan import Buffer, Compute, Plan, Space, Step
from tilewise.schedule.validate.iterations import Path, common_depth, placed_steps, tile_depth


class Use(NamedTuple):
    """A step's use of a buffer. Steps are numbered by `time` in the order in which they are written."""

    phase: int
    time: int
    step: Step
    path: Path
    buffer: Buffer
    element: tuple[Index, ...]

    def address(self, offset_bytes: int = 0) -> Index:
        return ix.combine(zip(self.element, self.buffer.strides, strict=True), offset_bytes)


def check_overwrites(plan: Plan) -> None:
    if not any(output.overlaps for output in plan.graph.outputs):
        return
    reads: dict[int, list[Use]] = {}
    writes: dict[int, list[Use]] = {}
    for number, phase in enumerate(plan.phases):
        for time, (step, path) in enumerate(placed_steps(phase.body)):
            for buffer, read in zip(step.operands, step.reads, strict=False):
                if isinstance(buffer, Buffer) and buffer.space is Space.ARGUMENT:
                    reads.setdefault(buffer.position, []).append(Use(number, time, step, path, buffer, read.index))
            for buffer in step.written:
                if isinstance(buffer, Buffer) and buffer.space is Space.RESULT:
                    use = Use(number, time, step, path, buffer, ix.axes(buffer.extents))
                    writes.setdefault(buffer.position, []).append(use)
    conflicts = frozenset(
        (result, argument)
        for result, output in enumerate(plan.graph.outputs)
        for argument, offset_bytes in output.overlaps
        for write in writes.get(result, ())
        for read in reads.get(argument, ())
        if not is_safe(read, offset_bytes, write, plan.phases[write.phase].parallel)
    )
    if conflicts:
        raise OverwriteError(conflicts)


def is_safe(read: Use, offset_bytes: int, write: Use, parallel: int) -> bool:
    if read.phase < write.phase:
        return True
    address = read.address(offset_bytes)
    (low, high), (first, last) = ix.bounds(address), ix.bounds(write.address())
    if high + read.buffer.itemsize <= first or last + write.buffer.itemsize <= low:
        return True
    if read.phase > write.phase or read.buffer.itemsize > write.buffer.itemsize:
        return False
    if read.step.value is write.step.value and write.buffer in read.step.written:
        # Each element is computed once, by one of these steps. What is read while a clamp holds is discarded.
        step = write.step
        elementwise = isinstance(step, Compute) and isinstance(step.value, Map | Scan) and not step.accumulate
        if isinstance(step, Compute) and step.woven is not None:
            strands = fixings(step.value.shape)
            together = {ix.substitute(write.address(), variables) for variables in strands}
            return all(ix.unclamped(ix.substitute(address, variables))[0] in together for variables in strands)
        return elementwise and ix.unclamped(address)[0] is write.address()
    if read.time >= write.time:
        return False
    # Steps between the parallel loops are repeated by each thread, while others may be writing already.
    shared = common_depth(read.path, write.path)
    if shared < parallel or (place := _coordinates(address, write.buffer)) is None:
        return False
    region = read.step.region
    own_tiles = {
        tile_depth(span)
        for index, span in zip(place, write.step.region, strict=False)
        if index.axis and region[index.axis.position] is span
    }
    return own_tiles >= set(range(shared))


def _coordinates(address: Index, result: Buffer) -> Sequence[Index] | None:
    """The index of the element of `result` that lies at an address, if there is always one."""
    strides = result.strides
    axes = sorted((axis for axis, n in enumerate(result.extents) if n > 1), key=lambda axis: -abs(strides[axis]))
    place = [ix.constant(0)] * len(strides)
    for atom, factor in address.terms:
        if (axis := next((axis for axis in axes if factor % strides[axis] == 0), None)) is not None:
            place[axis] += Index(((atom, factor // strides[axis]),), 0)
    left = address.offset
    for axis in axes:
        count = int(left / strides[axis])
        place[axis], left = place[axis] + count, left - count * strides[axis]
    inside = all(low >= 0 and high < n for (low, high), n in zip(map(ix.bounds, place), result.extents, strict=True))
    return place if inside and ix.combine(zip(place, strides, strict=True)) is address else None
