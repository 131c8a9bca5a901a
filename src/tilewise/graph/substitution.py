"""Make formulas from others: in other variables, with other reads, or through the maps that they read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Element, Iota, Map, Read, Shape

T = TypeVar("T")


def rewritten_index(read: Read, mutator: ir.Mutator) -> tuple[Index, ...]:
    """A read's index, with the maps that it looks positions up in as the mutator makes them."""
    return mutator.apply(read.index) if any(map(ix.lookups, read.index)) else read.index


class _Reindex(ir.Mutator):
    def __init__(self, values: tuple[Index, ...]) -> None:
        super().__init__()
        self.values = values

    @ir.handles(Read)
    def read(self, node: Read, inplace: ir.InplaceMode) -> Read:
        return Read(node.source, tuple(ix.substitute(index, self.values) for index in node.index), node.part)

    @ir.handles(Iota)
    def iota(self, node: Iota, inplace: ir.InplaceMode) -> Iota:
        return Iota(ix.substitute(node.index, self.values), node.dtype)


def reindex(formulas: T, values: tuple[Index, ...]) -> T:
    """Formulas with each iteration variable replaced by the index at its position in `values`."""
    return _Reindex(values).apply(formulas)


def opened(element: Element) -> Element:
    """The formula behind a read of a map."""
    while isinstance(element, Read) and isinstance(element.source, Map) and not ix.is_tangled(element.index):
        element = reindex(element.source.body, element.index)
    return element


class _Redirect(ir.Mutator):
    def __init__(self, moved: Callable[[Read], Read]) -> None:
        super().__init__()
        self.moved = moved

    @ir.handles(Read)
    def read(self, node: Read, inplace: ir.InplaceMode) -> Read:
        read = self.moved(node)
        return Read(self.apply(read.source), rewritten_index(read, self), read.part)


def redirect(root: T, moved: Callable[[Read], Read]) -> T:
    """`root` with `moved` of each read in its place, also in the values that those lead to."""
    return _Redirect(moved).apply(root)


class _ReplaceLeaves(ir.Mutator):
    def __init__(self, replacements: Mapping[Any, Element]) -> None:
        super().__init__()
        self.replacements = replacements

    @ir.handles(Read, Iota)
    def leaf(self, node: Element, inplace: ir.InplaceMode) -> Element:
        return self.replacements.get(node, node)


def replace_leaves(formulas: T, replacements: Mapping[Any, Element]) -> T:
    """Formulas with some of their reads and iotas replaced."""
    return _ReplaceLeaves(replacements).apply(formulas)


def tabulate(element: Element, extents: Shape, axes: Sequence[int], locations: tuple[Location, ...]) -> Read:
    """Compute a formula over `extents` as a map of its own, whose axes are those listed, and read that instead."""
    shape = tuple(extents[axis] for axis in axes)
    body = reindex(element, ix.only(axes, extents))
    return Read(Map(shape, body, locations), tuple(ix.axis(axis, extents[axis]) for axis in axes))
