"""Measure one program under one system, in a fresh process with empty caches.

`measure` always returns a `Measurement`: a crash, a timeout or a lack of memory is its `failure`.

The process compiles, gives freed memory back to the operating system, and only then executes for the first time. The
peak is taken over that execution and all later ones, so pages that a system keeps between calls count as scratch.
"""

import time
from dataclasses import dataclass

import numpy as np

from benchmarks.systems import SYSTEMS, Call
from benchmarks.worker import WorkerError, run_fresh
from benchmarks.workloads import WORKLOADS
from tilewise.resident import PeakMeter

_LEAST_WARM_RUNS = 3
_MOST_WARM_RUNS = 200
_LEAST_WARM_SECONDS = 1.5


@dataclass(frozen=True)
class Job:
    program: str
    system: str
    scale: float
    budget_bytes: int
    timed: bool = True
    """False when only the results are wanted."""


@dataclass(frozen=True)
class Measurement:
    """The figures of one job. `None` is a figure that could not be taken."""

    warm_seconds: float | None = None
    first_call_seconds: float | None = None
    """Compiling and the first execution."""
    compile_seconds: float | None = None
    scratch_bytes: int | None = None
    """The rise in resident memory, less the results."""
    error: float | None = None
    """Against NumPy's results; see `benchmarks.accuracy`."""
    failure: str | None = None


def measure(job: Job, timeout_seconds: float) -> tuple[Measurement, list[np.ndarray]]:
    """The figures, and the program's results."""
    try:
        return run_fresh(timeout_seconds, _take_figures, job)
    except WorkerError as error:
        return Measurement(failure=str(error)), []


def _take_figures(job: Job) -> tuple[Measurement, list[np.ndarray]]:
    workload = WORKLOADS[job.program]
    # Held to the end: were the inputs freed during a call, the room they left would hide scratch.
    inputs = workload.inputs(job.scale)
    call, compile_seconds = timed(SYSTEMS[job.system](workload.fn, inputs, job.budget_bytes))

    meter = PeakMeter()
    result, first_run_seconds = timed(call)
    runs: list[float] = []
    while job.timed and _needs_another_run(runs):
        # Or two results would be resident at once, and one would count as scratch.
        del result
        result, seconds = timed(call)
        runs.append(seconds)

    arrays = result if isinstance(result, tuple | list) else [result]
    figures = Measurement(
        warm_seconds=min(runs, default=None),
        first_call_seconds=compile_seconds + first_run_seconds,
        compile_seconds=None if job.system == "numpy" else compile_seconds,
        scratch_bytes=meter.scratch_bytes(sum(array.nbytes for array in arrays)),
    )
    return figures, [np.asarray(array) for array in arrays]


def _needs_another_run(runs: list[float]) -> bool:
    return len(runs) < _LEAST_WARM_RUNS or (len(runs) < _MOST_WARM_RUNS and sum(runs) < _LEAST_WARM_SECONDS)


def timed(call: Call) -> tuple:
    start = time.perf_counter()
    return call(), time.perf_counter() - start
