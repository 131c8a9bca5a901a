"""`dask.array`s as the files of a program: one to read, the chunks that a task is given of it, and one to be made."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np

from tilewise.runtime import files
from tilewise.runtime.files import Array, Box, File, Selection, Shape
from tilewise.transfer import Medium

_COPY_CYCLES_PER_BYTE = 0.3


class Distributed(File):
    """The array, or for a result None until it is received. What this process reads of it, `client` computes."""

    def __init__(self, client: Any, shape: Shape, dtype: np.dtype[Any], array: Any = None) -> None:
        self.client, self.shape, self.dtype, self.array = client, shape, dtype, array
        self.strides, self.writeable = files.dense_strides(shape, dtype.itemsize), array is None
        self.name, self.identity = "<a dask.array>" if array is None else f"<dask.array {array.name}>", object()
        self._whole = self

    def medium(self, writing: bool) -> Medium:
        nbytes, axes = self.dtype.itemsize * int(np.prod(self.shape, dtype=object)), range(len(self.shape))
        paired = len(self.shape) > len(self._whole.shape) and self.writeable
        return Medium((1,) * len(axes), nbytes, _COPY_CYCLES_PER_BYTE, 0, 0, tuple(axes), paired=paired)

    def load(self, out: Array | None = None) -> Array:
        """What goes wrong in the array's own tasks is not a damaged file, so it is raised as it is."""
        out = np.empty(self.shape, self.dtype) if out is None else out
        if out.size:
            self.read(tuple(map(range, self.shape)), out)
        return out

    def read(self, box: Box, tile: Array) -> None:
        tile[...] = self.client.compute(self.array[files.slices(box)]).result()

    def write(self, box: Box, tile: Array) -> None:
        """A result that was too small for the cluster, or that NumPy made."""
        if tile.shape == self.shape:
            self.receive(da.from_array(tile.copy(), name=False))
            return
        array = da.empty(self.shape, dtype=self.dtype) if self.array is None else self.array
        array[files.slices(box)] = tile.copy()
        self.receive(array)

    def receive(self, array: Any) -> None:
        self.array = array
        if self._whole is not self:
            self._whole.array = _viewed(array, self._whole.dtype)

    def select(self, selection: Selection) -> File:
        if self.writeable:
            return super().select(selection)
        part = self.array[files.as_index(selection)]
        return Distributed(self.client, part.shape, part.dtype, part)

    def stored_as(self, dtype: np.dtype[Any]) -> File:
        view = copy.copy(self)
        view.dtype, view.shape = dtype, self.shape + (2,) * (dtype.itemsize < self.dtype.itemsize)
        view.strides = files.dense_strides(view.shape, dtype.itemsize)
        view.array = None if self.array is None else _viewed(self.array, dtype)
        return view


class Chunks(File):
    """Arrays in memory, each with its box of a larger one."""

    name = "<a dask.array>"

    def __init__(self, chunks: Sequence[tuple[Box, Array]]) -> None:
        self._chunks = chunks
        self.shape = tuple(max(r.stop for r in ranges) for ranges in zip(*(box for box, _ in chunks), strict=True))

    def read(self, box: Box, tile: Array) -> None:
        for own, chunk in self._chunks:
            common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(own, box, strict=True)]
            if all(common):
                tile[_within(common, box)] = np.asarray(chunk)[_within(common, own)]


def chunks_of(array: Any, box: Box) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The index and the box of each chunk that a box cuts."""
    along = []
    for sizes, wanted in zip(array.chunks, box, strict=True):
        ranges = enumerate(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
        along.append([(n, r) for n, r in ranges if r and r.start < wanted.stop and wanted.start < r.stop])
    for chunk in itertools.product(*along):
        yield tuple(number for number, _ in chunk), tuple(positions for _, positions in chunk)


def _within(part: Sequence[range], whole: Box) -> tuple[Any, ...]:
    return (*(slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, whole, strict=True)), ...)


def _viewed(array: Any, dtype: np.dtype[Any]) -> Any:
    """The same bytes as another dtype. The parts of a complex number are on a last axis."""
    meta = np.empty(0, dtype)
    if dtype.itemsize < array.dtype.itemsize:
        return array.map_blocks(_view, dtype, new_axis=array.ndim, chunks=(*array.chunks, (2,)), meta=meta)
    if dtype.itemsize > array.dtype.itemsize:
        return array.rechunk({array.ndim - 1: -1}).map_blocks(_view, dtype, drop_axis=array.ndim - 1, meta=meta)
    return array.map_blocks(_view, dtype, meta=meta)


def _view(chunk: Array, wanted: np.dtype[Any]) -> Array:
    chunk = np.asarray(chunk, order="C")
    if wanted.itemsize < chunk.itemsize:
        return chunk[..., None].view(wanted)
    return chunk.view(wanted)[..., 0] if wanted.itemsize > chunk.itemsize else chunk.view(wanted)
