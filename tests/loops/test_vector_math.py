"""The inlined math keeps its error bounds and NumPy's special values, with and without fused multiply-adds."""

import ctypes
import functools
import math
import subprocess
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.special

import tilewise as tw
from tilewise import ir
from tilewise.ir.builder import Builder
from tilewise.llvm import machine
from tilewise.llvm.text import module_text
from tilewise.loops.passes import Hoist, Simplify, Unroll
from tilewise.loops.rarely import BranchRarely
from tilewise.loops.vector_math import EXPANSIONS, ExpandMath

LIMIT_ULP = {"float32": 4, "float64": 2}
BINARY = ("pow", "atan2", "hypot", "fmod")
FUNCTIONS = [op for op in EXPANSIONS if op != "exp_nonpositive"]
CASES = [(op, dtype) for dtype in LIMIT_ULP for op in FUNCTIONS]
UNARY = [case for case in CASES if case[0] not in BINARY]

every_cpu = pytest.mark.parametrize("cpu", ["x86-64", "haswell", "skylake-avx512"])
every_dtype = pytest.mark.parametrize("dtype", LIMIT_ULP)


def ufunc(op):
    op = op.removesuffix("_nonpositive")
    name = "power" if op == "pow" else f"arc{op[1:]}" if op[0] == "a" else op
    return getattr(np, name, None) or getattr(scipy.special, name)


def loop_text(op, dtype, target, lanes, copies):
    b = Builder()
    count, out = b.param("count_bytes", "int64"), b.param("out", "ptr")
    sources = [b.param("source", "ptr") for _ in range(ufunc(op).nin)]
    vector_bytes = lanes * np.dtype(dtype).itemsize
    with b.loop(0, count, vector_bytes * copies) as start, b.unrolled(copies) as copy:
        at = start + copy * vector_bytes
        b.store(out, at, b.op(op, *(b.load(source, at, dtype, lanes) for source in sources)))
    function = b.function("f")
    for step in (ExpandMath(target), Hoist(()), Unroll(), Simplify(), BranchRarely(target)):
        function = step.apply(function, ir.InplaceMode.ALLOW)
    return module_text([function], target.fma)


@functools.cache
def compiled(op, dtype, cpu, lanes=None, copies=1):
    """`op` as a function of arrays."""
    target = machine.describe(cpu)
    lanes = lanes or target.vector_bytes // np.dtype(dtype).itemsize
    (symbol,) = machine.load(machine.compile_object(loop_text(op, dtype, target, lanes, copies), target), ["f"])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + ufunc(op).nin))

    def run(*operands):
        size = len(operands[0])
        padded = [np.pad(np.asarray(x, dtype), (0, -size % (lanes * copies))) for x in operands]
        out = np.empty_like(padded[0])
        signature(symbol.address)(out.nbytes, *(x.ctypes.data for x in (out, *padded)))
        return out[:size]

    return run


def reference(op, *operands):
    """The result with at least eleven more bits."""
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    if np.finfo(wide).nmant < np.finfo(operands[0].dtype).nmant + 11:
        pytest.skip("long double is no wider than float64 here")
    with np.errstate(all="ignore"):
        if op in ("erf", "erfc") and wide is np.longdouble:
            return long_erf(operands[0].astype(wide))[op == "erfc"]
        return ufunc(op)(*(x.astype(wide) for x in operands))


def long_erf(x):
    """`erf` and `erfc` in long double, which SciPy lacks: a series of positive terms, and a continued fraction."""
    size = np.minimum(abs(x), 40)
    top = np.rint(size * 2**20) / 2**20  # Its square is exact.
    gaussian = np.exp(-top * top) * np.exp((top - size) * (top + size)) / np.sqrt(4 * np.arctan(x.dtype.type(1)))
    near, erf = size < 1.25, np.empty_like(x)
    small, large, series = size[near], size[~near], 1
    for n in range(30, 0, -1):
        series = 1 + series * 2 * small * small / (2 * n + 1)
    fraction = large
    for n in range(200, 0, -1):
        fraction = large + n / 2 / fraction
    erf[near], erf[~near] = 2 * small * series * gaussian[near], 1 - gaussian[~near] / fraction
    erfc = 1 - erf
    erfc[~near] = gaussian[~near] / fraction
    return np.copysign(erf, x), np.where(x < 0, 2 - erfc, erfc)


def error_ulp(result, exact):
    """Infinity counts as the number after the largest, and a NaN on one side only as an infinite error."""
    info = np.finfo(result.dtype)
    one = exact.dtype.type(1)
    beyond = np.ldexp(one, info.maxexp)
    with np.errstate(all="ignore"):
        result, exact = (np.clip(x.astype(exact.dtype), -beyond, beyond) for x in (result, exact))
        _, exponent = np.frexp(np.clip(abs(exact), info.smallest_normal, info.max))
        error = abs(result - exact) / np.ldexp(one, exponent - info.nmant - 1)
    return np.where(np.isnan(result) & np.isnan(exact), 0, np.where(np.isnan(error), np.inf, error))


def assert_accurate(op, cpu, *operands):
    dtype = operands[0].dtype.name
    error = error_ulp(compiled(op, dtype, cpu)(*operands), reference(op, *operands))
    worst = error.argmax()
    assert error[worst] <= LIMIT_ULP[dtype], f"{op} at {[float(x[worst]).hex() for x in operands]}"


def assert_same_bits(result, expected):
    """Any NaN is as good as another."""
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(np.signbit(result) | np.isnan(result), np.signbit(expected) | np.isnan(expected))


def around(centres, dtype, steps):
    """The floats within `steps` of each centre, and their negatives."""
    bits = np.asarray(centres, dtype).view(dtype.replace("float", "int"))
    near = (bits[:, None] + np.arange(-steps, steps + 1, dtype=bits.dtype)).view(dtype).ravel()
    return np.concatenate([near, -near])


def samples(dtype, count, seed=0):
    """Random bit patterns, moderate magnitudes, and the ranges in which the functions do their work."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    patterns = np.frombuffer(rng.bytes(count * info.dtype.itemsize), dtype)
    moderate = rng.choice([-1, 1], count) * np.exp2(rng.uniform(-info.nmant - 4, 44, count))
    ranges = [rng.uniform(-end, end, count) for end in (1, 2, 5, 45, 1.2 * info.maxexp)]
    return np.concatenate([patterns, np.concatenate([moderate, *ranges]).astype(dtype)])


def edges(dtype):
    """Where results overflow, vanish or saturate, and where an expansion changes its method."""
    info = np.finfo(dtype)
    powers = np.array([info.maxexp, info.maxexp + 1, info.minexp, *(info.minexp - info.nmant - np.arange(4))])
    seams = [0.25, 0.5, 0.625, 0.75, 1, 1.5, 2, 4, 6, 10, 20, 27, 2**13, 2**28, 6400, 2**18, 1.6e6, 2**40, info.eps / 4]
    roots = [root - shift for root in (0.5**0.5, 2**0.5) for shift in (0, 1)]
    halves = np.arange(1, 120) * np.log(2) / 4
    return around(
        [0, info.smallest_normal, info.max, *powers, *powers * np.log(2), *seams, *roots, *halves], dtype, 200
    )


@functools.cache
def near_multiples_of_half_pi(dtype):
    """Small multiples, and in each binade the floats that a continued fraction shows to be closest to one."""
    precision = np.finfo(dtype).nmant + 1
    with mpmath.workprec(300):
        centres = [float(k * mpmath.pi / 2) for k in range(1, 5000)]
        for exponent in range(1, 45):
            spacing = mpmath.ldexp(1, exponent - precision)
            rest, before, numerator = mpmath.pi / 2 / spacing, 0, 1
            while numerator < 2**precision:
                centres += [float(k * numerator * spacing) for k in (1, 2, 3)]
                before, numerator = numerator, int(rest) * numerator + before
                rest = 1 / mpmath.frac(rest)
    return around(centres, dtype, 2)


def pair_samples(op, dtype, count, seed=0):
    """Unrelated operands, and those of like size. For a power, bases whose results spread over the whole range."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    if op != "pow":
        x = samples(dtype, count, seed)
        with np.errstate(all="ignore"):
            alike = (x * rng.uniform(-3, 3, x.size)).astype(dtype)
        return np.concatenate([x, x]), np.concatenate([rng.permutation(x), alike])
    lowest = info.minexp - info.nmant
    sizes = [rng.uniform(-end, end, count) for end in (1e-4, 0.6, 3, info.maxexp - 1)]
    x = np.exp2(np.concatenate([*sizes, rng.uniform(lowest, info.minexp, count)])).astype(dtype)
    x = x[x != 1]
    y = rng.uniform(lowest - 6, info.maxexp + 2, x.size) / np.log2(x)
    return np.concatenate([x, -x]), np.concatenate([y, np.rint(y)]).astype(dtype)


@every_cpu
@pytest.mark.parametrize(("op", "dtype"), UNARY)
def test_the_error_is_within_the_limit_over_the_whole_range(op, dtype, cpu):
    assert_accurate(op, cpu, np.concatenate([samples(dtype, 8000), edges(dtype)]))


@every_cpu
@pytest.mark.parametrize(("op", "dtype"), [case for case in CASES if case[0] in ("sin", "cos", "tan")])
def test_the_error_is_within_the_limit_next_to_multiples_of_half_pi(op, dtype, cpu):
    x = near_multiples_of_half_pi(dtype)
    # The C library serves huge arguments, and glibc itself is several ULP out at a few of these.
    as_library = compiled(op, dtype, cpu)(x) == list(map(getattr(math, op), x.tolist()))
    assert_accurate(op, cpu, x[~(as_library & (abs(x) > 1e6))])


@every_cpu
@every_dtype
@pytest.mark.parametrize("op", BINARY)
def test_functions_of_two_operands_are_within_the_limit_over_the_whole_range(op, dtype, cpu):
    x, y = pair_samples(op, dtype, 5000)
    assert_accurate(op, cpu, x, y)
    if op == "fmod":
        assert_same_bits(compiled(op, dtype, cpu)(x, y), reference(op, x, y).astype(dtype))


@every_cpu
@every_dtype
def test_a_constant_power_by_multiplying_keeps_the_limit_and_the_special_values(dtype, cpu, monkeypatch):
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    exponents = [-64, -12, -6.5, -3, -2.5, -1.5, -0.5, 1.5, 2.5, 3.5, 5, 6, 7, 12, 31.5, 63, 64]
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    for exponent in exponents:
        power = tw.jit(lambda x, exponent=exponent: np.power(x, exponent), strict=True)
        with np.errstate(all="ignore"):
            # The results spread over the whole range, and past both ends.
            spread = np.exp2(rng.uniform(-1.2, 1.2, 20_000) * info.maxexp / exponent).astype(dtype)
            x = np.concatenate([spread, -spread, samples(dtype, 4000), edges(dtype)])
            special = np.array([0.0, -0.0, 1, -1, 4, -4, 0.25, np.inf, -np.inf, np.nan] * 20, dtype)
            wanted = np.power(special, np.full_like(special, exponent))
        exact = reference("pow", x, np.full_like(x, exponent))
        assert error_ulp(power(x), exact).max() <= 1.5, exponent
        assert_same_bits(power(special), wanted)


@every_cpu
@every_dtype
def test_the_exponential_of_what_is_never_positive_keeps_the_limit_and_the_special_values(dtype, cpu):
    assert_accurate("exp_nonpositive", cpu, -abs(np.concatenate([samples(dtype, 8000), edges(dtype)])))
    special = compiled("exp_nonpositive", dtype, cpu)([0.0, -0.0, -1e4, -np.inf, np.nan])
    assert_same_bits(special, np.array([1, 1, 0, 0, np.nan], dtype))


def test_the_reference_for_the_error_function_has_more_bits_than_float64():
    x = np.array([1e-30, 0.3, 1.249, 1.25, 3, 26.1, -2], np.longdouble)
    with mpmath.workprec(100):
        for function, values in zip((mpmath.erf, mpmath.erfc), long_erf(x), strict=True):
            for argument, value in zip(x, values, strict=True):
                assert abs(mpmath.mpf(str(value)) / function(float(argument)) - 1) < 2**-58


@every_cpu
@pytest.mark.parametrize(("op", "dtype"), UNARY)
def test_special_values_are_numpys(op, dtype, cpu):
    info = np.finfo(dtype)
    x = np.array([0, info.smallest_subnormal, info.smallest_normal, 1, 2, 1e4, info.max, np.inf, np.nan], dtype)
    x = np.concatenate([x, -x, around([np.nan], dtype, 600)])
    with np.errstate(all="ignore"):
        expected = reference(op, x).astype(dtype)
    special = ~np.isfinite(expected) | ~np.isfinite(x) | (expected == 0) | (x == 0)
    assert_same_bits(compiled(op, dtype, cpu)(x)[special], expected[special])


@every_cpu
@every_dtype
@pytest.mark.parametrize("op", BINARY)
def test_special_and_exact_results_of_two_operands_are_numpys(op, dtype, cpu):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    values = [0, info.smallest_subnormal, 0.25, 0.5, 1, 1.5, 2, 3, 4, 7, 10, 15, whole + 1, 2 * whole - 1, 2 * whole]
    values = np.array([*values, info.max, np.inf, np.nan])
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid(*[np.concatenate([values, -values])] * 2))
    exact = reference(op, x, y)
    with np.errstate(all="ignore"):
        expected = exact.astype(dtype)
    special = ~np.isfinite(expected) | (expected == 0) | ~np.isfinite(x) | ~np.isfinite(y) | (x == 0) | (y == 0)
    special |= (expected == exact) & (op != "atan2")
    assert_same_bits(compiled(op, dtype, cpu)(x, y)[special], expected[special])


@every_cpu
@every_dtype
def test_whole_powers_of_two_and_ten_are_exact(dtype, cpu):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    assert_same_bits(compiled("exp2", dtype, cpu)(n), np.ldexp(1.0, n))
    assert_same_bits(compiled("log2", dtype, cpu)(np.ldexp(1.0, n)), n)
    n = np.arange(-37, 39) if dtype == "float32" else np.arange(-307, 309)
    assert_same_bits(compiled("log10", dtype, cpu)([float(f"1e{k}") for k in n]), n)
    n = np.arange(11 if dtype == "float32" else 23)
    assert_same_bits(compiled("pow", dtype, cpu)(np.full(len(n), 10), n), [float(10**k) for k in n.tolist()])
    assert_same_bits(compiled("cbrt", dtype, cpu)(np.arange(-250, 250) ** 3), np.arange(-250, 250))


@every_cpu
@every_dtype
@pytest.mark.parametrize(("op", "peak"), [("sin", np.pi / 2), ("cos", 0), ("cos", np.pi)])
def test_sine_and_cosine_reach_one_and_never_pass_it(op, peak, dtype, cpu):
    x = peak + np.linspace(-4, 4, 400_001) * np.sqrt(np.finfo(dtype).eps)
    run = compiled(op, dtype, cpu)
    assert abs(run([peak])) == 1
    assert abs(run(x)).max() == 1


@every_cpu
@every_dtype
@pytest.mark.parametrize(("op", "phase"), [("sin", 0.5), ("cos", 0)])
def test_distant_peaks_where_the_reduction_overshoots_stay_within_one(op, phase, dtype, cpu):
    x = around((np.arange(1, 84_000) + phase) * np.pi, dtype, 2)
    assert abs(compiled(op, dtype, cpu)(x)).max() == 1


@every_cpu
@every_dtype
def test_tanh_rises_to_exactly_one(dtype, cpu):
    x = np.linspace(2, 25, 500_000)
    run = compiled("tanh", dtype, cpu)
    result = run(x)
    assert (np.diff(result) >= 0).all()
    assert (result[x > (9.1 if dtype == "float32" else 19.1)] == 1).all()
    assert_same_bits(run(-x), -result)


@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512"])
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_a_lane_has_the_same_bits_alone_and_among_any_neighbours(op, dtype, cpu):
    x = samples(dtype, 300)
    operands = [np.random.default_rng(seed).permutation(x) for seed in range(ufunc(op).nin)]
    alone = compiled(op, dtype, cpu, lanes=1)(*operands)
    assert_same_bits(compiled(op, dtype, cpu, copies=2)(*operands), alone)


@every_dtype
@pytest.mark.parametrize("lanes", [2, 4, 8, 16, 64])
@pytest.mark.parametrize("op", ["exp", "log", "pow"])
def test_vectors_narrower_or_wider_than_a_register_have_the_same_bits(op, dtype, lanes):
    x = samples(dtype, 300)
    operands = [np.random.default_rng(seed).permutation(x) for seed in range(ufunc(op).nin)]
    assert_same_bits(*(compiled(op, dtype, "skylake-avx512", each)(*operands) for each in (lanes, None)))


@every_cpu
@every_dtype
def test_every_whole_power_of_a_whole_number_that_the_dtype_holds_is_exact(dtype, cpu):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    x, y, z = np.array([(b, n, b**n) for b in range(2, 4097) for n in range(1, 54) if b**n <= limit], dtype).T
    run = compiled("pow", dtype, cpu)
    assert_same_bits(run(x, y), z)
    assert_same_bits(run(-x / 16, y), np.ldexp(z * (-1) ** y, -4 * y.astype(int)))
    assert_same_bits(run(z[y == 2], y[y == 2] / 4), x[y == 2])


@every_cpu
def test_a_power_of_float32_keeps_the_limit_where_its_logarithm_is_least_precise_and_most_magnified(cpu):
    x = np.float32([1.4104913, *np.linspace(1.39, 1.43, 40), *np.linspace(0.69, 0.72, 40)])
    y = np.float32(np.linspace(118, 128, 2000)[:, None] * [[[1]], [[-1]]] / np.log2(x))
    y[0, 0, 0] = 253.93098
    assert_accurate("pow", cpu, np.broadcast_to(x, y.shape).ravel(), y.ravel())


@pytest.mark.parametrize(("op", "dtype"), [case for case in CASES if case[0] not in ("sin", "cos", "tan", "fmod")])
def test_the_c_library_is_not_called(op, dtype):
    text = loop_text(op, dtype, machine.describe("x86-64"), 4, 1)
    assert all("@llvm." in line for line in text.splitlines() if line.startswith("declare"))


def test_a_scalar_operand_fills_every_lane_of_the_same_variable():
    b = Builder()
    result = b.op("exp", b.param("x", "float32"), ty=ir.PrimType("float32", 8))
    last = ExpandMath(machine.describe()).apply(b.function("f"), ir.InplaceMode.ALLOW).body.body[-1]
    assert last.var is result.expr
    assert last.value.ty == result.expr.ty


def test_the_script_reproduces_the_coefficients():
    script = Path(__file__).parents[2] / "scripts" / "derive_coefficients.py"
    subprocess.run([sys.executable, script, "--check"], check=True)
