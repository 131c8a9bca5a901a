"""Views: an array as a shape and the formula of one element.

Transposes, slices, broadcasts and reshapes only compose index maps, so they add nothing to the graph. Arguments are
already checked and normalised: NumPy's errors are the front end's to raise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Element, Literal, Read, Shape, Value, reindex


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
        return self.reindex(shape, index)

    def reshape(self, shape: Sequence[int]) -> View:
        """Reshape in C order."""
        if 0 in shape:
            return View.empty(tuple(shape), self.dtype)
        flat = ix.combine(zip(ix.axes(shape), dense_strides(shape), strict=True))
        return self.reindex(shape, [flat // s % n for s, n in zip(dense_strides(self.shape), self.shape, strict=True)])


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None, itemsize: int = 1) -> tuple[int, ...]:
    """The strides of a gapless array whose axes lie in `order`, outermost first. The default is C order."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)
