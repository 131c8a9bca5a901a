"""Find the Python functions that may hand an array to compiled code which accepts only a real one.

Most compiled routines convert their arguments, and that is an ordinary break. But Cython's typed arguments, buffers
and `torch.from_numpy` check the type in C, where a lazy array cannot pass. Code that calls them has usually made the
array, or called `np.asarray` on it, a few lines before. So a function that names such a routine gets real arrays from
NumPy wherever they fit the budget.
"""

import functools
import sys
from collections.abc import Container, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewise.trace.cache import Recent

_MAX_CODES = 4096
_BUFFER_READERS = frozenset({"_hashlib", "_blake2", "_md5", "_sha1", "_sha3", "_struct", "binascii", "mmap", "zlib"})
"""The rest of the standard library takes any object."""
_IN_PLACE_NAMES = frozenset({"memoryview", "frombuffer", "readinto", "recv_into", "shuffle"})
"""These are known by name alone, since most are methods of objects that exist only at run time."""
_FILLING_NAMES = frozenset({"random", "standard_normal", "standard_exponential", "standard_gamma", "permuted"})
"""A `Generator`'s methods that take `out=`."""

_known: Recent[tuple[CodeType, int, bool]] = Recent(_MAX_CODES)


def names_routine(frame: FrameType, cells: Sequence[CellType], traced: Container[int]) -> bool:
    """Whether a frame's code names such a routine, other than those whose `id` is in `traced`."""
    code = frame.f_code
    known = _known.get(id(code))
    if known is None or known[1] != len(sys.modules):  # It may import the routine itself.
        known = code, len(sys.modules), _search(code, frame.f_globals, cells, traced)
        _known.put(id(code), known)
    return known[2]


def _search(code: CodeType, namespace: dict[str, Any], cells: Sequence[CellType], traced: Container[int]) -> bool:
    names = set(code.co_names)
    keywords = {
        item for constant in code.co_consts if type(constant) is tuple for item in constant if type(item) is str
    }
    if names & _IN_PLACE_NAMES or "buffer" in keywords or ("out" in keywords and names & _FILLING_NAMES):
        return True
    values = [source[name] for source in (namespace, sys.modules) for name in names if name in source]
    for cell in cells if code.co_freevars else ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has not been assigned yet.
            continue
    entered = set()
    while values:
        value = values.pop()
        if not issubclass(type(value), ModuleType):
            if id(value) not in traced and _is_routine(value):
                return True
        elif id(value) not in entered and value is not np:
            entered.add(id(value))
            attributes = object.__getattribute__(value, "__dict__")
            values += [attributes[name] for name in names if name in attributes]
    return False


def _is_routine(value: Any) -> bool:
    cls = type(value)
    # f2py converts its arguments.
    if (
        not callable(value)
        or cls in (FunctionType, MethodType, functools.partial, np.ufunc)
        or cls.__name__ == "fortran"
    ):
        return False
    if issubclass(cls, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        compiled = str(file).endswith(tuple(EXTENSION_SUFFIXES))
    else:
        compiled = type(cls.__call__) is not FunctionType and not hasattr(value, "cache_info")
    if not compiled:
        return False
    module = getattr(value, "__module__", None) or type(getattr(value, "__self__", value)).__module__
    package = str(module).partition(".")[0]
    return package in _BUFFER_READERS or not (package in sys.stdlib_module_names or package == "numpy")
