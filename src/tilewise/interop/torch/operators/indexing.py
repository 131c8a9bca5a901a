"""Positions that are data: embeddings, gathers, scatters, and the loss that picks each row's class."""

import math
from collections.abc import Sequence
from typing import Any

from tilewise.interop.torch.operators.elementwise import scaled
from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import (
    INT64,
    Number,
    Operand,
    Value,
    constant,
    from_lengths,
    full,
    gather,
    iota,
    positions,
    record,
    scatter,
    where,
)
from tilewise.trace.layout import broadcast
from tilewise.trace.limits import Limits

_MEAN, _SUM = 1, 2


def _checked(index: Value, extent: int, error: type[Exception], wraps: bool = False, noun: str = "index") -> Value:
    """The positions, counted from zero. The call raises `error`, as PyTorch's does, if one is out of range."""
    index = index.cast(INT64)
    if not index.size:
        return index
    limits = Limits(-extent * wraps, extent - 1, error.__name__, f"{noun} {{}} is out of bounds for a size of {extent}")
    index = record("within", [index], index.shape, INT64, limits=limits)
    return where(index < 0, index + from_lengths(extent), index) if wraps else index


@operator("embedding")
def _embedding(table: Value, index: Value, *_: object) -> Value:
    return gather(table, [_checked(index, table.shape[0], IndexError)])


@operator("embedding_dense_backward")
def _embedding_backward(grad: Value, index: Value, rows: int, padding: int, scale_by_frequency: bool) -> Value:
    bins, terms = index.reshape((index.size, 1)), grad.reshape((index.size, grad.shape[-1]))
    if scale_by_frequency:
        terms /= gather(scatter("sum", rows, bins, full(bins.shape, 1, terms.dtype)), [bins.reshape([index.size])])
    return scatter("sum", rows, bins, terms if padding < 0 else where(bins.equals(padding), 0, terms))


@operator("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    table = x.move(dim, 0) if x.ndim else x.reshape([1])
    picked = gather(table, [_checked(index.reshape([index.size]), table.shape[0], IndexError)])
    return picked.move(0, dim) if x.ndim else picked.reshape(())


def _picked_along(x: Value, axis: int, index: Value) -> Value:
    grid = [index if each == axis else iota(n).along(each, x.ndim) for each, n in enumerate(index.shape)]
    return gather(x, grid)


@operator("gather")
def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not index.size:
        return full(index.shape, 0, x.dtype)
    x = x.reshape(x.shape or [1])
    checked = _checked(index.reshape(index.shape or [1]), x.shape[dim], RuntimeError)
    return _picked_along(x, x.axis(dim), checked).reshape(index.shape)


def _has_mask(x: Any, indices: Sequence[Any], *_: object, **__: object) -> str | None:
    return "by a mask" if any(each is not None and each.dtype.itemsize == 1 for each in indices) else None


class _Indexing:
    """NumPy's advanced indexing. The axes of the positions replace the indexed ones, if those are together."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.axes = [*given, *(axis for axis in range(x.ndim) if axis not in given)]
        self.chosen = [_checked(index, x.shape[axis], IndexError, wraps=True) for axis, index in given.items()]
        self.leading = broadcast(*(index.shape for index in self.chosen))
        self.shape = self.leading + tuple(x.shape[axis] for axis in self.axes[len(given) :])
        """That of a gather, in which the positions come first."""
        before, rank = min(given) if max(given) - min(given) < len(given) else 0, len(self.leading)
        self.placing = [*range(rank, rank + before), *range(rank), *range(rank + before, len(self.shape))]


def _inverse(axes: Sequence[int]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]


@operator("index.Tensor _unsafe_index.Tensor", obstacle=_has_mask)
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    indexing = _Indexing(x, indices)
    return gather(x.transpose(indexing.axes), indexing.chosen).transpose(indexing.placing)


def _put(old: Value, bins: Value, terms: Value, accumulate: bool) -> Value:
    """Along the first axis. Of several terms for one place the last counts, unless they accumulate."""
    if accumulate:
        return old + scatter("sum", old.shape[0], bins, terms)
    if not terms.size:
        return old
    last = scatter("max", old.shape[0], bins, iota(bins.shape[0]).along(0, bins.ndim).broadcast(bins.shape))
    return where(last >= 0, _picked_along(terms, 0, last.broadcast(old.shape)), old)


def _is_selection(indices: Sequence[Any], values: Any) -> bool:
    return len(indices) == 1 and indices[0].dtype.itemsize == 1 and not values.ndim


@operator(
    "index_put _unsafe_index_put",
    obstacle=lambda x, indices, values, *_: None if _is_selection(indices, values) else _has_mask(x, indices),
)
def _index_put(x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False) -> Value:
    values = values.cast(x.dtype)
    if _is_selection(indices, values):
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return where(mask, x + values if accumulate else values, x)
    indexing = _Indexing(x, indices)
    moved, count = x.transpose(indexing.axes), len(indexing.chosen)
    bins, rest = indexing.chosen[0], moved.shape[count:]
    for index, extent in zip(indexing.chosen[1:], moved.shape[1:], strict=False):
        bins = bins * extent + index
    values = values.reshape(values.shape[max(values.ndim - len(indexing.shape), 0) :])
    terms = values.broadcast([indexing.shape[axis] for axis in indexing.placing]).transpose(_inverse(indexing.placing))
    terms = terms.reshape((bins.size, *rest))
    flat = moved.reshape((math.prod(moved.shape[:count]), *rest))
    return (
        _put(flat, bins.along(0, terms.ndim), terms, accumulate).reshape(moved.shape).transpose(_inverse(indexing.axes))
    )


def _scatter(x: Value, dim: int, index: Value, source: Operand, accumulate: bool) -> Value:
    if not index.size:
        return x
    old, index = x.reshape(x.shape or [1]), index.reshape(index.shape or [1])
    source = constant(source, x.dtype)
    terms = source.box(list(map(range, index.shape))) if source.ndim else source.broadcast(index.shape)
    axis = old.axis(dim)
    box = [range(old.shape[axis] if each == axis else n) for each, n in enumerate(index.shape)]
    bins = _checked(index, old.shape[axis], RuntimeError)
    new = _put(old.box(box).move(axis, 0), bins.move(axis, 0), terms.move(axis, 0), accumulate)
    return old.updated(box, new.move(0, axis)).reshape(x.shape)


@operator("scatter.src scatter.value")
def _scatter_last(x: Value, dim: int, index: Value, source: Operand) -> Value:
    return _scatter(x, dim, index, source, accumulate=False)


@operator("scatter_add")
def _scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(x, dim, index, source, accumulate=True)


@operator("index_add")
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: Number = 1) -> Value:
    old = x.reshape(x.shape or [1]).move(dim, 0)
    terms = constant(scaled(source, alpha), x.dtype).reshape(source.shape or [1]).move(dim, 0)
    bins = _checked(index, old.shape[0], IndexError).along(0, old.ndim)
    return _put(old, bins, terms, accumulate=True).move(0, dim).reshape(x.shape)


def _classes(x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[int, Value, Value, Value]:
    """The axis of the classes, and whether a row counts, where its class is, and its weight.

    The class is picked by a mask. A gather would need a pass of its own, and compute each row of logits again.
    """
    axis = min(x.ndim - 1, 1)
    target = target.cast(INT64).reshape([1 if each == axis else n for each, n in enumerate(x.shape)])
    counts = ~target.equals(ignored)
    target = _checked(where(counts, target, 0), x.shape[axis], IndexError, noun="Target")
    own, weights = positions(x.shape, axis), constant(1, x.dtype) if weight is None else gather(weight, [target])
    return axis, counts, own.equals(target.cast(own.dtype)), where(counts, weights, 0)


@operator("nll_loss_forward nll_loss2d_forward")
def _nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignored: int) -> tuple[Value, Value]:
    axis, counts, is_class, weights = _classes(x, target, weight, ignored)
    losses = where(counts, -where(is_class, x, 0).sum([axis], keep=True) * weights, 0)
    total = weights.sum(range(x.ndim))
    if reduction not in (_MEAN, _SUM):
        return losses.reshape(x.shape[:axis] + x.shape[axis + 1 :]), total if x.ndim == 1 else full((), 0, x.dtype)
    loss = losses.sum(range(x.ndim))
    return loss / total if reduction == _MEAN else loss, total


@operator("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int, total: Value
) -> Value:
    _, counts, is_class, weights = _classes(x, target, weight, ignored)
    grad = grad / total if reduction == _MEAN else grad.reshape(weights.shape if grad.ndim else ())
    return where(is_class, where(counts, -grad * weights, 0), 0)
