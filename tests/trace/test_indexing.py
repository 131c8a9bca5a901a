"""Advanced indexing has NumPy's values, shapes, memory order and errors."""

import numpy as np
import pytest

import tilewise as tw
from tests.trace.agreement import agree, layouts, lines, program, sample


def random_key(rng, shape):
    rows, columns = rng.integers(-3, 3, (2, 1)), rng.integers(0, 3, 4).astype("uint8")
    key, axis = [], 0
    while axis < len(shape) and rng.random() < 0.9:
        extent = shape[axis]
        one_axis = [
            1,
            slice(None),
            slice(1, None, 2),
            rows,
            columns,
            [0, -1, 2, 2],
            np.array(2),
            np.arange(extent) == 1,
        ]
        one_axis += [np.asfortranarray(rng.integers(0, 3, (2, 4)))]
        no_axis = [None, ..., True]
        if rng.random() < 0.2:
            key.append(no_axis[rng.integers(3)])
        elif rng.random() < 0.1:
            key.append((np.arange(np.prod(shape[axis : axis + 2])) < 4).reshape(shape[axis : axis + 2]))
            axis += 2
        else:
            key.append(one_axis[rng.integers(len(one_axis))])
            axis += 1
    return tuple(key)


def test_random_keys_give_numpys_result(reference):
    rng = np.random.default_rng(0)
    tables = layouts(np.arange(360.0).reshape(3, 4, 5, 6))
    for trial in range(300):
        key = random_key(rng, tables[0].shape)
        agree(lambda x, key=key: x[key], tables[trial % len(tables)])


@pytest.mark.parametrize(
    "source",
    lines("""
        x[y], x[:, y], x[y, y], (x * 2)[y - 1], x[y[:, None], y], x[np.ix_(y, [0, 2])], x[np.ix_(y[:2], y)]
        x[[]], x[:, []], x[:0][[]], x[[[0], [1]], []], x[range(2)], x[False], x[[y[0], y[1]]], x[(0, 1), (1, 2)]
        x[y[0], y[1]], x[0][x[1].real.argmax()], x[np.argmin(abs(x), 1), 0], x[y % 4, -1], x[0, 0][True]
        x[[0, 6]]
        x[y + 5]
        x[y * 1.0]
        x[[0, 1], [0, 1, 2]]
        x[y, y, y]
        x[np.ones(5, bool)]
        np.take(x, y), x.take(y, 1), np.take(x, [[1], [-2]], 0), np.take(x, 3), np.take(x, y[0], 1), x.take([], 0)
        np.take(x, y * 9, 1, mode="wrap"), np.take(x, y * 9, 0, mode="clip")
        np.take(x, y * 1.0)
        np.take(x, [7], 1)
        np.take_along_axis(x, abs(x).argmax(1, keepdims=True), 1), np.take_along_axis(x, y[None], 1)
        np.take_along_axis(x, y, None), np.take_along_axis(x[:, :5], y[None], 0)
        np.take_along_axis(x, y, 0)
        np.choose(y % 3, [x[:, :5], 2, y]), np.choose(y, [1.5, 2], mode="clip"), (y > 0).choose([x[0, :5], 1])
        np.choose(y, [1, 2])
        np.compress([1, 0, 1], x, 1), x.compress(y, 0), np.delete(x, 2, 0), np.delete(x, [1, 3], 1)
        np.delete(x, np.s_[::4])
        np.bincount(abs(x).argmax(1), minlength=7), np.bincount(y % 3, x[0, :5].real, 3), np.bincount(y > 0, None, 2)
        np.bincount(y)
        np.unravel_index(abs(x).argmax(), x.shape), np.unravel_index(y + 1, (2, 3), "F"), np.isin(x, y, invert=True)
        np.ravel_multi_index((y + 1, y[:, None] % 2), (5, 2)), np.ravel_multi_index((y, 1), (2, 3), "wrap", "F")
        np.unravel_index(y, (2, 3))
        x[np.triu_indices_from(x, 1)], x[np.diag_indices_from(x[:, 1:])], np.isin(y[0], [3, 4])
        np.bincount(y % 3, x[0].real, 3)
    """),
)
def test_reads_at_positions_are_numpys(reference, source):
    for x in (*layouts(sample((6, 7)))[:2], sample((6, 7), "complex64"), sample((6, 7), "float16")):
        agree(program(source), x, np.array([3, -1, 0, 3, 2], "int32"))


def test_lookups_compile_across_tiles():
    def lookups(x, rows, weights):
        distances = abs(x[:, None] - x[rows])
        nearest = distances.argmin(1)
        return (
            distances[rows[:50]].sum(1),
            weights[nearest],
            np.bincount(nearest, x, len(rows)),
            np.bincount(rows % 9, None, 9),
        )

    rows = np.random.default_rng(0).integers(-3001, 3001, 1003)
    agree(lookups, sample(3001), rows, sample((1003, 5), "float32"), strict=True, memory="1MB")


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16"])
def test_a_histogram_puts_values_on_its_edges_in_numpys_bins(dtype):
    def histograms(x, y):
        t = x[:, None] / 10 * y if dtype[0] == "f" else x[:, None] * y
        uniform = np.histogram(t, 30, (-1.2, 1.8)), np.histogram(t, 7, (0, 0.7), True, abs(t)), np.histogram(t, 9)
        return uniform, np.histogram(t, [-1, 0, 0.3, 0.3, 2])

    agree(histograms, sample(701, dtype), sample(1003, dtype, seed=1), rtol=1e-6, memory="1MB")
    agree(lambda x: np.histogram(x / x * x, 4, (-2, 2)), sample(100, dtype))


def test_an_index_in_memory_raises_at_its_line():
    @tw.jit(strict=True)
    def guarded(x, i):
        try:
            return x[i] * 2
        except IndexError as error:
            return str(error)

    assert guarded(np.ones(4), np.array([0, -5])) == "index -5 is out of bounds for axis 0 with size 4"


@pytest.mark.parametrize("options", [{"strict": True}, {}])
@pytest.mark.parametrize("bad", [4, -5, -(2**63)])
def test_a_computed_index_raises_when_it_is_evaluated_and_names_its_line(bad, options):
    lookup = tw.jit(lambda x, i: x[:, i.astype(int)].sum(), **options)
    with pytest.raises(IndexError, match=rf"index {bad} is out of bounds for axis 1 with size 4 \(.*test_indexing.py:"):
        lookup(np.ones((2, 4)), np.array([0.0, bad]))
    assert lookup(np.ones((2, 4)), np.array([3.0, -4])) == 4


def test_an_executable_checks_its_indices_on_every_call():
    lookup = tw.jit(lambda x, i: x[i] + 1).compile(np.ones(4), np.array([0, 1]))
    assert lookup(np.arange(4.0), np.array([-1, 2])).tolist() == [4, 3]
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        lookup(np.arange(4.0), np.array([0, 4]))


def test_a_row_that_a_computed_scalar_picks_is_a_view():
    def bump(x):
        x[x.sum(1).argmax()][...] += 1
        return x * 1

    agree(bump, sample((5, 3)), min_work=0)


def test_a_computed_mask_or_length_is_a_break_that_does_not_need_the_whole_array():
    def near(x):
        gaps = abs(x[:, None] - x)
        return gaps[x > 4].sum(1), np.bincount(gaps.astype(int).ravel())

    agree(near, sample(1500), memory="2MB")


@pytest.mark.parametrize(
    "source", ["np.repeat(x, y)", "np.compress(y > 0, x)", "np.bincount(y * 2)", "np.histogram(x)", "x[y > 0] * 2"]
)
def test_explain_does_not_guess_a_shape_that_depends_on_values(source):
    report = tw.jit(program(f"x = x * 2; {source}")).explain(tw.spec(10), tw.spec(10, int))
    assert report.stopped
    assert len(report.breaks) == 1


def test_the_method_choose_takes_its_choices_one_by_one_and_writes_to_none(reference):
    agree(lambda x, y, z: x.choose(y, z), np.array([1, 0, 1]), sample(3), sample(3, seed=1))


@pytest.mark.parametrize("start", [0.0, 5.0])
def test_a_scalar_mask_that_was_computed_for_a_read_serves_the_write_too(start):
    def bump(x):
        x[x > 1] += 2

    agree(bump, np.array(start), min_work=0)
