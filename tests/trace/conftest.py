"""Fixtures for the front end's tests."""

import functools

import pytest

from tilewise import pipeline
from tilewise.graph.evaluate import evaluate
from tilewise.trace import cache


def _evaluate(graph, arguments, destinations, *_):
    results = evaluate(graph, arguments)
    for position, destination in (destinations or {}).items():
        destination[...] = results[position]
    return results


@pytest.fixture
def reference(monkeypatch):
    """Run graphs in the reference evaluator, so that a test can afford thousands of them."""
    monkeypatch.setattr("tilewise.programs.settings", lambda: "reference")
    monkeypatch.setattr(pipeline, "make_plan", lambda graph, options: graph)
    monkeypatch.setattr(pipeline, "make_program", lambda graph: functools.partial(_evaluate, graph))


@pytest.fixture
def programs(monkeypatch):
    """The plans that are compiled from here on, starting from an empty cache."""
    cache.clear()
    made, make_program = [], pipeline.make_program
    monkeypatch.setattr(pipeline, "make_program", lambda plan: made.append(plan) or make_program(plan))
    return made
