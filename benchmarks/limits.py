"""A lower bound on each program's time on this host.

It is the longer of two times, that of the program's multiplications at the peak rate and that of reading the inputs
which the caches cannot hold, plus the time that the system takes to supply the pages of large results.

The multiplications are counted here and not by the compiler. Values that a formula computes twice or masks out do not
count, nor does scaling by a constant; additions are free; a division, a root or an `exp` counts as one. So the bound
is close only for programs made of products, or bound by memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.programs import PROGRAMS
from benchmarks.suites import Settings, memory, peak
from tilewise.host import usable_cpus
from tilewise.llvm import machine

_MOST_REUSED_BYTES = 2**25
"""glibc's malloc may hand out pages that it already has, for arrays up to this size."""


def _triangle(n: int) -> int:
    return n * (n + 1) // 2


# From the shapes of `Workload.shapes`. Streaming programs count none.
MULTIPLICATIONS: dict[str, Callable[..., int]] = {
    "kernel_matvec": lambda x, y, _: x[0] * y[0] * (x[1] + 2),
    "gravity": lambda position, _: _triangle(position[0] - 1) * (3 * position[1] + 5),
    "nearest_centre": lambda points, centres: math.prod(points) * centres[0],
    "sinkhorn_step": lambda x, y, _: x[0] * y[0] * (x[1] + 2),
    "attention": lambda q, k, _: 2 * math.prod(q) * k[1],
    "vocabulary_entropy": lambda hidden, embedding: math.prod(hidden) * embedding[0],
    "mlp_block": lambda x, up, _: 2 * math.prod(x) * up[1],
    "df_mp2": lambda b, *_: b[0] * _triangle(b[1] * b[2]),
    "df_ladder": lambda b, t2: b[0] * _triangle(b[1] * b[2]) + math.prod(t2) * b[1] ** 2,
    "triples": lambda t2, *_: (t2[0] * t2[2]) ** 3 * (t2[0] + t2[2]),
    "dmrg_matvec": lambda left, _1, _2, _3, psi: 2 * left[0] * left[1] * math.prod(psi),
    "lennard_jones": lambda position: _triangle(position[1] - 1) * position[0],
    "matern_prediction": lambda x, train, _, alpha: x[0] * train[0] * (x[1] + 3 + alpha[1]),
    "chamfer_distance": lambda predicted, scanned: math.prod(predicted) * scanned[1],
    "causal_attention": lambda q, *_: math.prod(q) * (q[1] + 1),
    "inverted_residual": lambda x, e, *_: x[0] * e[0] * (math.prod(x[1:]) + (x[2] - 2) * (x[3] - 2) * (9 + x[1])),
    "message_passing": lambda x, _, w1, w2: x[0] * _triangle(x[1] - 1) * (math.prod(w1) + math.prod(w2)),
    "df_fock": lambda b, orbitals: b[0] * orbitals[1] * (b[1] ** 2 + _triangle(b[1])),
    # A complex multiplication is four real ones. The first axis of each shape is that of the two parts.
    "peps_corner": lambda corner, _1, _2, site: 4 * corner[1] ** 2 * site[2] ** 4 * (corner[1] + 4 * site[2] ** 2),
    "spectral_laplacian": lambda u, *_: 6 * math.prod(u) * u[1],
}


@dataclass(frozen=True)
class Limit:
    flops: int
    uncached_bytes: int
    fresh_bytes: int
    arithmetic_seconds: float
    reading_seconds: float
    fresh_page_seconds: float

    @property
    def parts(self) -> dict[str, float]:
        return {
            "arithmetic": self.arithmetic_seconds,
            "reading": self.reading_seconds,
            "fresh pages": self.fresh_page_seconds,
        }

    @property
    def seconds(self) -> float:
        # A core can read while it multiplies, but not while it clears a page.
        return max(self.arithmetic_seconds, self.reading_seconds) + self.fresh_page_seconds


class Rates:
    """The host's best rates so far. Each is measured whenever it is needed, since the host has slow spells.

    Raises `WorkerError` if a measurement fails.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds, self.best = timeout_seconds, dict[str, float]()

    def flops_per_second(self, dtype: str) -> float:
        return self._improved(dtype, peak.peak_flops_per_second)

    def bytes_per_second(self, case: str) -> float:
        return self._improved(case, memory.bytes_per_second)

    def _improved(self, case: str, measure: Callable[[str, float], float]) -> float:
        self.best[case] = max(self.best.get(case, 0), measure(case, self.timeout_seconds))
        return self.best[case]


def limit_of(program: str, settings: Settings, rates: Rates, input_bytes: int, results: list[np.ndarray]) -> Limit:
    workload, target = PROGRAMS[program], machine.describe()
    flops = 0 if workload.group == "stream" else 2 * MULTIPLICATIONS[program](*workload.shapes(settings.scaled))
    uncached_bytes = max(0, input_bytes - target.l3_bytes - usable_cpus() * target.l2_bytes)
    fresh_bytes = sum(result.nbytes for result in results if result.nbytes > _MOST_REUSED_BYTES)
    return Limit(
        flops,
        uncached_bytes,
        fresh_bytes,
        flops and flops / rates.flops_per_second(workload.dtype),
        uncached_bytes and uncached_bytes / rates.bytes_per_second("reading"),
        fresh_bytes and fresh_bytes / rates.bytes_per_second("fresh pages"),
    )
