"""The machine code of this process, by what it was made from, so that programs share their functions."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from tilewise.runtime import locks

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class CodeCache(Generic[K, V]):
    """Keeps the most recently used entries. A program holds on to its own, so dropping one unloads nothing live."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._lock = locks.table_lock()

    def get(self, keys: Iterable[K], loader: Callable[[list[K]], Sequence[V]]) -> dict[K, V]:
        """`loader` is called once, with all the keys that are missing."""
        wanted = list(dict.fromkeys(keys))
        with self._lock:
            found = {key: self._entries[key] for key in wanted if key in self._entries}
        if missing := [key for key in wanted if key not in found]:
            found.update(zip(missing, loader(missing), strict=True))
        with self._lock:
            for key, value in found.items():
                self._entries[key] = value
                self._entries.move_to_end(key)
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return found
