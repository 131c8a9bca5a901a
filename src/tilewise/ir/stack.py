"""Continue a deep recursion on a fresh stack.

Handlers are ordinary recursive functions, so a deep tree needs a deep stack. Raising the recursion limit would
affect every thread, and would let recursion through C code overflow the machine's stack. A new thread has a
stack and a limit of its own. Its caller waits for it, so nothing runs concurrently.
"""

import contextvars
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def is_half_full() -> bool:
    """Whether this thread has used half of its frames. The rest is for the calls made before the next check."""
    try:
        # A raised limit does not make the machine's stack any larger.
        sys._getframe(min(sys.getrecursionlimit(), 1000) // 2)
    except ValueError:
        return False
    return True


def call_on_fresh_stack(function: Callable[[], T], cancel: Callable[[], None]) -> T:
    """Return or raise what `function` does. If the wait is interrupted, `cancel` has to make `function` end."""
    results: list[T] = []
    errors: list[BaseException] = []
    finished = threading.Event()
    # If the caller is interrupted while the thread starts, whichever takes this first decides if `function` runs.
    claim = threading.Lock()

    def run() -> None:
        if not claim.acquire(blocking=False):
            return
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="tilewise-stack", daemon=True)
    try:
        thread.start()
        finished.wait()
    except BaseException:
        if not claim.acquire(blocking=False):
            cancel()
            finished.wait()
        raise
    thread.join()
    if errors:
        raise errors.pop()
    return results.pop()
