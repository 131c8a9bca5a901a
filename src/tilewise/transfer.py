"""What the compiler knows of an array in a file: how it is stored, and the copies that move its tiles.

Nothing here names a file, so one plan serves all files that are stored alike. The file is an argument of the call.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

PAGE_BYTES = 4096


class Medium(NamedTuple):
    """How an array's tiles are read, or how they are written."""

    chunks: tuple[int, ...]
    """The extents of what is moved as a whole."""
    pass_bytes: int
    """What one pass moves, before compression. A strided selection moves more than its own elements."""
    byte_cycles: float
    request_cycles: float
    """For each chunk; or if the array is `flat`, for each run of neighbouring elements."""
    spare_bytes: int
    """What a thread allocates, or has mapped, while it moves a tile."""
    order: tuple[int, ...] = ()
    """If the elements simply lie at their strides: the axes, outermost first. `chunks` are then about a page each."""
    shifted: tuple[int, ...] = ()
    """The axes that start in the middle of a chunk."""
    paired: bool = False
    """The last axis has the parts of complex numbers, which are moved together."""

    @property
    def flat(self) -> bool:
        return bool(self.order)

    def passes(self, shape: Sequence[int], tile: Sequence[int]) -> float:
        """How often each chunk is moved, on average, if the array is moved in tiles of these extents.

        >>> medium = Medium((100, 10), 8000, 1, 0, 0)
        >>> [medium.passes((1000, 10), tile) for tile in [(200, 10), (150, 10), (200, 5)]]
        [1.0, 1.3, 2.0]
        """
        passes = 1.0
        for axis, (extent, size, chunk) in enumerate(zip(shape, tile, self.chunks, strict=True)):
            cuts = -(-extent // size) - 1
            between_chunks = 0 if axis in self.shifted else cuts // (chunk // math.gcd(size, chunk))
            passes *= 1 + (cuts - between_chunks) / (-(-extent // chunk) + (axis in self.shifted))
        return passes

    def cycles(self, shape: Sequence[int], tile: Sequence[int]) -> float:
        """To move one tile."""
        share = math.prod(tile) / math.prod(shape) * self.passes(shape, tile)
        if self.flat:
            inward = self.order[::-1]
            cut = next((place for place, axis in enumerate(inward) if tile[axis] < shape[axis]), len(shape))
            requests = min(math.prod(tile[axis] for axis in inward[cut + 1 :]), share * self.pass_bytes / PAGE_BYTES)
        else:
            requests = share * math.prod(-(-extent // chunk) for extent, chunk in zip(shape, self.chunks, strict=True))
        return share * self.pass_bytes * self.byte_cycles + requests * self.request_cycles


@dataclass(frozen=True)
class Transfer:
    """The function of an opaque value that copies a tile from the argument at `position`, or to the result there.

    The runtime has the file do it. Called, it does the same for an array in memory.
    """

    writes: bool
    position: int
    medium: Medium

    def __call__(self, tile: Sequence[range], source: Any, destination: Any) -> None:
        destination[...] = source

    @classmethod
    def from_lists(cls, fields: Sequence[Any]) -> "Transfer":
        """From what JSON makes of one."""
        writes, position, medium = fields
        return cls(writes, position, Medium._make(tuple(each) if isinstance(each, list) else each for each in medium))
