"""Arrays as products of factors that have not been multiplied out.

A factor names the axes that it varies along by labels, and is constant along all others. So a broadcast or a transpose
costs nothing, a sum sees which factors can stay outside it, and small factors meet each other before they meet large
ones. In the cotangent of a value, the labels are the positions of that value's axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilewise.autodiff.program import UNIT, Box, Builder, Labels, labelled
from tilewise.graph.scalar import OPS
from tilewise.trace.layout import Shape
from tilewise.trace.spec import DType

Extents = Mapping[int, int]
"""By label."""

_MOST_FACTORS = 5
"""Factors that cancel in the chain rule's order could overflow if all the large ones met first, so few may wait."""


class Factor(NamedTuple):
    """A value with a label for each of its axes. It divides if it is `inverse`."""

    value: int
    labels: Labels
    inverse: bool = False

    @property
    def varies(self) -> frozenset[int]:
        return frozenset(self.labels) - {UNIT}

    def renamed(self, names: Mapping[int, int] | Sequence[int]) -> Factor:
        return self._replace(labels=tuple(label if label == UNIT else names[label] for label in self.labels))


@dataclass(frozen=True, eq=False)
class Product:
    """Without factors it is 1 or -1. `*`, `/` and negation add no steps."""

    b: Builder
    dtype: DType
    factors: tuple[Factor, ...] = ()
    negative: bool = False

    @classmethod
    def of(cls, b: Builder, value: int, names: Sequence[int] | None = None) -> Product:
        """A value whose axes have these names, or else their positions. Views of one value are then one factor."""
        factor = Factor(value, labelled(b.shape(value), names))
        if len(own := [label for label in factor.labels if label != UNIT]) > len(factor.varies):
            extents = _extents(b, [factor])
            axes = tuple(map(list(extents).index, own))
            squeezed = b.reshape(value, [extents[label] for label in own])
            factor = Factor(b.add("diagonal", [squeezed], [*extents.values()], b.dtype(value), axes=axes), (*extents,))
        while (places := b.relabelling(factor.value)) is not None:
            factor = Factor(b.steps[factor.value][1][0], places).renamed(factor.labels)
        return cls(b, b.dtype(value), (factor,))

    @classmethod
    def iota(cls, b: Builder, label: int, extent: int) -> Product:
        return cls.of(b, b.iota(extent), [label])

    def number(self, number: complex) -> Product:
        """A constant of this dtype."""
        if number in (1, -1):
            return Product(self.b, self.dtype, negative=number == -1)
        return Product.of(self.b, self.b.constant(number, self.dtype))

    def renamed(self, names: Mapping[int, int] | Sequence[int]) -> Product:
        return replace(self, factors=tuple(factor.renamed(names) for factor in self.factors))

    @property
    def varies(self) -> frozenset[int]:
        return frozenset().union(*(factor.varies for factor in self.factors))

    def split(self, test: Callable[[Factor], object]) -> tuple[Product, Product]:
        """The sign and the factors that pass a test, and the other factors."""
        others = tuple(factor for factor in self.factors if not test(factor))
        return replace(self, factors=tuple(filter(test, self.factors))), Product(self.b, self.dtype, others)

    def constant_along(self, label: int) -> tuple[Product, Product]:
        return self.split(lambda factor: label not in factor.varies)

    def window(self, box: Box) -> Product:
        """The elements at a box."""
        factors = []
        for value, labels, inverse in self.factors:
            part = self.b.window(value, tuple(range(1) if label == UNIT else box[label] for label in labels))
            factors.append(Factor(part, labelled(self.b.shape(part), labels), inverse))
        return replace(self, factors=tuple(factors))

    def size(self, factor: Factor) -> int:
        return math.prod(self.b.shape(factor.value))

    # Arithmetic.

    def __neg__(self) -> Product:
        return replace(self, negative=not self.negative)

    def __mul__(self, other: Operand) -> Product:
        other = self._lift(other)
        return replace(self, factors=self.factors + other.factors, negative=self.negative != other.negative)

    def __truediv__(self, other: Operand) -> Product:
        other = self._lift(other)
        return self * replace(other, factors=tuple(f._replace(inverse=not f.inverse) for f in other.factors))

    def __rtruediv__(self, other: complex) -> Product:
        return self.number(other) / self

    def __add__(self, other: Operand) -> Product:
        other = self._lift(other)
        if self.negative:
            return -(-self + -other) if other.negative else other + self
        return apply("subtract", self, -other) if other.negative else apply("add", self, other)

    def __sub__(self, other: Operand) -> Product:
        return self + -self._lift(other)

    def __rsub__(self, other: complex) -> Product:
        return -self + other

    __rmul__, __radd__ = __mul__, __add__

    def _lift(self, other: Operand) -> Product:
        return other if isinstance(other, Product) else self.number(other)

    def cast(self, dtype: DType) -> Product:
        if dtype.kind == "f" and self.dtype.kind == "c":
            return apply("real", self, dtype=np.finfo(self.dtype).dtype).cast(dtype)
        return self if dtype == self.dtype else apply("cast", self, dtype=dtype)

    # Multiplying out.

    def evaluated(self) -> Factor:
        """As one factor. The smallest are taken first, and otherwise they keep their order."""
        factors = sorted(self.factors, key=self.size) or [Factor(self.b.constant(1, self.dtype), ())]
        step = functools.partial(_elementwise, self.b, self.dtype)
        total, *others = factors
        total = step("divide", Factor(self.b.constant(1, self.dtype), ()), total) if total.inverse else total
        # The sign goes on a small factor, or else last, where it fuses with the rest.
        early = self.negative and any(total.varies < factor.varies for factor in others)
        total = step("negative", total) if early else total
        for factor in others:
            if factor.inverse and not total.varies <= factor.varies:
                factor = Product(self.b, self.dtype, (factor,)).evaluated()
            total = step("divide" if factor.inverse else "multiply", total, factor)
        return step("negative", total) if self.negative and not early else total

    def settled(self) -> Product:
        """With few enough factors to be passed on."""
        return self if len(self.factors) < _MOST_FACTORS else Product(self.b, self.dtype, (self.evaluated(),))

    def dense(self, shape: Shape, names: Sequence[int] | None = None) -> int:
        """A value of this shape, whose axes have these names or else their positions."""
        return self.b.broadcast(_aligned(self.b, self.evaluated(), names or range(len(shape))), shape)

    # Sums.

    def summed(self, extents: Extents) -> Product:
        """The sum over some labels. Factors that are constant along them stay outside."""
        over = frozenset(label for label, extent in extents.items() if extent != 1)
        counted = self * math.prod(extents[label] for label in over - self.varies)
        outside, inside = counted.split(lambda factor: not factor.varies & over)
        if not inside.factors:
            return outside
        if (shorter := _by_shortcut(self.b, inside.factors, over)) is not None:
            return outside * shorter
        spans = _widest(factor.varies for factor in inside.factors)
        if len(spans) > 1:
            # Both operands of a matrix product get the same cotangent, and share it only if neither takes it apart.
            outside, inside = counted.split(lambda f: not (f.varies and any(map(f.varies.issubset, spans))))
            # Scalars join an operand that takes a pass anyway, so that the sum can be a result, and share its loops.
            others, scalars = outside.split(lambda factor: factor.varies)
            hosts = [span for span in spans if sum(factor.varies <= span for factor in inside.factors) > 1]
            if not hosts and scalars.factors:
                hosts = [f.varies for f in inside.factors if self.b.steps[f.value][0] in OPS]
            if hosts:
                spans.sort(key=lambda span: span != hosts[0])
                outside, inside = replace(others, negative=False), replace(scalars, negative=self.negative) * inside
        operands = []
        for span in spans:
            own, inside = inside.split(lambda factor: factor.varies <= span)  # noqa: B023
            operands.append(own.evaluated())
        return outside * Product(self.b, self.dtype, (_contract(self.b, operands, over),))


Operand = Product | complex


def apply(op: str, *operands: Operand, dtype: DType | None = None, **attributes: Any) -> Product:
    """An elementwise primitive. A number takes the dtype of the last product."""
    model = [operand for operand in operands if isinstance(operand, Product)][-1]
    factors = [(x if isinstance(x, Product) else model.number(x)).evaluated() for x in operands]
    dtype = dtype or np.dtype(OPS[op].returns or model.dtype)
    return Product(model.b, dtype, (_elementwise(model.b, dtype, op, *factors, **attributes),))


def total(terms: Sequence[Product]) -> Product:
    """The sum of some products, with the factors that they all have taken out."""
    first = terms[0]
    if len(terms) == 1:
        return first
    common, rests = [], [list(term.factors) for term in terms]
    for factor in first.factors:
        if all(factor in rest for rest in rests):
            common.append(factor)
            for rest in rests:
                rest.remove(factor)
    counts: dict[tuple[Factor, ...], int] = {}
    for term, rest in zip(terms, rests, strict=True):
        counts[tuple(rest)] = counts.get(tuple(rest), 0) + (-1 if term.negative else 1)
    distinct = [Product(first.b, first.dtype, factors) * count for factors, count in counts.items()]
    distinct.sort(key=lambda term: max(map(term.size, term.factors), default=0))
    return Product(first.b, first.dtype, tuple(common)) * functools.reduce(Product.__add__, distinct)


def _extents(b: Builder, factors: Iterable[Factor]) -> dict[int, int]:
    pairs = (pair for factor in factors for pair in zip(factor.labels, b.shape(factor.value), strict=True))
    return {label: extent for label, extent in pairs if label != UNIT}


def _aligned(b: Builder, factor: Factor, names: Sequence[int]) -> int:
    """A view with an axis for each name, of extent 1 where the factor is constant."""
    extents = _extents(b, [factor])
    squeezed = b.reshape(factor.value, list(extents.values()))
    ordered = b.transpose(squeezed, [list(extents).index(name) for name in names if name in extents])
    return b.reshape(ordered, [extents.get(name, 1) for name in names]) if extents else squeezed


def _elementwise(b: Builder, dtype: DType, op: str, *operands: Factor, **attributes: Any) -> Factor:
    # The order of the axes owes nothing to their labels, so the same step is found again under other labels.
    extents = _extents(b, sorted(operands, key=lambda factor: -len(factor.varies)))
    values = [_aligned(b, factor, list(extents)) for factor in operands]
    return Factor(b.add(op, values, list(extents.values()), dtype, **attributes), tuple(extents))


def _widest(spans: Iterable[frozenset[int]]) -> list[frozenset[int]]:
    distinct = list(dict.fromkeys(spans))
    return [span for span in distinct if not any(span < other for other in distinct)]


def _contract(b: Builder, operands: Sequence[Factor], over: Collection[int]) -> Factor:
    extents, dtype = _extents(b, operands), b.dtype(operands[0].value)
    if len(operands) == 1:
        ((value, labels, _),) = operands
        kept = tuple(label for label in extents if label not in over)
        axes = tuple(axis for axis, label in enumerate(labels) if label in over)
        return Factor(b.add("sum", [value], [extents[label] for label in kept], dtype, axes=axes), kept)
    kept = tuple(sorted(label for label in extents if label not in over))
    names = [[label for label in factor.labels if label != UNIT] for factor in operands]
    values = [_aligned(b, factor, own) for factor, own in zip(operands, names, strict=True)]
    numbered = tuple(tuple(map(list(extents).index, own)) for own in (*names, kept))
    attributes = {"labels": numbered, "numpy": (np.einsum, ("optimize", len(operands) > 2))}
    return Factor(b.add("einsum", values, [extents[label] for label in kept], dtype, **attributes), kept)


class Shortcut(NamedTuple):
    """A product is linear in each operand, so `sum(operand * its cotangent)` is `sum(result * its cotangent)`.

    Where the result is the smaller and is needed anyway, as in attention within a network, that spares a pass over the
    operand. All labels are in one frame. The last factor of `smaller` is the result.
    """

    cotangent: Factor
    operand: Factor
    smaller: Product
    shared: frozenset[int]
    """The labels of both operand and result. The identity holds at each of their positions."""


def note_shortcut(cotangent: Product, operand: Product, result_cotangent: Product, result: Product) -> None:
    """`cotangent` is that of an `operand` of the product `result`."""
    made = [factor for factor in cotangent.factors if factor not in result_cotangent.factors]
    (own,), (whole,) = operand.factors, result.factors
    if (
        len(made) == 1
        and made[0].varies == own.varies
        and not made[0].inverse
        and result.size(whole) < result.size(own)
    ):
        inside = tuple(factor for factor in result_cotangent.factors if factor not in cotangent.factors)
        smaller = Product(result.b, result.dtype, (*inside, whole), cotangent.negative != result_cotangent.negative)
        result.b.shortcuts[made[0].value] = Shortcut(made[0], own, smaller, own.varies & whole.varies)


def _by_shortcut(b: Builder, factors: Sequence[Factor], over: frozenset[int]) -> Product | None:
    for cotangent, operand in (factors, factors[::-1]) if len(factors) == 2 else ():
        known: Shortcut | None = b.shortcuts.get(cotangent.value)
        if known is None or cotangent.inverse:
            continue
        names = dict(zip(known.cotangent.labels, cotangent.labels, strict=True))
        kept = {label for label in known.cotangent.varies if names[label] not in over}
        *given, result = (factor.value for factor in known.smaller.factors)
        if known.operand.renamed(names) == operand and kept <= known.shared and b.depend_on(given, result):
            extents = _extents(b, known.smaller.factors)
            return known.smaller.summed({label: extents[label] for label in extents.keys() - kept}).renamed(names)
    return None
