"""What the form of a floating-point formula says of its sign. A zero of either sign, and NaN, may go with any."""

import functools
import math

from tilewise.graph import conditions, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element, Fold, Literal, Map, Read, Reduce

_NEVER_NEGATIVE = frozenset({"square", "absolute", "fabs", "sqrt", "exp", "exp2", "exp_nonpositive", "hypot"})
_DEEPEST_FORMULA, _DEEPEST_ZERO = 10, 20


def sign(element: Element, depth: int = _DEEPEST_FORMULA) -> int:
    """1 if no element is negative, -1 if none is positive, and 0 if neither is known."""
    if not depth or element.dtype[0] != "f":
        return 0
    match element:
        case Literal(value):
            return int(math.copysign(1, value))
        case Read(Map(body=term) | Reduce(folds=(Fold("sum" | "max" | "min", (term,)),))) | Apply("cast", (term,)):
            return sign(term, depth - 1)
        case Apply(op) if op in _NEVER_NEGATIVE:
            return 1
        case Apply("negative", (operand,)):
            return -sign(operand, depth - 1)
        # A divisor that is not a literal may be the zero of the other sign.
        case Apply("multiply", (left, right)) | Apply("divide", (left, Literal() as right)):
            return 1 if left is right else (first := sign(left, depth - 1)) and first * sign(right, depth - 1)
        case Apply("subtract", (left, right)) if _is_maximum_of(right, left):
            return -1
        case Apply("add" | "accumulate" | "subtract" as op, (left, right)):
            first = sign(left, depth - 1)
            return first if first and sign(right, depth - 1) == (-first if op == "subtract" else first) else 0
    return 0


@functools.lru_cache(maxsize=1024)
def vanishes(element: Element, depth: int = _DEEPEST_ZERO) -> bool:
    """Whether every element is a zero or NaN, as is the real part of `1j * x`."""

    def every(*terms: Element) -> bool:
        return all(vanishes(term, depth - 1) for term in terms)

    match element if depth and element.dtype[0] == "f" else None:
        case Literal(value):
            return value == 0
        case Read(Map(body=term) | Reduce(folds=(Fold("sum", (term,)),)) as source, index) if not ix.is_tangled(index):
            # The reduced axes get variables that no other has, and the element's position may pick from a stack.
            fresh = max(nodes.used_axes(element), default=-1) + 1
            reduced = (ix.axis(fresh + n, extent) for n, extent in enumerate(source.extents[len(index) :]))
            return every(substitution.reindex(term, (*index, *reduced)))
        case Apply("where", (test, chosen, otherwise)):
            holds = conditions.outcome(test)
            return every(chosen, otherwise) if holds is None else every(chosen if holds else otherwise)
        case Apply("multiply", (left, right)):
            return every(left) or every(right)
        case Apply("add" | "subtract" | "negative" | "cast", args):
            return every(*args)
        case Apply("divide", (dividend, _)):
            return every(dividend)
    return False


def _is_maximum_of(top: Element, element: Element) -> bool:
    """Whether `top` is a maximum over whole axes, with `element` among its terms."""
    match top, element:
        case Read(Reduce(shape, reduced, (Fold("max", (Read() as term,)),)), rows), Read(source, index, part):
            axes = [each.axis for each in term.index]
            return (
                (term.source, term.part) == (source, part)
                and len(set(axes)) == len(axes)
                and all(
                    axis is not None
                    and (
                        rows[axis.position] is own
                        if axis.position < len(shape)
                        else reduced[axis.position - len(shape)] == extent
                    )
                    for axis, own, extent in zip(axes, index, source.shape, strict=True)
                )
            )
    return False
