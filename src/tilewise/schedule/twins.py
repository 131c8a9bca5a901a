"""Choose the *twins*: two steps of reductions that run as one loop, with a pair of axes in each other's place.

They may be of two values, as are a matrix's sums along its rows and along its columns, and then are the roots of one
nest. Or they are of one reduction over all pairs of one set (see `graph.pairs`), whose steps on the tiles `(I, J)` and
`(J, I)` an orbit puts side by side. Either way the first is the *host*, whose loop it is.
"""

from typing import NamedTuple

from tilewise.graph import nodes, pairs, substitution
from tilewise.graph.nodes import Apply, Graph, Map, Operation, Read, Reduce, Shape, Value
from tilewise.graph.pairs import Pair
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import formula_cost
from tilewise.graph.siblings import levels, streamed_reads

_SHORTEST_AXIS = 256
_LEAST_POINTS = 2**20
"""Fewer would not repay compiling the longer loop."""
_MOST_FOLDS, _MOST_HOSTS = 6, 8
_LEAST_REUSE = 8
_LARGEST_SHARE = 0.85
_LOAD_AND_STORE = 2
"""The guest's state lies in memory, unless it is the host's too."""
LONGEST_STRETCH = 128
"""Of the reduced axis, over which such states are kept."""
_ROUNDS_PER_STRETCH = 5
"""What starting and finishing one costs."""


class Twins(NamedTuple):
    host: Reduce
    guest: Reduce
    pair: Pair

    def vector_axes(self, value: Operation) -> tuple[int, ...]:
        """The axes of one of the values that their loop has its lanes on. The first serves a step that runs alone."""
        one, other = self.pair
        if self.host is self.guest:
            return (one, other) if self.cross else (other, one)
        return (one,) if value is self.host else (other,)

    @property
    def cross(self) -> bool:
        """Whether each keeps the axis that the other reduces."""
        return self.pair[0] < len(self.host.shape)

    def slowdown(self, extents: Shape, of_guest: bool) -> float:
        """From the stretches of one's tile."""
        length = extents[self.pair[not of_guest]]
        return 1 + self.cross * _ROUNDS_PER_STRETCH * -(-length // LONGEST_STRETCH) / length

    @property
    def share(self) -> float:
        """The time of their loop, as a share of that of two."""
        traffic = _LOAD_AND_STORE * len(self.guest.folds) * self.cross
        return (_instructions(pairs.together(*self)) + traffic) / (_instructions(self.host) + _instructions(self.guest))


def find_twins(fused: Graph) -> dict[Operation, Twins]:
    """For both values of each."""
    crossing = (twins for twins in crossings(fused) if twins.share < _LARGEST_SHARE)
    found: dict[Operation, Twins] = {value: twins for twins in crossing for value in twins[:2]}
    own = (_own_twins(node) for node in nodes.operations(fused) if isinstance(node, Reduce) and node not in found)
    return found | {twins.host: twins for twins in own if twins}


def crossings(graph: Graph) -> list[Twins]:
    """Reductions of which each keeps the axis that the other reduces, and which need some of the same elements.

    Not those that stream through a large array, whose layout the host's loop would have to cross.
    """
    found, waiting, streaming = [], dict[object, list[Reduce]](), set[Value]()
    for node, level in levels(graph).items():
        large = (read.source for read in nodes.reads(node) if read.source.size * _LEAST_REUSE > node.points)
        if any(not isinstance(source, Map | Reduce) or source in streaming for source in large):
            streaming.add(node)
        elif isinstance(node, Reduce) and len(node.reduced) == 1 and (options := _pairs(node)):
            hosts = waiting.setdefault((level, *sorted(node.extents)), [])
            candidates = (Twins(host, node, pair) for host in hosts[-_MOST_HOSTS:] for pair in options)
            if twins := next(filter(_cross, candidates), None):
                hosts.remove(twins.host)
                found.append(twins)
            else:
                hosts.append(node)
    return found


def _cross(twins: Twins) -> bool:
    host, guest, (one, other) = twins
    if [host.extents[{one: other, other: one}.get(axis, axis)] for axis in range(other + 1)] != list(guest.extents):
        return False
    theirs = substitution.reindex(_computed(guest), pairs.swapped(host, twins.pair))
    return any(len(nodes.used_axes(each)) > other for each in {*theirs} & {*_computed(host)})


def _computed(node: Reduce) -> tuple[Apply | Read, ...]:
    own = (each for each in nodes.formula(node.elements) if isinstance(each, Apply))
    return (*own, *(read for read in streamed_reads(node) if isinstance(read.source, Map)))


def _own_twins(node: Reduce) -> Twins | None:
    used = [nodes.used_axes(read) for read in nodes.reads(node)]
    options = (
        Twins(node, node, (one, other))
        for one, other in _pairs(node)
        # The guest would read an operand that has both across its layout.
        if node.extents[one] == node.extents[other] and not any({one, other} <= axes for axes in used)
    )
    best = min(options, key=lambda twins: twins.share, default=None)
    return best if best and best.share < _LARGEST_SHARE else None


def _pairs(node: Reduce) -> list[Pair]:
    """A kept axis and the only reduced one, or else two reduced axes."""
    if not node.reduced or node.points < _LEAST_POINTS or node.reduced[-1] < _SHORTEST_AXIS or nodes.bins(node):
        return []
    # A state of several numbers costs more to load and store than sharing saves.
    if len(node.folds) > _MOST_FOLDS or not all(REDUCERS[fold.reducer].op for fold in node.folds):
        return []
    last = len(node.extents) - 1
    others = range(len(node.shape) if len(node.reduced) > 1 else 0, last)
    return [(other, last) for other in others if node.extents[other] >= _SHORTEST_AXIS]


def _instructions(node: Reduce) -> float:
    return (
        formula_cost(node.elements) + len(nodes.reads(node)) + sum(REDUCERS[fold.reducer].cost for fold in node.folds)
    )
