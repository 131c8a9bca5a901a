"""A Zarr array as a file. Zarr finds, decodes and encodes the chunks, a few at a time.

Left to itself it would copy them all on its one event loop, and decode them on a pool whose every thread keeps the
memory that it has freed. So for a store that needs no loop of its own, each of a call's threads does all its own work.
A local chunk with just one of the usual codecs goes straight from its file through that codec, often into the tile.
"""

import asyncio
import contextlib
import math
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
import zarr.codecs
from zarr.core.indexing import BasicIndexer

from tilewise.runtime import files, locks
from tilewise.runtime.files import BOUNCE_BYTES, Array, Box, File
from tilewise.transfer import Medium

_CHUNK_CYCLES, _PLAIN_CHUNK_CYCLES = 1_000_000, 200_000
_CHUNKS_AT_ONCE = 8
_CODEC_BYTES = 2**22
"""A compressor's own tables."""

_locks = [locks.table_lock() for _ in range(64)]
"""Writing part of a chunk replaces all of it, so two threads must not do that to the same one."""
_threads = threading.local()


def as_file(array: Any) -> File | None:
    return Chunked(array) if array.dtype.kind in "biufc" else None


class Chunked(File):
    def __init__(self, array: Any) -> None:
        self._array, store = array, array.store
        self._root = store.root.resolve() / array.path if type(store) is zarr.storage.LocalStore else None
        self.name = self.identity = str(self._root or array.store_path)
        self.shape, self.dtype, self.writeable = array.shape, np.dtype(array.dtype), not array.read_only
        step = -1 if array.order == "F" else 1
        self.strides = files.dense_strides(self.shape[::step], self.dtype.itemsize)[::step]
        self._stored = array.shards or array.chunks
        """The extents of what has one key in the store."""
        request = files.grouped(array.chunks, self.shape, self.dtype.itemsize, BOUNCE_BYTES, _CHUNKS_AT_ONCE)
        self._request = array.chunks if array.shards else request
        self._codecs = _plain_codecs(array) if self._root is not None else None
        self._needs_no_loop = self._root is not None or type(store) is zarr.storage.MemoryStore

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunked, (self._array,)

    def medium(self, writing: bool) -> Medium:
        array, chunks = self._array, self._stored if writing else self._array.chunks
        codecs = len(array.compressors) + len(array.filters)
        # The stored bytes, and what each codec makes of them. A write has the old chunk and the new.
        held_bytes = (1 + codecs + (3 + codecs) * writing) * math.prod(chunks) * self.dtype.itemsize
        spare_bytes = 2 * held_bytes + (2 + codecs) * BOUNCE_BYTES + _CODEC_BYTES * bool(codecs and writing)
        byte_cycles = files.CODEC_CYCLES_PER_BYTE if codecs else files.DISK_CYCLES_PER_BYTE
        chunk_cycles = _CHUNK_CYCLES if writing or self._codecs is None else _PLAIN_CHUNK_CYCLES
        return Medium(chunks, math.prod(self.shape) * self.dtype.itemsize, byte_cycles, chunk_cycles, spare_bytes)

    def read(self, box: Box, tile: Array) -> None:
        prototype = zarr.core.buffer.cpu.buffer_prototype
        for part, index in files.cells(box, self._request if self._codecs is None else self._stored):
            if self._codecs is not None and self._read_plain(part, tile[index], self._codecs):
                continue
            indexer = BasicIndexer(files.slices(part), self.shape, self._array.metadata.chunk_grid)
            out = prototype.nd_buffer.from_numpy_array(tile[index])
            # A shard's index and its chunk are fetched apart, and it must not be replaced in between.
            with self._lock(part) if self._array.shards and self.writeable else contextlib.nullcontext():
                self._run(self._array.async_array._get_selection(indexer, prototype=prototype, out=out))
            if self._root is not None:
                self._root.stat()  # Zarr takes a chunk that it does not find for one that was never written.

    def _read_plain(self, box: Box, tile: Array, codecs: list[Any]) -> bool:
        """Read a part of one chunk. If the chunk is absent or unusual, it is for Zarr to say what that means."""
        step = -1 if self._array.metadata.zarr_format == 2 and self._array.order == "F" else 1
        verbatim = tile.shape == self._stored and (tile.T if step < 0 else tile).flags.c_contiguous
        chunk = (tile.T if step < 0 else tile) if verbatim else np.empty(self._stored[::step], self.dtype)
        contents = chunk.reshape(-1).view(np.uint8)
        try:
            with self._path(box).open("rb", buffering=0) as file:
                size_bytes = os.fstat(file.fileno()).st_size
                stored = np.empty(size_bytes, np.uint8) if codecs else contents
                if not file.readinto(stored.data) == len(stored) == size_bytes:
                    return False
        except FileNotFoundError:
            return False
        if codecs and not _decode(codecs[0], stored, contents):
            return False
        if not verbatim:
            starts = (positions.start - positions.start % n for positions, n in zip(box, self._stored, strict=True))
            tile[...] = (chunk.T if step < 0 else chunk)[files.slices(files.shifted(box, starts))]
        return True

    def write(self, box: Box, tile: Array) -> None:
        for part, index in files.cells(box, self._stored):
            with self._lock(part):
                self._run(self._array.async_array.setitem(files.slices(part), tile[index]))

    def expect(self, box: Box) -> None:
        if self._root is None or self._array.shards or not hasattr(os, "posix_fadvise"):
            return
        for part, _ in files.cells(box, self._stored):
            descriptor = os.open(self._path(part), os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

    def _path(self, box: Box) -> Path:
        assert self._root is not None
        return Path(self._root, self._array.metadata.encode_chunk_key(self._cell(box)))

    def _cell(self, box: Box) -> tuple[int, ...]:
        return tuple(positions.start // extent for positions, extent in zip(box, self._stored, strict=True))

    def _lock(self, box: Box) -> contextlib.AbstractContextManager[Any]:
        return _locks[hash((self.identity, self._cell(box))) % len(_locks)]

    def _run(self, work: Coroutine[Any, Any, Any]) -> None:
        if self._needs_no_loop and asyncio._get_running_loop() is None:
            if getattr(_threads, "process", None) != os.getpid():
                _threads.loop, _threads.process = _InlineLoop(), os.getpid()
                weakref.finalize(threading.current_thread(), _threads.loop.close)
            _threads.loop.run_until_complete(work)
        else:
            zarr.core.sync.sync(work)


def _plain_codecs(array: Any) -> list[Any] | None:
    """None unless a chunk's file has its elements as they lie in memory, perhaps after Zstandard or Blosc."""
    if array.filters or array.shards or len(array.compressors) > 1:
        return None
    if array.metadata.zarr_format == 2:
        known = all(type(codec) in (numcodecs.Zstd, numcodecs.Blosc) for codec in array.compressors)
        return list(array.compressors) if known else None
    endian = getattr(getattr(array.serializer, "endian", None), "name", sys.byteorder)
    if type(array.serializer) is not zarr.codecs.BytesCodec or endian != sys.byteorder or not array.dtype.isnative:
        return None
    decoders = {zarr.codecs.ZstdCodec: numcodecs.Zstd, zarr.codecs.BloscCodec: numcodecs.Blosc}
    known = all(type(codec) in decoders for codec in array.compressors)
    return [decoders[type(codec)]() for codec in array.compressors] if known else None


def _decode(codec: Any, stored: Array, contents: Array) -> bool:
    """Neither codec minds filling only part of `contents`, and Blosc reads as far as its header says."""
    if type(codec) is numcodecs.Blosc:
        plain_bytes, _, stored_bytes = struct.unpack_from("<3I", stored.data, 4)
        if len(stored) < stored_bytes:
            raise files.truncated(len(stored), stored_bytes)
    else:
        plain_bytes = _zstandard_bytes(stored[:18].tobytes())
    if plain_bytes != len(contents):
        return False
    codec.decode(stored, contents)
    return True


def _zstandard_bytes(header: bytes) -> int | None:
    """The size of a frame's contents, if it states one and needs no dictionary (RFC 8878, section 3.1.1.1)."""
    if len(header) < 6 or header[:4] != b"\x28\xb5\x2f\xfd" or header[4] & 3:
        return None
    is_single = header[4] >> 5 & 1
    start, width = 6 - is_single, (is_single, 2, 4, 8)[header[4] >> 6]
    return int.from_bytes(header[start : start + width], "little") + 256 * (width == 2) if width else None


class _InlineLoop(asyncio.SelectorEventLoop):
    """Runs at once, on its own thread, what another loop would hand to a pool."""

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
