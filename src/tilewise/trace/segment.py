"""Cut from the tape what some values depend on, and give it a meaning: as a graph, or by running it in NumPy.

A segment's structure is flat tuples, numbered from zero. It holds no contents, no scalars and no lines, so it is equal
for all calls that can share code.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise import ir
from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph.files import through_files
from tilewise.graph.nodes import Graph, Input, Output
from tilewise.trace import encoding, files, layout
from tilewise.trace.feeds import overlap, place
from tilewise.trace.layout import Order, Shape
from tilewise.trace.limits import Limits
from tilewise.trace.primitives import PRIMITIVES, Site, lower
from tilewise.trace.recorder import Attributes, Entry
from tilewise.trace.spec import Array, DType, Memory, Spec

Step = tuple[str, tuple[int, ...], Attributes, Shape, DType]


class Structure(NamedTuple):
    """Values are numbered through the feeds, then the scalars, then the steps."""

    feeds: tuple[tuple[Shape, DType, layout.Strides], ...]
    scalars: tuple[DType, ...]
    steps: tuple[Step, ...]
    results: tuple[tuple[int, Order], ...]
    destinations: tuple[tuple[layout.Strides, tuple[tuple[int, int], ...]], ...] = ()
    """For results that go into given memory: its strides, and each feed that it overlaps, with the distance to it."""
    media: files.Media = ()


class Segment(NamedTuple):
    structure: Structure
    feeds: Sequence[Memory]
    scalars: Sequence[np.generic]
    lines: Sequence[tuple[str, int]]
    """One for each step."""
    destinations: Sequence[Memory] = ()

    def fed(self, feeds: Sequence[Memory]) -> "Segment":
        """The same work on other arrays."""
        return self._replace(structure=self.structure._replace(feeds=_layouts(feeds)), feeds=feeds)

    def into(self, memories: Sequence[Memory]) -> "Segment":
        """The same work, with its results written to these arrays."""
        destinations = []
        for memory in memories:
            shared = [(n, place(feed) - place(memory)) for n, feed in enumerate(self.feeds) if overlap(feed, memory)]
            destinations.append((memory.strides, tuple(shared)))
        structure = self.structure._replace(destinations=tuple(destinations))
        return self._replace(structure=structure, destinations=tuple(memories))


def reachable(tape: Mapping[int, Entry], feeds: Collection[int], roots: Iterable[int]) -> set[int]:
    """The ids that `roots` depend on, with themselves. The search stops at feeds."""
    found = set(roots)
    stack = list(found)
    while stack:
        value = stack.pop()
        if value not in feeds:
            for operand in tape[value][1]:
                if operand not in found:
                    found.add(operand)
                    stack.append(operand)
    return found


def cut(tape: Mapping[int, Entry], feeds: Mapping[int, Memory], results: Sequence[tuple[int, Order]]) -> Segment:
    numbers: dict[int, int] = {}
    places: dict[int, int] = {}
    arrays: list[Memory] = []
    constants: list[int] = []
    computed: list[int] = []
    for value in sorted(reachable(tape, feeds, dict(results))):
        if value not in feeds:
            (computed if tape[value][1] else constants).append(value)
        elif id(feeds[value]) in places:  # Several ids may name one window.
            numbers[value] = places[id(feeds[value])]
        else:
            numbers[value] = places[id(feeds[value])] = len(arrays)
            arrays.append(feeds[value])
    numbers.update(zip(constants + computed, itertools.count(len(arrays))))
    number = numbers.__getitem__
    dtypes, scalars, steps, lines = [], [], [], []
    for _, _, attributes, _, dtype, _ in map(tape.__getitem__, constants):
        dtypes.append(dtype)
        scalars.append(attributes[0][1])
    for name, operands, attributes, shape, dtype, line in map(tape.__getitem__, computed):
        steps.append((name, tuple(map(number, operands)), attributes, shape, dtype))
        lines.append(line)
    numbered = tuple([(number(value), order) for value, order in results])
    return Segment(Structure(_layouts(arrays), tuple(dtypes), tuple(steps), numbered), arrays, scalars, lines)


def _layouts(arrays: Sequence[Memory]) -> tuple[tuple[Shape, DType, layout.Strides], ...]:
    return tuple([(array.shape, array.dtype, array.strides) for array in arrays])


def to_graph(segment: Segment, parameters: Sequence[int] = ()) -> Graph:
    """The graph whose inputs are the feeds, and then the scalars at the positions `parameters`.

    It takes and gives arrays as `encoding` says, so a feed of records is several inputs. After the results comes
    the offender of each of the `checks`.
    """
    feeds, scalars, steps, results, destinations, media = segment.structure
    layouts = [*feeds, *(((), scalars[position], ()) for position in parameters)]
    pieces = [piece for each in layouts for piece in encoding.pieces(*each)]
    inputs = [Input(piece.shape, piece.dtype, piece.strides, position) for position, piece in enumerate(pieces)]
    stored = map(build.argument, inputs)
    given = [encoding.decode(dtype, stored) for _, dtype, _ in layouts]
    varying = dict(zip(parameters, given[len(feeds) :], strict=True))
    views = given[: len(feeds)]
    views += [varying.get(position) or encoding.literal(scalar) for position, scalar in enumerate(segment.scalars)]
    locations: list[Location | None] = [None] * len(views)
    offenders = []
    for (name, operands, attributes, shape, dtype), line in zip(steps, segment.lines, strict=True):
        locations.append(Location(*line))
        site = Site(shape, dtype, locations[-1])
        views.append(lower(name, site, [views[i] for i in operands], dict(attributes)))
        if name == "within":
            offenders.append(build.output(attributes[0][1].offender(views[-1], site.location), None, site.location))
    outputs: list[Output] = []
    for (i, order), (shape, dtype) in zip(results, result_types(segment.structure), strict=True):
        strides, shared = (
            destinations[len(outputs)] if destinations else (layout.dense(shape, order, dtype.itemsize), ())
        )
        output = encoding.output(views[i], dtype, strides, locations[i])
        if shared:
            distances = dict(shared)
            owned = enumerate(zip(_owners(segment.structure), pieces, strict=False))
            overlaps = ((n, distances[feed] + piece.offset_bytes) for n, (feed, piece) in owned if feed in distances)
            output = ir.replace(output, overlaps=tuple(overlaps))
        outputs.append(output)
    graph = Graph(tuple(inputs), (*outputs, *offenders))
    return through_files(graph, *map(dict, media)) if media else graph


def checks(structure: Structure) -> tuple[Limits, ...]:
    return tuple(attributes[0][1] for name, _, attributes, _, _ in structure.steps if name == "within")


def _owners(structure: Structure) -> list[int]:
    return [feed for feed, each in enumerate(structure.feeds) for _ in encoding.pieces(*each)]


def feed_of(structure: Structure, position: int) -> int:
    """The feed that an input of the graph belongs to."""
    return _owners(structure)[position]


def result_types(structure: Structure) -> list[tuple[Shape, DType]]:
    types = [*(feed[:2] for feed in structure.feeds), *(((), dtype) for dtype in structure.scalars)]
    types += [step[3:] for step in structure.steps]
    return [types[value] for value, _ in structure.results]


def result_dtypes(structure: Structure) -> tuple[DType, ...]:
    return tuple(dtype for _, dtype in result_types(structure))


def last_uses(structure: Structure) -> list[int]:
    """For each value, the last that reads it. For a result that is one past the last of all."""
    first = len(structure.feeds) + len(structure.scalars)
    ends = list(range(first + len(structure.steps)))
    for value, step in enumerate(structure.steps, first):
        for operand in step[1]:
            ends[operand] = value
    for value, _ in structure.results:
        ends[value] = len(ends)
    return ends


def run_in_numpy(
    structure: Structure,
    feeds: Sequence[Array],
    scalars: Sequence[np.generic],
    destinations: Mapping[int, Array] | None = None,
) -> list[Array]:
    """The results, each fresh and in its order, or else all in their `destinations`."""
    loaded = {feed_of(structure, position) for position, _ in structure.media[0]} if structure.media else ()
    values: list[Any] = [files.in_memory(x) if n in loaded or type(x) is Spec else x for n, x in enumerate(feeds)]  # type: ignore[comparison-overlap]
    values += scalars
    ends = last_uses(structure)
    # The error state that the user chose for these operations may have ended, so they are as silent as compiled ones.
    with np.errstate(all="ignore"):
        for name, operands, attributes, shape, dtype in structure.steps:
            values.append(PRIMITIVES[name].run(Site(shape, dtype), *(values[i] for i in operands), **dict(attributes)))
            for operand in operands:
                if ends[operand] < len(values):
                    values[operand] = None
    if not destinations:
        typed = zip(structure.results, result_dtypes(structure), strict=True)  # A scalar has lost its byte order.
        return [in_order(np.asarray(values[i], dtype), order) for (i, order), dtype in typed]
    for position, (i, _) in enumerate(structure.results):
        files.copy(values[i], destinations[position])
    return [*destinations.values()]


def in_order(array: Array, order: Order) -> Array:
    """The array, or a copy of it, without gaps and with its axes in `order`."""
    if array.transpose(order).flags.c_contiguous:
        return array
    ordered: Array = PRIMITIVES["copy"].run(Site(array.shape, array.dtype), array, order)
    return ordered
