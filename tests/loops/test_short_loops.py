"""A kernel of short loops is compiled for their lengths, and for nothing that a long axis decides."""

import numpy as np
import pytest

from support import assert_exact, integers, kernels_of, plan_of, specs, steps_of
from tilewise.loops import short_loops
from tilewise.schedule.plan import Multiply


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(short_loops, "_LEAST_INSTRUCTIONS", 0)


def along_each_axis(u, d):
    return np.einsum("il,elj->eij", d, u) * u + np.einsum("jl,eil->eij", d, u)


@pytest.mark.usefixtures("each_width", "at_any_size")
@pytest.mark.parametrize(("order", "dtype"), [(5, "float64"), (8, "float32"), (11, "int16"), (15, "float32")])
def test_a_small_matrix_along_each_axis(order, dtype):
    u, d = integers(203, order, order, dtype=dtype), integers(order, order, dtype=dtype, seed=1)
    assert any(kernel.lengths for kernel in kernels_of(along_each_axis, u, d))
    assert_exact(along_each_axis, u, d)


@pytest.mark.usefixtures("each_width", "at_any_size")
@pytest.mark.parametrize("view", [lambda x: x[:, :13], lambda x: x[::-1, 12::-1], lambda x: x[:, ::2]])
def test_short_rows_with_gaps_between_them(view):
    def centred(x):
        return x - x.max(axis=1, keepdims=True), x.argmin(axis=1), np.cumsum(x, axis=1)

    x = view(integers(301, 26, dtype="float32"))
    assert any(kernel.lengths for kernel in kernels_of(centred, x))
    assert_exact(centred, x)


def test_a_short_axis_goes_in_blocks_of_equal_size(monkeypatch):
    monkeypatch.setenv("TILEWISE_CPU", "skylake-avx512")
    (kernel,) = kernels_of(np.matmul, *specs((50_000, 9, 9), (50_000, 9, 9)))
    assert kernel.block == 9
    assert [length for _, length in kernel.lengths] == [9, 9, 9]


def test_neither_the_length_of_a_long_axis_nor_a_stride_over_it_is_built_in():
    def weighted(x, w):
        return (x * w[:, None]).max(axis=0)

    for length in (2_000_003, 3_000_017):
        (kernel,) = kernels_of(weighted, *specs((7, length), (7,)))
        assert [n for _, n in kernel.lengths + kernel.known] == [7, 4]


def test_little_work_and_long_innermost_loops_keep_the_general_kernel():
    assert not any(kernel.lengths for kernel in kernels_of(np.matmul, *specs((50, 9, 9), (50, 9, 9))))
    assert not any(kernel.lengths for kernel in kernels_of(lambda x: x.max(axis=2), *specs((12, 999, 999))))


@pytest.mark.parametrize(("side", "products"), [(15, 0), (16, 1)])
def test_only_a_matrix_with_a_longer_side_goes_to_the_matrix_kernel(side, products):
    assert len(steps_of(plan_of(np.matmul, *specs((100_000, side), (side, side))), Multiply)) == products
