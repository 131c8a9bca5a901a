"""Compute the values of a call's lazy arrays, within its budget.

It decides what is put in memory and what stays lazy, keeps pending work safe from writes, and forgets what nothing
can reach. Whatever it holds is taken off the budget that a plan is made for.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilewise import programs
from tilewise.errors import Location, MemoryBudgetError
from tilewise.options import Options
from tilewise.trace import cache, feeds, segment, sorts
from tilewise.trace.lazy import STALE, Lazy, Storage
from tilewise.trace.segment import Cost, Segment
from tilewise.trace.spec import Array, Memory, describe
from tilewise.units import format_budget, format_bytes

if TYPE_CHECKING:
    from tilewise.trace.call import Call

T = TypeVar("T")

_NEGLIGIBLE_BYTES = 1024
"""A value this small is always worth keeping."""

_PLAN_RESERVE_BYTES = 2**20
"""Left for tiles when a budget is suggested for a plan that has not been made."""

_OPERATIONS_PER_MIN_WORK = 8
"""Tracing costs time for each operation, so a long tape has to bring more work than a short one."""


def is_small(cost: Cost, options: Options) -> bool:
    """Whether NumPy would do the work sooner than compiled code, and within the budget."""
    worthwhile = options.min_work * max(1, cost.operations // _OPERATIONS_PER_MIN_WORK)
    return cost.work < worthwhile and cost.scratch_bytes <= options.memory


def always_compiles(options: Options) -> bool:
    return options.strict or not options.min_work or programs.dumping()


class Evaluator:
    def __init__(self, call: Call) -> None:
        self.call: Call = weakref.proxy(call)  # A cycle would keep the feeds allocated after the call.
        self.scratch = feeds.Scratch()
        self.locks = feeds.Locks()
        self.cheap_bytes = _NEGLIGIBLE_BYTES
        """A value no larger than the largest array given is cheap to store, beside computing it again."""
        self.compiled = False
        """Some work was large enough to be worth tracing."""
        self.has_sorts = False
        """A sort has been recorded, so the tape has to be searched for them."""
        self._declined_bytes = 0
        self._captured: dict[Hashable, int] = {}  # So that what is read twice is one feed.

    def can_spare(self, count_bytes: int) -> bool:
        """Whether something may be kept that need not be. Half of the budget is left for what must be."""
        return self.scratch.held_bytes + count_bytes <= self.call.options.memory // 2

    # Computing.

    def parts(self, arrays: Sequence[Lazy], whole: Collection[Storage] = (), share: bool = True) -> list[Lazy]:
        """For each array, itself, or a copy of its elements where the rest of its storage need not be computed.

        Storages in `whole` are not taken apart. With `share`, nor are those that have other views, if they fit.
        """
        wanted_bytes: dict[Storage, int] = {}
        for array in arrays:
            wanted_bytes[array._storage] = wanted_bytes.get(array._storage, 0) + array.nbytes
        partial = {s for s, count in wanted_bytes.items() if s.memory is None and count < s.nbytes and s not in whole}
        if not partial:
            return list(arrays)
        views = Counter(array._storage for array in self.call.live_arrays())
        parts = []
        for array in arrays:
            storage = array._storage
            if storage in partial and views[storage] == 1:
                array._become(self.call.copy(array))
            elif storage in partial and not (share and self.can_spare(storage.nbytes)):
                array = self.call.copy(array)
            parts.append(array)
        return parts

    def compute_for_break(self, arrays: Sequence[Lazy], what: str) -> None:
        """Put arrays' storages in memory as scratch, and with them the cheap ones that are live."""
        needed = unique(array._storage for array in arrays if array._storage.memory is None)
        if not needed:
            return
        live = self.collect()
        needed_bytes = sum(storage.nbytes for storage in needed)
        if self.scratch.held_bytes + needed_bytes > self.call.options.memory:
            raise self.refusal(what, max(needed, key=lambda storage: storage.nbytes), needed_bytes)
        kept, kept_bytes = [], 0
        for storage in self.cheap([storage for storage in live if storage not in needed]):
            if self.can_spare(needed_bytes + kept_bytes + storage.nbytes):
                kept.append(storage)
                kept_bytes += storage.nbytes
            else:
                self._declined_bytes += storage.nbytes
        try:
            self.compute(needed + kept, scratch=True)
        except MemoryBudgetError:
            if not kept:
                raise
            self._declined_bytes += kept_bytes
            self.compute(needed, scratch=True)
        self.collect()

    def cheap(self, storages: Iterable[Storage]) -> list[Storage]:
        return [storage for storage in storages if storage.memory is None and storage.nbytes <= self.cheap_bytes]

    def compute(self, storages: Sequence[Storage], scratch: bool) -> None:
        """Put storages in memory, by one program. Unless they are `scratch`, they are outside the budget."""
        if self.has_sorts:
            sorts.settle(self.call, [storage.version for storage in storages])
            for storage in storages:
                if storage.memory is not None and not scratch:
                    self.scratch.discard(storage.memory)
            storages = [storage for storage in storages if storage.memory is None]
        if not storages:
            return
        call = self.call
        piece = segment.cut(call.tape, call.external_feeds, [(storage.version, storage.order) for storage in storages])
        held_bytes = self.scratch.held_bytes + (sum(storage.nbytes for storage in storages) if scratch else 0)
        for storage, memory in zip(storages, self.execute(piece, held_bytes), strict=True):
            storage.memory = call.external_feeds[storage.version] = memory
            if scratch:
                self.scratch.add(memory)

    def execute(self, piece: Segment, held_bytes: int) -> Sequence[Memory]:
        call, options = self.call, self.call.options
        if self.note_obstacle():
            return segment.run_in_numpy(piece)
        cost = cache.cost(piece)
        if not cost.work or (is_small(cost, options) and not always_compiles(options)):
            return segment.run_in_numpy(piece)
        self.compiled = True
        code = self.within_budget(lambda left: cache.compiled(piece, left, call.owner), held_bytes)
        arrays: Any = piece.feeds
        return code(arrays, piece.scalars)

    def note_obstacle(self) -> bool:
        """Whether another front end recorded something that keeps the tape from being compiled."""
        obstacle = self.call.inherited_obstacle or self.call.obstacle()
        if obstacle is not None:
            op, reason = obstacle
            self.call.note_break(reason, (op.file, op.line))
        return obstacle is not None

    def within_budget(self, plan: Callable[[Options], T], held_bytes: int) -> T:
        """Plan with what is left of the budget."""
        options = self.call.options
        if not held_bytes and not self._declined_bytes:
            return plan(options)
        left_bytes = options.memory - held_bytes
        # Rounded down, so that the rounds of a loop share a plan although they hold a little more or less.
        rounded_bytes = left_bytes - left_bytes % max(options.memory // 16, 1)
        cause, needed_bytes = f"{Location(*self.call.line)}: there is no room left to compute in.", _PLAN_RESERVE_BYTES
        for memory in unique(count for count in (rounded_bytes, left_bytes) if count > 0):
            try:
                return plan(dataclasses.replace(options, memory=memory))
            except MemoryBudgetError as error:
                cause, needed_bytes = str(error).partition("The budget is")[0].rstrip(), error.needed_bytes
        held = f" Arrays that NumPy needs or made take {format_bytes(held_bytes)}." if held_bytes else ""
        raise self._budget_error(cause + held, held_bytes + needed_bytes)

    def refusal(self, what: str, largest: Storage, needed_bytes: int) -> MemoryBudgetError:
        value = f"{describe(largest.shape, largest.dtype)}: {format_bytes(largest.nbytes)}"
        cause = f"{Location(*self.call.line)}: {what} needs all of an intermediate, {value}."
        # NumPy's result will be held too, and is likely to be as large as its operands.
        return self._budget_error(cause, self.scratch.held_bytes + 2 * needed_bytes + _PLAN_RESERVE_BYTES)

    def _budget_error(self, cause: str, needed_bytes: int) -> MemoryBudgetError:
        # A larger budget would keep what this one declined, in up to half of itself.
        needed_bytes += min(self._declined_bytes, needed_bytes)
        budget = format_bytes(self.call.options.memory)
        message = f'{cause}\nThe budget is {budget}. It would fit with memory="{format_budget(needed_bytes)}".'
        return MemoryBudgetError(message, needed_bytes)

    # Keeping pending work safe.

    def window(self, array: Lazy) -> int:
        """A feed that is a view of a storage's memory."""
        key = array._storage.version, array._access
        if key not in self._captured:
            self._captured[key] = self.call.fresh_id()
            self.call.external_feeds[self._captured[key]] = self.call.view_of(array)
        return self._captured[key]

    def capture(self, array: Array) -> int:
        """A feed with the present contents of an array that untraced code can write to."""
        known = self.call.external_feeds
        plain = np.asarray(array)
        key = plain.__array_interface__["data"][0], plain.shape, plain.strides, plain.dtype
        feed = self._captured.get(key)
        if feed in known and (feeds.overlap(known[feed], plain) or feeds.same_bits(known[feed], plain)):
            return feed
        feed = self._captured[key] = self.call.fresh_id()
        known[feed] = plain.view()
        count_bytes = feeds.snapshot_bytes(plain)
        self.cheap_bytes = max(self.cheap_bytes, count_bytes)
        if feeds.can_change(plain) and (count_bytes <= _NEGLIGIBLE_BYTES or self.can_spare(count_bytes)):
            known[feed] = self._snapshot(plain)
        else:
            self._declined_bytes += count_bytes
            self.locks.add(feed, array)
        return feed

    def protect(self, targets: Sequence[Memory] | None, what: str | None) -> list[int]:
        """Make pending work independent of memory that is about to change; of all memory, if `targets` is None.

        It copies the feeds that are read, or computes their readers, whichever takes less. If neither fits, it refuses
        in the name of `what`, or without a name returns the feeds that are still at risk.
        """
        call = self.call
        live = self.collect()
        pending = [storage for storage in live if storage.memory is None]
        known = call.external_feeds
        read = sorted(segment.reachable(call.tape, known, [s.version for s in pending]) & known.keys())
        at_risk = [feed for feed in read if targets is None or any(feeds.overlap(known[feed], t) for t in targets)]
        self._captured = {key: feed for key, feed in self._captured.items() if feed not in at_risk}
        if not at_risk:
            return []
        readers = self._readers(pending, at_risk)
        copy_bytes = sum(feeds.snapshot_bytes(known[feed]) for feed in at_risk)
        reader_bytes = sum(storage.nbytes for storage in readers)
        # A copy is preferred while it is affordable, since it needs no program and leaves the readers to be fused.
        room_bytes = call.options.memory - self.scratch.held_bytes
        if self.can_spare(copy_bytes) or copy_bytes <= min(reader_bytes, room_bytes):
            self._replace_by_snapshots(at_risk, live)
        elif reader_bytes <= room_bytes and not call.closed:
            self.compute(readers, scratch=True)
            self.collect()
        elif what is None:
            return at_risk
        else:
            largest = max((known[feed] for feed in at_risk), key=feeds.snapshot_bytes)
            value = f"{describe(largest.shape, largest.dtype)}: {format_bytes(largest.nbytes)}"
            cause = f"{Location(*call.line)}: {what} overwrites an array that earlier lines have yet to read, {value}."
            needed_bytes = self.scratch.held_bytes + min(copy_bytes, reader_bytes) + _PLAN_RESERVE_BYTES
            raise self._budget_error(cause, needed_bytes)
        return []

    def _readers(self, pending: Sequence[Storage], at_risk: Collection[int]) -> list[Storage]:
        tainted = set(at_risk)
        for value, entry in self.call.tape.items():
            if value not in self.call.external_feeds and not tainted.isdisjoint(entry[1]):
                tainted.add(value)
        return [storage for storage in pending if storage.version in tainted]

    def _replace_by_snapshots(self, at_risk: Collection[int], live: Iterable[Storage]) -> None:
        known = self.call.external_feeds
        for storage in live:
            if storage.version in at_risk:
                storage.version = self.call.fresh_id()
                known[storage.version] = storage.memory
        for feed in at_risk:
            known[feed] = self._snapshot(known[feed])
            self.locks.discard(feed)

    def _snapshot(self, memory: Memory) -> Memory:
        copied = feeds.snapshot(memory)
        self.scratch.add(copied)
        return copied

    def collect(self) -> list[Storage]:
        """Drop the entries and feeds that no live array depends on, and return the live storages."""
        call = self.call
        arrays = call.live_arrays()
        for array in arrays:
            array._seen = STALE
        live = unique(array._storage for array in arrays)
        needed = segment.reachable(call.tape, call.external_feeds, [storage.version for storage in live])
        call.external_feeds = {feed: memory for feed, memory in call.external_feeds.items() if feed in needed}
        needed -= call.external_feeds.keys()
        call.tape = {value: entry for value, entry in call.tape.items() if value in needed or value in call.entered}
        self._captured = {key: feed for key, feed in self._captured.items() if feed in call.external_feeds}
        self.locks.keep(call.external_feeds)
        return live


def unique(values: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(values))
