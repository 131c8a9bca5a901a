"""Several results of one large unstored value, or of one large argument, share a pass over it."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, assert_exact, integers, normal, plan_of, specs
from tilewise import ir
from tilewise.schedule.plan import Space, Step


def _antisymmetric(x, y):
    w = np.einsum("ia,jka->ijk", x, y)
    for _ in range(2):
        w = w - w.transpose(1, 0, 2) - w.transpose(2, 1, 0)
    return w


def _one_result(x, y):
    return np.einsum("ijk,ia->jka", _antisymmetric(x, y), x)


def _four_results(x, y):
    w = _antisymmetric(x, y)
    return np.einsum("ijk,jka->ia", w, y), np.einsum("ijk,ia->jka", w, x), (w * w).sum(2), abs(w).max((0, 1))


@pytest.mark.parametrize(("function", "threads"), [(_one_result, 2), (_four_results, 1), (_four_results, 2)])
def test_an_orbit_may_mix_kept_and_reduced_axes_of_several_results(function, threads):
    x, y = integers(150, 12), integers(150, 150, 12)
    assert tw.jit(function, memory="16MB", threads=threads).explain(x, y).recompute < 1.1
    assert_exact(function, x, y, memory="16MB", threads=threads)


def test_reductions_that_wait_for_one_another_through_small_values_share_a_pass():
    def moments(x, y):
        z = x @ y.T
        scale = np.sqrt(np.sum(z * z, axis=1, keepdims=True))
        centre = np.sum(np.tanh(z / scale), axis=1, keepdims=True) / 3
        return (x / scale + centre).T @ x

    assert tw.jit(moments, memory="16MB", threads=2).explain(*specs((4000, 128), (9000, 128))).recompute < 1.1
    assert_as_accurate(moments, normal(600, 32), normal(900, 32), memory="1MB", threads=2)


def _passes(function, *args):
    """Over the first argument."""

    def reads_it(phase):
        buffers = (buffer for step in ir.walk(phase) if isinstance(step, Step) for buffer in step.operands)
        return any((buffer.space, buffer.position) == (Space.ARGUMENT, 0) for buffer in buffers)

    return sum(map(reads_it, plan_of(function, *args, memory="16MB").phases))


def _centred_in_place(x, w):
    x -= x.max(1, keepdims=True)
    return x


ROW_BY_ROW = {
    "normal equations": lambda x, w: x.T @ np.abs(x @ w),
    "both products": lambda x, w: (x @ w, x.T @ np.arange(20_011.0)),
    "range": lambda x, w: (x - x.min(1, keepdims=True)) / (x.max(1, keepdims=True) + 100),
    "winners": lambda x, w: (x == x.max(1, keepdims=True)).sum(0),
    "thin products": lambda x, w: x.T @ (x @ (w[:, None] * np.arange(8.0))),
    "in place": _centred_in_place,
}


@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512"])
@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_steps_that_read_the_same_rows_of_a_large_argument_share_a_pass(name, cpu, monkeypatch):
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    function, x, w = ROW_BY_ROW[name], integers(20_011, 301), integers(301)
    assert _passes(function, x, w) == 1
    got, wanted = tw.jit(function, strict=True, memory="16MB", threads=2)(x.copy(), w), function(x, w)
    np.testing.assert_equal(got, wanted)


def test_steps_that_need_all_of_each_others_rows_or_read_other_ones_keep_their_passes():
    x, w = specs((20_000, 300), (300,))
    assert _passes(lambda x, w: x @ (x.T @ x[:, 0]), x, w) == 2
    assert _passes(lambda x, w: x[10_000:].T @ (x[:10_000] @ w), x, w) == 2
