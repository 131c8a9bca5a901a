"""The reverse pass: from a program to the further steps that pull its results' cotangents back to its inputs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewise.autodiff.cotangents import Cotangent, Piece
from tilewise.autodiff.invariance import idle_values
from tilewise.autodiff.products import Product
from tilewise.autodiff.program import INPUT, Builder, Program, whole
from tilewise.autodiff.rules import PIECEWISE, RULES, Use, is_flat
from tilewise.trace.activity import VARYING_KINDS
from tilewise.trace.segment import Step


class Backward(NamedTuple):
    """Values are numbered on from those of the forward program."""

    seeds: tuple[int, ...]
    """The inputs that take the results' cotangents."""
    steps: tuple[tuple[int, Step, int], ...]
    """Each with its value before it, and after it the forward step that it comes from."""
    cotangents: tuple[int | None, ...]
    """One for each input that was wanted. None is zero."""


class NoDerivativeError(Exception):
    """A cotangent has reached a step that has no rule."""

    def __init__(self, step: int) -> None:
        self.step = step


def reverse(forward: Program, wanted: Sequence[int], results: Sequence[int], seeded: bool = True) -> Backward:
    """Unless it is `seeded`, the cotangent of each result is 1."""
    b = Builder(forward)
    active = _active(forward, wanted, results)
    pending = {value: Cotangent(b.shape(value)) for value in active}
    seeds = tuple(b.add(INPUT, (), b.shape(value), b.dtype(value)) for value in results) if seeded else ()
    for place, value in enumerate(results):
        if value in pending:
            seed = Product.of(b, seeds[place]) if seeded else Product(b, b.dtype(value))
            pending[value].add(whole(b.shape(value)), seed)
    for value in idle_values(b, active, results):
        del pending[value]
    found: dict[int, int] = {}
    for value in reversed(active):
        if not (cotangent := pending.pop(value, None)):
            continue
        b.origin = value
        name, operands, _, shape, _ = forward[value]
        if name == INPUT:
            found[value] = cotangent.whole().dense(shape)
        places = [place for place, operand in enumerate(operands) if operand in pending and not is_flat(name, place)]
        for place, pieces in zip(places, _pull_back(b, value, cotangent, places), strict=True):
            for piece in pieces:
                pending[operands[place]].add(*piece)
    needed = _needed(b.steps, found.values())
    steps = [(v, b.steps[v], b.origins[v]) for v in sorted(needed) if v >= len(forward) and v not in seeds]
    return Backward(seeds, tuple(steps), tuple(map(found.get, wanted)))


def _pull_back(b: Builder, value: int, cotangent: Cotangent, places: Sequence[int]) -> list[list[Piece]]:
    """The contributions to the operands at some places."""
    name, _, attributes, _, _ = b.steps[value]
    uses = [Use(b, value, place) for place in places]
    if not uses:
        return []
    if name == "copy":
        return [cotangent.pieces()]
    if name in PIECEWISE:
        pieces = cotangent.pieces()
        return [[new for piece in pieces for new in PIECEWISE[name](use, *piece, **dict(attributes))] for use in uses]
    product = cotangent.whole()
    if (axes := b.relabelling(value)) is not None:
        return [[(whole(use.shape), use.gathered(product, axes))] for use in uses]
    if name not in RULES:
        raise NoDerivativeError(value)
    terms = [RULES[name](use, product, **dict(attributes)) for use in uses]
    return [[(whole(use.shape), term)] if term else [] for use, term in zip(uses, terms, strict=True)]


def _active(forward: Program, wanted: Collection[int], results: Collection[int]) -> list[int]:
    """The values that have a cotangent which matters, in order."""
    varied, sources = set[int](), set(wanted)
    for value, (name, operands, _, shape, dtype) in enumerate(forward):
        moved = any(operand in varied and not is_flat(name, place) for place, operand in enumerate(operands))
        if (moved or value in sources) and dtype.kind in VARYING_KINDS and 0 not in shape:
            varied.add(value)
    return sorted(varied & _needed(forward, results))


def _needed(steps: Sequence[Step], results: Collection[int]) -> set[int]:
    needed = set(results)
    for value in reversed(range(len(steps))):
        if value in needed:
            needed.update(steps[value][1])
    return needed
