"""Any view of a shared `np.memmap`, as a file.

Pages that are touched through a mapping stay resident, and a fault in one ends the process. So tiles go through the
file itself where that is known to be the one that is mapped. Otherwise they are copied through the mapping, a stretch
at a time, and its pages are dropped after each.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.interop import flat
from tilewise.runtime.files import BOUNCE_BYTES, Array, Box, File, Selection, Shape, as_index, truncated
from tilewise.target import HUGE_PAGE_BYTES
from tilewise.transfer import PAGE_BYTES, Medium

"""A fault may map as much. A stretch may lie across two, and resident memory can rise by part of a third."""

_POPULATE_READ, _POPULATE_WRITE = 22, 23
"""Linux's advice to fault pages in now, which returns an error where touching them would raise a signal."""

_SHORTEST_RUN_BYTES = 512

_inodes: "weakref.WeakKeyDictionary[mmap.mmap, int | None]" = weakref.WeakKeyDictionary()


class Mapped(File):
    """`array` is a view of `whole`, which is the object that `np.memmap` returned."""

    def __init__(self, array: Array, whole: np.memmap[Any, Any]) -> None:
        self._array, self._whole = array, whole
        self._mapping: Any = whole.base
        self.name = str(whole.filename or "<a mapped file without a name>")
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides
        self.writeable, self.identity = whole.mode != "r", whole.filename or id(self._mapping)
        self._offset_bytes = whole.offset + _address(array) - _address(whole)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._whole.filename is None:
            raise TypeError("a np.memmap of a file without a name cannot be opened by another process.")
        start, layout = self._whole.offset, (self.shape, self.dtype, self.strides)
        return _reopened, (self.name, self.writeable, start, self._whole.nbytes, self._offset_bytes - start, *layout)

    def select(self, selection: Selection) -> File:
        return Mapped(self._array[(*as_index(selection), ...)], self._whole)

    def medium(self, writing: bool) -> Medium:
        plain = flat.medium(self.shape, self.strides, self.dtype.itemsize)
        mapped = self._descriptor(writing) is None
        return plain._replace(spare_bytes=3 * HUGE_PAGE_BYTES + BOUNCE_BYTES) if mapped else plain

    def check(self) -> None:
        """Raise if the file has become shorter than its mapping."""
        if (size_bytes := self._mapping.size()) < (needed_bytes := self._whole.offset + self._whole.nbytes):
            raise truncated(size_bytes, needed_bytes)

    def read(self, box: Box, tile: Array) -> None:
        if (descriptor := self._reader) is not None:
            flat.read(descriptor, *flat.located(self._offset_bytes, self.strides, box), tile)
            return
        for mapped, part in self._through_mapping(box, tile, _POPULATE_READ):
            part[...] = mapped

    def write(self, box: Box, tile: Array) -> None:
        self.check()  # A write would lengthen it again, around a hole.
        if (descriptor := self._writer) is not None:
            flat.write(descriptor, *flat.located(self._offset_bytes, self.strides, box), tile)
            return
        for mapped, part in self._through_mapping(box, tile, _POPULATE_WRITE):
            mapped[...] = part

    def expect(self, box: Box) -> None:
        if (descriptor := self._reader) is not None:
            start, strides = flat.located(self._offset_bytes, self.strides, box)
            flat.expect(descriptor, start, strides, [*map(len, box)], self.dtype.itemsize)

    def _descriptor(self, writing: bool) -> int | None:
        return self._writer if writing else self._reader

    @functools.cached_property
    def _reader(self) -> int | None:
        return self._open(os.O_RDONLY)

    @functools.cached_property
    def _writer(self) -> int | None:
        """A system call for each short run would be slower than the mapping."""
        run_bytes = self.dtype.itemsize
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            run_bytes *= extent if stride == run_bytes else 1
        return self._open(os.O_WRONLY) if run_bytes >= min(_SHORTEST_RUN_BYTES, self._array.nbytes) else None

    def _open(self, flags: int) -> int | None:
        """The name may since have been removed, or given to another file."""
        if self._mapping not in _inodes:
            _inodes[self._mapping] = _mapped_inode(_address(self._whole))
        if not flat.AVAILABLE or self._whole.filename is None or _inodes[self._mapping] is None:
            return None
        try:
            descriptor = os.open(self._whole.filename, flags | os.O_NONBLOCK)
        except OSError:
            return None
        weakref.finalize(self, os.close, descriptor)
        return descriptor if os.fstat(descriptor).st_ino == _inodes[self._mapping] else None

    def _through_mapping(self, box: Box, tile: Array, populate: int) -> Iterator[tuple[Array, Array]]:
        self.check()
        # The mapping starts on a page, which may be before the array.
        skipped_bytes = self._whole.offset - self._whole.offset % mmap.ALLOCATIONGRANULARITY
        first = _address(self._whole) - (self._whole.offset - skipped_bytes)
        offset_bytes, strides = flat.located(self._offset_bytes - skipped_bytes, self.strides, box)
        for start, span_bytes, own, part, _ in flat.stretches(offset_bytes, strides, tile, PAGE_BYTES, False):
            _populate(first + start, span_bytes, populate)
            yield np.ndarray(part.shape, part.dtype, self._mapping, start, own), part
            low = max(0, start - (first + start) % HUGE_PAGE_BYTES)
            high = start + span_bytes + -(first + start + span_bytes) % HUGE_PAGE_BYTES
            with contextlib.suppress(AttributeError, OSError):
                self._mapping.madvise(mmap.MADV_DONTNEED, low, high - low)


def _reopened(
    name: str, writeable: bool, start: int, nbytes: int, skipped: int, shape: Shape, dtype: Any, strides: Shape
) -> Mapped:
    if (size_bytes := Path(name).stat().st_size) < start + nbytes:  # NumPy would lengthen it.
        raise OSError(errno.EIO, truncated(size_bytes, start + nbytes).strerror, name)
    whole = np.memmap(name, np.uint8, "r+" if writeable else "r", start, (nbytes,))
    return Mapped(np.ndarray(shape, dtype, whole, skipped, strides), whole)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _mapped_inode(address: int) -> int | None:
    with contextlib.suppress(OSError), Path("/proc/self/maps").open("rb") as lines:
        for line in lines:
            addresses, _, _, _, inode, *_ = line.split()
            if address < int(addresses.partition(b"-")[2], 16):
                return int(inode)
    return None


def _populate(address: int, count_bytes: int, advice: int) -> None:
    if sys.platform == "linux":
        before = address % mmap.PAGESIZE
        failed = _libc().madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(before + count_bytes), advice)
        if failed and ctypes.get_errno() != errno.EINVAL:  # Which an older kernel answers.
            full = " or the disk is full" * (advice == _POPULATE_WRITE)
            raise OSError(errno.EIO, f"the device has failed{full}")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
