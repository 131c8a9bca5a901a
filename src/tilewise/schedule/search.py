"""The whole search: from a graph and a budget to the fastest plan found that fits, or to an error that says what would.

It tries storing more and less. If nothing fits it falls back on the plan with the least memory, which does not depend
on the budget, so that a call with `needed_bytes` always succeeds.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import listing
from tilewise.graph.deepening import deepen_products
from tilewise.graph.einsum import Pairwise, has_order_to_choose
from tilewise.graph.moments import merge_moments
from tilewise.graph.nodes import Graph, Operation, Value
from tilewise.graph.pushdown import push_slices
from tilewise.graph.siblings import share_passes
from tilewise.graph.simplify import Simplify
from tilewise.graph.streaming import stream
from tilewise.schedule.agreement import make_sums_agree
from tilewise.schedule.assemble import Assembler
from tilewise.schedule.borrowing import loans
from tilewise.schedule.cluster.cost import ClusterModel
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.schedule.cost import FRESH_CYCLES_PER_BYTE, CostModel
from tilewise.schedule.forest import Forest, Partition
from tilewise.schedule.fuse import fuse
from tilewise.schedule.inlining import cheap_stencils, paddings, stencil_allowance, unshared_maps
from tilewise.schedule.legality import TilePolicy, analyze_legality
from tilewise.schedule.lodgers import merge_results
from tilewise.schedule.partition import dissolve, join, store_what_fits
from tilewise.schedule.plan import Plan
from tilewise.schedule.refusal import refusal
from tilewise.schedule.rematerialise import rematerialise
from tilewise.schedule.running_sums import cut_long_sums
from tilewise.schedule.slivers import slivers
from tilewise.schedule.strategies import Slivers, lay_out
from tilewise.schedule.tiles import Choice
from tilewise.schedule.validate.successions import takes_turns
from tilewise.target import Target

_STORED_SHARES = (0.97, 0.7, 0.4, 0.1, 0.01)
"""How much of the budget stored values may take, in the order tried. The rest is for tiles."""
_LEAST_CAPACITIES = (0, 2**8, 2**12, 2**16, 2**20, 2**24, 2**28, 2**32, 2**200)
_CLOSE_TO_IDEAL = 1.01
_RESERVE_BYTES_PER_THREAD = 2**17
_LARGE_FOREST_STEPS = 200
_MOST_ABSORBED_BY_CHOICE = 48
_MOST_STEPS_TO_LEND = 24
_MOST_LOANS = 3


class _Program(NamedTuple):
    """One way to write the graph: as given with its einsums ordered, and then simplified."""

    source: Graph
    simple: Graph
    lenders: Sequence[int] = ()
    """The last outputs of `simple` lie for a while in the memory of these."""


class _Found(NamedTuple):
    plan: Plan
    choices: list[Choice]
    cycles: float
    forest: Forest


def _cycles(found: _Found) -> float:
    return found.cycles


def schedule(graph: Graph, budget_bytes: int, threads: int, target: Target) -> Plan:
    programs = _programs(graph)
    # The threads' stacks and the pages of the code become resident too, so the arena leaves them some room.
    room_bytes = budget_bytes - min(budget_bytes // 16, _RESERVE_BYTES_PER_THREAD * (threads + 1))
    if found := [each for program in programs for each in _sharing_results(program, room_bytes, threads, target)]:
        return ir.replace(min(found, key=_cycles).plan, budget_bytes=budget_bytes)
    least = min((_least(program, threads, target) for program in programs), key=lambda each: each.plan.peak_bytes)
    if least.plan.peak_bytes > budget_bytes:
        raise refusal(least.plan, least.choices, budget_bytes)
    return ir.replace(least.plan, budget_bytes=budget_bytes)


def _sharing_results(program: _Program, budget_bytes: int, threads: int, target: Target) -> Iterator[_Found]:
    """Plans in which other values may lie in the results before they do."""
    # On a cluster a result has no one place in memory to share.
    cache_bytes = 2**200 if isinstance(target, ClusterTarget) else 2 * threads * target.l2_bytes
    cut = _Program(program.source, *cut_long_sums(program.simple, cache_bytes))
    if (found := _fastest(cut, budget_bytes, threads, target)) is None:
        return
    yield found
    if cut.lenders or len(found.forest.steps) > _MOST_STEPS_TO_LEND:
        return
    offered = list(itertools.islice(loans(program.simple, max(cache_bytes, budget_bytes // 2)), _MOST_LOANS))
    for graph, lender in offered if offered and _is_cramped(found) else ():
        borrowing = _fastest(_Program(program.source, graph, [lender]), budget_bytes, threads, target)
        if borrowing and takes_turns(borrowing.plan):
            yield borrowing


def _is_cramped(found: _Found) -> bool:
    """Whether storing every value would be faster, if there were room."""
    forest = found.forest
    stored_cycles = sum(map(forest.untiled_cycles, forest.separate_nests(set(forest.steps))))
    return found.cycles > stored_cycles / forest.threads


def _programs(graph: Graph) -> list[_Program]:
    """The order of an einsum with the least arithmetic may tile worse than that with the smallest intermediates."""
    sliced = push_slices(graph)
    orders = [Pairwise(smallest).apply(sliced) for smallest in (False, True)[: 1 + has_order_to_choose(graph)]]
    distinct = {tuple(output.value for output in source.outputs): source for source in orders}
    return [_Program(source, _simplified(source)) for source in distinct.values()]


def _simplified(graph: Graph) -> Graph:
    return share_passes(deepen_products(Simplify().apply(merge_moments(stream(graph)))))


def _forest(fused: Graph, threads: int, target: Target, cut: Slivers | None = None) -> Forest:
    layouts = lay_out(fused, target, cut)
    model = ClusterModel(layouts, target) if isinstance(target, ClusterTarget) else CostModel(layouts, target)
    return Forest(model, threads)


def _fastest(program: _Program, budget_bytes: int, threads: int, target: Target) -> _Found | None:
    found = _best_partition(program, _forest(fuse(program.simple, budget_bytes), threads, target), budget_bytes)
    for propose in (unshared_maps, paddings, cheap_stencils):
        if found and (maps := propose(found.forest, found.choices)):
            layouts = found.forest.model.layouts
            inlined = fuse(layouts.given, budget_bytes, inline={layouts.origins[value] for value in maps})
            again = _best_partition(program, _forest(inlined, threads, target), budget_bytes)
            allowance = stencil_allowance(inlined, target) if propose is cheap_stencils else 1
            found = again if again and again.cycles < found.cycles * allowance else found
    if found and (cut := slivers(found.forest, found.choices)):
        forest = _forest(found.forest.model.layouts.given, threads, target, cut)
        found = min(filter(None, [found, _best_partition(program, forest, budget_bytes)]), key=_cycles)
    return found


def _best_partition(program: _Program, forest: Forest, budget_bytes: int) -> _Found | None:
    cache_bytes, likeness = forest.model.target.l3_bytes // 2, forest.likeness
    if len(forest.steps) <= _LARGE_FOREST_STEPS:
        found, tried = _ever_less_stored(program, forest, budget_bytes)
    else:
        first = _first_partition(program, forest, budget_bytes)
        if first is None or likeness.count > _LARGE_FOREST_STEPS or _largest_stored_bytes(first) < cache_bytes // 2:
            return first
        found, tried = [first], []
    # Dissolving values one by one can miss what dissolving them all would gain, so also start from what fits in cache.
    if cache_bytes < budget_bytes // 2:
        start = store_what_fits(forest, cache_bytes)
        absorbed = sum(len(nest.absorbed) for nest in set(map(likeness.first_nest, start.nests)))
        if start.stored not in tried and absorbed <= _MOST_ABSORBED_BY_CHOICE:
            found += filter(None, [_improve_and_fit(program, forest, start, budget_bytes)])
    return min(found, key=_cycles, default=None)


def _largest_stored_bytes(found: _Found) -> int:
    return max(found.forest.stored_bytes[root] for choice in found.choices for root in choice.skeleton.nest.roots)


def _ever_less_stored(
    program: _Program, forest: Forest, budget_bytes: int
) -> tuple[list[_Found], list[set[Operation]]]:
    """The plans found, and the sets of stored values that it started from."""
    found: list[_Found] = []
    tried: list[set[Operation]] = []
    for share in _STORED_SHARES:
        start = store_what_fits(forest, int(share * budget_bytes))
        if start.stored in tried:
            continue
        tried.append(start.stored)
        if (latest := _improve_and_fit(program, forest, start, budget_bytes)) is None:
            continue
        found.append(latest)
        # Storing less helps only if the tiles were short of room.
        roomier = sum(forest.cycles(choice.skeleton.nest, budget_bytes) for choice in latest.choices)
        had_room = sum(choice.cycles for choice in latest.choices) <= _CLOSE_TO_IDEAL * roomier
        if had_room or latest is not min(found, key=_cycles):
            break
    return found, tried


def _first_partition(program: _Program, forest: Forest, budget_bytes: int) -> _Found | None:
    """A large forest takes the first way that fits, and its tiles get ample room so that obvious ones will do."""
    for share in _STORED_SHARES[1:]:
        capacity_bytes = int(share * budget_bytes)
        sequence = rematerialise(forest, capacity_bytes)
        if sequence and (found := _improve_and_fit(program, forest, sequence, budget_bytes)):
            return found
        if _is_too_repetitive(start := store_what_fits(forest, capacity_bytes)):
            break
        if found := _improve_and_fit(program, forest, start, budget_bytes):
            return found
    return None


def _improve_and_fit(program: _Program, forest: Forest, start: Partition, budget_bytes: int) -> _Found | None:
    if len(set(start.nests)) == len(start.nests):
        improved = join(forest, dissolve(forest, start, budget_bytes), budget_bytes)
        if found := _fit(program, forest, improved, budget_bytes):
            return found
    return _fit(program, forest, start, budget_bytes)


def _is_too_repetitive(partition: Partition) -> bool:
    """Whether so many steps recur in so many nests that tiling them all would take minutes."""
    absorbed = [value for nest in partition.nests for value in nest.absorbed]
    return len(absorbed) - len(set(absorbed)) > _LARGE_FOREST_STEPS


def _fit(program: _Program, forest: Forest, partition: Partition, budget_bytes: int) -> _Found | None:
    """Tile each nest within what the stored values leave. Gaps in the arena may call for leaving more."""
    # A nest that recurs is tiled the same way each time, and so gives the same bits.
    most_live = dict(sorted(zip(partition.nests, partition.live_bytes, strict=True), key=lambda pair: pair[1]))
    margin = 0
    for _ in range(4):
        choices = []
        for nest in partition.nests:
            if (choice := forest.choice(nest, budget_bytes - most_live[nest] - margin)) is None:
                return None
            choices.append(choice)
        plan = _assemble(program, forest, choices, budget_bytes)
        if plan is None:
            return None
        if plan.peak_bytes <= budget_bytes:
            fresh_cycles = FRESH_CYCLES_PER_BYTE * max(partition.live_bytes, default=0) / forest.threads
            return _Found(plan, choices, sum(choice.cycles for choice in choices) + fresh_cycles, forest)
        predicted = max(live + choice.nbytes for live, choice in zip(partition.live_bytes, choices, strict=True))
        margin = max(2 * margin, plan.peak_bytes - predicted, 64)
    return None


def _least(program: _Program, threads: int, target: Target) -> _Found:
    forest = _forest(fuse(program.simple), 1, target)
    best: _Found | None = None
    if len(forest.steps) > _LARGE_FOREST_STEPS:
        # Going down to the smallest tiles of every nest would take too long, so halve a budget that surely fits.
        trial_bytes = 2 * max(store_what_fits(forest, 2**200).live_bytes) + 2**20
        while trial_bytes and (found := _fastest(program, trial_bytes, threads, target)):
            best, trial_bytes = found, found.plan.peak_bytes // 2
    for capacity in () if best else _LEAST_CAPACITIES:
        choices = [forest.search(nest).least() for nest in store_what_fits(forest, capacity).nests]
        plan = _assemble(program, forest, choices, budget_bytes=0)
        if plan is not None and (best is None or plan.peak_bytes < best.plan.peak_bytes):
            best = _Found(plan, choices, sum(choice.cycles for choice in choices), forest)
        if best is not None and best.plan.peak_bytes <= capacity:
            break
    assert best is not None
    return best


def _assemble(program: _Program, forest: Forest, choices: list[Choice], budget_bytes: int) -> Plan | None:
    if (agreed := make_sums_agree(forest, choices)) is None:
        return None
    choices, repeated = agreed
    graph = forest.model.layouts.graph
    names = listing.names([*graph.inputs, *forest.steps])
    assembler = Assembler(forest.model, names, repeated)
    for choice in choices:
        assembler.add(choice)
    phases, peak_bytes = assembler.finish()
    roles = _roles(choices, names)
    plan = Plan(program.source, graph, phases, peak_bytes, budget_bytes, forest.model.target, names, roles)
    return merge_results(plan, program.lenders)


def _roles(choices: Sequence[Choice], names: dict[Value, str]) -> dict[Value, tuple[str, ...]]:
    roles: dict[Value, tuple[str, ...]] = {}
    for skeleton, tiling, _ in choices:
        nest, last = skeleton.nest, skeleton.nest.roots[-1]
        tiled = [a for a in range(len(nest.axes)) if a in tiling.sizes or a in tiling.orbit or a == tiling.split]
        policy = TilePolicy({f"{names[last]}.i{nest.axes[a][-1]}": (last, nest.axes[a][-1]) for a in tiled})
        for value, legality in analyze_legality(nest.absorbed + nest.roots, nest.roots, policy).cells.items():
            roles[value] = (*roles.get(value, ()), *(f"{r.value} on {axis}" for axis, r in legality.per_axis.items()))
    return roles
