"""Find where a step reads a part of a large array that an earlier step of the same loop has brought into the cache.

That is what one pass gains over two in `x.T @ (x @ w)`, or in a mean and then the deviations from it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.graph.files import transfer
from tilewise.graph.nodes import Read, Value
from tilewise.schedule import regions
from tilewise.schedule.nest import Kind, Scope, Skeleton, Work
from tilewise.schedule.regions import Bounds, Region
from tilewise.schedule.sizing import Sizing

_MOST_EARLIER = 4
_MOST_STEPS = 24
"""Beside more, a second read counts for too little to be worth looking for."""


class _Touch(NamedTuple):
    """Of an array that is held whole. `number` is its place in the step's traffic."""

    work: Work
    number: int
    read: Read

    def region(self, scope: Scope) -> Region:
        """What it takes of the array in one iteration of a loop around it."""
        spans = self.work.region
        for inner in reversed(self.work.scope.path[len(scope.path) :]):
            tile = regions.tile(inner.depth, inner.extent)
            spans = tuple(inner.span or span if span is tile else span for span in spans)
        return regions.needed(self.read, spans)


class Reuse(NamedTuple):
    """`loops` has, by a step and a place in its traffic, the loop in one iteration of which it comes second.

    `parts` has what such an iteration touches of large arrays, each with the size of an element.
    """

    loops: dict[tuple[Work, int], Scope]
    parts: dict[Scope, list[tuple[Bounds, int]]]

    def touched_bytes(self, scope: Scope, sizing: Sizing) -> int:
        return sum(math.prod(sizing.extents(bounds, scope)) * itemsize for bounds, itemsize in self.parts[scope])


def find_reuse(skeleton: Skeleton, reads_of: Callable[[Work], Sequence[Read]], least_bytes: int) -> Reuse:
    """Among the arrays of at least that size."""
    touches: dict[Value, list[_Touch]] = defaultdict(list)
    loops: dict[tuple[Work, int], Scope] = {}
    for work in skeleton.works if len(skeleton.works) <= _MOST_STEPS else ():
        if work.kind is Kind.CLEAR or work.scope is skeleton.top or transfer(work.value):
            continue
        own: dict[Value, list[_Touch]] = defaultdict(list)
        for number, (read, store) in enumerate(zip(reads_of(work), work.sources, strict=False), start=1):
            if store is None and read.source.size * read.source.element_bytes >= least_bytes:
                own[read.source].append(touch := _Touch(work, number, read))
                found = (_shared_loop(earlier, touch) for earlier in touches[read.source][-_MOST_EARLIER:])
                if scope := max(filter(None, found), key=lambda scope: scope.depth, default=None):
                    loops[work, number] = scope
        for source, made in own.items():
            touches[source] += made
    return Reuse(loops, {scope: _parts(scope, touches) for scope in set(loops.values())})


def _shared_loop(earlier: _Touch, later: _Touch) -> Scope | None:
    """The innermost around both, if they take about the same elements in each of its iterations."""
    scope = next(each for each in reversed(later.work.scope.path) if each in earlier.work.scope.path)
    one, other = earlier.region(scope), later.region(scope)
    is_near = earlier.read.part == later.read.part and 0 <= regions.deepest_loop(other) <= scope.depth
    return scope if is_near and regions.merge(one, other) else None


def _parts(scope: Scope, touches: dict[Value, list[_Touch]]) -> list[tuple[Bounds, int]]:
    found = []
    for source, each in touches.items():
        distinct: list[Region] = []
        for region in (touch.region(scope) for touch in each if scope in touch.work.scope.path):
            if regions.deepest_loop(region) <= scope.depth and not any(regions.merge(region, r) for r in distinct):
                distinct.append(region)
        found += [(regions.bounds(region, source.shape), source.element_bytes) for region in distinct]
    return found
