"""Keep pending work safe from changes to the memory that it reads.

The work is given a copy, or is done first. Where neither fits the budget the memory is locked, or the change refused.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewise import budget
from tilewise.errors import Location
from tilewise.trace import feeds, files, segment
from tilewise.trace.spec import Array, Memory, describe
from tilewise.trace.storage import Storage
from tilewise.units import format_bytes

if TYPE_CHECKING:
    from tilewise.trace.call import Call

_COSTLY_COPIES = 32
"""A copy is worth getting rid of if this many would not fit the budget."""


def capture(call: Call, array: Array) -> int:
    """A feed with the present contents of an array that untraced code can write to."""
    evaluator, known, threads = call.evaluator, call.external_feeds, call.options.threads
    plain = np.asarray(array)
    key = plain.__array_interface__["data"][0], plain.shape, plain.strides, plain.dtype
    feed = evaluator.captured.get(key)
    if feed in known and (feeds.overlap(known[feed], plain) or feeds.same_bits(known[feed], plain, threads)):
        return feed
    feed = evaluator.captured[key] = call.fresh_id()
    known[feed] = plain.view()
    count_bytes = feeds.snapshot_bytes(plain)
    evaluator.cheap_bytes = max(evaluator.cheap_bytes, count_bytes)
    if feeds.can_change(plain) and (count_bytes <= feeds.NEGLIGIBLE_BYTES or evaluator.can_spare(count_bytes)):
        known[feed] = _copy(call, plain)
        if count_bytes > call.options.memory // _COSTLY_COPIES:
            evaluator.originals[feed] = feeds.Original(plain)
    else:
        evaluator.declined_bytes += count_bytes
        evaluator.locks.add(feed, array)
    return feed


def drop_copies(call: Call) -> None:
    """The body has ended, so arrays that it did not change after all can be read where they are."""
    evaluator, known, threads = call.evaluator, call.external_feeds, call.options.threads
    originals, evaluator.originals = evaluator.originals, {}
    for feed, original in originals.items() if not evaluator.unsaved else ():
        if feed in known and (array := original.get()) is not None and feeds.same_bits(known[feed], array, threads):
            known[feed] = array


def protect(call: Call, targets: Sequence[Memory] | None, what: str | None) -> list[int]:
    """Make pending work independent of memory that is about to change; of all memory, if `targets` is None.

    It copies the feeds that are read, or computes their readers, whichever takes less. If neither fits, it refuses in
    the name of `what`, or without a name returns the feeds that are still at risk.
    """
    evaluator = call.evaluator
    live = evaluator.collect()
    pending = [storage for storage in live if storage.memory is None]
    known = call.external_feeds
    read = sorted(segment.reachable(call.tape, known, [v for s in pending for v in s.roots]) & known.keys())
    at_risk = [feed for feed in read if targets is None or any(feeds.overlap(known[feed], t) for t in targets)]
    evaluator.captured = {key: feed for key, feed in evaluator.captured.items() if feed not in at_risk}
    if not at_risk:
        return []
    readers = _readers(call, pending, at_risk)
    copy_bytes = sum(feeds.snapshot_bytes(known[feed]) for feed in at_risk)
    reader_bytes = sum(storage.fresh_bytes for storage in readers)
    # A copy is preferred while it is affordable, since it needs no program and leaves the readers to be fused.
    room_bytes = call.options.memory - evaluator.scratch.held_bytes
    may_copy = call.closed or not any(files.is_dataset(known[feed]) for feed in at_risk)
    if (may_copy and evaluator.can_spare(copy_bytes)) or copy_bytes <= min(reader_bytes, room_bytes):
        replace_feeds(call, {feed: _copy(call, known[feed]) for feed in at_risk}, live)
    elif reader_bytes <= room_bytes and not call.closed:
        evaluator.compute(readers, scratch=True)
        evaluator.collect()
    elif what is None:
        return at_risk
    else:
        largest = max((known[feed] for feed in at_risk), key=feeds.snapshot_bytes)
        value = f"{describe(largest.shape, largest.dtype)}: {format_bytes(largest.nbytes)}"
        cause = f"{Location(*call.line)}: {what} overwrites an array that earlier lines have yet to read, {value}."
        needed_bytes = evaluator.scratch.held_bytes + min(copy_bytes, reader_bytes) + budget.PLAN_RESERVE_BYTES
        raise evaluator.budget_error(cause, needed_bytes)
    return []


def replace_feeds(call: Call, snapshots: Mapping[int, Memory], live: Iterable[Storage]) -> None:
    """Give pending work copies to read. The storages whose memory was copied move on to new versions."""
    known = call.external_feeds
    for storage in live:
        if storage.version in snapshots and storage.memory is not None:
            storage.version = call.fresh_id()
            known[storage.version] = storage.memory
    for feed, copied in snapshots.items():
        known[feed] = copied
        call.evaluator.scratch.add(copied)
        call.evaluator.locks.discard(feed)


def _readers(call: Call, pending: Sequence[Storage], at_risk: Collection[int]) -> list[Storage]:
    tainted = set(at_risk)
    for value, entry in call.tape.items():
        if value not in call.external_feeds and not tainted.isdisjoint(entry[1]):
            tainted.add(value)
    return [storage for storage in pending if not tainted.isdisjoint(storage.roots)]


def _copy(call: Call, memory: Memory) -> Memory:
    copied = files.snapshot(memory) if call.computes else feeds.snapshot(memory)
    call.evaluator.scratch.add(copied)
    return copied
