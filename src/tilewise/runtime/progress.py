"""Show a bar with the time left while a long program runs. Drawing it can never fail a call."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from tilewise.runtime import locks

DELAY_SECONDS = 2.0
"""How long a program runs before it gets a bar that was not asked for."""

_FORMAT = "tilewise {percentage:3.0f}%|{bar}| {remaining} left"


def is_wanted(option: bool | None) -> bool:
    """`option` is the value of `progress`."""
    if option is not None:
        return option
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    try:
        return hasattr(shell, "kernel") or sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):
        return False


class Progress:
    """`done` gives the share of the work that is done, from 0 to 1."""

    def __init__(self, option: bool | None, done: Callable[[], float]) -> None:
        self._option, self._done = option, done
        self._due = time.monotonic() + (0 if option else DELAY_SECONDS)
        self._bar: Any = None

    def tick(self) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # Standard error is gone, closed or full.
            if self._bar is not None:
                self._bar.update(max(0.0, self._done() - self._bar.n))
            elif time.monotonic() >= self._due:
                self._due = float("inf")
                if is_wanted(self._option):
                    self._bar = _bar_class()(total=1.0, initial=self._done(), file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                self._bar.close()


@functools.cache
def _bar_class() -> Callable[..., Any]:
    with locks.compiler:
        import tqdm

    # Left to itself, tqdm starts a thread to watch its bars, and makes a lock that is shared between processes.
    bar: Any = type("Bar", (tqdm.tqdm,), {"monitor_interval": 0})
    bar.set_lock(locks.table_lock())
    return functools.partial(bar, bar_format=_FORMAT, leave=False, smoothing=0, miniters=0, mininterval=0.5)
