"""The arrays of a call: where their memory is, how results are allocated, and which may stand in for one."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.runtime import huge
from tilewise.runtime.image import Result

Array = NDArray[Any]

_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_ssize_t.from_address


def _addresses_from_interface(arrays: Sequence[Array]) -> list[int]:
    return [array.__array_interface__["data"][0] for array in arrays]


def _addresses_from_object(arrays: Sequence[Array]) -> list[int]:
    """As `PyArray_DATA` does, which is part of NumPy's stable ABI, in a tenth of the time."""
    return [
        _word_at(id(array) + _HEADER_BYTES).value if type(array) is np.ndarray else array.__array_interface__["data"][0]
        for array in arrays
    ]


def _quickest_addresses() -> Callable[[Sequence[Array]], list[int]]:
    probe = [np.empty(3)[1:]]
    works = sys.implementation.name == "cpython" and _addresses_from_object(probe) == _addresses_from_interface(probe)
    return _addresses_from_object if works else _addresses_from_interface


addresses = _quickest_addresses()


def allocator(result: Result) -> Callable[[], Array]:
    """What makes a result: an array in C order, and then a transpose."""
    axes = sorted(range(len(result.shape)), key=lambda axis: (-result.strides[axis], result.shape[axis] == 1))
    shape, dtype = tuple(result.shape[axis] for axis in axes), np.dtype(result.dtype)
    gapless = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not _same_strides(shape, gapless, [result.strides[axis] for axis in axes]):
        return functools.partial(_refuse, result)
    empty = huge.empty if dtype.itemsize * math.prod(shape) >= huge.LEAST_BYTES else np.empty
    if axes == sorted(axes):
        return functools.partial(empty, shape, dtype)
    inverse = tuple(axes.index(axis) for axis in range(len(axes)))
    return lambda: empty(shape, dtype).transpose(inverse)


def checked(destination: Array, result: Result) -> Array:
    """The array, if it can receive the result. Native code would write outside any other."""
    fits = destination.shape == result.shape and destination.dtype == result.dtype and destination.flags.writeable
    if not fits or not _same_strides(result.shape, destination.strides, result.strides):
        raise ValueError(f"the destination is not a writeable array with the layout of {result}")
    return destination


def _same_strides(shape: Sequence[int], these: Sequence[int], those: Sequence[int]) -> bool:
    return (
        these == those
        or 0 in shape
        or all(length == 1 or a == b for length, a, b in zip(shape, these, those, strict=True))
    )


def _refuse(result: Result) -> Array:
    raise ValueError(f"{result} has gaps, so it needs a destination")
