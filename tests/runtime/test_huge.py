"""Large results start on a huge page, and are otherwise NumPy's own arrays."""

import mmap
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy._core import _multiarray_umath as native

import tilewise as tw
from tilewise.runtime import huge
from tilewise.target import HUGE_PAGE_BYTES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has transparent huge pages")

ROW = np.arange(2100.0)
outer = tw.jit(lambda x: x[:, None] * x, strict=True)


@pytest.fixture(autouse=True)
def huge_pages(monkeypatch):
    monkeypatch.setattr(huge, "_only_on_request", lambda: True)
    before = native._set_madvise_hugepage(True)
    yield
    native._set_madvise_hugepage(before)


def test_a_large_result_starts_on_a_huge_page():
    result = outer(ROW)
    assert result.nbytes >= huge.LEAST_BYTES
    assert result.ctypes.data % HUGE_PAGE_BYTES == 0
    np.testing.assert_array_equal(result, ROW[:, None] * ROW)


def test_a_large_result_is_an_ordinary_array():
    result = outer(ROW)
    assert result.flags.owndata
    assert pickle.loads(pickle.dumps(result))[3, 5] == 15
    result.resize(2 * result.size, refcheck=False)
    assert (result[len(ROW) + 7], result[-1]) == (7, 0)
    assert native.get_handler_name(np.empty(3)) == "default_allocator"


def test_turning_numpys_huge_pages_off_is_respected():
    native._set_madvise_hugepage(False)
    assert native.get_handler_name(outer(ROW)) == "default_allocator"


def test_a_system_that_gives_huge_pages_unasked_gets_numpys_own_arrays(monkeypatch):
    monkeypatch.setattr(huge, "_only_on_request", lambda: False)
    assert native.get_handler_name(outer(ROW)) == "default_allocator"


def test_a_large_result_may_outlive_the_modules():
    code = "import builtins, numpy as np; from tilewise.runtime import huge; builtins.x = huge.empty((2**23,), float)"
    assert subprocess.run([sys.executable, "-X", "dev", "-c", code], check=False).returncode == 0


def test_a_result_that_cannot_be_allocated_is_a_memory_error():
    with pytest.raises(MemoryError):
        huge.empty((2**59,), np.dtype(float))


@pytest.mark.parametrize("aligned", [False, True])
def test_the_threads_of_a_long_call_share_out_each_page_of_its_result_once(monkeypatch, aligned):
    monkeypatch.setattr(huge, "_only_on_request", lambda: aligned)
    supplied, supply = [], huge.supply
    monkeypatch.setattr(huge, "supply", lambda *piece: (supplied.append(piece), supply(*piece)))
    a = np.arange(2100.0 * 2000).reshape(2100, 2000) % 5
    b = a.T + 1
    result = tw.jit(np.matmul, strict=True, threads=2)(a, b)
    np.testing.assert_array_equal(result[::50], a[::50] @ b)
    starts, sizes = np.array(sorted(supplied)).T
    assert list(starts + sizes) == [*starts[1:], result.ctypes.data + result.nbytes]
    assert starts[0] == result.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
