"""Code for the scalar operations that work on the bits of a number. `scalar` gives them their names.

float16 is no dtype of the graph: it is stored as uint16, and computed in float32 with a rounding after each step, as
in NumPy. All of it is integer and float32 arithmetic, so it needs neither F16C nor a runtime library.
"""

import math
from typing import Any

import numpy as np

from tilewise.ir.builder import Builder, Term

_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL_HALF = 2.0**-14


def width(x: Term) -> int:
    return 8 * np.dtype(x.dtype).itemsize


def _bits(x: Term) -> Term:
    return x.bitcast(f"uint{width(x)}")


def byteswap(b: Builder, x: Term) -> Term:
    return b.op("bswap", _bits(x)).bitcast(x.dtype)


def from_half(b: Builder, stored: Term) -> Term:
    word = stored.cast("uint32")
    size = word & 0x7FFF
    normal = (size << 13) + b.select(size >= 0x7C00, b.term(2 * _REBIAS, "uint32"), _REBIAS)
    subnormal = size.bitcast("int32").cast("float32") * 2.0**-24
    return (b.select(size < 0x400, _bits(subnormal), normal) | ((word ^ size) << 16)).bitcast("float32")


def to_half(b: Builder, x: Term) -> Term:
    """For a float32 that float16 holds."""
    size = b.op("abs", x)
    normal = b.minimum((_bits(size) - _REBIAS) >> 13, 0x7C00)
    # From 1/2 on, float32 counts in the steps of a subnormal float16.
    word = b.select(size < _SMALLEST_NORMAL_HALF, _bits(size + 0.5) & 0x3FF, b.select(x.ne(x), 0x7E00, normal))
    return (word | ((_bits(x) >> 16) & 0x8000)).cast("uint16")


def round_to_half(b: Builder, x: Term) -> Term:
    """Add and take away a power of two whose last place is that of the float16."""
    fraction_bits = np.finfo(x.dtype).nmant
    size = b.minimum(b.term(65536, x.dtype), b.op("abs", x))
    binade = _bits(b.maximum(size, _SMALLEST_NORMAL_HALF)) & -(1 << fraction_bits)
    rounder = binade.bitcast(x.dtype) * 2.0 ** (fraction_bits - 10)
    size = size + rounder - rounder
    return b.op("copysign", b.select(size > 65504, math.inf, size), x)


def from_bfloat16(b: Builder, stored: Term) -> Term:
    return (stored.cast("uint32") << 16).bitcast("float32")


def to_bfloat16(b: Builder, x: Term) -> Term:
    """The upper half of a float32, rounded to nearest even. The carry of a NaN could reach the sign."""
    word = _bits(x.cast("float32"))
    return b.select(x.ne(x), 0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16).cast("uint16")


def nearest_bfloat16(x: Any) -> Any:
    """`to_bfloat16`, of NumPy's arrays."""
    word = np.asarray(x, np.float32).view(np.uint32)
    return np.where(np.isnan(x), 0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16).astype(np.uint16)


def nextafter(b: Builder, x: Term, towards: Term) -> Term:
    grows = (x < towards) ^ (x < 0)
    stepped = b.select(grows, _bits(x) + 1, _bits(x) - 1).bitcast(x.dtype)
    stepped = b.select(x.eq(0), b.op("copysign", float(np.finfo(x.dtype).smallest_subnormal), towards), stepped)
    return b.select(x.ne(x) | towards.ne(towards), x + towards, b.select(x.eq(towards), towards, stepped))


def spacing(b: Builder, x: Term) -> Term:
    gap = (_bits(x + 0) + 1).bitcast(x.dtype) - x  # Adding zero clears the sign of a zero.
    return b.select(b.op("abs", x) < math.inf, gap, math.nan)


def ldexp(b: Builder, x: Term, n: Term) -> Term:
    """`n` is a whole number in the dtype of `x`. Only the last of the factors can round."""
    info = np.finfo(x.dtype)
    highest, lowest = info.maxexp - 1, info.minexp

    def power_of_two(n: Term) -> Term:
        return (_bits(n + (2.0**info.nmant + highest)) << info.nmant).bitcast(x.dtype)

    for _ in range(2):
        step = b.select(n > highest, highest, b.select(n < lowest, lowest + info.nmant + 1, b.term(0, x.dtype)))
        x, n = x * power_of_two(step), n - step
    return x * power_of_two(b.minimum(b.maximum(n, lowest), highest))


def frexp(b: Builder, x: Term) -> tuple[Term, Term]:
    info, size = np.finfo(x.dtype), b.op("abs", x)
    tiny, plain = size < float(info.smallest_normal), (size > 0) & (size < math.inf)
    word, field = _bits(b.select(tiny, x * 2.0**info.nmant, x)), ((1 << info.nexp) - 1) << info.nmant
    significand = ((word & ~field) | (-info.minexp << info.nmant)).bitcast(x.dtype)
    exponent = ((word & field) >> info.nmant).cast("int32") + info.minexp - tiny.cast("int32") * info.nmant
    return b.select(plain, significand, x), b.select(plain, exponent, 0)
