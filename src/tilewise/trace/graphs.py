"""The graph of a function, for the scheduler's public analyses."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tilewise.errors import GraphBreakError, Location
from tilewise.graph.einsum import Pairwise
from tilewise.graph.nodes import Graph
from tilewise.graph.results import assign_results
from tilewise.options import resolve
from tilewise.trace import boundary, segment
from tilewise.trace.ahead import preview
from tilewise.trace.call import Call
from tilewise.trace.evaluation.evaluator import Evaluator
from tilewise.trace.evaluation.script import Script
from tilewise.trace.reach import scope
from tilewise.trace.spec import Memory


class _Keeper(Evaluator):
    graph = Graph((), ())

    def prepare(self, piece: segment.Segment, held_bytes: int) -> None:
        self.note_obstacle(piece, held_bytes)
        self.graph = segment.to_graph(piece)

    def perform(self, actions: Script, wanted: Sequence[Memory], held_bytes: int) -> Sequence[Memory]:
        if len(actions) > 1 or self.pieces > 1:
            raise GraphBreakError(
                f"{Location(*self.call.line)}: these writes take several programs, and no one forest."
            )
        return wanted


class _Recording(Call):
    computes = cuts = False

    def note_break(self, reason: str, line: tuple[str, int] | None = None) -> NoReturn:
        raise GraphBreakError(f"{Location(*(line or self.line))}: {reason}. A function with a break has no one forest.")


def traced_graph(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Graph:
    """The graph as the scheduler is given it. Its inputs are the arrays that the results depend on, in order."""
    call = _Recording(resolve({}), function)
    keeper = call.evaluator = _Keeper(call)
    lent = boundary.Arguments(arguments, keywords, lambda leaf: preview.lift_description(call, leaf))
    try:
        with call, scope.Running(call, function, call.options.modules):
            result = function(*lent.positional, **lent.keywords)
        boundary.compute_results(call, result)
    finally:
        call.close()
    return keeper.graph


def forest(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Graph:
    """The results of a function with every repeated subexpression shared. A `tw.spec` may stand for any array."""
    return assign_results(Pairwise().apply(traced_graph(function, *arguments, **keywords)))
