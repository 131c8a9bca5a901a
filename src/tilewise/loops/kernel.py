"""Describe a fused step as a kernel: what its code depends on, and nothing else.

Pointers, extents and strides are arguments, so steps that differ only in those share one function. A kernel is
specialised on its formula, on which strides are zero, and on whether whole vectors can be loaded.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph import nodes, pairs, strands, substitution
from tilewise.graph.index import Index
from tilewise.graph.nodes import Element, Fold, Iota, Literal, Map, Opaque, Read, Reduce, Scan, Shape
from tilewise.graph.reducers import initial_numbers
from tilewise.loops.lumping import space_of
from tilewise.loops.operands import Base, Operands, Place, Usual, place
from tilewise.loops.shaping import Shaping
from tilewise.loops.turning import worth_turning
from tilewise.schedule.layout import Access, LoopOrder, contiguous_run, vector_lanes
from tilewise.schedule.plan import Buffer, Clear, Compute
from tilewise.schedule.regions import Region
from tilewise.schedule.sizing import product
from tilewise.target import Target

PREFETCH_BYTES = 1536
"""How far ahead of itself a loop fetches from memory. The processor's own prefetching stops at each page."""


class Address(ir.Node, interned=True):
    """A base, plus for each axis its counter times the stride argument with that number.

    With lanes `step` elements apart, the vector axis has no stride argument. If it `leads`, it is the first to reach
    each line of a distant array. If it is `turned`, it is contiguous along the axis before the vector's.
    """

    strides: tuple[int | None, ...]
    step: int
    leads: bool = False
    turned: bool = False


class Choice(ir.Node, interned=True):
    """A scatter's terms go to `bin`, if that is among the tile's `bins`. Each result has its own stride."""

    bin: Element
    bins: Element
    strides: tuple[Element, ...]


class Kernel(ir.Node, interned=True):
    """Loops over `kept` and then `reduced` axes, with arguments in the order of `Invocation`.

    The last addresses are the results'. A map has its formulas in `folds` under the reducer "". The vector axis is
    unrolled `copies` times, and the innermost other kept axis `block` times. Float sums move into their totals
    after each `flush[1]` iterations of axis `flush[0]`. A `running` kernel stores its state after every term.
    One that may run for long takes the job too, and sees whether it is cancelled after about `poll[1]` points, in the
    loop over axis `poll[0]`. If it `interleaves`, its results are neighbours, which together leave no gaps.
    `guest` has the folds of a twin. With the vector on a kept axis, that has results of its own along the reduced
    axis, whose addresses come just before the kernel's own. The innermost loop may be `staggered`. The full rounds of
    the vector axis keep to where the tests have their `usual` answers, and leave those out.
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
    usual: tuple[Usual, ...] = ()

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


def lengths(region: Region, extents: Shape) -> list[Index]:
    return [span.last - span.first + 1 if n > 1 else ix.constant(1) for span, n in zip(region, extents, strict=True)]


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
    value, rank = step.value, len(step.region)
    whole, region, tile, variables = space_of(step, guest is not None)
    sizes = lengths(region, tile)
    slot: tuple[Index, ...]
    binning, choice, woven, crossing = None, None, None, list[Place]()
    if isinstance(step, Clear):
        kept, slot, accumulate, repeated = rank, (), False, False
        folds: tuple[Fold, ...] = (Fold("", _initial_state(step)),)
        order, operands = _memory_order(step.results[0], target), Operands(region, {})
    else:
        kept, order = len(value.shape), step.order
        slot, accumulate, repeated = step.slot, step.accumulate, step.repeated
        sources = dict(zip(nodes.reads(value), zip(step.sources, step.reads, strict=True), strict=True))
        assert not isinstance(step.value, Opaque)
        folds = _folds(step.value, binning := nodes.bins(value))
        if whole != value.extents:
            folds, sources = substitution.reindex(folds, variables), _reindexed(sources, [variables])
        if (woven := step.woven) is not None:
            folds, sources = (Fold("", strands.formulas(value, woven)),), _reindexed(sources, strands.fixings(whole))
        if guest and (twins := guest.twins):
            folds, swapped = pairs.together(*twins).folds, pairs.swapped(twins.host, twins.pair)
            reads = substitution.reindex(tuple(guest.reads), swapped)
            sources = {read: (buffer, read) for read, buffer in zip(reads, guest.sources, strict=True)} | sources
            if twins.pair[0] < kept:
                crossing = [place(buffer, swapped[:kept], region, guest.slot) for buffer in guest.results]
        operands = Operands(region, sources)
        if binning is not None:
            chosen = binning.position - ix.axis(binning.axis, whole[binning.axis])
            strides = (ix.constant(buffer.strides[len(slot) + binning.axis]) for buffer in step.results)
            choice = Choice(
                operands.lowered((Iota(chosen, "uint64"),))[0],
                operands.constant(sizes[binning.axis], "uint64"),
                tuple(operands.constant(stride, "uint64") for stride in strides),
            )
    terms = iter(operands.lowered(tuple(term for fold in folds for term in fold.terms)))
    lowered = tuple(Fold(fold.reducer, tuple(next(terms) for _ in fold.terms)) for fold in folds)
    written = [variables[:kept]] if woven is None else strands.fixings(whole)
    places = [*operands.places, *crossing]
    places += [place(buffer, index, region, slot) for buffer in step.results for index in written]
    accesses = [each.access for each in places]
    assert not accesses[-1].irregular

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
    outer, copies, block = shaping.unroll(outer, inner)
    groups = outer + inner
    vector = next((number for number, group in enumerate(groups) if order.vector in group), None)

    numbers: dict[tuple[object, int], int] = {}
    running, turned, near_bytes = isinstance(value, Scan), list[int](), shaping.near_bytes()
    if vector and vector == len(groups) - 1 and block == 1 and not running and binning is None:
        turned = worth_turning(lowered, accesses, groups[-2:], tile)
    usual: tuple[Usual, ...] = ()
    if vector is not None and not (running or crossing or turned) and binning is None:
        run, blocked = shaping.length(groups[vector]), outer[-1 - (vector < len(outer))] if block > 1 else []
        if usual := shaping.usual(operands.tests, run, blocked):
            copies = shaping.copies_in_interior(copies, run)

    def address(number: int, each: Place) -> Address:
        strides = [each.access.strides[group[-1]] for group in groups]
        apart = 0 if vector is None else each.access.step(groups[vector][-1])
        arguments = (
            numbers.setdefault(((each.base.buffer, axis), stride), len(numbers))
            if stride and not (apart and axis == vector)
            else None
            for axis, stride in enumerate(strides)
        )
        leads = apart == 1 and _leads(each, operands.places, tile, near_bytes)
        return Address(tuple(arguments), apart, leads, number in turned)

    # A tile with few terms needs no blocks, unless a step with other tiles must give the same bits.
    flush = (shaping if repeated else shaping._replace(whole=tile)).flush(inner, copies)
    flush = None if running or crossing else flush
    trips = [math.prod(tile[axis] for axis in group) for group in groups]
    kernel = Kernel(
        len(outer),
        len(inner),
        lowered[:own],
        tuple(itertools.starmap(address, enumerate(places))),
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
        shaping.staggers(trips, vector, copies),
        usual,
    )
    extents = [[sizes[axis] for axis in group] for group in groups]
    return Invocation(kernel, extents, [each.base for each in places], [stride for _, stride in numbers])


def _reindexed(
    sources: Mapping[Read, tuple[Buffer, Read]], ways: Sequence[tuple[Index, ...]]
) -> dict[Read, tuple[Buffer, Read]]:
    return {
        substitution.reindex(read, variables): (buffer, substitution.reindex(actual, variables))
        for variables in ways
        for read, (buffer, actual) in sources.items()
    }


def _are_neighbours(result: Buffer, order: LoopOrder) -> bool:
    assert order.vector is not None
    return (result.strides[order.vector], result.strides[-1]) == (result.extents[-1] * result.itemsize, result.itemsize)


def _leads(place: Place, operands: list[Place], extents: Shape, near_bytes: int) -> bool:
    """Not if the step reads each line many times, or reads a little further on as well, as a stencil does."""
    (buffer, offset), access = place
    if buffer is None or buffer.nbytes < near_bytes:
        return False
    used = [axis for axis in range(len(extents)) if access.uses(axis)]
    run = contiguous_run(access.strides.index(access.itemsize), used, extents, [access])
    if product(extents, run) * access.itemsize < PREFETCH_BYTES or math.prod(extents) > 2 * product(extents, used):
        return False
    gaps = (other.base.offset - offset for other in operands if (other.base.buffer, other.access) == (buffer, access))
    return not any(0 < gap.offset <= 2 * PREFETCH_BYTES and not gap.terms for gap in gaps)


def _folds(value: Map | Reduce | Scan, binning: nodes.Bins | None) -> tuple[Fold, ...]:
    if not isinstance(value, Reduce):
        return (value.fold if isinstance(value, Scan) else Fold("", value.elements),)
    if binning is None:
        return value.folds
    return tuple(Fold(fold.reducer, (term,)) for fold, term in zip(value.folds, binning.terms, strict=True))


def _initial_state(step: Clear) -> tuple[Element, ...]:
    value = step.value
    folds = value.folds if isinstance(value, Reduce) else (Fold("sum", value.elements[:1]),)
    return tuple(map(Literal, initial_numbers(folds), value.dtypes))


def _memory_order(buffer: Buffer, target: Target) -> LoopOrder:
    axes = tuple(sorted(range(len(buffer.strides)), key=lambda axis: (buffer.extents[axis] > 1, -buffer.strides[axis])))
    return LoopOrder(axes, axes[-1], vector_lanes(target, buffer.value.dtypes)) if axes else LoopOrder((), None, 1)
