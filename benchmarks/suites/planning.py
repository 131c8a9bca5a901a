"""The seconds that tilewise takes to plan and to compile large programs.

Each figure is one first call in a fresh process, from `tw.spec` shapes, with tracing and validation.
"""

import time
from collections.abc import Callable, Iterator

import tilewise as tw
from benchmarks.forests import Shape, coupled_cluster
from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.systems import jit_strictly
from benchmarks.turns import timed
from benchmarks.worker import run_fresh
from benchmarks.workloads import triples
from tilewise.units import format_bytes

GB = 10**9
_COLUMNS = "{:>10}{:>10}{:>11}{:>11}  {}"
HEADER = _COLUMNS.format("time", "target", "scratch", "recompute", "")


def _triples(settings: Settings) -> tuple[Callable, list[Shape]]:
    o, v = settings.scaled(40), settings.scaled(400)
    return triples, [(o, o, v, v), (o, v, v, v), (o, o, o, v), (o,), (v,)]


def _forest(contractions: int) -> Callable:
    def make(settings: Settings) -> tuple[Callable, list[Shape]]:
        forest = coupled_cluster(settings.scaled(contractions))
        return forest.fn, list(forest.shapes.values())

    return make


# The program, the method that is timed, the budget, and the target in seconds.
CASES = {
    "explain triples": (_triples, "explain", 16 * GB, 2.0),
    # Its intermediates would take 9 GB.
    "explain 1000 contractions, 16 GB": (_forest(1000), "explain", 16 * GB, 5.0),
    "explain 1000 contractions, 4 GB": (_forest(1000), "explain", 4 * GB, 5.0),
    "explain 1000 contractions, 1 GB": (_forest(1000), "explain", GB, 5.0),
    "compile 300 contractions": (_forest(300), "compile", GB, 10.0),
}


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    shares = {row.case: row.figures["seconds"] / row.figures["target_seconds"] for row in rows}
    worst = max(shares, key=shares.get)
    return f"At worst {shares[worst]:.2f} times the target ({worst})."


def _measure(case: str, settings: Settings) -> Row:
    figures = run_fresh(settings.timeout_seconds, _take_figures, case, settings)
    cells = _COLUMNS.format(
        format_seconds(figures["seconds"]),
        format_seconds(figures["target_seconds"]),
        format_bytes(figures["peak_bytes"]),
        f"{figures['recompute']:.2f}" if "recompute" in figures else "refused",
        "SLOW" if figures["seconds"] > figures["target_seconds"] else "",
    )
    return Row(case, cells, figures)


def _take_figures(case: str, settings: Settings) -> dict[str, float]:
    make, method, budget_bytes, target_seconds = CASES[case]
    fn, shapes = make(settings)
    specs = [tw.spec(shape) for shape in shapes]
    jitted = jit_strictly(fn, settings.budget_bytes(budget_bytes))

    def explain() -> tw.Report:
        report = jitted.explain(*specs)
        # A report works out its figures when they are first read.
        str(report)
        return report

    if method == "explain":
        start = time.perf_counter()
        try:
            report, seconds = timed(explain)
        except tw.MemoryBudgetError as error:
            seconds = time.perf_counter() - start
            return {"seconds": seconds, "target_seconds": target_seconds, "peak_bytes": error.needed_bytes}
    else:
        _, seconds = timed(lambda: jitted.compile(*specs))
        report = explain()
    return {
        "seconds": seconds,
        "target_seconds": target_seconds,
        "peak_bytes": report.peak_bytes,
        "recompute": report.recompute,
    }
