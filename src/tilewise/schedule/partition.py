"""Store or recompute: choose the values that are held whole, and group them into nests.

Everything that fits in a given capacity starts out stored. Then, from the results back, a value is dissolved into
its readers' nests wherever that is faster, and nests that repeat each other's work are joined where one pass serves.
"""

import graphlib
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tilewise.graph.nodes import Contract, Operation, Value
from tilewise.graph.symmetry import mirror
from tilewise.schedule.cost import FRESH_CYCLES_PER_BYTE
from tilewise.schedule.forest import Forest, Partition, partition_of
from tilewise.schedule.nest import Nest

_LARGEST_VOLUNTARY_NEST = 24
_MOST_BETWEEN = 4
_WORTHWHILE_GAIN = 0.01
_THIN_SHARE = 0.1


def store_what_fits(forest: Forest, capacity_bytes: int) -> Partition:
    """Keep as much stored as stays within the capacity."""
    stored = {step for step in forest.steps if step in forest.results or forest.stored_bytes[step] <= capacity_bytes}
    while True:
        partition = partition_of(forest, forest.separate_nests(stored))
        # What a victim read now lives longer, so there may be more to evict.
        if max(partition.live_bytes, default=0) <= capacity_bytes or not (
            victims := _victims(forest, partition, capacity_bytes)
        ):
            return partition
        stored -= victims


def _victims(forest: Forest, partition: Partition, capacity_bytes: int) -> set[Operation]:
    """Wherever too much is live, the large values that cost least to do without."""
    sizes = forest.stored_bytes
    needs = {nest.roots[0]: forest.needs(nest) for nest in partition.nests}
    last = {value: position for position, operands in enumerate(needs.values()) for value in operands}
    points = {n.roots[0]: sum(step.points for step in n.roots + n.absorbed) for n in partition.nests}
    victims: set[Operation] = set()

    def work(value: Operation) -> int:
        return points[value] + sum(points[operand] for operand in needs[value] if operand in victims)

    live: list[Operation] = []
    for position, root in enumerate(needs):
        live = [value for value in (*live, root) if value not in forest.results and last[value] >= position]
        while sum(sizes[value] for value in live) > capacity_bytes:
            least_bytes = max(sizes[value] for value in live) / 4
            large = (value for value in live if sizes[value] >= least_bytes)
            victim = min(large, key=lambda value: work(value) * (forest.repeats[value] - 0.99) / sizes[value])
            points[victim] = work(victim)
            victims.add(victim)
            live.remove(victim)
    return victims


def dissolve(forest: Forest, partition: Partition, budget_bytes: int) -> Partition:
    """Stop storing values whose readers are faster computing them tile by tile."""
    state = _Dissolver(forest, partition, budget_bytes)
    tried: set[tuple[Operation, ...]] = set()
    for step in reversed(forest.steps):
        # An unstored value that several nests compute is shared only once all that lies between them has gone.
        if step not in state.nests and (group := state.between(step)) and group not in tried:
            tried.add(group)
            nests = state.around(group)
            if (
                forest.matters(nests[0])
                and len({v for nest in nests for v in nest.absorbed}) <= _LARGEST_VOLUNTARY_NEST
            ):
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
    # Twins of two values gain only once they are joined, as roots.
    if not forest.matters(own) or ((twins := model.layouts.twins.get(value)) and twins.host is not twins.guest):
        return False
    shared = set(own.absorbed).intersection(member for reader in readers for member in reader.absorbed)
    if shared or mirror(value):
        return True
    if any(len(own.absorbed) + len(reader.absorbed) >= _LARGEST_VOLUNTARY_NEST for reader in readers):
        return False
    nbytes = forest.stored_bytes[value]
    if nbytes < model.target.l2_bytes / 2:
        return False
    traffic = nbytes * (FRESH_CYCLES_PER_BYTE + len(nests) * model.caches.byte_cycles(2 * nbytes))
    serial = [forest.untiled_cycles(nest) for nest in nests]
    repeated = (len(readers) - 1) * serial[0] * (1 if isinstance(value, Contract) else 0.3)
    return traffic - repeated > _WORTHWHILE_GAIN / 2 * sum(serial)


def join(forest: Forest, partition: Partition, budget_bytes: int) -> Partition:
    """Give one pass to nests that compute, or read, the same large value."""
    partition = _join_crowds(forest, _join_twins(forest, partition, budget_bytes), budget_bytes)
    seen: dict[Value, Operation] = {}
    owner = {root: nest for nest in partition.nests for root in nest.roots}
    for nest in partition.nests:
        if not forest.matters(nest):
            continue
        root = nest.roots[-1]
        sources = [source for member in nest.absorbed + nest.roots for source in forest.sources[member]]
        large = [v for v in dict.fromkeys([*sources, root]) if v.size * v.element_bytes > forest.model.distant_bytes]
        for other in dict.fromkeys(owner[seen[value]] for value in large if value in seen):
            pair = [other, owner[root]]
            if not _repeats_little(forest, pair) and (trial := _joined(forest, partition, pair, budget_bytes)):
                partition = trial
                owner = {root: nest for nest in partition.nests for root in nest.roots}
                break
        seen |= dict.fromkeys(large, root)
    return partition


def _join_twins(forest: Forest, partition: Partition, budget_bytes: int) -> Partition:
    for twins in dict.fromkeys(forest.model.layouts.twins.values()):
        nests = [nest for nest in partition.nests if nest.roots in ((twins.host,), (twins.guest,))]
        if len(nests) == 2:
            partition = _joined(forest, partition, nests, budget_bytes) or partition
    return partition


def _join_crowds(forest: Forest, partition: Partition, budget_bytes: int) -> Partition:
    """Try one pass for many nests that spend most of their work on one value, as the gradients of a function do.

    Pair by pair that would take a search for each.
    """
    crowds: dict[Operation, list[Nest]] = {}
    for nest in partition.nests:
        heaviest = max(nest.absorbed, key=lambda value: value.points, default=None)
        if heaviest is not None and heaviest.points >= max(root.points for root in nest.roots):
            crowds.setdefault(heaviest, []).append(nest)
    for crowd in crowds.values():
        members = {member for nest in crowd for member in nest.absorbed + nest.roots}
        worthwhile = len(crowd) > 2 and len(members) <= _LARGEST_VOLUNTARY_NEST and forest.is_among_largest(crowd[0])
        if worthwhile and not _between(forest, partition, crowd):
            partition = _joined(forest, partition, crowd, budget_bytes) or partition
    return partition


def _joined(forest: Forest, partition: Partition, nests: list[Nest], budget_bytes: int) -> Partition | None:
    """The partition with one nest in the place of these and those between them, if that is possible and faster."""
    between = _between(forest, partition, nests)
    if len(between) > _MOST_BETWEEN:
        return None
    nests = nests + between
    joined = forest.nest([root for nest in nests for root in nest.roots], partition.stored)
    if joined is None:
        return None
    order = _in_order(
        forest, [joined if nest is nests[0] else nest for nest in partition.nests if nest not in nests[1:]]
    )
    if order is None:
        return None
    trial = partition_of(forest, order)
    if max(trial.live_bytes) > max(partition.live_bytes) + budget_bytes // 16:
        return None
    before = _cycles(forest, partition, nests, budget_bytes)
    return trial if _cycles(forest, trial, [joined], budget_bytes) < (1 - _WORTHWHILE_GAIN) * before else None


def _between(forest: Forest, partition: Partition, nests: list[Nest]) -> list[Nest]:
    """The other nests that wait for one of these, and that one of these waits for."""
    made = {root for nest in nests for root in nest.roots}
    later = []
    for nest in partition.nests:
        if nest not in nests and not made.isdisjoint(forest.needs(nest)):
            made.update(nest.roots)
            later.append(nest)
    needed = {value for nest in nests for value in forest.needs(nest)}
    found = []
    for nest in reversed(later):
        if not needed.isdisjoint(nest.roots):
            needed.update(forest.needs(nest))
            found.append(nest)
    return found


def _repeats_little(forest: Forest, pair: list[Nest]) -> bool:
    """Only thin contractions gain enough from reading an operand together to be worth a search."""
    members = [member for nest in pair for member in nest.absorbed + nest.roots]
    if len(set(members)) > _LARGEST_VOLUNTARY_NEST:
        return True
    if len(set(members)) < len(members) or not any(isinstance(member, Contract) for member in members):
        return False
    one, other = ({s for member in nest.absorbed + nest.roots for s in forest.sources[member]} for nest in pair)
    nbytes = sum(source.size * source.element_bytes for source in one & other)
    return nbytes * forest.model.caches.byte_cycles(2 * nbytes) < _THIN_SHARE * sum(map(forest.untiled_cycles, pair))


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
    return sum(forest.cycles(nest, allowance_bytes) for nest, allowance_bytes in allowances.items())
