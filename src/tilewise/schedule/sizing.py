"""A skeleton with tile sizes: the trips of its loops, the extents of its steps and the bytes of its buffers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewise.graph.nodes import Operation, Shape
from tilewise.schedule.arena import ALIGNMENT, aligned
from tilewise.schedule.blocking import blocking
from tilewise.schedule.layout import Layouts, MatrixAxes
from tilewise.schedule.nest import Key, Scope, Skeleton, Store, Structure
from tilewise.schedule.regions import Region
from tilewise.target import Target


class Tiling(NamedTuple):
    """Every choice within one nest. An axis without a size is not tiled. The split axis has about `parts` ranges."""

    sizes: Mapping[Key, int]
    threads: int
    orbit: tuple[int, ...] = ()
    split: int | None = None
    parts: int = 1

    @property
    def structure(self) -> Structure:
        return Structure(frozenset(self.sizes), self.split, self.orbit)


class Sizing:
    """`sizes[scope]` has the tile size of each loop down to that one, and `trips[scope]` its mean number of full tiles."""

    def __init__(self, skeleton: Skeleton, tiling: Tiling, layouts: Layouts, target: Target) -> None:
        self._layouts, self._target = layouts, target
        self.sizes: dict[Scope, tuple[int, ...]] = {skeleton.top: ()}
        self.trips: dict[Scope, float] = {}
        self.slots = 1
        """The number of partial results."""
        for scope in skeleton.scopes:
            assert scope.span is not None
            assert scope.key is not None
            outer = self.sizes[scope.path[-2]]
            length = scope.span.extent(outer, scope.extent)
            size = tiling.sizes.get(scope.key, 1)
            if scope.split:
                size *= -(-math.ceil(length / size) // tiling.parts)
                self.slots = -(-length // size)
            if rank := scope.rank_in_orbit:
                self.trips[scope] = max(scope.extent / size - rank, 0) / (rank + 1)
            else:
                size = min(size, length)
                self.trips[scope] = length / size
            self.sizes[scope] = (*outer, size)

    def extents(self, region: Region, scope: Scope, limits: Shape) -> Shape:
        sizes = self.sizes[scope]
        return tuple([span.extent(sizes, limit) for span, limit in zip(region, limits, strict=False)])

    def store_bytes(self, store: Store) -> list[int]:
        """The size of each of its buffers."""
        value = store.value
        extents = self.extents(store.region, store.home, value.extents)
        if not store.packed:
            return [self.tile_layout(value, dtype, extents)[1] for dtype in value.dtypes]
        axes, block = self._layouts.strategies[value], blocking(self._target, value.dtypes[0])
        assert isinstance(axes, MatrixAxes)
        panels = -(-product(extents, axes.columns) // block.columns)
        return [aligned(product(extents, axes.batch + axes.depth) * panels * block.columns * block.itemsize)]

    def tile_layout(self, value: Operation, dtype: str, extents: Shape) -> tuple[tuple[int, ...], int]:
        """The strides and the size of a tile."""
        strides, stride = [0] * len(extents), np.dtype(dtype).itemsize
        for axis in reversed(self._layouts.memory_order(value)):
            # Rows a large power of two apart would fall into the same few sets of the cache.
            if stride % 1024 == 0 and extents[axis] > 1:
                stride += ALIGNMENT
            strides[axis] = stride
            stride *= extents[axis]
        return tuple(strides), aligned(stride)


def product(extents: Sequence[int], axes: Sequence[int]) -> int:
    total = 1
    for axis in axes:
        total *= extents[axis]
    return total
