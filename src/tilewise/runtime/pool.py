"""Worker threads, started once and asleep while they have nothing to do.

Each call borrows idle workers, so calls from several threads do not wait for each other. A worker runs one native
function, for which ctypes releases the GIL.
"""

import os
import queue
import threading
from collections.abc import Callable


class _Share:
    """One thread's part in a call. Its worker holds `running` for as long as it may touch the call's memory."""

    def __init__(self, work: Callable[[int], None], number: int) -> None:
        self.work: Callable[[int], None] | None = work
        self.number = number
        self.running, self.finished = threading.Lock(), threading.Lock()
        self.finished.acquire()

    def run(self) -> None:
        with self.running:
            if self.work is not None:
                self.work(self.number)
        self.finished.release()

    def withdraw(self) -> None:
        """Wait for it if it has started, and otherwise see that it never does."""
        with self.running:
            self.work = None


_Worker = queue.SimpleQueue[_Share]
_idle: list[_Worker] = []


def _serve(worker: _Worker) -> None:
    while True:
        worker.get().run()


def _borrow() -> _Worker:
    try:
        return _idle.pop()
    except IndexError:
        worker = _Worker()
        threading.Thread(target=_serve, args=(worker,), name="tilewise", daemon=True).start()
        return worker


def run(work: Callable[[int], None], threads: int, cancel: Callable[[], None], interruptible: bool) -> None:
    """Call `work` with each number below `threads`, at once. All is done when `work(0)` returns.

    Native code cannot see Ctrl-C, so an `interruptible` caller only waits, and cancels the work if it is interrupted.
    """
    shares = [_Share(work, number) for number in range(0 if interruptible else 1, threads)]
    workers: list[_Worker] = []
    try:
        for share in shares:
            workers.append(_borrow())
            workers[-1].put(share)
        if not interruptible:
            work(0)
        # With a timeout, so that Ctrl-C ends the wait on Windows too.
        while interruptible and not shares[0].finished.acquire(timeout=0.1):
            pass
    except BaseException:
        cancel()
        raise
    finally:
        _withdraw(shares)
        _idle.extend(workers)


def _withdraw(shares: list[_Share]) -> None:
    """The call's memory is about to be freed, so not even Ctrl-C may leave before the workers have."""
    try:
        for share in shares:
            share.withdraw()
    except KeyboardInterrupt:
        _withdraw(shares)
        raise


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
