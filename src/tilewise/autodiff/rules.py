"""The transpose of each primitive: from the cotangent of its result to that of one operand.

A rule in `RULES` is given a `Use`, the whole cotangent, and the step's attributes as keywords. It may return None for
zero. One in `PIECEWISE` is given a single piece, and returns pieces.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilewise.autodiff import program
from tilewise.autodiff.cotangents import Piece
from tilewise.autodiff.mirrors import symmetrised
from tilewise.autodiff.products import Extents, Product, apply, note_shortcut
from tilewise.autodiff.program import POSITION, UNIT, Box, Builder, Labels, labelled, shape_of, whole
from tilewise.autodiff.slopes import SLOPES, Slope, indicator
from tilewise.trace.layout import Shape

T = TypeVar("T")

_MOST_COMPARED = 4
"""So few terms for each row are placed by comparing positions, which fuses with its readers as a scatter does not."""


class Use(NamedTuple):
    """The operand at `place` of the step that makes `result`."""

    b: Builder
    result: int
    place: int

    @property
    def operands(self) -> tuple[int, ...]:
        return self.b.steps[self.result][1]

    @property
    def operand(self) -> int:
        return self.operands[self.place]

    @property
    def shape(self) -> Shape:
        return self.b.shape(self.operand)

    @property
    def result_shape(self) -> Shape:
        return self.b.shape(self.result)

    def read(self, value: int, names: Sequence[int] | None = None) -> Product:
        return Product.of(self.b, value, names)

    def broadcast(self) -> list[Product]:
        """The result and the operands of an elementwise step, on the result's axes."""
        return [self.read(value, self._trailing(value)) for value in (self.result, *self.operands)]

    def unbroadcast(self, cotangent: Product) -> Product:
        return self.gathered(cotangent, labelled(self.shape, self._trailing(self.operand)))

    def gathered(self, cotangent: Product, axes: Labels) -> Product:
        """`axes` has the result's axis for each of the operand's. The cotangent is summed over the others."""
        repeated = {axis: extent for axis, extent in enumerate(self.result_shape) if axis not in axes}
        return cotangent.summed(repeated).renamed({axis: own for own, axis in enumerate(axes)})

    def _trailing(self, value: int) -> range:
        return range(len(self.result_shape) - len(self.b.shape(value)), len(self.result_shape))


RULES: dict[str, Callable[..., Product | None]] = {}
PIECEWISE: dict[str, Callable[..., Iterator[Piece]]] = {}


def _rule(table: dict[str, Any], *names: str) -> Callable[[T], T]:
    def register(function: T) -> T:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def is_flat(name: str, place: int) -> bool:
    """Whether a primitive's derivative with respect to an operand is zero wherever it has one."""
    return name in SLOPES and SLOPES[name][place] is None


# Elementwise.


def _by_slope(slopes: Sequence[Slope], use: Use, cotangent: Product) -> Product:
    return use.unbroadcast(cotangent * slopes[use.place](*use.broadcast()))


RULES.update({name: functools.partial(_by_slope, slopes) for name, slopes in SLOPES.items()})  # type: ignore[arg-type]


@_rule(RULES, "where")
def _where(use: Use, cotangent: Product) -> Product:
    # Not a product with a mask, which would let NaN through from the side that was not chosen.
    choices = (cotangent, 0) if use.place == 1 else (0, cotangent)
    return use.unbroadcast(apply("where", use.broadcast()[1], *choices))


@_rule(RULES, "integer_power")
def _integer_power(use: Use, cotangent: Product, exponent: int, within: str) -> Product:
    z, x = use.broadcast()
    if exponent < 0:
        return cotangent * exponent * z / x
    lower = x if exponent == 2 else apply("integer_power", x, dtype=x.dtype, exponent=exponent - 1, within=within)
    return cotangent * exponent * lower


@_rule(RULES, "cast", "real")
def _cast(use: Use, cotangent: Product) -> Product:
    return cotangent.cast(use.b.dtype(use.operand))


@_rule(RULES, "imag")
def _imag(use: Use, cotangent: Product) -> Product:
    return _cast(use, cotangent) * (-1j if use.b.dtype(use.operand).kind == "c" else 0)


@_rule(RULES, "complex")
def _complex(use: Use, cotangent: Product) -> Product:
    return use.unbroadcast(_cast(use, cotangent * (1j if use.place else 1)))


@_rule(RULES, "update_part")
def _update_part(use: Use, cotangent: Product, part: str) -> Product:
    if use.place == 1:
        return _cast(use, cotangent * (1 if part == "real" else 1j))
    shape, part_dtype = use.shape, use.b.dtype(use.operands[1])
    operands = cotangent.dense(shape), use.b.full(0, shape, part_dtype)
    return use.read(use.b.add("update_part", operands, shape, cotangent.dtype, part=part))


@_rule(RULES, "conjugate")
def _conjugate(use: Use, cotangent: Product) -> Product:
    return _conjugated(cotangent)


@_rule(RULES, "absolute")
def _absolute(use: Use, cotangent: Product) -> Product | None:
    z, x = use.broadcast()
    if x.dtype.kind != "c":
        return RULES["fabs"](use, cotangent)
    return _cast(use, cotangent / apply("where", apply("equal", z, 0), 1, z)) * _conjugated(x)


def _conjugated(x: Product) -> Product:
    return apply("conjugate", x) if x.dtype.kind == "c" else x


# Views and pieces.


@_rule(RULES, "reshape")
def _reshape(use: Use, cotangent: Product) -> Product:
    """Factors that are constant along the axes that are split or merged stay as they are."""
    same = {axis: own for own, axis in enumerate(program.surviving_axes(use.shape, use.result_shape)) if axis != UNIT}
    kept, moved = cotangent.split(lambda factor: factor.varies <= same.keys())
    if not moved.factors:
        return kept.renamed(same)
    constant = same.keys() - moved.varies
    before = [1 if axis in constant else extent for axis, extent in enumerate(use.result_shape)]
    after = [1 if axis in map(same.get, constant) else extent for axis, extent in enumerate(use.shape)]
    return kept.renamed(same) * use.read(use.b.reshape(moved.dense(tuple(before)), after))


@_rule(RULES, "diagonal")
def _diagonal(use: Use, cotangent: Product, axes: Labels) -> Product:
    return _on_diagonal(cotangent.renamed({axis: axes.index(axis) for axis in axes}), axes, use.shape)


@_rule(RULES, "update_diagonal")
def _update_diagonal(use: Use, cotangent: Product, axes: Labels) -> Product:
    if use.place == 1:
        return use.read(cotangent.dense(use.result_shape), axes)
    off = apply("equal", _on_diagonal(cotangent.number(1), axes, use.shape), 0)
    return apply("where", off, cotangent, 0)


def _on_diagonal(cotangent: Product, names: Sequence[int], shape: Shape) -> Product:
    """Zero except where the axes of one name agree. The cotangent varies only along the first of each."""
    for axis, name in enumerate(names):
        if (first := names.index(name)) != axis and shape[axis] > 1:
            here, there = (Product.iota(cotangent.b, each, shape[axis]) for each in (first, axis))
            cotangent = apply("where", apply("equal", here, there), cotangent, 0)
    return cotangent


@_rule(RULES, "window")
def _window(use: Use, cotangent: Product, axes: Labels) -> Product:
    """`operand[p]` takes `cotangent[p - w, w]` for every offset `w`: reversed windows of the padded cotangent."""
    b, shape = use.b, list(use.result_shape)
    for axis in reversed(axes):
        offset, width = len(shape) - 1, shape[-1]
        constant, varying = cotangent.constant_along(axis)
        needed = [n if each == axis or each in varying.varies else 1 for each, n in enumerate(shape)]
        terms, box = varying.dense(tuple(needed)), whole(tuple(needed))
        needed[axis] += 2 * (width - 1)
        box = program.replaced(box, axis, range(width - 1, width - 1 + shape[axis]))
        padded = b.update(b.full(0, needed, cotangent.dtype), box, terms)
        needed[axis] = shape[axis] = shape[axis] + width - 1
        windows = b.add("window", [padded], (*needed, width), cotangent.dtype, axes=(axis,))
        flipped = use.read(b.along(windows, len(needed), range(width)[::-1]), (*range(len(needed)), offset))
        cotangent = (constant * flipped).summed({offset: shape.pop()})
    return cotangent


@_rule(PIECEWISE, "slice")
def _slice(use: Use, box: Box, cotangent: Product, key: Sequence[int | range | None]) -> Iterator[Piece]:
    result_axes = iter(range(len(box)))
    outer: list[range] = []
    names = {}
    for item in key:
        if isinstance(item, range):
            axis = next(result_axes)
            names[axis], step = len(outer), item.step * box[axis].step
            outer.append(range(item[box[axis].start], item[box[axis].start] + step * len(box[axis]), step))
        elif item is None:
            next(result_axes)
        else:
            outer.append(range(item, item + 1))
    yield tuple(outer), cotangent.renamed(names)


@_rule(PIECEWISE, "update")
def _update(use: Use, piece: Box, cotangent: Product, box: Box) -> Iterator[Piece]:
    b, to_old = use.b, use.place == 0
    if program.are_disjoint(piece, box):
        yield from [(piece, cotangent)] if to_old else []
    elif (inner := program.relative(piece, box)) is not None:
        yield from [] if to_old else [(inner, cotangent)]
    else:
        if (inner := program.relative(box, piece)) is None:
            padded = b.update(b.full(0, use.result_shape, cotangent.dtype), piece, cotangent.dense(shape_of(piece)))
            piece, inner, cotangent = whole(use.result_shape), box, use.read(padded)
        if to_old:
            zeros = b.full(0, shape_of(inner), cotangent.dtype)
            yield piece, use.read(b.update(cotangent.dense(shape_of(piece)), inner, zeros))
        else:
            yield whole(use.shape), cotangent.window(inner)


@_rule(RULES, "concatenate")
def _concatenate(use: Use, cotangent: Product, axis: int) -> Product:
    start = sum(use.b.shape(value)[axis] for value in use.operands[: use.place])
    return cotangent.window(program.replaced(whole(use.shape), axis, range(start, start + use.shape[axis])))


# Reductions.


def _spread(use: Use, axes: Sequence[int]) -> Labels:
    """The operand's axis for each of a reduction's result."""
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(use.shape))
    names = program.matching_axes(use.result_shape, kept)
    assert names is not None
    return names


@_rule(RULES, "sum")
def _sum(use: Use, cotangent: Product, axes: Labels) -> Product:
    return cotangent.renamed(_spread(use, axes))


@_rule(RULES, "max", "min")
def _extreme(use: Use, cotangent: Product, axes: Labels) -> Product:
    """Elements that tie share the cotangent."""
    x = use.read(use.operand)
    chosen = indicator(apply("equal", x, use.read(use.result, _spread(use, axes))), x)
    return _sum(use, cotangent, axes) / chosen.summed({axis: use.shape[axis] for axis in axes}) * chosen


@_rule(RULES, "prod")
def _prod(use: Use, cotangent: Product, axes: Labels) -> Product:
    """The product of the others is that of those before times that of those after. A quotient would fail at zero."""
    b, x, cotangent = use.b, use.operand, _sum(use, cotangent, axes)
    for axis in sorted(axes, reverse=True):
        before = _shifted(b, _scan(b, "prod", x, axis), axis, 1, 1)
        after = _shifted(b, _scan(b, "prod", x, axis, backward=True), axis, -1, 1)
        cotangent = (cotangent * use.read(before) * use.read(after)).settled()
        x = b.add("prod", [x], (*b.shape(x)[:axis], 1, *b.shape(x)[axis + 1 :]), b.dtype(x), axes=(axis,))
    return cotangent


@_rule(RULES, "einsum")
def _einsum(
    use: Use, cotangent: Product, labels: Sequence[Labels], numpy: Sequence[Any], **hints: object
) -> Product | None:
    b, own = use.b, labelled(use.shape, labels[use.place])
    extents = {
        label: extent
        for value, names in zip(use.operands, labels, strict=False)
        for label, extent in zip(names, b.shape(value), strict=True)
        if extent != 1
    }
    frame = {label: own.index(label) if label in own else len(own) + n for n, label in enumerate(extents)}
    *names, result_names = ([frame.get(label, UNIT) for label in each] for each in labels)
    operands = [use.read(value, each) for value, each in zip(use.operands, names, strict=True)]
    conjugates = cotangent.dtype.kind == "c" and numpy[0] in (np.vdot, np.vecdot)
    operands[0] = _conjugated(operands[0]) if conjugates else operands[0]
    cotangent, result = cotangent.renamed(result_names), use.read(use.result, result_names)
    if len(operands) == 2 and (both := symmetrised(cotangent, operands[0], operands[1], result)):
        if use.place:
            return None
        cotangent = both
    product = math.prod(operands[: use.place] + operands[use.place + 1 :], start=cotangent)
    found = product.summed({frame[label]: extent for label, extent in extents.items() if label not in own})
    if conjugates and use.place == 0:
        return _conjugated(found)
    note_shortcut(found, operands[use.place], cotangent, result)
    return _on_diagonal(found, own, use.shape)


# Scans.


def _scan(b: Builder, reducer: str, x: int, axis: int, backward: bool = False) -> int:
    order = range(b.shape(x)[axis])[:: -1 if backward else 1]
    scanned = b.add("scan", [b.along(x, axis, order)], b.shape(x), b.dtype(x), reducer=reducer, axis=axis)
    return b.along(scanned, axis, order)


def _shifted(b: Builder, x: int, axis: int, distance: int, fill: int) -> int:
    """`result[i] = x[i - distance]`, and `fill` where there is none."""
    positions, filled = range(b.shape(x)[axis]), b.full(fill, b.shape(x), b.dtype(x))
    sources, targets = positions[: -abs(distance)], positions[abs(distance) :]
    sources, targets = (sources, targets) if distance > 0 else (targets, sources)
    if not sources:
        return filled
    return b.update(filled, program.replaced(whole(b.shape(x)), axis, targets), b.along(x, axis, sources))


@_rule(RULES, "scan")
def _scan_rule(use: Use, cotangent: Product, reducer: str, axis: int) -> Product:
    b, shape = use.b, use.shape
    if reducer == "sum":
        constant, varying = cotangent.constant_along(axis)
        needed = tuple(n if each == axis or each in varying.varies else 1 for each, n in enumerate(shape))
        return constant * use.read(_scan(b, "sum", varying.dense(needed), axis, backward=True))
    if reducer == "prod":
        # `later[i] = cotangent[i] + x[i + 1] * later[i + 1]`, solved by doubling. A quotient would fail at zero.
        later, link = cotangent, use.read(_shifted(b, use.operand, axis, -1, 0))
        for distance in (2**level for level in range((shape[axis] - 1).bit_length())):
            later += link * use.read(_shifted(b, later.dense(shape), axis, -distance, 0))
            link = apply("multiply", link, use.read(_shifted(b, link.dense(shape), axis, -distance, 0)))
        return later * use.read(_shifted(b, use.result, axis, 1, 1))
    # Each running extreme comes from the latest element that attains it.
    attains = apply("equal", use.read(use.operand), use.read(use.result))
    latest = _scan(b, "max", apply("where", attains, Product.iota(b, axis, shape[axis]), 0).dense(shape), axis)
    return _sent_along(axis, use.read(latest), cotangent, shape, shape[axis])


# Positions that are data.


@_rule(PIECEWISE, "sort")
def _sort(use: Use, box: Box, cotangent: Product, axis: int, **others: Any) -> Iterator[Piece]:
    """Only the positions at the box are read, so the ends of a sort compile in both directions."""
    others = {"kind": "stable", "order": tuple(range(len(box))), "called": others["called"]}
    positions = use.b.add("argsort", [use.operand], use.shape, POSITION, axis=axis, **others)
    sent = _sent_along(axis, use.read(use.b.window(positions, box)), cotangent, shape_of(box), use.shape[axis])
    yield program.replaced(box, axis, range(use.shape[axis])), sent


def _sent_along(axis: int, positions: Product, terms: Product, shape: Shape, extent: int) -> Product:
    """Each term added at its position along `axis`, which in the result has this extent."""
    others = {each: n for each, n in enumerate(shape) if each != axis}
    names = [len(shape) if each == axis else each for each in range(len(shape))]
    return _scattered(
        {axis: (positions.renamed(names), extent)}, terms.renamed(names), {len(shape): shape[axis]}, others
    )


def _scattered(bins: Mapping[int, tuple[Product, int]], terms: Product, over: Extents, others: Extents) -> Product:
    """Sum the terms over some labels, into new ones. `bins` has the positions along each new label, and its extent."""
    b, count = terms.b, math.prod(over.values())
    clamped = {label: apply("minimum", apply("maximum", at, 0), n - 1) for label, (at, n) in bins.items() if n > 1}
    if count <= _MOST_COMPARED or not clamped:
        for label, at in clamped.items():
            terms = apply("where", apply("equal", Product.iota(b, label, bins[label][1]), at), terms, 0)
        return terms.summed(over)
    extents = [bins[label][1] for label in clamped]
    flat, *later = clamped.values()
    for at, extent in zip(later, extents[1:], strict=True):
        flat = flat * extent + at
    shape, names = (*over.values(), *others.values()), (*over, *others)
    operands = [b.reshape(each.dense(shape, names), (count, *others.values())) for each in (flat, terms)]
    sums = b.add("scatter", operands, (math.prod(extents), *others.values()), terms.dtype, reducer="sum")
    return Product.of(b, b.reshape(sums, (*extents, *others.values())), (*clamped, *others))


@_rule(RULES, "gather")
def _gather(use: Use, cotangent: Product) -> Product:
    """An axis that is indexed by its own `arange` is not scattered along, so the result can be tiled along it."""
    b, positions, rank = use.b, use.operands[1:], len(use.shape)
    leading = b.shape(positions[0])
    names = [rank + axis for axis in range(len(leading))]
    picked = {}
    for axis, value in enumerate(positions):
        (factor,) = use.read(value).factors
        name, _, attributes, shape, _ = b.steps[factor.value]
        counts = (name, dict(attributes), shape) == ("iota", {"start": 0, "step": 1}, (use.shape[axis],))
        if counts and factor.varies and names[factor.labels[0]] >= rank:
            names[factor.labels[0]] = axis
        else:
            picked[axis] = value
    bins = {axis: (use.read(value, names), use.shape[axis]) for axis, value in picked.items()}
    over = {name: extent for name, extent in zip(names, leading, strict=True) if name >= rank}
    others = {axis: extent for axis, extent in enumerate(use.shape) if axis not in bins}
    return _scattered(bins, cotangent.renamed([*names, *range(len(positions), rank)]), over, others)


@_rule(RULES, "scatter")
def _scatter(use: Use, cotangent: Product, reducer: str) -> Product:
    b, shape, x = use.b, use.shape, use.read(use.operand)

    def at_bin(per_bin: Product) -> Product:
        others = [Product.iota(b, axis, shape[axis]).dense(shape) for axis in range(1, len(shape))]
        return use.read(b.add("gather", [per_bin.dense(use.result_shape), use.operands[0], *others], shape, x.dtype))

    def by_bin(reducer: str, terms: Product) -> Product:
        operands = use.operands[0], terms.dense(shape)
        return use.read(b.add("scatter", operands, use.result_shape, x.dtype, reducer=reducer))

    if reducer == "sum":
        return at_bin(cotangent)
    if reducer != "prod":
        chosen = indicator(apply("equal", x, at_bin(use.read(use.result))), x)
        return at_bin(cotangent / by_bin("sum", chosen)) * chosen
    # The other zeros of the bin count by their sum if there is one, so that second derivatives hold too.
    is_zero = apply("equal", x, 0)
    nonzero, zero, counted = apply("where", is_zero, 1, x), apply("where", is_zero, x, 0), indicator(is_zero, x)
    count, left = (at_bin(by_bin("sum", terms)) - terms for terms in (counted, zero))
    zeros = apply("where", apply("equal", count, 0), 1, apply("where", apply("equal", count, 1), left, 0))
    return at_bin(cotangent * by_bin("prod", nonzero)) / nonzero * zeros
