"""Let the pieces of a loop share a script, since to plan a small write takes longer than to make it.

A piece that has been seen before is planned on descriptions of its arrays. Later ones only put their own arrays and
scalars in the places of those.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewise.trace import cache, feeds, files, segment
from tilewise.trace.evaluation import windows
from tilewise.trace.evaluation.script import Action, Copy, Put, Run
from tilewise.trace.evaluation.stages import Goal, Planned
from tilewise.trace.spec import Memory, Spec
from tilewise.trace.storage import Storage

if TYPE_CHECKING:
    from tilewise.trace.evaluation.evaluator import Evaluator

_MOST_PIECES = 8


class _Rerun(NamedTuple):
    planned: Planned
    memories: list[Spec]
    scalars: Sequence[Any]
    work: int


class Reruns:
    """The scripts of one call."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Rerun | None] = {}

    def plan(
        self,
        evaluator: Evaluator,
        storages: Sequence[Storage],
        goal: Goal,
        make: Callable[[Evaluator, Sequence[Storage], Goal], Planned],
    ) -> Planned:
        """What `make` gives."""
        tape = evaluator.call.tape
        versions = [write.version for storage in storages for write in storage.writes if write.version in tape]
        roots = [value for storage in storages for value in storage.roots] + versions + goal.later
        whole = segment.cut(tape, goal.known, [(value, ()) for value in roots])
        given = (*whole.feeds, *goal.finished.values())
        memories = [*{id(memory): memory for memory in given}.values()]
        aliased = any(
            memory is not target and feeds.overlap(memory, target) for memory in memories for target in goal.targets
        )
        if aliased or any(map(files.is_on_file, memories)):
            return make(evaluator, storages, goal)
        key = (
            whole.structure,
            _places(given),
            _places(whole.scalars),
            tuple((memory.shape, memory.dtype, memory.strides) for memory in goal.finished.values()),
            tuple((s.home is None, *((w.access, len(w.positions), w.ufunc) for w in s.writes)) for s in storages),
            (len(goal.later), goal.held_bytes, goal.scratch, goal.optional),
        )
        rerun, earlier_work = self._known.get(key, False), evaluator.work
        if rerun is False:
            if len(self._known) >= _MOST_PIECES:
                del self._known[next(iter(self._known))]
            self._known[key] = None
            return make(evaluator, storages, goal)
        if rerun is None:
            described = {id(memory): Spec(memory.shape, memory.dtype, memory.strides) for memory in memories}
            abstract = goal._replace(
                known={value: described[id(memory)] for value, memory in goal.known.items() if id(memory) in described},
                finished={value: described[id(memory)] for value, memory in goal.finished.items()},
                targets=[described[id(memory)] for memory in goal.targets],
            )
            planned = make(evaluator, storages, abstract)
            rerun = _Rerun(planned, [*described.values()], whole.scalars, evaluator.work - earlier_work)
            if not rerun.planned.snapshots:  # They go by ids, which the next piece will not have.
                self._known[key] = rerun
        assert isinstance(rerun, _Rerun)
        evaluator.work = earlier_work + rerun.work
        binding = _Binding(
            dict(zip(map(id, rerun.memories), memories, strict=True)),
            dict(zip(map(id, rerun.scalars), whole.scalars, strict=True)),
            evaluator.call.owner,
        )
        return rerun.planned._replace(script=[*map(binding.action, rerun.planned.script)])


def _places(objects: Sequence[object]) -> tuple[int, ...]:
    """Which of some objects are the same."""
    first: dict[int, int] = {}
    return tuple([first.setdefault(id(each), place) for place, each in enumerate(objects)])


class _Binding:
    def __init__(self, memories: Mapping[int, Memory], scalars: Mapping[int, Any], owner: Hashable) -> None:
        self._memories, self._scalars, self._owner = memories, scalars, owner
        self._views: dict[Hashable, Memory] = {}

    def action(self, action: Action) -> Action:
        if isinstance(action, Copy):
            source = self._scalars.get(id(action.source))
            return Copy(self._memory(action.source) if source is None else source, self._memory(action.destination))
        if isinstance(action, Put):
            return action._replace(destination=self._memory(action.destination))
        piece, code, destinations = action
        scalars = [self._scalars[id(scalar)] for scalar in piece.scalars]
        same = all(new.data.tobytes() == old.data.tobytes() for new, old in zip(scalars, piece.scalars, strict=True))
        piece = piece._replace(feeds=[*map(self._memory, piece.feeds)], scalars=scalars)
        if not same and isinstance(code, cache.Compiled):
            code = cache.compiled(piece, code.options, self._owner)
        return Run(piece, code, [*map(self._memory, destinations)])

    def _memory(self, memory: Any) -> Memory:
        whole = self._memories.get(id(memory.base or memory))
        if whole is None:
            return memory  # type: ignore[no-any-return]
        if not memory.access:
            return whole
        if (key := (id(whole), memory.access)) not in self._views:
            self._views[key] = windows.view(whole, memory.access)
        return self._views[key]
