"""Compute storages whose pending writes go straight into memory.

The work is divided into stages of one program each: all at once where that fits and is quick, and otherwise write by
write. All of it is planned before any of it runs, so a refusal changes nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tilewise.errors import MemoryBudgetError
from tilewise.trace import feeds, segment
from tilewise.trace.evaluation import script, snapshots, windows
from tilewise.trace.evaluation.script import Put
from tilewise.trace.evaluation.stages import Goal, Planned, Planner, Stage
from tilewise.trace.spec import Memory
from tilewise.trace.storage import Access, Storage, Write

if TYPE_CHECKING:
    from tilewise.trace.evaluation.evaluator import Evaluator

_MOST_BOXES = 32
"""A program writes at most this many separate parts of one storage."""


def is_needed(storage: Storage) -> bool:
    """Whether a storage takes more than computing its version into fresh memory."""
    return storage.home is not None or storage.is_patchwork or (storage.in_loop and len(storage.writes) > 1)


def commit(evaluator: Evaluator, storages: Sequence[Storage], scratch: bool, optional: bool) -> None:
    """Put storages in memory. `Goal` says what `scratch` and `optional` mean."""
    live = evaluator.collect()
    memories = [script.fresh(s.shape, s.dtype, s.order) if s.home is None else s.home for s in storages]
    goal = Goal(
        evaluator.call.external_feeds,
        {storage.version: memory for storage, memory in zip(storages, memories, strict=True)},
        [memory for storage, memory in zip(storages, memories, strict=True) if is_needed(storage)],
        [value for storage in live if storage.memory is None and storage not in storages for value in storage.roots],
        evaluator.scratch.held_bytes + scratch * sum(storage.fresh_bytes for storage in storages),
        scratch,
        optional,
    )
    if any(storage.in_loop for storage in storages) and evaluator.call.computes:
        planned = evaluator.call.cutter.reruns.plan(evaluator, storages, goal, _plan)
    else:
        planned = _plan(evaluator, storages, goal)

    # If the run is interrupted, what it has written must not be written again.
    fresh = [storage.home is None for storage in storages]
    for storage in storages:
        if storage.pinned:
            evaluator.drop_writes(storage)
    made = evaluator.perform(planned.script, [*memories, *planned.snapshots.values()], planned.peak_held_bytes)
    snapshots.replace_feeds(evaluator.call, dict(zip(planned.snapshots, made[len(storages) :], strict=True)), live)
    for storage, version, is_fresh, memory in zip(storages, goal.finished, fresh, made, strict=False):
        storage.version = version
        evaluator.settle(storage, memory, scratch and is_fresh)


def _plan(evaluator: Evaluator, storages: Sequence[Storage], goal: Goal) -> Planned:
    refusals = []
    for stages in _arrangements(evaluator, {storage: goal.finished[storage.version] for storage in storages}):
        try:
            return Planner(evaluator, stages, goal).plan()
        except MemoryBudgetError as refusal:
            refusals.append(refusal)
    raise min(refusals, key=lambda refusal: refusal.needed_bytes)


def _arrangements(evaluator: Evaluator, memories: Mapping[Storage, Memory]) -> Iterator[list[Stage]]:
    """Ways to divide the work, the fastest first. Each gives the same values."""
    written = [storage for storage in memories if is_needed(storage)]
    plain = [(storage.version, memory) for storage, memory in memories.items() if not is_needed(storage)]
    rest = [Stage(plain, dict(plain))] if plain else []
    writes = [write for storage in written for write in storage.writes]
    # To the graph, a part that is written is a pass over the whole, with a test of each position.
    sparse = any(write.positions for write in writes)
    patchwork = any(storage.is_patchwork for storage in written)
    repeated = patchwork or any(storage.in_loop for storage in written)
    in_turn = sparse or (repeated and not _are_independent(evaluator, written, plain, memories))

    def together() -> Iterator[list[Stage]]:
        outputs = plain + [output for s in written for output in _outputs(evaluator, s, memories[s])]
        yield [Stage(outputs, {storage.version: memory for storage, memory in memories.items()})]

    if not in_turn:
        yield from together()
    if in_turn or len(writes) + len(rest) > 1:
        singly = _one_by_one(evaluator, written, memories)
        yield singly + rest
        if rest:
            yield rest + singly
    if not (sparse or patchwork):
        if in_turn:
            yield from together()
        if len(written) > 1:
            latest_first = sorted(written, key=lambda storage: -storage.version)
            yield rest + [Stage(_outputs(evaluator, s, memories[s]), {s.version: memories[s]}) for s in latest_first]


def _are_independent(
    evaluator: Evaluator,
    written: Sequence[Storage],
    plain: Sequence[tuple[int, Memory]],
    memories: Mapping[Storage, Memory],
) -> bool:
    """Whether the writes to parts go to separate memory that exists, and nothing reads what they make."""
    partial = {write.version for storage in written for write in storage.writes if write.access}
    if any(storage.home is None for storage in written) or len(partial) > _MOST_BOXES:
        return False
    values = [value for value, _ in plain] + [write.value for storage in written for write in storage.writes]
    if not partial.isdisjoint(segment.reachable(evaluator.call.tape, evaluator.call.external_feeds, values)):
        return False
    accesses = {storage: dict.fromkeys(write.access for write in storage.writes) for storage in written}
    return all(_lie_apart([windows.view(memories[s], access) for access in accesses[s]]) for s in written)


def _lie_apart(memories: Sequence[Memory]) -> bool:
    return len(memories) <= _MOST_BOXES and not any(
        itertools.starmap(feeds.overlap, itertools.combinations(memories, 2))
    )


def _one_by_one(evaluator: Evaluator, storages: Sequence[Storage], memories: Mapping[Storage, Memory]) -> list[Stage]:
    stages = []
    for storage in storages:
        memory = memories[storage]
        first = [Write((), storage.unwritten, storage.unwritten)] if storage.home is None else []
        for access, value, version, positions, ufunc in first + [*storage.writes]:
            outputs, put = [(value, windows.view(memory, access))], None
            if positions:
                staged = {each: script.fresh(*evaluator.call.type_of(each), None) for each in (value, *positions)}
                put = Put(staged[value], [staged[each] for each in positions], outputs[0][1], ufunc)
                outputs = [*staged.items()]
            stages.append(Stage(outputs, {version: memory}, version, put))
    return sorted(stages, key=lambda stage: stage.after or 0)


def _outputs(evaluator: Evaluator, storage: Storage, home: Memory) -> list[tuple[int, Memory]]:
    """The last value of each part that was written, if they lie apart. Otherwise, that of the whole."""
    outputs = []
    by_field: dict[Access, dict[Access, int]] = {}
    for access, value, *_ in storage.writes:
        field = access[: sum(step[0] == "field" for step in access)]
        if access == field:
            by_field.pop(field, None)
        by_field.setdefault(field, {})[access] = value
    for field, values in by_field.items():
        boxes = [(value, windows.view(home, access)) for access, value in values.items()]
        if not _lie_apart([memory for _, memory in boxes]):
            boxes = [(evaluator.call.read_through(storage, field), windows.view(home, field))]
        outputs += boxes
    return outputs
