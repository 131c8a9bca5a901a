"""A compiled program as plain data: machine code, and tables that name functions instead of pointing to them.

An image holds no address, so it can be stored, sent to another process, or linked into a native library.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.runtime.abi import PhaseRow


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

    @property
    def threads(self) -> int:
        return max((phase.threads for phase in self.phases), default=1)

    @property
    def counters(self) -> int:
        """How many words `Job.COUNTERS` points to. A call starts with all of them zero."""
        return sum(1 + phase.threads for phase in self.phases)

    def rows(self, tables: Sequence[int]) -> list[dict[PhaseRow, Word]]:
        """The table of phases, given what stands for the address of each phase's numbers."""
        rows, first_counter = [], 0
        for phase, table in zip(self.phases, tables, strict=True):
            row = phase.task, table, phase.tasks, phase.threads, phase.scratch_offset, phase.thread_bytes
            rows.append(dict(zip(PhaseRow, (*row, first_counter), strict=True)))
            first_counter += 1 + phase.threads
        return rows

    def share_done(self, counters: Sequence[int]) -> float:
        """How far a call with these counters has come, from 0 to 1, by the time that each phase should take."""
        seconds, first_counter = 0.0, 0
        for phase in self.phases:
            seconds += phase.seconds * counters[first_counter] / max(phase.tasks, 1)
            first_counter += 1 + phase.threads
        return min(1.0, seconds / (self.seconds or 1.0))
