"""Store or recompute: choose the values that are held whole, and group them into nests.

Everything that fits in a given capacity starts out stored. Then, from the results back, a value is dissolved into
its readers' nests wherever that is faster, and nests that repeat each other's work are joined where one pass serves.
"""

import graphlib
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Input, Operation, Value
from tilewise.schedule.arena import aligned
from tilewise.schedule.cost import FRESH_CYCLES_PER_BYTE, CostModel
from tilewise.schedule.legality import TilePolicy, analyze_legality
from tilewise.schedule.nest import Nest
from tilewise.schedule.order import build_ordered_schedule
from tilewise.schedule.tiles import TileSearch

_LARGEST_VOLUNTARY_NEST = 24
_WORTHWHILE_GAIN = 0.01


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
                aligned(step.size * np.dtype(dtype).itemsize)
                for part, dtype in enumerate(step.dtypes)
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
        self._searches: dict[Nest, TileSearch] = {}
        self._nests: dict[tuple[tuple[Operation, ...], ...], Nest | None] = {}

    def search(self, nest: Nest) -> TileSearch:
        if nest not in self._searches:
            self._searches[nest] = TileSearch(nest, self.model, self.threads)
        return self._searches[nest]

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

    def needs(self, nest: Nest) -> list[Operation]:
        """The stored values that a nest reads from others."""
        members = {*nest.roots, *nest.absorbed}
        found = (operand for member in nest.absorbed + nest.roots for operand in self.operands[member])
        return list(dict.fromkeys(operand for operand in found if operand not in members))

    def _shared_axes(
        self, roots: tuple[Operation, ...], absorbed: tuple[Operation, ...]
    ) -> tuple[tuple[int, ...], ...]:
        """The axes on which all the roots run in one pass. Those that more work depends on go further out."""
        last = roots[-1]
        own = [*self.model.layouts.memory_order(last), *range(len(last.shape), len(last.extents))]
        own = [axis for axis in own if last.extents[axis] > 1]
        if len(roots) == 1 and not absorbed:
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
                tied = all(p >= 0 and r.extents[p] == last.extents[axis] for r, p in zip(roots, positions, strict=True))
                distinct = all(p != q for other in axes for p, q in zip(positions, other, strict=True))
                pass_of = build_ordered_schedule(legality).pass_of
                complete = all(legality[root].home_floor for root in roots if root in read_inside)
                if not (tied and distinct and complete and len({pass_of[root] for root in roots}) == 1):
                    continue
            axes[positions] = sum(math.prod(v.extents) for v in absorbed if legality[v].build_site)
        return tuple(sorted(axes, key=lambda positions: -axes[positions]))

    def _is_large(self, value: Value) -> bool:
        return isinstance(value, Input) and value.size * value.element_bytes > self.model.target.l2_bytes


class Partition(NamedTuple):
    """Nests in order of execution, with the bytes of stored values that are live during each."""

    nests: list[Nest]
    live_bytes: list[int]

    @property
    def stored(self) -> set[Operation]:
        return {root for nest in self.nests for root in nest.roots}


def partition_of(forest: Forest, nests: Sequence[Nest]) -> Partition:
    first = {root: position for position, nest in enumerate(nests) for root in nest.roots}
    last = first | {value: position for position, nest in enumerate(nests) for value in forest.needs(nest)}
    changes = [0] * (len(nests) + 1)
    for value, position in first.items():
        changes[position] += forest.stored_bytes[value]
        changes[last[value] + 1] -= forest.stored_bytes[value]
    live, total = [], 0
    for change in changes[:-1]:
        total += change
        live.append(total)
    return Partition(list(nests), live)


def _separate_nests(forest: Forest, stored: Collection[Operation]) -> list[Nest]:
    return [nest for step in forest.steps if step in stored and (nest := forest.nest([step], stored))]


def store_what_fits(forest: Forest, capacity_bytes: int) -> Partition:
    """Keep as much stored as stays within the capacity. Large values that cost least to do without go first."""
    sizes = forest.stored_bytes
    stored = {step for step in forest.steps if step in forest.results or sizes[step] <= capacity_bytes}
    while True:
        partition = partition_of(forest, _separate_nests(forest, stored))
        if max(partition.live_bytes, default=0) <= capacity_bytes or stored == forest.results:
            return partition
        last = {value: position for position, nest in enumerate(partition.nests) for value in forest.needs(nest)}
        needs = {nest.roots[0]: forest.needs(nest) for nest in partition.nests}
        points = {n.roots[0]: sum(math.prod(step.extents) for step in n.roots + n.absorbed) for n in partition.nests}

        def work(value: Operation) -> int:
            return points[value] + sum(points[operand] for operand in needs[value] if operand not in stored)

        live: list[Operation] = []
        count = len(stored)
        for position, root in enumerate(needs):
            live = [value for value in (*live, root) if value not in forest.results and last[value] >= position]
            while sum(sizes[value] for value in live) > capacity_bytes:
                least_bytes = max(sizes[value] for value in live) / 4
                large = (value for value in live if sizes[value] >= least_bytes)
                victim = min(large, key=lambda value: work(value) * (forest.repeats[value] - 0.99) / sizes[value])
                points[victim] = work(victim)
                stored.remove(victim)
                live.remove(victim)
        if len(stored) == count:
            return partition


def dissolve(forest: Forest, partition: Partition, budget_bytes: int) -> Partition:
    """Stop storing values whose readers are faster computing them tile by tile."""
    state = _Dissolver(forest, partition, budget_bytes)
    tried: set[tuple[Operation, ...]] = set()
    for step in reversed(forest.steps):
        # An unstored value that several nests compute is shared only once all that lies between them has gone.
        if step not in state.nests and (group := state.between(step)) and group not in tried:
            tried.add(group)
            state.attempt(group)
    for step in reversed(forest.steps):
        if step in state.nests and step not in forest.results and _might_gain(forest, state.around([step])):
            state.attempt([step])
    return partition_of(forest, list(state.nests.values()))


class _Dissolver:
    """A partition whose nests each have one root, kept up to date as values dissolve."""

    def __init__(self, forest: Forest, partition: Partition, budget_bytes: int) -> None:
        self.forest, self.budget_bytes = forest, budget_bytes
        self.nests = {nest.roots[0]: nest for nest in partition.nests}
        self.position = {root: number for number, root in enumerate(self.nests)}
        self.live = np.array(partition.live_bytes, dtype=float)
        self.ceiling = max(partition.live_bytes, default=0)
        self.readers: dict[Operation, set[Operation]] = {root: set() for root in self.nests}
        self.computed_in: dict[Operation, list[Operation]] = {}
        for root, nest in self.nests.items():
            for value in forest.needs(nest):
                self.readers[value].add(root)
            for value in nest.absorbed:
                self.computed_in.setdefault(value, []).append(root)

    def between(self, value: Operation) -> tuple[Operation, ...]:
        """The stored values from the nests that compute `value` up to the one that they all flow into."""
        frontier = {root for root in self.computed_in.get(value, ()) if root in self.nests}
        group: list[Operation] = []
        while len(frontier) > 1 and len(group) <= _LARGEST_VOLUNTARY_NEST:
            frontier.remove(earliest := min(frontier, key=self.position.__getitem__))
            if earliest not in self.forest.results:
                group.append(earliest)
                frontier |= self.readers[earliest]
        return tuple(group) if len(frontier) <= 1 else ()

    def around(self, group: Sequence[Operation]) -> list[Nest]:
        """The nests of some values, and then those of their other readers."""
        readers = set().union(*(self.readers[value] for value in group)).difference(group)
        return [self.nests[root] for root in (*group, *sorted(readers, key=self.position.__getitem__))]

    def attempt(self, group: Sequence[Operation]) -> None:
        forest, before = self.forest, self.around(group)
        stored = self.nests.keys() - group
        after = {old.roots[0]: nest for old in before[len(group) :] if (nest := forest.nest(old.roots, stored))}
        changed = {*group, *after}
        readers = {value: self.readers[value] - changed for nest in before for value in forest.needs(nest)}
        for root, nest in after.items():
            for value in forest.needs(nest):
                readers[value].add(root)
        live = self.live.copy()
        for value, new in readers.items():
            for group_of_readers, sign in ((self.readers[value], -1), (new, 1)):
                end = max((self.position[reader] + 1 for reader in group_of_readers), default=0)
                live[self.position[value] : end] += sign * forest.stored_bytes[value]
        fresh_cycles = FRESH_CYCLES_PER_BYTE * sum(forest.stored_bytes[value] for value in group) / forest.threads
        if (
            live.max() <= self.ceiling
            and self.cycles(after.values(), live) < self.cycles(before, self.live) + fresh_cycles
        ):
            self.live = live
            self.readers |= readers
            self.nests |= after
            for value in group:
                del self.nests[value]

    def cycles(self, nests: Iterable[Nest], live: NDArray[np.float64]) -> float:
        return _total_cycles(self.forest, {n: self.budget_bytes - int(live[self.position[n.roots[0]]]) for n in nests})


def _might_gain(forest: Forest, nests: list[Nest]) -> bool:
    """A quick bound on dissolving the root of the first nest into the others, which read it."""
    own, *readers = nests
    (value,), model = own.roots, forest.model
    shared = set(own.absorbed).intersection(member for reader in readers for member in reader.absorbed)
    if shared:
        return True
    if any(len(own.absorbed) + len(reader.absorbed) >= _LARGEST_VOLUNTARY_NEST for reader in readers):
        return False
    nbytes = forest.stored_bytes[value]
    if nbytes < model.target.l2_bytes / 2:
        return False
    traffic = nbytes * (FRESH_CYCLES_PER_BYTE + len(nests) * model.caches.byte_cycles(2 * nbytes))
    serial = [forest.search(nest).untiled.cycles for nest in nests]
    repeated = (len(readers) - 1) * serial[0] * (1 if isinstance(value, Contract) else 0.3)
    return traffic - repeated > _WORTHWHILE_GAIN * sum(serial)


def join(forest: Forest, partition: Partition, budget_bytes: int) -> Partition:
    """Give one pass to nests that compute, or read, the same large value."""
    seen: dict[Value, Operation] = {}
    owner = {root: nest for nest in partition.nests for root in nest.roots}
    stored = partition.stored
    for nest in partition.nests:
        (root,) = nest.roots
        sources = [source for member in nest.absorbed + nest.roots for source in forest.sources[member]]
        large = [
            v for v in dict.fromkeys([*sources, root]) if v.size * v.element_bytes > 4 * forest.model.target.l2_bytes
        ]
        for other in dict.fromkeys(owner[seen[value]] for value in large if value in seen):
            pair = [other, owner[root]]
            if (
                _repeats_little(forest, pair)
                or (joined := forest.nest(other.roots + owner[root].roots, stored)) is None
            ):
                continue
            order = _in_order(forest, [joined if n is other else n for n in partition.nests if n is not pair[1]])
            if order is None:
                continue
            trial = partition_of(forest, order)
            if max(trial.live_bytes) <= max(partition.live_bytes) + budget_bytes // 16 and _cycles(
                forest, trial, [joined], budget_bytes
            ) < (1 - _WORTHWHILE_GAIN) * _cycles(forest, partition, pair, budget_bytes):
                partition = trial
                owner |= dict.fromkeys(joined.roots, joined)
                break
        seen |= dict.fromkeys(large, root)
    return partition


def _repeats_little(forest: Forest, pair: list[Nest]) -> bool:
    """Contractions gain too little from reading an operand together to be worth a search."""
    members = [member for nest in pair for member in nest.absorbed + nest.roots]
    if len(members) > _LARGEST_VOLUNTARY_NEST:
        return True
    return len(set(members)) == len(members) and any(isinstance(member, Contract) for member in members)


def _in_order(forest: Forest, nests: list[Nest]) -> list[Nest] | None:
    """The nests with each after those that it reads, and otherwise as they are. None if they wait for each other."""
    owner = {root: nest for nest in nests for root in nest.roots}
    waits = {nest: [owner[value] for value in forest.needs(nest)] for nest in nests}
    rank = {nest: max(map(forest.number.__getitem__, nest.roots)) for nest in nests}
    sorter = graphlib.TopologicalSorter(waits)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    ready: list[Nest] = []
    order = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=rank.__getitem__, reverse=True)
        order.append(ready.pop())
        sorter.done(order[-1])
    return order


def _cycles(forest: Forest, partition: Partition, nests: list[Nest], budget_bytes: int) -> float:
    live = dict(zip(partition.nests, partition.live_bytes, strict=True))
    return _total_cycles(forest, {nest: budget_bytes - live[nest] for nest in nests})


def _total_cycles(forest: Forest, allowances: dict[Nest, int]) -> float:
    choices = (forest.search(nest).best(allowance_bytes) for nest, allowance_bytes in allowances.items())
    return sum(np.inf if choice is None else choice.cycles for choice in choices)
