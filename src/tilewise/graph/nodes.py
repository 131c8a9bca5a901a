"""The array graph: pure values, each defined by a formula for one of its elements.

An operation has its own iteration variables: first the axes of its result, then those it reduces over. It reads
other values through index maps, so there is no node for a view. Nodes are interned: writing the same formula twice
gives the same object, which is how subexpressions are shared. dtypes are NumPy's names, and never promote here.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import index as ix
from tilewise.graph.index import Index

Shape = tuple[int, ...]
T = TypeVar("T")


class Element(ir.Node, interned=True):
    """A scalar formula of the iteration variables."""

    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...


class Literal(Element):
    """A number that `dtype` holds exactly."""

    value: bool | int | float
    dtype: str


class Iota(Element):
    """The value of an index."""

    index: Index
    dtype: str


class Read(Element):
    """An element of a value. `part` chooses among the arrays of a value that has several."""

    source: Value
    index: tuple[Index, ...]
    part: int = 0
    dtype: str = ir.field(default="", ignored=True, kw_only=True)

    def __post_init__(self) -> None:
        # Kept here, or asking for it would recurse down a chain of values.
        object.__setattr__(self, "dtype", self.source.dtypes[self.part])


class Apply(Element):
    """One of `scalar.OPS`."""

    op: str
    args: tuple[Element, ...]
    dtype: str


class Fold(ir.Node, interned=True):
    """One of `reducers.REDUCERS` over `terms`, which hold one element for each part of its state."""

    reducer: str
    terms: tuple[Element, ...]


class Value(ir.Node):
    """One or more arrays of one shape, called its parts."""

    shape: Shape

    @property
    def dtypes(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return sum(np.dtype(dtype).itemsize for dtype in self.dtypes)


class Input(Value):
    """The program's argument at `position`. Strides are in bytes, and may be negative, zero or unaligned."""

    dtype: str
    strides: tuple[int, ...]
    position: int

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)


class Operation(Value, interned=True):
    """A computed value. `locations` are the user's lines that it comes from."""

    if TYPE_CHECKING:

        @property
        def locations(self) -> tuple[Location, ...]: ...

    @property
    def extents(self) -> Shape:
        """The iteration space: the kept axes, then the reduced ones."""
        return self.shape

    @property
    def elements(self) -> tuple[Element, ...]:
        """The formulas that are evaluated at each point of the iteration space."""
        raise NotImplementedError


class Map(Operation):
    """`result[i] = body(i)`."""

    body: Element
    locations: tuple[Location, ...] = ir.field(default=(), ignored=True)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.body.dtype,)

    @property
    def elements(self) -> tuple[Element, ...]:
        return (self.body,)


class Reduce(Operation):
    """Reductions that share one pass over the `reduced` axes. The parts are the folds' states, in order."""

    reduced: Shape
    folds: tuple[Fold, ...]
    locations: tuple[Location, ...] = ir.field(default=(), ignored=True)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(term.dtype for term in self.elements)

    @property
    def extents(self) -> Shape:
        return self.shape + self.reduced

    @property
    def elements(self) -> tuple[Element, ...]:
        return tuple(term for fold in self.folds for term in fold.terms)


class Contract(Operation):
    """`result[i] = sum over k of left(i, k) * right(i, k)`, in a shape that repays a matrix kernel.

    Both operands have affine indices and depend on every reduced axis.
    """

    reduced: Shape
    left: Read
    right: Read
    locations: tuple[Location, ...] = ir.field(default=(), ignored=True)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.left.dtype,)

    @property
    def extents(self) -> Shape:
        return self.shape + self.reduced

    @property
    def elements(self) -> tuple[Element, ...]:
        return (self.left, self.right)


class Output(ir.Node):
    """A fresh array of `shape` and `strides` that receives one part of `value`.

    The value's axes may be splits or a permutation of the array's, so it has its own `value_strides` into the same
    memory. An empty array has no value.
    """

    shape: Shape
    dtype: str
    strides: tuple[int, ...]
    value: Operation | None
    value_strides: tuple[int, ...]
    part: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Graph(ir.Node):
    """A whole program."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]


def values(root: object, within: Container[Value] | None = None) -> list[Value]:
    """The values that `root` depends on, each after its operands. Only those `within` are looked into."""

    def enter(node: ir.Node) -> bool:
        return type(node) is not Index and (within is None or not isinstance(node, Value) or node in within)

    return [node for node in ir.walk(root, enter) if isinstance(node, Value)]


def operations(root: object) -> list[Operation]:
    return [value for value in values(root) if isinstance(value, Operation)]


def formula(elements: tuple[Element, ...]) -> Iterator[ir.Node]:
    """The distinct nodes of some formulas, operands first, without entering the values that they read."""
    return iter(ir.walk(elements, enter=lambda node: type(node) is Apply))


def reads(operation: Operation) -> list[Read]:
    """The distinct reads of an operation, from left to right."""
    return [node for node in formula(operation.elements) if type(node) is Read]


def indices(elements: tuple[Element, ...]) -> Iterator[Index]:
    """Every index in some formulas."""
    for node in formula(elements):
        if type(node) is Read:
            yield from node.index
        elif type(node) is Iota:
            yield node.index


def used_axes(*elements: Element) -> frozenset[int]:
    """The positions of the iteration variables that some formulas depend on."""
    return frozenset().union(*map(ix.positions, indices(elements)))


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


def choose(index: Index, choices: Sequence[Element]) -> Element:
    """`choices[index]`."""
    result = choices[0]
    for position, choice in enumerate(choices[1:], start=1):
        here = Apply("equal", (Iota(index, "int32"), Literal(position, "int32")), "bool")
        result = Apply("where", (here, choice, result), choice.dtype)
    return result


def tabulate(element: Element, extents: Shape, axes: Sequence[int], locations: tuple[Location, ...]) -> Read:
    """Compute a formula over `extents` as a map of its own, whose axes are those listed, and read that instead."""
    shape = tuple(extents[axis] for axis in axes)
    renamed = dict(zip(axes, ix.axes(shape), strict=True))
    body = reindex(element, tuple(renamed.get(axis, ix.constant(0)) for axis in range(len(extents))))
    return Read(Map(shape, body, locations), tuple(ix.axis(axis, extents[axis]) for axis in axes))
