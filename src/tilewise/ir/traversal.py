"""Read trees without changing them.

A tree is made of nodes, lists, tuples and dicts. Anything else is a leaf. Ignored fields and dict keys are
not part of it. Nothing here recurses, so depth is no limit.
"""

import enum
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Final

from tilewise.ir.node import Node

# Plain integers in this order, because the inner loops compare them for every value.
NODE: Final = 0
INTERNED: Final = 1
SEQUENCE: Final = 2
DICT: Final = 3
SCALAR: Final = 4
OPAQUE: Final = 5


class _Kinds(dict[type, int]):
    def __missing__(self, cls: type) -> int:
        kind: int
        if issubclass(cls, Node):
            kind = INTERNED if cls.__layout__.interned else NODE
        elif issubclass(cls, list | tuple):
            kind = SEQUENCE
        elif issubclass(cls, dict):
            kind = DICT
        elif issubclass(cls, str | bytes | numbers.Number | type(None)) or _is_numpy_bool(cls):
            kind = SCALAR
        else:
            kind = OPAQUE
        self[cls] = kind
        return kind


def _is_numpy_bool(cls: type) -> bool:
    return cls.__module__ == "numpy" and cls.__name__ == "bool"


KINDS: Final = _Kinds()
"""The kind of every class."""

COMMON_LEAVES: Final = frozenset({int, float, bool, str, type(None)})
"""Scalars that are quicker to test for than to look up."""


def walk(value: object, enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Yield each distinct node in `value` once, left to right, children before parents.

    A node for which `enter` is false is yielded, but not descended into.
    """
    kinds = KINDS
    leaves = COMMON_LEAVES
    seen: set[Node] = set()
    containers: dict[int, object] = {}
    stack: list[tuple[Node | None, Iterator[Any]]] = []
    owner: Node | None = None
    parts: Iterator[Any] = iter((value,))
    while True:
        for item in parts:
            cls = type(item)
            if cls in leaves:
                continue
            kind = kinds[cls]
            if kind <= INTERNED:
                if item in seen:
                    continue
                seen.add(item)
                if enter is None or enter(item):
                    stack.append((owner, parts))
                    owner, parts = item, iter(cls.__layout__.visited_values(item))
                    break
                yield item
            elif kind <= DICT and id(item) not in containers:
                containers[id(item)] = item
                stack.append((owner, parts))
                owner, parts = None, iter(item.values() if kind == DICT else item)
                break
        else:
            if owner is not None:
                yield owner
            if not stack:
                return
            owner, parts = stack.pop()


def children(node: object) -> list[Node]:
    """Return the nodes directly below a node or container, in order and with repeats, looking through containers."""
    found: list[Node] = []
    # The containers being read. Skipping only these keeps repeats, and still ends on one that contains itself.
    open_ids = [id(node)]
    stack = [iter(_parts(node))]
    while stack:
        for item in stack[-1]:
            kind = KINDS[type(item)]
            if kind <= INTERNED:
                found.append(item)
            elif kind <= DICT and id(item) not in open_ids:
                open_ids.append(id(item))
                stack.append(iter(item.values() if kind == DICT else item))
                break
        else:
            open_ids.pop()
            stack.pop()
    return found


def _parts(value: Any) -> Any:
    kind = KINDS[type(value)]
    if kind <= INTERNED:
        return value.__layout__.visited_values(value)
    return value if kind == SEQUENCE else value.values() if kind == DICT else ()


def sorted_items(mapping: dict[Any, Any]) -> list[tuple[Any, Any]] | None:
    """Return a dict's items by the key's type and then its text, or `None` unless all keys are scalars or enums."""
    if not all(KINDS[type(key)] == SCALAR or isinstance(key, enum.Enum) for key in mapping):
        return None
    return sorted(mapping.items(), key=lambda item: (type(item[0]).__name__, str(item[0])))
