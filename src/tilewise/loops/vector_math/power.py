"""Powers, roots and the remainder.

A power is the exponential of a product, whose error it magnifies up to 745 times. So the logarithm has more bits than
the result: float32 works in float64, and float64 in pairs. The spare bits also make powers such as `3**2` exact.
With lookups, float32 has the shorter form of `tabled`.
"""

import math

from tilewise.ir.builder import Term
from tilewise.loops.vector_math import coefficients, exponential
from tilewise.loops.vector_math.floats import Floats, Pair
from tilewise.loops.vector_math.logarithm import decompose


def power(f: Floats, x: Term, y: Term) -> Term:
    return signed_power(f, x, y, (_single if f.single else _double)(f, f.abs(x), y))


def signed_power(f: Floats, x: Term, y: Term, result: Term) -> Term:
    """From the power of `|x|`, which may be NaN where `|x|` is 1 or `y` is 0."""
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


def _unless_special(f: Floats, size: Term, logarithm: Term) -> Term:
    return f.select(size < math.inf, f.select(size.eq(0), -math.inf, logarithm), size)


def _single(f: Floats, size: Term, y: Term) -> Term:
    b, wide = f.b, Floats(f.b, "float64", f.fma)
    e, m = decompose(f, size)
    e, m = _unless_special(f, size, e).cast("float64"), m.cast("float64")
    s = m / (m + 2)
    series = [c / math.log(2) for c in (2, *coefficients.POW_LOG_RATIO["float64"])]
    product = b.muladd(wide.horner(s * s, series), s, e) * y.cast("float64")
    product = wide.at_most(wide.at_least(product, -200), 200)
    n, word = wide.nearest(product, 1, wide.bias)
    scale = wide.from_bits(word << wide.fraction_bits)
    return (wide.horner(product - n, (1, *coefficients.POW_EXP2["float64"])) * scale).cast("float32")


def _double(f: Floats, size: Term, y: Term) -> Term:
    logarithm, rest = _long_log(f, size)
    product, lost = f.exact_product(_unless_special(f, size, logarithm), y)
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
