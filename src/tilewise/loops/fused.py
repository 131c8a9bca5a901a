"""Write a kernel as explicit vector loops.

Each unrolled loop is followed by one for the remainder, in which a mask guards the last vector. No lane ever touches
memory outside its tile.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewise import ir
from tilewise.graph import nodes
from tilewise.graph.nodes import Apply, Element, Fold, Literal
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.scalar import OPS
from tilewise.ir import InplaceMode, PrimType
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.loops.indices import evaluate_index
from tilewise.loops.kernel import Fetch, Kernel
from tilewise.loops.passes import Hoist, Simplify, Unroll
from tilewise.loops.vector_math import ExpandMath
from tilewise.target import Target

State = list[Term]


class _Point(NamedTuple):
    """The counters of the open loops. In a remainder loop, `valid` lanes of the vector lie within the tile."""

    counters: tuple[Term, ...] = ()
    valid: Term | None = None
    mask: Term | None = None

    def at(self, counter: Term) -> "_Point":
        return self._replace(counters=(*self.counters, counter))


def fused_function(kernel: Kernel, target: Target) -> ir.Function:
    writer = _Writer(kernel)
    writer.kept_loops(_Point())
    function = writer.b.function("fused")
    read_only = [base.expr for base in writer.bases[: writer.first_result]]
    for rewrite in (ExpandMath(target.fma), Simplify(), Hoist(read_only), Unroll()):
        function = rewrite.apply(function, InplaceMode.ALLOW)
    return function


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.b = kernel, Builder()
        self.lanes, self.rank = kernel.lanes, kernel.kept + kernel.reduced
        self.first_result = len(kernel.addresses) - len(kernel.terms)
        self.formula = list(nodes.formula(kernel.terms))
        numbers = {node.number for node in self.formula if isinstance(node, Fetch) and not node.memory}
        strides = {stride for address in kernel.addresses for stride in address.strides} - {None}
        param = self.b.param
        self.extents = [param(f"extent{axis}", "int64") for axis in range(self.rank)]
        self.origins = [param(f"origin{axis}", "int64") for axis in range(self.rank * kernel.is_irregular)]
        self.bases = [param(f"base{n}", "int64" if n in numbers else "ptr") for n in range(len(kernel.addresses))]
        self.strides = [param(f"stride{number}", "int64") for number in range(len(strides))]
        self.reduces_lanes = kernel.vector is not None and kernel.vector >= kernel.kept

    def kept_loops(self, point: _Point) -> None:
        b, kernel, axis = self.b, self.kernel, len(point.counters)
        if axis == kernel.kept:
            self.finish(point)
            return
        extent = self.extents[axis]
        innermost_scalar = kernel.kept - 1 - (kernel.vector == kernel.kept - 1)
        width = self.lanes if axis == kernel.vector else 1
        copies = kernel.copies if axis == kernel.vector else kernel.block if axis == innermost_scalar else 1
        done: Operand = 0
        if width * copies > 1:
            done = extent & -(width * copies)
            with b.loop(0, done, width * copies) as start, b.unrolled(copies) as copy:
                self.kept_loops(point.at(start + copy * width))
        with b.loop(done, extent, width) as counter:
            self.kept_loops(self.masked(point, counter) if width > 1 else point.at(counter))

    def masked(self, point: _Point, counter: Term) -> _Point:
        valid = self.b.minimum(self.extents[len(point.counters)] - counter, self.lanes)
        return _Point((*point.counters, counter), valid, self.b.ramp(self.lanes, "int32") < valid.cast("int32"))

    def finish(self, point: _Point) -> None:
        """Compute and store the results at one point of the kept axes."""
        kernel = self.kernel
        if not kernel.folds[0].reducer:
            state = self.evaluate(point, kernel.terms)
        else:
            state = self.reduce_lanes(point) if self.reduces_lanes else self.reduce(point, None)
        if kernel.accumulate:
            earlier = [self.load(self.first_result + n, term.dtype, point) for n, term in enumerate(state)]
            state = self.merge(earlier, state)
        for number, term in enumerate(state):
            self.store(self.first_result + number, term, point)

    def by_fold(self, state: Sequence[Term]) -> list[tuple[Fold, State]]:
        parts = iter(state)
        return [(fold, [next(parts) for _ in fold.terms]) for fold in self.kernel.folds]

    def merge(self, first: State, second: State) -> State:
        pairs = zip(self.by_fold(first), self.by_fold(second), strict=True)
        return [term for (fold, x), (_, y) in pairs for term in REDUCERS[fold.reducer].merge(self.b, x, y)]

    def reduce_lanes(self, point: _Point) -> State:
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
        while len(states) > 1:
            states = [self.merge(*pair) for pair in zip(states[::2], states[1::2], strict=True)]
        (state,) = states
        while lanes > 1:
            lanes //= 2
            halves = ([self.lanes_of(term, start, lanes) for term in state] for start in (0, lanes))
            state = self.merge(*halves)
        return state

    def lanes_of(self, term: Term, start: int, count: int) -> Term:
        if count == 1:
            return self.b.op("lane", term, self.b.term(start), ty=PrimType(term.dtype))
        return self.b.shuffle(term, term, list(range(start, start + count)))

    def reduce(self, point: _Point, copy: Term | None) -> State:
        b, kernel = self.b, self.kernel

        def variable(number: float, dtype: str) -> Term:
            return b.declare(b.term(number, dtype).broadcast(self.lanes), "acc")

        state = [
            variable(number, term.dtype)
            for fold in kernel.folds
            for number, term in zip(
                REDUCERS[fold.reducer].initial(*(t.dtype for t in fold.terms)), fold.terms, strict=True
            )
        ]
        sums = [parts[0] for fold, parts in self.by_fold(state) if fold.reducer == "sum" and parts[0].dtype[0] == "f"]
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
        self, point: _Point, copy: Term | None, step: Callable[[_Point], None], flush: Callable[[], None]
    ) -> None:
        b, kernel, axis = self.b, self.kernel, len(point.counters)
        if axis == self.rank:
            step(point)
            return
        width = self.lanes * kernel.copies if axis == kernel.vector else 1

        def run(start: Operand, stop: Term) -> None:
            if copy is None or axis != kernel.vector:
                with b.loop(start, stop) as counter:
                    self.reduced_loops(point.at(counter), copy, step, flush)
                return
            done = stop & -width
            with b.loop(start, done, width) as counter:
                step(point.at(counter + copy * self.lanes))
            with b.when(copy.eq(0)), b.loop(done, stop, self.lanes) as counter:
                step(self.masked(point, counter))

        if kernel.flush is None or kernel.flush[0] != axis:
            run(0, self.extents[axis])
            return
        length = kernel.flush[1] * width
        with b.loop(0, self.extents[axis], length, "block") as start:
            run(start, b.minimum(start + length, self.extents[axis]))
            flush()

    def step(self, state: State, point: _Point) -> None:
        b, known = self.b, self.values(point)
        updated: State = []
        for fold, parts in self.by_fold(state):
            reducer = REDUCERS[fold.reducer]
            if fold.reducer == "sum":
                updated.append(self.accumulate(parts[0], fold.terms[0], known))
            else:
                merge = reducer.way_to_fold(fold.terms, in_order=self.kernel.reduced == 1)
                updated += merge(b, parts, [known[term] for term in fold.terms])
        if self.reduces_lanes and point.mask is not None:
            updated = [b.select(point.mask, new, old) for new, old in zip(updated, state, strict=True)]
        for variable, new in zip(state, updated, strict=True):
            b.assign(variable, new)

    def accumulate(self, total: Term, term: Element, known: dict[ir.Node, Term]) -> Term:
        if isinstance(term, Apply) and term.op in ("multiply", "square") and term.dtype[0] == "f":
            return self.b.muladd(known[term.args[0]], known[term.args[-1]], total)
        return OPS["accumulate"].emit(self.b, total, known[term])

    def evaluate(self, point: _Point, elements: Sequence[Element]) -> State:
        known = self.values(point)
        return [known[element] for element in elements]

    def values(self, point: _Point) -> dict[ir.Node, Term]:
        known: dict[ir.Node, Term] = {}
        for node in self.formula:
            match node:
                case Literal(value, dtype):
                    known[node] = self.b.term(value, dtype)
                case Fetch(number, dtype, memory):
                    known[node] = self.load(number, dtype, point) if memory else self.position(number, dtype, point)
                case Apply("cast", (operand,), dtype):
                    known[node] = known[operand].cast(dtype)
                case Apply("accumulate", (total, term)):
                    known[node] = self.accumulate(known[total], term, known)
                case Apply(op, args):
                    known[node] = OPS[op].emit(self.b, *(known[arg] for arg in args))
        return known

    def offset(self, number: int, itemsize: int, point: _Point) -> tuple[Term, Operand | None]:
        """The offset of the first lane and the stride between lanes, or the offset of each lane and None."""
        b, address, vector = self.b, self.kernel.addresses[number], self.kernel.vector
        strides: list[Operand | None] = [None if n is None else self.strides[n] for n in address.strides]
        if address.step and vector is not None:
            strides[vector] = address.step * itemsize
        total = b.term(0)
        for counter, stride in zip(point.counters, strides, strict=False):
            total = total if stride is None else total + counter * stride
        if vector is None or vector >= len(point.counters):
            vector = None
        lane_stride = None if vector is None else strides[vector]
        if address.irregular is None:
            return total, lane_stride
        positions = [origin + counter for origin, counter in zip(self.origins, point.counters, strict=False)]
        if vector is not None and address.uses(vector, vector):
            lanes = b.ramp(self.lanes) if point.valid is None else b.minimum(b.ramp(self.lanes), point.valid - 1)
            positions[vector] += lanes
            total = total if lane_stride is None else total + lanes * lane_stride
        return total + evaluate_index(b, address.irregular, positions), None

    def lane_offsets(self, offset: Term, stride: Operand, point: _Point) -> list[Term]:
        """Lanes past the tile's end repeat the last one within it."""
        lanes = [self.b.term(lane) for lane in range(self.lanes)]
        if point.valid is not None:
            last = point.valid - 1
            lanes[1:] = [self.b.minimum(last, lane) for lane in lanes[1:]]
        return [offset + lane * stride for lane in lanes]

    def position(self, number: int, dtype: str, point: _Point) -> Term:
        offset, stride = self.offset(number, 1, point)
        # Narrowing first keeps the vector arithmetic in few registers.
        narrow = dtype if dtype == "int32" else "int64"
        first = (self.bases[number] + offset).cast(narrow)
        if stride is not None:
            first += self.b.ramp(self.lanes, narrow) * self.b.term(stride).cast(narrow)
        return first.cast(dtype)

    def load(self, number: int, dtype: str, point: _Point) -> Term:
        b, base = self.b, self.bases[number]
        size, step, last = np.dtype(dtype).itemsize, self.kernel.addresses[number].step, self.lanes - 1
        offset, stride = self.offset(number, size, point)
        if stride is None:
            return b.load(base, offset, dtype, offset.lanes)
        if step == 1:
            return b.load(base, offset, dtype, self.lanes, point.mask)
        if step and point.mask is None:
            # Two vectors that overlap in one element cover every other element, and none beyond the last.
            first = b.load(base, offset - last * size if step < 0 else offset, dtype, self.lanes)
            second = first if step < 0 else b.load(base, offset + last * size, dtype, self.lanes)
            picks = [last - lane if step < 0 else 2 * lane + (2 * lane > last) for lane in range(self.lanes)]
            return b.shuffle(first, second, picks)
        lanes = [b.load(base, each, dtype) for each in self.lane_offsets(offset, stride, point)]
        return b.op("vector", *lanes, ty=PrimType(dtype, self.lanes))

    def store(self, number: int, term: Term, point: _Point) -> None:
        b, base = self.b, self.bases[number]
        offset, stride = self.offset(number, np.dtype(term.dtype).itemsize, point)
        if stride is None:
            b.store(base, offset, term if term.lanes == 1 else self.lanes_of(term, 0, 1))
            return
        term = term.broadcast(self.lanes)
        if self.kernel.addresses[number].step != 1:
            # From the last lane down, so that a repeated offset ends with the lane that owns it.
            for lane, each in reversed(list(enumerate(self.lane_offsets(offset, stride, point)))):
                b.store(base, each, self.lanes_of(term, lane, 1))
        elif point.valid is None:
            b.store(base, offset, term)
        else:
            # Masked stores are slow on some processors, even with every lane on.
            with b.when(point.valid.eq(self.lanes)):
                b.store(base, offset, term)
            with b.otherwise():
                b.store(base, offset, term, point.mask)
