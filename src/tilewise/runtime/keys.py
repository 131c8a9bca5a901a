"""Spell what a program was made from, so that two processes spell it alike only if it is the same."""

import builtins
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_PACKAGE = Path(__file__).parent.parent
_SPELT_BY_REPR = (int, bool, str, bytes, range, type(None), type(...))


class UnspellableError(Exception):
    """A value, such as a user's function, means something only in this process."""


def spell(value: object) -> str:
    """
    >>> spell(("sum", 1, True, 1.0, range(2), np.dtype("int8")))
    "('sum',1,True,<f8:000000000000f03f,range(0, 2),dtype('int8'))"
    """
    if type(value) in _SPELT_BY_REPR or isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, tuple):
        return f"{'' if type(value) is tuple else type(value).__qualname__}({','.join(map(spell, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(spell, value)))}}}"
    if isinstance(value, slice):
        return f"slice{spell((value.start, value.stop, value.step))}"
    if isinstance(value, float | complex | np.number | np.bool_):
        number = np.asarray(value)
        return f"{number.dtype.str}:{number.tobytes().hex()}"
    for module in (np, builtins):
        if callable(value) and vars(module).get(name := getattr(value, "__name__", "")) is value:
            return f"{module.__name__}.{name}"
    raise UnspellableError(type(value).__name__)


def source() -> tuple[object, ...]:
    """Where tilewise's modules are, with their sizes and times. An edit to a checkout changes no version number."""
    return str(_PACKAGE), *sorted(_modules(_PACKAGE))


def _modules(directory: Path | str) -> Iterator[tuple[str, int, int]]:
    with contextlib.suppress(OSError), os.scandir(directory) as files:
        for file in files:
            if file.name.endswith(".py"):
                status = file.stat()
                yield file.name, status.st_size, status.st_mtime_ns
            elif file.name != "__pycache__" and file.is_dir():
                yield from _modules(file.path)


SOURCE_AT_IMPORT = source()
