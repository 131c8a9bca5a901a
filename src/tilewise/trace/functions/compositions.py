"""NumPy's functions that are short formulas of ufuncs and products. Each takes NumPy's steps, so it rounds alike."""

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.trace.functions import making, views
from tilewise.trace.functions.making import scalar_if_0d
from tilewise.trace.functions.operands import WEAK, array, arrays, call_of, compiled, operand
from tilewise.trace.functions.writes import deliver
from tilewise.trace.registry import UnsupportedError, implements

_EXACT_DECIMALS = 22
_LONGEST_UNROLLED = 64


@implements(np.round, np.around, "round")
def around(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    x: Any = array(a)
    decimals = operator.index(decimals)
    if abs(decimals) > _EXACT_DECIMALS or (x.dtype.kind == "b" and decimals):
        raise UnsupportedError("with these arguments")
    factor = 10.0 ** abs(decimals)
    if x.dtype.kind == "c":
        result = making.from_parts(around(x.real, decimals), around(x.imag, decimals))
    elif x.dtype.kind in "iu" and decimals >= 0:
        result = np.positive(x).astype(x.dtype, copy=False)
    elif not decimals:
        result = np.rint(x)
    else:
        result = np.rint(x * factor) / factor if decimals > 0 else np.rint(x / factor) * factor
        result = result.astype(x.dtype, "F" if x.flags.fnc else "C")
    return deliver(result, out)


@implements(np.fix)
def fix(x: Any, out: Any = None) -> Any:
    return np.trunc(x, out=out)


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = array(x)
    if x.dtype.kind == "c":
        result = making.from_parts(*(nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag)))
    elif x.dtype.kind == "f":
        largest, result = np.finfo(x.dtype).max, x.copy("K")[...]
        for bad, given, default in (
            (np.isnan(x), nan, 0),
            (x == np.inf, posinf, largest),
            (x == -np.inf, neginf, -largest),
        ):
            result = np.where(bad, arrays(x, default if given is None else given)[1].astype(x.dtype), result)
    else:
        result = x.copy("K")
    result = result.astype(x.dtype, copy=False)
    return scalar_if_0d(result if copy or not x.ndim else deliver(result, x))


def _is_infinity(function: object, infinity: float) -> None:
    @implements(function)
    def handler(x: Any, out: Any = None) -> Any:
        if array(x).dtype.kind == "c":
            raise TypeError(f"This operation is not supported for {x.dtype} values because it would be ambiguous.")
        return np.equal(x, infinity, out=out)


_is_infinity(np.isposinf, np.inf)
_is_infinity(np.isneginf, -np.inf)


@implements(np.isreal)
def isreal(x: Any) -> Any:
    return x.imag == 0


@implements(np.iscomplex)
def iscomplex(x: Any) -> Any:
    return x.imag != 0 if x.dtype.kind == "c" else scalar_if_0d(np.zeros_like(x, bool, "C"))


@implements(np.angle)
def angle(z: Any, deg: Any = False) -> Any:
    radians = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else np.arctan2(0, z)
    return radians * (180 / np.pi) if deg else radians


@implements(np.sinc)
def sinc(x: Any) -> Any:
    turn = np.pi * x
    turn = np.where(turn, turn, np.finfo(turn.dtype).eps)
    return np.sin(turn) / turn


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    call = call_of((a, b, rtol, atol))
    x: Any = operand(call, a)
    y: Any = operand(call, b)
    y = y * 1.0 if type(y) in WEAK else y.astype(np.result_type(y, 1.0), copy=False)
    with np.errstate(invalid="ignore"):
        close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> bool:
    """A break, but for one number."""
    verdict = isclose(a, b, rtol, atol, equal_nan).all()
    return call_of([verdict]).look_at(verdict, bool, "np.allclose")


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> bool:
    x: Any
    y: Any
    x, y = arrays(a1, a2)
    if x.shape != y.shape:
        return False
    verdict = ((x == y) | (np.isnan(x) & np.isnan(y)) if equal_nan else x == y).all()
    return call_of([verdict]).look_at(verdict, bool, "np.array_equal")


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    choices = [*choicelist, default]
    lazy = arrays(*condlist, *choices)
    conditions, values = lazy[: len(condlist)], lazy[len(condlist) :]
    for number, condition in enumerate(conditions):
        if condition.dtype.kind != "b":
            raise TypeError(f"invalid entry {number} in condlist: should be boolean ndarray")
    dtype = compiled(np.result_type(*(c if type(c) in WEAK else x.dtype for c, x in zip(choices, values, strict=True))))
    result = values.pop().astype(dtype)
    for condition, value in reversed(list(zip(conditions, values, strict=True))):
        result = np.where(condition, value.astype(dtype), result)
    return making.arranged(result)


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False) -> Any:
    x: Any
    x, members = arrays(element, test_elements)
    if members.size > _LONGEST_UNROLLED:
        raise UnsupportedError(f"for more than {_LONGEST_UNROLLED} elements to test for")
    found = np.any(x[..., None] == views.ravel(members), -1)
    return making.arranged(~found if invert else found)


@implements(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = arrays(a, b)
    if not a.ndim or not b.ndim:
        raise ValueError("At least one array has zero dimension")
    dtype = np.promote_types(a.dtype, b.dtype)
    a, b = (views.moveaxis(x, each, -1).astype(dtype) for x, each in ((a, axisa), (b, axisb)))
    if {a.shape[-1], b.shape[-1]} - {2, 3}:
        raise ValueError("incompatible dimensions for cross product\n(dimension must be 2 or 3)")
    if 2 in (a.shape[-1], b.shape[-1]):
        raise UnsupportedError("for vectors in the plane")  # NumPy has a warning to give.
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    result = making.arranged(np.stack(parts, -1))
    return views.moveaxis(result, -1, normalize_axis_index(axisc, result.ndim, "axisc"))


@implements(np.linalg.cross)
def linalg_cross(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    if (extents := (np.shape(x1)[axis], np.shape(x2)[axis])) != (3, 3):
        raise ValueError(
            "Both input arrays must be (arrays of) 3-dimensional vectors, but they are {} and {} dimensional "
            "instead.".format(*extents)
        )
    return cross(x1, x2, axis=axis)


@implements(np.linalg.outer)
def linalg_outer(x1: Any, x2: Any, /) -> Any:
    if (ranks := (np.ndim(x1), np.ndim(x2))) != (1, 1):
        raise ValueError("Input arrays must be one-dimensional, but they are x1.ndim={} and x2.ndim={}.".format(*ranks))
    return np.outer(x1, x2)


@implements(getattr(np, "matvec", "matvec"))
def matvec(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) < 2 or not np.ndim(x2):
        raise UnsupportedError("with these arguments")
    x1, x2 = arrays(x1, x2)
    return (x1 @ x2[..., None])[..., 0]


@implements(getattr(np, "vecmat", "vecmat"))
def vecmat(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x2) < 2 or not np.ndim(x1):
        raise UnsupportedError("with these arguments")
    x1, x2 = arrays(x1, x2)
    return (x1.conj()[..., None, :] @ x2)[..., 0, :]


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or type(n) is not int or n < 1:
        raise UnsupportedError("except for a positive power of square matrices")
    if n == 3:
        return a @ a @ a
    factors = []
    for number, digit in enumerate(reversed(f"{n:b}")):
        a = a @ a if number else a
        factors += [a] * int(digit)
    return functools.reduce(operator.matmul, factors)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    if isinstance(p, np.poly1d) or isinstance(x, np.poly1d) or len(p) > _LONGEST_UNROLLED:
        raise UnsupportedError("with these arguments")
    p, x = arrays(p, x)
    result = np.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


def _slide(a: Any, v: Any, mode: Any) -> Any:
    """The dot product of `v` with each window of `a`, which is no shorter."""
    if a.ndim != 1 or v.ndim != 1 or not v.size or mode not in ("valid", "same", "full"):
        raise UnsupportedError("with these arguments")
    if mode == "valid":
        return views.sliding_window_view(a, len(v)) @ v
    widths = len(v) - 1 if mode == "full" else (len(v) // 2, (len(v) - 1) // 2)
    windows, inside = (views.sliding_window_view(np.pad(x, widths), len(v)) for x in (a, np.ones_like(a, bool)))
    # Beyond the ends there are no terms, which differs from terms of zero where `v` is not finite.
    return np.sum(windows * v, 1, np.result_type(a, v), where=inside)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    longer, shorter = sorted(map(views.atleast_1d, arrays(a, v)), key=lambda x: -x.size)
    return _slide(longer, shorter[::-1], mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = arrays(a, v)
    return _slide(a, v.conj(), mode) if a.size >= v.size else _slide(v.conj(), a, mode)[::-1].copy()
