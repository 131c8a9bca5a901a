"""`np.einsum`: its two notations, its checks, and the cases in which it returns a view.

The order of contraction is the scheduler's to choose, so `optimize=` is only checked.
"""

import functools
import operator
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tilewise.trace.functions import views, writes
from tilewise.trace.functions.contractions import contract
from tilewise.trace.functions.operands import arrays, order_letter
from tilewise.trace.layout import Shape
from tilewise.trace.primitives import Labels
from tilewise.trace.registry import by_signature, implements

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
"""In the order of a sublist's numbers, which is also the order of an implicit output."""

_ELLIPSIS = "."


@implements(np.einsum)
@by_signature
def einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: Any = "K", casting: Any = "safe"
) -> Any:
    subscripts, values = (operands[0], operands[1:]) if isinstance(operands[0], str) else _from_sublists(operands)
    inputs = arrays(*values)
    *labels, result = _parse(subscripts, tuple([x._shape for x in inputs]), optimize is not False)
    optimize = _checked_optimize(optimize, len(inputs))
    letter = "K" if order == "K" else order_letter(order, "K")

    if len(inputs) == 1 and out is None and set(labels[0]) == set(result):
        (x,), axes = inputs, [result.index(label) for label in labels[0]]
        if len(axes) > len(result):
            return views.tie(x, axes)
        return views.transpose(x, [labels[0].index(label) for label in result]) if axes else x[()]

    dtypes = [x.dtype for x in inputs]
    common = np.result_type(*dtypes) if dtype is None else np.dtype(dtype)
    for number, given in enumerate(dtypes):
        if not np.can_cast(given, common, casting):
            raise TypeError(
                f"Iterator operand {number} dtype could not be cast from {given!r} to {common!r} "
                f"according to the rule {casting!r}"
            )
    product = contract(inputs, labels, result, (np.einsum, ("optimize", optimize)), common, any_order=letter == "K")
    if letter == "F" or (letter == "A" and all(x.flags.f_contiguous for x in inputs)):
        product = product.copy("F")
    return writes.deliver(product, out)


def _from_sublists(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    def letter(item: Any) -> str:
        if item is Ellipsis:
            return "..."
        if not hasattr(item, "__index__"):
            raise TypeError("each subscript must be either an integer or an ellipsis")
        if not 0 <= operator.index(item) < len(_LETTERS):
            raise ValueError(f"subscript is not within the valid range [0, {len(_LETTERS)})")
        return _LETTERS[item]

    if len(operands) < 2:
        raise ValueError("must provide at least an operand and a subscripts list to einsum")
    paired = len(operands) // 2 * 2
    inputs = ",".join("".join(map(letter, sublist)) for sublist in operands[1:paired:2])
    return "->".join([inputs, *("".join(map(letter, sublist)) for sublist in operands[paired:])]), operands[:paired:2]


def _term(text: str, where: str) -> str:
    """A term's letters, with one character for its ellipsis."""
    before, ellipsis, after = text.partition("...")
    for character in before + after:
        if character == ".":
            raise ValueError(
                f"einstein sum subscripts string contains a '.' that is not part of an ellipsis in {where}"
            )
        if character not in _LETTERS and character != " ":
            raise ValueError(
                f"invalid subscript {character!r} in einstein sum subscripts string, subscripts must be letters"
            )
    return (before + _ELLIPSIS * bool(ellipsis) + after).replace(" ", "")


@functools.lru_cache(maxsize=4096)
def _parse(subscripts: str, shapes: tuple[Shape, ...], optimized: bool) -> Labels:
    """The labels of each operand and then of the result, numbered in order of appearance.

    The axes of an ellipsis are counted from its end, so that they broadcast.
    """
    left, arrow, right = (subscripts.replace(" ", "") if optimized else subscripts).partition("->")
    terms = [_term(text, f"operand {number}") for number, text in enumerate(left.split(","))]
    if len(terms) != len(shapes):
        more = "more" if len(shapes) > len(terms) else "fewer"
        raise ValueError(f"{more} operands provided to einstein sum function than specified in the subscripts string")

    def expand(term: str, count: int) -> list[Hashable]:
        return [label for letter in term for label in (range(-count, 0) if letter == _ELLIPSIS else letter)]

    operands, extents, widest = [], dict[Hashable, int](), 0
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        unnamed = len(shape) - len(term.replace(_ELLIPSIS, ""))
        if unnamed < 0:
            raise ValueError(f"einstein sum subscripts string contains too many subscripts for operand {number}")
        if unnamed and _ELLIPSIS not in term:
            raise ValueError(_no_ellipsis("operand"))
        widest = max(widest, unnamed)
        operands.append(expand(term, unnamed))
        own: dict[Hashable, int] = {}
        for label, extent in zip(operands[-1], shape, strict=True):
            if own.setdefault(label, extent) != extent:
                raise ValueError(
                    f"dimensions in operand {number} for collapsing index {label!r} "
                    f"don't match ({own[label]} != {extent})"
                )
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                name = repr(label) if isinstance(label, str) else "an axis of '...'"
                raise ValueError(
                    f"operands could not be broadcast together: {name} has size {extent} in operand {number}, "
                    f"and {extents[label]} before it"
                )

    counts = Counter("".join(terms).replace(_ELLIPSIS, ""))
    implicit = _ELLIPSIS + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    output = _term(right, "the output") if arrow else implicit
    for letter in output.replace(_ELLIPSIS, ""):
        if output.count(letter) > 1:
            raise ValueError(f"einstein sum subscripts string includes output subscript {letter!r} multiple times")
        if letter not in counts:
            raise ValueError(
                f"einstein sum subscripts string included output subscript {letter!r} which never appeared in an input"
            )
    if widest and _ELLIPSIS not in output and not optimized:  # With `optimize`, NumPy sums over them.
        raise ValueError(_no_ellipsis("output"))
    numbers = {label: number for number, label in enumerate(extents)}
    return tuple(tuple(numbers[label] for label in labels) for labels in (*operands, expand(output, widest)))


def _no_ellipsis(what: str) -> str:
    return (
        f"{what} has more dimensions than subscripts given in einstein sum, "
        "but no '...' ellipsis provided to broadcast the extra dimensions."
    )


def _checked_optimize(optimize: Any, count: int) -> Hashable:
    """`optimize` in a form that can be part of a key."""
    if optimize is None or isinstance(optimize, bool):
        return optimize
    if not isinstance(optimize, str) and len(optimize) and optimize[0] == "einsum_path":
        for step in optimize[1:]:
            if any(not -count <= position < count for position in step):
                raise IndexError("list index out of range")
            count -= len(step) - 1
        if count != 1:
            raise RuntimeError(f"Invalid einsum_path is specified: {count - 1} more operands has to be contracted.")
        return ("einsum_path", *map(tuple, optimize[1:]))
    limited = not isinstance(optimize, str) and len(optimize) == 2 and isinstance(optimize[1], int | float)
    name = optimize[0] if limited else optimize
    if not isinstance(name, str):
        raise TypeError(f"Did not understand the path: {optimize}")
    if count > 2 and name not in ("greedy", "optimal"):
        raise KeyError("Path name %s not found", name)
    return tuple(optimize) if limited else name
