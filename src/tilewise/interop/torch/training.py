"""The forward and backward passes of a joint graph, and what goes from one to the other.

AOTAutograd would have the graph cut in two once and for all. But what is worth saving depends on the shapes, and on
what earlier forward passes have saved already. So both passes keep the whole graph. The forward one fills as many of
its slots as it likes, and adds a ticket that says what they hold.
"""

import dataclasses
import json
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewise.interop.torch.graphs import Graph, example
from tilewise.interop.torch.passes import Pass, Preview
from tilewise.interop.torch.stages import Values
from tilewise.options import Options, resolve
from tilewise.runtime import locks

_CARRIED = ("memory", "threads", "min_work", "strict", "fastmath", "progress")
"""The options that a backward pass takes from its forward pass."""

_saved: dict[int, "weakref.WeakKeyDictionary[torch.UntypedStorage, int]"] = {}
"""For each budget, the memory that its forward passes made and that is still held, with its size."""
_lock = locks.table_lock()


def saved_bytes(options: Options) -> int:
    with _lock:
        return sum(_saved.get(options.memory, {}).values())


def _count(tensor: torch.Tensor, nbytes: int, options: Options) -> None:
    with _lock:
        _saved.setdefault(options.memory, weakref.WeakKeyDictionary())[tensor.untyped_storage()] = nbytes


class Joint:
    """A graph whose first `count` outputs are those of the forward pass, and whose others are gradients."""

    def __init__(self, module: GraphModule, count: int) -> None:
        self.module, self.graph = module, (graph := Graph(module))
        self.tangents = [node for node in graph.arguments if "tangents" in str(node.target)]
        self.primals = [node for node in graph.arguments if node not in self.tangents]
        outputs, gradients = graph.outputs[:count], graph.outputs[count:]
        forward = self._forward_nodes(outputs)
        late = [node for node in graph.eager if node not in forward]
        wanted = [each for each in (*gradients, *late) if isinstance(each, Node)]
        operands = [operand for node in late for operand in node.all_input_nodes]
        self.forward = Pass(graph, [node for node in graph.eager if node in forward], outputs, wanted + operands)
        self.backward = Pass(graph, late, gradients, start=max(map(graph.position.__getitem__, forward), default=0) + 1)
        self.slots = sum(
            isinstance(example(node), torch.Tensor) and (not graph.is_view(node) or graph.is_seen(node))
            for node in graph.ancestors(wanted, ())
            if node in forward
        )
        written = [getattr(each, "mutated_input", None) for each in graph.nodes[-1].meta.get("desc", ())]
        self._written = {node for node in self.primals if node.meta.get("desc", node) in written}

    def _forward_nodes(self, outputs: Sequence[Any]) -> set[Node]:
        graph = self.graph
        needed = graph.ancestors([each for each in outputs if isinstance(each, Node)], ())
        last = max(map(graph.position.__getitem__, needed), default=-1)
        nodes = {*self.primals, *graph.constants}
        for position, node in enumerate(graph.nodes):
            early = (
                position <= last or node.target is operator.getitem or node.meta.get("partitioner_tag") == "is_forward"
            )
            if early and node.op == "call_function" and nodes.issuperset(node.all_input_nodes):
                nodes.add(node)
        return nodes

    def run_forward(self, arguments: Sequence[Any], options: Options, preview: Preview | None = None) -> list[Any]:
        """The outputs, the slots and the ticket."""
        values: Values = dict(zip(self.primals, arguments, strict=True)) | self.graph.constants
        outputs, sizes = self.forward.run(values, options, saved_bytes(options), preview)
        if preview is not None:
            values |= {node: self._tangent(node, outputs) for node in self.tangents}
            return self.backward.run(values | self.graph.constants, options, sum(sizes.values()), preview)[0]
        saved, numbers = {}, []
        for node, value in values.items():
            if node in self._written:
                saved[node], sizes[node] = value.clone(), value.nbytes
            elif isinstance(value, torch.Tensor) and node not in self.graph.constants:
                saved[node] = value
            elif node not in self.graph.constants:
                numbers.append((self.graph.position[node], value))
        for node, nbytes in sizes.items():
            if nbytes:
                _count(saved[node], nbytes, options)
        settings = {name: getattr(options, name) for name in _CARRIED}
        ticket = json.dumps(
            [[self.graph.position[node] for node in saved], numbers, settings, sorted(options.defaults)]
        ).encode()
        unused = [torch.empty(0, device="cpu")] * (self.slots - len(saved))
        return [*outputs, *saved.values(), *unused, torch.frombuffer(bytearray(ticket), dtype=torch.uint8)]

    def _tangent(self, node: Node, outputs: Sequence[Any]) -> torch.Tensor:
        """For a preview, a tensor like the output that it belongs to."""
        output = outputs[self.graph.nodes[-1].meta["desc"].index(node.meta["desc"].output)]
        return torch.empty_like(output, device="meta")

    def run_backward(self, arguments: Sequence[Any]) -> list[Any]:
        """From the slots, the ticket and the tangents. It has the options of its forward pass."""
        nodes, (ticket, *tangents) = self.graph.nodes, arguments[self.slots :]
        saved, numbers, settings, defaults = json.loads(bytes(ticket.tolist()))
        options = dataclasses.replace(resolve({}), **settings, defaults=frozenset(defaults))
        values: Values = {nodes[at]: value for at, value in (*zip(saved, arguments, strict=False), *numbers)}
        values |= dict(zip(self.tangents, tangents, strict=True)) | self.graph.constants
        return self.backward.run(values, options, saved_bytes(options))[0]

    def modules(self, forward: Callable[..., list[Any]]) -> tuple[GraphModule, GraphModule]:
        """The two passes, in the form that AOTAutograd takes. `forward` comes to `run_forward`."""

        def backward(*arguments: Any) -> list[Any]:
            return self.run_backward(arguments)

        # Were these fake tensors, PyTorch would take it that the backward pass overwrites them, and runs only once.
        between = [{"val": torch.empty(0, device="meta")}] * (self.slots + 1)
        primals, tangents = ([(n.name, n.meta) for n in nodes] for nodes in (self.primals, self.tangents))
        outputs, gradients = (
            [each.meta if isinstance(each, Node) else None for each in part.outputs]
            for part in (self.forward, self.backward)
        )
        slots = [(f"saved_{number}", meta) for number, meta in enumerate(between)]
        return _module(forward, primals, outputs + between), _module(backward, slots + tangents, gradients)


def _module(function: Callable[..., Any], parameters: Sequence[tuple[str, Any]], results: Sequence[Any]) -> GraphModule:
    """A graph that only calls a function. Its parameters and results are given by their metadata."""
    graph = torch.fx.Graph()

    def described(node: Node, meta: Any) -> Node:
        node.meta.update(meta)
        return node

    call = graph.call_function(function, tuple(described(graph.placeholder(name), meta) for name, meta in parameters))
    picked = [
        None if meta is None else described(graph.call_function(operator.getitem, (call, at)), meta)
        for at, meta in enumerate(results)
    ]
    graph.output(tuple(picked))
    return GraphModule(torch.nn.Module(), graph)
