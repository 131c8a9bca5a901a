"""Give each result a value of its own to be written into it."""

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.nodes import Contract, Graph, Map, Operation, Output, Read, Reduce, Value
from tilewise.graph.symmetry import mirror


def assign_results(graph: Graph) -> Graph:
    """Compute a value straight into the result that would only copy it, and copy where two results share a value."""
    taken: set[tuple[Value, int]] = set()
    outputs = []
    for output in graph.outputs:
        if output.value is not None:
            direct = _without_copy(output)
            # What accumulates in its result would destroy the inputs that lie there.
            if output.overlaps and direct is not None and isinstance(direct.value, Reduce | Contract):
                direct = None
            if direct is not None and (direct.value, direct.part) not in taken:
                output = direct
            while (output.value, output.part) in taken:
                value = output.value
                assert value is not None
                value = Map(value.shape, Read(value, ix.axes(value.shape), output.part), value.locations)
                output = ir.replace(output, value=value, part=0)
            assert output.value is not None
            taken.add((output.value, output.part))
        outputs.append(output)
    return Graph(graph.inputs, tuple(outputs))


def _without_copy(output: Output) -> Output | None:
    """A symmetric value keeps its copy, which can fill both halves of the result from one."""
    match output.value:
        case Map(shape, Read(Operation() as source, index, part)) if mirror(source) is None:
            order = [i.axis.position for i in index if i.axis]
            if sorted(order) == list(range(len(shape))) and source.shape == tuple(shape[axis] for axis in order):
                strides = tuple(output.value_strides[axis] for axis in order)
                return ir.replace(output, value=source, value_strides=strides, part=part)
    return None
