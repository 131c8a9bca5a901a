"""Let a value that is too large for the budget wait in the memory of a result that is computed from it.

In a chain of transforms, each along another axis, no one tiling suits all the steps. A value in the middle is planned
as one more result, as in `running_sums`, and laid out so that each tile of the real result replaces just the tile that
it is computed from. Whether a plan keeps to that is for the validator to say.
"""

from collections.abc import Iterator, Mapping

from tilewise.graph import nodes
from tilewise.graph.files import is_in_memory
from tilewise.graph.nodes import Contract, Graph, Operation, Output, Reduce
from tilewise.schedule.legality import Role, TilePolicy, analyze_legality


def loans(graph: Graph, least_bytes: int) -> Iterator[tuple[Graph, int]]:
    """Each graph has one further output of at least that size, and comes with the number of the output that lends."""
    results = [output.value for output in graph.outputs]
    for number, output in enumerate(graph.outputs):
        last = output.value
        if last is None or output.nbytes < least_bytes or output.overlaps or not is_in_memory(output):
            continue
        cells = nodes.operations(last)
        policy = TilePolicy({str(axis): (last, axis) for axis, extent in enumerate(last.shape) if extent > 1})
        for value, legality in analyze_legality(cells, [last], policy).cells.items():
            large = value.size * value.element_bytes >= least_bytes and value.dtypes == (output.dtype,)
            if large and isinstance(value, Contract | Reduce) and value not in results:
                local = (name for name, role in legality.per_axis.items() if role is Role.LOOP_LOCAL)
                if strides := _strides_within(value, output, {legality.ties[name]: int(name) for name in local}):
                    loan = Output(value.shape, output.dtype, strides, value, strides)
                    yield Graph(graph.inputs, (*graph.outputs, loan)), number


def _strides_within(value: Operation, output: Output, ties: Mapping[int, int]) -> tuple[int, ...] | None:
    """Each axis of the value lies along one of the result's: the one that it flows into, or any that is long enough."""
    assert output.value is not None
    shape, places = output.value.shape, dict(ties)
    free = sorted(set(range(len(shape))) - set(ties.values()), key=lambda axis: abs(output.value_strides[axis]))
    for axis in reversed(range(len(value.shape))):
        if axis not in places:
            if (place := next((each for each in free if shape[each] >= value.shape[axis]), None)) is None:
                return None
            free.remove(place)
            places[axis] = place
    if not ties or any(value.shape[axis] > shape[place] for axis, place in places.items()):
        return None
    return tuple(output.value_strides[places[axis]] for axis in range(len(value.shape)))
