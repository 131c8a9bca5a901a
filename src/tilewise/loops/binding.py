"""Bind a step's formulas to its buffers: what a kernel computes and where, before any loop is shaped."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph import nodes, pairs, strands, substitution
from tilewise.graph.index import Index
from tilewise.graph.nodes import Element, Fold, Iota, Literal, Map, Opaque, Read, Reduce, Scan
from tilewise.graph.reducers import initial_numbers
from tilewise.loops.lumping import Space
from tilewise.loops.operands import Operands, Place, place
from tilewise.schedule.layout import LoopOrder, vector_lanes
from tilewise.schedule.plan import Buffer, Clear, Compute
from tilewise.schedule.regions import lengths
from tilewise.target import Target


class Choice(ir.Node, interned=True):
    """A scatter's terms go to `bin`, if that is among the tile's `bins`. Each result has its own stride."""

    bin: Element
    bins: Element
    strides: tuple[Element, ...]


class Binding(NamedTuple):
    """`folds` are in the space's variables, and `lowered` are the same in terms of `operands`."""

    folds: tuple[Fold, ...]
    lowered: tuple[Fold, ...]
    operands: Operands
    results: list[Place]
    order: LoopOrder
    crossing: Sequence[Place] = ()
    """The results of a guest that has its own."""
    choice: Choice | None = None


def bind_clear(step: Clear, space: Space, target: Target) -> Binding:
    folds = (Fold("", _initial_state(step)),)
    results = [place(buffer, space.variables, space.region) for buffer in step.results]
    return Binding(folds, folds, Operands(space.region, {}), results, _memory_order(step.results[0], target))


def bind(step: Compute, space: Space, guest: Compute | None) -> Binding:
    value, (whole, region, _, variables) = step.value, space
    assert not isinstance(value, Opaque)
    folds, written = _folds(value, binning := nodes.bins(value)), [variables[: len(value.shape)]]
    sources = dict(zip(nodes.reads(value), zip(step.sources, step.reads, strict=True), strict=True))
    crossing, choice = list[Place](), None
    if whole != value.extents:
        folds, sources = substitution.reindex(folds, variables), _reindexed(sources, [variables])
    if step.woven is not None:
        folds, written = (Fold("", strands.formulas(value, step.woven)),), strands.fixings(whole)
        sources = _reindexed(sources, written)
    if guest and (twins := guest.twins):
        folds, swapped = pairs.together(*twins).folds, pairs.swapped(twins.host, twins.pair)
        reads = substitution.reindex(tuple(guest.reads), swapped)
        sources = {read: (buffer, read) for read, buffer in zip(reads, guest.sources, strict=True)} | sources
        if twins.pair[0] < len(value.shape):
            crossing = [place(buffer, swapped[: len(value.shape)], region, guest.slot) for buffer in guest.results]
    operands = Operands(region, sources)
    if binning is not None:
        chosen = binning.position - ix.axis(binning.axis, whole[binning.axis])
        strides = (ix.constant(buffer.strides[len(step.slot) + binning.axis]) for buffer in step.results)
        choice = Choice(
            operands.lowered((Iota(chosen, "uint64"),))[0],
            operands.constant(lengths(region, space.extents)[binning.axis], "uint64"),
            tuple(operands.constant(stride, "uint64") for stride in strides),
        )
    terms = iter(operands.lowered(tuple(term for fold in folds for term in fold.terms)))
    lowered = tuple(Fold(fold.reducer, tuple(next(terms) for _ in fold.terms)) for fold in folds)
    results = [place(buffer, index, region, step.slot) for buffer in step.results for index in written]
    assert not any(each.access.irregular for each in results)
    return Binding(folds, lowered, operands, results, step.order, crossing, choice)


def _reindexed(
    sources: Mapping[Read, tuple[Buffer, Read]], ways: Sequence[tuple[Index, ...]]
) -> dict[Read, tuple[Buffer, Read]]:
    return {
        substitution.reindex(read, variables): (buffer, substitution.reindex(actual, variables))
        for variables in ways
        for read, (buffer, actual) in sources.items()
    }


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
