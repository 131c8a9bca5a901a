"""What the tasks run. Each is a pure function of its arguments, so Dask may run it again anywhere.

A worker lowers and compiles a shard's plan itself, and runs it in the task's own thread, without the GIL.
"""

import functools
import hashlib
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import cloudpickle
import numpy as np

from tilewise import ir, pipeline
from tilewise.graph import nodes
from tilewise.interop.dask.arrays import Chunks
from tilewise.runtime import arena, locks
from tilewise.runtime.arrays import Array
from tilewise.runtime.program import Program
from tilewise.runtime.recent import Recent
from tilewise.schedule.cluster import subplans
from tilewise.schedule.cluster.stages import Box, Stage, stages_of
from tilewise.schedule.cluster.subplans import Shard
from tilewise.schedule.plan import Plan

Piece = tuple[Array, ...]
"""As `stages.Stored` describes it."""

_ABSENT = np.zeros(())

_plans: Recent[tuple[Plan, list[Stage]]] = Recent(32)
_programs: Recent[Program] = Recent(512)


class Parcel(NamedTuple):
    """A pickled plan, which a worker opens once however many of its tasks it runs."""

    digest: bytes
    contents: bytes

    @classmethod
    def of(cls, plan: Plan) -> "Parcel":
        sent = ir.replace(plan, source=plan.graph, names={}, roles={})
        # With each node after those that it holds, pickling never recurses deeply.
        contents = cloudpickle.dumps((list(ir.walk(nodes.values(plan.graph))), sent))
        return cls(hashlib.sha256(contents).digest(), contents)

    def open(self) -> tuple[Plan, list[Stage]]:
        with locks.compiler:
            if (found := _plans.get(self.digest)) is None:
                plan = pickle.loads(self.contents)[1]
                _plans.put(self.digest, found := (plan, stages_of(plan)))
            return found


def run(
    parcel: Parcel,
    shard: Shard,
    files: Mapping[int, bytes],
    chunk_boxes: Mapping[int, Sequence[Box]],
    chunks: Sequence[Array],
    *pieces: Piece,
) -> Piece | tuple[Piece, ...]:
    """One shard. An argument in a file is opened here, and one in a `dask.array` has some of the `chunks`."""
    plan, stages = parcel.open()
    stage, count = stages[shard.stage], len(plan.graph.inputs)
    program = _program((parcel.digest, shard), lambda: subplans.shard_plan(stage, shard, count, plan.target))
    given = iter(chunks)
    opened = {position: pickle.loads(contents) for position, contents in files.items()}
    opened |= {position: Chunks([(box, next(given)) for box in boxes]) for position, boxes in chunk_boxes.items()}
    arguments = [opened.get(position, _ABSENT) for position in range(count)]
    arguments += [np.asarray(part, order="C") for piece in pieces for part in piece]
    # Other calls' tasks may be running too, and a worker that joined late may have more threads than were planned for.
    claim = arena.Claim(program.image.arena_bytes + stage.spare_bytes, plan.budget_bytes)
    try:
        results = iter(program(arguments))
    finally:
        del claim
    made = tuple(tuple(next(results).transpose(stored.order) for _ in stored.buffers) for stored in stage.kept)
    return made[0] if len(made) == 1 else made


def merge(parcel: Parcel, stage: int, number: int, first: Piece, *others: Piece) -> Piece:
    """Partial results of the stage's kept value of that number, from left to right."""
    plan, stages = parcel.open()
    value, size = stages[stage].kept[number].value, first[0].size
    program = _program((parcel.digest, value, size), functools.partial(subplans.merge_plan, value, size, plan.target))
    merged = tuple(part.copy() for part in first)
    for piece in others:
        program([part.ravel() for part in piece], {n: part.reshape(-1) for n, part in enumerate(merged)})
    return merged


def gather(box: Box, boxes: Sequence[Box], *pieces: Piece) -> Piece:
    """A box, from the pieces that cut it. All boxes have their axes as the pieces do."""
    made = tuple(np.empty([*map(len, box)], part.dtype) for part in pieces[0])
    for number, part in enumerate(made):
        Chunks([(each, piece[number]) for each, piece in zip(boxes, pieces, strict=True)]).read(box, part)
    return made


def _program(key: Hashable, plan: Callable[[], Plan]) -> Program:
    if (found := _programs.get(key)) is None:
        with locks.compiler:
            _programs.put(key, found := pipeline.make_program(plan()))
    return found
