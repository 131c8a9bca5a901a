"""The operations that lazy arrays put on the tape: what each is in the graph, and what it is in NumPy.

Operands have been checked and promoted. A primitive's attributes reach both of its functions as keywords.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.errors import Location
from tilewise.graph import build, opaque
from tilewise.graph import complex as cx
from tilewise.graph import index as ix
from tilewise.graph.complex import Pair
from tilewise.graph.complex_einsum import complex_einsum
from tilewise.graph.einsum import einsum
from tilewise.graph.scalar import OPS
from tilewise.graph.sorting import sort_at
from tilewise.graph.view import View
from tilewise.trace.encoding import COMPILED_DTYPES as COMPILED_DTYPES
from tilewise.trace.encoding import PART_DTYPES as PART_DTYPES
from tilewise.trace.layout import Order, Shape
from tilewise.trace.limits import Limits
from tilewise.trace.spec import DType

PARTS = ("real", "imag")
"""The views of one part of a complex array."""

_EXACT = frozenset(
    {"absolute", "negative", "positive", "where", "maximum", "minimum", "max", "min", "copy", "concatenate", "update"}
    | {"gather", "sort"}
)
"""Given float16 values, these make no new ones."""

SORTS = ("sort", "argsort")

Key = tuple[int | range | None, ...]
Labels = tuple[tuple[int, ...], ...]


class Site(NamedTuple):
    """The result that an entry promises."""

    shape: Shape
    dtype: DType
    location: Location | None = None


def _no_work(site: Site, *shapes: Shape, **attributes: Any) -> int:
    return 0


def _result_size(site: Site, *shapes: Shape, **attributes: Any) -> int:
    return math.prod(site.shape)


class Primitive(NamedTuple):
    """Each function takes a `Site`, then the operands (as views, arrays or shapes), then the attributes."""

    lower: Callable[..., View]
    run: Callable[..., Any]
    work: Callable[..., int] = _result_size
    """The number of element operations."""
    lower_complex: Callable[..., View | Pair] | None = None
    """For complex operands or results, which are pairs. Without it each part of the one operand is lowered alone."""


def view_dtype(dtype: DType, name: str, attributes: tuple[tuple[str, Any], ...]) -> DType:
    """That of a view primitive's result."""
    if name == "field":
        return dtype[attributes[0][1]].base
    return PART_DTYPES[dtype] if name in PARTS else dtype


def lower(name: str, site: Site, operands: Sequence[Any], attributes: dict[str, Any]) -> View | Pair:
    """An entry of the tape in the graph."""
    primitive = PRIMITIVES[name]
    if site.dtype.char == "e" and name not in VIEWS and name not in _EXACT:
        # A float64 must not be rounded twice, so it stays as it is until then.
        direct = name == "cast" and operands[0].dtype == "float64"
        exact = operands[0] if direct else primitive.lower(site, *operands, **attributes)
        return build.cast(build.apply("round_to_half", exact, location=site.location), "float32", site.location)
    if name == "field" or (site.dtype.kind != "c" and not (operands and isinstance(operands[0], Pair))):
        return primitive.lower(site, *operands, **attributes)
    if primitive.lower_complex is not None:
        return primitive.lower_complex(site, *operands, **attributes)
    pair: Pair = operands[0]
    return pair.each(lambda part: primitive.lower(site, part, **attributes))


def _lower_map(op: str, site: Site, *operands: View) -> View:
    return build.apply(op, *operands, location=site.location)


def _lower_complex_map(op: str, site: Site, *operands: Any) -> View | Pair:
    if op == "where":
        condition, chosen, otherwise = operands
        return cx.where(condition, chosen, otherwise, site.location)
    return cx.apply(op, *operands, location=site.location)


def _run_map(function: Callable[..., Any], site: Site, *operands: Any) -> Any:
    return function(*operands)


def _reduction(reducer: str, function: Callable[..., Any]) -> Primitive:
    def lower(site: Site, x: View, axes: tuple[int, ...]) -> View:
        return build.reduce(reducer, x, axes, site.location).reshape(site.shape)

    def run(site: Site, x: Any, axes: tuple[int, ...]) -> Any:
        if isinstance(function, np.ufunc):
            return function.reduce(x, axes, x.dtype.type).reshape(site.shape)
        return function(x, axes[0] if len(axes) == 1 else None).reshape(site.shape)

    return Primitive(lower, run, lambda site, shape, axes: math.prod(shape))


def _lower_complex_sum(site: Site, x: Pair, axes: tuple[int, ...]) -> Pair:
    return cx.total(x, axes, site.location).each(lambda part: part.reshape(site.shape))


@functools.cache
def _sorter(name: str, kind: Any, seen_in_part: bool) -> Callable[..., Any]:
    # Once some of the positions have been seen, the rest must break ties in the same way.
    return functools.partial(getattr(np, name), kind="stable" if name == "argsort" and seen_in_part else kind)


def _sort(name: str) -> Primitive:
    """`sorts` adds to the entry the `positions` that are read if it compiles, or `on_tiles`."""

    def lower(site: Site, x: View, axis: int, kind: Any, positions: Any = None, **others: object) -> View:
        if "on_tiles" not in others:
            return sort_at(x, axis, positions, name == "argsort", site.location)
        order = [*(other for other in range(len(x.shape)) if other != axis), axis]
        lines, sorter = x.transpose(order), _sorter(name, kind, positions is not None)
        made = opaque.batched(sorter, [lines], len(order) - 1, lines.shape, COMPILED_DTYPES[site.dtype], site.location)
        return made.transpose(np.argsort(order).tolist())

    def run(site: Site, x: Any, axis: int, kind: Any, positions: object = None, **others: object) -> Any:
        return _sorter(name, kind, positions is not None)(x, axis)

    return Primitive(lower, run)


def _run_complex(site: Site, real: Any, imag: Any) -> Any:
    result = np.empty(site.shape, site.dtype)
    result.real, result.imag = real, imag
    return result


def _run_slice(site: Site, x: Any, key: Key) -> Any:
    def as_slice(positions: range) -> slice:
        return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)

    # The ellipsis keeps a single element a view.
    return x[(*(as_slice(item) if isinstance(item, range) else item for item in key), ...)]


def _run_within(site: Site, x: Any, limits: Limits) -> Any:
    limits.check(x)
    return x


def _lower_diagonal(site: Site, x: View, axes: tuple[int, ...]) -> View:
    variables = ix.axes(site.shape)
    return x.reindex(site.shape, [variables[axis] for axis in axes])


def _lower_window(site: Site, x: View, axes: tuple[int, ...]) -> View:
    variables = ix.axes(site.shape)
    index = list(variables[: len(x.shape)])
    for axis, offset in zip(axes, variables[len(x.shape) :], strict=True):
        index[axis] += offset
    return x.reindex(site.shape, index)


def _run_window(site: Site, x: Any, axes: tuple[int, ...]) -> Any:
    return np.lib.stride_tricks.sliding_window_view(x, site.shape[x.ndim :], axes)


def _run_copy(site: Site, x: Any, order: Order) -> Any:
    if len(order) < 2:
        return np.array(x)
    return np.copy(x.transpose(order), order="C").transpose(np.argsort(order))


def _lower_integer_power(site: Site, x: View, exponent: int, within: str) -> View:
    """By repeated squaring, in the dtype `within`."""
    apply = functools.partial(build.apply, location=site.location)
    base = build.cast(x, within, site.location)
    result = base = apply("reciprocal", base) if exponent < 0 else base
    for digit in f"{abs(exponent):b}"[1:]:
        result = apply("multiply", result, result)
        if digit == "1":
            result = apply("multiply", result, base)
    return build.cast(result, x.dtype, site.location)


def _lower_einsum(site: Site, *operands: View, labels: Labels, **hints: object) -> View:
    return einsum(operands, labels[:-1], labels[-1], site.location)


def _lower_complex_einsum(
    site: Site, first: Pair, *others: Pair, labels: Labels, numpy: Sequence[Any], order: Order = ()
) -> Pair:
    """`order` is that of the result's memory, if it is not C's."""
    first = first.conjugate() if numpy[0] in (np.vdot, np.vecdot) else first
    long = [labels[-1][axis] for axis in order or range(len(site.shape)) if site.shape[axis] > 1]
    return complex_einsum((first, *others), labels[:-1], labels[-1], long[-1] if long else None, site.location)


def _run_einsum(site: Site, *operands: Any, labels: Labels, numpy: Sequence[Any], order: Order = ()) -> Any:
    """`numpy` is the call that the user wrote, so that a small one gives the very bits that it would have."""
    function, keywords = numpy[0], dict(numpy[1:])
    if function is not np.einsum:
        return function(*operands, **keywords)
    arguments = [item for pair in zip(operands, map(list, labels), strict=False) for item in pair]
    return function(*arguments, list(labels[-1]), **keywords)


def _einsum_work(site: Site, *shapes: Shape, labels: Labels, **hints: object) -> int:
    extents: dict[int, int] = {}
    for shape, names in zip(shapes, labels, strict=False):
        extents |= {name: extent for name, extent in zip(names, shape, strict=True) if extent != 1}
    return math.prod(extents.values())


PRIMITIVES: dict[str, Primitive] = {
    **{
        op: Primitive(
            functools.partial(_lower_map, op),
            functools.partial(_run_map, OPS[op].function),
            lower_complex=functools.partial(_lower_complex_map, op),
        )
        for op in OPS.keys() - {"accumulate", "cast", "exp_nonpositive", "multiplied_power"}
    },
    "cast": Primitive(
        lambda site, x: build.cast(x, COMPILED_DTYPES[site.dtype], site.location),
        lambda site, x: x.astype(site.dtype),
        lower_complex=lambda site, x: cx.cast(x, COMPILED_DTYPES[site.dtype], site.location),
    ),
    "complex": Primitive(lambda site, real, imag: real, _run_complex, lower_complex=lambda site, *parts: Pair(*parts)),
    "within": Primitive(lambda site, x, limits: x, _run_within),
    "integer_power": Primitive(_lower_integer_power, lambda site, x, exponent, within: x**exponent),
    # Picking out one element is no work, so it never costs a compilation.
    "copy": Primitive(lambda site, x, order: x, _run_copy, lambda site, shape, order: math.prod(shape) if shape else 0),
    "sum": _reduction("sum", np.add)._replace(lower_complex=_lower_complex_sum),
    "prod": _reduction("prod", np.multiply),
    "max": _reduction("max", np.maximum),
    "min": _reduction("min", np.minimum),
    "argmax": _reduction("argmax", np.argmax),
    "argmin": _reduction("argmin", np.argmin),
    **{name: _sort(name) for name in SORTS},
    "einsum": Primitive(_lower_einsum, _run_einsum, _einsum_work, _lower_complex_einsum),
    # Views. In NumPy each gives a view too, which is how a lazy array's access map is applied to memory.
    "slice": Primitive(lambda site, x, key: x.slice(key), _run_slice, _no_work),
    "transpose": Primitive(lambda site, x, axes: x.transpose(axes), lambda site, x, axes: x.transpose(axes), _no_work),
    "reshape": Primitive(
        lambda site, x: build.reshape(x, site.shape, site.location), lambda site, x: x.reshape(site.shape), _no_work
    ),
    "broadcast": Primitive(
        lambda site, x: x.broadcast(site.shape), lambda site, x: np.broadcast_to(x, site.shape), _no_work
    ),
    "field": Primitive(lambda site, x, name: x[name], lambda site, x, name: x[name], _no_work),
    "real": Primitive(lambda site, x: x, lambda site, x: x.real, _no_work, lambda site, x: x.real),
    "imag": Primitive(
        lambda site, x: build.literal(0, x.dtype).broadcast(x.shape),
        lambda site, x: x.imag,
        _no_work,
        lambda site, x: x.imag(site.location),
    ),
    # `axes` has the operand's axis along which each new one slides.
    "window": Primitive(_lower_window, _run_window, _no_work),
    # `axes` has the result's axis for each of the operand's.
    "diagonal": Primitive(
        _lower_diagonal, lambda site, x, axes: np.einsum(x, list(axes), list(range(len(site.shape)))), _no_work
    ),
}

VIEWS = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.work is _no_work)
