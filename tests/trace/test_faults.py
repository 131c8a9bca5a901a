"""The mistakes that array compilers are known for, at sizes of one element to many tiles with a ragged end."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, assert_same

sizes = pytest.mark.parametrize("size", [3, 100_003])
always = tw.jit(min_work=0, memory="4MB")


@sizes
def test_scalars_that_compare_equal_do_not_share_code(size):
    times = always(lambda x, k: x * k)
    assert [times(np.full(size, 3, np.int8), k).dtype for k in (1, 1.0, True)] == [np.int8, np.float64, np.int8]
    assert [np.signbit(times(np.ones(size), k))[-1] for k in (0.0, -0.0, 0.0)] == [False, True, False]


def test_closures_and_random_draws_are_read_on_every_call():
    scale, ours, theirs = 0, np.random.default_rng(0), np.random.default_rng(0)
    noisy = always(lambda x: x * scale + ours.random(3) + ours.random())
    for scale in (1.0, 2.0, 3.0):
        assert_same(noisy(np.ones(3)), scale + theirs.random(3) + theirs.random())


@sizes
def test_an_update_does_not_read_what_it_has_written(size):
    def running(a):
        a[1:] += a[:-1]
        t = a * 1
        np.subtract(t, t[::-1], out=t)
        return a, t

    agree(running, np.arange(float(size)), strict=True, threads=3)


@sizes
def test_arguments_may_overlap_on_a_later_call(size):
    def add_into(a, b):
        before = b * 2
        a += b
        return before + b

    jitted = always(add_into)
    jitted(np.ones(size), np.ones(size))
    ours, theirs = np.arange(size + 1.0), np.arange(size + 1.0)
    assert_same(jitted(ours[1:], ours[:-1]), add_into(theirs[1:], theirs[:-1]))
    assert_same(ours, theirs)


@sizes
def test_a_closure_variable_counts_with_the_contents_that_it_had_when_it_was_read(size):
    buffer = np.zeros(size)

    def reuse(x):
        first = x + buffer
        buffer[:] = 5
        return first, x + buffer

    assert_same(always(reuse)(np.ones(size)), (np.ones(size), np.full(size, 6.0)))


@sizes
def test_a_buffer_counts_with_the_contents_that_it_had_when_it_was_read(size):
    def refill(x):
        buffer = np.zeros(size, like=np.empty(0))  # `like=` keeps it plain.
        first = x + buffer
        buffer[-1] = 5
        return first, x + buffer, x - buffer

    agree(refill, np.ones(size))


@sizes
def test_a_trivial_result_is_fresh_and_in_its_operands_order(size):
    x = np.ones((size, 3), order="F")
    same, twin, view = always(lambda x: (x * 1, x * 1, x[::2]))(x)
    assert not np.shares_memory(same, twin)
    assert (np.shares_memory(same, x), np.shares_memory(view, x), same.flags.f_contiguous) == (False, True, True)


@sizes
def test_integers_floor_wrap_and_never_trap(size):
    def arithmetic(a, b):
        narrow = a.astype(np.int8)
        return a // b, a % b, a << 40, a >> b, narrow * 100 // 3, (narrow + 100).sum()

    agree(arithmetic, np.resize(np.int32([-7, 7, -(2**31)]), size), np.resize(np.int32([2, 0, -1]), size))


@sizes
def test_every_step_rounds(size):
    def rounded(a, b):
        return a * b - b * a, (a + 1e17) - 1e17, 1.0 // a, 1.0 % a, a.astype("f4") - a, (a.astype("f2") + 1) - a

    agree(rounded, np.full(size, 0.1), np.full(size, 0.3), rtol=0, min_work=0)


def test_tiles_of_minus_infinity_add_nothing_to_a_softmax():
    scores = np.concatenate([np.full(1_000_000, -np.inf), [0.0, 0.0]])
    assert always(lambda s: np.exp(s - s.max()).sum())(scores) == 2


@sizes
def test_the_unused_lanes_of_a_vector_enter_no_reduction(size):
    agree(
        lambda x: (x.max(), (-x).min(), x.argmax(), (x / x).prod(), np.exp(x * 0).sum(), (x < 0).all()),
        np.full(size, -2.0),
    )


def test_long_float32_sums_and_variances_keep_their_accuracy():
    assert always(np.sum)(np.ones(20_000_000, np.float32)) == 20_000_000
    assert always(np.var)(np.resize([1e9 - 1, 1e9 + 1], 100_002)) == 1


@sizes
def test_the_meaning_and_layout_of_an_array_are_respected(size):
    values = np.arange(float(size))
    unaligned = np.zeros(8 * size + 1, np.uint8)[1:].view(float)
    unaligned[:] = values
    records = np.zeros(size, "u1,f8")
    records["f1"] = values
    odd = [np.ma.masked_array(values, values == 1), values.astype(">i4"), unaligned, records["f1"], values[::-1]]
    doubled = always(lambda x: (x * 2, (x * 2).sum()))
    for x in (*odd, np.broadcast_to(2.0, size), values[:0], values[:1]):
        assert_same(doubled(x), (x * 2, (x * 2).sum()), order=False)


@sizes
@pytest.mark.parametrize("terms", [2, 300_007])
def test_repeated_indices_count_as_in_numpy_and_a_bad_one_raises_at_its_line(size, terms):
    def count(once, every, index):
        last = once * 0
        once[index] += 1
        np.add.at(every, index, 1)
        last[index] = np.arange(len(index))
        for key in (size, [size]):
            try:
                (once * 2)[key]
            except IndexError:
                every[1] += 1
            try:
                once[key] = 9
            except IndexError:
                every[1] += 1
        return once + every, last

    index = np.random.default_rng(0).integers(-size, size, terms) // 3 * 3
    agree(count, np.zeros(size), np.zeros(size), np.maximum(index, -size), strict=True, memory="4MB")
