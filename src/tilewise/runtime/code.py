"""The machine code of this process, by what it was made from, so that programs share their functions."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from tilewise.runtime.recent import Recent

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class CodeCache(Generic[K, V]):
    """Keeps the most recently used entries. A program holds on to its own, so dropping one unloads nothing live."""

    def __init__(self, capacity: int) -> None:
        self._entries: Recent[V] = Recent(capacity)

    def get(self, keys: Iterable[K], loader: Callable[[list[K]], Sequence[V]]) -> dict[K, V]:
        """`loader` is called once, with all the keys that are missing."""
        wanted = list(dict.fromkeys(keys))
        found = {key: value for key in wanted if (value := self._entries.get(key)) is not None}
        if missing := [key for key in wanted if key not in found]:
            for key, value in zip(missing, loader(missing), strict=True):
                found[key] = value
                self._entries.put(key, value)
        return found
