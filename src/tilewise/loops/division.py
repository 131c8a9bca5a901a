"""Divide by a constant with fused multiply-adds, to the bit, where a formula would wait for the divider.

With `r` the rounded reciprocal of `c` and `q` the rounded `x * r`, the sum `q + r * (x - c * q)` rounds to the same
number as `x / c` (Brisebarre, Muller and Raina, 2004), unless something overflows or underflows. Those lanes divide.
A quotient that is rounded to a whole number, as in binning or a periodic box, needs no such branch.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tilewise.graph import nodes
from tilewise.graph.nodes import Apply, Element, Literal
from tilewise.graph.scalar import OPS, formula_cost
from tilewise.ir.builder import Term
from tilewise.loops.vector_math.floats import Floats

_DIVIDER_OPS = ("divide", "reciprocal", "sqrt")
_DIVIDER_SHARE = 1.2
"""How much longer the divider is busy than the cost of its operations says, which allows for some overlap."""
_INSTRUCTIONS = 10
_WIDEST_DIVISOR = 2.0**20


def worth_multiplying(terms: Sequence[Element]) -> set[Element]:
    """The roundings of quotients, and as many divisions as even out the work of the divider and of the other units."""
    formula = list(nodes.formula(tuple(terms)))
    applied = [node for node in formula if isinstance(node, Apply)]
    uses = Counter([*terms, *(arg for node in applied for arg in node.args)])
    rounded = {node.args[0]: node for node in applied if _rounds(node) and _has_divisor(node.args[0], 1)}
    rounded = {quotient: node for quotient, node in rounded.items() if uses[quotient] == 1}
    chosen = set[Element](rounded.values())
    slow = [node for node in applied if node.op in _DIVIDER_OPS and node not in rounded]
    divider = sum(OPS[node.op].cost for node in slow)
    others = formula_cost(tuple(terms)) - divider + (len(formula) - len(applied)) / 2
    for node in slow:
        if _has_divisor(node, 1 / _WIDEST_DIVISOR):
            divider, others = divider - OPS["divide"].cost, others + _INSTRUCTIONS
            if divider * _DIVIDER_SHARE < others:
                break
            chosen.add(node)
    return chosen


def _rounds(node: Apply) -> bool:
    """Whether every tiny operand gives zero. To `floor` it matters whether a quotient underflows."""
    return node.op in ("rint", "trunc") or (node.op == "cast" and np.dtype(node.dtype).kind in "iu")


def _has_divisor(node: Element, least: float) -> bool:
    match node:
        case Apply("divide", (_, Literal(divisor))):
            return bool(least < divisor < _WIDEST_DIVISOR)
    return False


def divided(f: Floats, x: Term, divisor: float, to_round: bool = False) -> Term:
    """The divisor is positive, and the target has fused multiply-adds.

    With `to_round` the divisor is above 1, and a tiny quotient has only the right sign.
    """
    number = np.dtype(f.dtype).type
    divisor, reciprocal = float(number(divisor)), float(1 / number(divisor))
    first = x * reciprocal
    # With the residual's sign turned, a zero keeps its own.
    residual = f.b.muladd(first, divisor, -x)
    if to_round:  # The residual of an infinity is NaN.
        return f.b.muladd(f.b.maximum(residual, -f.largest), -reciprocal, first)
    quotient = f.b.muladd(residual, -reciprocal, first)
    least = float(np.finfo(f.dtype).smallest_normal) * 2.0 ** (2 * f.fraction_bits + 4) * _WIDEST_DIVISOR
    return f.unless(((f.abs(x) < least) & x.ne(0)) | quotient.ne(quotient), quotient, "div", x, f.constant(divisor))
