"""The main job in one run: an all-pairs sum that NumPy has no room for, within a small budget.

Prints the plan and what was measured, and checks the two promises: NumPy's answer, and the budget in resident memory.
"""

import time

import numpy as np
from numpy.typing import NDArray

from tilewise import jit
from tilewise.resident import PeakMeter
from tilewise.units import format_bytes

DEFAULT_POINTS = 100_000
BUDGET_BYTES = 64_000_000

_SAMPLED_ROWS = 32
_TOLERANCE = 1e-5
"""Relative. Sums of positive float32 terms come within about 1e-6, and one term lost in 10,000 would show."""

Array = NDArray[np.floating]


def kernel_matvec(x: Array, y: Array, w: Array) -> Array:
    result: Array = np.exp(-np.sum((x[:, None] - y) ** 2, axis=-1)) @ w
    return result


def run_demo(points: int) -> bool:
    """Returns whether both checks passed."""
    rng = np.random.default_rng(0)
    x, y = rng.random((2, points, 3), dtype=np.float32)
    w = rng.random(points, dtype=np.float32)
    # NumPy holds three squared differences and their sum for every pair at once.
    numpy_bytes = points * points * (3 + 1) * x.itemsize
    print(f"A Gaussian kernel sum over all pairs of {points:,} points, in float32:\n")
    print("    np.exp(-np.sum((x[:, None] - y) ** 2, axis=-1)) @ w\n")
    print(f"NumPy needs at least {format_bytes(numpy_bytes)}. The budget is {format_bytes(BUDGET_BYTES)}.\n")

    f = jit(kernel_matvec, memory=BUDGET_BYTES, strict=True)
    # Compiled before it is explained, so that the time includes planning.
    start = time.perf_counter()
    f.compile(x, y, w)
    compile_seconds = time.perf_counter() - start
    print(f.explain(x, y, w))
    print(f"\ncompile  {compile_seconds:.2f} s")

    meter = PeakMeter()
    start = time.perf_counter()
    result = f(x, y, w)
    run_seconds = time.perf_counter() - start
    scratch_bytes = meter.scratch_bytes(result.nbytes)
    print(f"run      {run_seconds:.2f} s, {points * points / run_seconds / 1e6:,.0f} million pairs a second")

    return all([_check_budget(scratch_bytes), _check_rows(result, x, y, w)])


def _check_budget(scratch_bytes: int | None) -> bool:
    if scratch_bytes is None:
        print("peak     not measured: this system gives no peak of resident memory for one call")
        return True
    within = scratch_bytes <= BUDGET_BYTES
    verdict = "within the budget" if within else "FAILED, over the budget"
    print(f"peak     {format_bytes(scratch_bytes)} of resident scratch: {verdict}")
    return within


def _check_rows(result: Array, x: Array, y: Array, w: Array) -> bool:
    # The first and last rows are among them: the edges of tiles are where mistakes would be.
    rows = np.linspace(0, len(x) - 1, min(len(x), _SAMPLED_ROWS), dtype=np.intp)
    wide = y.astype(np.float64), w.astype(np.float64)
    expected = np.concatenate([kernel_matvec(x[row : row + 1], *wide) for row in rows])
    error = float(np.max(np.abs(result[rows] - expected) / expected))
    matches = error <= _TOLERANCE
    verdict = "matches NumPy" if matches else "FAILED, differs from NumPy"
    print(f"check    relative error {error:.1e} on {len(rows)} sampled rows, against float64: {verdict}")
    return matches
