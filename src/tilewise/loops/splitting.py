"""Choose where to split a fused loop, so that each part knows the answers to its tests of position.

A part then has only its own piece of a padded, rolled, joined or stacked array, and reads that as a plain slice.
"""

import itertools
from typing import NamedTuple

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.conditions import usual_side
from tilewise.graph.pieces import shares
from tilewise.graph.scalar import formula_cost
from tilewise.loops.operands import Answer, Tests
from tilewise.loops.shaping import Shaping
from tilewise.schedule.layout import STEPS

_LEAST_INTERIOR_VECTORS, _ROUNDS_IN_INTERIOR = 4, 8
_MOST_INTERIORS, _MOST_BRANCHES, _MOST_TERMS = 4, 6, 32
_LEAST_COVERED = 0.7
_LONGEST_CODE = 600
"""In instructions, for all the parts together."""
_LEAST_POINTS = 2**16
"""Less work would not repay the code of several parts."""

Case = tuple[Answer, ...]


class Splits(ir.Node, interned=True):
    """The full rounds of the vector axis keep to the `interiors`, in order, and leave the rest to the remainder.

    Inside the first `depth` loops, the code branches to one of the `branches`. If there are `terms`, the last loop
    is written out, with those answers.
    """

    interiors: tuple[Case, ...] = ()
    branches: tuple[Case, ...] = ()
    depth: int = 0
    terms: tuple[Case, ...] = ()


class Splitter(NamedTuple):
    """`loops` are the groups of axes, of which that at `vector` has the lanes, and the axes `blocked` go together."""

    shaping: Shaping
    tests: Tests
    loops: list[list[int]]
    vector: int
    blocked: list[int]

    def splits(self, copies: int, whole_terms: bool) -> tuple[Splits, int]:
        """Also the copies of the vector, which are few enough to leave little to the remainder."""
        usual, shortest = self._usual(), self.shaping.length(self.loops[self.vector])
        interiors = [usual] if usual else []
        if parts := self._long_parts(usual):
            interiors, shortest = [usual + case for _, case in parts], min(length for length, _ in parts)
        while interiors and copies > 1 and copies * self.shaping.order.lanes * _ROUNDS_IN_INTERIOR > shortest:
            copies //= 2
        branches, depth = self._branches(usual)
        return Splits(tuple(interiors), branches, depth, self._terms() if whole_terms else ()), copies

    def _usual(self) -> Case:
        """The answers everywhere but on a rim."""
        row, *inner = self.loops[self.vector :]
        if self.shaping.length(row) < _LEAST_INTERIOR_VECTORS * self.shaping.order.lanes:
            return ()
        sides = {
            test: usual_side(position, extent, [axis for group in inner for axis in group])
            for test, (position, extent) in self.tests.items()
            if position.coefficient(row[-1]) in (0, *STEPS) and not any(map(position.coefficient, self.blocked))
        }
        return tuple(Answer(test, side) for test, side in sides.items() if side is not None)

    def _long_parts(self, usual: Case) -> list[tuple[int, Case]]:
        """Of the vector axis, if it is made of a few."""
        axis, least = self.loops[self.vector][-1], _LEAST_INTERIOR_VECTORS * self.shaping.order.lanes
        tests = {test: each for test, each in self._on(axis, usual).items() if each[0].coefficient(axis) in STEPS}
        parts = [(length, case) for length, case in self._parts(tests, axis) if length >= least]
        covers = sum(length for length, _ in parts) >= _LEAST_COVERED * self.shaping.whole[axis]
        return parts if covers and self._may_repeat(len(parts), _MOST_INTERIORS) else []

    def _branches(self, usual: Case) -> tuple[tuple[Case, ...], int]:
        """For the outermost axis that is made of a few pieces."""
        depths = {axis: depth + 1 for depth, group in enumerate(self.loops) for axis in group}
        for axis in self.shaping.order.axes:
            if axis < self.shaping.kept and depths.get(axis, 0) <= self.vector and axis not in self.blocked:
                parts = self._parts(self._on(axis, usual), axis)
                if parts and self._may_repeat(len(parts), _MOST_BRANCHES):
                    return tuple(case for _, case in parts), depths.get(axis, 0)
        return (), 0

    def _terms(self) -> tuple[Case, ...]:
        """At each position of a short reduced axis that picks among pieces, as that of a stack does."""
        axis, *others = self.loops[-1]
        if others or axis < self.shaping.kept or self.shaping.kept <= self.loops[self.vector][-1]:
            return ()
        parts = self._parts(self._on(axis, ()), axis) if self._may_repeat(self.shaping.whole[axis], _MOST_TERMS) else []
        return tuple(case for length, case in parts for _ in range(length))

    def _on(self, axis: int, known: Case) -> Tests:
        """The other tests that depend on just this axis."""
        answered = {answer.test for answer in known}
        return {t: each for t, each in self.tests.items() if t not in answered and ix.positions(each[0]) == {axis}}

    def _parts(self, tests: Tests, axis: int) -> list[tuple[int, Case]]:
        """The length of each stretch in which no answer changes, and the answers."""
        lines = {test: (position.coefficient(axis), position.offset, n) for test, (position, n) in tests.items()}
        turns = (
            -((offset - edge) // slope) if slope > 0 else (offset - edge) // -slope + 1
            for slope, offset, extent in lines.values()
            for edge in (0, extent)
        )
        length = self.shaping.whole[axis]

        def case(counter: int) -> Case:
            sides = ((slope * counter + offset) // extent for slope, offset, extent in lines.values())
            return tuple(Answer(test, min(max(side, -1), 1)) for test, side in zip(lines, sides, strict=True))

        cuts = sorted({0, length, *(turn for turn in turns if 0 < turn < length)}) if tests else []
        return [(stop - start, case(start)) for start, stop in itertools.pairwise(cuts)]

    def _may_repeat(self, times: int, most: int) -> bool:
        terms = self.shaping.terms
        is_short = times <= most and times * formula_cost(terms, shares(terms)) <= _LONGEST_CODE
        return is_short and self.shaping.length([*range(len(self.shaping.whole))]) >= _LEAST_POINTS
