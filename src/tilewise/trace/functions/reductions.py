"""Reductions by a ufunc, and the positions of extremes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.trace import layout
from tilewise.trace.functions import making, tiled, views
from tilewise.trace.functions.making import NOTHING
from tilewise.trace.functions.operands import UFUNCS, array, arrays, compiled, read_as, require_quiet_errors
from tilewise.trace.functions.writes import deliver
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import UnsupportedError, by_signature, implements
from tilewise.trace.spec import DType

REDUCERS: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}


def reduced_axes(axis: Any, rank: int) -> tuple[int, ...]:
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


@functools.lru_cache(maxsize=1024)
def _result_dtype(ufunc: np.ufunc, dtype: DType, wanted: DType | None) -> DType:
    return compiled(ufunc.reduce(np.zeros(1, compiled(dtype)), dtype=wanted).dtype)


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NOTHING,
    where: Any = True,
) -> Any:
    x: Any = arrays(a, where)[0] if isinstance(where, Lazy) else array(a)
    call, axes, keepdims = x._call, reduced_axes(axis, x.ndim), making.flag(keepdims)
    result_dtype = _result_dtype(ufunc, x.dtype, None if dtype is None else np.dtype(dtype))
    shape, order = layout.reduction(x.shape, x.strides, axes, keepdims)
    masked, empty = where is not True and where is not NOTHING, not all(x.shape[each] for each in axes)
    compiles = ufunc is np.add or (result_dtype.kind != "c" and (ufunc in REDUCERS or ufunc in _COMPOSED))
    if not compiles and not empty:
        if masked or isinstance(initial, Lazy):
            raise UnsupportedError(f"for {result_dtype}")
        keywords = {"axis": tuple(range(-len(axes), 0)), "dtype": dtype, "initial": initial}
        result = tiled.run(ufunc.reduce, [tiled.last(x, axes)], keywords, may_raise=ufunc is np.power)
        return deliver(making.scalar_if_0d(making.arranged(result.reshape(shape), order)), out)

    has_initial = initial is not NOTHING and initial is not None
    if isinstance(initial, Lazy):
        start = initial.astype(result_dtype).reshape(())
    elif has_initial or masked or empty:  # With NumPy's error if there is nothing to start from.
        nothing = np.empty(0, result_dtype)
        start = ufunc.reduce(nothing, dtype=result_dtype, initial=initial, where=nothing != 0 if masked else True)
    if empty:
        return deliver(making.scalar_if_0d(making.arranged(views.broadcast(arrays(x, start)[1], shape), order)), out)
    if masked:
        neutral = start if ufunc.identity is None else np.array(ufunc.identity).astype(result_dtype)[()]
        x = np.where(views.broadcast_to(making.mask(call, where), x.shape), x.astype(result_dtype), neutral)
        order = layout.reduction(x.shape, x.strides, axes, keepdims)[1]
    if result_dtype.kind in "fc" and ufunc.identity is not None:
        require_quiet_errors()
    if ufunc in REDUCERS:
        value = call.record(REDUCERS[ufunc], (read_as(call, x, result_dtype),), (("axes", axes),), shape, result_dtype)
        result = call.new(value, shape, result_dtype, order, scalar=True)
    else:
        result = _COMPOSED[ufunc](x.astype(result_dtype, copy=False), axes).astype(result_dtype, copy=False)
        result = making.scalar_if_0d(making.arranged(result.reshape(shape), order))
    return deliver(ufunc(start, result) if has_initial else result, out)


def _skipping_nan(extreme: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def compose(x: Any, axes: tuple[int, ...]) -> Any:
        if x.dtype.kind != "f":
            return extreme(x, axes)
        is_nan = np.isnan(x)
        return np.where(is_nan.all(axes), np.nan, extreme(np.where(is_nan, worst, x), axes))

    return compose


def _log_of_sum(exponential: np.ufunc, logarithm: np.ufunc) -> Callable[..., Any]:
    def compose(x: Any, axes: tuple[int, ...]) -> Any:
        x = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
        top = x.max(axes, keepdims=True)
        return np.where(np.isfinite(top), top + logarithm(exponential(x - top).sum(axes, keepdims=True)), top)

    return compose


_COMPOSED: dict[np.ufunc, Callable[..., Any]] = {
    np.fmax: _skipping_nan(np.max, -np.inf),
    np.fmin: _skipping_nan(np.min, np.inf),
    np.logical_xor: lambda x, axes: x.sum(axes, np.uint8) & 1,
    np.logaddexp: _log_of_sum(np.exp, np.log),
    np.logaddexp2: _log_of_sum(np.exp2, np.log2),
}
"""Each takes terms of the result's dtype, and the axes."""


def _reduce_method(ufunc: np.ufunc) -> None:
    @implements((ufunc, "reduce"))
    def handler(array: Any, out: Any = None, **keywords: Any) -> Any:
        return reduce(ufunc, array, out=out and out[0], **keywords)


def _arithmetic(ufunc: np.ufunc, *functions: object) -> None:
    @implements(*functions)
    @by_signature
    def handler(a: Any, axis: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return reduce(ufunc, a, axis, *arguments, **keywords)


def _extreme(ufunc: np.ufunc, *functions: object) -> None:
    @implements(*functions)
    @by_signature
    def handler(a: Any, axis: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return reduce(ufunc, a, axis, None, *arguments, **keywords)


def _position(name: str) -> None:
    @implements(getattr(np, name), name)
    @by_signature
    def handler(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        x = array(a)
        if x.dtype.kind == "c":
            raise UnsupportedError(f"for {x.dtype}")
        call, dtype = x._call, np.dtype(np.intp)
        axes = reduced_axes(axis if axis is None or isinstance(axis, bool) else operator.index(axis), x.ndim)
        if not all(x.shape[each] for each in axes):
            raise ValueError(f"attempt to get {name} of an empty sequence")
        shape, _ = layout.reduction(x.shape, x.strides, axes, making.flag(keepdims))
        value = call.record(name, (call.read(x),), (("axes", axes),), shape, dtype)
        return deliver(call.new(value, shape, dtype, layout.c_order(len(shape)), scalar=True), out)


for _ufunc in UFUNCS:
    if (_ufunc.nin, _ufunc.nout) == (2, 1):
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
def any_method(x: Lazy, /, axis: Any = None, *, out: Any = None, keepdims: Any = False, where: Any = True) -> Any:
    return reduce(np.logical_or, x, axis, None, out, keepdims, where=where)


@implements("all")
def all_method(x: Lazy, /, axis: Any = None, *, out: Any = None, keepdims: Any = False, where: Any = True) -> Any:
    return reduce(np.logical_and, x, axis, None, out, keepdims, where=where)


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
