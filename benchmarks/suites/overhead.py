"""Calls with nothing to gain cost next to nothing, and long loops compile little and beat NumPy.

These run with the default options, as a user's would. The two systems take turns in one fresh process.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np

import tilewise as tw
from benchmarks.accuracy import checked_error
from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.worker import run_fresh

_MOST_RATIO, _MOST_EXTRA_SECONDS = 1.1, 20e-6
_MOST_PROGRAMS = 8
_SECONDS_PER_CASE = 1.5
_COLUMNS = "{:>12}{:>12}{:>12}{:>12}{:>10}  {}"
HEADER = _COLUMNS.format("tilewise", "numpy", "limit", "first call", "programs", "")


def _softmax(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    e = np.exp(x @ w - 1)
    return e / e.sum()


def _recurrence(x: np.ndarray) -> np.ndarray:
    y = x.copy()
    for i in range(1, len(y)):
        y[i] = 0.5 * y[i - 1] + x[i]
    return y


def _solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.solve(a, b)


def _rows(x: np.ndarray) -> np.ndarray:
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = np.exp(-x[i] * x[i]) * 2
    return out


def _jacobi(u: np.ndarray, steps: int) -> np.ndarray:
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def _heat(u: np.ndarray, steps: int) -> np.ndarray:
    new = u.copy()
    for _ in range(steps):
        new[1:-1] = u[1:-1] + 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        new[0], new[-1] = new[1], 0
        u, new = new, u
    return u


class Case(NamedTuple):
    """With `gains` it has to beat NumPy. `steps` is a last argument."""

    function: Callable
    shapes: list[tuple[int, ...]]
    gains: bool = False
    steps: int | None = None


CASES = {
    "tiny arrays": Case(_softmax, [(3, 3), (3,)]),
    "scalar loop": Case(_recurrence, [(10_000,)]),
    "solve 300": Case(_solve, [(300, 300), (300,)]),
    "solve 2000": Case(_solve, [(2000, 2000), (2000,)]),
    "1000 short rows": Case(_rows, [(1000, 1000)]),
    "200 long rows": Case(_rows, [(200, 100_000)], gains=True),
    "10,000 small stencils": Case(_jacobi, [(32, 32)], steps=10_000),
    "10,000 stencils, 2-D": Case(_jacobi, [(512, 512)], gains=True, steps=10_000),
    "10,000 stencils, 1-D": Case(_heat, [(250_000,)], gains=True, steps=10_000),
}


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    shares = {row.case: row.figures["seconds"] / row.figures["limit_seconds"] for row in rows}
    worst = max(shares, key=shares.get)
    return f"At worst {shares[worst]:.2f} times the limit ({worst})."


def _measure(case: str, settings: Settings) -> Row:
    figures = run_fresh(settings.timeout_seconds, _take_figures, case, settings)
    times = (figures[key] for key in ("seconds", "numpy_seconds", "limit_seconds", "first_seconds"))
    slow = figures["seconds"] > figures["limit_seconds"]
    cells = _COLUMNS.format(*map(format_seconds, times), figures["programs"], "SLOW" if slow else "")
    unbounded = f"it compiled {figures['programs']} programs" if figures["programs"] > _MOST_PROGRAMS else None
    return Row(case, cells, figures, unbounded)


def _take_figures(name: str, settings: Settings) -> dict[str, float]:
    from tilewise import pipeline

    case, rng = CASES[name], np.random.default_rng(0)
    arrays = [rng.random([*map(settings.scaled, shape)]) for shape in case.shapes]
    steps = [] if case.steps is None else [settings.scaled(case.steps)]

    def run(function: Callable) -> tuple[float, np.ndarray]:
        arguments = [*(array.copy() for array in arrays), *steps] if steps else arrays
        start = time.perf_counter()
        result = function(*arguments)
        return time.perf_counter() - start, result

    jitted = tw.jit(case.function)
    with mock.patch.object(pipeline, "make_program", wraps=pipeline.make_program) as compiled:
        first_seconds, result = run(jitted)
        numpy_seconds, expected = run(case.function)
        error = checked_error([result], [expected])
        seconds, end = run(jitted)[0], time.perf_counter() + _SECONDS_PER_CASE * min(settings.scale, 1)
        while time.perf_counter() + seconds + numpy_seconds < end:
            seconds, numpy_seconds = min(seconds, run(jitted)[0]), min(numpy_seconds, run(case.function)[0])
    return {
        "seconds": seconds,
        "numpy_seconds": numpy_seconds,
        "limit_seconds": numpy_seconds if case.gains else _MOST_RATIO * numpy_seconds + _MOST_EXTRA_SECONDS,
        "first_seconds": first_seconds,
        "programs": compiled.call_count,
        "error": error,
    }
