"""The chunks of files, as they appear on the axes of the operations that read or write them.

A tile that is a multiple of the grain cuts no chunk. The search tries such sizes, and the cost model decides.
"""

import math
from collections.abc import Mapping, Sequence

from tilewise.graph import index as ix
from tilewise.graph.files import transfer
from tilewise.graph.nodes import Operation, Read, Value
from tilewise.schedule.regions import Region, Span

_MOST_CHUNKS = 4
"""Two grains are both kept only if so few of the coarser make a common multiple."""


def grains(reads: Mapping[Operation, Sequence[Read]]) -> dict[Value, dict[int, int]]:
    """By the position of each axis that has a grain. `reads` lists an operation after its operands."""
    found: dict[Value, dict[int, int]] = {}
    for operation, own in reads.items():
        moved = transfer(operation)
        met = list(enumerate(moved.medium.chunks)) if moved and not moved.medium.flat else []
        for read in own:
            for axis, grain in found.get(read.source, {}).items():
                if axis < len(read.index):
                    atoms = [(atom, abs(step)) for atom, step in read.index[axis].terms if isinstance(atom, ix.Axis)]
                    met += [(atom.position, grain // math.gcd(grain, step)) for atom, step in atoms]
        for axis, grain in met:
            axes = found.setdefault(operation, {})
            axes[axis] = common(axes.get(axis, 1), grain)
    return found


def in_whole_chunks(value: Value, region: Region) -> Region:
    """A region of a file with its constant spans widened to what is read anyway, so that neighbours share a tile."""
    if (moved := transfer(value)) is None:
        return region
    spans = list(region)
    for axis, (span, chunk, extent) in enumerate(zip(region, moved.medium.chunks, value.shape, strict=True)):
        if not span.loops and axis not in moved.medium.shifted:
            first, last = span.first.offset // chunk * chunk, min((span.last.offset // chunk + 1) * chunk, extent) - 1
            spans[axis] = Span(ix.constant(first), ix.constant(last), (), last - first, frozenset())
    return tuple(spans)


def common(one: int, other: int) -> int:
    """
    >>> common(100, 150), common(100, 99)
    (300, 100)
    """
    both, coarser = math.lcm(one, other), max(one, other)
    return both if both <= _MOST_CHUNKS * coarser else coarser
