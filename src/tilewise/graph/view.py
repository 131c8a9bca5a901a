"""Views: an array as a shape and the formula of one element.

Transposes, slices, broadcasts and reshapes only compose index maps, so they add nothing to the graph. Arguments are
already checked and normalised: NumPy's errors are the front end's to raise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewise.graph import index as ix
from tilewise.graph.conditions import as_within, within
from tilewise.graph.index import Index
from tilewise.graph.nodes import Apply, Element, Literal, Map, Read, Shape, Value, indices
from tilewise.graph.substitution import reindex


@dataclass(frozen=True, slots=True)
class View:
    """`array[i] = element(i)`."""

    shape: Shape
    element: Element

    @classmethod
    def of(cls, value: Value, part: int = 0) -> View:
        return cls(value.shape, Read(value, ix.axes(value.shape), part))

    @classmethod
    def empty(cls, shape: Shape, dtype: str) -> View:
        """An array with no elements, which therefore depends on nothing."""
        return cls(shape, Literal(0, dtype))

    @property
    def dtype(self) -> str:
        return self.element.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reindex(self, shape: Sequence[int], index: Sequence[Index]) -> View:
        """The general view: `result[i] = self[index(i)]`, with `index` made from `index.axes(shape)`."""
        if 0 in shape:
            return View.empty(tuple(shape), self.dtype)
        return View(tuple(shape), reindex(self.element, tuple(index)))

    def transpose(self, order: Sequence[int]) -> View:
        shape = [self.shape[old] for old in order]
        new = ix.axes(shape)
        return self.reindex(shape, [new[order.index(old)] for old in range(len(shape))])

    def broadcast(self, shape: Sequence[int]) -> View:
        if tuple(shape) == self.shape:
            return self
        aligned = ix.axes(shape)[len(shape) - len(self.shape) :]
        return self.reindex(
            shape, [new if n > 1 else ix.constant(0) for new, n in zip(aligned, self.shape, strict=True)]
        )

    def slice(self, key: Sequence[int | range | None]) -> View:
        """Basic indexing: for each axis a position or a range of positions, with `None` for new axes between."""
        shape: list[int] = []
        index: list[Index] = []
        for item in key:
            if item is None:
                shape.append(1)
            elif isinstance(item, range):
                index.append(ix.axis(len(shape), len(item)) * item.step + item.start)
                shape.append(len(item))
            else:
                index.append(ix.constant(item))
        view = self.reindex(shape, index)
        return View(view.shape, _own_piece(view.element))

    def reshape(self, shape: Sequence[int]) -> View:
        """Reshape in C order."""
        if 0 in shape:
            return View.empty(tuple(shape), self.dtype)
        flat = ix.combine(zip(ix.axes(shape), dense_strides(shape), strict=True))
        return self.reindex(shape, [flat // s % n for s, n in zip(dense_strides(self.shape), self.shape, strict=True)])


def _own_piece(element: Element) -> Element:
    """A read that stays within one piece of a map that is made of pieces, as a read of that piece."""
    while isinstance(element, Read) and isinstance(element.source, Map):
        body = _decided(element.source.body, element.index)
        if body is element.source.body or isinstance(body, Apply):
            break
        piece = reindex(body, element.index)
        if ix.is_tangled(indices((piece,))):
            break
        element = piece
    return element


def _decided(body: Element, index: tuple[Index, ...]) -> Element:
    """What is left of a formula after its outermost tests of position, as far as an index always answers them alike."""
    while isinstance(body, Apply) and body.op == "where" and (test := as_within(body.args[0])):
        if not isinstance(inside := within(ix.substitute(test[0], index), test[1]), Literal):
            break
        body = body.args[1 if inside.value else 2]
    return body


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None, itemsize: int = 1) -> tuple[int, ...]:
    """The strides of a gapless array whose axes lie in `order`, outermost first. The default is C order."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)
