"""Ufuncs and operators have NumPy's promotion, values, errors and memory order."""

import itertools
import operator

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import DTYPES, agree, layouts, lines, program, sample
from tilewise.graph.scalar import OPS

UFUNCS = [getattr(np, name) for name in OPS if isinstance(getattr(np, name, None), np.ufunc)]
SCALARS = [True, 3, -3, 300, 2**63, -(2**70), 2.5, -0.0, np.float32(1.5), np.int8(-2), np.uint64(3), np.array(2)]


def has_code(ufunc, *operands):
    """A call that is wrong counts as having code, since its error must not be a break."""
    types = [type(x) if type(x) in (int, float) else np.asarray(x).dtype for x in operands]
    try:
        loop = ufunc.resolve_dtypes((*types, None))
    except TypeError:
        return True
    return loop[0] != np.float16 or ufunc not in (np.nextafter, np.spacing)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_every_ufunc_promotes_as_in_numpy(reference, ufunc):
    for dtypes in itertools.product(DTYPES, repeat=ufunc.nin):
        operands = [sample(5, dtype, seed) for seed, dtype in enumerate(dtypes)]
        agree(ufunc, *operands, **({} if has_code(ufunc, *operands) else {"min_work": 0}))


@pytest.mark.parametrize("name", ["add", "sub", "truediv", "floordiv", "pow", "lt", "eq", "and_", "lshift"])
def test_python_scalars_are_weak_and_numpy_scalars_are_not(reference, name):
    function = getattr(operator, name)
    for dtype, scalar in itertools.product(DTYPES, SCALARS):
        options = {"min_work": 0} if name == "pow" else {}
        agree(function, sample(5, dtype), scalar, **options)
        agree(lambda x, s: function(s, x), sample(5, dtype), scalar, **options)
        if name in ("add", "lt"):
            agree(lambda x, s: function(x[1], s), sample(5, dtype), scalar)


def test_where_and_clip_promote_as_in_numpy(reference):
    for dtype, scalar in itertools.product(DTYPES, SCALARS):
        agree(lambda x, s: np.where(x, x, s), sample(5, dtype), scalar, min_work=0)
        agree(lambda x, s: np.clip(x, s, 4), sample(5, dtype), scalar, min_work=0)
        agree(lambda x, s: x.clip(max=s), sample(5, dtype), scalar, min_work=0)


def test_results_have_numpys_memory_order(reference):
    shapes = [(3, 4, 5), (3, 1, 5), (4, 5), (3, 4, 1), (5,)]
    for left, right in itertools.product(shapes[:2], shapes):
        for x, y in itertools.product(layouts(sample(left)), layouts(sample(right))):
            agree(lambda x, y: (x + y, np.where(y > 0, y, x), x.astype("f4"), np.copy(x), np.ones_like(x)), x, y)


@pytest.mark.parametrize(
    "source",
    lines("""
    x + y[:2]
    np.add(x, y, dtype="f4"), np.add(x, y, order="F"), np.add(x, 1, dtype="i2", casting="unsafe")
    np.add(x, y, dtype="i4")
    x + [1, 2, 3, 4], np.arange(4) * x, np.float32(2) * x, (1, 2, 3, 4) - x
    divmod(x, 3), np.divmod(7, y), abs(x), +x, -x, ~(x > 0)
    np.subtract.outer(x, y), np.maximum.outer(y, 2)
    np.where(x > 0, 1, 2.5), np.where(True, x, y), np.where(x[0, 0], 1, 2), np.where([1, 0, 1, 0], x, 0)
    np.clip(x, y, 3), np.clip(x, None, 1), np.clip(x, min=0), np.clip(x), np.clip(2, x, 3), x.clip(4, 1)
    np.clip(x, 1)
    x.astype(int), x.astype(bool), x.astype("f4", order="F"), np.astype(x, "i1"), x.astype(float, copy=False) is x
    x.astype(int, casting="safe")
    x.copy(), x.T.copy(), x.T.copy("K"), np.copy(x.T), x.sum().copy(), x.sum().astype("f4"), x.real, x.imag, x.conj()
    x.copy("Z")
    np.zeros_like(x), np.ones_like(x.T, int), np.full_like(x, y), np.full_like(x, 2.5, int), np.zeros_like(x, shape=7)
    np.empty_like(x.T).strides, np.zeros_like(x.sum()), np.ones_like(x.T, shape=(2, 5))
    x.astype(int) ** 5, x.astype(int) ** 0, (x > 0) ** 2, (x > 0) ** 3, x.astype("i1") ** 0.5, 2**x, x.T**0
    x.astype(int) ** -1
    x.sum() ** 2, x.sum() ** 0, abs(x).sum() ** 0.5, 2 ** x.max()
    np.shape(x), np.ndim(x), np.size(x, 1), np.result_type(x, 1), np.iscomplexobj(x), np.can_cast(x, "f4")
    x[:0] + y, np.exp(x[:, :0])
    """),
)
def test_elementwise_forms_compile(reference, source):
    agree(program(source), sample((3, 4)), sample(4, seed=1))


def test_signed_and_unsigned_integers_compare_by_value():
    def compare(x, y):
        return x < y, y <= x, x == y, x != y, y > -1, x.astype("i1") < 1000, y == 2**70

    agree(compare, np.array([-1, 2**63 - 1, 5, -(2**63)]), np.array([2**64 - 1, 2**63, 5, 2**63], "u8"))


@pytest.mark.parametrize(("dtype", "ulps"), [("float32", 4), ("float64", 2)])
def test_constant_powers_keep_their_accuracy_and_special_values(dtype, ulps):
    exponents = [2, 0.5, -1, 1, 0, 3, 4, -2, 3.0, 6, -12]
    x = np.concatenate([np.random.default_rng(0).uniform(0.1, 8, 20_000), [0, -0.0, np.inf, -np.inf, np.nan, -2]])
    x = x.astype(dtype)
    results = tw.jit(lambda x: [x**n for n in exponents], strict=True)(x)
    with np.errstate(all="ignore"):
        for n, result in zip(exponents, results, strict=True):
            if n in (2, 0.5, -1, 1, 0):
                np.testing.assert_array_equal(result, x**n)
            exact = x[:-6].astype(np.longdouble) ** n
            assert np.max(abs(result[:-6] - exact) / np.spacing(exact.astype(dtype))) <= ulps
            np.testing.assert_allclose(result[-6:], x[-6:] ** n, rtol=1e-6)
            np.testing.assert_array_equal(np.signbit(result[-6:-4]), np.signbit(x[-6:-4] ** n))
