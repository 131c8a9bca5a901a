"""A brief run of the differential fuzzer. `python -m scripts.fuzz` runs any range of seeds."""

from collections import Counter

import numpy as np
import pytest

import tilewise as tw
from tests.fuzzing import differential
from tilewise.schedule.sizing import Tiling
from tilewise.schedule.tiles import TileSearch
from tilewise.trace import cache


@pytest.mark.parametrize(("first", "cpu"), [(0, "x86-64"), (12, "haswell"), (24, "skylake-avx512")])
def test_fuzzed_programs_match_numpy_and_most_span_several_tiles(first, cpu, monkeypatch):
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    counts = Counter()
    assert [report for seed in range(first, first + 12) if (report := differential.check(seed, counts, 2))] == []
    assert counts["over several tiles"] > counts["ran"] / 2 >= 10


def test_argmin_keeps_the_first_of_tied_values_where_threads_split_an_inner_axis(monkeypatch):
    split = Tiling({1: 3}, 2)._replace(split=1, parts=2)
    monkeypatch.setattr(
        TileSearch, "_search", lambda search, _: search.evaluate(split) if search.nest.axes else search.untiled
    )
    x = np.ones((4, 7))[:, :6]
    x[0, 4] = x[2, 1] = 0
    assert tw.jit(np.argmin, strict=True, threads=2)(x) == 4
    cache.clear()


def test_a_constant_that_numpy_makes_keeps_its_byte_order():
    assert tw.jit(lambda x: x[:, [1, 0]].copy(), min_work=0)(np.ones((0, 3), ">f8")).dtype == ">f8"
