"""A product skips what a mask hides, and gives NumPy's answer all the same."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, assert_exact, integers, normal, plan_of, steps_of
from tilewise.schedule.plan import Multiply

pytestmark = pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")


def causal_attention(q, k, v):
    position = np.arange(q.shape[-2])
    scores = np.where(position[:, None] >= position, q @ k.swapaxes(-1, -2), -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


def skipping(function, *args, **options):
    """For each product, whether it leaves out columns, and whether it looks for zeros."""
    steps = steps_of(plan_of(function, *args, **options), Multiply)
    return {(step.axes.needed is not None, step.axes.seeks_zeros) for step in steps}


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize(("heads", "length", "memory"), [(3, 397, "1GB"), (2, 601, "300kB"), (1, 3100, "4MB")])
def test_causal_attention_cuts_both_products_short(heads, length, memory):
    q, k, v = (normal(heads, length, 19, dtype="float32", seed=seed) for seed in range(3))
    assert skipping(causal_attention, q, k, v, memory=memory) >= {(True, False), (False, True)}
    assert_as_accurate(causal_attention, q, k, v, memory=memory)


def test_a_softmax_is_searched_for_zeros_only_if_something_may_mask_it():
    def attention(q, k, v, bias=0):
        scores = q @ k.T / 4 + bias
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) @ v

    q = normal(900, 19)
    assert skipping(attention, q, q + 1, q + 2) == {(False, False)}
    for bias in normal(900), normal(900, 900):
        assert (False, True) in skipping(attention, q, q + 1, q + 2, bias)


MASKS = {
    "tril": lambda s, i, j: np.tril(s, 3),
    "tri": lambda s, i, j: np.where(np.tri(*s.shape, -40, dtype=bool), s, 7),
    "the other arm": lambda s, i, j: np.where(j > i + 100, -1, s),
    "a window": lambda s, i, j: np.where(i >= j, np.where(i - j < 50, s, 1), 2),
    "a sum": lambda s, i, j: np.where(j < i, s * s, 0).sum(axis=1),
}


@pytest.mark.parametrize("memory", ["1GB", "60kB"])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_product_that_is_read_on_one_side_of_a_diagonal_is_exact_there(mask, memory):
    def function(a, b):
        return mask(a @ b, np.arange(len(a))[:, None], np.arange(b.shape[1]))

    a, b = integers(331, 70), integers(70, 457)
    assert skipping(function, a, b, memory=memory) == {(True, False)}
    assert_exact(function, a, b, memory=memory)


@pytest.mark.parametrize(
    "use",
    [
        lambda s: (np.tril(s), s),
        lambda s: np.tril(s) + s.max(),
        lambda s: np.tril(s) + np.tril(s, 9),
        lambda s: np.tril(s) + np.tril(s.T),
        np.triu,
        lambda s: np.where(np.arange(400)[:, None] >= np.arange(400) // 2, s, 0),
    ],
)
def test_a_product_that_is_also_needed_beyond_the_diagonal_has_those_elements(use):
    assert_exact(lambda a, b: use(a @ b), integers(400, 70), integers(70, 400))


@pytest.mark.parametrize("memory", ["1GB", "200kB"])
def test_zeros_still_meet_an_infinity_or_a_nan(memory):
    def function(a, b):
        return np.tril(a) @ b

    a, b = integers(500, 500), integers(500, 40)
    assert skipping(function, a, b, memory=memory) == {(False, True)}
    for value in (1, np.inf, 1, np.nan):
        b[480, 7] = value
        assert_exact(function, a, b, memory=memory)
    assert np.isnan(tw.jit(function, strict=True, memory=memory)(a, b)[:, 7]).all()
