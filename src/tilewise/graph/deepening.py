"""Take a sum of two shallow products as one deeper product, whose operands are theirs side by side.

That copies the operands, which are small, and spares the result two passes. It changes rounding. The deeper product's
terms come first, so the error stays that of one sum. Products of equal depth stay apart: they may be the same numbers,
as in `u @ v.T - v @ u.T`, and then have to cancel exactly.
"""

import math
from collections import Counter
from typing import NamedTuple

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import build, nodes, pieces, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Contract, Element, Graph, Map, Operation, Read, Shape, Value
from tilewise.graph.simplify import Rewriter
from tilewise.graph.symmetry import mirror
from tilewise.graph.view import View

_DEEPEST = 192
_LEAST_ELEMENTS = 2**20
_LEAST_REUSE = 64
"""The result is at least so many times as large as all the operands."""


def deepen_products(graph: Graph) -> Graph:
    operations = nodes.operations(graph)
    if sum(isinstance(each, Contract) and each.size >= _LEAST_ELEMENTS for each in operations) < 2:
        return graph
    readers = Counter[Value | None](read.source for operation in operations for read in nodes.reads(operation))
    readers.update(output.value for output in graph.outputs)
    return _Deepen(readers).apply(graph)


class _Product(NamedTuple):
    """`factors` has each operand under the axes of the sum that it uses. It has those, and then the depth."""

    factors: dict[tuple[int, ...], View]
    depth: int


class _Deepen(Rewriter):
    def __init__(self, readers: Counter[Value | None]) -> None:
        super().__init__()
        self.readers = readers

    @ir.handles(Map)
    def map(self, old: Map, inplace: ir.InplaceMode) -> Operation:
        private = all(self.readers[read.source] == 1 for read in nodes.reads(old))
        node = self.apply_children(old)
        match node.body:
            case Apply("add" | "subtract" as op, (Read() as a, Read() as b)) if private and a.source is not b.source:
                first, second = _product(a, node.shape), _product(b, node.shape)
            case _:
                return node
        if first is None or second is None or not _are_worth_joining(first, second, node.size):
            return node
        locations = tuple(sorted({*node.locations, *a.source.locations, *b.source.locations}))  # type: ignore[attr-defined]
        return _joined(node.shape, first, _negated(second, locations) if op == "subtract" else second, locations)


def _product(read: Read, shape: Shape) -> _Product | None:
    """If it reads all of a contraction, with its axes in any order."""
    source, own = read.source, {index for index in read.index if index.axis}
    if (
        not isinstance(source, Contract)
        or mirror(source)
        or source.size != math.prod(shape)
        or own != set(ix.axes(shape))
    ):
        return None
    extents, depth, factors = shape + source.reduced, math.prod(source.reduced), {}
    for operand in (source.left, source.right):
        element = substitution.reindex(operand, read.index + ix.axes(extents)[len(shape) :])
        used = sorted(nodes.used_axes(element))
        view = View(tuple(extents[axis] for axis in used), substitution.reindex(element, ix.only(used, extents)))
        kept = tuple(axis for axis in used if axis < len(shape))
        factors[kept] = view.reshape((*view.shape[: len(kept)], depth))
    return _Product(factors, depth)


def _are_worth_joining(first: _Product, second: _Product, size: int) -> bool:
    copied = sum(view.size for product in (first, second) for view in product.factors.values())
    fit = first.factors.keys() == second.factors.keys() and first.depth != second.depth
    return fit and first.depth + second.depth <= _DEEPEST and size >= max(_LEAST_ELEMENTS, _LEAST_REUSE * copied)


def _negated(product: _Product, locations: tuple[Location, ...]) -> _Product:
    axes, view = min(product.factors.items(), key=lambda item: item[1].size)
    negative = build.apply("negative", view, location=next(iter(locations), None))
    return product._replace(factors=product.factors | {axes: negative})


def _joined(shape: Shape, first: _Product, second: _Product, locations: tuple[Location, ...]) -> Contract:
    both = sorted((first, second), key=lambda product: -product.depth)
    extents = (*shape, first.depth + second.depth)

    def operand(axes: tuple[int, ...]) -> Read:
        view = pieces.concatenate([product.factors[axes] for product in both], len(axes), next(iter(locations), None))
        read: Element = view.reindex(extents, [ix.axes(extents)[axis] for axis in (*axes, -1)]).element
        assert isinstance(read, Read)
        return read

    left, right = map(operand, both[0].factors)
    return Contract(shape, extents[-1:], left, right, locations)
