"""Recognise the arrays that lie in files. A format's module is imported when one of its arrays is first met."""

import functools
import mmap
import sys
from typing import Any

import numpy as np

from tilewise.runtime import locks
from tilewise.runtime.files import File

LIBRARIES = {"h5py": ("Dataset", "tilewise.interop.hdf5"), "zarr": ("Array", "tilewise.interop.zarr")}
"""Each with the name of its class of arrays, and the module that reads them."""


def as_file(value: Any) -> File | None:
    """The file of an h5py dataset or a Zarr array of numbers, or of any view of a shared `np.memmap`."""
    cls: Any = type(value)
    if issubclass(cls, np.ndarray):
        whole = mapping_of(value)
        return None if whole is None else locks.require("tilewise.interop.memmap").Mapped(np.asarray(value), whole)
    module = module_for(cls)
    return None if module is None else locks.require(module).as_file(value)


def is_dataset(value: Any) -> bool:
    """Whether a value is an h5py dataset or a Zarr array."""
    return module_for(type(value)) is not None  # type: ignore[arg-type]


def imported() -> list[str]:
    """The libraries that the program uses. No other can have made an array."""
    if sys.modules.keys().isdisjoint(LIBRARIES):
        return []
    return [library for library, (name, _) in LIBRARIES.items() if hasattr(sys.modules.get(library), name)]


def mapping_of(array: Any) -> np.memmap[Any, Any] | None:
    """The `np.memmap` that an array is a view of. One that is copy-on-write may differ from its file, so it is none."""
    while (base := getattr(array, "base", None)) is not None:
        if type(base) is mmap.mmap:
            return array if isinstance(array, np.memmap) and array.mode not in ("c", None) else None
        array = base
    return None


@functools.lru_cache(maxsize=1024)
def module_for(cls: type) -> str | None:
    for library, (name, module) in LIBRARIES.items():
        if issubclass(cls, getattr(sys.modules.get(library), name, ())):
            return module
    return None
