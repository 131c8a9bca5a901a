"""Let a loop over the elements of an array run in NumPy.

Tracing one element costs a thousand times as much as computing it. So once a call has touched many single elements
of arrays that are in memory, the rest are read and written there at once, and the arithmetic on them is not traced.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.trace.location import user_line

if TYPE_CHECKING:
    from tilewise.trace.lazy import Lazy

LOOP_LENGTH = 256
"""After this many single elements, or breaks without work worth compiling, the function counts as a scalar loop."""


def memory_for(array: Lazy, key: Any) -> Any:
    """The NumPy array in which to look up `key` directly, or None if the access is to be traced."""
    call, storage = array._call, array._storage
    constant = storage.constant_version == storage.version
    if storage.memory is None or call.closed or not (constant or (call.computes and not call.options.strict)):
        return None
    positions = key if type(key) is tuple else (key,)
    if len(positions) != len(array._shape) or not all(
        type(p) is int or issubclass(type(p), np.integer) for p in positions
    ):
        return None
    if constant:
        return call.value(array)
    call.elements_touched += 1
    if call.elements_touched == LOOP_LENGTH:
        call.note_break("a loop over single elements is not compiled", user_line())
    return call.value(array) if call.elements_touched >= LOOP_LENGTH else None
