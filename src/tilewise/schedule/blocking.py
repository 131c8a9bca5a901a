"""How the matrix kernel fits a target: the block that it keeps in registers, and those that it keeps in cache."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tilewise.graph.nodes import Contract, Shape
from tilewise.schedule.layout import MatrixAxes
from tilewise.target import Target

MOST_COLUMNS = 1024
"""The columns whose offsets the routines tabulate at once. It is a multiple of any panel's."""

LONG_RUN_BYTES = 1024
"""The processor's own prefetching catches on to a run of this length."""

_LEAST_PANELS, _LEAST_WIDTH_BYTES = 2, 320
"""So much of the columns has to be in cache at once to repay fetching the rows."""
_AMPLE_PANEL_BYTES = 384 * 2**10
_MOST_ROWS_TO_SPARE, _MOST_COLUMNS_FOR_EACH_SPARED = 256, 150
"""Beyond these, a kernel for the edge spares under about 1% of the work."""
_MOST_PANELS_TO_FIT = 16
_SHORT_STRIP_COST, _LEAST_VECTORS = 1.15, 1.5
"""With few sums, in either direction, the kernel waits for each."""


class Blocking(NamedTuple):
    """The kernel accumulates `rows` by `vectors` registers of `lanes` elements."""

    itemsize: int
    lanes: int
    rows: int
    vectors: int
    most_depth: int
    """Of one sweep."""
    short_depth: int
    """Of a sweep whose rows stay in L1."""
    cached_bytes: int
    """This much of the column panels stays in L2."""

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    def last_height(self, rows: int) -> int:
        """Of the last one or two strips. A shorter kernel is more code, so it has to spare a good share of the work."""
        short = self.rows * 2 // 3
        return short if 0 < rows % self.rows <= short and rows < _MOST_ROWS_TO_SPARE else self.rows

    def strips(self, rows: int) -> float:
        """The time that the kernel takes for so many rows, in that of a full strip."""
        full, left = divmod(rows, self.rows)
        last = self.last_height(rows)
        share = min(1, _SHORT_STRIP_COST * last / self.rows)
        return full - 1 + 2 * share if full and 0 < left <= 2 * last - self.rows else full + share * bool(left)

    def last_vectors(self, columns: int) -> int:
        """Of the kernel for the last panel. As with `last_height`, a narrower one has to be worth its code."""
        needed = (columns - 1) % self.columns // self.lanes + 1
        spared = (self.vectors - needed) * self.lanes
        return needed if columns < _MOST_COLUMNS_FOR_EACH_SPARED * spared else self.vectors

    def fits_diagonal(self, columns: int) -> bool:
        """Whether a triangle is so small that a kernel of each width is worth its code."""
        return columns < _MOST_PANELS_TO_FIT * self.columns

    def panels(self, columns: int) -> float:
        """The time that the kernel takes for so many columns, in that of a full panel."""
        return (columns - 1) // self.columns + min(1, max(self.last_vectors(columns), _LEAST_VECTORS) / self.vectors)

    def sweep(self, value: Contract, axes: MatrixAxes, extents: Shape) -> int:
        """The depth of one sweep of a tile, such that all are about equal.

        The processor streams long rows from L2 by itself, so they go deep, unless a little less leaves all the columns
        in cache. Other rows have to stay in L1 beside a panel. The sweeps set the order of the sums, so of the tile
        only its depth may count.
        """
        total, most = math.prod(extents[axis] for axis in axes.depth), self.short_depth
        cut = (extents[axis] for axis in axes.depth[-1:] if extents[axis] < value.extents[axis])
        if min([axes.row_run, *cut]) * self.itemsize >= LONG_RUN_BYTES:
            panels = -(-math.prod(value.shape[axis] for axis in axes.columns) // self.columns)
            fitting = self.cached_bytes // (panels * self.columns * self.itemsize)
            most = min(fitting, self.most_depth) if fitting >= most else self.most_depth
        return -(-total // -(-total // most))

    def cached_columns(self, depth: int, total: int) -> int:
        """The columns of one pass over the rows. A few too many for the cache cost less than a pass of their own."""
        panels, fitting = -(-total // self.columns), max(1, self.cached_bytes // (depth * self.columns * self.itemsize))
        passes = max(1, math.ceil(panels / fitting - 0.15), -(-panels * self.columns // MOST_COLUMNS))
        return -(-panels // passes) * self.columns


@functools.cache
def blocking(target: Target, dtype: str) -> Blocking:
    itemsize = np.dtype(dtype).itemsize
    vectors = 4 if target.registers >= 32 else 2
    # Beside the accumulators there are the column vectors, a broadcast and, without FMA, a product.
    rows = min(6, (target.registers - vectors - 1 - (not target.fma)) // vectors)
    # The rows that stream through the cache push panels out long before these fill it.
    cached_bytes = min(target.l2_bytes * 3 // 4, max(target.l2_bytes * 3 // 8, _AMPLE_PANEL_BYTES))
    most_depth = min(1024, cached_bytes // max(_LEAST_PANELS * vectors * target.vector_bytes, _LEAST_WIDTH_BYTES))
    lanes, short_bytes = target.vector_bytes // itemsize, min(target.l1_bytes, 2**15) * 3 // 64
    return Blocking(itemsize, lanes, rows, vectors, most_depth, min(most_depth, short_bytes // itemsize), cached_bytes)
