"""Scratch memory for one call, and the turns that concurrent calls take at a budget that they share.

A large arena is mapped for the call and goes back to the system after it. One small arena is kept for reuse, because
fresh pages would cost a short call more than its work. Arenas and claims also end with their last reference, so an
exception at any moment leaks neither, and frees nothing that a worker still uses.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import time
import weakref
from collections import deque

from tilewise.runtime import locks
from tilewise.target import HUGE_PAGE_BYTES
from tilewise.units import format_bytes

KEPT_BYTES = 4 * 2**20
"""The most that stays resident between calls."""

_POLL_SECONDS = 0.005


class Arena:
    """At least `nbytes` at `address`, which start on a page and hold anything."""

    def __init__(self, nbytes: int) -> None:
        self.small = nbytes <= KEPT_BYTES
        # Linux starts a mapping on a huge page if its length is a multiple of one.
        self._memory = _map(max(nbytes + -nbytes % HUGE_PAGE_BYTES, KEPT_BYTES), "scratch")
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.huge_bytes = nbytes - nbytes % HUGE_PAGE_BYTES
        """Tiles on huge pages spread evenly over the caches. But one is resident as a whole, so it must all be used."""
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)
            self._memory.madvise(mmap.MADV_HUGEPAGE, 0, self.huge_bytes)

    def give_back(self) -> None:
        if self.small:
            _kept.append(self)
        else:
            self._memory.close()


_kept: deque[Arena] = deque(maxlen=1)


def take(nbytes: int) -> Arena:
    try:
        kept = _kept.pop()
    except IndexError:
        return Arena(nbytes)
    return kept if nbytes <= KEPT_BYTES and nbytes < kept.huge_bytes + HUGE_PAGE_BYTES else Arena(nbytes)


def pages(nbytes: int) -> mmap.mmap:
    """Memory for a large array, which goes back to the system with its last reference."""
    memory = _map(nbytes, "a copy of an array")
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def check_room(nbytes: int, purpose: str) -> None:
    """Raise `MemoryError` unless this much could be allocated: for libraries that end the process when they cannot."""
    _map(nbytes, purpose).close()


def _map(nbytes: int, purpose: str) -> mmap.mmap:
    try:
        return mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {format_bytes(nbytes)} for {purpose}: {error}") from None


class Claim:
    """A part of the shared budget, which is taken for as long as this object lives.

    Making one waits until it fits beside the others, or is the only one.
    """

    def __init__(self, nbytes: int, budget_bytes: int) -> None:
        self.nbytes, self.thread = nbytes, threading.get_ident()
        while not self._enter(budget_bytes):
            time.sleep(_POLL_SECONDS)

    def _enter(self, budget_bytes: int) -> bool:
        with _lock:
            others = list(_claims)
            # A call from within a call would wait for itself.
            nested = hasattr(_workers, "is_one") or any(other.thread == self.thread for other in others)
            if others and not nested and self.nbytes + sum(other.nbytes for other in others) > budget_bytes:
                return False
            _claims.add(self)
            return True


def never_wait() -> None:
    """Mark this thread as one that only works for calls, which have made their claims already."""
    _workers.is_one = True


_lock = locks.table_lock()
_claims: weakref.WeakSet[Claim] = weakref.WeakSet()
_workers = threading.local()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_claims.clear)
