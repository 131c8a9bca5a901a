"""Compute the values of a call's lazy arrays, within its budget.

It decides what is put in memory and what stays lazy, notes the writes that have yet to reach memory, and forgets what
nothing can reach. Whatever it holds is taken off the budget that a plan is made for.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilewise import budget, programs
from tilewise.errors import Location, MemoryBudgetError
from tilewise.options import Options
from tilewise.trace import activity, cache, feeds, files, segment
from tilewise.trace.cost import Cost
from tilewise.trace.evaluation import capacity, script, sorts, windows, writeback
from tilewise.trace.lazy import Lazy
from tilewise.trace.segment import Segment
from tilewise.trace.spec import Array, Memory, describe
from tilewise.trace.storage import MOST_WASTE, STALE, Storage, Write
from tilewise.units import format_bytes

if TYPE_CHECKING:
    from tilewise.trace.call import Call

T = TypeVar("T")

_BUDGET_STEPS = 16
"""So that the rounds of a loop share a plan."""

_SMALL_WRITES = 8
"""A write is small if this many of them would not fill its storage."""

_OPERATIONS_PER_MIN_WORK = 8
"""Tracing costs time for each operation, so a long tape has to bring more work than a short one."""


def is_small(cost: Cost, options: Options) -> bool:
    """Whether NumPy would do the work sooner than compiled code, and within the budget."""
    worthwhile = options.min_work * max(1, cost.operations // _OPERATIONS_PER_MIN_WORK)
    return cost.avoidable_work < worthwhile and cost.scratch_bytes <= options.memory


def always_compiles(options: Options) -> bool:
    return options.strict or not options.min_work or programs.dumping()


class Evaluator:
    def __init__(self, call: Call) -> None:
        self.call: Call = weakref.proxy(call)  # A cycle would keep the feeds allocated after the call.
        self.scratch = feeds.Scratch()
        self.locks = feeds.Locks()
        self.residents = files.Residents()
        self.cheap_bytes = feeds.NEGLIGIBLE_BYTES
        """A value no larger than the largest array given is cheap to store, beside computing it again."""
        self.compiled = False
        """Some work was large enough to be worth tracing."""
        self.work = 0
        """The element operations so far."""
        self.numpy_bytes = 0
        """The most scratch that NumPy would take for one program."""
        self.has_sorts = False
        """A sort has been recorded, so the tape has to be searched for them."""
        self.unsaved: dict[Storage, None] = {}
        """The storages with writes that have to reach their memory, whether or not an array is left to read them."""
        self.due: dict[Storage, bool] = {}
        """Those to write when the operation in progress ends: True if they have to be, and False if it is quicker."""
        self.pieces = 0
        """How often something has been computed."""
        self.declined_bytes = 0
        """What a larger budget would have kept."""
        self.originals: dict[int, feeds.Original] = {}
        """For the feeds that are large copies, what they were copied from."""
        self.captured: dict[Hashable, int] = {}
        """The feeds that `snapshots.capture` has made, so that what is read twice is one."""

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
        partial = {
            s for s, count in wanted_bytes.items() if s.memory is None and count < s.fresh_bytes and s not in whole
        }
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
        needed_bytes = sum(storage.fresh_bytes for storage in needed)
        self.collect()
        if self.scratch.held_bytes + needed_bytes > self.call.options.memory:
            raise self.refusal(what, max(needed, key=lambda storage: storage.fresh_bytes), needed_bytes)
        self._compute_with_cheap(needed)

    def cut(self, storages: Sequence[Storage]) -> bool:
        """As `compute_for_break`, unless that would take more than can be spared. Returns whether it was done."""
        fresh_bytes = sum(storage.fresh_bytes for storage in storages)
        if not self.can_spare(fresh_bytes) or activity.holders(self.call, storages):
            return False
        try:
            self._compute_with_cheap([*storages], optional=True)
        except MemoryBudgetError:
            return False
        return True

    def _compute_with_cheap(self, needed: list[Storage], optional: bool = False) -> None:
        cheap = self.cheap(storage for storage in self.live_storages() if storage not in needed)
        kept = self.affordable(cheap, sum(storage.fresh_bytes for storage in needed))
        fresh = [storage for storage in kept if storage.home is None]
        if (kept and self.try_to_compute(needed + kept)) or (
            0 < len(fresh) < len(kept) and self.try_to_compute(needed + fresh)
        ):
            return
        self.declined_bytes += sum(storage.nbytes for storage in fresh)
        self.compute([storage for storage in needed if storage.memory is None], scratch=True, optional=optional)
        self.collect()

    def affordable(self, storages: Iterable[Storage], taken_bytes: int = 0) -> list[Storage]:
        """As many as can be spared, in their order."""
        kept = []
        for storage in storages:
            if not storage.fresh_bytes or self.can_spare(taken_bytes + storage.nbytes):
                kept.append(storage)
                taken_bytes += storage.fresh_bytes
            else:
                self.declined_bytes += storage.nbytes
        return kept

    def try_to_compute(self, storages: Sequence[Storage]) -> bool:
        try:
            self.compute(storages, scratch=True, optional=True)
        except MemoryBudgetError:
            return False
        self.collect()
        return True

    def cheap(self, storages: Iterable[Storage]) -> list[Storage]:
        small = [storage for storage in storages if storage.memory is None and storage.fresh_bytes <= self.cheap_bytes]
        return [storage for storage in small if not activity.holders(self.call, [storage])]

    def compute(self, storages: Sequence[Storage], scratch: bool, optional: bool = False) -> None:
        """Put storages in memory. Unless they are `scratch`, they are outside the budget."""
        activity.forbid(self.call, storages)
        if self.has_sorts:
            sorts.settle(self.call, [value for storage in storages for value in storage.roots])
            for storage in storages:
                if storage.memory is not None and not scratch:
                    self.scratch.discard(storage.memory)
            storages = [storage for storage in storages if storage.memory is None]
        if not storages:
            return
        self.pieces += 1
        if any(map(writeback.is_needed, storages)):
            writeback.commit(self, storages, scratch, optional)
            return
        tape, known = self.call.tape, self.call.external_feeds
        # It is probably a loop, or else what is not needed need not be read.
        if self.pieces > 1 or self.call.breaks or any(map(files.is_on_file, known.values())):
            read = windows.read_by(tape, known, [storage.version for storage in storages])[0]
            known = {value: window.memory for value, window in read.items()}
        piece = segment.cut(tape, known, [(storage.version, storage.order) for storage in storages])
        held_bytes = self.scratch.held_bytes + (sum(storage.nbytes for storage in storages) if scratch else 0)
        for storage, memory in zip(storages, self.execute(piece, held_bytes), strict=True):
            self.settle(storage, memory, scratch)

    def settle(self, storage: Storage, memory: Memory, scratch: bool) -> None:
        """Note that a storage's version is in memory."""
        storage.memory = self.call.external_feeds[storage.version] = memory
        if storage.writes:
            storage.home, storage.writes = None, ()
            self.unsaved.pop(storage, None)
        if scratch:
            self.scratch.add(memory)

    def execute(self, piece: Segment, held_bytes: int) -> Sequence[Memory]:
        """A segment's results, in fresh memory."""
        code = self.code_for(piece, held_bytes)
        if self.call.computes:
            return code(piece.feeds, piece.scalars)  # type: ignore[no-any-return]
        typed = zip(segment.result_types(piece.structure), piece.structure.results, strict=True)
        results = [script.fresh(shape, dtype, order) for (shape, dtype), (_, order) in typed]
        return self.perform([script.Run(piece, code, results)], results, held_bytes)

    def code_for(self, piece: Segment, held_bytes: int) -> Any:
        """What runs a segment, as `script.Run` calls it."""
        piece = self.residents.attach(piece, self.call.options.memory)
        return self.prepare(piece, held_bytes + self.residents.nbytes)

    def prepare(self, piece: Segment, held_bytes: int) -> Any:
        call, options = self.call, self.call.options
        structure = cache.interned(piece)
        cost = structure.cost
        self.work += cost.work
        self.numpy_bytes = max(self.numpy_bytes, cost.scratch_bytes)
        if (
            self.note_obstacle(piece, held_bytes, cost)
            or not cost.work
            or (is_small(cost, options) and not always_compiles(options))
        ):
            return functools.partial(segment.run_in_numpy, piece.structure)
        self.compiled = True
        return self.within_budget(lambda left: cache.compiled(piece, left, call.owner, structure), held_bytes)

    def perform(self, actions: script.Script, wanted: Sequence[Memory], held_bytes: int) -> Sequence[Memory]:
        """Run a script, which holds up to `held_bytes`, and return what some of its names have come to stand for."""
        arrays: dict[int, Array] = {}
        with self.locks.lifted():
            script.perform(actions, arrays, set(map(id, wanted)))
        return [script.bound(memory, arrays) for memory in wanted]

    def note_obstacle(self, piece: Segment, held_bytes: int, cost: Cost | None = None) -> bool:
        """Whether a segment is too large to be compiled, or another front end recorded something that cannot be."""
        obstacle = self.call.inherited_obstacle or self.call.obstacle()
        if obstacle is not None:
            op, reason = obstacle
            self.call.note_break(reason, (op.file, op.line))
            return True
        if (excess := capacity.excess(cost or cache.interned(piece).cost)) is None:
            return False
        line = piece.lines[-1] if piece.lines else self.call.line
        self.call.note_break(excess, line)
        if (needed_bytes := held_bytes + capacity.numpy_bytes(piece.structure)) > self.call.options.memory:
            raise self.budget_error(f"{Location(*line)}: {excess}, so NumPy has to do the work.", needed_bytes)
        return True

    def within_budget(self, plan: Callable[[Options], T], held_bytes: int) -> T:
        """Plan with what is left of the budget."""
        options = self.call.options
        if not held_bytes and not self.declined_bytes:
            return plan(options)
        try:
            return budget.plan_beside(plan, options, held_bytes, _BUDGET_STEPS, self.call.line)
        except MemoryBudgetError as error:
            cause, needed_bytes = budget.cause_of(error), error.needed_bytes
        takers = ("Arrays that NumPy needs or made", held_bytes - self.residents.nbytes)
        held = "".join(
            f" {taker} take {format_bytes(count_bytes)}."
            for taker, count_bytes in (takers, ("Files' maps and caches", self.residents.nbytes))
            if count_bytes
        )
        raise self.budget_error(cause + held, held_bytes + needed_bytes)

    def refusal(self, what: str, largest: Storage, needed_bytes: int) -> MemoryBudgetError:
        value = f"{describe(largest.shape, largest.dtype)}: {format_bytes(largest.nbytes)}"
        cause = f"{Location(*self.call.line)}: {what} needs all of an intermediate, {value}."
        # NumPy's result will be held too, and is likely to be as large as its operands.
        return self.budget_error(cause, self.scratch.held_bytes + 2 * needed_bytes + budget.PLAN_RESERVE_BYTES)

    def budget_error(self, cause: str, needed_bytes: int) -> MemoryBudgetError:
        # A larger budget would keep what this one declined, in up to half of itself.
        needed_bytes += min(self.declined_bytes, needed_bytes)
        return budget.refusal(cause, self.call.options.memory, needed_bytes)

    # Pending writes.

    def note_write(self, storage: Storage, write: Write, share: float) -> None:
        """A write to that `share` of a storage's elements has made its next version."""
        call = self.call
        if not storage.writes:
            storage.writes, storage.unwritten = [], storage.version
            # Without values, memory that the body has made for itself has to stay as it is for each run.
            if storage.pinned or call.computes or not isinstance(storage.memory, np.ndarray):
                storage.home = storage.memory
            # If a loop's last rounds were forgotten with their array, they would be left to the graph.
            if storage.in_loop and storage.home is not None:
                self.unsaved[storage] = None
            if storage.pinned:
                self.unsaved[storage] = None
                if storage.volatile or any(self._sharing(storage)):
                    self.due[storage] = True
        storage.memory, storage.version = None, write.version
        storage.waste = min(max(storage.waste + 1 - _SMALL_WRITES * share, 0), MOST_WASTE + 1)
        if not (write.access or write.positions or storage.pinned):
            storage.home, storage.writes, storage.waste = None, (), 0
            self.unsaved.pop(storage, None)
        else:
            storage.writes.append(write)
            if storage.is_patchwork and len(storage.writes) >= MOST_WASTE and call.cuts:
                self.due.setdefault(storage, False)

    def _sharing(self, storage: Storage) -> Iterator[bool]:
        for other in self.live_storages():
            if other is not storage and other.pinned:
                yield feeds.overlap(storage.home, other.home if other.memory is None else other.memory)  # type: ignore[arg-type]

    def write_through(self) -> None:
        due, self.due = self.due, {}
        if required := [storage for storage, must in due.items() if must]:
            try:
                self.compute_for_write(required)
            except MemoryBudgetError:
                for storage in required:
                    self.drop_writes(storage)
                raise
        for storage in due:
            # One that was refused is tried again only when its writes have doubled.
            count = len(storage.writes)
            if storage.memory is None and (count <= 2 * MOST_WASTE or not count & (count - 1)):
                self.cut([storage])

    def compute_for_write(self, storages: Sequence[Storage]) -> None:
        self._compute_with_cheap([storage for storage in storages if storage.memory is None])

    def save_overlapping(self, memory: Memory) -> None:
        """Another way to some memory has turned up, so the writes to it can wait no longer."""
        if found := [s for s in self.unsaved if s.home is not None and feeds.overlap(s.home, memory)]:
            self.compute_for_write(found)

    def drop_writes(self, storage: Storage) -> None:
        """Let a storage be what its memory holds."""
        if storage.home is not None:
            storage.version = self.call.fresh_id()
            self.settle(storage, storage.home, scratch=False)

    # What is live.

    def live_storages(self) -> list[Storage]:
        return unique([*(array._storage for array in self.call.live_arrays()), *self.unsaved])

    def collect(self) -> list[Storage]:
        """Drop the entries and feeds that no live array depends on, and return the live storages."""
        call = self.call
        arrays = call.live_arrays()
        for array in arrays:
            array._seen = STALE
        call.cutter.restart()
        live = unique([*(array._storage for array in arrays), *self.unsaved])
        needed = segment.reachable(call.tape, call.external_feeds, [value for s in live for value in s.roots])
        call.external_feeds = {feed: memory for feed, memory in call.external_feeds.items() if feed in needed}
        needed -= call.external_feeds.keys()
        call.tape = {value: entry for value, entry in call.tape.items() if value in needed or value in call.entered}
        self.captured = {key: feed for key, feed in self.captured.items() if feed in call.external_feeds}
        self.locks.keep(call.external_feeds)
        return live


def unique(values: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(values))
