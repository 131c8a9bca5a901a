"""The contributions to one value's cotangent, until they have all arrived.

A slice contributes to a box only. Such pieces are kept apart for as long as possible, so that a loop over the rows of
an array costs the rows and not that many padded arrays.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewise.autodiff.products import Product, total
from tilewise.autodiff.program import Box, Builder, are_disjoint, replaced, shape_of, whole
from tilewise.trace.layout import Shape

Piece = tuple[Box, Product]
"""A cotangent that is zero outside the box. Its labels are the box's axes."""


class Cotangent:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._terms: dict[Box, list[Product]] = {}

    def __bool__(self) -> bool:
        return bool(self._terms)

    def add(self, box: Box, term: Product) -> None:
        self._terms.setdefault(box, []).append(term)

    def pieces(self) -> list[Piece]:
        return [(box, total(terms).settled()) for box, terms in self._terms.items()]

    def whole(self) -> Product:
        everything = whole(self.shape)
        parts = [(box, total(terms)) for box, terms in self._terms.items() if box != everything]
        padded = [_padded(layer, self.shape) for layer in _layers(parts)]
        return total([*self._terms.get(everything, ()), *padded]).settled()


def _layers(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Groups of pieces that do not overlap."""
    layers: list[list[Piece]] = []
    for piece in pieces:
        free = (layer for layer in layers if all(are_disjoint(piece[0], box) for box, _ in layer))
        if (layer := next(free, None)) is None:
            layers.append([piece])
        else:
            layer.append(piece)
    return layers


def _padded(layer: Sequence[Piece], shape: Shape) -> Product:
    b, dtype = layer[0][1].b, layer[0][1].dtype
    array = b.full(0, shape, dtype)
    for box, value in _joined(b, {box: term.dense(shape_of(box)) for box, term in layer}).items():
        array = b.update(array, box, value)
    return Product.of(b, array)


def _joined(b: Builder, values: dict[Box, int]) -> dict[Box, int]:
    """Boxes that lie in a row as one. A concatenation finds an element's piece by bisection, and updates do not."""
    first, dtype = next(iter(values)), b.dtype(next(iter(values.values())))
    axes = {axis for box in values for axis, positions in enumerate(box) if positions != first[axis]}
    if len(axes) != 1:
        return values
    (axis,) = axes
    if any(len(box[axis]) > 1 and box[axis].step != 1 for box in values):
        return values
    boxes = sorted(values, key=lambda box: box[axis].start)
    row, end = [], boxes[0][axis].start
    for box in boxes:
        if gap := range(end, box[axis].start):
            row.append(b.full(0, shape_of(replaced(box, axis, gap)), dtype))
        row.append(values[box])
        end = box[axis][-1] + 1
    return {replaced(first, axis, range(boxes[0][axis].start, end)): b.concatenate(row, axis)}
