"""A brief run of the differential fuzzer. `python -m scripts.fuzz` runs any range of seeds."""

from collections import Counter

import pytest

from tests.fuzzing import differential


@pytest.mark.parametrize(("first", "cpu"), [(0, "x86-64"), (12, "haswell"), (24, "skylake-avx512")])
def test_fuzzed_programs_match_numpy_and_most_span_several_tiles(first, cpu, monkeypatch):
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    counts = Counter()
    assert [report for seed in range(first, first + 12) if (report := differential.check(seed, counts, 2))] == []
    assert counts["over several tiles"] > counts["ran"] / 2 >= 10
