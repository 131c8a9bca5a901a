"""Record the nodes of a graph on a tape, for concrete shapes, and cut segments from it."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from tilewise.graph.scalar import OPS
from tilewise.interop.torch import graphs, tensors
from tilewise.interop.torch.graphs import example
from tilewise.interop.torch.operators import OPERATORS
from tilewise.interop.torch.values import FLOAT32, Parameter, Recording, Value, apply, constant, record, varying
from tilewise.trace import segment
from tilewise.trace.layout import Order
from tilewise.trace.primitives import PRIMITIVES, Site
from tilewise.trace.segment import Segment
from tilewise.trace.spec import Memory

_INSTRUCTIONS_PER_CYCLE = 20
"""Counted for each lane. Like the next, it only has to weigh computing a value against storing it."""
_MULTIPLY_ADDS_PER_CYCLE = 14
_REDUCTION_COST = 6


class _Feed(Value):
    __slots__ = ("memory", "node")

    def __init__(self, node: Node, tensor: torch.Tensor) -> None:
        self.node, self.memory = node, tensors.spec_of(tensor)
        super().__init__(self.memory.shape, self.memory.dtype)
        axes = tuple(sorted(range(self.ndim), key=lambda axis: -self.memory.strides[axis]))
        if self.ndim > 3 and axes[-1] == 1 and self.shape[1] > 1 and all(self.memory.strides):
            self.lying(axes)


def _decoded(x: Value, dtype: torch.dtype) -> Value:
    return apply("from_half" if dtype is torch.float16 else "from_bfloat16", x) if dtype in tensors.HALVES else x


def _encoded(x: Value, dtype: torch.dtype) -> Value:
    return apply("to_half" if dtype is torch.float16 else "to_bfloat16", x) if dtype in tensors.HALVES else x


def _rounded(x: Value, dtype: torch.dtype) -> Value:
    """A value is the same whether or not it has been through memory, so each operator's result is rounded."""
    if dtype is torch.float16:
        return apply("round_to_half", x.cast(FLOAT32))
    return _decoded(_encoded(x.cast(tensors.COMPUTED[dtype]), dtype), dtype)


def _plain(number: Any) -> Any:
    """A number of the same kind, for PyTorch's rules of promotion."""
    return next(kind() for kind in (bool, int, float) if isinstance(number, kind))


class Recorder:
    """`values` has a `Value`, a sequence of them or a number for each node that has been recorded or fed."""

    def __init__(self, sources: Mapping[Node, Any], nodes: Sequence[Node]) -> None:
        self.tracer = tracer = Recording()
        self.values: dict[Node, Any] = {}
        self.cycles: dict[Node, float] = {}
        """About how long each node takes, alone."""
        self.symbolic: set[int] = set()
        """The entries of the nodes that depend on a length that may change."""
        with tracer:
            for node, source in sources.items():
                fed = isinstance(source, torch.Tensor) and source.dtype in tensors.STORED
                self.values[node] = _decoded(_Feed(node, source), source.dtype) if fed else source
            for node in nodes:
                before = len(tracer.tape)
                self.values[node] = self._record(node)
                entries = list(itertools.islice(reversed(tracer.tape), len(tracer.tape) - before))
                self.cycles[node] = sum(map(self._cycles, entries))
                if tracer.symbolic:
                    self.symbolic.update(entries)

    def _record(self, node: Node) -> Any:
        name, tracer = str(node.target), self.tracer
        if node.target is operator.getitem or graphs.is_number(node):
            function = graphs.LENGTHS.get(name, node.target)
            return function(*map_arg(node.args, self.values.__getitem__))  # type: ignore[operator]
        known, promised = OPERATORS[name], example(node)
        several = not isinstance(promised, torch.Tensor)
        dtypes = [getattr(each, "dtype", None) for each in (promised if several else [promised])]
        tracer.line, tracer.symbolic = graphs.line_of(node), graphs.is_symbolic(node)
        tracer.result_dtype = tensors.COMPUTED[next(filter(None, dtypes), torch.float32)]
        arguments: Any
        arguments, keywords = map_arg((node.args, node.kwargs), lambda each: varying(self.values[each]))
        if known.promotion == "result":
            arguments = map_aggregate(arguments, lambda x: x.cast(tracer.result_dtype) if isinstance(x, Value) else x)
        elif known.promotion == "common":
            arguments = self._compared(node, arguments)
        made = known.record(*arguments, **keywords)
        results = [
            x if dtype is None or getattr(node.target, "is_view", False) else _rounded(x, dtype)
            for x, dtype in zip(made if several else [made], dtypes, strict=True)
        ]
        return results if several else results[0]

    def _compared(self, node: Node, arguments: Sequence[Any]) -> list[Value]:
        """The operands of a comparison, in the dtype that they promote to."""
        pairs: Any = zip(node.args, arguments, strict=True)
        examples = [
            torch.empty((1,) * x.ndim, dtype=example(each).dtype, device="meta") if isinstance(x, Value) else _plain(x)
            for each, x in pairs
        ]
        dtype = torch.result_type(*examples)
        return [_rounded(constant(x, tensors.COMPUTED[dtype]), dtype) for x in arguments]

    def _cycles(self, value: int) -> float:
        name, operands, attributes, shape, dtype, _ = self.tracer.tape[value]
        if name not in PRIMITIVES:
            return 0
        work = PRIMITIVES[name].work(Site(shape, dtype), *map(self._shape, operands), **dict(attributes))
        if name == "einsum":
            return work / _MULTIPLY_ADDS_PER_CYCLE
        cost = OPS[name].cost if name in OPS else _REDUCTION_COST if work > math.prod(shape) else 1
        return work * cost / _INSTRUCTIONS_PER_CYCLE

    def _shape(self, value: int) -> tuple[int, ...]:
        return self.tracer.tape[value][3] if value in self.tracer.tape else self.tracer.external_feeds[value].shape

    def segment(self, results: Mapping[Node, Order]) -> tuple[Segment, list[Node | None], frozenset[int]]:
        """The work that `results` need. With it come the node of each feed, and the numbers of the symbolic steps.

        A feed without a node is a `Parameter`, and is its own array.
        """
        tracer = self.tracer
        wanted: list[tuple[Any, Order]] = []
        with tracer:
            for node, order in results.items():
                tracer.line = graphs.line_of(node)
                x = _encoded(self.values[node], example(node).dtype)
                wanted.append((tracer.id_of(record("copy", [x], x.shape, x.dtype, order=order)), order))
        feeds: dict[int, Memory] = {
            key: feed.array if isinstance(feed, Parameter) else feed.memory
            for key, feed in tracer.external_feeds.items()
        }
        used = sorted(segment.reachable(tracer.tape, feeds, [value for value, _ in wanted]))
        nodes = [getattr(tracer.external_feeds[value], "node", None) for value in used if value in feeds]
        steps = [value for value in used if value not in feeds and tracer.tape[value][1]]
        symbolic = frozenset(number for number, value in enumerate(steps) if value in self.symbolic)
        return segment.cut(tracer.tape, feeds, wanted), nodes, symbolic
