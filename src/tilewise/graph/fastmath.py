"""The rewrites that `fastmath=True` allows. Each changes NumPy's bits, and the last can add cancellation."""

import math

from tilewise import ir
from tilewise.graph import build, nodes
from tilewise.graph.nodes import Apply, Element, Fold, Graph, Literal, Map, Operation, Read, Reduce
from tilewise.graph.simplify import Rewriter
from tilewise.graph.substitution import opened
from tilewise.graph.view import View

_FLOATS = ("float32", "float64")
_LEAST_REUSE = 4
_SHORTEST_EXPANDED = 16
"""The fewest coordinates, and the fewest points on each side, for which a matrix product is the faster."""


def loosen(graph: Graph) -> Graph:
    # Distances first, while their formulas are as they were written.
    return _Arithmetic().apply(_Distances().apply(graph))


class _Arithmetic(Rewriter):
    """Multiply by the reciprocal of a divisor that is used often, and let a product fuse with its sum."""

    @ir.handles(Map)
    def map(self, node: Map, inplace: ir.InplaceMode) -> Map:
        node = self.apply_children(node)
        match node.body:
            case Apply("divide", (x, Literal(number)), dtype) if dtype in _FLOATS and 2**-100 < abs(number) < 2**100:
                body = Apply("multiply", (x, build.literal(1 / number, dtype).element), dtype)
            case Apply("divide", (x, Read() as y), dtype) if dtype in _FLOATS and self._is_reused(y, node):
                reciprocal = build.apply("reciprocal", View(node.shape, y), location=next(iter(node.locations), None))
                body = Apply("multiply", (x, reciprocal.element), dtype)
            case Apply("add", (x, y), dtype) if dtype in _FLOATS and (self._is_product(x) or self._is_product(y)):
                body = Apply("accumulate", (x, y) if self._is_product(y) else (y, x), dtype)
            case _:
                return node
        return Map(node.shape, body, node.locations)

    def _is_reused(self, read: Read, node: Map) -> bool:
        return math.prod(node.shape[axis] for axis in nodes.used_axes(read)) * _LEAST_REUSE <= node.size

    def _is_product(self, element: Element) -> bool:
        return isinstance(formula := opened(element), Apply) and formula.op in ("multiply", "square")


class _Distances(Rewriter):
    """Write `sum((x - y)**2)` over all pairs as `x·x - 2 x·y + y·y`, held at zero or above."""

    @ir.handles(Reduce)
    def reduce(self, node: Reduce, inplace: ir.InplaceMode) -> Operation:
        node = self.apply_children(node)
        match node.folds, opened(node.elements[0]):
            case (Fold("sum"),), Apply("square" | "multiply", args, dtype) if len(set(args)) == 1 and dtype in _FLOATS:
                difference = opened(args[0])
            case _:
                return node
        if not (isinstance(difference, Apply) and difference.op == "subtract"):
            return node
        x, y = difference.args
        own = (nodes.used_axes(one) - nodes.used_axes(other) for one, other in ((x, y), (y, x)))
        if (
            min(math.prod(node.reduced), *(math.prod(node.extents[a] for a in axes) for axes in own))
            < _SHORTEST_EXPANDED
        ):
            return node
        location = next(iter(node.locations), None)
        xx, xy, yy = (
            build.fold("sum", node.shape, node.reduced, (Apply("multiply", pair, dtype),), location).element
            for pair in ((x, x), (x, y), (y, y))
        )
        total = Apply(
            "accumulate", (Apply("add", (xx, yy), dtype), Apply("multiply", (xy, Literal(-2.0, dtype)), dtype)), dtype
        )
        return Map(node.shape, Apply("maximum", (total, Literal(0.0, dtype)), dtype), node.locations)
