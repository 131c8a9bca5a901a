"""Follow a plan's steps in order, and check that each finds its operands ready and has its result to itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Operation, Read, Reduce, Shape, bins
from tilewise.schedule.blocking import blocking
from tilewise.schedule.plan import (
    Buffer,
    Clear,
    Compute,
    Loop,
    Multiply,
    Pack,
    Partials,
    Phase,
    Plan,
    Space,
    Step,
    Storage,
)
from tilewise.schedule.regions import Region, Span
from tilewise.schedule.validate import iterations
from tilewise.schedule.validate.coverage import Swept, covered, sweep
from tilewise.schedule.validate.faults import InvalidPlanError
from tilewise.schedule.validate.iterations import Path, common_depth, depths, ends, is_whole, samples
from tilewise.schedule.validate.memory import check_layout, storages
from tilewise.target import LINE_BYTES


@dataclass
class _Contents:
    """What has been done to a storage. Its region moves with the loops in `home`, and it was first used in `phase`."""

    phase: int
    home: Path
    clear: tuple[Clear, Path] | None = None
    pack: tuple[Pack, Path] | None = None
    writes: list[tuple[Compute | Multiply, Path]] = field(default_factory=list)
    ready: dict[Path, Region] = field(default_factory=dict)
    """What the writes amount to for a reader that shares these loops with the last of them."""


def check_flow(plan: Plan) -> None:
    _Flow(plan).check()


class _Flow:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.contents: dict[Storage, _Contents] = {}
        self.results: dict[int, Buffer] = {}
        # An orbit repeats the same few spans in hundreds of steps, so no fact is established twice.
        self.known: set[object] = set()
        self.swept: dict[tuple[Region, Path, int], Swept] = {}

    def check(self) -> None:
        for number, phase in enumerate(self.plan.phases):
            self.parallel_loops(number, phase)
            for step, path in iterations.placed_steps(phase.body):
                try:
                    self.step(step, path, number)
                except InvalidPlanError as error:
                    name = self.plan.names.get(step.value, "a value")
                    raise InvalidPlanError(f"phase {number}, {type(step).__name__} of {name}: {error}") from None
        for number, output in enumerate(self.plan.graph.outputs):
            if output.value is not None:
                self.result(number)
        # Tasks that write the same bytes are a fault even if nothing reads them.
        for storage, contents in self.contents.items():
            if contents.writes and storage.space is not Space.THREAD:
                self.ready(storage, ())

    def result(self, number: int) -> None:
        if (buffer := self.results.get(number)) is None:
            raise InvalidPlanError(f"result {number} is never written")
        written = self.ready(buffer, ())
        if not all(map(is_whole, written, buffer.value.shape)):
            raise InvalidPlanError(f"only {_spell(written)} of result {number}, {list(buffer.extents)}, is written")

    def parallel_loops(self, number: int, phase: Phase) -> None:
        item = phase.body
        for _ in range(phase.parallel):
            if not isinstance(item, Loop) or not item.body or depths(item.span):
                raise InvalidPlanError(f"phase {number} does not start with {phase.parallel} loops of constant span")
            item = item.body[-1]
        if phase.threads < 1:
            raise InvalidPlanError(f"phase {number} has no threads")

    def is_new(self, *fact: object) -> bool:
        count = len(self.known)
        self.known.add(fact)
        return len(self.known) > count

    def step(self, step: Step, path: Path, phase: int) -> None:
        for depth in range(len(path)) if self.is_new(path) else ():
            self.loop(path[depth], path[:depth])
        for storage in storages(step):
            self.touch(storage, path, phase)
        limits = step.results[0].value.shape if isinstance(step, Clear) else step.value.extents
        self.fits("its region", step.region, step.extents, limits, path)
        match step:
            case Clear():
                self.clear(step, path, self.plan.phases[phase])
            case Pack():
                self.read(step, step.reads[0], step.source, path)
                self.pack(step, path, self.plan.phases[phase])
            case Multiply():
                self.read(step, step.reads[0], step.rows, path)
                self.panels(step, path)
                self.write(step, path, self.plan.phases[phase])
            case Compute():
                reads = step.reads
                if len(reads) != len(step.sources):
                    raise InvalidPlanError(f"it has {len(step.sources)} sources for {len(reads)} reads")
                for read, source in zip(reads, step.sources, strict=True):
                    self.read(step, read, source, path)
                self.write(step, path, self.plan.phases[phase])

    # Regions

    def loop(self, loop: Loop, path: Path) -> None:
        if not self.is_new(loop):
            return
        if loop.size < 1 or max(depths(loop.span), default=-1) >= len(path):
            raise InvalidPlanError(f"loop {loop.name} has no tiles, or depends on a loop that is not around it")
        for variables in samples([loop.span], path):
            first, last = ends(loop.span, variables)
            if first <= last and (first < 0 or last >= loop.extent):
                raise InvalidPlanError(f"loop {loop.name} runs over {first}..{last} of an axis of {loop.extent}")

    def fits(self, what: str, region: Region, extents: Shape, limits: Shape, path: Path) -> None:
        if not len(region) == len(extents) == len(limits):
            raise InvalidPlanError(f"{what} does not have {len(limits)} axes")
        for axis, (span, extent, limit) in enumerate(zip(region, extents, limits, strict=True)):
            deepest = max(depths(span), default=-1)
            if deepest >= len(path):
                raise InvalidPlanError(f"{what} depends on a loop that is not around the step")
            if self.is_new(span, extent, limit, path[: deepest + 1]):
                for variables in samples([span], path):
                    first, last = ends(span, variables)
                    if not 0 <= first <= last < limit:
                        raise InvalidPlanError(f"{what} is {first}..{last} on axis {axis}, which has {limit} positions")
                    if last - first >= extent:
                        raise InvalidPlanError(f"{what} is {first}..{last} on axis {axis}, but its extent is {extent}")

    def outside(self, index: Index, limit: int, region: Region, held: Span, path: Path) -> str | None:
        """Where an index into an axis of `limit` positions leaves the span `held`, if it does within `region`."""
        spans = {axis: region[axis] for axis in ix.positions(index)}
        if not self.is_new(index, limit, held, path, *spans.values()):
            return None
        for variables in samples([held, *spans.values()], path):
            low, high = iterations.reach(index, {axis: ends(span, variables) for axis, span in spans.items()})
            if not index.is_affine:
                # Bounds on divisions can be loose, and the graph never reads outside a value.
                low, high = max(low, 0), min(high, limit - 1)
            first, last = ends(held, variables)
            if low < first or high > last:
                return f"{low}..{high}, of which there is only {first}..{last}"
        return None

    def within(self, what: str, region: Region, held: Region, shape: Shape, path: Path) -> None:
        """`region` is known to lie in `shape`."""
        for axis, (span, outer, limit) in enumerate(zip(region, held, shape, strict=False)):
            if span is outer or is_whole(outer, limit):
                continue
            if miss := self.outside(ix.axis(0, limit), limit, (span,), outer, path):
                raise InvalidPlanError(f"{what} on axis {axis} at {miss}")

    def sweep(self, region: Region, path: Path, open_loops: int) -> Swept:
        if (key := (region, path, open_loops)) not in self.swept:
            self.swept[key] = sweep(*key)
        return self.swept[key]

    # Reads

    def touch(self, storage: Storage, path: Path, phase: int) -> None:
        if (contents := self.contents.get(storage)) is None:
            deepest = -1
            if isinstance(storage, Buffer):
                check_layout(storage, self.plan)
                self.fits(f"the region of {storage.name}", storage.region, storage.extents, storage.value.shape, path)
                deepest = max((depth for span in storage.region for depth in depths(span)), default=-1)
                if storage.space is Space.RESULT:
                    self.results[storage.position] = storage
            elif storage.space in (Space.ARGUMENT, Space.RESULT):
                raise InvalidPlanError(f"{storage.name} lies in the caller's memory")
            contents = self.contents[storage] = _Contents(phase, path[: deepest + 1])
        if storage.space is Space.THREAD and contents.phase != phase:
            raise InvalidPlanError(f"{storage.name} belongs to a thread of phase {contents.phase}, which has ended")
        if path[: len(contents.home)] != contents.home:
            raise InvalidPlanError(f"{storage.name} is used outside loop {contents.home[-1].name}, whose tile it holds")

    def ready(self, buffer: Storage, path: Path) -> Region:
        """The region of a buffer whose elements are final, for a step in these loops."""
        assert isinstance(buffer, Buffer)
        contents = self.contents[buffer]
        if not contents.writes:
            raise InvalidPlanError(f"{buffer.name} is needed before it is written")
        path = path[: common_depth(path, contents.writes[-1][1])]
        if path not in contents.ready:
            try:
                region = covered([self.sweep(s.region, at, common_depth(at, path)) for s, at in contents.writes])
            except InvalidPlanError as error:
                raise InvalidPlanError(f"{buffer.name} is not written exactly once: {error}") from None
            value = contents.writes[0][0].value
            # Which partial result took which terms does not matter, since all were cleared and all are merged.
            kept = 0 if isinstance(buffer.value, Partials) else len(value.shape)
            if not all(map(is_whole, region[kept:], value.extents[kept:])):
                raise InvalidPlanError(f"{buffer.name} is needed when it has only {_spell(region)} of its terms")
            contents.ready[path] = buffer.region if isinstance(buffer.value, Partials) else region[:kept]
        return contents.ready[path]

    def read(self, step: Step, read: Read, buffer: Buffer, path: Path) -> None:
        if (buffer.value, buffer.part) != (read.source, read.part):
            raise InvalidPlanError(f"{buffer.name} does not hold {self.plan.names.get(read.source)}, which it reads")
        held = buffer.region if buffer.space is Space.ARGUMENT else self.ready(buffer, path)
        for axis, (index, span, limit) in enumerate(zip(read.index, held, read.source.shape, strict=True)):
            if (plain := index.axis) and step.region[plain.position] is span:
                continue
            if is_whole(span, limit) and self.stays_inside(index, step.value.extents, limit):
                continue
            if miss := self.outside(index, limit, step.region, span, path):
                raise InvalidPlanError(f"it reads {buffer.name} on axis {axis} at {miss}")

    def stays_inside(self, index: Index, extents: Shape, limit: int) -> bool:
        low, high = iterations.reach(index, {axis: (0, extents[axis] - 1) for axis in ix.positions(index)})
        return low >= 0 and high < limit

    def panels(self, step: Multiply, path: Path) -> None:
        if (found := self.contents[step.columns].pack) is None:
            raise InvalidPlanError(f"{step.columns.name} is needed before it is packed")
        (pack, home), axes = found, step.axes
        used = axes.batch + axes.columns + axes.depth
        if sorted(used + axes.rows) != list(range(len(step.region))):
            raise InvalidPlanError("its groups of axes are not those of the contraction")
        groups = [(a.batch, a.rows, a.columns, a.depth, a.left_has_columns) for a in (axes, pack.axes)]
        if (
            (pack.value, groups[1]) != (step.value, groups[0])
            or path[: len(home)] != home
            or any((pack.region[a], pack.extents[a]) != (step.region[a], step.extents[a]) for a in used)
        ):
            raise InvalidPlanError(f"{step.columns.name} was packed for another tile")

    # Writes

    def pack(self, step: Pack, path: Path, phase: Phase) -> None:
        panels, axes, home = step.destination, step.axes, path
        width = blocking(self.plan.target, step.value.dtypes[0]).columns
        padded = -(-math.prod(step.extents[axis] for axis in axes.columns) // width) * width
        others = math.prod(step.extents[axis] for axis in axes.batch + axes.depth)
        needed_bytes = padded * others * np.dtype(step.value.dtypes[0]).itemsize + axes.seeks_zeros * LINE_BYTES
        if needed_bytes > panels.nbytes:
            raise InvalidPlanError(f"{panels.name} needs {needed_bytes} bytes, but has {panels.nbytes}")
        if step.shares != 1:
            home = path[:-1]
            moves = any(len(home) in depths(span) for span in step.region)
            if not path or path[-1].size != 1 or not is_whole(path[-1].span, step.shares) or moves:
                raise InvalidPlanError(f"its loop does not run over its {step.shares} shares of one tile")
        if panels.space is Space.SHARED and phase.threads > 1 and phase.parallel and home:
            raise InvalidPlanError(f"several tasks write the same bytes of {panels.name}")
        self.contents[panels].pack = step, home

    def clear(self, step: Clear, path: Path, phase: Phase) -> None:
        for buffer in step.results:
            value = buffer.value.of if isinstance(buffer.value, Partials) else buffer.value
            if value is not step.value:
                raise InvalidPlanError(f"{buffer.name} does not hold its value")
            self.within(f"it clears {buffer.name}", step.region, buffer.region, buffer.value.shape, path)
            self.apart(step, buffer, path, phase)
            contents = self.contents[buffer]
            contents.clear, contents.writes, contents.ready = (step, path), [], {}
        self.parts(step.results, step.value)

    def parts(self, buffers: Sequence[Buffer], value: Operation) -> None:
        if [buffer.part for buffer in buffers] != list(range(len(value.dtypes))):
            raise InvalidPlanError(f"it does not have a buffer for each of its {len(value.dtypes)} parts, in order")

    def write(self, step: Compute | Multiply, path: Path, phase: Phase) -> None:
        value, kept = step.value, len(step.value.shape)
        self.parts(step.results, value)
        if not all(is_whole(step.region[axis], value.extents[axis]) for axis in value.indivisible):
            raise InvalidPlanError("it divides an axis that it needs whole")
        if bins(value) and not step.accumulate:
            raise InvalidPlanError("it scatters without accumulating, which leaves empty bins unwritten")
        for buffer in step.results:
            if not _belongs_in(step, buffer):
                raise InvalidPlanError(f"{buffer.name} does not hold its value")
            self.within(f"it writes {buffer.name}", step.region, buffer.region[len(step.slot) :], value.shape, path)
            if step.accumulate:
                self.accumulate(step, buffer, path)
            elif step.slot or not all(map(is_whole, step.region[kept:], value.extents[kept:])):
                raise InvalidPlanError(f"it overwrites {buffer.name} with only some of the terms")
            self.apart(step, buffer, path, phase)
            contents = self.contents[buffer]
            contents.writes.append((step, path))
            contents.ready = {}

    def accumulate(self, step: Compute | Multiply, buffer: Buffer, path: Path) -> None:
        if (found := self.contents[buffer].clear) is None:
            raise InvalidPlanError(f"it accumulates into {buffer.name}, which was not cleared")
        (clear, at), kept = found, len(step.value.shape)
        shared = common_depth(at, path)
        cleared = covered([self.sweep(clear.region, at, shared)])
        if not step.slot:
            self.within(f"it needs {buffer.name} cleared", step.region, cleared, step.value.shape, path)
        elif not all(map(is_whole, cleared, buffer.value.shape)):
            raise InvalidPlanError(f"only {_spell(cleared)} of {buffer.name} was cleared")
        terms = self.sweep(step.region, path, shared).region[kept:]
        if any(map(depths, terms)):
            raise InvalidPlanError(f"{buffer.name} is cleared again inside a loop over its terms")
        for slot in step.slot:
            count = buffer.value.shape[0]
            if max(ix.positions(slot), default=-1) >= 2 * len(path):
                raise InvalidPlanError(f"its slot in {buffer.name} depends on a loop that is not around it")
            positions = {n: (0, path[n // 2].extent - 1) for n in ix.positions(slot)}
            low, high = iterations.reach(slot, positions)
            if low < 0 or high >= count:
                raise InvalidPlanError(f"its slot in {buffer.name} is {low}..{high}, but there are {count}")

    def apart(self, step: Clear | Compute | Multiply, buffer: Buffer, path: Path, phase: Phase) -> None:
        """Each parallel loop moves a write along an axis of the buffer, unless the buffer is the thread's own."""
        if buffer.space is Space.ARGUMENT:
            raise InvalidPlanError(f"it writes to argument {buffer.position}")
        if buffer.space is Space.THREAD or phase.threads == 1 or not phase.parallel:
            return
        loops = phase.parallel_loops
        kept, slot = (len(step.region), ()) if isinstance(step, Clear) else (len(step.value.shape), step.slot)
        if list(path[: len(loops)]) != loops or any(map(depths, buffer.region)):
            raise InvalidPlanError(f"several tasks write the same bytes of {buffer.name}")
        for depth, axes in self.sweep(step.region, path, 0).axes_of.items():
            if depth < len(loops) and max(axes) >= kept and not (slot and _numbers_tiles(slot[0], path[depth], depth)):
                raise InvalidPlanError(f"the tasks of loop {path[depth].name} write the same bytes of {buffer.name}")


def _belongs_in(step: Compute | Multiply, buffer: Buffer) -> bool:
    """A buffer takes its own value, partial results of it, or the merge of all those."""
    value, held = step.value, buffer.value
    if isinstance(held, Partials):
        return held.of is value and len(step.slot) == 1
    if held is value or step.slot:
        return not step.slot
    if not isinstance(value, Reduce) or not isinstance(term := value.elements[0], Read):
        return False
    partials, (*kept, slot) = term.source, ix.axes(value.extents)
    reducers = [fold.reducer for fold in held.folds] if isinstance(held, Reduce) else ["sum"]
    return (
        isinstance(partials, Partials)
        and (partials.of, partials.shape) == (held, value.reduced + value.shape)
        and [fold.reducer for fold in value.folds] == reducers
        and value.elements == tuple(Read(partials, (slot, *kept), part) for part in range(len(held.dtypes)))
    )


def _numbers_tiles(slot: Index, loop: Loop, depth: int) -> bool:
    """Whether an index differs between any two iterations of a loop of constant span."""
    match slot:
        case Index(((ix.Axis(position), 1),)):
            return position == 2 * depth
        case Index(((ix.Quotient(Index(((ix.Axis(position), 1),)), divisor), 1),)):
            return position == 2 * depth and divisor <= loop.size
    return iterations.trips(loop, {}) == 1


def _spell(region: Region) -> str:
    return f"[{', '.join(map(str, region))}]"
