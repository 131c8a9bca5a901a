"""Options come from the right source, and a bad one is refused with its name and the cause."""

import dataclasses
import subprocess
import sys
import threading

import numpy as np
import pytest

from tilewise.options import DEFAULT_MIN_WORK, Options, options, resolve, validate


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for field in dataclasses.fields(Options):
        monkeypatch.delenv(f"TILEWISE_{field.name.upper()}", raising=False)


def test_an_argument_beats_a_block_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("TILEWISE_MEMORY", "3MB")
    assert resolve({}).memory == 3_000_000
    with options(memory="2MB"):
        assert resolve({}).memory == 2_000_000
        assert resolve(validate({"memory": "1MB"})).memory == 1_000_000


def test_a_false_or_zero_argument_still_wins(monkeypatch):
    monkeypatch.setenv("TILEWISE_STRICT", "1")
    with options(min_work=5):
        settled = resolve(validate({"strict": False, "min_work": 0}))
    assert (settled.strict, settled.min_work) == (False, 0)


def test_blocks_nest_and_are_undone_by_an_exception():
    before = resolve({})
    with options(threads=3, min_work=7):
        with options(threads=5):
            assert (resolve({}).threads, resolve({}).min_work) == (5, 7)
        with pytest.raises(KeyError), options(threads=9):
            raise KeyError
        assert resolve({}).threads == 3
    assert resolve({}) == before


def test_a_block_does_not_reach_a_thread_that_is_already_running():
    entered, seen = threading.Event(), []
    thread = threading.Thread(target=lambda: seen.append(entered.wait() and resolve({}).min_work))
    thread.start()
    with options(min_work=7):
        entered.set()
        thread.join()
    assert seen == [DEFAULT_MIN_WORK]


def test_a_change_to_the_environment_is_seen_by_the_next_call(monkeypatch):
    for text, strict in [("yes", True), ("OFF", False), (" True ", True), ("", False)]:
        monkeypatch.setenv("TILEWISE_STRICT", text)
        assert resolve({}).strict is strict


def test_none_leaves_an_option_to_the_next_source():
    with options(threads=3):
        assert resolve(validate({"threads": None})).threads == 3


def test_settled_options_are_plain_frozen_and_hashable():
    given = {"memory": 2e9, "threads": np.int64(2), "min_work": 1e6, "strict": np.True_}
    assert [type(value) for value in validate(given).values()] == [int, int, int, bool]
    settled = resolve(validate(given))
    assert {settled} == {Options(2 * 10**9, 2, 10**6, True)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        settled.threads = 1


def test_defaults_and_percentages_follow_the_host_as_it_was_at_first_use():
    script = """
from tilewise import host
from tilewise.options import resolve, validate
host.available_memory_bytes, host.usable_cpus = iter([10 * 10**9]).__next__, iter([6]).__next__
print(resolve({}).memory, resolve({}).threads, resolve(validate({"memory": "25%"})).memory)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [str(2**32), "6", "2500000000"]


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"memory": -1}, ValueError, "memory=-1: .*positive"),
        ({"memory": 0}, ValueError, "memory=0: .*positive"),
        ({"memory": True}, TypeError, "memory=True: .*not bool"),
        ({"memory": float("nan")}, ValueError, "memory=nan: .*finite"),
        ({"memory": "lots"}, ValueError, "memory='lots': .*512MB"),
        ({"threads": 0}, ValueError, "threads=0: .*at least 1"),
        ({"threads": 10**6}, ValueError, "threads=1000000: .*at most"),
        ({"threads": 2.5}, ValueError, "threads=2.5: .*whole number"),
        ({"threads": "all"}, ValueError, "threads='all': .*whole number"),
        ({"threads": True}, TypeError, "threads=True: .*not bool"),
        ({"min_work": -1}, ValueError, "min_work=-1: .*at least 0"),
        ({"min_work": float("inf")}, ValueError, "min_work=inf: .*whole number"),
        ({"strict": "maybe"}, ValueError, "strict='maybe': .*True or False"),
        ({"strict": 2}, ValueError, "strict=2: .*True or False"),
        ({"strict": []}, TypeError, "strict=.*not list"),
        ({"memroy": "1GB"}, TypeError, "'memroy'. Did you mean 'memory'"),
        ({"memory_budget_bytes": 1}, TypeError, "Did you mean 'memory'"),
        ({"num_threads": None}, TypeError, "Did you mean 'threads'"),
        ({"colour": 1}, TypeError, "'colour'. The options are memory, threads, min_work, strict"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(given, error, message):
    with pytest.raises(error, match=message):
        validate(given)
    with pytest.raises(error, match=message):
        options(**given)


@pytest.mark.parametrize("name", ["memory", "threads", "min_work", "strict"])
def test_a_bad_variable_is_blamed_on_the_environment_unless_it_is_overridden(monkeypatch, name):
    variable = f"TILEWISE_{name.upper()}"
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(ValueError, match=f"{variable}='lots' in the environment"):
        resolve({})
    assert getattr(resolve(validate({name: 1})), name) == 1


def test_options_that_are_never_entered_warn_at_their_line(recwarn):
    with options(memory="1GB"):
        pass
    assert not recwarn
    options(memory="1GB")
    assert [(each.filename, "outside a `with`" in str(each.message)) for each in recwarn] == [(__file__, True)]
