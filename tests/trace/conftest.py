"""Fixtures for the front end's tests."""

import numpy as np
import pytest

from tilewise import pipeline
from tilewise.graph.evaluate import evaluate
from tilewise.graph.scalar import OPS
from tilewise.trace import cache


@pytest.fixture
def reference(monkeypatch):
    """Run graphs in the reference evaluator, so that a test can afford thousands of them."""
    for name in OPS.keys() - vars(np).keys():  # The evaluator looks each operation up in NumPy.
        monkeypatch.setattr(np, name, OPS[name].function, raising=False)
    monkeypatch.setattr("tilewise.programs.settings", lambda: "reference")
    monkeypatch.setattr(pipeline, "make_plan", lambda graph, options: graph)
    monkeypatch.setattr(pipeline, "make_program", lambda graph: lambda arguments, *_: evaluate(graph, arguments))


@pytest.fixture
def programs(monkeypatch):
    """The plans that are compiled from here on, starting from an empty cache."""
    cache.clear()
    made, make_program = [], pipeline.make_program
    monkeypatch.setattr(pipeline, "make_program", lambda plan: made.append(plan) or make_program(plan))
    return made
