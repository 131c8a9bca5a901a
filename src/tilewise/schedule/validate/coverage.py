"""What steps have covered once their loops have ended, proved from the form of their regions alone.

The tiles of a loop partition its span, whatever their size. So a step whose region has that tile on one axis covers,
over the whole loop, the region with the span in its place, and each point once.

In an orbit several axes take the tile of one loop, or that of a loop which starts after it, and so on. Sorting a
point's coordinates into tiles gives each axis a rank, so the steps cover each point once exactly when they have every
ranking of those axes, ties allowed, once.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.graph.index import Index
from tilewise.schedule.plan import Loop
from tilewise.schedule.regions import Region
from tilewise.schedule.validate.faults import InvalidPlanError
from tilewise.schedule.validate.iterations import Path, depths, followed_depth, tile_depth


class Swept(NamedTuple):
    """A step's share of `region`: all of it, unless there are `orbits`, each a loop and the axes that it serves."""

    region: Region
    orbits: tuple[tuple[Loop, tuple[int, ...]], ...]
    ranks: tuple[int, ...]
    axes_of: dict[int, tuple[int, ...]]
    """The axes along which each loop moves the step."""


def sweep(region: Region, path: Path, open_loops: int) -> Swept:
    """Run a region through all but the outermost `open_loops` of its loops."""
    spans, ranks = list(region), [0] * len(region)
    orbits: dict[tuple[int, ...], Loop] = {}
    axes_of: dict[int, tuple[int, ...]] = {}
    stops: list[tuple[int, Index, Loop]] = []
    for depth in reversed(range(open_loops, len(path))):
        loop = path[depth]
        if loop.extent == 1 and not depths(loop.span) and loop.span.first is loop.span.last:
            continue
        axes = axes_of[depth] = tuple(axis for axis, span in enumerate(spans) if depth in depths(span))
        if not axes:
            raise InvalidPlanError(f"every iteration of loop {loop.name} writes the same elements")
        followed = followed_depth(loop.span)
        follows = followed is not None and followed >= open_loops
        mixed = any((follows or axes != orbit) and not set(axes).isdisjoint(orbit) for orbit in orbits)
        if mixed or any(tile_depth(spans[axis]) != depth for axis in axes):
            raise InvalidPlanError(f"its regions over loop {loop.name} are not that loop's tiles")
        if follows:
            earlier = next((span for span in spans if tile_depth(span) == followed), None)
            if earlier is None:
                raise InvalidPlanError(f"loop {loop.name} starts after a tile that is not part of the region")
            stops.append((axes[0], loop.span.last, loop))
        elif len(axes) > 1:
            orbits.setdefault(axes, loop)
        for axis in axes:
            spans[axis] = earlier if follows and earlier else loop.span
            ranks[axis] += follows
    for axis, stop, loop in stops:
        if spans[axis].last is not stop:
            raise InvalidPlanError(f"loop {loop.name} stops at {stop}, and the loop that it follows does not")
    return Swept(tuple(spans), tuple((loop, axes) for axes, loop in orbits.items()), tuple(ranks), axes_of)


def covered(shares: Sequence[Swept]) -> Region:
    """The region that some steps cover together, each point exactly once."""
    region, orbits, _, _ = shares[0]
    if any((share.region, share.orbits) != (region, orbits) for share in shares):
        raise InvalidPlanError("several steps write it in loops that do not fit together")
    if len({share.ranks for share in shares}) < len(shares):
        raise InvalidPlanError("some points are computed twice")
    expected = math.prod(_rankings(len(axes)) for _, axes in orbits)
    if len(shares) != expected:
        raise InvalidPlanError(f"its orbit has {len(shares)} of the {expected} arrangements of tiles")
    return region


@functools.cache
def _rankings(count: int) -> int:
    """The ways to rank `count` things with ties allowed: 1, 1, 3, 13, ..."""
    return sum(math.comb(count, lowest) * _rankings(count - lowest) for lowest in range(1, count + 1)) or 1
