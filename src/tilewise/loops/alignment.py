"""Choose the operand at whose first whole vector a loop starts its rounds.

NumPy's large arrays begin 16 bytes into a cache line, and a load that straddles two lines counts twice. A stencil whose
reads lie whole vectors apart is rid of all those loads for the price of one masked vector a row.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tilewise import ir
from tilewise.graph.nodes import Fold
from tilewise.loops.operands import Fetch, Place

_LEAST_READS, _LEAST_SHARE = 3, 0.5
_LEAST_VECTORS = 16


def anchor(folds: Sequence[Fold], places: Sequence[Place], vector: int, lanes: int, length: int) -> int | None:
    """The number of a place that is aligned together with at least half of all, if the loop's `length` repays that."""
    together: dict[Hashable, set[int]] = defaultdict(set)
    for fetch in ir.walk(tuple(folds)):
        if type(fetch) is Fetch and fetch.memory and fetch.shift is None:
            (buffer, offset), access = places[fetch.number]
            if access.step(vector) == 1:
                together[buffer, access, offset.terms, offset.offset % (lanes * access.itemsize)].add(fetch.number)
    most = max(together.values(), key=len, default=set())
    vectors = sum(place.base.buffer is not None and place.access.uses(vector) for place in places)
    repays = len(most) >= max(_LEAST_READS, _LEAST_SHARE * vectors) and length >= _LEAST_VECTORS * lanes
    return min(most) if repays else None
