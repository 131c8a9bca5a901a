"""Sums of products of any number of operands.

A front end records an einsum as one reduction of one product. `Pairwise` later turns it into a chain of pairs, so
that the scheduler can choose the order together with the tiling.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import build, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element, Fold, Map, Read, Reduce
from tilewise.graph.simplify import Rewriter
from tilewise.graph.view import View

Labels = Sequence[Hashable]


def einsum(
    operands: Sequence[View], labels: Sequence[Labels], result: Labels, location: Location | None = None
) -> View:
    """Sum the product of `operands`, whose axes have `labels`, over every label that `result` lacks.

    The operands have one dtype. A label may repeat within an operand, and an axis of extent 1 broadcasts.
    """
    extents: dict[Hashable, int] = dict.fromkeys(result, 1)
    for view, names in zip(operands, labels, strict=True):
        for name, extent in zip(names, view.shape, strict=True):
            if extents.get(name, 1) == 1:
                extents[name] = extent
    space = tuple(extents.values())
    variables = dict(zip(extents, ix.axes(space), strict=True))
    views = [
        view.reindex(space, [variables[name] * (n > 1) for name, n in zip(names, view.shape, strict=True)])
        for view, names in zip(operands, labels, strict=True)
    ]
    return _sum_of_product(views, len(result), location)


def _sum_of_product(views: Sequence[View], kept: int, location: Location | None) -> View:
    """The views have one shape, whose first `kept` axes remain."""
    space = views[0].shape
    if kept == len(space):
        return functools.reduce(lambda left, right: build.apply("multiply", left, right, location=location), views)
    product = functools.reduce(
        lambda left, right: Apply("multiply", (left, right), left.dtype), (view.element for view in views)
    )
    return build.fold("sum", space[:kept], space[kept:], (product,), location)


def factors(element: Element) -> list[Element]:
    """The operands of a product that `einsum` made."""
    found = []
    while isinstance(element, Apply) and element.op == "multiply":
        element, last = element.args
        found.append(last)
    return [element, *reversed(found)]


def pairing(
    labels: Sequence[Labels], result: Iterable[Hashable], extents: Mapping[Any, int], smallest: bool = False
) -> list[tuple[int, ...]]:
    """Which positions to contract at each step. The result of a step goes to the end of the list.

    The order has the least arithmetic, or with `smallest` the smallest intermediates.
    """
    if len(labels) == 2:
        return [(0, 1)]
    import opt_einsum  # Most programs never need it.

    search = opt_einsum.paths.auto
    if smallest:
        search = opt_einsum.DynamicProgramming(minimize="size") if len(labels) <= 10 else opt_einsum.paths.greedy
    sizes = {label: max(extent, 1) for label, extent in extents.items()}
    return list(search([*map(frozenset, labels)], frozenset(result), sizes))


class _Factor(NamedTuple):
    """A formula in the variables of the whole einsum, and those that it uses, in the order of its own axes."""

    element: Element
    axes: tuple[int, ...]

    @classmethod
    def of(cls, element: Element) -> "_Factor":
        used = (position for index in nodes.indices((element,)) for position in sorted(ix.positions(index)))
        return cls(element, tuple(dict.fromkeys(used)))


class Pairwise(Rewriter):
    """Split each sum of a product into pairs, in the order of `pairing`. This changes rounding.

    A pair's axes are numbered by where they appear in its operands, so equal contractions are one node whatever their
    letters and operand order.
    """

    def __init__(self, smallest: bool = False) -> None:
        super().__init__()
        self.smallest = smallest
        self.seen: set[Hashable] = set()

    @ir.handles(Reduce)
    def reduce(self, node: Reduce, inplace: ir.InplaceMode) -> nodes.Operation:
        node = self.apply_children(node)
        match node.folds:
            case (Fold("sum", (Apply("multiply") as product,)),):
                pass
            case _:
                return node
        terms = [_Factor.of(element) for element in factors(product)]
        kept = set(range(len(node.shape)))
        if len(kept.union(*(term.axes for term in terms))) < len(node.extents):
            return node
        order = pairing([term.axes for term in terms], kept, dict(enumerate(node.extents)), self.smallest)
        # Each operand is first summed over the axes that it alone has.
        for chosen in [(0,)] * len(terms) + order:
            group = [terms.pop(position) for position in sorted(chosen, reverse=True)][::-1]
            terms.append(self._contract(node, group, kept.union(*(term.axes for term in terms))))
        return Map(node.shape, terms[0].element, node.locations)

    def _contract(self, node: Reduce, group: list[_Factor], needed: set[int]) -> _Factor:
        if len(group) == 1 and needed.issuperset(group[0].axes):
            return group[0]
        # Of the two orders of a pair, the one that was seen first stands for both.
        if self._signature(group[::-1], needed) in self.seen:
            group.reverse()
        self.seen.add(self._signature(group, needed))
        return _Factor.of(self._contract_in_order(node, group, needed))

    def _signature(self, group: list[_Factor], needed: set[int]) -> Hashable:
        used = list(dict.fromkeys(axis for term in group for axis in term.axes))
        operands = (term.element.source if isinstance(term.element, Read) else None for term in group)
        return *operands, *(tuple(map(used.index, term.axes)) for term in group), *(axis in needed for axis in used)

    def _contract_in_order(self, node: Reduce, group: list[_Factor], needed: set[int]) -> Element:
        used = list(dict.fromkeys(axis for term in group for axis in term.axes))
        kept = [axis for axis in used if axis in needed]
        space = kept + [axis for axis in used if axis not in needed]
        shape = [node.extents[axis] for axis in space]
        views = [View(node.extents, term.element).reindex(shape, ix.only(space, node.extents)) for term in group]
        result = _sum_of_product(views, len(kept), next(iter(node.locations), None))
        variables = ix.axes(node.extents)
        return substitution.reindex(result.element, tuple(variables[axis] for axis in kept))


def has_order_to_choose(graph: nodes.Graph) -> bool:
    """Whether some sum has three or more factors."""
    reductions = (node for node in nodes.operations(graph) if isinstance(node, Reduce))
    return any(len(factors(node.elements[0])) > 2 and math.prod(node.reduced) > 1 for node in reductions)
