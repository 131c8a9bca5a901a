"""Print any tree for a person to read.

Takes a node, container or scalar and returns text. It is not a storage format. This module holds the defaults
and checks the arguments; `printer.py` does the layout.
"""

import numbers
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Final

from tilewise.errors import Location
from tilewise.ir.code import Assign, Call, Const, For, Function, Load, Op, Store
from tilewise.ir.notation import spell_load, spell_op
from tilewise.ir.printer import Formatter, Notation, Printer
from tilewise.ir.selection import Selector, rules_from
from tilewise.ir.variables import Expr, PrimType, Var

DEFAULT_FOLD: Final[tuple[Selector, ...]] = (
    (Var, "ty"),
    (Load, "source"),
    (Load, "index"),
    (Store, "destination"),
    (Store, "index"),
    (Assign, "destination"),
    (Op, "op"),
    (Call, "callee"),
    (For, "start"),
    (For, "stop"),
    (For, "step"),
)
DEFAULT_HIDE: Final[tuple[Selector, ...]] = (
    "location",
    (Function, "attributes"),
    (Function, "return_type"),
    (Expr, "ty"),
)
DEFAULT_EXPAND: Final[tuple[Selector, ...]] = ()

_DEFAULT_RULES: Final = rules_from(DEFAULT_HIDE, DEFAULT_FOLD, DEFAULT_EXPAND)


def _fold_by_default(value: object) -> str:
    return Printer({}, _DEFAULT_RULES, DEFAULT_FOLD_FORMATTERS, None, False).fold(value, 0)


DEFAULT_FOLD_FORMATTERS: Final[Mapping[type, Formatter]] = MappingProxyType(
    {
        Var: lambda var: str(var.name),
        PrimType: str,
        Const: lambda const: str(const.value),
        Op: Notation(spell_op, _fold_by_default),
        Load: Notation(spell_load, _fold_by_default),
        Location: str,
    }
)


def _merged_formatters(formatters: Mapping[type, Formatter] | None) -> Mapping[type, Formatter]:
    if formatters is None:
        return DEFAULT_FOLD_FORMATTERS
    if not isinstance(formatters, Mapping):
        raise TypeError(f"fold_formatters takes a mapping from classes to functions, not {formatters!r}")
    for cls, formatter in formatters.items():
        if not isinstance(cls, type) or not callable(formatter):
            raise TypeError(f"fold_formatters maps a class to a function, not {cls!r} to {formatter!r}")
    return {**DEFAULT_FOLD_FORMATTERS, **formatters}


def format_tree(
    value: object,
    *,
    fold: Iterable[Selector] | None = None,
    expand: Iterable[Selector] | None = None,
    hide: Iterable[Selector] | None = None,
    fold_formatters: Mapping[type, Formatter] | None = None,
    max_depth: int | None = None,
    show_defaults: bool = False,
) -> str:
    """Return `value` as an indented tree, without a trailing newline.

    A selector is a field's name, or `(Class, "name")`. A field in `fold` goes on its node's line, one in `expand`
    on an edge of its own, and one in `hide` nowhere. They add to `DEFAULT_FOLD`, `DEFAULT_EXPAND` and
    `DEFAULT_HIDE`, and the most specific class wins. `fold_formatters` spell the values of a class inside folds.
    What lies more than `max_depth` steps below the root shows `...`. A field that has its default value is
    left out, unless `show_defaults` is set.

    >>> i, x = Var("i", "int64"), Var("x", "ptr")
    >>> print(format_tree(Store(x, Op("mul", (i, Const(8, i.ty)), i.ty), Op("neg", (i,), i.ty))))
    Store(destination=x, index=(i * 8))
    └── value: Op(op='neg')
        └── args[0]: i
    """
    if max_depth is not None and (
        isinstance(max_depth, bool) or not isinstance(max_depth, numbers.Integral) or max_depth < 0
    ):
        raise ValueError(f"max_depth must be None or an int that is not negative, not {max_depth!r}")
    caller = rules_from(hide, fold, expand)
    return Printer(caller, _DEFAULT_RULES, _merged_formatters(fold_formatters), max_depth, show_defaults).tree(value)
