"""Column variances and a Gram matrix of 8 GB in a file take one pass in 256 MB, at 1.5 times dask.array's speed.

The array is float64[10,000,000, 100], in a .npy file, an HDF5 dataset and a Zarr array, each with its library's default
codec and chunks of 10,000 rows. One file at a time is made in the temporary directory, and is in the page cache if that
has room. The systems take turns, each in a process of its own with all the CPUs. Dask gets whichever is faster of the
file's chunks and four times as much, and one BLAS thread for each of its own.
"""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy import checked_error
from benchmarks.report import format_scratch, format_seconds
from benchmarks.suites import Row, Settings, attempt, summarise_speedups
from benchmarks.systems import jit_strictly
from benchmarks.turns import timed
from benchmarks.worker import Worker, WorkerError, run_fresh
from benchmarks.workloads import MB
from tilewise.resident import PeakMeter
from tilewise.units import format_bytes

ROWS, COLUMNS, CHUNK_ROWS = 10_000_000, 100, 10_000
BUDGET_BYTES = 256 * MB
FORMATS = ("npy", "hdf5", "zarr")
PROGRAMS = {"variances": lambda x: x.var(axis=0), "gram": lambda x: x.T @ x}
CASES = {f"{program} of {kind}": (kind, program) for kind in FORMATS for program in PROGRAMS}
_LEAST_SPEEDUP = 1.5
_DASK_CHUNKS = (1, 4)
_COLUMNS = "{:>10}{:>9}{:>8}{:>11}{:>10}{:>14}{:>9}{:>9}  {}"
HEADER = _COLUMNS.format("tilewise", "read", "passes", "scratch", "dask", "its scratch", "speedup", "error", "")

_meter: PeakMeter | None = None


def rows(settings: Settings) -> Iterator[Row]:
    for kind in FORMATS:
        if cases := [case for case in settings.select(CASES) if CASES[case][0] == kind]:
            with tempfile.TemporaryDirectory(prefix="tilewise-bench-") as directory:
                path = Path(directory) / f"x.{kind}"
                try:
                    run_fresh(settings.timeout_seconds, make, path, settings.scaled(ROWS))
                except WorkerError as error:
                    yield from (Row(case, "", failure=str(error)) for case in cases)
                else:
                    yield from (attempt(case, measure, settings, path) for case in cases)


def closing(rows: list[Row]) -> str:
    return summarise_speedups(rows, "dask.array")


def measure(case: str, settings: Settings, path: Path, rounds: int = 2) -> Row:
    program, budget_bytes = CASES[case][1], settings.budget_bytes(BUDGET_BYTES)
    ours, theirs = [], []
    with Worker(settings.timeout_seconds) as tilewise, Worker(settings.timeout_seconds) as dask:
        read_bytes, array_bytes = tilewise.run(_prepare, path, program, budget_bytes)
        for _ in range(rounds):
            ours.append(tilewise.run(_under_tilewise, path, program, budget_bytes))
            theirs += [dask.run(_under_dask, path, program, count) for count in _DASK_CHUNKS]
    seconds, scratch_bytes = min(run[0] for run in ours), ours[-1][1]
    dask_seconds, dask_bytes, reference = min(theirs, key=lambda run: run[0])
    error, passes, speedup = checked_error([ours[-1][2]], [reference]), read_bytes / array_bytes, dask_seconds / seconds
    cells = _COLUMNS.format(
        format_seconds(seconds),
        format_bytes(read_bytes),
        f"{passes:.2f}",
        format_scratch(scratch_bytes),
        format_seconds(dask_seconds),
        format_scratch(dask_bytes),
        f"{speedup:.2f}x",
        f"{error:.1e}",
        "" if speedup >= _LEAST_SPEEDUP else f"under {_LEAST_SPEEDUP}x ",
    )
    failure = "over budget" if (scratch_bytes or 0) > budget_bytes else "more than one pass" if passes > 1.01 else None
    figures = {"seconds": seconds, "scratch_bytes": scratch_bytes, "passes": passes, "error": error, "speedup": speedup}
    return Row(case, cells, figures | {"dask_seconds": dask_seconds, "dask_scratch_bytes": dask_bytes}, failure)


def make(path: Path, count: int) -> None:
    """Every chunk is one block of normal numbers, under a scale and a shift of its own."""
    if (free_bytes := shutil.disk_usage(path.parent).free) < 1.05 * count * COLUMNS * 8:
        raise OSError(f"{path.parent} has only {format_bytes(free_bytes)} free. Set TMPDIR, or lower --scale.")
    shape, chunks = (count, COLUMNS), (min(CHUNK_ROWS, count), COLUMNS)
    generator = np.random.default_rng(0)
    block = generator.standard_normal(chunks)
    with contextlib.ExitStack() as resources:
        if path.suffix == ".npy":
            array: Any = np.lib.format.open_memmap(path, "w+", np.float64, shape)
        elif path.suffix == ".hdf5":
            import h5py

            array = resources.enter_context(h5py.File(path, "w")).create_dataset("x", shape, np.float64, chunks=chunks)
        else:
            import zarr

            array = zarr.create_array(path, shape=shape, dtype=np.float64, chunks=chunks)
        for start in range(0, count, 8 * len(block)):
            parts = [block * generator.uniform(0.5, 2) + generator.normal(3) for _ in range(8)]
            array[start : start + 8 * len(block)] = np.concatenate(parts)[: count - start]
    if hasattr(os, "sync"):  # Or writing it back would compete with the first system.
        os.sync()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.suffix == ".npy":
        yield np.load(path, mmap_mode="r")
    elif path.suffix == ".hdf5":
        import h5py

        with h5py.File(path) as file:
            yield file["x"]
    else:
        import zarr

        yield zarr.open_array(path, mode="r")


def _prepare(path: Path, program: str, budget_bytes: int) -> tuple[int, int]:
    """Import and run the compiler, whose memory is not scratch. The meter then runs over all the timed calls."""
    global _meter  # noqa: PLW0603
    with _opened(path) as x:
        jitted = jit_strictly(PROGRAMS[program], budget_bytes)
        figures = jitted.explain(x).read_bytes, math.prod(x.shape) * x.dtype.itemsize
        jitted(np.zeros((1000, COLUMNS)))
    _meter = PeakMeter()
    return figures


def _under_tilewise(path: Path, program: str, budget_bytes: int) -> tuple[float, int | None, np.ndarray]:
    with _opened(path) as x:
        result, seconds = timed(lambda: jit_strictly(PROGRAMS[program], budget_bytes)(x))
    return seconds, _meter.scratch_bytes(result.nbytes), result


def _under_dask(path: Path, program: str, count: int) -> tuple[float, int | None, np.ndarray]:
    import dask.array
    import threadpoolctl

    with _opened(path) as x, threadpoolctl.threadpool_limits(1):
        # `from_array` copies an array that has a `copy` method. Without a name, it does not hash the contents either.
        source = _Sliceable(x) if isinstance(x, np.memmap) else x
        chunked = dask.array.from_array(source, chunks=(count * CHUNK_ROWS, COLUMNS), name=False)
        meter = PeakMeter()
        result, seconds = timed(PROGRAMS[program](chunked).compute)
        return seconds, meter.scratch_bytes(result.nbytes), result


class _Sliceable:
    """A memory map whose chunks Dask takes as views."""

    def __init__(self, array: np.memmap) -> None:
        self._array = np.asarray(array)
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, key: Any) -> np.ndarray:
        return self._array[key]
