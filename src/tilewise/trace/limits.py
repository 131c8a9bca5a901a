"""A range that integers must lie in, and NumPy's error for one that does not.

Compiled code cannot raise. So a program has one more result for each check, an offender or `NONE`, which its caller
looks at. Until then the offender is used as any other number is, and a gather clamps it.
"""

import builtins
import functools
from typing import Any, NamedTuple

import numpy as np

from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph.view import View

NONE = 2**63 - 1


def bounds(values: Any) -> tuple[int, int]:
    """The greatest of some integers, after zero or else the least. Read as unsigned, one pass shows both at once."""
    values = np.asarray(values)
    if values.dtype.kind == "i":
        high = int(values.view(values.dtype.str.replace("i", "u")).max())
        if high <= np.iinfo(values.dtype).max:
            return 0, high
    return int(values.min()), int(values.max())


class Limits(NamedTuple):
    """`low` and `high` are both allowed. The offender takes the place of `{}` in the `message`."""

    low: int
    high: int
    error: str
    """The name of a built-in exception, which unlike its class can be part of a key on disk."""
    message: str
    place: str = ""
    """Added to the message of an error that is raised after its line."""

    def check(self, values: Any) -> tuple[int, int]:
        """A range that holds some integers, if they are within the limits."""
        low, high = bounds(values)
        if low < self.low:
            low = int(np.min(values))
        if low < self.low or high > self.high:
            self.refuse(low if low < self.low else high)
        return low, high

    def refuse(self, offender: int) -> None:
        raise getattr(builtins, self.error)(self.message.format(offender) + self.place)

    def offender(self, values: View, location: Location | None) -> View:
        """The least of the values that are outside the limits, or `NONE`."""
        apply = functools.partial(build.apply, location=location)
        values = build.cast(values, "int64", location)
        low, high, none, largest = (build.literal(n, "int64") for n in (self.low, self.high, NONE, NONE - 1))
        outside = apply("logical_or", apply("less", values, low), apply("greater", values, high))
        marked = apply("where", outside, apply("minimum", values, largest), none)
        return build.reduce("min", marked, range(len(marked.shape)), location) if marked.shape else marked
