"""Choose how a fused loop is unrolled, blocked and staggered, what it prefetches, and where it flushes and polls."""

import math
from typing import NamedTuple

from tilewise.graph import nodes
from tilewise.graph.nodes import Apply, Element, Fold, Shape
from tilewise.graph.scalar import OPS, formula_cost
from tilewise.schedule.layout import Access, LoopOrder
from tilewise.target import Target

_POLYNOMIALS = frozenset({"exp", "exp2", "exp_nonpositive", "tanh", "sin", "cos"})
"""Those that are short enough to leave room for several copies."""
_TERMS_PER_BLOCK = 64
"""A float accumulator takes about this many terms before it is added to a compensated total."""
_UNROLLED_INSTRUCTIONS = 224
_HEAVY_INSTRUCTIONS = 2**28
"""So much work repays compiling a long formula several times over."""
_WIDE_COST = 75
"""The functions that cost this much work in twice the precision, and so hold twice the registers."""
_STAGGERED_INSTRUCTIONS, _LEAST_STAGGERED_ROUNDS = 2**25, 12
_SHORT_INSTRUCTIONS = 12
_INSTRUCTIONS_PER_POLL = 2**24
"""Some milliseconds, even without vectors."""


class Shaping(NamedTuple):
    """It chooses from the whole value's extents, so that the choices are the same for every tile."""

    folds: tuple[Fold, ...]
    order: LoopOrder
    whole: Shape
    kept: int
    operands: list[Access]
    target: Target
    own: int
    """The folds after so many are a guest's."""

    @property
    def terms(self) -> tuple[Element, ...]:
        return tuple(term for fold in self.folds for term in fold.terms)

    @property
    def instructions(self) -> float:
        """At one point."""
        return formula_cost(self.terms) + len(self.operands) + 1

    def near_bytes(self) -> int:
        """A smaller array needs no prefetch. A short formula has loads enough under way to hide the last cache."""
        return self.target.l3_bytes // 2 if self.instructions < _SHORT_INSTRUCTIONS else self.target.l2_bytes

    def length(self, group: list[int]) -> int:
        return math.prod(self.whole[axis] for axis in group)

    def unroll(
        self, outer: list[list[int]], inner: list[list[int]], short: list[list[int]]
    ) -> tuple[list[list[int]], int, int]:
        """The kept groups with the blocked one moved inward, the copies of the vector, and the block.

        A `short` group goes in as few blocks as the registers allow, of about equal size.
        """
        if (vector := self.order.vector) is None:
            return outer, 1, 1
        gathers = sum(
            self.order.lanes
            for each in self.operands
            if each.is_gather(vector) and (vector in each.irregular or not each.step(vector))
        )
        shuffles = sum(2 * each.step(vector) for each in self.operands if each.step(vector) > 2)
        total = self.interleaved(formula_cost(self.terms) + len(self.operands) + gathers + shuffles)
        # Copies along another kept axis reuse each vector that the inner loop loads and that lacks that axis.
        streamed = [
            each
            for each in self.operands
            if each.uses(vector) and self.order.axes[-1] >= self.kept and each.uses(self.order.axes[-1])
        ]
        reusing = [
            a
            for a in self.order.axes[: self.kept]
            if a != vector and self.whole[a] >= 4 and any(not e.uses(a) for e in streamed)
        ]
        block = min(4, total // 2) if reusing and total >= 4 and self.own == len(self.folds) else 1
        run = self.length(next(group for group in outer + inner if vector in group))
        copies = _power_of_two(min(4, total // block, run / self.order.lanes))
        # What is left over runs masked, which costs a gather dearly.
        while gathers and copies > 1 and 8 * (run % (copies * self.order.lanes) - run % self.order.lanes) > run // 2:
            copies //= 2
        blocked = next((group for group in reversed(outer) if group[-1] in reusing and vector not in group), None)
        if block == 1 or blocked is None:
            return outer, copies, 1
        if blocked in short:
            length = self.length(blocked)
            block = math.ceil(length / math.ceil(length / max(block, total // copies)))
        return sorted(outer, key=lambda group: (vector in group, group is blocked)), copies, block

    def interleaved(self, size: float) -> int:
        """How many vectors to compute side by side, if each takes so many instructions."""
        ops = {node.op for node in nodes.formula(self.terms) if isinstance(node, Apply)}
        registers, parts = self.target.registers, len(self.terms)
        room = registers // 2 // parts if self.folds[0].reducer else max(1, 4 // parts)
        if self.folds[0].reducer and ops & _POLYNOMIALS:
            room = max(room, min(4, 2 * room))  # Its chains of dependent steps cost more than sums on the stack do.
        # The processor cannot see past one long formula to the next, so it waits unless several are interleaved.
        work = size * math.prod(self.whole)
        if registers < 32:
            wants_four = size >= _UNROLLED_INSTRUCTIONS / 2 and work >= 2 * _HEAVY_INSTRUCTIONS
        else:  # Four copies of a formula with many live values could not be staggered, which gains more.
            wants_four = work >= _HEAVY_INSTRUCTIONS and parts <= 2 and all(OPS[op].cost < _WIDE_COST for op in ops)
        least = 4 if wants_four else 1 + (size < _UNROLLED_INSTRUCTIONS or work >= _HEAVY_INSTRUCTIONS)
        return _power_of_two(min(room, max(_UNROLLED_INSTRUCTIONS / (size + 1), least)))

    def flush(self, inner: list[list[int]], copies: int) -> tuple[int, int] | None:
        if not any(fold.reducer == "sum" and fold.terms[0].dtype[0] == "f" for fold in self.folds):
            return None
        terms = 1
        for number in reversed(range(len(inner))):
            iterations = self.length(inner[number])
            if self.order.vector in inner[number]:
                iterations = -(-iterations // (copies * self.order.lanes))
            if terms * iterations > 2 * _TERMS_PER_BLOCK:
                return number, _power_of_two(_TERMS_PER_BLOCK / terms)
            terms *= iterations
        return None

    def staggers(self, extents: list[int], vector: int | None, copies: int) -> bool:
        """Whether the work repays compiling most of the formula twice, and each loop running some rounds more."""
        if vector is None or self.instructions * math.prod(self.whole) < _STAGGERED_INSTRUCTIONS:
            return False
        return extents[-1] >= _LEAST_STAGGERED_ROUNDS * (copies * self.order.lanes if vector == len(extents) - 1 else 1)

    def poll(self, extents: list[int], vector: int | None, copies: int) -> tuple[int, int] | None:
        """The innermost loop that may take long, and how many points take about long enough."""
        enough, points = _power_of_two(_INSTRUCTIONS_PER_POLL / self.instructions), 1
        for number in reversed(range(len(extents))):
            points *= extents[number]
            # Inside the loop over the vector axis, every lane of every copy goes through the inner loops together.
            beside = min(extents[vector], copies * self.order.lanes) if vector is not None and vector < number else 1
            if points * beside > enough:
                return number, max(enough // (copies * self.order.lanes), 1)
        return None


def _power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 0)
