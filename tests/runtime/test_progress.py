"""A long call shows a bar where somebody is looking, and is silent elsewhere."""

import io
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime import progress

BAR = re.compile(r"tilewise +(\d+)%\|[^|]*\| (\d\d:\d\d) left")


def pairs(x):
    return np.cos(x[:, None] - x).sum()


class Screen(io.StringIO):
    """Its user presses Ctrl-C on seeing some progress and a time."""

    def __init__(self, terminal):
        super().__init__()
        self.isatty = lambda: terminal

    def write(self, text):
        super().write(text)
        if (shown := BAR.search(text)) and int(shown[1]) > 0:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("place", "threads"), [("terminal", 1), ("notebook", 2), ("on request", 1)])
def test_a_long_call_shows_how_far_it_is_and_the_time_left(monkeypatch, place, threads):
    monkeypatch.setattr(sys, "stderr", screen := Screen(place == "terminal"))
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    if place != "on request":
        monkeypatch.setattr(progress, "DELAY_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt):
        tw.jit(pairs, threads=threads, progress=place == "on request" or None)(np.zeros(100_000))
    assert 0 < int(BAR.findall(screen.getvalue())[-1][0]) < 100
    assert screen.getvalue().endswith(" \r"), "the bar is wiped"


@pytest.mark.parametrize(
    ("terminal", "option", "delay_seconds"), [(False, None, 0), (True, False, 0), (True, None, 1000)]
)
def test_nothing_is_printed_to_a_log_or_against_the_option_or_for_a_short_call(
    monkeypatch, terminal, option, delay_seconds
):
    monkeypatch.setattr(sys, "stderr", screen := Screen(terminal))
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay_seconds)
    monkeypatch.setattr("tilewise.runtime.pool.TICK_SECONDS", 0.001)
    assert tw.jit(pairs, progress=option)(np.zeros(8000)) == 8000**2
    assert screen.getvalue() == ""


@pytest.mark.parametrize("missing", [False, True])
def test_a_closed_or_missing_terminal_does_not_fail_the_call(monkeypatch, missing):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", None if missing else closed)
    monkeypatch.setattr("tilewise.runtime.pool.TICK_SECONDS", 0.001)
    assert tw.jit(pairs, progress=True)(np.zeros(8000)) == 8000**2
