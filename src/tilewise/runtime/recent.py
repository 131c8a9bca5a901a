"""A bounded table, for whatever is worth remembering from one call to the next."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from tilewise.runtime import locks

V = TypeVar("V")


class Recent(Generic[V]):
    """A thread-safe mapping that forgets what was used longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: OrderedDict[Hashable, tuple[Hashable, V]] = OrderedDict()
        self._lock = locks.table_lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if (entry := self._values.get(key)) is None:
                return None
            self._values.move_to_end(entry[0])  # The table's own key, which it knows without comparing.
            return entry[1]

    def put(self, key: Hashable, value: V) -> None:
        with self._lock:
            self._values[key] = key, value
            while len(self._values) > self.capacity:
                self._values.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()

    def __len__(self) -> int:
        return len(self._values)
