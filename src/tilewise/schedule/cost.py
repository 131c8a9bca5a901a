"""The cost model: cycles of arithmetic, of traffic at each cache level, and of waiting for other threads.

It ranks plans, so its slopes matter more than its values. Every term is smooth in the tile sizes where it can be,
because the search follows them downhill.
"""

import bisect
import math
from typing import NamedTuple

from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Operation, Read, Reduce, Shape, Value
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import formula_cost
from tilewise.schedule.arena import aligned
from tilewise.schedule.blocking import blocking
from tilewise.schedule.layout import Access, Layouts, LoopOrder, MatrixAxes, contiguous_run
from tilewise.schedule.nest import Kind, Scope, Skeleton, Store, Work
from tilewise.schedule.sizing import Sizing, Tiling, product
from tilewise.target import Target

CYCLES_PER_SECOND = 3e9
FRESH_CYCLES_PER_BYTE = 0.12
"""What the system takes to hand out a page."""

_CALL_CYCLES = 80
_TASK_CYCLES = 200
_WAKE_CYCLES = 100_000
_LONGEST_STEP_CYCLES = 3e7
"""Cancelling waits for the step in progress, so longer ones are slightly discouraged."""


class Estimate(NamedTuple):
    """`footprint` is what the tiles take of the cache and of the budget together: it shrinks as they do."""

    cycles: float
    nbytes: int
    footprint: float
    parallel: int
    tasks: int
    threads: int
    largest: list[Store]


class _Stream(NamedTuple):
    """One array that a step reads or writes: the axes that move through it, by rising stride."""

    axes: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    whole_bytes: int


class _LoopFacts(NamedTuple):
    cycles_per_vector: float
    finish_cycles: float
    run: list[int]
    streams: list[tuple[int, _Stream]]
    """For each distinct source, the number of a read of it."""


class CostModel:
    """Estimates nests of one graph."""

    def __init__(self, layouts: Layouts, target: Target) -> None:
        self.layouts, self.target = layouts, target
        self.reads = {operation: nodes.reads(operation) for operation in nodes.operations(layouts.graph)}
        # Cycles to move a byte, by the base-2 logarithm of the bytes that are touched before it is used again.
        l2_bytes = max(target.l2_bytes, 2 * target.l1_bytes)
        l3_bytes = max(target.l3_bytes, 32 * l2_bytes)
        knots = (1, target.l1_bytes, l2_bytes, 3 * l2_bytes, l3_bytes / 4, 2 * l3_bytes, 2.0**200)
        self._distances = [math.log2(knot) for knot in knots]
        self._cycles_per_byte = (0.008, 0.012, 0.025, 0.05, 0.07, 0.2, 2.0)
        self._facts: dict[Operation, _LoopFacts] = {}
        self._streams: dict[tuple[Value, Read | None], _Stream] = {}

    def byte_cycles(self, distance_bytes: float) -> float:
        distance = min(math.log2(distance_bytes + 2), 199)
        upper = bisect.bisect(self._distances, distance)
        (near, far), (low, high) = self._distances[upper - 1 : upper + 1], self._cycles_per_byte[upper - 1 : upper + 1]
        return low + (high - low) * (distance - near) / (far - near)

    def estimate(self, skeleton: Skeleton, tiling: Tiling) -> Estimate:
        sizing = Sizing(skeleton, tiling, self.layouts, self.target)
        sizes = {store: sum(sizing.store_bytes(store)) for store in skeleton.stores}
        shared_bytes = _peak({store: size for store, size in sizes.items() if store.home is skeleton.top})
        thread_bytes = _peak({store: size for store, size in sizes.items() if store.home is not skeleton.top})
        by_depth = [0] * (max((scope.depth for scope in skeleton.scopes), default=-1) + 2)
        for store, size in sizes.items():
            by_depth[store.home.depth + 1] += size
        rates = [self.byte_cycles(1.5 * min(sum(by_depth[d:]), thread_bytes)) for d in range(len(by_depth))]
        rates[0] = self.byte_cycles(1.5 * (shared_bytes + thread_bytes))

        levels = [0.0] * (len(skeleton.parallel) + 1)
        shared_cycles = touched = 0.0
        for work in skeleton.works:
            extents = sizing.extents(work.region, work.scope, work.value.extents)
            cycles, outside_bytes = self._work(work, extents, rates)
            if cycles > _LONGEST_STEP_CYCLES and work.kind is not Kind.PACK:
                cycles *= 1 + 0.003 * math.log2(cycles / _LONGEST_STEP_CYCLES)
            touched += outside_bytes
            total = cycles * _repeats(work, sizing) + _CALL_CYCLES * _repeats(work, sizing, whole_trips=True)
            if work.scope is skeleton.top and work.kind is Kind.PACK:
                shared_cycles += total
            else:
                levels[sum(scope in skeleton.parallel for scope in work.scope.path)] += total

        cycles, parallel, tasks = _best_parallelism(skeleton, tiling, sizing, levels)
        threads = min(tiling.threads, tasks)
        nbytes = shared_bytes + threads * thread_bytes
        footprint = shared_bytes + tiling.threads * (thread_bytes + touched + 0.1 * sum(sizes.values()))
        cycles += shared_cycles / threads + FRESH_CYCLES_PER_BYTE * nbytes / threads
        if tiling.split is not None:
            roots = zip(skeleton.nest.roots, skeleton.nest.axes[tiling.split], strict=True)
            partials = [root for root, position in roots if position >= len(root.shape)]
            partial_bytes = sum(
                len(r.dtypes) * aligned(0) + aligned(sizing.slots * r.size * r.element_bytes) for r in partials
            )
            nbytes += partial_bytes
            cycles += 2000 + partial_bytes * (FRESH_CYCLES_PER_BYTE + 3 * self.byte_cycles(partial_bytes))
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:2]
        return Estimate(cycles, nbytes, footprint, parallel, tasks, threads, largest)

    def _work(self, work: Work, extents: Shape, rates: list[float]) -> tuple[float, float]:
        """The cycles of one full tile, and the bytes that it touches outside the nest."""
        value = work.value
        if work.kind is Kind.CLEAR:
            return math.prod(extents) * value.element_bytes * 0.05, 0
        if work.kind is Kind.COMPUTE:
            return self._compute(work, extents, rates)
        assert isinstance(value, Contract)
        axes, block = self.layouts.strategies[value], blocking(self.target, value.dtypes[0])
        assert isinstance(axes, MatrixAxes)
        batch, depth = product(extents, axes.batch), product(extents, axes.depth)
        row_panels = -(-product(extents, axes.rows) // block.rows)
        column_panels = -(-product(extents, axes.columns) // block.columns)
        if work.kind is Kind.PACK:
            assert work.result is not None
            count = batch * depth * column_panels * block.columns
            stream = self._stream(value, axes.column_operand(value))
            dense = stream.axes[:1] in (axes.columns[-1:], axes.depth[-1:]) and extents[stream.axes[0]] >= block.lanes
            traffic, outside = self._traffic(stream, extents, work.sources[0], rates)
            written = count * block.itemsize * rates[work.result.home.depth + 1]
            return 200 + count * (1.5 / block.lanes if dense else 1) + traffic + written, outside
        sweeps = -(-depth // block.most_depth)
        blocks = batch * row_panels * column_panels
        stream = self._stream(value, None)
        run = _run_bytes(stream, extents, work.result is not None) / block.itemsize
        write_back = (
            block.rows * block.vectors * (1.5 + 1.5 * block.lanes * min(1, block.lanes / run) * (run % block.lanes > 0))
        )
        cycles = 300 + blocks * (depth * block.rows * block.vectors / 2 + sweeps * (25 + write_back))
        passes = -(-column_panels * block.columns // block.cached_columns(block.depth(depth)))
        rows, panels = work.sources
        assert panels is not None
        cycles += batch * depth * column_panels * block.columns * block.itemsize * rates[panels.home.depth + 1]
        read, read_bytes = self._traffic(self._stream(value, axes.row_operand(value)), extents, rows, rates)
        again = batch * depth * row_panels * block.rows * block.itemsize
        cycles += read + (passes - 1) * again * self.byte_cycles(again + block.cached_bytes)
        written, written_bytes = self._traffic(stream, extents, work.result, rates)
        return cycles + written * (1 + 0.3 * (sweeps - 1)), read_bytes + written_bytes

    def _compute(self, work: Work, extents: Shape, rates: list[float]) -> tuple[float, float]:
        value = work.value
        order = self.layouts.strategies[value]
        assert isinstance(order, LoopOrder)
        facts = self._facts.get(value) or self._facts.setdefault(value, self._loop_facts(value, order))
        whole, points, kept = value.extents, math.prod(extents), len(value.shape)
        length = 1
        for axis in facts.run:
            length *= extents[axis]
            if extents[axis] < whole[axis]:
                break
        results = math.prod(extents[:kept])
        cycles = points / length * ((-(-length // order.lanes) + 0.5) * facts.cycles_per_vector + 2)
        cycles += results * facts.finish_cycles
        traffic, outside = self._traffic(self._stream(value, None), extents, work.result, rates)
        cycles += traffic * (1 + work.accumulate)
        vector_is_kept = order.vector is not None and order.vector < kept
        for number, stream in facts.streams:
            traffic, outside_bytes = self._traffic(stream, extents, work.sources[number], rates)
            outside += outside_bytes
            count = product(extents, stream.axes)
            if order.vector in stream.axes:
                rows = product(extents, [axis for axis in stream.axes if axis >= kept]) if vector_is_kept else 1
                if stream.axes[0] != order.vector:
                    # A gather uses the rest of each cache line in later rows, if the line is still there.
                    traffic += count * 32 * (self.byte_cycles(length * 128) - self._cycles_per_byte[0])
                elif rows > 16 and length > 4 * order.lanes:
                    # The loop goes down a few vectors of each row in turn, and the processor follows few rows.
                    traffic *= 1 + min(3, math.log2(rows / 16))
                traffic += (points - count) * stream.itemsize / 3 * self.byte_cycles(2 * count * stream.itemsize)
            cycles += traffic
        return cycles, outside

    def _loop_facts(self, value: Operation, order: LoopOrder) -> _LoopFacts:
        reads, kept = self.reads[value], len(value.shape)
        streams = {read.source: (number, self._stream(value, read)) for number, read in enumerate(reads)}
        if order.vector is None:
            return _LoopFacts(formula_cost(value.elements), 1, [], list(streams.values()))
        accesses = [self.layouts.access(read, len(value.extents)) for read in reads]
        merges = sum(REDUCERS[fold.reducer].cost for fold in value.folds) if isinstance(value, Reduce) else 0
        loads = sum(order.lanes if each.is_gather(order.vector) else 0.3 for each in accesses)
        cycles = (formula_cost(value.elements) + merges) / 2.5 + loads + 0.2
        same_kind = [axis for axis in order.axes if (axis < kept) == (order.vector < kept)]
        run = contiguous_run(order.vector, same_kind, value.extents, accesses)
        finish = (1 + merges) / order.lanes if order.vector < kept else 15 + 6 * merges
        return _LoopFacts(cycles, finish, run, list(streams.values()))

    def _stream(self, value: Operation, read: Read | None) -> _Stream:
        """What `value` reads, or with None what it writes."""
        if (found := self._streams.get((value, read))) is None:
            if read is None:
                each, source = Access(self.layouts.strides(value), frozenset(), value.element_bytes), value
            else:
                each = self.layouts.access(read, len(value.extents))
            array = source if read is None else read.source
            used = sorted((abs(stride) or 64, axis) for axis, stride in enumerate(each.strides) if each.uses(axis))
            strides, axes = zip(*used, strict=True) if used else ((), ())
            found = self._streams[value, read] = _Stream(axes, strides, each.itemsize, array.size * array.element_bytes)
        return found

    def _traffic(self, stream: _Stream, extents: Shape, store: Store | None, rates: list[float]) -> tuple[float, int]:
        """The cycles to bring in each element once, and the bytes if they lie outside the nest."""
        nbytes = product(extents, stream.axes) * stream.itemsize
        if store is not None:
            return nbytes * rates[store.home.depth + 1], 0
        # Each run wastes part of a cache line, and the prefetcher needs some lines to catch on.
        waste = 1 + (192 if stream.whole_bytes > self.target.l2_bytes else 32) / _run_bytes(stream, extents, False)
        return nbytes * waste * self.byte_cycles(2 * stream.whole_bytes), nbytes


def _run_bytes(stream: _Stream, extents: Shape, dense: bool) -> int:
    """How many bytes in a row a tile takes of an array, or of a buffer that is `dense` for that tile."""
    if dense:
        return product(extents, stream.axes) * stream.itemsize
    run = min(stream.strides[0], stream.itemsize) if stream.axes else stream.itemsize
    for axis, stride in zip(stream.axes, stream.strides, strict=True):
        if stride > max(run, 32):
            break
        run = max(run, stride * extents[axis])
    return run


def _repeats(work: Work, sizing: Sizing, whole_trips: bool = False) -> float:
    """How many full tiles' worth a step runs. A short last tile is less work only in a loop that it depends on."""
    total = 1.0
    for scope in work.scope.path[1:]:
        trips = sizing.trips[scope]
        exact = scope.rank_in_orbit or scope.split
        depends = not whole_trips and any(scope.depth in span.loops for span in work.region)
        total *= trips if exact or depends else math.ceil(trips)
    return total


def _peak(sizes: dict[Store, int]) -> int:
    events = sorted(
        [(store.start, size) for store, size in sizes.items()] + [(s.end + 0.5, -n) for s, n in sizes.items()]
    )
    live = peak = 0
    for _, change in events:
        live += change
        peak = max(peak, live)
    return peak


def _best_parallelism(
    skeleton: Skeleton, tiling: Tiling, sizing: Sizing, levels: list[float]
) -> tuple[float, int, int]:
    """The least time, with how many of the loops are parallel then, and the tasks that they make."""
    best = (sum(levels), 0, 1)
    if tiling.threads == 1:
        return best
    counts, full = [1], 1.0
    loops: list[Scope] = skeleton.parallel
    for depth, scope in enumerate(loops, start=1):
        counts.append(counts[-1] * math.ceil(sizing.trips[scope]))
        full *= sizing.trips[scope]
        tasks = counts[-1]
        # What lies between the parallel loops is repeated by each thread that passes through it.
        work = sum(levels[depth:]) + sum(levels[d] * min(tiling.threads, tasks / counts[d]) for d in range(1, depth))
        rounds = max(full / tiling.threads, math.ceil(int(full) / tiling.threads))
        if tiling.orbit and scope.key == tiling.orbit[0]:
            rounds = max(rounds, min(full, len(tiling.orbit)))
        cycles = levels[0] + work / full * (rounds + 0.2) + _TASK_CYCLES * rounds + _WAKE_CYCLES
        if cycles < best[0]:
            best = (cycles, depth, tasks)
    return best
