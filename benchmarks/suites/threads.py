"""Two threads give at least 1.7 times the speed of one, on the programs that arithmetic limits."""

from collections.abc import Iterator

import tilewise as tw
from benchmarks.programs import PROGRAMS
from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.turns import timed
from benchmarks.worker import run_fresh

_LEAST_SPEEDUP = 1.7
_LEAST_ROUNDS = 12
_LEAST_SECONDS = 8.0
"""On a shared host it may take this long to find both cores free."""
_COLUMNS = "{:>12}{:>13}{:>8}  {}"
HEADER = _COLUMNS.format("one thread", "two threads", "ratio", "")
CASES = [name for name, workload in PROGRAMS.items() if workload.group != "stream"]


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    return summarise_speedups(rows, "one thread")


def _measure(case: str, settings: Settings) -> Row:
    one, two = run_fresh(settings.timeout_seconds, _run, case, settings)
    mark = "SLOW" if one / two < _LEAST_SPEEDUP else ""
    cells = _COLUMNS.format(format_seconds(one), format_seconds(two), f"{one / two:.2f}", mark)
    return Row(case, cells, {"seconds": [one, two], "speedup": one / two})


def _run(case: str, settings: Settings) -> list[float]:
    """The two take turns, and each has its best time."""
    workload = PROGRAMS[case]
    inputs, budget_bytes = workload.inputs(settings.scale), settings.budget_bytes(workload.budget)
    functions = [tw.jit(workload.fn, memory=budget_bytes, threads=threads, strict=True) for threads in (1, 2)]
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds[1:])) < _LEAST_SECONDS * min(settings.scale, 1) ** 2:
        rounds.append([timed(lambda function=function: function(*inputs))[1] for function in functions])
    return [min(seconds) for seconds in zip(*rounds, strict=True)]
