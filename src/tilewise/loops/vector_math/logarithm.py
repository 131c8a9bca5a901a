"""Logarithms and the inverse hyperbolic functions, without branches.

Each writes its argument as `2**e * (1 + m)` with `m` near zero. float32 takes a polynomial in `m`. float64 would need
twenty terms, so it divides once and takes a short one in `m / (2 + m)`.
"""

import math

from tilewise.ir.builder import Term
from tilewise.loops.vector_math import coefficients
from tilewise.loops.vector_math.coefficients import Table
from tilewise.loops.vector_math.floats import Floats

_ROOT_HALF = math.sqrt(0.5)


def log(f: Floats, x: Term) -> Term:
    e, m = decompose(f, x)
    return _of_any(f, x, _add_multiple(f, _log1p(f, m, coefficients.LOG_RATIO), e, coefficients.LN2[f.dtype]))


def log2(f: Floats, x: Term) -> Term:
    e, m = decompose(f, x)
    return _of_any(f, x, _in_base(f, m, 2, coefficients.LOG2_E) + e)


def log10(f: Floats, x: Term) -> Term:
    e, m = decompose(f, x)
    large, small = coefficients.LOG10_2[f.dtype]
    # The exact product joins last, so that powers of ten give whole numbers.
    return _of_any(f, x, f.b.muladd(e, large, f.b.muladd(e, small, _in_base(f, m, 10, coefficients.LOG10_E))))


def log1p(f: Floats, x: Term) -> Term:
    """`1 + x` gives only `e`: `m` is `x / 2**e - (1 - 1 / 2**e)`, which keeps the low bits of `x`."""
    # From 0.75 on, that difference is exact. float32 can afford its rounding, for a shorter polynomial.
    word = f.bits(x + 1) - f.pattern(_ROOT_HALF if f.single else 0.75)
    shift = word & (f.sign_mask | f.exponent_mask)
    # Four times the power, because the power itself may be subnormal.
    m = f.from_bits(f.bits(x) - shift) - f.b.muladd(f.from_bits(f.pattern(4) - shift), -0.25, 1)
    # With both factors negated their product is -0 where e is 0, and adding it keeps the sign of a zero.
    minus_ln2 = tuple(-part for part in coefficients.LN2[f.dtype])
    result = _add_multiple(f, _log1p(f, m, coefficients.LOG1P_RATIO), _exponent(f, 0 - shift), minus_ln2)
    return _specials(f, x, -1, result)


def asinh(f: Floats, x: Term) -> Term:
    size = f.abs(x)
    return f.unless_tiny(x, f.times_sign(_area(f, size, 1), x))


def acosh(f: Floats, x: Term) -> Term:
    return f.select(x < 1, math.nan, _area(f, x, -1))


def _area(f: Floats, x: Term, one: int) -> Term:
    """`log(x + sqrt(x**2 + one))`, with what each step loses carried along. For a large `x` it is `log(2x)`."""
    square, lost = f.exact_product(x, x)
    total, lost_again = f.exact_sum(square, one)
    root = f.b.op("sqrt", total)
    root_tail = (f.residual(total, root, root) + (lost + lost_again)) / f.at_least(root + root, 2.0**-100)
    head, tail = f.ordered_sum(root, x) if one > 0 else f.ordered_sum(x, root)
    large = x > 2.0 ** (f.fraction_bits // 2 + 2)
    e, m = decompose(f, f.select(large, x, head))
    result = _corrected(f, e + f.select(large, 1, 0), m, f.select(large, 0, (tail + root_tail) / head))
    return f.select(x < math.inf, result, x)


def atanh(f: Floats, x: Term) -> Term:
    size = f.abs(x)
    (top, top_tail), (bottom, bottom_tail) = f.ordered_sum(1, size), f.ordered_sum(1, -size)
    ratio = top / bottom
    lost = f.b.muladd(-ratio, bottom_tail, f.residual(top, ratio, bottom) + top_tail)
    result = _corrected(f, *decompose(f, ratio), lost / top) * 0.5
    return f.unless_tiny(x, f.times_sign(f.select(size < 1, result, f.select(size.eq(1), math.inf, math.nan)), x))


def _corrected(f: Floats, e: Term, m: Term, small: Term) -> Term:
    """`log(2**e * (1 + m)) + small`."""
    fraction = m + f.b.muladd(*_excess(f, m, coefficients.LOG_RATIO), small)
    return _add_multiple(f, fraction, e, coefficients.LN2[f.dtype])


def decompose(f: Floats, x: Term) -> tuple[Term, Term]:
    """`e` and `m` of a positive finite number, with `1 + m` between the roots of 1/2 and 2."""
    if f.lookups:
        e, fraction = f.b.op("logb", x), f.b.op("significand", x)
        is_high = fraction >= 2 * _ROOT_HALF
        return f.select(is_high, e + 1, e), f.select(is_high, f.b.muladd(fraction, 0.5, -1), fraction - 1)
    start, lift = f.pattern(_ROOT_HALF), f.fraction_bits
    lifted = f.bits(x * 2.0**lift) - (start + (lift << f.fraction_bits))
    word = f.b.select(x < 2.0 ** (1 - f.bias), lifted, f.bits(x) - start)
    return _exponent(f, word), f.from_bits((word & f.fraction_mask) + start) - 1


def _exponent(f: Floats, word: Term) -> Term:
    """The signed integer above the fraction bits, as a float."""
    if f.single:
        return (word.bitcast("int32") >> f.fraction_bits).cast(f.dtype)
    # Toggling the top one of the twelve bits adds 2048 to a signed number.
    rounder = f.rounder + 2048
    return f.from_bits((word >> f.fraction_bits) ^ f.pattern(rounder)) - rounder


def _excess(f: Floats, m: Term, ratio: Table) -> tuple[Term, Term]:
    """Two factors of `log(1 + m) - m`. Neither is a square, which would underflow long before `m` does."""
    if f.single:
        return m, m * f.polynomial(m, coefficients.LOG)
    s = m / (m + 2)
    square = s * s
    return s, f.b.muladd(square, f.polynomial(square, ratio), -m)


def _log1p(f: Floats, m: Term, ratio: Table) -> Term:
    return f.b.muladd(*_excess(f, m, ratio), m)


def _add_multiple(f: Floats, x: Term, e: Term, parts: tuple[float, ...]) -> Term:
    large, small = parts
    if f.fma or f.single:
        return f.b.muladd(e, large + small, x)
    return f.b.muladd(e, large, f.b.muladd(e, small, x))


def _in_base(f: Floats, m: Term, base: int, factor: Table) -> Term:
    """The logarithm of `1 + m`. In float64 the bulk of the product with `factor`, `1 / log(base)`, is exact."""
    if f.single:
        return _log1p(f, m, coefficients.LOG_RATIO) * (1 / math.log(base))
    large, small = factor[f.dtype]
    top = f.from_bits(f.bits(m) & -(1 << 27))
    rest = f.b.muladd(*_excess(f, m, coefficients.LOG_RATIO), m - top)
    return f.b.muladd(top, large, f.b.muladd(rest, large + small, top * small))


def _of_any(f: Floats, x: Term, logarithm: Term) -> Term:
    """With lookups, the parts of a number that is not positive and finite lead to its logarithm by themselves."""
    return logarithm if f.lookups else _specials(f, x, 0, logarithm)


def _specials(f: Floats, x: Term, pole: float, result: Term) -> Term:
    """Minus infinity at the pole, NaN below it, and infinity and NaN for themselves."""
    # No logarithm is below this difference unless `x` is infinite, and a maximum is cheaper than a blend.
    result = f.select(x.eq(pole), -math.inf, f.b.maximum(result, x - f.largest))
    # All ones is a NaN, and is what a vector comparison yields, so this needs no blend.
    return f.from_bits(f.bits(result) | -(x < pole).cast(f.unsigned))
