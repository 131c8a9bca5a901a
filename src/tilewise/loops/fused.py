"""Write a kernel as explicit vector loops.

Each unrolled loop has one beside it for the remainder, in which a mask guards the last vector.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from tilewise import ir
from tilewise.graph.nodes import Fold
from tilewise.graph.reducers import REDUCERS, initial_numbers
from tilewise.ir import Const, InplaceMode, LoopKind
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.loops.crossing import Crossing
from tilewise.loops.driver import leave_if_cancelled
from tilewise.loops.formulas import Formulas, Known
from tilewise.loops.interior import holds, interior
from tilewise.loops.kernel import Kernel
from tilewise.loops.memory import Memory, Point, lanes_of
from tilewise.loops.operands import Fetch
from tilewise.loops.passes import Hoist, Simplify, Unroll
from tilewise.loops.rarely import BranchRarely
from tilewise.loops.staggering import Stagger
from tilewise.loops.vector_math import ExpandMath
from tilewise.target import Target

State = list[Term]


def fused_function(kernel: Kernel, target: Target) -> ir.Function:
    writer = _Writer(kernel, target)
    writer.kept_loops(Point())
    function = writer.b.function("fused")
    read_only = [base.expr for base in writer.memory.bases[: writer.memory.first_written]]
    stagger = [Stagger(read_only, target.registers)] if kernel.staggered else []
    for rewrite in (ExpandMath(target), Simplify(), Hoist(read_only), Unroll(), *stagger, BranchRarely(target)):
        function = rewrite.apply(function, InplaceMode.ALLOW)
    return function


def _by_fold(state: Sequence[Term], folds: Sequence[Fold]) -> list[tuple[Fold, State]]:
    parts = iter(state)
    return [(fold, [next(parts) for _ in fold.terms]) for fold in folds]


def _chosen(number: Term, choices: Sequence[Term]) -> Term:
    found = choices[0]
    for place, choice in enumerate(choices[1:], start=1):
        found = number.builder.select(number.eq(place), choice, found)
    return found


def _whole_rounds(stop: Term, width: int) -> Term:
    """Where they end. Only a loop of known length has a width that is no power of two."""
    if isinstance(stop.expr, Const):
        return stop.builder.term(stop.expr.value // width * width)
    return stop & -width


class _Writer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.b = kernel, Builder()
        self.lanes, self.rank = kernel.lanes, kernel.kept + kernel.reduced
        self.extents = [self.b.param(f"extent{axis}", "int64") for axis in range(self.rank)]
        for axis, length in kernel.lengths:
            self.extents[axis] = self.b.term(length)
        self.memory = Memory(self.b, kernel, self.extents, target)
        self.job = None if kernel.poll is None else self.b.param("job", "ptr")
        self.reduces_lanes = kernel.vector is not None and kernel.vector >= kernel.kept
        self.crossing = Crossing(self.b, kernel) if kernel.crossing else None
        self.formulas = Formulas(self.b, kernel, self.memory, target)

    def kind(self, axis: int) -> LoopKind:
        return LoopKind.STAGGERED if self.kernel.staggered and axis == self.rank - 1 else LoopKind.SEQUENTIAL

    @contextlib.contextmanager
    def loop(self, axis: int, start: Operand, stop: Term, step: int = 1, plain: bool = False) -> Iterator[Term]:
        """A loop over an axis. The one that polls runs in stretches, so that its body is as it would be otherwise."""
        b, poll = self.b, self.kernel.poll
        kind = LoopKind.SEQUENTIAL if plain else self.kind(axis)
        if self.job is None or poll is None or poll[0] != axis:
            with b.loop(start, stop, step, kind=kind) as counter:
                yield counter
            return
        points = functools.reduce(operator.mul, self.extents[axis + 1 :], b.term(step))
        length = (poll[1] / b.maximum(points, 1) + 1) * step
        with b.loop(start, stop, length, "stretch") as first:
            leave_if_cancelled(b, self.job)
            with b.loop(first, b.minimum(first + length, stop), step, kind=kind) as counter:
                yield counter

    def kept_loops(self, point: Point) -> None:
        b, kernel, axis = self.b, self.kernel, len(point.counters)
        if kernel.choice is not None and point.bins is None and axis == kernel.kept - (kernel.vector is not None):
            known = self.formulas.of_choice(kernel.choice, point)
            chosen = known[kernel.choice.bin]
            with b.when(chosen < known[kernel.choice.bins]):
                offsets = ((chosen * known[stride]).cast("int64") for stride in kernel.choice.strides)
                self.kept_loops(point._replace(bins=tuple(offsets)))
            return
        if kernel.splits.branches and axis == kernel.splits.depth and not point.answers:
            for case in kernel.splits.branches:
                with b.when(holds(self.memory, point, case)):
                    self.kept_loops(point.knowing(case))
            return
        if axis == kernel.kept:
            self.finish(point)
            return
        if axis == kernel.vector and self.crossing and not point.stretches:
            self.in_stretches(point, self.crossing)
            return
        if axis == kernel.vector:
            point = self.memory.with_turned(point, b.term(True, "bool"))
        innermost_scalar = kernel.kept - 1 - (kernel.vector == kernel.kept - 1)
        width = self.lanes if axis == kernel.vector else 1
        copies = kernel.copies if axis == kernel.vector else kernel.block if axis == innermost_scalar else 1
        if width * copies == 1:
            with self.loop(axis, *self.bounds(point)) as counter:
                self.kept_loops(point.at(counter))
            return

        def rounds(point: Point, start: Term, stop: Term) -> None:
            # A short formula needs no interleaving to keep the processor busy, and a full block has no registers left.
            kind = LoopKind.JAMMED if width == 1 and copies * kernel.copies > 4 else LoopKind.UNROLLED
            with self.loop(axis, start, stop, width * copies) as counter, b.unrolled(copies, kind) as copy:
                self.kept_loops(point.at(counter + copy * width)._replace(copy=copy))

        def rest(start: Term, stop: Term) -> None:
            with self.remainder(axis, start, stop, width) as counter:
                self.kept_loops(self.masked(point, counter, stop) if width > 1 else point.at(counter))

        self.in_rounds(point, self.bounds(point), width * copies, rounds, rest)

    def in_rounds(
        self,
        point: Point,
        bounds: tuple[Term, Term],
        width: int,
        rounds: Callable[[Point, Term, Term], None],
        rest: Callable[[Term, Term], None],
    ) -> None:
        """Divide the next loop, in order, into whole rounds of `width` and the rest. Each is written once."""
        b, (first, stop) = self.b, bounds
        cases = self.kernel.splits.interiors or (() if self.kernel.anchor is None else ((),))
        if len(point.counters) != self.kernel.vector or not cases:
            rounds(point, first, done := _whole_rounds(stop, width))
            rest(done, stop)
            return
        cases, edges = tuple(self.formulas.relevant(case, point) for case in cases), [first]
        for case in cases:
            edges += interior(self.memory, point, case, (edges[-1], stop), width)
        with b.loop(0, len(cases) + 1, name="gap") as gap:
            rest(_chosen(gap, edges[::2]), _chosen(gap, [*edges[1::2], stop]))
            for number, (case, start, done) in enumerate(zip(cases, edges[1::2], edges[2::2], strict=True)):
                rounds(
                    point.knowing(case)._replace(interior=start < done), start, b.select(gap.eq(number), done, start)
                )

    def remainder(self, axis: int, start: Term, stop: Term, step: int) -> contextlib.AbstractContextManager[Term]:
        """On the rim it is a whole row, which may take long."""
        has_rim = bool(self.kernel.splits.interiors)
        return self.loop(axis, start, stop, step, plain=True) if has_rim else self.b.loop(start, stop, step)

    def in_stretches(self, point: Point, crossing: Crossing) -> None:
        """The last two loops, in stretches after which the guest's states go into its results."""
        b, guest, first = self.b, self.kernel.guest, self.memory.first_written
        across, along = self.extents[-2:]
        with b.loop(0, along, crossing.length, "stretch") as j0, b.loop(0, across, crossing.height, "stretch") as i0:
            j1, i1 = b.minimum(j0 + crossing.length, along), b.minimum(i0 + crossing.height, across)
            crossing.clear(initial_numbers(guest), j1 - j0)
            self.kept_loops(point._replace(stretches={self.rank - 2: (i0, i1), self.rank - 1: (j0, j1)}))
            with b.loop(j0, j1, name="j") as j:
                state = self.merge_lanes([crossing.load(j - j0)], guest)
                own = point.at(i0).at(j)
                earlier = [self.memory.load(first + n, term.dtype, own) for n, term in enumerate(state)]
                for number, term in enumerate(self.merge(earlier, state, guest)):
                    self.memory.store(first + number, term, own)

    def bounds(self, point: Point) -> tuple[Term, Term]:
        """Of the next loop."""
        axis = len(point.counters)
        return point.stretches.get(axis) or (self.b.term(0), self.extents[axis])

    def masked(self, point: Point, counter: Term, stop: Term) -> Point:
        valid = self.b.minimum(stop - counter, self.lanes)
        return point.at(counter)._replace(valid=valid, mask=self.b.ramp(self.lanes, "int32") < valid.cast("int32"))

    def finish(self, point: Point) -> None:
        """Compute and store the results at one point of the kept axes."""
        kernel = self.kernel
        # A single term is a state already, if it is to be merged into another.
        if not kernel.folds[0].reducer or (kernel.accumulate and not kernel.reduced):
            known = self.formulas.values(point)
            state = [known[term] for term in kernel.terms]
        else:
            state = self.reduce_lanes(point) if self.reduces_lanes else self.reduce(point, None)
        if kernel.accumulate:
            earlier = [
                self.memory.load(self.memory.first_result + n, term.dtype, point) for n, term in enumerate(state)
            ]
            state = self.merge(earlier, state, kernel.folds)
        if not kernel.running:
            self.memory.store_all(state, point)

    def merge(self, first: State, second: State, folds: Sequence[Fold]) -> State:
        pairs = zip(_by_fold(first, folds), _by_fold(second, folds), strict=True)
        return [term for (fold, x), (_, y) in pairs for term in REDUCERS[fold.reducer].merge(self.b, x, y)]

    def reduce_lanes(self, point: Point) -> State:
        """Reduce with the vector on a reduced axis, and then merge the copies and the lanes."""
        b, lanes, copies, terms = self.b, self.lanes, self.kernel.copies, self.kernel.terms
        size = 8 * lanes
        slots = b.call_for("ptr", "stack", copies * len(terms) * size)
        with b.unrolled(copies) as copy:
            for number, term in enumerate(self.reduce(point, copy)):
                b.store(slots, (copy * len(terms) + number) * size, term)
        states = [
            [b.load(slots, (copy * len(terms) + n) * size, term.dtype, lanes) for n, term in enumerate(terms)]
            for copy in range(copies)
        ]
        return self.merge_lanes(states, self.kernel.folds)

    def merge_lanes(self, states: list[State], folds: Sequence[Fold]) -> State:
        b, lanes = self.b, self.lanes
        while len(states) > 1:
            states = [self.merge(x, y, folds) for x, y in zip(states[::2], states[1::2], strict=True)]
        (state,) = states
        while lanes > 1:
            lanes //= 2
            low, high = ([lanes_of(b, term, start, lanes) for term in state] for start in (0, lanes))
            state = self.merge(low, high, folds)
        return state

    def reduce(self, point: Point, copy: Term | None) -> State:
        b, kernel = self.b, self.kernel

        def variable(number: float, dtype: str) -> Term:
            # A running sum starts with its first term, which only a negative zero leaves as it is.
            number = -0.0 if kernel.running and number == 0 and dtype[0] == "f" else number
            return b.declare(b.term(number, dtype).broadcast(self.lanes), "acc")

        state = [variable(n, term.dtype) for n, term in zip(initial_numbers(kernel.folds), kernel.terms, strict=True)]
        sums = [acc for fold, (acc, *_) in _by_fold(state, kernel.folds) if fold.reducer == "sum"]
        sums = [acc for acc in sums if acc.dtype[0] == "f"]
        totals = [(acc, variable(0, acc.dtype), variable(0, acc.dtype)) for acc in sums] if kernel.flush else []

        def flush() -> None:
            # Knuth's two-sum: `error` collects what each addition to `total` rounds away.
            for acc, total, error in totals:
                new = total + acc
                taken = new - total
                b.assign(error, error + ((total - (new - taken)) + (acc - taken)))
                b.assign(total, new)
                b.assign(acc, 0)

        self.reduced_loops(point, copy, functools.partial(self.step, state), flush)
        for acc, total, error in totals:
            # Once the total is infinite its error is NaN.
            b.assign(acc, b.select(error.eq(error), total + error, total))
        return state

    def reduced_loops(
        self, point: Point, copy: Term | None, step: Callable[[Point], None], flush: Callable[[], None]
    ) -> None:
        b, kernel, axis = self.b, self.kernel, len(point.counters)
        if axis == self.rank:
            step(point)
            return
        if kernel.splits.terms and axis == self.rank - 1:
            for counter, case in enumerate(kernel.splits.terms):
                step(point.at(b.term(counter)).knowing(case))
            return
        width = self.lanes * kernel.copies if axis == kernel.vector else 1
        if copy is not None and axis == kernel.vector:
            point = self.memory.with_turned(point, copy.eq(0))

        def run(start: Term, stop: Term, loop: Callable[..., contextlib.AbstractContextManager[Term]]) -> None:
            if copy is None or axis != kernel.vector:
                with loop(start, stop) as counter:
                    self.reduced_loops(point.at(counter), copy, step, flush)
                return

            def rounds(point: Point, start: Term, stop: Term) -> None:
                with loop(start, stop, width) as counter:
                    step(point.at(counter + copy * self.lanes))

            def rest(start: Term, stop: Term) -> None:
                with b.when(copy.eq(0)), self.remainder(axis, start, stop, self.lanes) as counter:
                    step(self.masked(point, counter, stop))

            self.in_rounds(point, (start, stop), width, rounds, rest)

        if kernel.flush is None or kernel.flush[0] != axis:
            run(*self.bounds(point), functools.partial(self.loop, axis))
            return
        length = kernel.flush[1] * width
        with self.loop(axis, 0, self.extents[axis], length, plain=True) as start:
            run(start, b.minimum(start + length, self.extents[axis]), functools.partial(b.loop, kind=self.kind(axis)))
            flush()

    def step(self, state: State, point: Point) -> None:
        b, kernel, known = self.b, self.kernel, self.formulas.values(point)
        updated = self.folded(state, kernel.folds, known)
        if self.crossing:
            position = point.counters[-1] - point.stretches[self.rank - 1][0]
            for part, fold in enumerate(kernel.guest):
                self.crossing.update(position, part, functools.partial(self.crossed, fold, known, point), point.copy)
        elif kernel.guest:
            updated = self.folded(updated, kernel.guest, known)
        updated = self.where_valid(updated, state, point) if self.reduces_lanes else updated
        for variable, new in zip(state, updated, strict=True):
            b.assign(variable, new)
        if kernel.running:
            self.memory.store_all(state, point)

    def crossed(self, fold: Fold, known: Known, point: Point, earlier: Term) -> Term:
        """A guest's fold has one number for its state."""
        (new,) = self.where_valid(self.folded([earlier], [fold], known), [earlier], point)
        return new

    def where_valid(self, new: State, old: State, point: Point) -> State:
        return new if point.mask is None else [self.b.select(point.mask, x, y) for x, y in zip(new, old, strict=True)]

    def folded(self, state: State, folds: Sequence[Fold], known: Known) -> State:
        """The state with the terms of one more point."""
        b, updated = self.b, list[Term]()
        for fold, parts in _by_fold(state, folds):
            reducer = REDUCERS[fold.reducer]
            if fold.reducer == "sum":
                updated.append(self.formulas.accumulate(parts[0], fold.terms[0], known))
            else:
                # Positions that are loaded are those of partial results, whose ranges may interleave.
                loaded = isinstance(last := fold.terms[-1], Fetch) and last.memory and reducer.positional
                merge = reducer.way_to_fold(fold.terms, in_order=self.kernel.reduced == 1 and not loaded)
                updated += merge(b, parts, [known[term] for term in fold.terms])
        return updated
