"""A compiled program that is loaded into this process, and its calls."""

import array
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tilewise.runtime import pool
from tilewise.runtime.abi import WORD_BYTES, Job
from tilewise.runtime.arena import arena
from tilewise.runtime.image import Image, Result, Unit, Word

_DRIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_INTERRUPTIBLE_SECONDS = 0.02

Array = NDArray[Any]


class Symbol(Protocol):
    """A loaded function, which stays loaded for as long as this object lives."""

    @property
    def address(self) -> int: ...


Loader = Callable[[Unit], Mapping[str, Symbol]]


class Program:
    """Call it with arrays of exactly the shapes, dtypes and strides that it was planned for."""

    def __init__(self, image: Image, loader: Loader) -> None:
        self._symbols = [loader(unit) for unit in image.units]

        def resolve(word: Word) -> int:
            return word if isinstance(word, int) else self._symbols[word.unit][word.name].address

        self._drive, self._arena_bytes = _DRIVE(resolve(image.drive)), image.arena_bytes
        self._numbers = [array.array("q", map(resolve, phase.numbers)) for phase in image.phases]
        rows = image.rows([*map(_address, self._numbers)])
        self._table = array.array("q", [resolve(word) for row in rows for word in row.values()])
        self._counters, self._threads = image.counters, image.threads
        self._interruptible = image.seconds > _INTERRUPTIBLE_SECONDS
        self._results = image.results
        self._makers = [*map(_maker, image.results)]

    def __call__(self, arguments: Sequence[Array], destinations: Mapping[int, Array] | None = None) -> list[Array]:
        """The results. Those whose positions are in `destinations` are written there, and the others are fresh.

        A result with gaps or reversed axes needs a destination. Whether one may overlap an argument is the caller's
        to know.
        """
        if destinations:
            results = [
                _checked(destinations[position], result) if position in destinations else make()
                for position, (result, make) in enumerate(zip(self._results, self._makers, strict=True))
            ]
        else:
            results = [make() for make in self._makers]
        counters = array.array("q", bytes(WORD_BYTES * self._counters))
        pointers = [each.__array_interface__["data"][0] for each in (*arguments, *results)]
        with arena(self._arena_bytes) as scratch:
            job = array.array(
                "q", [0, len(self._numbers), _address(self._table), _address(counters), _yield(), scratch, *pointers]
            )
            work = functools.partial(self._drive, _address(job))
            if self._threads == 1 and not self._interruptible:
                work(0)
            else:
                pool.run(work, self._threads, lambda: job.__setitem__(Job.CANCELLED, 1), self._interruptible)
        return results


def _address(words: "array.array[int]") -> int:
    return words.buffer_info()[0]


def _checked(destination: Array, result: Result) -> Array:
    """Native code would write outside any other array."""
    fits = (destination.shape, destination.dtype) == (result.shape, result.dtype) and destination.flags.writeable
    if not fits or not _same_strides(result.shape, destination.strides, result.strides):
        raise ValueError(f"the destination is not a writeable array with the layout of {result}")
    return destination


def _same_strides(shape: Sequence[int], these: Sequence[int], those: Sequence[int]) -> bool:
    return 0 in shape or all(length == 1 or a == b for length, a, b in zip(shape, these, those, strict=True))


def _maker(result: Result) -> Callable[[], Array]:
    """What allocates a result: an array in C order, and then a transpose."""
    axes = sorted(range(len(result.shape)), key=lambda axis: (-result.strides[axis], result.shape[axis] == 1))
    shape, dtype = tuple(result.shape[axis] for axis in axes), np.dtype(result.dtype)
    gapless = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not _same_strides(shape, gapless, [result.strides[axis] for axis in axes]):
        return functools.partial(_refuse, result)
    if axes == sorted(axes):
        return functools.partial(np.empty, shape, dtype)
    inverse = tuple(axes.index(axis) for axis in range(len(axes)))
    return lambda: np.empty(shape, dtype).transpose(inverse)


def _refuse(result: Result) -> Array:
    raise ValueError(f"{result} has gaps, so it needs a destination")


@functools.cache
def _yield() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
