"""Fused loops give NumPy's bits at every vector width, and touch nothing outside their arrays."""

import ctypes
import itertools
import mmap
import platform
import re
import sys

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, assert_exact, integers, kernels_of, normal, plan_of, steps_of
from tests.fuzzing.differential import everything_staggered
from tilewise import images, ir
from tilewise.graph.scalar import DTYPES, OPS
from tilewise.ir.builder import Builder
from tilewise.llvm import machine
from tilewise.llvm.text import module_text
from tilewise.loops.kernel import invocation
from tilewise.schedule.plan import Compute
from tilewise.trace import cache

EXACT = [
    *("add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "fabs", "square", "reciprocal"),
    *("sqrt", "copysign", "sign", "maximum", "minimum", "fmax", "fmin", "floor_divide", "remainder", "fmod"),
    *("floor", "ceil", "trunc", "rint", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("heaviside", "nextafter", "spacing", "deg2rad", "rad2deg", "gcd", "lcm", "bitwise_count"),
    *("isnan", "isinf", "isfinite", "signbit", "invert", "left_shift", "right_shift", "logical_not"),
    *(f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor")),
]


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype[0] == "f":
        info = np.finfo(dtype)
        values = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 1e17, info.max, info.tiny, info.smallest_subnormal, np.inf]
        return np.array([*values, *(-float(v) for v in values), np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 8, 31, 40, 64, info.max, info.max - 1]
    return np.array(values + ([-1, -2, -7, info.min, info.min + 1] if info.min else []), dtype)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", sorted(DTYPES))
def test_exact_operations_give_numpys_bits_on_awkward_values(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    ufuncs = [getattr(np, n) for n in EXACT if OPS[n].result_dtype(*[dtype] * getattr(np, n).nin)]

    def everything(x, y):
        return [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs]

    with np.errstate(all="ignore"):
        results = zip(ufuncs, tw.jit(everything, strict=True)(x, y), everything(x, y), strict=True)
    for ufunc, got, wanted in results:
        np.testing.assert_array_equal(got, wanted, strict=True, err_msg=ufunc.__name__)
        # Which of two zeros is the larger is NumPy's own platform's choice.
        if wanted.dtype.kind == "f" and not any(word in ufunc.__name__ for word in ("max", "min")):
            numbers = ~np.isnan(wanted)
            np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]), ufunc.__name__)


@pytest.mark.parametrize("dtype", sorted(DTYPES))
def test_casts_give_numpys_values(dtype):
    x = np.array([0, 0.75, 1, 2.5, 100, 127.9], dtype) if dtype[0] == "f" else awkward(dtype)
    assert_exact(lambda x: [x.astype(other) for other in sorted(DTYPES)], x)


def test_separate_operations_are_not_fused_or_reassociated():
    a, b = normal(1000), normal(1000, seed=1)
    assert_exact(lambda a, b: (a * b - b * a, a * b + a, (a + 1e17) - 1e17, a / 3, a / 4), a, b)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_argmax_keeps_the_first_of_tied_values_and_of_nans_across_lanes_tiles_and_threads(dtype):
    x = integers(523, 1031, dtype=dtype)
    if dtype != "int8":
        x[5, [700, 900]], x[[200, 400], 9], x[7], x[:, 11] = np.nan, np.nan, -np.inf, np.inf

    def extremes(x):
        return [
            f(v, axis=axis) for f in (np.argmax, np.argmin, np.max) for v in (x, x[8:, 12:].T) for axis in (0, None)
        ]

    assert_exact(extremes, x, threads=3)


def test_a_long_float32_sum_does_not_stall():
    assert tw.jit(np.sum, strict=True, threads=1)(np.broadcast_to(np.float32(1), 20_000_000)) == 20_000_000


@pytest.mark.parametrize("threads", [1, 2])
def test_long_sums_are_about_as_accurate_as_pairwise_ones(threads):
    x = np.random.default_rng(0).random(6_000_000, np.float32)
    assert_as_accurate(lambda x: (x.sum(), x @ x, x.reshape(-1, 3).T.copy().sum(axis=1)), x, threads=threads)


def test_a_sum_with_infinities_is_numpys():
    x = np.ones((3, 5000))
    x[0, 10], x[1, [10, 4000]], x[2, 4999] = np.inf, (np.inf, -np.inf), -np.inf
    assert_exact(lambda x: x.sum(axis=1), x)


def guarded(values, at_end):
    """A copy of an array that touches a page which may not be read."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (start, start + mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    array = np.ndarray(values.shape, values.dtype, memory, mmap.PAGESIZE + at_end * (size - values.nbytes))
    array[...] = values
    return array


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.usefixtures("each_width")
def test_no_load_reaches_past_either_end_of_an_argument():
    def program(a, b):
        return a + b, a[::-1, ::2] * 2, a.sum(0), a.max(1), a.T.reshape(-1) - b.ravel(), a @ b.T, a.T @ b

    for at_end, dtype in itertools.product((False, True), ("float32", "float64")):
        assert_exact(program, *(guarded(integers(37, 43, dtype=dtype, seed=seed), at_end) for seed in (0, 1)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.usefixtures("each_width")
def test_the_last_lanes_of_a_reversed_or_stepping_read_end_with_the_argument():
    def reads(x):
        return x[::2] * 2, x[::-1] * 3, x[(len(x) - 1) % 3 :: 3] * 4, x[(len(x) - 1) % 4 :: 4] * 5

    function = tw.jit(reads, strict=True)
    for at_end, length in itertools.product((False, True), range(131, 165, 2)):
        x = guarded(integers(length, dtype="float32"), at_end)
        for ours, theirs in zip(function(x), reads(x), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def anchors(function, *args):
    return [kernel.anchor for kernel in kernels_of(function, *args)]


def three_rows(u):
    return u[2:, 3:-2] + u[:-2, 3:-2] * u[1:-1, 3:-2]


def rolled_rows(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) * u + np.roll(u, 1, 1)


def added_rows(u, out):
    out += u[2:] + u[:-2] * u[1:-1]
    return out


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
def test_an_aligned_loop_has_the_same_results_wherever_its_array_starts(dtype):
    values = integers(9, 1088, dtype=dtype)
    assert anchors(three_rows, values) != [None] != anchors(added_rows, values, values[2:].copy())
    memory = np.zeros(values.nbytes + 64, "uint8")
    for start in range(0, 64, values.itemsize):
        u = np.ndarray(values.shape, dtype, memory, start)
        u[...] = values
        assert_exact(three_rows, u)
        assert_exact(rolled_rows, u)
        out = tw.jit(added_rows, strict=True)(u, np.ones_like(u[2:]))
        np.testing.assert_array_equal(out, added_rows(u, np.ones_like(out)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("at_end", [False, True])
def test_the_first_and_last_vectors_of_an_aligned_loop_stay_within_the_argument(at_end):
    def three_apart(x):
        return x[64:] + x[32:-32] * x[:-64]

    for length in (1001, 1006):
        x = guarded(integers(length, dtype="float32"), at_end)
        assert anchors(three_apart, x) != [None]
        assert_exact(three_apart, x)


@pytest.mark.parametrize("shape", [(1000, 1001), (1000, 16)])
def test_rows_that_are_aligned_differently_or_are_short_have_no_anchor(shape):
    assert anchors(three_rows, tw.spec(shape, "float32")) == [None]


def test_a_loop_prefetches_each_large_stream_once_and_no_small_one(monkeypatch):
    def leading(length, last=np.negative):
        x = tw.spec((length,), "float64")
        plan = plan_of(lambda x, y: last(x[2:] + x[1:-1] + x[:-2] * y[2:]), x, x)
        (step,) = steps_of(plan, Compute)
        return sum(address.ahead > 0 for address in invocation(step, plan.target).kernel.addresses)

    monkeypatch.setenv("TILEWISE_CPU", "haswell")
    assert (leading(10**9), leading(10**3), leading(10**3, np.exp)) == (3, 0, 0)
    assert (leading(10**5), leading(10**5, np.exp)) == (0, 3)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x[:, ::2] + x[:, 1::2], 1),
        (lambda x: x[:, 1:-1] * 2, 1),
        (lambda x: x[::2] + x[1::2], 2),
        (lambda x: np.concatenate([x[:, 32:], -x[:, :32]], 1), 2),
        (lambda x: x[::2] * 2, 0),
        (lambda x: x[:, :20] * 2, 0),
    ],
)
def test_short_rows_are_prefetched_if_the_loop_reads_nearly_all_that_lies_between(function, count):
    plan = plan_of(function, tw.spec((10**7, 64), "float64"))
    (step,) = steps_of(plan, Compute)
    *operands, _ = invocation(step, plan.target).kernel.addresses
    assert sum(address.ahead > 0 for address in operands) == count


@pytest.mark.parametrize(("rows", "view", "fetched"), [(10**7, 7, True), (10**7, 5, False), (10**3, 7, False)])
def test_short_rows_that_the_lanes_reduce_are_prefetched_if_they_adjoin_and_are_many(rows, view, fetched):
    (kernel,) = kernels_of(lambda x: x[:, :view].max(axis=1), tw.spec((rows, 7), "float32"))
    operand, _ = kernel.addresses
    assert (operand.step, operand.ahead > 0) == (0, fetched)


def test_a_reduction_of_many_short_rows():
    assert_exact(lambda x: (x.max(axis=1), np.abs(x).sum(axis=1)), integers(700_001, 7, dtype="float32"))


def test_planes_that_a_stencil_reads_again_are_prefetched_later_than_those_from_memory(monkeypatch):
    def ahead(function, side):
        plan = plan_of(function, tw.spec((10**4, side, side), "float64"))
        (step,) = steps_of(plan, Compute)
        *operands, _ = (address.ahead for address in invocation(step, plan.target).kernel.addresses)
        return sorted("memory" if each > 1000 else "cache" for each in operands if each)

    monkeypatch.setenv("TILEWISE_CPU", "haswell")
    assert ahead(lambda u: u[2:] - 2 * u[1:-1] + u[:-2], 100) == ["cache", "cache", "memory"]
    assert ahead(lambda u: u[2:] - 2 * u[1:-1] + u[:-2], 1000) == ["memory"] * 3
    assert ahead(lambda u: u[5000:] - u[:5000], 100) == ["memory"] * 2


def in_place(x, w):
    x[:-1] = np.tanh(x[1:]) * np.cos(x[:-1])
    return x


STAGGERED = {
    "map": lambda x, w: np.exp(np.sin(x)) / np.log1p(x * x) + x**5,
    "sums": lambda x, w: (np.exp(-np.abs(x[:, None] - w)).sum(0), np.cos(x[:, None] * w).sum(1)),
    "argmax": lambda x, w: np.tanh(x[:, None] * w).argmax(0),
    "scan": lambda x, w: np.cumsum(np.exp(-np.abs(x[:, None] * w)), axis=0),
    "lookup": lambda x, w: np.exp(w[(np.abs(np.tanh(x)) * 40).astype(np.int64)]),
    "quotient": lambda x, w: np.exp(1000 // ((np.abs(np.tanh(x)) * 3).astype(np.int64) - 1) / 1e3),
    "pieces": lambda x, w: np.tanh(np.concatenate([np.sin(x), np.exp(w)])),
    "in place": in_place,
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", STAGGERED)
def test_staggering_changes_no_bit_and_reads_nothing_further(name, monkeypatch):
    def results(length):
        x = normal(length)
        x[::17] *= 1e18  # These take the rare paths.
        cache.clear()
        got = tw.jit(STAGGERED[name], strict=True)(guarded(x, True), guarded(normal(41, seed=1), True))
        return [each.tobytes() for each in (got if isinstance(got, tuple) else [got])]

    lengths, functions, write = (33, 64, 65, 300), [], images.fused_function
    wanted = [*map(results, lengths)]
    monkeypatch.setattr(images, "fused_function", lambda *given: functions.append(write(*given)) or functions[-1])
    with everything_staggered():
        assert [*map(results, lengths)] == wanted
    cache.clear()
    assert name == "pieces" or "carried" in ir.format_tree(functions)


def test_only_much_work_in_long_loops_is_staggered():
    def is_staggered(rows, terms):
        plan = plan_of(lambda x, y: np.exp(x[:, None] * y).sum(1), tw.spec((rows,)), tw.spec((terms,)))
        return any(invocation(step, plan.target).kernel.staggered for step in steps_of(plan, Compute))

    assert (is_staggered(10**4, 10**4), is_staggered(100, 1000), is_staggered(10**7, 7)) == (True, False, False)


def test_a_new_length_needs_a_new_plan_but_no_new_code(monkeypatch):
    function = tw.jit(lambda q, k: np.tanh(q @ k.T).sum(axis=1), strict=True, threads=1)
    function(normal(101, 32), normal(103, 32))
    monkeypatch.setattr(images, "fused_function", None)
    monkeypatch.setattr(images, "matrix_function", None)
    q, k = normal(109, 32), normal(107, 32)
    np.testing.assert_allclose(function(q, k), np.tanh(q @ k.T).sum(axis=1))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86's assembly")
def test_vectors_are_spilled_to_an_aligned_stack():
    b = Builder()
    x, n = b.param("x", "ptr"), b.param("n", "int64")
    values = [b.load(x, 32 * number, "float64", 4) for number in range(40)]
    with b.loop(0, n) as i:
        for value in values:
            b.store(x, i, b.load(x, i, "float64", 4) / value)
    code = machine.assembly(module_text([b.function("f")], False), machine.describe())
    assert re.search(r"andq\s+\$-64, %rsp", code)
    assert not re.search(r"movup[sd].*\(%rsp\)", code)
