"""The 48 contractions of contractions.txt under 16 MB, beside the faster of `np.einsum` and `torch.einsum`."""

import functools
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.alternation import Product, alternate, workers_for
from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.worker import Worker
from benchmarks.workloads import MB

_BUDGET_BYTES = 16 * MB
_LEAST_SPEEDUP = 0.9
_ROUNDS = 3
_TURN_SECONDS = 0.1
_COLUMNS = "{:>10}{:>10}{:>10}{:>9}{:>8}{:>9}  {}"
HEADER = _COLUMNS.format("tilewise", "numpy", "torch", "GFLOP/s", "ratio", "error", "")


def _read_cases() -> dict[str, dict[str, int]]:
    """The extents of each case, which is named by its group and its subscripts."""
    lines = (Path(__file__).parent.parent / "contractions.txt").read_text().splitlines()
    return {
        f"{group} {subscripts}": {pair[0]: int(pair[2:]) for pair in extents.split(",")}
        for group, subscripts, extents in (line.split() for line in lines if not line.startswith("#"))
    }


CASES = _read_cases()


def rows(settings: Settings) -> Iterator[Row]:
    with workers_for(settings.systems, settings.timeout_seconds) as workers:
        for case in settings.select(CASES):
            yield attempt(case, _measure, settings, workers)


def closing(rows: list[Row]) -> str:
    with_torch = "torch" in rows[0].figures["systems"]
    return summarise_speedups(rows, "the faster of np.einsum and torch.einsum" if with_torch else "np.einsum alone")


def _einsum(subscripts: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum(subscripts, a, b, optimize=True)


def _measure(case: str, settings: Settings, workers: dict[str, Worker]) -> Row:
    subscripts = case.split()[1]
    extents = {label: settings.scaled(extent) for label, extent in CASES[case].items()}
    shapes = [tuple(extents[label] for label in labels) for labels in subscripts.partition("->")[0].split(",")]
    fn = functools.partial(_einsum, subscripts)
    product = Product(fn, shapes, "float64", settings.budget_bytes(_BUDGET_BYTES))
    systems = alternate(product, workers, _ROUNDS, _TURN_SECONDS * min(settings.scale, 1))
    seconds = {name: each.warm_seconds for name, each in systems.items()}
    speedup = min(seconds[name] for name in seconds if name != "tilewise") / seconds["tilewise"]
    gflops = 2 * math.prod(extents.values()) / seconds["tilewise"] / 1e9
    cells = _COLUMNS.format(
        *(format_seconds(seconds.get(name)) for name in ("tilewise", "numpy", "torch")),
        f"{gflops:.1f}",
        f"{speedup:.2f}",
        f"{systems['tilewise'].error:.1e}",
        "SLOW" if speedup < _LEAST_SPEEDUP else "",
    )
    figures = {name: asdict(each) for name, each in systems.items()}
    return Row(case, cells, {"gflops": gflops, "speedup": speedup, "systems": figures})
