"""Up to the stated limits a program compiles, and past them NumPy runs it or the call is refused."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_exact, integers
from tilewise import programs
from tilewise.trace.evaluation import capacity


def test_every_rank_that_numpy_allows_compiles():
    assert_exact(lambda x: (x.T * 2).sum(axis=0), integers(3, 4, 5).reshape((3, *[1] * 61, 4, 5)))
    assert_exact(lambda x: (x.T + x).max(axis=(0, 3, 9)), integers(2**14).reshape([2] * 14))
    assert_exact(lambda z: z * 2j, integers(6, dtype="complex128").reshape([2, 3] + [1] * 61))


def test_a_complex_array_of_the_highest_rank_goes_to_numpy():
    z = integers(6, dtype="complex128").reshape([2, 3] + [1] * 62)
    np.testing.assert_array_equal(tw.jit(lambda z: z * 2j, min_work=0)(z), z * 2j, strict=True)
    with pytest.raises(tw.GraphBreakError, match="complex array of more than 63 axes"):
        tw.jit(lambda z: z * 2j, strict=True)(z)


def without_a_period(x, count):
    for choice in np.random.default_rng(0).integers(0, 3, count).tolist():
        x = (np.negative, np.abs, np.cos)[choice](x)
    return x


def test_too_many_operations_go_to_numpy_or_are_refused_without_being_planned(monkeypatch):
    monkeypatch.setattr(programs, "make_plan", None)
    x, count = np.ones(100), capacity.MOST_OPERATIONS + 1
    function = tw.jit(without_a_period, min_work=0, memory="100kB")
    np.testing.assert_array_equal(function(x, count), without_a_period(x, count))
    monkeypatch.setattr(capacity, "MOST_OPERATIONS", 100)
    assert "101 operations are more than the 100" in function.explain(x, 101).breaks[0].reason
    with pytest.raises(tw.GraphBreakError, match="101 operations"):
        function.compile(x, 101)
    with pytest.raises(tw.MemoryBudgetError, match="101 operations") as refusal:
        function(x := np.ones(100_000), 101)
    assert refusal.value.needed_bytes < 5 * x.nbytes
    tw.jit(function, memory=refusal.value.needed_bytes)(x, 101)
