"""An operand that lies across a fused loop is turned in squares, and gives what a gather would."""

import numpy as np
import pytest

from support import assert_exact, integers, kernels_of, plan_of, steps_of
from tilewise.schedule.plan import Multiply
from tilewise.schedule.sizing import Tiling
from tilewise.schedule.tiles import TileSearch


def turned(function, *arrays):
    """The most operands that any step turns."""
    return max(sum(address.turned for address in kernel.addresses) for kernel in kernels_of(function, *arrays))


def mixed(a, b):
    return a * 3 + b.T


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", ["float64", "float32", "int16", "uint8"])
def test_squares_and_edges_of_each_size_of_element(dtype):
    for rows, columns in ((16, 32), (37, 53), (67, 33)):
        a, b = integers(rows, columns, dtype=dtype), integers(columns, rows, dtype=dtype, seed=1)
        assert turned(mixed, a, b) == 1
        assert_exact(mixed, a, b)


def test_booleans_and_reversed_columns():
    def choose(a, mask):
        return np.where(mask[::-1].T, a, -a)

    a, mask = integers(41, 59), integers(59, 41, seed=1) > 0
    assert turned(choose, a, mask) == 1
    assert_exact(choose, a, mask)


@pytest.mark.usefixtures("each_width")
def test_several_operands_of_a_sum():
    def overlap(a, b, c):
        return np.sum(a * a[::-1] * a[:, ::-1] * a[::-1, ::-1] + b.swapaxes(1, 2) * c.swapaxes(1, 2))

    a, b, c = integers(3, 45, 70), integers(3, 70, 45, seed=1), integers(3, 70, 45, dtype="float32", seed=2)
    assert turned(overlap, a, b, c) == 2
    assert_exact(overlap, a, b, c)


@pytest.mark.parametrize("sizes", [{0: 32}, {1: 32}, {0: 16, 1: 16}])
def test_a_last_tile_may_be_smaller_than_a_square(monkeypatch, sizes):
    monkeypatch.setattr(TileSearch, "final", lambda search, _: search.evaluate(Tiling(sizes, 1)))
    a, b = integers(35, 34), integers(34, 35, seed=1)
    assert turned(lambda a, b: a - b.T, a, b) == 1
    assert_exact(lambda a, b: a - b.T, a, b)


def test_a_tile_too_wide_for_the_buffer_is_gathered(monkeypatch):
    monkeypatch.setattr(TileSearch, "final", lambda search, _: search.untiled)
    a, b = integers(20, 900), integers(900, 20, seed=1)
    assert turned(mixed, a, b) == 0
    assert_exact(mixed, a, b)


def test_a_padded_transpose_reads_nothing_outside_its_array():
    def framed(a, b):
        return a + np.pad(b.T, 5)

    a, b = integers(50, 60), integers(50, 40, seed=1)
    assert turned(framed, a, b) == 0
    assert_exact(framed, a, b)


@pytest.mark.parametrize(("depth", "innermost"), [(40, 40), (11, 36)])
def test_a_product_and_its_reader_turn_whichever_is_smaller(depth, innermost):
    def update(u, t, v):
        return u + np.einsum("kab,qk->qba", t, v)

    u, t, v = integers(24, 40, 36), integers(depth, 36, 40, seed=1), integers(24, depth, seed=2)
    (product,) = steps_of(plan_of(update, u, t, v), Multiply)
    assert product.value.shape[product.axes.columns[-1]] == innermost
    assert_exact(update, u, t, v)
