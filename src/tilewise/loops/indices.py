"""Compute the ends of tiles at run time."""

from collections.abc import Callable, Sequence

from tilewise.graph.index import Axis, Clamp, Index, Lookup, Quotient
from tilewise.ir.builder import Builder, Operand, Term


def evaluate_index(
    b: Builder, index: Index, variables: Sequence[Term], number: Callable[[int], Operand] = lambda n: n
) -> Term:
    """`variables` are by position. `number` may keep the factors and the offset out of the code."""
    total = b.term(number(index.offset))
    for atom, factor in index.terms:
        if isinstance(atom, Axis):
            value = variables[atom.position]
        elif isinstance(atom, Clamp):
            position = evaluate_index(b, atom.position, variables, number)
            value = b.minimum(b.maximum(position, 0), number(atom.extent - 1))
        else:
            assert not isinstance(atom, Lookup), "a region does not depend on data"
            # Dividends are never negative, so truncating division floors.
            dividend, divisor = evaluate_index(b, atom.dividend, variables, number), number(atom.divisor)
            value = dividend / divisor if isinstance(atom, Quotient) else dividend % divisor
        total = total + value if factor == 1 else total - value if factor == -1 else total + value * number(factor)
    return total
