"""Move tiles of an array whose elements lie at fixed strides in a file, by the system's own reads and writes.

They need no lock, release the GIL, leave no page mapped, and report a fault as an error instead of a signal.
"""

import itertools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.runtime.files import BOUNCE_BYTES, DISK_CYCLES_PER_BYTE, Array, Box, Shape, dense_strides, truncated
from tilewise.transfer import PAGE_BYTES, Medium

AVAILABLE = hasattr(os, "preadv")

_REQUEST_CYCLES = 8000
_MOST_HINTS = 1024


class Stretch(NamedTuple):
    """`span_bytes` of a file from `offset_bytes`, in which the elements of `part` lie at `strides`."""

    offset_bytes: int
    span_bytes: int
    strides: Shape
    part: Array
    is_verbatim: bool
    """The part's memory is those very bytes."""


def medium(shape: Shape, strides: Shape, itemsize: int) -> Medium:
    chunks, span_bytes, runs = [1] * len(shape), itemsize, 1
    order = tuple(sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])))
    for axis in reversed(order):
        stride = abs(strides[axis])
        chunks[axis] = max(1, min(shape[axis], PAGE_BYTES // stride)) if stride else max(1, shape[axis])
        if runs == 1 and stride - span_bytes <= PAGE_BYTES:
            span_bytes += stride * (shape[axis] - 1)
        else:
            runs *= shape[axis]
    pass_bytes = span_bytes if runs == 1 else runs * max(span_bytes, PAGE_BYTES)
    return Medium(tuple(chunks), pass_bytes, DISK_CYCLES_PER_BYTE, _REQUEST_CYCLES, BOUNCE_BYTES, order)


def located(offset_bytes: int, strides: Shape, box: Box) -> tuple[int, Shape]:
    """Where a box of an array starts, and its strides."""
    pairs = list(zip(box, strides, strict=True))
    return offset_bytes + sum(r.start * stride for r, stride in pairs), tuple(r.step * stride for r, stride in pairs)


def stretches(offset_bytes: int, strides: Shape, tile: Any, gap_bytes: int, verbatim: bool) -> Iterator[Stretch]:
    """Cut a tile at gaps of more than `gap_bytes`, and into `BOUNCE_BYTES` unless a part can be moved `verbatim`."""
    offset_bytes += sum(stride * (extent - 1) for stride, extent in zip(strides, tile.shape, strict=True) if stride < 0)
    tile = tile[(*(slice(None, None, -1 if stride < 0 else 1) for stride in strides), ...)]
    order = sorted(range(tile.ndim), key=lambda axis: (tile.shape[axis] > 1, -abs(strides[axis])))
    tile = tile.transpose(order).squeeze()
    shape, strides = tile.shape, tuple(abs(strides[axis]) for axis in order[len(order) - tile.ndim :])
    dense = dense_strides(shape, tile.itemsize)

    inner, span_bytes, step = tile.ndim, tile.itemsize, 1
    while inner and (stride := strides[inner - 1]) - span_bytes <= gap_bytes:
        continues = verbatim and stride == dense[inner - 1] == tile.strides[inner - 1]
        if not continues and span_bytes + stride * (shape[inner - 1] - 1) > BOUNCE_BYTES:
            step = max(1, (BOUNCE_BYTES - span_bytes) // max(stride, 1) + 1)
            break
        inner, span_bytes, verbatim = inner - 1, span_bytes + stride * (shape[inner - 1] - 1), continues
    if step == 1:
        for index in itertools.product(*map(range, shape[:inner])):
            start = offset_bytes + sum(map(operator.mul, index, strides))
            yield Stretch(start, span_bytes, strides[inner:], tile[(*index, ...)], verbatim)
        return
    for *outer, first in itertools.product(*map(range, shape[: inner - 1]), range(0, shape[inner - 1], step)):
        part = tile[(*outer, slice(first, first + step))]
        start = offset_bytes + sum(map(operator.mul, (*outer, first), strides))
        yield Stretch(start, span_bytes + strides[inner - 1] * (len(part) - 1), strides[inner - 1 :], part, False)


def read(descriptor: int, offset_bytes: int, strides: Shape, tile: Array) -> None:
    is_whole = tile.flags.c_contiguous and tile.strides == strides
    whole = [Stretch(offset_bytes, tile.nbytes, strides, tile, True)] if is_whole else None
    for start, span_bytes, own, part, is_verbatim in whole or stretches(offset_bytes, strides, tile, PAGE_BYTES, True):
        buffer = part if is_verbatim else np.empty(span_bytes, np.uint8)
        done = os.preadv(descriptor, [buffer.data], start)
        while done < span_bytes:
            if not (count := os.preadv(descriptor, [_bytes_of(buffer)[done:]], start + done)):
                raise truncated(os.fstat(descriptor).st_size, start + span_bytes)
            done += count
        if not is_verbatim:
            part[...] = np.ndarray(part.shape, part.dtype, buffer, strides=own)


def write(descriptor: int, offset_bytes: int, strides: Shape, tile: Array) -> None:
    """It touches no byte between the elements, which another process may be writing."""
    for start, span_bytes, _, part, _ in stretches(offset_bytes, strides, tile, 0, True):
        contents, done = _bytes_of(np.ascontiguousarray(part)), 0
        while done < span_bytes:
            done += os.pwrite(descriptor, contents[done:], start + done)


def expect(descriptor: int, offset_bytes: int, strides: Shape, shape: Sequence[int], itemsize: int) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    offset_bytes += sum(stride * (extent - 1) for stride, extent in zip(strides, shape, strict=True) if stride < 0)
    axes, span_bytes = sorted(zip(map(abs, strides), shape, strict=True)), itemsize
    while axes and (axes[0][0] - span_bytes <= PAGE_BYTES or axes[0][1] == 1):
        stride, extent = axes.pop(0)
        span_bytes += stride * (extent - 1)
    if math.prod(extent for _, extent in axes) <= _MOST_HINTS:
        for steps in itertools.product(*(range(0, stride * extent, stride) for stride, extent in axes)):
            start = offset_bytes + sum(steps)
            if span_bytes < BOUNCE_BYTES or not _is_cached(descriptor, start + span_bytes - 1):
                os.posix_fadvise(descriptor, start, span_bytes, os.POSIX_FADV_WILLNEED)


def _is_cached(descriptor: int, offset_bytes: int) -> bool:
    """A hint looks up every page, which takes a fifth as long as reading those that are in memory already."""
    try:
        return bool(os.preadv(descriptor, [bytearray(1)], offset_bytes, os.RWF_NOWAIT))
    except (AttributeError, OSError, NotImplementedError):
        return False


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
