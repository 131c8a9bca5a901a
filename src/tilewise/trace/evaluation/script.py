"""Work that has been planned and not yet done: programs and copies, in order, on memory that is named.

An array or a dataset stands for itself. Another `Spec` stands for an array that the caller supplies, or else for one
that is allocated when it is first written and dropped after its last use. So a script that fits the budget can be run,
only reported, or kept by an `Executable`.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.trace import cache, files, layout
from tilewise.trace.segment import Segment
from tilewise.trace.spec import Array, Memory, Spec
from tilewise.trace.storage import apply_access


class Run(NamedTuple):
    """`code` takes the feeds, the scalars and the destinations by position."""

    piece: Segment
    code: Any
    destinations: Sequence[Memory]

    @property
    def memories(self) -> Sequence[Memory]:
        return (*self.piece.feeds, *self.destinations)

    def reading(self, substitute: Callable[[Memory], Memory]) -> "Run":
        return self._replace(piece=self.piece._replace(feeds=[*map(substitute, self.piece.feeds)]))

    def perform(self, bind: Callable[[Memory], Array]) -> None:
        piece, code, feeds = self.piece, self.code, [*map(bind, self.piece.feeds)]
        moved = any(array.strides != planned[2] for array, planned in zip(feeds, piece.structure.feeds, strict=True))
        if moved and isinstance(code, cache.Compiled):
            code = cache.compiled(piece.fed(feeds), code.options, owner=None)
        code(feeds, piece.scalars, dict(enumerate(map(bind, self.destinations))))


class Copy(NamedTuple):
    source: Memory
    destination: Memory

    @property
    def memories(self) -> Sequence[Memory]:
        return self

    @property
    def destinations(self) -> Sequence[Memory]:
        return (self.destination,)

    def reading(self, substitute: Callable[[Memory], Memory]) -> "Copy":
        return self._replace(source=substitute(self.source))

    def perform(self, bind: Callable[[Memory], Array]) -> None:
        files.copy(bind(self.source), bind(self.destination))


class Put(NamedTuple):
    """`destination[positions] = source`, or `ufunc.at`. For a few elements, that saves a pass over all the others."""

    source: Memory
    positions: Sequence[Memory]
    destination: Memory
    ufunc: np.ufunc | None

    @property
    def memories(self) -> Sequence[Memory]:
        return self.source, *self.positions, self.destination

    @property
    def destinations(self) -> Sequence[Memory]:
        return (self.destination,)

    def reading(self, substitute: Callable[[Memory], Memory]) -> "Put":
        return self

    def perform(self, bind: Callable[[Memory], Array]) -> None:
        with np.errstate(all="ignore"):
            put: Any = operator.setitem if self.ufunc is None else self.ufunc.at
            put(bind(self.destination), tuple(map(bind, self.positions)), bind(self.source))


Action = Run | Copy | Put
Script = Sequence[Action]


def fresh(shape: layout.Shape, dtype: np.dtype[Any], order: layout.Order | None) -> Spec:
    return Spec(shape, dtype, layout.dense(shape, order, dtype.itemsize))


def fresh_like(memory: Memory) -> Spec:
    return fresh(memory.shape, memory.dtype, layout.order_of(memory))


def perform(script: Script, arrays: dict[int, Array], kept: Collection[int]) -> None:
    """`arrays` has the array for a `Spec` by its `id`. It gains those of the new ones that are to be `kept`."""
    last_uses = {
        id(memory.base or memory): number
        for number, action in enumerate(script)
        for memory in action.memories
        if isinstance(memory, Spec) and not files.is_dataset(memory)
    }
    dropped: dict[int, list[int]] = {}
    for key, number in last_uses.items():
        if key not in kept and key not in arrays:
            dropped.setdefault(number, []).append(key)
    for number, action in enumerate(script):
        action.perform(lambda memory: bound(memory, arrays))
        for key in dropped.get(number, ()):
            del arrays[key]


def bound(memory: Memory, arrays: dict[int, Array]) -> Array:
    if not isinstance(memory, Spec) or files.is_dataset(memory):
        return memory  # type: ignore[return-value]
    whole = memory.base or memory
    if id(whole) not in arrays:
        order = layout.order_of(whole)
        made = np.empty([whole.shape[axis] for axis in order], whole.dtype)
        inverse = sorted(range(len(order)), key=order.__getitem__)
        arrays[id(whole)] = made if order == layout.c_order(len(order)) else made.transpose(inverse)
    return apply_access(arrays[id(whole)], memory.access, writeable=True)
