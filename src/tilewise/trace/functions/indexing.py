"""Reads at positions that are data: advanced indexing and its kin."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.trace import layout, ranges
from tilewise.trace.functions import keys, making, views
from tilewise.trace.functions.operands import arrays, call_of, compiled, integers
from tilewise.trace.functions.writes import deliver
from tilewise.trace.layout import Order
from tilewise.trace.lazy import Lazy, LazyScalar
from tilewise.trace.limits import Limits
from tilewise.trace.registry import UnsupportedError, implements


@implements(operator.getitem)
def getitem(x: Lazy, key: Any) -> Any:
    if not keys.is_advanced(key):
        return views.getitem(x, key)
    items = key if isinstance(key, tuple) else (key,)
    # NumPy takes a scalar for an integer. So unless the key names one element, its result has to be a view.
    basic = tuple(0 if type(item) is LazyScalar and item.dtype.kind in "iu" else item for item in items)
    if not keys.is_advanced(basic) and (len(items) != x.ndim or not all(type(item) is int for item in basic)):
        return views.getitem(x, key)
    compiled(x.dtype)
    if x._storage.memory is not None and not x._call.options.strict and any(map(_is_mask, items)):
        # Each count of elements would be another program, and nothing is saved by it.
        raise UnsupportedError("with a mask")
    found = keys.normalise(x, key)
    result = gather(found, _order(found))
    return result if result.ndim or any(item is Ellipsis for item in items) else views.getitem(result, ())


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _order(found: keys.Advanced) -> Order:
    """NumPy puts the indices' axes outermost. It keeps the order of the rest, or theirs if there is no rest."""
    count, view = len(found.indices), found.view
    outer = layout.elementwise(*[(index.shape, index.strides) for index in found.indices])[1]
    outer = outer if math.prod(view.shape[count:]) == 1 else layout.c_order(len(outer))
    inner = sorted(range(view.ndim - count), key=lambda axis: -abs(view.strides[count + axis]))
    return tuple(map(found.axes.index, (*outer, *(len(outer) + axis for axis in inner))))


def gather(found: keys.Advanced, order: Order | None = None) -> Any:
    view, call, dtype = found.view, found.view._call, found.view.dtype
    order = layout.c_order(len(found.shape)) if order is None else order
    if 0 in found.shape:
        return making.filled(call, found.shape, 0, dtype, order)
    indices = [x if x.shape == found.index_shape else views.broadcast(x, found.index_shape) for x in found.indices]
    shape = found.index_shape + view.shape[len(indices) :]
    value = call.record("gather", (call.read(view), *map(call.read, indices)), (), shape, dtype)
    if found.place:
        value = call.record("transpose", (value,), (("axes", found.axes),), found.shape, dtype)
    return call.new_copy(value, found.shape, dtype, order)


def _integers(x: Lazy, values: Any, casting: Any) -> Any:
    """An array must cast to intp by the rule `casting`. A list is converted as by `int`."""
    if not isinstance(values, Lazy | np.ndarray):
        return making.held(x._call, np.array(values, np.intp))
    np.empty(0, values.dtype).astype(np.intp, casting=casting)
    index: Any = arrays(x, values)[1]
    return index.astype(np.intp) if index.dtype.kind == "b" else index


def _by_mode(index: Any, extent: int, mode: Any) -> Any:
    if mode not in ("wrap", "clip") or not extent:
        raise UnsupportedError(f"with mode={mode!r}")
    index = index.astype(np.intp, copy=False)
    return index % extent if mode == "wrap" else np.clip(index, 0, extent - 1)


@implements(np.take, "take")
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    x = arrays(a, *([indices] if isinstance(indices, Lazy) else []))[0]
    x = views.ravel(x) if axis is None else views.atleast_1d(x)
    axis = normalize_axis_index(axis or 0, x.ndim)
    index = _integers(x, indices, "same_kind")
    if index.size and mode != "raise":
        index = _by_mode(index, x.shape[axis], mode)
    elif all(x.shape[:axis]):
        index = keys.positions(index, x.shape[axis], axis)
    result = gather(keys.Advanced(views.moveaxis(x, axis, 0), (index,), index.shape, axis))
    return deliver(result if result.ndim else views.getitem(result, ()), out)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x, index = arrays(arr, indices)
    if axis is None:
        x, axis = views.ravel(x), 0
    axis = normalize_axis_index(axis, x.ndim)
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return x[tuple(index if k == axis else making.positions_along(x._call, x.shape, k) for k in range(x.ndim))]


@implements(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    index: Any
    index, *options = arrays(a, *choices)
    dtype = compiled(np.result_type(*choices))
    index = _integers(index, index, "safe")
    if mode == "raise":
        index = ranges.checked(index, Limits(0, len(options) - 1, "ValueError", "invalid entry in choice array"))[0]
    else:
        index = _by_mode(index, len(options), mode)
    result: Any = options[-1].astype(dtype)
    for number, option in enumerate(options[:-1] or options):
        result = np.where(index == number, option.astype(dtype), result)
    return deliver(making.arranged(result) if result.ndim else result[()], out)


@implements("choose")
def choose_method(x: Lazy, /, *choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    """Unlike the function, it also takes the choices one by one."""
    if not choices:
        raise UnsupportedError("with these arguments")
    return choose(x, choices[0] if len(choices) == 1 else choices, out, mode)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    condition = making.known(condition)
    if isinstance(condition, Lazy) or not isinstance(a, Lazy) or np.ndim(condition) != 1:
        raise UnsupportedError("with a condition that has yet to be computed")
    return take(a, making.held(a._call, np.flatnonzero(condition)), axis, out)


@implements("compress")
def compress_method(x: Lazy, /, condition: Any, axis: Any = None, out: Any = None) -> Any:
    return compress(condition, x, axis, out)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    obj = making.known(obj)
    if isinstance(obj, Lazy) or not isinstance(arr, Lazy):
        raise UnsupportedError("at positions that have yet to be computed")
    x, axis = (views.ravel(arr), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))
    kept = making.held(x._call, np.delete(np.arange(x.shape[axis]), obj))
    if isinstance(obj, slice) or (np.size(obj) == 1 and np.asarray(obj).dtype.kind in "iu"):
        return making.arranged(take(x, kept, axis), making.c_or_fortran(x))
    return making.along(x, axis, kept)


@implements(np.ix_)
def open_mesh(*args: Any) -> tuple[Any, ...]:
    call, mesh = call_of(args), []
    for axis, values in enumerate(args):
        if not isinstance(values, Lazy):
            values = np.ix_(values)[0]
        elif values.ndim != 1:
            raise ValueError("Cross index must be 1 dimensional")
        elif values.dtype.kind == "b":
            if isinstance(mask := making.known(values), Lazy):
                raise UnsupportedError("with a mask that has yet to be computed")
            values = making.held(call, np.flatnonzero(mask))
        mesh.append(values.reshape([values.size if other == axis else 1 for other in range(len(args))]))
    return tuple(mesh)


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Any, ...]:
    extents, step = integers(making.known(shape)), {"C": 1, "F": -1}.get(order)
    if not isinstance(indices, Lazy) or indices.dtype.kind not in "iu" or not step or min(extents, default=0) < 1:
        raise UnsupportedError("with these arguments")
    size = math.prod(extents)
    limits = Limits(0, size - 1, "ValueError", f"index {{}} is out of bounds for array with size {size}")
    flat = making.arranged(ranges.checked(indices, limits)[0].astype(np.intp))
    units = layout.dense(extents, layout.c_order(len(extents))[::step], 1)
    return tuple(flat // unit % extent for unit, extent in zip(units, extents, strict=True))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Any:
    extents, step, indices = integers(making.known(dims)), {"C": 1, "F": -1}.get(order), arrays(*multi_index)
    if len(indices) != len(extents) or any(x.dtype.kind not in "iu" for x in indices) or not step or min(extents) < 1:
        raise UnsupportedError("with these arguments")
    flat: Any = 0
    for index, extent in list(zip(indices, extents, strict=True))[::step]:
        limits = Limits(0, extent - 1, "ValueError", "invalid entry in coordinates array")
        index = ranges.checked(index, limits)[0] if mode == "raise" else _by_mode(index, extent, mode)
        flat = flat * extent + index.astype(np.intp)
    return making.scalar_if_0d(making.arranged(flat))
