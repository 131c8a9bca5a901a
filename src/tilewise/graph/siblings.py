"""Give one pass to reductions that run over the same elements, such as a sum and a maximum. It is exact."""

from tilewise.graph import index as ix
from tilewise.graph import nodes, substitution
from tilewise.graph.nodes import Graph, Map, Read, Reduce, Value

_MOST_PARTS = 4
_DEEPEST_LOOK = 3


def levels(graph: Graph) -> dict[Value, int]:
    """For each operation, in order. Reductions of one level cannot depend on one another."""
    found: dict[Value, int] = {}
    for node in nodes.operations(graph):
        below = max((found.get(read.source, 0) for read in nodes.reads(node)), default=0)
        found[node] = below + (not isinstance(node, Map))
    return found


def share_passes(graph: Graph) -> Graph:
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
