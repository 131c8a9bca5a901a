"""Reductions: an initial state and an associative merge of two states.

An element enters as a state of its own, so one merge serves lanes, tiles and threads alike. Whatever finishes a
reduction, such as the division of a mean, is an ordinary map after it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewise.graph.scalar import OPS
from tilewise.ir.builder import Builder, Term

Number = bool | int | float
Merge = Callable[[Builder, Sequence[Term], Sequence[Term]], tuple[Term, ...]]


@dataclass(frozen=True)
class Reducer:
    """`merge` takes its states in either order. `step` may assume that the second comes later in the array."""

    initial: Callable[..., tuple[Number, ...]]
    """From the dtypes of the state."""
    merge: Merge
    step: Merge
    op: str | None = None
    """The scalar operation that merges, if the state is one number."""
    cost: float = 1.0
    rounds: bool = False
    """In floating point, the result depends on the order of the terms."""
    positional: bool = False
    """The state is a value and its position."""


def _extremes(dtype: str) -> tuple[Number, Number]:
    if dtype == "bool":
        return False, True
    return (-np.inf, np.inf) if dtype[0] == "f" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _by(op: str, initial: Callable[[str], Number], rounds: bool = False) -> Reducer:
    def merge(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        return (OPS[op].emit(b, *first, *second),)

    return Reducer(lambda dtype: (initial(dtype),), merge, merge, op, OPS[op].cost, rounds)


def _position_of(largest: bool) -> Reducer:
    """The first extreme element, where NaN is more extreme than any number."""

    def beats(b: Builder, x: Term, y: Term) -> Term:
        if x.dtype[0] == "f":
            return ~b.op("le" if largest else "ge", x, y) & y.eq(y)
        return b.op("gt" if largest else "lt", x, y)

    def choose(b: Builder, later: Term, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        return tuple(b.select(later, new, old) for old, new in zip(first, second, strict=True))

    def merge(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        earlier = ~beats(b, first[0], second[0]) & (second[1] < first[1])
        return choose(b, beats(b, second[0], first[0]) | earlier, first, second)

    def step(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        return choose(b, beats(b, second[0], first[0]), first, second)

    # If nothing beats the initial value then every element equals it, and position 0 is right.
    return Reducer(lambda dtype, _: (_extremes(dtype)[not largest], 0), merge, step, cost=5, positional=True)


def _exp_sums(linear: bool) -> Reducer:
    """A maximum `m`, and sums whose terms have the factor `exp(z - m)`: see `streaming`.

    The first sum has no other factor. If `linear`, the second has the factor `z - m` as well.
    """

    def merge(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        rises = second[0] > first[0]
        high = [b.select(rises, y, x) for x, y in zip(first, second, strict=True)]
        low = [b.select(rises, x, y) for x, y in zip(first, second, strict=True)]
        # The bound leaves `exp` at zero, and also stands in for the NaN between two infinite maxima.
        gap = b.maximum(low[0] - high[0], -1e4)
        if linear:
            low[2] = b.muladd(gap, low[1], low[2])
        scale = b.op("exp", gap)
        sums = (b.muladd(scale, x, y) for x, y in zip(low[1:], high[1:], strict=True))
        return (OPS["maximum"].emit(b, first[0], second[0]), *sums)

    return Reducer(lambda _, *sums: (-np.inf, *[0] * len(sums)), merge, merge, cost=OPS["exp"].cost + 12, rounds=True)


REDUCERS = {
    "sum": _by("accumulate", lambda _: 0, rounds=True),
    "prod": _by("multiply", lambda _: 1, rounds=True),
    "max": _by("maximum", lambda dtype: _extremes(dtype)[0]),
    "min": _by("minimum", lambda dtype: _extremes(dtype)[1]),
    "argmax": _position_of(largest=True),
    "argmin": _position_of(largest=False),
    "exp_sums": _exp_sums(linear=False),
    "exp_sums_linear": _exp_sums(linear=True),
}
