"""Code with which a long task says how far it has come. The count of finished tasks alone may stand still for days."""

import contextlib
from collections.abc import Iterator

from tilewise.ir.builder import Builder, Term
from tilewise.runtime.abi import WORD_BYTES, Job

LEAST_SECONDS = 0.1
"""A task that should take less has no meter."""


class Meter:
    """Splits a task's `milliseconds` evenly among its loops and their tiles, and adds up those of the finished tiles.

    The shared word changes only when a whole millisecond has gathered, so threads do not contend for it.
    """

    def __init__(self, b: Builder, job: Term, milliseconds: Term) -> None:
        self._b, self._word = b, b.offset(job, Job.PROGRESS * WORD_BYTES)
        self._share = milliseconds.cast("float64")
        self._done = b.declare(b.term(0.0, "float64"), "done")
        self._reported = b.declare(b.term(0), "reported")

    @contextlib.contextmanager
    def split(self, parts: Term) -> Iterator[None]:
        whole = self._share
        self._share = whole / self._b.maximum(parts, 1).cast("float64")
        yield
        self._share = whole

    def advance(self) -> None:
        b = self._b
        b.assign(self._done, self._done + self._share)
        now = self._done.cast("int64")
        with b.when(now > self._reported):
            b.call_for("int64", "fetch_add", self._word, now - self._reported)
            b.assign(self._reported, now)

    def close(self) -> None:
        """From here on, the count of finished tasks speaks for this one."""
        self._b.call_for("int64", "fetch_add", self._word, -self._reported)
