"""`compile` and `explain` work from descriptions, and an `Executable` runs without the body."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import assert_same, sample


def test_an_executable_skips_the_body_and_shares_its_code_with_calls(programs):
    runs = []

    def body(x, parameters, scale=1):
        runs.append(1)
        t = x @ parameters["w"] * scale + np.arange(2)
        return {"t": t, "row": t[0], "total": t.sum(), "given": x[::-1], "plain": np.zeros(2), "name": "layer"}

    jitted = tw.jit(body, min_work=0)
    executable = jitted.compile(tw.spec((3, 4)), {"w": tw.spec((4, 2), "f4")}, 2)
    x, parameters = sample((3, 4)), {"w": sample((4, 2), "f4")}
    result = executable(x, scale=2, parameters=parameters)
    assert len(runs) == 1
    assert_same(result, body(x, parameters, 2))
    assert np.shares_memory(result["row"], result["t"])
    assert np.shares_memory(result["given"], x)
    assert not np.shares_memory(result["plain"], executable(x, parameters, 2)["plain"])
    assert_same(jitted(x, parameters, 2), result)
    assert len(programs) == 1
    assert_same(executable(np.asfortranarray(x), parameters, 2), result, order=False)
    assert executable.explain().breaks == ()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([np.ones(4)], 2), ValueError, r"`xs\[0\]` as float64\[3\], and was given float64\[4\]"),
        (([np.ones(3, "f4")], 2), TypeError, r"float64\[3\], and was given float32\[3\]"),
        (([np.ma.ones(3)], 2), TypeError, "was given a MaskedArray"),
        (([tw.spec(3)], 2), TypeError, "was given a Spec"),
        (([np.ones(3)], 2.0), ValueError, "`k` as 2, and was given 2.0"),
        (([np.ones(3)] * 2, 2), TypeError, r"xs\[0\], k, and was given xs\[0\], xs\[1\], k"),
        (([np.ones(3)],), TypeError, "missing a required argument: 'k'"),
    ],
)
def test_an_executable_says_which_argument_is_wrong(reference, arguments, error, message):
    executable = tw.jit(lambda xs, k: xs[0] * k).compile([np.ones(3)], 2)
    with pytest.raises(error, match=message):
        executable(*arguments)


def test_one_example_may_stand_for_several_arguments(reference):
    x = np.ones(3)
    assert_same(tw.jit(lambda a, b: a - b).compile(x, x)(x * 3, x), x * 2)


@pytest.mark.parametrize("memory", ["1MB", "1GB"])
def test_an_executable_keeps_the_arrays_that_the_body_read(reference, memory):
    table = np.ones(100_000)
    executable = tw.jit(lambda x: (x * table).sum(), memory=memory).compile(tw.spec(()))
    table[:] = 0
    assert executable(np.array(2.0)) == 200_000


def test_a_function_that_needs_its_body_cannot_be_compiled():
    with pytest.raises(tw.GraphBreakError, match=r"test_executable.py:\d+: np.sort .* no Python body"):
        tw.jit(np.sort).compile(tw.spec(3))
    with pytest.raises(tw.GraphBreakError, match="changes a container"):
        tw.jit(lambda xs: xs.append(xs[0] + 1)).compile([tw.spec(3)])


def test_an_executable_can_be_called_from_a_jitted_function(reference):
    double = tw.jit(lambda x: x * 2).compile(tw.spec(3))
    assert tw.jit(lambda x: double(x + 1).sum(), strict=True)(np.ones(3)) == 12


def test_explain_takes_shapes_far_larger_than_the_machine():
    pairs = tw.jit(lambda x: np.exp(-((x[:, None] - x) ** 2).sum(-1)).sum(1), memory="64MB")
    report = pairs.explain(tw.spec((10**10, 3), "f4"))
    assert report.peak_bytes <= 64_000_000
    assert (report.result_bytes, report.breaks, report.stopped) == (4 * 10**10, (), None)


@pytest.mark.parametrize(("shape", "error"), [((3, -1), ValueError), ((2.5,), TypeError), ("3", TypeError)])
def test_a_spec_needs_a_shape(shape, error):
    with pytest.raises(error, match="shape of a spec"):
        tw.spec(shape)


def test_a_spec_that_is_given_an_array_or_loose_extents_says_what_to_write():
    with pytest.raises(TypeError, match=r"spec\(x.shape, x.dtype\)"):
        tw.spec(np.ones((100, 3)))
    with pytest.raises(TypeError, match=r"spec\(\(100, 3\)\)"):
        tw.spec(100, 3)
    assert tw.spec(np.array([100, 3])) == tw.spec((100, 3))


@pytest.mark.parametrize("use", [lambda x, held: x * held, lambda x, held: np.einsum("i,i", x, held)])
def test_a_spec_that_explain_cannot_find_is_an_error_and_not_an_object_array(use):
    held = tw.spec(1000)
    with pytest.raises(TypeError, match="in a global or another object it is not found"):
        tw.jit(lambda x: use(x, held)).explain(held)


def test_a_report_names_the_budget_that_was_given_although_part_of_it_is_held():
    report = tw.jit(lambda x: (np.sort(x)[:, None] * x).sum(axis=1), memory="16MB").explain(tw.spec(200_000))
    assert max(plan.budget_bytes for plan in report.plans) < 15e6
    assert "of the budget of 16 MB" in str(report)
