"""Convolutions and pooling, in any number of dimensions.

Windows are overlapping views of a padded map, so a convolution is a contraction with no copy of its patches. Maps are
worked on with their channels last, which gives the vectors a long axis that every window shares.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import (
    INT64,
    Number,
    Value,
    apply,
    einsum,
    full,
    iota,
    restored,
    scatter,
    where,
)

_PLACES, _TAPS, _PHASES = "xyz", "uvw", "pqr"
_NO_POSITION = 2**62


class _Axis(NamedTuple):
    """How the `windows` lie on an axis of `length`. Window `i` has `i * stride + tap * dilation - padding`."""

    length: int
    windows: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def layers(self) -> int:
        """How many windows can overlap at one position."""
        return -(-self.span // self.stride)


def _each(numbers: Any, rank: int) -> list[int]:
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * rank if len(numbers) == 1 else numbers  # type: ignore[no-any-return]


def _geometry(
    lengths: Sequence[int], taps: Any, stride: Any, padding: Any, dilation: Any, ceil: bool = False
) -> list[_Axis]:
    axes = []
    for length, *numbers in zip(
        lengths, *(_each(n, len(lengths)) for n in (taps, stride, padding, dilation)), strict=True
    ):
        axis = _Axis(length, 0, *numbers)
        count = (length + 2 * axis.padding - axis.span + ceil * (axis.stride - 1)) // axis.stride + 1
        # A last window that is rounded up has to start within the map or its leading padding.
        axes.append(axis._replace(windows=count - (ceil and (count - 1) * axis.stride >= length + axis.padding)))
    return axes


def _channels_last(x: Value, rank: int) -> Value:
    """With the axes batch, places and channel, whether or not `x` has a batch."""
    return x.reshape((1,) * (rank + 2 - x.ndim) + x.shape).move(1, -1)


def _channels_first(x: Value, ndim: int) -> Value:
    moved = restored(x, (0, *range(2, x.ndim), 1))
    return moved.reshape(moved.shape[x.ndim - ndim :])


def _overlapping(x: Value, fill: Number, axes: Sequence[tuple[int, int, int, int, int]]) -> Value:
    """`result[n, *i, *k, c]` is `x[n, *(start + i * stride + k * step), c]`, or `fill` outside.

    Each axis is given as `start`, the length of `i`, `stride`, the length of `k`, and `step`.
    """
    rank, widths, spans, places, taps = len(axes), [], [], [], []
    for length, (start, count, stride, depth, step) in zip(x.shape[1:], axes, strict=False):
        span = (depth - 1) * abs(step) + 1
        low = start if step > 0 else start - span + 1
        widths.append((-low, low + (count - 1) * stride + span - length))
        spans.append(span)
        places.append(range(0, count * stride, stride))
        taps.append(range(span)[::step])
    padded = x.padded([(0, 0), *widths, (0, 0)], fill)
    windows = padded.windows(range(1, 1 + rank), spans).move(1 + rank, -1)
    return windows.box([range(x.shape[0]), *places, *taps, range(x.shape[-1])])


def _windows(x: Value, axes: Sequence[_Axis], fill: Number) -> Value:
    """`result[n, *window, *tap, channel]`."""
    return _overlapping(x, fill, [(-a.padding, a.windows, a.stride, a.taps, a.dilation) for a in axes])


def _covering(x: Value, axes: Sequence[_Axis], fill: Number) -> Value:
    """From a value for each window, `result[n, *cell, *layer, channel]`: that of the window `cell - layer`.

    The padded map is divided into cells of one stride, so that position `cell * stride + phase` is that window's
    position `layer * stride + phase`. Cells are counted from the first that is not all padding.
    """
    return _overlapping(x, fill, [(a.padding // a.stride, _cells(a), 1, a.layers, -1) for a in axes])


def _cells(axis: _Axis) -> int:
    return -(-(axis.length + axis.padding % axis.stride) // axis.stride)


def _joined(x: Value, axes: Sequence[_Axis]) -> Value:
    """The map from `x[n, *cell, *phase, channel]`."""
    rank = len(axes)
    paired = x.transpose([0, *(1 + place + half for place in range(rank) for half in (0, rank)), x.ndim - 1])
    whole = paired.reshape((x.shape[0], *(_cells(a) * a.stride for a in axes), x.shape[-1]))
    inside = [range(a.padding % a.stride, a.padding % a.stride + a.length) for a in axes]
    return whole.box([range(x.shape[0]), *inside, range(x.shape[-1])])


# Convolutions. A group is `g`, and its channels are `c` in the map and `o` in the windows' values.


def _split(x: Value, axis: int, groups: int) -> Value:
    return x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _merged(x: Value) -> Value:
    return x.reshape((*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _patches(x: Value, axes: Sequence[_Axis], groups: int) -> Value:
    return _split(_windows(_channels_last(x, len(axes)), axes, 0), 1 + 2 * len(axes), groups)


def _correlate(x: Value, weight: Value, axes: Sequence[_Axis], groups: int) -> Value:
    places, taps = _PLACES[: len(axes)], _TAPS[: len(axes)]
    result = einsum(f"n{places}{taps}gc,goc{taps}->n{places}go", _patches(x, axes, groups), _split(weight, 0, groups))
    return _channels_first(_merged(result), x.ndim)


def _spread(y: Value, weight: Value, axes: Sequence[_Axis], groups: int) -> Value:
    """The transpose of `_correlate`. Each phase has its own taps, so a stride brings no products with zeros."""
    rank = len(axes)
    places, layers, phases = _PLACES[:rank], _TAPS[:rank], _PHASES[:rank]
    values, weight = _channels_last(y, rank), _split(weight, 0, groups)
    if all(a.stride == 1 for a in axes):
        covering = _overlapping(values, 0, [(a.padding, a.length, 1, a.taps, -a.dilation) for a in axes])
        subscripts = f"n{places}{layers}go,goc{layers}->n{places}gc"
        return _channels_first(_merged(einsum(subscripts, _split(covering, 1 + 2 * rank, groups), weight)), y.ndim)
    box = [*map(range, weight.shape[:3]), *(range(0, a.span, a.dilation) for a in axes)]
    dense = full((*weight.shape[:3], *(a.layers * a.stride for a in axes)), 0, weight.dtype).updated(box, weight)
    dense = dense.reshape((*weight.shape[:3], *(n for a in axes for n in (a.layers, a.stride))))
    paired = "".join(map(str.__add__, layers, phases))
    covering = _split(_covering(values, axes, 0), 1 + 2 * rank, groups)
    result = einsum(f"n{places}{layers}go,goc{paired}->n{places}{phases}gc", covering, dense)
    return _channels_first(_joined(_merged(result), axes), y.ndim)


def _weight_gradient(x: Value, y: Value, axes: Sequence[_Axis], groups: int) -> Value:
    rank = len(axes)
    places, taps, values = _PLACES[:rank], _TAPS[:rank], _split(_channels_last(y, rank), 1 + rank, groups)
    result = einsum(f"n{places}{taps}gc,n{places}go->goc{taps}", _patches(x, axes, groups), values)
    return result.reshape((y.shape[1], *result.shape[2:]))


def _convolution_axes(
    x: Value, weight: Value, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any
) -> list[_Axis]:
    """A transposed convolution is given the windows' values, and gives the map."""
    axes = _geometry(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    if not transposed:
        return axes
    return [
        a._replace(windows=a.length, length=(a.length - 1) * a.stride + a.span - 2 * a.padding + more)
        for a, more in zip(axes, _each(extra, len(axes)), strict=True)
    ]


@operator("convolution", "result")
def _convolution(x: Value, weight: Value, bias: Value | None, *layout: Any) -> Value:
    stride, padding, dilation, transposed, extra, groups = layout
    axes = _convolution_axes(x, weight, stride, padding, dilation, transposed, extra)
    result = (_spread if transposed else _correlate)(x, weight, axes, groups)
    return result if bias is None else result + bias.along(1, x.ndim)


@operator("convolution_backward")
def _convolution_backward(grad: Value, x: Value, weight: Value, bias_shape: object, *layout: Any) -> list[Value]:
    stride, padding, dilation, transposed, extra, groups, _ = layout
    axes = _convolution_axes(x, weight, stride, padding, dilation, transposed, extra)
    return [
        (_correlate if transposed else _spread)(grad, weight, axes, groups),
        _weight_gradient(grad, x, axes, groups) if transposed else _weight_gradient(x, grad, axes, groups),
        grad.sum([0, *range(2, grad.ndim)]),
    ]


# Pooling.


def _pooling(names: str, **options: Any) -> Callable[[Callable[..., Any]], None]:
    """Register a function of the number of dimensions and the operator's arguments."""

    def register(function: Callable[..., Any]) -> None:
        for rank in (2, 3):
            operator(names.format(f"{rank}d"), **options)(functools.partial(function, rank))

    return register


def _flat_positions(axes: Sequence[_Axis]) -> Value:
    lengths = [a.length for a in axes]
    return iota(math.prod(lengths)).reshape((1, *lengths, 1))


@_pooling("max_pool{}_with_indices", obstacle=lambda x, *_: None if x.is_floating_point() else "of integers")
def _max_pool(
    rank: int, x: Value, taps: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[Value, Value]:
    axes = _geometry(x.shape[-rank:], taps, stride or taps, padding, dilation, ceil)
    windows, within = _windows(_channels_last(x, rank), axes, -math.inf), range(1 + rank, 1 + 2 * rank)
    top = windows.reduce("max", within, keep=True)
    is_top = windows.equals(top) | apply("isnan", windows)
    first = where(is_top, _windows(_flat_positions(axes), axes, _NO_POSITION), _NO_POSITION).reduce("min", within)
    return _channels_first(top.reshape(first.shape), x.ndim), _channels_first(first, x.ndim)


def _with_phases(covering: Value, rank: int) -> Value:
    return covering.reshape((*covering.shape[:-1], *[1] * rank, covering.shape[-1]))


def _within_window(axes: Sequence[_Axis], place: int) -> Value:
    """`layer * stride + phase` for one axis, among the axes `n, *cell, *layer, *phase, channel`."""
    rank, axis = len(axes), axes[place]
    layer = iota(axis.layers).along(1 + rank + place, 2 + 3 * rank)
    return layer * axis.stride + iota(axis.stride).along(1 + 2 * rank + place, 2 + 3 * rank)


@_pooling("max_pool{}_with_indices_backward")
def _max_pool_backward(
    rank: int, grad: Value, x: Value, taps: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, chosen: Value
) -> Value:
    axes = _geometry(x.shape[-rank:], taps, stride or taps, padding, dilation, ceil)
    grad, chosen = (_with_phases(_covering(_channels_last(each, rank), axes, 0), rank) for each in (grad, chosen))
    own = full((), 0, INT64)
    for place, a in enumerate(axes):
        cell, phase = iota(_cells(a)).along(1 + place, grad.ndim), iota(a.stride).along(1 + 2 * rank + place, grad.ndim)
        own = own * a.length + (cell * a.stride + phase - a.padding % a.stride)
    return _channels_first(_joined(where(chosen.equals(own), grad, 0).sum(range(1 + rank, 1 + 2 * rank)), axes), x.ndim)


def _divisors(axes: Sequence[_Axis], with_padding: bool, override: int | None) -> Value:
    """How many positions each window has, as `[1, *window, 1]`."""
    total = full((), override or 1, INT64)
    for place, a in enumerate(() if override else axes):
        margin = a.padding * with_padding
        start = iota(a.windows).along(1 + place, 2 + len(axes)) * a.stride - a.padding
        total *= apply("minimum", start + a.taps, a.length + margin) - apply("maximum", start, -margin)
    return total


@_pooling("avg_pool{}", obstacle=lambda x, *_: None if x.is_floating_point() else "of integers")
def _average_pool(
    rank: int,
    x: Value,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    with_padding: bool = True,
    override: int | None = None,
) -> Value:
    axes = _geometry(x.shape[-rank:], taps, stride or taps, padding, 1, ceil)
    total = _windows(_channels_last(x, rank), axes, 0).sum(range(1 + rank, 1 + 2 * rank))
    return _channels_first(total / _divisors(axes, with_padding, override), x.ndim)


@_pooling("avg_pool{}_backward")
def _average_pool_backward(
    rank: int,
    grad: Value,
    x: Value,
    taps: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    with_padding: bool,
    override: Any,
) -> Value:
    axes = _geometry(x.shape[-rank:], taps, stride or taps, padding, 1, ceil)
    shares = _channels_last(grad, rank) / _divisors(axes, with_padding, override)
    terms = _with_phases(_covering(shares, axes, 0), rank)
    for place, axis in enumerate(axes):
        terms = where(_within_window(axes, place) < axis.taps, terms, 0)
    return _channels_first(_joined(terms.sum(range(1 + rank, 1 + 2 * rank)), axes), x.ndim)


def _adaptive(length: int, count: int, axis: int, ndim: int) -> tuple[Value, Value]:
    """Whether each window, along `axis`, has each position, along the next axis. And how many positions it has."""
    window, position = iota(count).along(axis, ndim), iota(length).along(axis + 1, ndim)
    start = apply("floor_divide", window * length, count)
    stop = apply("floor_divide", (window + 1) * length + (count - 1), count)
    return (position >= start) & (position < stop), stop - start


def _inserted(x: Value, axis: int) -> Value:
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


@_pooling("_adaptive_avg_pool{}")
def _adaptive_average_pool(rank: int, x: Value, counts: Any) -> Value:
    for axis, count in enumerate(_each(counts, rank), start=x.ndim - rank):
        if count and x.shape[axis] % count == 0:
            x = _split(x, axis, count).mean([axis + 1])
        else:
            inside, size = _adaptive(x.shape[axis], count, axis, x.ndim + 1)
            total = where(inside, _inserted(x, axis), 0).sum([axis + 1], keep=True) / size
            x = total.reshape((*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return x


@_pooling("_adaptive_avg_pool{}_backward")
def _adaptive_average_pool_backward(rank: int, grad: Value, x: Value) -> Value:
    for axis in range(x.ndim - rank, x.ndim):
        inside, size = _adaptive(x.shape[axis], grad.shape[axis], axis, x.ndim + 1)
        grad = where(inside, _inserted(grad, axis + 1) / size, 0).sum([axis])
    return grad


@_pooling("adaptive_max_pool{}")
def _adaptive_max_pool(rank: int, x: Value, counts: Any) -> tuple[Value, Value]:
    """One axis at a time from the last, so that of equal values the first in memory is chosen."""
    chosen = iota(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]).broadcast(x.shape)
    for axis, count in reversed(list(enumerate(_each(counts, rank), start=x.ndim - rank))):
        inside, _ = _adaptive(x.shape[axis], count, axis, x.ndim + 1)
        spread = _inserted(x, axis)
        top = where(inside, spread, -math.inf).reduce("max", [axis + 1], keep=True)
        is_top = inside & (spread.equals(top) | apply("isnan", spread))
        chosen = where(is_top, _inserted(chosen, axis), _NO_POSITION).reduce("min", [axis + 1])
        x = top.reshape(chosen.shape)
    return x, chosen


@_pooling("adaptive_max_pool{}_backward")
def _adaptive_max_pool_backward(rank: int, grad: Value, x: Value, chosen: Value) -> Value:
    flat = (math.prod(x.shape[:-rank]), math.prod(grad.shape[-rank:]))
    bins, terms = (each.reshape(flat).move(1, 0) for each in (chosen, grad))
    return scatter("sum", math.prod(x.shape[-rank:]), bins, terms).move(0, 1).reshape(x.shape)
