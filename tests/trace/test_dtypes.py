"""float16, the other byte order and the fields of records compile, and give NumPy's bits."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, lines, program, sample

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)
FIELDS = [("kind", "u1"), ("position", "f8", 3), ("mass", ">f4"), ("name", "U3"), ("spin", [("up", "c8"), ("n", "i2")])]


def assert_same_bits(function, *arguments):
    with np.errstate(all="ignore"):
        pairs = zip(tw.jit(function, strict=True)(*arguments), function(*arguments), strict=True)
    for got, wanted in pairs:
        np.testing.assert_array_equal(got, wanted, strict=True)
        np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(wanted) | np.isnan(wanted))


def particles(shape, align=False):
    records = np.zeros(shape, np.dtype(FIELDS, align=align))
    for seed, field in enumerate([*(records[name] for name in ("kind", "position", "mass")), records["spin"]["up"]]):
        field[...] = sample(field.shape, field.dtype, seed)
    return records


@pytest.mark.usefixtures("each_width")
def test_each_step_in_float16_rounds_as_in_numpy():
    def steps(x, y):
        return -x, x.astype("f4"), x + y, x * y - x, x / y + 0.1, np.sqrt(x) * y, x // y, x % y, x < y

    assert_same_bits(steps, EVERY_HALF, np.random.default_rng(0).permutation(EVERY_HALF))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_cast_to_float16_rounds_once(dtype):
    exact = np.append(EVERY_HALF[:0x7C00], np.float32(65536)).astype(dtype)
    ties = (exact[1:] + exact[:-1]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e30, 1e-30, np.inf, np.nan]])
    assert_same_bits(lambda x: (x.astype("f2"), (-x).astype("f2")), x.astype(dtype))


def test_sums_of_float16_accumulate_in_float32():
    agree(lambda x: (x.sum(), (x * 100).mean(), x @ x, x.max(), x.argmin()), np.ones(5000, "f2"))


@pytest.mark.parametrize("dtype", ["i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_the_other_byte_order_is_read_and_written(dtype):
    x = sample((7, 9), np.dtype(dtype).newbyteorder())
    agree(lambda x: (x * 2, x.T.copy(), x[1, 2], x.sum(0), x @ x.T, (x + 1).astype(x.dtype), np.ones_like(x)), x)


@pytest.mark.parametrize(
    "source",
    lines("""
        np.resize(x, (5, 20)), np.resize(x, (0, 3)), x.reshape(None) + 0
        np.partition(x, 3), np.sort(x, axis=0)
        np.quantile(x, 0.5, axis=0, method="lower"), np.quantile(x, 0.5, axis=0)
        np.round(x, 1), np.round(x), np.round(x, -1)
        np.choose((x > 0).astype(int), [x, x[::-1]])
        np.zeros(50_000, x.dtype), np.ones((300, 200), x.dtype, "F"), np.full((900, 7, 9), x, x.dtype)
        np.arange(3, 150_000, 2, x.dtype), np.eye(300, dtype=x.dtype), np.tri(300, dtype=x.dtype)
        np.indices((300, 200), x.dtype), *np.indices((50_000, 2), x.dtype, sparse=True)
        *np.linspace(0, 50_000, 50_001, retstep=True, dtype=x.dtype), np.full((), x[0, 0], x.dtype)
        np.fromfunction(np.add, (300, 200), dtype=x.dtype), np.full_like(x, 2, shape=50_000), np.ones_like(x)
    """),
)
@pytest.mark.parametrize("dtype", [">f8", ">i4"])
def test_results_have_the_byte_order_that_numpy_gives_them(source, dtype):
    x, function = sample((7, 9), np.dtype(dtype)), eval(f"lambda x: [{source}]")
    for got, wanted in zip(tw.jit(function, min_work=0)(x), function(x), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize(
    "source",
    lines("""
        (x["position"][:, None] - x["position"]).sum(-1) * x["mass"] + x["kind"]
        x[::-2, 1:].T["position"] * 2, x.reshape(-1)[3:]["position"].sum(0), x.diagonal()["position"] + 1
        x["spin"]["up"].imag * x[None]["spin"][0]["n"], x["spin"]["up"] * 2
        x["mass"], x[1:]["position"][0], x["name"], x["mass"][2, 1]
        x["colour"]
        x["mass"]["mass"]
    """),
)
def test_fields_of_records_compile(source, align):
    agree(program(source), particles((5, 4), align))


def test_a_returned_field_is_the_callers_memory():
    p = particles(10)
    assert np.shares_memory(tw.jit(lambda p: p[2:]["position"], strict=True)(p), p)


def test_a_write_through_a_field_or_a_record_is_seen_by_later_lines_only():
    def step(p):
        before = p["position"] * 1
        p["position"] += p["mass"][:, None]
        between = p["position"] * 1
        p[3]["position"] = 7
        return before, between, p["position"] * 1, p[["kind", "mass"]]["mass"] * 2, p.copy()["kind"]

    agree(step, particles(10), min_work=0)


def test_the_fields_of_a_recarray_are_attributes():
    def momentum(p):
        assert isinstance(p[1:], np.recarray)
        return p.mass @ p.position, p[1:].spin.up * 2, p.field(0) + 1, p[2:]

    def push(p):
        p.position += p.mass[:, None]

    ours, theirs = particles(10).view(np.recarray), particles(10).view(np.recarray)
    agree(momentum, ours)
    np.testing.assert_array_equal(tw.jit(lambda p: p.mass * 2).compile(ours)(ours), ours.mass * 2)
    tw.jit(push, min_work=0)(ours)
    push(theirs)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("align", [False, True])
def test_an_executable_takes_records_of_any_stride(align):
    def moment(p):
        return (p["position"] * p["mass"][:, None]).sum(0), p["kind"]

    p = particles(200, align)
    executable = tw.jit(moment).compile(tw.spec(100, p.dtype))
    for given in (p[:100], p[::-2]):
        for got, wanted in zip(executable(given), moment(given), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
