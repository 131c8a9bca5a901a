"""A pass over a graph, forward or backward: stages of compiled work, between the nodes that PyTorch runs.

Only what PyTorch needs is sure to be put in memory, so a large value stays a formula across a break.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewise.errors import Break, GraphBreakError, Location
from tilewise.interop.torch.graphs import Graph
from tilewise.interop.torch.stages import Stage, Values
from tilewise.options import Options

if TYPE_CHECKING:
    from tilewise.schedule.plan import Plan

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class Stop(BaseException):
    """A preview has come to its end. It is no `Exception`, so that the user's code does not catch it."""


@dataclass
class Preview:
    """What `explain` gathers, from passes over tensors without contents."""

    plans: list[Plan] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    held_bytes: int = 0
    stopped: str | None = None


def refuse(met: Break) -> GraphBreakError:
    return GraphBreakError(
        f"{Location(met.file, met.line)}: {met.reason}. With strict=True nothing may be handed to PyTorch."
    )


class Pass:
    """It runs the `eager` nodes and gives the `outputs`. Another pass will want the nodes `afterwards`.

    The nodes before the position `start` are those of an earlier pass.
    """

    def __init__(
        self,
        graph: Graph,
        eager: Sequence[Node],
        outputs: Sequence[Any],
        afterwards: Sequence[Node] = (),
        start: int = 0,
    ):
        self.graph, self.outputs = graph, outputs
        self.breaks = [met for node in eager if (met := graph.eager[node])]
        self.steps: list[tuple[Stage, Node | None]] = []
        later = list(afterwards)
        for node in (None, *reversed(eager)):
            goals = node.all_input_nodes if node else [each for each in outputs if isinstance(each, Node)]
            self.steps.insert(0, (Stage(graph, goals, later, start, is_last=node is None), node))
            later = list(dict.fromkeys((*later, *goals)))

    def run(
        self, values: Values, options: Options, saved_bytes: int, preview: Preview | None = None
    ) -> tuple[list[Any], dict[Node, int]]:
        """The outputs, and the bytes of the `values` that it made and left there for `afterwards`."""
        if preview is None and options.strict and self.breaks:
            raise refuse(self.breaks[0])
        sizes: dict[Node, int] = {}
        outputs: list[Any] = []
        for stage, node in self.steps:
            work = stage.work(values, options, saved_bytes + sum(sizes.values()), compiled=preview is None)
            if work is not None:
                if preview is None:
                    work.run(values)
                else:
                    plans, held_bytes = work.foresee(values, options)
                    preview.plans += plans
                    preview.held_bytes = max(preview.held_bytes, held_bytes)
                sizes |= work.scratch
            if node is None:
                outputs = [_tensor(each, values) if isinstance(each, Node) else each for each in self.outputs]
                for each in work.spent if work else ():
                    del values[each]
            else:
                values[node] = self._eager(node, values, preview)
                if isinstance(values[node], torch.Tensor) and node not in self.graph.results:
                    sizes[node] = _own_bytes(node, values[node])
            for each in values.keys() - stage.wanted(values):
                del values[each]
                sizes.pop(each, None)
        return outputs, sizes

    def _eager(self, node: Node, values: Values, preview: Preview | None) -> Any:
        function: Any = node.target
        arguments, keywords = map_arg((node.args, node.kwargs), lambda each: _tensor(each, values))
        if preview is None:
            return function(*arguments, **keywords)
        if met := self.graph.eager[node]:
            preview.breaks.append(met)
        try:
            with torch.device("meta"):
                return function(*arguments, **({**keywords, "device": "meta"} if "device" in keywords else keywords))
        except (RuntimeError, NotImplementedError):
            place = f"{Location(met.file, met.line)}: " if met else ""
            preview.stopped = f"{place}what follows depends on values, and explain computes none"
            raise Stop from None


def _own_bytes(node: Node, tensor: torch.Tensor) -> int:
    return 0 if getattr(node.target, "is_view", False) or tensor.layout != torch.strided else tensor.nbytes


def _tensor(node: Node, values: Values) -> Any:
    """A node that is in memory, or is a view of one that is."""
    if node in values:
        return values[node]
    function: Any = torch.reshape if node.target in _RESHAPES else node.target
    arguments, keywords = map_arg((node.args, node.kwargs), lambda each: _tensor(each, values))
    return function(*arguments, **keywords)
