"""Axes that a plan's tiles cut to slivers. Layouts are chosen before tiles, so the lanes may lie along one of them.

That happens where the budget leaves no choice, as in an orbit of three long axes. The search then lays the graph out
again, knowing how short those axes are.
"""

from tilewise.graph.nodes import Value
from tilewise.schedule.forest import Forest
from tilewise.schedule.layout import LoopOrder, MatrixAxes, vector_lanes
from tilewise.schedule.nest import Kind
from tilewise.schedule.sizing import Sizing
from tilewise.schedule.strategies import Slivers
from tilewise.schedule.tiles import Choice

_LEAST_CYCLES = 3e9
"""A shorter nest does not repay a second search."""
_LEAST_SHARE = 0.25
_LEAST_VECTORS = 2
_CRAMPED = 1.05


def slivers(forest: Forest, choices: list[Choice]) -> Slivers:
    """Those of the nests that take much of the time, and in which some step has its lanes on one."""
    layouts, total = forest.model.layouts, sum(choice.cycles for choice in choices)
    found: dict[Value, dict[int, int]] = {}
    for choice in choices:
        if choice.cycles < max(_LEAST_CYCLES, _LEAST_SHARE * total):
            continue
        # An orbit that is short of room may have won only because another has its lanes on slivers.
        is_cramped = choice.tiling.orbit and choice.cycles > _CRAMPED * forest.cycles(choice.skeleton.nest, 2**200)
        rivals = forest.search(choice.skeleton.nest).in_orbits(choice.nbytes) if is_cramped else []
        for own in (_of_nest(forest, each) for each in (choice, *rivals)):
            if any(_lane_axis(layouts.strategies[value]) in axes for value, axes in own.items()):
                found |= {layouts.origins[value]: axes for value, axes in own.items() if value in layouts.origins}
                break
    return found


def _of_nest(forest: Forest, choice: Choice) -> dict[Value, dict[int, int]]:
    sizing, found = Sizing(choice.skeleton, choice.tiling), dict[Value, dict[int, int]]()
    for work in choice.skeleton.works:
        if work.kind is Kind.COMPUTE:
            value, extents = work.value, sizing.extents(work.bounds, work.scope)
            least = _LEAST_VECTORS * vector_lanes(forest.model.target, value.dtypes)
            found[value] = {a: n for a, n in enumerate(extents) if n < min(least, value.extents[a])}
    return found


def _lane_axis(strategy: LoopOrder | MatrixAxes) -> int | None:
    if isinstance(strategy, LoopOrder):
        return strategy.vector
    return strategy.columns[-1] if strategy.columns else None
