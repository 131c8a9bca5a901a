"""A slow, plain evaluator in NumPy, which says what a graph means.

It builds every iteration space whole. Tests run it after each stage, to find the one that went wrong.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tilewise.graph import nodes
from tilewise.graph.index import Axis, Clamp, Index, Lookup, Quotient
from tilewise.graph.nodes import Apply, Contract, Graph, Iota, Literal, Opaque, Operation, Read, Reduce, Scan, Value
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import OPS

Array = NDArray[Any]


def evaluate(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    values: dict[Value, list[Array]] = {node: [arguments[node.position]] for node in graph.inputs}
    with np.errstate(all="ignore"):
        for operation in nodes.operations(graph):
            values[operation] = _operation(operation, values)
    results = []
    for output in graph.outputs:
        # Its strides may leave gaps, or run backwards.
        reaches = [stride * max(extent - 1, 0) for stride, extent in zip(output.strides, output.shape, strict=True)]
        start = -sum(reach for reach in reaches if reach < 0)
        memory = np.empty(sum(map(abs, reaches)) + np.dtype(output.dtype).itemsize, np.uint8)
        if output.value is not None:
            target = np.ndarray(output.value.shape, output.dtype, memory, start, output.value_strides)
            target[...] = values[output.value][output.part]
        results.append(np.ndarray(output.shape, output.dtype, memory, start, output.strides))
    return results


def _operation(operation: Operation, values: dict[Value, list[Array]]) -> list[Array]:
    grid = np.indices(operation.extents, sparse=True)
    known: dict[object, Any] = {}
    for node in nodes.formula(operation.elements):
        match node:
            case Literal(value, dtype):
                known[node] = np.asarray(value, dtype)
            case Iota(index, dtype):
                known[node] = np.asarray(evaluate_index(index, grid, values)).astype(dtype)
            case Read(source, index, part):
                known[node] = np.asarray(values[source][part][tuple(evaluate_index(i, grid, values) for i in index)])
            case Apply("cast", (operand,), dtype):
                known[node] = known[operand].astype(dtype)
            case Apply(op, args):
                known[node] = OPS[op].function(*(np.asarray(known[arg]) for arg in args))

    def terms(element: object) -> Array:
        return np.broadcast_to(known[element], operation.extents).reshape(*operation.shape, -1)

    if isinstance(operation, Opaque):
        result = np.empty(operation.shape, operation.dtype)
        operands = [np.broadcast_to(known[element], operation.extents) for element in operation.operands]
        operation.function(
            tuple(map(range, operation.extents)), *operands, result[(..., *[None] * len(operation.reduced))]
        )
        return [result]
    if isinstance(operation, Contract):
        return [np.sum(terms(operation.left) * terms(operation.right), axis=-1)]
    if isinstance(operation, Scan):
        ufunc = cast(np.ufunc, OPS[REDUCERS[operation.fold.reducer].op or ""].function)
        return [ufunc.accumulate(terms(operation.elements[0])[..., 0], operation.axis, operation.dtypes[0])]
    if not isinstance(operation, Reduce):
        return [terms(element)[..., 0] for element in operation.elements]
    parts = []
    for fold in operation.folds:
        first = terms(fold.terms[0])
        reducer = REDUCERS[fold.reducer]
        if reducer.op:
            parts.append(np.asarray(cast(np.ufunc, OPS[reducer.op].function).reduce(first, axis=-1, dtype=first.dtype)))
        elif reducer.insert:
            parts += _end_of_sort(list(map(terms, fold.terms)), 1 + reducer.positional, "largest" in fold.reducer)
        elif fold.reducer == "moments":
            parts += _moments(*map(terms, fold.terms))
        elif not reducer.positional:
            parts += _exp_sums(list(map(terms, fold.terms)), linear=fold.reducer == "exp_sums_linear")
        else:
            where = getattr(np, fold.reducer)(first, axis=-1, keepdims=True)
            parts += [np.take_along_axis(terms(term), where, axis=-1)[..., 0] for term in fold.terms]
    return parts


def _end_of_sort(state: list[Array], width: int, largest: bool) -> list[Array]:
    """Each entry of the state has `width` parts: a value, and perhaps its position."""
    keys = [np.concatenate(state[part::width], axis=-1) for part in range(width)]
    order = np.lexsort(keys[::-1])[..., :: -1 if largest else 1]
    ranked = [np.take_along_axis(key, order, axis=-1) for key in keys]
    return [key[..., place] for place in range(len(state) // width) for key in ranked]


def _exp_sums(state: list[Array], linear: bool) -> list[Array]:
    top, *sums = state
    gap = np.fmax(top - top.max(axis=-1, keepdims=True), -1e4)
    if linear:
        sums[1] = sums[1] + gap * sums[0]
    return [top.max(axis=-1), *((np.exp(gap) * part).sum(axis=-1) for part in sums)]


def _moments(counts: Array, anchors: Array, offsets: Array, squares: Array) -> list[Array]:
    count, means = counts.sum(axis=-1), anchors - anchors[..., :1] + offsets
    offset = (counts * means).sum(axis=-1) / count
    return [count, anchors[..., 0], offset, (squares + counts * (means - offset[..., None]) ** 2).sum(axis=-1)]


def evaluate_index(index: Index, grid: Sequence[Array], values: Mapping[Value, list[Array]] | None = None) -> Any:
    total: Any = index.offset
    for atom, factor in index.terms:
        if isinstance(atom, Axis):
            total = total + factor * grid[atom.position]
        elif isinstance(atom, Clamp):
            total = total + factor * np.clip(evaluate_index(atom.position, grid, values), 0, atom.extent - 1)
        elif isinstance(atom, Lookup):
            table = (values or {})[atom.source][0].astype(np.int64)
            total = total + factor * table[tuple(evaluate_index(each, grid, values) for each in atom.index)]
        else:
            quotient, remainder = divmod(evaluate_index(atom.dividend, grid, values), atom.divisor)
            total = total + factor * (quotient if isinstance(atom, Quotient) else remainder)
    return total
