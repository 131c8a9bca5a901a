"""Decide which fields `format_tree` folds, expands or hides.

Takes the caller's selectors and the defaults, and returns one choice for each field of a node class. The
selector with the most specific class wins. For one selector, the caller replaces the default, and `expand`
beats `fold`, which beats `hide`.
"""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from tilewise.ir.node import Node

Selector = str | tuple[type[Node], str]


class Treatment(enum.Enum):
    """How a field is shown."""

    PLAIN = enum.auto()
    HIDE = enum.auto()
    FOLD = enum.auto()
    EXPAND = enum.auto()


Rules = dict[Selector, Treatment]


class Choice(NamedTuple):
    """What the selectors say about one field."""

    treatment: Treatment
    requested: bool
    """The caller folds or expands the field, so it is shown even when it has its default value."""


def _is_selector(item: object) -> bool:
    match item:
        case tuple([type() as cls, str()]):
            return issubclass(cls, Node)
    return isinstance(item, str)


def rules_from(
    hide: Iterable[Selector] | None, fold: Iterable[Selector] | None, expand: Iterable[Selector] | None
) -> Rules:
    """Check three lists of selectors, and merge them."""
    rules: Rules = {}
    for treatment, selectors in ((Treatment.HIDE, hide), (Treatment.FOLD, fold), (Treatment.EXPAND, expand)):
        if selectors is None:
            continue
        argument = treatment.name.lower()
        if isinstance(selectors, str | bytes) or not isinstance(selectors, Iterable):
            raise TypeError(f"{argument} takes a list of selectors, not {selectors!r}")
        for selector in selectors:
            if not _is_selector(selector):
                raise TypeError(f'a selector in {argument} is "field" or (NodeClass, "field"), not {selector!r}')
            rules[selector] = treatment
    return rules


def choose(cls: type[Node], name: str, caller: Rules, defaults: Rules) -> Choice:
    """Resolve the selectors that match the field `name` of `cls`."""
    matching: list[Selector] = [*((base, name) for base in cls.__mro__ if issubclass(base, Node)), name]
    requested = any(caller.get(selector) in (Treatment.FOLD, Treatment.EXPAND) for selector in matching)
    for selector in matching:
        if treatment := caller.get(selector) or defaults.get(selector):
            return Choice(treatment, requested)
    return Choice(Treatment.PLAIN, requested)
