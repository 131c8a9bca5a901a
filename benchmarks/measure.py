"""Measure one program under one system, in a fresh process with empty caches.

`measure` starts the process, which runs this module, and always returns a `Measurement`: a crash, a timeout or a lack
of memory is its `failure`.

The process compiles, gives freed memory back to the operating system, and only then executes for the first time. The
peak is taken over that execution and all later ones, so pages that a system keeps between calls count as scratch.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks.systems import SYSTEMS, Call
from benchmarks.workloads import WORKLOADS
from tilewise.resident import PeakMeter

_LEAST_WARM_RUNS = 3
_MOST_WARM_RUNS = 200
_LEAST_WARM_SECONDS = 1.5

# These override OpenBLAS's choice of kernel, which would slow NumPy down.
_UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_CACHE_DIRECTORY_VARIABLES = ("XDG_CACHE_HOME", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR")
_SET_VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
}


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
    with tempfile.TemporaryDirectory(prefix="tilewise-bench-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        failure = _run_process(job, directory, timeout_seconds)
        if failure is not None:
            return Measurement(failure=failure), []
        with np.load(directory / "results.npz") as saved:
            results = list(saved.values())
        return Measurement(**json.loads((directory / "figures.json").read_text())), results


def clean_environment() -> dict[str, str]:
    """This process's environment, as every system is to see it."""
    return {name: value for name, value in os.environ.items() if name not in _UNSET_VARIABLES} | _SET_VARIABLES


def _run_process(job: Job, directory: Path, timeout_seconds: float) -> str | None:
    """Returns why the process failed, if it did."""
    with (directory / "log").open("wb") as log:
        try:
            status = subprocess.call(
                [sys.executable, "-m", "benchmarks.measure", json.dumps(asdict(job)), directory],
                cwd=Path(__file__).parent.parent,
                env=clean_environment() | dict.fromkeys(_CACHE_DIRECTORY_VARIABLES, str(directory)),
                stdout=log,
                stderr=log,
                timeout=timeout_seconds,
            )
        except subprocess.TimeoutExpired:
            return f"timed out after {timeout_seconds:g} s"
    if status == 0:
        return None
    if (directory / "failure").exists():
        return (directory / "failure").read_text(encoding="utf-8")
    if status < 0:
        hint = ", probably out of memory" if -status == signal.SIGKILL else ""
        return f"{signal.strsignal(-status)}{hint}"
    lines = (directory / "log").read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"exit status {status}"


def _take_figures(job: Job) -> tuple[Measurement, list[np.ndarray]]:
    workload = WORKLOADS[job.program]
    # Held to the end: were the inputs freed during a call, the room they left would hide scratch.
    inputs = workload.inputs(job.scale)
    call, compile_seconds = _timed(SYSTEMS[job.system](workload.fn, inputs, job.budget_bytes))

    meter = PeakMeter()
    result, first_run_seconds = _timed(call)
    runs: list[float] = []
    while job.timed and _needs_another_run(runs):
        # Or two results would be resident at once, and one would count as scratch.
        del result
        result, seconds = _timed(call)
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


def _timed(call: Call) -> tuple:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _main(job: Job, directory: Path) -> None:
    # If memory runs out, Linux is to kill this process and not another of the user's.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        figures, results = _take_figures(job)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        (directory / "failure").write_text(f"{type(error).__name__}: {summary}", encoding="utf-8")
        raise
    np.savez(directory / "results.npz", *results)
    (directory / "figures.json").write_text(json.dumps(asdict(figures)))


if __name__ == "__main__":
    _main(Job(**json.loads(sys.argv[1])), Path(sys.argv[2]))
