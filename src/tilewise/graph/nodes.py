"""The array graph: pure values, each defined by a formula for one of its elements.

An operation has its own iteration variables: first the axes of its result, then those it reduces over. It reads
other values through index maps, so there is no node for a view. Nodes are interned: writing the same formula twice
gives the same object, which is how subexpressions are shared. dtypes are NumPy's names, and never promote here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.transfer import Transfer

Shape = tuple[int, ...]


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

    @property
    def points(self) -> int:
        """How often they are evaluated."""
        return math.prod(self.extents)

    @property
    def indivisible(self) -> tuple[int, ...]:
        """The axes that every tile has whole."""
        return ()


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

    @property
    def points(self) -> int:
        binning = bins(self)
        return math.prod(self.extents) // (self.shape[binning.axis] if binning else 1)


class Scan(Operation):
    """`result[i]` is the fold of the terms up to `i` along `axis`, in order. The state is one number."""

    fold: Fold
    axis: int
    locations: tuple[Location, ...] = ir.field(default=(), ignored=True)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.fold.terms[0].dtype,)

    @property
    def elements(self) -> tuple[Element, ...]:
        return self.fold.terms

    @property
    def indivisible(self) -> tuple[int, ...]:
        return (self.axis,)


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


class Opaque(Operation):
    """A value whose tiles a Python function computes. It must be pure, since a tile may be asked for again.

    It is called as `function(tile, *operands, result)`, from any thread. `tile` has a range for each axis of the
    iteration space, and the arrays have all those axes too, broadcast where they do not depend on one. Every tile has
    the `reduced` axes whole, and those in `whole`. The function allocates at most `spare` times its arrays' bytes.
    """

    reduced: Shape
    operands: tuple[Element, ...]
    dtype: str
    function: Callable[..., None]
    whole: tuple[int, ...]
    spare: float
    locations: tuple[Location, ...] = ir.field(default=(), ignored=True)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,)

    @property
    def extents(self) -> Shape:
        return self.shape + self.reduced

    @property
    def elements(self) -> tuple[Element, ...]:
        return self.operands

    @property
    def indivisible(self) -> tuple[int, ...]:
        return (*self.whole, *range(len(self.shape), len(self.extents)))

    def tile_bytes(self, extents: Shape) -> int:
        """Of the result and the operands, for a tile of the iteration space."""
        arrays = [(range(len(self.shape)), self.dtype), *((used_axes(each), each.dtype) for each in self.operands)]
        return sum(math.prod(extents[axis] for axis in axes) * np.dtype(dtype).itemsize for axes, dtype in arrays)

    def spare_bytes(self, extents: Shape) -> int:
        staged_bytes = self.function.medium.spare_bytes if isinstance(self.function, Transfer) else 0
        return math.ceil(self.spare * self.tile_bytes(extents)) + staged_bytes


class Output(ir.Node):
    """An array of `shape` and `strides` that receives one part of `value`.

    The value's axes may be splits or a permutation of the array's, so it has its own `value_strides` into the same
    memory. An empty array has no value. `overlaps` has the position of each input that shares memory with it, and
    the distance in bytes from its own first element to that input's.
    """

    shape: Shape
    dtype: str
    strides: tuple[int, ...]
    value: Operation | None
    value_strides: tuple[int, ...]
    part: int = 0
    overlaps: tuple[tuple[int, int], ...] = ()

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
        if type(node) is Index:
            return bool(ix.lookups(node))
        return within is None or not isinstance(node, Value) or node in within

    return [node for node in ir.walk(root, enter) if isinstance(node, Value)]


def operations(root: object) -> list[Operation]:
    return [value for value in values(root) if isinstance(value, Operation)]


def formula(elements: tuple[Element, ...]) -> Iterator[ir.Node]:
    """The distinct nodes of some formulas, operands first, without entering the values that they read.

    A position that an index looks up counts as a read.
    """
    return iter(_formula(tuple(elements)))


@functools.lru_cache(maxsize=4096)
def _formula(elements: tuple[Element, ...]) -> tuple[ir.Node, ...]:
    """Every pass asks for it, and several do so more than once."""
    found: dict[ir.Node, None] = {}
    for node in ir.walk(elements, enter=lambda node: type(node) is Apply):
        for index in node.index if type(node) is Read else (node.index,) if type(node) is Iota else ():
            for lookup in ix.lookups(index):
                found[Read(lookup.source, lookup.index)] = None
        found[node] = None
    return tuple(found)


def reads(operation: Operation) -> list[Read]:
    """The distinct reads of an operation, from left to right."""
    return reads_in(operation.elements)


def reads_in(elements: tuple[Element, ...]) -> list[Read]:
    return [node for node in formula(elements) if type(node) is Read]


def indices(elements: tuple[Element, ...]) -> Iterator[Index]:
    """Every index in some formulas."""
    for node in formula(elements):
        if type(node) is Read:
            yield from node.index
        elif type(node) is Iota:
            yield node.index


def looked_up(operation: Operation) -> set[Value]:
    """The maps that give an operation its positions. They have to stay values of their own, and keep their shape."""
    return {lookup.source for index in indices(operation.elements) for lookup in ix.lookups(index)}


class Bins(NamedTuple):
    """A reduction in which each of the `terms` belongs to the one place along the kept `axis` that `position` gives."""

    axis: int
    position: Index
    terms: tuple[Element, ...]


def bins(operation: Operation) -> Bins | None:
    """How an operation scatters, if it has the form that `lookup.scatter` makes. That axis then needs no loop.

    Nothing else compares unsigned positions for equality, so the other choice is known to be neutral.
    """
    match isinstance(operation, Reduce) and operation.elements[0]:
        case Apply("where", (Apply("equal", (Iota(), Iota(position, "uint32" | "uint64"))), _, _)) if ix.lookups(
            position
        ):
            return _bins(operation.elements, len(operation.shape))
    return None


@functools.lru_cache(maxsize=256)
def _bins(elements: tuple[Any, ...], kept: int) -> Bins | None:
    chosen = elements[0].args[0]
    axis, position = chosen.args[0].index.axis, chosen.args[1].index
    if not all(type(term) is Apply and term.op == "where" and term.args[0] is chosen for term in elements):
        return None
    terms = tuple(term.args[1] for term in elements)
    if axis is None or axis.position >= kept or axis.position in used_axes(chosen.args[1], *terms):
        return None
    return Bins(axis.position, position, terms)


def used_axes(*elements: Element) -> frozenset[int]:
    """The positions of the iteration variables that some formulas depend on."""
    return frozenset().union(*map(ix.positions, indices(elements)))
