"""Time a call that a worker keeps, a turn at a time, so that a drift in the host's speed meets several workers alike.

A turn ends only once that process's threads have stopped spinning, so the next has the cores to itself.
"""

import time
from dataclasses import dataclass

import numpy as np

from benchmarks.systems import Call

_QUIET_SECONDS = 0.02
_MOST_WAITS = 100


@dataclass
class _Kept:
    call: Call | None = None
    result: object = None


_kept = _Kept()
"""What a worker keeps from one request to the next."""


def keep(call: Call | None) -> None:
    _kept.call, _kept.result = call, None


def take_turn(least_seconds: float) -> float:
    """The best run."""
    runs: list[float] = []
    while sum(runs) < least_seconds:
        # Freed first, so that its memory can be used again and freeing it is not timed.
        _kept.result = None
        _kept.result, seconds = timed(_kept.call)
        runs.append(seconds)
    wait_until_quiet()
    return min(runs)


def hand_over_result() -> np.ndarray:
    result, _kept.result = _kept.result, None
    return np.asarray(result)


def wait_until_quiet() -> None:
    """The threads of BLAS and OpenMP spin for a while after a call, in case another follows."""
    for _ in range(_MOST_WAITS):
        start = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - start < _QUIET_SECONDS / 10:
            return


def timed(call: Call) -> tuple:
    start = time.perf_counter()
    return call(), time.perf_counter() - start
