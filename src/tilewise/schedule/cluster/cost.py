"""The cost of a nest on a cluster: the time until its last shard ends, and the memory of one thread of one worker.

Each shard is run by one thread, so the search plans for one thread, and this model rewards the tiles that let all the
others work too. It charges for what every shard repeats, for operands that several workers need, and for merging.
"""

import math

from tilewise.graph.files import is_load
from tilewise.graph.nodes import Value
from tilewise.schedule import regions
from tilewise.schedule.cluster.grid import MOST_SHARDS_PER_THREAD, ClusterTarget, Cuttable, cuts
from tilewise.schedule.cost import CostModel, Estimate
from tilewise.schedule.layout import Layouts
from tilewise.schedule.nest import Scope, Skeleton
from tilewise.schedule.sizing import Sizing, Tiling

NETWORK_CYCLES_PER_BYTE = 2.0

_IDLE_SHARE = 0.3
"""How much of its last shard's time the average thread waits for the others."""


class ClusterModel(CostModel):
    def __init__(self, layouts: Layouts, target: ClusterTarget) -> None:
        super().__init__(layouts, target)
        self.cluster, self.copies = target, target.slots
        self._operands: dict[Skeleton, dict[Value, frozenset[int]]] = {}

    def estimate(self, skeleton: Skeleton, tiling: Tiling) -> Estimate:
        alone, cluster, nest = super().estimate(skeleton, tiling), self.cluster, skeleton.nest
        sizing, scopes = Sizing(skeleton, tiling), skeleton.parallel + skeleton.reducing
        loops = [self._cuttable(skeleton, sizing, scope) for scope in scopes]
        counts = cuts(loops, cluster.shards_for(nest.roots + nest.absorbed))
        shards = [loop.shards(count) for loop, count in zip(loops, counts, strict=True)]
        largest = math.prod(map(Cuttable.largest_share, loops, counts))

        cycles = alone.cycles
        for work in skeleton.works:
            # What lies outside a loop that is cut is done by each of its shards.
            outside = sum(scope in work.scope.path for scope in scopes)
            if (repeats := math.prod(shards[outside:])) > 1:
                once, _ = self.steps[work.value].cost(work.kind, sizing.extents(work.bounds, work.scope))
                cycles += once * sizing.calls[work.scope] * (repeats - 1)
        cycles *= max(largest, min(1.0, 1 / cluster.slots + _IDLE_SHARE * largest))

        moved_bytes, nbytes = 0.0, alone.nbytes
        for value, depths in self._whole_operands(skeleton).items():
            readers = math.prod(count for depth, count in enumerate(shards) if depth not in depths)
            moved_bytes += value.size * value.element_bytes * min(readers, cluster.workers)
        for number, root in enumerate(nest.roots):
            reducing = (nest.axes[scope.key][number] >= len(root.shape) for scope in scopes)  # type: ignore[index]
            if (partials := math.prod(count for count, summed in zip(shards, reducing, strict=True) if summed)) > 1:
                all_bytes = root.size * root.element_bytes * partials
                moved_bytes += all_bytes
                nbytes += all_bytes * min(2 * MOST_SHARDS_PER_THREAD, math.prod(shards)) // math.prod(shards)
        cycles += NETWORK_CYCLES_PER_BYTE * moved_bytes / min(cluster.workers, math.prod(shards))
        return alone._replace(cycles=cycles, split_cycles=cycles, nbytes=nbytes)

    def _cuttable(self, skeleton: Skeleton, sizing: Sizing, scope: Scope) -> Cuttable:
        orbit = skeleton.structure.orbit
        if scope.key not in orbit:
            return Cuttable(math.ceil(sizing.trips[scope]))
        return Cuttable(1) if scope in skeleton.parallel else Cuttable(math.ceil(sizing.trips[scope]), len(orbit))

    def _whole_operands(self, skeleton: Skeleton) -> dict[Value, frozenset[int]]:
        """What a nest reads from outside, each with the loops that all its reads move with."""
        if (found := self._operands.get(skeleton)) is None:
            found = self._operands[skeleton] = {}
            for work in (work for work in skeleton.works if not is_load(work.value)):
                shared = {scope.depth for scope in work.scope.path[1:] if scope.shared}
                for read, store in zip(self.reads_of(work), work.sources, strict=False):
                    if store is None:
                        depths = frozenset(d for span in regions.needed(read, work.region) for d in span.loops) & shared
                        found[read.source] = found.get(read.source, depths) & depths
        return found
