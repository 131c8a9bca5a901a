"""Local rewrites of the graph. A rule takes an operation and gives its replacement, or None.

The examples use `simplified`, which is defined by the tests: it traces a function of float32 arrays with the given
shapes, applies the rules, and prints the operations.
"""

import itertools
import math
from collections.abc import Callable

from tilewise import ir
from tilewise.graph import conditions, nodes, substitution
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Contract, Element, Fold, Literal, Map, Operation, Read, Reduce, Value
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.signs import sign

TINY_EXTENT = 4
"""Axes up to this long, such as the coordinates of a point, are unrolled."""

_THINNEST_MATRIX, _THINNEST_DEEP_MATRIX, _DEEP = 10, 6, 1024
_SMALL_MATRIX = 16
"""A fused loop that is compiled for its lengths applies a matrix with shorter sides faster than the kernel does."""
_SMALLEST_PRODUCT = 8192
_DEEPEST_SHARING = 6
_LARGEST_EXPONENT = 64


class Rewriter(ir.Mutator):
    """The base of graph passes. A handler may return a map that only re-indexes: its readers then read past it."""

    @ir.handles(Read)
    def read(self, node: Read, inplace: ir.InplaceMode) -> Element:
        source, index = self.apply(node.source), substitution.rewritten_index(node, self)
        if isinstance(source, Map) and not isinstance(source.body, Apply) and source is not node.source:
            past = substitution.reindex(source.body, index)
            if not ix.is_tangled(nodes.indices((past,))):
                return past
        return node if source is node.source and index is node.index else Read(source, index, node.part)


class Replace(Rewriter):
    """Put operations in the place of others. A replacement may read what is itself replaced."""

    def __init__(self, replacements: dict[Value, Operation]) -> None:
        super().__init__()
        self.replacements = replacements

    @ir.handles(Map, Reduce)
    def operation(self, node: Operation, inplace: ir.InplaceMode) -> Operation:
        return self.apply_children(self.replacements.get(node, node))


Rule = Callable[[Reduce], Operation | None]
RULES: list[Rule] = []


def rule(function: Rule) -> Rule:
    """Add a rule. They are tried in the order of their definition."""
    RULES.append(function)
    return function


class Simplify(Rewriter):
    """Apply the first rule that matches to each reduction, and strength reduction to each formula."""

    @ir.handles(Apply)
    def scalar(self, node: Apply, inplace: ir.InplaceMode) -> Element:
        node = self.apply_children(node)
        cheaper = multiply_by_exact_reciprocal(multiply_out_power(narrow_exponential(node)))
        return compare_positions(node) or drop_factor_of_one(cheaper)

    @ir.handles(Reduce)
    def reduce(self, node: Reduce, inplace: ir.InplaceMode) -> Operation:
        node = self.apply_children(node)
        return next(filter(None, (rewrite(node) for rewrite in RULES)), node)


def compare_positions(node: Apply) -> Element | None:
    """A triangular mask becomes the test that pieces have, by which later stages skip what it hides.

    >>> import numpy as np
    >>> simplified(lambda x: np.tril(x, 2), (9, 9))
    v0 = Map(shape=[9, 9], body=less(i0 - 1*i1 + 2, 11))
    v1 = Map(shape=[9, 9], body=where(v0[i0, i1], x0[i0, i1], 0))
    """
    if node.op not in ("greater", "greater_equal", "less", "less_equal"):
        return None
    left, right = map(conditions.as_position, node.args)
    if left is None or right is None:
        return None
    margin = (left - right if node.op.startswith("greater") else right - left) - (not node.op.endswith("equal"))
    if len(ix.positions(margin)) < 2 or not margin.is_affine:
        return None
    return conditions.within(margin, max(ix.bounds(margin)[1], 0) + 1)


def narrow_exponential(node: Apply) -> Apply:
    """An exponential that cannot overflow takes a fifth fewer instructions. This changes rounding.

    >>> import numpy as np
    >>> simplified(lambda x: np.exp(-abs(x)), (100,))
    v0 = Map(shape=[100], body=absolute(x0[i0]))
    v1 = Map(shape=[100], body=negative(v0[i0]))
    v2 = Map(shape=[100], body=exp_nonpositive(v1[i0]))
    """
    return Apply("exp_nonpositive", node.args, node.dtype) if node.op == "exp" and sign(node.args[0]) < 0 else node


def multiply_out_power(node: Apply) -> Apply:
    """A constant exponent that is a small multiple of one half needs no logarithm. This changes rounding.

    >>> simplified(lambda x: x**-1.5, (100,))
    v0 = Map(shape=[100], body=multiplied_power(x0[i0], -1.5))
    """
    match node:
        case Apply("power" | "float_power", (_, Literal(exponent)), "float32" | "float64"):
            if 0 < abs(exponent) <= _LARGEST_EXPONENT and exponent % 0.5 == 0:
                return Apply("multiplied_power", node.args, node.dtype)
    return node


def multiply_by_exact_reciprocal(node: Apply) -> Apply:
    """Dividing by a power of two is multiplying, to the bit.

    >>> simplified(lambda x: x / 8 / 3, (100,))
    v0 = Map(shape=[100], body=multiply(x0[i0], 0.125))
    v1 = Map(shape=[100], body=divide(v0[i0], 3))
    """
    match node:
        case Apply("divide", (dividend, Literal(divisor)), dtype) if 2**-100 < abs(divisor) < 2**100:
            if abs(math.frexp(divisor)[0]) == 0.5:
                return Apply("multiply", (dividend, Literal(1 / divisor, dtype)), dtype)
    return node


def drop_factor_of_one(node: Apply) -> Element:
    """Code in the style of BLAS scales by an `alpha` that is mostly one, which would be a step between two products.

    >>> simplified(lambda x: (x + x) * 1.0 + x, (100,))
    v0 = Map(shape=[100], body=add(x0[i0], x0[i0]))
    v1 = Map(shape=[100], body=add(v0[i0], x0[i0]))
    """
    match node:
        case Apply("multiply", (other, Literal(1)) | (Literal(1), other)):
            return other
    return node


@rule
def unroll_tiny_reduction(node: Reduce) -> Operation | None:
    """Write out a reduction of a few terms, so that it fuses like any other map.

    >>> simplified(lambda x: x.max(axis=1), (100, 2))
    v0 = Map(shape=[100], body=maximum(x0[i0, 0], x0[i0, 1]))
    """
    if len(node.elements) > 1 or math.prod(node.reduced) > TINY_EXTENT:
        return None
    (fold,), (term,) = node.folds, node.elements
    op = REDUCERS[fold.reducer].op
    assert op is not None
    points = itertools.product(*(map(ix.constant, range(extent)) for extent in node.reduced))
    terms = [substitution.reindex(term, ix.axes(node.shape) + point) for point in points]
    # A sum starts from +0.0, as NumPy's does. That shows only if every term is -0.0, which no square is.
    first = term.source.body if isinstance(term, Read) and isinstance(term.source, Map) else term
    squares = isinstance(first, Apply) and (
        first.op == "square" or (first.op == "multiply" and len(set(first.args)) == 1)
    )
    total = Literal(0, term.dtype) if fold.reducer == "sum" and not squares else terms.pop(0)
    for later in terms:
        total = Apply(op, (total, later), term.dtype)
    return Map(node.shape, total, node.locations)


@rule
def find_contraction(node: Reduce) -> Operation | None:
    """Give a sum of products to the matrix kernel, unless it is too thin to repay packing. This changes rounding.

    >>> simplified(lambda a, b: (a[:, None] * b).sum(axis=2), (30, 40), (50, 40))
    v0 = Contract(shape=[30, 50], reduced=[40], left=x0[i0, i2], right=x1[i1, i2])
    """
    term = node.elements[0]
    if isinstance(term, Read) and isinstance(term.source, Map):
        term = substitution.reindex(term.source.body, term.index)
    match node.folds, term:
        case (Fold("sum"),), Apply("multiply", (Read() as left, Read() as right), "float32" | "float64"):
            pass
        case _:
            return None
    rows, columns = nodes.used_axes(left), nodes.used_axes(right)
    if not rows & columns >= set(range(len(node.shape), len(node.extents))):
        return None
    height, width = (math.prod(node.extents[axis] for axis in axes) for axes in (rows - columns, columns - rows))
    if not suits_matrix_kernel(height, width, math.prod(node.reduced)):
        return None
    return Contract(node.shape, node.reduced, _affine(left, node), _affine(right, node), node.locations)


def suits_matrix_kernel(rows: int, columns: int, depth: int) -> bool:
    is_deep = depth >= _DEEP and max(rows, columns) >= _DEEP // 4
    is_thick = min(rows, columns) >= (_THINNEST_DEEP_MATRIX if is_deep else _THINNEST_MATRIX)
    is_small = max(min(rows, columns), depth) < _SMALL_MATRIX
    return is_thick and not is_small and depth > TINY_EXTENT and rows * columns * depth >= _SMALLEST_PRODUCT


def _affine(read: Read, node: Reduce) -> Read:
    if all(index.is_affine for index in read.index):
        return read
    return substitution.tabulate(read, node.extents, sorted(nodes.used_axes(read)), node.locations)


@rule
def unroll_tiny_result(node: Reduce) -> Operation | None:
    """Accumulate each position of a tiny kept axis on its own, so that one pass shares what they have in common.

    >>> simplified(lambda a, b: a @ b, (100, 200), (200, 2))
    v0 = Reduce(shape=[100], reduced=[200], folds=[sum(multiply(x0[i0, i1], x1[i1, 0])), sum(...)])
    v1 = Map(shape=[100, 2], body=where(equal(i1, 1), v0.1[i0], v0[i0]))
    """
    tiny = [axis for axis, extent in enumerate(node.shape) if 1 < extent <= TINY_EXTENT]
    if len(node.elements) > 1 or not tiny or math.prod(node.reduced) < 4 * TINY_EXTENT:
        return None
    axis = tiny[-1]
    if isinstance(term := node.elements[0], Read) and not isinstance(term.source, Map):
        return None
    lies_last = any(index.coefficient(axis) == 1 for read in nodes.reads(node) for index in read.index[-1:])
    if not ((lies_last and axis == len(node.shape) - 1) or _has_common_part(node, axis)):
        return None
    shape = node.shape[:axis] + node.shape[axis + 1 :]
    rest = ix.axes(shape + node.reduced)
    folds = (
        substitution.reindex(node.folds[0], (*rest[:axis], ix.constant(k), *rest[axis:]))
        for k in range(node.shape[axis])
    )
    parts = Reduce(shape, node.reduced, tuple(folds), node.locations)
    variables = ix.axes(node.shape)
    choices = [Read(parts, variables[:axis] + variables[axis + 1 :], k) for k in range(node.shape[axis])]
    return Map(node.shape, conditions.choose(variables[axis], choices), node.locations)


def _has_common_part(node: Reduce, axis: int) -> bool:
    """Whether the positions along an axis share a large operand. If not it is a batch, and tiles should divide it."""
    others = set(range(len(node.extents))) - {axis}
    reads, common = nodes.reads(node), False
    for _ in range(_DEEPEST_SHARING):
        own = [read for read in reads if axis in nodes.used_axes(read)]
        if any(isinstance(read.source, Contract) for read in own):
            return False
        common = common or any(nodes.used_axes(read) == others for read in reads)
        maps = [
            (read.source, read.index) for read in own if isinstance(read.source, Map) and not ix.is_tangled(read.index)
        ]
        reads = list(
            {substitution.reindex(inner, index): None for source, index in maps for inner in nodes.reads(source)}
        )
    return common
