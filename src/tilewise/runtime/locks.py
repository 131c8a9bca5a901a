"""Locks that survive `fork`, which copies a lock but not the thread that holds it.

Work that a child could not resume, such as an import or a call of LLVM, holds a lock that a fork waits for. A lock that
only guards a table, which is whole between any two bytecodes, is freed in the child.
"""

import contextlib
import os
import threading
import weakref
from contextlib import AbstractContextManager

compiler = threading.RLock()
"""Held to import or run any stage. They are Python, so two threads would gain nothing from running them at once."""

_awaited: list[AbstractContextManager[object]] = []
_tables: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.local()


def table_lock() -> threading.RLock:
    lock = threading.RLock()
    _tables.add(lock)
    return lock


def await_at_fork(*locks: AbstractContextManager[object]) -> None:
    """Have a fork take these too, in this order and after `compiler`."""
    _awaited.extend(locks)


def _before_fork() -> None:
    _forking.held = contextlib.ExitStack()
    _forking.held.enter_context(compiler)
    for lock in _awaited:
        _forking.held.enter_context(lock)


def _after_fork() -> None:
    _forking.held.close()


def _in_child() -> None:
    _after_fork()
    for lock in _tables:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
