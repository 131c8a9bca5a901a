"""Nests that differ only in their arrays share one search, so all the layers of a deep network get a full one."""

import numpy as np

from support import assert_as_accurate, normal, specs, steps_of
from tilewise.schedule.plan import Multiply, Space
from tilewise.schedule.search import schedule
from tilewise.target import named
from tilewise.trace.graphs import traced_graph


def layers(x, *weights):
    for keys, values in zip(weights[::2], weights[1::2], strict=True):
        scores = x @ keys
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        x = x + (scores / scores.sum(-1, keepdims=True)) @ values
    return x


def _plan(count):
    graph = traced_graph(layers, *specs((4096, 64), *[(64, 1024), (1024, 64)] * count))
    return schedule(graph, 10**9, 2, named("znver3"))


def test_no_layer_of_a_deep_network_stores_its_scores():
    scores = [step for step in steps_of(_plan(40), Multiply) if 1024 in step.value.shape]
    assert len(scores) == 40
    assert {step.results[0].space for step in scores} == {Space.THREAD}


def test_a_deep_network_is_planned_to_take_no_longer_a_layer_than_a_shallow_one():
    assert _plan(40).seconds / 40 < 1.05 * _plan(4).seconds / 4


def test_layers_that_are_alike_but_for_one_width_all_fit_and_give_numpys_answer():
    widths = [300, 300, 700, 300, 700, 300]
    weights = [normal(*shape) / 8 for n in widths for shape in ((24, n), (n, 24))]
    assert_as_accurate(layers, normal(500, 24), *weights, memory="400kB")
