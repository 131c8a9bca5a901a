"""Arrays in files, which a program takes in place of arrays in memory and moves a tile at a time.

A `File` is an array of numbers with no address. It pickles as the way to open it again, so another process can read
its own tiles. The formats are in `tilewise.interop`. Whatever goes wrong in one is an `OSError` that names the file.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilewise.transfer import Medium

Array = NDArray[Any]
Shape = tuple[int, ...]
Box = tuple[range, ...]
"""Rising positions on each axis. None is empty."""
Selection = tuple[int | range | None, ...]
"""A position or some for each axis, with `None` for new axes between."""

BOUNCE_BYTES = 2**18
"""The most that is staged at once, unless a chunk is larger."""

DISK_CYCLES_PER_BYTE = 1.0
CODEC_CYCLES_PER_BYTE = 4.0


class File:
    """`strides` give the order in which tiles are best held. `read` and `write` may be called from several threads."""

    __array_interface__: ClassVar[dict[str, Any]] = {"data": (0, False)}
    """For the table of a call's addresses. Compiled code never follows a file's."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape
    writeable: bool
    identity: Hashable
    """Equal for files that may have elements in common."""

    def medium(self, writing: bool) -> Medium:
        raise NotImplementedError

    def cache_bytes(self, writing: bool) -> int:
        """What its library may keep from one tile to the next."""
        return 0

    def read(self, box: Box, tile: Array) -> None:
        """Fill `tile`, which has this dtype and any strides."""
        raise NotImplementedError

    def write(self, box: Box, tile: Array) -> None:
        raise NotImplementedError

    def expect(self, box: Box) -> None:
        """Have the system start to read a tile, without waiting and without using the process's memory."""

    def flush(self) -> None:
        """Hand the system whatever the library has held back."""

    def is_locked_by_caller(self) -> bool:
        """Whether this thread is inside the file's library, and holds a lock that any other would wait for."""
        return False

    def select(self, selection: Selection) -> File:
        """The view that a basic index gives."""
        return _Selected(self, selection)

    def stored_as(self, dtype: np.dtype[Any]) -> File:
        """The same bytes as another dtype: one of this size, or of half with a last axis for the parts."""
        return _Reinterpreted(self, dtype)

    def load(self, out: Array | None = None) -> Array:
        """All the elements."""
        out = np.empty(self.shape, self.dtype) if out is None else out
        if out.size:
            with naming(self, "read"):
                self.read(tuple(map(range, self.shape)), out)
        return out

    def save(self, values: Array) -> None:
        if values.size:
            with naming(self, "write"):
                self.write(tuple(map(range, self.shape)), values)
                self.flush()


@contextlib.contextmanager
def naming(file: File, verb: str) -> Iterator[None]:
    """Libraries report a damaged file with all kinds of exception, and seldom say which file it was."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        number, cause = getattr(error, "errno", None) or errno.EIO, getattr(error, "strerror", None) or str(error)
        cause = " ".join(cause.split()) or type(error).__name__
        raise OSError(number, f"cannot {verb} the array ({cause})", file.name) from error


def truncated(size_bytes: int, needed_bytes: int) -> OSError:
    return OSError(errno.EIO, f"the file is truncated: it has {size_bytes:,} bytes, and needs {needed_bytes:,}")


class Reader:
    """A file during one program. It expects each thread to go on by the step that it took last."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._last: dict[Hashable, Box] = {}

    def __call__(self, box: Box, tile: Array) -> None:
        thread = threading.get_ident()
        last, self._last[thread] = self._last.get(thread, box), box
        steps = [now.start - before.start for now, before in zip(box, last, strict=True)]
        if min(steps, default=0) >= 0 and any(steps):
            moved = zip(box, steps, self._file.shape, strict=True)
            if all(following := tuple(range(r.start + step, min(r.stop + step, n)) for r, step, n in moved)):
                with contextlib.suppress(Exception):  # Reading it will say what is wrong.
                    self._file.expect(following)
        with naming(self._file, "read"):
            self._file.read(box, tile)


class Writer:
    def __init__(self, file: File) -> None:
        self._file = file

    def __call__(self, box: Box, tile: Array) -> None:
        with naming(self._file, "write"):
            self._file.write(box, tile)

    def finish(self) -> None:
        with naming(self._file, "write"):
            self._file.flush()


def cells(box: Box, extents: Shape) -> Iterator[tuple[Box, tuple[Any, ...]]]:
    """The part of a box in each cell of a grid, with the index of that part in the box's tile.

    >>> [(part, index[0]) for part, index in cells((range(1, 9, 2),), (6,))]
    [((range(1, 7, 2),), slice(0, 3, None)), ((range(7, 9, 2),), slice(3, 4, None))]
    """

    def cut(positions: range, extent: int) -> Iterator[tuple[range, slice]]:
        start = 0
        while start < len(positions):
            stop = min(start + (extent - 1 - positions[start] % extent) // positions.step + 1, len(positions))
            yield positions[start:stop], slice(start, stop)
            start = stop

    for parts in itertools.product(*map(cut, box, extents)):
        yield tuple(part for part, _ in parts), (*(index for _, index in parts), ...)


def grouped(chunks: Shape, shape: Shape, itemsize: int, most_bytes: int, most_chunks: int = 2**62) -> Shape:
    """Cells of whole chunks, as large as the limits allow and longest on the last axes."""
    count = max(1, min(most_bytes // (math.prod(chunks) * itemsize), most_chunks))
    extents = list(chunks)
    for axis in reversed(range(len(shape))):
        along = max(1, min(count, -(-shape[axis] // chunks[axis])))
        extents[axis], count = chunks[axis] * along, count // along
    return tuple(extents)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(positions[0], positions[-1] + 1, positions.step) for positions in box)


def as_index(selection: Selection) -> tuple[Any, ...]:
    """In the form that arrays take. A falling range that includes position 0 has no stop."""
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if type(r) is range else r for r in selection)


def shifted(box: Box, origin: Iterable[int]) -> Box:
    """Counted from another origin."""
    return tuple(range(r.start - start, r.stop - start, r.step) for r, start in zip(box, origin, strict=True))


def dense_strides(shape: Sequence[int], itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _View(File):
    def __init__(self, whole: File) -> None:
        self._whole = whole
        self.name, self.shape, self.dtype, self.strides = whole.name, whole.shape, whole.dtype, whole.strides
        self.writeable = whole.writeable

    @property
    def identity(self) -> Hashable:  # type: ignore[override]
        return self._whole.identity

    def cache_bytes(self, writing: bool) -> int:
        return self._whole.cache_bytes(writing)

    def read(self, box: Box, tile: Array) -> None:
        self._whole.read(self._box(box), self._tile(tile))

    def write(self, box: Box, tile: Array) -> None:
        self._whole.write(self._box(box), self._tile(tile))

    def expect(self, box: Box) -> None:
        self._whole.expect(self._box(box))

    def flush(self) -> None:
        self._whole.flush()

    def is_locked_by_caller(self) -> bool:
        return self._whole.is_locked_by_caller()

    def _box(self, box: Box) -> Box:
        raise NotImplementedError

    def _tile(self, tile: Array) -> Array:
        raise NotImplementedError


class _Selected(_View):
    def __init__(self, whole: File, selection: Selection) -> None:
        super().__init__(whole)
        self._selection = selection
        self._items = [item for item in selection if item is not None]
        numbers = itertools.count()
        sources = [None if item is None else next(numbers) for item in selection]
        self._sources = [source for source, item in zip(sources, selection, strict=True) if not isinstance(item, int)]
        """The axis of the whole that each of its own runs along."""
        kept = [item for item in selection if not isinstance(item, int)]
        self.shape = tuple(1 if item is None else len(item) for item in kept)
        self.strides = tuple(
            0 if item is None or source is None else whole.strides[source] * item.step
            for source, item in zip(self._sources, kept, strict=True)
        )

    def medium(self, writing: bool) -> Medium:
        whole = self._whole.medium(writing)
        share, extents, shifted = 1.0, [], set()
        box = self._box(tuple(map(range, self.shape)))
        for axis, (item, positions, chunk) in enumerate(zip(self._items, box, whole.chunks, strict=True)):
            # Only whether it starts with a chunk counts, so that the rounds of a loop share a few plans.
            if isinstance(item, range) and chunk > 1 and (item.step != 1 or item.start % chunk):
                shifted.add(axis)
            touched = min(len(positions), -(-len(positions) * positions.step // chunk) + (axis in shifted))
            share *= min(1.0, touched * chunk / self._whole.shape[axis])
            extents.append(-(-chunk // positions.step))
        return whole._replace(
            chunks=tuple(1 if source is None else extents[source] for source in self._sources),
            pass_bytes=round(share * whole.pass_bytes),
            order=tuple(self._sources.index(source) for source in whole.order if source in self._sources),
            shifted=tuple(axis for axis, source in enumerate(self._sources) if source in shifted | {*whole.shifted}),
        )

    def _box(self, box: Box) -> Box:
        own = dict(zip(self._sources, box, strict=True))
        parts = (
            range(item, item + 1) if isinstance(item, int) else item[own[axis].start : own[axis].stop : own[axis].step]
            for axis, item in enumerate(self._items)
        )
        return tuple(part if part.step > 0 else part[::-1] for part in parts)

    def _tile(self, tile: Array) -> Array:
        index = (
            0 if item is None else None if isinstance(item, int) else slice(None, None, 1 if item.step > 0 else -1)
            for item in self._selection
        )
        return tile[(*index, ...)]


class _Reinterpreted(_View):
    def __init__(self, whole: File, dtype: np.dtype[Any]) -> None:
        super().__init__(whole)
        self.dtype, self._paired = dtype, dtype.itemsize < whole.dtype.itemsize
        if self._paired:
            self.shape, self.strides = (*whole.shape, 2), (*whole.strides, dtype.itemsize)

    def medium(self, writing: bool) -> Medium:
        whole = self._whole.medium(writing)
        order = (*whole.order, len(whole.chunks)) if whole.flat else ()
        return whole._replace(chunks=(*whole.chunks, 2), order=order, paired=True) if self._paired else whole

    def read(self, box: Box, tile: Array) -> None:
        staged = np.empty(tile.shape, tile.dtype) if self._has_parts_apart(tile) else tile
        super().read(box, staged)
        if staged is not tile:
            tile[...] = staged

    def write(self, box: Box, tile: Array) -> None:
        super().write(box, tile.copy() if self._has_parts_apart(tile) else tile)

    def _has_parts_apart(self, tile: Array) -> bool:
        return self._paired and tile.strides[-1] != tile.itemsize

    def _box(self, box: Box) -> Box:
        return box[:-1] if self._paired else box

    def _tile(self, tile: Array) -> Array:
        return tile.view(self._whole.dtype)[..., 0] if self._paired else tile.view(self._whole.dtype)
