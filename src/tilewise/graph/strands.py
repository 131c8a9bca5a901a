"""A map with a tiny last axis, such as the parts of a complex number or the coordinates of a point, as *strands*.

A strand is the formula for one position of that axis. A loop that *weaves* them has its vector on another axis,
computes once what they have in common, and needs no test of the position.
"""

import functools

from tilewise import ir
from tilewise.graph import conditions, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element, Iota, Map, Operation, Shape
from tilewise.graph.simplify import TINY_EXTENT

_LEAST_POINTS = 1024
"""A smaller map would not repay the longer code."""


def tiny_axis(operation: Operation) -> int | None:
    """The axis along which it could be woven."""
    if isinstance(operation, Map) and operation.size >= _LEAST_POINTS and 1 < operation.shape[-1] <= TINY_EXTENT:
        return len(operation.shape) - 1
    return None


def is_stack(operation: Operation) -> bool:
    """Whether it chooses its formula by the position along its last axis."""
    last = {len(operation.shape) - 1}
    return any(type(node) is Iota and ix.positions(node.index) == last for node in nodes.formula(operation.elements))


def fixings(shape: Shape) -> list[tuple[ix.Index, ...]]:
    """The variables of each strand."""
    return [(*ix.axes(shape)[:-1], ix.constant(position)) for position in range(shape[-1])]


def formulas(operation: Operation, woven: int | None) -> tuple[Element, ...]:
    """What a loop evaluates at each of its points."""
    return operation.elements if woven is None else _strands(operation.elements[0], operation.shape)


@functools.lru_cache(maxsize=256)
def _strands(body: Element, shape: Shape) -> tuple[Element, ...]:
    return tuple(_Decide().apply(substitution.reindex(body, variables)) for variables in fixings(shape))


class _Decide(ir.Mutator):
    @ir.handles(Element)
    def element(self, node: Element, inplace: ir.InplaceMode) -> Element:
        if not isinstance(node, Apply):
            return node
        if node.op == "where" and (holds := conditions.outcome(node.args[0])) is not None:
            return self.apply(node.args[1 if holds else 2])
        return self.apply_children(node)
