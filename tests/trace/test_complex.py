"""Complex arrays compile as pairs of reals, with NumPy's values, dtypes, views and warnings."""

import itertools
import operator

import numpy as np
import pytest

import tilewise as tw
from tests.support import plan_of, specs, steps_of
from tests.trace.agreement import COMPLEX, DTYPES, agree, assert_same, layouts, lines, program, sample
from tilewise.graph.nodes import Input
from tilewise.schedule.plan import Compute, Multiply

BINARY = [np.add, np.subtract, np.multiply, np.divide, np.equal, np.not_equal]
UNARY = [np.negative, np.positive, np.conjugate, np.absolute, np.square, np.exp, np.real, np.imag]


@pytest.mark.parametrize("function", BINARY + UNARY, ids=lambda function: function.__name__)
def test_elementwise_operations_promote_as_in_numpy(reference, function):
    for dtype in COMPLEX:
        if function in UNARY:
            for x in layouts(sample((3, 5), dtype)):
                agree(function, x, order=isinstance(function, np.ufunc))
                agree(lambda x: function(x.conj()) + 0, x)
            continue
        for other in DTYPES + COMPLEX:
            agree(function, sample((3, 5), dtype), sample(5, other, seed=1))
            agree(function, sample((3, 1), other), sample(5, dtype, seed=1))


@pytest.mark.parametrize("function", [operator.add, operator.mul, operator.truediv, operator.eq])
def test_python_complex_scalars_are_weak_and_numpy_ones_are_not(reference, function):
    scalars = [2 - 1j, 1j, 3, 0.5, np.complex64(1 + 2j), np.complex128(3j), np.array(2 + 2j)]
    for dtype, scalar in itertools.product(["bool", "int8", "float32", "float64", *COMPLEX], scalars):
        agree(function, sample(5, dtype), scalar)
        agree(lambda x, s: function(s, x), sample(5, dtype), scalar)


FORMS = lines("""
    x.real, x.imag, x.T.imag[1], x[1, 2].real, x[1, 2].imag, x.sum().real, x.real.imag, x.imag.dtype, x.real.strides
    (x * y).real + 0, (x * y).imag.T + 0, x.conj().imag + 0, x.conj().conj(), x.conjugate().T + x.T, x.real.reshape(-1)
    t = x + y; r = t.real; t *= 1j; r + 0, t
    x.astype("c8"), x.astype("c16"), x.conj().astype("c8"), x.astype(bool), x.astype("f4"), x.real.astype("c8")
    x.astype("i4"), x[0, 0].astype("f8"), x.T.astype("f8"), np.count_nonzero(x), x.any(0), x.all()
    np.where(x.real > 0, x, y.conj()), np.where(x, 1j, y.real), np.where(x.imag > 0, x, 0)
    x.sum(), x.sum(0), x.conj().sum(1, keepdims=True), (x * y).sum(-1), x.real.sum(dtype="c8")
    np.trace(x), x[:0].sum(0), x.mean(), x.mean(0), x.var(), x.var(1, ddof=1), x.std(0), x.real.var(dtype=x.dtype)
    [np.linalg.norm(x, o) for o in (None, "fro", 1, np.inf)], np.linalg.vector_norm(x)
    [np.linalg.norm(x, o, axis=1) for o in (None, 0, 1, 2, 3, -np.inf)]
    np.vdot(x, y), np.vdot(x.conj(), y), np.vdot(x.real, y), np.vdot(x, y.real)
    np.vecdot(x, y), np.vecdot(x, y, axis=0)
    x @ y.T, x.conj() @ y.T, x @ y.conj().T, x.conj() @ y.conj().T, (x @ y.T).conj(), (x @ y.T).real + 0
    x.real @ y.T, x.conj() @ y.imag.T, x @ y[0], x[:, 0] @ y, np.outer(x[0], y[1].conj()), np.kron(x, y)
    np.linalg.multi_dot([x, y.conj().T, x.real, y.T]), x[:, :0] @ y[:, :0].T, x[:0] @ y.T, x**2, x.sum() ** 2
    np.zeros_like(x), np.full_like(x, 1 - 2j), np.ones_like(x.real, dtype="c8"), x.copy("F"), x[::-1].flatten()
    t = x * 2; t[t.real > 0] = 1j; t
    np.broadcast_to(x[0], (3, 7)) @ y.T, np.einsum("ii->i", x[:, :5]) * 2, np.exp(1j * x.real), 1 / (x + 0.5)
""")


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("source", FORMS)
def test_complex_forms_compile(source, dtype):
    agree(program(source), sample((5, 7), dtype), layouts(sample((5, 7), dtype, seed=1))[3], order=False)


@pytest.mark.parametrize(
    "source",
    lines("""
    np.tan(x)
    x**2.5
    x.max()
    x.argmin()
    x.prod()
    np.clip(x, 0, 1)
    np.sort(x)[:, :2]
    x.sum(dtype="f8")
    t = x.real * 2; t[...] = x; t
    x.astype(np.clongdouble).real + 1
    """),
)
def test_numpy_runs_anything_else(source):
    agree(program(source), sample((5, 7), "complex128"), min_work=0)
    with pytest.raises(tw.GraphBreakError):
        tw.jit(program(source), strict=True)(sample((5, 7), "complex128"))


def test_discarding_an_imaginary_part_warns():
    with pytest.warns(np.exceptions.ComplexWarning):
        tw.jit(lambda x: x.astype(float), strict=True)(sample(3, "complex128"))


def test_the_parts_of_an_argument_are_views_of_its_memory():
    x = sample(4, "complex64")
    real, imag = tw.jit(lambda x: (x.real, x.imag), strict=True)(x)
    real[:], imag[:] = 1, 2
    assert_same(x, np.full(4, 1 + 2j, "complex64"))


def extremes(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.3, 1, 7, np.log(info.max) + 0.2, info.max / 3, np.inf, np.nan]
    parts = np.array([sign * size for size in sizes for sign in (1, -1)], info.dtype)
    return np.stack(np.meshgrid(parts, parts), axis=-1).view(dtype).ravel()


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("function", [np.absolute, np.exp, lambda x: x[:, None] / x], ids=["abs", "exp", "divide"])
def test_extreme_values_overflow_only_where_they_do_in_numpy(function, dtype):
    x, info = extremes(dtype), np.finfo(dtype)
    if function is np.exp:
        x = x[(x.real < 1e3) | (abs(x.imag) > info.tiny) | (x.imag == 0)]
    with np.errstate(all="ignore"):
        wanted = function(x)
    got = tw.jit(function, strict=True)(x)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(got), part(wanted), rtol=8 * info.eps, atol=info.tiny)


def test_a_complex_scalar_that_changes_costs_one_more_compilation(programs):
    rotate, x = tw.jit(lambda x, phase: x * phase, strict=True), sample(9, "complex64")
    for phase in (1j, 2 - 1j, -3j, 4 + 0j):
        assert_same(rotate(x, phase), x * phase)
    assert len(programs) == 2


def test_an_executable_takes_complex_arrays_of_any_strides():
    product = tw.jit(lambda a, b: a @ b.conj()).compile(*specs((13, 31), (31, 17), dtype="complex64"))
    a, b = sample((13, 31), "complex64"), sample((31, 17), "complex64", seed=1)
    for x, y in zip(layouts(a), layouts(b)[::-1], strict=True):
        assert_same(product(x, y), a @ b.conj())


@pytest.mark.parametrize("source", ["x @ y", "x.conj() @ y", "x @ y.conj()", "x.conj().T @ y.conj()"])
def test_a_product_reads_one_operand_in_place_and_is_written_straight_into_its_result(source):
    plan = plan_of(program(source), *specs((500, 500), (500, 500), dtype="complex128"))
    (multiply,), (expansion,) = steps_of(plan, Multiply), steps_of(plan, Compute)
    assert multiply.value is plan.graph.outputs[0].value
    assert sum(isinstance(read.source, Input) for read in multiply.value.elements) == 1
    assert expansion.value.size == 3 * 500 * 500


def test_a_real_by_complex_product_does_half_the_work_and_expands_nothing():
    plan = plan_of(operator.matmul, tw.spec((500, 500)), tw.spec((500, 500), "complex128"))
    (multiply,) = steps_of(plan, Multiply)
    assert np.prod(multiply.value.extents) == 2 * 500**3
    assert not steps_of(plan, Compute)
