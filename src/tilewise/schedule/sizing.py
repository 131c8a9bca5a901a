"""A skeleton with tile sizes: the trips of its loops, the extents of its steps and the bytes of its buffers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise.graph.files import is_load
from tilewise.graph.nodes import Operation, Shape
from tilewise.schedule.arena import aligned
from tilewise.schedule.blocking import blocking
from tilewise.schedule.layout import Layouts, MatrixAxes
from tilewise.schedule.nest import Key, Scope, Skeleton, Store, Structure
from tilewise.schedule.regions import Bounds
from tilewise.target import LINE_BYTES, Target

_TWIN_LENGTH = 2048
"""Twins need no buffers, so their later tiles can be this long, and the diagonal's, which is all computed, short."""


class Tiling(NamedTuple):
    """Every choice within one nest. An axis without a size is not tiled. The split axis has about `parts` ranges."""

    sizes: Mapping[Key, int]
    threads: int
    orbit: tuple[int, ...] = ()
    split: int | None = None
    parts: int = 1
    sunk: bool = False

    @property
    def structure(self) -> Structure:
        return Structure(frozenset(self.sizes), self.split, self.orbit, self.sunk)


class Sizing:
    """For each loop: the tile `sizes` down to it, its mean `trips` in full tiles, and how often its body is run."""

    def __init__(self, skeleton: Skeleton, tiling: Tiling) -> None:
        self.sizes: dict[Scope, tuple[int, ...]] = {skeleton.top: ()}
        self.trips: dict[Scope, float] = {}
        self.calls: dict[Scope, float] = {skeleton.top: 1}
        self.fullness: dict[Scope, float] = {}
        """The mean size of its tiles, as a share of a full one."""
        self.slots = 1
        """The number of partial results."""
        for scope in skeleton.scopes:
            assert scope.span is not None
            assert scope.key is not None
            parent = scope.path[-2]
            length = scope.span.extent(self.sizes[parent], scope.extent)
            size = tiling.sizes.get(scope.key, 1)
            if scope.split:
                size *= -(-math.ceil(length / size) // tiling.parts)
                self.slots = -(-length // size)
            if rank := scope.rank_in_orbit:
                trips = rounds = max(scope.extent / size - rank, 0) / (rank + 1)
                if skeleton.twins and skeleton.nest.is_kept(tiling.orbit[rank]):
                    joined = max(min(_TWIN_LENGTH, scope.extent) // size, 1)
                    size, trips = size * joined, trips / joined
                    rounds = trips + (joined - 1) / joined / 2
            else:
                size = min(size, length)
                trips = length / size
                rounds = trips if scope.split else math.ceil(trips)
            self.sizes[scope], self.trips[scope] = (*self.sizes[parent], size), trips
            self.calls[scope], self.fullness[scope] = self.calls[parent] * rounds, trips / rounds if rounds else 0

    def extents(self, bounds: Bounds, scope: Scope) -> Shape:
        if not bounds.moving:
            return bounds.fixed
        sizes, extents = self.sizes[scope], list(bounds.fixed)
        for axis, span in bounds.moving:
            extents[axis] = sizes[span] if type(span) is int else span.extent(sizes, extents[axis])  # type: ignore[union-attr]
        return tuple(extents)


class TileLayouts:
    """The strides and sizes of the buffers that hold tiles."""

    def __init__(self, layouts: Layouts, target: Target) -> None:
        self._layouts, self._target = layouts, target
        self._totals: dict[tuple[Operation, bool, Shape], int] = {}

    def total_bytes(self, store: Store, extents: Shape) -> int:
        value = store.value
        if (total := self._totals.get(key := (value, store.packed, extents))) is None:
            parts = (self.tile(value, part, extents)[1] for part in range(len(value.dtypes)))
            total = self._totals[key] = self._panel_bytes(value, extents) if store.packed else sum(parts)
        return total

    def _panel_bytes(self, value: Operation, extents: Shape) -> int:
        axes, block = self._layouts.strategies[value], blocking(self._target, value.dtypes[0])
        assert isinstance(axes, MatrixAxes)
        panels = -(-product(extents, axes.columns) // block.columns)
        nbytes = aligned(product(extents, axes.batch + axes.depth) * panels * block.columns * block.itemsize)
        return nbytes + axes.seeks_zeros * LINE_BYTES

    def tile(self, value: Operation, part: int, extents: Shape) -> tuple[tuple[int, ...], int]:
        """The strides and the size of one part. A file fills only a tile without gaps directly."""
        strides, nbytes = self._layouts.buffer(value, part, extents, 0 if is_load(value) else math.inf)
        return strides, aligned(nbytes)


def product(extents: Sequence[int], axes: Sequence[int]) -> int:
    total = 1
    for axis in axes:
        total *= extents[axis]
    return total
