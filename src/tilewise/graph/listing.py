"""A graph as a list of bindings, each value named once, for `ir.format_tree` to print."""

from collections.abc import Callable, Iterable
from typing import Any

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import nodes
from tilewise.graph.index import Index
from tilewise.graph.nodes import Apply, Fold, Graph, Input, Iota, Literal, Read, Value

Formatters = dict[type, Callable[[Any], str]]


def names(values: Iterable[Value]) -> dict[Value, str]:
    """`x0`, `x1`, ... for inputs by their position, and `v0`, `v1`, ... for the rest in order."""
    found: dict[Value, str] = {}
    count = 0
    for value in dict.fromkeys(values):
        found[value] = f"x{value.position}" if isinstance(value, Input) else f"v{count}"
        count += not isinstance(value, Input)
    return found


def formatters(name: dict[Value, str]) -> Formatters:
    """One-line spellings of formulas, in which a value is its name."""

    def spell(node: ir.Node) -> str:
        return table[type(node)](node)

    def call(function: str, args: Iterable[ir.Node]) -> str:
        return f"{function}({', '.join(map(spell, args))})"

    def read(node: Read) -> str:
        return f"{name[node.source]}{f'.{node.part}' if node.part else ''}[{', '.join(map(str, node.index))}]"

    table: Formatters = {
        Value: name.__getitem__,
        Index: str,
        Location: str,
        Literal: lambda node: f"{node.value:.7g}" if isinstance(node.value, float) else str(node.value),
        Iota: lambda node: str(node.index),
        Read: read,
        Apply: lambda node: call(node.dtype if node.op == "cast" else node.op, node.args),
        Fold: lambda node: call(node.reducer, node.terms),
    }
    return table


def bindings(values: Iterable[Value], name: dict[Value, str], lines: bool = True) -> list[str]:
    fold = ["shape", "reduced", "strides", "body", "fold", "folds", "operands", "left", "right"] + ["locations"] * lines
    options: dict[str, Any] = {
        "fold": fold,
        "hide": ["position", "locations", "function", "spare"],
        "fold_formatters": formatters(name),
    }
    return [f"{name[value]} = {ir.format_tree(value, **options)}" for value in values]


def format_graph(graph: Graph) -> str:
    name = names([*graph.inputs, *nodes.operations(graph)])
    fold = ["shape", "strides", "value"]
    results = [
        ir.format_tree(output, fold=fold, hide=["value_strides"], fold_formatters=formatters(name))
        for output in graph.outputs
    ]
    return "\n".join(bindings(name, name) + results)
