"""Maps that fusion left as steps, but that may do better in their readers' registers. The search tries both ways."""

from collections import Counter, defaultdict

from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Map, Operation, Reduce, Value
from tilewise.graph.scalar import formula_cost
from tilewise.schedule.forest import Forest
from tilewise.schedule.fuse import Site, composed
from tilewise.schedule.tiles import Choice

_MOST_STEPS = 24
_LEAST_CYCLES = 300_000
"""A shorter plan does not repay a second search."""
_MOST_REPEATED_INSTRUCTIONS = 32


def unshared_maps(forest: Forest, choices: list[Choice]) -> set[Value]:
    """Those that have several readers, but only one in each nest, and so need no tile."""
    nests: Counter[Value] = Counter()
    reads: Counter[Value] = Counter()
    for skeleton, *_ in choices:
        nest, guests = skeleton.nest, [work.value for work in skeleton.twins[1:]]
        nests.update(
            value for value in nest.absorbed if isinstance(value, Map) and value in forest.model.layouts.origins
        )
        for reader in (member for member in nest.absorbed + nest.roots if member not in guests):
            for read in forest.model.reads[reader]:
                once = not isinstance(reader, Contract) and len(nodes.used_axes(read)) == len(reader.extents)
                reads[read.source] += 1 if once else 2
    return {value for value, count in nests.items() if count > 1 and reads[value] == count}


def cheap_stencils(forest: Forest, choices: list[Choice]) -> set[Value]:
    """Those that one step reads at a few neighbouring places, where its wait for memory may hide the repeated work."""
    steps, chosen = forest.steps, set[Value]()
    is_brief = sum(choice.cycles for choice in choices) < _LEAST_CYCLES
    if is_brief or len(steps) > _MOST_STEPS or any(isinstance(step, Contract) for step in steps):
        return chosen
    sites: dict[Value, set[Site]] = defaultdict(set)
    for step in reversed(steps):
        own = sites[step]
        if step in forest.model.layouts.origins and step not in forest.results and _is_cheap_stencil(step, own):
            chosen.add(step)
        else:
            own = {(step, ix.axes(step.extents))}
        for read in forest.model.reads[step]:
            sites[read.source].update((reader, composed(read, index)) for reader, index in own)
    return chosen


def _is_cheap_stencil(step: Operation, sites: set[Site]) -> bool:
    walks = {(reader, *(frozenset(ix.positions(each)) for each in index)) for reader, index in sites}
    if not isinstance(step, Map) or len(sites) < 2 or len(walks) > 1:
        return False
    reader, _ = next(iter(sites))
    repeats = len(sites) * reader.points / step.size - 1
    return (
        isinstance(reader, Map | Reduce)
        and repeats * max(formula_cost(step.elements), 1) <= _MOST_REPEATED_INSTRUCTIONS
    )
