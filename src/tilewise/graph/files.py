"""Put files behind some of a graph's inputs and outputs.

Only a transfer touches such an array. It is an opaque copy, so it is stored, tiled and shared like any other value.
"""

from collections.abc import Mapping

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import substitution
from tilewise.graph.nodes import Graph, Input, Opaque, Output, Read, Value
from tilewise.graph.view import View
from tilewise.transfer import Medium, Transfer


def transfer(value: Value | None) -> Transfer | None:
    return value.function if isinstance(value, Opaque) and isinstance(value.function, Transfer) else None


def is_load(value: Value) -> bool:
    return (found := transfer(value)) is not None and not found.writes


def is_in_memory(output: Output) -> bool:
    return (found := transfer(output.value)) is None or not found.writes


def through_files(graph: Graph, read: Mapping[int, Medium], written: Mapping[int, Medium]) -> Graph:
    """The graph with the inputs and the outputs at these positions in files."""
    inputs = [each for each in graph.inputs if each.position in read and each.size]
    loads = {each: _copy(View.of(each), Transfer(False, each.position, read[each.position]), ()) for each in inputs}
    outputs = list(_Loaded(loads).apply(graph.outputs))
    for position, medium in written.items():
        outputs[position] = _saved(outputs[position], Transfer(True, position, medium))
    return Graph(graph.inputs, tuple(outputs))


def _copy(view: View, moved: Transfer, locations: tuple[Location, ...]) -> Opaque:
    paired = moved.medium.paired
    whole = (len(view.shape) - 1,) if paired else ()
    # A tile whose parts do not lie side by side is copied first.
    return Opaque(view.shape, (), (view.element,), view.dtype, moved, whole, 0.5 * paired, locations)


def _saved(output: Output, moved: Transfer) -> Output:
    if output.value is None:
        return output
    view = View.of(output.value, output.part).reshape(output.shape)
    return ir.replace(output, value=_copy(view, moved, output.value.locations), value_strides=output.strides, part=0)


class _Loaded(ir.Mutator):
    def __init__(self, loads: Mapping[Input, Opaque]) -> None:
        super().__init__()
        self.loads: Mapping[object, Opaque] = loads  # type: ignore[assignment]

    @ir.handles(Read)
    def read(self, node: Read, inplace: ir.InplaceMode) -> Read:
        source = self.loads.get(node.source) or self.apply(node.source)
        return Read(source, substitution.rewritten_index(node, self), node.part)
