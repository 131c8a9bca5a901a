"""The iterations of a plan's loops, as numbers: where each step sits, and what its indices come to there.

This is the validator's own arithmetic. It reads only the two ends of a span, never the search's bounds on it.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.schedule.plan import Loop, Step
from tilewise.schedule.regions import Span

Path = tuple[Loop, ...]
"""The loops around a step, outermost first."""
Variables = Mapping[int, int]
"""The first and last positions of some loops' current tiles, at `2 * depth` and `2 * depth + 1`."""

MOST_SAMPLES = 256


def placed_steps(item: Loop | Step, path: Path = ()) -> Iterator[tuple[Step, Path]]:
    """The steps of a loop tree in the order in which they are written, each with its loops."""
    if isinstance(item, Step):
        yield item, path
    else:
        inside = (*path, item)
        for child in item.body:
            yield from placed_steps(child, inside)


def common_depth(one: Path, other: Path) -> int:
    """How many loops enclose both."""
    return next(
        (depth for depth, (a, b) in enumerate(zip(one, other, strict=False)) if a is not b), min(len(one), len(other))
    )


def evaluate(index: Index, variables: Variables) -> int:
    total = index.offset
    for atom, factor in index.terms:
        if isinstance(atom, ix.Axis):
            total += factor * variables[atom.position]
        elif isinstance(atom, ix.Clamp):
            total += factor * min(max(evaluate(atom.position, variables), 0), atom.extent - 1)
        else:
            assert not isinstance(atom, ix.Lookup), "a region does not depend on data"
            total += factor * divmod(evaluate(atom.dividend, variables), atom.divisor)[isinstance(atom, ix.Remainder)]
    return total


def ends(span: Span, variables: Variables) -> tuple[int, int]:
    return evaluate(span.first, variables), evaluate(span.last, variables)


def reach(index: Index, box: Mapping[int, tuple[int, int]]) -> tuple[int, int]:
    """Bounds on an index while each axis runs between its two ends in `box`. They are exact if it is affine."""
    low = high = index.offset
    for atom, factor in index.terms:
        if isinstance(atom, ix.Axis):
            least, most = box[atom.position]
        elif isinstance(atom, ix.Lookup):
            least, most = 0, atom.extent - 1
        elif isinstance(atom, ix.Clamp):
            least, most = (min(max(end, 0), atom.extent - 1) for end in reach(atom.position, box))
        else:
            (start, least), (stop, most) = (divmod(end, atom.divisor) for end in reach(atom.dividend, box))
            if isinstance(atom, ix.Quotient):
                least, most = start, stop
            elif start != stop:
                least, most = 0, atom.divisor - 1
        low += min(factor * least, factor * most)
        high += max(factor * least, factor * most)
    return low, high


@functools.lru_cache(maxsize=4096)
def depths(span: Span) -> frozenset[int]:
    """The loops whose variables a span mentions."""
    return frozenset(position // 2 for position in ix.positions(span.first) | ix.positions(span.last))


@functools.lru_cache(maxsize=4096)
def tile_depth(span: Span) -> int | None:
    """The loop whose current tile a span is, if it is one."""
    first, last = span.first.axis, span.last.axis
    if first and last and first.position % 2 == 0 and last.position == first.position + 1:
        return first.position // 2
    return None


@functools.lru_cache(maxsize=4096)
def followed_depth(span: Span) -> int | None:
    """The loop whose current tile a span starts right after, if it then runs to a fixed position."""
    before = (span.first + -1).axis
    return before.position // 2 if before and before.position % 2 and not span.last.terms else None


def is_whole(span: Span, extent: int) -> bool:
    return not (span.first.terms or span.last.terms) and (span.first.offset, span.last.offset) == (0, extent - 1)


def governing(spans: Sequence[Span], path: Path) -> list[int]:
    """The loops that decide where some spans lie: those that they mention, and those that decide those."""
    found: set[int] = set().union(*map(depths, spans))
    for depth in reversed(range(len(path))):
        if depth in found:
            found |= depths(path[depth].span)
    return sorted(found)


def trips(loop: Loop, variables: Variables) -> int:
    first, last = ends(loop.span, variables)
    return max(0, (last - first) // loop.size + 1)


def enter(loop: Loop, depth: int, trip: int, variables: Variables) -> Variables:
    """The variables inside a loop, in its iteration number `trip`."""
    first, last = ends(loop.span, variables)
    first += trip * loop.size
    return {**variables, 2 * depth: first, 2 * depth + 1: min(first + loop.size - 1, last)}


def samples(spans: Sequence[Span], path: Path) -> list[Variables]:
    """The first two and last two iterations of each loop that governs the spans, in up to `MOST_SAMPLES` mixes."""
    found: list[Variables] = [{}]
    for depth in governing(spans, path):
        loop, outer, found = path[depth], found, []
        for variables in outer:
            count = trips(loop, variables)
            chosen = range(count) if count <= 4 else (0, 1, count - 2, count - 1)
            found += [enter(loop, depth, trip, variables) for trip in chosen]
        if len(found) > MOST_SAMPLES:
            found = [found[n * (len(found) - 1) // (MOST_SAMPLES - 1)] for n in range(MOST_SAMPLES)]
    return found
