"""`sort` and `argsort`. They are only recorded here: `sorts` decides later whether they compile."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.trace import layout
from tilewise.trace.functions import tiled, views, writes
from tilewise.trace.functions.operands import array
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import UnsupportedError, implements


def _record(name: str, called: str, a: Any, axis: Any, kind: Any, order: Any, stable: Any) -> Any:
    """`called` is the operation as the user wrote it."""
    x = array(a)
    if x.dtype.kind == "c":
        return tiled.along_axis(getattr(np, name), x, axis, name == "sort", kind=kind, order=order, stable=stable)
    if not x.ndim or not x.size:
        raise UnsupportedError("for a scalar or an empty array")
    np.sort(np.empty(0, x.dtype), kind=kind, order=order, stable=stable)
    if axis is None:
        x, axis = views.ravel(x), 0
    call = x._call
    if name == "sort":
        dtype, axes = x.dtype, layout.order_of(x)
    else:
        dtype, axes = np.dtype(np.intp), layout.c_order(x.ndim)
    attributes = (
        ("axis", normalize_axis_index(operator.index(axis), x.ndim)),
        ("kind", "stable" if stable else kind),
        ("order", axes),
        ("called", called),
    )
    value = call.record(name, (call.read(x),), attributes, x.shape, dtype)
    call.evaluator.has_sorts = True
    call.foresee_break(f"{called} is not compiled")
    return call.new(value, x.shape, dtype, axes)


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Any:
    return _record("sort", "np.sort", a, axis, kind, order, stable)


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Any:
    return _record("argsort", "np.argsort", a, axis, kind, order, stable)


@implements("argsort")
def argsort_method(x: Lazy, /, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Any:
    return _record("argsort", "ndarray.argsort", x, axis, kind, order, stable)


@implements("sort")
def sort_method(x: Lazy, /, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> None:
    writes.check_overwritable(x, "sort array")
    if x._storage.memory is not None:
        raise UnsupportedError("where it can work in place")
    writes.overwrite(x, _record("sort", "ndarray.sort", x, operator.index(axis), kind, order, stable))
