"""Divide a plan for one thread into stages, and each stage into shards that can run anywhere, in any order.

A stage is one phase whose outer loops are cut into ranges of whole tiles, or a run of phases that are too small to
cut. Either takes along the phases that clear its sums and pack its operands. A shard is one range of each such loop.
The boxes that two shards write of a value are disjoint, or else equal and hold partial results.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.files import is_load
from tilewise.graph.index import Index
from tilewise.graph.nodes import Opaque, Value
from tilewise.graph.view import dense_strides
from tilewise.schedule import regions
from tilewise.schedule.cluster.grid import ClusterTarget, Cuttable, cuts, ranges_of
from tilewise.schedule.plan import Buffer, Clear, Loop, Pack, Phase, Plan, Space, Step, Storage
from tilewise.schedule.regions import Region
from tilewise.schedule.validate.iterations import (
    Path,
    common_depth,
    depths,
    evaluate,
    followed_depth,
    placed_steps,
    trips,
)

Box = tuple[range, ...]
Hull = tuple[tuple[Index, Index], ...]
"""The first and last position on each axis, in those of a shard's ranges, which stand in for the loops' tiles."""


@dataclass(eq=False)
class Stored:
    """An argument, or a value that outlives its phase, with a buffer for each part.

    It travels in pieces. A piece has an array in C order for each part, whose axes are the value's in `order`.
    """

    buffers: tuple[Buffer, ...]

    def __post_init__(self) -> None:
        first = self.buffers[0]
        self.value: Value = first.value
        self.order = tuple(sorted(range(len(first.strides)), key=lambda axis: -abs(first.strides[axis])))
        self.box: Box = tuple(range(span.first.offset, span.last.offset + 1) for span in first.region)
        self.is_argument = first.space is Space.ARGUMENT
        self.broadcast = frozenset(axis for axis, stride in enumerate(first.strides) if self.is_argument and not stride)

    def strides(self, box: Box, part: int) -> tuple[int, ...]:
        dense = dense_strides([*map(len, box)], self.order, np.dtype(self.value.dtypes[part]).itemsize)
        return tuple(0 if axis in self.broadcast else stride for axis, stride in enumerate(dense))

    def nbytes(self, box: Box) -> int:
        return volume(box) * self.value.element_bytes

    def scratch_bytes(self, box: Box) -> int:
        """Of the parts that are neither arguments nor results."""
        return volume(box) * sum(buffer.itemsize for buffer in self.buffers if buffer.space is Space.SHARED)


class Use(NamedTuple):
    """What some steps touch of a value, over a whole shard."""

    stored: Stored
    hull: Hull


class Body(NamedTuple):
    """The phases that a shard runs. `numbers` has the place in `reads` of each of a step's operands from outside."""

    phases: tuple[Phase, ...]
    reads: list[Use]
    numbers: dict[tuple[Step, int], int]
    loads: list[Use]
    writes: list[Use]


class Stage:
    """`loops` are the outer loops of the last phase, and `ranges` has the pieces of each. An orbit's are the same."""

    def __init__(self, phases: Sequence[Phase], stored: dict[Storage, Stored], cut: dict[Loop, list[range]]) -> None:
        self.phases, self.stored = tuple(phases), stored
        self.loops, self.ranges = list(cut), list(cut.values())
        steps = [step for phase in phases for step, _ in placed_steps(phase.body)]
        self.made = list(dict.fromkeys(stored[b] for step in steps for b in step.written if b in stored))
        self.given = {stored[b] for step in steps for b in step.operands if b in stored} - {*self.made}
        self.kept = self.made
        """Those that it makes and that are results or are read later."""
        self.orbit = [depth for depth, loop in enumerate(self.loops) if followed_depth(loop.span) is not None]
        if self.orbit:
            self.orbit.insert(0, followed_depth(self.loops[self.orbit[0]].span) or 0)
        opaque = (step.value.spare_bytes(step.extents) for step in steps if isinstance(step.value, Opaque))
        self.spare_bytes = max(opaque, default=0)
        self._bodies: dict[int, Body] = {}

    def shards(self) -> Iterator[Box]:
        """In the order of the loops, which is also the order in which partial results are merged."""
        own = [ranges for depth, ranges in enumerate(self.ranges) if depth not in self.orbit[1:]]
        for outer in itertools.product(*own):
            if not self.orbit:
                yield outer
                continue
            ranges = self.ranges[self.orbit[0]]
            later = ranges[ranges.index(outer[self.orbit[0]]) :]
            yield from (outer + rest for rest in itertools.combinations_with_replacement(later, len(self.orbit) - 1))

    def body(self, shard: Box) -> Body:
        """The steps on fewer than all of an orbit's tiles belong to the shard whose further ranges repeat the last."""
        level = next((rank for rank, depth in enumerate(self.orbit) if shard[depth] == shard[-1]), 0)
        if level not in self._bodies:
            self._bodies[level] = self._describe(self._pruned(level))
        return self._bodies[level]

    def _pruned(self, level: int) -> list[Phase]:
        needed: set[Storage] = set()

        def prune(item: Loop | Step, rank: int) -> Loop | Step | None:
            if isinstance(item, Loop):
                rank += followed_depth(item.span) is not None
                body = [kept for child in reversed(item.body) if (kept := prune(child, rank))]
                return ir.replace(item, body=tuple(reversed(body))) if body else None
            is_root = any(storage in self.stored for storage in item.written)
            if (rank >= level or isinstance(item, Clear)) if is_root else not needed.isdisjoint(item.written):
                needed.update(item.operands)
                return item
            return None

        pruned = [(phase, prune(phase.body, 0)) for phase in reversed(self.phases)]
        return [ir.replace(phase, body=body) for phase, body in reversed(pruned) if body]

    def _describe(self, phases: Sequence[Phase]) -> Body:
        reads: dict[Use, int] = {}
        numbers, loads, writes = {}, dict[Use, None](), dict[Use, None]()
        for step, path in (placed for phase in phases for placed in placed_steps(phase.body)):
            cut = common_depth(path, outer_loops(phases[-1])) if self.loops else 0
            for number, (buffer, read) in enumerate(zip(step.operands, step.reads, strict=False)):
                if (stored := self.stored.get(buffer)) in self.given:
                    use = Use(stored, _hull(regions.needed(read, step.region), path, cut))
                    if is_load(step.value):
                        loads[use] = None
                    else:
                        numbers[step, number] = reads.setdefault(use, len(reads))
            if not isinstance(step, Clear) and (stored := self.stored.get(step.written[0])) in self.kept:
                writes[Use(stored, _hull(step.region[: len(stored.box)], path, cut))] = None
        return Body(tuple(phases), list(reads), numbers, list(loads), list(writes))


def stages_of(plan: Plan) -> list[Stage]:
    assert isinstance(plan.target, ClusterTarget)
    stored = _stored(plan)
    preparing: dict[Storage, Phase] = {}
    groups: list[tuple[list[Phase], dict[Loop, list[range]]]] = []
    for phase in plan.phases:
        if isinstance(phase.body, Clear | Pack):
            preparing |= dict.fromkeys(phase.body.written, phase)
            continue
        touched = (each for step, _ in placed_steps(phase.body) for each in step.operands + step.written)
        before = list(dict.fromkeys(preparing[each] for each in touched if each in preparing))
        preparing = {
            storage: each for storage, each in preparing.items() if storage not in stored or each not in before
        }
        cut = _cut(phase, stored, plan.target)
        if cut or not groups or groups[-1][1]:
            groups.append(([], cut))
        groups[-1][0].extend(each for each in (*before, phase) if each not in groups[-1][0])
    stages = [Stage(phases, stored, cut) for phases, cut in groups]
    wanted = {each for buffer, each in stored.items() if buffer.space is Space.RESULT}
    for stage in reversed(stages):
        stage.kept = [each for each in stage.made if each in wanted]
        wanted |= stage.given
    return stages


def boxes(uses: Sequence[Use], shard: Box) -> list[Box]:
    """What each use comes to in a shard."""
    variables = dict(enumerate(end for positions in shard for end in (positions[0], positions[-1])))
    known: dict[tuple[Index, Index], range] = {}

    def along(ends: tuple[Index, Index], limits: range) -> range:
        if (found := known.get(ends)) is None:
            found = known[ends] = range(evaluate(ends[0], variables), evaluate(ends[1], variables) + 1)
        return range(max(found.start, limits.start), min(found.stop, limits.stop))

    found = [tuple(map(along, hull, stored.box)) for stored, hull in uses]
    return [
        tuple(range(1) if axis in stored.broadcast else r for axis, r in enumerate(box)) if stored.broadcast else box
        for (stored, _), box in zip(uses, found, strict=True)
    ]


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def _stored(plan: Plan) -> dict[Storage, Stored]:
    found: dict[Storage, Stored] = {}
    for step in (step for phase in plan.phases for step, _ in placed_steps(phase.body)):
        for storages in (step.written, *((each,) for each in step.operands)):
            whole = tuple(each for each in storages if isinstance(each, Buffer) and each.space is not Space.THREAD)
            if whole and whole[0] not in found:
                found |= dict.fromkeys(whole, Stored(whole))
    return found


def _cut(phase: Phase, stored: dict[Storage, Stored], target: ClusterTarget) -> dict[Loop, list[range]]:
    """The ranges of the loops around the step that ends a phase, or nothing if it is one shard."""
    steps = list(placed_steps(phase.body))
    loops = outer_loops(phase)
    followers = [loop for loop in loops if followed_depth(loop.span) is not None]
    leader = followed_depth(followers[0].span) if followers else None
    roots = (step for step, _ in steps if step.written[0] in stored)
    kept = {depth for step in roots for span in step.region[: len(step.value.shape)] for depth in depths(span)}
    own = loops[: len(loops) - len(followers)]
    cuttable = [Cuttable(trips(loop, {})) for loop in own]
    if leader is not None:
        # What a shard of an orbit on kept axes wrote would be no box.
        cuttable[leader] = Cuttable(1) if leader in kept else cuttable[leader]._replace(rank=1 + len(followers))
    counts = cuts(cuttable, target.shards_for({step.value for step, _ in steps}))
    ranges = {
        loop: ranges_of(range(loop.span.first.offset, loop.span.last.offset + 1), loop.size, count)
        for loop, count in zip(own, counts, strict=True)
    }
    if leader is not None:
        ranges |= dict.fromkeys(followers, ranges[own[leader]])
    return ranges if math.prod(counts) > 1 else {}


def outer_loops(phase: Phase) -> Path:
    """Those around the step that ends a phase. Each is the last item of the one around it."""
    loops, item = [], phase.body
    while isinstance(item, Loop):
        loops.append(item)
        item = item.body[-1]
    return tuple(loops)


def _hull(region: Region, path: Path, cut: int) -> Hull:
    """A region over all the iterations of the loops around it, of which the first `cut` run over a shard's ranges."""
    ends: list[Index] = []
    for depth, loop in enumerate(path):
        if depth < cut:
            ends += [ix.axis(2 * depth, loop.extent), ix.axis(2 * depth + 1, loop.extent)]
        elif (followed := followed_depth(loop.span)) is not None:
            ends += [ends[2 * followed], loop.span.last]
        else:
            ends += [ix.substitute(end, tuple(ends)) for end in (loop.span.first, loop.span.last)]
    return tuple((ix.substitute(span.first, tuple(ends)), ix.substitute(span.last, tuple(ends))) for span in region)
