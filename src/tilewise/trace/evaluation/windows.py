"""Read a small part of a feed as a feed of its own, called a window.

That leaves the part's position out of the cache key, so the rounds of a loop share their code. It also says which
bytes some work reads, so that a write to other bytes need not wait for it.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from tilewise.trace import feeds, files, layout
from tilewise.trace.primitives import PARTS, VIEWS
from tilewise.trace.recorder import Entry
from tilewise.trace.spec import Memory, Spec
from tilewise.trace.storage import Access, apply_access

_NARROWING = frozenset({"slice", "diagonal", "field", *PARTS})
_FOLLOWED = _NARROWING | {"transpose", "reshape"}


class Window(NamedTuple):
    """Some or all of the memory of the feed `whole`."""

    memory: Memory
    whole: int


def view(memory: Memory, access: Access) -> Memory:
    """The view of an array, or the description of one. The steps are known to need no copy."""
    if not isinstance(memory, Spec):
        return apply_access(memory, access, writeable=True)
    if not access:
        return memory
    whole = feeds.phantom(memory)
    part = apply_access(whole, access, writeable=True)
    described = Spec(part.shape, part.dtype, part.strides)
    described.base, described.access = memory.base or memory, memory.access + access
    described.offset_bytes = memory.offset_bytes + feeds.address(part) - feeds.address(whole)
    return described


def read_by(
    tape: Mapping[int, Entry], known: Mapping[int, Memory], roots: Iterable[int]
) -> tuple[dict[int, Window], set[int]]:
    """The windows and feeds that `roots` depend on, and all the ids on the way. Equal windows are one object."""
    found: dict[int, Window] = {}
    made: dict[Hashable, Window | None] = {}
    reached = set(roots)
    stack = list(reached)
    while stack:
        value = stack.pop()
        if value in known:
            found[value] = Window(known[value], value)
        elif tape[value][0] in _NARROWING and (window := _window(tape, known, value, made)):
            found[value] = window
        else:
            for operand in tape[value][1]:
                if operand not in reached:
                    reached.add(operand)
                    stack.append(operand)
    return found, reached


def _window(
    tape: Mapping[int, Entry], known: Mapping[int, Memory], value: int, made: dict[Hashable, Window | None]
) -> Window | None:
    """A view that has most of a feed is left to the scheduler, which gains from knowing what else reads the feed."""
    count_bytes = math.prod(tape[value][3]) * tape[value][4].itemsize
    access: Access = ()
    while value not in known:
        name, operands, attributes, shape, _, _ = tape[value]
        if name not in _FOLLOWED:
            return None
        access, value = ((name, attributes, shape), *access), operands[0]
    if 2 * count_bytes > known[value].nbytes or known[value].nbytes >= feeds.ADDRESSABLE_BYTES:
        return None
    if (value, access) not in made:
        memory = _without_copy(known[value], access)
        serves = memory is not None and files.is_worth_narrowing(memory, known[value])
        made[value, access] = Window(memory, value) if serves else None  # type: ignore[arg-type]
    return made[value, access]


def _without_copy(memory: Memory, access: Access) -> Memory | None:
    """A feed that has been replaced by a snapshot may no longer have the strides that made a reshape a view."""
    start = 0
    for place, (name, _, shape) in enumerate(access):
        if name == "reshape":
            memory, start = view(memory, access[start:place]), place
            if layout.reshaped(memory.shape, memory.strides, memory.dtype.itemsize, shape) is None:
                return None
    return view(memory, access[start:])


def last_readers(tape: dict[int, Entry]) -> dict[int, int]:
    """For each id, the greatest of those that read it, directly or through views."""
    last: dict[int, int] = {}
    for value, (name, operands, *_) in reversed(tape.items()):
        latest = last.get(value, value) if name in VIEWS else value
        for operand in operands:
            last[operand] = max(last.get(operand, latest), latest)
    return last
