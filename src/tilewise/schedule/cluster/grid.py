"""How many ranges each outer loop of a nest is cut into. The count follows the workers, and not the tiles."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.graph.nodes import Apply, Contract, Operation, formula
from tilewise.target import Target

_LEAST_SHARDS_PER_THREAD, MOST_SHARDS_PER_THREAD = 4, 16
"""Several, so that a slow worker does not hold up the rest, and a lost one takes little with it."""

_PRODUCTS_PER_OPERATION = 8
"""The matrix kernel does about so many multiply-adds in the time that a fused loop takes for one operation."""


@dataclass(frozen=True)
class ClusterTarget(Target):
    """`workers` of this kind of core, each of which runs `threads` tasks at once."""

    workers: int = 1
    threads: int = 1
    least_work: int = 0
    """Fewer element operations than this do not repay a task."""

    @property
    def slots(self) -> int:
        return self.workers * self.threads

    def shards_for(self, values: Iterable[Operation]) -> int:
        affordable = sum(map(_work, values)) // max(self.least_work, 1)
        # Near the root, the scheduler's time for the tasks equals the wait for the last of them.
        each = min(max(math.isqrt(affordable // 4) // self.slots, _LEAST_SHARDS_PER_THREAD), MOST_SHARDS_PER_THREAD)
        return max(1, min(each * self.slots, affordable))


@functools.lru_cache(maxsize=1024)
def _work(value: Operation) -> int:
    """In element operations."""
    if isinstance(value, Contract):
        return value.points // _PRODUCTS_PER_OPERATION
    return value.points * max(1, sum(isinstance(node, Apply) for node in formula(value.elements)))


class Cuttable(NamedTuple):
    """A loop over `tiles`. The first loop of an orbit stands for all `rank` of them, which are cut alike."""

    tiles: int
    rank: int = 1

    def shards(self, ranges: int) -> int:
        """An orbit has one for each set of ranges, since it computes all their permutations together."""
        return math.comb(ranges + self.rank - 1, self.rank)

    def largest_share(self, ranges: int) -> float:
        arrangements = math.factorial(self.rank) // math.factorial(max(self.rank - ranges, 0) + 1)
        return min(1.0, arrangements * (-(-self.tiles // ranges) / self.tiles) ** self.rank)


def cuts(loops: Sequence[Cuttable], wanted: int) -> list[int]:
    """The ranges of each loop. Outer loops go first: they repeat least, and need no merging if any do not.

    >>> cuts([Cuttable(1000), Cuttable(50)], 8), cuts([Cuttable(3), Cuttable(50)], 8), cuts([Cuttable(40, 3)], 4000)
    ([8, 1], [3, 3], [29])
    """
    found = []
    for loop in loops:
        orders = math.factorial(loop.rank)
        enough = math.ceil((wanted * orders) ** (1 / loop.rank) - 1e-9) if wanted > 1 else 1
        found.append(min(enough, loop.tiles))
        wanted = 1 if enough <= loop.tiles else -(-wanted // max(loop.tiles**loop.rank // orders, 1))
    return found


def ranges_of(whole: range, size: int, count: int) -> list[range]:
    """`count` runs of whole tiles, as even as can be.

    >>> ranges_of(range(50), 10, 2)
    [range(0, 20), range(20, 50)]
    """
    tiles = -(-len(whole) // size)
    return [whole[tiles * n // count * size : tiles * (n + 1) // count * size] for n in range(count)]
