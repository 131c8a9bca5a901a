"""Operations without code are run by their own library on tiles, within the budget and without a break."""

import tracemalloc

import numpy as np
import pytest
import scipy.special

import tilewise as tw
from tests.trace.agreement import agree, layouts, lines, program, sample

ON_TILES = lines("""
    np.sort(x, 1), np.argsort(x, 0, stable=True), np.sort(x + 1j * y), np.partition(x, 2, 0), x.argpartition([1, -1])
    np.fft.fft(x), np.fft.rfft(x, 9, 0, "ortho"), np.fft.irfft(x + 1j, axis=1), np.fft.fft2(x)
    np.fft.rfftn(x, axes=(2, 0))
    np.median(x, 1), np.nanmedian(x / x, (0, 2), keepdims=True), np.percentile(x, [10, 75], 0), np.quantile(x, 0.3, -1)
    np.linalg.det(x[..., :5]), np.linalg.slogdet(x[..., :5]), np.linalg.qr(x), np.unwrap(x, period=3)
    np.interp(x, np.arange(6), y), np.searchsorted(np.cumsum(abs(y)), x, "right")
    np.tan(x + 1j), np.maximum(x * 1j, y), (x + 1j) ** y, np.nextafter(x.astype("f2"), 9), np.arctan(y[0] * 2j)
    np.subtract.reduce(x, 1), np.bitwise_or.reduce(x.astype(int), (0, 2), keepdims=True), np.prod(x * 1j, -1)
    np.subtract.accumulate(x, 1), np.cumsum(x.astype("f2") / 3, 0), np.cumprod(x * 1j, 2)
""")


@pytest.mark.parametrize("source", ON_TILES)
def test_the_result_is_numpys_and_nothing_breaks(reference, source):
    for x in (sample((4, 5, 6), "float32"), np.asfortranarray(sample((4, 5, 6), "int16"))):
        agree(program(source), x, sample(6, seed=1), min_work=0, order="median" not in source and "qr" not in source)


@pytest.mark.parametrize("source", ON_TILES)
def test_they_are_no_break_but_are_refused_when_strict(source):
    arguments = sample((4, 5, 6)), sample(6, seed=1)
    assert not tw.jit(program(source)).explain(*arguments).breaks
    with pytest.raises(tw.GraphBreakError, match="is not compiled"):
        tw.jit(program(source), strict=True)(*arguments)


@pytest.mark.parametrize(
    "source",
    lines("""
        np.sort(abs(x[:, None] - y))[:, 100:900].sum(1), np.median(x[:, None] * y, 0)
        (abs(np.fft.rfft(np.cos(x[:, None] * y))) ** 2).sum(0), np.interp(x[:, None] * y, np.arange(50), x[:50]).sum(1)
        t = np.sin(x[:300, None] + y)[..., None, None] * [[1, 2], [2, 0]] + 4 * np.eye(2); np.linalg.eigh(t)[0].sum(1)
        t = np.sin(x[:300, None] + y)[..., None, None] + 4 * np.eye(2); np.linalg.solve(t, y[:2]).sum(0)
    """),
)
def test_an_operand_that_exceeds_the_budget_is_never_whole(source):
    agree(program(source), sample(1501), sample(1003, seed=1), rtol=1e-9, memory="2MB")


@pytest.mark.parametrize("dtype", ["float64", "float32", "int8"])
@pytest.mark.parametrize("source", ["np.nanmedian(t, 1)", "np.i0(t)", "np.linalg.cond(t.reshape(-1, 10, 10))"])
def test_what_the_library_allocates_is_within_the_budget(source, dtype):
    function = tw.jit(program(f"t = x[:, None] - y; {source}.sum()"), memory="1MB", threads=1)
    x, y = sample(1500, dtype), sample(100, dtype)
    function(x, y)
    tracemalloc.start()
    try:
        function(x, y)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_any_of_scipys_ufuncs_runs_on_tiles():
    def special(x, y):
        t = x[:, None] * y
        return (
            scipy.special.j0(t).sum(1),
            [part.max(0) for part in scipy.special.sici(t)],
            scipy.special.gamma(x.sum() / 999),
        )

    agree(special, sample(701), sample(503, seed=1), rtol=1e-12, memory="1MB")
    for x in layouts(sample((3, 4, 5))):
        agree(lambda x: scipy.special.jv(2, x), x, min_work=10**6)


def test_an_error_can_be_caught_at_its_line_where_a_break_fits():
    def guarded(x):
        try:
            return np.linalg.cholesky(x * 2)
        except np.linalg.LinAlgError:
            return None

    def reported(x):
        with scipy.special.errstate(singular="raise"), pytest.raises(scipy.special.SpecialFunctionError):
            scipy.special.gammaln(x * 0)

    agree(guarded, sample((50, 3, 3)), min_work=0)
    agree(reported, sample(5), min_work=0)


@pytest.mark.parametrize(
    "source", ["np.partition(x, 9)", "np.percentile(x, 101, 0)", "np.fft.fft(x, 0)", "np.linalg.det(x)"]
)
def test_a_wrong_call_raises_numpys_error(source):
    agree(program(source), sample((4, 5, 6)), min_work=0)


def test_an_executable_may_run_operations_on_tiles():
    x = sample((40, 50))
    np.testing.assert_array_equal(tw.jit(lambda x: np.median(x * 2, 1)).compile(x)(x), np.median(x * 2, 1))
