"""A variance over a long axis takes one pass, and is as good as NumPy's two."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, assert_exact, integers, normal, plan_of, steps_of
from tilewise.graph.nodes import Reduce
from tilewise.schedule.plan import Compute

CASES = [
    ((4_300_003,), None),
    ((8_501, 499), 0),
    ((8_501, 499), None),
    ((30, 150_001), 1),
    ((91, 16, 55, 55), (0, 2, 3)),
]


def merges_moments(function, *args):
    values = (step.value for step in steps_of(plan_of(function, *args), Compute))
    return any(isinstance(value, Reduce) and value.folds[0].reducer == "moments" for value in values)


@pytest.mark.parametrize(("shape", "axis"), CASES)
@pytest.mark.parametrize(("dtype", "mean"), [("float64", 0), ("float64", 1e9), ("float32", 0), ("float32", 3e3)])
def test_it_is_accurate_also_beside_a_large_mean(shape, axis, dtype, mean):
    def statistics(x):
        return x.var(axis), x.std(axis, ddof=1), x.mean(axis) + 1

    x = normal(*shape, dtype=dtype) + np.dtype(dtype).type(mean)
    assert merges_moments(statistics, x)
    assert_as_accurate(statistics, x, threads=2)


def test_the_mean_beside_it_is_still_a_plain_sum():
    x = integers(8_501, 499)
    assert merges_moments(lambda x: x.var(0), x)
    assert_exact(lambda x: x.mean(0) + (x.var(0) < 0), x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_has_numpys_special_values_and_is_never_negative(dtype):
    x = normal(8_501, 499, dtype=dtype)
    x[77, 0], x[8_500, 1], x[5, 2], x[[3, 4_000], 3] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    x[:, 4] *= np.finfo(dtype).max ** 0.75
    x[:, 5:100] = x[0, 5:100]
    got = tw.jit(lambda x: x.std(0), strict=True)(x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got[:5], x.std(0)[:5])
    assert (got[5:100] <= np.finfo(dtype).eps * np.abs(x[0, 5:100])).all()


def test_a_standardised_array_and_the_variance_of_an_unstored_one_are_numpys():
    assert_as_accurate(lambda x: (x - x.mean(0)) / x.std(0), normal(8_501, 499), memory="1MB")
    assert_as_accurate(lambda x, y: np.abs(x[:, None] - y).var(), normal(2_101), normal(2_003, seed=1), memory="1MB")


def test_a_short_axis_and_one_whose_stretches_would_be_spread_out_keep_two_sums():
    assert not merges_moments(lambda x: x.var(1), tw.spec((10_000, 1_000)))
    assert not merges_moments(lambda x: x.var(0), tw.spec((100, 100_000)))
    assert not merges_moments(lambda x: x.var(), np.empty((500, 40_000), order="F"))
