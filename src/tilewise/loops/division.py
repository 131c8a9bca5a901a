"""Divide by a constant with fused multiply-adds, to the bit, where a formula would wait for the divider.

With `r` the rounded reciprocal of `c` and `q` the rounded `x * r`, the sum `q + r * (x - c * q)` rounds to the same
number as `x / c` (Brisebarre, Muller and Raina, 2004), unless something overflows or underflows. Those lanes divide.
"""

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
    """As many divisions by constants as even out the work of the divider and of the other units."""
    formula, chosen = list(nodes.formula(tuple(terms))), set[Element]()
    slow = [node for node in formula if isinstance(node, Apply) and node.op in _DIVIDER_OPS]
    divider = sum(OPS[node.op].cost for node in slow)
    others = formula_cost(tuple(terms)) - divider + sum(not isinstance(node, Apply) for node in formula) / 2
    for node in slow:
        match node:
            case Apply("divide", (_, Literal(divisor))) if 1 / _WIDEST_DIVISOR < divisor < _WIDEST_DIVISOR:
                divider, others = divider - OPS["divide"].cost, others + _INSTRUCTIONS
                if divider * _DIVIDER_SHARE < others:
                    break
                chosen.add(node)
    return chosen


def divided(f: Floats, x: Term, divisor: float) -> Term:
    """The divisor is positive, and the target has fused multiply-adds."""
    number = np.dtype(f.dtype).type
    divisor, reciprocal = float(number(divisor)), float(1 / number(divisor))
    first = x * reciprocal
    # With the residual's sign turned, a zero keeps its own.
    quotient = f.b.muladd(f.b.muladd(first, divisor, -x), -reciprocal, first)
    least = float(np.finfo(f.dtype).smallest_normal) * 2.0 ** (2 * f.fraction_bits + 4) * _WIDEST_DIVISOR
    return f.unless(((f.abs(x) < least) & x.ne(0)) | quotient.ne(quotient), quotient, "div", x, f.constant(divisor))
