"""A maximum and its shifted exponential sums take one pass, and still give NumPy's answer."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, normal, plan_of, specs, steps_of
from tilewise.schedule.plan import Multiply


def shifted(z, axis=-1):
    return z - z.max(axis=axis, keepdims=True)


def logsumexp(z, axis=-1):
    return np.log(np.exp(shifted(z, axis)).sum(axis=axis)) + z.max(axis=axis)


def softmax(z):
    e = np.exp(shifted(z))
    return e / e.sum(axis=-1, keepdims=True)


def entropy(z):
    log_p = shifted(z) - np.log(np.exp(shifted(z)).sum(axis=-1, keepdims=True))
    return -(np.exp(log_p) * log_p).sum(axis=-1)


PROGRAMS = {
    "logsumexp": lambda z, v: logsumexp(z),
    "down the columns": lambda z, v: logsumexp(z.T, axis=0),
    "over all axes": lambda z, v: logsumexp(z, axis=None),
    "weighted mean": lambda z, v: (softmax(z) * v[:, 0]).sum(axis=-1),
    "attention": lambda z, v: softmax(z) @ v,
    "two sets of values": lambda z, v: (softmax(z) @ v, softmax(z) @ v[:, :11] ** 2, logsumexp(z)),
    "entropy": lambda z, v: entropy(z),
}


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "two sets of values"])
def test_the_scores_are_computed_once_although_no_row_of_them_fits(name):
    def program(q, k, v):
        return PROGRAMS[name](q @ k.T, v)

    shapes = specs((600, 512), (500_000, 512), (500_000, 16))
    if name == "over all axes":
        shapes = specs((500_000, 512), (600, 512), (600, 16))
    assert tw.jit(program, memory="1500kB", threads=1, strict=True).explain(*shapes).recompute < 1.05


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("length", "dtype"), [(4096, "float32"), (2579, "float32"), (2579, "float64")])
def test_streamed_sums_are_as_accurate_as_numpys(name, length, dtype):
    z, v = 10 * normal(131, length, dtype=dtype) + 1000, normal(length, 23, dtype=dtype)
    assert_as_accurate(PROGRAMS[name], z, v, memory="200kB", times=8)


@pytest.mark.parametrize("name", ["logsumexp", "attention", "entropy"])
def test_stretches_of_infinities_and_nans_give_what_numpy_gives(name):
    z, v = normal(131, 2579, dtype="float32"), normal(2579, 23, dtype="float32")
    z[0, :2000] = z[1, 100:] = z[2] = z[3, 700] = -np.inf
    z[4, 1500], z[5, 2578], z[6, :600] = np.inf, np.nan, -3e38
    assert_as_accurate(PROGRAMS[name], z, v, memory="200kB", times=8)


def test_a_weighted_sum_may_take_only_the_first_rows_of_a_maximum():
    def program(z, w):
        top = z.max(axis=1, keepdims=True)
        return top, (np.exp(z[:3] - top[:3]) * w).sum(axis=1)

    assert_as_accurate(program, normal(131, 2048), normal(3, 2048), times=8)


def test_two_softmaxes_may_weight_each_other():
    def program(a, b):
        return [
            (np.exp(shifted(z)) * (other > other.max(axis=1)[:, None] - 1)).sum(axis=1) for z, other in [(a, b), (b, a)]
        ]

    assert_as_accurate(program, normal(131, 2048), normal(131, 2048, seed=1), times=8)


def test_an_axis_that_no_stretch_divides_is_streamed_and_not_held_in_thin_panels(monkeypatch):
    monkeypatch.setenv("TILEWISE_CPU", "haswell")
    plan = plan_of(lambda q, k: entropy(q @ k.T), *specs((13_000, 256), (101_441, 256)), memory="32MB")
    for step in steps_of(plan, Multiply):
        assert step.extents[0] >= 96
        assert step.results[0].extents[1] < 20_000
