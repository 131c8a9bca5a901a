"""A compiled program that is loaded into this process, and its calls."""

import array
import ctypes
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from tilewise import host
from tilewise.options import Options
from tilewise.resident import give_back_freed_memory
from tilewise.runtime import arena, arrays, huge, pool, progress, thread_limit
from tilewise.runtime.abi import WORD_BYTES, Job
from tilewise.runtime.arrays import Array
from tilewise.runtime.callbacks import Callbacks
from tilewise.runtime.files import File
from tilewise.runtime.image import Image, Result, Unit, Word

_DRIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)

_WATCHED_SECONDS = 0.004
"""A call that should take longer runs in a worker while its caller waits for Ctrl-C. The estimate may be far off."""

_SUPPLIED_BYTES_PER_SECOND = 10**9
"""Threads that touch a fresh page together each clear one, as they do where tiles are columns. So if results come no
faster than this, the threads first share out their pages. Faster ones gain more from filling each while it is in cache.
"""

_UNCLAIMED_SHARE = 256
"""An arena of less than one part in so many of the shared budget is not worth the time to count it."""

_LINE_WORDS = 16
"""Between the counters, which every thread writes, and the job, which every thread reads."""


class Symbol(Protocol):
    """A loaded function, which stays loaded for as long as this object lives."""

    @property
    def address(self) -> int: ...


Loader = Callable[[Unit], Mapping[str, Symbol]]


class Program:
    """Call it with arrays of exactly the shapes, dtypes and strides that it was planned for."""

    def __init__(self, image: Image, loader: Loader) -> None:
        self.image = image
        self._symbols = [loader(unit) for unit in image.units]

        def resolve(word: Word) -> int:
            return word if isinstance(word, int) else self._symbols[word.unit][word.name].address

        self._drive = _DRIVE(resolve(image.drive))
        self._numbers = [array.array("q", map(resolve, phase.numbers)) for phase in image.phases]
        rows = image.rows([*map(_address, self._numbers)])
        self._table = array.array("q", [resolve(word) for row in rows for word in row.values()])
        # A call's words are its counters, a gap, and its job.
        self._start = image.counters + _LINE_WORDS
        known = {Job.PHASE_COUNT: len(rows), Job.PHASES: _address(self._table), **_system_calls()}
        self._words = array.array("q", [0] * self._start + [known.get(field, 0) for field in Job])
        self._counters_word, self._arena_word = self._start + Job.COUNTERS, self._start + Job.ARENA
        self._allocators = [*map(arrays.allocator, image.results)]
        self._arena_bytes = image.arena_bytes
        self._threads = image.threads
        sizes = [math.prod(result.shape) * np.dtype(result.dtype).itemsize for result in image.results]
        slow = self._threads > 1 and sum(sizes) < _SUPPLIED_BYTES_PER_SECOND * image.seconds
        self._supplied = [position for position, nbytes in enumerate(sizes) if slow and nbytes >= huge.LEAST_BYTES]
        self._brief = self._threads == 1 and image.seconds <= _WATCHED_SECONDS

    def __call__(
        self,
        arguments: Sequence[Array],
        destinations: Mapping[int, Array] | None = None,
        options: Options | None = None,
    ) -> list[Array]:
        """The results. Those whose positions are in `destinations` are written there, and the others are fresh.

        A result with gaps or reversed axes needs a destination. Whether one may overlap an argument is the caller's
        to know. `options` say what is shared with other calls, and whether to show progress. A `files.File` may stand
        for an array that the plan touches only by transfers.
        """
        claim = scratch = results = callbacks = None
        try:
            if options is not None and self._arena_bytes * _UNCLAIMED_SHARE > options.memory:
                claim = arena.Claim(self._arena_bytes, options.memory) if "memory" in options.defaults else None
            results = self._results(destinations) if destinations else [make() for make in self._allocators]
            words = self._words[:]
            words.fromlist(arrays.addresses((*arguments, *results)))
            words[self._counters_word] = address = words.buffer_info()[0]
            if self._arena_bytes:
                # What the front end freed may still be resident, and the plan has counted on that room.
                if options is not None and self._arena_bytes > max(options.memory // 2, arena.KEPT_BYTES):
                    give_back_freed_memory()
                scratch = arena.take(self._arena_bytes)
                words[self._arena_word] = scratch.address
            if self.image.callbacks:
                cancel = functools.partial(words.__setitem__, self._start + Job.CANCELLED, 1)
                callbacks = Callbacks(self.image.callbacks, cancel, arguments, results, scratch)
                words[self._start + Job.CALLBACK] = callbacks.address
            if self._brief or (callbacks is not None and callbacks.need_caller):
                self._drive(address + self._start * WORD_BYTES, 0)
            else:
                fresh = huge.pieces(results[n] for n in self._supplied if n not in (destinations or ()))
                _Run(self, words, (arguments, results, scratch, claim, callbacks), fresh).finish(options)
            if callbacks is not None:
                callbacks.finish()
            if scratch is not None:
                scratch.give_back()
            return results
        finally:
            # A traceback keeps this frame, and a notebook keeps the traceback.
            claim = scratch = results = callbacks = None

    def _results(self, destinations: Mapping[int, Array]) -> list[Array]:
        return [
            _checked(destinations[position], result) if position in destinations else make()
            for position, (result, make) in enumerate(zip(self.image.results, self._allocators, strict=True))
        ]


class _Run:
    """A call on the pool. Each thread holds `memory` while it works, so no interruption can free it too soon."""

    def __init__(
        self, program: Program, words: "array.array[int]", memory: object, fresh: Iterator[tuple[int, int]]
    ) -> None:
        self._program, self._words, self._fresh = program, words, fresh
        self._memory: object | None = memory
        self._arrivals = itertools.count()

    def finish(self, options: Options | None) -> None:
        image, threads, ceiling = self._program.image, self._program._threads, thread_limit.current()
        if options is not None and "threads" in options.defaults:
            ceiling = min(ceiling, host.usable_cpus_now())
        wish = False if options is None else options.progress
        if image.seconds <= _WATCHED_SECONDS or not (pool.sees_signals() or progress.is_wanted(wish)):
            pool.run(self._work, self._stop, threads, ceiling, None)
            return
        bar = progress.Progress(wish, self._done)
        try:
            pool.run(self._work, self._stop, threads, ceiling, bar.tick)
        finally:
            bar.close()

    def _work(self, _: int) -> None:
        """Threads are numbered as they become ready. Serial phases fall to the first, so none waits for a late one."""
        if (memory := self._memory) is not None:
            try:
                while self._memory is not None and (piece := next(self._fresh, None)):
                    huge.supply(*piece)
                self._program._drive(_address(self._words) + self._program._start * WORD_BYTES, next(self._arrivals))
            finally:
                del memory

    def _stop(self) -> None:
        self._words[self._program._start + Job.CANCELLED] = 1
        self._memory = None

    def _done(self) -> float:
        return self._program.image.share_done(self._words, self._words[self._program._start + Job.PROGRESS])


def _checked(destination: Array, result: Result) -> Array:
    return destination if isinstance(destination, File) else arrays.checked(destination, result)


def _address(words: "array.array[int]") -> int:
    return words.buffer_info()[0]


@functools.cache
def _system_calls() -> dict[Job, int]:
    if sys.platform == "win32":
        kernel = ctypes.windll.kernel32
        give_way, sleep, millisecond = kernel.SwitchToThread, kernel.Sleep, 1
    else:
        library = ctypes.CDLL(None)
        give_way, sleep, millisecond = library.sched_yield, library.usleep, 1000
    give_way_at, sleep_at = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (give_way, sleep))
    return {Job.YIELD: give_way_at, Job.SLEEP: sleep_at, Job.MILLISECOND: millisecond}
