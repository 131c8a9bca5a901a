"""A stage: the compiled work that puts some nodes in memory, from those that are there already.

It is recorded once for each signature. Beside its goals it stores what later work is better off not computing again,
as far as the budget allows. Whatever is stored is taken off the budget that its program is planned for.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

from tilewise import budget, programs
from tilewise.errors import MemoryBudgetError
from tilewise.interop.torch import graphs, keeping, pieces, tensors
from tilewise.interop.torch.graphs import Graph, example
from tilewise.interop.torch.pieces import Piece
from tilewise.interop.torch.recording import Recorder
from tilewise.interop.torch.values import Value
from tilewise.options import Options
from tilewise.runtime.recent import Recent
from tilewise.trace import layout, segment
from tilewise.trace.spec import Array, Spec
from tilewise.units import format_bytes

if TYPE_CHECKING:
    from tilewise.schedule.plan import Plan

T = TypeVar("T")

_KEPT_SHARE = 2 / 3
"""Of the budget, what stored values may take by choice. The rest is left to compute in."""
_BUDGET_STEPS = 32
"""What is held is rounded up to one part in so many of the budget, so that similar calls share a plan."""
_MOST_SIGNATURES = 64

Values = dict[Node, Any]


class _Result(NamedTuple):
    node: Node
    dtype: torch.dtype
    strides: tuple[int, ...]
    spec: Spec


class Work:
    """A stage, recorded for one signature."""

    def __init__(self, stage: "Stage", values: Values, pending: Sequence[Node], options: Options, held_bytes: int):
        graph = stage.graph
        sources = {
            operand: values[operand] for node in pending for operand in node.all_input_nodes if operand in values
        }
        recorder = Recorder(sources, pending)
        self.numbers = {node: recorder.values[node] for node in pending if graphs.is_number(node)}
        self._recorder, self._graph = recorder, graph
        goals = (graph.holder(node, values) for node in stage.goals if node not in self.numbers)
        stored = dict.fromkeys(node for node in goals if node not in values)
        self.scratch = {node: self._nbytes(node) for node in stored if graph.root(node) not in graph.results}
        """The bytes of each result that counts against the budget."""
        room_bytes = int(options.memory * _KEPT_SHARE) - held_bytes - sum(self.scratch.values())
        kept = self._kept(stage, {*values, *self.numbers}, stored, max(room_bytes, 0))
        self.scratch |= {node: self._nbytes(node) for node in kept}
        # The scheduler works toward the results in turn, so the earliest come first.
        wanted = (node for node in pending if node in stored or node in self.scratch)
        orders = {node: self._order(node, node in stored or node in graph.laid_out) for node in wanted}
        self.segment, self._fed, symbolic = recorder.segment(orders)
        numbers = (value for value, _ in self.segment.structure.results)
        self.results = dict(zip(numbers, map(self._result, orders, orders.values()), strict=True))
        """By their numbers in the segment."""
        self.held_bytes = held_bytes + sum(self.scratch.values())
        self._division = pieces.divide(self.segment, symbolic, (options.memory - self.held_bytes) // 2)
        del self._recorder

    def _nbytes(self, node: Node) -> int:
        return int(self._recorder.values[node].size * example(node).dtype.itemsize)

    def _order(self, node: Node, seen: bool) -> layout.Order:
        value = self._recorder.values[node]
        return graphs.order_of(node) if seen else value.order or graphs.order_of(node)

    def _result(self, node: Node, order: layout.Order) -> _Result:
        dtype, shape = example(node).dtype, self._recorder.values[node].shape
        spec = Spec(shape, tensors.STORED[dtype], layout.dense(shape, order, dtype.itemsize))
        return _Result(node, dtype, layout.dense(shape, order, 1), spec)

    def _kept(self, stage: "Stage", known: set[Node], stored: Mapping[Node, None], room_bytes: int) -> list[Node]:
        graph, recorder = self._graph, self._recorder
        recorded = [node for node in recorder.cycles if node not in known]
        ends = {*known, *recorded, *graph.eager}
        needed = [node for node in graph.ancestors(stage.later, ends) if node in recorder.cycles and node not in known]
        read = {each for node in needed for each in graph.viewed(node)}
        candidates = {}
        for node in recorded:
            nbytes = None
            if node in stored:
                # The caller may write to a result, unless PyTorch's own backward pass would read it too.
                nbytes = 0 if node in self.scratch or node in read or not stage.is_last else None
            elif isinstance(recorder.values[node], Value) and not graph.is_view(node) and node not in graph.compared:
                nbytes = self._nbytes(node)
            candidates[node] = keeping.Candidate(recorder.cycles[node], nbytes)
        chosen = keeping.choose(candidates, needed, room_bytes)
        self.spent = set(stored).difference(chosen)
        """Goals that later work is not to read."""
        return [node for node in chosen if node not in stored]

    def _prepare(self, options: Options, prepare: Callable[[Piece, Options], T]) -> list[T]:
        """For each piece, with what is left of the budget. One plan for the whole may fit where pieces do not."""
        if not self.results:
            return []
        if len((division := self._division).pieces) > 1:
            with contextlib.suppress(MemoryBudgetError):
                left_bytes = budget.left_in_steps(options, self.held_bytes + division.crossing_bytes, _BUDGET_STEPS)
                return [prepare(piece, dataclasses.replace(options, memory=left_bytes)) for piece in division.pieces]
        self._division = pieces.undivided(self.segment)
        (whole,) = self._division.pieces
        if not self.held_bytes:
            return [prepare(whole, options)]
        try:
            plan, line = functools.partial(prepare, whole), self.segment.lines[-1]
            return [budget.plan_beside(plan, options, self.held_bytes, _BUDGET_STEPS, line)]
        except MemoryBudgetError as error:
            cause, needed_bytes = budget.cause_of(error), error.needed_bytes
        # A larger budget would have more stored by choice, and rounded up.
        needed_bytes = max(self.held_bytes + needed_bytes, int(needed_bytes / (1 - _KEPT_SHARE)))
        needed_bytes += 4 * needed_bytes // _BUDGET_STEPS
        held = "Tensors that are saved for backward passes, or that PyTorch needs or made"
        raise budget.refusal(f"{cause} {held}, take {format_bytes(self.held_bytes)}.", options.memory, needed_bytes)

    def compile(self, options: Options, owner: Hashable) -> None:
        self._codes = self._prepare(options, lambda piece, left: pieces.Code(piece, left, owner))
        self._sources = {at: node for at, node in enumerate(self._fed) if node is not None}
        self._lenders: list[tensors.Lender] = []
        """Those that no call is using."""

    def run(self, values: Values) -> None:
        arrays: dict[int, Any] = dict(enumerate(self.segment.feeds))
        try:
            lender = self._lenders.pop()
        except IndexError:
            lender = tensors.Lender([arrays[at] for at in self._sources])
        arrays.update(zip(self._sources, lender.lend([values[node] for node in self._sources.values()]), strict=True))

        def destination(value: int) -> Array | None:
            if (result := self.results.get(value)) is None:
                return None
            values[result.node] = tensors.allocate(result.spec.shape, result.strides, result.dtype)
            return tensors.as_array(values[result.node], result.spec)

        for code in self._codes:
            code.run(arrays, destination)
        lender.take_back()  # Not after an interruption, when a thread may still be reading.
        self._lenders.append(lender)
        values.update(self.numbers)

    def foresee(self, values: Values, options: Options) -> tuple[list["Plan"], int]:
        """The plans, and what is held beside them. `values` gets tensors without contents."""
        for node, dtype, strides, spec in self.results.values():
            values[node] = torch.empty_strided(spec.shape, strides, dtype=dtype, device="meta")
        values.update(self.numbers)
        plans: dict[Hashable, Plan] = {}

        def plan(piece: Piece, left: Options) -> "Plan":
            if (key := (piece.segment.structure, *piece.segment.scalars, left)) not in plans:
                plans[key] = programs.make_plan(lambda: segment.to_graph(piece.segment), left)
            return plans[key]

        return self._prepare(options, plan), self.held_bytes + self._division.crossing_bytes


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride()
    return value.hex() if isinstance(value, float) else value


class Stage:
    """`later` are the goals of all the work that follows. After the last stage of a pass the caller has its results."""

    def __init__(self, graph: Graph, goals: Sequence[Node], later: Sequence[Node], start: int, is_last: bool) -> None:
        """`start` is the position in the graph at which earlier work ended."""
        self._start = start
        self.graph, self.goals, self.later, self.is_last = graph, goals, later, is_last
        self._pending: Recent[tuple[list[Node], list[Node]]] = Recent(_MOST_SIGNATURES)
        self._work: Recent[Work] = Recent(_MOST_SIGNATURES)
        self._wanted: Recent[set[Node]] = Recent(_MOST_SIGNATURES)

    def work(self, values: Values, options: Options, held_bytes: int, compiled: bool = True) -> Work | None:
        """What it takes to reach the goals from `values`, if anything."""
        known = tuple(values)
        if (found := self._pending.get(known)) is None:
            self._pending.put(known, found := self._find_pending(values))
        pending, sources = found
        if not pending:
            return None
        held_bytes += -held_bytes % max(options.memory // _BUDGET_STEPS, 1)
        key = known, *[_signature(values[node]) for node in sources], options, held_bytes, programs.settings()
        if (work := self._work.get(key)) is None:
            work = Work(self, values, pending, options, held_bytes)
            if compiled:
                work.compile(options, id(self))
                self._work.put(key, work)
        return work

    def _find_pending(self, values: Values) -> tuple[list[Node], list[Node]]:
        """The nodes to record, with every part of one that has several, and the nodes that they read."""
        reached = self.graph.ancestors(self.goals, values)
        pending = {node for node in reached if node not in values}
        parts = {user for node in pending for user in node.users if user.target is operator.getitem}
        nodes = sorted((pending | parts).difference(values), key=self.graph.position.__getitem__)
        # What was computed before is computed again only as it is needed, so that it is not all live at once.
        ordered: dict[Node, None] = dict.fromkeys(values)
        for node in sorted(nodes, key=lambda node: self.graph.position[node] < self._start):
            ordered |= dict.fromkeys(self.graph.ancestors([node], ordered))
        return list(ordered)[len(values) :], [node for node in reached if node in values]

    def wanted(self, values: Values) -> set[Node]:
        """Those of `values` that later work reads."""
        known = tuple(values)
        if (found := self._wanted.get(known)) is None:
            found = set(self.graph.ancestors(self.later, {*known, *self.graph.eager})).intersection(known)
            self._wanted.put(known, found)
        return found
