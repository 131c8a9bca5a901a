"""A fault in a file is an error that names it, and the libraries' buffers stay within the budget."""

import contextlib
import errno
import gc
import os
import re
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import tilewise as tw
from benchmarks.worker import run_fresh
from stores import FORMATS, resident_rises, store, stored_path
from support import normal

X = normal(840, 130)


def total(x):
    return x.sum(axis=0)


def names(array):
    return re.escape(stored_path(array).name)


@pytest.mark.parametrize("memory", ["6MB", "1GB"])
@pytest.mark.parametrize("way", ["memmap", "hdf5", "hdf5, contiguous", "hdf5, contiguous, read-only", "hdf5, gzip"])
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, way, memory):
    x = store(tmp_path, way, X)
    os.truncate(stored_path(x), X.nbytes // 2)
    with pytest.raises(OSError, match=f"truncated.*{names(x)}"):
        tw.jit(total, memory=memory, strict=True)(x)


@pytest.mark.parametrize("codec", [None, zarr.codecs.ZstdCodec(), zarr.codecs.BloscCodec(), zarr.codecs.GzipCodec()])
def test_a_truncated_chunk_is_an_error_that_names_its_array(tmp_path, codec):
    x = zarr.create_array(tmp_path / "damaged", data=X, chunks=(100, 130), compressors=codec)
    os.truncate(tmp_path / "damaged/c/3/0", 5000)
    with pytest.raises(OSError, match=r"cannot read.*damaged"):
        tw.jit(total, strict=True)(x)


def test_a_zarr_array_that_has_been_removed_does_not_read_as_zeros(tmp_path):
    x = store(tmp_path, "zarr", X)
    shutil.rmtree(stored_path(x))
    with pytest.raises(FileNotFoundError, match=names(x)):
        tw.jit(total, strict=True)(x)


def test_a_damaged_hdf5_chunk_is_an_error_that_names_the_file(tmp_path):
    x = store(tmp_path, "hdf5, gzip", X)
    x.id.write_direct_chunk((70, 0), b"no deflate stream")
    with pytest.raises(OSError, match=f"cannot read.*{names(x)}"):
        tw.jit(total, strict=True)(x)


def test_a_failed_read_stops_the_call_and_the_next_call_works(tmp_path, monkeypatch):
    x, jitted = store(tmp_path, "memmap", X), tw.jit(total, memory="1MB", strict=True)

    def fail(descriptor, buffers, offset, read=os.preadv):
        if offset > X.nbytes // 4:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, buffers, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", fail)
        with pytest.raises(OSError, match=names(x)) as raised:
            jitted(x)
    assert (raised.value.errno, raised.value.filename) == (errno.EIO, str(x.filename))
    np.testing.assert_allclose(jitted(x), total(X))


@contextlib.contextmanager
def no_file_beyond(count_bytes):
    """The system then refuses a write as it does on a full disk, with another number."""
    resource = pytest.importorskip("resource")
    gc.collect()  # HDF5 does not survive a failure to close some other test's file.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (count_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_write_without_room_names_the_file_and_leaves_the_inputs_intact(tmp_path, kind):
    @tw.jit(strict=True)
    def double(x, out):
        out[...] = x * 2

    x, out = store(tmp_path, kind, X), store(tmp_path, kind, np.zeros_like(X))
    with no_file_beyond(10_000), pytest.raises(OSError, match=f"cannot write.*{names(out)}") as raised:
        double(x, out)
    assert raised.value.errno == errno.EFBIG
    np.testing.assert_array_equal(x[...], X)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_write_to_a_file_that_is_open_to_read_is_refused(tmp_path, kind):
    path = stored_path(x := store(tmp_path, kind, X))
    if kind == "hdf5":
        x.file.close()
    opened = {"memmap": lambda: np.load(path, "r"), "hdf5": lambda: h5py.File(path)["x"]}
    with pytest.raises(ValueError, match="read-only"):
        tw.jit(lambda x: x.fill(0))(opened.get(kind, lambda: zarr.open_array(path, mode="r"))())


def test_a_closed_hdf5_file_is_said_to_be_closed(tmp_path):
    x = store(tmp_path, "hdf5", X)
    x.file.close()
    with pytest.raises(ValueError, match="has been closed"):
        tw.jit(total)(x)


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is measured only on Linux")
def test_resident_memory_stays_within_the_budget_in_every_format(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]))
    for way, (rise_bytes, peak_bytes) in run_fresh(600, resident_rises, tmp_path, 32 * 10**6).items():
        assert max(rise_bytes, peak_bytes) <= 32 * 10**6, way
        # Threads that run Python grow their stacks and heaps, by up to about 1 MB from run to run.
        assert rise_bytes <= peak_bytes + 2 * 10**6, way
