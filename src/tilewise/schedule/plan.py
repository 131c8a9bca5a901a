"""A plan: plain data that says what runs, in which loops, on which memory.

A plan is a sequence of phases, each a tree of tile loops with steps at its leaves. The loop at depth `d` of a phase
binds two variables, the first and the last position of its current tile: `index.Axis(2 * d)` and `Axis(2 * d + 1)`.
"""

from __future__ import annotations

import enum

import numpy as np

from tilewise import ir
from tilewise.graph import nodes
from tilewise.graph.index import Index
from tilewise.graph.nodes import Contract, Graph, Map, Opaque, Operation, Read, Reduce, Scan, Shape, Value
from tilewise.graph.symmetry import mirrored
from tilewise.schedule.layout import LoopOrder, MatrixAxes
from tilewise.schedule.regions import Region, Span, whole
from tilewise.schedule.twins import Twins
from tilewise.target import Target


class Space(enum.Enum):
    """Whose memory a buffer is, and so what its `position` means."""

    ARGUMENT = enum.auto()
    """The number of the program's argument."""
    RESULT = enum.auto()
    """The number of the program's result."""
    SHARED = enum.auto()
    """A byte offset in the arena."""
    THREAD = enum.auto()
    """A byte offset in each thread's part of the arena, which starts anew with each phase."""


class Partials(Value):
    """The states of a reduction over each of `shape[0]` ranges of its reduced axes, before they are merged."""

    of: Reduce | Contract

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self.of.dtypes


class Storage(ir.Node):
    """Memory that steps read and write."""

    name: str
    space: Space
    position: int
    nbytes: int


class Buffer(Storage):
    """Holds `region` of one part of `value`, which is never larger than `extents`. Its first element is at byte 0."""

    value: Value
    part: int
    region: Region
    extents: Shape
    strides: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return np.dtype(self.value.dtypes[self.part]).itemsize


class Panels(Storage):
    """Holds a tile of the operand with a contraction's columns, in the order in which the matrix kernel reads it."""


class Step(ir.Node):
    """Work on a `region` of the iteration space of `value`, which is never larger than `extents`."""

    value: Operation
    region: Region
    extents: Shape

    @property
    def operands(self) -> tuple[Storage, ...]:
        """The memory that it reads."""
        return ()

    @property
    def reads(self) -> list[Read]:
        """What it takes from each of the `operands` that are buffers. Those come first."""
        return []

    @property
    def written(self) -> tuple[Storage, ...]:
        raise NotImplementedError


def _with_mirrored(reads: list[Read], numbers: tuple[int, ...]) -> list[Read]:
    return [mirrored(read) if n in numbers else read for n, read in enumerate(reads)]


class Clear(Step):
    """Set the initial state of a reduction. The region is in the axes of the buffers, one for each part."""

    results: tuple[Buffer, ...]

    @property
    def written(self) -> tuple[Storage, ...]:
        return self.results


class Compute(Step):
    """A fused loop or an opaque call. `sources` has a buffer for each of its `reads`, and `results` one for each part.

    With `accumulate`, the result is merged into what the buffers hold. `slot` has the leading index into partials.
    `repeated` says that another step computes the same value, and that both must give the same bits.
    """

    value: Map | Reduce | Scan | Opaque
    order: LoopOrder
    sources: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    slot: tuple[Index, ...] = ()
    accumulate: bool = False
    repeated: bool = False
    mirrored: tuple[int, ...] = ()
    """The numbers of the reads that take the other half of a symmetric source."""
    twins: Twins | None = ir.field(default=None, ignored=True)
    """Of a guest, which runs in the loop of the step before it."""

    @property
    def operands(self) -> tuple[Storage, ...]:
        return self.sources

    @property
    def reads(self) -> list[Read]:
        return _with_mirrored(nodes.reads(self.value), self.mirrored)

    @property
    def woven(self) -> int | None:
        """The axis whose strands are all computed before any is stored. A tile with only some takes them in turn."""
        axis = self.order.woven
        return axis if axis is not None and self.region[axis] is whole(self.value.shape[axis]) else None

    @property
    def written(self) -> tuple[Storage, ...]:
        return self.results


class Pack(Step):
    """Copy a tile of the operand that has the columns into panels.

    The spans of the rows, which it lacks, are the single position 0. With `shares` above 1, the innermost loop runs
    over `range(shares)`, and each iteration packs that share of the panels. `mirrored` is as in `Compute`.
    """

    value: Contract
    axes: MatrixAxes
    source: Buffer
    destination: Panels
    shares: int = 1
    mirrored: tuple[int, ...] = ()

    @property
    def operands(self) -> tuple[Storage, ...]:
        return (self.source,)

    @property
    def reads(self) -> list[Read]:
        return _with_mirrored([self.axes.column_operand(self.value)], self.mirrored)

    @property
    def written(self) -> tuple[Storage, ...]:
        return (self.destination,)


class Multiply(Step):
    """The matrix kernel, which reads the rows where they lie. Its last three fields are as in `Compute`."""

    value: Contract
    axes: MatrixAxes
    rows: Buffer
    columns: Panels
    results: tuple[Buffer]
    slot: tuple[Index, ...] = ()
    accumulate: bool = False
    mirrored: tuple[int, ...] = ()

    @property
    def operands(self) -> tuple[Storage, ...]:
        return self.rows, self.columns

    @property
    def reads(self) -> list[Read]:
        return _with_mirrored([self.axes.row_operand(self.value)], self.mirrored)

    @property
    def written(self) -> tuple[Storage, ...]:
        return self.results


class Loop(ir.Node):
    """Run `body` on tiles of `size` positions from the start of `span`. The last may be short, and the span empty.

    `extent` is that of the whole axis, and so of the loop's two variables.
    """

    name: str
    span: Span
    size: int
    extent: int
    body: tuple[Loop | Step, ...]


class Phase(ir.Node):
    """Work that ends before the next phase starts.

    The outermost `parallel` loops have constant spans, and each is the last item of the one around it. Each of their
    combined iterations is a task, and at most `threads` threads take them. What lies between those loops is run by
    each thread that comes to need it. Thread `t` has `thread_bytes` from `scratch_offset + t * thread_bytes`.
    """

    body: Loop | Step
    parallel: int = 0
    threads: int = 1
    thread_bytes: int = 0
    scratch_offset: int = 0
    seconds: float = 0.0
    """The cost model's estimate."""

    @property
    def parallel_loops(self) -> list[Loop]:
        loops, item = [], self.body
        for _ in range(self.parallel):
            assert isinstance(item, Loop)
            loops.append(item)
            item = item.body[-1]
        return loops

    @property
    def is_triangular(self) -> bool:
        """Whether the tasks of its one parallel loop get ever shorter, as each runs over the tiles after its own."""
        inside = ir.walk(self.body, enter=lambda node: isinstance(node, Loop)) if self.parallel == 1 else ()
        return any(isinstance(node, Loop) and node.span.loops and not node.span.last.terms for node in inside)


class Plan(ir.Node):
    """How to run `graph`, whose operations are the steps, within `budget_bytes`.

    `source` is the program as it was written, with its einsums split into pairs. `peak_bytes` covers the arena,
    and the work space that opaque functions allocate for themselves.
    `roles` says, in words, how each value relates to the tile loops of each nest that computes it.
    """

    source: Graph
    graph: Graph
    phases: tuple[Phase, ...]
    peak_bytes: int
    budget_bytes: int
    target: Target
    names: dict[Value, str]
    roles: dict[Value, tuple[str, ...]]

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)
