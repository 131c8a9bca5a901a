"""The host's peak arithmetic on all cores, from a loop of multiply-adds that touches no memory."""

import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.suites import Row, Settings, attempt
from benchmarks.turns import timed
from benchmarks.worker import run_fresh
from tilewise import ir
from tilewise.host import usable_cpus
from tilewise.ir.builder import Builder
from tilewise.llvm import machine
from tilewise.llvm.text import module_text
from tilewise.target import Target

CASES = ("float32", "float64")
_ITERATIONS = 20_000_000
_RUNS = 20
_COLUMNS = "{:>9}{:>9}"
HEADER = _COLUMNS.format("GFLOP/s", "a core")


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(dtype, _measure, settings) for dtype in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    return f"The best of {_RUNS} runs on {usable_cpus()} threads, with {machine.describe().level}."


def peak_flops_per_second(dtype: str, timeout_seconds: float) -> float:
    return run_fresh(timeout_seconds, _best_rate, dtype)


def _measure(dtype: str, settings: Settings) -> Row:
    gflops = peak_flops_per_second(dtype, settings.timeout_seconds) / 1e9
    return Row(dtype, _COLUMNS.format(f"{gflops:.1f}", f"{gflops / usable_cpus():.1f}"), {"gflops": gflops})


def _best_rate(dtype: str) -> float:
    target, threads = machine.describe(), usable_cpus()
    # Enough independent chains to hide the latency of every unit, with registers left for the two constants.
    chains, lanes = target.registers - 4, target.vector_bytes // np.dtype(dtype).itemsize
    text = module_text([_multiply_adds(dtype, chains, lanes, target)], target.fma)
    [symbol] = machine.load(machine.compile_object(text, target), ["multiply_adds"])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(symbol.address)

    def work(thread: int) -> None:
        # Each chain settles at 1, and never meets a subnormal number.
        vectors = np.full((chains + 2, lanes), 0.5, dtype)
        function(vectors.ctypes.data, _ITERATIONS)

    with ThreadPoolExecutor(threads) as pool:
        seconds = min(timed(lambda: list(pool.map(work, range(threads))))[1] for _ in range(_RUNS))
    return 2 * chains * lanes * _ITERATIONS * threads / seconds


def _multiply_adds(dtype: str, chains: int, lanes: int, target: Target) -> ir.Function:
    """Every value is loaded and every chain stored, so that LLVM can neither merge chains nor drop them."""
    b = Builder()
    vectors, iterations = b.param("vectors", "ptr"), b.param("iterations", "int64")
    *starts, factor, addend = (b.load(vectors, n * target.vector_bytes, dtype, lanes) for n in range(chains + 2))
    totals = [b.declare(start) for start in starts]
    with b.loop(0, iterations):
        for total in totals:
            b.assign(total, b.muladd(total, factor, addend))
    for n, total in enumerate(totals):
        b.store(vectors, n * target.vector_bytes, total)
    return b.function("multiply_adds")
