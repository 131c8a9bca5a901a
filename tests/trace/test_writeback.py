"""Writes reach memory in place, within the budget, and only when nothing has yet to read what they replace."""

import tracemalloc

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, assert_same, lines, program, sample

ROWS, COLUMNS = 1501, 701  # 8.4 MB an array.
BUDGET = 2**20


def large():
    return sample((ROWS, COLUMNS)), sample((ROWS, COLUMNS), seed=1), sample((COLUMNS,), seed=2)


def allocated_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    lines("""
    x += abs(y) * z; None
    x[1:-1, ::-2] *= y[2:, ::2]; x.T[0] = 7; x[3].sum()
    x -= x[0]; x /= 4 + abs(x[1, 1]); None
    x -= x.max(axis=1, keepdims=True); y[y > 2] += 1; None
    doubled = x * 2; x += 1; doubled.sum()
    y += 2 * x; x += 3 * y; y += 2 * x; x += 3 * y; None
    doubled = x * 2; x += 1; y += doubled; None
    x[:700] = x[:-701:-1]; None
    x[[5, 9, 5]] += z; np.add.at(y, ([1, 1], [2, 2]), z[:2]); None
    x[:700, :700] += y[:700, :40] @ y[:700, :40].T; np.cumsum(y, 1, out=y); None
    x[:, :40] = x[:, :40] @ y[:40, :40]; x += y[:, :30] @ y[:30] + y[:, 30:60] @ y[30:60]; None
    np.matmul(y[:, :50], y[:50], out=x); None
    """),
)
def test_a_write_to_an_argument_larger_than_the_budget_is_made_in_place(source):
    jitted, ours, theirs = tw.jit(program(source), strict=True, memory=BUDGET), large(), large()
    assert_same((jitted(*ours), ours), (program(source)(*theirs), theirs))
    assert allocated_bytes(jitted, *ours) < BUDGET
    assert jitted.explain(*ours).peak_bytes <= BUDGET


@pytest.mark.parametrize("source", ["x[1:] += x[:-1]; None", "y += 1; x[:] = x[::-1]; None"])
def test_a_write_that_needs_too_large_a_copy_is_refused_and_changes_nothing(source):
    ours, theirs = large(), large()
    with pytest.raises(tw.MemoryBudgetError, match=r"<string>:\d: this write .* still to be read") as refusal:
        tw.jit(program(source), memory=BUDGET)(*ours)
    assert_same(ours, theirs)
    tw.jit(program(source), memory=refusal.value.needed_bytes, strict=True)(*ours)
    program(source)(*theirs)
    assert_same(ours, theirs)


def test_a_complex_argument_larger_than_the_budget_is_multiplied_in_place():
    def rotate(z, w):
        z *= w

    agree(rotate, sample((600, 401), "c16"), sample((401,), "c16"), strict=True, memory=BUDGET)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_the_writes_before_an_exception_have_happened(error):
    @tw.jit(strict=True, memory=BUDGET)
    def fail(x):
        doubled = x * 2
        x[::2] += 1
        raise error(doubled.shape)

    x = np.zeros(500_001)
    with pytest.raises(error):
        fail(x)
    assert (x.sum(), x[0]) == (250_001, 1)


@pytest.mark.parametrize("size", [5, 100_003])
def test_a_computed_index_that_is_out_of_range_writes_nothing(size):
    x = np.zeros(size)
    with pytest.raises(IndexError, match=f"index {size + 1} is out of bounds"):
        tw.jit(program("x[y + 1] = 1; None"), strict=True)(x, np.array([0, size]))
    assert not x.any()


def test_an_array_that_is_not_traced_takes_a_lazy_value_at_once():
    total = np.ones(100_003)

    @tw.jit(strict=True)
    def add(x):
        before, alias = x * total, holder[0]
        alias += x
        np.multiply(x, total, out=holder[0][::-1])
        return before, holder[0].item(0)

    holder = [total]
    assert_same(add(np.full(100_003, 2.0)), (np.full(100_003, 2.0), 6.0))


def test_an_executable_writes_to_its_arguments_whatever_their_layout():
    def step(x, v):
        out = np.zeros((40, 3))
        for i in range(40):
            v[i] -= x[i]
            out[i] = v[i] * 2
        x += v
        return x[1], out

    compiled = tw.jit(step).compile(tw.spec((40, 3)), tw.spec((40, 3)))
    for arrange in (lambda a: (a[0], a[1]), lambda a: (a[0], a[1, ::-1]), lambda a: (a[0], a[0])) * 2:
        ours, theirs = sample((2, 40, 3)), sample((2, 40, 3))
        results = compiled(*arrange(ours))
        assert_same((results, ours), (step(*arrange(theirs)), theirs))
        assert np.shares_memory(results[0], ours)
    with pytest.raises(ValueError, match="writes to `v`, which is read-only"):
        compiled(np.ones((40, 3)), np.broadcast_to(1.0, (40, 3)))


def test_an_executable_cannot_write_to_a_global():
    state = np.zeros(100)
    with pytest.raises(tw.GraphBreakError, match="neither an argument nor its own"):
        tw.jit(lambda x: np.add(state, x, out=state)).compile(tw.spec(100))
    assert not state.any()


def test_explain_plans_a_write_to_more_than_the_machine_holds():
    report = tw.jit(program("x[1:] += y[1:] * 2; None"), memory="16MB").explain(*[tw.spec((10**6, 10**6))] * 2)
    assert (len(report.plans), report.breaks, report.result_bytes) == (1, (), 0)


@pytest.mark.parametrize("memory", ["100MB", "200kB"])
@pytest.mark.parametrize(
    "body",
    [
        "out[i] = x[i] * 2",
        "out[i] += x[i]",
        "out[i] = abs(out[i - 1] - x[i])",
        "h = abs(h - x[i]); out[:, i] = h[:300]",
    ],
)
def test_a_chain_of_small_writes_takes_bounded_code_and_no_pass_over_the_whole(programs, body, memory):
    scope = {"np": np}
    exec(f"def f(x):\n out, h = np.zeros(x.shape), x[0]\n for i in range(len(x)): {body}\n return out", scope)
    agree(scope["f"], sample((300, 311)), strict=True, memory=memory)
    assert len(programs) <= 8
    report = tw.jit(scope["f"], memory=memory).explain(tw.spec((300, 311)))
    assert sum(output.nbytes for plan in report.plans for output in plan.graph.outputs) < 6 * 8 * 300 * 311
    assert report.flops < 30 * 300 * 311
