"""Writes give NumPy's results, whether they stay lazy or are breaks."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, assert_same, lines, program, sample


@pytest.mark.parametrize(
    "source",
    lines("""
    t = x * 2; old = t + 0; row = t[1]; t += y; t *= t; t **= 2; t, old, row + 0
    t = x * 2; t[...] = y; t[:] -= 1; t[:, :] = t[::-1]; t
    t = x * 2; t.T[...] = x.T; t[::-1, None] += x[:, None]; flat = t.reshape(-1); flat[::-1] = x.ravel() + flat; t
    t = x[:1] * 2; t[0] = y; t[0][::-1] += y; t
    t = np.zeros_like(x, int); t[...] = x / 2; u = t.copy(); t.fill(7.9); t, u
    t = x.astype("f4"); t += y; np.exp(x, out=t); np.clip(t, 0, 2, out=t); np.copyto(t, t * y); t
    t = x * 2; t[t > 3] = -1; t[x < 0] = y.max(); t
    s = x.sum(); u = s; s += 1; s, u
    t = x * 2; first = t[0, 0]; t += 1; first, t
    t = x.astype(int); t += 0.5; t
    t = x.astype("i1"); t[...] = 1000; t
    t = y * 2; t += x; t
    t = x * 2; t[...] = y[:3]; t
    t = np.broadcast_to(y * 2, (3, 4)); t += 1; t
    t = x * 2; t.flags.writeable = False; t += 1; t
    s = x.sum(); s[...] = 1; s
    """),
)
def test_a_write_to_a_whole_intermediate_stays_lazy(reference, source):
    agree(program(source), sample((3, 4)), sample(4, seed=1))


@pytest.mark.parametrize(
    "source",
    lines("""
    old = x * 2; x[1:, ::-2] += y[:2]; x[0, 0] = 9; x.T[1] = y[:3]; old, x[1:], x * 2
    t = x * 2; old = t + 1; t.reshape(2, 6)[1, 1:5] = y; t[:, None][2] -= 1; old, t
    t = x[:, :3] * 2; np.einsum("ii->i", t)[1:] += y[:2]; np.fill_diagonal(x, y); np.fill_diagonal(t[1:], 0); t
    t = x * 1j + y; t.real += 1; t.imag[0] = y; t[1].real = t[2].imag; t.conj()
    x[0] = [y[0], y[1], 3, 4]; x[1] = [1, 2, 3, 4]; x[2, 0], x[2, 1] = x[2, 1], x[2, 0]; x
    x[x > 0] += 5; x[x < 0] = y.max(); x[:, y > 0] *= 2; x[x[:, 0] > 0] = y; x[1, y < 1] = 0; x
    m = x > 0; t = x * 2; part = t[m]; t += 1; x[m] = np.sqrt(part) * x[m]; del part; t
    x[x > 1] = -x[x > 1] + 1; x[np.eye(3, 4, dtype=bool)] -= 1; x[..., y > 9] = 1; x
    i = x.astype(int); i[i > 0] += 0.5; i
    np.putmask(x, x < 0, y[:3]); np.copyto(x, y, where=x > 3); np.put(x, [0, 5, 0], y[:2]); x
    x[[0, 2, 0]] = x + y; x[:, [1, 1]] += 1; x[[0, 1], [3, 2]] = y[:2]; x[[], :] = 1; x
    i = abs(y).astype(int) % 3; x[i] = y; x[i, i[::-1]] += y; x[y.argmax() % 3, 1] = 8; x
    x[[[0], [2]], [1, 3, 1]] = y[:3]; np.put_along_axis(x, x.argmax(1, keepdims=True), -9, 1); x
    np.add.at(x, [0, 0, 2], y); np.maximum.at(x, (slice(None), [1, 1]), y[:2]); np.subtract.at(y, [3, 3], 2); x
    t = x * -0.0; np.add.at(t, ([0], [0]), 1); np.multiply.at(x, [1, 1], 2); np.signbit(t)
    x[[0, 3]] = 1; x
    x[[0, 1]] = y[:3]; x
    np.sum(x, 0, out=y); np.cumsum(x, 0, None, x); np.add(1, 2, out=x[0]); x + y
    """),
)
def test_a_write_to_any_view_or_through_any_key_stays_lazy(reference, source):
    agree(program(source), sample((3, 4)), sample(4, seed=1))


def test_a_write_to_a_field_stays_lazy(reference):
    def move(points):
        before = points["place"] * 1
        points["place"][1:, 0] += points["mass"][1:]
        points["place"][:2] *= 2
        points[::2]["mass"] = before[::2].sum(axis=1)
        return before, points["mass"] + 1

    ours, theirs = (np.zeros(5, [("tag", "u1"), ("mass", "f4"), ("place", "f8", 3)]) for _ in range(2))
    for points in (ours, theirs):
        points["tag"], points["mass"], points["place"] = 7, sample(5), sample((5, 3))
    assert_same(tw.jit(move, strict=True)(ours), move(theirs))
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("min_work", [0, 10**6])
@pytest.mark.parametrize(
    "source",
    lines("""
    old = x * 2; x += y; old, x, x * 2
    old = x[0] + 0; x[0] = 9; x[1:] += x[:-1]; old, x.sum()
    first = x[0, 0]; copy = x.copy(); x[...] = 0; first, copy
    t = x * 2; old = t + 1; view = t[1]; t[1, 2] = 100; old, view, t
    t = x * 2; t[:, 0] += y[:3]; t += 1; t[0] = t[1]; t
    old = x + 1; np.add(x, y, out=x); np.sum(x, 0, out=y); np.cumsum(x, 0, None, x); old, x + y
    old = x + 1; x.sort(); new = x + 1; x.fill(2); old, new, x + 1
    old = x + 1; np.fill_diagonal(x, 7); new = x + 1; np.add.at(x, ([0, 0], [1, 1]), 1); old, new, x + 1
    old = x + 1; x[x > 0] += 5; x[[0, 2]] = y; np.putmask(x, x < 0, 3); old, x + 1
    old = x + 1; x.cumsum(1, None, x); np.median(x, overwrite_input=True); old
    old = x + 1; a = np.asarray(x); a[0] = 50; new = x + 1; a[1] = 60; old, new, x + 1
    t = x * 2; old = t + 1; a = np.asarray(t); t += 1; a[0] = 50; old, t + 1, a
    old = x + 1; x.flat[::5] = 8; x.real = x + 1; old, x + 1
    t = x * 2; left, right = np.split(t, 2, axis=1); old = right + 0; t += 1; left *= 2; old, t, left, right
    bits = x.view(np.int64); old = bits + 0; x += 1; old, bits + 0
    total = np.zeros(4); total += x.sum(0); old = total * y; total += y; total, old
    out = np.zeros((3, 4)); out[1] = y * 2; np.multiply(x, out, out=out); out
    t = x * 2; old = t + 1; t.dtype = np.int64; t += 1; x.dtype = np.int32; old, t, x + 1
    part = x[x > 0]; twice = part * 2; part += 1; x += 1; x[x > 1] = part[0]; part, twice, twice.shape
    x[x > 0] = np.arange(np.count_nonzero(x > 0)); x[x > 2] = x[x > 3].sum(); x
    s = np.sort(x); old = s + 0; s += 1; old, s
    old = x + 1; x += 1; 1 / 0
    """),
)
def test_writes_and_breaks_see_each_other(reference, source, min_work):
    agree(program(source), sample((3, 4)), sample(4, seed=1), min_work=min_work)


def test_random_programs_of_views_writes_and_breaks_match(reference):
    views = [lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a.reshape(2, 8).reshape(4, 4)]

    def run(x, y, seed):
        rng, plain = np.random.default_rng(seed), np.arange(16).reshape(4, 4)
        pool = [x, y, plain]
        for _ in range(12):
            a, b = (views[rng.integers(4)](pool[rng.integers(len(pool))]) for _ in range(2))
            match rng.integers(10):
                case 9:
                    pool.append(a[rng.integers(4)] * 2 + b)
                case 0:
                    a += b
                case 1:
                    a[rng.integers(4)] = b[rng.integers(4)].copy()
                case 2:
                    a[...] = b * 2
                case 3:
                    pool.append(a)
                case 4:
                    pool.append(np.asarray(a) if rng.random() < 0.5 else np.sort(a, axis=None).reshape(4, 4))
                case 5:
                    pool.append(a + int(b.max()) % 3)
                case _:
                    pool.append(np.ascontiguousarray(a - b) if rng.random() < 0.1 else (a - b).copy())
        return pool

    for seed in range(300):
        agree(run, sample((4, 4), "i8"), sample((4, 4), "i8", 1), seed, order=False, min_work=0)


def test_an_argument_that_is_also_a_closure_variable_is_one_storage():
    state = np.ones(4)

    def step(x):
        before = x * 2
        state[:2] = 7
        return before, x * 2

    assert_same(tw.jit(step, min_work=0)(state[1:]), (np.full(3, 2.0), np.array([14.0, 2, 2])))


def test_a_feed_too_large_to_copy_is_locked_until_the_call_ends():
    table = np.ones(500_000)

    @tw.jit(memory="1MB", min_work=0)
    def scaled(x, overwrite):
        total = (x[0] * table).sum()
        if overwrite:
            table[:] = 0
        return total

    assert scaled(np.ones(1), False) == 500_000
    with pytest.raises(ValueError, match="read-only"):
        scaled(np.ones(1), True)
    assert table.flags.writeable
    assert table.all()


@pytest.mark.parametrize("ufunc", [np.add, np.maximum])
def test_at_refuses_a_read_only_view_although_numpy_writes_to_it(ufunc):
    x = np.zeros((3, 3))
    with pytest.raises(ValueError, match="read-only"):
        tw.jit(lambda x: ufunc.at(np.diag(x), [0, 2], 1), strict=True)(x)
    assert not x.any()


def test_memory_that_is_handed_out_is_locked_if_its_readers_cannot_be_saved():
    @tw.jit(memory="1MB")
    def meddle(x):
        doubled = x * 2
        with pytest.raises(ValueError, match="read-only"):
            x[1:].__array__()[0] = 9
        return doubled.sum()

    x = np.ones(500_000)
    assert meddle(x) == 1_000_000
    assert x.flags.writeable


def test_a_traced_write_to_a_locked_feed_computes_its_readers_first():
    table = np.ones(500_000)

    @tw.jit(memory="1MB", min_work=0)
    def update(x):
        total = (x[0] * table).sum()
        np.add(table, x, out=table)
        table[0] = 5
        return total

    assert update(np.ones(1)) == 500_000
    assert table[:2].tolist() == [5, 2]


def test_a_write_that_pending_work_cannot_be_saved_from_is_refused():
    def shift(x):
        doubled = x * 2
        x.partition(3)
        return doubled.sum()

    x = np.ones(500_000)
    with pytest.raises(tw.MemoryBudgetError, match=r"test_writes.py:\d+: .*overwrites") as refusal:
        tw.jit(shift, memory="1MB")(x)
    assert tw.jit(shift, memory=refusal.value.needed_bytes)(x) == 1_000_000


@pytest.mark.parametrize("shape", [(9,), (9, 3), (300, 2, 2)])
@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_c_code_that_swaps_rows_loses_none(generator, shape):
    def shuffled(x):
        t = x * 2
        before = x + t
        generator(0).shuffle(x), generator(1).shuffle(t)
        return before, t

    agree(shuffled, np.arange(np.prod(shape), dtype=float).reshape(shape), min_work=0)


def test_a_swap_of_rows_in_python_duplicates_one_as_in_numpy():
    agree(program("x[0], x[1] = x[1], x[0]; x + 0"), sample((3, 4)), min_work=0)
