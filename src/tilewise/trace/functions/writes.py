"""Writes that stay lazy: those that replace the whole of a storage that only the trace can see.

Such a write makes the storage's next version, and its views read that from then on. Any other is a break.
"""

import operator
from typing import Any

import numpy as np

from tilewise.trace import breaks, layout
from tilewise.trace.functions import views
from tilewise.trace.functions.operands import WEAK, arrays, compiled, read_as
from tilewise.trace.lazy import NO_KEYWORDS, Lazy, LazyArray
from tilewise.trace.primitives import PARTS
from tilewise.trace.registry import UnsupportedError, implements

_PARTIAL_VIEWS = ("broadcast", "diagonal", *PARTS)


def check_overwritable(target: Any, what: str = "output array") -> None:
    """Raise unless a write to all of `target` can stay lazy."""
    if type(target) is not LazyArray or target._call.closed:
        raise UnsupportedError("where it writes to an array that is not traced")
    if not target._writeable:
        raise ValueError(f"{what} is read-only")
    storage = target._storage
    compiled(storage.dtype)
    if storage.pinned:
        raise UnsupportedError("where it writes to an argument, or to other memory that NumPy can reach")
    if target.nbytes != storage.nbytes or any(name in _PARTIAL_VIEWS for name, _, _ in target._access):
        raise UnsupportedError("where it writes to part of an array")


def overwrite(target: Lazy, value: Lazy) -> None:
    """Make `value` the contents of a target that has been checked."""
    call, storage = target._call, target._storage
    dtype = storage.dtype
    contents = read_as(call, value, dtype)
    if value.shape != target.shape:
        contents = call.record("broadcast", (contents,), (), target.shape, dtype)
    # Undo the access map. Every step keeps all the elements, so it only rearranges them.
    shapes = [storage.shape, *(shape for _, _, shape in target._access)]
    for (name, attributes, _), shape in reversed(list(zip(target._access, shapes, strict=False))):
        if name == "transpose":
            inverse = tuple(np.argsort(dict(attributes)["axes"]).tolist())
            contents = call.record(name, (contents,), (("axes", inverse),), shape, dtype)
        else:
            contents = call.record("reshape", (contents,), (), shape, dtype)
        if name == "slice":
            items = [item for item in dict(attributes)["key"] if item is not None]
            key = tuple(item if isinstance(item, range) else range(1) for item in items)
            contents = call.record(name, (contents,), (("key", key),), shape, dtype)
    storage.version = call.record("copy", (contents,), (("order", storage.order),), storage.shape, dtype)
    storage.memory = None


def deliver(result: Lazy, out: Any) -> Any:
    """The result of a reduction or contraction, through its `out=`. At worst only the last write is a break."""
    if out is None:
        return result
    if not isinstance(out, np.ndarray) or out.dtype != result.dtype or out.shape != result.shape:
        raise UnsupportedError("with an `out=` of another dtype or shape")
    try:
        check_overwritable(out)
    except UnsupportedError as declined:
        why = f"`out=` is not compiled {declined}"
        breaks.run_in_numpy(result._call, operator.setitem, (out, ..., result), NO_KEYWORDS, why)
    else:
        overwrite(out, result)  # type: ignore[arg-type]
    return out


def converted(target: Lazy, value: Any) -> Lazy:
    """What an assignment to `target` makes of `value`. NumPy converts scalars and lists itself, with its errors."""
    if not isinstance(value, Lazy | np.ndarray):
        concrete = np.empty(np.shape(value), target.dtype)
        concrete[...] = value
        value = concrete if concrete.ndim else concrete[()]
    source = arrays(target, value)[1]
    while source.ndim > target.ndim and source.shape[0] == 1:
        source = source[0]
    if not layout.broadcasts_to(source.shape, target.shape):
        shapes = f"{layout.spell(source.shape)} into shape {layout.spell(target.shape)}"
        raise ValueError(f"could not broadcast input array from shape {shapes}")
    return source


@implements(operator.setitem)
def setitem(x: Lazy, key: Any, value: Any) -> None:
    if isinstance(key, np.ndarray) and key.dtype == bool and key.shape == x.shape and np.ndim(value) == 0:
        check_overwritable(x, "assignment destination")
        overwrite(x, np.where(key, converted(x, value).astype(x.dtype), x))  # type: ignore[arg-type]
        return
    target, element = views.select(x, key)
    # Python ends `x[key] += y` by assigning the updated view to itself.
    if type(value) is LazyArray and (value._storage, value._access) == (x._storage, target._access) and x._writeable:
        return
    check_overwritable(target, "assignment destination")
    if element and np.ndim(value):
        raise UnsupportedError("where it puts a sequence in one element")
    overwrite(target, converted(target, value))


@implements("fill")
def fill(x: Lazy, value: Any, /) -> None:
    if np.ndim(value):
        raise UnsupportedError("with a sequence")
    setitem(x, ..., value)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind") -> None:
    check_overwritable(dst, "assignment destination")
    if type(src) not in WEAK:
        src = arrays(dst, src)[1]
    np.copyto(np.empty(0, dst.dtype), src if type(src) in WEAK else np.empty(0, src.dtype), casting)
    overwrite(dst, converted(dst, src))


@implements("setflags")
def setflags(x: Lazy, /, write: Any = None) -> None:
    if write is not None and bool(write) != x._writeable:
        if x._origin is not None and x._call.computes:
            x._origin.setflags(write=write)
        elif write and (x._storage.pinned or x.nbytes != x._storage.nbytes):
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        x._writeable = bool(write)
