"""What is known of a graph of ATen operators before there are any shapes.

Each node is one of three kinds. A *given* one is an argument or a constant. An *eager* one is run by PyTorch, once,
and is a break unless it only does bookkeeping. Any other is *recorded*, as often as it is needed.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tilewise.errors import Break
from tilewise.interop.torch import tensors
from tilewise.interop.torch.operators import OPERATORS, random
from tilewise.trace.layout import Order

LENGTHS = {
    "aten.sym_size.int": lambda x, dim: x.shape[dim],
    "aten.sym_numel.default": lambda x: x.size,
}
"""The questions about a tensor that its recorded value can answer."""

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (*_SYMBOLS, int, float)
_SETTLED = "aten._assert_tensor_metadata.default"
"""It has been checked on the graph's own shapes and dtypes."""
_REPEATING_VIEWS = ("aten.expand.default", "aten.unfold.default", "prims.broadcast_in_dim.default")
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_PYTORCH = str(Path(torch.__file__).parent / "_")[:-1]


def example(node: Node) -> Any:
    """The node's result, with tensors that have no contents and lengths that may be symbols."""
    return node.meta.get("val")


def is_number(node: Node) -> bool:
    return isinstance(example(node), _NUMBERS)


def is_symbolic(node: Node) -> bool:
    """Whether it takes or gives a number or a length that may change between calls."""
    leaves = tree_leaves([example(each) for each in (node, *node.all_input_nodes)])
    numbers = (n for leaf in leaves for n in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]))
    return any(isinstance(n, _SYMBOLS) and not n.node.expr.is_number for n in numbers)


def order_of(node: Node) -> Order:
    """How PyTorch would lay the node's tensor out. Asking a symbol for its value would tie the graph to it."""
    strides = [
        n if isinstance(n, int) else n.node.shape_env.optimization_hint(n.node.expr) for n in example(node).stride()
    ]
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def line_of(node: Node) -> tuple[str, int]:
    """The innermost line outside PyTorch. A node of the backward pass has that of its forward operator."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = next((f for f in reversed(frames) if not f[0].startswith(_PYTORCH)), (*frames, ("<PyTorch>", 0))[0])
    return file, int(line)


def _is_floating(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor) and example(node).is_floating_point()


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or str(node.target) == "aten._unsafe_view.default"


def _obstacle(node: Node) -> str | None:
    """Why an operator does not compile."""
    if is_number(node) and (str(node.target) in LENGTHS or all(map(is_number, node.all_input_nodes))):
        return None if node.users or not node.is_impure() else ""
    if (known := OPERATORS.get(str(node.target))) is None:
        return ""
    for leaf in tree_leaves([example(each) for each in (node, *node.all_input_nodes)]):
        if isinstance(leaf, torch.Tensor) and (reason := tensors.obstacle(leaf)):
            return reason
    if any(isinstance(each, complex) for each in node.args):
        return "for a complex number"
    return known.obstacle and known.obstacle(*map_arg(node.args, example), **map_arg(node.kwargs, example))


def _is_bookkeeping(node: Node) -> bool:
    """It checks numbers, draws a seed, or takes a Python number out of the tensor that Dynamo wrapped it in."""
    operands = node.all_input_nodes
    unwraps = str(node.target) == "aten._local_scalar_dense.default" and operands[0].op == "placeholder"
    return unwraps or random.is_seed(node) or not any(isinstance(example(n), torch.Tensor) for n in (node, *operands))


class Graph:
    """A graph's nodes by kind. `eager` has them in order, each with its break."""

    def __init__(self, module: GraphModule) -> None:
        nodes: list[Node] = list(module.graph.nodes)
        self.nodes, self.position = nodes, {node: position for position, node in enumerate(nodes)}
        self.arguments = [node for node in nodes if node.op == "placeholder"]
        self.constants = {n: operator.attrgetter(str(n.target))(module) for n in nodes if n.op == "get_attr"}
        self.outputs: list[Any] = tree_leaves(nodes[-1].args)
        effects = [n for n in nodes if n.op == "call_function" and n.is_impure() and str(n.target) != _SETTLED]
        self.eager: dict[Node, Break | None] = {}
        for node in self.ancestors([*nodes[-1].all_input_nodes, *effects], ()):
            if node.target is operator.getitem:
                if node.args[0] in self.eager:
                    self.eager[node] = None
            elif node.op == "call_function" and (reason := _obstacle(node)) is not None:
                words = " ".join(filter(None, (str(node.target), reason, "is not compiled, so PyTorch runs it")))
                self.eager[node] = None if _is_bookkeeping(node) else Break(*line_of(node), words)

        self.results = {self.root(node) for node in nodes[-1].all_input_nodes}
        """The memory of these is the caller's, and outside the budget."""
        self._exits: dict[Node, set[Node]] = defaultdict(set)
        for reader in (*self.eager, nodes[-1]):
            for node in reader.all_input_nodes:
                # What looks at memory itself must find it all there, as if it were read twice.
                reads_memory = reader in self.eager and (_is_view(reader) or "as_strided" in str(reader.target))
                self._exits[self.root(node)] |= {node, reader} if reads_memory else {node}
        self.laid_out = set(self._exits)
        """PyTorch is given the memory of these, and expects its own layout."""
        tested = (n.all_input_nodes for n in nodes if str(n.target) in ("aten.eq.Tensor", "aten.ne.Tensor"))
        extremes = (self.root(operand) for operands in tested for operand in operands)
        self.compared = {node for node in extremes if node.op == "call_function" and _is_floating(node)}
        """These are tested for equality. Two plans may round a sum differently, so they are not kept by choice."""

    def ancestors(self, goals: Iterable[Node], known: Container[Node]) -> list[Node]:
        """In order, the goals and what they depend on, down to and including those that are `known`."""
        found = set(goals)
        stack = list(found)
        while stack:
            if (node := stack.pop()) not in known:
                fresh = [operand for operand in node.all_input_nodes if operand not in found]
                found.update(fresh)
                stack += fresh
        return sorted(found, key=self.position.__getitem__)

    def is_view(self, node: Node) -> bool:
        return node not in self.eager and _is_view(node)

    def viewed(self, node: Node) -> list[Node]:
        """The node, what it is a view of, and so on."""
        chain = [node]
        while self.is_view(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
        return chain

    def root(self, node: Node) -> Node:
        return self.viewed(node)[-1]

    def is_seen(self, node: Node) -> bool:
        return self.root(node) in self.laid_out

    def holder(self, node: Node, known: Container[Node]) -> Node:
        """What to put in memory so that PyTorch can be given `node`: itself, or what it is a view of.

        A view that is the only way to its memory is computed alone, so a slice of a large value costs only the slice.
        """
        chain = self.viewed(node)
        alone = len(self._exits[chain[-1]]) == 1 and not any(str(each.target) in _REPEATING_VIEWS for each in chain)
        return next((each for each in chain if each in known), node if alone else chain[-1])
