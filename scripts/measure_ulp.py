"""Measure the error of the inlined math, in a far denser sweep than the tests make.

usage: python -m scripts.measure_ulp [OP...]     (from the root of the checkout; each takes about 15 s)

`scripts.function_table --measure` puts these figures in docs/functions.md.
"""

import itertools
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tests.loops import test_vector_math as checks

CPUS = (("haswell", "skylake-avx512"), ("x86-64",))
"""With fused multiply-add, and without."""
STRIDE = 67
"""A prime, so that the float32 values taken end in every pattern of low bits."""


def operands(op: str, dtype: str) -> Iterator[tuple[NDArray[np.floating], ...]]:
    """A few ten thousand at a time, to stay in cache."""
    if op in checks.BINARY:
        yield from (checks.pair_samples(op, dtype, 5000, seed) for seed in range(200))
        return
    yield (checks.edges(dtype),)
    if dtype == "float64":
        yield from ((checks.samples(dtype, 5000, seed),) for seed in range(400))
        return
    for start in range(0, 2**32, STRIDE * 2**15):
        yield (np.arange(start, min(start + STRIDE * 2**15, 2**32), STRIDE).astype("uint32").view(dtype),)


def worst(op: str, dtype: str) -> str:
    """In ULP, for the worst of each group of `CPUS`."""
    worst_ulp = dict.fromkeys(CPUS, 0.0)
    cases = ((op, arrays) for arrays in operands(op, dtype))
    if op == "exp":  # It has a second form, for arguments that are never positive.
        cases = itertools.chain(cases, (("exp_nonpositive", (-abs(x),)) for (x,) in operands(op, dtype)))
    for form, arrays in cases:
        exact = checks.reference(form, *arrays)
        for group in CPUS:
            errors = (checks.error_ulp(checks.compiled(form, dtype, cpu)(*arrays), exact).max() for cpu in group)
            worst_ulp[group] = max(worst_ulp[group], *map(float, errors))
    return " / ".join(f"{error:.2f}" for error in worst_ulp.values())


def main() -> None:
    for op in sys.argv[1:] or checks.FUNCTIONS:
        print(f"| {checks.ufunc(op).__name__} | {worst(op, 'float32')} | {worst(op, 'float64')} |", flush=True)


if __name__ == "__main__":
    main()
