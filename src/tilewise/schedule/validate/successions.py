"""Check that where several values take turns in one result's memory, none is read after the next has replaced it.

The flow check has proved that each is written exactly once before it is read. So it is enough that every use of one
ends before the phase that starts to write the next, or takes just the elements that a later step of the same tile
replaces.
"""

import itertools

from tilewise.graph import index as ix
from tilewise.graph.nodes import Map
from tilewise.schedule.plan import Buffer, Compute, Plan, Space
from tilewise.schedule.validate.faults import InvalidPlanError
from tilewise.schedule.validate.iterations import placed_steps
from tilewise.schedule.validate.memory import storages
from tilewise.schedule.validate.overwrites import Use, is_safe


def takes_turns(plan: Plan) -> bool:
    try:
        check_successions(plan)
    except InvalidPlanError:
        return False
    return True


def check_successions(plan: Plan) -> None:
    uses: dict[int, dict[Buffer, list[Use]]] = {}
    for number, phase in enumerate(plan.phases):
        for time, (step, path) in enumerate(placed_steps(phase.body)):
            for storage in storages(step):
                if isinstance(storage, Buffer) and storage.space is Space.RESULT:
                    use = Use(number, time, step, path, storage, ix.axes(storage.extents))
                    uses.setdefault(storage.position, {}).setdefault(storage, []).append(use)
    for position, buffers in uses.items():
        output, last = plan.graph.outputs[position], [*buffers][-1]
        if (last.value, last.part) != (output.value, output.part):
            raise InvalidPlanError(f"result {position} ends up holding {last.name}")
        for earlier, later in itertools.pairwise(buffers):
            if (earlier.value, earlier.part) == (later.value, later.part):
                raise InvalidPlanError(f"two buffers are result {position}")
            writes = [use for use in buffers[later] if later in use.step.written]
            for use in buffers[earlier]:
                if use.phase >= writes[0].phase and not (
                    any(_hands_over(use, earlier, write) for write in writes)
                    or all(_reads_first(use, write, plan.phases[write.phase].parallel) for write in writes)
                ):
                    raise InvalidPlanError(
                        f"{earlier.name} is used while {later.name} replaces it in result {position}"
                    )


def _reads_first(use: Use, write: Use, parallel: int) -> bool:
    """Whether a step only reads, and only what `write` has not yet replaced."""
    reads = (read for read, source in zip(use.step.reads, use.step.operands, strict=False) if source is use.buffer)
    return use.buffer not in use.step.written and all(
        is_safe(use._replace(element=read.index), 0, write, parallel) for read in reads
    )


def _hands_over(use: Use, buffer: Buffer, write: Use) -> bool:
    """Whether a step touches only the elements of `buffer` that `write` then replaces."""
    step = use.step
    if not (isinstance(step, Compute) and isinstance(step.value, Map) and isinstance(write.step.value, Map)):
        return False
    own = ix.axes(buffer.extents)
    if any(read.index != own for read, source in zip(step.reads, step.sources, strict=True) if source is buffer):
        return False
    in_turn = use.phase == write.phase and use.time <= write.time and use.path[: len(write.path)] == write.path
    return in_turn and write.step.region in (step.region, step.results[0].region)
