"""Keep what is being differentiated on the tape.

While a function is traced for its derivative, the floating-point values that depend on its arguments are *active*. The
backward pass needs their whole history, so an active array is never put in memory. A break gets a detached copy, and
the numbers that it returns are *barriers*: it is an error for a cotangent to reach one. Any other way out of the trace
is an error at once, so no derivative is ever lost in silence.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilewise.errors import GraphBreakError, Location
from tilewise.trace import trees
from tilewise.trace.lazy import Lazy, LazyScalar
from tilewise.trace.storage import Storage

if TYPE_CHECKING:
    from tilewise.trace.call import Call

T = TypeVar("T")

VARYING_KINDS = "fcV"
"""Of dtypes. Records have no derivative, but what passes through one must not be taken for a constant."""

_DISCRETE = (type(None), bool, int, str, np.bool_, np.integer, np.dtype)


class Differentiating:
    """The base of functions that have to be traced however small they are. `__wrapped__` leads to the user's own."""

    __wrapped__: Callable[..., Any]
    __call__: Callable[..., Any]


class Activity:
    """What depends on `sources`, which are values of one call that nothing has read yet."""

    def __init__(self, sources: Iterable[int]) -> None:
        self.sources = list(sources)
        self.barriers: dict[int, GraphBreakError] = {}
        self.detached: set[int] = set()
        self._values = set(self.sources)
        self._scanned = max(self.sources, default=-1)

    def values(self, call: Call) -> set[int]:
        fresh = [*itertools.takewhile(self._scanned.__lt__, reversed(call.tape))]
        for value in reversed(fresh):
            _, operands, _, _, dtype, _ = call.tape[value]
            reads = not self._values.isdisjoint(operands) and value not in self.detached
            if value in self.barriers or (reads and getattr(dtype, "kind", "f") in VARYING_KINDS):
                self._values.add(value)
        self._scanned = max([self._scanned, *fresh[:1]])
        return self._values


def holders(call: Call, storages: Iterable[Storage]) -> list[Activity]:
    """The open differentiations in which any of these is active."""
    if not call.activities:
        return []
    roots = [value for storage in storages for value in storage.roots]
    return [each for each in call.activities if not each.values(call).isdisjoint(roots)]


def refusal(line: tuple[str, int], reason: str) -> GraphBreakError:
    return GraphBreakError(
        f"{Location(*line)}: {reason}, so there is no gradient through it. Write it with operations that compile, or "
        "do it outside the function that is differentiated: has_aux=True can hand a value out."
    )


def forbid(call: Call, storages: Iterable[Storage]) -> None:
    """These are about to be put in memory."""
    if holders(call, storages):
        raise refusal(call.line, "this line needs a differentiated array in memory")


def look_at(call: Call, array: Lazy, look: Callable[[Lazy], T], what: str) -> T:
    """Python may branch on an active array, or print it."""
    seen = look(_detached(call, array))
    if not all(isinstance(leaf, _DISCRETE) for leaf in trees.leaves(seen)):
        raise refusal(call.line, f"{what} takes a number out of the trace")
    return seen


def run_detached(
    call: Call,
    run: Callable[[tuple[Any, ...], Mapping[str, Any], str], Any],
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    why: str,
) -> Any:
    """A break that writes to nothing, and has active operands."""
    given = [leaf for leaf in trees.leaves((arguments, keywords)) if call.owns(leaf)]
    activities, error = holders(call, [array._storage for array in given]), refusal(call.line, why)
    copies = {id(array): _detached(call, array) for array in given if holders(call, [array._storage])}

    def bar(leaf: Any) -> Any:
        if isinstance(leaf, float | complex | np.inexact) and not call.owns(leaf):
            leaf = call.new_scalar(np.asarray(leaf)[()])
        if call.owns(leaf) and leaf.dtype.kind in "fc":
            leaf = call.copy(leaf, scalar=type(leaf) is LazyScalar)
            for activity in activities:
                activity.barriers[leaf._storage.version] = error
        elif not (leaf.dtype.kind in "biu" if isinstance(leaf, np.ndarray) else isinstance(leaf, _DISCRETE)):
            raise error
        return leaf

    arguments, keywords = trees.map_leaves(lambda leaf: copies.get(id(leaf), leaf), (arguments, keywords))
    return trees.map_leaves(bar, run(arguments, keywords, why))


def _detached(call: Call, array: Lazy) -> Lazy:
    copy = call.copy(array, scalar=type(array) is LazyScalar)
    for activity in call.activities:
        activity.detached.add(copy._storage.version)
    return copy
