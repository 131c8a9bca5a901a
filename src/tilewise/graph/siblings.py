"""Give one pass to reductions that run over the same elements, such as a sum and a maximum.

A total, such as an energy, is first taken row by row if it can then share the pass of row sums, such as the forces.
That changes rounding.
"""

from tilewise.graph import index as ix
from tilewise.graph import nodes, substitution
from tilewise.graph.nodes import Fold, Graph, Map, Operation, Read, Reduce, Value
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.simplify import Replace

_MOST_PARTS = 4
_DEEPEST_LOOK = 6
_LEAST_POINTS, _SHORTEST_ROW = 2**20, 256


def levels(graph: Graph) -> dict[Operation, int]:
    """For each operation, in order. Reductions of one level cannot depend on one another."""
    found: dict[Operation, int] = {}
    for node in nodes.operations(graph):
        below = max((found[r.source] for r in nodes.reads(node) if isinstance(r.source, Operation)), default=0)
        found[node] = below + (not isinstance(node, Map))
    return found


def share_passes(graph: Graph) -> Graph:
    graph = _totals_by_rows(graph)
    groups: dict[tuple[object, ...], list[tuple[list[Reduce], set[Read]]]] = {}
    for node, level in levels(graph).items():
        if isinstance(node, Reduce) and not nodes.bins(node) and (streamed := streamed_reads(node)):
            candidates = groups.setdefault((level, node.shape, node.reduced), [])
            for members, reads in candidates:
                if not reads.isdisjoint(streamed) and sum(len(m.dtypes) for m in (*members, node)) <= _MOST_PARTS:
                    members.append(node)
                    reads |= streamed
                    break
            else:
                candidates.append(([node], streamed))
    moved: dict[Value, tuple[Value, int]] = {}
    for members in (members for candidates in groups.values() for members, _ in candidates if len(members) > 1):
        locations = tuple(sorted({location for member in members for location in member.locations}))
        shared = Reduce(members[0].shape, members[0].reduced, tuple(f for m in members for f in m.folds), locations)
        for number, member in enumerate(members):
            moved[member] = (shared, sum(len(earlier.dtypes) for earlier in members[:number]))

    def from_shared(read: Read) -> Read:
        source, first_part = moved.get(read.source, (read.source, 0))
        return Read(source, read.index, first_part + read.part)

    return substitution.redirect(graph, from_shared) if moved else graph


def _totals_by_rows(graph: Graph) -> Graph:
    found, totals = dict[tuple[object, ...], list[Reduce]](), dict[Value, Operation]()
    for node, level in levels(graph).items():
        if isinstance(node, Reduce) and node.points >= _LEAST_POINTS and not nodes.bins(node):
            found.setdefault((level, *sorted(node.extents)), []).append(node)
    for alike in found.values():
        rows = [node for node in alike if len(node.reduced) == 1 and node.reduced[0] >= _SHORTEST_ROW]
        for total in (node for node in alike if len(node.reduced) == 2 and REDUCERS[node.folds[0].reducer].op):
            if split := next(filter(None, (_by_rows(total, each) for each in rows[:_MOST_PARTS])), None):
                totals[total] = split
    return Replace(totals).apply(graph) if totals else graph


def _by_rows(total: Reduce, rows: Reduce) -> Reduce | None:
    if len(total.folds) > 1 or len(rows.dtypes) >= _MOST_PARTS:
        return None
    *kept, one, other = ix.axes(rows.extents)
    for variables, reduced in (((one, other), rows.extents[-2:]), ((other, one), rows.extents[:-3:-1])):
        if (total.shape, total.reduced) == (rows.shape[:-1], reduced):
            folds = substitution.reindex(total.folds, (*kept, *variables))
            inner = Reduce(rows.shape, rows.reduced, folds, total.locations)
            if any(isinstance(read.source, Map) for read in streamed_reads(inner) & streamed_reads(rows)):
                merge = Fold(folds[0].reducer, (Read(inner, (*kept, one)),))
                return Reduce(total.shape, rows.shape[-1:], (merge,), total.locations)
    return None


def streamed_reads(node: Reduce) -> set[Read]:
    """The reads, also through a few maps, that take a new element at every point of the iteration space."""
    found: set[Read] = set()
    level = nodes.reads(node)
    for _ in range(_DEEPEST_LOOK):
        level = [read for read in level if len(nodes.used_axes(read)) == len(node.extents) and read not in found]
        found.update(level)
        level = [read for read in level if not ix.is_tangled(read.index)]
        level = [
            substitution.reindex(inner, r.index)
            for r in level
            if isinstance(r.source, Map)
            for inner in nodes.reads(r.source)
        ]
    return found
