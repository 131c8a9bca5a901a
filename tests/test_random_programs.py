"""Seeded random programs against NumPy."""

import pytest

import random_programs

PER_TEST = 20


@pytest.mark.filterwarnings("ignore:.*recomput")
@pytest.mark.parametrize("first", range(0, 360, PER_TEST))
def test_random_programs_match_numpy_and_most_span_several_tiles(first, monkeypatch):
    tiled = 0
    for seed in range(first, first + PER_TEST):
        monkeypatch.setenv("TILEWISE_CPU", random_programs.CPUS[seed % 3])
        tiled += random_programs.check(seed)
    assert tiled > PER_TEST / 2
