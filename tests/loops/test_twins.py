"""Reductions along both axes of a value, or over all pairs of one set, are one loop, and every term keeps its bits."""

import random

import numpy as np
import pytest

import tilewise as tw
from support import assert_as_accurate, assert_exact, integers, loops_of, normal, plan_of, steps_of
from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph import pairs, substitution
from tilewise.graph.evaluate import evaluate
from tilewise.graph.nodes import Apply, Fold, Graph, Input, Literal, Map, Output, Read, Reduce
from tilewise.graph.scalar import formula_cost
from tilewise.pipeline import make_image
from tilewise.runtime.abi import PhaseRow
from tilewise.schedule import twins
from tilewise.schedule.listing import format_plan
from tilewise.schedule.plan import Compute
from tilewise.schedule.sizing import Tiling
from tilewise.schedule.tiles import TileSearch
from tilewise.schedule.validate import InvalidPlanError, validate


def has_twins(function, *args, **options):
    return any(step.twins for step in steps_of(plan_of(function, *args, **options), Compute))


def offsets(x):
    return x[..., :, None, :] - x[..., None, :, :]


def distances(x):
    return np.sqrt(np.sum(offsets(x) ** 2, axis=-1))


def forces(x, mass):
    r2 = np.sum(offsets(x) ** 2, axis=-1) + 0.01
    return np.sum(offsets(x) * (mass / (r2 * np.sqrt(r2)))[:, :, None], axis=1)


def periodic_forces(x, _):
    d = offsets(x) - 1.7 * np.round(offsets(x) / 1.7)
    r2 = np.sum(d * d, axis=-1)
    return np.sum(np.where(r2 < 0.5, 1 / (r2 + 0.1) ** 2, 0)[..., None] * d, axis=0)


def energy(x, charge):
    r = distances(x)
    np.fill_diagonal(r, np.inf)
    return np.sum(charge[:, None] ** 2 * charge**2 / r)


def potential(x, charge):
    return np.sum(charge / (distances(x) + np.eye(len(x), dtype=x.dtype)), axis=1)


def density(x, weight):
    return np.exp(-np.sum(offsets(x) ** 2, axis=-1)) @ weight


@pytest.mark.parametrize("function", [forces, periodic_forces, energy, potential, density])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_common_sums_over_pairs_have_twins(function, dtype):
    args = normal(1501, 3, dtype=dtype), normal(1501, dtype=dtype)
    assert has_twins(function, *args, threads=1)
    assert_as_accurate(function, *args, threads=1)


def test_the_report_counts_what_twins_share_once():
    report = tw.jit(density, threads=2).explain(tw.spec((20000, 3), "float32"), tw.spec(20000, "float32"))
    assert "the other way round, in the loop above" in str(report)
    assert 0.5 < report.recompute < 0.65


def test_a_listing_names_the_host_of_a_guest():
    text = format_plan(plan_of(forces, tw.spec((8000, 3)), tw.spec(8000)))
    assert "twins=v3 with i0 and i1 swapped" in text
    assert len(text.splitlines()) < 40


def test_the_threads_take_the_rows_of_a_triangle_from_one_range():
    plan = plan_of(forces, tw.spec((8000, 3)), tw.spec(8000))
    (phase,) = (phase for phase in plan.phases if phase.is_triangular)
    assert any(step.twins for step in ir.walk(phase) if isinstance(step, Compute))
    rows = make_image(plan).rows([0] * len(plan.phases))
    assert [row[PhaseRow.RANGES] for row in rows] == [1 if each is phase else each.threads for each in plan.phases]


def test_the_tiles_on_the_diagonal_are_short_and_the_later_ones_long():
    plan = plan_of(forces, tw.spec((8000, 3)), tw.spec(8000))
    (phase,) = (phase for phase in plan.phases if phase.is_triangular)
    diagonal, host, _ = (step.extents for step in ir.walk(phase) if isinstance(step, Compute))
    assert 4 * diagonal[0] <= host[0]
    assert diagonal[1] == host[1]


def test_two_sets_of_one_size_have_none():
    def between(x, y):
        return np.sqrt(np.sum((x[:, None] - y) ** 2, axis=-1)).sum(axis=1)

    assert not has_twins(between, normal(3000, 3), normal(3000, 3, seed=1))


def test_sums_along_both_axes_of_an_argument_have_none_since_they_follow_its_layout():
    assert not has_twins(lambda x: (np.exp(x).sum(axis=1), np.exp(x).sum(axis=0)), normal(2000, 2000))


def test_a_budget_too_small_for_partial_results_still_holds():
    args = normal(4000, 3), normal(4000)
    assert plan_of(forces, *args, memory="200kB").peak_bytes <= 200_000
    assert_as_accurate(forces, *(arg[:1100] for arg in args), memory="40kB")


def gaps(x, y):
    return np.sum((x[..., :, None, :] - y[..., None, :, :]) ** 2, axis=-1)


def test_the_gradients_for_both_sets_come_from_one_loop():
    def total(x, y):
        return np.sum(np.exp(-gaps(x, y)))

    x, y, gradient = normal(1500, 3), normal(1100, 3), tw.grad(total, (0, 1))
    plan = plan_of(gradient, x, y)
    assert [bool(step.twins) for step in steps_of(plan, Compute) if step.value.points == 1500 * 1100] == [False, True]
    terms = 2 * np.exp(-gaps(x, y))[..., None] * (x[:, None] - y)
    for got, wanted in zip(tw.jit(gradient, strict=True)(x, y), (-terms.sum(axis=1), terms.sum(axis=0)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-11)


def test_a_twin_stays_a_root_though_its_reader_could_compute_it():
    gradient = tw.grad(lambda x, y: np.sqrt(gaps(x, y)).sum(), (0, 1))
    assert has_twins(gradient, tw.spec((100_000, 2), "float32"), tw.spec((300, 2), "float32"))


@pytest.mark.parametrize("counts", [(60_000, 300), (300, 60_000)])
def test_both_sums_keep_their_digits_along_a_long_axis(counts):
    def margins(x, y):
        weights = 1 / (1 + gaps(x, y))
        return weights.sum(axis=1), weights.sum(axis=0)

    x, y = (normal(count, 2, dtype="float32") for count in counts)
    assert has_twins(margins, x, y)
    for got, wanted in zip(tw.jit(margins, strict=True)(x, y), margins(x.astype(float), y), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-6)


def nearest(x, y):
    return gaps(x, y).min(axis=1), gaps(x, y).min(axis=0)


def test_one_thread_which_needs_no_tiles_still_computes_the_guest():
    args = integers(1100, 3, bound=99), integers(1000, 3, bound=99)
    assert has_twins(nearest, *args, threads=1)
    assert_exact(nearest, *args, threads=1)


def test_the_validator_refuses_a_guest_that_comes_before_its_host():
    plan = plan_of(nearest, normal(1100, 3), normal(1000, 3))
    (loop,) = (loop for loop in loops_of(plan) if getattr(loop.body[-1], "twins", None))
    loop.body = loop.body[::-1]
    with pytest.raises(InvalidPlanError, match="does not follow its twin"):
        validate(plan)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_SIZE", "0")
    for name, value in {"_LEAST_POINTS": 0, "_SHORTEST_AXIS": 6, "_LARGEST_SHARE": 2}.items():
        monkeypatch.setattr(twins, name, value)


def weighted_margins(d, w):
    return (d * w[..., None]).sum(axis=-1), (d * d).sum(axis=-2), d.max(axis=-2)


@pytest.mark.usefixtures("each_width", "any_size")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, w: (gaps(x, y).min(axis=-1), gaps(x, y).min(axis=-2)),
        lambda x, y, w: ((gaps(x, y) < 9).sum(axis=-2), (gaps(x, y).astype("float32") + 1).sum(axis=-1)),
        lambda x, y, w: weighted_margins(gaps(x, y), w),
        lambda x, y, w: weighted_margins(gaps(np.tile(x, 3), np.tile(y, 3)) % 7, w),
    ],
)
def test_any_tiles_of_two_reductions_take_each_term_once(function, monkeypatch):
    final = TileSearch.final
    for counts, sizes, parts in [((267, 145), (1, 1), 1), ((4400, 150), (4300, 140), 1), ((161, 335), (13, 50), 3)]:

        def in_tiles(search, allowance_bytes, sizes=sizes, parts=parts):
            if len(search.nest.roots) != 2:
                return final(search, allowance_bytes)
            axes = [axis for axis in range(3) if not search.nest.is_kept(axis)]
            axes.sort(key=lambda axis: search.nest.extent(axis) in (145, 150, 335))
            return search.evaluate(
                Tiling(dict(zip(axes, sizes, strict=True)), 2, (), axes[0] if parts > 1 else None, parts)
            )

        monkeypatch.setattr(TileSearch, "final", in_tiles)
        args = integers(5, counts[0], 3), integers(5, counts[1], 3), integers(5, counts[0])
        assert has_twins(function, *args)
        assert_exact(function, *args)


def whole_terms(x, weight):
    d = offsets(x)
    return np.sum(d * d, axis=-1) ** 2 * d[..., 0] * weight[..., None, :]


@pytest.mark.usefixtures("each_width", "any_size")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: whole_terms(x, w).sum(axis=-1),
        lambda x, w: whole_terms(x, w).sum(axis=-2),
        lambda x, w: whole_terms(x, w).sum(axis=(-2, -1)),
        lambda x, w: whole_terms(x, w).sum(),
        lambda x, w: (distances(x) + w[..., None]).max(axis=-2),
        lambda x, w: (distances(x) < 2).sum(axis=-1),
        lambda x, w: (distances(x) > 4 + w[..., None]).any(axis=-1),
    ],
)
def test_any_tile_takes_each_term_once(function, monkeypatch):
    final = TileSearch.final
    for count, size, parts in [(7, 1, 1), (61, 13, 3), (331, 300, 1), (419, 137, 2)]:

        def in_orbit(search, allowance_bytes, size=size, parts=parts):
            orbit = next(iter(search._orbits()), None)
            tiling = orbit and Tiling({orbit[0]: size}, 2, orbit, orbit[0] if parts > 1 else None, parts)
            return search.evaluate(tiling) if tiling else final(search, allowance_bytes)

        monkeypatch.setattr(TileSearch, "final", in_orbit)
        args = integers(5, count, 3, bound=2), integers(5, count)
        assert has_twins(function, *args)
        assert_exact(function, *args)


UNARY = ["negative", "square", "absolute", "rint", "trunc", "floor", "sqrt", "reciprocal", "exp", "sign"]
BINARY = ["add", "subtract", "multiply", "divide", "accumulate"] * 3 + ["maximum", "copysign", "arctan2"]
SPECIAL = np.array([0.0, -0.0, 0.0, 1.0, 1.0, -1.0, 0.3, -2.5, 2.5, 7.1, 1e-200, 1e200, np.inf, -np.inf, np.nan])


def random_formula(rng, leaves):
    found = [*leaves, *(Apply("subtract", leaves[n : n + 2], "float64") for n in (0, 2, 0, 2))]
    for _ in range(rng.randint(1, 7)):
        a, b, c = (rng.choice(found[-6:] + [Literal(rng.choice([0.0, 1.0, -2.5]), "float64")]) for _ in range(3))
        test = Apply(rng.choice(["less", "equal", "not_equal"]), (a, b), "bool")
        op, args = rng.choice(
            [(rng.choice(UNARY), (a,)), ("where", (test, c, found[-1])), *[(rng.choice(BINARY), (a, b))] * 3]
        )
        found.append(Apply(op, args, "float64"))
    return found[-1]


def test_a_twin_has_the_bits_of_the_swapped_term_but_for_the_zeros_of_a_sum():
    count, rng, shared = len(SPECIAL), random.Random(0), 0
    inputs = tuple(Input((count,), "float64", (8,), n) for n in range(2))
    leaves = tuple(Read(each, (axis,)) for each in inputs for axis in ix.axes((count, count)))

    def values(term):
        output = Output((count, count), "float64", (8 * count, 8), Map((count, count), term), (8 * count, 8))
        with np.errstate(all="ignore"):
            return evaluate(Graph(inputs, (output,)), [SPECIAL, np.roll(SPECIAL, 4)])[0]

    for _ in range(3000):
        term = random_formula(rng, leaves)
        node = Reduce((count,), (count,), (Fold("sum", (term,)), Fold("max", (term,))))
        swapped = substitution.reindex(term, pairs.swapped(node, (0, 1)))
        summand, exact = (fold.terms[0] for fold in pairs.twin_folds(node, (0, 1)))
        wanted = values(swapped)
        np.testing.assert_array_equal(values(summand), wanted)
        np.testing.assert_array_equal(values(exact), wanted)
        assert (np.signbit(values(exact)) == np.signbit(wanted))[wanted == 0].all()
        shared += formula_cost((term, summand)) < formula_cost((term, swapped))
    assert shared > 500
