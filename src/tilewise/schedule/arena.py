"""Place buffers in one arena.

Takes sizes with lifetimes and returns byte offsets. Buffers that are live together never overlap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ALIGNMENT = 64


class Lifetime(NamedTuple):
    """`nbytes` that are needed from `start` to `end`, both included."""

    nbytes: int
    start: int
    end: int


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def place(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """The offsets, and the size of the arena. The largest go first, each into the lowest gap that holds it.

    >>> place([Lifetime(64, 0, 1), Lifetime(128, 1, 2), Lifetime(64, 2, 3)])
    ([128, 0, 128], 192)
    """
    offsets = np.zeros(len(lifetimes), object if sum(life.nbytes for life in lifetimes) >= 2**62 else np.int64)
    ends = offsets.copy()
    since, until = (np.array([life[field] for life in lifetimes], int) for field in (1, 2))
    for number in sorted(range(len(lifetimes)), key=lambda n: -lifetimes[n].nbytes):
        nbytes, start, end = lifetimes[number]
        (neighbours,) = ((ends > 0) & (since <= end) & (start <= until)).nonzero()
        offset = 0
        for low, high in sorted(zip(offsets[neighbours].tolist(), ends[neighbours].tolist(), strict=True)):
            if offset + nbytes <= low:
                break
            offset = max(offset, high)
        offsets[number], ends[number] = offset, offset + aligned(nbytes)
    return offsets.tolist(), int(ends.max(initial=0))
