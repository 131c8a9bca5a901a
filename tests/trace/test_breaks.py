"""What is not compiled is a recorded break, gives NumPy's answer, and obeys the budget."""

import inspect
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import tilewise as tw
from tests.trace.agreement import agree, assert_same, lines, program, sample

BREAKS = lines("""
    np.sort(y * 2) + 1, np.median(x), np.pad(x, 1, "mean"), np.histogram(x * 2), np.add.reduceat(y, [0, 2])
    x[[0, 2]], x[x > 0], (x * 2)[:, y.argmax()], x[y.argmin() % 3], np.where(x > 0), np.arange(9)[abs(y).astype(int)]
    float(x.sum()), int(y[0]), bool(x.any()), complex(y[1]), x.tolist(), y[0].item(), 3 in x, round(x.mean(), 2)
    str(x + 1), repr(y), f"{x.mean():.2f}", repr(x.sum()), hash(x.sum()), x.sum().is_integer(), x.tobytes()
    x * 1j, (x * 1j).real + 1, x.astype("f2") * 2, np.sqrt(x.astype("i1")), np.fft.fft(y), x.astype(str)
    np.linalg.qr(x)[1], np.linalg.solve(x @ x.T + np.eye(3), x), np.unique(x, return_counts=True), np.allclose(x, x)
    np.asarray(x + 1).tolist(), np.array([y, y * 2]), np.array([x.sum(), 1]), np.ascontiguousarray(x.T)
    x == None, x * np.ma.masked_array(y, [0, 1, 0, 0]), x * np.matrix(y).T[:3], [7] * y.argmax()
    [1, 2, 3, 4][y.argmax()], list(range(y.argmax())), max(y), sorted(y), x.flat[5], x.round(), x.nonzero()
    bool(x)
    x[1.5]
""")


@pytest.mark.parametrize("min_work", [0, 10**6])
@pytest.mark.parametrize("source", BREAKS)
def test_a_break_gives_numpys_answer(reference, source, min_work):
    agree(program(source), sample((3, 4)), sample(4, seed=1), min_work=min_work)


@pytest.mark.parametrize("source", BREAKS)
def test_a_break_is_reported_and_is_an_error_when_strict(source):
    arguments = sample((3, 4)), sample(4, seed=1)
    with pytest.raises(tw.GraphBreakError, match=r"<string>:2: .*strict=True"):
        tw.jit(program(source), strict=True)(*arguments)
    assert tw.jit(program(source)).explain(*arguments).breaks[0][:2] == ("<string>", 2)


def test_other_libraries_accept_lazy_arrays(reference):
    def foreign(x):
        square = x @ x.T + np.eye(3)
        copied = pickle.loads(pickle.dumps(x * 2))
        return scipy.special.erf(x), scipy.special.logsumexp(x, 1), scipy.linalg.cholesky(square), copied

    agree(foreign, sample((3, 4)), min_work=0)


def test_explain_names_each_break_and_goes_on_where_shapes_are_known():
    def steps(x):
        ordered = np.sort(x[:, 0] * 2)[:, None] * x
        values, _ = np.linalg.eigh(ordered @ ordered.T)
        np.median(x)
        str(values)
        if values.max() > 0:
            np.cumsum(x)

    report = tw.jit(steps, memory="10GB").explain(tw.spec((5000, 700)))
    first = inspect.getsourcelines(steps)[1]
    assert [(file, line - first) for file, line, _ in report.breaks] == [(__file__, n) for n in range(1, 6)]
    for met, word in zip(report.breaks, ["np.sort", "np.linalg.eigh", "np.median", "printing", "bool()"], strict=True):
        assert word in met.reason
    assert f"test_breaks.py:{first + 5}" in report.stopped
    assert report.peak_bytes >= 8 * 5000**2


def test_explain_writes_to_nothing(tmp_path):
    x, total = np.ones(3), np.zeros(3)

    def effects(x):
        x += 1
        np.add(total, x, out=total)
        np.save(tmp_path / "x.npy", x)

    assert tw.jit(effects).explain(x).stopped
    assert (x.tolist(), total.tolist(), list(tmp_path.iterdir())) == ([1] * 3, [0] * 3, [])


def test_a_break_keeps_large_intermediates_lazy():
    def normalised(x):
        pairs = abs(x[:, None] - x)
        largest = float(pairs.max())
        return np.sort((pairs / largest).sum(axis=1))[:, None] * pairs[0, :3]

    x = sample(3000)
    jitted = tw.jit(normalised, memory="2MB")
    assert_same(jitted(x), normalised(x), rtol=1e-12)
    tracemalloc.start()
    try:
        jitted(x)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_break_that_needs_too_large_an_intermediate_is_refused_with_a_budget_that_works():
    def one_gap(x):
        return np.sort(abs(x[:, None] - x), None)[5000] * 2

    x = np.arange(1000.0)
    message = r"test_breaks.py:\d+: np.sort needs all of .*float64\[1000000\]: 8.0 MB.\nThe budget is 1.0 MB"
    with pytest.raises(tw.MemoryBudgetError, match=message) as refusal:
        tw.jit(one_gap, memory="1MB")(x)
    with pytest.raises(tw.MemoryBudgetError, match=message):
        tw.jit(one_gap, memory="1MB").explain(x)
    assert_same(tw.jit(one_gap, memory=refusal.value.needed_bytes)(x), one_gap(x))


def test_a_loop_that_tests_convergence_compiles_a_bounded_amount(programs):
    def root(a):
        x = a + 1
        while abs(x * x - a).max() > 1e-9:
            x = (x + a / x) / 2
        return x

    agree(root, np.linspace(1, 1e6, 1000), min_work=0)
    assert len(programs) <= 2


def test_a_loop_that_writes_row_by_row_compiles_a_bounded_amount(programs):
    def rows(x, out):
        for i in range(len(x)):
            out[i] = abs(x[i] - x).sum(axis=1)

    agree(rows, sample((30, 3)), np.zeros((30, 30)), min_work=0)
    assert len(programs) <= 2


def test_numpy_runs_an_operation_whose_errors_must_be_raised():
    def guarded(x):
        quiet = 1 / x
        try:
            with np.errstate(divide="raise"):
                return 2 / x
        except FloatingPointError:
            return quiet

    agree(guarded, np.array([0.0, 2.0]), min_work=0)


@pytest.mark.parametrize("fails", [False, True])
def test_an_array_that_outlives_the_call_is_its_value(fails):
    class Log:
        pass

    log = Log()

    @tw.jit(min_work=0)
    def keep(x):
        log.doubled, log.pairs, log.total, log.argument = x * 2, x[:, None] + x, x.sum(), x
        if fails:
            raise KeyError

    x = np.arange(40.0)
    with pytest.raises(KeyError) if fails else np.errstate():
        keep(x)
    original = x.copy()
    x[:] = -1
    log.doubled[0] = 9
    log.doubled += 1
    assert_same(log.doubled + 0, np.concatenate([[10], original[1:] * 2 + 1]))
    assert_same(tw.jit(np.negative, strict=True)(log.pairs), -(original[:, None] + original))
    assert_same(log.total * 1, original.sum())
    assert np.asarray(log.argument) is x


@pytest.mark.parametrize("settings", [{}, {"edgeitems": 1, "precision": 2}])
def test_an_array_that_does_not_fit_the_budget_prints_as_in_numpy(settings):
    def texts(x):
        offsets = x[:, None] - x
        return str(offsets), repr(offsets[..., 0].astype("f4")), f"{offsets.T}"

    x = np.random.default_rng(0).random((500, 3))
    with np.printoptions(**settings):
        assert tw.jit(texts, memory="500kB")(x) == texts(x)


def test_a_break_in_another_package_says_which_to_name_in_modules():
    def soft_max(x):
        return scipy.special.logsumexp(x[:, None] - x, axis=1)

    with pytest.raises(tw.MemoryBudgetError, match=r'in scipy, without modules=\["scipy"\], needs all of'):
        tw.jit(soft_max, memory="1MB")(np.ones(1000))
    assert tw.jit(soft_max, memory="1MB", modules=["scipy"]).explain(np.ones(1000)).breaks == ()
    (own,) = tw.jit(lambda x: (x * 2).__array__()).explain(np.ones(1000)).breaks
    assert "modules" not in own.reason
