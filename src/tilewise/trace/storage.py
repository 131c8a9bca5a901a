"""The elements that a lazy array and its views share, and the access map that leads from them to one view.

A storage's contents are a value on the tape, and a write makes the next one. They are in memory once computed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilewise.trace.layout import Order, Shape
from tilewise.trace.primitives import PRIMITIVES, Site
from tilewise.trace.recorder import Attributes
from tilewise.trace.spec import Array, DType, Memory

Access = tuple[tuple[str, Attributes, Shape], ...]
"""View primitives, each with its attributes and its result's shape."""

STALE = -2
"""The id of no value."""

MOST_WASTE = 16
"""After so many small writes to a storage, each of which would be a pass over all of it, they go straight to memory."""


class Write(NamedTuple):
    """`value` was stored in the view `access` of a storage, which made `version`.

    With `positions`, it was stored only there, along the view's first axes; or combined, if there is a `ufunc`.
    """

    access: Access
    value: int
    version: int
    positions: tuple[int, ...] = ()
    ufunc: np.ufunc | None = None


class Storage:
    """The elements that an array and its views share."""

    __slots__ = (
        "constant_version",
        "dtype",
        "has_readers",
        "home",
        "in_loop",
        "memory",
        "order",
        "pinned",
        "shape",
        "unwritten",
        "version",
        "volatile",
        "waste",
        "writes",
    )

    def __init__(self, version: int, shape: Shape, dtype: DType, order: Order) -> None:
        self.version = version
        """The id of its contents. No other storage has it."""
        self.shape = shape
        self.dtype = dtype
        self.order = order
        """The order that NumPy would have given its memory."""
        self.memory: Memory | None = None
        """Where the contents are, once they have been computed."""
        self.pinned = False
        """Something else refers to the memory, so a write has to happen there."""
        self.volatile = False
        """Code that is not traced can write to the memory at any time."""
        self.constant_version = STALE
        """The version that is in memory and owes nothing to the arguments. See `constants`."""
        self.has_readers = False
        """Something on the tape may read it."""
        self.writes: list[Write] | tuple[()] = ()
        """Those that have yet to reach memory."""
        self.unwritten = version
        """The version before those."""
        self.home: Memory | None = None
        """The memory that has that version, and that the writes will go to."""
        self.in_loop = False
        """A long loop writes to parts of it."""
        self.waste = 0.0
        """Each small write adds nearly one, and a large one takes several off."""

    @property
    def is_patchwork(self) -> bool:
        return self.waste >= MOST_WASTE and bool(self.writes)

    @property
    def roots(self) -> list[int]:
        """The ids that putting it in memory may need."""
        if not self.writes:
            return [self.version]
        return [self.version, self.unwritten, *(v for write in self.writes for v in (write.value, *write.positions))]

    @property
    def fresh_bytes(self) -> int:
        """What putting it in memory allocates."""
        return self.nbytes if self.home is None else 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def apply_access(memory: Array, access: Access, writeable: bool) -> Array:
    """The NumPy view of a storage's memory."""
    for name, attributes, shape in access:
        memory = PRIMITIVES[name].run(Site(shape, memory.dtype), memory, **dict(attributes))
    if memory.flags.writeable and not writeable:
        memory = memory.view()
        memory.flags.writeable = False
    return memory
