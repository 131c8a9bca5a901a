"""The ends of a sort compile as one streaming reduction, and any other use of it is a break with NumPy's answer."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import assert_exact, normal, plan_of, steps_of
from tests.trace.agreement import DTYPES, agree, assert_same, layouts, lines, program, sample
from tilewise.graph.nodes import Reduce
from tilewise.graph.sorting import MOST_KEPT
from tilewise.schedule.plan import Compute


def awkward(shape, dtype):
    """With many ties, and with rows that hold little but NaN or the dtype's extremes, as an empty state does."""
    x, rng = sample(shape, dtype), np.random.default_rng(1)
    if x.dtype.kind != "b":
        info = None if x.dtype.kind == "f" else np.iinfo(dtype)
        specials = [np.nan, -np.inf, np.inf] if info is None else [info.max, info.min]
        for row, special in enumerate(specials):
            x[rng.random(shape) < 0.02] = special
            x[row, 2:] = special
    return x


def ends(k, axis=-1):
    def function(x):
        both = (np.moveaxis(sort(x, axis, kind="stable"), axis, -1) for sort in (np.sort, np.argsort))
        return [part for ordered in both for part in (ordered[..., :k], ordered[..., -k:])]

    return function


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_ends_mean_those_of_a_stable_sort(reference, dtype):
    for k in (1, 2, 7, MOST_KEPT):
        for x in layouts(awkward((37, 41), dtype)):
            assert_exact(ends(k), x)
            assert_exact(ends(k, axis=0), x)


@pytest.mark.parametrize(
    ("dtype", "k"), [("float64", 1), ("float32", 5), ("float64", 10), ("int8", 3), ("uint64", 4), ("bool", 2)]
)
def test_compiled_ends_put_nan_last_and_keep_ties_in_order(dtype, k):
    x = awkward((19, 1003), dtype)
    assert_exact(ends(k), x)
    assert_exact(ends(k, axis=0), x.T.copy())


def test_the_most_that_may_be_kept_compiles():
    assert_exact(lambda x: np.argsort(x, stable=True)[:, :MOST_KEPT], awkward((5, 777), "float32"))


@pytest.mark.parametrize("axes", [1, 2])
def test_one_long_sort_is_split_among_threads_and_merged(axes):
    def function(x):
        values = x if axes == 1 else x[:2000, None] * x[-1500:]
        order = np.argsort(values, axis=None, kind="stable")
        return order[:6], np.sort(values, axis=None)[-3:]

    x = np.random.default_rng(0).integers(0, 50_000, 3_000_001).astype("float32")
    assert_exact(function, x, threads=2, memory="1MB")
    merges = [step for step in steps_of(plan_of(function, x), Compute) if step.slot]
    assert merges


@pytest.mark.parametrize(
    "source",
    lines("""
    np.sort(x)[:, :3], np.sort(x, 0)[-2:], np.sort(x)[..., ::-1][..., :4], np.sort(x)[:, 1], np.sort(x)[3, -2]
    np.argsort(x)[:, 1:6], x.argsort(0)[::-1][:3], np.flip(x.argsort(), -1)[:, None, :6:2], np.argsort(-x)[5, 31]
    s = np.sort(x); s[:, :2], s[:, -1], s.T[4], s[:, 3::-1], s[:, ::79], s[:, :0]
    np.sort(x, axis=None)[:3], np.argsort(x.T, axis=None)[-3:], np.sort(x[0])[0], np.sort(x[:, :3])[:, 1]
    t = x * 2; t.sort(axis=0); t[:3], t[-1] + 1
    np.sort(np.sort(x)[:, :5].mean(1))[:2], np.sort(x)[:, :4] @ x[:4], np.sort(np.zeros_like(x))[:, :2]
    np.sort(x)[:, :0]
    np.sort(x, 2)[:, 0]
    np.sort(x, kind="best")[:, 0]
    np.argsort(x, kind="stable", stable=True)[:, 0]
    (x + 1).sort(axis=None)
    """),
)
def test_slices_near_an_end_compile(source):
    agree(program(source), normal(70, 80), order=False)


@pytest.mark.parametrize(
    "source",
    lines("""
    np.sort(x), np.argsort(x.T), np.sort(x.T * 2, 0), x.argsort(None)
    np.sort(x)[:, :33]
    np.sort(x)[:, 40] + 1
    np.sort(x)[:3]
    np.sort(x)[:, ::-1]
    np.sort(x).reshape(-1)[:3]
    s = np.sort(x); s[:, :3], s.sum(0)
    d = x * 2; d, np.sort(d), np.argsort(np.argsort(d))
    t = x * 2; s = np.sort(t); t += 1; s, t
    s = np.sort(x); x[:] = 0; s
    s = np.sort(x); head = s[:, :2]; s[0] = 0; head
    t = x * 2; v = t.T; t.sort(); v
    """),
)
def test_any_other_use_is_a_break_with_numpys_answer(source):
    agree(program(source), normal(70, 80), min_work=0)
    with pytest.raises(tw.GraphBreakError):
        tw.jit(program(source), strict=True)(normal(70, 80))


def test_a_break_is_reported_at_the_line_of_its_sort():
    def middle(x):
        ordered = x.argsort()
        return ordered[50] + 1

    (met,) = tw.jit(middle).explain(tw.spec(100)).breaks
    assert (met.line, met.reason) == (middle.__code__.co_firstlineno + 1, "ndarray.argsort is not compiled")


def test_an_argsort_whose_end_has_been_seen_stays_a_permutation():
    def split(x):
        order = np.argsort(x)
        return order[:5].tolist(), order[5:]

    head, rest = tw.jit(split, min_work=0)(sample(5000, "int32"))
    assert sorted([*head, *rest]) == list(range(5000))


def test_views_of_a_copied_end_share_its_memory():
    whole, row = tw.jit(program("t = np.sort(x)[:, :3].copy(); t, t[0]"), strict=True)(normal(5, 9))
    assert np.shares_memory(whole, row)


def test_sorts_in_a_loop_do_not_pile_up():
    def shuffle(x):
        for _ in range(30):
            x = np.sort(np.sin(x * 7))
        return x

    assert tw.jit(shuffle, min_work=0, memory="1MB")(normal(20_000)).shape == (20_000,)


def test_nearest_neighbours_take_one_pass_in_a_small_budget():
    def neighbours(queries, points):
        return np.argsort(((queries[:, None] - points) ** 2).sum(axis=-1), axis=1)[:, :10]

    queries, points = normal(301, 3), normal(5003, 3)
    assert_same(tw.jit(neighbours, strict=True, memory="256kB")(queries, points), neighbours(queries, points))
    plan = plan_of(neighbours, tw.spec((10**6, 3)), tw.spec((10**6, 3)), memory="1MB")
    assert len({step.value for step in steps_of(plan, Compute) if isinstance(step.value, Reduce)}) == 1
