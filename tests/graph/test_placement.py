"""Pieces, gathers, scatters and scans give NumPy's answer however they are combined, tiled and vectorised."""

import numpy as np
import pytest

import tilewise as tw
from support import assert_exact, integers, plan_of, specs
from tilewise.graph.evaluate import evaluate
from tilewise.trace.graphs import traced_graph
from tilewise.trace.lazy import Lazy
from tilewise.trace.primitives import PRIMITIVES, Site


def primitive(name, shape, *operands, **attributes):
    dtype = operands[-1 if name == "scatter" else 0].dtype
    if not isinstance(operands[0], Lazy):
        return PRIMITIVES[name].run(Site(shape, dtype), *operands, **attributes)
    call = operands[0]._call
    value = call.record(name, tuple(map(call.read, operands)), tuple(attributes.items()), shape, dtype)
    return call.new(value, shape, dtype, tuple(range(len(shape))))


def update(old, key, new):
    box = tuple(range(extent)[item] for item, extent in zip(key, old.shape, strict=True))
    return primitive("update", old.shape, old, np.broadcast_to(new, tuple(map(len, box))), box=box)


def concatenate(arrays, axis):
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    return primitive("concatenate", tuple(shape), *arrays, axis=axis)


def gather(table, *positions):
    return primitive("gather", positions[0].shape + table.shape[len(positions) :], table, *positions)


def scatter(reducer, extent, positions, values):
    spread = np.broadcast_to(positions.reshape(positions.shape + (1,) * (values.ndim - positions.ndim)), values.shape)
    return primitive("scatter", (extent, *values.shape[1:]), spread, values, reducer=reducer)


def scan(reducer, terms, axis):
    return primitive("scan", terms.shape, terms, reducer=reducer, axis=axis)


def random_program(seed):
    """Of two matrices and a vector of positions. Its values stay small whole numbers."""

    def program(x, y, positions):
        rng = np.random.default_rng(seed)

        def some(extent):
            start, stop = sorted(map(int, rng.choice(extent + 1, 2, replace=False)))
            step = int(rng.choice([1, 1, 1, 2, 3, -1, -2]))
            return slice(start, stop, step) if step > 0 else slice(stop - 1, start - 1 if start else None, step)

        def like(shape):
            source = pool[rng.integers(len(pool))]
            fits = all(have >= wanted for have, wanted in zip(source.shape, shape, strict=True))
            return (source[: shape[0], : shape[1]] if fits else np.broadcast_to(source[:1, :1], shape)) - 1

        pool = [x, y]
        for _ in range(rng.integers(2, 7)):
            a = pool[-1 if rng.random() < 0.6 else rng.integers(len(pool))]
            axis, (rows, columns) = int(rng.integers(2)), a.shape
            match rng.integers(11):
                case 0 | 1:
                    key = some(rows), some(columns)
                    made = update(a, key, like(a[key].shape) + a[key])
                case 2:
                    made = concatenate([a, like(a.shape), a[::-1, ::-1]][: rng.integers(2, 4)], axis)
                case 3:
                    made = gather(a + 1, positions % rows)
                case 4:
                    picks = np.broadcast_arrays(positions[:, None] % rows, positions[:23] % columns)
                    made = gather(a * 2, *picks)
                case 5:
                    extent, reducer = int(rng.integers(1, 40)), str(rng.choice(["sum", "max", "min"]))
                    count = min(rows, len(positions))
                    chosen = positions[:count] if axis else np.abs(a[:count]).astype(np.int64)
                    made = np.clip(scatter(reducer, extent, chosen % extent, a[:count]), -9, 9)
                case 6:
                    made = np.clip(scan(str(rng.choice(["sum", "max"])), a - 1, axis), -9, 9)
                case 7:
                    made = a[some(rows), some(columns)].T
                case 8:
                    made = np.clip(a @ like(a.shape).T, -9, 9)
                case 9:
                    made = a.reshape(columns, rows) - 1
                case _:
                    made = a - a.max(axis=axis, keepdims=True)
            pool.append(made)
        return pool[-1] + 0, pool[-2].sum(axis=int(rng.integers(2)))

    return program


def check_random_program(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = tuple(map(int, rng.integers(2, 90, 2))), ["float32", "float64", "int32"][seed % 3]
    arguments = integers(*shape, dtype=dtype), integers(*shape, dtype=dtype, seed=1), rng.integers(0, 1000, 50)
    function, memory = random_program(seed), [10**9, 20_000, 1][seed // 3 % 3]
    try:
        assert_exact(function, *arguments, memory=memory, threads=2)
    except tw.MemoryBudgetError as error:
        assert_exact(function, *arguments, memory=error.needed_bytes, threads=2)


@pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")
@pytest.mark.parametrize("seed", range(36))
def test_random_mixtures_equal_numpy(seed):
    check_random_program(seed)


def test_the_reference_evaluator_agrees():
    def function(x, positions):
        joined = concatenate([x, update(x, np.s_[1:4, ::2], x[0, :4])], 1)
        return scatter("sum", 3, positions, scan("sum", gather(joined, positions), 1))

    arguments = integers(5, 7), np.array([2, 0, 2, 1])
    np.testing.assert_array_equal(evaluate(traced_graph(function, *arguments), arguments)[0], function(*arguments))


@pytest.mark.usefixtures("each_width")
def test_a_stencil_that_keeps_its_border_is_one_pass():
    def relax(u):
        return update(u, np.s_[1:-1, 1:-1], u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])

    u = integers(203, 301)
    assert_exact(relax, u)
    assert plan_of(relax, u).peak_bytes == 0


def test_only_the_gathered_elements_of_a_large_product_are_computed():
    def picked(a, b, rows, columns):
        return gather(a @ b, rows, columns)

    positions = specs((100,), (100,), dtype="int64")
    assert tw.jit(picked).explain(*specs((10**5, 64), (64, 10**5)), *positions).flops < 20_000
    assert_exact(picked, integers(300, 64), integers(64, 200), np.arange(100) * 3, np.arange(100) * 2)


def test_a_scatter_takes_no_loop_over_its_bins():
    def histogram(positions, weights):
        return scatter("sum", 10**6, positions, weights)

    positions, weights = np.random.default_rng(0).integers(0, 10**6, 10**6), integers(10**6)
    assert tw.jit(histogram).explain(positions, weights).flops < 20 * 10**6
    np.testing.assert_array_equal(
        tw.jit(histogram, strict=True)(positions, weights), np.bincount(positions, weights, 10**6)
    )


def test_a_running_sum_has_numpys_bits():
    x = np.random.default_rng(0).standard_normal((301, 203)).astype(np.float32)
    x[0, 0] = -0.0
    for axis in (0, 1):
        got = tw.jit(lambda x, axis=axis: scan("sum", x, axis), strict=True)(x)
        assert got.tobytes() == np.cumsum(x, axis).tobytes()


def test_positions_out_of_range_touch_no_memory():
    assert_exact(gather, integers(50, 9), np.array([-(2**62), -1, 49, 50, 2**62]))


def sorted_rows(x):
    return primitive("opaque", x.shape, x, function=np.sort, batch=x.ndim - 1)


def test_an_opaque_function_runs_on_tiles_within_the_budget():
    def middle_distances(x, y):
        return (sorted_rows(np.abs(x[:, None] - y))[:, 300:500] * 2).sum(axis=1)

    x, y = integers(2001, bound=500), integers(1000, bound=500)
    assert_exact(middle_distances, x, y, memory="1MB")
    assert_exact(lambda x: sorted_rows(x.reshape(3, 667)[::-1].T.reshape(29, 69)), x)


def test_an_opaque_function_takes_and_gives_complex_numbers():
    def spectrum(z):
        return primitive("opaque", z.shape, z * 2, function=np.fft.fft, batch=1)

    assert_exact(spectrum, integers(300, 64) + 1j * integers(300, 64, seed=1), memory="200kB")


def test_an_exception_in_an_opaque_function_reaches_the_caller():
    def inverses(x):
        return primitive("opaque", x.shape, x + 0, function=np.linalg.inv, batch=1)

    function, x = tw.jit(inverses, strict=True, memory="100kB"), np.zeros((5000, 2, 2)) + np.eye(2)
    x[4000] = 0
    with pytest.raises(np.linalg.LinAlgError):
        function(x)
    np.testing.assert_array_equal(function(x[:4000]), x[:4000])


def test_a_report_names_what_is_run_on_tiles():
    report = tw.jit(lambda x: np.fft.fft(np.sort(x * 2)), memory="1MB").explain(tw.spec((5000, 300)))
    assert "sort, not compiled" in str(report)
    assert "fft, not compiled" in str(report)
