"""The cost of a nest: its steps over all their tiles, the cache level of each tile, and waiting for other threads."""

import math
from typing import NamedTuple

from tilewise.graph import nodes
from tilewise.graph.nodes import Operation, Read
from tilewise.schedule.arena import ALIGNMENT
from tilewise.schedule.grain import grains
from tilewise.schedule.layout import Layouts, MatrixAxes
from tilewise.schedule.nest import Kind, Scope, Skeleton, Store, Work
from tilewise.schedule.reuse import Reuse, find_reuse
from tilewise.schedule.sizing import Sizing, TileLayouts, Tiling
from tilewise.schedule.step_cost import Caches, StepModel
from tilewise.target import Target

CYCLES_PER_SECOND = 3e9
FRESH_CYCLES_PER_BYTE = 0.3
"""What the system takes to hand out a page."""

_CALL_CYCLES = 80
_TASK_CYCLES = 200
_WAKE_CYCLES = 100_000
_ROUNDS_TO_DRIFT = 1
_DISTANT_L2_SIZES = 4
_LONGEST_STEP_CYCLES = 3e7
"""Cancelling waits for the step in progress, so longer ones are slightly discouraged."""


class Estimate(NamedTuple):
    """`footprint` is what the tiles take of the cache and of the budget together: it shrinks as they do.

    `split_cycles` is the time that splitting a reduction among the threads might bring, at best.
    """

    cycles: float
    split_cycles: float
    nbytes: int
    footprint: float
    parallel: int
    threads: int
    largest: list[Store]


class CostModel:
    """Estimates nests of one graph."""

    copies = 1
    """How many times over the threads that are planned for exist, as they do on a cluster."""

    def __init__(self, layouts: Layouts, target: Target) -> None:
        self.layouts, self.target = layouts, target
        self.reads = {operation: nodes.reads(operation) for operation in nodes.operations(layouts.graph)}
        self.grains = grains(self.reads)
        self.twin_shares = {value: twins.share for value, twins in layouts.twins.items()}
        self.tiles = TileLayouts(layouts, target)
        self.caches = Caches(target)
        self.distant_bytes = _DISTANT_L2_SIZES * target.l2_bytes
        """An array of this size is worth reading only once."""
        self._reuses: dict[Skeleton, Reuse] = {}
        self.effort = 0
        """How many steps it has estimated: a measure of the time spent planning that does not depend on the clock."""
        self.steps: dict[Operation, StepModel] = {
            value: StepModel(value, reads, layouts, target, self.caches) for value, reads in self.reads.items()
        }

    def reads_of(self, work: Work) -> list[Read]:
        """In the order of its sources."""
        axes = self.layouts.strategies[work.value]
        if not isinstance(axes, MatrixAxes):
            return self.reads[work.value]
        operand = axes.column_operand if work.kind is Kind.PACK else axes.row_operand
        return [operand(work.value)]  # type: ignore[arg-type]

    def _reuse(self, skeleton: Skeleton) -> Reuse:
        if (found := self._reuses.get(skeleton)) is None:
            found = self._reuses[skeleton] = find_reuse(skeleton, self.reads_of, self.distant_bytes)
        return found

    def estimate(self, skeleton: Skeleton, tiling: Tiling) -> Estimate:
        sizing, top, byte_cycles = Sizing(skeleton, tiling), skeleton.top, self.caches.byte_cycles
        sizes = {
            store: self.tiles.total_bytes(store, sizing.extents(store.bounds, store.home)) for store in skeleton.stores
        }
        live, peaks = [0, 0], [0, 0]
        at_depth = [0] * (len(skeleton.scopes) + 1)
        for store, sign in skeleton.lifetimes:
            own = store.home is not top
            live[own] += sign * sizes[store]
            if sign > 0:
                peaks[own] = max(peaks[own], live[own])
                at_depth[len(store.home.path) - 1] += sizes[store]
        shared_bytes, thread_bytes = peaks
        spares = (value.spare_bytes(sizing.extents(work.bounds, work.scope)) for value, work in skeleton.opaque)
        thread_bytes += max(spares, default=0)
        # Between two uses of a tile, all the tiles of its loop and of those inside it pass through the cache.
        rates = [byte_cycles(1.5 * min(sum(at_depth[d:]), thread_bytes)) if n else 0 for d, n in enumerate(at_depth)]
        rates[0] = byte_cycles(1.5 * (shared_bytes + thread_bytes)) if shared_bytes else 0

        reuse = self._reuse(skeleton)
        again = {
            scope: byte_cycles(2 * reuse.touched_bytes(scope, sizing) + sum(at_depth[scope.depth + 1 :]))
            for scope in reuse.parts
        }

        self.effort += len(skeleton.works) + 2
        levels = [0.0] * (len(skeleton.parallel) + 1)
        serial_cycles = shared_cycles = touched = 0.0
        for work in skeleton.works:
            extents = sizing.extents(work.bounds, work.scope)
            cycles, traffic = self.steps[work.value].cost(work.kind, extents)
            if work in skeleton.twins:
                slowdown = self.layouts.twins[work.value].slowdown(extents, of_guest=work is skeleton.twins[1])
                cycles *= self.twin_shares[work.value] * slowdown
            times = 1 + (work.accumulate and work.kind is Kind.COMPUTE)
            arrays = zip(traffic, (work.result, *work.sources), strict=False)
            for number, ((nbytes, whole_cycles), tile) in enumerate(arrays):
                if tile is None:
                    if again and (scope := reuse.loops.get((work, number))):
                        whole_cycles = min(whole_cycles, nbytes * again[scope])
                    cycles += whole_cycles * times
                    touched += nbytes
                else:
                    cycles += nbytes * rates[len(tile.home.path) - 1] * times
                times = 1
            if cycles > _LONGEST_STEP_CYCLES and work.kind is not Kind.PACK:
                cycles *= 1 + 0.003 * math.log2(cycles / _LONGEST_STEP_CYCLES)
            # A short last tile is less work only in a loop that the step depends on.
            calls = sizing.calls[work.scope]
            total = calls * _CALL_CYCLES + cycles * calls * math.prod([sizing.fullness[loop] for loop in work.loops])
            if work.scope is top and work.kind is Kind.PACK:
                shared_cycles += total
            else:
                levels[work.scope.level] += total
                serial_cycles += 0 if work.scope is not top and work.scope.path[1].shared else total

        cycles, parallel, tasks = _best_parallelism(skeleton, tiling, sizing, levels)
        threads = min(tiling.threads, tasks)
        nbytes = shared_bytes + threads * thread_bytes
        cycles += (shared_cycles + FRESH_CYCLES_PER_BYTE * nbytes) / threads
        nest = skeleton.nest
        if skeleton.reducing and skeleton.works[-1].accumulate:
            result_bytes = sum(root.size * root.element_bytes for root in nest.roots)
            cycles += result_bytes * byte_cycles(2 * result_bytes) / threads
        split_cycles = cycles
        if tiling.split is not None:
            partials = nest.partial_roots(tiling.split, tiling.orbit)
            partial_bytes = sum(sizing.slots * r.size * r.element_bytes + ALIGNMENT * len(r.dtypes) for r in partials)
            nbytes += partial_bytes
            cycles += 2000 + partial_bytes * (FRESH_CYCLES_PER_BYTE + 3 * byte_cycles(partial_bytes))
        elif tiling.threads > 1 and skeleton.reducing:
            count = min(tasks * max(sizing.trips[scope] for scope in skeleton.reducing), 16 * tiling.threads)
            partial_bytes = tiling.threads * sum(root.size * root.element_bytes for root in nest.roots)
            shared = (shared_cycles + sum(levels) - serial_cycles) * (1 / min(count, tiling.threads) + 0.6 / count)
            split_cycles = min(cycles, serial_cycles + shared + _WAKE_CYCLES + 0.6 * partial_bytes)
        footprint = shared_bytes + tiling.threads * (thread_bytes + touched + 0.1 * sum(sizes.values()))
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:2]
        return Estimate(cycles, split_cycles, nbytes, footprint, parallel, threads, largest)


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
        counts.append(tasks := counts[-1] * math.ceil(sizing.trips[scope]))
        full *= sizing.trips[scope]
        work = sum(levels[depth:])
        # What lies between the parallel loops is repeated where two threads' ranges meet, or one helps another.
        for outer in range(1, depth):
            work += levels[outer] * min(
                tiling.threads, tasks / counts[outer], 1 + (tiling.threads - 1) * (0.15 + 1 / counts[outer])
            )
        # Those that are left after the full rounds take as long as one of them, which may be the short last one.
        rounds, left = divmod(full, tiling.threads)
        rounds += min(left, 1)
        # Threads drift apart as they work, until they end anywhere within one task. An orbit's tasks are unequal.
        behind = 0.6 if tiling.orbit else 0.6 * (1 - 1 / tiling.threads) * rounds / (rounds + _ROUNDS_TO_DRIFT)
        if tiling.orbit and scope.key == tiling.orbit[0]:
            rounds = max(rounds, min(full, len(tiling.orbit)))
            if depth == 1:  # The longest come first.
                behind *= min(1, tiling.threads / full)
        cycles = levels[0] + work / full * (rounds + behind) + _TASK_CYCLES * rounds + _WAKE_CYCLES
        if cycles < best[0]:
            best = (cycles, depth, tasks)
    return best
