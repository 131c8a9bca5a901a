"""Maps with a tiny last axis are woven: one pass, with the vector on a long axis, and NumPy's bits."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_exact, integers, normal, plan_of, steps_of
from tilewise.loops.kernel import invocation
from tilewise.schedule.plan import Compute, Multiply
from tilewise.schedule.sizing import Tiling
from tilewise.schedule.tiles import TileSearch


def gaussian_integers(*shape, dtype="complex128", seed=0):
    return (integers(*shape, seed=seed) + 1j * integers(*shape, seed=seed + 1)).astype(dtype)


def stacked(count):
    def function(x, y):
        shared = x * y - x
        return np.stack([shared, shared + y, x, -shared][:count], axis=-1)

    return function


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_stack_is_one_step_that_stores_whole_vectors(count):
    for dtype in ("float64", "float32", "int16"):
        x, y = integers(5, 211, dtype=dtype), integers(211, dtype=dtype, seed=1)
        plan = plan_of(stacked(count), x, y)
        (step,) = steps_of(plan, Compute)
        assert invocation(step, plan.target).kernel.interleaves
        assert_exact(stacked(count), x, y)


def test_both_parts_of_a_complex_result_share_their_arithmetic():
    def wave(x, z):
        return np.exp(np.sqrt(x * x + 1)) * z

    x, z = normal(5000), gaussian_integers(5000)
    report = tw.jit(wave, strict=True).explain(x, z)
    assert len(steps_of(report.plans[0], Compute)) == 1
    assert report.recompute <= 1
    np.testing.assert_allclose(tw.jit(wave, strict=True)(x, z), wave(x, z), rtol=1e-14)


@pytest.mark.usefixtures("each_width")
def test_points_are_woven_in_any_layout_and_in_place():
    def function(x, y, into):
        into *= y[:, :1]
        return np.cross(x, y), x - y[:, ::-1] * x.sum(axis=1, keepdims=True), x > y[:, 1:2], into

    x, y = integers(1003, 3, dtype="float32"), integers(1003, 3, dtype="float32", seed=1)
    for arrange in (np.copy, np.asfortranarray, lambda a: a.repeat(2, axis=0)[::2], lambda a: a[::-1].copy()[::-1]):
        got = tw.jit(function, strict=True)(arrange(x), y, arrange(x))
        for ours, theirs in zip(got, function(x, y, x.copy()), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_tile_may_have_only_some_of_the_strands(size, monkeypatch):
    def search(self, allowance_bytes):
        axes = range(len(self.nest.axes))
        return self.evaluate(Tiling({a: size if self.nest.extent(a) == 4 else 100 for a in axes}, self.threads))

    monkeypatch.setattr(TileSearch, "_search", search)
    x, y = integers(1000 + size), integers(1000 + size, seed=1)
    (step,) = steps_of(plan_of(stacked(4), x, y), Compute)
    assert (step.order.woven, step.extents[1]) == (1, size)
    assert_exact(stacked(4), x, y)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 5000, 1), (300, 211, 1), (3, 211, 300), (700, 2, 40)])
def test_a_thin_complex_product_expands_neither_operand(rows, depth, columns, dtype):
    def products(a, b):
        return a @ b, a.conj() @ b, a @ b.conj(), a.conj() @ b.conj()

    a, b = gaussian_integers(rows, depth, dtype=dtype), gaussian_integers(depth, columns, dtype=dtype, seed=2)
    plan = plan_of(np.matmul, a, b)
    assert not steps_of(plan, Multiply)
    assert all(step.value.size not in (3 * a.size, 3 * b.size) for step in steps_of(plan))
    assert_exact(products, a, b)


@pytest.mark.usefixtures("each_width")
def test_strands_that_read_each_other_are_overwritten_in_place_without_a_copy():
    def function(points, z):
        points[...] = np.stack([points[:, 1] * 2, points[:, 2] - points[:, 0], points[:, 0]], axis=-1)
        z *= 1j

    ours, theirs = ([integers(40_001, 3), gaussian_integers(40_001)] for _ in range(2))
    tw.jit(function, strict=True, memory="100kB")(*ours)
    function(*theirs)
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_tiles_keep_the_strands_together():
    def rotated(x, angle):
        result, (even, odd) = np.empty_like(x), (x[..., ::2], x[..., 1::2])
        result[..., ::2] = even * np.cos(angle) - odd * np.sin(angle)
        result[..., 1::2] = even * np.sin(angle) + odd * np.cos(angle)
        return result

    plan = plan_of(rotated, tw.spec((16, 512, 12, 64), "float32"), tw.spec((512, 1, 32), "float32"))
    assert invocation(steps_of(plan, Compute)[-1], plan.target).kernel.interleaves
