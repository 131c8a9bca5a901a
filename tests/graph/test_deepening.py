"""A sum of shallow products is one product, where that copies little and no exact cancellation is lost."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, assert_exact, integers, normal, plan_of, specs
from tilewise.graph import nodes
from tilewise.graph.nodes import Contract

N = 2053


def depths(function, *arrays):
    operations = nodes.operations(plan_of(function, *arrays).graph)
    return sorted(each.reduced for each in operations if isinstance(each, Contract))


def factors(make, *lengths):
    return [make(N, depth, seed=2 * n + side) for n, depth in enumerate(lengths) for side in (0, 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c, d: a @ b.T + c @ d.T,
        lambda a, b, c, d: a @ b.T - c @ d.T,
        lambda a, b, c, d: c @ d.T - a @ b.T,
        lambda a, b, c, d: np.abs((a @ b.T).T - c @ d.T).max(0),
    ],
)
def test_either_sign_in_either_order(function):
    arrays = factors(integers, 9, 5)
    assert depths(function, *arrays) == [(14,)]
    assert_exact(function, *arrays)


def test_batches_several_summed_axes_and_a_third_term():
    def residual(a, b, c, d):
        first = np.einsum("nikl,njlk->nij", a, b, optimize=True) - np.einsum("njk,nik->nij", c, d, optimize=True)
        return np.sum((first + np.einsum("nik,njk->nij", a[..., 0, :], c[..., 2:], optimize=True)) ** 2, axis=1)

    arrays = integers(2, 2400, 1, 5), integers(2, 2500, 5, 1), integers(2, 2500, 7), integers(2, 2400, 7)
    assert depths(residual, *arrays) == [(17,)]
    assert_exact(residual, *arrays, memory="4MB")


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_error_is_that_of_one_sum_whichever_product_is_the_larger(scale):
    a, b, c, d = factors(normal, 9, 5)
    arrays = [each.astype("float32") for each in (a * scale, b, c, d)]
    assert_as_accurate(lambda a, b, c, d: c @ d.T - a @ b.T, *arrays, times=2)


def test_products_that_may_be_the_same_numbers_cancel_exactly():
    u, v = factors(normal, 7)
    skew = tw.jit(lambda u, v, w: u @ v.T - w @ u.T, strict=True)(u, v, v.copy())
    np.testing.assert_array_equal(skew, -skew.T)


def test_products_stay_apart_if_one_is_needed_by_itself_or_the_operands_are_large():
    def both(a, b, c, d):
        return (first := a @ b.T) + c @ d.T, first.sum()

    assert depths(both, *factors(integers, 9, 5)) == [(5,), (9,)]
    wide = specs((10**5, 100), (64, 100), (10**5, 64), (64, 64))
    assert depths(lambda x, w, h, u: x @ w.T + h @ u.T, *wide) == [(64,), (100,)]
