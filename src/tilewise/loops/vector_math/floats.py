"""The layout of a float, and the steps that the expansions share.

Without `lookups`, every step is a few instructions on SSE2, AVX2 and NEON alike. That rules out `floor`, `rint`,
conversions between int64 and float64, and arithmetic shifts of 64 bits.
"""

from collections.abc import Sequence

import numpy as np

from tilewise.ir.builder import Builder, Operand, Term
from tilewise.ir.code import RARELY
from tilewise.loops.vector_math.coefficients import Table

Pair = tuple[Term, Term]
"""A number with more bits than the dtype has, as the sum of a head and a tail."""


class Floats:
    """Builds code in one floating-point dtype. `fma` and `lookups` are the target's."""

    def __init__(self, b: Builder, dtype: str, fma: bool, lookups: bool = False) -> None:
        self.b = b
        self.dtype = dtype
        self.fma, self.lookups = fma, lookups
        self.single = dtype == "float32"
        self.width, self.fraction_bits, self.bias = (32, 23, 127) if self.single else (64, 52, 1023)
        self.unsigned = f"uint{self.width}"
        self.sign_mask = 1 << (self.width - 1)
        self.fraction_mask = (1 << self.fraction_bits) - 1
        self.exponent_mask = self.sign_mask - 1 - self.fraction_mask
        self.largest = float(np.finfo(dtype).max)
        self.depth = self.bias + self.fraction_bits + 2
        """Below `2**(1 - depth)`, everything rounds to zero."""
        self.rounder = 1.5 * (1 << self.fraction_bits)
        """Adding this rounds a number to an integer, and leaves that integer in the lowest bits of the sum."""

    def constant(self, value: float) -> Term:
        return self.b.term(value, self.dtype)

    def pattern(self, value: float) -> int:
        """The bits of a number."""
        return int(np.array(value, self.dtype).view(self.unsigned))

    def bits(self, x: Term) -> Term:
        return x.bitcast(self.unsigned)

    def from_bits(self, bits: Term) -> Term:
        return bits.bitcast(self.dtype)

    def abs(self, x: Term) -> Term:
        return self.b.op("abs", x)

    def at_most(self, x: Term, limit: float) -> Term:
        """Keeps NaN."""
        return self.b.minimum(self.constant(limit), x)

    def at_least(self, x: Term, limit: float) -> Term:
        """Keeps NaN."""
        return self.b.maximum(self.constant(limit), x)

    def flip(self, x: Term, sign: Term) -> Term:
        """Negate `x` where `sign`, which has no other bit set, has the sign bit."""
        return self.from_bits(self.bits(x) ^ sign)

    def times_sign(self, x: Term, source: Term) -> Term:
        return self.flip(x, self.bits(source) & self.sign_mask)

    def nearest(self, x: Term, factor: Operand, offset: int = 0, steps: int = 1) -> tuple[Term, Term]:
        """`n / steps` nearest to `x * factor`, for an integer `n`, and a word whose lowest bits are `n + offset`."""
        rounder = (self.rounder + offset) / steps
        total = x + rounder if factor == 1 else self.b.muladd(x, factor, rounder)
        return total - rounder, self.bits(total)

    def reduce(self, x: Term, n: Term, parts: Sequence[float]) -> Term:
        """`x - n * sum(parts)`, a part at a time, so that what cancels is exact (Cody and Waite)."""
        for part in parts:
            x = self.b.muladd(n, -part, x)
        return x

    def horner(self, x: Term, coefficients: Sequence[float]) -> Term:
        result = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.b.muladd(result, x, coefficient)
        return result

    def polynomial(self, x: Term, table: Table) -> Term:
        """A long polynomial runs as two chains, because one would be bound by latency."""
        coefficients = table[self.dtype]
        if len(coefficients) <= 8:
            return self.horner(x, coefficients)
        # The constant term joins last, so that only one rounding is as large as the result's.
        return self.b.muladd(self.even_and_odd(x, x * x, coefficients[1:]), x, coefficients[0])

    def even_and_odd(self, x: Term, square: Term, coefficients: Sequence[float]) -> Term:
        return self.b.muladd(self.horner(square, coefficients[1::2]), x, self.horner(square, coefficients[::2]))

    def odd_series(self, x: Term, table: Table) -> Term:
        """`x + x**3 * P(x**2)`."""
        square = x * x
        # Adding zero clears the sign of a zero product, so that the result keeps the sign of a zero `x`.
        return self.b.muladd(self.b.muladd(square, self.polynomial(square, table), 0), x, x)

    def select(self, condition: Term, chosen: Operand, otherwise: Operand) -> Term:
        return self.b.select(condition, self.b.term(chosen, self.dtype), otherwise)

    def unless(self, rare: Term, result: Term, name: str, *operands: Term) -> Term:
        """`result`, but the function `name` in the `rare` lanes: one of `REPAIRS`, or else the C library's."""
        return self.b.op(RARELY + name, rare, result, *operands, ty=result.expr.ty)

    # Arithmetic that also gives what its rounding lost.

    def exact_sum(self, x: Term, y: Operand) -> Pair:
        total = x + y
        share = total - x
        return total, (x - (total - share)) + (y - share)

    def ordered_sum(self, larger: Operand, smaller: Term) -> Pair:
        total = larger + smaller
        return total, (larger - total) + smaller

    def exact_product(self, x: Term, y: Term) -> Pair:
        product = x * y
        if self.fma:
            return product, self.b.muladd(x, y, -product)
        upper_half = -(1 << (self.fraction_bits + 2) // 2)
        x_top, y_top = (self.from_bits(self.bits(factor) & upper_half) for factor in (x, y))
        x_rest, y_rest = x - x_top, y - y_top
        return product, x_top * y_top - product + x_top * y_rest + x_rest * y_top + x_rest * y_rest

    def residual(self, total: Term, x: Term, y: Term) -> Term:
        """`total - x * y`, with the product exact."""
        if self.fma:
            return self.b.muladd(-x, y, total)
        product, lost = self.exact_product(x, y)
        return total - product - lost

    def quotient(self, dividend: Pair, divisor: Pair) -> Term:
        """Rounded about once. Only the divisor's tail has to be small."""
        (top, top_tail), (bottom, bottom_tail) = dividend, divisor
        inverse = 1 / bottom
        first = (top + top_tail) * inverse
        rest = self.b.muladd(-first, bottom_tail, self.residual(top, first, bottom) + top_tail)
        return self.b.muladd(rest, inverse, first)

    def unless_tiny(self, x: Term, result: Term) -> Term:
        """For an odd function with slope 1, of which a tiny `x` is its own result."""
        return self.select(self.abs(x) < 2.0 ** -(self.fraction_bits // 2 + 2), x, result)
