"""Check that where several values take turns in one result's memory, none is read after the next has replaced it.

The flow check has proved that each is written exactly once before it is read. So it is enough that every use of one
ends before the phase that starts to write the next, or takes just the elements that a later step of the same tile
replaces.
"""

import itertools
from typing import NamedTuple

from tilewise.graph import index as ix
from tilewise.graph.nodes import Map
from tilewise.schedule.plan import Buffer, Compute, Plan, Space, Step
from tilewise.schedule.validate.faults import InvalidPlanError
from tilewise.schedule.validate.iterations import Path, placed_steps
from tilewise.schedule.validate.memory import storages


class _Use(NamedTuple):
    phase: int
    time: int
    step: Step
    path: Path


def check_successions(plan: Plan) -> None:
    uses: dict[int, dict[Buffer, list[_Use]]] = {}
    for number, phase in enumerate(plan.phases):
        for time, (step, path) in enumerate(placed_steps(phase.body)):
            for storage in storages(step):
                if isinstance(storage, Buffer) and storage.space is Space.RESULT:
                    uses.setdefault(storage.position, {}).setdefault(storage, []).append(_Use(number, time, step, path))
    for position, buffers in uses.items():
        output, last = plan.graph.outputs[position], [*buffers][-1]
        if (last.value, last.part) != (output.value, output.part):
            raise InvalidPlanError(f"result {position} ends up holding {last.name}")
        for earlier, later in itertools.pairwise(buffers):
            if (earlier.value, earlier.part) == (later.value, later.part):
                raise InvalidPlanError(f"two buffers are result {position}")
            writes = [use for use in buffers[later] if later in use.step.written]
            for use in buffers[earlier]:
                if use.phase >= writes[0].phase and not any(_hands_over(use, earlier, write) for write in writes):
                    raise InvalidPlanError(
                        f"{earlier.name} is used while {later.name} replaces it in result {position}"
                    )


def _hands_over(use: _Use, buffer: Buffer, write: _Use) -> bool:
    """Whether a step touches only the elements of `buffer` that `write` then replaces."""
    step = use.step
    if not (isinstance(step, Compute) and isinstance(step.value, Map) and isinstance(write.step.value, Map)):
        return False
    own = ix.axes(buffer.extents)
    if any(read.index != own for read, source in zip(step.reads, step.sources, strict=True) if source is buffer):
        return False
    in_turn = use.phase == write.phase and use.time <= write.time and use.path[: len(write.path)] == write.path
    return in_turn and write.step.region in (step.region, step.results[0].region)
