"""Exponentials and hyperbolic functions, without branches.

Each writes its argument as `n * log(2) + r` with `|r| <= log(2) / 2`, takes a polynomial in `r`, and makes `2**n` from
bits. Arguments are first clamped to where the result stops changing, which also deals with infinities.
"""

import math

from tilewise.ir.builder import Term
from tilewise.loops.vector_math import coefficients
from tilewise.loops.vector_math.coefficients import Table
from tilewise.loops.vector_math.floats import Floats

_LN2 = math.log(2)


def exp(f: Floats, x: Term) -> Term:
    x = f.at_most(f.at_least(x, -f.depth * _LN2), (f.bias + 1.25) * _LN2)
    n, word = f.nearest(x, 1 / _LN2, f.depth)
    return _scaled(f, f.reduce(x, n, coefficients.LN2[f.dtype]), word, coefficients.EXP, coefficients.EXP_THIRDS)


def exp_nonpositive(f: Floats, x: Term) -> Term:
    """With no large results, one factor can hold the power. The polynomial has the part that may be subnormal."""
    x = f.at_least(x, -f.depth * _LN2)
    n, word = f.nearest(x, 1 / _LN2, f.depth)
    r, small = f.reduce(x, n, coefficients.LN2[f.dtype]), 2.0 ** (f.bias - f.depth)
    series = f.polynomial(r, {f.dtype: tuple(small * each for each in coefficients.EXP[f.dtype])})
    return f.b.muladd(series, r, small) * f.from_bits(word << f.fraction_bits)


def exp2(f: Floats, x: Term) -> Term:
    x = f.at_most(f.at_least(x, -f.depth), f.bias + 1.25)
    n, word = f.nearest(x, 1, f.depth)
    return _scaled(f, x - n, word, coefficients.EXP2, coefficients.EXP2_THIRDS)


def _scaled(f: Floats, r: Term, word: Term, whole: Table, thirds: Table) -> Term:
    """`2**n` times a polynomial in `r`, where `word` ends in `n + depth`.

    The power comes as two factors, so that a result may be subnormal or overflow. Shifted one bit short of the
    exponent field, an integer reads as 2 to its half, times 1.5 if it is odd. Of two integers an odd distance apart
    just one is odd, so the factors always multiply to `1.5 * 2**n`. At the lower clamp `low` is exactly zero: very
    negative arguments cause no underflow, which some processors take a hundred cycles over.
    """
    if not (f.single and f.fma):
        return scale(f, f.b.muladd(f.polynomial(r, whole), r, 1), word)
    # There is room for one more rounding, so the polynomial takes care of the 1.5.
    high, low = _factors(f, word)
    return f.b.muladd(f.polynomial(r, thirds), r, 2 / 3) * f.from_bits(high) * f.from_bits(low)


def _factors(f: Floats, word: Term) -> tuple[Term, Term]:
    low = word << (f.fraction_bits - 1)
    return low + ((2 * (2 * f.bias - f.depth) + 1) << (f.fraction_bits - 1)), low


def scale(f: Floats, x: Term, word: Term) -> Term:
    """`x * 2**n`, where `word` ends in `n + depth`."""
    high, low = (f.from_bits(factor & f.exponent_mask) for factor in _factors(f, word))
    return x * high * low


def unscaled(f: Floats, x: Term, x_tail: Term | None) -> tuple[Term, Term, Term]:
    """`exp(x + x_tail)` to a fifth of an ULP: a head and a tail to be added, and the word for `scale`."""
    x = f.at_most(f.at_least(x, -f.depth * _LN2), (f.bias + 1.25) * _LN2)
    n, word = f.nearest(x, 1 / _LN2, f.depth)
    large, small = coefficients.LN2[f.dtype]
    exact, rest = f.b.muladd(n, -large, x), n * -small if x_tail is None else f.b.muladd(n, -small, x_tail)
    r = exact + rest
    head, lost = f.ordered_sum(1, exact)
    return head, f.b.muladd(r * r, f.polynomial(r, coefficients.EXPM1), lost + rest), word


def _split(f: Floats, x: Term, shift: int) -> tuple[Term, Term, Term]:
    """`2**(n - shift)`, and `r` as an exact head and a small tail."""
    n, word = f.nearest(x, 1 / _LN2, f.bias - shift)
    head, tail = coefficients.LN2[f.dtype]
    return f.from_bits(word << f.fraction_bits), f.b.muladd(n, -head, x), n * -tail


def _unless_tiny(f: Floats, x: Term, result: Term) -> Term:
    """A tiny `x` is its own result, and scaling would cost it its last bits or, if it is zero, its sign."""
    return f.select(f.abs(x) < 2.0 ** -(f.fraction_bits + 2), x, result)


def expm1(f: Floats, x: Term) -> Term:
    clamped = f.at_most(f.at_least(x, -(f.fraction_bits + 4) * _LN2), (f.bias + 1.25) * _LN2)
    # Half the result is computed, because 2**n may overflow where the result does not.
    power, head, tail = _split(f, clamped, 1)
    r = head + tail
    rest = f.b.muladd(r * r, f.polynomial(r, coefficients.EXPM1), tail)
    half = f.b.muladd(power, rest, f.b.muladd(power, head, power - 0.5))
    return _unless_tiny(f, x, half + half)


def sinh(f: Floats, x: Term) -> Term:
    return _unless_tiny(f, x, f.times_sign(_hyperbolic(f, x, odd=True), x))


def cosh(f: Floats, x: Term) -> Term:
    return _hyperbolic(f, x, odd=False)


def _hyperbolic(f: Floats, x: Term, odd: bool) -> Term:
    """The addition theorem on `n * log(2) + r`, which needs no division. It runs at half scale, as `expm1` does."""
    up, head, tail = _split(f, f.at_most(f.abs(x), (f.bias + 2.25) * _LN2), 2)
    down = f.from_bits(f.pattern(1) + f.pattern(1 / 16) - f.bits(f.at_most(up, 2.0**60)))
    same, other = (up - down, up + down) if odd else (up + down, up - down)
    r, series = head + tail, coefficients.EXPM1[f.dtype]
    square = r * r
    cosh_rest = square * f.horner(square, series[::2])
    sinh_rest = f.b.muladd(square * r, f.horner(square, series[1::2]), tail)
    half = f.b.muladd(other, head, same) + f.b.muladd(same, cosh_rest, other * sinh_rest)
    return half + half


def tanh(f: Floats, x: Term) -> Term:
    size = f.at_most(f.abs(x), 10 if f.single else 20)
    return f.times_sign(_tanh_single(f, size) if f.single else _tanh_double(f, size), x)


def _tanh_single(f: Floats, size: Term) -> Term:
    """`q / (1 - q)` with `q = expm1(-2 * size) / -2`. As `q` nears 1/2 both sides push one way: no wobble."""
    n, word = f.nearest(size, -2 / _LN2, f.bias)
    # The error of a one-part log(2) grows with n, but its effect shrinks with 2**n.
    r = f.b.muladd(n, _LN2 / 2, size)
    series = [c * (-2) ** (degree + 1) for degree, c in enumerate(coefficients.EXPM1[f.dtype])]
    power = f.from_bits(word << f.fraction_bits)
    q = f.b.muladd(power, f.b.muladd(r * r, f.horner(r, series), r), f.b.muladd(power, -0.5, 0.5))
    return q / (1 - q)


def _tanh_double(f: Floats, size: Term) -> Term:
    """`1 - 2 / (exp(2 * size) + 1)`, and a series where that would cancel."""
    n, word = f.nearest(size, 2 / _LN2, f.bias)
    r = f.reduce(size + size, n, coefficients.LN2[f.dtype])
    series = f.b.muladd(f.polynomial(r, coefficients.EXP), r, 1)
    large = 1 - 2 / f.b.muladd(series, f.from_bits(word << f.fraction_bits), 1)
    return f.select(size < 0.625, f.odd_series(size, coefficients.TANH), large)
