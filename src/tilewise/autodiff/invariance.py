"""Find the values that a program's results do not depend on, although they are computed from them.

Numerical code subtracts a maximum, or divides by one, and undoes that later. The cotangent of such a value is zero, but
only after cancellation, and it takes a pass to compute and two to hand on. So the value is moved by an arbitrary `t` of
its own shape, and the change is followed forward while it keeps one of two forms: an array has gained `rate * t`, or
has been multiplied by `exp(rate * t)`. If every rate comes to zero before a result, nothing depends on the value.
"""

import heapq
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewise.autodiff.products import Product
from tilewise.autodiff.program import UNIT, Builder, Labels, labelled, matching_axes

_POWERS = {"square": 2.0, "sqrt": 0.5, "reciprocal": -1.0, "absolute": 1.0, "negative": 1.0}


class _Change(NamedTuple):
    scales: bool
    rate: float
    axes: Labels
    """The array's axis for each of the long axes of `t`."""
    units: tuple[tuple[int, int], ...] = ()
    """Scalars that multiply the rate, each with its exponent."""

    def times(self, number: float) -> "_Change":
        return self._replace(rate=self.rate * number)


class _LostError(Exception):
    """A change has neither form."""


def idle_values(b: Builder, active: Sequence[int], results: Collection[int]) -> set[int]:
    """`active` are the values that lie between the inputs and the results, in order."""
    readers: dict[int, list[int]] = {value: [] for value in active}
    candidates: dict[int, bool] = {}
    for value in active:
        name, operands, _, shape, _ = b.steps[value]
        for operand in readers.keys() & operands:
            readers[operand].append(value)
        if name in ("subtract", "divide"):
            source = Product.of(b, operands[1]).factors[0].value
            if source in readers and b.steps[source][1] and math.prod(b.shape(source)) < math.prod(shape):
                candidates[source] = name == "divide"
    return {value for value, scales in candidates.items() if _is_idle(b, value, scales, readers, results)}


def _is_idle(b: Builder, start: int, scales: bool, readers: Mapping[int, list[int]], results: Collection[int]) -> bool:
    changes = {start: _Change(scales, 1.0, tuple(axis for axis in labelled(b.shape(start)) if axis != UNIT))}
    waiting, seen = sorted(readers[start]), set(readers[start])
    while waiting:
        value = heapq.heappop(waiting)
        try:
            change = _follow(b, value, [changes.get(operand) for operand in b.steps[value][1]])
        except _LostError:
            return False
        if change.rate:
            changes[value] = change
            for reader in set(readers[value]) - seen:
                seen.add(reader)
                heapq.heappush(waiting, reader)
    return changes.keys().isdisjoint(results)


def _follow(b: Builder, value: int, changes: list[_Change | None]) -> _Change:
    name, operands, named, shape, dtype = b.steps[value]
    attributes = dict(named)
    if dtype.kind != "f" or any(b.dtype(operand).kind == "c" for operand in operands):
        raise _LostError
    if (axes := b.relabelling(value)) is not None:
        return _sum([_moved(changes[0], axes)])
    if name in ("sum", "max", "min"):
        kept = tuple(1 if axis in attributes["axes"] else n for axis, n in enumerate(b.shape(operands[0])))
        return _sum([_moved(changes[0], matching_axes(kept, shape) or ())], scales=name == "sum" or None)
    if name == "einsum":
        *labels, result = attributes["labels"]
        places = ([result.index(label) if label in result else UNIT for label in own] for own in labels)
        return _sum(list(map(_moved, changes, places)), scales=True)
    ranks = (len(b.shape(operand)) for operand in operands)
    changes = [_moved(x, range(len(shape) - rank, len(shape))) for x, rank in zip(changes, ranks, strict=True)]
    return _follow_elementwise(b, name, operands, changes, attributes.get("exponent", _POWERS.get(name)))


def _follow_elementwise(
    b: Builder, name: str, operands: Sequence[int], changes: list[_Change | None], power: float | None
) -> _Change:
    first = next(filter(None, changes))
    signed = [changes[0], changes[-1] and changes[-1].times(-1 if name in ("subtract", "divide") else 1)]
    match name, first.scales:
        case ("cast", _):
            return first
        case ("exp", False) | ("log", True):
            return first._replace(scales=not first.scales)
        case ("negative", False):
            return first.times(-1)
        case ("add" | "subtract", False) | ("multiply" | "divide", True):
            return _sum(signed, first.scales)
        case ("add" | "subtract", True) | ("maximum" | "minimum", _) if changes[0] == changes[1]:
            return first
        case ("where", _) if changes[1] == changes[2]:
            return first
        case ("multiply" | "divide", False) if None in changes and (name == "multiply" or changes[0]):
            scalar = operands[changes.index(None)]
            if not b.shape(scalar):
                units = dict(first.units)
                units[scalar] = units.get(scalar, 0) + (1 if name == "multiply" else -1)
                return first._replace(units=tuple(sorted(unit for unit in units.items() if unit[1])))
        case (_, True) if power is not None:
            return first.times(power)
    raise _LostError


def _moved(change: _Change | None, axes: Sequence[int]) -> _Change | None:
    """`t` must be constant along the axes that go."""
    if change is None:
        return None
    if len(axes) <= max(change.axes, default=-1) or any(axes[axis] == UNIT for axis in change.axes):
        raise _LostError
    return change._replace(axes=tuple(axes[axis] for axis in change.axes))


def _sum(changes: Sequence[_Change | None], scales: bool | None = None) -> _Change:
    """Of changes that differ only in their rates."""
    present = [change for change in changes if change is not None]
    if len({change._replace(rate=0) for change in present}) != 1 or scales not in (None, present[0].scales):
        raise _LostError
    return present[0]._replace(rate=sum(change.rate for change in present))
