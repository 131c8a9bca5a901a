"""Index arithmetic: affine forms of iteration variables, with division by constants, clamps and looked-up positions.

Every `Index` is in a normal form and interned, so equal forms are the same object. An axis carries its extent,
which lets `(8 * i + j) // 8` simplify to `i` without any context. Dividends are never negative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tilewise import ir

_MOST_DIVISIONS = 16


class Axis(ir.Node, interned=True):
    """An operation's iteration variable at `position`, running over `range(extent)`."""

    position: int
    extent: int


class Quotient(ir.Node, interned=True):
    """`dividend // divisor`."""

    dividend: Index
    divisor: int


class Remainder(ir.Node, interned=True):
    """`dividend % divisor`."""

    dividend: Index
    divisor: int


class Clamp(ir.Node, interned=True):
    """`position`, which may leave `range(extent)`, held within it.

    What is read while it is being held is unspecified, so that code may skip the load. A `where` must discard it.
    """

    position: Index
    extent: int


class Lookup(ir.Node, interned=True):
    """`source[index]`, where `source` is a map whose elements all lie in `range(extent)`."""

    source: Any
    index: tuple[Index, ...]
    extent: int


Atom = Axis | Quotient | Remainder | Clamp | Lookup


class Index(ir.Node, interned=True):
    """A sum of atoms with coefficients, and an offset. Make one with `axes`, `constant` and the operators.

    >>> i, j = axes((5, 8))
    >>> print((8 * i + j) // 8, (8 * i + j) % 4, j // 2 * 2 + j % 2, sep="; ")
    i0; (i1 % 4); i1
    """

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return combine([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return combine([(self, factor)])

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, divisor)[1]

    def __str__(self) -> str:
        parts = [_spell(atom) if factor == 1 else f"{factor}*{_spell(atom)}" for atom, factor in self.terms]
        if self.offset or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts).replace("+ -", "- ")

    @property
    def is_affine(self) -> bool:
        return all(type(atom) is Axis for atom, _ in self.terms)

    @property
    def axis(self) -> Axis | None:
        """The axis that this index is, if it is nothing more."""
        match self:
            case Index(((Axis() as axis, 1),), 0):
                return axis
        return None

    def coefficient(self, position: int) -> int:
        """The factor of an axis outside any division."""
        return next((factor for atom, factor in self.terms if type(atom) is Axis and atom.position == position), 0)


def constant(value: int) -> Index:
    return Index((), value)


def axis(position: int, extent: int) -> Index:
    """An iteration variable. One that can only be zero is that constant."""
    return Index(((Axis(position, extent), 1),), 0) if extent > 1 else constant(0)


def axes(extents: Sequence[int]) -> tuple[Index, ...]:
    """The iteration variables of a space."""
    return tuple(axis(position, extent) for position, extent in enumerate(extents))


def only(kept: Sequence[int], extents: Sequence[int]) -> tuple[Index, ...]:
    """The variables of a space, in those of one that has just the axes `kept`, in that order. The others are zero.

    >>> print(*only([2, 0], (5, 6, 7)))
    i1 0 i0
    """
    renamed = {old: axis(new, extents[old]) for new, old in enumerate(kept)}
    return tuple(renamed.get(old, constant(0)) for old in range(len(extents)))


def clamp(position: Index, extent: int) -> Index:
    low, high = bounds(position)
    if low >= 0 and high < extent:
        return position
    if high <= 0 or low >= extent - 1 or extent == 1:
        return constant(min(max(low, 0), extent - 1))
    return Index(((Clamp(position, extent), 1),), 0)


def lookup(source: ir.Node, index: tuple[Index, ...], extent: int) -> Index:
    return Index(((Lookup(source, index, extent), 1),), 0) if extent > 1 else constant(0)


def operands(atom: Atom) -> tuple[Index, ...]:
    """The indices that an atom is made from."""
    if isinstance(atom, Lookup):
        return atom.index
    return () if isinstance(atom, Axis) else (atom.position if isinstance(atom, Clamp) else atom.dividend,)


def atoms(indices: Iterable[Index]) -> Iterator[Atom]:
    """The atoms of some indices at any depth, each after those that it is made from."""
    for index in indices:
        for atom, _ in index.terms:
            if type(atom) is not Axis:
                yield from atoms(operands(atom))
            yield atom


def lookups(index: Index) -> tuple[Lookup, ...]:
    return () if not index.terms or type(index.terms[-1][0]) is Axis else _lookups(index)


@functools.lru_cache(maxsize=4096)
def _lookups(index: Index) -> tuple[Lookup, ...]:
    return tuple(atom for atom in atoms([index]) if type(atom) is Lookup)


def unclamped(index: Index) -> tuple[Index, tuple[Clamp, ...]]:
    """The index without its clamps, and those: it is the same as long as none holds. Divisions keep theirs."""
    if not any(type(atom) is Clamp for atom, _ in index.terms):
        return index, ()
    terms, clamps = [], list[Clamp]()
    for atom, factor in index.terms:
        if isinstance(atom, Clamp):
            position, inner = unclamped(atom.position)
            terms.append((position, factor))
            clamps += [*inner, Clamp(position, atom.extent)]
        else:
            terms.append((Index(((atom, 1),), 0), factor))
    # Divisions may cancel now, and lay bare the clamps that were inside them.
    opened, others = unclamped(combine(terms, index.offset))
    return opened, (*clamps, *others)


def combine(weighted: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """The sum of indices times their weights."""
    factors: dict[Atom, int] = {}
    for index, weight in weighted:
        offset += index.offset * weight
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * weight
    result = _normal(factors, offset)
    return min(result, _without_remainders(result), key=_divisions) if _divisions(result) > 1 else result


@functools.lru_cache(maxsize=16384)
def substitute(index: Index, values: tuple[Index, ...]) -> Index:
    """Replace each axis by the index at its position in `values`."""

    def replaced(atom: Atom) -> Index:
        if isinstance(atom, Axis):
            return values[atom.position]
        if isinstance(atom, Clamp):
            return clamp(substitute(atom.position, values), atom.extent)
        if isinstance(atom, Lookup):
            return lookup(atom.source, tuple(substitute(each, values) for each in atom.index), atom.extent)
        dividend = substitute(atom.dividend, values)
        return dividend // atom.divisor if isinstance(atom, Quotient) else dividend % atom.divisor

    return combine([(replaced(atom), factor) for atom, factor in index.terms], index.offset)


@functools.lru_cache(maxsize=16384)
def positions(index: Index) -> frozenset[int]:
    """The positions of the axes that an index depends on."""
    return frozenset(atom.position for atom in atoms([index]) if type(atom) is Axis)


def is_tangled(indices: Iterable[Index]) -> bool:
    """Whether some index is too long to compose further: each reshape of a transpose can double its length."""
    return any(_written_divisions(index) > _MOST_DIVISIONS for index in indices)


@functools.lru_cache(maxsize=16384)
def _written_divisions(index: Index) -> int:
    return sum(1 + sum(map(_written_divisions, operands(atom))) for atom, _ in index.terms if type(atom) is not Axis)


def bounds(index: Index) -> tuple[int, int]:
    """A lower and an upper bound, both included. They are exact for an affine index."""
    low = high = index.offset
    for atom, factor in index.terms:
        if isinstance(atom, Axis | Lookup):
            least, most = 0, atom.extent - 1
        elif isinstance(atom, Clamp):
            least, most = (min(max(bound, 0), atom.extent - 1) for bound in bounds(atom.position))
        elif isinstance(atom, Remainder):
            least, most = 0, atom.divisor - 1
        else:
            least, most = (bound // atom.divisor for bound in bounds(atom.dividend))
        low += factor * (least if factor > 0 else most)
        high += factor * (most if factor > 0 else least)
    return low, high


def _divisions(index: Index) -> int:
    return sum(type(atom) is not Axis for atom, _ in index.terms)


def _normal(factors: dict[Atom, int], offset: int) -> Index:
    terms = [term for term in factors.items() if term[1]]
    terms.sort(key=lambda term: (term[0].position, "") if type(term[0]) is Axis else (math.inf, _spell(term[0])))
    return Index(tuple(terms), offset)


def _spell(atom: Atom) -> str:
    if isinstance(atom, Axis):
        return f"i{atom.position}"
    if isinstance(atom, Clamp):
        return f"clamp({atom.position}, {atom.extent})"
    if isinstance(atom, Lookup):
        return f"lookup[{', '.join(map(str, atom.index))}]"
    dividend = str(atom.dividend) if atom.dividend.axis else f"({atom.dividend})"
    return f"({dividend} {'//' if isinstance(atom, Quotient) else '%'} {atom.divisor})"


def _without_remainders(index: Index) -> Index:
    """Write `x % n` as `x - n * (x // n)`, so that the digits of one number cancel back into it."""
    factors: dict[Atom, int] = {}
    offset = index.offset
    for atom, factor in index.terms:
        parts = [(Index(((atom, 1),), 0), factor)]
        if isinstance(atom, Remainder):
            parts = [(atom.dividend, factor), (atom.dividend // atom.divisor, -factor * atom.divisor)]
        for part, weight in parts:
            offset += part.offset * weight
            for inner, inner_factor in part.terms:
                factors[inner] = factors.get(inner, 0) + inner_factor * weight
    return _normal(factors, offset)


def _split(index: Index, divisor: int) -> tuple[Index, Index]:
    """`whole` and `rest` with `index == divisor * whole + rest`, where the least `rest` is in `range(divisor)`."""
    rest = Index(tuple(term for term in index.terms if term[1] % divisor), index.offset)
    carry = bounds(rest)[0] // divisor
    whole = Index(tuple((atom, factor // divisor) for atom, factor in index.terms if not factor % divisor), carry)
    return whole, rest + -carry * divisor


@functools.lru_cache(maxsize=16384)
def _divide(index: Index, divisor: int) -> tuple[Index, Index]:
    whole, rest = _split(index, divisor)
    if bounds(rest)[1] < divisor:
        return whole, rest
    for common in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
        high, low = _split(rest, common)
        if bounds(low)[1] < common:
            quotient, remainder = _divide(high, divisor // common)
            return whole + quotient, remainder * common + low
    quotient, remainder = Index(((Quotient(rest, divisor), 1),), 0), Index(((Remainder(rest, divisor), 1),), 0)
    match rest:
        case Index(((Quotient(dividend, inner), 1),), offset):
            quotient = (dividend + offset * inner) // (inner * divisor)
        case Index(((Remainder(dividend, inner), 1),), 0) if inner % divisor == 0:
            quotient, remainder = dividend // divisor % (inner // divisor), dividend % divisor
    return whole + quotient, remainder
