"""Powers, roots and the remainder.

A power is the exponential of a product, whose error it magnifies up to 745 times. So the logarithm has more bits than
the result: it is a pair, or a float64 for float32 without FMA. The spare bits also make powers such as `3**2` exact.
With lookups, float32 has the shorter form of `tabled`. Signs and special values would take a quarter of the time, so
they are left to a branch, all but a base of zero, which is common in data.
"""

import math

from tilewise.ir.builder import Term
from tilewise.loops.vector_math import coefficients, exponential
from tilewise.loops.vector_math.floats import Floats, Pair
from tilewise.loops.vector_math.logarithm import decompose

FAR = 1024
"""A power of float32 with a larger binary logarithm is zero or infinite."""


def power(f: Floats, x: Term, y: Term) -> Term:
    if f.single and f.fma:
        return _fused_single(f, x, y)
    result = (_widened if f.single else _double)(f, f.abs(x), y)
    rare = (x.bitcast(f"int{f.width}") < 0) | ~(x + result < math.inf)
    return f.unless(rare, result, "any_power", x, y, result)


def any_power(f: Floats, x: Term, y: Term, result: Term) -> Term:
    return with_specials(f, x, y, result, f.abs(x) < math.inf)


def _fused_single(f: Floats, x: Term, y: Term) -> Term:
    b, (head, tail) = f.b, _long_log2(f, f.abs(x))
    n, word = f.nearest(y, head + tail)
    fraction = f.horner(b.muladd(y, tail, b.muladd(y, head, -n)), (1, *coefficients.POW_EXP2[f.dtype]))
    result = f.from_bits(f.bits(fraction) + (word << f.fraction_bits))
    is_usual = (x > 0) & (x < math.inf) & (f.abs(n) < f.bias - 1)
    is_zero = f.bits(x).eq(0) & (y > 0)
    return f.unless(~(is_usual | is_zero), f.select(is_zero, 0, result), "any_scaled_power", x, y, fraction, n)


def _long_log2(f: Floats, x: Term) -> Pair:
    """To about 29 bits: `e + log2((1 + s) / (1 - s))`, where `s = m / (2 + m)`."""
    b, (e, m), slope = f.b, decompose(f, x), 2 / math.log(2)
    s = m / (m + 2)
    square, head = s * s, b.muladd(s, slope, e)
    # What `s` leaves of `m` adds to the natural logarithm, over `1 + s`.
    left, weight = f.residual(b.muladd(s, -2, m), s, m), b.muladd(square - s, slope / 2, slope / 2)
    lost = b.muladd(left, weight, b.muladd(s, slope, e - head))
    return head, b.muladd(s, f.polynomial(square, coefficients.POW_LOG2_RATIO), lost)


def any_scaled_power(f: Floats, x: Term, y: Term, fraction: Term, n: Term) -> Term:
    """From the power of `|x|` as `fraction * 2**n`."""
    _, word = f.nearest(f.at_most(f.at_least(n, -f.depth), f.bias + 2), 1, f.depth)
    is_sound = x.ne(0) & (f.abs(x) < math.inf) & (f.abs(n) < FAR)
    return with_specials(f, x, y, exponential.scale(f, fraction, word), is_sound)


def with_specials(f: Floats, x: Term, y: Term, result: Term, is_sound: Term) -> Term:
    """From the power of `|x|`, which may be NaN where `|x|` is 1 or `y` is 0.

    Where that is not sound, the true one is zero, infinite or NaN.
    """
    extreme = f.select(x.ne(x) | y.ne(y), math.nan, f.select((f.abs(x) > 1) ^ (y > 0), 0, math.inf))
    result = f.select(is_sound, result, extreme)
    # From `whole` on every float is an integer, and from twice that an even one.
    whole = 2.0**f.fraction_bits
    count = f.b.minimum(f.abs(y), 2 * whole)
    lift = f.select(count < whole, whole, 0)
    lifted = count + lift
    is_whole = (lifted - lift).eq(count)
    result = f.select(f.abs(x).eq(1) & count.eq(2 * whole) & y.eq(y), 1, result)
    result = f.flip(result, f.b.select(is_whole, f.bits(lifted) << (f.width - 1), 0) & f.bits(x))
    result = f.select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return f.select(x.eq(1) | y.eq(0), 1, result)


def multiplied_power(f: Floats, x: Term, exponent: float) -> Term:
    """By repeated squaring in pairs, for a multiple of one half. Only a root and the last step round."""
    b, (whole, half) = f.b, divmod(round(2 * abs(exponent)), 2)
    base = f.select(x.eq(-math.inf), math.inf, x + 0) if half else x
    factors = [b.op("sqrt", base)] if half else []
    digits = f"{whole:b}"[1:]
    # None stands for squaring.
    steps = [step for digit in digits for step in [None, base][: 1 + int(digit)]] + factors
    head, tail = base if whole else steps.pop(), None
    assert head is not None
    for factor in steps:
        slope = head + head if factor is None else factor
        head, lost = f.exact_product(head, head if factor is None else factor)
        tail = lost if tail is None else b.muladd(tail, slope, lost)
    if exponent < 0:
        inverse = 1 / head
        if tail is not None:
            tail = inverse * b.muladd(-inverse, tail, f.residual(f.constant(1), inverse, head))
        head = inverse
    if tail is None:
        return head
    # Beyond these a tail underflows or a head overflows. A zero and an infinity give the head that they should.
    limit = 2.0 ** (f.bias - f.fraction_bits - 8)
    is_extreme = (f.abs(head) < 1 / limit) | (f.abs(head) > limit)
    rare = is_extreme & x.ne(0) & (f.abs(x) < math.inf)
    return f.unless(rare, f.select(is_extreme, head, head + tail), "pow", x, f.constant(exponent))


def _widened(f: Floats, size: Term, y: Term) -> Term:
    b, wide = f.b, Floats(f.b, "float64", f.fma)
    e, m = decompose(f, size)
    e, m = f.select(size.eq(0), -math.inf, e).cast("float64"), m.cast("float64")
    s = m / (m + 2)
    series = [c / math.log(2) for c in (2, *coefficients.POW_LOG_RATIO["float64"])]
    product = b.muladd(wide.horner(s * s, series), s, e) * y.cast("float64")
    product = wide.at_most(wide.at_least(product, -200), 200)
    n, word = wide.nearest(product, 1, wide.bias)
    scale = wide.from_bits(word << wide.fraction_bits)
    return (wide.horner(product - n, (1, *coefficients.POW_EXP2["float64"])) * scale).cast("float32")


def _double(f: Floats, size: Term, y: Term) -> Term:
    logarithm, rest = _long_log(f, size)
    product, lost = f.exact_product(f.select(size.eq(0), -math.inf, logarithm), y)
    tail = f.select(f.abs(product) < 1000, f.b.muladd(rest, y, lost), 0)
    head, tail, word = exponential.unscaled(f, product, tail)
    return exponential.scale(f, head + tail, word)


def _long_log(f: Floats, x: Term) -> Pair:
    """To about 64 bits: `e * log(2) + 2s + s**3 * (2/3 + s**2 * P(s**2))`, where `s = m / (2 + m)`."""
    b = f.b
    e, m = decompose(f, x)
    below, below_tail = f.ordered_sum(2, m)
    inverse = 1 / below
    s = m * inverse
    s_tail = b.muladd(-s, below_tail, f.residual(m, s, below)) * inverse
    square, square_tail = f.exact_product(s, s)
    cube, cube_tail = f.exact_product(square, s)
    two_thirds, more = coefficients.TWO_THIRDS[f.dtype]
    factor, factor_tail = f.ordered_sum(two_thirds, b.muladd(square, f.polynomial(square, coefficients.LONG_LOG), more))
    term, tail = f.exact_product(cube, factor)
    tail = b.muladd(cube, factor_tail, b.muladd(b.muladd(square_tail, s, cube_tail), factor, tail))
    tail = b.muladd(s_tail, f.horner(square, (2, 2, 2)), tail)  # The slope is 2 / (1 - s**2).
    fraction, lost = f.ordered_sum(s + s, term)
    large, small = coefficients.LN2[f.dtype]
    total, lost_again = f.ordered_sum(e * large, fraction)
    return total, b.muladd(e, small, tail + lost + lost_again)


def cbrt(f: Floats, x: Term) -> Term:
    """A polynomial for half of the bits, and a step of Newton's method."""
    size = f.abs(x)
    e, m = decompose(f, size)
    n, word = f.nearest(e, 1 / 3, f.bias)
    left = f.b.muladd(n, -3, e)
    cube = (m + 1) * f.horner(left, (1, 0.75, 0.25))  # That is 2**left, for -1, 0 and 1.
    root = f.polynomial(m, coefficients.CBRT) * f.select(left > 0, 2 ** (1 / 3), f.select(left < 0, 2 ** (-1 / 3), 1))
    square, lost = f.exact_product(root, root)
    root = root + f.b.muladd(-lost, root, f.residual(cube, square, root)) / (square * 3)
    result = f.times_sign(root * f.from_bits(word << f.fraction_bits), x)
    return f.select((size > 0) & (size < math.inf), result, x)


def hypot(f: Floats, x: Term, y: Term) -> Term:
    """Scaled so that no square overflows or vanishes. An infinity outweighs a NaN."""
    x, y = f.abs(x), f.abs(y)
    limit, factor = (2.0**50, 2.0**90) if f.single else (2.0**500, 2.0**600)
    size = x + y
    scale = f.select(size > limit, 1 / factor, f.select(size < 1 / limit, factor, 1))
    u, v = x * scale, y * scale
    length = f.b.op("sqrt", f.b.muladd(u, u, v * v)) * f.from_bits(2 * f.pattern(1) - f.bits(scale))
    return f.select(x.eq(math.inf) | y.eq(math.inf), math.inf, length)


def fmod(f: Floats, x: Term, y: Term) -> Term:
    """Exact, as one fused multiply-add is. Without those, and for a quotient too large to round, the C library's."""
    b = f.b
    if not f.fma:
        return b.op("fmod", x, y)
    size, divisor = f.abs(x), f.abs(y)
    quotient = size / divisor
    rest = f.residual(size, f.nearest(quotient, 1)[0], divisor)
    rest = f.select(size < divisor, size, f.select(rest < 0, rest + divisor, rest))
    return f.unless((quotient >= 2.0 ** (f.fraction_bits - 1)) & (divisor > 0), f.times_sign(rest, x), "fmod", x, y)
