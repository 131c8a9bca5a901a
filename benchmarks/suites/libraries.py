"""Other people's code, unmodified: at least 1.5 times as fast as under NumPy, in at most a fifth of its scratch."""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

import tilewise as tw
from benchmarks.accuracy import checked_error
from benchmarks.libraries import CALLS
from benchmarks.measure import Measurement, timed
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.worker import run_fresh
from benchmarks.workloads import MB
from tilewise.resident import PeakMeter
from tilewise.trace import trees

_LEAST_SPEEDUP = 1.5
_SCRATCH_SHARE = 1 / 5
_LEAST_NUMPY_BYTES = 500 * MB
_BUDGET_BYTES = round(_LEAST_NUMPY_BYTES * _SCRATCH_SHARE)
_WARM_RUNS = 2
CASES = CALLS
_COLUMNS = "{:>10}{:>10}{:>8}{:>15}{:>10}{:>12}{:>9}  {}"
HEADER = _COLUMNS.format("numpy", "tilewise", "speed", "numpy scratch", "scratch", "first call", "error", "")


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    return summarise_speedups(rows, "NumPy")


def _measure(case: str, settings: Settings) -> Row:
    theirs, expected = run_fresh(settings.timeout_seconds, _run, case, settings.scale, None)
    budget_bytes = settings.budget_bytes(_BUDGET_BYTES)
    ours, results = run_fresh(settings.timeout_seconds, _run, case, settings.scale, budget_bytes)
    error, speedup = checked_error(results, expected), theirs.warm_seconds / ours.warm_seconds
    cells = _COLUMNS.format(
        format_seconds(theirs.warm_seconds),
        format_seconds(ours.warm_seconds),
        f"{speedup:.2f}x",
        format_scratch(theirs.scratch_bytes),
        format_scratch(ours.scratch_bytes),
        format_seconds(ours.first_call_seconds),
        f"{error:.1e}",
        "SLOW" if speedup < _LEAST_SPEEDUP else "",
    )
    failure = None
    if settings.scale >= 1 and None not in (ours.scratch_bytes, theirs.scratch_bytes):
        if theirs.scratch_bytes < _LEAST_NUMPY_BYTES:
            failure = "NumPy needs under 500 MB, so the case is too small"
        elif ours.scratch_bytes > theirs.scratch_bytes * _SCRATCH_SHARE:
            failure = "more than a fifth of NumPy's scratch"
    systems = {"tilewise": asdict(ours), "numpy": asdict(theirs)}
    return Row(case, cells, {"speedup": speedup, "error": error, "systems": systems}, failure)


def _run(case: str, scale: float, budget_bytes: int | None) -> tuple[Measurement, list[np.ndarray]]:
    """Under NumPy if there is no budget. A call with breaks cannot be compiled ahead, so scratch is of warm calls."""
    fn, arguments, modules, branches = CALLS[case](scale)
    if budget_bytes is not None:
        fn = tw.jit(fn, memory=budget_bytes, modules=modules, strict=not branches)
    result, first_seconds = timed(lambda: fn(*arguments))
    del result
    meter, runs = PeakMeter(), []
    for _ in range(_WARM_RUNS):
        result = None  # Or two results would be resident at once, and one would count as scratch.
        result, seconds = timed(lambda: fn(*arguments))
        runs.append(seconds)
    arrays = [np.asarray(leaf) for leaf in trees.leaves(result)]
    scratch_bytes = meter.scratch_bytes(sum(array.nbytes for array in arrays))
    return Measurement(warm_seconds=min(runs), first_call_seconds=first_seconds, scratch_bytes=scratch_bytes), arrays
