"""Count the arithmetic of a plan, and of the program that it came from, by one rule.

A multiply-add is two flops. Every other scalar operation is one, and so is each term of a reduction. Casts, copies
and packing are none, and opaque functions are not counted.
A part of a formula that depends on no axis counts once for its step. Work between parallel
loops counts once for each thread that may repeat it.

Loops are summed in closed form, so the time does not depend on trip counts. The count is exact, except that regions
which divide an index, and whose lengths repeat only after many tiles, are averaged over the first of those, and that
clamped regions are sampled.
"""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import conditions, nodes
from tilewise.graph import index as ix
from tilewise.graph.files import transfer
from tilewise.graph.nodes import Apply, Contract, Graph, Iota, Opaque, Operation, Read, Reduce, Scan, Value
from tilewise.graph.pairs import together
from tilewise.graph.pieces import shares
from tilewise.graph.strands import formulas
from tilewise.schedule.blocking import blocking
from tilewise.schedule.plan import Compute, Multiply, Partials, Plan
from tilewise.schedule.regions import Region, Span
from tilewise.schedule.triangle import computed_share
from tilewise.schedule.validate.iterations import (
    Path,
    Variables,
    common_depth,
    depths,
    ends,
    enter,
    placed_steps,
    trips,
)

_MOST_RESIDUES = 256


class Work(NamedTuple):
    """What a plan does, beside the `needed_flops` of the program as written.

    `points` counts the visits to points of each value's iteration space, and `flops_of` their arithmetic.
    `file_bytes` has what each transfer moves.
    """

    needed_flops: int
    flops_of: Counter[Value]
    points: Counter[Value]
    file_bytes: Counter[Operation]

    @property
    def flops(self) -> int:
        return self.flops_of.total()

    def times_computed(self, value: Operation) -> float:
        return self.points[value] / value.points


def recompute(flops: int, needed_flops: int) -> float:
    return flops / needed_flops if needed_flops else 1.0


_counted: weakref.WeakKeyDictionary[Plan, Work] = weakref.WeakKeyDictionary()


def count_work(plan: Plan) -> Work:
    """It is counted once, though the warning, the disk cache and the report all ask."""
    if plan not in _counted:
        _counted[plan] = _count(plan)
    return _counted[plan]


def _count(plan: Plan) -> Work:
    work = Work(graph_flops(plan.source), Counter(), Counter(), Counter())
    rates: dict[Operation, tuple[float, int]] = {}
    sums: dict[tuple[Path, tuple[Span, ...]], int] = {}
    for phase in plan.phases:
        parallel = tuple(phase.parallel_loops)
        for step, path in placed_steps(phase.body):
            if not isinstance(step, Compute | Multiply):
                continue
            tasks_below = math.prod(trips(loop, {}) for loop in parallel[common_depth(parallel, path) :])
            points = _points(step.region, path, sums) * min(phase.threads, tasks_below)
            if binning := nodes.bins(step.value):
                points //= step.value.shape[binning.axis]
            if moved := transfer(step.value):
                passes = points / step.value.size * moved.medium.passes(step.value.shape, step.extents)
                work.file_bytes[step.value] += round(passes * moved.medium.pass_bytes)
            if step.value not in rates:
                rates[step.value] = _rates(step.value, step.woven if isinstance(step, Compute) else None)
            each, once = rates[step.value]
            if isinstance(step, Compute) and step.twins:
                each = _rates(together(*step.twins))[0] - _rates(step.twins.host)[0]
            if isinstance(step, Multiply):
                block = blocking(plan.target, step.value.dtypes[0])
                points = round(points * computed_share(step.value, step.axes, step.region, step.extents, block))
            held = step.results[0].value
            value = held.of if isinstance(held, Partials) else held
            work.flops_of[value] += round(each * points) + once
            work.points[value] += points if value is step.value else 0
    return work


def graph_flops(graph: Graph) -> int:
    return sum(map(operation_flops, nodes.operations(graph)))


def operation_flops(operation: Operation) -> int:
    each, once = _rates(operation)
    return round(each * operation.points) + once


def _rates(operation: Operation, woven: int | None = None) -> tuple[float, int]:
    """The flops at each point of the iteration space, and those that depend on no axis."""
    if isinstance(operation, Contract):
        return 2, 0
    if isinstance(operation, Opaque):
        return 0, 0
    varying: set[ir.Node] = set()
    each: float = len(operation.folds) if isinstance(operation, Reduce) and operation.reduced else 0
    each += isinstance(operation, Scan)
    elements = formulas(operation, woven)
    once, needed = 0, shares(elements)
    for node in nodes.formula(elements):
        if isinstance(node, Read | Iota):
            if any(index.terms for index in (node.index if isinstance(node, Read) else (node.index,))):
                varying.add(node)
        elif isinstance(node, Apply):
            # Finding the piece that a point lies in is addressing, not arithmetic.
            counts = node.op != "cast" and not conditions.as_within(node.args[0] if node.op == "where" else node)
            if varying.isdisjoint(node.args):
                once += counts
            else:
                varying.add(node)
                each += counts * needed.get(node, 1)
    return each if woven is None else each / operation.shape[woven], once


def _points(region: Region, path: Path, sums: dict[tuple[Path, tuple[Span, ...]], int]) -> int:
    """The sum of a region's volume over all iterations. It is a product over groups of loops that are independent."""
    total = math.prod(span.last.offset - span.first.offset + 1 for span in region if not depths(span))
    for group in _groups(region, path):
        spans = tuple(span for span in region if depths(span) & group)
        if (key := (tuple(path[depth] for depth in sorted(group)), spans)) not in sums:
            sums[key] = _sum_of_volumes(spans, path, sorted(group))
        total *= sums[key]
    return total


def _groups(region: Region, path: Path) -> list[frozenset[int]]:
    groups: list[frozenset[int]] = []
    for tie in (*(depths(loop.span) | {depth} for depth, loop in enumerate(path)), *filter(None, map(depths, region))):
        groups = [*(g for g in groups if not g & tie), tie.union(*(g for g in groups if g & tie))]
    return groups


def _sum_of_volumes(spans: Sequence[Span], path: Path, group: list[int]) -> int:
    """Over a loop's full tiles the volume inside is a polynomial in the trip number, one for each residue of it."""
    all_spans = [*spans, *(path[depth].span for depth in group)]
    moving = sum(_length_moves(span) for span in all_spans)
    divisors = math.prod(set(_divisors(all_spans)))
    most = int(_MOST_RESIDUES ** (1 / len(group)))
    clamped = any(type(atom) is ix.Clamp for span in all_spans for atom in ix.atoms([span.first, span.last]))

    def total(level: int, variables: Variables) -> int:
        if level == len(group):
            return math.prod(last - first + 1 for first, last in (ends(span, variables) for span in spans))
        loop = path[group[level]]

        def inside(trip: int) -> int:
            return total(level + 1, enter(loop, group[level], trip, variables))

        first, last = ends(loop.span, variables)
        count, period = trips(loop, variables), min(divisors // math.gcd(divisors, loop.size), most)
        if clamped:
            sample = range(count) if count <= most else [(2 * n + 1) * count // (2 * most) for n in range(most)]
            return sum(map(inside, sample)) * count // max(len(sample), 1)
        # A loop that starts after this one's tile is empty in the last iteration, which is then unlike the others.
        regular = max(count - 1, 0) if moving or (last - first + 1) % loop.size else count
        degree = moving and len(group) - level - 1
        whole = sum(_polynomial_sum(inside, range(r, regular, period), degree) for r in range(min(period, regular)))
        return whole + sum(map(inside, range(regular, count)))

    return total(0, {})


def _length_moves(span: Span) -> bool:
    """Whether its length depends on where the tiles lie, other than through a division."""
    return any(
        sum(span.last.coefficient(n) - span.first.coefficient(n) for n in (2 * depth, 2 * depth + 1))
        for depth in depths(span)
    )


def _divisors(spans: Sequence[Span]) -> Iterator[int]:
    divided = [index for span in spans for index in (span.first, span.last) if not index.is_affine]
    return (node.divisor for node in ir.walk(divided) if isinstance(node, ix.Quotient | ix.Remainder))


def _polynomial_sum(polynomial: Callable[[int], int], over: range, degree: int) -> int:
    """Newton's forward differences give the sum from the first `degree + 1` values."""
    differences, total = list(map(polynomial, over[: degree + 1])), 0
    for order in range(len(differences)):
        total += differences[0] * math.comb(len(over), order + 1)
        differences = [b - a for a, b in itertools.pairwise(differences)]
    return total
