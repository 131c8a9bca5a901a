"""Reach the arrays inside a user's containers: tuples, named tuples, lists, dicts, dataclasses and namespaces.

Anything else is a leaf. No constructor of the user's is run, and a container that holds itself is entered once.
"""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from tilewise.trace import formats

Items = Mapping[Any, Any]
Path = tuple[Any, ...]
"""The steps from the root to a value, each as the type of a container and a key."""


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> type | None:
    """`tuple`, `list`, `dict`, `object` for a container of attributes, or None for a leaf."""
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return tuple
    if issubclass(cls, list | dict):
        return list if issubclass(cls, list) else dict
    if formats.module_for(cls):  # type: ignore[arg-type]  # Zarr's arrays are dataclasses.
        return None
    return object if dataclasses.is_dataclass(cls) or cls is SimpleNamespace else None


def is_leaf(value: Any) -> bool:
    return _kind(type(value)) is None  # type: ignore[arg-type]


def items(value: Any) -> Items | None:
    """A container's children by key, or None for a leaf."""
    kind = _kind(type(value))  # type: ignore[arg-type]
    if kind is None:
        return None
    if kind is not object:
        return dict(value) if kind is dict else dict(enumerate(value))
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    slots = {field.name: getattr(value, field.name) for field in fields if hasattr(value, field.name)}
    return slots | getattr(value, "__dict__", {})


def leaves(tree: Any) -> list[Any]:
    found, entered, stack = [], set(), [tree]
    while stack:
        value = stack.pop()
        kind = _kind(type(value))  # type: ignore[arg-type]
        if kind is None:
            found.append(value)
        elif id(value) not in entered:
            entered.add(id(value))
            stack += reversed(value if kind is tuple or kind is list else [*(items(value) or {}).values()])
    return found


def paths(tree: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the way to it."""
    children = items(tree)
    if children is None:
        yield path, tree
    elif id(tree) not in above:
        for key, child in children.items():
            yield from paths(child, (*path, (type(tree), key)), (*above, id(tree)))


def spell(path: Path) -> str:
    """A path as Python writes it. The first key is the name of an argument."""
    (_, name), *steps = path
    return f"{name}" + "".join(f".{key}" if _kind(cls) is object else f"[{key!r}]" for cls, key in steps)


def same(first: Items, second: Items) -> bool:
    return all(map(operator.is_, first.values(), second.values())) and list(first) == list(second)


def assign(container: Any, children: Items) -> None:
    """Give a mutable container exactly these children."""
    kind = _kind(type(container))  # type: ignore[arg-type]
    if kind is list:
        container[:] = children.values()
    elif kind is dict:
        container.clear()
        for key, child in children.items():
            container[key] = child
    else:
        for name in (items(container) or {}).keys() - children.keys():
            object.__delattr__(container, name)
        for name, child in children.items():
            object.__setattr__(container, name, child)


def replaced(container: Any, before: Items, after: Items) -> Any:
    """The container if its children are the same, and otherwise a copy with the new ones."""
    return container if same(before, after) else copied(container, before, after)


def copied(container: Any, before: Items, after: Items) -> Any:
    if type(container) is dict:
        return dict(after)
    if type(container) is tuple or type(container) is list:
        return type(container)(after.values())
    if isinstance(container, tuple):
        return container._make(after.values())  # type: ignore[attr-defined]
    duplicate = copy.copy(container)
    assign(duplicate, after)
    return duplicate


def map_leaves(
    function: Callable[[Any], Any], tree: Any, rebuild: Callable[[Any, Items, Items], Any] = replaced
) -> Any:
    """The tree with `function` of each leaf. `rebuild` is given each container, with its old and new children."""
    return function(tree) if is_leaf(tree) else _map(function, tree, rebuild, {})


def _map(
    function: Callable[[Any], Any], tree: Any, rebuild: Callable[[Any, Items, Items], Any], done: dict[int, Any]
) -> Any:
    if id(tree) not in done:
        done[id(tree)] = tree
        before, after = items(tree) or {}, {}
        for key, child in before.items():
            after[key] = function(child) if is_leaf(child) else _map(function, child, rebuild, done)
        done[id(tree)] = rebuild(tree, before, after)
    return done[id(tree)]
