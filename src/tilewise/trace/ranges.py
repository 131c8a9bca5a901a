"""Errors that depend on the values of integers, such as an index that is out of range.

Integers that are in memory are checked at once, so the error is raised at the user's line. Others go through the
primitive `within`, unless the tape proves that they are in range, and are checked by the program that computes them.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.errors import Location
from tilewise.trace import feeds, layout
from tilewise.trace.lazy import Lazy
from tilewise.trace.limits import Limits
from tilewise.trace.primitives import VIEWS

if TYPE_CHECKING:
    from tilewise.trace.call import Call

Range = tuple[int, int]
"""The least and the greatest value that an array may have."""

_DEPTH = 10
"""How far back on the tape a proof may go."""

_PICK_FROM_FIRST = VIEWS | {"copy", "cast", "sort", "max", "min", "gather"}
_EXTREME_AT_CORNERS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
}


def checked(x: Lazy, limits: Limits) -> tuple[Lazy, Range]:
    """An integer array whose use raises the error of `limits` if it is outside them, and a range that holds it."""
    call = x._call
    if not x.size:
        return x, (0, 0)
    if isinstance(x._storage.memory, np.ndarray):
        return x, limits.check(feeds.distinct(call.view_of(x)))
    low, high = _proven(call, call.read(x), _DEPTH)
    if limits.low <= low and high <= limits.high:
        return x, (low, high)
    limits = limits._replace(place=f" ({Location(*call.line)})")
    order = layout.order_of(x)
    value = call.record("within", (call.read(x),), (("limits", limits),), x.shape, x.dtype)
    return call.new(value, x.shape, x.dtype, order), (max(low, limits.low), min(high, limits.high))


def _proven(call: Call, value: int, depth: int) -> Range:
    feed = call.external_feeds.get(value)
    dtype = call.tape[value][4] if feed is None else feed.dtype
    if dtype.kind not in "iu":
        return (0, 1) if dtype.kind == "b" else (-(2**64), 2**64)
    widest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if isinstance(feed, np.ndarray) and feed.size:
        return int(feeds.distinct(feed).min()), int(feeds.distinct(feed).max())
    found = _derived(call, value, depth - 1) if feed is None and depth else None
    # Outside its dtype the arithmetic has wrapped.
    return found if found is not None and widest[0] <= found[0] and found[1] <= widest[1] else widest


def _derived(call: Call, value: int, depth: int) -> Range | None:
    name, operands, pairs, shape, *_ = call.tape[value]
    attributes: dict[str, Any] = dict(pairs)
    if name == "constant":
        return int(attributes["value"]), int(attributes["value"])
    if name == "iota":
        ends = attributes["start"], attributes["start"] + attributes["step"] * (shape[0] - 1)
        return min(ends), max(ends)
    if name == "argsort":
        return 0, shape[attributes["axis"]] - 1
    if name in ("argmax", "argmin"):
        source = call.external_feeds.get(operands[0])
        extents = call.tape[operands[0]][3] if source is None else source.shape
        return 0, math.prod(extents[axis] for axis in attributes["axes"]) - 1
    if name in _PICK_FROM_FIRST:
        return _proven(call, operands[0], depth)
    if name in ("where", "concatenate"):
        lows, highs = zip(*(_proven(call, each, depth) for each in operands[name == "where" :]), strict=True)
        return min(lows), max(highs)
    if name == "remainder":
        low, high = _proven(call, operands[1], depth)
        return (0, high - 1) if low > 0 else None
    if name in _EXTREME_AT_CORNERS or name == "floor_divide":
        left, right = (_proven(call, each, depth) for each in operands)
        if name in _EXTREME_AT_CORNERS or right[0] > 0:
            function: Any = _EXTREME_AT_CORNERS.get(name, operator.floordiv)
            corners = [function(a, b) for a in left for b in right]
            return min(corners), max(corners)
    return None
