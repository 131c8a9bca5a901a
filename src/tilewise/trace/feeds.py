"""The memory that a traced call reads, and the part of it that counts as scratch.

Work on the tape is deferred, so an array that untraced code can write to is either copied when it is read, or locked
until nothing pending reads it.
"""

import contextlib
import ctypes
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewise.runtime import arena, pool, thread_limit
from tilewise.trace import layout
from tilewise.trace.formats import mapping_of
from tilewise.trace.spec import Array, Memory, Spec

NEGLIGIBLE_BYTES = 1024
"""A value this small is always worth keeping."""

ADDRESSABLE_BYTES = 2**60

_COMPARED_AT_ONCE = 16384
_SHARED_OUT_BYTES = 2**21
_OVERLAP_EFFORT = 1000

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None))
)


def owner(memory: Memory) -> Memory:
    """The array whose life keeps this one's memory allocated."""
    while isinstance(base := getattr(memory, "base", None), (np.ndarray, Spec)):
        memory = base
    return memory


def address(memory: Memory) -> int:
    """Of the first element. That of a description counts from its owner's."""
    return memory.offset_bytes if isinstance(memory, Spec) else memory.__array_interface__["data"][0]


def place(memory: Memory) -> int:
    """As `address`, but within its file for a memory map, which another may share."""
    whole = mapping_of(memory)
    return address(memory) if whole is None else address(memory) - address(whole) + whole.offset


def phantom(described: Spec) -> Array:
    """An array at an address that has no memory, so that NumPy works out views and overlaps. It must not be read."""
    data = 2 * ADDRESSABLE_BYTES + described.offset_bytes, True
    face = {"shape": described.shape, "strides": described.strides, "data": data, "version": 3}
    raw = SimpleNamespace(__array_interface__=face | {"typestr": f"|V{described.dtype.itemsize}"})
    return np.asarray(raw).view(described.dtype)


def overlap(first: Memory, second: Memory) -> bool:
    """Whether two arrays may share memory. It is exact unless their strides make that hard to tell."""
    if isinstance(first, Spec) or isinstance(second, Spec):
        if owner(first) is not owner(second):
            return False
        if first.base is None or second.base is None:
            return True
        first, second = phantom(first), phantom(second)  # type: ignore[arg-type]
    elif _are_two_maps_of_one_file(first, second):
        first, second = map(_phantom_in_file, (first, second))
    try:
        return bool(np.shares_memory(first, second, _OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _are_two_maps_of_one_file(first: Array, second: Array) -> bool:
    if (one := mapping_of(first)) is None or (other := mapping_of(second)) is None or one.base is other.base:
        return False
    try:
        return os.path.samefile(one.filename or "", other.filename or "")  # noqa: PTH121
    except OSError:
        return one.filename is not None and one.filename == other.filename


def _phantom_in_file(array: Array) -> Array:
    described = Spec(array.shape, array.dtype, array.strides)
    described.offset_bytes = place(array)
    return phantom(described)


def overlaps_itself(memory: Memory) -> bool:
    """Whether several of an array's elements may be the same bytes."""
    needed_bytes = memory.dtype.itemsize
    for stride, extent in sorted(zip(map(abs, memory.strides), memory.shape, strict=True)):
        if extent > 1 and stride < needed_bytes:
            return 0 not in memory.shape
        needed_bytes += stride * (extent - 1)
    return False


def distinct(array: Array) -> Array:
    """An array without the repeats that broadcasting added."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def snapshot_bytes(memory: Memory) -> int:
    return (memory if isinstance(memory, Spec) else distinct(memory)).nbytes


def snapshot(memory: Memory) -> Memory:
    if isinstance(memory, Spec):
        return Spec(memory.shape, memory.dtype, memory.strides)
    source = distinct(memory)
    copied = source.copy(order="K") if source.nbytes <= arena.KEPT_BYTES else _mapped_copy(source)
    return copied if copied.shape == memory.shape else np.broadcast_to(copied, memory.shape)


def _mapped_copy(source: Array) -> Array:
    """What `malloc` has given out may stay resident after it is freed, when the budget counts on its being gone."""
    order = layout.order_of(source)
    strides = layout.dense(source.shape, order, source.itemsize)
    copied: Array = np.ndarray(source.shape, source.dtype, arena.pages(source.nbytes), strides=strides)
    copied[...] = source
    return copied


def same_bits(first: Array, second: Array, threads: int = 1) -> bool:
    """For arrays of one shape and dtype. It allocates little, however large they are."""
    if first.size <= _COMPARED_AT_ONCE:
        return first.tobytes() == second.tobytes()
    if distinct(first).shape == distinct(second).shape:
        first, second = distinct(first), distinct(second)
    if first.strides == second.strides and first.transpose(layout.order_of(first)).flags.c_contiguous:
        return _same_bytes(first, second, threads)
    pairs: Any = np.nditer([first, second], ["external_loop", "buffered"], buffersize=_COMPARED_AT_ONCE)
    if first.dtype.kind == "V" or first.itemsize > 8:
        return all(left.tobytes() == right.tobytes() for left, right in pairs)
    bits = np.dtype(f"u{first.itemsize}")
    return not any(np.count_nonzero(left.view(bits) != right.view(bits)) for left, right in pairs)


def _same_bytes(first: Array, second: Array, threads: int) -> bool:
    """For arrays without gaps. It is bound by memory, of which one thread cannot read as much as several."""
    starts, differences = range(0, first.nbytes, _SHARED_OUT_BYTES), set[int]()
    left = iter(starts)

    def work(thread: int) -> None:
        for start in left:
            count_bytes = min(_SHARED_OUT_BYTES, first.nbytes - start)
            differences.add(_memcmp(address(first) + start, address(second) + start, count_bytes))

    pool.run(work, lambda: None, min(threads, len(starts)), thread_limit.current(), None)
    return not any(differences)


class Original:
    """The array that a copy was made of, for as long as the user keeps its memory."""

    def __init__(self, array: Array) -> None:
        whole: Any = owner(array)
        self._owner = weakref.ref(whole)
        self._layout = array.shape, array.dtype, address(array) - address(whole), array.strides

    def get(self) -> Array | None:
        whole, (shape, dtype, offset_bytes, strides) = self._owner(), self._layout
        try:
            return None if whole is None else np.ndarray(shape, dtype, whole, offset_bytes, strides)
        except (TypeError, ValueError):  # It has gaps, or has been resized.
            return None


def can_change(array: Array) -> bool:
    whole = owner(array)
    return array.flags.writeable or (isinstance(whole, np.ndarray) and whole.flags.writeable)


class Scratch:
    """Counts the arrays that the front end has caused to be allocated, for as long as they live."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._arrays: dict[int, tuple[weakref.ref[Memory], int]] = {}

    def add(self, memory: Memory) -> None:
        whole = owner(memory)
        if (key := id(whole)) not in self._arrays:
            self._arrays[key] = weakref.ref(whole, lambda _: self._forget(key)), whole.nbytes
            self.held_bytes += whole.nbytes

    def holds(self, memory: Memory) -> bool:
        return id(owner(memory)) in self._arrays

    def discard(self, memory: Memory) -> None:
        """Stop counting an array, which has turned out to be a result."""
        self._forget(id(owner(memory)))

    def _forget(self, key: int) -> None:
        self.held_bytes -= self._arrays.pop(key, (None, 0))[1]


class Locks:
    """Keeps feeds read-only, with the arrays that they are views of."""

    def __init__(self) -> None:
        self._feeds: dict[int, Array] = {}
        self._locked: list[Array] = []

    def add(self, feed: int, array: Array) -> None:
        self._feeds[feed] = array
        self._lock(array)

    def was_writeable(self, array: Array) -> bool:
        """Whether the user may write to an array, but for a lock."""
        return array.flags.writeable or any(array is locked for locked in self._locked)

    def __bool__(self) -> bool:
        return bool(self._feeds)

    def keep(self, feeds: Iterable[int]) -> None:
        """Release every feed but these."""
        if self._feeds:
            with self.lifted():
                self._feeds = {feed: self._feeds[feed] for feed in self._feeds.keys() & feeds}

    def discard(self, feed: int) -> None:
        self.keep(self._feeds.keys() - {feed})

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        # Owners go first, since a view cannot be made writeable before its owner is.
        for array in sorted(self._locked, key=lambda array: owner(array) is not array):
            array.flags.writeable = True
        self._locked.clear()
        try:
            yield
        finally:
            for array in self._feeds.values():
                self._lock(array)

    def _lock(self, array: Array) -> None:
        whole: Any = owner(array)
        unlockable = whole.flags.owndata or whole.base is not None
        if unlockable and not any(whole is locked for locked in self._locked):
            try:
                whole.flags.writeable = whole.flags.writeable  # NumPy refuses this where it would refuse to unlock.
            except ValueError:
                return
            unlockable = whole.flags.writeable
        for each in (array, whole) if unlockable else ():
            if each.flags.writeable:
                each.flags.writeable = False
                self._locked.append(each)
