"""Trace without values, for `explain`: every step of a real call is taken, and plans are made in place of results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise import programs
from tilewise.errors import Break, Location
from tilewise.options import Options
from tilewise.runtime import locks
from tilewise.trace import (
    boundary,
    breaks,
    constants,
    datasets,
    files,
    formats,
    inference,
    kinds,
    routing,
    segment,
    trees,
)
from tilewise.trace.call import Call
from tilewise.trace.evaluation.evaluator import Evaluator
from tilewise.trace.evaluation.script import Run, Script
from tilewise.trace.lazy import Lazy, LazyRecords, LazyScalar
from tilewise.trace.location import user_line
from tilewise.trace.reach import scope
from tilewise.trace.segment import Segment
from tilewise.trace.spec import Memory, Spec, describe

if TYPE_CHECKING:
    from tilewise.schedule.plan import Plan
    from tilewise.schedule.report import Report


class _Stop(BaseException):
    """Python needs a value. It is no `Exception`, so that the body does not catch it and carry on."""


def lift_description(call: Call, leaf: Any) -> Any:
    """A lazy array without contents for an array or a spec."""
    leaf = boundary.settled(leaf)
    if type(leaf) is Spec:
        return boundary.adopt_argument(call, Spec(leaf.shape, leaf.dtype, leaf.strides))
    if formats.is_dataset(leaf) and (file := formats.as_file(leaf)) is not None:
        return boundary.adopt_argument(call, Spec(file.shape, file.dtype, file.strides))
    if not kinds.is_plain(leaf):
        return leaf
    array = boundary.adopt_argument(call, Spec(leaf.shape, leaf.dtype, leaf.strides))
    if isinstance(leaf, np.recarray):
        array = LazyRecords(call, array._storage, (), leaf.shape, leaf.strides)
    array._origin, array._writeable = leaf, leaf.flags.writeable
    return array


def _lift_with_file(call: Call, leaf: Any) -> Any:
    """The plan depends on how a file is stored."""
    if formats.is_dataset(leaf):
        return datasets.lifted(call, leaf, is_held=False)
    array = lift_description(call, leaf)
    if kinds.is_plain(leaf) and files.is_on_file(leaf):
        array._storage.memory.source = np.asarray(leaf)
    return array


class _Planner(Evaluator):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.plans: list[Plan] = []
        self.peak_held_bytes = 0
        self._made: dict[Hashable, Plan] = {}

    def prepare(self, piece: Segment, held_bytes: int) -> Plan | None:
        def plan(left: Options) -> Plan:
            """The rounds of a loop share a plan, which shows the scalars of the first."""
            if (key := (piece.structure, left.memory)) not in self._made:
                self._made[key] = programs.make_plan(graph, left)
            return self._made[key]

        graph = functools.cache(lambda: segment.to_graph(piece))
        return None if self.note_obstacle(piece, held_bytes) else self.within_budget(plan, held_bytes)

    def perform(self, actions: Script, wanted: Sequence[Memory], held_bytes: int) -> Sequence[Memory]:
        self.plans += [action.code for action in actions if isinstance(action, Run) and action.code is not None]
        self.peak_held_bytes = max(self.peak_held_bytes, held_bytes)
        return wanted


class _Preview(Call):
    computes = False
    evaluator: _Planner

    def __init__(self, options: Options, owner: Hashable) -> None:
        super().__init__(replace(options, strict=False), owner)
        self.evaluator = _Planner(self)

    def foresee_break(self, reason: str) -> None:
        self.breaks.setdefault(Break(*self.line, reason), 0)  # It keeps its place in the order of the lines.

    def text_of(self, array: Lazy, function: Callable[[Any], str]) -> str:
        if constants.holds(array):
            return super().text_of(array, function)
        if not self.closed:
            with contextlib.suppress(_Stop):
                super().text_of(array, function)
        return f"<{describe(array.shape, array.dtype)}>"

    def call_numpy(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        *first, out = breaks.written(function, arguments, keywords)
        if out is not None:
            return out[0] if isinstance(out, tuple) and len(out) == 1 else out
        if first and (breaks.is_in_place_operator(function) or breaks.returns_nothing(function)):
            return first[0] if breaks.is_in_place_operator(function) else None
        result = inference.infer(function, arguments, keywords)
        if result is None:
            raise _Stop
        return trees.map_leaves(self._made_by_numpy, result)

    def _made_by_numpy(self, leaf: Any) -> Lazy:
        memory = Spec(leaf.shape, leaf.dtype, leaf.strides)
        self.evaluator.scratch.add(memory)
        self.evaluator.cheap_bytes = max(self.evaluator.cheap_bytes, memory.nbytes)
        array = self.adopt(memory, pinned=False)
        return array if type(leaf) is Spec else LazyScalar(self, array._storage, (), (), ())


def explain(router: routing.Router, options: Options, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Report:
    locks.require("tilewise.schedule.report")
    from tilewise.schedule.report import Report

    function, leaves = router.function, trees.leaves((arguments, keywords))
    if options.executor is not None and (dask := routing.dask_front_end(leaves)) is not None:
        function = dask.on_files(function)
    elif (reason := routing.foreign_reason(leaves)) is not None:
        return Report([], [Break(*user_line(), reason)])
    call = _Preview(options, router.owner)
    lifted: dict[int, Any] = {}

    def lift(leaf: Any) -> Any:
        # One spec may stand for several arrays, but one array is one array.
        if type(leaf) is Spec or id(leaf) not in lifted:
            lifted[id(leaf)] = _lift_with_file(call, leaf)
        return lifted[id(leaf)]

    stopped = result_bytes = None
    lent = boundary.Arguments(arguments, keywords, lift)
    try:
        with call, scope.Running(call, function, options.modules):
            result = function(*lent.positional, **lent.keywords)
        parts = boundary.compute_results(call, (result, lent.reachable()))
        result_bytes = sum(each.nbytes for each in {part._storage for part in parts.values()} if not each.pinned)
    except _Stop:
        stopped = f"{Location(*call.line)}: what follows depends on values, and explain computes none"
    finally:
        call.close()
    met = [each for each, count in call.breaks.items() if count]
    held_bytes = call.evaluator.peak_held_bytes + call.evaluator.residents.nbytes
    return Report(call.evaluator.plans, met, stopped, held_bytes, options.memory, result_bytes)
