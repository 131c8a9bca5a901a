"""Several results of one large unstored value share a pass over it."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, assert_exact, integers, normal, specs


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
