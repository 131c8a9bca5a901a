"""Scratch memory for one call.

A large arena is mapped for the call and goes back to the system after it. One small arena is kept for reuse, because
fresh pages would cost a short call more than its work.
"""

import contextlib
import ctypes
import mmap
from collections import deque
from collections.abc import Iterator

KEPT_BYTES = 4 * 2**20
"""The most that stays resident between calls."""

_kept: deque[mmap.mmap] = deque(maxlen=1)


@contextlib.contextmanager
def arena(nbytes: int) -> Iterator[int]:
    """The address of `nbytes` that start on a page and hold anything."""
    if not nbytes:
        yield 0
        return
    small = nbytes <= KEPT_BYTES
    try:
        memory = _kept.pop()
    except IndexError:
        memory = None
    if memory is None or not small:
        memory = _map(max(nbytes, KEPT_BYTES), huge=not small)
    try:
        yield ctypes.addressof(ctypes.c_char.from_buffer(memory))
    finally:
        if small:
            _kept.append(memory)
        else:
            memory.close()


def _map(nbytes: int, huge: bool) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes of scratch: {error}") from None
    # A huge page is resident as a whole, so the small arena, which is seldom used to its end, must not have any.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return memory
