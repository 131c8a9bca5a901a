"""How each step runs, how its result lies in memory, and how a read moves through that. `strategies` chooses these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph import nodes
from tilewise.graph.nodes import Contract, Element, Graph, Input, Iota, Output, Read, Shape, Value
from tilewise.graph.pieces import shares
from tilewise.schedule.twins import Twins
from tilewise.target import LINE_BYTES, Target

STEPS = (1, -1, 2, 3, 4)
"""Lanes that lie so many elements apart can be shuffled out of whole vectors."""
ALIASING_BYTES = 512
"""Rows a multiple of this apart fall into the same few sets of the cache."""
_RARE_SHARE = 1 / 16
_WIDEST_PADDED_ROW = 2**15
"""Of a value that is held whole. Those that keep their own sizes leave fewer gaps in the arena."""


class LoopOrder(ir.Node):
    """A fused loop's axes, outermost first and the kept before the reduced. `vector` is the last of its kind.

    Only a map's last axis can be `woven` (see `graph.strands`). It has no loop, but has its place in `axes`.
    """

    axes: tuple[int, ...]
    vector: int | None
    lanes: int
    woven: int | None = None


class MatrixAxes(ir.Node):
    """A contraction's axes in the four groups of a batched matrix product, each outermost first."""

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    depth: tuple[int, ...]
    left_has_columns: bool
    row_run: int = 1
    """For how many steps of the depth a row's elements lie side by side, sharing cache lines."""
    needed: ix.Index | None = None
    """Nothing reads the result where this is negative. It falls by one with each column."""
    seeks_zeros: bool = False
    """The rows may end in zeros. The panels then have one more cache line, which says whether they are finite."""

    def row_operand(self, contraction: Contract) -> Read:
        return contraction.right if self.left_has_columns else contraction.left

    def column_operand(self, contraction: Contract) -> Read:
        return contraction.left if self.left_has_columns else contraction.right


class Access(NamedTuple):
    """How an address moves: bytes for each step of each axis. `irregular` axes also go through a division or lookup."""

    strides: tuple[int, ...]
    irregular: frozenset[int]
    itemsize: int

    def uses(self, axis: int) -> bool:
        return self.strides[axis] != 0 or axis in self.irregular

    def step(self, axis: int) -> int:
        """How many elements apart the lanes are, if that is among `STEPS`. Otherwise 0."""
        step, rest = divmod(self.strides[axis], self.itemsize)
        return step if step in STEPS and not rest else 0

    def load_cycles(self, axis: int, lanes: int) -> float:
        """For one vector along the axis, from the first cache level."""
        if not self.is_gather(axis):
            return 0.5 if self.uses(axis) else 0.25
        if self.step(axis) and axis not in self.irregular:
            return 0.75 * max(self.step(axis), 2)
        return lanes * (1.3 if abs(self.strides[axis]) >= 64 else 0.8)

    def dense_run(self, axes: Sequence[int], extents: Sequence[int]) -> int:
        """How many steps of some axes, given outermost first, go on with the same stride of at most two elements."""
        moving, run = [axis for axis in axes if extents[axis] > 1], 1
        for axis in reversed(moving):
            stride = self.strides[moving[-1]]
            if abs(stride) > 2 * self.itemsize or self.strides[axis] != stride * run:
                break
            run *= extents[axis]
        return run

    def is_gather(self, axis: int) -> bool:
        return self.strides[axis] not in (0, self.itemsize) or axis in self.irregular


def access(address: ix.Index, rank: int, itemsize: int) -> Access:
    address = ix.unclamped(address)[0]
    divided = (ix.positions(index) for atom, _ in address.terms for index in ix.operands(atom))
    return Access(tuple(map(address.coefficient, range(rank))), frozenset().union(*divided), itemsize)


@dataclass(frozen=True)
class Layouts:
    """The strategy of every step of `graph`, and which step of the `given` graph it is, unless it is a new copy."""

    given: Graph
    graph: Graph
    origins: dict[Value, Value]
    strategies: dict[Value, LoopOrder | MatrixAxes]
    results: dict[tuple[Value, int], Output]
    padded: set[Value]
    """What the matrix kernel reads or writes in place, several rows at a time."""
    twins: dict[Value, Twins]

    def memory_order(self, value: Value) -> tuple[int, ...]:
        """The axes of a computed value as they lie in memory, outermost first."""
        strategy = self.strategies[value]
        if isinstance(strategy, MatrixAxes):
            return strategy.batch + strategy.rows + strategy.columns
        return strategy.axes[: len(value.shape)]

    def strides(self, value: Value, part: int = 0) -> tuple[int, ...]:
        """Of a value that is held whole."""
        if isinstance(value, Input):
            return value.strides
        if output := self.results.get((value, part)):
            return output.value_strides
        return self.buffer(value, part, value.shape, _WIDEST_PADDED_ROW * (value in self.padded))[0]

    def whole_bytes(self, value: Value, part: int) -> int:
        padded = value in self.padded and (value, part) not in self.results
        return self.buffer(value, part, value.shape, _WIDEST_PADDED_ROW * padded)[1]

    def buffer(self, value: Value, part: int, extents: Shape, padded_bytes: float) -> tuple[tuple[int, ...], int]:
        """The strides and the size of memory for some of a computed value. Strides up to `padded_bytes` are padded."""
        strides, stride = [0] * len(extents), _itemsize(value.dtypes[part])
        for axis in reversed(self.memory_order(value)):
            if stride <= padded_bytes and stride % ALIASING_BYTES == 0 and extents[axis] > 1:
                stride += LINE_BYTES
            strides[axis] = stride
            stride *= extents[axis]
        return tuple(strides), stride

    def access(self, read: Read, rank: int) -> Access:
        address = ix.combine(zip(read.index, self.strides(read.source, read.part), strict=True))
        return access(address, rank, _itemsize(read.dtype))


def contiguous_run(
    axis: int,
    candidates: Sequence[int],
    extents: Sequence[int],
    accesses: list[Access],
    positions: Sequence[Access] = (),
) -> list[int]:
    """`axis` and the candidates that continue it in every access, so that one loop serves them. Innermost first.

    `positions` need to continue only if they move along the run.
    """
    run, length = [axis], extents[axis]
    while not any(axis in each.irregular for each in accesses):
        bound = [*accesses, *(each for each in positions if any(map(each.uses, run)))]
        continuing = (
            other
            for other in reversed(candidates)
            if other not in run
            and all(other not in a.irregular and a.strides[other] == a.strides[axis] * length for a in bound)
        )
        if (outer := next(continuing, None)) is None:
            break
        run.append(outer)
        length *= extents[outer]
    return run


def vector_run(
    axis: int,
    candidates: Sequence[int],
    extents: Sequence[int],
    elements: tuple[Element, ...],
    reads: Mapping[Read, Access],
    results: Sequence[Access] = (),
) -> list[int]:
    """The contiguous run of a fused loop. What only a rim reads does not end it (see `loops.lumping`)."""
    needed, leaves = shares(elements), nodes.formula(elements)
    common = [each for read, each in reads.items() if needed.get(read, 1) > _RARE_SHARE]
    positions = [access(leaf.index, len(extents), 1) for leaf in leaves if type(leaf) is Iota] if needed else []
    return contiguous_run(axis, candidates, extents, [*common, *results], positions)


def run_length(run: Sequence[int], tile: Sequence[int], whole: Sequence[int]) -> int:
    """Of a run, innermost first, within a tile. It ends with the first axis that the tile cuts."""
    length = 1
    for axis in run:
        length *= tile[axis]
        if tile[axis] < whole[axis]:
            break
    return length


def vector_lanes(target: Target, dtypes: Sequence[str]) -> int:
    """The lanes of a fused loop over these dtypes: a register of the widest, and no more than float32 would have."""
    return target.vector_bytes // max(4, *map(_itemsize, dtypes))


def _itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize
