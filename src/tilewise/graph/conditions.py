"""Formulas that test the position of an element, in the forms that later stages recognise."""

from collections.abc import Collection, Sequence

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph import substitution
from tilewise.graph.index import Index
from tilewise.graph.nodes import Apply, Element, Iota, Literal

_DEEPEST_POSITION = 6
_WIDEST_RIM = 1 / 12


def choose(index: Index, choices: Sequence[Element]) -> Element:
    """`choices[index]`."""
    result = choices[0]
    for position, choice in enumerate(choices[1:], start=1):
        here = Apply("equal", (Iota(index, "int32"), Literal(position, "int32")), "bool")
        result = Apply("where", (here, choice, result), choice.dtype)
    return result


def within(position: Index, extent: int) -> Element:
    """Whether `position` lies in `range(extent)`. As an unsigned number, a negative one is beyond any extent."""
    low, high = ix.bounds(position)
    if high < 0 or low >= extent or (low >= 0 and high < extent):
        return Literal(0 <= low < extent, "bool")
    dtype = "uint32" if max(-low, high, extent) < 2**31 else "uint64"
    return Apply("less", (Iota(position, dtype), Literal(extent, dtype)), "bool")


def as_within(element: ir.Node) -> tuple[Index, int] | None:
    """The position and the extent of a test that `within` made."""
    match element:
        case Apply("less", (Iota(position, "uint32" | "uint64"), Literal(extent))):
            return position, int(extent)
    return None


def without_division(position: Index, extent: int) -> tuple[Index, int]:
    """The same test of an affine position, if the position has just one quotient to multiply out.

    >>> print(*without_division(ix.axis(0, 90) // 3 - 1, 28))
    i0 - 3 84
    """
    match [(atom, factor) for atom, factor in position.terms if type(atom) is not ix.Axis]:
        case [(ix.Quotient(dividend, divisor), 1)] if dividend.is_affine:
            return (position - dividend // divisor) * divisor + dividend, extent * divisor
        case [(ix.Quotient(), -1)]:
            return without_division(position * -1 + (extent - 1), extent)
    return position, extent


def usual_side(position: Index, extent: int, throughout: Collection[int] = ()) -> int | None:
    """-1, 0 or 1 if a position lies before, within or after `range(extent)` everywhere but on a narrow rim.

    It counts as on a side only if it is there `throughout` some axes.
    """
    low, high = ix.bounds(position)
    inner = (term for term in position.terms if type(term[0]) is ix.Axis and term[0].position in throughout)
    least, most = ix.bounds(Index(tuple(inner), 0))
    counts = (min(high + 1, 0) - low, min(high + 1, extent) - max(low, 0), high + 1 - max(low, extent))
    is_usual = max(counts) - (most - least) >= (1 - _WIDEST_RIM) * (high - low + 1)
    return counts.index(max(counts)) - 1 if is_usual else None


def outcome(test: Element) -> bool | None:
    """Of a test that `choose` or `within` made, if its position is a constant."""
    match test:
        case Apply("equal", (Iota(position, "int32"), Literal(wanted))) if not position.terms:
            return position.offset == wanted
    found = as_within(test)
    return None if found is None or found[0].terms else 0 <= found[0].offset < found[1]


def as_position(element: Element, depth: int = _DEEPEST_POSITION) -> Index | None:
    """The index that a formula of signed integers equals, if it is far from wrapping."""
    if element.dtype not in ("int32", "int64") or not depth:
        return None
    match substitution.opened(element):
        case Iota(index):
            found = index
        case Literal(value):
            found = ix.constant(int(value))
        case Apply("add" | "subtract" as op, args):
            left, right = (as_position(arg, depth - 1) for arg in args)
            if left is None or right is None:
                return None
            found = left + right if op == "add" else left - right
        case _:
            return None
    return found if max(map(abs, ix.bounds(found))) < 2**29 else None
