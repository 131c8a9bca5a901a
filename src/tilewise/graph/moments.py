"""Take a sum of squared deviations from the mean in one pass, where that saves reading a file again.

As written, `sum((x - mean(x))**2)` needs the mean first. Instead each part of the axis keeps its own mean and its own
sum of squares about that, and parts are merged (Chan, Golub and LeVeque's update). Only squares are ever added. Each
mean is held as one of the elements and a small offset from it, so a large mean costs no digits. This changes rounding.
"""

import math

from tilewise.graph import index as ix
from tilewise.graph import nodes, substitution
from tilewise.graph.files import is_load
from tilewise.graph.nodes import Apply, Element, Fold, Graph, Literal, Map, Operation, Read, Reduce, Value
from tilewise.graph.simplify import TINY_EXTENT, Replace
from tilewise.graph.substitution import opened

_STATE = "float64"
"""It counts exactly however long the axis is."""


def merge_moments(graph: Graph) -> Graph:
    from_file: set[Value] = set()
    replacements: dict[Value, Operation] = {}
    operations = nodes.operations(graph)
    for node in operations if any(map(is_load, operations)) else ():
        if is_load(node) or any(read.source in from_file for read in nodes.reads(node)):
            from_file.add(node)
            if _is_sum(node) and isinstance(node, Reduce) and (sample := _sample(node)) is not None:
                total = _sum_of_squares(node, sample)
                replacements[node] = Map(node.shape, _cast(total, node.dtypes[0]), node.locations)
    return Replace(replacements).apply(graph) if replacements else graph


def _is_sum(node: Value) -> bool:
    if not isinstance(node, Reduce) or nodes.bins(node) or math.prod(node.reduced) <= TINY_EXTENT:
        return False
    return [fold.reducer for fold in node.folds] == ["sum"] and node.dtypes[0][0] == "f"


def _sample(node: Reduce) -> Element | None:
    """What a sum's term is the squared deviation of."""
    match opened(node.elements[0]):
        case Apply("square" | "multiply", (deviation, *same)) if all(each is deviation for each in same):
            match opened(deviation):
                case Apply("subtract", (sample, mean)) if _is_mean(node, sample, mean):
                    return sample
    return None


def _is_mean(node: Reduce, sample: Element, mean: Element) -> bool:
    match _without_float_cast(mean):
        case Apply("divide", (total, Literal(count))) if count == math.prod(node.reduced):
            match _without_float_cast(total):
                case Read(Reduce() as source, index) if _is_sum(source) and source.reduced == node.reduced:
                    reduced = ix.axes(node.extents)[len(node.shape) :]
                    constant = all(axis < len(node.shape) for each in index for axis in ix.positions(each))
                    return constant and opened(substitution.reindex(source.elements[0], index + reduced)) is opened(
                        sample
                    )
    return False


def _without_float_cast(element: Element) -> Element:
    """NumPy divides a float32 sum by a large count in float64."""
    match opened(element):
        case Apply("cast", (operand,), dtype) if dtype[0] == operand.dtype[0] == "f":
            return opened(operand)
    return opened(element)


def _sum_of_squares(node: Reduce, sample: Element) -> Element:
    zero = Literal(0.0, _STATE)
    fold = Fold("moments", (Literal(1.0, _STATE), _cast(sample, _STATE), zero, zero))
    state = Reduce(node.shape, node.reduced, (fold,), node.locations)
    offset, squares = (Read(state, ix.axes(node.shape), part) for part in (2, 3))
    # NumPy subtracts an infinite mean from an infinite element, and gets NaN.
    return Apply("add", (squares, Apply("subtract", (offset, offset), _STATE)), _STATE)


def _cast(element: Element, dtype: str) -> Element:
    return element if element.dtype == dtype else Apply("cast", (element,), dtype)
