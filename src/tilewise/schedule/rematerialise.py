"""Fit a long sequence of nests in memory by dropping stored values, and running their nests again when needed.

This is how a register allocator treats values that are cheap to make. Unlike computing a value inside each of its
readers, it keeps every nest small, so a forest of thousands of steps is still quick to plan.
"""

import bisect

from tilewise.graph.nodes import Operation
from tilewise.schedule.forest import Forest, Partition, partition_of
from tilewise.schedule.nest import Nest

_MOST_RUNS_PER_NEST = 4
"""On average. Past this the values are so crowded that they had better be tiled."""


def rematerialise(forest: Forest, capacity_bytes: int) -> Partition | None:
    nests = {nest.roots[0]: nest for nest in _nests_that_fit_alone(forest, capacity_bytes)}
    sizes, needs = forest.stored_bytes, {root: forest.needs(nest) for root, nest in nests.items()}
    uses: dict[Operation, list[int]] = {root: [] for root in nests}
    work: dict[Operation, float] = {}
    for position, (root, nest) in enumerate(nests.items()):
        below = sum(work[operand] for operand in needs[root] if operand not in forest.results)
        work[root] = min(sum(step.points for step in nest.roots + nest.absorbed) + below, 1e300)
        for operand in needs[root]:
            uses[operand].append(position)

    def worth(value: Operation, now: int) -> float:
        """What keeping a value saves, for the memory that it takes until it is next read."""
        later = bisect.bisect_left(uses[value], now)
        return 0 if later == len(uses[value]) else work[value] / sizes[value] / (uses[value][later] - now + 1)

    order: list[Nest] = []
    resident: dict[Operation, None] = {}
    for now, root in enumerate(nests):
        waiting = [root]
        while waiting:
            value = waiting[-1]
            if missing := next((v for v in needs[value] if v not in resident and v not in forest.results), None):
                waiting.append(missing)
                continue
            pinned = {operand for each in waiting for operand in needs[each]}
            excess = sizes[value] + sum(sizes[each] for each in resident) - capacity_bytes
            for victim in (
                sorted((v for v in resident if v not in pinned), key=lambda v: worth(v, now)) if excess > 0 else ()
            ):
                if excess > 0 or not worth(victim, now):
                    excess -= sizes[victim]
                    del resident[victim]
            order.append(nests[waiting.pop()])
            if value not in forest.results:
                resident[value] = None
            if len(order) > _MOST_RUNS_PER_NEST * len(nests):
                return None
    return partition_of(forest, order)


def _nests_that_fit_alone(forest: Forest, capacity_bytes: int) -> list[Nest]:
    """Stop storing the largest operands of any nest that cannot hold them all beside its result."""
    sizes = forest.stored_bytes
    stored = {step for step in forest.steps if step in forest.results or sizes[step] <= capacity_bytes}
    while True:
        nests, count = forest.separate_nests(stored), len(stored)
        for nest in nests:
            held = [value for value in (*forest.needs(nest), *nest.roots) if value in stored]
            if sum(sizes[value] for value in held) > capacity_bytes and not forest.results.issuperset(held):
                stored.remove(max(set(held) - forest.results, key=lambda value: (sizes[value], -forest.number[value])))
        if len(stored) == count:
            return nests
