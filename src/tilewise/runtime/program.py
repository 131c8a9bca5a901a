"""A compiled program: native tasks, and the shapes of what it returns."""

import array
import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.runtime import pool
from tilewise.runtime.abi import WORD_BYTES, Job
from tilewise.runtime.arena import arena

_DRIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_INTERRUPTIBLE_SECONDS = 0.02


class NativePhase(NamedTuple):
    """The start of a row of the table of phases, in the order of `abi.PhaseRow`."""

    task: int
    numbers: Sequence[int]
    tasks: int
    threads: int
    scratch_offset: int
    thread_bytes: int


class Result(NamedTuple):
    """A gapless array."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]


class Program:
    """Call it with arrays of exactly the shapes, dtypes and strides that it was planned for.

    `code` is whatever keeps the addresses loaded. `seconds` is about how long a call takes.
    """

    def __init__(
        self,
        drive: int,
        phases: Sequence[NativePhase],
        results: Sequence[Result],
        arena_bytes: int,
        seconds: float,
        code: object,
    ) -> None:
        self._drive, self._code, self._arena_bytes = _DRIVE(drive), code, arena_bytes
        self._numbers = [array.array("q", phase.numbers) for phase in phases]
        self._table = array.array("q")
        self._counters = 0
        for phase, numbers in zip(phases, self._numbers, strict=True):
            self._table.extend([phase.task, _address(numbers), *phase[2:], self._counters])
            self._counters += 1 + phase.threads
        self._threads = max((phase.threads for phase in phases), default=1)
        self._interruptible = seconds > _INTERRUPTIBLE_SECONDS
        self._results = [_in_memory_order(result) for result in results]

    def __call__(self, arguments: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        results = [
            np.empty(shape, dtype) if order is None else np.empty(shape, dtype).transpose(order)
            for shape, dtype, order in self._results
        ]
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


def _in_memory_order(result: Result) -> tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...] | None]:
    """The shape to allocate in C order, and the transpose that then gives the result."""
    axes = sorted(range(len(result.shape)), key=lambda axis: (-result.strides[axis], result.shape[axis] == 1))
    inverse = None if axes == sorted(axes) else tuple(axes.index(axis) for axis in range(len(axes)))
    return tuple(result.shape[axis] for axis in axes), np.dtype(result.dtype), inverse


@functools.cache
def _yield() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
