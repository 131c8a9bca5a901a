"""The 13 programs, grown until NumPy would need ten times the memory: their scratch, and the growth of their time."""

import dataclasses
import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import geometric_mean, mean, median
from typing import Any

import tilewise as tw
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.systems import jit_strictly
from benchmarks.turns import timed
from benchmarks.worker import run_fresh
from benchmarks.workloads import WORKLOADS
from tilewise.resident import PeakMeter
from tilewise.units import format_bytes

CASES = tuple(WORKLOADS)
_GROWTH = 10
_MOST_ROUNDS = 9
_ENOUGH_SECONDS = 4.0
_LONGEST_STRETCH_SECONDS = 2.0
_COLUMNS = "{:>7}{:>13}{:>14}{:>9}{:>10}{:>9}{:>9}{:>7}  {}"
HEADER = _COLUMNS.format("scale", "numpy needs", "scratch", "budget", "warm", "time x", "flops x", "ratio", "")


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(program, _measure, settings) for program in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    ratios = {row.case: row.figures["time_growth"] / row.figures["flops_growth"] for row in rows}
    worst = max(ratios, key=ratios.get)
    within = sum(row.figures["within_budget"] is True for row in rows)
    return (
        f"{within} of {len(rows)} within budget. Growth of time over growth of flops: "
        f"geometric mean {geometric_mean(ratios.values()):.2f}, at most {ratios[worst]:.2f} ({worst})."
    )


def tenfold_scale(program: str, settings: Settings) -> tuple[float, int]:
    """The least scale, to 1%, at which NumPy needs ten times what it needs at `settings.scale`; and that need."""
    workload = WORKLOADS[program]
    jitted = jit_strictly(workload.fn, settings.budget_bytes(workload.budget))

    def numpy_bytes(scale: float) -> int:
        shapes = workload.shapes(dataclasses.replace(settings, scale=scale).scaled)
        return jitted.explain(*(tw.spec(shape, workload.dtype) for shape in shapes)).numpy_bytes

    wanted_bytes = _GROWTH * numpy_bytes(settings.scale)
    low, high = settings.scale, 2 * settings.scale
    while numpy_bytes(high) < wanted_bytes:
        low, high = high, 2 * high
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if numpy_bytes(middle) < wanted_bytes else (low, middle)
    return high, numpy_bytes(high)


def _measure(program: str, settings: Settings) -> Row:
    budget_bytes = settings.budget_bytes(WORKLOADS[program].budget)
    scale, numpy_bytes = run_fresh(settings.timeout_seconds, tenfold_scale, program, settings)
    taken = run_fresh(settings.timeout_seconds, _take_turns, program, settings.scale, scale, budget_bytes)
    time_growth, flops_growth, scratch_bytes = taken["time_growth"], taken["flops_growth"], taken["scratch_bytes"]
    within_budget = None if scratch_bytes is None else scratch_bytes <= budget_bytes
    cells = _COLUMNS.format(
        f"{scale:.2f}",
        format_bytes(numpy_bytes),
        format_scratch(scratch_bytes),
        format_bytes(budget_bytes),
        format_seconds(taken["seconds"]),
        f"{time_growth:.1f}",
        f"{flops_growth:.1f}",
        f"{time_growth / flops_growth:.2f}",
        "",
    )
    figures = {
        "scale": scale,
        "numpy_bytes": numpy_bytes,
        "budget_bytes": budget_bytes,
        "within_budget": within_budget,
        **taken,
    }
    return Row(program, cells, figures, "over budget" if within_budget is False else None)


def _take_turns(program: str, small_scale: float, large_scale: float, budget_bytes: int) -> dict[str, Any]:
    """Each large run lies between two stretches of small ones, so that both sizes meet the same host.

    The best of many short runs would beat any long run, which cannot dodge the host's slow moments.
    """
    workload = WORKLOADS[program]
    small, large = workload.inputs(small_scale), workload.inputs(large_scale)
    jitted = jit_strictly(workload.fn, budget_bytes)
    reports = [jitted.explain(*inputs) for inputs in (small, large)]
    flops_growth = reports[1].flops / reports[1].recompute / (reports[0].flops / reports[0].recompute)
    jitted.compile(*large)
    jitted(*small)

    def stretch() -> float:
        runs = [timed(lambda: jitted(*small))[1]]
        while len(runs) < flops_growth / 2 and sum(runs) < _LONGEST_STRETCH_SECONDS:
            runs.append(timed(lambda: jitted(*small))[1])
        return mean(runs)

    stretches, runs, scratch_bytes = [stretch()], [], None
    while not runs or (len(runs) < _MOST_ROUNDS and sum(runs) < _ENOUGH_SECONDS):
        meter = None if runs else PeakMeter()
        runs.append(timed(lambda: jitted(*large))[1])
        scratch_bytes = meter.scratch_bytes(reports[1].result_bytes) if meter else scratch_bytes
        stretches.append(stretch())
    growth = median(seconds / mean(around) for seconds, around in zip(runs, pairwise(stretches), strict=True))
    return {"seconds": min(runs), "time_growth": growth, "flops_growth": flops_growth, "scratch_bytes": scratch_bytes}
