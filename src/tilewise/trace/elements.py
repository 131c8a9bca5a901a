"""Let a loop over the elements of an array run in NumPy.

Tracing one element costs a thousand times as much as computing it. So once a call has touched many single elements
of arrays that are in memory, or that it has written to and that fit, the rest are read and written there at once. The
arithmetic on them is not traced.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.trace.location import user_line

if TYPE_CHECKING:
    from tilewise.trace.call import Call
    from tilewise.trace.lazy import Lazy

LOOP_LENGTH = 256
"""After this many single elements, or breaks without work worth compiling, the function counts as a scalar loop."""

BASIC = frozenset({int, slice, type(None), type(Ellipsis)})
"""The types of the items of a basic index, other than NumPy's integers."""
_INTEGERS = frozenset({int})


def is_view(array: Lazy, key: Any) -> bool:
    """Whether a key of integers and slices picks out a view, which takes nothing but arithmetic on its layout."""
    if type(key) is not tuple:
        return type(key) is slice or (type(key) is int and len(array._shape) > 1)
    kinds = set(map(type, key))
    return kinds <= BASIC and (len(key) < len(array._shape) or kinds != _INTEGERS) and bool(key)


def memory_for(array: Lazy, key: Any) -> Any:
    """The NumPy array in which to look up `key` directly, or None if the access is to be traced."""
    call, storage = array._call, array._storage
    constant = storage.constant_version == storage.version
    if call.closed or not (constant or (call.computes and not call.options.strict)):
        return None
    positions = key if type(key) is tuple else (key,)
    if len(positions) != len(array._shape) or not all(
        type(p) is int or issubclass(type(p), np.integer) for p in positions
    ):
        return None
    if constant:
        return call.value(array)
    if storage.memory is None and (not storage.writes or not call.evaluator.can_spare(storage.fresh_bytes)):
        return None
    call.elements_touched += 1
    if call.elements_touched < LOOP_LENGTH:
        return None
    if call.elements_touched == LOOP_LENGTH:
        call.note_break("a loop over single elements is not compiled", user_line())
    if storage.memory is None and not call.settle([storage]):
        return None
    return call.value(array)


def is_unread(call: Call) -> bool:
    """Whether no work is pending, so that memory may be written directly."""
    return not call.tape and not call.selections
