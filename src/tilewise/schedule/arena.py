"""Place buffers in one arena.

Takes sizes with lifetimes and returns byte offsets. Buffers that are live together never overlap.
"""

from collections.abc import Sequence
from typing import NamedTuple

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
    offsets = [0] * len(lifetimes)
    placed: list[tuple[int, int, int, int]] = []
    for number in sorted(range(len(lifetimes)), key=lambda n: -lifetimes[n].nbytes):
        nbytes, start, end = lifetimes[number]
        offset = 0
        for low, high in sorted((low, high) for low, high, since, until in placed if since <= end and start <= until):
            if offset + nbytes <= low:
                break
            offset = max(offset, high)
        offsets[number] = offset
        placed.append((offset, offset + aligned(nbytes), start, end))
    return offsets, max((high for _, high, _, _ in placed), default=0)
