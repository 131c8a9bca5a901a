"""Worker threads, started once and asleep while they have nothing to do.

Each call borrows idle workers, so calls from several threads do not wait for each other. A worker runs one native
function, for which ctypes releases the GIL.
"""

import os
import threading
from collections.abc import Callable

_idle: list["_Worker"] = []


class _Worker:
    def __init__(self) -> None:
        self._work: Callable[[], None] | None = None
        self._wake, self._finished = threading.Lock(), threading.Event()
        self._wake.acquire()
        threading.Thread(target=self._serve, name="tilewise", daemon=True).start()

    def _serve(self) -> None:
        while self._wake.acquire():
            try:
                assert self._work is not None
                self._work()
            finally:
                self._work = None
                self._finished.set()

    def start(self, work: Callable[[], None]) -> None:
        self._finished.clear()
        self._work = work
        self._wake.release()

    def wait(self) -> None:
        # With a timeout, so that Ctrl-C ends the wait on Windows too.
        while not self._finished.wait(0.1):
            pass


def _borrow() -> _Worker:
    try:
        return _idle.pop()
    except IndexError:
        return _Worker()


def run(work: Callable[[int], None], threads: int, cancel: Callable[[], None], interruptible: bool) -> None:
    """Call `work` with each number below `threads`, at once, and return when all have returned.

    Native code cannot see Ctrl-C, so an `interruptible` caller only waits, and cancels the work if it is interrupted.
    """
    started: list[_Worker] = []
    try:
        for number in range(0 if interruptible else 1, threads):
            worker = _borrow()
            started.append(worker)
            worker.start(lambda number=number: work(number))  # type: ignore[misc]
        if not interruptible:
            work(0)
        for worker in started:
            worker.wait()
    except BaseException:
        cancel()
        _wait_out(started)
        raise
    _idle.extend(started)


def _wait_out(workers: list[_Worker]) -> None:
    """The workers still use the call's memory, so not even a second Ctrl-C may leave before they do."""
    while workers:
        try:
            if workers[-1]._work is not None:
                workers[-1].wait()
            _idle.append(workers.pop())
        except KeyboardInterrupt:
            continue


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
