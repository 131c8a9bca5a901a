"""Worker threads, started once and asleep while they have nothing to do.

A call never waits for a worker: its own thread can do all of its work, and others join in as the CPUs allow, also
midway. A worker runs one native function, for which ctypes releases the GIL.
"""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from tilewise import host
from tilewise.runtime import arena, locks

T = TypeVar("T")

TICK_SECONDS = 0.05
"""How often a waiting caller wakes. Not every system ends a wait for Ctrl-C."""

_THREAD_ADDRESS_BYTES = 24 * 2**20
"""A stack, and what Python and the C library allocate to start a thread. They do not survive a failure in that."""


class _Call:
    def __init__(self, work: Callable[[int], None], threads: int, ceiling: int) -> None:
        self.work: Callable[[int], None] | None = work
        self.threads, self.ceiling = threads, ceiling
        self.cpus = host.affinity()
        self.working = 1
        self.shares: list[_Share] = []


class _Share:
    """One worker's part in a call. It holds `running` for as long as it may touch the call's memory."""

    def __init__(self, call: _Call, number: int, worker: "_Worker") -> None:
        self.call, self.number, self.worker = call, number, worker
        self.running, self.finished = threading.Lock(), threading.Lock()
        self.finished.acquire()
        call.shares.append(self)
        worker.shares.put(self)

    def run(self) -> None:
        with self.running:
            if (work := self.call.work) is not None:
                self.worker.move_to(self.call.cpus)
                work(self.number)
            del work
        self.finished.release()


class _Worker:
    def __init__(self) -> None:
        self.shares: queue.SimpleQueue[_Share] = queue.SimpleQueue()
        self._cpus = host.affinity()
        arena.check_room(_THREAD_ADDRESS_BYTES, "a thread")
        threading.Thread(target=self._serve, name="tilewise", daemon=True).start()

    def _serve(self) -> None:
        arena.never_wait()
        while True:
            self.shares.get().run()

    def move_to(self, cpus: set[int] | None) -> None:
        """Affinity belongs to a thread, so a change that the caller made since this one started has passed it by."""
        if cpus is not None and cpus != self._cpus:
            self._cpus = cpus
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cpus)


_lock = locks.table_lock()
_idle: list[_Worker] = []
_calls: list[_Call] = []


def run(
    work: Callable[[int], None], stop: Callable[[], None], threads: int, ceiling: int, tick: Callable[[], None] | None
) -> None:
    """Call `work(0)`, after which all is done, and beside it `work` with other numbers below `threads`.

    Those start only while all calls together have fewer than `ceiling` threads at work. `stop` makes `work` return
    soon. Native code cannot see Ctrl-C, so a caller with a `tick` has a worker stand in, and calls that as it waits.
    """
    if sys.is_finalizing():  # The workers can no longer run.
        work(0)
        return
    call = _Call(work, threads, ceiling)
    try:
        with _lock:
            _calls.append(call)
            stand_in = _Share(call, 0, worker) if tick is not None and (worker := _borrow()) else None
            _start_helpers()
        if tick is None or stand_in is None:
            work(0)
        else:
            while not stand_in.finished.acquire(timeout=TICK_SECONDS):
                tick()
    finally:
        call.work = None
        stop()
        _withdraw(call)


def start(function: Callable[[], T]) -> Callable[[], T]:
    """Have a worker call a function that cannot be stopped, and return one that waits for its result.

    At Ctrl-C the caller leaves, and the work runs on to its end.
    """
    if sys.is_finalizing() or (worker := _borrow()) is None:
        return function
    results: list[T] = []
    errors: list[BaseException] = []

    def work(thread: int) -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            _idle.append(worker)

    def result() -> T:
        while not share.finished.acquire(timeout=TICK_SECONDS):
            pass
        if errors:
            raise errors.pop()
        return results.pop()

    share = _Share(_Call(work, 1, 1), 0, worker)
    return result


def sees_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _borrow() -> _Worker | None:
    try:
        return _idle.pop() if _idle else _Worker()
    except (RuntimeError, MemoryError):  # The system allows no more threads, or Python is about to exit.
        return None


def _start_helpers() -> None:
    _calls[:] = [call for call in _calls if call.work is not None]
    working = sum(call.working for call in _calls)
    for call in _calls:
        while call.working < call.threads and working < call.ceiling and (worker := _borrow()):
            call.working += 1
            working += 1
            _Share(call, call.working - 1, worker)


def _withdraw(call: _Call) -> None:
    """Wait for the workers that have started. The others will find that there is no work."""
    with _lock:
        shares, call.shares = call.shares, []
    for share in shares:
        with share.running:
            _idle.append(share.worker)
    with _lock:
        _start_helpers()


def _forget_threads() -> None:
    _idle.clear()
    _calls.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
