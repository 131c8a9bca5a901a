"""Reductions: an initial state and an associative merge of two states.

An element enters as a state of its own, so one merge serves lanes, tiles and threads alike. Whatever finishes a
reduction, such as the division of a mean, is an ordinary map after it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewise.graph.nodes import Element, Fold, Literal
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
    """Each value in the state is followed by its position."""
    insert: Merge | None = None
    """For a sorted state: merges one element, padded with initial values, from anywhere in the array."""

    def way_to_fold(self, terms: Sequence[Element], in_order: bool) -> Merge:
        """The cheapest way to take in `terms`, which are whole states where partial results are merged."""
        if self.insert is not None and all(isinstance(term, Literal) for term in terms[1 + self.positional :]):
            return self.insert
        return self.step if in_order else self.merge


def _extremes(dtype: str) -> tuple[Number, Number]:
    if dtype == "bool":
        return False, True
    return (-np.inf, np.inf) if dtype[0] == "f" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _by(op: str, initial: Number) -> Reducer:
    def merge(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        return (OPS[op].emit(b, *first, *second),)

    return Reducer(lambda dtype: (initial,), merge, merge, op, OPS[op].cost, rounds=True)


def _extreme(largest: bool) -> Reducer:
    """Unlike the scalar operation it gives a NaN of its own, which takes fewer instructions than passing one on."""
    op = "maximum" if largest else "minimum"

    def merge(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        (x,), (y,) = first, second
        extreme = (b.maximum if largest else b.minimum)(y, x)
        # That keeps a NaN in the state. The term's test is not on the chain from one state to the next.
        return (b.select(y.ne(y), b.term(np.nan, x.dtype), extreme) if x.dtype[0] == "f" else extreme,)

    return Reducer(lambda dtype: (_extremes(dtype)[not largest],), merge, merge, op, OPS[op].cost)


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


def _sorts_before(b: Builder, x: Term, y: Term) -> Term:
    return ~(x >= y) & x.eq(x) if x.dtype[0] == "f" else x < y


def _end_of_sort(largest: bool, positional: bool) -> Reducer:
    """The k elements at one end of a stable sort, from that end inward. The length of the state gives k."""
    width = 1 + positional

    def entries(state: Sequence[Term]) -> list[Sequence[Term]]:
        return [state[start : start + width] for start in range(0, len(state), width)]

    def ahead(b: Builder, x: Sequence[Term], y: Sequence[Term]) -> Term:
        x, y = (y, x) if largest else (x, y)
        before = _sorts_before(b, x[0], y[0])
        return before | (~_sorts_before(b, y[0], x[0]) & (x[1] < y[1])) if positional else before

    def pick(b: Builder, condition: Term, chosen: Sequence[Term], otherwise: Sequence[Term]) -> Sequence[Term]:
        return [b.select(condition, x, y) for x, y in zip(chosen, otherwise, strict=True)]

    def merge(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        # The winners against the other state reversed are the k best. They are bitonic, and Batcher's network sorts
        # them. It has a power of two of places: the `unused` first ones count as holding entries that never move.
        kept = [pick(b, ahead(b, y, x), y, x) for x, y in zip(entries(first), entries(second)[::-1], strict=True)]
        gap = 1 << (len(kept) - 1).bit_length()
        unused = gap - len(kept)
        while gap := gap // 2:
            for low in (place for place in range(len(kept)) if not (place + unused) & gap):
                x, y = kept[low], kept[low + gap]
                swap = ahead(b, y, x)
                kept[low], kept[low + gap] = pick(b, swap, y, x), pick(b, swap, x, y)
        return tuple(term for entry in kept for term in entry)

    def insert(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
        new, old = second[:width], entries(first)
        state = [b.declare(term) for term in first]
        # One comparison turns away nearly every element. It lets through NaN, and ties that a position may break.
        behind = ("lt" if largest else "gt") if positional else ("le" if largest else "ge")
        with b.when(b.any(~b.op(behind, new[0], old[-1][0])), rare=True):
            displaces = [ahead(b, new, entry) for entry in old]
            for place, variables in enumerate(entries(state)):
                arriving = pick(b, displaces[place - 1], old[place - 1], new) if place else new
                for variable, term in zip(variables, pick(b, displaces[place], arriving, old[place]), strict=True):
                    b.assign(variable, term)
        return tuple(state)

    def initial(*dtypes: str) -> tuple[Number, ...]:
        last = [_extremes(dtype)[not largest] for dtype in dtypes[:width]]
        if dtypes[0][0] == "f" and not largest:
            last[0] = np.nan
        return tuple(last) * (len(dtypes) // width)

    return Reducer(initial, merge, merge, cost=20, positional=positional, insert=insert)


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
        scale = b.op("exp_nonpositive", gap)
        sums = (b.muladd(scale, x, y) for x, y in zip(low[1:], high[1:], strict=True))
        return (OPS["maximum"].emit(b, first[0], second[0]), *sums)

    return Reducer(lambda _, *sums: (-np.inf, *[0] * len(sums)), merge, merge, cost=OPS["exp"].cost + 12, rounds=True)


def _merge_moments(b: Builder, first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
    """A count, one of the elements, the mean's offset from it, and the squares about the mean: see `moments`."""
    count, anchor = first[0] + second[0], b.select(first[0] > 0, first[1], second[1])
    gap = (second[1] - anchor) + (second[2] - first[2])
    shift = gap * (second[0] / b.maximum(count, 1))
    return count, anchor, first[2] + shift, b.muladd(shift * first[0], gap, first[3] + second[3])


REDUCERS = {
    "sum": _by("accumulate", 0),
    "prod": _by("multiply", 1),
    "max": _extreme(largest=True),
    "min": _extreme(largest=False),
    "argmax": _position_of(largest=True),
    "argmin": _position_of(largest=False),
    "smallest": _end_of_sort(largest=False, positional=False),
    "largest": _end_of_sort(largest=True, positional=False),
    "argsmallest": _end_of_sort(largest=False, positional=True),
    "arglargest": _end_of_sort(largest=True, positional=True),
    "exp_sums": _exp_sums(linear=False),
    "exp_sums_linear": _exp_sums(linear=True),
    "moments": Reducer(lambda *dtypes: (0,) * 4, _merge_moments, _merge_moments, cost=14, rounds=True),
}


def initial_numbers(folds: Sequence[Fold]) -> list[Number]:
    return [number for fold in folds for number in REDUCERS[fold.reducer].initial(*(t.dtype for t in fold.terms))]
