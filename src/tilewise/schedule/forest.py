"""The steps of a graph as the search sees them, and their division into nests."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Input, Operation, Value
from tilewise.schedule.arena import aligned
from tilewise.schedule.cost import CostModel
from tilewise.schedule.layout import LoopOrder
from tilewise.schedule.legality import TilePolicy, analyze_legality
from tilewise.schedule.likeness import Likeness, carried_over
from tilewise.schedule.nest import Nest
from tilewise.schedule.order import build_ordered_schedule
from tilewise.schedule.tiles import Choice, TileSearch

_MOST_EFFORT = 20_000
_FEW_ABSORBED = 3
_THOROUGH_STEPS = 100
"""Up to this many unlike steps all get a full search. Beyond it only the largest do, which bounds the time to plan."""


class Forest:
    """The steps of a graph in order, with what the search needs to know of them, and its memory of nests."""

    def __init__(self, model: CostModel, threads: int) -> None:
        self.model, self.threads = model, threads
        self.steps = list(model.reads)
        self.number = {step: number for number, step in enumerate(self.steps)}
        self.sources = {step: list(dict.fromkeys(read.source for read in model.reads[step])) for step in self.steps}
        self.operands = {step: [s for s in self.sources[step] if isinstance(s, Operation)] for step in self.steps}
        results = model.layouts.results
        self.results = {step for step in self.steps if any((step, part) in results for part in range(len(step.dtypes)))}
        self.stored_bytes = {
            step: sum(
                aligned(model.layouts.whole_bytes(step, part))
                for part in range(len(step.dtypes))
                if (step, part) not in results
            )
            for step in self.steps
        }
        self.repeats: dict[Value, float] = dict.fromkeys(self.steps, 0)
        """About how often each value would be computed if it were not stored."""
        for step, reads in model.reads.items():
            for source in self.operands[step]:
                own = [read for read in reads if read.source is source]
                broadcast = any(len(nodes.used_axes(read)) < len(step.extents) for read in own)
                self.repeats[source] += min(len(own), 2) * (1 + broadcast)
        self.likeness = Likeness(model)
        by_work = sorted(dict.fromkeys(self.likeness.first_step.values()), key=lambda step: step.points, reverse=True)
        self._most_effort = _MOST_EFFORT * (2 if len(by_work) <= _THOROUGH_STEPS else 1)
        largest = set(by_work[: max(_THOROUGH_STEPS**2 // (len(by_work) + 1), _THOROUGH_STEPS // 10)])
        self._largest = {step for step, first in self.likeness.first_step.items() if first in largest}
        least_points = sum(step.points for step in self.steps) // _THOROUGH_STEPS
        self._heavy = {step for step in self.steps if step.points > least_points}
        """Each is so much of the work that its own tiles are worth a search, however long the rest has taken."""
        self._needs: dict[Nest, list[Operation]] = {}
        self._searches: dict[Nest, TileSearch] = {}
        self._nests: dict[tuple[tuple[Operation, ...], ...], Nest | None] = {}

    def search(self, nest: Nest) -> TileSearch:
        if nest not in self._searches:
            is_heavy = len(nest.absorbed) <= _FEW_ABSORBED and not self._heavy.isdisjoint(nest.roots + nest.absorbed)
            self._searches[nest] = TileSearch(nest, self.model, self.threads, is_heavy or self.matters(nest))
        return self._searches[nest]

    def cycles(self, nest: Nest, allowance_bytes: int) -> float:
        """Of the fastest way found to run a nest within the allowance."""
        choice = self.search(self.likeness.first_nest(nest)).best(allowance_bytes)
        return math.inf if choice is None else choice.cycles

    def untiled_cycles(self, nest: Nest) -> float:
        return self.search(self.likeness.first_nest(nest)).untiled.cycles

    def choice(self, nest: Nest, allowance_bytes: int) -> Choice | None:
        """How to run a nest within the allowance."""
        first = self.likeness.first_nest(nest)
        if (found := self.search(first).final(allowance_bytes)) is None or first == nest:
            return found
        own = self.search(nest).evaluate(carried_over(found.tiling, first, nest))
        return own if own and own.nbytes <= allowance_bytes else self.search(nest).final(allowance_bytes)

    def matters(self, nest: Nest) -> bool:
        """Whether a nest is worth more search than it takes to make it fit."""
        return self.model.effort < self._most_effort and self.is_among_largest(nest)

    def is_among_largest(self, nest: Nest) -> bool:
        return not self._largest.isdisjoint(nest.roots + nest.absorbed)

    def nest(self, roots: Iterable[Operation], stored: Collection[Operation]) -> Nest | None:
        """The nest of these roots, or None if they have no loop in common."""
        roots = tuple(sorted(roots, key=self.number.__getitem__))
        found: set[Operation] = set()
        pending = list(roots)
        while pending:
            fresh = [
                operand for operand in self.operands[pending.pop()] if operand not in stored and operand not in found
            ]
            found.update(fresh)
            pending += fresh
        key = (roots, tuple(sorted(found, key=self.number.__getitem__)))
        if key not in self._nests:
            axes = self._shared_axes(*key)
            self._nests[key] = Nest(*key, axes) if axes or len(roots) == 1 else None
        return self._nests[key]

    def separate_nests(self, stored: Collection[Operation]) -> list[Nest]:
        """One nest for each stored value, in order."""
        return [nest for step in self.steps if step in stored and (nest := self.nest([step], stored))]

    def needs(self, nest: Nest) -> list[Operation]:
        """The stored values that a nest reads from others."""
        if nest not in self._needs:
            members = {*nest.roots, *nest.absorbed}
            found = (operand for member in nest.absorbed + nest.roots for operand in self.operands[member])
            self._needs[nest] = list(dict.fromkeys(operand for operand in found if operand not in members))
        return self._needs[nest]

    def _shared_axes(
        self, roots: tuple[Operation, ...], absorbed: tuple[Operation, ...]
    ) -> tuple[tuple[int, ...], ...]:
        """The axes on which all the roots run in one pass. Those that more work depends on go further out."""
        last = roots[-1]
        strategy = self.model.layouts.strategies[last]
        # Columns go outside rows, so that one packing serves many tiles.
        own = (
            strategy.axes
            if isinstance(strategy, LoopOrder)
            else strategy.batch + strategy.columns + strategy.rows + strategy.depth
        )
        if (
            isinstance(last, Contract)
            and last in self.results
            and last.size > 4 * sum(s.size for s in self.sources[last])
        ):
            # Its time goes to fresh pages, each of which is best filled at once and by one thread.
            strides = self.model.layouts.strides(last)
            own = (*sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])), *own[len(strides) :])
        own = tuple(axis for axis in own if last.extents[axis] > 1 and axis not in last.indivisible)
        if (twins := self.model.layouts.twins.get(last)) and roots == twins[:2]:
            one, other = twins.pair
            return tuple(({one: other, other: one}.get(axis, axis), axis) for axis in own)
        if len(roots) == 1 and not 0 < len(absorbed) <= _THOROUGH_STEPS:
            return tuple((axis,) for axis in own)
        cells: list[Value] = [*absorbed, *roots]
        read_inside = {operand for member in absorbed + roots for operand in self.operands[member]}
        ends = [root for root in roots if root not in read_inside]
        if len(roots) > 1:
            cells += dict.fromkeys(
                s for member in absorbed + roots for s in self.sources[member] if s not in cells and self._is_large(s)
            )
        axes: dict[tuple[int, ...], float] = {}
        for axis in own:
            legality = analyze_legality(cells, ends, TilePolicy({"axis": (last, axis)}))
            positions = tuple(legality[root].ties.get("axis", -1) for root in roots)
            if len(roots) > 1:
                tied = all(
                    p >= 0 and r.extents[p] == last.extents[axis] and p not in r.indivisible
                    for r, p in zip(roots, positions, strict=True)
                )
                distinct = all(p != q for other in axes for p, q in zip(positions, other, strict=True))
                pass_of = build_ordered_schedule(legality).pass_of
                complete = all(legality[root].home_floor for root in roots if root in read_inside)
                # Unstored values are computed wherever they are needed, but a root only in its own iteration.
                together = len(ends) == len(roots) or len({pass_of[root] for root in roots}) == 1
                if not (tied and distinct and complete and together):
                    continue
            axes[positions] = sum(v.points for v in absorbed if legality[v].build_site)
        return tuple(sorted(axes, key=lambda positions: -axes[positions]))

    def _is_large(self, value: Value) -> bool:
        return isinstance(value, Input) and value.size * value.element_bytes > self.model.target.l2_bytes


class Partition(NamedTuple):
    """Nests in order of execution, with the bytes of stored values that are live during each. A nest may recur."""

    nests: list[Nest]
    live_bytes: list[int]

    @property
    def stored(self) -> set[Operation]:
        return {root for nest in self.nests for root in nest.roots}


def partition_of(forest: Forest, nests: Sequence[Nest]) -> Partition:
    """A value is live from each run of its nest to the last read before the next."""
    needed: set[Operation] = set()
    live_bytes, total = [], 0
    for nest in reversed(nests):
        fresh = {*nest.roots, *forest.needs(nest)} - needed
        needed |= fresh
        total += sum(forest.stored_bytes[value] for value in fresh)
        live_bytes.append(total)
        needed.difference_update(nest.roots)
        total -= sum(forest.stored_bytes[root] for root in nest.roots)
    return Partition(list(nests), live_bytes[::-1])
