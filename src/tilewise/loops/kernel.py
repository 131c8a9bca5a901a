"""Describe a fused step as a kernel: what its code depends on, and nothing else.

Pointers, extents and strides are arguments, so steps that differ only in those share one function. A kernel is
specialised on its formula, on which strides are zero, and on whether whole vectors can be loaded.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import nodes
from tilewise.graph.index import Index
from tilewise.graph.nodes import Element, Fold, Scan
from tilewise.loops.alignment import anchor
from tilewise.loops.binding import Choice, bind, bind_clear
from tilewise.loops.lumping import space_of
from tilewise.loops.operands import Base, Place
from tilewise.loops.prefetching import distances
from tilewise.loops.shaping import Shaping
from tilewise.loops.short_loops import short_loops, short_strides
from tilewise.loops.splitting import Splits, Splitter
from tilewise.loops.turning import worth_turning
from tilewise.schedule.layout import Access, LoopOrder
from tilewise.schedule.plan import Buffer, Clear, Compute
from tilewise.schedule.regions import lengths
from tilewise.target import Target

_LONGEST_ELEMENT = 8


class Address(ir.Node, interned=True):
    """A base, plus for each axis its counter times the stride argument with that number.

    With lanes `step` elements apart, the vector axis has no stride argument. It is prefetched so many bytes
    `ahead`, if any. If it is `turned`, it is contiguous along the axis before the vector's.
    """

    strides: tuple[int | None, ...]
    step: int
    ahead: int = 0
    turned: bool = False


class Kernel(ir.Node, interned=True):
    """Loops over `kept` and then `reduced` axes, with arguments in the order of `Invocation`.

    The last addresses are the results'. A map has its formulas in `folds` under the reducer "". The vector axis is
    unrolled `copies` times, and the innermost other kept axis `block` times. Float sums move into their totals
    after each `flush[1]` iterations of axis `flush[0]`. A `running` kernel stores its state after every term.
    One that may run for long takes the job too, and sees whether it is cancelled after about `poll[1]` points, in the
    loop over axis `poll[0]`. If it `interleaves`, its results are neighbours, which together leave no gaps.
    `guest` has the folds of a twin. With the vector on a kept axis, that has results of its own along the reduced
    axis, whose addresses come just before the kernel's own. The innermost loop may be `staggered`, and then some stride
    arguments are `known`, by their numbers, since its stages could not step through memory by addition.
    The rounds of a map start where the address with the number `anchor` is aligned. A kernel of short loops has
    their `lengths`, by their axes, and the strides that go with them are `known` too.
    """

    kept: int
    reduced: int
    folds: tuple[Fold, ...]
    addresses: tuple[Address, ...]
    vector: int | None
    lanes: int
    copies: int
    block: int
    flush: tuple[int, int] | None
    accumulate: bool
    running: bool = False
    choice: Choice | None = None
    poll: tuple[int, int] | None = None
    interleaves: bool = False
    guest: tuple[Fold, ...] = ()
    staggered: bool = False
    splits: Splits = Splits()
    known: tuple[tuple[int, int], ...] = ()
    anchor: int | None = None
    lengths: tuple[tuple[int, int], ...] = ()

    @property
    def terms(self) -> tuple[Element, ...]:
        return tuple(term for fold in self.folds for term in fold.terms)

    @property
    def formulas(self) -> tuple[Element, ...]:
        """All that it evaluates at a point."""
        return tuple(term for fold in self.folds + self.guest for term in fold.terms)

    @property
    def crossing(self) -> tuple[Element, ...]:
        """The guest's terms, if it has results of its own."""
        return self.formulas[len(self.terms) :] if self.vector == self.kept - 1 else ()


class Invocation(NamedTuple):
    """A kernel and its arguments. An extent is a product of lengths."""

    kernel: Kernel
    extents: list[list[Index]]
    bases: list[Base]
    strides: list[int]


def coalesce(axes: Sequence[int], sizes: list[Index], accesses: Sequence[Access]) -> list[list[int]]:
    """Group neighbouring axes that one loop can run over. Groups and their axes are outermost first."""
    groups: list[list[int]] = []
    for axis in axes:
        inner = sizes[axis]
        if groups and not inner.terms:
            outer = groups[-1][-1]
            if all(
                each.strides[outer] == each.strides[axis] * inner.offset and each.irregular.isdisjoint((outer, axis))
                for each in accesses
            ):
                groups[-1].append(axis)
                continue
        groups.append([axis])
    return groups


def invocation(step: Compute | Clear, target: Target, guest: Compute | None = None) -> Invocation:
    whole, region, tile, _ = space = space_of(step, guest is not None)
    value, rank, sizes = step.value, len(region), lengths(region, tile)
    if isinstance(step, Clear):
        binding = bind_clear(step, space, target)
        kept, woven, binning, accumulate, repeated = rank, None, None, False, False
    else:
        binding, binning = bind(step, space, guest), nodes.bins(value)
        kept, woven, accumulate, repeated = len(value.shape), step.woven, step.accumulate, step.repeated
    folds, lowered, operands, results, order, crossing, choice = binding
    places = [*operands.places, *crossing, *results]
    accesses = [each.access for each in places]

    # Which axes merge depends on the buffers. That must not change the order of a sum that is computed twice.
    always = {order.vector, *range(kept, rank if repeated or guest else kept)}
    looped = [a for a in order.axes if tile[a] > 1 or a in always]
    # A tile that has only some of the strands takes them one after another.
    looped = sorted((a for a in looped if a != woven), key=lambda a: a != order.woven)
    reduced = [value.axis] if isinstance(value, Scan) else [axis for axis in looped if axis >= kept]
    if binning is not None:
        # The terms are visited like the points of a map, with any vector innermost, and each finds its own bin.
        looped, reduced = sorted((a for a in looped if a != binning.axis), key=lambda a: a == order.vector), []
    outer = coalesce([axis for axis in looped if axis not in reduced], sizes, accesses)
    inner = [[axis] for axis in reduced] if repeated else coalesce(reduced, sizes, accesses)
    order = ir.replace(order, axes=tuple(a for a in order.axes if a != order.woven))
    own = len(folds) - (len(guest.results) if guest else 0)
    shaping = Shaping(folds, order, whole, rank if binning else kept, accesses[: len(operands.places)], target, own)
    short = short_loops(outer + inner, space, shaping.instructions)
    outer, copies, block = shaping.unroll(outer, inner, short)
    groups = outer + inner
    vector = next((number for number, group in enumerate(groups) if order.vector in group), None)

    running, turned = isinstance(value, Scan), list[int]()
    if vector and vector == len(groups) - 1 and block == 1 and not running and binning is None:
        turned = worth_turning(lowered, accesses, groups[-2:], tile)
    splits = Splits()
    if operands.tests and vector is not None and not (running or crossing or turned) and binning is None:
        blocked = outer[-1 - (vector < len(outer))] if block > 1 else []
        whole_terms = space.is_uncut(groups[-1])
        splits, copies = Splitter(shaping, operands.tests, groups, vector, blocked).splits(copies, whole_terms)
    ahead = distances(shaping, lowered, places, splits, tile, inner[-1] if inner else [])
    numbers: dict[tuple[Buffer | None, int, int], int] = {}

    def address(number: int, each: Place) -> Address:
        strides = [each.access.strides[group[-1]] for group in groups]
        apart = 0 if vector is None else each.access.step(groups[vector][-1])
        arguments = (
            numbers.setdefault((each.base.buffer, axis, stride), len(numbers))
            if stride and not (apart and axis == vector)
            else None
            for axis, stride in enumerate(strides)
        )
        return Address(tuple(arguments), apart, ahead.get(number, 0), number in turned)

    # A tile with few terms needs no blocks, unless a step with other tiles must give the same bits.
    flush = (shaping if repeated else shaping._replace(whole=tile)).flush(inner, copies)
    flush = None if running or crossing else flush
    trips = [math.prod(tile[axis] for axis in group) for group in groups]
    addresses, staggered = tuple(itertools.starmap(address, enumerate(places))), shaping.staggers(trips, vector, copies)
    built_in = short_strides(places) if short else set()
    known = tuple(
        (number, stride)
        for (buffer, axis, stride), number in numbers.items()
        if (buffer, stride) in built_in or (staggered and axis == len(groups) - 1 and 0 < stride <= _LONGEST_ELEMENT)
    )
    aligned = None
    if order.vector is not None and vector == len(outer) - 1 and not (inner or turned or binning):
        aligned = anchor(lowered, places, order.vector, order.lanes, trips[-1])
    kernel = Kernel(
        len(outer),
        len(inner),
        lowered[:own],
        addresses,
        vector,
        order.lanes,
        copies,
        block,
        flush and (len(outer) + flush[0], flush[1]),
        accumulate,
        running,
        choice,
        shaping.poll(trips, vector, copies),
        woven is not None and _are_neighbours(step.results[0], order),
        lowered[own:],
        staggered,
        splits,
        known,
        aligned,
        tuple((number, trips[number]) for number, group in enumerate(groups) if group in short),
    )
    extents = [[sizes[axis] for axis in group] for group in groups]
    return Invocation(kernel, extents, [each.base for each in places], [stride for *_, stride in numbers])


def _are_neighbours(result: Buffer, order: LoopOrder) -> bool:
    assert order.vector is not None
    return (result.strides[order.vector], result.strides[-1]) == (result.extents[-1] * result.itemsize, result.itemsize)
