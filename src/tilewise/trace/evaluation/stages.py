"""Turn stages of work, each one program, into a script that is safe and fits the budget.

Memory that a stage overwrites and something later reads is copied first. A program writes in place where its plan has
been proved to read first, and through scratch where not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewise import budget
from tilewise.errors import Location, MemoryBudgetError, OverwriteError
from tilewise.runtime.recent import Recent
from tilewise.trace import cache, feeds, files, layout, segment
from tilewise.trace.evaluation import script, windows
from tilewise.trace.evaluation.script import Action, Copy, Put, Run
from tilewise.trace.primitives import VIEWS
from tilewise.trace.spec import Memory, describe
from tilewise.units import format_bytes

if TYPE_CHECKING:
    from tilewise.trace.evaluation.evaluator import Evaluator

_MOST_MOVED_BYTES = 2**14

_conflicts: Recent[frozenset[tuple[int, int]]] = Recent(cache.MAX_PROGRAMS)
"""So that a plan that cannot write in place is not made again on every call."""


class Stage(NamedTuple):
    outputs: list[tuple[int, Memory]]
    """Values, each with its destination."""
    made: dict[int, Memory]
    """The versions that are in memory afterwards."""
    after: int | None = None
    """The id on the tape that it brings the work up to, if it is a single write."""
    put: Put | None = None
    """What then becomes of the outputs."""

    @property
    def overwritten(self) -> list[Memory]:
        return [self.put.destination] if self.put else [memory for _, memory in self.outputs]


class Planned(NamedTuple):
    script: list[Action]
    snapshots: dict[int, Memory]
    """Those that pending work goes on to read, by the ids that they stand for."""
    peak_held_bytes: int


class Goal(NamedTuple):
    """What a script starts from, and has to leave behind."""

    known: dict[int, Memory]
    """The feeds."""
    finished: dict[int, Memory]
    """The versions to compute, each with its memory."""
    targets: list[Memory]
    """That part of the memory which is written bit by bit, or has contents already."""
    later: list[int]
    """The values that stay pending."""
    held_bytes: int
    scratch: bool
    """Otherwise the versions are results, and what stays pending is kept right only if that can be spared."""
    optional: bool
    """The work is to be refused where it would leave more than half of the budget taken."""


class Planner:
    def __init__(self, evaluator: Evaluator, stages: Sequence[Stage], goal: Goal) -> None:
        self.evaluator, self.tape, self.goal = evaluator, evaluator.call.tape, goal
        self.stages = [stage._replace(outputs=[*stage.outputs], made={**stage.made}) for stage in stages]
        self.held_bytes = self.peak_held_bytes = goal.held_bytes
        self.copies: list[list[Copy]] = [[] for _ in stages]
        """The snapshots that are taken before each stage."""
        self.lifetimes: dict[int, tuple[Memory, int, int]] = {}
        """Memory that only the script needs, by its `id`, with its first stage and its last."""
        self.makers: dict[int, int] = {}
        self._snapshots: dict[int, Memory] = {}

    def plan(self) -> Planned:
        goal, known = self.goal, dict(self.goal.known)
        last_readers = windows.last_readers(self.tape) if len(self.stages) > 1 else {}
        inputs = []
        for number, stage in enumerate(self.stages):
            read, reached = windows.read_by(self.tape, known, [value for value, _ in stage.outputs])
            inputs.append({value: self._as_it_was(value, window, number) for value, window in read.items()})
            if stage.put:
                self.lifetimes |= {id(memory): (memory, number, number) for _, memory in stage.outputs}
            if stage.after is not None:
                shared = [v for v in sorted(reached.difference(read)) if last_readers.get(v, v) > stage.after]
                self._keep(shared, stage, number)
            known |= stage.made
            self.makers |= dict.fromkeys(stage.made, number)

        # Of the versions that the script makes, only the last of each storage is there for later work.
        read, end = windows.read_by(self.tape, goal.known | goal.finished, goal.later)[0], len(self.stages)
        at_risk = {value: each for value, each in read.items() if self._first_overwrite(each, end) is not None}
        lasting_bytes = self.held_bytes - self.evaluator.scratch.held_bytes
        lasting_bytes += sum(each.memory.nbytes for each in at_risk.values())
        if at_risk and (goal.optional or not goal.scratch) and not self.evaluator.can_spare(lasting_bytes):
            if goal.scratch:
                raise MemoryBudgetError("it can wait", lasting_bytes)
            at_risk = {}
        snapshots = {value: self._as_it_was(value, window, end) for value, window in at_risk.items()}

        changes = [0] * (end + 2)
        for memory, first, last in self.lifetimes.values():
            changes[first] += memory.nbytes
            changes[last + 1] -= memory.nbytes
        actions: list[Action] = []
        for number, (stage, extra_bytes) in enumerate(zip(self.stages, itertools.accumulate(changes), strict=False)):
            actions += self.copies[number]
            actions += self._program(stage, inputs[number], extra_bytes)
            actions += [stage.put] if stage.put else []
        return Planned(actions, snapshots, self.peak_held_bytes)

    def _keep(self, values: Sequence[int], stage: Stage, number: int) -> None:
        """Store what later stages read too, if that is cheap."""
        limit_bytes = max(
            4 * stage.outputs[0][1].nbytes, min(self.evaluator.cheap_bytes, self.evaluator.call.options.memory // 16)
        )
        for value in values:
            name, operands, _, shape, dtype, _ = self.tape[value]
            small = math.prod(shape) * dtype.itemsize <= limit_bytes
            if small and operands and name not in VIEWS and value not in stage.made and dtype.names is None:
                memory = stage.made[value] = script.fresh(shape, dtype, None)
                stage.outputs.append((value, memory))
                self.lifetimes[id(memory)] = memory, number, number

    def _first_overwrite(self, window: windows.Window, reader: int) -> int | None:
        if not any(feeds.overlap(window.memory, target) for target in self.goal.targets):
            return None
        for number in range(self.makers.get(window.whole, -1) + 1, reader):
            if any(feeds.overlap(window.memory, destination) for destination in self.stages[number].overwritten):
                return number
        return None

    def _as_it_was(self, value: int, window: windows.Window, reader: int) -> Memory:
        """The memory in which the stage `reader` finds a value: a snapshot, if an earlier one overwrites it."""
        memory = window.memory
        if (writer := self._first_overwrite(window, reader)) is not None:
            if value not in self._snapshots:
                copied = self._snapshots[value] = script.fresh_like(memory)
                self.copies[writer].append(Copy(memory, copied))
                self.lifetimes[id(copied)] = copied, writer, reader
            memory = self._snapshots[value]
        if (key := id(feeds.owner(memory))) in self.lifetimes:
            self.lifetimes[key] = *self.lifetimes[key][:2], reader
        return memory

    def _program(self, stage: Stage, inputs: Mapping[int, Memory], extra_bytes: int) -> list[Action]:
        if stage.after is not None and (moved := self._move(stage, inputs)) is not None:
            return [moved]
        destinations = [memory for _, memory in stage.outputs]
        piece = segment.cut(self.tape, inputs, [(value, layout.order_of(memory)) for value, memory in stage.outputs])
        before: list[Copy] = []
        after: list[Copy] = []
        options = self.evaluator.call.options
        while True:
            placed = piece.into(destinations)
            key = placed.structure, options.memory, options.threads
            overlapping = any(overlaps for _, overlaps in placed.structure.destinations)
            if not overlapping or (conflicts := _conflicts.get(key)) is None:
                try:
                    code = self._prepare(placed, extra_bytes)
                    return [*before, *self._checks(piece, extra_bytes), Run(placed, code, destinations), *after]
                except OverwriteError as error:
                    conflicts = frozenset((at, segment.feed_of(placed.structure, n)) for at, n in error.conflicts)
                    _conflicts.put(key, conflicts)
            results, sources = ({pair[side] for pair in conflicts} for side in (0, 1))
            read = list(piece.feeds)
            if sum(read[n].nbytes for n in sources) < sum(destinations[n].nbytes for n in results):
                for n in sources:
                    before.append(Copy(read[n], script.fresh_like(read[n])))
                    read[n] = before[-1].destination
                    extra_bytes += read[n].nbytes
                piece = piece.fed(read)
            else:
                for n in results:
                    after.append(Copy(script.fresh_like(destinations[n]), destinations[n]))
                    destinations[n] = after[-1].source
                    extra_bytes += destinations[n].nbytes

    def _move(self, stage: Stage, inputs: Mapping[int, Memory]) -> Copy | None:
        """A write of a scalar, or of a few elements that are in memory, needs no program."""
        (value, destination), *others = stage.outputs
        if others or destination.nbytes > _MOST_MOVED_BYTES or not self.evaluator.call.computes:
            return None
        while value not in inputs and self.tape[value][0] in ("copy", "broadcast"):
            value = self.tape[value][1][0]
        if value not in inputs and self.tape[value][0] != "constant":
            return None
        source = inputs[value] if value in inputs else self.tape[value][2][0][1]
        return None if files.is_on_file(destination) or files.is_on_file(source) else Copy(source, destination)

    def _checks(self, piece: segment.Segment, extra_bytes: int) -> list[Run]:
        """A computed index that is out of range must raise before anything is written."""
        if not segment.checks(piece.structure):
            return []
        alone = piece._replace(structure=piece.structure._replace(results=()))
        return [Run(alone, self._prepare(alone, extra_bytes), ())]

    def _prepare(self, piece: segment.Segment, extra_bytes: int) -> object:
        held_bytes = self.held_bytes + extra_bytes
        self.peak_held_bytes = max(self.peak_held_bytes, held_bytes)
        try:
            return self.evaluator.code_for(piece, held_bytes)
        except MemoryBudgetError as refusal:
            if not extra_bytes or not piece.lines:
                raise
            _, _, _, shape, dtype = piece.structure.steps[-1]
            cause = (
                f"{Location(*piece.lines[-1])}: this write of {describe(shape, dtype)} overwrites elements that are "
                f"still to be read, so {format_bytes(extra_bytes)} have to be copied."
            )
            raise budget.refusal(cause, self.evaluator.call.options.memory, refusal.needed_bytes) from None
