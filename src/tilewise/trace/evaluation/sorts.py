"""Decide what becomes of the sorts on the tape, which is known only once their readers are.

A sort that is read only near its ends compiles. NumPy runs any other: on tiles if it has several lines, and otherwise
as a break, which is put off until its value is needed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewise.graph.sorting import is_near_ends
from tilewise.trace import layout, segment
from tilewise.trace.lazy import Lazy, LazyScalar
from tilewise.trace.primitives import PRIMITIVES, SORTS, VIEWS, Site
from tilewise.trace.recorder import Entry
from tilewise.trace.spec import Memory, Spec
from tilewise.trace.storage import Storage

if TYPE_CHECKING:
    from tilewise.trace.call import Call

_FOLLOWED = ("slice", "transpose", "copy")
"""The primitives through which positions of a sort are traced. Any other reads all that it is given."""


def settle(call: Call, roots: Sequence[int]) -> None:
    """Have NumPy run the sorts below `roots` that do not compile, and tell the others which positions are read."""
    read = _positions_read(call, roots)
    if whole := [sort for sort, positions in read.items() if positions is None and not _has_tiles(call, sort)]:
        for sort in whole:
            _run_in_numpy(call, sort)
            call.evaluator.collect()
        read = _positions_read(call, roots)
    for sort, positions in read.items():
        name, operands, attributes, shape, dtype, line = call.tape[sort]
        if "on_tiles" not in dict(attributes):  # Once NumPy has broken the ties, they stay that way.
            decision = {"on_tiles": True} if positions is None else {"positions": positions}
            call.tape[sort] = name, operands, tuple((dict(attributes) | decision).items()), shape, dtype, line


def _has_tiles(call: Call, sort: int) -> bool:
    _, _, attributes, shape, *_ = call.tape[sort]
    return not call.options.strict and math.prod(shape) > shape[dict(attributes)["axis"]]


def set_apart(call: Call, results: list[Lazy]) -> list[Lazy]:
    """The results, with copies for the ends of a sort: for them to share its memory, all of it would be computed."""
    if not call.evaluator.has_sorts:
        return results
    views = [x for x in results if x._storage.memory is None and not _compiles(call, x._storage.version)]
    apart = {x._storage for x in views} - {x._storage for x in views if not _compiles(call, call.read(x))}
    return [call.copy(x, scalar=type(x) is LazyScalar) if x._storage in apart else x for x in results]


class _Window(NamedTuple):
    """A view of a sort that has these of its `positions`, along `axis` unless only one was picked out."""

    sort: int
    axis: int | None
    positions: range


def _positions_read(call: Call, roots: Sequence[int]) -> dict[int, tuple[int, ...] | None]:
    """For each sort that `roots` depend on, in order, the positions that are read; or None if NumPy has to run it."""
    tape, feeds, ends = call.tape, call.external_feeds, set(roots)
    windows: dict[int, _Window] = {}
    extents: dict[int, int] = {}
    for value in sorted(segment.reachable(tape, feeds, ends).difference(feeds)):
        name, operands, attributes, shape, *_ = tape[value]
        if name in _FOLLOWED and operands[0] in windows:
            windows[value] = _through(windows[operands[0]], tape[value])
            continue
        ends.update(operands)
        if name in SORTS:
            axis = dict(attributes)["axis"]
            windows[value], extents[value] = _Window(value, axis, range(shape[axis])), shape[axis]
    read: dict[int, tuple[int, ...] | None] = dict.fromkeys(extents, ())
    for sort, _, positions in (windows[value] for value in ends & windows.keys()):
        known = read[sort]
        compiles = known is not None and len(positions) < extents[sort] and is_near_ends(positions, extents[sort])
        read[sort] = tuple(sorted({*(known or ()), *positions})) if compiles else None
    return read


def _compiles(call: Call, value: int) -> bool:
    """Whether a value is a view of a sort, and near its ends."""
    tape, feeds, source = call.tape, call.external_feeds, value
    while source not in feeds and tape[source][0] in _FOLLOWED:
        source = tape[source][1][0]
    return source not in feeds and tape[source][0] in SORTS and _positions_read(call, [value])[source] is not None


def _through(window: _Window, entry: Entry) -> _Window:
    name, attributes = entry[0], dict(entry[2])
    if window.axis is None or name == "copy":
        return window
    if name == "transpose":
        return window._replace(axis=attributes["axes"].index(window.axis))
    key = attributes["key"]
    place = [place for place, item in enumerate(key) if item is not None][window.axis]
    item, old = key[place], window.positions
    chosen = item if isinstance(item, range) else range(item, item + 1)
    positions = range(old.start + old.step * chosen.start, old.start + old.step * chosen.stop, old.step * chosen.step)
    axis = sum(not isinstance(earlier, int) for earlier in key[:place])
    return _Window(window.sort, axis if isinstance(item, range) else None, positions)


def _run_in_numpy(call: Call, sort: int) -> None:
    """The break, as if at the sort's own line. Its result becomes a feed."""
    evaluator, later_line = call.evaluator, call.line
    name, (operand,), attributes, shape, dtype, call.line = call.tape[sort]
    keywords = dict(attributes)
    called, order = keywords["called"], keywords["order"]
    if not call.closed:
        call.note_break(f"{called} is not compiled")
    memory = _lying_in_memory(call, operand)
    if memory is None:
        storage = _storage_of(call, operand) or Storage(operand, shape, call.tape[operand][4], order)
        if evaluator.scratch.held_bytes + storage.nbytes > call.options.memory and not call.closed:
            raise evaluator.refusal(called, storage, storage.nbytes)
        evaluator.compute([storage], scratch=True)
        memory = storage.memory
    result: Memory = Spec(shape, dtype, layout.dense(shape, order, dtype.itemsize))
    if call.computes:
        result = segment.in_order(PRIMITIVES[name].run(Site(shape, dtype), memory, **keywords), order)
    evaluator.scratch.add(result)
    evaluator.cheap_bytes = max(evaluator.cheap_bytes, result.nbytes)
    call.external_feeds[sort], call.line = result, later_line
    if (own := _storage_of(call, sort)) is not None:
        own.memory = result


def _storage_of(call: Call, value: int) -> Storage | None:
    return next((array._storage for array in call.live_arrays() if array._storage.version == value), None)


def _lying_in_memory(call: Call, value: int) -> Memory | None:
    """A value that is a feed or a view of one. Where there are no contents, the feed stands for its views."""
    views = []
    while value not in call.external_feeds:
        if call.tape[value][0] not in VIEWS:
            return None
        views.append(call.tape[value])
        value = call.tape[value][1][0]
    memory: Memory = call.external_feeds[value]
    for name, _, attributes, shape, dtype, _ in reversed(views if call.computes else []):
        memory = PRIMITIVES[name].run(Site(shape, dtype), memory, **dict(attributes))
    return memory
