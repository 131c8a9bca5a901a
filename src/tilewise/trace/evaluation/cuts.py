"""Cut a long loop into pieces that are all alike.

A cut computes what the loop carries from one round to the next, and forgets the tape behind it. The loop is found as
a period in the recorded operations, so a long program that does not repeat itself stays one graph. One round is then
watched to find the point at which the least is live, and the cuts fall there, a fixed number of rounds apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from tilewise.trace import layout
from tilewise.trace.evaluation.reruns import Reruns
from tilewise.trace.primitives import VIEWS
from tilewise.trace.storage import Storage

if TYPE_CHECKING:
    from tilewise.trace.call import Call

FIRST_LOOK = 256
"""The number of operations at which the tape is first searched for a period. It doubles with each failure."""
_PIECE = 128
"""A piece has the fewest whole rounds that make this many operations."""
_LEAST_ROUNDS = 8
_LONG_ROUND = 256
"""A round of this many operations need only be seen twice."""

_POSITIONAL = frozenset({"constant", "slice", "update", "iota"})
"""The primitives whose attributes change from round to round."""


class Cutter:
    """`marks` has the length of the tape at the start of each operation. At `due` of them, `consider` is called."""

    def __init__(self) -> None:
        self.reruns = Reruns()
        self.restart()

    def restart(self) -> None:
        """The tape has been rewritten."""
        self.marks: list[int] = []
        self.due = FIRST_LOOK
        self._period = 0
        self._costs: list[int] = []
        """For each point of the round that has been watched, the bytes that a cut there would store."""
        self._line: tuple[str, int] | None = None

    def consider(self, call: Call) -> None:
        count = len(self.marks)
        if self._line is not None and self._line != call.line:
            self._give_up()
        elif not self._period:
            self._period = _period(self._signatures(call))
            self.due = count + 1 if self._period else 2 * count
        elif self._line is None and len(self._costs) < self._period:
            # A long round is sampled, since each look goes through all the live arrays.
            sampled = len(self._costs) % (1 + self._period // _LONG_ROUND) == 0
            self._costs.append(sum(storage.fresh_bytes for storage in _pending(call)) if sampled else 2**200)
            wait = self._costs.index(min(self._costs)) if len(self._costs) == self._period else 0
            self.due = count + 1 + wait
        else:
            period, line = self._period, call.line
            if self._cut(call):
                self.marks, self._period, self._line = [len(call.tape)], period, line
                self.due = 1 + period * -(-_PIECE // period)
            else:
                self._give_up()

    def _give_up(self) -> None:
        self._period, self._costs, self._line = 0, [], None
        self.due = max(2 * len(self.marks), FIRST_LOOK)

    def _cut(self, call: Call) -> bool:
        """What does not fit stays lazy, and the small values that it is made of are computed instead.

        That is no use if it is carried through the loop, and so holds on to all the rounds.
        """
        evaluator, pending = call.evaluator, _pending(call)
        chosen = evaluator.affordable(sorted(pending, key=lambda storage: storage.fresh_bytes))
        ends = {*call.external_feeds, *(storage.version for storage in chosen)}
        stack = [value for storage in pending if storage not in chosen for value in storage.roots]
        stays, sources = set(stack), []
        while stack:
            if (value := stack.pop()) in ends:
                continue
            for operand in set(call.tape[value][1]) - stays - ends:
                name, operands, _, shape, dtype, _ = call.tape[operand]
                source = Storage(operand, shape, dtype, layout.c_order(len(shape)))
                if operands and name not in VIEWS and dtype.names is None and source.nbytes <= evaluator.cheap_bytes:
                    sources.append(source)
                    ends.add(operand)
                else:
                    stays.add(operand)
                    stack.append(operand)
        rounds = min(_LEAST_ROUNDS, len(self.marks) // self._period)
        older = self.marks[-rounds * self._period], self.marks[-min(2, rounds) * self._period]
        chosen += sorted(sources, key=lambda source: source.version)
        if not chosen or not stays.isdisjoint(itertools.islice(call.tape, *older)):
            return False
        for storage in chosen:
            storage.in_loop |= any(write.access for write in storage.writes)
        return evaluator.can_spare(sum(each.fresh_bytes for each in chosen)) and evaluator.try_to_compute(chosen)

    def _signatures(self, call: Call) -> list[Hashable]:
        """What each operation of the later half recorded."""
        marks = self.marks[len(self.marks) // 2 :]
        entries = [
            (name, line, None if name in _POSITIONAL else attributes)
            for name, _, attributes, _, _, line in itertools.islice(call.tape.values(), marks[0], None)
        ]
        return [tuple(entries[start - marks[0] : stop - marks[0]]) for start, stop in itertools.pairwise(marks)]


def _pending(call: Call) -> list[Storage]:
    return [storage for storage in call.evaluator.live_storages() if storage.memory is None]


def _period(signatures: Sequence[Hashable]) -> int:
    """The shortest period, if it repeats often enough to be a loop's, and otherwise 0.

    >>> _period("abc" * 9 + "a"), _period("abc" * 3), _period("abc" * 9 + "d")
    (3, 0, 0)
    """
    letters: dict[Hashable, str] = {}
    text = "".join([letters.setdefault(each, chr(len(letters))) for each in signatures])
    period = text.find(text[: len(text) // 2], 1)
    if period < 0 or text[period:] != text[:-period]:
        return 0
    return period if period >= _LONG_ROUND or _LEAST_ROUNDS * period <= len(text) else 0
