"""Lower a phase to a task function: its tile loops, and a call for each step.

Every number and every address of a routine comes from a table, so phases of the same structure share their code,
and a new extent seldom needs any.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.nodes import Opaque, Read
from tilewise.loops import progress
from tilewise.loops.driver import is_running, leave_if_cancelled
from tilewise.loops.frame import Frame, Routine
from tilewise.loops.kernel import invocation
from tilewise.loops.matrix.calls import MatrixCalls
from tilewise.loops.operands import place
from tilewise.runtime.abi import WORD_BYTES, Job
from tilewise.schedule.plan import Clear, Compute, Loop, Multiply, Pack, Phase, Plan, Step
from tilewise.schedule.twins import Twins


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


class _TaskWriter(Frame):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.index, self.previous = (self.b.param(name, "int64") for name in ("index", "previous"))
        self.matrices = MatrixCalls(self)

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
        start = self.evaluate(loop.span.first)
        with self.tile(start + trip * size, size, self.evaluate(loop.span.last)):
            self.parallel(inner, loop.body, meter)

    def items(self, items: Sequence[Loop | Step], meter: progress.Meter | None) -> None:
        loops = sum(isinstance(item, Loop) for item in items)
        for item, following in itertools.zip_longest(items, items[1:]):
            match item:
                case Compute(twins=Twins()):
                    pass
                case Loop():
                    self.loop(item, meter, loops)
                case Compute(Opaque() as value):
                    self.call_back(item, value)
                case Compute() | Clear():
                    self.fused(item, following if isinstance(following, Compute) and following.twins else None)
                case Pack():
                    self.matrices.pack(item)
                case Multiply():
                    self.matrices.multiply(item)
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

    def fused(self, step: Compute | Clear, guest: Compute | None) -> None:
        call = invocation(step, self.plan.target, guest)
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
