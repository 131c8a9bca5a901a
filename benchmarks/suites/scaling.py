"""The 13 programs, grown until NumPy would need ten times the memory: their scratch, and the growth of their time."""

import dataclasses
import math
from collections.abc import Iterator
from statistics import geometric_mean

import tilewise as tw
from benchmarks.measure import Job, Measurement, measure
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.systems import jit_strictly
from benchmarks.worker import WorkerError, run_fresh
from benchmarks.workloads import WORKLOADS
from tilewise.units import format_bytes

CASES = tuple(WORKLOADS)
_GROWTH = 10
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
    small = _run(Job(program, "tilewise", settings.scale, budget_bytes), settings)
    # Some take most of a minute. The best of fewer runs can only overstate the growth.
    large = _run(Job(program, "tilewise", scale, budget_bytes, least_warm_runs=1), settings)
    time_growth, flops_growth = large.warm_seconds / small.warm_seconds, large.written_flops / small.written_flops
    within_budget = None if large.scratch_bytes is None else large.scratch_bytes <= budget_bytes
    cells = _COLUMNS.format(
        f"{scale:.2f}",
        format_bytes(numpy_bytes),
        format_scratch(large.scratch_bytes),
        format_bytes(budget_bytes),
        format_seconds(large.warm_seconds),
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
        "time_growth": time_growth,
        "flops_growth": flops_growth,
        "small": dataclasses.asdict(small),
        "large": dataclasses.asdict(large),
    }
    return Row(program, cells, figures, "over budget" if within_budget is False else None)


def _run(job: Job, settings: Settings) -> Measurement:
    figures, _ = measure(job, settings.timeout_seconds)
    if figures.failure is not None:
        raise WorkerError(f"at scale {job.scale:.3g}: {figures.failure}")
    return figures
