"""The suites: each checks one claim, beside the main table of programs.

A suite is a module whose docstring opens with its claim, and which has:

- `CASES`, the names of its cases, and `HEADER`, the first line of its table;
- `rows(settings)`, which measures and yields a `Row` for each case;
- `closing(rows)`, the last line, from the rows that have figures.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from benchmarks.accuracy import MismatchError
from benchmarks.worker import WorkerError


@dataclass(frozen=True)
class Settings:
    scale: float = 1.0
    budget_scale: float = 1.0
    timeout_seconds: float = 600.0
    systems: tuple[str, ...] = ("tilewise", "numpy")
    only: tuple[str, ...] = ()

    def scaled(self, extent: int) -> int:
        return max(3, round(extent * self.scale))

    def budget_bytes(self, full_bytes: int) -> int:
        return round(full_bytes * self.budget_scale)

    def select(self, cases: Iterable[str]) -> list[str]:
        return [case for case in cases if not self.only or any(text in case for text in self.only)]


@dataclass(frozen=True)
class Row:
    case: str
    cells: str
    """The line of the table, after the name of the case."""
    figures: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None
    """Set if a system failed, gave a wrong result or took too much memory. A missed time is only marked."""


def attempt(case: str, measure: Callable[..., Row], *arguments: object) -> Row:
    """`measure(case, *arguments)`, or a row that says why there are no figures."""
    try:
        return measure(case, *arguments)
    except (WorkerError, MismatchError) as error:
        return Row(case, "", failure=str(error))


def summarise_speedups(rows: list[Row], peer: str) -> str:
    speedups = {row.case: row.figures["speedup"] for row in rows}
    worst = min(speedups, key=speedups.get)
    mean = geometric_mean(speedups.values())
    return f"Speed over {peer}: geometric mean {mean:.2f}x, at least {speedups[worst]:.2f}x ({worst})."
