"""Record an operation without running its handler, if one with the same signature has been seen before.

Most of a handler's time goes to checks, promotion and layout, which depend only on its operands' shapes, strides and
dtypes and on its other arguments. So a handler in `registry.BY_SIGNATURE` is rehearsed once, on a tape of its own with
arrays that have no contents, and what it recorded there is copied from then on. Whatever is unusual in the rehearsal,
such as an error, a view or a write, is left to the handler itself every time.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewise.graph.scalar import OPS
from tilewise.options import Options
from tilewise.trace import errstate, layout
from tilewise.trace.layout import Order, Strides
from tilewise.trace.lazy import Lazy, LazyArray, LazyScalar
from tilewise.trace.primitives import COMPILED_DTYPES, VIEWS
from tilewise.trace.recorder import Entry
from tilewise.trace.registry import Handler
from tilewise.trace.storage import Storage

if TYPE_CHECKING:
    from tilewise.trace.call import Call

_MAX_TEMPLATES = 4096
_MOST_SIGNATURES = 1024
"""In one call. More come from a loop whose shapes keep changing, where a rehearsal would only double the work.

What counts is not whether they are known, since a function has to give the same tape in every call.
"""

_ARRAYS = frozenset({LazyArray, LazyScalar, np.ndarray})
_WORDS = frozenset({type(None), bool, str, type})
_LARGEST_NUMBER = 64
"""Enough for any axis. A larger integer, or a float, is data, and may never be met again."""

_SELF_CONTAINED = frozenset(
    {*OPS, *VIEWS, "constant", "cast", "copy", "einsum", "sum", "prod", "max", "min", "argmax", "argmin"}
)
"""The primitives of which a call has to know nothing but their entries."""

_REHEARSAL = Options(memory=0, threads=1, min_work=0, strict=True)


class _Template(NamedTuple):
    """Values are numbered through the arrays among the arguments, and then the entries. The last is the result."""

    entries: tuple[Entry, ...]
    cls: type[Lazy]
    order: Order
    strides: Strides


_templates: dict[Hashable, _Template | None] = {}


def record(call: Call, handler: Handler, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Lazy | None:
    """The result of the operation, or None if the handler has to run."""
    if call.closed or len(call.signatures) >= _MOST_SIGNATURES or not errstate.is_quiet():
        return None
    signature: list[Any] = [handler, *keywords]
    arrays: list[Any] = []
    for value in (*arguments, *keywords.values()):
        cls = type(value)
        if (cls is LazyArray or cls is LazyScalar) and value._call is call:
            arrays.append(value)
            signature += cls, value._shape, value._strides, value.dtype
        elif cls is np.ndarray:
            arrays.append(value)
            signature += cls, value.shape, value.strides, value.dtype
        elif cls in _WORDS or _is_axis(value) or (cls is tuple and all(map(_is_axis, value))):
            signature += cls, value
        else:
            return None
    call.signatures.add(hash(key := tuple(signature)))
    try:
        template = _templates[key]
    except KeyError:
        if len(_templates) >= _MAX_TEMPLATES:
            _templates.clear()
        template = _templates[key] = _rehearse(call.blank(_REHEARSAL), handler, arguments, keywords)
    if template is None:
        return None

    values = [call.read(call.adopt(x, volatile=True) if type(x) is np.ndarray else x) for x in arrays]
    for name, operands, attributes, shape, dtype, _ in template.entries:
        values.append(call.record(name, tuple(map(values.__getitem__, operands)), attributes, shape, dtype))
    return template.cls(call, Storage(values[-1], shape, dtype, template.order), (), shape, template.strides)


def _is_axis(value: Any) -> bool:
    return type(value) is int and abs(value) <= _LARGEST_NUMBER


def _rehearse(
    call: Call, handler: Handler, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> _Template | None:
    arrays = [value for value in (*arguments, *keywords.values()) if type(value) in _ARRAYS]
    if not all(x.size and x.dtype in COMPILED_DTYPES for x in arrays):  # An empty one may be owed a warning.
        return None
    if all(type(x) is np.ndarray for x in arrays):
        return None

    def without_contents(value: Any) -> Any:
        if type(value) not in _ARRAYS:
            return value
        cls = LazyScalar if type(value) is LazyScalar else LazyArray
        storage = Storage(call.fresh_id(), value.shape, value.dtype, layout.order_of(value))
        return cls(call, storage, (), value.shape, value.strides)

    positional, named = (*map(without_contents, arguments),), {k: without_contents(v) for k, v in keywords.items()}
    try:
        result = call.run_handler(handler, positional, named)
    except Exception:  # The handler will say so again, about the true operands.
        return None
    entries, count = tuple(call.tape.values()), len(arrays)
    is_fresh = type(result) in (LazyArray, LazyScalar) and not result._access and not result._storage.has_readers
    if not (entries and is_fresh and result._storage.version == max(call.tape) == count + len(entries) - 1):
        return None
    if any(name not in _SELF_CONTAINED for name, *_ in entries):
        return None
    return _Template(entries, type(result), result._storage.order, result.strides)
