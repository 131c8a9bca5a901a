"""NumPy's rules for shapes, strides and memory order, on arrays that need not exist.

An order lists an array's axes from the outermost in memory to the innermost. Strides are in bytes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tilewise.graph.view import dense_strides

Shape = tuple[int, ...]
Strides = tuple[int, ...]
Order = tuple[int, ...]
Layout = tuple[Shape, Strides]

_memoized = functools.lru_cache(maxsize=4096)

dense = _memoized(dense_strides)


def spell(shape: Sequence[int]) -> str:
    """A shape as NumPy's errors write it."""
    return str(tuple(shape)).replace(" ", "")


def broadcast(*shapes: Shape) -> Shape:
    """Unlike `np.broadcast_shapes`, this takes more elements than an address can count."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise ValueError(
                    f"operands could not be broadcast together with shapes {' '.join(map(spell, shapes))} "
                )
    return tuple(result)


@_memoized
def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent in (1, wanted) for extent, wanted in pairs)


def broadcast_strides(shape: Shape, strides: Strides, rank: int) -> Strides:
    return (0,) * (rank - len(shape)) + tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))


def is_contiguous(shape: Shape, strides: Strides, itemsize: int, fortran: bool = False) -> bool:
    if 0 in shape:
        return True
    axes = list(zip(shape, strides, strict=True))
    for extent, stride in axes if fortran else reversed(axes):
        if extent > 1 and stride != itemsize:
            return False
        itemsize *= extent
    return True


@_memoized
def c_order(rank: int) -> Order:
    return tuple(range(rank))


@_memoized
def copy_order(shape: Shape, strides: Strides, itemsize: int, letter: str) -> Order:
    """The order of a copy that was asked for with `order=letter`."""
    forward = c_order(len(shape))
    if letter == "C" or (letter != "F" and is_contiguous(shape, strides, itemsize)):
        return forward
    if letter == "F" or is_contiguous(shape, strides, itemsize, fortran=True):
        return forward[::-1]
    return forward if letter == "A" else tuple(sorted(forward, key=lambda axis: -abs(strides[axis])))


def order_of(array: Any) -> Order:
    """That of `np.empty_like(array)`, for a NumPy array, a lazy one or a spec."""
    return copy_order(array.shape, array.strides, array.dtype.itemsize, "K")


@_memoized
def elementwise(*operands: Layout) -> tuple[Shape, Order]:
    """The shape and order of a ufunc's result.

    This is the insertion sort of NumPy's iterator: an axis moves inward only if every operand that steps along both
    axes agrees, so C order wins a conflict.
    """
    shape = broadcast(*(shape for shape, _ in operands))
    steps = [broadcast_strides(*operand, len(shape)) for operand in operands]
    inward: list[int] = []
    for axis in reversed(range(len(shape))):
        place = len(inward)
        for position, other in reversed(list(enumerate(inward))):
            votes = [abs(step[other]) > abs(step[axis]) for step in steps if step[axis] and step[other]]
            if not all(votes):
                break
            if votes:
                place = position
        inward.insert(place, axis)
    return shape, tuple(reversed(inward))


@_memoized
def reduction(shape: Shape, strides: Strides, axes: tuple[int, ...], keepdims: bool) -> tuple[Shape, Order]:
    """The shape and order of a reduction's result."""
    order = elementwise((shape, strides))[1]
    if keepdims:
        return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape)), order
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    return tuple(shape[axis] for axis in kept), tuple(kept.index(axis) for axis in order if axis in kept)


@_memoized
def reshaped(shape: Shape, strides: Strides, itemsize: int, new: Shape) -> Strides | None:
    """The strides of a view with the shape `new`, in C order. None if NumPy would have to copy."""
    if is_contiguous(shape, strides, itemsize):
        return dense(new, None, itemsize)
    runs: list[tuple[int, int]] = []  # Neighbouring axes that step as one: their elements and innermost stride.
    for extent, stride in zip(shape, strides, strict=True):
        if extent > 1:
            runs.append((runs.pop()[0] * extent if runs and runs[-1][1] == stride * extent else extent, stride))
    result = []
    left, stride = 1, itemsize
    for extent in reversed(new):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))


@_memoized
def complete_shape(wanted: Shape, size: int) -> Shape:
    """The argument of `reshape`, with its unknown extent filled in."""
    unknown = sum(extent < 0 for extent in wanted)
    if unknown > 1:
        raise ValueError("can only specify one unknown dimension")
    known = math.prod(extent for extent in wanted if extent >= 0)
    if (not known or size % known) if unknown else known != size:
        raise ValueError(f"cannot reshape array of size {size} into shape {spell(wanted)}")
    return tuple(size // known if extent < 0 else extent for extent in wanted)
