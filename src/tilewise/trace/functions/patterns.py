"""Arrays that repeat, shift, pad or mask the elements of another."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tilewise.trace import layout
from tilewise.trace.functions import making, views
from tilewise.trace.functions.indexing import take
from tilewise.trace.functions.joining import concatenate
from tilewise.trace.functions.making import along
from tilewise.trace.functions.operands import array, arrays, compiled, integers
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import UnsupportedError, implements


def _fixed(*values: Any) -> list[Any]:
    """Arguments that a shape depends on."""
    found = [making.known(value) for value in values]
    if any(isinstance(value, Lazy) for value in found):
        raise UnsupportedError("where its shape depends on a value")
    return found


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:  # noqa: N803
    counts, x = integers(*_fixed(reps)), array(A)
    if min(counts, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    x = x[(*[None] * (len(counts) - x.ndim), ...)]
    if set(counts) <= {1}:
        return x.copy("K")
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    spread = views.broadcast(x[(None, slice(None)) * x.ndim], tuple(extent for pair in pairs for extent in pair))
    return making.arranged(views.reshape(spread, [count * extent for count, extent in pairs]))


@implements(np.repeat, "repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (counts,), x = _fixed(repeats), array(a)
    x = views.ravel(x) if axis is None else views.atleast_1d(x)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.size(counts) != 1:
        return take(x, making.held(x._call, np.repeat(np.arange(x.shape[axis]), counts)), axis)
    np.repeat(np.empty((1, 0)), counts, 0)
    count, before, after = int(np.ravel(counts)[0]), x.shape[:axis], x.shape[axis + 1 :]
    spread = views.broadcast(along(x, axis + 1, None), (*before, x.shape[axis], count, *after))
    return making.arranged(views.reshape(spread, (*before, x.shape[axis] * count, *after)))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    shape, x = integers(*_fixed(new_shape)), views.ravel(a)
    if min(shape, default=0) < 0:
        raise ValueError("all elements of `new_shape` must be non-negative")
    if not x.size or not math.prod(shape):
        return making.filled(x._call, shape, 0, x.dtype)
    x = x.astype(x.dtype.newbyteorder("="), copy=False)  # As `concatenate` does, which NumPy's calls.
    return making.arranged(tile(x, -(-math.prod(shape) // x.size))[: math.prod(shape)].reshape(shape))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = array(a)
    if axis is None:
        return roll(views.ravel(x), shift, 0).reshape(x.shape)
    axes, result = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True), x
    if isinstance(shift := making.known(shift), Lazy):
        if shift.ndim or shift.dtype.kind != "i" or len(axes) != 1:
            raise UnsupportedError("where its shifts have yet to be computed")
        result = take(x, making.arange(x._call, x.shape[axes[0]]) - shift, axes[0], mode="wrap")
        return making.arranged(result, layout.order_of(x))
    if (pairs := np.broadcast(shift, axes)).ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    for offset, each in pairs:
        if cut := -int(offset) % (x.shape[each] or 1):
            result = concatenate(
                [along(result, each, slice(cut, None)), along(result, each, slice(cut))], each, dtype=x.dtype
            )
    return making.arranged(result, layout.order_of(x))


def _shift_spectrum(function: object, sign: int) -> None:
    @implements(function)
    def handler(x: Any, axes: Any = None) -> Any:
        axes = range(x.ndim) if axes is None else integers(axes)
        return roll(x, [sign * (x.shape[axis] // 2) for axis in axes], tuple(axes))


_shift_spectrum(np.fft.fftshift, 1)
_shift_spectrum(np.fft.ifftshift, -1)


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    if len(axes) != 2:
        raise ValueError("len(axes) must be 2.")
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = views.flip(m, [(), (second,), (first, second), (first,)][k % 4])
    return views.swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    allowed = {"constant": {"constant_values"}, "reflect": {"reflect_type"}, "symmetric": {"reflect_type"}}
    if mode not in (*allowed, "empty", "edge", "wrap") or kwargs.get("reflect_type", "even") != "even":
        raise UnsupportedError(f"with mode={mode!r}")
    if unknown := kwargs.keys() - allowed.get(mode, ()):
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': {unknown}")
    fill = kwargs.get("constant_values", 0)
    x = arrays(array, *([fill] if isinstance(fill, Lazy) else []))[0]
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(axis, x.ndim): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = np.asarray(*_fixed(pad_width))
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    if (widths < 0).any():
        raise ValueError("index can't contain negative values")
    fills = np.broadcast_to(fill, (x.ndim, 2))
    result: Any = x
    for axis, pair in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        if mode in ("constant", "empty"):
            ends = [_border(result, axis, width, fills[axis, side]) for side, width in enumerate(pair)]
        elif (ends := _copied_borders(result, axis, mode, *pair)) is None:  # type: ignore[assignment]
            result = take(result, making.held(x._call, np.pad(np.arange(x.shape[axis]), pair, mode)), axis)
            continue
        result = concatenate([ends[0], result, ends[1]], axis, dtype=x.dtype, casting="unsafe") if any(pair) else result
    return making.arranged(result, making.c_or_fortran(x))


def _border(x: Lazy, axis: int, width: int, fill: Any) -> Any:
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if isinstance(fill, Lazy):
        return views.broadcast(fill, shape)
    converted = np.empty(1, x.dtype)
    converted[:] = fill
    return making.filled(x._call, shape, converted[0], x.dtype)


def _copied_borders(x: Lazy, axis: int, mode: str, before: int, after: int) -> list[Any] | None:
    """What goes before and after `x`, if each is a view of it."""
    extent, skipped = x.shape[axis], int(mode == "reflect")
    if not extent or (mode != "edge" and max(before, after) > extent - skipped):
        return None
    if mode == "edge":
        ends = (slice(1), before), (slice(-1, None), after)
        return [views.broadcast(along(x, axis, end), (*x.shape[:axis], n, *x.shape[axis + 1 :])) for end, n in ends]
    source = x if mode == "wrap" else views.flip(x, axis)
    stop = extent - skipped
    return [along(source, axis, slice(stop - before, stop)), along(source, axis, slice(skipped, skipped + after))]


def _diagonals(x: Lazy, rows: int, columns: int, k: Any, compare: np.ufunc) -> Any:
    """Compares the offset of each element's diagonal with `k`."""
    return compare(making.arange(x._call, columns), making.arange(x._call, rows)[:, None] + k)


def _triangle(function: object, compare: np.ufunc) -> None:
    @implements(function)
    def handler(m: Any, k: Any = 0) -> Any:
        x = array(m)
        if not x.ndim:
            raise TypeError("tri() missing 1 required positional argument: 'N'")
        return np.where(_diagonals(x, x.shape[-2:][0], x.shape[-1], k, compare), x, compiled(x.dtype).type(0))


_triangle(np.triu, np.greater_equal)
_triangle(np.tril, np.less_equal)


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return views.diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@implements(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Any:
    k = operator.index(k)
    x = pad(views.ravel(v), (0, abs(k)))
    result = np.where(_diagonals(x, x.size, x.size, k, np.equal), x[:, None] if k > 0 else x, x.dtype.type(0))
    return result.astype(x.dtype, copy=False)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: Any = True, sparse: Any = False, indexing: Any = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    places = list(range(len(xi)))
    if indexing == "xy":
        places[:2] = places[1::-1]
    grids: Any = [
        x.reshape([-1 if axis == place else 1 for axis in range(len(xi))])
        for x, place in zip(arrays(*xi), places, strict=True)
    ]
    grids = grids if sparse else views.broadcast_arrays(*grids)
    return tuple(map(making.arranged, grids)) if copy else grids


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: Any = False) -> Any:  # noqa: N803
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    count, dtype = len(x) if N is None else operator.index(N), np.promote_types(x.dtype, int)
    if count < 0:
        raise ValueError("negative dimensions are not allowed")
    factors = np.where(making.arange(x._call, count) > 0, x[:, None].astype(dtype), 1)
    return making.arranged(np.multiply.accumulate(factors, 1)[:, :: 1 if increasing else -1])
