"""Decide which maps are computed in their readers' registers.

Takes a graph and returns one whose every operation is a step: one fused loop, or one contraction. A map is inlined
where that repeats no work, or next to none. Each result then owns the value that is written into it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import conditions, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Contract, Element, Graph, Map, Operation, Read, Reduce, Scan, Value
from tilewise.graph.pairs import swapped
from tilewise.graph.pieces import shares
from tilewise.graph.results import assign_results
from tilewise.graph.scalar import formula_cost
from tilewise.graph.strands import is_stack, tiny_axis
from tilewise.schedule.twins import crossings

_CHEAP_COST = 2
"""A map this cheap costs less to repeat than to write to a tile and read back."""
_CHEAP_SCALAR_COST, _LONGEST_CHAIN = 8, 16
_MOST_REPEATS = 4
_TRIVIAL_POINTS = 64
_LARGEST_STEP = 400
"""In instructions. It bounds the time to compile one step, and the registers that it spills."""

_MOST_PRODUCTS = 4

Site = tuple[Operation, tuple[Index, ...]]
"""A step, and the index at which it needs a value."""


def fuse(graph: Graph, budget_bytes: int = 0, inline: Collection[Value] = ()) -> Graph:
    """`inline` has maps that are computed anew for each reader in any case."""
    operations = nodes.operations(graph)
    steps: set[Value | None] = {output.value for output in graph.outputs}
    costs = {operation: formula_cost(operation.elements) for operation in operations}
    sites: dict[Value, dict[Site, float]] = defaultdict(dict)
    sizes: dict[Operation, float] = defaultdict(float)
    products: dict[Operation, int] = defaultdict(int)
    locations: dict[Operation, set[Location]] = defaultdict(set)
    guests: dict[Operation, Site] = {t.guest: (t.host, swapped(t.host, t.pair)) for t in crossings(graph)}
    inlined: set[Value] = set()
    stacking: set[Operation] = set()
    for operation in reversed(operations):
        own = sites[operation]
        steps |= nodes.looked_up(operation)
        reads = nodes.reads(operation)
        size = costs[operation] + 2 * len(reads)
        if (
            isinstance(operation, Map)
            and operation not in steps
            and not any(ix.is_tangled(index) for _, index in own)
            and all(_takes(step, costs[operation]) and sizes[step] + size <= _LARGEST_STEP for step, _ in own)
            and not (_joins(operation) and any(products[step] >= _most_products(step, budget_bytes) for step, _ in own))
            and (operation in inline or _repeats_little(operation, own, _chain_cost(operation, costs, sites)))
        ):
            inlined.add(operation)
        else:
            own = {guests.get(operation, (operation, ix.axes(operation.extents))): 1.0}
        needed = shares(operation.elements)
        for (step, index), share in own.items():
            sizes[step] += size
            products[step] += sum(isinstance(r.source, Contract) and r.source.size >= step.size for r in reads)
            locations[step].update(operation.locations)
            if tiny_axis(step) is not None and index[-1:] == ix.axes(step.shape)[-1:] and is_stack(operation):
                stacking.add(step)
            for read in reads:
                at, part, theirs = composed(read, index), share * needed.get(read, 1), sites[read.source]
                if step in stacking and not any(tiny_axis(step) in ix.positions(i) for i in at):
                    part = min(part, 1 / step.shape[-1])  # It will be woven, and its strands share this.
                theirs[step, at] = max(theirs.get((step, at), 0), part)
    for guest, (host, _) in guests.items():
        locations[guest] = locations[host]
    return assign_results(_Inline(inlined, locations).apply(graph))


def composed(read: Read, index: tuple[Index, ...]) -> tuple[Index, ...]:
    """Where a read falls, if its operation is needed at `index`."""
    return tuple(ix.substitute(i, index) for i in read.index)


def _takes(step: Operation, cost: float) -> bool:
    """Whether a step has room for a map. A scan goes element by element, where a map of its own has vectors."""
    return isinstance(step, Map | Reduce) or (isinstance(step, Scan) and cost <= _CHEAP_COST)


def _chain_cost(top: Map, costs: Mapping[Operation, float], sites: Mapping[Value, Collection[Site]]) -> float:
    """Of a map together with the maps below it that are no smaller, which would be repeated with it.

    A dear one is not, if a step that would take this map needs it in any case.
    """
    steps, chain, total = {step for step, _ in sites[top]}, [top], 0.0
    for operation in chain:
        below = [read.source for read in nodes.reads(operation) if read.source.size >= operation.size]
        # Repeating a map that joins computed values would keep the tiles of them all alive.
        joins = sum(isinstance(source, Operation) and not isinstance(source, Map) for source in below) > 1
        total += costs[operation] + joins * _CHEAP_COST
        if total > _CHEAP_SCALAR_COST or len(chain) > _LONGEST_CHAIN:
            return math.inf
        chain += [
            source
            for source in below
            if isinstance(source, Map)
            and (costs[source] <= _CHEAP_COST or steps.isdisjoint(step for step, _ in sites.get(source, ())))
        ]
    return total


def _most_products(step: Operation, budget_bytes: int) -> int:
    """A step's operands are all live at once, so a long sum of contractions is taken a few terms at a time."""
    storable = budget_bytes // (2 * step.size * step.element_bytes) - 2
    return min(storable, _MOST_PRODUCTS) if storable > 0 else _MOST_PRODUCTS


def _joins(operation: Map) -> bool:
    return sum(isinstance(read.source, Operation) for read in nodes.reads(operation)) > 1


def _repeats_little(operation: Map, sites: Mapping[Site, float], cost: float) -> bool:
    """`sites` have the share of each step's points that need the map: a step skips the pieces that it is not in."""
    points = sum(step.points if share == 1 else int(step.points * (share - 1e-9)) for (step, _), share in sites.items())
    if points <= operation.size or conditions.as_within(operation.body):
        return True
    # Sites that differ only in a constant, as the coordinates of a point do, take different elements.
    if len({(step, *(i for i in index if i.terms)) for step, index in sites}) > _MOST_REPEATS:
        return False
    # A scalar is hoisted out of the loops again.
    trivial = points <= _TRIVIAL_POINTS or (operation.size == 1 and cost <= _CHEAP_SCALAR_COST)
    return trivial or (cost <= _CHEAP_COST and points <= len(sites) * operation.size)


class _Inline(ir.Mutator):
    def __init__(self, inlined: set[Value], locations: dict[Operation, set[Location]]) -> None:
        super().__init__()
        self.inlined = inlined
        self.locations = locations

    @ir.handles(Read)
    def read(self, node: Read, inplace: ir.InplaceMode) -> Element:
        if isinstance(node.source, Map) and node.source in self.inlined:
            return self.apply(substitution.reindex(node.source.body, node.index))
        return Read(self.apply(node.source), substitution.rewritten_index(node, self), node.part)

    @ir.handles(Map)
    def map(self, node: Map, inplace: ir.InplaceMode) -> Map:
        return Map(node.shape, self.apply(node.body), tuple(sorted(self.locations[node])))

    @ir.handles(Reduce)
    def reduce(self, node: Reduce, inplace: ir.InplaceMode) -> Reduce:
        return Reduce(node.shape, node.reduced, self.apply(node.folds), tuple(sorted(self.locations[node])))

    @ir.handles(Scan)
    def scan(self, node: Scan, inplace: ir.InplaceMode) -> Scan:
        return Scan(node.shape, self.apply(node.fold), node.axis, tuple(sorted(self.locations[node])))
