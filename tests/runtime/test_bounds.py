"""Generated code stays within its buffers, however small or large they are."""

import ctypes
import mmap
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import random_programs
import tilewise as tw
from support import assert_exact, integers
from tests.fuzzing import stencils
from tilewise.runtime import arena, arrays
from tilewise.runtime.program import Program
from tilewise.schedule.arena import ALIGNMENT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

GUARD_BYTES = 16 * mmap.PAGESIZE


def guarded(nbytes, at_end):
    """Bytes that lie against pages which may be neither read nor written."""
    size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD_BYTES), "uint8")
    for offset in (0, GUARD_BYTES + size):
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(GUARD_BYTES), 0) == 0
    return memory[GUARD_BYTES + at_end * (size - nbytes) :][:nbytes]


def overlapping(bounds):
    """The stretches of memory that some ranges cover."""
    stretches = []
    for low, high in sorted(bounds):
        if stretches and low < stretches[-1][1]:
            stretches[-1][1] = max(stretches[-1][1], high)
        else:
            stretches.append([low, high])
    return stretches


@pytest.fixture(params=["start", "end"])
def guards(request, monkeypatch):
    """Run every program with its arguments, results and arena moved against guard pages. A fault ends the process."""
    at_end, call, addresses, calls = request.param == "end", Program.__call__, arrays.addresses, []

    def moved_addresses(given):
        bounds = [byte_bounds(array) if array.size else None for array in given]
        copies = [(low, high, guarded(high - low, at_end)) for low, high in overlapping(filter(None, bounds))]
        for low, high, copy in copies:
            ctypes.memmove(copy.ctypes.data, low, high - low)
        calls.append((given, copies))
        return [
            next(address - low + copy.ctypes.data for low, high, copy in copies if low <= address < high) if each else 0
            for address, each in zip(addresses(given), bounds, strict=True)
        ]

    def take(nbytes):
        memory = guarded(-(-nbytes // ALIGNMENT) * ALIGNMENT, at_end)
        return SimpleNamespace(memory=memory, address=memory.ctypes.data, give_back=lambda: None)

    def call_and_copy_back(*arguments):
        results = call(*arguments)
        for low, high, copy in calls[-1][1]:
            if ctypes.string_at(low, high - low) != copy.tobytes():
                ctypes.memmove(low, copy.ctypes.data, high - low)
        return results

    monkeypatch.setattr(arrays, "addresses", moved_addresses)
    monkeypatch.setattr(arena, "take", take)
    monkeypatch.setattr(Program, "__call__", call_and_copy_back)
    yield
    assert calls


def loops_and_products(a, b):
    return a + b, a[::-1, ::2] * 2, a.sum(0), a.argmax(1), a.T.reshape(-1) - b.ravel(), a @ b.T, (a.T @ b).T @ b.T


@pytest.mark.usefixtures("guards", "each_width")
@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
def test_loops_and_products_touch_nothing_outside_their_buffers(dtype):
    a, b = (integers(37, 43, dtype=dtype, seed=seed) for seed in (0, 1))
    program = loops_and_products if dtype != "complex128" else lambda a, b: (a * b[::-1], a @ b.T)
    assert_exact(program, a, b, memory="40kB", threads=2)


@pytest.mark.filterwarnings("ignore:.*recomput")
@pytest.mark.usefixtures("guards")
def test_random_programs_touch_nothing_outside_their_buffers(monkeypatch):
    for seed in range(1000, 1018):
        monkeypatch.setenv("TILEWISE_CPU", random_programs.CPUS[seed % 3])
        random_programs.check(seed)


@pytest.mark.usefixtures("guards")
def test_random_stencils_with_boundaries_touch_nothing_outside_their_buffers(monkeypatch):
    for seed in range(15):
        monkeypatch.setenv("TILEWISE_CPU", random_programs.CPUS[seed % 3])
        stencils.check(seed)


@pytest.mark.usefixtures("guards")
def test_a_load_that_is_the_same_along_a_row_is_not_made_for_a_row_on_the_rim():
    def bordered(column, x):
        return np.pad(np.broadcast_to(column, (40, 98)), 1) + x

    assert_exact(bordered, integers(40, 1), integers(42, 100))


def test_more_than_two_to_the_31_elements_are_all_visited_and_counted():
    # Pages that are only read take no memory.
    x = np.zeros(2**31 + 1000, "int8")
    x[[5, 2**31 + 7, -1]] = 1, 3, 2
    function = tw.jit(lambda x: (x.sum(), x.argmax(), x[::-1][:2000] + x[2**31 - 1000 :]), strict=True)
    total, position, ends = function(x)
    assert (total, position) == (6, 2**31 + 7)
    np.testing.assert_array_equal(ends, x[::-1][:2000] + x[2**31 - 1000 :])
    assert tw.jit(lambda x: (x[:, None] == x).sum(), strict=True)(np.ones(2**16 + 1, "int8")) == (2**16 + 1) ** 2


def test_strides_and_offsets_past_four_gigabytes_are_followed():
    rows = np.frombuffer(mmap.mmap(-1, 9 * 2**29, access=mmap.ACCESS_COPY), "float32").reshape(72, -1)[:, :80]
    rows[...] = integers(72, 80)
    assert_exact(lambda a: (a @ a.T, a.T @ a, a.sum(1), a.T + 1, a[::-1].max(0)), rows)


def lookups(a, i):
    counts = np.bincount(i, minlength=37)
    bins = np.zeros_like(a)
    np.add.at(bins, i, a[i] * 2)
    return a[i], a[::-1, i[:5] - 9], np.take_along_axis(a, a.argmax(1)[:, None], 1), a[i, i], counts, bins


def pieces(a, i):
    padded = np.pad(a, ((1, 0), (2, 3)))
    changed = a * 2
    changed[1::3, -7:] = a[1::3, :7]
    joined = np.concatenate([a[:, 5:], a[::-1, :3] + 1], axis=1)
    return padded, changed, joined, np.roll(a, 5, 1), np.cumsum(a, 0), np.cumsum(a[:, ::-1], 1), np.diff(i), np.tril(a)


@pytest.mark.usefixtures("guards", "each_width")
@pytest.mark.parametrize("program", [lookups, pieces])
def test_lookups_pieces_and_scans_touch_nothing_outside_their_buffers(program):
    positions = np.r_[0, 36, np.random.default_rng(0).integers(0, 37, 51)]
    assert_exact(program, integers(37, 43, dtype="float32"), positions, memory="100kB", threads=2)


@pytest.mark.usefixtures("guards")
def test_writes_to_arguments_touch_nothing_outside_them():
    def step(u, v):
        u += v[::-1]
        v[1:, ::2] = u[:-1, ::2] * 2

    ours, theirs = ([integers(37, 43, seed=seed) for seed in (0, 1)] for _ in range(2))
    tw.jit(step, strict=True)(*ours)
    step(*theirs)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize("wrong", [37, -38, 2**40, -(2**62)])
def test_a_computed_index_out_of_range_is_an_index_error_and_reads_nothing(wrong):
    function, a = tw.jit(lambda a, i: a[i + 1].sum(axis=0), strict=True), integers(37, 43)
    with pytest.raises(IndexError, match=f"index {wrong} is out of bounds for axis 0 with size 37"):
        function(a, np.array([3, wrong - 1, 5]))
