"""Locks that survive `fork`, which copies a lock but not the thread that holds it, and make exit safe.

Work that a child could not resume, such as an import or a call of LLVM, holds a lock that a fork waits for. A lock that
only guards a table, which is whole between any two bytecodes, is freed in the child.
"""

import atexit
import contextlib
import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

compiler = threading.RLock()
"""Held to import or run any stage. They are Python, so two threads would gain nothing from running them at once."""

exiting = False
"""Set once the main thread has taken the locks for good. It can still compile, but no other can."""

_awaited: list[AbstractContextManager[object]] = []
_at_exit: list[Callable[[], None]] = []
_tables: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.local()


def require(module: str) -> Any:
    """Import a module, so that no fork finds it half imported."""
    _import(module)
    return sys.modules[module]


@functools.cache
def _import(module: str) -> None:
    """It must not keep the module. At exit Python empties those that are kept, before the last finalisers call them."""
    with importing():
        importlib.import_module(module)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Hold `compiler` for work that may import packages, and let those be imported again if it is interrupted.

    Python forgets a package whose import failed, but keeps its finished modules. The next import would then give a
    package that lacks them as attributes.
    """
    with compiler:
        before = set(sys.modules)
        try:
            yield
        except KeyboardInterrupt:
            for name in sorted(sys.modules.keys() - before):
                parent = name.rpartition(".")[0]
                if parent and parent not in sys.modules and parent.partition(".")[0] != "tilewise":
                    sys.modules.pop(name, None)
            raise


def table_lock() -> threading.RLock:
    lock = threading.RLock()
    _tables.add(lock)
    return lock


def await_at_fork(*locks: AbstractContextManager[object]) -> None:
    """Have a fork and the exit take these too, in this order and after `compiler`."""
    _awaited.extend(locks)


def call_at_exit(function: Callable[[], None]) -> None:
    """As `atexit.register`, which does nothing for a caller that is itself an exit handler."""
    _at_exit.append(function)
    if exiting:
        function()


def _before_fork() -> None:
    _forking.held = contextlib.ExitStack()
    _forking.held.enter_context(compiler)
    for lock in _awaited:
        _forking.held.enter_context(lock)


def _before_exit() -> None:
    """Stop daemon threads for good at the compiler's door: the C library is about to destroy LLVM's globals."""
    global exiting  # noqa: PLW0603
    exiting = True
    compiler.acquire()
    for lock in _awaited:
        lock.__enter__()
    for function in _at_exit:
        function()


def _after_fork() -> None:
    _forking.held.close()


def _in_child() -> None:
    _after_fork()
    for lock in _tables:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


atexit.register(_before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
