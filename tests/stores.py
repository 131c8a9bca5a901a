"""Arrays in files, stored in each of the ways that has code of its own. The chunks divide nothing evenly."""

import itertools

import h5py
import numpy as np
import zarr

_numbers = itertools.count()


def _chunks(values, most=(70, 61, 5)):
    return tuple(max(1, min(extent, size)) for extent, size in zip(values.shape, most, strict=False))


def _memmap(path, values, order="C", removed=False):
    mapped = np.lib.format.open_memmap(path, "w+", values.dtype, values.shape, fortran_order=order == "F")
    mapped[...] = values
    if removed:
        path.unlink()
    return mapped


def _hdf5(path, values, mode="r+", **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options)
    return h5py.File(path, mode)["x"]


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
