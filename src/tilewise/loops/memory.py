"""A kernel's loads and stores, for any stride between lanes. No lane ever touches memory outside its tile."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewise import ir
from tilewise.ir import PrimType
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.loops.kernel import Kernel
from tilewise.loops.operands import Answer, Fetch
from tilewise.loops.turning import Across, Turner
from tilewise.target import LINE_BYTES, Target


class Point(NamedTuple):
    """The counters of the open loops. In a remainder loop, `valid` lanes of the vector lie within the tile."""

    counters: tuple[Term, ...] = ()
    valid: Term | None = None
    mask: Term | None = None
    bins: tuple[Term, ...] | None = None
    """In a scatter, where the chosen bin lies in each result."""
    turned: Mapping[int, Term] = {}
    """The present row of each operand that is turned."""
    stretches: Mapping[int, tuple[Term, Term]] = {}
    """The start and the stop of each loop that does not run over its whole axis."""
    answers: tuple[Answer, ...] = ()
    """Of the tests that need not be made here."""
    interior: Term | None = None
    """In the loop over an interior of a row, whether there is any."""
    copy: Term | None = None
    """Of the innermost kept loop that is unrolled."""

    def at(self, counter: Term) -> "Point":
        return self._replace(counters=(*self.counters, counter))

    def knowing(self, answers: tuple[Answer, ...]) -> "Point":
        return self._replace(answers=self.answers + answers)


def lanes_of(b: Builder, term: Term, start: int, count: int) -> Term:
    if count == 1:
        return b.op("lane", term, b.term(start), ty=PrimType(term.dtype))
    return b.shuffle(term, term, list(range(start, start + count)))


class Memory:
    """It adds the kernel's bases and strides to the parameters. Operands and results go by their addresses' numbers."""

    def __init__(self, b: Builder, kernel: Kernel, extents: Sequence[Term], target: Target) -> None:
        self.b, self.kernel, self.extents, self.target, self.lanes = b, kernel, extents, target, kernel.lanes
        self.first_result = len(kernel.addresses) - len(kernel.terms)
        self.first_written = self.first_result - len(kernel.crossing)
        fetches = [node for node in ir.walk((kernel.formulas, kernel.choice)) if type(node) is Fetch]
        numbers = {fetch.number for fetch in fetches if not fetch.memory}
        strides = {stride for address in kernel.addresses for stride in address.strides} - {None}
        self.bases = [b.param(f"base{n}", "int64" if n in numbers else "ptr") for n in range(len(kernel.addresses))]
        self.strides = [b.param(f"stride{number}", "int64") for number in range(len(strides))]
        for number, stride in kernel.known:
            self.strides[number] = b.term(stride)
        turned = [number for number, address in enumerate(kernel.addresses) if address.turned]
        self.sizes = {fetch.number: np.dtype(fetch.dtype).itemsize for fetch in fetches}
        self.turners = {number: Turner(b, self.sizes[number], len(turned), target) for number in turned}

    def has_lanes(self, number: int) -> bool:
        address, vector = self.kernel.addresses[number], self.kernel.vector
        return vector is not None and (address.step != 0 or address.strides[vector] is not None)

    def with_turned(self, point: Point, refill: Term) -> Point:
        """At the start of a loop over the vector axis."""
        rows = {}
        for number, turner in self.turners.items():
            *outer, row = point.counters
            start = self.b.offset(self.bases[number], self.offset(number, turner.itemsize, Point(tuple(outer)))[0])
            stride = self.kernel.addresses[number].strides[-1]
            assert stride is not None
            rows[number] = turner.row(Across(start, self.strides[stride], *self.extents[-2:]), row, refill)
        return point._replace(turned=rows)

    def lead(self, point: Point) -> Term:
        """At the start of a loop over the vector axis: a counter at which a whole vector should begin."""
        if (number := self.kernel.anchor) is None:
            return self.b.term(0)
        size = self.sizes[number]
        return -(self.bases[number].cast("int64") + self.offset(number, size, point)[0]) >> size.bit_length() - 1

    def offset(self, number: int, itemsize: int, point: Point) -> tuple[Term, Operand | None]:
        """The offset of the first lane, and the stride between lanes unless they all have that one."""
        address, vector = self.kernel.addresses[number], self.kernel.vector
        strides: list[Operand | None] = [None if n is None else self.strides[n] for n in address.strides]
        if address.step and vector is not None:
            strides[vector] = address.step * itemsize
        total = point.bins[number - self.first_result] if point.bins and number >= self.first_result else self.b.term(0)
        for counter, stride in zip(point.counters, strides, strict=False):
            total = total if stride is None else total + counter * stride
        return total, None if vector is None or vector >= len(point.counters) else strides[vector]

    def lane_offsets(self, offset: Term, stride: Operand, point: Point) -> list[Term]:
        """Lanes past the tile's end repeat the last one within it."""
        lanes = [self.b.term(lane) for lane in range(self.lanes)]
        if point.valid is not None:
            last = point.valid - 1
            lanes[1:] = [self.b.minimum(last, lane) for lane in lanes[1:]]
        return [offset + lane * stride for lane in lanes]

    def position(self, number: int, dtype: str, point: Point) -> Term:
        offset, stride = self.offset(number, 1, point)
        # Narrowing first keeps the vector arithmetic in few registers.
        narrow = "int32" if dtype in ("int32", "uint32") else "int64"
        first = (self.bases[number] + offset).cast(narrow)
        if stride is not None:
            first += self.b.ramp(self.lanes, narrow) * self.b.term(stride).cast(narrow)
        return first.cast(dtype)

    def load(
        self, number: int, dtype: str, point: Point, shift: Term | None = None, masks: Sequence[Term] = ()
    ) -> Term:
        b, base = self.b, self.bases[number]
        size, step, last = np.dtype(dtype).itemsize, self.kernel.addresses[number].step, self.lanes - 1
        if number in self.turners:
            return b.load(point.turned[number], point.counters[-1] * size, dtype, self.lanes, point.mask)
        offset, stride = self.offset(number, size, point)
        offset = offset if shift is None else offset + shift
        if stride is None and offset.lanes == 1 and not masks:
            return b.load(base, offset, dtype)
        mask = functools.reduce(lambda so_far, each: each if so_far is None else so_far & each, masks, point.mask)
        if offset.lanes == 1:
            self.prefetch(number, offset, size, point)
        if step == 1 and offset.lanes == 1:
            return b.load(base, offset, dtype, self.lanes, mask)
        if masks or offset.lanes > 1 or stride is None:
            return b.load(
                base, offset + b.ramp(self.lanes) * (stride if stride is not None else 0), dtype, self.lanes, mask
            )
        if step and (point.valid is None or self.target.masks):
            # The last vector overlaps the one before it, so that it ends with the last lane's element.
            overlap = max(step - 1, 0)
            starts = [-last] if step < 0 else [*range(0, overlap * self.lanes, self.lanes), overlap * last]
            loaded = [b.load(base, offset + n * size, dtype, self.lanes, self.reach(point, n, step)) for n in starts]
            places = [lane * step + (last if step < 0 else 0) for lane in range(self.lanes)]
            return self.picked(loaded, [n + overlap * (n >= overlap * self.lanes) for n in places])
        lanes = [b.load(base, each, dtype) for each in self.lane_offsets(offset, stride, point)]
        return b.op("vector", *lanes, ty=PrimType(dtype, self.lanes))

    def load_lane(self, number: int, dtype: str, point: Point, lane: int, shift: Operand = 0) -> Term:
        offset, stride = self.offset(number, np.dtype(dtype).itemsize, point)
        return self.b.load(
            self.bases[number], offset + self.b.term(0 if stride is None else stride) * lane + shift, dtype
        )

    def prefetch(self, number: int, offset: Term, itemsize: int, point: Point) -> None:
        address = self.kernel.addresses[number]
        if not address.ahead:
            return
        if not address.step:  # Each lane has a row, and each term fetches the next vector's worth of later rows.
            offset += point.counters[-1] * ((self.lanes - 1) * itemsize)
        for line in range(0, max(address.step, 1) * itemsize * self.lanes, LINE_BYTES):
            self.b.call("prefetch", self.b.offset(self.bases[number], offset + (address.ahead + line)))

    def reach(self, point: Point, start: int, step: int) -> Term | None:
        """Which elements from `start` on come no later than the last valid lane, if lanes are `step` apart."""
        if point.valid is None:
            return None
        places, end = self.b.ramp(self.lanes, "int32") + start, (point.valid.cast("int32") - 1) * step
        return places <= end if step > 0 else places >= end

    def store_all(self, state: Sequence[Term], point: Point) -> None:
        if self.kernel.interleaves and point.valid is None:
            lanes, count, itemsize = self.lanes, len(state), np.dtype(state[0].dtype).itemsize
            offset, vectors = self.offset(self.first_result, itemsize, point)[0], [t.broadcast(lanes) for t in state]
            self.prefetch(self.first_result, offset, itemsize, point)
            for first in range(0, count * lanes, lanes):
                picks = [n % count * lanes + n // count for n in range(first, first + lanes)]
                self.b.store(self.bases[self.first_result], offset + first * itemsize, self.picked(vectors, picks))
            return
        for number, term in enumerate(state):
            self.store(self.first_result + number, term, point)

    def store(self, number: int, term: Term, point: Point) -> None:
        b, base = self.b, self.bases[number]
        offset, stride = self.offset(number, np.dtype(term.dtype).itemsize, point)
        if stride is None:
            b.store(base, offset, term if term.lanes == 1 else lanes_of(b, term, 0, 1))
            return
        term = term.broadcast(self.lanes)
        if self.kernel.addresses[number].step == 1 and not self.kernel.accumulate:
            self.prefetch(number, offset, np.dtype(term.dtype).itemsize, point)
        if self.kernel.addresses[number].step != 1:
            # From the last lane down, so that a repeated offset ends with the lane that owns it.
            for lane, each in reversed(list(enumerate(self.lane_offsets(offset, stride, point)))):
                b.store(base, each, lanes_of(b, term, lane, 1))
        elif point.valid is None:
            b.store(base, offset, term)
        elif self.target.masks:
            b.store(base, offset, term, point.mask)
        else:
            with b.when(point.valid.eq(self.lanes)):
                b.store(base, offset, term)
            with b.otherwise():
                self.store_first(b.offset(base, offset), term, point.valid)

    def store_first(self, address: Term, term: Term, count: Term) -> None:
        """Store fewer lanes than all: a piece for each binary digit of `count`."""
        b, lanes = self.b, term.lanes
        while lanes := lanes // 2:
            taken = (count & lanes).ne(0)
            with b.when(taken):
                b.store(address, (count & -2 * lanes) * np.dtype(term.dtype).itemsize, lanes_of(b, term, 0, lanes))
            if lanes > 1:
                term = b.select(taken, lanes_of(b, term, lanes, lanes), lanes_of(b, term, 0, lanes))

    def picked(self, vectors: Sequence[Term], picks: list[int]) -> Term:
        """The lanes at `picks`, counted through up to four vectors."""
        if len(vectors) > 2:
            both = list(range(2 * self.lanes))
            vectors = [self.b.shuffle(vectors[0], vectors[1], both), self.b.shuffle(vectors[2], vectors[-1], both)]
        return self.b.shuffle(vectors[0], vectors[-1], picks)
