"""Sums of products of complex operands, as real ones that the matrix kernel runs at its full speed.

`C = A B` is `C[i, j, c] = sum over k, p of A[i, k, p] * B2[k, j, p, c]`, where `B2[k, j]` is the matrix
`[[re, im], [-im, re]]` of `B[k, j]`. So `A` is read where it lies and `C` comes out interleaved, for the four real
multiply-adds that a complex one needs anyway. Conjugation of either operand only changes signs in `B2`.
A product that is too thin for that kernel is an ordinary sum of complex products.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph import complex as cx
from tilewise.graph import index as ix
from tilewise.graph.complex import Pair
from tilewise.graph.einsum import Labels, einsum, pairing
from tilewise.graph.nodes import Apply
from tilewise.graph.simplify import suits_matrix_kernel
from tilewise.graph.view import View

_READ, _WRITTEN = object(), object()
"""The labels `p` and `c`."""

_LOPSIDED = 4
"""Expanding an operand this much larger than the other and the result would cost more than a good layout saves."""


class _Term(NamedTuple):
    value: Pair
    labels: Labels


def complex_einsum(
    operands: Sequence[Pair],
    labels: Sequence[Labels],
    result: Labels,
    innermost: Hashable,
    location: Location | None = None,
) -> Pair:
    """As `einsum`. `innermost` is the label of the result's axis that is best made contiguous."""
    terms = [_Term(*each) for each in zip(operands, labels, strict=True)]
    if len(terms) == 1:
        return _elementwise(terms, result, location)
    extents: dict[Hashable, int] = {}
    for value, names in terms:
        extents |= {name: n for name, n in zip(names, value.shape, strict=True) if extents.get(name, 1) == 1}
    for chosen in pairing(labels, result, extents):
        group = [terms.pop(position) for position in sorted(chosen, reverse=True)]
        while len(group) > 1:
            left, right = group.pop(), group.pop()
            needed = {*result, *(label for term in terms + group for label in term.labels)}
            kept = [label for label in dict.fromkeys((*left.labels, *right.labels)) if label in needed]
            kept, last = (kept, kept[-1] if kept else None) if terms or group else (list(result), innermost)
            if _expands_left(left, right, last, math.prod(extents[label] for label in kept)):
                left, right = right, left
            group.append(_Term(_product(left, right, kept, extents, location), kept))
        terms += group
    return terms[0].value


def _expands_left(left: _Term, right: _Term, innermost: Hashable, result_size: int) -> bool:
    """The expanded operand brings the axis `c`, so it should be the one that has the result's innermost axis."""
    sizes = left.value.real.size, right.value.real.size
    in_left, in_right = innermost in left.labels, innermost in right.labels
    if in_left == in_right or max(sizes) > _LOPSIDED * (min(sizes) + result_size):
        return sizes[0] < sizes[1]
    return in_left


def _product(
    plain: _Term, expanded: _Term, kept: Labels, extents: Mapping[Hashable, int], location: Location | None
) -> Pair:
    (a, a_labels), (b, b_labels) = plain, expanded
    if a.is_real and b.is_real:
        return Pair.from_real(einsum([a.real, b.real], [a_labels, b_labels], kept, location))
    if {*a_labels, *b_labels} == set(kept):
        return _elementwise([plain, expanded], kept, location)
    if a.is_real or b.is_real:
        (real, real_labels), (z, z_labels) = (plain, expanded) if a.is_real else (expanded, plain)
        views, labels = [real.real, _stored(z, location)], [real_labels, (*z_labels, _WRITTEN)]
        return Pair.of(einsum(views, labels, (*kept, _WRITTEN), location), z.conjugated)

    groups = ({*a_labels} - {*b_labels}, {*b_labels} - {*a_labels}, {*a_labels, *b_labels} - {*kept})
    rows, columns, depth = (math.prod(extents[label] for label in group) for group in groups)
    if not suits_matrix_kernel(rows, 2 * columns, 2 * depth):
        return _elementwise([plain, expanded], kept, location)
    views = [_stored(a, location), _expanded(b, a.conjugated, location)]
    return Pair.of(einsum(views, [(*a_labels, _READ), (*b_labels, _READ, _WRITTEN)], (*kept, _WRITTEN), location))


def _elementwise(terms: Sequence[_Term], kept: Labels, location: Location | None) -> Pair:
    """For a fused loop, which reads its one or two operands where they lie."""
    labels = tuple(dict.fromkeys((*kept, *(label for term in terms for label in term.labels))))
    factors = [_aligned(term, labels) for term in terms]
    product = cx.apply("multiply", *factors, location=location) if len(factors) > 1 else factors[0]
    assert isinstance(product, Pair)
    return cx.total(product, range(len(kept), len(labels)), location) if len(labels) > len(kept) else product


def _expanded(b: Pair, other_is_conjugated: bool, location: Location | None) -> View:
    """`B2`, whose two rows share an element, and so are overlapping windows on three."""
    *rest, row, column = ix.axes((*b.shape, 2, 2))
    times_one = [b.real, _signed(b.stored, b.conjugated)]
    if other_is_conjugated:
        three, place = [*times_one, _signed(b.real, True)], row + column
    else:
        three, place = [_signed(b.stored, not b.conjugated), *times_one], column - row + 1
    return build.stack(three, location).reindex((*b.shape, 2, 2), [*rest, place])


def _signed(view: View, negate: bool) -> View:
    """For `build.stack`. As a map of its own it would be stored, since the stack reads each element several times."""
    return View(view.shape, Apply("negative", (view.element,), view.dtype)) if negate else view


def _stored(x: Pair, location: Location | None) -> View:
    """The parts along a last axis, without the sign of a conjugation."""
    return Pair(x.real, x.stored).interleaved(location)


def _aligned(term: _Term, labels: Labels) -> Pair:
    """A view with these axes, which include all of the term's."""
    return term.value.each(lambda part: einsum([part], [term.labels], labels))
