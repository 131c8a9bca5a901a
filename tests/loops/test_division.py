"""A division has NumPy's bits, also where it is done by multiplying."""

import ctypes
import os

import numpy as np
import pytest

from support import assert_exact, normal
from tests.fuzzing.differential import everything_staggered
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Iota, Literal
from tilewise.ir.builder import Builder
from tilewise.llvm import machine
from tilewise.llvm.text import module_text
from tilewise.loops import formulas
from tilewise.loops.division import (
    divided,
    divided_together,
    forgiven,
    reciprocal_parts,
    worth_multiplying,
    worth_sharing,
)
from tilewise.loops.rarely import BranchRarely
from tilewise.loops.vector_math.floats import Floats
from tilewise.trace import cache

DIVISORS = [0.2, 3.0, 17.0, 1e-6, 255.0, 1e6, 2 - 2.0**-23, 2 - 2.0**-52, 1 + 2.0**-23, np.pi]


def on_arrays(formula, *arrays, lanes=1):
    """`formula(floats, *values)` for each vector of the arrays."""
    b, dtype, host = Builder(), arrays[0].dtype.name, machine.describe()
    count, out, *sources = b.param("count_bytes", "int64"), *(b.param("array", "ptr") for _ in range(len(arrays) + 1))
    with b.loop(0, count, arrays[0].itemsize * lanes) as at:
        b.store(out, at, formula(Floats(b, dtype, True), *(b.load(each, at, dtype, lanes) for each in sources)))
    function = BranchRarely(host).apply(b.function("f"))
    (symbol,) = machine.load(machine.compile_object(module_text([function], True), host), ["f"])
    result = np.empty_like(arrays[0])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(arrays) + 1))
    signature(symbol.address)(result.nbytes, *(each.ctypes.data for each in (result, *arrays)))
    return result


def by_multiplying(x, divisor, is_forgiven=False):
    return on_arrays(lambda f, x: divided(f, x, divisor, is_forgiven), x)


def assert_same_bits(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


def assert_numpys_bits(x, divisor):
    with np.errstate(all="ignore"):
        pairs = [(by_multiplying(x, divisor), x / divisor)]
        quotient = by_multiplying(x, divisor, is_forgiven=True)
        pairs += [(use(quotient), use(x / divisor)) for use in (np.rint, np.trunc, np.square)]
    for got, wanted in pairs:
        assert_same_bits(got, wanted)


@pytest.mark.parametrize("divisor", DIVISORS)
def test_every_significand_of_float32_is_rounded_correctly(divisor):
    assert_numpys_bits(np.arange(2**23, 2**24).astype("float32"), divisor)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("divisor", DIVISORS)
def test_any_bits_and_the_special_values_give_numpys_quotient(divisor, dtype):
    info = np.finfo(dtype)
    special = np.array([0, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        overflowing = info.max * np.array(divisor, dtype) * (1 + info.eps * np.arange(-9, 9, dtype=dtype))
    patterns = np.frombuffer(np.random.default_rng(0).bytes(2_400_000), dtype)
    assert_numpys_bits(np.concatenate([special, -special, overflowing, patterns]), divisor)


def test_only_a_formula_that_waits_for_the_divider_multiplies():
    x = Iota(ix.axis(0, 100), "float64")
    quotients = [Apply("divide", (x, Literal(divisor, "float64")), "float64") for divisor in DIVISORS]
    assert not worth_multiplying(quotients[:1], set())
    assert 3 <= len(worth_multiplying(quotients, set())) <= 6


def test_a_quotient_that_is_only_rounded_or_squared_needs_no_test():
    def applied(op, *args):
        return Apply(op, args, "float64")

    x = Iota(ix.axis(0, 100), "float64")
    q = applied("divide", x, Literal(17.0, "float64"))
    for terms in [applied("rint", q)], [applied("square", q), applied("trunc", q)], [applied("multiply", q, q)]:
        assert forgiven(terms) == worth_multiplying(terms, {q}) == {q}
    for terms in [applied("floor", q)], [applied("rint", q), q], [applied("square", q), applied("multiply", q, x)]:
        assert not forgiven(terms)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_squared_quotients_are_numpys_at_every_size(dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(2_400_000), dtype)
    with np.errstate(all="ignore"):
        for divisor in 0.3, 1e-6, 1e6:
            assert_exact(lambda x, d=divisor: (x / d) ** 2, x)
        assert_exact(lambda x: ((x / 0.3) ** 2, x / 0.3), x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bins_and_nearest_images_are_numpys_at_their_edges(dtype):
    edges = (np.arange(-2000, 2000) * 0.85).astype(dtype)
    x = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])
    assert_exact(lambda x: (x / 1.7).astype(np.int32), x)
    x[:5] = np.inf, -np.inf, np.nan, -0.0, np.finfo(dtype).max
    assert_exact(lambda x: x - 1.7 * np.round(x / 1.7), x)
    assert_exact(lambda x: np.trunc(x / 1.7), x)


def test_a_stencil_of_many_quotients_has_numpys_bits():
    def differences(u):
        return sum((u[n + 1 : n - 9] - u[n : -10 + n]) / divisor for n, divisor in enumerate(DIVISORS[:9]))

    u = normal(5003)
    u[[7, 100, 101, 2000, 2001, 3000]] = np.inf, 0, 1e-310, 1e308, -1e307, np.nan
    assert_exact(differences, u)


def test_the_few_significands_that_are_tried_vouch_for_all_the_others():
    x = np.arange(2**23, 2**24).astype("float32")
    divisors = np.random.default_rng(0).uniform(1, 2, 40).astype("float32").tolist()
    served = [divisor for divisor in divisors if reciprocal_parts(divisor, "float32")]
    assert len(served) >= 36
    for divisor in served:
        assert np.array_equal(by_multiplying(x, divisor), x / np.float32(divisor))


def hard_quotients(count):
    """Pairs of float64 whose quotients are as near to a tie as any can be."""
    rng, pairs = np.random.default_rng(0), []
    for divisor in [2**53 - 1, 2**52 + 1, *(rng.integers(2**52, 2**53, count) | 1).tolist()]:
        inverse = pow(2**54, -1, divisor)
        rests = (k * inverse % divisor for k in range(-6, 7))
        pairs += [(x, divisor) for rest in rests for x in (rest, rest + divisor) if 2**52 <= x < 2**53]
    return np.array(pairs, "float64").T.copy()


def test_a_constant_of_float64_gives_numpys_quotient_next_to_ties():
    x, divisors = hard_quotients(60) / 2**52
    for divisor in np.unique(divisors).tolist():
        if reciprocal_parts(divisor, "float64"):
            assert_numpys_bits(x[divisors == divisor], divisor)


@pytest.mark.parametrize("lanes", [1, 4])
def test_quotients_that_share_a_reciprocal_are_numpys_next_to_ties_and_at_the_extremes(lanes):
    sizes = [0, 5e-324, 1e-308, 2.0**-401, 2.0**-400, 1e-100, 3, 2.0**400, 2.0**401, 1e308, np.inf, np.nan]
    special = np.meshgrid([*sizes, *np.negative(sizes)], [*sizes, -0.0, -np.nan])
    patterns = np.frombuffer(np.random.default_rng(0).bytes(3_200_000), "float64").reshape(2, -1)
    hard = hard_quotients(20_000)[:, :100_000]
    x, d = np.concatenate([np.reshape(special, (2, -1)), [patterns[0], abs(patterns[1])], hard], axis=1)
    y = np.roll(x, 1)
    for number, dividend in enumerate((x, y)):
        got = on_arrays(lambda f, x, y, d, n=number: divided_together(f, [x, y], d)[n], x, y, d, lanes=lanes)
        with np.errstate(all="ignore"):
            assert_same_bits(got, dividend / d)


def test_only_steady_dividends_share_a_reciprocal_and_only_of_what_is_never_negative():
    x, a, b = (Iota(ix.axis(n, 100), "float64") for n in range(3))
    for op, steady, count in ("sqrt", {a, b}, 2), ("sqrt", {a}, 0), ("negative", {a, b}, 0):
        quotients = [Apply("divide", (each, Apply(op, (x,), "float64")), "float64") for each in (a, b)]
        assert len(worth_sharing(quotients, steady)) == count


@pytest.mark.usefixtures("each_width")
def test_a_potential_of_one_charge_has_numpys_bits(monkeypatch):
    def potential(x, q):
        return np.sum(q / np.sqrt((x[:, None] - x) ** 2 + 0.01), axis=1)

    shared, share = [], formulas.divided_together
    monkeypatch.setattr(formulas, "divided_together", lambda *given: shared.append(1) or share(*given))
    x, q = normal(2500), np.zeros(2500)
    cache.clear()
    with everything_staggered(), np.errstate(all="ignore"):
        for q[1234] in (1.7, 0.0, 1e-310, 1e305, np.inf):
            assert_exact(potential, x, q)
    cache.clear()
    assert shared or not machine.describe(os.environ.get("TILEWISE_CPU")).fma
