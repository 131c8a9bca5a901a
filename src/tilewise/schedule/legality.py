"""What may sit inside which tile loop.

A loop is named by one axis of one value, and reaches other values by data flow alone: never by a letter or a length.
The analysis is linear in the forest, and depends on nothing but its arguments.
"""

import enum
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.nodes import Graph, Operation, Read, Value

Forest = Graph | Sequence[Value]
"""A graph, or just the values that are its results."""


class Role(enum.Enum):
    """How a value relates to one tiled axis."""

    LOOP_INVARIANT = "invariant"
    """It does not depend on the axis, so it is computed outside that loop."""
    REDUCTION = "reduction"
    """It reduces over the axis, so it is complete only when the loop closes."""
    LOOP_LOCAL = "local"
    """It keeps the axis, and is read only in the iteration that makes it."""
    LOOP_CARRIED = "carried"
    """It keeps the axis, and is read at another iteration's index or after the loop, so its tiles are assembled."""


@dataclass(frozen=True)
class TilePolicy:
    """The tiled axes: for each loop's name, a cell and one of its axes. Reduced axes count on from the kept ones."""

    axes: Mapping[str, tuple[Value, int]]


@dataclass(frozen=True)
class CellLegality:
    """One cell's relation to each tiled axis. `ties` says which of its own axes each loop runs over."""

    per_axis: Mapping[str, Role]
    ties: Mapping[str, int]

    @property
    def build_site(self) -> tuple[str, ...]:
        """The tiled axes of its result, and those that it reduces over itself."""
        return tuple(self.ties)

    @property
    def home_floor(self) -> tuple[str, ...]:
        """The loops that it can live inside as a tile."""
        return self.axes_with(Role.LOOP_LOCAL)

    @property
    def forced_split_axes(self) -> tuple[str, ...]:
        """The loops that must end, and start again, between it and its readers."""
        return self.axes_with(Role.LOOP_CARRIED)

    def axes_with(self, role: Role) -> tuple[str, ...]:
        return tuple(name for name, own in self.per_axis.items() if own is role)


@dataclass(frozen=True)
class LegalitySchedule:
    """Each cell's legality, and the cells that it reads. Both list a cell after its operands."""

    cells: Mapping[Value, CellLegality]
    operands: Mapping[Value, tuple[Value, ...]]

    def __getitem__(self, cell: Value) -> CellLegality:
        return self.cells[cell]


def cells_of(forest: Forest) -> list[Operation]:
    """Every shared value that a forest computes, each after its operands."""
    return nodes.operations(forest)


def analyze_legality(cells: Iterable[Value], forest: Forest, policy: TilePolicy) -> LegalitySchedule:
    """Give each cell its role for each tiled axis.

    Values that are not among `cells` count as given. An input that is among them ties its readers' axes together.
    """
    results: list[Value] = (
        [output.value for output in forest.outputs if output.value] if isinstance(forest, Graph) else list(forest)
    )
    wanted = dict.fromkeys(cells)
    reads = _reads_in_order(results, wanted)
    if len(reads) < len(wanted):
        raise ValueError(f"{len(wanted) - len(reads)} of the cells are not in the forest")
    readers: dict[Value, list[tuple[Value, Read]]] = {cell: [] for cell in reads}
    for cell, own in reads.items():
        for read in own:
            readers[read.source].append((cell, read))
    ties = {name: _tie(name, seed, reads, readers) for name, seed in policy.axes.items()}
    returned = set(results)

    def role(cell: Value, tie: dict[Value, int]) -> Role:
        if cell not in tie:
            return Role.LOOP_INVARIANT
        if tie[cell] >= len(cell.shape):
            return Role.REDUCTION
        local = cell not in returned and all(_is_own_index(read, tie.get(by), tie[cell]) for by, read in readers[cell])
        return Role.LOOP_LOCAL if local else Role.LOOP_CARRIED

    legality = {
        cell: CellLegality(
            MappingProxyType({name: role(cell, tie) for name, tie in ties.items()}),
            MappingProxyType({name: tie[cell] for name, tie in ties.items() if cell in tie}),
        )
        for cell in reads
    }
    operands = {cell: tuple(dict.fromkeys(read.source for read in own)) for cell, own in reads.items()}
    return LegalitySchedule(MappingProxyType(legality), MappingProxyType(operands))


def _reads_in_order(results: list[Value], cells: Mapping[Value, None]) -> dict[Value, list[Read]]:
    found = [value for value in nodes.values(results, within=cells) if value in cells]
    if len(found) < len(cells):
        found = [value for value in nodes.values(results) if value in cells]
    return {
        cell: [read for read in nodes.reads(cell) if read.source in cells] if isinstance(cell, Operation) else []
        for cell in found
    }


def _is_own_index(read: Read, reader_axis: int | None, axis: int) -> bool:
    return reader_axis is not None and read.index[axis] is ix.axis(reader_axis, read.source.shape[axis])


def _tie(
    name: str, seed: tuple[Value, int], reads: dict[Value, list[Read]], readers: dict[Value, list[tuple[Value, Read]]]
) -> dict[Value, int]:
    """The axis of each cell that the loop runs over. A tie by an exact read wins over one by a shifted or reversed."""
    start, position = seed
    if start not in reads:
        raise ValueError(f"the tiled axis {name!r} belongs to a value that is not among the cells")
    rank = len(start.extents if isinstance(start, Operation) else start.shape)
    if not 0 <= position < rank:
        raise ValueError(f"the tiled axis {name!r} is axis {position} of a value that has {rank} axes")
    tie: dict[Value, int] = {}
    exact, loose = deque([seed]), deque[tuple[Value, int]]()
    while exact or loose:
        cell, axis = (exact or loose).popleft()
        if cell in tie:
            continue
        tie[cell] = axis
        for read in reads[cell]:
            for own, index in enumerate(read.index):
                if axis in ix.positions(index):
                    (exact if _is_own_index(read, axis, own) else loose).append((read.source, own))
        for reader, read in readers[cell] if axis < len(cell.shape) else ():
            for own in sorted(ix.positions(read.index[axis])):
                (exact if _is_own_index(read, own, axis) else loose).append((reader, own))
    return tie
