"""An operation that is recorded from a template is what its handler would have made of it."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import assert_same
from tilewise.trace import call, templates
from tilewise.trace.graphs import traced_graph

X = np.arange(24.0).reshape(2, 3, 4)
HELD = np.arange(4.0)

BODIES = [
    lambda x: np.exp(x.T),
    lambda x: np.maximum(x, 3) < x[0],
    lambda x: x.astype("f4").mean((0, 2), keepdims=True),
    lambda x: np.where(x > 2, x.sum(), HELD),
    lambda x: x[0] @ x.mT,
    lambda x: np.einsum("ijk,k->ji", x, HELD, optimize=True).argmax(-1),
    lambda x: np.tensordot(x, x.T, 1).max(),
]


@pytest.mark.parametrize("body", BODIES)
def test_a_template_gives_the_handlers_result(body, reference, monkeypatch):
    templates._templates.clear()
    jitted = tw.jit(body, strict=True)
    results = [jitted(X), jitted(X)]
    assert any(templates._templates.values())
    monkeypatch.setattr(call, "BY_SIGNATURE", set())
    for result in results:
        assert_same(result, jitted(X), rtol=0)


def test_a_handler_runs_once_for_a_signature(monkeypatch):
    templates._templates.clear()
    rehearsed, rehearse = [], templates._rehearse
    monkeypatch.setattr(templates, "_rehearse", lambda *arguments: rehearsed.append(1) or rehearse(*arguments))
    traced_graph(lambda x: np.exp(np.exp(np.exp(x))), X)
    assert len(rehearsed) == 1


def test_a_loop_whose_shapes_keep_changing_stops_being_rehearsed(monkeypatch):
    monkeypatch.setattr(templates, "_MOST_SIGNATURES", 5)
    templates._templates.clear()
    traced_graph(lambda x: [np.exp(x[:length]) for length in range(1, 20)], np.ones(20))
    assert len(templates._templates) == 5


def test_a_known_signature_hides_no_error(reference):
    total = tw.jit(lambda x, axis: x.sum(axis), strict=True)
    assert_same(total(X, 1), X.sum(1))
    for _ in range(2):
        with pytest.raises(TypeError):
            total(X, True)
        with pytest.raises(np.exceptions.AxisError):
            total(X, 3)


def test_a_known_signature_still_obeys_the_error_state(reference):
    logarithm = tw.jit(np.log, min_work=0)
    with np.errstate(divide="ignore"):
        assert logarithm(X).min() == -np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        logarithm(X)


def test_an_empty_mean_warns_every_time(reference):
    mean = tw.jit(lambda x: x.mean(0), min_work=0)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="empty slice"):
            mean(np.ones((0, 3)))


@pytest.mark.parametrize("order", "CF")
def test_a_held_array_counts_with_its_contents_at_each_use(order, reference):
    held = np.zeros((9000, 100), order=order)

    @tw.jit(strict=True, threads=2)
    def body(x):
        first = np.add(x, held)
        held[-1, -1] = 1
        return first, np.add(x, held)

    assert [each.sum() for each in body(np.zeros(100))] == [0, 1]
