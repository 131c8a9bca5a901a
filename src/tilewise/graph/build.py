"""Build a graph from views: what a front end calls.

Operands come with exactly the dtypes that an operation takes. Each new operation gets the smallest iteration space
that serves: axes that it does not depend on stay broadcast, and axes that a reshape merged are split again, so that
its reads are affine wherever the extents allow.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tilewise.errors import Location
from tilewise.graph import conditions, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import (
    Apply,
    Element,
    Fold,
    Input,
    Iota,
    Literal,
    Map,
    Output,
    Read,
    Reduce,
    Scan,
    Shape,
    Value,
)
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import OPS
from tilewise.graph.view import View, dense_strides


def argument(value: Input) -> View:
    return View.of(value) if value.size else View.empty(value.shape, value.dtype)


def literal(value: bool | int | float | np.generic, dtype: str) -> View:
    """A scalar that is compiled into the code."""
    return View((), Literal(np.dtype(dtype).type(value).item(), dtype))


def iota(extent: int, dtype: str) -> View:
    """`arange(extent)`."""
    return View((extent,), Iota(ix.axis(0, extent), dtype))


def position_dtype(extent: int) -> str:
    """For positions along an axis. Narrow ones fill as many lanes of a register as float32 values do."""
    return "int32" if extent < 2**31 else "int64"


def apply(op: str, *operands: View, location: Location | None = None) -> View:
    """One of `scalar.OPS`, elementwise, with broadcasting."""
    dtype = OPS[op].result_dtype(*(operand.dtype for operand in operands))
    if dtype is None:
        raise TypeError(f"{op} does not take ({', '.join(operand.dtype for operand in operands)})")
    return _map(op, operands, dtype, location)


def cast(operand: View, dtype: str, location: Location | None = None) -> View:
    return operand if operand.dtype == dtype else _map("cast", (operand,), dtype, location)


def stack(views: Sequence[View], location: Location | None = None) -> View:
    """A few views of one shape and dtype side by side, along a new last axis."""
    shape = (*views[0].shape, len(views))
    if 0 in shape:
        return View.empty(shape, views[0].dtype)
    return tabulate(View(shape, conditions.choose(ix.axes(shape)[-1], [view.element for view in views])), location)


def tabulate(view: View, location: Location | None = None) -> View:
    """A map of its own for a formula of several operations."""
    if not view.size:
        return View.empty(view.shape, view.dtype)
    space, (body,) = _tighten(view.shape, (view.element,), keep=())
    return _view(Map(_extents(space), body, _lines(location)), 0, view.shape, space)


def untangled(view: View, location: Location | None = None) -> View:
    """A view that can be indexed again: this one, or a copy if earlier reshapes have made its indices too long."""
    return tabulate(view, location) if ix.is_tangled(nodes.indices((view.element,))) else view


def reshape(view: View, shape: Shape, location: Location | None = None) -> View:
    return untangled(view, location).reshape(shape)


def reduce(reducer: str, operand: View, axes: Collection[int], location: Location | None = None) -> View:
    """Reduce over `axes`, which the result lacks, by one of `reducers.REDUCERS`.

    `argmin` and `argmax` give int64 positions in the reduced axes, flattened in C order.
    """
    kept = [axis for axis in range(len(operand.shape)) if axis not in axes]
    operand = operand.transpose(kept + sorted(axes))
    shape, reduced = operand.shape[: len(kept)], operand.shape[len(kept) :]
    if not REDUCERS[reducer].positional:
        return fold(reducer, shape, reduced, (operand.element,), location)
    count = math.prod(reduced)
    position = iota(count, position_dtype(count)).reshape(reduced).broadcast(operand.shape)
    return cast(fold(reducer, shape, reduced, (operand.element, position.element), location), "int64", location)


def fold(reducer: str, shape: Shape, reduced: Shape, terms: tuple[Element, ...], location: Location | None) -> View:
    """The last part of the state after folding `terms`, which are formulas over `shape + reduced`."""
    return fold_all(reducer, shape, reduced, terms, location)[-1]


def fold_all(
    reducer: str, shape: Shape, reduced: Shape, terms: tuple[Element, ...], location: Location | None
) -> list[View]:
    if 0 in shape + reduced:
        initial = REDUCERS[reducer].initial(*(term.dtype for term in terms))
        return [literal(number, term.dtype).broadcast(shape) for number, term in zip(initial, terms, strict=True)]
    space, terms = _tighten(shape + reduced, terms, keep=range(len(shape), len(shape + reduced)))
    kept = [piece for piece in space if piece.axis < len(shape)]
    value = Reduce(_extents(kept), _extents(space[len(kept) :]), (Fold(reducer, terms),), _lines(location))
    return [_view(value, part, shape, kept) for part in range(len(terms))]


def scan(reducer: str, operand: View, axis: int, location: Location | None = None) -> View:
    """Every prefix along `axis`, reduced in order by one of the `reducers.REDUCERS` whose state is one number."""
    if not operand.size or operand.shape[axis] == 1:
        return operand
    long = [each for each, extent in enumerate(operand.shape) if extent > 1]
    squeezed = operand.reshape([operand.shape[each] for each in long])
    value = Scan(squeezed.shape, Fold(reducer, (squeezed.element,)), long.index(axis), _lines(location))
    return View.of(value).reshape(operand.shape)


def output(view: View, order: Sequence[int] | None = None, location: Location | None = None) -> Output:
    """A result whose axes lie in memory in `order`, outermost first. The default is C order."""
    return strided_output(view, dense_strides(view.shape, order, np.dtype(view.dtype).itemsize), location)


def strided_output(view: View, strides: tuple[int, ...], location: Location | None = None) -> Output:
    if not view.size:
        return Output(view.shape, view.dtype, strides, None, ())
    space, (body,) = _tighten(view.shape, (view.element,), keep=range(len(view.shape)))
    value_strides = tuple(strides[piece.axis] * piece.unit for piece in space)
    return Output(view.shape, view.dtype, strides, Map(_extents(space), body, _lines(location)), value_strides)


class _Piece(NamedTuple):
    """The digit `i // unit % extent` of the variable `i` of an original axis."""

    axis: int
    unit: int
    extent: int


def _extents(space: Sequence[_Piece]) -> Shape:
    return tuple(piece.extent for piece in space)


def _lines(location: Location | None) -> tuple[Location, ...]:
    return (location,) if location else ()


def _map(op: str, operands: Sequence[View], dtype: str, location: Location | None) -> View:
    shape = _broadcast_shape(operands)
    if 0 in shape:
        return View.empty(shape, dtype)
    space, args = _tighten(shape, tuple(operand.broadcast(shape).element for operand in operands), keep=())
    return _view(Map(_extents(space), Apply(op, args, dtype), _lines(location)), 0, shape, space)


def _broadcast_shape(operands: Sequence[View]) -> Shape:
    # Not `np.broadcast_shapes`: it refuses more elements than an address holds, which a tiled program may have.
    rank = max(len(operand.shape) for operand in operands)
    padded = [(1,) * (rank - len(operand.shape)) + operand.shape for operand in operands]
    return tuple(0 if 0 in extents else max(extents) for extents in zip(*padded, strict=True))


def _view(value: Value, part: int, shape: Shape, space: Sequence[_Piece]) -> View:
    variables = ix.axes(shape)
    return View(shape, Read(value, tuple(variables[p.axis] // p.unit % p.extent for p in space), part))


def _tighten(
    extents: Shape, elements: tuple[Element, ...], keep: Collection[int]
) -> tuple[list[_Piece], tuple[Element, ...]]:
    """The smallest space for `elements`, and them in its variables. Axes in `keep` stay even if unused."""
    space = [_Piece(axis, 1, extent) for axis, extent in enumerate(extents)]
    while (split := _find_split(_extents(space), elements)) is not None:
        position, inner, values = split
        axis, unit, extent = space[position]
        space[position : position + 1] = [_Piece(axis, unit * inner, extent // inner), _Piece(axis, unit, inner)]
        elements = substitution.reindex(elements, values)
    used = nodes.used_axes(*elements)
    needed = [i for i, piece in enumerate(space) if i in used or (piece.axis in keep and piece.extent > 1)]
    if len(needed) < len(space):
        elements = substitution.reindex(elements, ix.only(needed, _extents(space)))
    return [space[i] for i in needed], elements


def _find_split(extents: Shape, elements: tuple[Element, ...]) -> tuple[int, int, tuple[ix.Index, ...]] | None:
    """An axis and an inner extent to split it by, so that a division goes away; and the old variables after it."""
    for index in nodes.indices(elements):
        for atom, _ in index.terms:
            if not isinstance(atom, ix.Quotient | ix.Remainder):
                continue
            for position in sorted(ix.positions(atom.dividend)):
                inner = atom.divisor // math.gcd(atom.divisor, atom.dividend.coefficient(position))
                extent = extents[position]
                if 1 < inner < extent and extent % inner == 0:
                    new = ix.axes((*extents[:position], extent // inner, inner, *extents[position + 1 :]))
                    values = (*new[:position], new[position] * inner + new[position + 1], *new[position + 2 :])
                    if (ix.substitute(atom.dividend, values) // atom.divisor).is_affine:
                        return position, inner, values
    return None
