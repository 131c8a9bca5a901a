"""Choose the reductions that meet each pair once (see `graph.pairs`).

An orbit puts the steps on the tiles `(I, J)` and `(J, I)` side by side. They are *twins*, and run as one loop.
"""

from tilewise.graph import nodes
from tilewise.graph.nodes import Operation, Reduce
from tilewise.graph.pairs import Pair, with_twins
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import formula_cost

_SHORTEST_AXIS = 256
_LEAST_POINTS = 2**20
"""Fewer would not repay compiling a second loop."""
_MOST_FOLDS = 6
_LARGEST_SHARE = 0.85
_LOAD_AND_STORE = 2
"""The twin's state lies in memory, unless both have the same."""


def pair_of(node: Operation) -> Pair | None:
    """Of a kept axis and the only reduced one, or else of two reduced axes."""
    if not isinstance(node, Reduce) or node.points < _LEAST_POINTS or nodes.bins(node):
        return None
    # A longer state costs more to load and store than sharing saves.
    if len(node.folds) > _MOST_FOLDS or not all(REDUCERS[fold.reducer].op for fold in node.folds):
        return None
    last, used = len(node.extents) - 1, [nodes.used_axes(read) for read in nodes.reads(node)]
    others = range(len(node.shape) if len(node.reduced) > 1 else 0, last)
    pairs = [
        (other, last)
        for other in others
        # The twin would read such an operand across its layout.
        if node.extents[other] == node.extents[last] >= _SHORTEST_AXIS and not any({other, last} <= u for u in used)
    ]
    best = min(pairs, key=lambda pair: twin_share(node, pair), default=None) if node.reduced else None
    return best if best and twin_share(node, best) < _LARGEST_SHARE else None


def twin_share(node: Reduce, pair: Pair) -> float:
    """The time of the twins' loop, as a share of that of two."""
    traffic = _LOAD_AND_STORE * len(node.dtypes) * (pair[0] < len(node.shape))
    return (_instructions(with_twins(node, pair)) + traffic) / (2 * _instructions(node))


def _instructions(node: Reduce) -> float:
    return formula_cost(node.elements) + sum(REDUCERS[fold.reducer].cost for fold in node.folds)
