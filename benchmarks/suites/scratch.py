"""Random forests under budgets of 1 to 100 MB: resident scratch is at most 1 MB more than `Report.peak_bytes`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict

import numpy as np

import tilewise as tw
from benchmarks.accuracy import checked_error
from benchmarks.forests import random_forest
from benchmarks.measure import Measurement, take_figures
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.systems import jit_strictly
from benchmarks.worker import run_fresh
from benchmarks.workloads import MB
from tilewise.units import format_bytes

_MOST_EXCESS_BYTES = MB
CASES = {f"forest {seed:02} in {size} MB": (seed, size * MB) for seed in range(16) for size in (1, 3, 10, 30, 100)}
_COLUMNS = "{:>12}{:>10}{:>14}{:>11}{:>10}{:>9}  {}"
HEADER = _COLUMNS.format("numpy needs", "planned", "scratch", "recompute", "run", "error", "")


def rows(settings: Settings) -> Iterator[Row]:
    @functools.lru_cache(maxsize=1)
    def references(seed: int) -> list[np.ndarray]:
        return run_fresh(settings.timeout_seconds, _under_numpy, seed, settings.scale)

    return (attempt(case, _measure, settings, references) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    excesses = {row.case: row.figures["excess_bytes"] for row in rows if row.figures["excess_bytes"] is not None}
    if not excesses:
        return "Resident memory cannot be measured on this system."
    worst = max(excesses, key=excesses.get)
    return f"Scratch less Report.peak_bytes: at most {excesses[worst] / MB:+.2f} MB ({worst})."


def _measure(case: str, settings: Settings, references: Callable[[int], list[np.ndarray]]) -> Row:
    seed, full_bytes = CASES[case]
    asked_bytes = settings.budget_bytes(full_bytes)
    budget_bytes, figures, results = run_fresh(
        settings.timeout_seconds, _under_tilewise, seed, settings.scale, asked_bytes
    )
    error = checked_error(results, references(seed))
    excess_bytes = None if figures.scratch_bytes is None else figures.scratch_bytes - figures.peak_bytes
    cells = _COLUMNS.format(
        format_bytes(figures.numpy_bytes),
        format_bytes(figures.peak_bytes),
        format_scratch(figures.scratch_bytes),
        f"{figures.recompute:.2f}",
        format_seconds(figures.first_call_seconds - figures.compile_seconds),
        f"{error:.1e}",
        f"refused, so run in {format_bytes(budget_bytes)} " if budget_bytes != asked_bytes else "",
    )
    failure = None
    if figures.peak_bytes > budget_bytes:
        failure = "the plan is over budget"
    elif excess_bytes is not None and excess_bytes > _MOST_EXCESS_BYTES:
        failure = f"{format_bytes(excess_bytes)} more than planned"
    extras = {"error": error, "budget_bytes": budget_bytes, "excess_bytes": excess_bytes, "failure": failure}
    return Row(case, cells, asdict(figures) | extras, failure)


def _under_numpy(seed: int, scale: float) -> list[np.ndarray]:
    forest = random_forest(seed, scale)
    return forest.fn(*forest.inputs())


def _under_tilewise(seed: int, scale: float, budget_bytes: int) -> tuple[int, Measurement, list[np.ndarray]]:
    """A budget that is refused gives way to the one that the error names, which must then be enough."""
    forest = random_forest(seed, scale)
    inputs = forest.inputs()
    try:
        jit_strictly(forest.fn, budget_bytes).explain(*inputs)
    except tw.MemoryBudgetError as error:
        budget_bytes = error.needed_bytes
    return budget_bytes, *take_figures("tilewise", forest.fn, inputs, budget_bytes, least_warm_runs=0)
