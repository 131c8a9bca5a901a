"""The states of a guest that reduces along the vector axis, which its host keeps (see `schedule.twins`).

They lie on the stack: for each position in a stretch of the reduced axis, a vector for each copy of the loop. The lanes
are merged only after a stretch of the vector axis. Each stretch is one block of a sum, so it is short.
"""

from collections.abc import Sequence

import numpy as np

from tilewise.ir.builder import Builder, Operand, Term
from tilewise.loops.kernel import Kernel

_LONGEST_STRETCH = 128
_STACK_BYTES = 24 * 2**10


class Crossing:
    """A state goes by its position in the stretch, and by that of its first lane along the vector axis."""

    def __init__(self, b: Builder, kernel: Kernel) -> None:
        self.b, self.lanes, self.width = b, kernel.lanes, kernel.copies * kernel.lanes
        self.copies = range(0, self.width, self.lanes)
        self.dtypes = [term.dtype for term in kernel.crossing]
        self.itemsize = max(np.dtype(dtype).itemsize for dtype in self.dtypes)
        self.pitch = len(self.dtypes) * self.width * self.itemsize
        self.length = min(_LONGEST_STRETCH, _STACK_BYTES // self.pitch)
        self.height = _LONGEST_STRETCH * self.width
        self.buffer = b.call_for("ptr", "stack", self.length * self.pitch)

    def clear(self, numbers: Sequence[float], count: Term) -> None:
        state = [self.b.term(n, dtype).broadcast(self.lanes) for n, dtype in zip(numbers, self.dtypes, strict=True)]
        with self.b.loop(0, count, name="j") as position:
            for lane in self.copies:
                self.store(position, lane, state)

    def load(self, position: Term, lane: Operand) -> list[Term]:
        places = zip(self._offsets(position, lane), self.dtypes, strict=True)
        return [self.b.load(self.buffer, offset, dtype, self.lanes) for offset, dtype in places]

    def store(self, position: Term, lane: Operand, state: Sequence[Term]) -> None:
        for offset, term in zip(self._offsets(position, lane), state, strict=True):
            self.b.store(self.buffer, offset, term)

    def _offsets(self, position: Term, lane: Operand) -> list[Term]:
        first = position * self.pitch + (self.b.term(lane) & (self.width - 1)) * self.itemsize
        return [first + part * self.width * self.itemsize for part in range(len(self.dtypes))]
