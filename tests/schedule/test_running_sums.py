"""A long sum of contractions is accumulated in its result, within a budget that holds few of its terms."""

import itertools

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import assert_same, sample
from tilewise import pipeline
from tilewise.graph.nodes import Map
from tilewise.schedule.plan import Compute, Space
from tilewise.schedule.validate import InvalidPlanError
from tilewise.schedule.validate.iterations import placed_steps
from tilewise.schedule.validate.successions import check_successions

ORDER, DEPTH = 1000, 100


def antisymmetrised(*factors):
    total = np.zeros((ORDER, ORDER))
    for left, right in itertools.pairwise(factors):
        product = left @ right.T
        total += product
        total -= product.T * 2
    return total


def keeps_a_partial_sum(*factors):
    early = antisymmetrised(*factors[:4])
    return (antisymmetrised(*factors) + early).T, early + 1


@pytest.fixture
def plans(monkeypatch):
    made, make_image = [], pipeline.make_image
    monkeypatch.setattr(pipeline, "make_image", lambda plan: made.append(plan) or make_image(plan))
    return made


def writers(plan):
    steps = (step for phase in plan.phases for step, _ in placed_steps(phase.body))
    return [step for step in steps if isinstance(step, Compute) and step.results[0].space is Space.RESULT]


@pytest.mark.parametrize("function", [antisymmetrised, keeps_a_partial_sum])
@pytest.mark.parametrize("memory", ["3MB", "100MB"])
def test_a_long_sum_of_products_has_numpys_answer(function, memory):
    factors = [sample((ORDER, DEPTH), seed=seed) for seed in range(7)]
    assert_same(tw.jit(function, memory=memory, strict=True, threads=2)(*factors), function(*factors), rtol=0)


def test_its_partial_sums_take_none_of_the_budget_and_nothing_is_computed_twice():
    report = tw.jit(antisymmetrised, memory="3MB", threads=2).explain(*[tw.spec((ORDER, DEPTH))] * 13)
    assert report.recompute < 1.01
    assert report.peak_bytes < 8 * ORDER**2


def test_the_validator_finds_a_partial_sum_that_is_read_after_it_was_replaced(plans):
    tw.jit(antisymmetrised, memory="90MB", threads=2).compile(*[tw.spec((ORDER, DEPTH + 1))] * 7)
    (plan,) = plans
    steps = writers(plan)
    assert len({step.value for step in steps}) == 6
    assert all(isinstance(step.value, Map) for step in steps)
    check_successions(plan)
    last = steps[-1]
    last.sources = (steps[0].results[0], *last.sources[1:])
    with pytest.raises(InvalidPlanError, match="replaces it in result 0"):
        check_successions(plan)
