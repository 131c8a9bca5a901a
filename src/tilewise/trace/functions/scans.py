"""Running sums and their kin, and differences between neighbours."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tilewise.trace import layout
from tilewise.trace.functions import making, tiled, views
from tilewise.trace.functions.joining import concatenate
from tilewise.trace.functions.making import along
from tilewise.trace.functions.operands import UFUNCS, array, arrays, compiled, read_as, require_quiet_errors
from tilewise.trace.functions.reductions import REDUCERS
from tilewise.trace.functions.writes import deliver
from tilewise.trace.registry import UnsupportedError, implements


def accumulate(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    x = array(a)
    if not x.ndim:
        raise TypeError("cannot accumulate on a scalar")
    if axis is None and x.ndim > 1:
        raise ValueError("accumulate does not allow multiple axes")
    call, axis = x._call, normalize_axis_index(axis or 0, x.ndim)
    wanted = out.dtype.type if dtype is None and out is not None else dtype
    element = compiled(ufunc.accumulate(np.zeros(1, compiled(x.dtype)), dtype=wanted).dtype)
    # In float16 every step rounds, and that is too coarse to be counted as another order of summation.
    if ufunc not in REDUCERS or element.char == "e" or (element.kind == "c" and ufunc is not np.add):
        made = tiled.run(ufunc.accumulate, [tiled.last(x, (axis,))], {"axis": -1, "dtype": wanted}, ufunc is np.power)
        return deliver(tiled.restored(made, (axis,), x), out)
    if element.kind in "fc" and ufunc.identity is not None:
        require_quiet_errors()
    attributes = ("reducer", REDUCERS[ufunc]), ("axis", axis)
    value = call.record("scan", (read_as(call, x, element),), attributes, x.shape, element)
    return deliver(call.new(value, x.shape, element, layout.elementwise((x.shape, x.strides))[1]), out)


def _accumulate_method(ufunc: np.ufunc) -> None:
    @implements((ufunc, "accumulate"))
    def handler(array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
        return accumulate(ufunc, array, axis, dtype, out and out[0])


def _cumulative(ufunc: np.ufunc, name: str) -> None:
    @implements(getattr(np, f"cum{name}"), f"cum{name}")
    def plain(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        x = array(a)
        return accumulate(ufunc, views.ravel(x) if axis is None else views.atleast_1d(x), axis, dtype, out)

    @implements(getattr(np, f"nancum{name}"))
    def without_nan(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        x = array(a)
        return plain(np.where(np.isnan(x), ufunc.identity, x) if x.dtype.kind in "fc" else x, axis, dtype, out)

    @implements(getattr(np, f"cumulative_{name}", f"cumulative_{name}"))
    def standard(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: Any = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        result, axis = plain(x, axis, dtype), axis or 0
        if include_initial:
            shape = tuple(1 if other == axis % result.ndim else n for other, n in enumerate(result.shape))
            result = concatenate([np.full_like(result, ufunc.identity, shape=shape), result], axis)
        return deliver(result, out)


for _ufunc in UFUNCS:
    if (_ufunc.nin, _ufunc.nout) == (2, 1):
        _accumulate_method(_ufunc)
_cumulative(np.add, "sum")
_cumulative(np.multiply, "prod")


def _neighbours(x: Any, axis: int) -> tuple[Any, Any]:
    """The later and the earlier of each pair."""
    return along(x, axis, slice(1, None)), along(x, axis, slice(-1))


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = making.NOTHING, append: Any = making.NOTHING) -> Any:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n!r}")
    given = [piece for piece in (prepend, a, append) if piece is not making.NOTHING]
    pieces = arrays(*given)
    x: Any = pieces[given[0] is not a]
    if not x.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, x.ndim)
    if len(pieces) > 1:
        end = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concatenate([piece if piece.ndim else views.broadcast(piece, end) for piece in pieces], axis)
    for _ in range(n):
        x = (np.not_equal if x.dtype.kind == "b" else np.subtract)(*_neighbours(x, axis))
    return x


@implements(np.ediff1d)
def ediff1d(ary: Any) -> Any:
    return np.subtract(*_neighbours(views.ravel(ary), 0))


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = arrays(y, dx if x is None else x)[0]
    if x is not None:
        x = arrays(y, x)[1]
        dx = diff(x, axis=axis) if x.ndim != 1 else diff(x)[(..., *[None] * (y.ndim - 1 - axis % y.ndim))]
    return (dx * np.add(*_neighbours(y, normalize_axis_index(axis, y.ndim))) / 2.0).sum(axis)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x: Any = array(f)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    steps = varargs * len(axes) if len(varargs) == 1 else varargs or (1.0,) * len(axes)
    if len(steps) != len(axes) or any(map(np.ndim, steps)) or edge_order not in (1, 2) or x.dtype.kind == "b":
        raise UnsupportedError("except with a number for each spacing")
    if any(x.shape[each] <= edge_order for each in axes):
        raise ValueError(
            "Shape of array too small to calculate a numerical gradient, "
            "at least (edge_order + 1) elements are required."
        )
    x = x if x.dtype.kind in "fc" else x.astype(np.float64)
    slopes = tuple(_slope(x, each, step, edge_order) for each, step in zip(axes, steps, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(x: Any, axis: int, step: Any, edge_order: int) -> Any:
    def at(position: int) -> Any:
        return along(x, axis, slice(position, position + 1 or None))

    inside = (along(x, axis, slice(2, None)) - along(x, axis, slice(-2))) / (2.0 * step)
    if edge_order == 1:
        first, last = (at(1) - at(0)) / step, (at(-1) - at(-2)) / step
    else:
        first = -1.5 / step * at(0) + 2.0 / step * at(1) + -0.5 / step * at(2)
        last = 0.5 / step * at(-3) + -2.0 / step * at(-2) + 1.5 / step * at(-1)
    return making.arranged(concatenate([first, inside, last], axis, dtype=x.dtype), layout.order_of(x))
