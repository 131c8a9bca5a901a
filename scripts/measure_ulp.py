"""Print the table of errors in docs/numerics.md, from a far denser sweep than the tests make.

usage: python -m scripts.measure_ulp          (from the root of the checkout; it takes a few minutes)
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tests.loops import test_vector_math as checks
from tilewise.loops.vector_math import EXPANSIONS

CPUS = ("haswell", "x86-64")
STRIDE = 67
"""A prime, so that the float32 values taken end in every pattern of low bits."""


def operands(op: str, dtype: str) -> Iterator[tuple[NDArray[np.floating], ...]]:
    """A few ten thousand at a time, to stay in cache."""
    if op == "pow":
        yield from (checks.power_samples(5000, seed) for seed in range(400))
        return
    yield (checks.edges(dtype),)
    if dtype == "float64":
        yield from ((checks.samples(dtype, 5000, seed),) for seed in range(400))
        return
    for start in range(0, 2**32, STRIDE * 2**15):
        yield (np.arange(start, min(start + STRIDE * 2**15, 2**32), STRIDE).astype("uint32").view(dtype),)


def cells(op: str, dtype: str) -> list[str]:
    if op not in EXPANSIONS[dtype]:
        return ["C library"] * len(CPUS)
    worst_ulp = dict.fromkeys(CPUS, 0.0)
    for arrays in operands(op, dtype):
        exact = checks.reference(op, *arrays)
        for cpu in CPUS:
            error = checks.error_ulp(checks.compiled(op, dtype, cpu)(*arrays), exact)
            worst_ulp[cpu] = max(worst_ulp[cpu], float(error.max()))
    return [f"{error:.2f}" for error in worst_ulp.values()]


def main() -> None:
    print("| Function | float32, FMA | float32, no FMA | float64, FMA | float64, no FMA |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for op in EXPANSIONS["float32"]:
        row = [f"`{checks.ufunc(op).__name__}`", *cells(op, "float32"), *cells(op, "float64")]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
