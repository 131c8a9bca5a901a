"""The exceptions that tilewise raises, and the place in a user's program that they point to."""

from typing import Any, NamedTuple


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        name = self.file.replace("\\", "/").rpartition("/")[2]
        return f"{name}:{self.line}"


class Break(NamedTuple):
    """A place where NumPy ran instead of compiled code."""

    file: str
    line: int
    reason: str


class RecompileWarning(UserWarning):
    """A function keeps needing new programs. The message says what varies."""


class Error(Exception):
    """The base of tilewise's own exceptions."""


class MemoryBudgetError(Error, MemoryError):
    """No plan fits the budget. The same work succeeds with `memory=error.needed_bytes`."""

    def __init__(self, message: str, needed_bytes: int) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.needed_bytes)


class GraphBreakError(Error):
    """With `strict=True`, an operation would have been handed to NumPy."""


class ExportError(Error):
    """A native library cannot be made, or an export cannot be read."""


class OverwriteError(Error):
    """A plan is right only if these pairs of a result and an input, by position, are given separate memory.

    It never reaches the user.
    """

    def __init__(self, conflicts: frozenset[tuple[int, int]]) -> None:
        super().__init__(f"results would overwrite inputs that are still to be read: {sorted(conflicts)}")
        self.conflicts = conflicts
