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

    @property
    def positional(self) -> bool:
        """The state is a value and its position."""
        return self.op is None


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
    return Reducer(lambda dtype, _: (_extremes(dtype)[not largest], 0), merge, step, cost=5)


REDUCERS = {
    "sum": _by("accumulate", lambda _: 0, rounds=True),
    "prod": _by("multiply", lambda _: 1, rounds=True),
    "max": _by("maximum", lambda dtype: _extremes(dtype)[0]),
    "min": _by("minimum", lambda dtype: _extremes(dtype)[1]),
    "argmax": _position_of(largest=True),
    "argmin": _position_of(largest=False),
}
