"""Reductions over all pairs of one set, in which the terms of `(i, j)` and of `(j, i)` share most of their arithmetic.

The distance between two points is one number for both terms, and their offset differs only in its sign. Rounding treats
both signs alike, so each term keeps its bits. Only a zero may come out with the other sign: `x - x` is positive either
way round. Such a value is *loose*, and is used only where that cannot show.
"""

import functools
from typing import NamedTuple

from tilewise.graph import conditions, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element, Fold, Literal, Reduce

Pair = tuple[int, int]
"""Two axes of a reduction, of which the second is its last."""

_COMMUTATIVE = frozenset({"add", "multiply", "equal", "not_equal", "logical_and", "logical_or", "bitwise_and"})
_EVEN = frozenset({"square", "absolute", "fabs"})
_ODD = frozenset({"negative", "rint", "trunc", "cast"})
_SUMS = frozenset({"add", "subtract", "accumulate"})
_BLIND_TO_ZEROS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})


def swapped(node: Reduce, pair: Pair) -> tuple[ix.Index, ...]:
    """The iteration variables, with those of the pair in each other's place."""
    variables, (one, other) = list(ix.axes(node.extents)), pair
    variables[one], variables[other] = variables[other], variables[one]
    return tuple(variables)


def twin_folds(node: Reduce, pair: Pair) -> tuple[Fold, ...]:
    """The terms at the swapped point, made of the node's own formulas wherever those serve."""
    twins = _Twins(node.elements, swapped(node, pair))
    return tuple(
        Fold(fold.reducer, tuple(map(twins.summand if fold.reducer == "sum" else twins.exact.__getitem__, fold.terms)))
        for fold in node.folds
    )


@functools.lru_cache(maxsize=64)
def together(host: Reduce, guest: Reduce, pair: Pair) -> Reduce:
    """All that one loop computes for the host, and at the swapped point for a guest, which may be the same value."""
    folds = twin_folds(host, pair) if guest is host else substitution.reindex(guest.folds, swapped(host, pair))
    return Reduce(host.shape, host.reduced, host.folds + folds)


class _Image(NamedTuple):
    element: Element
    negated: bool = False
    loose: bool = False


class _Twins:
    """For each formula, one that is `exact` at the swapped point, and an image that may share more."""

    def __init__(self, elements: tuple[Element, ...], variables: tuple[ix.Index, ...]) -> None:
        self.variables = variables
        self.exact: dict[Element, Element] = {}
        self.images: dict[Element, _Image] = {}
        for node in nodes.formula(elements):
            if isinstance(node, Element):
                image = self.signed(node) if isinstance(node, Apply) and node.args[-1].dtype[0] == "f" else None
                self.exact[node] = image.element if image and not (image.negated or image.loose) else self.plain(node)
                self.images[node] = image or _Image(self.exact[node])

    def summand(self, term: Element) -> Element:
        """A sum starts from a positive zero, so it may be loose. A product stays one, to fuse with the addition."""
        element, negated, _ = self.images[term]
        if negated and isinstance(element, Apply) and element.op == "multiply":
            first, second = element.args
            return Apply("multiply", (_negative(first), second), element.dtype)
        return _negative(element) if negated else element

    def plain(self, node: Element) -> Element:
        if not isinstance(node, Apply):
            return substitution.reindex(node, self.variables)
        args = tuple(self.exact[arg] for arg in node.args)
        match conditions.as_within(node):
            case (position, 1) if ix.substitute(position, self.variables) + position is ix.constant(0):
                return node  # It picks the diagonal.
        return _applied(node, args)

    def signed(self, node: Apply) -> _Image | None:
        """For an operation on floats, if it carries their signs or their looseness along."""
        op, images = node.op, [self.images[arg] for arg in node.args]
        args = tuple(image.element for image in images)
        first, last, loose = images[0], images[-1], any(image.loose for image in images)
        if op in _EVEN or (op == "multiply" and len(set(node.args)) == 1):
            return _Image(_applied(node, args))
        if op in _ODD and node.dtype[0] == "f":
            return first._replace(element=_applied(node, args))
        if op == "multiply" or (op == "divide" and not last.loose):
            return _Image(_applied(node, args), first.negated != last.negated, loose)
        if first.negated != last.negated and op != "where":
            return None
        if op == "subtract" and args == node.args[::-1] != node.args:
            return _Image(node, not first.negated, True)
        if op in _SUMS:
            has_offset = any(isinstance(arg, Literal) and arg.value != 0 for arg in args)
            return _Image(_applied(node, args), first.negated, (loose or first.negated) and not has_offset)
        if op == "where":
            signs = {image.negated for image in images[1:] if not _is_zero(image.element)}
            return _Image(_applied(node, args), True in signs, loose or True in signs) if len(signs) < 2 else None
        return _Image(_applied(node, args)) if op in _BLIND_TO_ZEROS and not first.negated else None


def _applied(node: Apply, args: tuple[Element, ...]) -> Element:
    """The node's operation on other operands."""
    if node.op in _COMMUTATIVE and all(map(_are_equal, args, reversed(node.args))):
        return node
    return Apply(node.op, args, node.dtype)


def _are_equal(one: Element, other: Element) -> bool:
    """A range that is stored equals one that is not."""
    position = conditions.as_position(one)
    return one is other or (position is not None and position is conditions.as_position(other))


def _negative(element: Element) -> Element:
    return Apply("negative", (element,), element.dtype)


def _is_zero(element: Element) -> bool:
    return isinstance(element, Literal) and element.value == 0
