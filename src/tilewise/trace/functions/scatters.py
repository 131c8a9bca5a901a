"""Writes at positions that are data: `x[index] = value`, `ufunc.at` and `put`.

Each is a scatter into the indexed axes, and then an ordinary write to all of them. Where an index repeats, the last
one wins: the scatter finds the latest term for each position, and a gather fetches it.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.graph.build import position_dtype
from tilewise.trace import layout
from tilewise.trace.functions import keys, making, views, writes
from tilewise.trace.functions.operands import WEAK, arrays, call_of, read_as, require_quiet_errors
from tilewise.trace.lazy import Lazy, LazyScalar
from tilewise.trace.registry import HANDLERS, UnsupportedError, implements
from tilewise.trace.storage import STALE, Write

_FEW = 8
"""A write is sparse if its terms and positions take no more than this fraction of its array, and of the budget."""

_REDUCERS: dict[np.ufunc, str] = {
    np.add: "sum",
    np.subtract: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
}


class _Terms:
    """The elements of a write in a row: `values[i]` goes to `view[indices][i]`."""

    def __init__(self, found: keys.Advanced, value: Lazy) -> None:
        self.view, self.call = found.view, found.view._call
        self.count, self.indexed = math.prod(found.index_shape), found.view.shape[: len(found.indices)]
        self.rest = found.view.shape[len(found.indices) :]
        self.indices = [views.ravel(views.broadcast(index, found.index_shape)) for index in found.indices]
        cast = self._new(read_as(self.call, value, self.view.dtype), value.shape, self.view.dtype)
        inverse = [found.axes.index(axis) for axis in range(len(found.axes))]
        spread = views.transpose(views.broadcast(cast, found.shape), inverse)
        self.alike = not any(spread.strides[: len(found.index_shape)])
        """Every position gets the same value."""
        self.values = views.reshape(spread, (self.count, *self.rest))

    def _new(self, value: int, shape: layout.Shape, dtype: Any) -> Lazy:
        return self.call.new(value, shape, dtype, layout.c_order(len(shape)))

    def scatter(self, reducer: str, terms: Lazy) -> Any:
        """With the indexed axes of the view, and then the later ones of `terms`."""
        flat: Any = self.indices[0]
        for index, extent in zip(self.indices[1:], self.indexed[1:], strict=True):
            flat = flat * extent + index
        positions = views.broadcast(flat[(..., *[None] * (terms.ndim - 1))], terms.shape)
        operands, shape = tuple(map(self.call.read, (positions, terms))), (math.prod(self.indexed), *terms.shape[1:])
        bins = self.call.record("scatter", operands, (("reducer", reducer),), shape, terms.dtype)
        return views.reshape(self._new(bins, shape, terms.dtype), self.indexed + terms.shape[1:])

    def last(self) -> Any:
        """The number of the last term for each position, which is negative where there is none."""
        numbers = making.arange(self.call, self.count)
        return self.scatter("max", numbers.astype(position_dtype(self.count), copy=False))

    def take(self, numbers: Any) -> Lazy:
        shape, dtype = self.view.shape, self.view.dtype
        operands = self.call.read(self.values), self.call.read(numbers.astype(making.INDEX))
        return self._new(self.call.record("gather", operands, (), shape, dtype), shape, dtype)

    def store(self, contents: Lazy, ufunc: np.ufunc | None) -> None:
        """A few terms are also noted as they are, so that they can go into memory without a pass over the rest."""
        call, storage = self.call, self.view._storage
        staged_bytes = self.values.nbytes + sum(index.nbytes for index in self.indices)
        if _FEW * staged_bytes > min(storage.nbytes, call.options.memory):
            writes.overwrite(self.view, contents)
            return
        value, *positions = (call.read(call.copy(each, "C")) for each in (self.values, *self.indices))
        sparse = Write((), value, STALE, tuple(positions), ufunc)
        writes.overwrite(self.view, contents, sparse, self.values.size / self.view.size)


@implements(writes.ADVANCED)
def assign(x: Lazy, key: Any, value: Any) -> Any:
    if not keys.is_advanced(key):
        return NotImplemented
    writes.check_overwritable(x, "assignment destination")
    if type(key) is LazyScalar and key.dtype.kind in "iu" and x.ndim == 1 and np.ndim(value):
        raise UnsupportedError("where it puts a sequence in one element")
    found = keys.normalise(x, key)
    source = writes.converted(x, value, found.shape)
    if 0 not in found.shape:
        terms = _Terms(found, source)
        last = terms.last()
        new = terms.values[0] if terms.alike else terms.take(last)
        terms.store(np.where((last >= 0)[(..., *[None] * len(terms.rest))], new, found.view), None)  # type: ignore[arg-type]
    return None


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any, /) -> None:
    x = writes.lazy_target(call_of((a, b, *(indices if type(indices) is tuple else (indices,)))), a)
    require_quiet_errors()
    if not keys.is_advanced(indices):
        view = views.select(x, indices)[0]
        ufunc(view, arrays(x, b)[1], out=view, casting="unsafe")
        return
    value = arrays(x, b)[1]
    if not _combines_in_own_dtype(ufunc, x.dtype, value.dtype, b):
        raise UnsupportedError(f"for {value.dtype} into {x.dtype}")
    found = keys.normalise(x, indices)
    if not layout.broadcasts_to(value.shape, found.shape):
        raise ValueError("array is not broadcastable to correct shape")
    if 0 not in found.shape:
        terms, old = _Terms(found, value), found.view
        total = terms.scatter(_REDUCERS[ufunc], terms.values)
        # Adding the zero of a position that has no terms would lose the sign of a zero there.
        untouched = ufunc is np.add and x.dtype.kind in "fc"
        terms.store(np.where(total == 0, old, old + total) if untouched else ufunc(old, total), ufunc)  # type: ignore[arg-type]


def _combines_in_own_dtype(ufunc: np.ufunc, dtype: Any, other: Any, value: Any) -> bool:
    """Whether the terms may be converted first, and reduced among themselves. NumPy converts after each one."""
    if (
        dtype.kind == "b"
        or dtype.char == "e"
        or not dtype.isnative
        or (dtype.kind == "c" and _REDUCERS[ufunc] != "sum")
    ):
        return False
    if np.can_cast(other, dtype) or (other.kind == dtype.kind and dtype.kind in "fc"):
        return True
    if dtype.kind in "iu" and np.result_type(dtype, other).kind in "iu" and _REDUCERS[ufunc] in ("sum", "prod"):
        return True  # It wraps the same either way.
    fits = type(value) in WEAK and np.result_type(dtype, value) == dtype
    return fits and abs(value) < 2**7 and (dtype.kind != "u" or value >= 0)


@implements(np.put, "put")
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    x = writes.lazy_target(call_of((a, ind, v)), a, "put: output array")
    index = views.ravel(arrays(x, ind)[1])
    if mode != "raise" or index.dtype.kind not in "iu" or not x.flags.c_contiguous or not np.size(v):
        raise UnsupportedError("with these arguments")
    assign(views.reshape(x, -1), index, writes.repeated(x, v, index.shape))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    x = writes.lazy_target(call_of((arr, indices, values)), arr, "assignment destination")
    index = arrays(x, indices)[1]
    if axis is None or index.dtype.kind not in "iu" or index.ndim != x.ndim:
        raise UnsupportedError("with these arguments")
    axis = normalize_axis_index(axis, x.ndim)
    grid = np.indices(x.shape[:axis] + (1,) + x.shape[axis + 1 :], sparse=True)
    assign(x, (*grid[:axis], index, *grid[axis + 1 :]), values)


HANDLERS.update({(ufunc, "at"): functools.partial(at, ufunc) for ufunc in _REDUCERS})
