"""Keep one object for each distinct value of an interned node class.

Takes field values and returns hashable keys that are equal only if the values are interchangeable, and keeps
nodes under those keys for as long as something else refers to them. Any thread may use a table, without a lock.
"""

import struct
import sys
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable
from typing import Any

SELF_KEYED: set[type] = {int, str, type(None)}
"""Types whose values equal no key but their own. Every node class is added."""

_all_self_keyed = SELF_KEYED.issuperset
_float_bits = struct.Struct("d").pack


def key_of(value: Any) -> object:
    """Key scalars by type and bits, tuples by their items, and other objects by their own hash or by identity."""
    cls = type(value)
    if cls is tuple:
        return value if _all_self_keyed(map(type, value)) else tuple(map(key_of, value))
    if cls in SELF_KEYED:
        return value
    # From here on a key starts with a bare class. No tuple's key does, since a class is keyed as (type, class).
    if cls is bool:
        return cls, value
    if isinstance(value, float):
        return cls, _float_bits(value)
    if isinstance(value, complex):
        return cls, _float_bits(value.real), _float_bits(value.imag)
    if isinstance(value, tuple):
        return cls, *map(key_of, value)
    if isinstance(value, frozenset):
        return cls, frozenset(map(key_of, value))
    if cls is slice:
        return cls, key_of(value.start), key_of(value.stop), key_of(value.step)
    if (numpy := sys.modules.get("numpy")) is not None and issubclass(cls, numpy.generic):
        return cls, value.dtype, value.tobytes()
    try:
        hash(value)
    except TypeError:
        return cls, None, id(value)
    return cls, value


class _Entry(weakref.ref[Any]):
    __slots__ = ("key",)
    key: object


class InternTable:
    """The live nodes of one class. `entries` maps a key to a weak reference, which may have just died."""

    def __init__(self) -> None:
        entries: dict[object, _Entry] = {}
        # Bound here, because entries still die after the module's globals are cleared at exit.
        remove_if_dead = _remove_dead_weakref
        self.entries = entries
        self._discard: Callable[[_Entry], None] = lambda entry: remove_if_dead(entries, entry.key)

    def publish(self, key: object, node: object) -> Any:
        """Return the live node under `key`, which is `node` unless another came first."""
        entry = _Entry(node, self._discard)
        entry.key = key
        while (winner := self.entries.setdefault(key, entry)()) is None:
            self._discard(entry)
        return winner
