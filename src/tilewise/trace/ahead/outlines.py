"""Python's arguments and results as JSON's data, for a manifest. Their arrays are numbered tensors.

A reader may lack the user's classes, and must not import what a file names. So a container is known by its kind and
its keys, and a class of the user's comes back as a plain one with the same fields.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewise.errors import ExportError
from tilewise.trace import trees

Outline = dict[str, Any]

_READERS: dict[str, Callable[[str], Any]] = {
    "NoneType": lambda text: None,
    "bool": "True".__eq__,
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
}
"""The constants that can be made again from their text."""


def of(tree: Any, leaf: Callable[[trees.Path, Any], Outline], path: trees.Path, above: tuple[int, ...] = ()) -> Outline:
    if (children := trees.items(tree)) is None:
        return leaf(path, tree)
    if id(tree) in above:
        raise ExportError(f"`{trees.spell(path)}` holds itself, so it cannot be exported.")
    items = [
        [constant(name), of(child, leaf, (*path, (type(tree), key)), (*above, id(tree)))]
        for name, (key, child) in zip(_items(tree), children.items(), strict=True)
    ]
    return {"container": _kind(tree), "class": type(tree).__name__, "items": items}


def constant(value: Any) -> Outline:
    """Equal for values that are the same, in any process and with any release.

    >>> constant(0.5), constant(np.sum)
    ({'type': 'float', 'text': '0.5'}, {'type': 'callable', 'text': 'sum'})
    """
    cls = type(value)
    if cls.__name__ in _READERS and cls.__module__ == "builtins":
        return {"type": cls.__name__, "text": str(value)}
    if isinstance(value, np.generic | np.dtype):
        text = value.str if isinstance(value, np.dtype) else f"{value.dtype}({value.item()!r})"
        return {"type": "numpy", "text": text}
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return {"type": "callable", "text": name}
    return {"type": "object", "text": re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))}


def unreadable(outline: Outline) -> Iterator[str]:
    """The texts of the constants that `rebuild` could not make."""
    if "container" in outline:
        yield from (text for item in outline["items"] for part in item for text in unreadable(part))
    elif "tensor" not in outline and outline["type"] not in _READERS:
        yield outline["text"]


def rebuild(outline: Outline, tensor: Callable[[Outline], Any]) -> Any:
    if "tensor" in outline:
        return tensor(outline)
    if "container" not in outline:
        return _READERS[outline["type"]](outline["text"])
    items = {rebuild(key, tensor): rebuild(child, tensor) for key, child in outline["items"]}
    match outline["container"]:
        case "tuple":
            return tuple(items.values())
        case "list":
            return list(items.values())
        case "dict":
            return items
        case "namedtuple":
            return _named_tuple(tuple(items))(*items.values())
    return SimpleNamespace(**items)


def match(outline: Outline, value: Any, spelt: str) -> Iterator[tuple[int, Any]]:
    """Each tensor's position with what stands in its place. The error for a difference ends a sentence."""
    if "tensor" in outline:
        yield outline["tensor"], value
    elif "container" not in outline:
        if (given := constant(value)) != outline:
            raise ValueError(f"`{spelt}` as {outline['text']}, and was given {given['text'][:200]}.")
    else:
        children = {_hashable(constant(key)): child for key, child in _items(value).items()}
        wanted = {_hashable(key): (key["text"], child) for key, child in outline["items"]}
        if trees.is_leaf(value) or _kind(value) != outline["container"] or children.keys() != wanted.keys():
            keys = ", ".join(text for text, _ in wanted.values()) or "nothing"
            raise TypeError(
                f"`{spelt}` as a {outline['class']} of {keys}, and was given another {type(value).__name__}."
            )
        for key, (text, child) in wanted.items():
            is_attribute = outline["container"] in ("object", "namedtuple")
            step = f".{text}" if is_attribute else f"[{text!r}]" if key[0] == "str" else f"[{text}]"
            yield from match(child, children[key], spelt + step)


def _kind(container: Any) -> str:
    if isinstance(container, tuple):
        return "tuple" if type(container) is tuple else "namedtuple"
    return "list" if isinstance(container, list) else "dict" if isinstance(container, dict) else "object"


def _items(value: Any) -> trees.Items:
    children = trees.items(value) or {}
    return dict(zip(value._fields, value, strict=True)) if children and _kind(value) == "namedtuple" else children


def _hashable(outline: Outline) -> tuple[str, str]:
    return outline["type"], outline["text"]


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)
