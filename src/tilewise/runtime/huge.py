"""Allocate a large result so that it starts on a huge page, and have its pages supplied.

Such an array is always fresh memory, and the system's time to supply it can exceed that of the work. NumPy's own starts
16 bytes into a small page, so it has hundreds of small pages at its ends, and vectors that straddle cache lines. This
one is an ordinary array too, which owns its memory: NumPy lets a context choose its allocator (NEP 49).
"""

import contextvars
import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.target import HUGE_PAGE_BYTES

LEAST_BYTES = 32 * 2**20
"""`malloc` may serve less from pages that it already has, and aligned blocks would fragment those."""

_SET_HANDLER, _DEFAULT_HANDLER = 304, 306
"""Places in the table of NumPy's C interface, which are part of its stable ABI."""
_CAPSULE_NAME = b"mem_handler"
_HUGE_PAGES, _POPULATE_WRITE = 14, 23
_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_PIECE_BYTES = 4 * HUGE_PAGE_BYTES


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if not _only_on_request() or (context := _aligning_context()) is None or not _wants_huge_pages():
        return np.empty(shape, dtype)
    array = context.copy().run(np.empty, shape, dtype)
    # A huge page for the tail would be resident as a whole.
    _madvise()(array.__array_interface__["data"][0], array.nbytes // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, _HUGE_PAGES)
    return array


def pieces(arrays: Iterable[NDArray[Any]]) -> Iterator[tuple[int, int]]:
    """The address and size of each piece of some fresh arrays. Threads may share the iterator."""
    found: list[tuple[int, int]] = []
    for array in arrays if sys.platform == "linux" else ():
        start = array.__array_interface__["data"][0]
        # Pieces meet where huge pages do, so that no two threads ask for the same one.
        cuts = range(start - start % HUGE_PAGE_BYTES + _PIECE_BYTES, start + array.nbytes, _PIECE_BYTES)
        edges = [start - start % mmap.PAGESIZE, *cuts, start + array.nbytes]
        *others, last = ((first, stop - first) for first, stop in itertools.pairwise(edges))
        found += [last, *others]  # Its tail of small pages takes longest, and would keep the other threads waiting.
    return iter(found)


def supply(address: int, nbytes: int) -> None:
    """Fault pages in, and leave their contents alone. An older kernel refuses, and supplies each on first touch."""
    _madvise()(address, nbytes, _POPULATE_WRITE)


@functools.cache
def _only_on_request() -> bool:
    """A system that gives huge pages unasked would make the room around an aligned array resident too."""
    try:
        return b"[madvise]" in _MODE.read_bytes()
    except OSError:
        return False


def _wants_huge_pages() -> bool:
    """Not if the user has turned them off for NumPy, or has given it another allocator."""
    native: Any = sys.modules["numpy._core._multiarray_umath"]
    return bool(native._get_madvise_hugepage() and native.get_handler_name() == "default_allocator")


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


@functools.cache
def _aligning_context() -> contextvars.Context | None:
    """Its handler is NumPy's, except that `malloc(context, size)` is the C library's `memalign(alignment, size)`."""
    native: Any = sys.modules.get("numpy._core._multiarray_umath")
    known = all(hasattr(native, name) for name in ("_ARRAY_API", "_get_madvise_hugepage", "get_handler_name"))
    if sys.platform != "linux" or sys.implementation.name != "cpython" or not known:
        return None
    pointer, thing, text = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    open_capsule = ctypes.PYFUNCTYPE(pointer, thing, text)(("PyCapsule_GetPointer", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(thing, pointer, text, pointer)(("PyCapsule_New", ctypes.pythonapi))
    table = ctypes.cast(open_capsule(native._ARRAY_API, None), ctypes.POINTER(pointer))
    default = thing.from_address(table[_DEFAULT_HANDLER]).value
    handler = _Handler.from_buffer_copy(_Handler.from_address(open_capsule(default, _CAPSULE_NAME)))
    handler.name, handler.context = b"tilewise", HUGE_PAGE_BYTES
    handler.malloc = ctypes.cast(ctypes.CDLL(None).memalign, pointer).value
    # An array may be freed after this module has been.
    ctypes.pythonapi.Py_IncRef(thing((handler, _CAPSULE_NAME)))
    context = contextvars.Context()
    capsule = new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)
    context.run(ctypes.PYFUNCTYPE(thing, thing)(table[_SET_HANDLER]), capsule)
    return context
