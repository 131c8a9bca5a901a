"""Square products of order 2,000 in four dtypes, beside `np.matmul`."""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from benchmarks.alternation import Product, alternate, workers_for
from benchmarks.machine import blas_kernel
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.worker import Worker

_ORDER = 2000
_LEAST_SPEEDUP = 0.95
_ROUNDS = 7
_TURN_SECONDS = 0.3
_COLUMNS = "{:>18}{:>15}{:>8}{:>9}  {}"
HEADER = _COLUMNS.format("tilewise GFLOP/s", "numpy GFLOP/s", "ratio", "error", "")


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a @ b


def _gram(x: np.ndarray) -> np.ndarray:
    return x @ x.T


# The function, its number of arguments, the dtype, and the flops over the cube of the order.
CASES = {
    "a @ b float32": (_product, 2, "float32", 2),
    "a @ b float64": (_product, 2, "float64", 2),
    "a @ b complex64": (_product, 2, "complex64", 8),
    "a @ b complex128": (_product, 2, "complex128", 8),
    "x @ x.T float64": (_gram, 1, "float64", 1),
}


def rows(settings: Settings) -> Iterator[Row]:
    with workers_for([], settings.timeout_seconds) as workers:
        for case in settings.select(CASES):
            yield attempt(case, _measure, settings, workers)


def closing(rows: list[Row]) -> str:
    return f"{summarise_speedups(rows, 'np.matmul')} NumPy ran {blas_kernel()}."


def _measure(case: str, settings: Settings, workers: dict[str, Worker]) -> Row:
    fn, argument_count, dtype, flops_per_cube = CASES[case]
    order = settings.scaled(_ORDER)
    product = Product(fn, [(order, order)] * argument_count, dtype, budget_bytes=None)
    systems = alternate(product, workers, _ROUNDS, _TURN_SECONDS * min(settings.scale, 1))
    gflops = {name: flops_per_cube * order**3 / each.warm_seconds / 1e9 for name, each in systems.items()}
    speedup = gflops["tilewise"] / gflops["numpy"]
    cells = _COLUMNS.format(
        f"{gflops['tilewise']:.1f}",
        f"{gflops['numpy']:.1f}",
        f"{speedup:.2f}",
        f"{systems['tilewise'].error:.1e}",
        "SLOW" if speedup < _LEAST_SPEEDUP else "",
    )
    figures = {name: asdict(each) for name, each in systems.items()}
    return Row(case, cells, {"order": order, "gflops": gflops, "speedup": speedup, "systems": figures})
