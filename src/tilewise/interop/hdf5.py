"""An h5py dataset as a file.

HDF5 runs under one lock, and copies each chunk through its cache. So a contiguous dataset is read straight from the
file, and large chunks are fetched raw and inflated by each thread for itself. HDF5 does all else, and every write.
"""

import contextlib
import functools
import math
import os
import zlib
from typing import Any

import h5py
import numpy as np

from tilewise.interop import flat
from tilewise.runtime import files
from tilewise.runtime.files import BOUNCE_BYTES, Array, Box, File
from tilewise.transfer import Medium

_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_OWN_PIPELINES = ((), (_SHUFFLE,), (_DEFLATE,), (_SHUFFLE, _DEFLATE))
_LEAST_RAW_BYTES = 2**15
"""Python takes longer to ask for a smaller chunk than HDF5 takes to copy it."""
_CHUNKS_AT_ONCE = 64
"""HDF5 allocates some kilobytes for each chunk of a request."""
_CHUNK_CYCLES = 50_000
_INDEX_BYTES_PER_CHUNK, _MOST_INDEX_BYTES = 512, 2**24
_CONVERSION_BYTES = 2**21
"""HDF5's two buffers for elements that are not stored as NumPy holds them."""


def as_file(dataset: Any) -> File | None:
    if not dataset.id.valid:
        raise ValueError("this HDF5 dataset cannot be read or written, because its file has been closed.")
    return None if dataset.shape is None or dataset.dtype.kind not in "biufc" else Dataset(dataset)


class Dataset(File):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._file = dataset, dataset.file
        self.name = f"{self._file.filename}:{dataset.name}" if dataset.name else str(self._file.filename)
        self.shape, self.dtype = dataset.shape, np.dtype(dataset.dtype.str)
        self.strides = files.dense_strides(self.shape, self.dtype.itemsize)
        self.writeable, self.identity = self._file.mode != "r", dataset.id
        self._chunks = dataset.chunks
        self._chunk_bytes = math.prod(self._chunks) * self.dtype.itemsize if self._chunks else 0
        unit = self._chunks or (1,) * len(self.shape)
        most = _CHUNKS_AT_ONCE if self._chunks else BOUNCE_BYTES
        self._request = files.grouped(unit, self.shape, self.dtype.itemsize, BOUNCE_BYTES, most)
        creation = dataset.id.get_create_plist()
        self._filters = tuple(creation.get_filter(number)[0] for number in range(creation.get_nfilters()))
        self._is_plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
        self._is_raw = self._is_plain and self._filters in _OWN_PIPELINES and self._chunk_bytes >= _LEAST_RAW_BYTES
        self._descriptor = self._file.id.get_vfd_handle() if self._file.driver == "sec2" and flat.AVAILABLE else None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._dataset.name is None or self._file.driver in ("core", "fileobj"):
            raise TypeError(f"{self.name} cannot be opened by another process, since it is not a named file's.")
        self.flush()
        return _reopened, (os.path.abspath(self._file.filename), self._dataset.name)  # noqa: PTH100

    def medium(self, writing: bool) -> Medium:
        converting_bytes = 0 if self._is_plain else _CONVERSION_BYTES
        if not self._chunks:
            plain = flat.medium(self.shape, self.strides, self.dtype.itemsize)
            return plain._replace(spare_bytes=2 * BOUNCE_BYTES + converting_bytes)
        # The chunk as stored, and as it leaves each filter. A codec's buffer may double as it grows.
        copies = 1 + (writing or not self._is_raw) + 3 * bool(self._filters)
        byte_cycles = files.CODEC_CYCLES_PER_BYTE if self._filters else files.DISK_CYCLES_PER_BYTE
        spare_bytes = copies * self._chunk_bytes + 2 * BOUNCE_BYTES + converting_bytes
        return Medium(self._chunks, self._dataset.nbytes, byte_cycles, _CHUNK_CYCLES, spare_bytes)

    def cache_bytes(self, writing: bool) -> int:
        if not self._chunks:
            return 0
        count = math.prod(-(-extent // chunk) for extent, chunk in zip(self.shape, self._chunks, strict=True))
        index_bytes = min(count * _INDEX_BYTES_PER_CHUNK, _MOST_INDEX_BYTES)
        if self._is_raw and not writing:
            return index_bytes
        cached = min(count, self._dataset.id.get_access_plist().get_chunk_cache()[1] // self._chunk_bytes)
        return int(index_bytes + cached * (self._chunk_bytes * (1 + bool(self._filters)) + _INDEX_BYTES_PER_CHUNK))

    def read(self, box: Box, tile: Array) -> None:
        self._check()
        if self._descriptor is not None and (offset_bytes := self._offset_bytes()) is not None:
            flat.read(self._descriptor, *flat.located(offset_bytes, self.strides, box), tile)
            return
        for part, index in files.cells(box, self._chunks if self._is_raw else self._request):
            if not (self._is_raw and self._read_raw(part, tile[index])):
                staged = tile[index] if tile[index].flags.c_contiguous else np.empty(tile[index].shape, self.dtype)
                self._dataset.id.read(*self._spaces(part), staged)
                tile[index] = staged

    def write(self, box: Box, tile: Array) -> None:
        for part, index in files.cells(box, self._request):
            self._dataset.id.write(*self._spaces(part), np.asarray(tile[index], order="C"))

    def expect(self, box: Box) -> None:
        if self._descriptor is not None and (offset_bytes := self._offset_bytes()) is not None:
            start, strides = flat.located(offset_bytes, self.strides, box)
            flat.expect(self._descriptor, start, strides, [*map(len, box)], self.dtype.itemsize)

    def flush(self) -> None:
        if self.writeable:
            self._file.flush()

    def is_locked_by_caller(self) -> bool:
        return bool(h5py._objects.phil._is_owned())

    def _check(self) -> None:
        """HDF5 reads zeros beyond the end of a file that was truncated after it was opened."""
        if self._descriptor is not None and os.fstat(self._descriptor).st_size < self._file.id.get_filesize():
            self._check_flushed(self._descriptor)

    def _check_flushed(self, descriptor: int) -> None:
        with h5py._objects.phil:
            self.flush()
            if (size_bytes := os.fstat(descriptor).st_size) < (needed_bytes := self._file.id.get_filesize()):
                raise files.truncated(size_bytes, needed_bytes)

    def _offset_bytes(self) -> int | None:
        """Where the elements lie in the file, if all are there and HDF5 holds back no write."""
        return None if self._chunks or self.writeable or not self._is_plain else self._contiguous_offset_bytes

    @functools.cached_property
    def _contiguous_offset_bytes(self) -> int | None:
        stored = self._dataset.id.get_storage_size() == self._dataset.nbytes and not self._dataset.external
        return self._dataset.id.get_offset() if stored and not self._dataset.is_virtual else None

    def _spaces(self, box: Box) -> tuple[Any, Any]:
        """The box in a dense array of its own, and in the dataset."""
        space, shape = self._dataset.id.get_space(), tuple(map(len, box))
        if box:
            space.select_hyperslab(tuple(r.start for r in box), shape, tuple(r.step for r in box))
        return h5py.h5s.create_simple(shape), space

    def _read_raw(self, box: Box, tile: Array) -> bool:
        """Read a part of one chunk. If the chunk is absent or unusual, it is for HDF5 to say what that means."""
        origin = tuple(r.start - r.start % extent for r, extent in zip(box, self._chunks, strict=True))
        verbatim = not self._filters and tile.shape == self._chunks and tile.flags.c_contiguous
        buffer = tile.reshape(-1).view(np.uint8) if verbatim else None
        with contextlib.suppress(RuntimeError, OSError, ValueError, zlib.error):
            skipped, contents = self._dataset.id.read_direct_chunk(origin, out=buffer)
            if _DEFLATE in self._filters and not skipped:
                contents = zlib.decompress(contents, bufsize=self._chunk_bytes + 1)
            if skipped or len(contents) != self._chunk_bytes:
                return False
            if not verbatim:
                tile[...] = self._elements(contents)[files.slices(files.shifted(box, origin))]
            return True
        return False

    def _elements(self, contents: Any) -> Array:
        stored: Array = np.frombuffer(contents, np.uint8)
        if _SHUFFLE in self._filters:
            planes, stored = stored.reshape(self.dtype.itemsize, -1), np.empty_like(stored)
            for number, plane in enumerate(planes):
                stored[number :: len(planes)] = plane
        return stored.view(self.dtype).reshape(self._chunks)


def _reopened(path: str, name: str) -> Dataset:
    """Only to read: HDF5 has no safe way for two processes to write one file."""
    try:
        return Dataset(h5py.File(path, "r")[name])
    except OSError:  # The sender has it open to write, and waits; or for that reason it is open here without a lock.
        return Dataset(h5py.File(path, "r", locking=False)[name])
