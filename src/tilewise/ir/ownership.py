"""Prove from reference counts that an object has one owner.

A count can only be too high, which costs a copy. Where it could be too low, nothing is ever unique.
Weak references do not count.
"""

import enum
import sys
from collections.abc import Callable
from typing import Final

from tilewise.ir.traversal import DICT, KINDS, NODE, SEQUENCE


class InplaceMode(enum.Enum):
    """Whether a rewrite may edit the objects that it is given."""

    DISALLOW = enum.auto()
    ALLOW = enum.auto()


SOLE_OWNER: Final = 3
"""The count of a unique object in a local variable: its owner, that variable, and the argument of `count`."""

EDITABLE: Final = (NODE, SEQUENCE, DICT)


def _counts_are_exact() -> bool:
    # From 3.14 the interpreter borrows references without counting them, and without the GIL counts are split.
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14) or "t" in getattr(sys, "abiflags", ""):
        return False
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return False

    def count_of(value: object) -> int:
        return sys.getrefcount(value)

    owner = [object()]
    local = object()
    return min(count_of(owner[0]), count_of(local)) >= SOLE_OWNER


def _choose_counter() -> Callable[[object], int]:
    return sys.getrefcount if _counts_are_exact() else lambda value: sys.maxsize


count = _choose_counter()


def is_unique(value: object) -> bool:
    """Whether one reference alone, such as a field or a variable, leads to this node or container.

    Write `is_unique(node.body)`: a local variable that also holds the body is a second reference.
    It says nothing of the owners above `value`. An interned node is never unique.
    """
    return count(value) <= SOLE_OWNER and KINDS[type(value)] in EDITABLE
