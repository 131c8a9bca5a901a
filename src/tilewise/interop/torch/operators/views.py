"""The operators that put elements in other places, by positions that are known before there is any data."""

import itertools
import math
from collections.abc import Sequence

from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import Number, Value, concatenate, full, positions, record, recording, where


@operator("alias detach lift_fresh prims::view_of")
def _same(x: Value) -> Value:
    return x


@operator("view _unsafe_view reshape")
def _view(x: Value, shape: Sequence[int]) -> Value:
    known = math.prod(n for n in shape if n != -1)
    return x.reshape([x.size // max(known, 1) if n == -1 else n for n in shape])


@operator("expand")
def _expand(x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    return x.broadcast([x.shape[axis - len(shape)] if n == -1 else n for axis, n in enumerate(shape)])


@operator("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    return x.reshape([x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]).broadcast(shape)


@operator("permute")
def _permute(x: Value, dims: Sequence[int]) -> Value:
    return x.transpose([x.axis(dim) for dim in dims])


@operator("transpose.int")
def _transpose(x: Value, first: int, second: int) -> Value:
    swaps = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.transpose([swaps.get(axis, axis) for axis in range(x.ndim)])


@operator("t")
def _t(x: Value) -> Value:
    return _transpose(x, 0, -1)


@operator("unsqueeze")
def _unsqueeze(x: Value, dim: int) -> Value:
    axis = dim % (x.ndim + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


@operator("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Value, dims: int | Sequence[int] | None = None) -> Value:
    axes = range(x.ndim) if dims is None else [x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@operator("slice.Tensor")
def _slice(x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    return x.slice(x.axis(dim), range(x.shape[dim])[start:end:step])


@operator("select.int")
def _select(x: Value, dim: int, index: int) -> Value:
    at = range(x.shape[dim])[index]
    return _squeeze(_slice(x, dim, at, at + 1), dim)


@operator("split_with_sizes")
def _split_with_sizes(x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    return [_slice(x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@operator("split.Tensor")
def _split(x: Value, size: int, dim: int = 0) -> list[Value]:
    return [_slice(x, dim, start, start + size) for start in range(0, max(x.shape[dim], 1), max(size, 1))]


@operator("unbind.int")
def _unbind(x: Value, dim: int = 0) -> list[Value]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


@operator("flip prims::rev")
def _flip(x: Value, dims: Sequence[int]) -> Value:
    axes = [x.axis(dim) for dim in dims]
    return x.box([range(n)[:: -1 if axis in axes else 1] for axis, n in enumerate(x.shape)])


@operator("diagonal")
def _diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    starts = {x.axis(first): max(-offset, 0), x.axis(second): max(offset, 0)}
    length = max(min(x.shape[axis] - at for axis, at in starts.items()), 0)
    others = [axis for axis in range(x.ndim) if axis not in starts]
    shape = [*(x.shape[axis] for axis in others), length]
    if 0 in shape:
        return full(shape, 0, x.dtype)
    square = x.box(
        [range(n)[starts[axis] :][:length] if axis in starts else range(n) for axis, n in enumerate(x.shape)]
    )
    axes = tuple(others.index(axis) if axis in others else len(others) for axis in range(x.ndim))
    return record("diagonal", [square], shape, x.dtype, axes=axes)


@operator("unfold")
def _unfold(x: Value, dim: int, size: int, step: int) -> Value:
    return _slice(x.windows([x.axis(dim)], [size]), x.axis(dim), step=step) if x.ndim else x.broadcast([size])


@operator("repeat")
def _repeat(x: Value, repeats: Sequence[int]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spread = x.reshape([each for _, n in pairs for each in (1, n)]).broadcast([n for pair in pairs for n in pair])
    return spread.reshape([times * n for times, n in pairs])


@operator("cat", "result")
def _cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may be joined to anything.
    pieces = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    return concatenate(pieces, pieces[0].axis(dim))


@operator("constant_pad_nd")
def _pad(x: Value, widths: Sequence[int], value: Number = 0) -> Value:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return x.padded([(0, 0)] * (x.ndim - len(pairs)) + pairs, value)


@operator("slice_scatter", "result")
def _slice_scatter(
    old: Value, new: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    box = [range(n)[start:end:step] if axis == old.axis(dim) else range(n) for axis, n in enumerate(old.shape)]
    return old.updated(box, new)


@operator("select_scatter", "result")
def _select_scatter(old: Value, new: Value, dim: int, index: int) -> Value:
    at = range(old.shape[dim])[index]
    return _slice_scatter(old, _unsqueeze(new, dim), dim, at, at + 1)


@operator("slice_backward")
def _slice_backward(grad: Value, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Value:
    return _slice_scatter(full(shape, 0, recording().result_dtype), grad, dim, start, end, step)


@operator("select_backward")
def _select_backward(grad: Value, shape: Sequence[int], dim: int, index: int) -> Value:
    return _select_scatter(full(shape, 0, recording().result_dtype), grad, dim, index)


@operator("tril")
def _tril(x: Value, diagonal: int = 0) -> Value:
    return where(positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0) <= diagonal, x, 0)


@operator("triu")
def _triu(x: Value, diagonal: int = 0) -> Value:
    return where(positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0) >= diagonal, x, 0)
