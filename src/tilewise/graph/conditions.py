"""Formulas that test the position of an element, in the forms that later stages recognise."""

from collections.abc import Sequence

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.index import Index
from tilewise.graph.nodes import Apply, Element, Iota, Literal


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


def outcome(test: Element) -> bool | None:
    """Of a test that `choose` or `within` made, if its position is a constant."""
    match test:
        case Apply("equal", (Iota(position, "int32"), Literal(wanted))) if not position.terms:
            return position.offset == wanted
    found = as_within(test)
    return None if found is None or found[0].terms else 0 <= found[0].offset < found[1]
