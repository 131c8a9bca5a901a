"""Arrays in files, stored in each of the ways that has code of its own. The chunks divide nothing evenly."""

import itertools
from pathlib import Path

import h5py
import numpy as np
import zarr

import tilewise as tw
from tilewise.resident import PeakMeter

_numbers = itertools.count()


def _chunks(values, most=(70, 61, 5)):
    return tuple(max(1, min(extent, size)) for extent, size in zip(values.shape, most, strict=False))


def _memmap(path, values, order="C", removed=False):
    mapped = np.lib.format.open_memmap(path, "w+", values.dtype, values.shape, fortran_order=order == "F")
    mapped[...] = values
    if removed:
        path.unlink()
    return mapped


def _hdf5(path, values, mode="r+", cache_bytes=None, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    return h5py.File(path, mode, rdcc_nbytes=cache_bytes)["x"]


def _zarr(path, values, **options):
    array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=_chunks(values), **options)
    array[...] = values
    return array


def _swapped(values):
    return values.astype(values.dtype.newbyteorder(">"))


WAYS = {
    "memmap": _memmap,
    "memmap, Fortran": lambda path, x: _memmap(path, x, "F"),
    "memmap, big-endian": lambda path, x: _memmap(path, _swapped(x)),
    "memmap, removed": lambda path, x: _memmap(path, x, removed=True),
    "hdf5": lambda path, x: _hdf5(path, x, chunks=_chunks(x)),
    "hdf5, contiguous": _hdf5,
    "hdf5, gzip": lambda path, x: _hdf5(path, x, chunks=_chunks(x), compression="gzip", shuffle=True),
    "hdf5, lzf, big-endian": lambda path, x: _hdf5(path, _swapped(x), chunks=_chunks(x, (9, 31, 2)), compression="lzf"),
    "zarr": _zarr,
    "zarr, Fortran, big-endian": lambda path, x: _zarr(path, _swapped(x), zarr_format=2, order="F"),
    "zarr, sharded": lambda path, x: _zarr(path, x, shards=tuple(2 * size for size in _chunks(x))),
}
READ_ONLY_WAYS = {"hdf5, contiguous, read-only": lambda path, x: _hdf5(path, x, "r")}
FORMATS = ("memmap", "hdf5", "zarr")


def store(directory, way, values):
    return (WAYS | READ_ONLY_WAYS)[way](directory / f"array{next(_numbers)}", np.asarray(values))


def stored_path(array):
    if isinstance(array, np.memmap):
        return Path(array.filename)
    return Path(array.file.filename) if isinstance(array, h5py.Dataset) else array.store.root


def resident_rises(directory, budget_bytes):
    """For each way, the rise in resident memory over a call that reads one file and writes another, and its plan's."""

    @tw.jit(memory=budget_bytes, threads=2, strict=True)
    def centre(x, out):
        out[...] = x - x.mean(axis=0)

    def fresh(way, path, values):
        """Neither its pages nor its chunks are held yet."""
        if way == "zarr":
            return zarr.create_array(path, data=values, chunks=(500, 100))
        if way.startswith("hdf5"):
            return _hdf5(
                path, values, cache_bytes=2**21, chunks=(500, 100), compression="lzf" if "lzf" in way else None
            )
        np.save(path.with_suffix(".npy"), values)
        mapped = np.load(path.with_suffix(".npy"), mmap_mode="r+")
        if "removed" in way:
            path.with_suffix(".npy").unlink()
        return mapped

    values, rises = np.random.default_rng(0).integers(0, 999, (50_000, 100)).astype(float), {}
    # The short arrays below do not need all the code that the long ones do.
    centre(*(fresh("memmap", directory / f"array{next(_numbers)}", values) for _ in range(2)))
    for way in ("memmap", "memmap, removed", "hdf5", "hdf5, lzf", "zarr"):
        # The first call compiles, which takes memory that is not scratch.
        x, out = (fresh(way, directory / f"array{next(_numbers)}", values) for _ in range(2))
        centre(*(fresh(way, directory / f"array{next(_numbers)}", values[:2000]) for _ in range(2)))
        peak_bytes, meter = centre.explain(x, out).peak_bytes, PeakMeter()
        centre(x, out)
        rises[way] = meter.rise_bytes(), peak_bytes
    return rises
