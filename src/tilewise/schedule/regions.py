"""What a tile needs of the values that it reads, by interval arithmetic from consumer to producer.

A span is symbolic in the variables of the tile loops, and knows a bound on its extent for any tile sizes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Operation, Read

_WIDEST_HALO = 64


class Span(ir.Node, interned=True):
    """The positions from `first` to `last`, both included.

    `last - first` is at most `slack` plus, for each `(depth, slope)`, that slope times the same difference for the
    tile of the loop at that depth. `loops` are the depths that it depends on.
    """

    first: Index
    last: Index
    slopes: tuple[tuple[int, float], ...] = ir.field(ignored=True)
    slack: float = ir.field(ignored=True)
    loops: frozenset[int] = ir.field(ignored=True)

    def __str__(self) -> str:
        return f"{self.first}..{self.last}"

    def extent(self, sizes: Sequence[int], limit: int) -> int:
        """The most positions that it has when the loops have these tile sizes, on an axis of `limit` positions."""
        width = self.slack
        for depth, slope in self.slopes:
            width += slope * (sizes[depth] - 1)
        return min(int(width * (1 + 1e-15) + 1e-9) + 1, limit)


Region = tuple[Span, ...]


def _span(first: Index, last: Index, slopes: dict[int, float], slack: float) -> Span:
    loops = frozenset(position // 2 for position in ix.positions(first) | ix.positions(last))
    if not loops:
        slopes, slack = {}, last.offset - first.offset
    return Span(first, last, tuple(slopes.items()), slack, loops)


@functools.lru_cache(maxsize=4096)
def whole(extent: int) -> Span:
    return _span(ix.constant(0), ix.constant(extent - 1), {}, extent - 1)


def fixed(positions: range) -> Span:
    return _span(ix.constant(positions[0]), ix.constant(positions[-1]), {}, len(positions) - 1)


@functools.lru_cache(maxsize=4096)
def tile(depth: int, extent: int) -> Span:
    """The current tile of the loop at `depth`."""
    return _span(ix.axis(2 * depth, extent), ix.axis(2 * depth + 1, extent), {depth: 1}, 0)


def after(depth: int, extent: int) -> Span:
    """All that follows the current tile of the loop at `depth`."""
    return _span(tile(depth, extent).last + 1, ix.constant(extent - 1), {}, extent - 2)


class Bounds(NamedTuple):
    """The extents of a region, prepared for many tile sizes.

    `fixed` has those that are constant, and the limits of the rest. Those are `moving`: each an axis with its span,
    or with the depth of the loop whose tile it is.
    """

    fixed: tuple[int, ...]
    moving: tuple[tuple[int, Span | int], ...]


def bounds(region: Region, limits: Sequence[int]) -> Bounds:
    fixed: list[int] = []
    moving: list[tuple[int, Span | int]] = []
    for axis, (span, limit) in enumerate(zip(region, limits, strict=False)):
        fixed.append(limit if span.slopes else span.extent((), limit))
        if span.slopes:
            depth = span.slopes[0][0]
            moving.append((axis, depth if span is tile(depth, limit) else span))
    return Bounds(tuple(fixed), tuple(moving))


def lengths(region: Region, extents: Sequence[int]) -> list[Index]:
    """Of the tile at hand, which has at most these extents."""
    return [span.last - span.first + 1 if n > 1 else ix.constant(1) for span, n in zip(region, extents, strict=True)]


def deepest_loop(region: Region) -> int:
    """The depth of the innermost loop that a region depends on, or -1."""
    return max((depth for span in region for depth in span.loops), default=-1)


@functools.lru_cache(maxsize=16384)
def _needed(index: Index, region: Region, extent: int) -> Span:
    span = interval(index, region)
    if index.is_affine:
        return span
    # Divisions that depend on one another can make the interval wider than the axis.
    return span if ix.bounds(span.first)[0] >= 0 and ix.bounds(span.last)[1] < extent else whole(extent)


def needed(read: Read, region: Region) -> Region:
    """The box of `read.source` that covers the read at every point of `region`, and that can be computed alone."""
    box = tuple(
        region[axis.position] if (axis := index.axis) else _needed(index, region, extent)
        for index, extent in zip(read.index, read.source.shape, strict=True)
    )
    if isinstance(read.source, Operation) and (indivisible := read.source.indivisible):
        return tuple(whole(read.source.shape[a]) if a in indivisible else span for a, span in enumerate(box))
    return box


def interval(index: Index, region: Region) -> Span:
    """What an index runs over within a region."""
    firsts, lasts = [], []
    slopes: dict[int, float] = {}
    slack = 0.0
    for atom, factor in index.terms:
        if isinstance(atom, ix.Axis):
            span = region[atom.position]
        elif isinstance(atom, ix.Remainder):
            span = whole(atom.divisor)
        elif isinstance(atom, ix.Lookup):
            span = whole(atom.extent)
        elif isinstance(atom, ix.Clamp):
            inner = interval(atom.position, region)
            first, last = _clamped(inner.first, atom.extent), _clamped(inner.last, atom.extent)
            span = _span(first, last, dict(inner.slopes), inner.slack)
        else:
            inner, divisor = interval(atom.dividend, region), atom.divisor
            scaled = {depth: slope / divisor for depth, slope in inner.slopes}
            span = _span(inner.first // divisor, inner.last // divisor, scaled, (inner.slack + divisor - 1) / divisor)
        firsts.append((span.first if factor > 0 else span.last, factor))
        lasts.append((span.last if factor > 0 else span.first, factor))
        slack += abs(factor) * span.slack
        for depth, slope in span.slopes:
            slopes[depth] = slopes.get(depth, 0) + abs(factor) * slope
    first, last = ix.combine(firsts, index.offset), ix.combine(lasts, index.offset)
    return _span(first, last, slopes, slack)


def _clamped(position: Index, extent: int) -> Index:
    """Two clamps make one, so that the spans of a long chain of shifted pieces stay short."""
    match position.terms:
        case ((ix.Clamp() as inner, 1),):
            low, high = (min(max(position.offset + end, 0), extent - 1) for end in (0, inner.extent - 1))
            return ix.clamp(inner.position + (position.offset - low), high - low + 1) + low
    return ix.clamp(position, extent)


def contains(outer: Region, inner: Region, shape: Sequence[int]) -> bool:
    return all(
        a is b
        or a is whole(extent)
        or (_is_shift(a, b) and a.first.offset <= b.first.offset and b.last.offset <= a.last.offset)
        for a, b, extent in zip(outer, inner, shape, strict=True)
    )


def merge(one: Region, other: Region) -> Region | None:
    """One region with a halo that covers both, if they are shifts of each other that lie close."""
    merged = []
    for a, b in zip(one, other, strict=True):
        if (span := a if a is b else _with_halo(a, b)) is None:
            return None
        merged.append(span)
    return tuple(merged)


class _End(NamedTuple):
    """One end of a span: `terms` plus `offset`, held between `low` and `high`. Padding and rolling give such ends."""

    terms: tuple[tuple[ix.Atom, int], ...]
    offset: int
    low: int
    high: int

    @staticmethod
    def of(index: Index) -> "_End":
        match index.terms:
            case ((ix.Clamp(position), 1),):
                return _End(position.terms, position.offset + index.offset, *ix.bounds(index))
        return _End(index.terms, index.offset, *ix.bounds(index))

    def outermost(self, other: "_End", pick: Callable[[int, int], int]) -> "_End":
        return _End(self.terms, *map(pick, self[1:], other[1:]))

    def as_index(self) -> Index:
        return ix.clamp(Index(self.terms, self.offset - self.low), self.high - self.low + 1) + self.low


@functools.lru_cache(maxsize=4096)
def _with_halo(a: Span, b: Span) -> Span | None:
    start, other_start, end, other_end = map(_End.of, (a.first, b.first, a.last, b.last))
    if (start.terms, end.terms) != (other_start.terms, other_end.terms):
        return None
    first, last = start.outermost(other_start, min), end.outermost(other_end, max)
    slack = a.slack + (start.offset - first.offset) + (last.offset - end.offset)
    if not _is_shift(a, b) or any(type(atom) is ix.Clamp for atom, _ in a.first.terms + a.last.terms):
        # While one end is held, the other goes on to its own limit.
        slack = max(slack, last.high - first.high, last.low - first.low)
    if slack - a.slack > (_WIDEST_HALO if a.loops else b.slack + 2):
        return None
    return _span(first.as_index(), last.as_index(), dict(a.slopes), slack)


def _is_shift(a: Span, b: Span) -> bool:
    return a is b or (a.first.terms == b.first.terms and a.last.terms == b.last.terms)
