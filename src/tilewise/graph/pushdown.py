"""Push slices and diagonals toward the inputs, so that what no result needs is never computed.

An operation shrinks to the lattice that covers all its reads, or becomes one operation for each read if that is
less. The rewrite is exact.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from tilewise.graph import index as ix
from tilewise.graph import nodes, substitution
from tilewise.graph.index import Index
from tilewise.graph.nodes import Graph, Map, Operation, Read, Reduce, Shape, Value

_Window = tuple[Shape, tuple[Index, ...]]
"""The shape of a smaller operation, and the old one's kept variables in terms of its own."""


def push_slices(graph: Graph) -> Graph:
    whole: set[Value | None] = {output.value for output in graph.outputs}
    readers: dict[Value, dict[Read, None]] = defaultdict(dict)
    moved: dict[Read, Read] = {}
    for operation in reversed(nodes.operations(graph)):
        fixed = operation in whole or not isinstance(operation, Map | Reduce) or nodes.bins(operation)
        narrowed = {} if fixed else _narrow(operation, readers[operation])
        whole |= nodes.looked_up(operation)
        moved |= narrowed
        for version in dict.fromkeys(read.source for read in narrowed.values()) or (operation,):
            assert isinstance(version, Operation)
            for read in nodes.reads(version):
                readers[read.source][read] = None
    return substitution.redirect(graph, lambda read: moved.get(read, read)) if moved else graph


def _narrow(operation: Operation, reads: Collection[Read]) -> dict[Read, Read]:
    """Each read's replacement, or nothing if the operation is needed whole."""
    if any(_covers(read) or ix.is_tangled(read.index) for read in reads):
        return {}
    lattice = [_lattice([read.index[axis] for read in reads], n) for axis, n in enumerate(operation.shape)]
    size = math.prod(map(len, lattice))
    windows = {read: _own_window(read) for read in reads}
    if sum(math.prod(shape) for shape, _ in {window for window, _ in windows.values()}) < size:
        return {read: Read(_restrict(operation, window), index, read.part) for read, (window, index) in windows.items()}
    if size == operation.size:
        return {}
    long = [axis for axis, points in enumerate(lattice) if len(points) > 1]
    shape = tuple(len(lattice[axis]) for axis in long)
    variables = ix.only(long, [*map(len, lattice)])
    old = tuple(variable * points.step + points.start for variable, points in zip(variables, lattice, strict=True))
    smaller = _restrict(operation, (shape, old))
    return {
        read: Read(smaller, tuple((read.index[a] - lattice[a].start) // lattice[a].step for a in long), read.part)
        for read in reads
    }


def _covers(read: Read) -> bool:
    own = [index.axis for index in read.index]
    return len(set(own)) == len(own) and all(a and a.extent == n for a, n in zip(own, read.source.shape, strict=True))


def _lattice(indices: list[Index], extent: int) -> range:
    """Evenly spaced positions that include every value of the indices."""
    lows, highs = zip(*map(ix.bounds, indices), strict=True)
    if min(lows) < 0 or max(highs) >= extent:
        return range(extent)
    steps = [factor for index in indices for _, factor in index.terms] + [low - lows[0] for low in lows]
    return range(min(lows), max(highs) + 1, math.gcd(*steps) or 1)


def _own_window(read: Read) -> tuple[_Window, tuple[Index, ...]]:
    """The window with one element for each point that `read` is evaluated at, and the index into it."""
    used = list(dict.fromkeys(atom for atom in ix.atoms(read.index) if isinstance(atom, ix.Axis)))
    shape = tuple(axis.extent for axis in used)
    renamed = {axis.position: variable for axis, variable in zip(used, ix.axes(shape), strict=True)}
    values = tuple(renamed.get(position, ix.constant(0)) for position in range(max(renamed, default=-1) + 1))
    old = tuple(ix.substitute(index, values) for index in read.index)
    return (shape, old), tuple(ix.axis(axis.position, axis.extent) for axis in used)


def _restrict(operation: Operation, window: _Window) -> Operation:
    shape, old = window
    if isinstance(operation, Map):
        return Map(shape, substitution.reindex(operation.body, old), operation.locations)
    assert isinstance(operation, Reduce), "slices are pushed down before contractions are found"
    reduced = ix.axes(shape + operation.reduced)[len(shape) :]
    return Reduce(shape, operation.reduced, substitution.reindex(operation.folds, old + reduced), operation.locations)
