"""Write a kernel as explicit vector loops.

Each unrolled loop is followed by one for the remainder, in which a mask guards the last vector.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from tilewise import ir
from tilewise.graph.nodes import Apply, Element, Fold, Literal
from tilewise.graph.reducers import REDUCERS, initial_numbers
from tilewise.graph.scalar import OPS
from tilewise.ir import InplaceMode, LoopKind
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.loops.branches import Arm, by_arm
from tilewise.loops.crossing import Crossing
from tilewise.loops.division import divided, worth_multiplying
from tilewise.loops.driver import leave_if_cancelled
from tilewise.loops.kernel import Kernel
from tilewise.loops.memory import Memory, Point, lanes_of
from tilewise.loops.operands import Division, Fetch
from tilewise.loops.passes import Hoist, Simplify, Unroll
from tilewise.loops.staggering import Stagger
from tilewise.loops.vector_math import ExpandMath
from tilewise.loops.vector_math.floats import Floats
from tilewise.target import Target

State = list[Term]


def fused_function(kernel: Kernel, target: Target) -> ir.Function:
    writer = _Writer(kernel, target)
    writer.kept_loops(Point())
    function = writer.b.function("fused")
    read_only = [base.expr for base in writer.memory.bases[: writer.memory.first_written]]
    stagger = [Stagger(read_only)] if kernel.staggered else []
    for rewrite in (ExpandMath(target.fma), Simplify(), Hoist(read_only), Unroll(), *stagger):
        function = rewrite.apply(function, InplaceMode.ALLOW)
    return function


def _by_fold(state: Sequence[Term], folds: Sequence[Fold]) -> list[tuple[Fold, State]]:
    parts = iter(state)
    return [(fold, [next(parts) for _ in fold.terms]) for fold in folds]


class _Writer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.b = kernel, Builder()
        self.lanes, self.rank = kernel.lanes, kernel.kept + kernel.reduced
        self.extents = [self.b.param(f"extent{axis}", "int64") for axis in range(self.rank)]
        self.memory = memory = Memory(self.b, kernel, self.extents, target)
        self.job = None if kernel.poll is None else self.b.param("job", "ptr")
        self.reduces_lanes = kernel.vector is not None and kernel.vector >= kernel.kept
        self.multiplied = worth_multiplying(kernel.formulas) if target.fma and self.lanes > 1 else set()
        self.crossing = Crossing(self.b, kernel) if kernel.crossing else None
        self.arms = by_arm(kernel.formulas)
        self.wide: set[ir.Node] = set()
        """The nodes that differ from lane to lane."""
        for node in ir.walk((kernel.formulas, kernel.choice)):
            if (type(node) is Fetch and memory.has_lanes(node.number)) or not self.wide.isdisjoint(ir.children(node)):
                self.wide.add(node)

    def kind(self, axis: int) -> LoopKind:
        return LoopKind.STAGGERED if self.kernel.staggered and axis == self.rank - 1 else LoopKind.SEQUENTIAL

    @contextlib.contextmanager
    def loop(self, axis: int, start: Operand, stop: Term, step: int = 1, blocks: bool = False) -> Iterator[Term]:
        """A loop over an axis. The one that polls runs in stretches, so that its body is as it would be otherwise."""
        b, poll = self.b, self.kernel.poll
        name, kind = ("block", LoopKind.SEQUENTIAL) if blocks else ("i", self.kind(axis))
        if self.job is None or poll is None or poll[0] != axis:
            with b.loop(start, stop, step, name, kind) as counter:
                yield counter
            return
        points = functools.reduce(operator.mul, self.extents[axis + 1 :], b.term(step))
        length = (poll[1] / b.maximum(points, 1) + 1) * step
        with b.loop(start, stop, length, "stretch") as first:
            leave_if_cancelled(b, self.job)
            with b.loop(first, b.minimum(first + length, stop), step, name, kind) as counter:
                yield counter

    def kept_loops(self, point: Point) -> None:
        b, kernel, axis = self.b, self.kernel, len(point.counters)
        if kernel.choice is not None and point.bins is None and axis == kernel.kept - (kernel.vector is not None):
            known: dict[ir.Node, Term] = {}
            self.define(list(ir.walk(ir.children(kernel.choice))), known, point, frozenset())
            chosen = known[kernel.choice.bin]
            with b.when(chosen < known[kernel.choice.bins]):
                offsets = ((chosen * known[stride]).cast("int64") for stride in kernel.choice.strides)
                self.kept_loops(point._replace(bins=tuple(offsets)))
            return
        if axis == kernel.kept:
            self.finish(point)
            return
        if axis == kernel.vector and self.crossing and not point.stretches:
            self.in_stretches(point, self.crossing)
            return
        if axis == kernel.vector:
            point = self.memory.with_turned(point, b.term(True, "bool"))
        first, extent = self.bounds(point)
        innermost_scalar = kernel.kept - 1 - (kernel.vector == kernel.kept - 1)
        width = self.lanes if axis == kernel.vector else 1
        copies = kernel.copies if axis == kernel.vector else kernel.block if axis == innermost_scalar else 1
        done = first
        if width * copies > 1:
            done = extent & -(width * copies)
            # A short formula needs no interleaving to keep the processor busy, and a full block has no registers left.
            kind = LoopKind.JAMMED if width == 1 and copies * kernel.copies > 4 else LoopKind.UNROLLED
            with self.loop(axis, first, done, width * copies) as start, b.unrolled(copies, kind) as copy:
                self.kept_loops(point.at(start + copy * width))
        with b.loop(done, extent, width) if width * copies > 1 else self.loop(axis, first, extent) as counter:
            self.kept_loops(self.masked(point, counter) if width > 1 else point.at(counter))

    def in_stretches(self, point: Point, crossing: Crossing) -> None:
        """The last two loops, in stretches after which the guest's states go into its results."""
        b, guest, first = self.b, self.kernel.guest, self.memory.first_written
        across, along = self.extents[-2:]
        with b.loop(0, along, crossing.length, "stretch") as j0, b.loop(0, across, crossing.height, "stretch") as i0:
            j1, i1 = b.minimum(j0 + crossing.length, along), b.minimum(i0 + crossing.height, across)
            crossing.clear(initial_numbers(guest), j1 - j0)
            self.kept_loops(point._replace(stretches={self.rank - 2: (i0, i1), self.rank - 1: (j0, j1)}))
            with b.loop(j0, j1, name="j") as j:
                state = self.merge_lanes([crossing.load(j - j0, copy) for copy in crossing.copies], guest)
                own = point.at(i0).at(j)
                earlier = [self.memory.load(first + n, term.dtype, own) for n, term in enumerate(state)]
                for number, term in enumerate(self.merge(earlier, state, guest)):
                    self.memory.store(first + number, term, own)

    def bounds(self, point: Point) -> tuple[Term, Term]:
        """Of the next loop."""
        axis = len(point.counters)
        return point.stretches.get(axis) or (self.b.term(0), self.extents[axis])

    def masked(self, point: Point, counter: Term) -> Point:
        valid = self.b.minimum(self.extents[len(point.counters)] - counter, self.lanes)
        return point.at(counter)._replace(valid=valid, mask=self.b.ramp(self.lanes, "int32") < valid.cast("int32"))

    def finish(self, point: Point) -> None:
        """Compute and store the results at one point of the kept axes."""
        kernel = self.kernel
        # A single term is a state already, if it is to be merged into another.
        if not kernel.folds[0].reducer or (kernel.accumulate and not kernel.reduced):
            state = self.evaluate(point, kernel.terms)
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
        width = self.lanes * kernel.copies if axis == kernel.vector else 1
        if copy is not None and axis == kernel.vector:
            point = self.memory.with_turned(point, copy.eq(0))

        def run(start: Operand, stop: Term, loop: Callable[..., contextlib.AbstractContextManager[Term]]) -> None:
            if copy is None or axis != kernel.vector:
                with loop(start, stop) as counter:
                    self.reduced_loops(point.at(counter), copy, step, flush)
                return
            done = stop & -width
            with loop(start, done, width) as counter:
                step(point.at(counter + copy * self.lanes))
            with b.when(copy.eq(0)), b.loop(done, stop, self.lanes) as counter:
                step(self.masked(point, counter))

        if kernel.flush is None or kernel.flush[0] != axis:
            run(*self.bounds(point), functools.partial(self.loop, axis))
            return
        length = kernel.flush[1] * width
        with self.loop(axis, 0, self.extents[axis], length, blocks=True) as start:
            run(start, b.minimum(start + length, self.extents[axis]), functools.partial(b.loop, kind=self.kind(axis)))
            flush()

    def step(self, state: State, point: Point) -> None:
        b, kernel, known = self.b, self.kernel, self.values(point)
        updated = self.folded(state, kernel.folds, known)
        if self.crossing:
            place = point.counters[-1] - point.stretches[self.rank - 1][0], point.counters[-2]
            earlier = self.crossing.load(*place)
            self.crossing.store(*place, self.where_valid(self.folded(earlier, kernel.guest, known), earlier, point))
        elif kernel.guest:
            updated = self.folded(updated, kernel.guest, known)
        updated = self.where_valid(updated, state, point) if self.reduces_lanes else updated
        for variable, new in zip(state, updated, strict=True):
            b.assign(variable, new)
        if kernel.running:
            self.memory.store_all(state, point)

    def where_valid(self, new: State, old: State, point: Point) -> State:
        return new if point.mask is None else [self.b.select(point.mask, x, y) for x, y in zip(new, old, strict=True)]

    def folded(self, state: State, folds: Sequence[Fold], known: dict[ir.Node, Term]) -> State:
        """The state with the terms of one more point."""
        b, updated = self.b, list[Term]()
        for fold, parts in _by_fold(state, folds):
            reducer = REDUCERS[fold.reducer]
            if fold.reducer == "sum":
                updated.append(self.accumulate(parts[0], fold.terms[0], known))
            else:
                # Positions that are loaded are those of partial results, whose ranges may interleave.
                loaded = isinstance(last := fold.terms[-1], Fetch) and last.memory and reducer.positional
                merge = reducer.way_to_fold(fold.terms, in_order=self.kernel.reduced == 1 and not loaded)
                updated += merge(b, parts, [known[term] for term in fold.terms])
        return updated

    def accumulate(self, total: Term, term: Element, known: dict[ir.Node, Term]) -> Term:
        if isinstance(term, Apply) and term.op in ("multiply", "square") and term.dtype[0] == "f":
            return self.b.muladd(known[term.args[0]], known[term.args[-1]], total)
        return OPS["accumulate"].emit(self.b, total, known[term])

    def evaluate(self, point: Point, elements: Sequence[Element]) -> State:
        known = self.values(point)
        return [known[element] for element in elements]

    def values(self, point: Point) -> dict[ir.Node, Term]:
        known: dict[ir.Node, Term] = {}
        self.define(self.arms[None], known, point, frozenset())
        return known

    def define(self, nodes: list[ir.Node], known: dict[ir.Node, Term], point: Point, true: frozenset[Element]) -> None:
        """Add the values of some nodes to `known`, in a branch where some conditions are `true`."""
        for node in nodes:
            match node:
                case Literal(value, dtype):
                    known[node] = self.b.term(value, dtype)
                case Fetch(number, dtype, False):
                    known[node] = self.memory.position(number, dtype, point)
                case Fetch():
                    known[node] = self.fetch(node, known, point, true)
                case Division(dividend, divisor, remainder):
                    known[node] = known[dividend] % divisor if remainder else known[dividend] / divisor
                case Apply(op, (Apply("divide", (dividend, Literal(divisor)), dtype),)) if node in self.multiplied:
                    # Nothing else needs the true quotient, so LLVM drops it.
                    quotient = divided(Floats(self.b, dtype, fma=True), known[dividend], divisor, to_round=True)
                    known[node] = quotient.cast(node.dtype) if op == "cast" else OPS[op].emit(self.b, quotient)
                case Apply("cast", (operand,), dtype):
                    known[node] = known[operand].cast(dtype)
                case Apply("divide", (dividend, Literal(divisor)), dtype) if node in self.multiplied:
                    known[node] = divided(Floats(self.b, dtype, fma=True), known[dividend], divisor)
                case Apply("accumulate", (total, term)):
                    known[node] = self.accumulate(known[total], term, known)
                case Apply("where", (test, _, _)):
                    chosen, otherwise = (self.arm((node, number), known, point, true) for number in (1, 2))
                    known[node] = self.b.select(known[test], chosen, otherwise)
                case Apply(op, args):
                    known[node] = OPS[op].emit(self.b, *(known[arg] for arg in args))

    def arm(self, arm: Arm, known: dict[ir.Node, Term], point: Point, true: frozenset[Element]) -> Term:
        """One choice of a `where`, computed only if some lane takes it."""
        b, (node, number) = self.b, arm
        test, choice = node.args[0], node.args[number]
        if arm not in self.arms:
            return known[choice]
        result, inside = self.variable_for(choice), dict(known)
        with b.when(b.any(known[test] if number == 1 else ~known[test])):
            self.define(self.arms[arm], inside, point, true | {test} if number == 1 and test not in self.wide else true)
            b.assign(result, inside[choice])
        return result

    def variable_for(self, node: Element) -> Term:
        return self.b.declare(self.b.term(0, node.dtype).broadcast(self.lanes if node in self.wide else 1))

    def fetch(self, node: Fetch, known: dict[ir.Node, Term], point: Point, true: frozenset[Element]) -> Term:
        b, guards = self.b, [guard for guard in node.guards if guard not in true]
        shift = None if node.shift is None else known[node.shift]
        masks = [known[guard] for guard in guards if guard in self.wide]
        if not (tests := [known[guard] for guard in guards if guard not in self.wide]):
            return self.memory.load(node.number, node.dtype, point, shift, masks)
        result = self.variable_for(node)
        with b.when(functools.reduce(Term.__and__, tests)):
            b.assign(result, self.memory.load(node.number, node.dtype, point, shift, masks))
        return result
