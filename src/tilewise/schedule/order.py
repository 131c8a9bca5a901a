"""Put the cells of a nest into passes: runs of its loops, from start to end.

A reader of a carried value, or of a reduction from inside that reduction's own loop, needs a later pass.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from tilewise.graph.nodes import Input, Value
from tilewise.schedule.legality import LegalitySchedule, Role


@dataclass(frozen=True)
class OrderedSchedule:
    """`crossing` has the local values that a later pass reads: each must be stored or computed again."""

    passes: tuple[tuple[Value, ...], ...]
    pass_of: Mapping[Value, int]
    crossing: tuple[Value, ...]


def build_ordered_schedule(legality: LegalitySchedule) -> OrderedSchedule:
    """Place each cell in the earliest pass that it may have, then delay it to its earliest reader."""
    cells = [cell for cell in legality.cells if not isinstance(cell, Input)]
    number: dict[Value, int] = {}
    # The loops that must have closed, within a cell's pass, before it is complete.
    awaits: dict[Value, set[str]] = {}
    readers: dict[Value, list[Value]] = {cell: [] for cell in cells}

    def gap(producer: Value, reader: Value) -> int:
        return bool(legality[producer].forced_split_axes) or not awaits[producer].isdisjoint(legality[reader].ties)

    for cell in cells:
        operands = [operand for operand in legality.operands[cell] if operand in readers]
        number[cell] = max((number[operand] + gap(operand, cell) for operand in operands), default=0)
        inherited = (awaits[operand] for operand in operands if number[operand] == number[cell])
        awaits[cell] = set(legality[cell].axes_with(Role.REDUCTION)).union(*inherited)
        for operand in operands:
            readers[operand].append(cell)

    for cell in reversed(cells):
        latest = min((number[reader] - gap(cell, reader) for reader in readers[cell]), default=0)
        number[cell] = max(number[cell], latest)

    passes: list[list[Value]] = [[] for _ in range(max(number.values(), default=-1) + 1)]
    for cell in cells:
        passes[number[cell]].append(cell)
    crossing = tuple(
        cell
        for cell in cells
        if legality[cell].ties
        and legality[cell].home_floor == legality[cell].build_site
        and any(number[reader] > number[cell] for reader in readers[cell])
    )
    return OrderedSchedule(tuple(map(tuple, passes)), MappingProxyType(number), crossing)
