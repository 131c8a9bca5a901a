"""Run random programs compiled and in NumPy, and compare the results and every byte of the arguments' buffers.

Arrays are small, so that a program costs little. Most are therefore given random tiles in place of those that the
search would choose, which for so little work is none. Nothing after that choice differs from a user's call.
"""

import contextlib
import random
import traceback
import warnings
from collections import Counter
from unittest import mock

import numpy as np

import tilewise as tw
from tests.fuzzing.programs import SCOPE, generate, make_arguments, run_in_numpy
from tilewise import ir, pipeline
from tilewise.schedule.plan import Loop
from tilewise.schedule.sizing import Tiling
from tilewise.schedule.tiles import TileSearch
from tilewise.trace import cache

SIZES_PER_SEED = 16
"""Each size has its own values, tiles, budget and threads, and so its own plan. They share most of their kernels."""


def check(seed, counts: Counter, sizes=SIZES_PER_SEED):
    """Return a report of the first difference, if there is one. `counts` gains what was run, and breaks after a `~`."""
    program = generate(seed)
    draws = ((seed, attempt) for attempt in range(4 * sizes))
    valid = (draw for draw in draws if run_in_numpy(program.statements, make_arguments(program, draw)[0]))
    for draw, _ in zip(valid, range(sizes), strict=False):
        if (difference := compare(program, draw, counts)) is not None:
            program, difference = _shrunk(program, draw, difference)
            layouts = [(x.shape, x.dtype.str, x.strides) for x in make_arguments(program, draw)[0]]
            return f"seed {draw}, arguments {layouts}\n{program.source}{difference}"
    return None


def compare(program, draw, counts):
    rng = random.Random(str(draw))
    theirs, their_buffers = make_arguments(program, draw)
    scope = run_in_numpy(program.statements, theirs)
    if scope is None or not scope.keys() >= set(program.results):
        return None
    expected = [scope[name] for name in program.results]
    defined = dict(SCOPE, __name__="fuzzed")
    exec(program.source, defined)
    forced = rng.random() < 0.93
    family = random.Random(str((draw[0], draw[1] % 2)))
    options = {"memory": int(10 ** rng.uniform(4.3, 7) if forced else 10 ** rng.uniform(3.3, 5))}
    options |= {"threads": family.choice([1, 1, 2, 2, 3]), "min_work": 0, "strict": not program.breaks}
    try:
        for _ in range(8):
            ours, our_buffers = make_arguments(program, draw)
            with watched((family.random(), rng.random()) if forced else None) as plans:
                try:
                    results = tw.jit(defined["program"], **options)(*ours)
                    break
                except tw.MemoryBudgetError as refusal:
                    options["memory"] = max(refusal.needed_bytes, 2 * options["memory"])
                    counts["refused"] += 1
                except tw.GraphBreakError as error:
                    options["strict"] = False
                    counts["with a break"] += 1
                    counts[f"~{str(error).partition(': ')[2].partition('. With strict')[0]}"] += 1
        else:
            return "it is refused whatever the budget"
        for name, got, wanted in zip(program.results, results, expected, strict=True):
            _assert_same(name, got, wanted)
            for own, other in zip(ours, theirs, strict=True):
                assert np.shares_memory(got, own) == np.shares_memory(wanted, other), f"{name} shares other memory"
        for number, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            _assert_same(f"argument {number}", own, other)
        for own, other in zip(ours, theirs, strict=True):
            own[...] = other[...] = 0  # Only the gaps are left, since the signs of zeros and NaNs may differ.
        assert all(map(np.array_equal, our_buffers, their_buffers)), "it wrote outside an argument"
    except Exception as error:
        detail = str(error)[:600] if isinstance(error, AssertionError) and str(error) else traceback.format_exc(-5)
        return f"{options}, {'random' if forced else 'searched'} tiles\n{detail}"
    counts["ran"] += 1
    counts["compiled"] += bool(plans)
    counts["over several tiles"] += any(map(_has_several_tiles, plans))
    counts["in place"] += any(output.overlaps for plan in plans for output in plan.graph.outputs)
    return None


def _assert_same(name, got, wanted):
    assert type(got) is type(wanted), f"{name} is a {type(got)}, not a {type(wanted)}"
    if name == "rounded":
        np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-5, strict=True, err_msg=name)
    elif (got.shape, got.dtype) != (wanted.shape, wanted.dtype) or not (got == wanted).all():
        np.testing.assert_array_equal(got, wanted, strict=True, err_msg=name)


def _has_several_tiles(plan):
    loops = (node for node in ir.walk(plan.phases, lambda node: not hasattr(node, "region")) if isinstance(node, Loop))
    return any(loop.size < loop.extent for loop in loops)


_ALWAYS_ALIGNED = {"_LEAST_READS": 1, "_LEAST_SHARE": 0, "_LEAST_VECTORS": 0}
_FREE_CUTS = {"_SHORTEST_STAGE": 1, "_SPARE_CARRIED": 1000, "_VALUE_CYCLES": 0, "_DETOUR_CYCLES": 0}


@contextlib.contextmanager
def everything_staggered():
    """However short its formula and its loop are."""
    with (
        mock.patch.multiple("tilewise.loops.shaping", _STAGGERED_INSTRUCTIONS=0, _LEAST_STAGGERED_ROUNDS=0),
        mock.patch.multiple("tilewise.loops.staggering", _SHORTEST_CHAIN=1, **_FREE_CUTS),
    ):
        yield


@contextlib.contextmanager
def watched(seeds):
    """Collect the plans that are compiled. With `seeds`, of the tiled axes and of their sizes, tiles are random."""
    plans, make_program, search = [], pipeline.make_program, TileSearch._search

    def random_search(self, allowance_bytes):
        choice = self.evaluate(_random_tiling(self, *map(random.Random, seeds)))
        return choice if choice and choice.nbytes <= allowance_bytes else search(self, allowance_bytes)

    cache.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(
            mock.patch.object(pipeline, "make_program", lambda plan: plans.append(plan) or make_program(plan))
        )
        if seeds:
            stack.enter_context(mock.patch.object(TileSearch, "_search", random_search))
            stack.enter_context(mock.patch.multiple("tilewise.schedule.cost", _WAKE_CYCLES=0, _DISTANT_L2_SIZES=0))
            stack.enter_context(mock.patch("tilewise.graph.strands._LEAST_POINTS", 8))
            stack.enter_context(mock.patch("tilewise.schedule.masks._LEAST_POINTS", 8))
            stack.enter_context(mock.patch.multiple("tilewise.schedule.twins", _LEAST_POINTS=8, _SHORTEST_AXIS=3))
            stack.enter_context(mock.patch.multiple("tilewise.graph.siblings", _LEAST_POINTS=8, _SHORTEST_ROW=3))
            short = {"_ALONG_MEMORY": 4, "_ACROSS_MEMORY": 3, "_CACHED_TERMS": {4: 8, 3: 5}}
            stack.enter_context(mock.patch.multiple("tilewise.graph.moments", _LEAST_POINTS=8, **short))
            stack.enter_context(mock.patch("tilewise.schedule.inlining._LEAST_CYCLES", 0))
            stack.enter_context(mock.patch("tilewise.loops.splitting._LEAST_POINTS", 0))
            if 0.25 < seeds[1] < 0.75:
                stack.enter_context(mock.patch("tilewise.loops.short_loops._LEAST_INSTRUCTIONS", 0))
            if seeds[1] < 0.5:
                stack.enter_context(mock.patch("tilewise.loops.splitting._LEAST_INTERIOR_VECTORS", 1))
                stack.enter_context(mock.patch("tilewise.graph.conditions._WIDEST_RIM", 0.45))
            if seeds[0] < 0.5:
                stack.enter_context(everything_staggered())
            if 0.25 < seeds[0] < 0.75:
                stack.enter_context(mock.patch.multiple("tilewise.loops.alignment", **_ALWAYS_ALIGNED))
        yield plans
    cache.clear()


def _random_tiling(search, rng, sizing):
    nest = search.nest
    axes = [axis for axis in range(len(nest.axes)) if nest.extent(axis) > 1]
    tiled = [axis for axis in axes if rng.random() < 0.6] or axes[:1]
    sizes = {axis: 1 if rng.random() < 0.1 else _size(sizing, nest.extent(axis)) for axis in tiled}
    reduced = [axis for axis in tiled if not nest.is_kept(axis)]
    if reduced and search.threads > 1 and rng.random() < 0.4:
        return Tiling(sizes, search.threads)._replace(split=rng.choice(reduced), parts=rng.choice([2, 3]))
    return Tiling(sizes, search.threads)


def _size(rng, extent):
    return min(rng.randint(max(extent // 8, 2), max(2 * extent // 3, 2)), extent - 1)


def _shrunk(program, draw, difference):
    """Drop each statement and result that the difference does not need."""
    for field in ("results", "statements"):
        for number in reversed(range(len(getattr(program, field)))):
            items = getattr(program, field)
            smaller = program._replace(**{field: items[:number] + items[number + 1 :]})
            if (found := compare(smaller, draw, Counter())) is not None:
                program, difference = smaller, found
    return program, difference
