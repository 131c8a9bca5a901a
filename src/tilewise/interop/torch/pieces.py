"""Divide a long segment into pieces, at places where little is live, and run them one after another.

A short piece gets the scheduler's full search, and the equal layers of a network become equal pieces, which are planned
once. What depends on a changing length is kept apart from what does not, so a new length needs few new plans. The
values that cross from one piece to another are held in memory, and are taken off the budget.
"""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.options import Options
from tilewise.trace import cache, layout, segment
from tilewise.trace.evaluation.evaluator import always_compiles
from tilewise.trace.primitives import VIEWS
from tilewise.trace.recorder import Entry
from tilewise.trace.segment import Segment
from tilewise.trace.spec import Array, Spec

_REPEATED = VIEWS | {"iota", "from_half", "from_bfloat16"}
"""Each piece that needs one of these has its own."""
_LONGEST_WHOLE = 300
_SHORTEST_PIECE = 30
"""In operations, of which two or three make a step of a plan."""
_MIN_WORKS_PER_PLAN = 40
"""NumPy does about this many times `min_work` in the time that it takes to plan a short piece."""


class Piece(NamedTuple):
    """Values are known by their numbers in the whole segment."""

    segment: Segment
    inputs: Sequence[int]
    outputs: Sequence[int]
    spent: Sequence[int]
    """The inputs that no later piece reads."""
    symbolic: bool


class Division(NamedTuple):
    pieces: Sequence[Piece]
    crossing_bytes: int
    """The most that is held between pieces, beside the results."""


def undivided(whole: Segment) -> Division:
    results = [value for value, _ in whole.structure.results]
    return Division([Piece(whole, range(len(whole.feeds)), results, (), symbolic=False)], 0)


def divide(whole: Segment, symbolic: Collection[int], room_bytes: int) -> Division:
    """`symbolic` has the numbers of the steps that depend on a changing length. Each result is a last `copy`."""
    divider = _Divider(whole, symbolic)
    ends = divider.ends(room_bytes)
    if len(ends) < 2 or (division := divider.division(ends)).crossing_bytes > 1.5 * room_bytes:
        return undivided(whole)
    return division


class _Divider:
    """Places are counted in `operations`, which are the steps that do work."""

    def __init__(self, whole: Segment, symbolic: Collection[int]) -> None:
        structure = whole.structure
        self.feeds: dict[int, Any] = dict(enumerate(whole.feeds))
        self.tape: dict[int, Entry] = {
            number: ("constant", (), (("value", scalar),), (), scalar.dtype, ("", 0))
            for number, scalar in enumerate(whole.scalars, len(self.feeds))
        }
        first = len(self.feeds) + len(self.tape)
        self.tape |= {first + at: (*step, whole.lines[at]) for at, step in enumerate(structure.steps)}
        self.results = dict(structure.results)
        self.root: dict[int, int] = {}
        for value, (name, operands, *_) in self.tape.items():
            if operands and (name in _REPEATED or value in self.results):
                self.root[value] = self.root.get(operands[0], operands[0])
        self.operations = [value for value, entry in self.tape.items() if entry[1] and value not in self.root]
        self.symbolic = [value - first in symbolic for value in self.operations]
        self.place = {value: place for place, value in enumerate(self.operations)}
        self.last_read = {
            self.root.get(operand, operand): place
            for place, value in enumerate(self.operations)
            for operand in self.tape[value][1]
        }
        self.result_of = {self.tape[value][1][0]: value for value in self.results}
        """A value that is a result crosses in the result's memory."""

    def _nbytes(self, value: int) -> int:
        shape, dtype = self.tape[value][3:5]
        return int(math.prod(shape) * dtype.itemsize)

    def _held_bytes(self, value: int) -> int:
        return 0 if value in self.result_of else self._nbytes(value)

    def _live(self, size: Callable[[int], int]) -> list[int]:
        """The bytes that are live just before each operation."""
        changes = [0] * (len(self.operations) + 1)
        for value, place in self.place.items():
            changes[place + 1] += size(value)
            changes[self.last_read.get(value, place) + 1] -= size(value)
        return list(itertools.accumulate(changes[:-1]))

    def ends(self, room_bytes: int) -> list[int]:
        """Where the pieces end. The rule looks only at what is near, so it finds the same places in equal layers."""
        held, count = self._live(self._held_bytes), len(self.operations)
        ends = [0, *(place for place in self._changes() if held[place] <= room_bytes), count]
        if count > _LONGEST_WHOLE:
            names = [self.tape[value][0] for value in self.operations]
            # Of equally narrow places, that before a product is best: nothing would have been fused across it.
            keys = [
                (live, names[at] != "einsum", names[at : at + 8]) for at, live in enumerate(self._live(self._nbytes))
            ]
            for place in range(count):
                near = keys[max(place - _SHORTEST_PIECE, 0) : place + _SHORTEST_PIECE]
                apart = all(abs(place - end) >= _SHORTEST_PIECE for end in ends)
                if apart and held[place] <= room_bytes and keys[place] == min(near):
                    ends.append(place)
        return sorted(ends)[1:]

    def _changes(self) -> list[int]:
        """The ends of the runs of operations that have a product and depend on no changing length."""
        found = []
        for symbolic, run in itertools.groupby(range(len(self.operations)), self.symbolic.__getitem__):
            places = list(run)
            if not symbolic and any(self.tape[self.operations[place]][0] == "einsum" for place in places):
                found += [places[0], places[-1] + 1]
        return [place for place in found if 0 < place < len(self.operations)]

    def division(self, ends: Sequence[int]) -> Division:
        known, pieces, most_bytes = self.feeds, [], 0
        numbers = {id(memory): value for value, memory in known.items()}
        for start, stop in itertools.pairwise((0, *ends)):
            crossing = [v for v in self.operations[start:stop] if self.last_read.get(v, 0) >= stop]
            wanted = {v: order for v, order in self.results.items() if start <= self.place.get(self.root[v], 0) < stop}
            wanted |= {v: tuple(range(len(self.tape[v][3]))) for v in crossing if v not in self.result_of}
            piece = segment.cut(self.tape, known, list(wanted.items()))
            inputs = [numbers[id(memory)] for memory in piece.feeds]
            spent = [v for v in inputs if v in self.place and self.last_read[v] < stop]
            pieces.append(Piece(piece, inputs, list(wanted), spent, any(self.symbolic[start:stop])))
            for value in crossing:
                holder = self.result_of.get(value, value)
                shape, dtype = self.tape[value][3:5]
                known[value] = Spec(shape, dtype, layout.dense(shape, wanted[holder], dtype.itemsize))
                numbers[id(known[value])] = holder
            held = (value for value in known if value in self.place and self.last_read[value] >= start)
            most_bytes = max(most_bytes, sum(map(self._held_bytes, held)))
        return Division(pieces, most_bytes)


class Code:
    """What runs one piece. A length that changes may never come again, so NumPy runs a small piece until it does."""

    def __init__(self, piece: Piece, options: Options, owner: Hashable) -> None:
        self.piece, self._options, self._owner = piece, options, (owner, piece.segment.structure.feeds)
        self._compiled: cache.Compiled | None = None
        self._runs_left = 0
        if piece.symbolic and not always_compiles(options):
            cost = cache.interned(piece.segment).cost
            if cost.scratch_bytes <= options.memory:
                self._runs_left = _MIN_WORKS_PER_PLAN * options.min_work // max(cost.work, options.min_work)
        if not self._runs_left:
            self._compile()

    def _compile(self) -> cache.Compiled:
        if self._compiled is None:
            self._compiled = cache.compiled(self.piece.segment, self._options, self._owner)
        return self._compiled

    def run(self, arrays: dict[int, Array], destination: Callable[[int], Array | None]) -> None:
        """Add the outputs to `arrays`. `destination` gives the memory for one that is a result of the whole."""
        piece = self.piece
        feeds = [arrays[value] for value in piece.inputs]
        places = {at: array for at, array in enumerate(map(destination, piece.outputs)) if array is not None}
        if self._runs_left > 0:
            self._runs_left -= 1
            made = segment.run_in_numpy(piece.segment.structure, feeds, piece.segment.scalars)
            for at, array in places.items():
                np.copyto(array, made[at])
                made[at] = array
        else:
            made = self._compile()(feeds, piece.segment.scalars, places)
        arrays.update(zip(piece.outputs, made, strict=True))
        for value in piece.spent:
            del arrays[value]
