"""Choose the lengths and strides that a kernel of short loops is compiled for.

Such a kernel would spend much of its time on counters, masks and addresses. Only what follows from short axes is
built in, so a new length of a long axis needs no new code.
"""

import math
from collections.abc import Iterable, Sequence

from tilewise.loops.lumping import Space
from tilewise.loops.operands import Place
from tilewise.schedule.plan import Buffer
from tilewise.schedule.sizing import product

_LONGEST = 16
_LEAST_INSTRUCTIONS = 2**23
"""Less work would not repay a kernel that fewer steps can share."""


def short_loops(loops: Sequence[list[int]], space: Space, instructions: float) -> list[list[int]]:
    """The groups of axes that are short and whole in every tile, provided that the innermost loop is short."""
    whole, tile = space.whole, space.extents
    if not loops or product(tile, loops[-1]) > _LONGEST or instructions * math.prod(whole) < _LEAST_INSTRUCTIONS:
        return []
    return [group for group in loops if space.is_uncut(group) and product(whole, group) <= _LONGEST]


def short_strides(places: Iterable[Place]) -> set[tuple[Buffer, int]]:
    """Each buffer with those of its strides that span nothing but short axes."""
    found: set[tuple[Buffer, int]] = set()
    for buffer in {place.base.buffer for place in places if place.base.buffer is not None}:
        expected = buffer.itemsize
        for stride, extent in sorted(zip(buffer.strides, buffer.extents, strict=True)):
            if extent > 1 and stride == expected:
                found.add((buffer, stride))
                expected *= extent if extent <= _LONGEST else 0
    return found
