"""Exponentials and powers for a target with `lookups`, where a table in registers spares most of a polynomial.

Their arguments are reduced by `n`, a multiple of a small step. Its whole part scales the result, and its fraction picks
a power of two from the table.
"""

import math

from tilewise.ir import PrimType
from tilewise.ir.builder import Term
from tilewise.loops.vector_math import coefficients
from tilewise.loops.vector_math.coefficients import Table
from tilewise.loops.vector_math.floats import Floats, Pair
from tilewise.loops.vector_math.power import FAR, with_specials

_LN2 = math.log(2)


def exp(f: Floats, x: Term) -> Term:
    n, word = _nearest_step(f, x, 1 / _LN2)
    r = f.reduce(x, n, coefficients.LN2[f.dtype])
    return _scaled(f, x, _LN2, r, n, word, coefficients.EXP_STEP_SINGLE if f.single else coefficients.EXP_STEP)


def exp2(f: Floats, x: Term) -> Term:
    n, word = _nearest_step(f, x, 1)
    return _scaled(f, x, 1, x - n, n, word, coefficients.EXP2_STEP_SINGLE if f.single else coefficients.EXP2_STEP)


def _scaled(f: Floats, x: Term, octave: float, r: Term, n: Term, word: Term, series: Table) -> Term:
    """A huge `x` leaves nonsense in `r`, but a polynomial of even degree is positive, and so the result is infinite.

    Lanes that are sure to be zero are masked, which spares them an underflow that some processors take long over.
    """
    step = _entry(f, coefficients.POWERS, word)
    result = f.b.op("scalb", f.b.muladd(step * r, f.polynomial(r, series), step), n)
    return f.select(x < -f.depth * octave, 0, result)


def power(f: Floats, x: Term, y: Term) -> Term:
    """In float32. Before its last rounding the result is so close that a power which float32 holds is exact."""
    b, (head, tail) = f.b, _long_log2(f, x)
    n, word = _nearest_step(f, y, head + tail)
    r = b.muladd(y, tail, b.muladd(y, head, -n))
    step = _entry(f, coefficients.POWERS, word)
    excess = b.muladd(f.polynomial(r, coefficients.POW_EXP2_STEP), r, _entry(f, coefficients.POWERS_LOST, word))
    result = b.op("scalb", b.muladd(step, excess, step), n)
    return f.unless(~((x > 0) & (f.abs(n) < FAR)), result, "any_tabled_power", x, y, n, result)


def any_power(f: Floats, x: Term, y: Term, n: Term, result: Term) -> Term:
    """From what `power` made of `|x|`."""
    return with_specials(f, x, y, result, f.abs(n) < FAR)


def _long_log2(f: Floats, x: Term) -> Pair:
    """Of `|x|`, to about 31 bits: `e - log2(c) + log2(1 + r)`, where `|x| = 2**e * (1 + r) / c` exactly."""
    b = f.b
    m = b.op("centred_significand", x)
    _, word = _nearest_step(f, m, 1)
    r = b.muladd(m, _entry(f, coefficients.INVERSES, word), -1)
    coarse = b.op("logb", x) - b.op("logb", m) + _entry(f, coefficients.INVERSE_LOGS, word)
    head = b.muladd(r, 1 / _LN2, coarse)
    lost = b.muladd(r, 1 / _LN2, coarse - head) + _entry(f, coefficients.INVERSE_LOGS_LOST, word)
    return head, b.muladd(f.polynomial(r, coefficients.POW_LOG2_STEP), r, lost)


def _nearest_step(f: Floats, x: Term, factor: Term | float) -> tuple[Term, Term]:
    """The multiple of the tables' step nearest to `x * factor`, and a word that ends in its number of steps."""
    return f.nearest(x, factor, steps=len(coefficients.POWERS[f.dtype]))


def _entry(f: Floats, table: Table, word: Term) -> Term:
    return f.b.op("look_up", word, *map(f.constant, table[f.dtype]), ty=PrimType(f.dtype, word.lanes))
