"""Lower a phase to a task function: its tile loops, and a call for each step.

Every number and every address of a routine comes from a table, so phases of the same structure share their code,
and a new extent seldom needs any.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Opaque, Read
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.loops import progress
from tilewise.loops.driver import is_running, leave_if_cancelled
from tilewise.loops.indices import evaluate_index
from tilewise.loops.kernel import Kernel, coalesce, invocation, lengths
from tilewise.loops.matrix import MatrixRoutine
from tilewise.loops.matrix.pack import SHORT_STRETCH
from tilewise.loops.operands import Base, Place, place
from tilewise.runtime.abi import WORD_BYTES, Job
from tilewise.schedule.blocking import blocking
from tilewise.schedule.plan import Buffer, Clear, Compute, Loop, Multiply, Pack, Phase, Plan, Space, Step, Storage
from tilewise.schedule.sizing import product
from tilewise.schedule.triangle import computed_share
from tilewise.target import LINE_BYTES

Routine = Kernel | MatrixRoutine

_LONG_RUN_BYTES = 1024
_MANY_ROWS = 96
"""Beside so many, the wait for each column hardly shows."""


class Task(NamedTuple):
    """The code of a phase. A routine in `numbers` stands for its address."""

    function: ir.Function
    numbers: list[int | Routine]
    tasks: int


def lower_phase(phase: Phase, plan: Plan) -> Task:
    return _TaskWriter(plan).write(phase)


def opaque_values(plan: Plan) -> list[Opaque]:
    """The values that call back into Python, in the order by which the code numbers them."""
    return [value for value in plan.names if isinstance(value, Opaque)]


def _trips(loop: Loop) -> int:
    return -(-(loop.span.last.offset - loop.span.first.offset + 1) // loop.size)


class _TaskWriter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.b = plan, Builder()
        self.job, self.table, self.scratch = (self.b.param(name, "ptr") for name in ("job", "numbers", "scratch"))
        self.index, self.previous = (self.b.param(name, "int64") for name in ("index", "previous"))
        self.numbers: list[int | Routine] = []
        self.variables: list[Term] = []
        self.unfinished: list[Term] = []
        """For each open loop, whether another tile follows."""
        self.packs: dict[Storage, tuple[Pack, int]] = {}
        """The step that fills some panels, and the number of loops around it."""

    def write(self, phase: Phase) -> Task:
        loops = phase.parallel_loops
        tasks = math.prod(map(_trips, loops))
        seconds = phase.seconds / max(tasks, 1)
        meter = None
        if seconds >= progress.LEAST_SECONDS:
            meter = progress.Meter(self.b, self.job, self.number(min(round(1000 * seconds), 2**50)))
        self.parallel(loops, (phase.body,), meter)
        if meter is not None:
            meter.close()
        return Task(self.b.function("task"), self.numbers, tasks)

    def number(self, value: int | Routine) -> Term:
        self.numbers.append(value)
        return self.b.load(
            self.table, (len(self.numbers) - 1) * WORD_BYTES, "int64" if isinstance(value, int) else "ptr"
        )

    def evaluate(self, index: Index) -> Term:
        return evaluate_index(self.b, index, self.variables, self.number)

    @contextlib.contextmanager
    def tile(self, first: Term, size: Term, last: Term) -> Iterator[None]:
        self.variables += [first, self.b.minimum(first + size - 1, last)]
        self.unfinished.append(first + size <= last)
        yield
        del self.variables[-2:], self.unfinished[-1]

    def parallel(self, loops: Sequence[Loop], items: Sequence[Loop | Step], meter: progress.Meter | None) -> None:
        """Decode the task's index into the tiles of `loops`, the first of which is the last of `items`."""
        if not loops:
            self.items(items, meter)
            return
        b, (loop, *inner) = self.b, loops
        if len(items) > 1:
            below = self.number(math.prod(map(_trips, loops)))
            with b.when((self.previous < 0) | (self.index / below).ne(self.previous / below)):
                self.items(items[:-1], None)
        size = self.number(loop.size)
        trip = self.index / self.number(math.prod(map(_trips, inner))) % self.number(_trips(loop))
        with self.tile(self.evaluate(loop.span.first) + trip * size, size, self.evaluate(loop.span.last)):
            self.parallel(inner, loop.body, meter)

    def items(self, items: Sequence[Loop | Step], meter: progress.Meter | None) -> None:
        loops = sum(isinstance(item, Loop) for item in items)
        for item in items:
            match item:
                case Loop():
                    self.loop(item, meter, loops)
                case Compute(Opaque() as value):
                    self.call_back(item, value)
                case Compute() | Clear():
                    self.fused(item)
                case Pack():
                    self.pack(item)
                case Multiply():
                    self.multiply(item)
        if meter is not None and not loops:
            meter.advance()

    def loop(self, loop: Loop, meter: progress.Meter | None, siblings: int) -> None:
        """`siblings` counts the loops of the body that it is in, with itself."""
        b, last, size = self.b, self.evaluate(loop.span.last), self.number(loop.size)
        position = b.declare(self.evaluate(loop.span.first), "first")
        more = b.declare((position <= last) & is_running(b, self.job), "more")
        share = meter.split(((last - position) / size + 1) * siblings) if meter else contextlib.nullcontext()
        with share, b.repeat(more):
            with self.tile(position, size, last):
                self.items(loop.body, meter)
            b.assign(position, position + size)
            b.assign(more, (position <= last) & is_running(b, self.job))

    def pointer(self, storage: Storage, offset: Index = ix.constant(0)) -> Term:  # noqa: B008
        if storage.space is Space.THREAD:
            return self.b.offset(self.scratch, self.evaluate(offset + storage.position))
        word: int = Job.ARENA
        if storage.space is Space.SHARED:
            offset += storage.position
        else:
            word += 1 + storage.position + len(self.plan.graph.inputs) * (storage.space is Space.RESULT)
        return self.b.offset(self.b.load(self.job, self.number(word * WORD_BYTES), "ptr"), self.evaluate(offset))

    def base(self, base: Base) -> Term:
        return self.evaluate(base.offset) if base.buffer is None else self.pointer(base.buffer, base.offset)

    def extent(self, factors: Sequence[Index]) -> Term:
        fixed = math.prod(factor.offset for factor in factors if not factor.terms)
        varying = (self.evaluate(factor) for factor in factors if factor.terms)
        return functools.reduce(operator.mul, varying, self.number(fixed))

    def fused(self, step: Compute | Clear) -> None:
        call = invocation(step, self.plan.target)
        self.b.call(
            self.number(call.kernel),
            *map(self.extent, call.extents),
            *map(self.base, call.bases),
            *map(self.number, call.strides),
            *([] if call.kernel.poll is None else [self.job]),
        )

    def call_back(self, step: Compute, value: Opaque) -> None:
        """Describe the tile and its arrays as `runtime.callbacks` expects."""
        b, sources = self.b, dict(zip(step.reads, step.sources, strict=True))
        places = [place(sources[read], read.index, step.region) for read in value.operands if isinstance(read, Read)]
        places.append(place(step.results[0], ix.axes(value.shape), step.region))
        words = [self.number(opaque_values(self.plan).index(value))]
        words += [self.evaluate(end) for span in step.region for end in (span.first, span.last)]
        for each in places:
            words += [self.base(each.base), *map(self.number, each.access.strides)]
        leave_if_cancelled(b, self.job)  # The steps before it may have left its operands unfinished.
        b.call(b.load(self.job, Job.CALLBACK * WORD_BYTES, "ptr"), self.record(words))

    def record(self, words: Sequence[Term]) -> Term:
        memory = self.b.call_for("ptr", "stack", len(words) * WORD_BYTES)
        for position, word in enumerate(words):
            self.b.store(memory, position * WORD_BYTES, word)
        return memory

    def operand(self, step: Pack | Multiply, buffer: Buffer) -> Place:
        return place(buffer, step.reads[0].index, step.region)

    def walk(self, step: Pack | Multiply, axes: Sequence[int], operand: Place) -> Term:
        """Describe a group of axes as `matrix` expects."""
        return self.walk_of(self.runs(step, axes, operand))

    def runs(self, step: Pack | Multiply, axes: Sequence[int], operand: Place) -> list[tuple[Term, int]]:
        """The extent and the stride of each loop that some axes need, innermost first."""
        sizes = lengths(step.region, step.extents)
        groups = coalesce([axis for axis in axes if step.extents[axis] > 1], sizes, [operand.access])[::-1]
        runs = [(self.extent([sizes[axis] for axis in group]), operand.access.strides[group[-1]]) for group in groups]
        return runs or [(self.b.term(1), 0)]

    def walk_of(self, runs: Sequence[tuple[Term, int]]) -> Term:
        words = [self.b.term(len(runs)), functools.reduce(operator.mul, (extent for extent, _ in runs))]
        return self.record(words + [word for extent, stride in runs for word in (extent, self.number(stride))])

    def is_distant(self, storage: Storage) -> bool:
        """Whether it is likely to have left the core's own caches."""
        return storage.nbytes > self.plan.target.l2_bytes // 2

    def waits_for(self, step: Multiply, columns: Storage) -> bool:
        return self.is_distant(columns) and product(step.extents, step.axes.rows) < _MANY_ROWS

    def upcoming(self, step: Multiply) -> tuple[Term, Term, Term]:
        """The lines that the next packing of a step's panels reads. They count as none until its last use of these."""
        b, (pack, loops) = self.b, self.packs.get(step.columns, (None, 0))
        if pack is None or not loops or pack.source.space is Space.THREAD or not self.waits_for(step, pack.source):
            return self.table, self.table, b.term(0)
        source = self.operand(pack, pack.source)
        first, last = self.variables[2 * loops - 2 : 2 * loops]
        advance = (last - first + 1) * self.number(source.base.offset.coefficient(2 * loops - 2))
        axes = sorted(
            pack.axes.batch + pack.axes.columns + pack.axes.depth, key=lambda a: -abs(source.access.strides[a])
        )
        (extent, stride), *outer = self.runs(pack, axes, source)
        if abs(stride) < LINE_BYTES:
            extent, stride = (
                ((extent - 1) * self.number(abs(stride)) + 2 * LINE_BYTES - 1) / LINE_BYTES,
                LINE_BYTES * (stride // abs(stride or 1)),
            )
        walk = self.walk_of([(extent, stride), *outer])
        own, *inner = self.unfinished[loops - 1 :]
        now = functools.reduce(lambda so_far, more: so_far & ~more, inner, own)
        return b.offset(self.base(source.base), advance), walk, b.select(now, b.load(walk, WORD_BYTES, "int64"), 0)

    def sweep(self, step: Pack | Multiply) -> int:
        block = blocking(self.plan.target, step.value.dtypes[0])
        return block.depth(product(step.extents, step.axes.depth), step.axes.deep_rows)

    def is_deep_first(self, step: Pack | Multiply, operand: Place) -> bool:
        """Whether neighbours in the depth share cache lines."""
        moving = [abs(operand.access.strides[axis]) for axis in step.axes.depth if step.extents[axis] > 1]
        return (moving or [0])[-1] <= 2 * operand.access.itemsize

    def pack(self, step: Pack) -> None:
        axes, source = step.axes, self.operand(step, step.source)
        self.packs[step.destination] = step, len(self.unfinished)
        share: Operand = self.variables[-2] if step.shares > 1 else 0
        self.b.call(
            self.number(MatrixRoutine("pack", step.value.dtypes[0])),
            self.base(source.base),
            self.pointer(step.destination),
            *(self.walk(step, group, source) for group in (axes.batch, axes.columns, axes.depth)),
            self.number(self.sweep(step)),
            self.number(self.sweep(step) if self.is_deep_first(step, source) else SHORT_STRETCH),
            share,
            self.number(step.shares),
            self.job,
        )

    def multiply(self, step: Multiply) -> None:
        value, axes = step.value, step.axes
        block = blocking(self.plan.target, value.dtypes[0])
        source = self.operand(step, step.rows)
        result = place(step.results[0], ix.axes(value.shape), step.region, step.slot)
        deep_first, columns = self.is_deep_first(step, source), product(step.extents, axes.columns)
        # Rows that lie across the depth would thrash the cache, which a copy repays only if it is used again.
        copy_rows = not deep_first and columns > 2 * block.columns
        # The kernel follows long rows by itself, if there are panels enough.
        run_bytes = step.extents[axes.depth[-1]] * block.itemsize if axes.depth else 0
        streams = deep_first and run_bytes >= _LONG_RUN_BYTES and columns > 4 * block.columns
        self.b.call(
            self.number(MatrixRoutine("multiply", value.dtypes[0])),
            self.base(source.base),
            self.pointer(step.columns),
            self.base(result.base),
            *(self.walk(step, group, source) for group in (axes.batch, axes.rows, axes.depth)),
            *(self.walk(step, group, result) for group in (axes.batch, axes.rows, axes.columns)),
            *self.upcoming(step),
            self.number(self.sweep(step)),
            self.number(block.cached_columns(self.sweep(step), columns)),
            self.number(int(copy_rows)),
            self.number(int(self.is_distant(step.rows) and not streams)),
            self.number(int(self.waits_for(step, step.columns))),
            self.number(int(step.accumulate)),
            self.number(int(computed_share(value, axes, step.region, step.extents, block) < 1)),
            self.job,
        )
