"""Bring an advanced index, one with arrays, lists or masks, into the one form that reads and writes share.

NumPy's `IndexError`s are raised here, or by `ranges` for positions that have yet to be computed.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from tilewise.trace import kinds, layout, ranges
from tilewise.trace.functions import views
from tilewise.trace.functions.making import held
from tilewise.trace.functions.operands import arrays
from tilewise.trace.layout import Order, Shape
from tilewise.trace.lazy import Lazy
from tilewise.trace.limits import Limits
from tilewise.trace.registry import UnsupportedError


class Advanced(NamedTuple):
    """`x[key]` is `view[indices]`, with the axes of `index_shape` moved from the front to `place`."""

    view: Lazy
    """A view of `x` whose first axes are those that are indexed, one for each of `indices`."""
    indices: tuple[Lazy, ...]
    """intp, not negative, and checked. They broadcast to `index_shape`."""
    index_shape: Shape
    place: int

    @property
    def axes(self) -> Order:
        """The transpose that turns `view[indices]` into `x[key]`."""
        count, rest = len(self.index_shape), self.view.ndim - len(self.indices)
        return (*range(count, count + self.place), *range(count), *range(count + self.place, count + rest))

    @property
    def shape(self) -> Shape:
        """That of `x[key]`."""
        extents = self.index_shape + self.view.shape[len(self.indices) :]
        return tuple(extents[axis] for axis in self.axes)


def is_advanced(key: Any) -> bool:
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) is not slice and type(item) is not int and _is_array(item):
            return True
    return False


def _is_array(item: Any) -> bool:
    return isinstance(item, Lazy | np.ndarray | list | tuple | range | bool | np.bool_)


def normalise(x: Lazy, key: Any) -> Advanced:
    """For a key that `is_advanced`. A mask that has yet to be computed is a break, since a shape depends on it."""
    items = [_as_array(x, item) if _is_array(item) else item for item in (key if isinstance(key, tuple) else (key,))]
    named = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    if named > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {named} were indexed")

    basic: list[Any] = []
    indexed: list[tuple[int, Lazy, int | None]] = []  # An axis of the view, its index, and the axis of `x` to check.
    starts: dict[int, int] = {}  # For each advanced item, integers included, how many axes the view has before it.
    axis = made = 0
    for number, item in enumerate(items):
        if isinstance(item, Lazy):
            starts[number] = made
            found = _nonzero(x, item, axis) if _is_mask(item) else [item]
            indexed += [(made + i, index, None if _is_mask(item) else axis) for i, index in enumerate(found)]
            used = item.ndim if _is_mask(item) else 1
            basic += [slice(None)] * used or [None]
            axis, made = axis + used, made + len(found)
            continue
        basic.append(item)
        if item is None:
            made += 1
        elif item is Ellipsis or type(item) is slice:
            count = x.ndim - named if item is Ellipsis else 1
            axis, made = axis + count, made + count
        else:
            starts[number], axis = made, axis + 1
    view = views.select(x, tuple(basic))[0]

    try:
        shape = layout.broadcast(*(index.shape for _, index, _ in indexed))
    except ValueError:
        shapes = " ".join(layout.spell(index.shape) for _, index, _ in indexed)
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes} "
        ) from None
    indices = [
        index if axis is None or (0 in shape and index.ndim) else positions(index, x.shape[axis], axis)
        for _, index, axis in indexed
    ]
    first = [axis for axis, _, _ in indexed]
    view = views.transpose(view, first + [axis for axis in range(view.ndim) if axis not in first])
    adjacent = max(starts) - min(starts) + 1 == len(starts)
    return Advanced(view, tuple(map(_as_intp, indices)), shape, starts[min(starts)] if adjacent else 0)


def positions(index: Lazy, extent: int, axis: int) -> Lazy:
    """Integers as positions along an axis: intp, checked, and counted from the start."""
    if index.dtype.char in "LQ":
        index = _as_intp(index)  # NumPy lets the largest wrap around.
    if not extent and index.size and not isinstance(index._storage.memory, np.ndarray):
        raise UnsupportedError("for an empty axis")
    message = f"index {{}} is out of bounds for axis {axis} with size {extent}"
    index, (low, _) = ranges.checked(index, Limits(-extent, extent - 1, "IndexError", message))
    found: Any = _as_intp(index)
    return _as_intp(np.where(found < 0, found + extent, found) if low < 0 else found)


def _as_intp(index: Any) -> Lazy:
    return index if index.dtype == np.intp else index.astype(np.intp)  # type: ignore[no-any-return]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Lazy) and item.dtype.kind == "b"


def _as_array(x: Lazy, item: Any) -> Lazy:
    if isinstance(item, Lazy) or kinds.has_own_semantics(item):
        index = arrays(x, item)[1]
    elif isinstance(item, np.ndarray):
        index = x._call.adopt(item, volatile=True)
    elif isinstance(item, list | tuple) and any(isinstance(each, Lazy) for each in item):
        index = np.stack(item)  # type: ignore[assignment]
    else:
        converted = np.array(item)
        if converted.size and converted.dtype.kind not in "biu":
            raise UnsupportedError("with such a list")
        index = held(x._call, converted if converted.size else converted.astype(np.intp))
    if index.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return index


def _nonzero(x: Lazy, mask: Lazy, axis: int) -> list[Lazy]:
    for offset, (extent, wanted) in enumerate(zip(mask.shape, x.shape[axis:], strict=False)):
        if extent not in (wanted, 0):
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis + offset}; "
                f"size of axis is {wanted} but size of corresponding boolean axis is {extent}"
            )
    call, nonzero = x._call, operator.methodcaller("nonzero")
    if isinstance(mask._storage.memory, np.ndarray):
        found = nonzero(np.atleast_1d(call.view_of(mask)))
    else:
        found = call.look_at(views.atleast_1d(mask), nonzero, "indexing with a mask")
    return [held(call, np.ascontiguousarray(index)) for index in found]
