"""Sine, cosine, tangent and their inverses.

The first three subtract a multiple of pi or pi/2, which is held to about three times the dtype's precision. Lanes
too large for that go to the C library, behind a branch that is rarely taken.
"""

import math

from tilewise.ir.builder import Term
from tilewise.loops.vector_math import coefficients
from tilewise.loops.vector_math.floats import Floats

# By dtype and by whether multiply-adds are fused. Unfused, the multiple must be short enough for exact products.
_LIMITS = {
    ("float32", True): 2.0**18,
    ("float32", False): 6400.0,
    ("float64", True): 2.0**40,
    ("float64", False): 1.6e6,
}


def sin(f: Floats, x: Term) -> Term:
    if not (f.single or f.fma):
        return _unless_huge(f, "sin", x, _by_quadrant(f, x, 0))
    n, word = f.nearest(x, 1 / math.pi)
    return _unless_huge(f, "sin", x, _half_wave(f, f.reduce(x, n, _pi(f)), word))


def cos(f: Floats, x: Term) -> Term:
    if not (f.single or f.fma):
        return _unless_huge(f, "cos", x, _by_quadrant(f, x, 1))
    n, word = f.nearest(f.b.muladd(f.abs(x), 1 / math.pi, 0.5), 1)
    return _unless_huge(f, "cos", x, _half_wave(f, f.reduce(f.abs(x), n - 0.5, _pi(f)), word))


def tan(f: Floats, x: Term) -> Term:
    if not f.single:
        return _unless_huge(f, "tan", x, f.unless_tiny(x, _tan_double(f, x)))
    r, word = _quadrant(f, x, 0)
    tangent = f.odd_series(r, coefficients.TAN)
    return _unless_huge(f, "tan", x, f.select((word & 1).ne(0), -1 / tangent, tangent))


def _tan_double(f: Floats, x: Term) -> Term:
    """The quotient of a sine and a cosine, each with a tail."""
    n, word = f.nearest(x, 2 / math.pi)
    first, *middle, last = (-part / 2 for part in _pi(f))
    r, tail = f.b.muladd(n, first, x), n * last
    for part in middle:
        product = n * part
        r, lost = f.exact_sum(r, product)
        tail = tail + (lost + f.b.muladd(n, part, -product) if f.fma else lost)
    r, tail = f.ordered_sum(r, tail)
    square = r * r
    sine_tail = f.b.muladd(square * -0.5, tail, tail)
    sine = r, f.b.muladd(square * r, f.polynomial(square, coefficients.SIN_QUARTER), sine_tail)
    cosine = f.constant(1), f.b.muladd(square, f.polynomial(square, coefficients.COS_QUARTER), -r * tail)
    odd = (word & 1).ne(0)
    top, top_tail = (f.select(odd, -c, s) for s, c in zip(sine, cosine, strict=True))
    bottom, bottom_tail = (f.select(odd, s, c) for s, c in zip(sine, cosine, strict=True))
    return f.quotient((top, top_tail), f.ordered_sum(bottom, bottom_tail))


def atan(f: Floats, x: Term) -> Term:
    """`k * pi/4 + atan(t)`, where `t` is `x`, `(x - 1) / (x + 1)` or `-1 / x`, whichever keeps it within 1/2."""
    size = f.abs(x)
    beyond_half, beyond_two = size > 0.5, size > 2
    step, kept = f.select(beyond_half, 1, 0), f.select(beyond_two, 0, size)
    t = (kept - step) / f.select(beyond_two, size, f.select(beyond_half, size, 0) + 1)
    return f.times_sign(_octants(f, f.select(beyond_two, 2, step), t), x)


def atan2(f: Floats, y: Term, x: Term) -> Term:
    """As `atan`, with one division for both the ratio and `t`."""
    rise, run = f.abs(y), f.abs(x)
    # Of infinities only the direction matters, and the sum of two large numbers must not overflow.
    endless = rise.eq(math.inf) | run.eq(math.inf)
    factor = f.select(endless, 0, f.select((rise > 1) & (run > 1), 0.25, 1))
    rise, run = (f.select(side.eq(math.inf), 1, side * factor) for side in (rise, run))
    beyond_half, beyond_two = rise + rise > run, rise > run + run
    top = f.select(beyond_two, -run, f.select(beyond_half, rise - run, rise))
    bottom = f.select(beyond_two, rise, f.select(beyond_half, rise + run, f.select(run.eq(0), 1, run)))
    k, t = f.select(beyond_two, 2, f.select(beyond_half, 1, 0)), top / bottom
    behind = f.times_sign(f.constant(1), x)
    return f.times_sign(_octants(f, f.b.muladd(k - 2, behind, 2), t * behind), y)


def _octants(f: Floats, k: Term, t: Term) -> Term:
    """`k * pi/4 + atan(t)`."""
    large, small = (part / 4 for part in coefficients.PI[f.dtype][:2])
    square = t * t
    return f.b.muladd(k, large, t) + f.b.muladd(square * t, f.polynomial(square, coefficients.ATAN), k * small)


def asin(f: Floats, x: Term) -> Term:
    near = f.abs(x) < 0.5
    return f.times_sign(_arc(f, x, near, f.select(near, 0, 1), f.select(near, 1, -2)), x)


def acos(f: Floats, x: Term) -> Term:
    near = f.abs(x) < 0.5
    k = f.select(near, 1, f.select(x < 0, 2, 0))
    return _arc(f, x, near, k, f.times_sign(f.select(near, -1, 2), x))


def _arc(f: Floats, x: Term, near: Term, k: Term, factor: Term) -> Term:
    """`k * pi/2 + factor * asin(s)`, where `s` is `|x|` if that is `near` zero, and otherwise `sqrt((1 - |x|) / 2)`."""
    square = f.select(near, x * x, f.b.muladd(f.abs(x), -0.5, 0.5))
    s = f.select(near, f.abs(x), f.b.op("sqrt", square)) * factor
    large, small = (part / 2 for part in coefficients.PI[f.dtype][:2])
    head, lost = f.ordered_sum(k * large, s)
    return head + f.b.muladd(square * s, f.polynomial(square, coefficients.ASIN), f.b.muladd(k, small, lost))


def _pi(f: Floats) -> tuple[float, ...]:
    return (coefficients.PI if f.fma else coefficients.PI_UNFUSED)[f.dtype]


def _half_wave(f: Floats, r: Term, word: Term) -> Term:
    """`sin(r)` for `|r| <= pi/2`, negated where `word` is odd.

    No clamp keeps it within 1: next to pi/2, the errors before the last rounding are too small to carry it over.
    In float32 that holds only for these very coefficients, and the tests check it.
    """
    r = f.flip(r, word << (f.width - 1))
    if f.single:
        return f.odd_series(r, coefficients.SIN_LOWERED if f.fma else coefficients.SIN)
    # The cubic term is large here, and is kept apart so that it is rounded once.
    cubic, *higher = coefficients.SIN[f.dtype]
    square = r * r
    fourth = square * square
    return f.b.muladd(f.b.muladd(square, cubic, fourth * f.even_and_odd(square, fourth, higher)), r, r)


def _quadrant(f: Floats, x: Term, offset: int) -> tuple[Term, Term]:
    """`x - n * pi/2` within pi/4, and a word that ends in `n + offset`."""
    n, word = f.nearest(x, 2 / math.pi, offset)
    return f.reduce(x, n, [part / 2 for part in _pi(f)]), word


def _by_quadrant(f: Floats, x: Term, offset: int) -> Term:
    """`sin(x + offset * pi/2)` from two short polynomials, since one over a half wave needs fused multiply-adds."""
    r, word = _quadrant(f, x, offset)
    square = r * r
    cosine = f.b.muladd(square, f.polynomial(square, coefficients.COS_QUARTER), 1)
    result = f.select((word & 1).ne(0), cosine, f.odd_series(r, coefficients.SIN_QUARTER))
    return f.flip(result, (word << (f.width - 2)) & f.sign_mask)


def _unless_huge(f: Floats, name: str, x: Term, reduced: Term) -> Term:
    return f.unless(f.abs(x) > _LIMITS[f.dtype, f.fma], reduced, name, x)
