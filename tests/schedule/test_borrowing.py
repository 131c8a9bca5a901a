"""A value that does not fit the budget may wait in the memory of the result."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_exact, integers, plan_of, steps_of
from tilewise.schedule.plan import Multiply, Space
from tilewise.schedule.validate import InvalidPlanError, validate


def transform(x, *matrices):
    for matrix in matrices:
        x = np.tensordot(x, matrix, (0, 0))
    return x


def operands(before, after):
    return integers(*before, bound=1), *(integers(m, n, bound=1) for m, n in zip(before, after, strict=True))


def guests(plan):
    written = (buffer for step in steps_of(plan, Multiply) for buffer in step.results)
    return [each for each in written if each.space is Space.RESULT and each.value is not plan.graph.outputs[0].value]


@pytest.mark.parametrize("before", [(41, 43, 37, 39), (33, 41, 35, 37)])
def test_a_chain_of_transforms_keeps_its_middle_in_the_result_and_repeats_nothing(before):
    args = operands(before, (41, 41, 43, 43) if before[0] == 33 else (41, 43, 43, 43))
    assert guests(plan_of(transform, *args, memory="1MB"))
    assert tw.jit(transform, memory="1MB", threads=2).explain(*args).recompute < 1.01
    assert_exact(transform, *args, memory="1MB", threads=2)


def test_a_value_that_is_larger_than_the_result_does_not_lie_in_it():
    args = operands((50, 50, 50, 50), (31, 31, 31, 31))
    assert not guests(plan_of(transform, *args, memory="1MB"))
    assert_exact(transform, *args, memory="1MB", threads=2)


def test_a_destination_that_is_also_the_argument_lends_nothing():
    def in_place(x, matrix):
        x[...] = transform(x, *[matrix] * 4)

    x, matrix = integers(35, 35, 35, 35, bound=1), integers(35, 35, bound=1)
    wanted = transform(x, *[matrix] * 4)
    tw.jit(in_place, memory="14MB", threads=2, strict=True)(x, matrix)
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize(
    ("change", "fault"),
    [(lambda strides: strides[::-1], "replaces it in result 0"), (lambda s: tuple(2 * n for n in s), "not laid out")],
)
def test_the_validator_finds_a_guest_that_lies_elsewhere(change, fault):
    plan = plan_of(transform, tw.spec((44,) * 4), *[tw.spec((44, 44))] * 4, memory="1MB")
    validate(plan)
    guest, *_ = guests(plan)
    guest.strides, before = change(guest.strides), guest.strides
    try:
        with pytest.raises(InvalidPlanError, match=fault):
            validate(plan)
    finally:
        guest.strides = before
