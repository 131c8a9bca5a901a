"""Maps that fusion left as steps, but that may do better in their readers' registers. The search tries both ways."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Graph, Map, Operation, Reduce, Value
from tilewise.graph.pieces import shares
from tilewise.graph.scalar import formula_cost
from tilewise.schedule.forest import Forest
from tilewise.schedule.fuse import Site, composed
from tilewise.schedule.tiles import Choice
from tilewise.target import Target

_MOST_STEPS = 24
_LEAST_CYCLES = 300_000
"""A shorter plan does not repay a second search."""
_MOST_FOR_PADDING, _MOST_FOR_STENCIL = 2, 32
"""The instructions that inlining one map may add at each point."""
_MOST_REPEATS = 32
_STREAMING_ALLOWANCE = 1.13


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


def paddings(forest: Forest, choices: list[Choice]) -> set[Value]:
    """Those that a stencil reads, and that only put pieces together."""
    return _read_by_stencils(forest, choices, _MOST_FOR_PADDING)


def cheap_stencils(forest: Forest, choices: list[Choice]) -> set[Value]:
    """Those that a stencil reads, where its wait for memory may hide the repeated work."""
    return _read_by_stencils(forest, choices, _MOST_FOR_STENCIL)


def stencil_allowance(inlined: Graph, target: Target) -> float:
    """How much dearer a plan with `cheap_stencils` inlined may seem.

    The model adds a step's arithmetic to its traffic. One loop that streams from memory does both at once, whereas
    steps on tiles take turns at them.
    """
    streams = any(each.size * each.element_bytes > target.l3_bytes // 2 for each in inlined.inputs)
    return _STREAMING_ALLOWANCE if streams and len(nodes.operations(inlined)) == 1 else 1


def _read_by_stencils(forest: Forest, choices: list[Choice], most_instructions: float) -> set[Value]:
    steps, chosen = forest.steps, set[Value]()
    is_brief = sum(choice.cycles for choice in choices) < _LEAST_CYCLES
    if is_brief or len(steps) > _MOST_STEPS or any(isinstance(step, Contract) for step in steps):
        return chosen
    sites: dict[Value, dict[Site, float]] = defaultdict(dict)
    for step in reversed(steps):
        own, needed = sites[step], shares(step.elements)
        may_go = isinstance(step, Map) and step in forest.model.layouts.origins and step not in forest.results
        repeats = _repeats(step, own) if may_go else math.inf
        if repeats <= _MOST_REPEATS and repeats * formula_cost(step.elements, needed) <= most_instructions:
            chosen.add(step)
        else:
            own = {(step, ix.axes(step.extents)): 1.0}
        for read, ((reader, index), share) in itertools.product(forest.model.reads[step], own.items()):
            site, theirs = (reader, composed(read, index)), sites[read.source]
            theirs[site] = max(theirs.get(site, 0), share * needed.get(read, 1))
    return chosen


def _repeats(step: Operation, sites: Mapping[Site, float]) -> float:
    """How many more times it would be computed, if it is a stencil's operand. Sites have shares, as in `fuse`."""
    common = [site for site, share in sites.items() if share > 0.5]
    walks = {(reader, *map(ix.positions, index)) for reader, index in common}
    if len(common) < 2 or len(walks) > 1 or not all(isinstance(reader, Map | Reduce) for reader, _ in sites):
        return math.inf
    return sum(share * reader.points for (reader, _), share in sites.items()) / step.size - 1
