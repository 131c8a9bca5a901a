"""Measure one program under one system, in a fresh process with empty caches.

`measure` always returns a `Measurement`: a crash, a timeout or a lack of memory is its `failure`.

The process compiles, gives freed memory back to the operating system, and only then executes for the first time. The
peak is taken over that execution and all later ones, so pages that a system keeps between calls count as scratch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.programs import PROGRAMS
from benchmarks.specialists import SPECIALISTS
from benchmarks.systems import SYSTEMS, Compile, jit_strictly
from benchmarks.turns import keep, timed, wait_until_quiet
from benchmarks.worker import Worker, WorkerError
from tilewise.resident import PeakMeter

LEAST_WARM_RUNS = 3
_MOST_WARM_RUNS = 200
_LEAST_WARM_SECONDS = 1.5


@dataclass(frozen=True)
class Job:
    program: str
    system: str
    """A key of `SYSTEMS` or of `SPECIALISTS`."""
    scale: float
    budget_bytes: int
    least_warm_runs: int = LEAST_WARM_RUNS
    """0 when only the first call and its results are wanted."""
    outpaced_seconds: float = math.inf
    """A system that takes longer than this cannot be the fastest of its kind, so one warm run may do."""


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
    warm_runs: int = 0
    """Before any turns."""
    input_bytes: int | None = None

    # For tilewise only, from its `Report`.
    peak_bytes: int | None = None
    numpy_bytes: int | None = None
    recompute: float | None = None
    written_flops: float | None = None
    """Of the program as written."""


def measure(job: Job, worker: Worker) -> tuple[Measurement, list[np.ndarray]]:
    """The figures, and the program's results. The worker should be a fresh one, and can then take turns."""
    try:
        return worker.run(_run_job, job)
    except WorkerError as error:
        return Measurement(failure=str(error)), []


def _run_job(job: Job) -> tuple[Measurement, list[np.ndarray]]:
    workload = PROGRAMS[job.program]
    set_up = SPECIALISTS[job.system].set_up if job.system in SPECIALISTS else None
    return take_figures(
        job.system,
        workload.fn,
        workload.inputs(job.scale),
        job.budget_bytes,
        job.least_warm_runs,
        set_up,
        job.outpaced_seconds,
    )


def take_figures(
    system: str,
    fn: Callable,
    inputs: list[np.ndarray],
    budget_bytes: int,
    least_warm_runs: int,
    set_up: Callable[..., Compile] | None = None,
    outpaced_seconds: float = math.inf,
) -> tuple[Measurement, list[np.ndarray]]:
    """Measure in this process, which should be a fresh one. `set_up` takes the place of the system's own."""
    # `inputs` is held to the end: were they freed during a call, the room they left would hide scratch.
    call, compile_seconds = timed((set_up or SYSTEMS[system])(fn, inputs, budget_bytes))

    meter = PeakMeter()
    result, first_run_seconds = timed(call)
    runs: list[float] = []
    while least_warm_runs and needs_another_run(runs, least_warm_runs, outpaced_seconds):
        # Or two results would be resident at once, and one would count as scratch.
        del result
        result, seconds = timed(call)
        runs.append(seconds)

    arrays = result if isinstance(result, tuple | list) else [result]
    figures = Measurement(
        warm_seconds=min(runs, default=None),
        warm_runs=len(runs),
        input_bytes=sum(array.nbytes for array in inputs),
        first_call_seconds=compile_seconds + first_run_seconds,
        compile_seconds=None if system == "numpy" else compile_seconds,
        scratch_bytes=meter.scratch_bytes(sum(array.nbytes for array in arrays)),
    )
    if system == "tilewise":
        report = jit_strictly(fn, budget_bytes).explain(*inputs)
        figures = replace(
            figures,
            peak_bytes=report.peak_bytes,
            numpy_bytes=report.numpy_bytes,
            recompute=report.recompute,
            written_flops=report.flops / report.recompute,
        )
    keep(call)
    wait_until_quiet()
    return figures, [np.asarray(array) for array in arrays]


def needs_another_run(runs: list[float], least_runs: int, outpaced_seconds: float) -> bool:
    if runs and min(runs) > outpaced_seconds:
        least_runs = 1
    return len(runs) < least_runs or (len(runs) < _MOST_WARM_RUNS and sum(runs) < _LEAST_WARM_SECONDS)
