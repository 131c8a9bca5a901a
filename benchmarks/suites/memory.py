"""The host's memory on all cores: how fast it is read, and how fast the system supplies fresh pages."""

import ctypes
import mmap
from collections.abc import Callable, Iterator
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

CASES = ("reading", "fresh pages")
HEADER = f"{'GB/s':>9}"
_LEAST_BYTES = 2**29
_LINE_BYTES = 64
_STREAMS = (1, 2, 4, 8)
_RUNS = 8


def rows(settings: Settings) -> Iterator[Row]:
    return (attempt(case, _measure, settings) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    return f"The best of {_RUNS} runs on {usable_cpus()} threads."


def bytes_per_second(case: str, timeout_seconds: float) -> float:
    return run_fresh(timeout_seconds, _reading_rate if case == "reading" else _fresh_page_rate)


def _measure(case: str, settings: Settings) -> Row:
    rate = bytes_per_second(case, settings.timeout_seconds) / 1e9
    return Row(case, f"{rate:>9.1f}", {"gigabytes_per_second": rate})


def _size_bytes() -> int:
    """Far more than the caches hold."""
    return max(_LEAST_BYTES, 8 * machine.describe().l3_bytes)


def _best_rate(work: Callable[[np.ndarray], None], array: Callable[[], np.ndarray]) -> float:
    """Of threads that each work on a part of an array. Neither making the array nor freeing it is timed."""

    def rate(whole: np.ndarray) -> float:
        return whole.nbytes / timed(lambda: list(pool.map(work, np.array_split(whole, usable_cpus()))))[1]

    with ThreadPoolExecutor(usable_cpus()) as pool:
        return max(rate(array()) for _ in range(_RUNS))


def _fresh_page_rate() -> float:
    """NumPy asks for huge pages here, as it does for any large result."""
    return _best_rate(lambda part: part[:: mmap.PAGESIZE].fill(1), lambda: np.empty(_size_bytes(), np.uint8))


def _reading_rate() -> float:
    """A core prefetches for several streams at once, so the best count of them is found by trial."""
    target, array = machine.describe(), np.ones(_size_bytes() // 8)

    def rate(streams: int) -> float:
        text = module_text([_sum_of_streams(streams, target)], target.fma)
        [symbol] = machine.load(machine.compile_object(text, target), [f"sum_of_{streams}"])
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(symbol.address)
        # A line short of an equal share, so that the streams do not all meet in one set of the cache.
        return _best_rate(
            lambda part: function(part.ctypes.data, (part.nbytes // streams // _LINE_BYTES - 1) * _LINE_BYTES),
            lambda: array,
        )

    return max(map(rate, _STREAMS))


def _sum_of_streams(streams: int, target: Target) -> ir.Function:
    """One vector of each line of the cache is added up. The sum is stored, so that LLVM keeps the loads."""
    b, lanes = Builder(), target.vector_bytes // 8
    array, stream_bytes = b.param("array", "ptr"), b.param("stream_bytes", "int64")
    totals = [b.declare(b.load(array, 0, "int64", lanes)) for _ in range(streams)]
    with b.loop(0, stream_bytes, _LINE_BYTES) as offset:
        for n, total in enumerate(totals):
            b.assign(total, total + b.load(array, offset + stream_bytes * n, "int64", lanes))
    b.store(array, 0, sum(totals[1:], totals[0]))
    return b.function(f"sum_of_{streams}")
