"""A plan as a graph of tasks, with the bytes that move between them and the memory that they take of a worker.

Each task makes one piece of one value. A piece that several shards read is one task, so it reaches a worker once.
Partial results merge as a tree whose shape follows from the plan, whichever worker made them and whenever.
"""

from __future__ import annotations

import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilewise.schedule.cluster import subplans
from tilewise.schedule.cluster.grid import ClusterTarget
from tilewise.schedule.cluster.stages import Box, Stage, Stored, Use, boxes, stages_of, volume
from tilewise.schedule.cluster.subplans import Shard
from tilewise.schedule.plan import Plan, Space

_MERGED_AT_ONCE = 4

_MOST_OVER_EVEN = 2
"""The memory of a worker is reckoned as if it ran this many times its share of each kind of task."""


class Kind(enum.Enum):
    SEND = enum.auto()
    """A box of an argument, from the caller."""
    GATHER = enum.auto()
    """A box that is put together from the pieces that it cuts."""
    RUN = enum.auto()
    """A shard. If it makes pieces of several values, it has no `stored`, and a task picks out each."""
    PICK = enum.auto()
    MERGE = enum.auto()


@dataclass(eq=False)
class Task:
    kind: Kind
    stored: Stored | None
    box: Box
    needs: Sequence[Task] = ()
    shard: Shard | None = None
    loads: dict[int, list[Box]] = field(default_factory=dict)
    """What a shard reads of the argument at each position that is in a file."""
    is_partial: bool = False


class Distribution:
    """`tasks` has those of each of the `stages`, each after those that it needs. Stages run one by one."""

    def __init__(self, plan: Plan) -> None:
        assert isinstance(plan.target, ClusterTarget)
        self.plan, self.target, self.stages = plan, plan.target, stages_of(plan)
        self.tasks: list[list[Task]] = []
        self.pieces: dict[Stored, list[Task]] = {}
        """The disjoint pieces of each value that is kept."""
        self._copies: dict[Stored, dict[Box, Task]] = defaultdict(dict)
        self._readers: Counter[Task] = Counter()
        self._everywhere: dict[Stored, list[Task]] = defaultdict(list)
        for number, stage in enumerate(self.stages):
            self.tasks.append([])
            self._add_stage(number, stage)
        made = ((buffer, stored) for stored in self.pieces for buffer in stored.buffers)
        self.results = {b.position: (stored, b.part) for b, stored in made if b.space is Space.RESULT}
        """The value and the part that each result is."""

    @property
    def task_count(self) -> int:
        return sum(map(len, self.tasks))

    @property
    def shard_count(self) -> int:
        return sum(task.kind is Kind.RUN for tasks in self.tasks for task in tasks)

    @functools.cached_property
    def moved_bytes(self) -> int:
        """At most: arguments from the caller, each piece to as many workers as might read it, and the results back."""
        moved = sum(stored.value.size * stored.buffers[part].itemsize for stored, part in self.results.values())
        for task in (task for tasks in self.tasks for task in tasks if task.stored is not None):
            others = min(self._readers[task], self.target.workers - 1)
            moved += (others + (task.kind is Kind.SEND)) * task.stored.nbytes(task.box)  # type: ignore[union-attr]
        return moved

    @functools.cached_property
    def peak_bytes(self) -> int:
        """Of one worker: the scratch of a shard on each thread, and the pieces of intermediates that it holds."""
        last = {_family(each): n for n, tasks in enumerate(self.tasks) for t in tasks for each in (t, *t.needs)}
        existing: Counter[object] = Counter()
        touched: Counter[object] = Counter()
        peak = 0
        for number, (stage, tasks) in enumerate(zip(self.stages, self.tasks, strict=True)):
            for task in tasks:
                existing[_family(task)] += _scratch_bytes(task)
            for kind, count in Counter(task.kind for task in tasks).items():
                most: Counter[object] = Counter()
                for task in (task for task in tasks if task.kind is kind):
                    most |= sum((Counter({_family(t): _scratch_bytes(t)}) for t in (task, *task.needs)), Counter())
                share = min(count, _MOST_OVER_EVEN * -(-count // self.target.workers))
                touched.update({family: share * nbytes for family, nbytes in most.items()})
            held = sum(min(nbytes, touched[family]) for family, nbytes in existing.items() if last[family] >= number)
            running = min(self.target.threads, sum(task.kind is Kind.RUN for task in tasks))
            peak = max(peak, held + running * subplans.scratch_bytes(stage))
        return peak

    @functools.cached_property
    def argument_bytes(self) -> int:
        """The most that one shard is given of the arguments."""
        given = ([t for t in task.needs if t.kind is Kind.SEND] for tasks in self.tasks for task in tasks)
        return max((sum(t.stored.nbytes(t.box) for t in each if t.stored) for each in given), default=0)

    def _add(self, task: Task) -> Task:
        self.tasks[-1].append(task)
        for need in task.needs:
            self._readers[need] += 1
            if self._readers[need] == self.target.workers and need.stored is not None:
                self._everywhere[need.stored].append(need)
        return task

    def _add_stage(self, number: int, stage: Stage) -> None:
        made: dict[Stored, dict[Box, list[Task]]] = {stored: defaultdict(list) for stored in stage.kept}
        for ranges in stage.shards():
            body = stage.body(ranges)
            needs = [self._piece(*each) for each in _joined(body.reads, boxes(body.reads, ranges))]
            places = {task: place for place, task in enumerate(dict.fromkeys(needs))}
            hulls: dict[Stored, Box] = {}
            for (stored, _), box in zip(body.writes, boxes(body.writes, ranges), strict=True):
                hulls[stored] = _hull(hulls.get(stored, box), box)
            outs = tuple(hulls[stored] for stored in stage.kept)
            shard = Shard(
                number, ranges, tuple(task.box for task in places), tuple(map(places.__getitem__, needs)), outs
            )
            only, whole = (stage.kept[0], outs[0]) if len(outs) == 1 else (None, ())
            run = self._add(Task(Kind.RUN, only, whole, list(places), shard))
            for (stored, _), box in zip(body.loads, boxes(body.loads, ranges), strict=True):
                run.loads.setdefault(stored.buffers[0].position, []).append(box)
            for stored, box in zip(stage.kept, outs, strict=True):
                made[stored][box].append(run if run.stored else self._add(Task(Kind.PICK, stored, box, [run])))
        for stored, found in made.items():
            self.pieces[stored] = [*map(self._merged, found.values())]
            self._copies[stored] = {task.box: task for task in self.pieces[stored]}

    def _merged(self, tasks: list[Task]) -> Task:
        while len(tasks) > 1:
            for task in tasks:
                task.is_partial = True
            groups = (tasks[start : start + _MERGED_AT_ONCE] for start in range(0, len(tasks), _MERGED_AT_ONCE))
            tasks = [self._add(Task(Kind.MERGE, g[0].stored, g[0].box, g)) if g[1:] else g[0] for g in groups]
        return tasks[0]

    def _piece(self, stored: Stored, box: Box) -> Task:
        """A task whose piece covers a box."""
        copies = self._copies[stored]
        if box not in copies:
            cut = [task for task in self.pieces.get(stored, ()) if overlap(task.box, box)]
            # A larger piece will do if the workers have it anyway.
            covering = cut if len(cut) == 1 else [t for t in self._everywhere[stored] if _hull(t.box, box) == t.box]
            kind = Kind.SEND if stored.is_argument else Kind.GATHER
            copies[box] = covering[0] if covering else self._add(Task(kind, stored, box, cut))
        return copies[box]


def overlap(one: Box, other: Box) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True))


def _hull(one: Box, other: Box) -> Box:
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def _joined(uses: Sequence[Use], found: Sequence[Box]) -> Iterable[tuple[Stored, Box]]:
    """For each read, the box to fetch. Those of one value that overlap are fetched together if that is no more."""
    wanted = [(use.stored, box) for use, box in zip(uses, found, strict=True)]
    groups: dict[Stored, list[Box]] = defaultdict(list)
    places = {}
    for stored, box in sorted(dict.fromkeys(wanted), key=lambda each: -volume(each[1])):
        group = groups[stored]
        near = (n for n, other in enumerate(group) if overlap(other, box))
        fits = (n for n in near if volume(_hull(group[n], box)) <= volume(group[n]) + volume(box))
        place = places[stored, box] = next(fits, len(group))
        group[place : place + 1] = [_hull(group[place], box) if place < len(group) else box]
    return [(stored, groups[stored][places[stored, box]]) for stored, box in wanted]


def _family(task: Task) -> object:
    """The pieces that are given up together."""
    return task.stored, task.kind is Kind.GATHER, task.is_partial


def _scratch_bytes(task: Task) -> int:
    if task.stored is None or task.stored.is_argument:
        return 0
    is_copy = task.is_partial or task.kind is Kind.GATHER
    return task.stored.nbytes(task.box) if is_copy else task.stored.scratch_bytes(task.box)
