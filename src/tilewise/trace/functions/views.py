"""Functions that return a view: each adds a step to the access map, and gives it NumPy's strides."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tilewise.trace import layout
from tilewise.trace.functions import records
from tilewise.trace.functions.operands import array, arrays, compiled, integers, order_letter
from tilewise.trace.layout import Shape, Strides
from tilewise.trace.lazy import Lazy, LazyArray, LazyScalar
from tilewise.trace.recorder import Attributes
from tilewise.trace.registry import UnsupportedError, implements

_MAX_AXES = 64


def _view(x: Lazy, name: str, attributes: Attributes, shape: Shape, strides: Strides) -> Lazy:
    call = x._call
    if len(shape) > _MAX_AXES:
        raise UnsupportedError("with so many axes")
    if type(x) is LazyScalar:
        x = call.copy(x)
    view = type(x)(call, x._storage, (*x._access, (name, attributes, shape)), shape, strides, x._writeable)
    # Recording it now keeps a long chain of views linear. Of memory, `Call.read` may have a better way to read it.
    if x._seen == x._storage.version and x._storage.memory is None:
        view._id, view._seen = call.record(name, (x._id,), attributes, shape, view.dtype), x._seen
    return view


def alias(x: Lazy) -> Lazy:
    """Another object for the same elements."""
    if type(x) is LazyScalar:
        return x
    view = type(x)(x._call, x._storage, x._access, x._shape, x._strides, x._writeable)
    view._id, view._seen = x._id, x._seen
    return view


def select(x: Lazy, key: Any) -> tuple[Lazy, bool]:
    """The view that a basic index picks out, and whether the index names one element."""
    if isinstance(key, str):
        return records.field(x, key), False
    items = key if isinstance(key, tuple) else (key,)
    rank = len(x._shape)
    named = ellipses = 0
    for item in items:
        if item is Ellipsis:
            ellipses += 1
        elif item is not None:
            named += 1
            if type(item) is not slice and type(item) is not int and not _is_position(item, x):
                raise UnsupportedError("with an array, a list or a mask")
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if named > rank:
        raise IndexError(f"too many indices for array: array is {rank}-dimensional, but {named} were indexed")

    positions: list[int | range | None] = []
    shape: list[int] = []
    strides: list[int] = []
    axis = 0
    for item in items if ellipses else (*items, ...):
        if item is None:
            positions.append(None)
            shape.append(1)
            strides.append(0)
        elif item is Ellipsis:
            start, axis = axis, axis + rank - named
            positions += map(range, x._shape[start:axis])
            shape += x._shape[start:axis]
            strides += x._strides[start:axis]
        elif type(item) is slice:
            chosen = range(x._shape[axis])[item] or range(0)
            positions.append(chosen if len(chosen) != 1 else range(chosen.start, chosen.start + 1))
            shape.append(len(chosen))
            strides.append(x._strides[axis] * chosen.step)
            axis += 1
        else:
            index, extent = operator.index(item), x._shape[axis]
            if not -extent <= index < extent:
                raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")
            positions.append(index % extent)
            axis += 1
    element = not shape and not ellipses
    if type(x) is LazyArray and len(positions) == rank and (tuple(shape), tuple(strides)) == (x._shape, x._strides):
        return alias(x), element
    return _view(x, "slice", (("key", tuple(positions)),), tuple(shape), tuple(strides)), element


@implements(slice)
def basic_view(x: Lazy, key: Any) -> Lazy:
    """For a key that `elements.is_view`."""
    return select(x, key)[0]


def _is_position(item: Any, x: Lazy) -> bool:
    if type(item) is LazyScalar:
        # Its value picks the code, which is worth a compilation only if it saves computing the whole of `x`.
        return item.dtype.kind in "iu" and x._storage.memory is None
    return hasattr(type(item), "__index__") and not isinstance(item, bool | np.bool_ | np.ndarray)


def getitem(x: Lazy, key: Any) -> Lazy:
    """For a basic index."""
    view, element = select(x, key)
    return x._call.copy(view, scalar=True) if element else view


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Lazy:
    x = array(a)
    rank = x.ndim
    order = layout.c_order(rank)[::-1] if axes is None else integers(axes)
    if len(order) != rank:
        raise ValueError("axes don't match array")
    order = tuple([normalize_axis_index(axis, rank) for axis in order])
    if len(set(order)) != rank:
        raise ValueError("repeated axis in transpose")
    if order == layout.c_order(rank):
        return alias(x)
    shape, strides = tuple([x._shape[axis] for axis in order]), tuple([x._strides[axis] for axis in order])
    return _view(x, "transpose", (("axes", order),), shape, strides)


@implements("transpose")
def transpose_method(x: Lazy, /, *axes: Any) -> Lazy:
    return transpose(x, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes, "swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Lazy:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim, "axis1"), normalize_axis_index(axis2, a.ndim, "axis2")
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Lazy:
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Lazy:
    sources = normalize_axis_tuple(source, a.ndim, "source")
    destinations = normalize_axis_tuple(destination, a.ndim, "destination")
    if len(sources) != len(destinations):
        raise ValueError("`source` and `destination` arguments must have the same number of elements")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[place] if place in moved else next(others) for place in range(a.ndim)])


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Lazy:
    axis, before = normalize_axis_index(axis, a.ndim), normalize_axis_index(start - (start < 0), a.ndim + 1, "start")
    return moveaxis(a, axis, before - (axis < before))


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Lazy:
    x = array(a)
    new = x._shape if shape is None else layout.complete_shape(integers(shape), x.size)
    if order != "C":
        letter = order_letter(order, "C")
        if letter == "K":
            raise ValueError("order 'K' is not permitted for reshaping")
        if letter == "F" or (letter == "A" and x.flags.fnc):
            return transpose(reshape(transpose(x), new[::-1], copy=copy))
    if new == x._shape and not copy:
        return alias(x)
    strides = layout.reshaped(x._shape, x._strides, x.itemsize, new)
    if strides is None and copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    if strides is None or copy:
        x, strides = x._call.copy(x, "C"), layout.dense(new, None, x.itemsize)
    return _view(x, "reshape", (), new, strides)


@implements("reshape")
def reshape_method(x: Lazy, first: Any, /, *rest: Any, order: Any = "C", copy: bool | None = None) -> Lazy:
    return reshape(x, (first, *rest) if rest else first, order, copy=copy)


@implements(np.ravel, "ravel")
def ravel(a: Any, order: Any = "C", *, _copy: bool = False) -> Lazy:
    x, letter = array(a), order_letter(order, "C")
    if letter == "K" and 0 in x.strides:
        raise UnsupportedError("in the order K of a broadcast array")
    x = transpose(x, layout.copy_order(x.shape, x.strides, x.itemsize, letter))
    return reshape(x, -1, copy=_copy or not x.flags.c_contiguous or None)


@implements("flatten")
def flatten(x: Lazy, /, order: Any = "C") -> Lazy:
    return ravel(x, order, _copy=True)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Lazy:
    added = integers(axis)
    added = normalize_axis_tuple(added, a.ndim + len(added))
    extents = iter(a.shape)
    return reshape(a, [1 if place in added else next(extents) for place in range(a.ndim + len(added))])


@implements(np.squeeze, "squeeze")
def squeeze(a: Any, axis: Any = None) -> Lazy:
    ones = {place for place, extent in enumerate(a.shape) if extent == 1}
    scalar_axis = not a.ndim and axis in (0, -1)
    dropped = ones if axis is None or scalar_axis else set(normalize_axis_tuple(axis, a.ndim))
    if dropped - ones:
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return select(a, (*(0 if place in dropped else slice(None) for place in range(a.ndim)), ...))[0] if dropped else a


@implements(np.atleast_1d)
def atleast_1d(x: Any, /) -> Lazy:
    return x if x.ndim else reshape(x, 1)


@implements(np.atleast_2d)
def atleast_2d(x: Any, /) -> Lazy:
    return x if x.ndim > 1 else getitem(atleast_1d(x), None)


def broadcast(x: Lazy, shape: Shape) -> Lazy:
    """For a shape that is known to fit."""
    view = _view(x, "broadcast", (), shape, layout.broadcast_strides(x._shape, x._strides, len(shape)))
    view._writeable = False
    return view


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Lazy:
    extents = integers(shape)
    if min(extents, default=0) < 0:
        raise ValueError("all elements of broadcast shape must be non-negative")
    if not layout.broadcasts_to(array.shape, extents):
        shapes = f"{layout.spell(array.shape)} and requested shape {layout.spell(extents)}"
        raise ValueError(f"operands could not be broadcast together with remapped shapes: {shapes}")
    return broadcast(array, extents)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Lazy, ...]:
    operands = arrays(*args)
    shape = layout.broadcast(*(x.shape for x in operands))
    return tuple(x if x.shape == shape and type(x) is LazyArray else broadcast(x, shape) for x in operands)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Lazy:
    flipped = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return getitem(m, tuple(slice(None, None, -1 if place in flipped else 1) for place in range(m.ndim)))


@implements(np.flipud)
def flipud(m: Any) -> Lazy:
    return flip(m, 0)


@implements(np.fliplr)
def fliplr(m: Any) -> Lazy:
    return flip(m, 1)


def tie(x: Lazy, axes: Sequence[int]) -> Lazy:
    """The view whose axis `axes[i]` runs along axis `i` of `x`. Axes that are tied together have one extent."""
    shape, strides = [0] * len(set(axes)), [0] * len(set(axes))
    for axis, extent, stride in zip(axes, x.shape, x.strides, strict=True):
        shape[axis] = extent
        strides[axis] += stride
    return _view(x, "diagonal", (("axes", tuple(axes)),), tuple(shape), tuple(strides))


@implements(np.diagonal, "diagonal")
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Lazy:
    if a.ndim < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    if normalize_axis_index(axis1, a.ndim, "axis1") == normalize_axis_index(axis2, a.ndim, "axis2"):
        raise ValueError("axis1 and axis2 cannot be the same")
    shift = operator.index(offset)
    x = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-shift, 0) :, max(shift, 0) :]
    extent = min(x.shape[-2:])
    view = tie(x[..., :extent, :extent], [*range(a.ndim - 1), a.ndim - 2])
    view._writeable = False
    return view


@implements(np.linalg.diagonal)
def linalg_diagonal(x: Any, /, *, offset: Any = 0) -> Lazy:
    return diagonal(x, offset, -2, -1)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Lazy:
    widths = integers(window_shape)
    axes = layout.c_order(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    # Without memory of its own, this gives NumPy's errors and shape.
    shape = np.lib.stride_tricks.sliding_window_view(np.broadcast_to(False, x.shape), widths, axis).shape
    view = _view(x, "window", (("axes", axes),), shape, x.strides + tuple(x.strides[each] for each in axes))
    view._writeable = False
    return view


@implements("view")
def view_method(x: Lazy, /) -> Lazy:
    return alias(x)


def part(x: Lazy, name: str) -> Lazy:
    """The "real" or "imag" view of a complex array."""
    compiled(x.dtype)
    view = _view(x, name, (), x._shape, x._strides)
    return x._call.copy(view, scalar=True) if type(x) is LazyScalar else view


@implements(np.real)
def real(val: Lazy) -> Lazy:
    return part(val, "real") if val.dtype.kind == "c" else val
