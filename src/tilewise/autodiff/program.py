"""Programs as flat steps, and a builder that adds to one.

A value is the position of the step that makes it. Steps are the tape's primitives, and `INPUT`. A program holds no
contents and no lines, so it is equal for all calls that can share a backward pass.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilewise.trace.layout import Shape
from tilewise.trace.recorder import Attributes
from tilewise.trace.segment import Step
from tilewise.trace.spec import DType

Program = tuple[Step, ...]

INPUT = "input"
POSITION = np.dtype(np.int64)

UNIT = -1
"""The label of an axis of extent 1, which nothing varies along."""

Labels = tuple[int, ...]
Box = tuple[range, ...]


class Builder:
    """A program that grows. A step that it has already added is not added again."""

    def __init__(self, forward: Program) -> None:
        self.steps = list(forward)
        self.origin = 0
        """The forward step that is being differentiated."""
        self.origins = list(range(len(forward)))
        self.shortcuts: dict[int, Any] = {}
        """See `products.Shortcut`."""
        self._known: dict[Step, int] = {}

    def shape(self, value: int) -> Shape:
        return self.steps[value][3]

    def dtype(self, value: int) -> DType:
        return self.steps[value][4]

    def depend_on(self, values: Iterable[int], earlier: int) -> bool:
        stack, seen = list(values), set[int]()
        while stack and earlier not in seen:
            if (value := stack.pop()) >= earlier and value not in seen:
                seen.add(value)
                stack += self.steps[value][1]
        return earlier in seen

    def add(self, name: str, operands: Sequence[int], shape: Sequence[int], dtype: DType, **attributes: Any) -> int:
        named: Attributes = tuple(attributes.items())
        step = name, tuple(operands), named, tuple(shape), dtype
        if name == INPUT or step not in self._known:
            self._known[step] = len(self.steps)
            self.steps.append(step)
            self.origins.append(self.origin)
        return self._known[step]

    def constant(self, number: complex, dtype: DType) -> int:
        with np.errstate(over="ignore"):
            return self.add("constant", (), (), dtype, value=dtype.type(number))

    def full(self, number: complex, shape: Sequence[int], dtype: DType) -> int:
        return self.broadcast(self.constant(number, dtype), shape)

    def iota(self, extent: int) -> int:
        return self.add("iota", [self.constant(0, POSITION)], (extent,), POSITION, start=0, step=1)

    def reshape(self, value: int, shape: Sequence[int]) -> int:
        return value if self.shape(value) == tuple(shape) else self.add("reshape", [value], shape, self.dtype(value))

    def broadcast(self, value: int, shape: Sequence[int]) -> int:
        return value if self.shape(value) == tuple(shape) else self.add("broadcast", [value], shape, self.dtype(value))

    def transpose(self, value: int, axes: Sequence[int]) -> int:
        if list(axes) == sorted(axes):
            return value
        shape = [self.shape(value)[axis] for axis in axes]
        return self.add("transpose", [value], shape, self.dtype(value), axes=tuple(axes))

    def window(self, value: int, box: Box) -> int:
        """The elements at a box, read from before any updates elsewhere."""
        while self.steps[value][0] == "update" and are_disjoint(dict(self.steps[value][2])["box"], box):
            value = self.steps[value][1][0]
        if box == whole(self.shape(value)):
            return value
        return self.add("slice", [value], shape_of(box), self.dtype(value), key=box)

    def along(self, value: int, axis: int, positions: range) -> int:
        return self.window(value, replaced(whole(self.shape(value)), axis, positions))

    def update(self, old: int, box: Box, new: int) -> int:
        if box == whole(self.shape(old)):
            return new
        return self.add("update", [old, new], self.shape(old), self.dtype(old), box=box)

    def concatenate(self, values: Sequence[int], axis: int) -> int:
        shape = list(self.shape(values[0]))
        shape[axis] = sum(self.shape(value)[axis] for value in values)
        return self.add("concatenate", values, shape, self.dtype(values[0]), axis=axis)

    def relabelling(self, value: int) -> Labels | None:
        """For a step that only renames or repeats its operand's axes: the result's axis for each of those."""
        name, operands, attributes, shape, _ = self.steps[value]
        if name not in _RELABELLING:
            return None
        before = self.shape(operands[0])
        if name == "transpose":
            return labelled(before, [dict(attributes)["axes"].index(axis) for axis in range(len(before))])
        if name == "broadcast":
            return labelled(before, range(len(shape) - len(before), len(shape)))
        if name == "slice" and sliced_box(dict(attributes)["key"]) != whole(before):
            return None
        return matching_axes(before, shape)


_RELABELLING = frozenset({"transpose", "broadcast", "reshape", "slice", "copy", "positive", "within"})


def labelled(shape: Shape, names: Sequence[int] | None = None) -> Labels:
    """The names of some axes, which by default are their positions, with `UNIT` for those of extent 1."""
    return tuple(UNIT if n == 1 else name for n, name in zip(shape, names or range(len(shape)), strict=True))


def matching_axes(first: Shape, second: Shape) -> Labels | None:
    """The axis of `second` for each of `first`, if the shapes differ only in axes of extent 1."""
    if [n for n in first if n != 1] != [n for n in second if n != 1]:
        return None
    long = (axis for axis, n in enumerate(second) if n != 1)
    return tuple(UNIT if n == 1 else next(long) for n in first)


def surviving_axes(first: Shape, second: Shape) -> Labels:
    """For each axis of `first`, the axis of its reshape `second` that has the same positions, or else `UNIT`."""
    axes = {(math.prod(second[:axis]), n): axis for axis, n in enumerate(second) if n != 1}
    return tuple(axes.get((math.prod(first[:axis]), n), UNIT) for axis, n in enumerate(first))


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def replaced(box: Box, axis: int, positions: range) -> Box:
    return (*box[:axis], positions, *box[axis + 1 :])


def sliced_box(key: Sequence[int | range | None]) -> Box:
    return tuple(item if isinstance(item, range) else range(item, item + 1) for item in key if item is not None)


def are_disjoint(first: Box, second: Box) -> bool:
    """It may miss that boxes with different steps interleave."""
    for a, b in zip(first, second, strict=True):
        if not a or not b or max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1]):
            return True
        if abs(a.step) == abs(b.step) and (a.start - b.start) % a.step:
            return True
    return False


def relative(inner: Box, outer: Box) -> Box | None:
    """Where one box lies among the elements of another, if all of it does."""
    found = []
    for a, b in zip(inner, outer, strict=True):
        if not all(position in b for position in (*a[:2], a[-1])):
            return None
        start, step = b.index(a[0]), a.step // b.step if len(a) > 1 else 1
        found.append(range(start, start + step * len(a), step))
    return tuple(found)
