"""Sums of products of any number of operands, as a chain of pairwise reductions.

A pair's axes are numbered by where they appear in its operands, so equal contractions are one node whatever
letters the user chose.
"""

import itertools
from collections.abc import Hashable, Sequence

from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph import index as ix
from tilewise.graph.nodes import Apply, Element
from tilewise.graph.view import View

Labels = Sequence[Hashable]
_Term = tuple[View, Labels]


def einsum(
    operands: Sequence[View], labels: Sequence[Labels], result: Labels, location: Location | None = None
) -> View:
    """Sum the product of `operands`, whose axes have `labels`, over every label that `result` lacks.

    The operands have one dtype. A label may repeat within an operand, and an axis of extent 1 broadcasts.
    """
    terms: list[_Term] = list(zip(operands, labels, strict=True))
    extents: dict[Hashable, int] = {}
    for view, names in terms:
        for name, extent in zip(names, view.shape, strict=True):
            if extents.get(name, 1) == 1:
                extents[name] = extent
    terms = [_without_broadcast_axes(term, extents) for term in terms]
    singles = [(0,)] * len(terms)
    for chosen in itertools.chain(singles, _order(terms, result, extents)):
        group = [terms.pop(position) for position in sorted(chosen, reverse=True)][::-1]
        needed = {*result, *(name for _, names in terms for name in names)}
        terms.append(_contract(group, needed, extents, location))
    ((view, names),) = terms
    return view.transpose([list(names).index(name) for name in result])


def _without_broadcast_axes(term: _Term, extents: dict[Hashable, int]) -> _Term:
    view, names = term
    full = [extent == extents[name] for name, extent in zip(names, view.shape, strict=True)]
    key = [range(extent) if keep else 0 for extent, keep in zip(view.shape, full, strict=True)]
    return view.slice(key), list(itertools.compress(names, full))


def _order(terms: list[_Term], result: Labels, extents: dict[Hashable, int]) -> list[tuple[int, ...]]:
    """Which positions to contract at each step. The result of a step goes to the end of the list."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    import opt_einsum  # noqa: PLC0415  Most programs never need it.

    letters = {name: opt_einsum.get_symbol(number) for number, name in enumerate(extents)}
    *inputs, output = ("".join(letters[name] for name in names) for names in [*(n for _, n in terms), result])
    shapes = [tuple(max(extent, 1) for extent in view.shape) for view, _ in terms]
    return list(opt_einsum.contract_path(f"{','.join(inputs)}->{output}", *shapes, shapes=True)[0])


def _contract(
    group: list[_Term], needed: set[Hashable], extents: dict[Hashable, int], location: Location | None
) -> _Term:
    names = list(dict.fromkeys(name for _, labels in group for name in labels))
    kept = [name for name in names if name in needed]
    space = kept + [name for name in names if name not in needed]
    shape = tuple(extents[name] for name in space)
    variables = dict(zip(space, ix.axes(shape), strict=True))
    views = [view.reindex(shape, [variables[name] for name in labels]) for view, labels in group]
    if len(kept) == len(space):
        product = views[0]
        for view in views[1:]:
            product = build.apply("multiply", product, view, location=location)
        return product, kept
    term: Element = views[0].element
    for view in views[1:]:
        term = Apply("multiply", (term, view.element), term.dtype)
    return build.fold("sum", shape[: len(kept)], shape[len(kept) :], (term,), location), kept
