"""Turn a step's reads and positions into a kernel's operands.

The affine part of an index becomes a base and strides, which are arguments. What is left becomes a formula: a shift
for divisions and lookups, and a guard for each clamp.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import conditions, nodes
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Apply, Element, Iota, Literal, Read
from tilewise.schedule.layout import Access, access
from tilewise.schedule.plan import Buffer
from tilewise.schedule.regions import Region

_BOUNDED = frozenset({"less", "greater", "minimum"})
_SHORTEST_BOUND = 5

Tests = dict[Apply, tuple[Index, int]]
"""Each test of whether an affine position lies within an extent, with those two."""


class Fetch(Element):
    """The element at the kernel's address with this number, or if it is not `memory` that address as a number.

    `shift` adds bytes to the address. Memory is touched only where all the `guards` hold.
    """

    number: int
    dtype: str
    memory: bool
    shift: Element | None = None
    guards: tuple[Element, ...] = ()


class Division(Element):
    """The quotient or the remainder of an unsigned number by a constant."""

    dividend: Element
    divisor: int
    remainder: bool
    dtype: str


class Answer(ir.Node, interned=True):
    """The position in `test` lies on this `side`: -1 before its extent, 0 within it, or 1 after it."""

    test: Apply
    side: int


class Base(NamedTuple):
    """`offset` bytes into a buffer, or with no buffer just that number. It is in the tile loops' variables."""

    buffer: Buffer | None
    offset: Index


class Place(NamedTuple):
    """Where a step finds one operand or result, in the axes of the step, but for the terms that are not affine."""

    base: Base
    access: Access


def place(buffer: Buffer | None, index: Sequence[Index], region: Region, slot: Sequence[Index] = ()) -> Place:
    """`buffer[slot + index]` over `region`, or with no buffer the number `index[0]`."""
    strides = buffer.strides[len(slot) :] if buffer else (1,)
    address, _ = ix.unclamped(ix.combine(zip(index, strides, strict=True)))
    each = access(address, len(region), buffer.itemsize if buffer else 1)
    terms = [(span.first, stride) for span, stride in zip(region, each.strides, strict=True)]
    if buffer:
        terms += [(span.first, -stride) for span, stride in zip(buffer.region, buffer.strides, strict=True)]
        terms += zip(slot, buffer.strides, strict=False)
    return Place(Base(buffer, ix.combine(terms, address.offset)), each)


class Operands:
    """The places that a step's formulas take values from. `sources` has each read's buffer, and its index there."""

    def __init__(self, region: Region, sources: Mapping[Read, tuple[Buffer, Read]]) -> None:
        self._region, self._sources = region, sources
        self._numbers: dict[object, int] = {}
        self.places: list[Place] = []
        self.tests: Tests = {}

    def lowered(self, elements: tuple[Element, ...]) -> tuple[Element, ...]:
        done: dict[object, Element] = {}
        others = (node for node in nodes.formula(elements) if type(node) is Apply and not conditions.as_within(node))
        numbers = {*elements, *(arg for node in others for arg in node.args)}
        for node in nodes.formula(elements):
            if isinstance(node, Read) or (isinstance(node, Iota) and node in numbers):
                done[node] = self._leaf(node)
            elif test := conditions.as_within(node):
                done[node] = self._within(*test)
            elif isinstance(node, Apply):
                args = [done.get(arg, arg) for arg in node.args]
                done[node] = Apply(node.op, tuple(map(self._bound, args) if node.op in _BOUNDED else args), node.dtype)
        return tuple(done.get(element, element) for element in elements)

    def _within(self, position: Index, extent: int) -> Element:
        position, extent = conditions.without_division(ix.unclamped(position)[0], extent)
        match conditions.within(position, extent):
            case Apply(op, (Iota() as number, bound), dtype):
                test = Apply(op, (self._leaf(number), self._bound(bound)), dtype)
                if position.is_affine:
                    self.tests[test] = position, extent
                return test
            case decided:
                return decided

    def _bound(self, element: Element) -> Element:
        """A number that positions are compared with is likely to be a length, which must not call for new code."""
        match element:
            case Literal(value, "int64" | "uint32" | "uint64") if _SHORTEST_BOUND <= abs(value) < 2**48:
                return self.constant(ix.constant(int(value)), element.dtype)
        return element

    def constant(self, number: Index, dtype: str) -> Fetch:
        """A number that is the same throughout the step, in the tile loops' variables."""
        still = Access((0,) * len(self._region), frozenset(), 1)
        return Fetch(self._add(("constant", number), Place(Base(None, number), still)), dtype, False)

    def _add(self, key: object, found: Place) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.places)
            self.places.append(found)
        return self._numbers[key]

    def _leaf(self, leaf: Read | Iota) -> Element:
        if isinstance(leaf, Iota):
            return self._number(ix.unclamped(leaf.index)[0], leaf.dtype)
        buffer, read = self._sources[leaf]
        address, clamps = ix.unclamped(ix.combine(zip(read.index, buffer.strides, strict=True)))
        guards = tuple(dict.fromkeys(self._within(held.position, held.extent) for held in clamps))
        shift = self._irregular(address)
        return Fetch(self._add(leaf, place(buffer, read.index, self._region)), leaf.dtype, True, shift, guards)

    def _number(self, index: Index, dtype: str) -> Element:
        affine = Index(tuple(term for term in index.terms if type(term[0]) is ix.Axis), index.offset)
        rest = self._irregular(index)
        if rest is not None and affine is ix.constant(0):
            return _cast(rest, dtype)
        number = self._add(affine, place(None, [affine], self._region))
        if rest is None:
            return Fetch(number, dtype, False)
        return _cast(Apply("add", (Fetch(number, "int64", False), rest), "int64"), dtype)

    def _irregular(self, index: Index) -> Element | None:
        """The sum of the terms that are not affine."""
        terms: list[Element] = []
        for atom, factor in index.terms:
            if not isinstance(atom, ix.Axis):
                term = _cast(self._atom(atom), "int64")
                terms.append(term if factor == 1 else Apply("multiply", (term, Literal(factor, "int64")), "int64"))
        return functools.reduce(lambda x, y: Apply("add", (x, y), "int64"), terms) if terms else None

    def _atom(self, atom: ix.Quotient | ix.Remainder | ix.Clamp | ix.Lookup) -> Element:
        if isinstance(atom, ix.Lookup):
            return self._leaf(Read(atom.source, atom.index))
        if isinstance(atom, ix.Clamp):
            raised = Apply("maximum", (self._number(atom.position, "int64"), Literal(0, "int64")), "int64")
            return Apply("minimum", (raised, self._bound(Literal(atom.extent - 1, "int64"))), "int64")
        # Processors divide vectors of narrow numbers by multiplying, and wide ones lane by lane.
        dtype = "uint32" if max(ix.bounds(atom.dividend)[1], atom.divisor) < 2**32 else "uint64"
        return Division(self._number(atom.dividend, dtype), atom.divisor, isinstance(atom, ix.Remainder), dtype)


def _cast(element: Element, dtype: str) -> Element:
    return element if element.dtype == dtype else Apply("cast", (element,), dtype)
