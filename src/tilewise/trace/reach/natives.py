"""Find the Python functions that may hand an array to compiled code which accepts only a real one.

Most compiled routines convert their arguments, and that is an ordinary break. But Cython's typed arguments, buffers
and `torch.from_numpy` check the type in C, where a lazy array cannot pass. Code that calls them has usually made the
array, or called `np.asarray` on it, a few lines before. So such code gets real arrays from NumPy wherever they fit the
budget. It is known by the names that it uses:

- it names a routine, or a function of its module that does;
- it is a method in a module that has a routine, since an object keeps arrays for its other methods;
- its module has a routine that no function names, and which therefore reaches them as an argument.
"""

import functools
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewise.runtime.recent import Recent
from tilewise.trace.namespaces import Namespace, contents_of, globals_of, is_compiled, names_in, package_of

_MAX_CODES = 4096
_BUFFER_READERS = frozenset({"_hashlib", "_blake2", "_md5", "_sha1", "_sha3", "_struct", "binascii", "mmap", "zlib"})
"""The rest of the standard library takes any object."""
_IN_PLACE_NAMES = frozenset({"memoryview", "frombuffer", "readinto", "recv_into", "shuffle"})
"""These are known by name alone, since most are methods of objects that exist only at run time."""
_FILLING_NAMES = frozenset({"random", "standard_normal", "standard_exponential", "standard_gamma", "permuted"})
"""A `Generator`'s methods that take `out=`."""
_PYTHON_CALLABLES = (FunctionType, MethodType, functools.partial, np.ufunc)

_known: Recent[tuple[CodeType, int, bool]] = Recent(_MAX_CODES)


def may_call_routine(frame: FrameType, cells: Sequence[CellType], traced: Container[int]) -> bool:
    """Whether a frame's code is such code. Routines whose `id` is in `traced` have formulas, and do not count."""
    code, namespace = frame.f_code, frame.f_globals
    known = _known.get(id(code))
    if known is None or known[1] != len(sys.modules):  # It may import the routine itself.
        named = [namespace[name] for name in names_in(code) if name in namespace]
        helpers = [each.__code__ for each in _functions(named, namespace)]
        found = _names_routine(code, namespace, [*map(contents_of, cells)] if code.co_freevars else [], traced)
        found = found or any(_names_routine(helper, namespace, [], traced) for helper in helpers)
        known = code, len(sys.modules), found or _reaches_routine(code, namespace, traced)
        _known.put(id(code), known)
    return known[2]


def _names_routine(code: CodeType, namespace: Namespace, enclosed: list[Any], traced: Container[int]) -> bool:
    names = set(names_in(code))
    keywords = {item for each in code.co_consts if type(each) is tuple for item in each if type(item) is str}
    if names & _IN_PLACE_NAMES or "buffer" in keywords or ("out" in keywords and names & _FILLING_NAMES):
        return True
    values = enclosed + [source[name] for source in (namespace, sys.modules) for name in names if name in source]
    entered = set()
    while values:
        value = values.pop()
        if not issubclass(type(value), ModuleType):
            if id(value) not in traced and _is_routine(value):
                return True
        elif id(value) not in entered and value is not np:
            entered.add(id(value))
            values += [globals_of(value)[name] for name in names if name in globals_of(value)]
    return False


def _reaches_routine(code: CodeType, namespace: Namespace, traced: Container[int]) -> bool:
    """By an attribute or an argument. Only the package's own count: a script imports much that it barely uses."""
    package, items = package_of(namespace.get("__name__")), namespace.copy()
    routines = {name for name, value in items.items() if _compiled_package(value, traced) == package}
    if not routines or code.co_varnames[:1] in (("self",), ("cls",)):
        return bool(routines)
    routines = {name for name in routines if not issubclass(type(items[name]), type)}  # A base class, for methods.
    members = [m for value in items.values() if issubclass(type(value), type) for m in vars(value).values()]
    return bool(
        routines.difference(*(names_in(f.__code__) for f in _functions([*items.values(), *members], namespace)))
    )


def _compiled_package(value: Any, traced: Container[int]) -> str | None:
    """The package of a routine or of a compiled module."""
    if issubclass(type(value), ModuleType):
        return package_of(globals_of(value).get("__name__")) if is_compiled(value) else None
    return package_of(_home(value)) if id(value) not in traced and _is_routine(value) else None


def _functions(values: Iterable[Any], namespace: Namespace) -> Iterator[FunctionType]:
    """Those of one module, from under their decorators."""
    for value in values:
        while type(value) in (FunctionType, staticmethod, classmethod):
            if type(value) is FunctionType and value.__globals__ is namespace:
                yield value
            value = getattr(value, "__wrapped__", None)


def _is_routine(value: Any) -> bool:
    cls = type(value)
    # f2py converts its arguments.
    if not callable(value) or cls in _PYTHON_CALLABLES or cls.__name__ == "fortran":
        return False
    if issubclass(cls, type):
        takes_no_arrays = issubclass(value, BaseException) or hasattr(value, "__enter__")
        compiled = is_compiled(sys.modules.get(value.__module__)) and not takes_no_arrays
    else:
        compiled = type(cls.__call__) is not FunctionType and not hasattr(value, "cache_info")
    if not compiled:
        return False
    package = package_of(_home(value))
    return package in _BUFFER_READERS or not (package in sys.stdlib_module_names or package == "numpy")


def _home(routine: Any) -> str:
    return getattr(routine, "__module__", None) or type(getattr(routine, "__self__", routine)).__module__
