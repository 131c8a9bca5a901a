"""Divide with fused multiply-adds, to the bit, where a formula would wait for the divider.

Both ways are from Brisebarre, Muller and Raina (2004). Lanes in which something might overflow or underflow divide.

- A constant's reciprocal is held as a head and a tail, and `x * head + x * tail` rounds as the quotient does. That can
  fail only for a few significands of `x`, which are tried when the code is written.
- Quotients by one variable `d` share its rounded reciprocal `r`. With `q` the rounded `x * r`, the sum
  `q + r * (x - d * q)` rounds as `x / d` does.
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction

import numpy as np

from tilewise import ir
from tilewise.graph import nodes
from tilewise.graph.nodes import Apply, Element, Literal
from tilewise.graph.scalar import OPS, formula_cost
from tilewise.graph.signs import sign
from tilewise.ir.builder import Term
from tilewise.loops.vector_math.floats import Floats

_DIVIDER_OPS = ("divide", "reciprocal", "sqrt")
_DIVIDER_SHARE = 1.2
"""How much longer the divider is busy than the cost of its operations says, which allows for some overlap."""
_INSTRUCTIONS, _UNTESTED_INSTRUCTIONS = 6, 2
_WIDEST_DIVISOR = 2.0**20
_WIDEST_SHARED = 2.0**400
_NEAR_TIE = 16
"""More than the error of a head and a tail, in units of the least distance from a quotient to a tie."""


def forgiven(roots: Sequence[ir.Node]) -> set[ir.Node]:
    """The quotients by constants that need no test for underflow, since all that use them make a tiny one zero."""
    quotients, strict = set[ir.Node](), set(roots)
    for node in ir.walk(tuple(roots)):
        if _has_divisor(node):
            quotients.add(node)
        if not _forgives(node):
            strict.update(ir.children(node))
    return quotients - strict


def worth_multiplying(terms: Sequence[Element], cheap: set[ir.Node]) -> set[ir.Node]:
    """The `cheap` quotients, and as many others as even out the work of the divider and of the other units."""
    chosen, applied = set(cheap), _applied(terms)
    slow = [node for node in applied if node.op in _DIVIDER_OPS and node not in cheap]
    divider, others = _loads(terms, slow)
    others -= (OPS["divide"].cost - _UNTESTED_INSTRUCTIONS) * len(cheap.intersection(applied))
    for node in filter(_has_divisor, slow):
        divider, others = divider - OPS["divide"].cost, others + _INSTRUCTIONS
        if divider * _DIVIDER_SHARE < others:
            break
        chosen.add(node)
    return chosen


def worth_sharing(terms: Sequence[Element], steady: Collection[Element]) -> dict[Element, list[Apply]]:
    """For each quotient that is to share a reciprocal, all those that do, as `q[i] / r` and `q[j] / r` of a pair.

    Only for `steady` dividends is the test of their range cheap, and only float64 has room for most data in that range.
    A divisor that may be negative would need a repair to the sign of zero.
    """
    applied, groups = _applied(terms), dict[Element, list[Apply]]()
    for node in applied:
        if node.op == "divide" and node.dtype == "float64" and node.args[0] in steady and node.args[1] not in steady:
            groups.setdefault(node.args[1], []).append(node)
    divider, others = _loads(terms, [node for node in applied if node.op in _DIVIDER_OPS])
    shared = [group for divisor, group in groups.items() if len(group) > 1 and sign(divisor) > 0]
    return {node: group for group in shared for node in group} if divider * _DIVIDER_SHARE > others else {}


def _applied(terms: Sequence[Element]) -> list[Apply]:
    return [node for node in nodes.formula(tuple(terms)) if isinstance(node, Apply)]


def _loads(terms: Sequence[Element], slow: Sequence[Apply]) -> tuple[float, float]:
    """The work of the divider, and that of the other units."""
    divider = sum(OPS[node.op].cost for node in slow)
    leaves = sum(not isinstance(node, Apply) for node in nodes.formula(tuple(terms)))
    return divider, formula_cost(tuple(terms)) - divider + leaves / 2


def _forgives(node: ir.Node) -> bool:
    """Whether every tiny operand gives zero. To `floor` it matters whether a quotient underflows."""
    match node:
        case Apply("rint" | "trunc" | "square"):
            return True
        case Apply("multiply", (x, y)):
            return x is y
        case Apply("cast", _, dtype):
            return np.dtype(dtype).kind in "iu"
    return False


def _has_divisor(node: ir.Node) -> bool:
    match node:
        case Apply("divide", (_, Literal(divisor)), dtype) if 1 / _WIDEST_DIVISOR < divisor < _WIDEST_DIVISOR:
            return reciprocal_parts(divisor, dtype) is not None
    return False


@functools.lru_cache(maxsize=256)
def reciprocal_parts(divisor: float, dtype: str) -> tuple[float, float] | None:
    """A head and a tail that serve every dividend, if any do. Both are positive, which keeps zeros and infinities."""
    number, bits = np.dtype(dtype).type, np.finfo(dtype).nmant + 1
    exact = Fraction(float(number(divisor)))
    unit = _unit(1 / exact, bits)
    head = (math.ceil(1 / exact / unit) - 1) * unit
    rest = 1 / exact - head
    for tail in (_rounded(rest, bits) + nudge * _unit(rest, bits) for nudge in (0, 1, -1, 2, -2)):
        dividends = _near_ties(int(exact / _unit(exact, bits)), bits)
        if all(_rounded(x * head + _rounded(x * tail, bits), bits) == _rounded(x / exact, bits) for x in dividends):
            return float(head), float(tail)
    return None


def _near_ties(divisor: int, bits: int) -> Iterator[int]:
    """The significands whose quotient by this one is almost halfway between two floats.

    Scaled to `bits + 1` whole bits, such a quotient is almost a whole number: `x * 2**shift = k` modulo the divisor.
    """
    if (twos := divisor & -divisor) <= _NEAR_TIE:
        odd, least = divisor // twos, 2 ** (bits - 1)
        for shift in (bits, bits + 1):
            inverse = pow(2**shift // twos, -1, odd)
            for k in range(-_NEAR_TIE // twos, _NEAR_TIE // twos + 1):
                yield from range(least + (k * inverse - least) % odd, 2 * least, odd)


def _unit(value: Fraction, bits: int) -> Fraction:
    """In the last place of a positive number."""
    power = Fraction(2) ** (value.numerator.bit_length() - value.denominator.bit_length())
    return power / (1 << bits - (value >= power))


def _rounded(value: Fraction, bits: int) -> Fraction:
    unit = _unit(value, bits)
    return round(value / unit) * unit


def divided(f: Floats, x: Term, divisor: float, is_forgiven: bool = False) -> Term:
    """By a constant that has `reciprocal_parts`. If it `is_forgiven`, a tiny quotient has only the right sign."""
    parts = reciprocal_parts(divisor, f.dtype)
    assert parts is not None
    head, tail = parts
    quotient = f.b.muladd(x, head, x * tail)
    if is_forgiven:
        return quotient
    least = float(np.finfo(f.dtype).smallest_normal) * 2.0 ** (2 * f.fraction_bits + 4) * _WIDEST_DIVISOR
    # The bits before those of a zero are a NaN's.
    return f.unless(f.abs(f.from_bits(f.bits(x) - 1)) < least, quotient, "div", x, f.constant(divisor))


def divided_together(f: Floats, dividends: Sequence[Term], divisor: Term) -> list[Term]:
    """One comparison is all that each vector needs.

    An extreme lane of a dividend moves the divisor's range to the negative numbers. A scalar dividend has a branch of
    its own, which takes no vector unit.
    """
    low, high = f.pattern(1 / _WIDEST_SHARED), f.pattern(_WIDEST_SHARED)
    sizes = [f.bits(x) << 1 for x in dividends]
    extremes = [(size - 1 < 2 * low) | (size > 2 * high) for size in sizes]
    # The shift takes the range to the least signed integers, since AVX2 compares no unsigned ones.
    shift = f.b.term(f.sign_mask - low, f.unsigned)
    for is_extreme in extremes:
        if is_extreme.lanes > 1:
            shift = f.b.select(is_extreme, 2 * f.sign_mask - 1, shift)
    rare = (f.bits(divisor) + shift).bitcast(f"int{f.width}") > high - low - f.sign_mask
    reciprocal = 1 / divisor
    firsts = [x * reciprocal for x in dividends]
    # With the residual's sign turned, a zero keeps its own.
    usual = [f.b.muladd(f.b.muladd(q, divisor, -x), -reciprocal, q) for x, q in zip(dividends, firsts, strict=True)]
    quotients = [f.unless(rare, quotient, "div", x, divisor) for x, quotient in zip(dividends, usual, strict=True)]
    return [
        quotient if x.lanes > 1 else f.unless(is_extreme, quotient, "div", x, divisor)
        for x, is_extreme, quotient in zip(dividends, extremes, quotients, strict=True)
    ]
