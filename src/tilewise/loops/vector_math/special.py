"""The error function, its complement and the logistic function, without branches."""

import math

from tilewise.ir.builder import Term
from tilewise.loops.vector_math import coefficients, exponential
from tilewise.loops.vector_math.floats import Floats


def erf(f: Floats, x: Term) -> Term:
    """A series within 1. Beyond, the complement is the fourth power of a polynomial, which needs no exponential."""
    size = f.at_most(f.abs(x), 4 if f.single else 6)
    root = f.polynomial(size - 1, coefficients.ERFC_ROOT_SINGLE if f.single else coefficients.ERFC_ROOT)
    square = root * root
    series = f.b.muladd(f.polynomial(size * size, coefficients.ERF), size, size)
    return f.times_sign(f.select(size < 1, series, f.b.muladd(-square, square, 1)), x)


def erfc(f: Floats, x: Term) -> Term:
    """`exp(-x**2) * (1 + P(q)) / (1 + 2x)`, where `q = (x - k) / (x + k)` (Shepherd and Laframboise)."""
    end, k, table = (10.2, 2, coefficients.ERFC_SINGLE) if f.single else (27.3, 4, coefficients.ERFC)
    size = f.at_most(f.abs(x), end)
    q, lost = f.ordered_sum(-1, (size + size) / (size + k))
    excess = f.polynomial(q, table)
    if not f.single:  # Rounding `q` matters only near -1, where the slope of P is about 1.7 * q**8.
        fourth = (q * q) * (q * q)
        excess = f.b.muladd(fourth * fourth, lost * 1.7, excess)
    head, tail, word = exponential.unscaled(f, *f.exact_product(size, -size))
    ratio = f.quotient((head, f.b.muladd(excess, head + tail, tail)), f.exact_sum(size + size, 1))
    result = exponential.scale(f, ratio, word)
    linear = f.b.muladd(x, -2 / math.sqrt(math.pi), 1)  # So that erfc(0) is 1.
    return f.select(size < 2.0 ** -(f.fraction_bits // 3 + 2), linear, f.select(x < 0, 2 - result, result))


def expit(f: Floats, x: Term) -> Term:
    """In terms of `exp(-|x|)`, which cannot overflow."""
    head, tail, word = exponential.unscaled(f, -f.abs(x), None)
    small = exponential.scale(f, head + tail, word)
    top = f.select(x < 0, small, 1)
    return top / (small + 1) if f.single else f.quotient((top, f.constant(0)), f.ordered_sum(1, small))
