"""Joining arrays, and splitting them into views."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.trace.functions import making, views
from tilewise.trace.functions.operands import WEAK, array, arrays, call_of, compiled, read_as
from tilewise.trace.functions.writes import deliver
from tilewise.trace.layout import Order
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import UnsupportedError, implements

_MANY_PIECES = 64
"""NumPy copies more pieces than this, if they are in memory, sooner than code for them is compiled."""


def _pieces(sequence: Any) -> list[Any]:
    if not hasattr(sequence, "__getitem__"):
        raise TypeError('arrays to stack must be passed as a "sequence" type such as list or tuple.')
    if len(sequence) > _MANY_PIECES:
        lazy = [sequence] if isinstance(sequence, Lazy) else [x for x in sequence if isinstance(x, Lazy)]
        if not call_of(lazy).options.strict and all(x._storage.memory is not None for x in lazy):
            raise UnsupportedError(f"for more than {_MANY_PIECES} arrays that are in memory")
    if not len(sequence):
        raise ValueError("need at least one array to concatenate")
    return arrays(*sequence)


def _order(pieces: Sequence[Lazy]) -> Order:
    """NumPy's insertion sort: an axis moves outward only if every piece that is long on both axes agrees."""
    order: list[int] = []
    for axis in range(pieces[0].ndim):
        place = len(order)
        for position, other in reversed(list(enumerate(order))):
            voters = [x for x in pieces if x.shape[axis] != 1 and x.shape[other] != 1]
            if not all(abs(x.strides[axis]) > abs(x.strides[other]) for x in voters):
                break
            place = position if voters else place
        order.insert(place, axis)
    return tuple(order)


@implements(np.concatenate)
def concatenate(
    sequence: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    pieces = _pieces(sequence)
    if axis is None:
        if any(type(x) in WEAK for x in sequence):
            raise UnsupportedError("with Python's numbers")
        pieces, axis = [views.ravel(x) for x in pieces], 0
    first = pieces[0]
    if not first.ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, first.ndim)
    for number, x in enumerate(pieces):
        if x.ndim != first.ndim:
            raise ValueError(
                "all the input arrays must have same number of dimensions, but the array at index 0 has "
                f"{first.ndim} dimension(s) and the array at index {number} has {x.ndim} dimension(s)"
            )
        for other, (wanted, extent) in enumerate(zip(first.shape, x.shape, strict=True)):
            if other != axis and extent != wanted:
                raise ValueError(
                    "all the input array dimensions except for the concatenation axis must match exactly, but along "
                    f"dimension {other}, the array at index 0 has size {wanted} and the array at index {number} has "
                    f"size {extent}"
                )
    empties = [np.empty(0, each) for each in dict.fromkeys(x.dtype for x in pieces)]
    wanted_out = np.empty(0, out.dtype) if isinstance(out, np.ndarray) else out
    element = compiled(np.concatenate(empties, out=wanted_out, dtype=dtype, casting=casting).dtype)
    call, shape = first._call, (*first.shape[:axis], sum(x.shape[axis] for x in pieces), *first.shape[axis + 1 :])
    value = call.record(
        "concatenate", tuple(read_as(call, x, element) for x in pieces), (("axis", axis),), shape, element
    )
    return deliver(call.new(value, shape, element, _order(pieces)), out)


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    pieces = _pieces(arrays)
    if len({x.shape for x in pieces}) != 1:
        raise ValueError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, pieces[0].ndim + 1)
    return concatenate([making.along(x, axis, None) for x in pieces], axis, out, dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    pieces = [views.atleast_1d(x) for x in _pieces(tup)]
    return concatenate(pieces, int(pieces[0].ndim > 1), dtype=dtype, casting=casting)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate([views.atleast_2d(x) for x in _pieces(tup)], dtype=dtype, casting=casting)


@implements(np.atleast_3d)
def atleast_3d(x: Any, /) -> Any:
    return x if x.ndim > 2 else views.atleast_2d(x)[..., None]


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate([atleast_3d(x) for x in _pieces(tup)], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else views.atleast_2d(x).T for x in _pieces(tup)], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate(arrays(arr, values), axis)


@implements(np.block)
def block(nested: Any, /) -> Any:
    depth, leaves = 0, [nested]
    while all(type(item) is list and item for item in leaves):
        depth, leaves = depth + 1, [item for items in leaves for item in items]
    if any(isinstance(item, list | tuple) for item in leaves):
        raise UnsupportedError("for lists of uneven depth")
    pieces = _pieces(leaves)
    rank, remaining = max(depth, *(x.ndim for x in pieces)), iter(pieces)

    def joined(items: Any, level: int) -> Any:
        if not level:
            x = next(remaining)
            return x[(*[None] * (rank - x.ndim), ...)]
        return concatenate([joined(item, level - 1) for item in items], -level)

    return joined(nested, depth) if depth else np.copy(pieces[0])


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    if type(obj) is not int and not issubclass(type(obj), np.integer):
        raise UnsupportedError("except at one integer")
    x: Any = arrays(arr, *([values] if isinstance(values, Lazy) else []))[0]
    x, axis = (views.ravel(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if not -x.shape[axis] <= obj <= x.shape[axis]:
        raise IndexError(f"index {obj} is out of bounds for axis {axis} with size {x.shape[axis]}")
    new: Any = arrays(x, values if isinstance(values, Lazy) else np.array(values, x.dtype))[1]
    new = views.moveaxis(new[(*[None] * (x.ndim - new.ndim), ...)], 0, axis)
    new = views.broadcast_to(new, (*x.shape[:axis], new.shape[axis], *x.shape[axis + 1 :]))
    pieces = making.along(x, axis, slice(obj)), new, making.along(x, axis, slice(obj, None))
    result = concatenate(pieces, axis, dtype=x.dtype, casting="unsafe")
    return making.arranged(result, making.c_or_fortran(x))


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    cuts, extent = making.known(indices_or_sections), array(ary).shape[axis]
    if isinstance(cuts, Lazy):
        raise UnsupportedError("at positions that have yet to be computed")
    if np.ndim(cuts):
        bounds = [0, *map(operator.index, cuts), extent]
    elif int(cuts) <= 0:
        raise ValueError("number sections must be larger than 0.")
    else:
        each, longer = divmod(extent, int(cuts))
        bounds = [number * each + min(number, longer) for number in range(int(cuts) + 1)]
    return [making.along(ary, axis % ary.ndim, slice(*pair)) for pair in itertools.pairwise(bounds)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    cuts = making.known(indices_or_sections)
    if not isinstance(cuts, Lazy) and not np.ndim(cuts) and np.shape(ary)[axis] % cuts:
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, cuts, axis)


def _split_along(name: str, least_rank: int, axis: int) -> None:
    @implements(getattr(np, name))
    def handler(ary: Any, indices_or_sections: Any) -> list[Any]:
        if np.ndim(ary) < least_rank:
            raise ValueError(f"{name} only works on arrays of {least_rank} or more dimensions")
        return split(ary, indices_or_sections, min(axis, np.ndim(ary) - 1))


_split_along("vsplit", 2, 0)
_split_along("hsplit", 1, 1)
_split_along("dsplit", 3, 2)


@implements(getattr(np, "unstack", "unstack"))
def unstack(x: Any, /, *, axis: Any = 0) -> tuple[Any, ...]:
    if not x.ndim:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(views.moveaxis(x, axis, 0))
