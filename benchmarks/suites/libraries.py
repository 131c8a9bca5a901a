"""Other people's code, unmodified: at least 1.5 times as fast as under NumPy, in at most a fifth of its scratch."""

from collections.abc import Callable, Iterator
from dataclasses import asdict

import numpy as np

import tilewise as tw
from benchmarks.accuracy import checked_error
from benchmarks.libraries import CALLS
from benchmarks.measure import Measurement
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.turns import timed, wait_until_quiet
from benchmarks.worker import Worker
from benchmarks.workloads import MB
from tilewise.resident import PeakMeter
from tilewise.trace import trees

_LEAST_SPEEDUP = 1.5
_SCRATCH_SHARE = 1 / 5
_LEAST_NUMPY_BYTES = 500 * MB
_BUDGET_BYTES = round(_LEAST_NUMPY_BYTES * _SCRATCH_SHARE)
_ROUNDS = 3
CASES = CALLS
_COLUMNS = "{:>10}{:>10}{:>8}{:>15}{:>10}{:>12}{:>9}  {}"
HEADER = _COLUMNS.format("numpy", "tilewise", "speed", "numpy scratch", "scratch", "first call", "error", "")


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    return summarise_speedups(rows, "NumPy")


def _measure(case: str, settings: Settings) -> Row:
    with Worker(settings.timeout_seconds) as numpy, Worker(settings.timeout_seconds) as tilewise:
        numpy.run(_prepare, case, settings.scale, None)
        tilewise.run(_prepare, case, settings.scale, settings.budget_bytes(_BUDGET_BYTES))
        for _ in range(_ROUNDS):
            numpy.run(_take_turn)
            tilewise.run(_take_turn)
        (theirs, expected), (ours, results) = numpy.run(_hand_over), tilewise.run(_hand_over)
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


class _Subject:
    """A call with breaks cannot be compiled ahead, so scratch is that of the warm calls."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.call, self.first_seconds = call, timed(call)[1]
        self.meter, self.runs, self.result = PeakMeter(), list[float](), None


_subjects: list[_Subject] = []
"""What a worker keeps from one request to the next."""


def _prepare(case: str, scale: float, budget_bytes: int | None) -> None:
    """Under NumPy if there is no budget."""
    fn, arguments, modules, branches = CALLS[case](scale)
    if budget_bytes is not None:
        fn = tw.jit(fn, memory=budget_bytes, modules=modules, strict=not branches)
    _subjects.append(_Subject(lambda: fn(*arguments)))
    wait_until_quiet()


def _take_turn() -> None:
    subject = _subjects[-1]
    subject.result = None  # Or two results would be resident at once, and one would count as scratch.
    subject.result, seconds = timed(subject.call)
    subject.runs.append(seconds)
    wait_until_quiet()


def _hand_over() -> tuple[Measurement, list[np.ndarray]]:
    subject = _subjects.pop()
    arrays = [np.asarray(leaf) for leaf in trees.leaves(subject.result)]
    scratch_bytes = subject.meter.scratch_bytes(sum(array.nbytes for array in arrays))
    figures = Measurement(min(subject.runs), first_call_seconds=subject.first_seconds, scratch_bytes=scratch_bytes)
    return figures, arrays
