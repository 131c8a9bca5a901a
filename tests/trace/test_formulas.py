"""A compiled routine with a formula stays lazy, and gives the routine's answer."""

import math
import zlib

import numpy as np
import pytest
import scipy.special
from pyscf import lib
from scipy.spatial import distance
from scipy.spatial.distance import cdist

import tilewise as tw
from tests.trace.agreement import agree, sample
from tilewise.trace.reach import formulas


@pytest.fixture
def temporary(monkeypatch):
    """Forget the formulas that a test gives."""
    formulas.holders(frozenset({"scipy", "pyscf"}))
    monkeypatch.setattr(formulas, "_formulas", dict(formulas._formulas))


def points(count, dtype="float64", seed=0):
    return (np.random.default_rng(seed).standard_normal((count, 5)) * 3).astype(dtype)


def test_a_formula_is_traced_in_place_of_its_routine_and_only_within_a_call(temporary):
    @tw.formula(math.dist)
    def dist(p, q):
        return np.sqrt(np.sum((p - q) ** 2)) if p.ndim == 1 else NotImplemented

    x, original = np.array([3.0, 4.0]), math.dist
    assert tw.jit(lambda x: math.dist(x * 2, x), strict=True)(x) == 5
    assert math.dist is original
    assert dist(x, 0) == 5


def test_a_formula_that_declines_leaves_a_break_in_the_routines_name(temporary):
    tw.formula(zlib.crc32)(lambda data: NotImplemented)
    jitted, x = tw.jit(lambda x: zlib.crc32(x * 2), min_work=0), np.arange(9.0)
    assert jitted(x) == zlib.crc32(x * 2)
    assert [met.reason for met in jitted.explain(x).breaks] == ["zlib.crc32 needs the value"]


def test_a_ufunc_can_be_given_a_formula_that_calls_it(temporary):
    @tw.formula(scipy.special.exp10)
    def exp10(x):
        return np.exp(x * math.log(10)) if x.dtype == np.float64 else scipy.special.exp10(x)

    agree(lambda x: scipy.special.exp10(x + 1), sample(9), rtol=1e-13)
    agree(lambda x: scipy.special.exp10(x + 1), sample(9, "float32"), min_work=0)


def test_a_formula_needs_a_routine_that_can_be_found():
    with pytest.raises(TypeError, match="takes the function that is to be replaced"):
        tw.formula("cdist")
    with pytest.raises(ValueError, match="no module's attribute"):
        tw.formula(lambda x: x)
    with pytest.raises(ValueError, match="NumPy's own"):
        tw.formula(np.linalg.eigh)


METRICS = ["braycurtis", "canberra", "chebyshev", "cityblock", "correlation", "cosine", "euclidean", "hamming"]
WEIGHTS = [1, 0, 2.5, 1, 3]


@pytest.mark.parametrize(
    "keywords",
    [{"metric": metric} for metric in (*METRICS, "sqeuclidean", "minkowski")]
    + [{"metric": "minkowski", "p": p} for p in (1, 3, 0.5)]
    + [{"metric": metric, "w": WEIGHTS} for metric in ("braycurtis", "canberra", "euclidean", "minkowski")],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int8"])
def test_cdist_is_compiled(keywords, dtype, reference):
    x, y = points(7, dtype), points(4, dtype, seed=1)
    x[0] = y[0] = 0
    if dtype == "float64":
        x[1, 2], x[2, 0] = np.nan, np.inf
    agree(lambda x, y: distance.cdist(x, y, **keywords), x, y, rtol=1e-12, strict=True, modules=["scipy"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: cdist(x, y, "seuclidean"),
        lambda x, y: cdist(x, y, lambda u, v: u @ v),
        lambda x, y: cdist(x, y[:, 1:]),
        lambda x, y: cdist(x[0], y),
        lambda x, y: cdist(x, y, w=-np.ones(5)),
        lambda x, y: cdist(x, y, out=np.empty((7, 4))),
        lambda x, y: cdist(x, y, out=np.empty((4, 7))),
        lambda x, y: cdist(x, [[1, 2, 3, 4, 5]]),
    ],
)
def test_the_rest_of_cdist_gives_scipys_answer_or_error(function):
    agree(function, points(7), points(4, seed=1), rtol=1e-12, min_work=0, modules=["scipy"])


def test_cdist_is_lazy_only_with_scipy_in_modules():
    def nearest(x):
        return cdist(x, x + 1).min(axis=1)

    x = points(2000)
    agree(nearest, x, rtol=1e-13, memory="1MB", strict=True, modules=["scipy"])
    with pytest.raises(tw.GraphBreakError):
        tw.jit(nearest, strict=True)(x)


def into(function, c):
    return function(c) is c, c


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: lib.einsum("ij, jk -> ki", a, b),
        lambda a, b: lib.einsum("ij,jk,lk->il", a, b, b),
        lambda a, b: lib.einsum("ij->j", a),
        lambda a, b: into(lambda c: lib.einsum("ij,jk->ik", a, b, alpha=2, beta=3, out=c), a @ b + 1),
        lambda a, b: lib.dot(a, b=b),
        lambda a, b: lib.dot(b.T, a.T, 0.5),
        lambda a, b: into(lambda c: lib.dot(a, b, 2, c, 3), a @ b + 1),
        lambda a, b: into(lambda c: lib.dot(a, b, c=c), a @ b * np.nan),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_pyscfs_contractions_are_compiled(function, dtype, reference):
    agree(function, sample((30, 25), dtype), sample((25, 28), dtype), order=False, strict=True, modules=["pyscf"])
