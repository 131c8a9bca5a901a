"""Tell the arrays that can be traced from the objects that have array semantics of their own."""

import functools
from typing import Any

import numpy as np

NUMERIC_KINDS = "biufc"

# Overriding these changes how an array is made, shown or stored, and not what it computes.
_HARMLESS = frozenset(
    {"__array_finalize__", "__array_priority__", "__array_wrap__", "__doc__", "__init__", "__module__", "__new__"}
    | {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__repr__", "__str__", "__dict__"}
)
_ARRAY_PROTOCOLS = ("__array_ufunc__", "__array_function__", "__array_priority__")


@functools.lru_cache(maxsize=1024)
def _only_carries_attributes(cls: type) -> bool:
    if not issubclass(cls, np.ndarray):
        return False
    added = (name for base in cls.__mro__ if base not in np.memmap.__mro__ for name in vars(base))
    return not any(hasattr(np.ndarray, name) and name not in _HARMLESS for name in added)


@functools.lru_cache(maxsize=1024)
def _takes_part_in_numpy(cls: type) -> bool:
    return not issubclass(cls, np.generic) and any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS)


def is_plain(value: Any) -> bool:
    """Whether a value is an array of numbers, or of records with some, that behaves as `np.ndarray` does."""
    cls: Any = type(value)
    if not (cls is np.ndarray or cls is np.recarray or _only_carries_attributes(cls)):
        return False
    return value.dtype.kind in NUMERIC_KINDS or _has_numbers(value.dtype)


def _has_numbers(dtype: np.dtype[Any]) -> bool:
    if dtype.names is None or dtype.hasobject:
        return dtype.kind in NUMERIC_KINDS
    return any(_has_numbers(dtype[name].base) for name in dtype.names)


def has_own_semantics(value: Any) -> bool:
    """True of masked arrays, matrices, arrays of strings, dates or objects, and other libraries' arrays."""
    cls: Any = type(value)
    return _takes_part_in_numpy(cls) and not is_plain(value)


def name_of(value: Any) -> str:
    if type(value) is np.ndarray:
        return f"an array of {value.dtype}"
    name = type(value).__name__
    return f"{'an' if name.lower().startswith(tuple('aeio')) else 'a'} {name}"
