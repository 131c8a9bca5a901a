"""Reductions, and the statistics and norms that are composed of them."""

import functools
import math
import operator
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.trace import layout
from tilewise.trace.functions import views
from tilewise.trace.functions.operands import array, compiled, read_as, require_quiet_errors
from tilewise.trace.functions.writes import deliver
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import HANDLERS, UnsupportedError, implements
from tilewise.trace.spec import DType

REDUCERS: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None:
        return layout.c_order(rank)
    if any(isinstance(each, bool) for each in (axis if isinstance(axis, tuple) else (axis,))):
        raise TypeError("an integer is required")
    if not isinstance(axis, tuple):
        return () if not rank and operator.index(axis) in (0, -1) else (normalize_axis_index(axis, rank),)
    axes = sorted(normalize_axis_index(each, rank) for each in axis)
    if len(set(axes)) != len(axes):
        raise ValueError("duplicate value in 'axis'")
    return tuple(axes)


def _count(x: Lazy, axis: Any) -> int:
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return math.prod(x.shape[normalize_axis_index(each, x.ndim)] for each in axes)


@functools.lru_cache(maxsize=1024)
def _result_dtype(ufunc: np.ufunc, dtype: DType, wanted: DType | None) -> DType:
    return compiled(ufunc.reduce(np.zeros(1, compiled(dtype)), dtype=wanted).dtype)


def reduce(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    x = array(a)
    call, axes = x._call, _axes(axis, x.ndim)
    result_dtype = _result_dtype(ufunc, x.dtype, None if dtype is None else np.dtype(dtype))
    if result_dtype.kind == "c" and ufunc is not np.add:
        raise UnsupportedError(f"for {result_dtype}")
    shape, order = layout.reduction(x.shape, x.strides, axes, bool(keepdims))
    if result_dtype.kind in "fc" and ufunc.identity is not None:
        require_quiet_errors()
    if all(x.shape[each] for each in axes):
        value = call.record(REDUCERS[ufunc], (read_as(call, x, result_dtype),), (("axes", axes),), shape, result_dtype)
    elif ufunc.identity is None:
        raise ValueError(f"zero-size array to reduction operation {ufunc.__name__} which has no identity")
    else:
        identities = call.record(
            "broadcast", (call.constant(result_dtype.type(ufunc.identity)),), (), shape, result_dtype
        )
        value = call.record("copy", (identities,), (("order", order),), shape, result_dtype)
    return deliver(call.new(value, shape, result_dtype, order, scalar=True), out)


def _reduce_method(ufunc: np.ufunc) -> None:
    @implements((ufunc, "reduce"))
    def handler(array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: Any = False) -> Any:
        return reduce(ufunc, array, axis, dtype, out and out[0], keepdims)


def _arithmetic(ufunc: np.ufunc, *functions: object) -> None:
    @implements(*functions)
    def handler(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False) -> Any:
        return reduce(ufunc, a, axis, dtype, out, keepdims)


def _extreme(ufunc: np.ufunc, *functions: object) -> None:
    @implements(*functions)
    def handler(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
        return reduce(ufunc, a, axis, None, out, keepdims)


def _position(name: str) -> None:
    @implements(getattr(np, name), name)
    def handler(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        x = array(a)
        if x.dtype.kind == "c":
            raise UnsupportedError(f"for {x.dtype}")
        call, dtype = x._call, np.dtype(np.intp)
        axes = _axes(axis if axis is None or isinstance(axis, bool) else operator.index(axis), x.ndim)
        if not all(x.shape[each] for each in axes):
            raise ValueError(f"attempt to get {name} of an empty sequence")
        shape, _ = layout.reduction(x.shape, x.strides, axes, bool(keepdims))
        value = call.record(name, (call.read(x),), (("axes", axes),), shape, dtype)
        return deliver(call.new(value, shape, dtype, layout.c_order(len(shape)), scalar=True), out)


for _ufunc in REDUCERS:
    _reduce_method(_ufunc)
_arithmetic(np.add, np.sum, "sum")
_arithmetic(np.multiply, np.prod, "prod")
_extreme(np.maximum, np.max, np.amax, "max")
_extreme(np.minimum, np.min, np.amin, "min")
_extreme(np.logical_or, np.any)
_extreme(np.logical_and, np.all)
_position("argmax")
_position("argmin")


@implements("any")
def any_method(x: Lazy, /, axis: Any = None, *, out: Any = None, keepdims: Any = False) -> Any:
    return HANDLERS[np.any](x, axis, out, keepdims)


@implements("all")
def all_method(x: Lazy, /, axis: Any = None, *, out: Any = None, keepdims: Any = False) -> Any:
    return HANDLERS[np.all](x, axis, out, keepdims)


def _divide(total: Any, count: float) -> Any:
    """NumPy divides in float64 and rounds back. For a count that the dtype holds, that is one plain division."""
    if total.dtype.kind == "f" and float(total.dtype.type(count)) == count:
        return total / total.dtype.type(count)
    return (total / np.float64(count)).astype(total.dtype)


def _squared_modulus(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def _statistics_dtype(x: Lazy, dtype: Any) -> Any:
    return np.float64 if dtype is None and x.dtype.kind in "biu" else dtype


@implements(np.mean, "mean")
def mean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    x = array(a)
    count = _count(x, axis)
    if dtype is None and x.dtype.char == "e":
        return deliver(mean(x, axis, np.float32, None, keepdims).astype(np.float16), out)
    result = _divide(reduce(np.add, x, axis, _statistics_dtype(x, dtype), None, keepdims), count)
    if not count:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=1)
    return deliver(result, out)


@implements(np.var, "var")
def var(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: Any = False) -> Any:
    x = array(a)
    freedom = max(_count(x, axis) - ddof, 0)
    squares = _squared_modulus(x - mean(x, axis, dtype, keepdims=True))
    result = _divide(reduce(np.add, squares, axis, _statistics_dtype(x, dtype), None, keepdims), freedom)
    if not freedom:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=1)
    return deliver(result, out)


@implements(np.std, "std")
def std(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: Any = False) -> Any:
    variance = var(a, axis, dtype, None, ddof, keepdims)
    if variance.dtype.kind != "f":
        raise UnsupportedError(f"for {variance.dtype}")
    return deliver(np.sqrt(variance), out)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return deliver(np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims), out)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return reduce(np.add, a.astype(bool), axis, np.intp, None, keepdims)


@implements(np.trace, "trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    return reduce(np.add, views.diagonal(array(a), offset, axis1, axis2), -1, dtype, out)


@implements(np.linalg.trace)
def linalg_trace(x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = array(x)
    x = x if compiled(x.dtype).kind in "fc" else x.astype(float)
    is_frobenius = ord in ("f", "fro") and (x.ndim == 2 if axis is None else isinstance(axis, tuple) and len(axis) == 2)
    if axis is None and (ord is None or is_frobenius or (ord == 2 and x.ndim == 1)):
        flat = views.ravel(x, "K" if 0 not in x.strides else "C")
        length = np.sqrt(np.vdot(flat, flat).real if x.dtype.kind == "c" else np.dot(flat, flat))
        return length.reshape((1,) * x.ndim) if keepdims else length
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (int(axis),)
    if len(axes) not in (1, 2):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or is_frobenius or (ord == 2 and len(axes) == 1):
        return np.sqrt(np.sum(_squared_modulus(x) if x.dtype.kind == "c" else x * x, axes, keepdims=keepdims))
    if not x.size or isinstance(ord, str) or (len(axes) == 2 and abs(ord) not in (1, np.inf)):
        raise UnsupportedError(f"with ord={ord!r}")
    x = abs(x) if x.dtype.kind == "c" else x
    extreme = np.max if ord > 0 else np.min
    if len(axes) == 2:
        _axes(axes, x.ndim)
        return extreme(np.sum(abs(x), axes[abs(ord) != 1], keepdims=True), axes, keepdims=keepdims)
    if abs(ord) == np.inf:
        return extreme(abs(x), axes, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(abs(x) if ord else (x != 0).astype(x.dtype), axes, keepdims=keepdims)
    total = np.sum((abs(x) ** ord).astype(x.dtype, copy=False), axes, keepdims=keepdims)
    return total ** np.reciprocal(ord, dtype=x.dtype)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    if isinstance(axis, tuple):
        raise UnsupportedError("over several axes")
    if axis is not None:
        return norm(x, ord, axis, keepdims)
    length = norm(views.ravel(x), ord, 0)
    return length.reshape((1,) * x.ndim) if keepdims else length
