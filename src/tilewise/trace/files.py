"""Find the feeds and destinations of a segment that lie in files, and hand those files to what runs it.

A memory map stays an array to the rest of the front end. A dataset is a `Spec` with a `source`, so that views of it,
overlaps and writes are planned as for any array that is only described. Either becomes a `File` when work is run.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.runtime.files import File, naming
from tilewise.trace import encoding, feeds, formats
from tilewise.trace.spec import Array, Memory, Spec
from tilewise.trace.storage import apply_access
from tilewise.transfer import Medium

if TYPE_CHECKING:
    from tilewise.trace.segment import Segment

Media = tuple[tuple[tuple[int, Medium], ...], ...]
"""Of the graph's inputs and then of its outputs: the positions of those in files. It is empty if there are none."""

_MAPPED_SHARE = 8
"""Maps are read where they lie for as long as they take no more than one part in so many of the budget."""

_SMALL_MAP_BYTES = 2**24


class Residents:
    """What files keep resident for the rest of a call: the maps that are read in place, and libraries' caches."""

    def __init__(self) -> None:
        self._maps: dict[Hashable, int] = {}
        self._caches: dict[Hashable, int] = {}
        self.nbytes = 0

    def attach(self, piece: Segment, budget_bytes: int) -> Segment:
        """The segment with the media of the files that it is to move tile by tile."""
        if not any(map(is_on_file, (*piece.feeds, *piece.destinations))):
            return piece
        read, position = [], 0
        for feed in piece.feeds:
            if is_on_file(feed) and feed.size and not self._stays_mapped(feed, budget_bytes):
                read += [(at, self._medium(file, False)) for at, file in enumerate(_pieces(feed), position)]
            position += sum(1 for _ in encoding.pieces(feed.shape, feed.dtype, feed.strides))
        # A write through a map would meet a full disk as a signal.
        targets = [(at, memory) for at, memory in enumerate(piece.destinations) if is_on_file(memory) and memory.size]
        written = [(at, self._medium(_pieces(memory)[0], True)) for at, memory in targets]
        self.nbytes = sum(self._maps.values()) + sum(self._caches.values())
        media = (tuple(read), tuple(written)) if read or written else ()
        return piece._replace(structure=piece.structure._replace(media=media))

    def _stays_mapped(self, feed: Memory, budget_bytes: int) -> bool:
        if (whole := formats.mapping_of(_source(feed))) is None:
            return False
        if (key := id(whole.base)) not in self._maps:
            if sum(self._maps.values()) + whole.nbytes > budget_bytes // _MAPPED_SHARE:
                return False
            self._maps[key] = whole.nbytes
        mapped: Any = file_of(feed)
        with naming(mapped, "read"):
            mapped.check()
        return True

    def _medium(self, file: File, writing: bool) -> Medium:
        self._caches[file.identity] = max(self._caches.get(file.identity, 0), file.cache_bytes(writing))
        return file.medium(writing)


def is_on_file(memory: Memory) -> bool:
    if isinstance(memory, Spec):
        return (memory.base or memory).source is not None
    return memory.base is not None and formats.mapping_of(memory) is not None


def is_dataset(memory: Memory) -> bool:
    return isinstance(memory, Spec) and isinstance((memory.base or memory).source, File)


def _source(memory: Memory) -> Any:
    """An array, or a dataset's file. Only slices are ever taken of a dataset."""
    if not isinstance(memory, Spec):
        return memory
    source = (memory.base or memory).source
    if not isinstance(source, File):
        return apply_access(source, memory.access, writeable=True)
    for _, ((_, key),), _ in memory.access:
        source = source.select(key)
    return source


def file_of(memory: Memory) -> File:
    """For memory that `is_on_file`."""
    source = _source(memory)
    return source if isinstance(source, File) else formats.as_file(source)  # type: ignore[return-value]


def _pieces(memory: Memory) -> list[File]:
    """As `encoding.arguments` gives them."""
    if not isinstance(source := _source(memory), File):
        return [*map(file_of, encoding.arguments([source]))]
    stored = encoding.as_stored(np.empty(0, source.dtype)).dtype
    return [source if stored == source.dtype else source.stored_as(stored)]


def is_worth_narrowing(part: Memory, whole: Memory) -> bool:
    """Whether a part is much less to read. If not, it had better share the passes of the whole's other readers."""
    if not is_on_file(whole) or not part.size or not (is_dataset(whole) or whole.nbytes > _SMALL_MAP_BYTES):
        return True
    if is_dataset(part) and any(name != "slice" for name, _, _ in part.access):  # type: ignore[union-attr]
        return False
    return 2 * file_of(part).medium(False).pass_bytes <= file_of(whole).medium(False).pass_bytes


def arguments(arrays: Sequence[Memory], media: Media) -> list[Any]:
    """What a program takes for its feeds."""
    if not media and Spec not in map(type, arrays):
        return encoding.arguments(arrays)  # type: ignore[arg-type]
    tiled, found = dict(media[0] if media else ()), list[Any]()
    for feed in arrays:
        is_tiled = len(found) in tiled and is_on_file(feed)
        found += _pieces(feed) if is_tiled else encoding.arguments([in_memory(feed) if is_dataset(feed) else feed])  # type: ignore[list-item]
    return found


def destinations(given: Mapping[int, Any], media: Media) -> dict[int, Any]:
    tiled = dict(media[1] if media else ())
    return {at: _pieces(each)[0] if at in tiled else encoding.as_stored(each) for at, each in given.items()}


def in_memory(memory: Memory) -> Array:
    """An array itself, or a copy of what is in a file."""
    if not is_on_file(memory) or memory.dtype.names is not None:
        return memory  # type: ignore[return-value]
    order = sorted(range(memory.ndim), key=lambda axis: -abs(memory.strides[axis]))
    made = np.empty([memory.shape[axis] for axis in order], memory.dtype)
    return file_of(memory).load(made.transpose(sorted(range(memory.ndim), key=order.__getitem__)))


def snapshot(memory: Memory) -> Memory:
    """As `feeds.snapshot`, for a call that has values."""
    is_loaded = is_dataset(memory) or (is_on_file(memory) and 0 not in memory.strides and memory.dtype.names is None)
    return in_memory(memory) if is_loaded else feeds.snapshot(memory)


def copy(source: Any, destination: Any) -> None:
    """`destination[...] = source`, where either may be in a file."""
    if is_on_file(destination) and destination.dtype.names is None:
        values = in_memory(source) if isinstance(source, np.ndarray | Spec) else source
        file_of(destination).save(np.broadcast_to(np.asarray(values, destination.dtype), destination.shape))
    elif isinstance(source, np.ndarray | Spec) and is_on_file(source) and source.dtype.names is None:
        file_of(source).load(destination)
    else:
        destination[...] = source
