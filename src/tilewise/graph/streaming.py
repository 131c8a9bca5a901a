"""Stream a maximum together with the shifted exponential sums that depend on it. This changes rounding.

With `m = max(z)` and `d = z - m`, a sum of `exp(d) * w` or of `exp(d) * d` seems to need all of `z` twice. But it can
be taken over each stretch of the axis with that stretch's own maximum, and the stretches merged by rescaling. Factors
that are constant along the axis move out of the sum. Softmax, logsumexp, attention and entropy are all of this kind.
"""

import functools
import graphlib
import math
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np

from tilewise.graph import build, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element, Graph, Map, Operation, Read, Reduce, Shape, Value
from tilewise.graph.simplify import Replace
from tilewise.graph.stretches import fold_stretches
from tilewise.graph.substitution import opened
from tilewise.graph.view import View

_STRETCH = 1024
"""Terms that share a maximum: enough to repay a merge, and few enough to stay in cache beside their operands."""
_SHORTEST_AXIS = 2 * _STRETCH
_SMALLEST_VALUE = 2**18
_UNCACHED_AXIS = 2**16
"""If the shifted values are needed later too, streaming computes them twice, which pays only on so long an axis."""
_DEEPEST_FORMULA = 16


def stream(graph: Graph) -> Graph:
    operations = nodes.operations(graph)
    replacements: dict[Value, Operation] = {}
    for position, top in enumerate(operations):
        if (
            _is_fold(top, "max")
            and math.prod(top.reduced) >= _SHORTEST_AXIS
            and math.prod(top.extents) >= _SMALLEST_VALUE
        ):
            found = _Stream(top, operations[position + 1 :]).replacements(graph)
            if found and replacements.keys().isdisjoint(found) and not _is_circular(replacements | found):
                replacements |= found
    return Replace(replacements).apply(graph) if replacements else graph


def _is_circular(replacements: dict[Value, Operation]) -> bool:
    """A streamed maximum waits for the weights of its sums, which may in turn wait for another maximum."""
    operations = nodes.operations(tuple(replacements.values()))
    waits = {node: [read.source for read in nodes.reads(replacements.get(node, node))] for node in operations}
    try:
        graphlib.TopologicalSorter[Value](waits).prepare()
    except graphlib.CycleError:
        return True
    return False


def _is_fold(node: Value, reducer: str) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and [fold.reducer for fold in node.folds] == [reducer] and node.dtypes[0][0] == "f"


@dataclass
class _Sum:
    """A sum whose term is `exp(d - shift)`, times `d - offset` if it is `linear`, and times its other factors.

    A constant comes with the operation that applies it. `rows` are its axes that index the maximum, in order.
    """

    node: Reduce
    rows: tuple[ix.Index, ...] | None = None
    exponential: bool = False
    shift: Element | None = None
    linear: bool = False
    offset: Element | None = None
    constants: list[tuple[str, Element]] = field(default_factory=list)
    weights: list[Element] = field(default_factory=list)

    @property
    def extra(self) -> list[int]:
        """Its kept axes that the maximum lacks."""
        return [axis for axis, variable in enumerate(ix.axes(self.node.shape)) if variable not in (self.rows or ())]


class _Stream:
    def __init__(self, top: Reduce, later: list[Operation]) -> None:
        self.top, self.dtype = top, top.dtypes[0]
        self.location = next(iter(top.locations), None)
        self.dependent: set[Value] = {top}
        self.shifted: set[Value] = set()
        self.sums: dict[Value, _Sum] = {}
        for node in later:
            if any(read.source in self.dependent for read in nodes.reads(node)):
                self.dependent.add(node)
                if _is_fold(node, "sum") and node.reduced == top.reduced:
                    found = _Sum(node)
                    if (
                        self.factor(found, node.elements[0], "multiply", 0)
                        and found.exponential
                        and not (found.linear and found.weights)
                    ):
                        self.sums[node] = found

    def is_constant(self, found: _Sum, element: Element) -> bool:
        return all(axis < len(found.node.shape) for axis in nodes.used_axes(element))

    def factor(self, found: _Sum, element: Element, op: str, depth: int) -> bool:
        """Sort the factors of `element` into `found`. False if one of them does not fit the rule."""
        if self.is_constant(found, element):
            found.constants.append((op, element))
            return True
        # A divisor would have to become a weight by its reciprocal, which can overflow where the quotient does not.
        if op == "divide" or depth > _DEEPEST_FORMULA:
            return False
        if not any(isinstance(node, Read) and node.source in self.dependent for node in nodes.formula((element,))):
            found.weights.append(element)
            return True
        match opened(element):
            case Apply("multiply" | "divide" as inner, (left, right)):
                return self.factor(found, left, op, depth + 1) and self.factor(found, right, inner, depth + 1)
            case Apply("negative", (operand,)):
                found.constants.append(("multiply", nodes.Literal(-1.0, self.dtype)))
                return self.factor(found, operand, op, depth + 1)
            case Apply("exp", (operand,)) if not found.exponential:
                found.exponential, found.shift = self.difference(found, operand)
                return found.exponential
        if found.linear:
            return False
        found.linear, found.offset = self.difference(found, element)
        return found.linear and (found.offset is None or self.is_log_of_total(found, found.offset))

    def difference(self, found: _Sum, element: Element, nested: bool = False) -> tuple[bool, Element | None]:
        """Whether `element` is `d - c` for some `c` that is constant along the axis, and `c` unless it is just `d`."""
        match opened(element):
            case Apply("subtract", (value, Read(self.top, rows))) if found.rows in (None, rows):
                # The weights of a sum over only the first rows do not exist for the rest.
                whole = tuple(row.axis and row.axis.extent for row in rows) == self.top.shape
                reduced = ix.axes(found.node.extents)[len(found.node.shape) :]
                if (
                    whole
                    and len(set(rows)) == len(rows)
                    and set(rows).isdisjoint(reduced)
                    and substitution.reindex(self.top.elements[0], rows + reduced) is value
                ):
                    found.rows = rows
                    self.shifted.update(read.source for read in [element] if isinstance(read, Read))
                    return True, None
            case Apply("subtract", (value, constant)) if not nested and self.is_constant(found, constant):
                return self.difference(found, value, nested=True)[0], constant
        return False, None

    def is_log_of_total(self, found: _Sum, element: Element) -> bool:
        """`log(sum(exp(d)))` is never negative and `d` never positive, so their sums can be taken apart safely."""
        match opened(element):
            case Apply("log", (Read(source, index),)) if (total := self.sums.get(source)) and total.rows is not None:
                plain = not (total.shift or total.linear or total.constants or total.weights)
                return plain and tuple(ix.substitute(row, index) for row in total.rows) == found.rows
        return False

    def replacements(self, graph: Graph) -> dict[Value, Operation]:
        if not self.sums or (math.prod(self.top.reduced) < _UNCACHED_AXIS and self.is_shifted_elsewhere(graph)):
            return {}
        by_extra: dict[Shape, list[_Sum]] = {}
        for found in self.sums.values():
            by_extra.setdefault(tuple(found.node.shape[axis] for axis in found.extra), []).append(found)
        # The sums without further axes ride along with the first that has some, so that one pass serves all.
        host = max(by_extra, key=bool)
        by_extra[host] += by_extra.pop((), []) if host else []
        replaced: dict[Value, Operation] = {}
        for extra, sums in by_extra.items():
            weighted = [found for found in sums if found.weights]
            top, total, *moments = self.state(extra, weighted, any(found.linear for found in sums))
            if extra == host:
                replaced[self.top] = Map(self.top.shape, self.at(top, ix.axes(self.top.shape)), self.top.locations)
            # NumPy subtracts an infinite maximum from itself, and gets NaN.
            nan = build.apply("subtract", top, top, location=self.location)
            total, *moments = (build.apply("add", part, nan, location=self.location) for part in (total, *moments))
            by_sum = dict(zip((found.node for found in weighted), moments[len(moments) - len(weighted) :], strict=True))
            for found in sums:
                replaced[found.node] = self.finish(
                    found, by_sum.get(found.node, total), moments[0] if found.linear else total
                )
        return replaced

    def is_shifted_elsewhere(self, graph: Graph) -> bool:
        """Whether anything still needs `d` once the sums are streamed."""
        return not self.shifted.isdisjoint(nodes.values(graph, within=set(nodes.values(graph)).difference(self.sums)))

    def at(self, part: View, index: tuple[ix.Index, ...]) -> Element:
        return substitution.reindex(part.element, index + (ix.constant(0),) * (len(part.shape) - len(index)))

    def finish(self, found: _Sum, moment: View, linear: View) -> Map:
        assert found.rows is not None
        variables = ix.axes(found.node.shape)
        index = found.rows + tuple(variables[axis] for axis in found.extra)
        result = self.at(linear if found.linear else moment, index)
        if found.offset is not None:
            result = self.formula("subtract", result, self.formula("multiply", found.offset, self.at(moment, index)))
        if found.shift is not None:
            result = self.formula("multiply", result, self.formula("exp", self.formula("negative", found.shift)))
        for op, constant in found.constants:
            result = self.formula(op, result, constant)
        return Map(found.node.shape, result, found.node.locations)

    def formula(self, op: str, *args: Element) -> Element:
        return Apply(op, args, self.dtype)

    def state(self, extra: Shape, weighted: list[_Sum], linear: bool) -> list[View]:
        """The maximum, the sum of `exp(d)`, that of `exp(d) * d` if `linear`, and the weighted sums."""
        reducer, states = "exp_sums_linear" if linear else "exp_sums", functools.partial(self.states, weighted, linear)
        return fold_stretches(reducer, self.top.shape + extra, self.top.reduced, _STRETCH, states, self.location)

    def states(
        self, weighted: list[_Sum], linear: bool, kept: Shape, within: Shape, reduced: tuple[ix.Index, ...]
    ) -> tuple[Element, ...]:
        """Over the maximum's axes, the extra ones, and the stretch."""
        rank, location, variables = len(self.top.shape), self.location, ix.axes(kept + within)
        z = View(kept + within, substitution.reindex(self.top.elements[0], variables[:rank] + reduced))
        top = build.fold("max", kept, within, (z.element,), location)
        # A stretch of nothing but -inf has weight zero, not NaN.
        finite = build.apply("maximum", top, build.literal(np.finfo(self.dtype).min, self.dtype), location=location)
        d = build.apply("subtract", z, View(z.shape, finite.element), location=location)
        e = build.apply("exp_nonpositive", d, location=location).element
        terms = [e, self.formula("multiply", e, d.element)][: 1 + linear]
        terms += [self.formula("multiply", e, self.weight(found, variables, reduced, z.shape)) for found in weighted]
        sums = (build.fold("sum", kept, within, (term,), location) for term in terms)
        return tuple(part.element for part in (top, *sums))

    def weight(
        self, found: _Sum, variables: tuple[ix.Index, ...], reduced: tuple[ix.Index, ...], space: Shape
    ) -> Element:
        assert found.rows is not None
        own = [row.axis.position for row in found.rows if row.axis] + found.extra
        index = tuple(variables[own.index(axis)] for axis in range(len(own))) + reduced
        product, *others = (View(space, substitution.reindex(element, index)) for element in found.weights)
        for view in others:
            product = build.apply("multiply", product, view, location=self.location)
        return product.element
