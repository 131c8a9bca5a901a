"""A Zarr array as a file. Zarr finds, decodes and encodes the chunks, a few at a time.

Left to itself it would copy them all on its one event loop, and decode them on a pool whose every thread keeps the
memory that it has freed. So for a store that needs no loop of its own, each of a call's threads does all its own work.
"""

import asyncio
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
import zarr
from zarr.core.indexing import BasicIndexer

from tilewise.runtime import files, locks
from tilewise.runtime.files import BOUNCE_BYTES, Array, Box, File
from tilewise.transfer import Medium

_CHUNK_CYCLES = 1_000_000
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
        return Medium(chunks, math.prod(self.shape) * self.dtype.itemsize, byte_cycles, _CHUNK_CYCLES, spare_bytes)

    def read(self, box: Box, tile: Array) -> None:
        prototype = zarr.core.buffer.cpu.buffer_prototype
        for part, index in files.cells(box, self._request):
            indexer = BasicIndexer(files.slices(part), self.shape, self._array.metadata.chunk_grid)
            out = prototype.nd_buffer.from_numpy_array(tile[index])
            # A shard's index and its chunk are fetched apart, and it must not be replaced in between.
            with self._lock(part) if self._array.shards and self.writeable else contextlib.nullcontext():
                self._run(self._array.async_array._get_selection(indexer, prototype=prototype, out=out))

    def write(self, box: Box, tile: Array) -> None:
        for part, index in files.cells(box, self._stored):
            with self._lock(part):
                self._run(self._array.async_array.setitem(files.slices(part), tile[index]))

    def expect(self, box: Box) -> None:
        if self._root is None or self._array.shards or not hasattr(os, "posix_fadvise"):
            return
        for part, _ in files.cells(box, self._stored):
            descriptor = os.open(self._root / self._array.metadata.encode_chunk_key(self._cell(part)), os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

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


class _InlineLoop(asyncio.SelectorEventLoop):
    """Runs at once, on its own thread, what another loop would hand to a pool."""

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
