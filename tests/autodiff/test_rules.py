"""Each primitive's first and second derivatives, against differences."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import tilewise as tw
from differences import assert_gradient
from support import normal
from tilewise.autodiff.rules import PIECEWISE, RULES
from tilewise.autodiff.slopes import SLOPES
from tilewise.graph import complex as cx
from tilewise.graph.scalar import OPS
from tilewise.trace.primitives import PRIMITIVES

A, B, V, T = normal(5, 6), normal(5, 6, seed=1), normal(6), normal(3, 4, 5)
SQUARE, Z, W = normal(5, 5), A + 1j * B, normal(5, 6, seed=2) - 1j * normal(5, 6, seed=3)
PICKS = np.array([4, 0, 4, 2, -1, 1, 4])
WITH_ZEROS = np.array([[1.5, 2, -1, 3, 0.5], [2, 0, 3, -1, 2], [0, 2, 0, 3, 1], [0, 0, 0, 1, 2]])


def test_every_primitive_has_a_rule_or_is_known_to_have_no_derivative():
    def gives_floats(op):
        return "f" in op.code and op.returns is None

    discrete = {name for name, op in OPS.items() if not gives_floats(op)} | {"argmax", "argmin", "argsort", "iota"}
    relabelling = {"copy", "transpose", "broadcast", "within"}
    refused = {"opaque", "field", "update_field", "byteswap"}
    assert PRIMITIVES.keys() - RULES.keys() - PIECEWISE.keys() - discrete == relabelling | refused


def _function(name):
    return getattr(np, name, None)


@pytest.mark.parametrize("name", sorted(name for name in {*SLOPES, "absolute"} if _function(name)))
def test_slopes_of_real_ufuncs(name):
    ufunc, rng = _function(name), np.random.default_rng(0)
    x = rng.uniform(0.1, 0.9, (4, 5)) + (name == "arccosh")
    if not (name.startswith("log") or name in ("sqrt", "power", "float_power", "arccosh")):
        x *= rng.choice([-1, 1], x.shape)
    assert_gradient(ufunc, *(x, rng.uniform(0.2, 0.7, 5) * [1, -1, 1, 1, -1])[: ufunc.nin])


@pytest.mark.parametrize("name", sorted(cx.UFUNCS & RULES.keys()))
def test_slopes_of_complex_ufuncs(name):
    ufunc = getattr(np, name)
    assert_gradient(ufunc, *(Z, W[0])[: ufunc.nin], strict=True, second=False)
    assert_gradient(ufunc, *(Z, W[0])[: ufunc.nin])


def _written(x, y):
    x = x * 2
    x[1:4, ::2] = y[:3, 1::2] ** 2
    x[2] += np.sin(x[0])
    x.T[::-1][1] *= y[:, 0]
    return x


def _recurrence(x, v):
    rows = np.zeros_like(x)
    rows[0] = v
    for i in range(1, len(x)):
        rows[i] = np.tanh(rows[i - 1] * x[i]) + x[i - 1]
    return rows[1::2], rows


def _assigned(x, v):
    x = np.cos(x)
    x[[3, 0]] = v
    x[x > 0.8] *= 3
    return x


def _at(ufunc):
    def function(x, terms):
        x = x.copy()
        ufunc.at(x, PICKS, terms)
        return x

    return function


def _diagonal_filled(x, v):
    x = np.sin(x)
    np.fill_diagonal(x, v[:5])
    return x


def _parts_assigned(z, x):
    z = z * z
    z.real[1:] = x[1:]
    z.imag[:, :2] *= x[:, 2:4]
    return z


def _softmax(z, axis=-1):
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


CASES = {
    "broadcasts": (lambda a, v, s: a * v + s / (2 + v**2) - np.broadcast_to(v, (3, 1, 6)), A, V, np.array(0.7)),
    "powers": (lambda a: a**3 + (1 + a * a) ** -2 + a**4 + (2 + np.sin(a)) ** 1.5, A),
    "where and clip": (lambda a, v: np.where(a > v, a * v, np.exp(v)) + np.clip(a, -0.5, v + 3), A, V),
    "exponents": (lambda a: (np.ldexp(a, np.arange(6)), np.frexp(a)[0], np.modf(3 * a)[0]), A),
    "special functions": (lambda a: (special.erf(a), special.erfc(a), special.expit(a)), A),
    "transposes": (lambda t: t.transpose(2, 0, 1) ** 2 * t.T.swapaxes(1, 2), T),
    "reshapes": (lambda t: (t.reshape(12, 5) * t[0, 0], t.T.reshape(2, -1) ** 2, t.reshape(3, 2, 10).sum(2)), T),
    "slices": (lambda a: (a[1:, ::2] * a[:-1, 1::2], a[::-1, None, 2][1:4] ** 2, a[3, 4] * a[::-2][:, ::-3]), A),
    "rows": (lambda a: [a[i] * a[i - 1] for i in (0, 4, 3)], A),
    "diagonals": (lambda a, t: (np.diagonal(a, 1) ** 2, np.trace(a @ a.T), np.diagonal(t, 0, 0, 2)), A, T),
    "windows": (lambda a: np.sin(sliding_window_view(a, (2, 3))), A),
    "windows of one axis": (lambda a, v: sliding_window_view(a, (3, 2, 5), (1, 1, 0)) @ v[:5], A, V),
    "sums": (lambda t: (t.sum(), np.sum(t**2, (0, 2)), t.mean(1, keepdims=True) * t, t.std(0), t[:1].sum(0)), T),
    "extremes": (lambda t: (t.max(), t.min((0, 2)) ** 2, t.max(1, keepdims=True) * t), T),
    "products": (lambda t: (t.prod(), t.prod((0, 2)), t.prod(1, keepdims=True)), 1 + T / 4),
    "products with zeros": (lambda a: (a.prod(1), a.prod(0), np.cumprod(a, 1)), WITH_ZEROS),
    "matrix products": (lambda a, b, v: (np.tanh(a @ b.T) / 3, a @ v, v @ v, a.T @ a), A, B, V),
    "symmetric products": (
        lambda a, t: (np.sin(a @ a.T) * V[:5], (g := np.einsum("qia,qjb->iajb", t, t)) / (2 + g.swapaxes(1, 3) ** 2)),
        A,
        T,
    ),
    "products with itself": (lambda s, t: (np.sin(s @ s), np.sin(t @ t.mT), np.einsum("ij,ji->ij", s, s)), SQUARE, T),
    "stacked products": (lambda t, a: (t @ a, t[:, None] @ np.swapaxes(t, 1, 2)), T, A),
    "einsums": (lambda t, a, s: np.einsum("ijk,kl,mk,nn->ilm", t, a, s, s), T, A, SQUARE),
    "einsum of diagonals": (lambda s, v: (np.einsum("ii,ij->ij", s, s), np.einsum("ii,j->", s, v)), SQUARE, V),
    "einsum that broadcasts": (lambda a, v: np.einsum("ij,ij,j->i", a[:1], a, v[:1]), A, V),
    "joins": (lambda a, v: (np.concatenate([a, v[None] ** 2, a[:0], a]), np.stack([v, a[0] * v], 1)), A, V),
    "padding": (lambda a: (np.pad(a, 2) ** 2, np.pad(a, 1, "reflect"), np.roll(a, 2, 1) * a, np.tile(a, 2)), A),
    "writes": (_written, A, B),
    "a recurrence": (_recurrence, A, V),
    "advanced writes": (_assigned, A, V),
    "a filled diagonal": (_diagonal_filled, SQUARE, V),
    "gathers": (lambda a: (a[PICKS] ** 2, a[:, PICKS[:2]], a[PICKS, PICKS[::-1]], a[PICKS[:, None], PICKS]), A),
    "gathers along an axis": (lambda a: [np.take_along_axis(a, np.tile(PICKS[:n], (5, 1)), 1) for n in (1, 7)], A),
    "computed positions": (lambda a, b: np.sin(a[np.argmax(b, 0)]), A, B),
    "bins": (lambda v: np.bincount(PICKS[:4], v[:4] ** 2, 6), V),
    **{f"{u.__name__}.at": (_at(u), A, normal(7, 6)) for u in (np.add, np.multiply, np.maximum, np.minimum)},
    "multiply.at with zeros": (_at(np.multiply), A[:, :4], np.vstack([WITH_ZEROS.T, WITH_ZEROS.T[:2]])),
    "scans": (lambda a: (np.cumsum(a, 0) ** 2, np.cumsum(a), np.cumprod(a, 1), np.cumsum(a, 1).sum(0)), A),
    "running extremes": (lambda a: (np.maximum.accumulate(a, 1) ** 2, np.minimum.accumulate(a, 0)), A),
    "ends of sorts": (lambda a: (np.sort(a)[:, :2] ** 2, np.sort(a, 0)[::-1][0]), normal(40, 30)),
    "softmax": (lambda a, b: np.tanh(_softmax(a @ b.T) @ b[:, :2]), A, B),
    "complex parts": (lambda z, a: (z.real * z.imag, abs(z * a), np.conj(z) * z, a + 0j, a.imag), Z, A),
    "complex products": (lambda z, w: (z @ w.T, np.vdot(z, w), np.vecdot(z, w), np.cumsum(z, 0), z[PICKS]), Z, W),
    "writes to parts": (_parts_assigned, Z, A),
    "empty arrays": (lambda a, e: (a[:, :0] @ e, np.sum(e) * a, a[2:2], e * a[0, :3]), A, np.zeros((0, 3))),
}


@pytest.mark.parametrize("case", CASES)
def test_compiled_gradients(case):
    assert_gradient(*CASES[case], second=False, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_small_gradients_and_second_derivatives(case):
    assert_gradient(*CASES[case])


def test_a_whole_sort_has_a_gradient():
    assert_gradient(lambda a, v: (np.sort(a, 0) ** 2, np.sort(v)), A, V)


def test_ties_share_the_gradient_and_kinks_have_jax_s_slopes():
    x = np.array([1.0, 3.0, 3.0, 0.0])
    assert tw.grad(np.max)(x).tolist() == [0, 0.5, 0.5, 0]
    assert tw.grad(lambda x: np.maximum(x, 1).sum())(x).tolist() == [0.5, 1, 1, 0]
    assert tw.grad(lambda x: abs(x).sum())(x).tolist() == [1, 1, 1, 1]
    assert tw.grad(lambda x, p: (x**p).sum(), (0, 1))(np.zeros(2), np.array([0.0, 2.0]))[0].tolist() == [0, 0]


def test_the_side_of_a_where_that_is_not_chosen_gets_zero_even_from_an_infinite_cotangent():
    gradient = tw.grad(lambda x: np.sqrt(np.where(x > 0, x, 0).sum() + x[:1].sum() * 0))
    assert gradient(-np.ones(3))[1:].tolist() == [0, 0]


def test_factors_that_cancel_along_a_long_chain_do_not_overflow():
    def chain(x, scale):
        for _ in range(60):
            x = x * scale / np.float32(1000)
        return x.sum()

    np.testing.assert_allclose(tw.grad(chain)(np.ones(3, "f4"), np.full(3, 1000, "f4")), 1, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "complex64"])
def test_a_gradient_has_the_precision_of_its_argument(dtype):
    x = np.arange(4).astype(dtype)
    gradient = tw.jit(tw.grad(lambda x: (x * x * np.arange(4.0)).sum().real), strict=True)(x)
    np.testing.assert_array_equal(gradient, np.array([0, 2, 8, 18], x.dtype.newbyteorder("=")), strict=True)
