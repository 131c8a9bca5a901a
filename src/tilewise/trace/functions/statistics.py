"""Means, variances and norms, and the reductions that skip NaN. All are compositions."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tilewise.trace import layout
from tilewise.trace.functions import making, views
from tilewise.trace.functions.making import NOTHING, flag, scalar_if_0d
from tilewise.trace.functions.operands import array, arrays, compiled
from tilewise.trace.functions.reductions import reduce, reduced_axes
from tilewise.trace.functions.writes import deliver
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import UnsupportedError, by_signature, implements


def _count(x: Lazy, axis: Any, keepdims: Any, where: Any) -> Any:
    """The number of terms in each sum."""
    if where is not True and where is not NOTHING:
        return reduce(np.add, views.broadcast_to(arrays(x, where)[1], x.shape), axis, np.intp, None, keepdims)
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return math.prod(x.shape[normalize_axis_index(each, x.ndim)] for each in axes)


def _divide(total: Any, count: Any) -> Any:
    """NumPy divides in float64 and rounds back. For a count that the dtype holds, that is one plain division."""
    if isinstance(count, Lazy):
        return scalar_if_0d(making.arranged((total / count).astype(total.dtype), layout.order_of(total)))
    if total.dtype.char in "fd" and float(total.dtype.type(count)) == count:
        return total / total.dtype.type(count)
    return (total / np.float64(count)).astype(total.dtype)


def _squared_modulus(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def _working_dtype(x: Lazy, dtype: Any) -> Any:
    return np.float64 if dtype is None and x.dtype.kind in "biu" else dtype


def _terms(a: Any, where: Any) -> Any:
    return arrays(a, where)[0] if isinstance(where, Lazy) else array(a)


@implements(np.mean, "mean")
@by_signature
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    x = _terms(a, where)
    if dtype is None and x.dtype.char == "e":
        return deliver(mean(x, axis, np.float32, None, keepdims, where=where).astype(np.float16), out)
    count = _count(x, axis, keepdims, where)
    result = _divide(reduce(np.add, x, axis, _working_dtype(x, dtype), None, keepdims, where=where), count)
    if not isinstance(count, Lazy) and not count:
        _warn(result, "Mean of empty slice")
    return deliver(result, out)


def _warn(result: Lazy, message: str) -> None:
    result._call.has_warned = True
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _variance(x: Any, axis: Any, dtype: Any, ddof: Any, keepdims: Any, where: Any, centre: Any) -> tuple[Any, Any]:
    """With the degrees of freedom."""
    freedom = _count(x, axis, keepdims, where) - ddof
    freedom = np.maximum(freedom, 0) if isinstance(freedom, Lazy) else max(freedom, 0)
    squares = _squared_modulus(x - (mean(x, axis, dtype, None, True, where=where) if centre is NOTHING else centre))
    result = _divide(reduce(np.add, squares, axis, _working_dtype(x, dtype), None, keepdims, where=where), freedom)
    if not isinstance(freedom, Lazy) and not freedom:
        _warn(result, "Degrees of freedom <= 0 for slice")
    return result, freedom


def _spread(name: str) -> None:
    skips_nan = name.startswith("nan")

    @implements(getattr(np, name), *([] if skips_nan else [name]))
    def handler(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        where: Any = True,
        mean: Any = NOTHING,
        correction: Any = NOTHING,
    ) -> Any:
        x = _terms(a, where)
        if correction is not NOTHING and ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof, has_nan = ddof if correction is NOTHING else correction, skips_nan and x.dtype.kind in "fc"
        where = _numbers(x, where, dtype) if has_nan else where
        result, freedom = _variance(x, axis, dtype, ddof, keepdims, where, NOTHING if mean is None else mean)
        result = scalar_if_0d(np.where(freedom > 0, result, np.nan)) if has_nan else result
        if name.endswith("std") and result.dtype.kind != "f":
            raise UnsupportedError(f"for {result.dtype}")
        return deliver(np.sqrt(result) if name.endswith("std") else result, out)


for _name in ("var", "std", "nanvar", "nanstd"):
    _spread(_name)


def _numbers(x: Any, where: Any, dtype: Any = None) -> Any:
    """The mask of the elements that count and are not NaN."""
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise TypeError("If a is inexact, then dtype must be inexact")
    return ~np.isnan(x) if where is True or where is NOTHING else ~np.isnan(x) & where


@implements(np.nanmean)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    x = _terms(a, where)
    return mean(x, axis, dtype, out, keepdims, where=_numbers(x, where, dtype) if x.dtype.kind in "fc" else where)


def _without_nan(x: Any, replacement: float) -> Any:
    return np.where(np.isnan(x), replacement, x) if x.dtype.kind in "fc" else x


def _nan_total(function: object, ufunc: np.ufunc) -> None:
    @implements(function)
    def handler(a: Any, axis: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return reduce(ufunc, _without_nan(array(a), ufunc.identity), axis, *arguments, **keywords)


def _nan_extreme(name: str, ufunc: np.ufunc, worst: float) -> None:
    @implements(getattr(np, f"nan{name}"))
    def value(a: Any, axis: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return reduce(ufunc, a, axis, None, *arguments, **keywords)

    @implements(getattr(np, f"nanarg{name}"))
    def position(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        x: Any = array(a)
        result = getattr(np, f"arg{name}")(_without_nan(x, worst), axis, keepdims=flag(keepdims))
        if x.dtype.kind == "f" and x.size:
            result = making.provided(result, np.any(x == x, axis), "ValueError", "All-NaN slice encountered")
        return deliver(result, out)


_nan_total(np.nansum, np.add)
_nan_total(np.nanprod, np.multiply)
_nan_extreme("max", np.fmax, -np.inf)
_nan_extreme("min", np.fmin, np.inf)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False) -> Any:
    x = _terms(a, weights)
    axes = None if axis is None else normalize_axis_tuple(axis, x.ndim, "axis")
    if weights is None:
        result = mean(x, axes, keepdims=keepdims)
        total: Any = result.dtype.type(x.size / result.size)
    else:
        w: Any = arrays(x, weights)[1]
        if w.shape != x.shape:
            if axes is None:
                raise TypeError("Axis must be specified when shapes of a and weights differ.")
            if w.shape != tuple(x.shape[each] for each in axes):
                raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
            w = w.transpose(np.argsort(axes)).reshape([n if each in axes else 1 for each, n in enumerate(x.shape)])
        dtype = np.result_type(x.dtype, w.dtype, *(["f8"] if x.dtype.kind in "biu" else []))
        total, message = reduce(np.add, w, axes, dtype, None, keepdims), "Weights sum to zero, can't be normalized"
        result = reduce(np.add, np.multiply(x, w, dtype=dtype), axes, None, None, keepdims) / total
        if isinstance(values := making.known(w), Lazy):
            result = making.provided(result, total != 0, "ZeroDivisionError", message)
        elif not values.sum(axes, dtype).all():
            raise ZeroDivisionError(message)
    if returned and np.shape(total) != result.shape:
        total = making.arranged(views.broadcast(arrays(x, total)[1], result.shape))
    return (result, total) if returned else result


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None, *, dtype: Any = None) -> Any:
    given = arrays(m, *([] if y is None else [y]))
    if any(x.ndim > 2 or not x.size for x in given) or (ddof is not None and ddof != int(ddof)):
        raise UnsupportedError("with these arguments")
    dtype = np.result_type(*given, np.float64) if dtype is None else dtype
    turned = [not rowvar and given[0].ndim == 2, not rowvar and len(views.atleast_2d(given[-1])) != 1]
    rows = [views.atleast_2d(x).astype(dtype) for x in given]
    x = np.concatenate([x.T if turn else x for x, turn in zip(rows, turned, strict=False)])
    freedom = x.shape[1] - (int(not bias) if ddof is None else ddof)
    if freedom <= 0:
        raise UnsupportedError("without a degree of freedom")
    x = x - x.mean(1, keepdims=True)
    return ((x @ x.T.conj()) * np.float64(1 / freedom)).astype(dtype, copy=False).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diag(c).real)
    c = c / deviations[:, None] / deviations
    return making.from_parts(c.real.clip(-1, 1), c.imag.clip(-1, 1)) if c.dtype.kind == "c" else c.clip(-1, 1)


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
        reduced_axes(axes, x.ndim)
        return extreme(np.sum(abs(x), axes[abs(ord) != 1], keepdims=True), axes, keepdims=keepdims)
    if abs(ord) == np.inf:
        return extreme(abs(x), axes, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(abs(x) if ord else (x != 0).astype(x.dtype), axes, keepdims=keepdims)
    total = np.sum((abs(x) ** ord).astype(x.dtype, copy=False), axes, keepdims=keepdims)
    return total ** np.reciprocal(ord, dtype=x.dtype)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    if isinstance(axis, tuple):
        axes = normalize_axis_tuple(axis, x.ndim)
        kept = [extent for each, extent in enumerate(x.shape) if each not in axes]
        lengths = norm(views.reshape(views.moveaxis(x, axes, range(len(axes))), (-1, *kept)), ord, 0)
        return views.expand_dims(lengths, axes) if keepdims else lengths
    if axis is not None:
        return norm(x, ord, axis, keepdims)
    length = norm(views.ravel(x), ord, 0)
    return length.reshape((1,) * x.ndim) if keepdims else length
