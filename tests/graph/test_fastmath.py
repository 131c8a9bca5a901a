"""`fastmath` gives up NumPy's bits for speed, and only where it is asked for."""

import numpy as np

import tilewise as tw
from support import normal, plan_of, steps_of
from tilewise.schedule.plan import Multiply


def distances(x, y):
    return np.sum((x[:, None] - y) ** 2, axis=-1)


def test_distances_become_a_matrix_product_that_is_never_negative():
    x = normal(200, 32) + 3
    assert steps_of(plan_of(distances, x, x, fastmath=True), Multiply)
    assert not steps_of(plan_of(distances, x, x), Multiply)
    got = tw.jit(distances, strict=True, fastmath=True)(x, x)
    np.testing.assert_allclose(got, distances(x, x), atol=1e-11)
    assert got.min() >= 0


def test_a_program_without_fastmath_does_not_take_the_code_of_one_with_it():
    def scaled(x, norms):
        return x / 3 + x * x / norms[:, None]

    x, norms = normal(300, 200), normal(300) + 9
    loose = tw.jit(scaled, strict=True, fastmath=True)(x, norms)
    np.testing.assert_allclose(loose, scaled(x, norms), atol=1e-14)
    assert (loose != scaled(x, norms)).any()
    np.testing.assert_array_equal(tw.jit(scaled, strict=True)(x, norms), scaled(x, norms))
