"""Complex arrays as pairs of real views, so that the graph and all that follows it stay real.

In memory a complex array is a real one with a trailing axis of extent 2. A pair that still lies that way is
*interleaved*: what treats both parts alike is then one operation on contiguous elements. Operands come with exactly the
dtypes that an operation takes, as in `build`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph import index as ix
from tilewise.graph.nodes import Literal, Read, Shape
from tilewise.graph.signs import vanishes
from tilewise.graph.view import View

PART_DTYPES = {"complex64": "float32", "complex128": "float64"}
"""The complex dtypes that compile, each with that of its parts."""


@dataclass(frozen=True, slots=True)
class Pair:
    """`real + 1j * stored`, or its conjugate. The flag lets a contraction take the sign in without a copy."""

    real: View
    stored: View
    conjugated: bool = False

    @classmethod
    def of(cls, interleaved: View, conjugated: bool = False) -> Pair:
        """From a view whose last axis runs over the parts."""
        whole = [range(extent) for extent in interleaved.shape[:-1]]
        return cls(interleaved.slice([*whole, 0]), interleaved.slice([*whole, 1]), conjugated)

    @classmethod
    def from_real(cls, real: View) -> Pair:
        return cls(real, build.literal(0, real.dtype).broadcast(real.shape))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def is_real(self) -> bool:
        return isinstance(self.stored.element, Literal) and self.stored.element.value == 0

    def imag(self, location: Location | None) -> View:
        return build.apply("negative", self.stored, location=location) if self.conjugated else self.stored

    def conjugate(self) -> Pair:
        return Pair(self.real, self.stored, not self.conjugated)

    def each(self, function: Callable[[View], View]) -> Pair:
        """Apply to both parts what commutes with negation, such as a view."""
        return Pair(function(self.real), function(self.stored), self.conjugated)

    def in_place(self) -> View | None:
        """The stored parts along a last axis, if they are reads of one value at a constant distance."""
        first, second = self.real.element, self.stored.element
        if not (isinstance(first, Read) and isinstance(second, Read)):
            return None
        if (first.source, first.part) != (second.source, second.part):
            return None
        gaps = [later - earlier for earlier, later in zip(first.index, second.index, strict=True)]
        if any(gap.terms for gap in gaps):
            return None
        part = ix.axis(len(self.shape), 2)
        index = tuple(start + part * gap.offset for start, gap in zip(first.index, gaps, strict=True))
        return View((*self.shape, 2), Read(first.source, index, first.part))

    def interleaved(self, location: Location | None) -> View:
        """The real and the imaginary part along a last axis."""
        lying = None if self.conjugated else self.in_place()
        return lying or build.stack([self.real, self.imag(location)], location)


def apply(op: str, *operands: Pair, location: Location | None) -> Pair | View:
    """One of `UFUNCS`, elementwise, with broadcasting."""
    if op == "conjugate":
        return operands[0].conjugate()
    if op in _PARTWISE and not any(x.conjugated for x in operands):
        lying = [view for x in operands if (view := x.in_place())]
        if len(lying) == len(operands):
            return Pair.of(build.apply(op, *lying, location=location))
    parts = [part for x in operands for part in (x.real, x.imag(location))]
    return _FORMULAS[op](functools.partial(_real, location), *parts)


def where(condition: View, chosen: Pair, otherwise: Pair, location: Location | None) -> Pair:
    choose = functools.partial(build.apply, "where", condition, location=location)
    return Pair(choose(chosen.real, otherwise.real), choose(chosen.imag(location), otherwise.imag(location)))


def cast(x: Pair | View, dtype: str, location: Location | None) -> Pair | View:
    """To a complex dtype, or from one to bool."""
    if isinstance(x, View):
        return Pair.from_real(build.cast(x, PART_DTYPES[dtype], location))
    if dtype == "bool":
        return build.apply("logical_or", x.real, x.stored, location=location)
    convert = functools.partial(build.cast, dtype=PART_DTYPES[dtype], location=location)
    return Pair.of(convert(lying), x.conjugated) if (lying := x.in_place()) else x.each(convert)


def total(x: Pair, axes: Collection[int], location: Location | None) -> Pair:
    """The sum over `axes`."""
    add_up = functools.partial(build.reduce, "sum", axes=axes, location=location)
    if not x.conjugated and (lying := x.in_place()):
        return Pair.of(add_up(lying))
    return Pair(add_up(x.real), add_up(x.imag(location)))


_Real = Callable[..., View]
"""`_real`, at some location."""


def _real(location: Location | None, op: str, *operands: View | float) -> View:
    """A real operation, in which a number takes the dtype of the last view."""
    dtype = [x.dtype for x in operands if isinstance(x, View)][-1]
    views = (x if isinstance(x, View) else build.literal(x, dtype) for x in operands)
    return build.apply(op, *views, location=location)


def _partwise(op: str) -> Callable[..., Pair]:
    return lambda f, *parts: Pair(f(op, *parts[::2]), f(op, *parts[1::2]))


def _multiply(f: _Real, a: View, b: View, c: View, d: View) -> Pair:
    return Pair(f("subtract", f("multiply", a, c), f("multiply", b, d)), _dot(f, a, d, b, c))


def _dot(f: _Real, a: View, b: View, c: View, d: View) -> View:
    return f("add", f("multiply", a, b), f("multiply", c, d))


def _divide(f: _Real, a: View, b: View, c: View, d: View) -> Pair:
    """Smith's method, as in NumPy: the divisor is scaled by its larger part, so that no square overflows."""
    wide = f("greater_equal", f("absolute", c), f("absolute", d))
    is_real = d.element is build.literal(0, d.dtype).element

    def ordered(x: View, y: View) -> tuple[View, View]:
        return (x, y) if is_real else (f("where", wide, x, y), f("where", wide, y, x))

    larger, smaller = ordered(c, d)
    ratio = f("divide", smaller, larger)
    u, v = ordered(build.literal(1, ratio.dtype), ratio)
    by_zero = f("logical_and", wide, f("equal", c, 0))
    scale = f("where", by_zero, np.inf, f("reciprocal", f("add", larger, f("multiply", smaller, ratio))))
    real = f("where", by_zero, a, _dot(f, a, u, b, v))
    imag = f("where", by_zero, b, f("subtract", f("multiply", b, u), f("multiply", a, v)))
    return Pair(f("multiply", real, scale), f("multiply", imag, scale))


def _reciprocal(f: _Real, a: View, b: View) -> Pair:
    wide = f("less_equal", f("absolute", b), f("absolute", a))
    larger, smaller = f("where", wide, a, b), f("where", wide, b, a)
    ratio = f("divide", smaller, larger)
    divisor = f("add", larger, f("multiply", smaller, ratio))
    u, v = f("where", wide, 1, ratio), f("where", wide, ratio, 1)
    return Pair(f("divide", u, divisor), f("divide", f("negative", v), divisor))


def _scaled(f: _Real, a: View, b: View) -> tuple[View, View, View]:
    """`n`, and the parts times `4**n`, whose modulus neither overflows nor is subnormal."""
    info, size = np.finfo(a.dtype), f("fmax", f("absolute", a), f("absolute", b))
    huge, tiny = f("greater", size, float(info.max) / 4), f("less", size, float(info.smallest_normal) * 4)
    n = f("where", huge, -1, f("where", tiny, 32, build.literal(0, a.dtype)))
    factor = f("where", huge, 0.25, f("where", tiny, 4.0**32, build.literal(1, a.dtype)))
    return n, f("multiply", a, factor), f("multiply", b, factor)


def _sqrt(f: _Real, a: View, b: View) -> Pair:
    """The larger part comes from a sum without cancellation, and the smaller from their product."""
    n, x, y = _scaled(f, a, b)
    larger = f("sqrt", f("multiply", f("add", f("absolute", x), f("hypot", x, y)), 0.5))
    larger = f(
        "multiply", larger, f("where", f("less", n, 0), 2, f("where", f("greater", n, 0), 2.0**-32, f("add", n, 1)))
    )
    smaller = f("where", f("equal", larger, 0), 0, f("divide", f("absolute", b), f("add", larger, larger)))
    smaller, left = f("where", f("isinf", b), np.inf, smaller), f("less", a, 0)
    larger = f("where", f("isinf", b), np.inf, larger)
    return Pair(f("where", left, smaller, larger), f("copysign", f("where", left, larger, smaller), b))


def _log(factor: float) -> Callable[..., Pair]:
    def formula(f: _Real, a: View, b: View) -> Pair:
        n, x, y = _scaled(f, a, b)
        modulus = f("hypot", x, y)
        far = f("subtract", f("log", modulus), f("multiply", n, float(np.log(4))))
        # Near the unit circle the logarithm of a rounded modulus would have few correct digits.
        larger, smaller = (f(op, f("absolute", a), f("absolute", b)) for op in ("maximum", "minimum"))
        excess = _dot(f, f("subtract", larger, 1), f("add", larger, 1), smaller, smaller)
        is_near = f("less", f("absolute", f("subtract", modulus, 1.1)), 0.4)
        real = f("where", is_near, f("multiply", f("log1p", excess), 0.5), far)
        return Pair(f("multiply", real, factor), f("multiply", f("arctan2", b, a), factor))

    return formula


def _log1p(f: _Real, a: View, b: View) -> Pair:
    a = f("add", a, 1)
    return Pair(f("log", f("hypot", a, b)), f("arctan2", b, a))


def _expm1(f: _Real, a: View, b: View) -> Pair:
    half = f("sin", f("multiply", b, 0.5))
    real = _dot(f, f("expm1", a), f("cos", b), f("multiply", half, -2), half)
    return Pair(real, f("multiply", f("exp", a), f("sin", b)))


def _hyperbolic(f: _Real, a: View, b: View, odd: bool) -> Pair:
    """`sinh` or `cosh`. As in `_exp`, a large factor is applied in two halves, and a zero needs no other factor."""
    large = f("greater", f("absolute", a), int(np.log(np.finfo(a.dtype).max)))
    root = f("where", large, f("exp", f("multiply", f("absolute", a), 0.5)), 1)
    half = f("multiply", root, 0.5)
    sinh, cosh = f("where", large, f("copysign", half, a), f("sinh", a)), f("where", large, half, f("cosh", a))

    def product(size: View, wave: View) -> View:
        plain = f("multiply", f("multiply", size, wave), root)
        zero = f("multiply", f("copysign", 0, size), f("copysign", 0, wave))
        return f("where", f("logical_or", f("equal", size, 0), f("equal", wave, 0)), zero, plain)

    real, imag = product(sinh if odd else cosh, f("cos", b)), product(cosh if odd else sinh, f("sin", b))
    return Pair(f("where", f("logical_and", f("isinf", a), f("logical_not", f("isfinite", b))), np.inf, real), imag)


def _sin(f: _Real, a: View, b: View) -> Pair:
    turned = _hyperbolic(f, b, a, odd=True)
    return Pair(turned.stored, turned.real)


def _ordering(strict: str, last: str) -> Callable[..., View]:
    """By the real parts and then the imaginary ones. A NaN anywhere makes it false."""

    def formula(f: _Real, a: View, b: View, c: View, d: View) -> View:
        numbers = f("logical_not", f("logical_or", f("isnan", b), f("isnan", d)))
        tied = f("logical_and", f("equal", a, c), f(last, b, d))
        return f("logical_or", f("logical_and", f(strict, a, c), numbers), tied)

    return formula


def _of_truths(op: str) -> Callable[..., View]:
    return lambda f, *parts: f(op, *(f("logical_or", a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)))


def _exp(f: _Real, a: View, b: View) -> Pair:
    if vanishes(a.element):  # Adding it passes on a NaN.
        return Pair(f("add", f("cos", b), a), f("where", f("equal", b, 0), b, f("add", f("sin", b), a)))
    # The modulus may overflow where a part does not, so a large one is applied as two factors.
    large = f("greater", a, int(np.log(np.finfo(a.dtype).max)))
    first = f("exp", f("where", large, f("multiply", a, 0.5), a))
    second = f("where", large, first, 1)
    real, imag = (f("multiply", f("multiply", first, f(wave, b)), second) for wave in ("cos", "sin"))
    # As in C: a modulus of zero or infinity needs no angle, and a real number stays real.
    no_angle = f("logical_and", f("isinf", a), f("logical_not", f("isfinite", b)))
    imag = f("where", f("logical_and", no_angle, f("less", a, 0)), 0, imag)
    return Pair(f("where", no_angle, first, real), f("where", f("equal", b, 0), b, imag))


_PARTWISE = ("add", "subtract", "negative", "positive", "rint")

_FORMULAS: dict[str, Callable[..., Pair | View]] = {
    **{op: _partwise(op) for op in _PARTWISE},
    "multiply": _multiply,
    "square": lambda f, a, b: _multiply(f, a, b, a, b),
    "divide": _divide,
    "reciprocal": _reciprocal,
    "absolute": lambda f, a, b: f("hypot", a, b),
    "sqrt": _sqrt,
    "log": _log(1),
    "log2": _log(float(np.log2(np.e))),
    "log10": _log(float(np.log10(np.e))),
    "log1p": _log1p,
    "expm1": _expm1,
    "exp2": lambda f, *parts: _exp(f, *(f("multiply", part, float(np.log(2))) for part in parts)),
    "sinh": functools.partial(_hyperbolic, odd=True),
    "cosh": functools.partial(_hyperbolic, odd=False),
    "sin": _sin,
    "cos": lambda f, a, b: _hyperbolic(f, f("negative", b), a, odd=False),
    "isnan": lambda f, a, b: f("logical_or", f("isnan", a), f("isnan", b)),
    "isinf": lambda f, a, b: f("logical_or", f("isinf", a), f("isinf", b)),
    "isfinite": lambda f, a, b: f("logical_and", f("isfinite", a), f("isfinite", b)),
    **{
        f"{op}{or_equal}": _ordering(op, f"{op}{or_equal}") for op in ("less", "greater") for or_equal in ("", "_equal")
    },
    **{f"logical_{op}": _of_truths(f"logical_{op}") for op in ("and", "or", "xor", "not")},
    "exp": _exp,
    "equal": lambda f, a, b, c, d: f("logical_and", f("equal", a, c), f("equal", b, d)),
    "not_equal": lambda f, a, b, c, d: f("logical_or", f("not_equal", a, c), f("not_equal", b, d)),
}
"""Each takes a way to apply real operations, and then the two parts of each operand."""

UFUNCS = frozenset({*_FORMULAS, "conjugate"})
"""The names of NumPy's ufuncs that compile for complex operands."""
