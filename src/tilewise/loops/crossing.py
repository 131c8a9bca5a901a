"""The states of a guest that reduces along the vector axis, which its host keeps (see `schedule.twins`).

They lie on the stack: for each position in a stretch of the reduced axis, a vector, which the copies of the loop
update in turn. The lanes are merged only after a stretch of the vector axis. Each stretch is one block of a sum,
so it is short.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tilewise.ir.builder import Builder, Term
from tilewise.loops.kernel import Kernel
from tilewise.schedule.twins import LONGEST_STRETCH

_STACK_BYTES = 24 * 2**10


class Crossing:
    """A state goes by its position in the stretch, and each of its parts by its number."""

    def __init__(self, b: Builder, kernel: Kernel) -> None:
        self.b, self.lanes = b, kernel.lanes
        self.dtypes = [term.dtype for term in kernel.crossing]
        self.parts = range(len(self.dtypes))
        self.part_bytes = kernel.lanes * max(np.dtype(dtype).itemsize for dtype in self.dtypes)
        self.pitch = len(self.dtypes) * self.part_bytes
        self.length = min(LONGEST_STRETCH, _STACK_BYTES // self.pitch)
        self.height = LONGEST_STRETCH * kernel.lanes * min(kernel.copies, 2)
        self.buffer = b.call_for("ptr", "stack", self.length * self.pitch)

    def clear(self, numbers: Sequence[float], count: Term) -> None:
        state = [self.b.term(n, dtype).broadcast(self.lanes) for n, dtype in zip(numbers, self.dtypes, strict=True)]
        with self.b.loop(0, count, name="j") as position:
            for part, term in enumerate(state):
                self.b.store(self.buffer, self._offset(position, part), term)

    def load(self, position: Term) -> list[Term]:
        return [self._at(self._offset(position, part), part) for part in self.parts]

    def update(self, position: Term, part: int, change: Callable[[Term], Term], copy: Term | None) -> None:
        """Unrolling keeps a branch in one piece, and then folds this one, so each copy sees the last one's result."""
        b, offset = self.b, self._offset(position, part)
        with b.when(b.term(True, "bool") if copy is None else copy >= 0):
            b.store(self.buffer, offset, change(self._at(offset, part)))

    def _at(self, offset: Term, part: int) -> Term:
        return self.b.load(self.buffer, offset, self.dtypes[part], self.lanes)

    def _offset(self, position: Term, part: int) -> Term:
        return position * self.pitch + part * self.part_bytes
