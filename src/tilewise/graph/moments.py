"""Sum the squared deviations from the mean in one pass, where that saves reading a file or a long axis again.

As written, `sum((x - mean(x))**2)` needs the mean first. Instead each part of the axis keeps its own mean and its own
sum of squares about that, and parts are merged (Chan, Golub and LeVeque's update). Only squares are ever added. Each
mean is held as one of the elements and a small offset from it, so a large mean costs no digits. This changes rounding.

In a file each element is such a part. In memory that would be slower than a second pass, so the parts are stretches.
"""

import functools
import math
import sys
from typing import TypeGuard

from tilewise.graph import build, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.files import is_load
from tilewise.graph.nodes import Apply, Element, Fold, Graph, Input, Literal, Map, Operation, Read, Reduce, Shape, Value
from tilewise.graph.siblings import streamed_reads
from tilewise.graph.simplify import TINY_EXTENT, Replace
from tilewise.graph.stretches import fold_stretches
from tilewise.graph.substitution import opened
from tilewise.graph.view import View

_LARGEST = sys.float_info.max
_STATE = "float64"
"""It counts exactly however long the axis is."""


_LEAST_POINTS = 2**22
_ALONG_MEMORY, _ACROSS_MEMORY = 2048, 16
"""The length of a stretch. Across memory, each of its terms brings a row of other sums' terms into the cache."""
_CACHED_TERMS = {_ALONG_MEMORY: 2**16, _ACROSS_MEMORY: 2**8}
"""Fewer than these can be read twice from the cache."""


def merge_moments(graph: Graph) -> Graph:
    from_file: set[Value] = set()
    replacements: dict[Value, Operation] = {}
    for node in nodes.operations(graph):
        if is_load(node) or (from_file and any(read.source in from_file for read in nodes.reads(node))):
            from_file.add(node)
        if node not in from_file and node.points < _LEAST_POINTS:
            continue
        if _is_sum(node) and (found := _deviation(node)):
            sample, total = found
            if node in from_file:
                zero = Literal(0.0, _STATE)
                fold = Fold("moments", (Literal(1.0, _STATE), _cast(sample, _STATE), zero, zero))
                state = Reduce(node.shape, node.reduced, (fold,), node.locations)
                replacements[node] = _squares(node, *(Read(state, ix.axes(node.shape), part) for part in (2, 3)))
            else:
                replacements |= _in_stretches(node, total)
    return Replace(replacements).apply(graph) if replacements else graph


def _in_stretches(node: Reduce, total: Read) -> dict[Value, Operation]:
    """For the sum of squares, and for the sum that its mean is made from."""
    source = total.source
    assert isinstance(source, Reduce)
    if (length := _stretch_length(source)) is None:
        return {}
    dtype, location = source.dtypes[0], next(iter(node.locations), None)
    apply = functools.partial(build.apply, location=location)

    def mean(view: View, kept: Shape) -> View:
        """Each term is scaled, since their sum may overflow."""
        within = view.shape[len(kept) :]
        share = apply("multiply", view, build.literal(1 / math.prod(within), dtype))
        return build.fold("sum", kept, within, (share.element,), location)

    def elements(kept: Shape, within: Shape, reduced: tuple[ix.Index, ...]) -> View:
        return View(kept + within, substitution.reindex(source.elements[0], ix.axes(source.shape) + reduced))

    def sums(kept: Shape, within: Shape, reduced: tuple[ix.Index, ...]) -> tuple[Element, ...]:
        return (build.fold("sum", kept, within, (elements(kept, within, reduced).element,), location).element,)

    def moments(kept: Shape, within: Shape, reduced: tuple[ix.Index, ...]) -> tuple[Element, ...]:
        x, count = elements(kept, within, reduced), build.literal(math.prod(within), _STATE)
        anchor = mean(x, kept)
        deviation = apply("subtract", x, View(x.shape, anchor.element))
        squares = build.fold("sum", kept, within, (apply("square", deviation).element,), location)
        anchor, offset, squares = (build.cast(part, _STATE) for part in (anchor, mean(deviation, kept), squares))
        # The offset is only what rounding took from the anchor, so the squares lose next to nothing.
        excess = apply("minimum", apply("multiply", apply("square", offset), count), build.literal(_LARGEST, _STATE))
        squares = apply("maximum", apply("subtract", squares, excess), build.literal(0, _STATE))
        return tuple(part.element for part in (count, anchor, offset, squares))

    (summed,) = fold_stretches("sum", source.shape, source.reduced, length, sums, location)
    state = fold_stretches("moments", source.shape, source.reduced, length, moments, location)
    return {
        source: Map(source.shape, summed.element, source.locations),
        node: _squares(node, *(substitution.reindex(part.element, total.index) for part in state[2:])),
    }


def _stretch_length(node: Reduce) -> int | None:
    """By the layout of the arguments that it streams through. None if stretches would gain nothing."""
    rank, length = len(node.shape), _ALONG_MEMORY
    for read in streamed_reads(node):
        if isinstance(read.source, Input):
            address = ix.combine(zip(read.index, read.source.strides, strict=True))
            axes = sorted(range(len(node.extents)), key=lambda axis: abs(address.coefficient(axis)))
            if [axis for axis in axes if axis >= rank][-1] != rank:  # Each stretch would be spread thinly.
                return None
            length = _ACROSS_MEMORY if axes[0] < rank else length
    is_long = math.prod(node.reduced) >= _CACHED_TERMS[length]
    return length if is_long and math.prod(node.reduced[1:]) < _CACHED_TERMS[length] else None


def _is_sum(node: Value) -> TypeGuard[Reduce]:
    if not isinstance(node, Reduce) or nodes.bins(node) or math.prod(node.reduced) <= TINY_EXTENT:
        return False
    return [fold.reducer for fold in node.folds] == ["sum"] and node.dtypes[0][0] == "f"


def _deviation(node: Reduce) -> tuple[Element, Read] | None:
    """What a sum's term is the squared deviation of, and its read of the sum that makes the mean."""
    match opened(node.elements[0]):
        case Apply("square" | "multiply", (deviation, *same)) if all(each is deviation for each in same):
            match opened(deviation):
                case Apply("subtract", (sample, mean)) if total := _total_of(node, sample, mean):
                    return sample, total
    return None


def _total_of(node: Reduce, sample: Element, mean: Element) -> Read | None:
    match _without_float_cast(mean):
        case Apply("divide", (total, Literal(count))) if count == math.prod(node.reduced):
            match _without_float_cast(total):
                case Read(source, index) as read if _is_sum(source) and source.reduced == node.reduced:
                    term = substitution.reindex(source.elements[0], index + ix.axes(node.extents)[len(node.shape) :])
                    constant = all(axis < len(node.shape) for each in index for axis in ix.positions(each))
                    return read if constant and opened(term) is opened(sample) else None
    return None


def _without_float_cast(element: Element) -> Element:
    """NumPy divides a float32 sum by a large count in float64."""
    match opened(element):
        case Apply("cast", (operand,), dtype) if dtype[0] == operand.dtype[0] == "f":
            return opened(operand)
    return opened(element)


def _squares(node: Reduce, offset: Element, squares: Element) -> Map:
    # NumPy subtracts an infinite mean from an infinite element, and gets NaN.
    total = Apply("add", (squares, Apply("subtract", (offset, offset), _STATE)), _STATE)
    return Map(node.shape, _cast(total, node.dtypes[0]), node.locations)


def _cast(element: Element, dtype: str) -> Element:
    return element if element.dtype == dtype else Apply("cast", (element,), dtype)
