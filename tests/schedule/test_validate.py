"""The validator accepts sound plans and names the fault in broken ones, and the count of work is exact.

The plans are written out here, so that they do not change as the search does.
"""

import itertools
import math
import pickle

import pytest

import tilewise as tw
from tilewise import ir, pipeline, target
from tilewise.graph import index as ix
from tilewise.graph import listing, nodes
from tilewise.graph.nodes import Apply, Contract, Fold, Graph, Input, Literal, Map, Output, Read, Reduce
from tilewise.graph.view import dense_strides
from tilewise.schedule.layout import LoopOrder, MatrixAxes
from tilewise.schedule.plan import Buffer, Clear, Compute, Loop, Multiply, Pack, Panels, Partials, Phase, Plan, Space
from tilewise.schedule.regions import after, merge, needed, tile, whole
from tilewise.schedule.validate import InvalidPlanError, validate
from tilewise.schedule.work import count_work

F = "float64"


def argument(*shape, position=0):
    return Input(shape, F, dense_strides(shape, None, 8), position)


def buffer(name, space, position, value, region=None, extents=None):
    extents = extents or value.shape
    region = region or tuple(map(whole, value.shape))
    strides = dense_strides(extents, None, 8)
    return Buffer(name, space, position, 8 * math.prod(extents), value, 0, region, extents, strides)


def given(value):
    return buffer(f"x{value.position}", Space.ARGUMENT, value.position, value)


def compute(value, region, extents, sources, result, **more):
    order = LoopOrder(tuple(range(len(extents))), None, 1)
    return Compute(value, tuple(region), extents, order, tuple(sources), (result,), **more)


def clear(value, result):
    return Clear(value, result.region, result.extents, (result,))


def total(shape, reduced, term):
    return Reduce(shape, reduced, (Fold("sum", (term,)),))


class Example:
    """A plan whose parts have names, so that a test can break one."""

    def finish(self, inputs, result, phases, peak_bytes):
        output = Output(result.value.shape, F, result.strides, result.value, result.strides)
        graph = Graph(inputs, (output,))
        names = listing.names([*inputs, *nodes.operations(graph)])
        self.plan = Plan(graph, graph, tuple(phases), peak_bytes, peak_bytes, target.named("haswell"), names, {})


class Stencil(Example):
    """`e = exp(x); d = e[:-2] + e[2:]; -d`, in tiles with a halo."""

    def __init__(self, n=100, size=16):
        x, (i,) = argument(n + 2), ix.axes((n,))
        e = Map(x.shape, Apply("exp", (Read(x, ix.axes(x.shape)),), F))
        left, right, here = Read(e, (i,)), Read(e, (i + 2,)), (tile(0, n),)
        d = Map((n,), Apply("add", (left, right), F))
        r = Map((n,), Apply("negative", (Read(d, (i,)),), F))
        halo = merge(needed(left, here), needed(right, here))
        self.e = buffer("e", Space.THREAD, 0, e, halo, (size + 2,))
        self.d = buffer("d", Space.THREAD, self.e.nbytes, d, here, (size,))
        self.x, self.r = given(x), buffer("r", Space.RESULT, 0, r)
        self.exp = compute(e, halo, (size + 2,), [self.x], self.e)
        self.add = compute(d, here, (size,), [self.e, self.e], self.d)
        self.negate = compute(r, here, (size,), [self.d], self.r)
        self.loop = Loop("i", whole(n), size, n, (self.exp, self.add, self.negate))
        self.phase = Phase(self.loop, 1, 2, self.e.nbytes + self.d.nbytes)
        self.finish((x,), self.r, [self.phase], 2 * self.phase.thread_bytes)


class Product(Example):
    """`c = a @ b; exp(c)`, with the depth in tiles, and panels hoisted out of the loop over the rows."""

    def __init__(self):
        a, b, (i, j, k) = argument(50, 30), argument(30, 20, position=1), ix.axes((50, 20, 30))
        c = Contract((50, 20), (30,), Read(a, (i, k)), Read(b, (k, j)))
        r = Map(c.shape, Apply("exp", (Read(c, (i, j)),), F))
        axes, columns, depth = MatrixAxes((), (0,), (1,), (2,), False), tile(0, 20), tile(1, 30)
        self.c = buffer("c", Space.THREAD, 0, c, (whole(50), columns), (50, 8))
        self.panels = Panels("panels", Space.THREAD, self.c.nbytes, 8 * 8 * 16)
        self.r = buffer("r", Space.RESULT, 0, r)
        self.clear = clear(c, self.c)
        self.pack = Pack(c, (whole(1), columns, depth), (1, 8, 16), axes, given(b), self.panels)
        region = (tile(2, 50), columns, depth)
        self.multiply = Multiply(c, region, (12, 8, 16), axes, given(a), self.panels, (self.c,), accumulate=True)
        self.exp = compute(r, self.c.region, self.c.extents, [self.c], self.r)
        self.rows = Loop("i", whole(50), 12, 50, (self.multiply,))
        self.depth = Loop("k", whole(30), 16, 30, (self.pack, self.rows))
        self.columns = Loop("j", whole(20), 8, 20, (self.clear, self.depth, self.exp))
        self.phase = Phase(self.columns, 1, 2, self.c.nbytes + self.panels.nbytes)
        self.finish((a, b), self.r, [self.phase], 2 * self.phase.thread_bytes)


class Split(Example):
    """`e = exp(x); e.sum()`, with `e` stored and the sum split among threads."""

    def __init__(self):
        x, (i,) = argument(100), ix.axes((100,))
        e = Map((100,), Apply("exp", (Read(x, (i,)),), F))
        s = total((), (100,), Read(e, (i,)))
        partials = Partials((4,), s)
        self.e, self.r = buffer("e", Space.SHARED, 0, e), buffer("r", Space.RESULT, 0, s)
        self.partials = buffer("partials", Space.SHARED, 800, partials)
        self.exp, self.clear = compute(e, self.e.region, (100,), [given(x)], self.e), clear(s, self.partials)
        slot = (tile(0, 100).first // 30,)
        self.sum = compute(s, [tile(0, 100)], (30,), [self.e], self.partials, slot=slot, accumulate=True)
        self.merge = compute(total((), (4,), Read(partials, ix.axes((4,)))), [whole(4)], (4,), [self.partials], self.r)
        self.loop = Loop("i", whole(100), 30, 100, (self.sum,))
        self.phase = Phase(self.loop, 1, 2)
        self.finish((x,), self.r, [Phase(self.exp), Phase(self.clear), self.phase, Phase(self.merge)], 832)


class Orbit(Example):
    """`x.sum()` over a cube, with all permutations of a set of tiles together."""

    def __init__(self, n=23, size=4):
        x = argument(n, n, n)
        s = total((), x.shape, Read(x, ix.axes(x.shape)))
        self.r, source, self.loops = buffer("r", Space.RESULT, 0, s), given(x), []
        for depth in (2, 1, 0):
            regions = itertools.product([tile(d, n) for d in range(depth + 1)], repeat=3)
            body = [
                compute(s, r, (size,) * 3, [source], self.r, accumulate=True) for r in regions if len(set(r)) > depth
            ]
            span = after(depth - 1, n) if depth else whole(n)
            self.loops.insert(0, Loop(f"i{depth}", span, size, n, (*body, *self.loops[:1])))
        self.finish((x,), self.r, [Phase(clear(s, self.r)), Phase(self.loops[0])], 0)


class Hoisted(Example):
    """`exp(x)[:, None] + y` with both loops parallel, and `exp` between them."""

    def __init__(self):
        x, y, (i, j) = argument(40), argument(30, position=1), ix.axes((40, 30))
        e = Map((40,), Apply("exp", (Read(x, (i,)),), F))
        r = Map((40, 30), Apply("add", (Read(e, (i,)), Read(y, (j,))), F))
        self.e, self.r = buffer("e", Space.THREAD, 0, e, (tile(0, 40),), (8,)), buffer("r", Space.RESULT, 0, r)
        self.exp = compute(e, self.e.region, (8,), [given(x)], self.e)
        self.add = compute(r, (tile(0, 40), tile(1, 30)), (8, 10), [self.e, given(y)], self.r)
        self.inner = Loop("j", whole(30), 10, 30, (self.add,))
        self.phase = Phase(Loop("i", whole(40), 8, 40, (self.exp, self.inner)), 2, 2, 64)
        self.finish((x, y), self.r, [self.phase], 128)


def change(node, **fields):
    for name, value in fields.items():
        setattr(node, name, value)


@pytest.mark.parametrize("example", [Stencil, Product, Split, Orbit, Hoisted])
def test_sound_plans_are_accepted(example):
    validate(example().plan)


def short_halo(p):
    change(p.exp, region=(tile(0, 100),))


def hoist_across_phases(p):
    change(p.e, space=Space.THREAD)
    change(p.plan.phases[0], thread_bytes=800)


def reuse_panels_bytes_inside_the_loop(p):
    """The spare tile comes after the last use of the panels, but the next iteration needs them again."""
    spare = ir.replace(p.c, name="spare", position=p.panels.position)
    change(p.phase, thread_bytes=10_000)
    change(p.plan, peak_bytes=20_000, budget_bytes=20_000)
    change(p.rows, body=(p.multiply, clear(spare.value, spare)))


def keep_the_last_terms_only(p):
    change(p.columns, body=(p.depth, p.exp))
    change(p.depth, body=(p.clear, p.pack, p.rows))


def read_half_a_sum(p):
    change(p.columns, body=(p.clear, p.depth))
    change(p.depth, body=(p.pack, p.rows, p.exp))


def accumulate_in_a_needless_loop(p):
    change(p.rows, body=(Loop("again", whole(2), 1, 2, (p.multiply,)),))


def pack_the_first_tile_only(p):
    change(p.pack, region=(*p.pack.region[:2], whole(16)))


def sum_into_one_place(p):
    change(p.sum, results=(p.r,), slot=())
    change(p.plan, phases=(Phase(p.exp), Phase(clear(p.sum.value, p.r)), p.phase))


def merge_too_few(p):
    value = total((), (3,), Read(p.partials.value, ix.axes((3,))))
    change(p.merge, value=value, region=(whole(3),), extents=(3,))


def stop_short(p):
    change(p.loops[1], span=ir.replace(p.loops[1].span, last=ix.constant(21)))


FAULTS = {
    "read before write": (Stencil, lambda p: change(p.loop, body=(p.add, p.exp, p.negate)), "e is needed before"),
    "halo too short": (Stencil, short_halo, r"reads e on axis 0 at 2\.\.17, of which there is only 0\.\.15"),
    "wrong source": (Stencil, lambda p: change(p.negate, sources=(p.e,)), "e does not hold v1"),
    "wrong destination": (Stencil, lambda p: change(p.add, results=(p.r,)), "r does not hold its value"),
    "extents too small": (Stencil, lambda p: change(p.add, extents=(15,)), "its extent is 15"),
    "tile outgrows its buffer": (Stencil, lambda p: change(p.d, extents=(15,)), "region of d .* its extent is 15"),
    "write beside the buffer": (Stencil, lambda p: change(p.e, region=p.d.region), "writes e on axis 0"),
    "region beyond its axis": (Stencil, lambda p: change(p.add, region=p.e.region, extents=(18,)), "has 100 positions"),
    "loop beyond its axis": (Stencil, lambda p: change(p.loop, span=whole(101)), r"runs over 0\.\.100"),
    "result partly written": (Stencil, lambda p: change(p.loop, span=whole(99)), r"only \[0\.\.98\] of result 0"),
    "result never written": (Stencil, lambda p: change(p.loop, body=(p.exp, p.add)), "result 0 is never written"),
    "result in another layout": (Product, lambda p: change(p.r, strides=(8, 400)), "not laid out as result 0"),
    "argument in another layout": (Stencil, lambda p: change(p.x, strides=(16,)), "not laid out as argument 0"),
    "too few bytes": (Stencil, lambda p: change(p.d, nbytes=120), "spans 128 bytes, but has 120"),
    "strides overlap": (Product, lambda p: change(p.c, strides=(56, 8)), "elements of c.* overlap"),
    "tiles overlap": (Stencil, lambda p: change(p.d, position=136), "d .* overlaps e"),
    "overlap across iterations": (Product, reuse_panels_bytes_inside_the_loop, "spare .* overlaps panels"),
    "tile beyond its thread": (Stencil, lambda p: change(p.phase, thread_bytes=264), "outside the 264 of a thread"),
    "threads beyond the arena": (Stencil, lambda p: change(p.phase, threads=3), "outside the 544 of the arena"),
    "over budget": (Stencil, lambda p: change(p.plan, budget_bytes=543), "the budget is 543"),
    "stored values overlap": (Split, lambda p: change(p.partials, position=792), "partials .* overlaps e"),
    "threads overlap a stored value": (Split, lambda p: change(p.phase, thread_bytes=8), "threads' area .* overlaps e"),
    "tile outlives its phase": (Split, hoist_across_phases, "thread of phase 0, which has ended"),
    "tile shared among tasks": (Stencil, lambda p: change(p.d, space=Space.SHARED), "same bytes of d"),
    "hoisted tile shared": (Hoisted, lambda p: change(p.e, space=Space.SHARED), "same bytes of e"),
    "never cleared": (Product, lambda p: change(p.columns, body=(p.depth, p.exp)), "c, which was not cleared"),
    "partly cleared": (Product, lambda p: change(p.clear, region=(whole(49), tile(0, 20))), "needs c cleared"),
    "cleared between terms": (Product, keep_the_last_terms_only, "cleared again"),
    "terms overwritten": (Product, lambda p: change(p.multiply, accumulate=False), "only some of the terms"),
    "terms missing": (Product, lambda p: change(p.depth, span=whole(29)), r"only \[.*0\.\.28\] of its terms"),
    "sum read too early": (Product, read_half_a_sum, "of its terms"),
    "terms added twice": (Product, lambda p: change(p.rows, body=(p.multiply,) * 2), "computed twice"),
    "terms added in a needless loop": (Product, accumulate_in_a_needless_loop, "loop again writes the same"),
    "never packed": (Product, lambda p: change(p.depth, body=(p.rows,)), "before it is packed"),
    "packed for another tile": (Product, pack_the_first_tile_only, "packed for another tile"),
    "panels too small": (Product, lambda p: change(p.panels, nbytes=1000), "needs 1024 bytes"),
    "shares without a loop": (Product, lambda p: change(p.pack, shares=4), "its 4 shares"),
    "tasks share a sum": (Split, sum_into_one_place, "tasks of loop i write the same bytes"),
    "tasks share a slot": (Split, lambda p: change(p.sum, slot=(tile(0, 100).first // 60,)), "same bytes of partials"),
    "slot out of range": (Split, lambda p: change(p.sum, slot=(tile(0, 100).first // 10,)), "but there are 4"),
    "partial result not cleared": (Split, lambda p: change(p.clear, region=(whole(3),)), "of partials was cleared"),
    "partial result not merged": (Split, merge_too_few, "r does not hold its value"),
    "orbit incomplete": (Orbit, lambda p: change(p.loops[2], body=p.loops[2].body[1:]), "12 of the 13"),
    "orbit repeats": (Orbit, lambda p: change(p.loops[2].body[0], region=p.loops[2].body[1].region), "twice"),
    "orbit not triangular": (Orbit, lambda p: change(p.loops[2], span=whole(23)), "tiles|fit together"),
    "orbit skips a rank": (Orbit, lambda p: change(p.loops[2], span=after(0, 23)), "tile|twice|fit together"),
    "orbit stops short": (Orbit, stop_short, "stops at 21"),
    "triangular loop in parallel": (Orbit, lambda p: change(p.plan.phases[1], parallel=2), "constant span"),
}


@pytest.mark.parametrize(("example", "damage", "message"), FAULTS.values(), ids=FAULTS)
def test_a_broken_plan_is_rejected_with_its_fault(example, damage, message):
    broken = example()
    damage(broken)
    with pytest.raises(InvalidPlanError, match=message):
        validate(broken.plan)


def test_a_fault_in_a_step_names_the_phase_and_the_value():
    broken = Split()
    change(broken.sum, extents=(29,))
    with pytest.raises(tw.Error, match=r"^phase 2, Compute of v1: ") as caught:
        validate(broken.plan)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_tiles_that_are_never_live_together_may_share_bytes():
    example = Product()
    spare = ir.replace(example.c, name="spare", position=example.panels.position)
    change(example.phase, thread_bytes=10_000)
    change(example.plan, peak_bytes=20_000, budget_bytes=20_000)
    change(example.columns, body=(*example.columns.body, clear(spare.value, spare)))
    validate(example.plan)


def test_every_plan_is_validated_before_it_is_used(monkeypatch):
    broken = Stencil()
    short_halo(broken)
    monkeypatch.setattr(pipeline, "schedule", lambda *_: broken.plan)
    with pytest.raises(InvalidPlanError):
        tw.jit(lambda x: x + 1, strict=True).explain(tw.spec((10,), F))


def test_trillions_of_tiles_are_checked_and_counted_without_visiting_them():
    n = 10**13 + 1
    stencil, orbit = Stencil(n, 8).plan, Orbit(n, 8).plan
    validate(stencil)
    validate(orbit)
    assert count_work(stencil).flops == 3 * n + 2 * -(-n // 8)
    assert count_work(orbit).flops == n**3


@pytest.mark.parametrize(("n", "size"), [(2, 1), (7, 4), (8, 4), (9, 4), (23, 4), (64, 4), (50, 1), (5, 9)])
def test_an_orbit_counts_each_point_once(n, size):
    work = count_work(Orbit(n, size).plan)
    assert work.flops == work.needed_flops == n**3


def test_a_halo_is_counted_for_each_tile_and_a_short_last_tile_by_its_length():
    work = count_work(Stencil(100, 16).plan)
    assert (work.flops, work.needed_flops) == (300 + 2 * 7, 302)


def test_a_multiply_add_is_two_flops_and_packing_none():
    assert count_work(Product().plan).flops == 2 * 50 * 20 * 30 + 50 * 20


def test_merging_partial_results_is_work():
    work = count_work(Split().plan)
    assert (work.flops, work.needed_flops) == (204, 200)


@pytest.mark.parametrize(("threads", "repeats"), [(1, 1), (2, 2), (8, 3)])
def test_work_between_parallel_loops_counts_for_each_thread_that_has_a_task(threads, repeats):
    example = Hoisted()
    change(example.phase, threads=threads)
    assert count_work(example.plan).flops == 40 * 30 + 40 * repeats


def test_casts_are_free_and_what_depends_on_no_axis_counts_once():
    x, scalar, example = argument(100), argument(position=1), Example()
    factor = Apply("sqrt", (Apply("add", (Read(scalar, ()), Literal(1.0, F)), F),), F)
    narrowed = Apply("cast", (Apply("cast", (Read(x, ix.axes((100,))),), "float32"),), F)
    value = Map((100,), Apply("multiply", (narrowed, factor), F))
    result = buffer("r", Space.RESULT, 0, value)
    step = compute(value, [tile(0, 100)], (7,), [given(x), given(scalar)], result)
    example.finish((x, scalar), result, [Phase(Loop("i", whole(100), 7, 100, (step,)))], 0)
    validate(example.plan)
    assert count_work(example.plan).flops == 102


@pytest.mark.parametrize(("n", "size", "divisor"), [(1000, 8, 7), (1000, 5, 12), (97, 16, 3), (5000, 6, 4)])
def test_regions_with_divisions_are_checked_and_counted_exactly(n, size, divisor):
    x, example, here = argument(-(-n // divisor)), Example(), (tile(0, n),)
    e = Map(x.shape, Apply("exp", (Read(x, ix.axes(x.shape)),), F))
    read = Read(e, (ix.axis(0, n) // divisor,))
    extents = (size // divisor + 2,)
    held, result = (
        buffer("e", Space.THREAD, 0, e, needed(read, here), extents),
        buffer("r", Space.RESULT, 0, Map((n,), read)),
    )
    body = compute(e, held.region, extents, [given(x)], held), compute(result.value, here, (size,), [held], result)
    example.finish((x,), result, [Phase(Loop("i", whole(n), size, n, body), thread_bytes=64)], 64)
    validate(example.plan)
    lengths = ((min(first + size, n) - 1) // divisor - first // divisor + 1 for first in range(0, n, size))
    assert count_work(example.plan).flops == sum(lengths)
