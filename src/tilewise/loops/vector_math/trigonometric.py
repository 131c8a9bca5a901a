"""Sine, cosine, tangent and arctangent.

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
    r, word = _quadrant(f, x, 0)
    tangent = f.odd_series(r, coefficients.TAN)
    return _unless_huge(f, "tan", x, f.select((word & 1).ne(0), -1 / tangent, tangent))


def atan(f: Floats, x: Term) -> Term:
    """`k * pi/4 + atan(t)`, where `t` is `x`, `(x - 1) / (x + 1)` or `-1 / x`, whichever keeps it within 1/2."""
    size = f.abs(x)
    beyond_half, beyond_two = size > 0.5, size > 2
    step, kept = f.select(beyond_half, 1, 0), f.select(beyond_two, 0, size)
    t = (kept - step) / f.select(beyond_two, size, f.select(beyond_half, size, 0) + 1)
    k = f.select(beyond_two, 2, step)
    large, small = (part / 4 for part in coefficients.PI[f.dtype][:2])
    square = t * t
    rest = f.b.muladd(square * t, f.polynomial(square, coefficients.ATAN), k * small)
    return f.times_sign(f.b.muladd(k, large, t) + rest, x)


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
    b = f.b
    huge = f.abs(x) > _LIMITS[f.dtype, f.fma]
    result = b.declare(reduced)
    with b.when(b.any(huge), rare=True):
        b.assign(result, b.select(huge, b.op(name, x), reduced))
    return result
