"""Choose how a call of a jitted function runs: traced, as part of an outer call, or in plain NumPy.

How much work a call does is known only from tracing it. So the first call with some signature is traced, and if it
turns out to be small, later ones go straight to the body.
"""

import inspect
import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from tilewise.errors import GraphBreakError, Location
from tilewise.options import Options
from tilewise.runtime import locks
from tilewise.trace import boundary, kinds, trees
from tilewise.trace.activity import Differentiating
from tilewise.trace.call import Call
from tilewise.trace.elements import LOOP_LENGTH
from tilewise.trace.evaluation.evaluator import always_compiles
from tilewise.trace.lazy import Lazy
from tilewise.trace.location import user_line
from tilewise.trace.namespaces import contents_of, names_in
from tilewise.trace.recorder import current_tracer
from tilewise.trace.spec import Array

PLAIN = frozenset({np.ndarray, int, float, bool, str, type(None)})
"""The usual arguments, which are not lazy and lead to no other array."""
_MAX_SIGNATURES = 1024
_TRACED_PER_MIN_WORK = 16
"""This many operations take about as long to trace as `min_work` element operations take NumPy."""


def foreign_reason(leaves: Sequence[Any]) -> str | None:
    """Why a call with these arguments has to run in plain NumPy, if it does."""
    for leaf in leaves:
        if not isinstance(leaf, Lazy) and kinds.has_own_semantics(leaf):
            return f"an argument is {kinds.name_of(leaf)}, which has semantics of its own, so NumPy runs the whole call"
    return None


def dask_front_end(leaves: Sequence[Any]) -> Any:
    """`interop.dask.calls`, if there are `dask.array`s among these arguments and nothing else that is foreign."""
    cls = getattr(sys.modules.get("dask.array"), "Array", ())
    others = [leaf for leaf in leaves if not isinstance(leaf, cls)]
    if len(others) == len(leaves) or foreign_reason(others) is not None:
        return None
    return locks.require("tilewise.interop.dask.calls")


def open_call(leaves: Sequence[Any]) -> Call | None:
    """The traced call that this one is made from, in this thread or another."""
    tracer = current_tracer()
    if isinstance(tracer, Call):
        return tracer
    for leaf in leaves:
        if isinstance(leaf, Lazy) and not leaf._call.closed:
            return leaf._call
    return None


class Router:
    """Runs one function, and remembers the signatures with which it had nothing to gain."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._differentiates = isinstance(function, Differentiating)
        self._body = inspect.unwrap(function) if self._differentiates else function
        code = getattr(self._body, "__code__", None)
        self.owner: Any = code or type(self._body)
        """The same for every closure of one definition."""
        self._names = names_in(code) if isinstance(code, CodeType) else ()
        self._small: set[Hashable] = set()

    def __call__(self, options: Options, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        leaves: Sequence[Any] = (*arguments, *keywords.values())
        plain = PLAIN.issuperset(map(type, leaves))
        leaves = leaves if plain else trees.leaves(leaves)
        if (outer := open_call(() if plain else leaves)) is not None:
            return boundary.run_nested(outer, self.function, arguments, keywords, options.modules)
        nearby = self._nearby(() if plain else leaves)
        if options.executor is not None and (dask := dask_front_end(leaves)) is not None:
            body = dask.on_files(self.function)
            return dask.results(boundary.run(Call(options, self.owner), body, arguments, keywords, nearby))
        signature = None
        if not (always_compiles(options) or self._differentiates):
            signature = (
                options.memory,
                options.min_work,
                options.modules,
                *keywords,
                *map(_outline, leaves),
                *map(_outline, nearby),
            )
            if signature in self._small:
                return self.function(*arguments, **keywords)
        if not self._differentiates and (reason := foreign_reason(leaves)) is not None:
            if options.strict:
                raise GraphBreakError(f"{Location(*user_line())}: {reason}. strict=True forbids that.")
            arguments, keywords = trees.map_leaves(boundary.settled, (arguments, keywords))
            return self.function(*arguments, **keywords)
        call = Call(options, self.owner)
        result = boundary.run(call, self.function, arguments, keywords, nearby)
        if signature is not None and _stays_small(call, leaves):
            if len(self._small) >= _MAX_SIGNATURES:
                self._small.clear()
            self._small.add(signature)
        elif plain:
            self.note_traced(call, arguments, keywords)
        return result

    def note_traced(self, call: Call, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """For a subclass. A call with plain arguments has ended, and another like it would be traced too."""

    def _nearby(self, leaves: Sequence[Any]) -> list[Array]:
        """The arrays among the function's globals and closure, and among the attributes of its arguments."""
        function = self._body
        scope = getattr(function, "__globals__", {})
        values = [scope[name] for name in self._names if name in scope]
        if cells := getattr(function, "__closure__", None):
            values += map(contents_of, cells)
        for leaf in (*leaves, getattr(function, "__self__", None)):
            if leaf is not None and type(leaf) is not np.ndarray and not isinstance(leaf, Lazy):
                values += getattr(leaf, "__dict__", {}).values()
        return [value for value in values if issubclass(type(value), np.ndarray)]


def _outline(leaf: Any) -> object:
    """What the amount of work may depend on. A number counts by its magnitude, since it may change on every call."""
    cls = type(leaf)
    if cls is np.ndarray or issubclass(cls, np.ndarray | Lazy):
        return cls, leaf.shape, leaf.dtype
    if cls is int or cls is bool or (issubclass(cls, np.generic) and leaf.dtype.kind in "biu"):
        return int(leaf) if -16 < leaf < 16 else (cls, int(leaf).bit_length())
    if cls is float or issubclass(cls, np.floating):
        return cls, math.frexp(leaf)[1]
    return leaf if cls is str else getattr(leaf, "__code__", cls)


def _stays_small(call: Call, leaves: Sequence[Any]) -> bool:
    evaluator, options, count = call.evaluator, call.options, sum(call.breaks.values())
    # Some large work does not repay tracing thousands of small operations beside it.
    outweighed = evaluator.work * _TRACED_PER_MIN_WORK < call.operations * options.min_work
    if evaluator.compiled and not (outweighed and evaluator.numpy_bytes <= options.memory):
        return False
    if count == call.blind_breaks or max(count, call.elements_touched) >= LOOP_LENGTH:
        return True
    # Other values may take another branch. That is safe only if even all pairs of elements would fit the budget.
    elements = sum(math.prod(leaf.shape) for leaf in leaves if isinstance(leaf, np.ndarray))
    return bool(8 * elements**2 <= call.options.memory)
