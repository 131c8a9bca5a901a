"""The matrix kernel is exact on whole numbers, for any layout, at every edge of its blocks."""

import numpy as np
import pytest

import tilewise as tw
from random_programs import strided
from support import assert_as_accurate, assert_exact, integers, normal, plan_of, steps_of
from tilewise.loops.matrix import calls
from tilewise.loops.matrix.strip import Rows
from tilewise.schedule.plan import Multiply
from tilewise.schedule.sizing import Tiling
from tilewise.schedule.tiles import TileSearch

pytestmark = pytest.mark.filterwarnings("ignore::tilewise.RecomputeWarning")


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_are_exact_across_the_edges_of_panels_sweeps_and_tables(dtype):
    rng = np.random.default_rng(0)
    sizes = [(10, 29, 31), (193, 11, 65), (13, 1031, 17), (37, 19, 1100), (211, 523, 97), (397, 5, 1043)]
    for (m, k, n), memory in zip(sizes * 3, ["1GB"] * 6 + ["100kB"] * 6 + ["4kB"] * 6, strict=True):
        a, b = strided(rng, (m, k), dtype), strided(rng, (k, n), dtype)
        assert_exact(np.matmul, a, b, memory=memory)


@pytest.mark.parametrize(
    "subscripts", ["bik,bkj->bij", "kib,jbk->jib", "imkj,lnmk->nijl", "amji,cbkm->kjicba", "iikj,kl->lji"]
)
@pytest.mark.parametrize("order", ["C", "K"])
def test_any_index_order_runs_on_the_kernel_without_a_copy_of_an_operand(subscripts, order):
    extents = dict(zip("abcijklmn", (5, 7, 3, 23, 19, 21, 29, 6, 2), strict=True))
    a, b = (integers(*(extents[c] for c in term)) for term in subscripts.split("->")[0].split(","))

    def product(a, b):
        return np.einsum(subscripts, a, b, order=order)

    plan = plan_of(product, a, b, memory="20kB")
    assert steps_of(plan, Multiply)
    assert_exact(product, a, b, memory="20kB")


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("layout", ["contiguous", "across", "in runs"])
def test_short_strips_and_narrow_panels_add_each_term_once(layout, monkeypatch):
    """Each of several sweeps adds to the result, so a block that overlapped another would show."""
    monkeypatch.setattr(calls, "_LEAST_POINTS_FOR_EDGES", 0)

    def product(a, b):
        return np.einsum("imk,mkj->ij", a, b, order="C")

    for m, k, n in [(19, 1101, 68), (20, 1102, 84), (21, 1103, 33), (16, 1100, 50), (194, 700, 100), (200, 701, 17)]:
        a = integers(2, k, m).transpose(2, 0, 1) if layout == "across" else integers(m, 2, k + (layout == "in runs"))
        a, b = a[:, :, :k], integers(2, k, n)
        assert steps_of(plan_of(product, a, b), Multiply)
        assert_exact(product, a, b, threads=1)


@pytest.mark.parametrize("depth", [1024, 200_000])
def test_a_deep_product_is_as_accurate_as_blas(depth):
    a, b = np.abs(normal(20, depth, dtype="float32")), np.abs(normal(depth, 24, dtype="float32"))
    assert_as_accurate(np.matmul, a, b)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize(
    ("subscripts", "shape"),
    [("ki,kj->ij", (2048, 203)), ("ik,jk->ij", (1061, 400)), ("bpqk,brsk->bpqrs", (2, 9, 11, 300))],
)
def test_a_symmetric_step_computes_one_triangle_and_mirrors_it(subscripts, shape):
    def gram(x):
        return np.einsum(subscripts, x, x, optimize=True)

    x = integers(*shape, bound=1)
    assert tw.jit(gram, threads=1).explain(x).recompute < 0.75
    assert_exact(gram, x, threads=1)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_small_triangle_takes_a_kernel_of_each_width_along_its_diagonal(dtype, monkeypatch):
    monkeypatch.setattr(calls, "_LEAST_POINTS_FOR_EDGES", 0)
    for depth, side in [(700, 100), (1300, 67), (450, 131)]:
        x = integers(depth, side, dtype=dtype, bound=1)
        assert_exact(lambda x: x.T @ x, x, threads=1)


@pytest.mark.usefixtures("each_width")
def test_distant_rows_are_followed_past_the_end_of_neither_table(monkeypatch):
    monkeypatch.setattr(calls.MatrixCalls, "is_distant", lambda *_: True)
    for m, k, n in [(197, 300, 33), (13, 300, 70), (211, 300, 130), (1001, 9, 130)]:
        assert_exact(np.matmul, integers(m, k), integers(k, n), threads=1)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_distant", [False, True])
def test_runs_of_the_depth_may_start_and_end_anywhere_in_a_sweep(monkeypatch, dtype, is_distant):
    monkeypatch.setenv("TILEWISE_CACHE_SIZE", "0")
    monkeypatch.setattr(calls.MatrixCalls, "is_distant", lambda *_: is_distant)
    strips, strip = [], calls.Strip
    monkeypatch.setattr(calls, "Strip", lambda *fields: strips.append(strip(*fields)) or strips[-1])

    def product(a, b):
        return np.einsum("mik,jmk->ij", a, b, order="C")

    for m, k, memory in [(23, 25, "1GB"), (17, 66, "1GB"), (9, 127, "100kB"), (3, 1031, "1GB"), (5, 211, "30kB")]:
        a, b = integers(m, 83 + is_distant, k).astype(dtype), integers(70, m, k).astype(dtype)  # A program of its own.
        assert_exact(product, a, b, memory=memory)
    assert Rows.RUNS in {each.rows for each in strips}


@pytest.mark.parametrize(("cpu", "expected"), [("haswell", True), ("znver4", True), ("skylake-avx512", False)])
def test_the_kernel_prefetches_its_panel_only_where_there_are_loads_to_spare(monkeypatch, cpu, expected):
    monkeypatch.setenv("TILEWISE_CPU", cpu)
    monkeypatch.setenv("TILEWISE_CACHE_SIZE", "0")
    monkeypatch.setattr(calls.MatrixCalls, "is_distant", lambda *_: True)
    strips, strip = [], calls.Strip
    monkeypatch.setattr(calls, "Strip", lambda *fields: strips.append(strip(*fields)) or strips[-1])
    assert_exact(np.matmul, integers(1199, 300), integers(300, 130), threads=1)
    assert {(each.followed > 0, each.prefetches_panel) for each in strips} == {(True, expected)}


@pytest.mark.usefixtures("each_width")
def test_columns_that_repeat_or_alternate_are_packed_as_they_are():
    a, wide = integers(20, 50), integers(50, 2, 37)
    assert_exact(np.matmul, a, np.broadcast_to(wide[:, 0, :1], (50, 37)))
    assert_exact(lambda a, b: np.einsum("ik,kcj->ijc", a, b, order="C"), a, wide)


def test_the_bits_of_a_product_do_not_depend_on_the_tiles_of_its_columns(monkeypatch):
    """Or one that is computed twice, in different tiles, would not equal itself."""
    monkeypatch.setenv("TILEWISE_CACHE_SIZE", "0")
    a, b, bits = normal(40, 900), normal(900, 230), set()
    for columns in (24, 56, 120, 229):
        tiling = Tiling({0: columns}, threads=1)
        monkeypatch.setattr(TileSearch, "final", lambda search, _, tiling=tiling: search.evaluate(tiling))
        product = tw.jit(lambda a, b: a @ b, strict=True, memory=10**8 + columns)
        assert steps_of(product.explain(a, b).plans[0], Multiply)[0].extents == (40, columns, 900)
        bits.add(product(a, b).tobytes())
    assert len(bits) == 1


@pytest.mark.usefixtures("each_width")
def test_thin_products_that_prefetch_several_lines_a_round_are_exact(monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_SIZE", "0")
    monkeypatch.setattr(calls, "_LEAST_POINTS_FOR_EDGES", 0)
    monkeypatch.setattr(calls.MatrixCalls, "is_distant", lambda *_: True)
    counts, listed = [], calls.MatrixCalls.listed
    monkeypatch.setattr(calls.MatrixCalls, "listed", lambda *given: counts.append(listed(*given)) or counts[-1])
    for subscripts in ("abk,kj->ajb", "kba,jk->abj", "jk,akb->jab"):
        for sizes in [(23, 19, 9, 301), (7, 61, 13, 1030), (41, 11, 7, 37)]:
            extents = dict(zip("abjk", sizes, strict=True))
            a, b = (integers(*(extents[c] for c in term)) for term in subscripts.split("->")[0].split(","))
            assert_exact(lambda a, b, text=subscripts: np.einsum(text, a, b, order="C"), a, b, threads=1)
    assert max(counts) > 1


@pytest.mark.parametrize("rows", [7, 24])
def test_a_large_operand_of_few_rows_is_read_where_it_lies_and_not_packed(rows):
    def layer(x, weights):
        return np.maximum(x @ weights.T, 0)

    x, weights = integers(rows, 1100, dtype="float32"), integers(515, 1100, dtype="float32")
    (step,) = steps_of(plan_of(layer, x, weights), Multiply)
    assert step.rows.value.shape == weights.shape
    assert_exact(layer, x, weights)
