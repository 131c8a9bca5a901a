"""Ufuncs' keywords and methods, statistics, and the functions that are formulas give NumPy's results."""

import itertools

import numpy as np
import pytest
import scipy.special

import tilewise as tw
from tests.trace.agreement import agree, layouts, lines, program, sample


@pytest.mark.parametrize(
    "source",
    lines("""
        np.divide(1, x, out=np.zeros_like(x, float), where=x != 0), np.add(x, y, out=x * 2, where=[1, 0] * 3)
        np.sqrt(x, out=x * 1j, where=y > 0), np.negative(y, out=x + 1, where=False), np.add(x, 1, dtype="f2")
        np.add(x, 1, out=x + 1, where=x)
        np.add(y, 1, out=y + 1, where=x > 0)
        np.divmod(x, 3), divmod(7, x), np.modf(x / 4), np.frexp(x), np.ldexp(x, y.astype("i1")), np.ldexp(x, 10**6)
        np.modf(x / 4, x * 1.0, x * 2.0), np.divmod(x, 3, out=(x * 1, x * 2), where=y > 0), np.divmod.outer(y, y + 9)
        x ** abs(y), 2 ** abs(x), np.power(3, x, out=x * 1, where=x >= 0), np.gcd.outer(y.astype(int), 6)
        x.astype(int) ** (y.astype(int) - 9)
        x.sum(where=x > 0), x.max(1, initial=3), np.min(x, 0, where=y > 0, initial=9)
        x.prod(2, initial=y[0], where=x != 0)
        x.any(1, where=x > 4), np.all(x, where=y > 0), x[:0].max(0, initial=2.5), np.sum(x, keepdims=np._NoValue)
        x.max(where=x > 0)
        x.sum(where=x)
        np.fmax.reduce(x / x, 1), np.logical_xor.reduce(x, (0, 2)), np.logaddexp.reduce(x * 1.0, 2)
        np.add.reduce(x, None)
        np.logaddexp2.reduce(np.where(x > 3, x, -np.inf)), np.logaddexp.reduce(y * 1.0, initial=2)
        np.hypot.reduce(y[:0] * 1.0)
        x.mean(1, where=x > 0), x.var(0, where=y > 0), x.std(1, ddof=1, keepdims=True, where=x > 2)
        np.var(x, correction=1)
        np.std(x, 1, mean=x.mean(1, keepdims=True)), np.linalg.vector_norm(x, axis=(2, 0), keepdims=True, ord=1)
        t = x / (x > 1) * (x > 1); [f(t, 1) for f in (np.nansum, np.nanprod, np.nanmax, np.nanmin, np.nanmean)]
        t = x / (x > 1) * (x > 1); np.nanvar(t, 2, ddof=2), np.nanstd(t), np.nanargmax(t), np.nanargmin(x, 1)
        np.nansum(x, where=x > 0, initial=1), np.nanmax(x, keepdims=True), np.nanstd(x, 0), np.linalg.matrix_norm(x)
        np.nanargmax(x / (x > 4) * (x > 4), 0)
        np.average(x), np.average(x, 2, y, True), np.average(x, weights=x * x), np.average(x, (0, 1), returned=True)
        np.average(x, 2, y * 0)
        np.average(x, weights=y)
        np.cov(x[0]), np.cov(y), np.cov(y, y * y, bias=True), np.cov(x[0], rowvar=False, ddof=2), np.corrcoef(x[0], y)
        np.round(x / 7, 2), (x * 17).round(-1), np.around(x / 2), x.round(), np.round(y[0] / 3, 1), np.fix(x / 3)
        np.nan_to_num(x / 0), np.nan_to_num(x / 0, nan=7, posinf=y[0]), np.nan_to_num(x / 0, copy=False)
        np.nan_to_num(y[0])
        np.isposinf(x / 0), np.isneginf(x), np.isreal(x + 1j * y), np.iscomplex(x), np.angle(x + 1j, True), np.angle(x)
        np.isclose(x, y), np.isclose(x / 0, y / 0, equal_nan=True), np.isclose(x, 2, atol=1), np.sinc(x / 4)
        np.select([x > 2, y > 0], [x, 2.5], -1), np.select([y > 0], [y], default=x), np.polyval([1, 2, 3], x)
        np.polyval(y, 2)
        np.select([x], [x])
        np.cross(x[..., :3], y[3:]), np.cross(x[:3], x[1:], axis=0), np.linalg.cross(y[:3], y[3:])
        np.linalg.outer(y, y)
        np.cross(x, y)
        [np.linalg.matrix_power(x[..., :5], n) for n in (2, 3, 6)]
    """),
)
def test_the_result_is_numpys(reference, source):
    for x in (layouts(sample((4, 5, 6)))[1], sample((4, 5, 6), "int16"), sample((4, 5, 6), "float32")):
        agree(program(source), x, sample(6, x.dtype, seed=1), order="cov" not in source and "matrix_p" not in source)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_a_sliding_product_has_no_terms_beyond_the_ends(reference, function, mode):
    for lengths in itertools.product([2, 5, 6], repeat=2):
        agree(function, *(sample(n, "complex64", seed) for seed, n in enumerate(lengths)), mode)
        agree(function, np.ones(lengths[0]), np.array([np.inf, *np.ones(lengths[1] - 1)]), mode)


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="needs NumPy 2.2")
def test_products_with_vectors_compile(reference):
    agree(lambda a, v: (np.matvec(a, v), np.vecmat(v, a)), sample((3, 5, 5), "complex128"), sample((3, 5), "complex64"))


def test_a_comparison_of_arrays_breaks_for_one_number_only():
    agree(
        lambda x: (np.allclose(x[:, None] - x, 0), np.array_equal(x[:, None] * x, x * x[:, None])),
        sample(999),
        memory="1MB",
    )


def test_masked_and_nan_skipping_reductions_stream():
    def statistics(x, y):
        ratios = (x[:, None] - y) / (x[:, None] - y) * y
        return np.nanmean(ratios, 1), np.nanmax(ratios, 0), np.logaddexp.reduce(x[:, None] * y, 1), np.nanstd(ratios)

    agree(statistics, sample(1501), sample(1003, seed=1), rtol=1e-12, strict=True, memory="1MB")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_scipys_commonest_ufuncs_compile(dtype):
    def special(x, y):
        unary = (
            scipy.special.erf,
            scipy.special.erfc,
            scipy.special.expit,
            scipy.special.log_expit,
            scipy.special.entr,
        )
        return (
            [f(x) for f in unary],
            scipy.special.xlogy(x, y),
            scipy.special.xlog1py(x, y),
            scipy.special.xlogy(2, y[0]),
        )

    values = np.array([0, 1, -1, 3, -7, 20, *([0.3, np.inf, -np.inf, np.nan] if dtype != "int16" else [])], dtype)
    agree(special, values[:, None], values)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_functions_are_accurate_and_keep_cs_special_values(dtype):
    names = [
        "sqrt",
        "log",
        "log2",
        "log10",
        "sin",
        "cos",
        "sinh",
        "cosh",
        "reciprocal",
        "absolute",
        "rint",
        "isnan",
        "isinf",
        "isfinite",
        "logical_not",
    ]
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 1e-6, 0.6, 0.8, 1, 30, np.log(info.max) + 0.5, info.max, np.inf, np.nan]
    z = np.array(
        [complex(*parts) for parts in itertools.product([*sizes, *(-float(s) for s in sizes)], repeat=2)], dtype
    )
    with np.errstate(all="ignore"):
        results = tw.jit(lambda z: [getattr(np, name)(z) for name in names], strict=True)(z)
        for name, got in zip(names, results, strict=True):
            wanted = getattr(np, name)(z)
            ordinary = np.isfinite(wanted) & (got.dtype.kind != "b")
            slack = 8 * info.eps * abs(wanted[ordinary].astype("G")) + 40 * info.smallest_subnormal * (name[0] != "l")
            assert (abs(got[ordinary] - wanted[ordinary] if ordinary.any() else 0) <= slack).all(), name
            for part in (np.real, np.imag):  # C leaves the sign of some infinities open.
                np.testing.assert_allclose(
                    abs(part(got)[~ordinary]), abs(part(wanted)[~ordinary]), 1e-4, 1e-30, err_msg=name
                )


def test_other_operations_on_complex_numbers_compile():
    source = "x < y, x >= y, np.logical_xor(x, y), x**3, x**-2, x**0.5, x**-1, np.exp2(x), np.expm1(x), np.log1p(x + 9)"
    agree(program(source), sample((9, 20), "complex128"), sample(20, "complex128", seed=1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scaling_by_powers_of_two_is_exact_into_the_subnormals(dtype):
    info = np.finfo(dtype)
    x = np.array([0, 1, 1.75, 1 + info.eps, info.max, info.tiny, 3 * info.smallest_subnormal, np.inf, np.nan], dtype)
    x, n = np.concatenate([x, -x])[:, None], np.arange(-2200, 2200)
    with np.errstate(all="ignore"):
        got = tw.jit(lambda x, n: (np.ldexp(x, n), *np.frexp(np.ldexp(x, n)), *np.modf(x)), strict=True)(x, n)
        for pair in zip(got, (np.ldexp(x, n), *np.frexp(np.ldexp(x, n)), *np.modf(x)), strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize(
    "source",
    ["x / 0", "np.divmod(x, 0)", "np.ldexp(x, 9999)", "np.cumprod(x * 1e200)", "np.arccos(x + 0j) / 0", "x // 0"],
)
def test_numpy_runs_an_operation_whose_errors_are_to_be_raised(source):
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        tw.jit(program(source), min_work=0)(np.ones(4))


@pytest.mark.parametrize(
    "source", ["np.vander(x, x[1])", "np.split([4, 5, 6], x)", "np.isposinf([1, np.inf, 2], x > 0)"]
)
def test_a_traced_array_may_be_given_for_any_parameter(reference, source):
    agree(program(source), np.array([1, 2, 2]), min_work=0)
