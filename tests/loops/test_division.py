"""A division by a constant has NumPy's bits, also where it is done by multiplying."""

import ctypes

import numpy as np
import pytest

from support import assert_exact, normal
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Iota, Literal
from tilewise.ir.builder import Builder
from tilewise.llvm import machine
from tilewise.llvm.text import module_text
from tilewise.loops.division import divided, worth_multiplying
from tilewise.loops.vector_math.floats import Floats

DIVISORS = [0.2, 3.0, 17.0, 1e-6, 255.0, 1e6, 2 - 2.0**-23, 2 - 2.0**-52, 1 + 2.0**-23, np.pi]


def by_multiplying(x, divisor, to_round=False):
    b = Builder()
    count, source, out = b.param("count_bytes", "int64"), b.param("source", "ptr"), b.param("out", "ptr")
    with b.loop(0, count, x.itemsize) as at:
        b.store(out, at, divided(Floats(b, x.dtype.name, True), b.load(source, at, x.dtype.name), divisor, to_round))
    (symbol,) = machine.load(machine.compile_object(module_text([b.function("f")], True), machine.describe()), ["f"])
    result = np.empty_like(x)
    ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 2)(symbol.address)(
        x.nbytes, x.ctypes.data, result.ctypes.data
    )
    return result


def assert_numpys_bits(x, divisor):
    with np.errstate(all="ignore"):
        pairs = [(by_multiplying(x, divisor), x / divisor)]
        if x.dtype.type(divisor) > 1:
            quotient = by_multiplying(x, divisor, to_round=True)
            pairs += [(whole(quotient), whole(x / divisor)) for whole in (np.rint, np.trunc)]
    for got, wanted in pairs:
        np.testing.assert_array_equal(got, wanted, strict=True)
        assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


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
    assert not worth_multiplying(quotients[:1])
    assert 3 <= len(worth_multiplying(quotients)) <= 6


def test_a_quotient_that_is_only_rounded_is_multiplied():
    def applied(op, *args):
        return Apply(op, args, "float64")

    x = Iota(ix.axis(0, 100), "float64")
    quotient, larger = (applied("divide", x, Literal(divisor, "float64")) for divisor in (17.0, 0.2))
    assert worth_multiplying([applied("rint", quotient)]) == {applied("rint", quotient)}
    for terms in [applied("floor", quotient)], [applied("rint", larger)], [applied("rint", quotient), quotient]:
        assert not worth_multiplying(terms)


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
