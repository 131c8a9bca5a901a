"""The cost of one step on one tile: cycles of arithmetic, and of traffic at each cache level.

It ranks plans, so its slopes matter more than its values. Every term is smooth in the tile's extents where it can be,
because the search follows them downhill.
"""

import bisect
import math
from typing import NamedTuple

from tilewise.graph import nodes
from tilewise.graph.files import transfer
from tilewise.graph.nodes import Contract, Opaque, Operation, Read, Reduce, Shape
from tilewise.graph.pieces import shares
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import formula_cost
from tilewise.graph.strands import formulas
from tilewise.schedule.blocking import LONG_RUN_BYTES, blocking
from tilewise.schedule.layout import Access, Layouts, LoopOrder, MatrixAxes, run_length, vector_run
from tilewise.schedule.nest import Kind
from tilewise.schedule.sizing import product
from tilewise.schedule.triangle import computed_share
from tilewise.target import HUGE_PAGE_BYTES, Target
from tilewise.transfer import Transfer

_INSTRUCTIONS_PER_CYCLE = 2.5
_CALLBACK_CYCLES = 150_000
"""Taking the GIL, making the arrays and entering a library. Other threads wait for part of it."""
_OPAQUE_CYCLES_PER_BYTE = 3
_SPREAD_CYCLES_PER_BYTE = 0.08
_UNWOVEN_CYCLES = 1.5
"""A tile that has only some of the strands stores them element by element."""
_EXPOSED_PANELS = 0.5
"""The kernel reads them in order, and slowly enough for the processor to fetch much of them ahead."""


class Caches:
    """Cycles to move a byte, by how many bytes are touched before it is used again."""

    _CYCLES = (0.008, 0.012, 0.025, 0.065, 0.075, 0.2, 2.0)

    def __init__(self, target: Target) -> None:
        self.l2_bytes = max(target.l2_bytes, 2 * target.l1_bytes)
        l3_bytes = max(target.l3_bytes, 32 * self.l2_bytes)
        knots = (1, target.l1_bytes, self.l2_bytes, 3 * self.l2_bytes, l3_bytes / 4, 2 * l3_bytes, 2.0**200)
        self._knots = [math.log2(knot) for knot in knots]

    def byte_cycles(self, distance_bytes: float) -> float:
        distance, knots = min(math.log2(distance_bytes + 2), 199), self._knots
        upper = bisect.bisect(knots, distance)
        low, high = self._CYCLES[upper - 1], self._CYCLES[upper]
        return low + (high - low) * (distance - knots[upper - 1]) / (knots[upper] - knots[upper - 1])


class Traffic(NamedTuple):
    """The bytes that a step moves to or from one array, and what that costs if the array is held whole.

    If it is a tile instead, the cost depends on the other tiles, which only the nest knows.
    """

    nbytes: float
    whole_cycles: float


class StepCost(NamedTuple):
    """`traffic` has the result's, and then each source's."""

    cycles: float
    traffic: list[Traffic]


class _Stream(NamedTuple):
    """One array that a step reads or writes: the axes that move through it, by rising stride."""

    axes: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    byte_cycles: float
    wasted_bytes: int
    """Each run wastes part of a cache line, and from memory the prefetcher needs some lines to catch on."""
    is_fresh: bool
    """It is so large that it would be written to new pages."""

    def run_bytes(self, extents: Shape, bridged_bytes: int = 32) -> int:
        """How many bytes in a row a tile takes, where strides up to `bridged_bytes` count as leaving no gap."""
        run = self.itemsize
        for axis, stride in zip(self.axes, self.strides, strict=True):
            if stride > run and stride > bridged_bytes:
                break
            run = max(run, stride * extents[axis])
        return run

    def traffic(self, extents: Shape, times: float = 1, outside_times: float = 1) -> Traffic:
        nbytes = product(extents, self.axes) * self.itemsize * times
        waste = 1 + self.wasted_bytes / self.run_bytes(extents)
        return Traffic(nbytes, nbytes * waste * outside_times * self.byte_cycles)

    def written(self, extents: Shape, times: float = 1) -> Traffic:
        """The system clears a page at its first touch. A tile that is spread over many fills them only much later."""
        nbytes, cycles = self.traffic(extents, times)
        if self.is_fresh:
            span = sum(stride * (extents[axis] - 1) for axis, stride in zip(self.axes, self.strides, strict=True))
            spread = min(1, math.log2(1 + span / HUGE_PAGE_BYTES) / 4)
            cycles += nbytes / times * spread * _SPREAD_CYCLES_PER_BYTE
        return Traffic(nbytes, cycles)


_NO_TRAFFIC = Traffic(0, 0)


class StepModel:
    """The costs of the steps that compute one value."""

    def __init__(self, value: Operation, reads: list[Read], layouts: Layouts, target: Target, caches: Caches) -> None:
        self.value, self.target, self.caches = value, target, caches
        self.strategy = layouts.strategies[value]
        self._whole, self._kept, self._element_bytes = value.extents, len(value.shape), value.element_bytes
        if isinstance(value, Contract) and isinstance(self.strategy, MatrixAxes):
            reads = [self.strategy.row_operand(value), self.strategy.column_operand(value)]
            self._block = blocking(target, value.dtypes[0])
        accesses = [layouts.access(read, len(self._whole)) for read in reads]
        self._result = self._stream(Access(layouts.strides(value), frozenset(), self._element_bytes), value)
        self._sources = [self._stream(each, read.source) for each, read in zip(accesses, reads, strict=True)]
        self._bins = nodes.bins(value)
        self._known: dict[tuple[Kind, Shape], StepCost] = {}
        if isinstance(order := self.strategy, LoopOrder):
            needed = shares(value.elements, order.vector, order.lanes)
            # Shifted reads of one array, as in a stencil, bring it in once. Permuted ones touch other parts of it.
            walks = [(read.source, each.strides) for read, each in zip(reads, accesses, strict=True)]
            self._weights = [0.0] * len(reads)
            for read, walk in zip(reads, walks, strict=True):
                self._weights[walks.index(walk)] = min(self._weights[walks.index(walk)] + needed.get(read, 1), 1)
            merges = sum(REDUCERS[fold.reducer].cost for fold in value.folds) if isinstance(value, Reduce) else 0
            self._vector_cycles = _vector_cycles(value, order, layouts, merges)
            self._run: list[int] = []
            self._finish_cycles = 1.0
            if (vector := order.vector) is not None:
                same_kind = [a for a in order.axes if (a < self._kept) == (vector < self._kept) and a != order.woven]
                self._run = vector_run(
                    vector, same_kind, self._whole, value.elements, dict(zip(reads, accesses, strict=True))
                )
                self._finish_cycles = (1 + merges) / order.lanes if vector < self._kept else 15 + 6 * merges

    def _stream(self, each: Access, array: nodes.Value) -> _Stream:
        used = sorted((abs(stride) or 64, axis) for axis, stride in enumerate(each.strides) if each.uses(axis))
        nbytes = array.size * array.element_bytes
        return _Stream(
            tuple(axis for _, axis in used),
            tuple(stride for stride, _ in used),
            each.itemsize,
            self.caches.byte_cycles(2 * nbytes),
            192 if nbytes > self.caches.l2_bytes else 32,
            nbytes >= self.target.l3_bytes // 2,
        )

    def cost(self, kind: Kind, extents: Shape) -> StepCost:
        if (found := self._known.get((kind, extents))) is None:
            if kind is Kind.CLEAR:
                found = StepCost(0, [Traffic(math.prod(extents) * self._element_bytes, 0)])
            elif (moved := transfer(self.value)) is not None:
                found = self._transfer(moved, extents)
            elif isinstance(self.value, Opaque):
                cycles = _CALLBACK_CYCLES + _OPAQUE_CYCLES_PER_BYTE * self.value.tile_bytes(extents)
                found = StepCost(cycles, [stream.traffic(extents) for stream in (self._result, *self._sources)])
            elif isinstance(self.strategy, LoopOrder):
                found = (self._scatter if self._bins else self._compute)(self.strategy, extents)
            else:
                found = (self._pack if kind is Kind.PACK else self._multiply)(self.strategy, extents)
            self._known[kind, extents] = found
        return found

    def _transfer(self, moved: Transfer, extents: Shape) -> StepCost:
        cycles = _CALLBACK_CYCLES + moved.medium.cycles(self._whole, extents)
        result, source = (stream.traffic(extents) for stream in (self._result, *self._sources))
        return StepCost(cycles, [_NO_TRAFFIC, source] if moved.writes else [result, _NO_TRAFFIC])

    def _pack(self, axes: MatrixAxes, extents: Shape) -> StepCost:
        block, source = self._block, self._sources[1]
        columns = -(-product(extents, axes.columns) // block.columns) * block.columns
        count = product(extents, axes.batch + axes.depth) * columns
        dense = source.axes[:1] in (axes.columns[-1:], axes.depth[-1:])
        run = source.run_bytes(extents, 0) / block.itemsize if dense else 1
        cycles = 200 + count * (1.5 / block.lanes + _scattered_share(run, block.lanes))
        return StepCost(cycles, [Traffic(count * block.itemsize, 0), source.traffic(extents)])

    def _multiply(self, axes: MatrixAxes, extents: Shape) -> StepCost:
        assert isinstance(self.value, Contract)
        block = self._block
        batch, depth = product(extents, axes.batch), product(extents, axes.depth)
        row_blocks = block.strips(product(extents, axes.rows))
        panels = -(-product(extents, axes.columns) // block.columns)
        sweep, registers = block.sweep(self.value, axes, extents), block.rows * block.vectors
        sweeps = -(-depth // sweep)
        run = self._result.run_bytes(extents, 0) / block.itemsize
        write_back = 25 + registers * (1.5 + 1.5 * block.lanes * _scattered_share(run, block.lanes))
        blocks = batch * row_blocks * block.panels(product(extents, axes.columns))
        cycles = blocks * (depth * registers / 2 + sweeps * write_back)
        # Only whole axes are known from their extents to be the same tile.
        spans = [
            None if extent == whole else axis
            for axis, (extent, whole) in enumerate(zip(extents, self._whole, strict=True))
        ]
        share = computed_share(self.value, axes, spans, extents, block)
        cycles = 300 + cycles * share + (share < 1) * batch * product(extents, axes.rows) ** 2
        # The rows are read once for each stretch of columns that stays in cache.
        passes = -(-panels * block.columns // block.cached_columns(sweep, panels * block.columns))
        cycles += batch * row_blocks * passes * (sweeps * 40 + (0 if axes.row_run > 1 else 3 * depth))
        # Both the rows and the result are prefetched, and a deep or wide product hides most of their traffic.
        # Of rows in long runs it hides nearly all.
        thinness, source = min(1, 32 / min(depth, panels * block.columns)), self._sources[0]
        exposed, in_long_runs = 0.25 + 0.75 * thinness, 0.05 + 0.95 * thinness**3
        row_run_bytes = source.run_bytes(extents)
        rows_exposed = in_long_runs if row_run_bytes >= LONG_RUN_BYTES else exposed
        # So it does of the result's, but for the first sweep of all, which may meet fresh pages.
        first, first_exposed = depth / product(self._whole, axes.depth), max(exposed, 0.6)
        later_exposed = in_long_runs if self._result.run_bytes(extents) >= LONG_RUN_BYTES else first_exposed
        result = self._result.written(extents, first * first_exposed + (sweeps - first) * later_exposed)
        # After the first pass, the rows come from whichever cache holds the tile.
        again = self.caches.byte_cycles(2 * product(extents, source.axes) * source.itemsize + block.cached_bytes)
        nearness = (1 + (passes - 1) * min(1, again / source.byte_cycles)) / passes
        rows = source.traffic(extents, passes * rows_exposed, nearness * (1 + 256 / row_run_bytes))
        packed = Traffic(batch * depth * panels * block.columns * block.itemsize * _EXPOSED_PANELS, 0)
        return StepCost(cycles, [result, rows, packed])

    def _scatter(self, order: LoopOrder, extents: Shape) -> StepCost:
        """Every term is looked at, and those that fall in the tile each touch it at a random place."""
        assert self._bins is not None
        axis, result = self._bins.axis, self._result.traffic(extents)
        share, terms = extents[axis] / self._whole[axis], (*extents[:axis], 1, *extents[axis + 1 :])
        cycles, (_, *sources) = self._compute(order, terms)
        misses = share * math.prod(terms) * max(self._element_bytes, 32 / order.lanes)
        cycles *= 1 if order.vector is None else 0.3 + 0.7 * share
        return StepCost(cycles + misses * self.caches.byte_cycles(result.nbytes), [result, *sources])

    def _compute(self, order: LoopOrder, extents: Shape) -> StepCost:
        points, kept, byte_cycles = math.prod(extents), self._kept, self.caches.byte_cycles
        length = run_length(self._run, extents, self._whole)
        row_cycles = 3 + 2 * len(self._sources)
        cycles = points / length * ((-(-length // order.lanes) + 0.5) * self._vector_cycles + row_cycles)
        cycles += math.prod(extents[:kept]) * self._finish_cycles
        if order.woven is not None and extents[order.woven] < self._whole[order.woven]:
            cycles += points * _UNWOVEN_CYCLES
        traffic = [self._result.written(extents)]
        for weight, stream in zip(self._weights, self._sources, strict=True):
            count, slowdown = product(extents, stream.axes), 1.0
            if order.vector in stream.axes and order.vector is not None:
                if stream.axes[stream.axes[0] == order.woven] != order.vector:
                    # A gather uses the rest of each cache line in later rows, if the line is still there.
                    cycles += count * 32 * (byte_cycles(length * 128) - byte_cycles(0))
                elif order.vector < kept and length > 4 * order.lanes:
                    # The loop goes down a few vectors of each row in turn, and the processor follows few rows.
                    rows = product(extents, [axis for axis in stream.axes if axis >= kept])
                    slowdown += min(3, math.log2(max(rows, 16) / 16))
                if points > count:
                    cycles += (points - count) * stream.itemsize / 3 * byte_cycles(2 * count * stream.itemsize)
            traffic.append(stream.traffic(extents, weight, slowdown) if weight else _NO_TRAFFIC)
        return StepCost(cycles, traffic)


def _vector_cycles(value: Operation, order: LoopOrder, layouts: Layouts, merges: float) -> float:
    """For one vector of points, with its operands in the first cache level."""
    elements, vector = formulas(value, order.woven), order.vector
    needed = shares(elements, vector, order.lanes)
    cycles = (formula_cost(elements, needed) + merges) / _INSTRUCTIONS_PER_CYCLE + 0.2
    if vector is not None:
        for read in nodes.reads_in(elements):
            each = layouts.access(read, len(value.extents))
            cycles += each.load_cycles(vector, order.lanes) * needed.get(read, 1) * 0.8
    return cycles if order.woven is None else cycles / value.shape[order.woven]


def _scattered_share(run: float, lanes: int) -> float:
    """How many of the vectors straddle the end of a run, and so go element by element."""
    return min(1, lanes / run) if run % lanes else 0
