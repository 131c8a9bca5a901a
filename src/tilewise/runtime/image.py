"""A compiled program as plain data: machine code, and tables that name functions instead of pointing to them.

An image holds no address, so it can be stored, sent to another process, or linked into a native library.
"""

import dataclasses
import io
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewise.runtime.abi import PhaseRow
from tilewise.runtime.callbacks import Callback
from tilewise.transfer import Transfer


class Unit(NamedTuple):
    """An object file, and the functions that it defines. It needs nothing but the C library."""

    code: bytes
    names: tuple[str, ...]


class Reference(NamedTuple):
    """Stands for the address of the function `name` in `Image.units[unit]`."""

    unit: int
    name: str


Word = int | Reference


class Phase(NamedTuple):
    """A row of the table of phases. `abi.PhaseRow` says what the fields are."""

    task: Reference
    numbers: tuple[Word, ...]
    tasks: int
    threads: int
    scratch_offset: int
    thread_bytes: int
    seconds: float = 0.0
    """About how long it takes."""
    in_order: bool = False
    """Whether all threads take its tasks from one range."""


class Result(NamedTuple):
    """An array that the program writes. Its strides are in bytes."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]


class Image(NamedTuple):
    units: tuple[Unit, ...]
    drive: Reference
    phases: tuple[Phase, ...]
    results: tuple[Result, ...]
    arena_bytes: int
    seconds: float
    """About how long a call takes."""
    callbacks: tuple[Callback, ...] = ()
    """With any, the image is of use only to Python."""

    @property
    def threads(self) -> int:
        return max((phase.threads for phase in self.phases), default=1)

    @property
    def counters(self) -> int:
        """How many words `Job.COUNTERS` points to. A call starts with all of them zero."""
        return sum(1 + phase.threads for phase in self.phases)

    def rows(self, tables: Sequence[int]) -> list[dict[PhaseRow, Word]]:
        """The table of phases, given what stands for the address of each phase's numbers."""
        rows: list[dict[PhaseRow, Word]] = []
        first_counter = 0
        for phase, table in zip(self.phases, tables, strict=True):
            row = phase.task, table, phase.tasks, phase.threads, phase.scratch_offset, phase.thread_bytes
            ranges = 1 if phase.in_order else phase.threads
            rows.append(dict(zip(PhaseRow, (*row, ranges, first_counter), strict=True)))
            first_counter += 1 + phase.threads
        return rows

    def share_done(self, counters: Sequence[int], progress: int) -> float:
        """How far a call with these counters and this `Job.PROGRESS` has come, from 0 to 1."""
        seconds, first_counter = progress / 1000, 0
        for phase in self.phases:
            seconds += phase.seconds * counters[first_counter] / max(phase.tasks, 1)
            first_counter += 1 + phase.threads
        return min(1.0, seconds / (self.seconds or 1.0))

    def to_bytes(self) -> bytes | None:
        """A line of JSON and then the object files; or None if it refers to something in this process."""
        if not all(isinstance(callback.function, Transfer) for callback in self.callbacks):
            return None
        tables = self._replace(units=()), [(len(unit.code), unit.names) for unit in self.units]
        text = json.dumps(tables, separators=(",", ":"), default=dataclasses.astuple)
        return b"".join([text.encode(), b"\n", *(u.code for u in self.units)])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Image":
        file = io.BytesIO(data)
        (_, drive, phases, results, arena_bytes, seconds, transfers), units = json.loads(file.readline())

        def word(stored: Any) -> Word:
            return Reference(*stored) if isinstance(stored, list) else int(stored)

        return cls(
            tuple(Unit(file.read(size_bytes), tuple(names)) for size_bytes, names in units),
            Reference(*drive),
            tuple(Phase(Reference(*task), tuple(map(word, numbers)), *rest) for task, numbers, *rest in phases),
            tuple(Result(tuple(shape), dtype, tuple(strides)) for shape, dtype, strides in results),
            arena_bytes,
            seconds,
            tuple(Callback(Transfer.from_lists(moved), rank, tuple(dtypes)) for moved, rank, dtypes in transfers),
        )
