"""What the search makes of programs that need more than fusing loops."""

import tracemalloc

import numpy as np
import pytest

import tilewise as tw
from benchmarks.forests import coupled_cluster, random_forest
from support import assert_exact, integers, loops_of, normal, plan_of, specs, steps_of
from tilewise.graph.nodes import Contract, Reduce
from tilewise.schedule.plan import Compute, Loop, Multiply, Pack, Partials
from tilewise.schedule.search import _fit, schedule
from tilewise.schedule.sizing import Tiling
from tilewise.schedule.tiles import TileSearch
from tilewise.target import named
from tilewise.trace.graphs import traced_graph

pytestmark = pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")


def recompute(function, *args, memory):
    return tw.jit(function, memory=memory, threads=2, strict=True).explain(*args).recompute


def test_a_large_budget_stores_what_a_small_one_computes_again():
    def normalised(x):
        e = np.exp(np.arcsinh(x) * np.arctanh(x))
        return np.max(e / e.sum() - x)

    assert recompute(normalised, *specs((10**6,)), memory="100MB") == pytest.approx(1, abs=0.01)
    assert 1.3 < recompute(normalised, *specs((10**6,)), memory="1MB") < 2


def test_a_value_read_with_its_transpose_is_computed_once_in_orbits():
    def symmetrised(a, b):
        k = a @ b
        return (k * k.T).sum(), (k[::-1] * 2).max()

    a, b = integers(701, 60, bound=1), integers(60, 701, bound=1, seed=1)
    assert recompute(lambda a, b: symmetrised(a, b)[0], a, b, memory="500kB") < 1.02
    assert_exact(symmetrised, a, b, memory="500kB")


@pytest.mark.parametrize("reduce", [False, True])
def test_three_permuted_axes_form_one_orbit(reduce):
    def antisymmetrised(a, b):
        w = np.einsum("ijq,qkc->ijkc", a, b)
        w = w - w.transpose(1, 0, 2, 3) - w.transpose(2, 1, 0, 3)
        return (w * w).sum() if reduce else w.max(axis=3)

    a, b = integers(61, 61, 40, bound=1), integers(40, 61, 9, bound=1)
    assert recompute(antisymmetrised, a, b, memory="1MB") < 1.05
    assert_exact(antisymmetrised, a, b, memory="1MB")


@pytest.mark.parametrize("function", [lambda x: x @ x.T, lambda x: x.T @ x, lambda x: np.abs(x @ x.T).sum()])
def test_a_symmetric_product_does_about_half_the_work(function):
    assert recompute(function, *specs((3000, 3000)), memory="100MB") < 0.6
    assert_exact(function, integers(523, 611, bound=1), memory="2MB")


@pytest.mark.usefixtures("each_width")
def test_chained_stencils_compute_overlapping_tiles():
    def smoothed(u):
        for _ in range(3):
            u = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return u

    assert recompute(smoothed, *specs((3000, 3000)), memory="1MB") < 1.2
    assert_exact(smoothed, integers(509, 613), memory="100kB")


@pytest.mark.parametrize(
    "neighbours",
    [
        lambda u: np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1),
        lambda u: (p := np.pad(u, 1))[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2],
    ],
)
def test_chained_stencils_with_boundaries_have_one_tile_each(neighbours):
    def smoothed(u):
        for _ in range(3):
            u = np.abs(neighbours(u) - 4 * u) // 3
        return u

    assert recompute(smoothed, *specs((3000, 3000)), memory="2MB") < 1.3
    assert_exact(smoothed, integers(309, 413), memory="200kB")


def test_a_cheap_stencil_is_computed_again_in_the_registers_of_the_next_and_a_dear_one_is_not():
    def conserved(flux):
        def step(u, k):
            f = flux(k[1:] * (u[1:] - u[:-1]))
            return u[1:-1] + f[1:] - f[:-1]

        return step

    large = specs((3000, 3000), (3000, 3000))
    assert len(steps_of(plan_of(conserved(np.abs), *large), Compute)) == 1
    assert len(steps_of(plan_of(conserved(lambda d: np.tan(np.log(d))), *large), Compute)) == 2
    assert_exact(conserved(np.abs), integers(1501, 1003), integers(1501, 1003, seed=1))


def test_a_stencil_of_a_stencil_is_one_loop_if_it_streams_from_memory_and_two_if_it_is_in_cache():
    def blur(u):
        a = 0.25 * u[2:] + 0.5 * u[1:-1] + 0.25 * u[:-2]
        return 0.25 * a[:, 2:] + 0.5 * a[:, 1:-1] + 0.25 * a[:, :-2]

    for side, count in (3000, 1), (600, 2):
        plan = schedule(traced_graph(blur, *specs((side, side))), 16 * 10**6, 2, named("znver3"))
        assert len(steps_of(plan, Compute)) == count


def test_reductions_along_different_axes_share_a_pass():
    def both(x, y):
        k = np.abs(x @ y)
        return k.sum(axis=0), k.max(axis=1)

    x, y = integers(1201, 50, bound=1), integers(50, 1301, bound=1)
    assert recompute(both, x, y, memory="1MB") < 1.02
    assert_exact(both, x, y, memory="1MB")


def test_a_reduction_with_few_results_is_split_among_threads_and_gives_the_same_bits_each_time():
    function, x = (lambda x: np.exp(x).sum()), normal(2_000_003, dtype="float32")
    assert any(isinstance(step.results[0].value, Partials) for step in steps_of(plan_of(function, x), Compute))
    jitted = tw.jit(function, threads=4, strict=True)
    assert len({jitted(x).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("memory", ["3kB", "40kB", "300kB"])
@pytest.mark.parametrize("depth", [7, 700])
def test_a_value_that_is_computed_twice_has_the_same_bits_both_times(memory, depth):
    def hits(x, y):
        product, distance = x @ y.T, np.abs(x[:, None] - y).sum(axis=2)
        return (product == product.max(axis=0)).sum(axis=0), (distance == distance.min()).sum()

    x, y = normal(301, depth, dtype="float32"), normal(283, depth, dtype="float32", seed=1)
    per_column, overall = tw.jit(hits, memory=memory, strict=True)(x, y)
    assert per_column.tolist() == [1] * 283
    assert overall == 1


def test_the_order_of_an_einsum_is_never_worse_than_its_pairs_need():
    def chain(a, b, c):
        return np.einsum("ij,jk,kl->il", a, b, c)

    plan = plan_of(chain, *specs((20000, 30), (30, 20000), (20000, 40)), memory="1MB")
    assert sorted(step.value.size for step in steps_of(plan, Multiply)) == [30 * 40, 20000 * 40]


def test_a_forest_too_large_to_store_runs_some_of_its_nests_again():
    forest = coupled_cluster(200, occupied=6, virtual=14)
    arrays = [integers(*shape, bound=1) / 4 for shape in forest.shapes.values()]
    roomy = plan_of(forest.fn, *arrays, memory="1GB")
    tight = plan_of(forest.fn, *arrays, memory=roomy.peak_bytes // 2)
    products = [step.value for step in steps_of(tight) if isinstance(step, Multiply)]
    assert len(set(products)) < len(products)
    results = tw.jit(forest.fn, memory=roomy.peak_bytes // 2, threads=2, strict=True)(*arrays)
    for got, wanted in zip(results, forest.fn(*arrays), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-12 * np.abs(wanted).max())


def test_a_chain_of_a_thousand_products_is_planned():
    def power(x, y):
        for _ in range(1000):
            x = x @ y
        return x

    # A call would cut the loop, so the scheduler is given its whole graph.
    plan = schedule(traced_graph(power, *specs((64, 64), (64, 64))), 10**9, 2, named("haswell"))
    assert sum(isinstance(step.value, Contract) for step in steps_of(plan, Multiply)) == 1000
    assert plan.peak_bytes < 100_000


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_that_was_enough_stays_enough_when_it_grows(seed):
    forest = random_forest(seed)
    for memory in (10**5, 10**6, 3 * 10**6, 10**7, 10**8):
        plan = plan_of(forest.fn, *specs(*forest.shapes.values(), dtype="float64"), memory=memory)
        assert plan.peak_bytes <= memory
        assert loops_of(plan)


def test_a_refusal_names_the_line_and_a_budget_that_works_and_touches_nothing():
    def centred(x, y):
        k = x @ y
        return np.sum(np.abs(k - k.max(axis=0)), axis=1)

    x, y = integers(150, 40), integers(40, 140)
    before = x.copy(), y.copy()
    with pytest.raises(
        tw.MemoryBudgetError, match=r'test_search\.py:\d+: .*float64\[.*\n.* is 64 B.*memory="'
    ) as caught:
        tw.jit(centred, memory=64, strict=True)(x, y)
    assert isinstance(caught.value, MemoryError)
    np.testing.assert_array_equal(x, before[0])
    np.testing.assert_array_equal(y, before[1])
    assert_exact(centred, x, y, memory=caught.value.needed_bytes)


def test_a_refusal_allocates_nothing_large():
    x = np.ones((20000, 20))
    tracemalloc.start()
    try:
        with pytest.raises(tw.MemoryBudgetError):
            tw.jit(lambda x: np.tanh(x @ (x + 1).T), memory=64, strict=True)(x)
        assert tracemalloc.get_traced_memory()[1] < 50e6 < 20000**2 * 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("result", "reader"), [("nab", Pack), ("abn", Multiply)])
def test_a_product_of_a_symmetric_one_reads_each_of_its_tiles_both_ways_round(result, reader):
    def ladder(b, t):
        return np.einsum(f"acbd,ncd->{result}", np.einsum("qac,qbd->acbd", b, b), t).copy()

    b, t = integers(150, 31, 31, bound=1), integers(17, 31, 31, bound=1)
    assert any(step.mirrored for step in steps_of(plan_of(ladder, b, t, memory="4MB"), reader))
    assert recompute(ladder, b, t, memory="4MB") < 0.75
    assert_exact(ladder, b, t, memory="4MB", threads=2)


@pytest.mark.parametrize("absorbed", [False, True])
def test_small_tiles_inside_a_sums_loop_share_one_packing_and_give_the_same_result(absorbed, monkeypatch):
    def function(a, b):
        total = np.abs(a @ b.T).sum(axis=1)
        return (total[:, None] * a) if absorbed else total

    def sunk(search, allowance_bytes):
        nest = search.nest
        (total,) = (value for value in nest.absorbed + nest.roots if isinstance(value, Reduce))
        return search.evaluate(Tiling({0: 100, (total, 1): 64, (total, 0): 24}, 2, sunk=True))

    monkeypatch.setattr(TileSearch, "final", sunk)
    monkeypatch.setattr("tilewise.schedule.search._improve_and_fit", _fit)
    monkeypatch.setattr("tilewise.schedule.search._STORED_SHARES", (1e-9,))
    a, b = integers(517, 33), integers(701, 33)
    (terms,) = (loop for loop in loops_of(plan_of(function, a, b, memory="1MB")) if loop.size == 64)
    assert [type(item) for item in terms.body] == [Pack, Loop]
    assert_exact(function, a, b, memory="1MB", threads=2)


def test_threads_take_long_ranges_of_rows_inside_which_short_tiles_share_their_packing(monkeypatch):
    def chain(left, psi, first, second, right):
        x = np.einsum("awstc,wxus->axutc", np.einsum("awb,bstc->awstc", left, psi), first)
        return np.einsum("ayuvc,dyc->auvd", np.einsum("axutc,xyvt->ayuvc", x, second), right)

    monkeypatch.setenv("TILEWISE_CPU", "znver5")
    side, small = tw.spec((601, 5, 601)), tw.spec((5, 5, 3, 3))
    plan = plan_of(chain, side, tw.spec((601, 3, 3, 601)), small, small, side, memory="32MB", threads=2)
    (ranges,) = plan.phases[-1].parallel_loops
    (terms,) = ranges.body
    *packs, rows = terms.body
    assert {type(step) for step in packs} == {Pack}
    assert rows.name == ranges.name
    assert rows.size < ranges.size


def test_rows_that_the_matrix_kernel_reads_in_place_are_not_a_power_of_two_apart():
    def function(a, b):
        h = np.abs(a - 1)
        return h @ b, h[::-1] @ b[::-1]

    a, b = integers(200, 512), integers(512, 300)
    assert {step.rows.strides for step in steps_of(plan_of(function, a, b), Multiply)} == {(4096 + 64, 8)}
    assert_exact(function, a, b)


def test_a_cheap_map_is_repeated_where_its_reader_needs_the_dear_one_below_it_anyway():
    def weighted(x, y):
        dear = x / y
        spread = (dear - dear.mean(axis=0)) ** 2
        return np.sum(dear * np.exp(-spread / spread.mean(axis=0)), axis=0)

    plan = plan_of(weighted, *specs((23, 5000), (5000,)))
    tiles = {step.value for step in steps_of(plan) if step.value.shape == (23, 5000)}
    assert [tile.body.op for tile in tiles] == ["divide"]
