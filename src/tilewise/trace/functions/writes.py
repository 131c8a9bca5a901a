"""Writes to views. Each makes its storage's next version, which all the views read from then on.

The storage also keeps a list of them, by which `writeback` later puts only what was written into memory.
"""

import math
import operator
from typing import Any

import numpy as np

from tilewise.trace import elements, feeds, kinds, layout, selection
from tilewise.trace.call import Call
from tilewise.trace.functions import views
from tilewise.trace.functions.operands import WEAK, arrays, call_of, compiled, read_as
from tilewise.trace.layout import Shape
from tilewise.trace.lazy import Lazy, LazyArray, LazyScalar
from tilewise.trace.primitives import PARTS, VIEWS, view_dtype
from tilewise.trace.registry import HANDLERS, UnsupportedError, implements
from tilewise.trace.spec import DType
from tilewise.trace.storage import Access, Write

_INVERTIBLE = frozenset({"slice", "transpose", "reshape", "diagonal", "field", *PARTS})

ADVANCED = "advanced assignment"
"""The key of the handler for an assignment through arrays, which declines any other with `NotImplemented`."""


def check_overwritable(target: Any, what: str = "output array") -> None:
    """Raise unless a write to all of `target` can stay lazy. It may be an array that is not traced."""
    if type(target) is not LazyArray:
        if isinstance(target, Lazy) or not kinds.is_plain(target):
            raise UnsupportedError(f"where it writes to {kinds.name_of(target)}")
        compiled(target.dtype)
        return
    if target._call.closed:
        raise UnsupportedError("where it writes to an array of an earlier call")
    if not target._writeable:
        raise ValueError(f"{what} is read-only")
    compiled(target.dtype)
    memory = target._storage.memory
    if any(step[0] not in _INVERTIBLE for step in target._access) or (
        target._storage.pinned and memory is not None and feeds.overlaps_itself(memory)
    ):
        raise UnsupportedError("where it writes to an array whose elements overlap")


def lazy_target(call: Call, target: Any, what: str = "output array") -> Lazy:
    """The checked target of a write, as a lazy array."""
    check_overwritable(target, what)
    if type(target) is not LazyArray:
        target = call.adopt(target, volatile=True)
        check_overwritable(target, what)
    elif target._call is not call:
        raise UnsupportedError("where it writes to an array of another call")
    return target  # type: ignore[no-any-return]


def overwrite(target: Any, value: Lazy, scattered: Write | None = None, share: float = 1) -> None:
    """Make `value` the contents of a target that has been checked.

    If only a `share` of it changes, `scattered` may say how, in the fields `value`, `positions` and `ufunc`.
    """
    call = value._call
    target = lazy_target(call, target)
    storage, access, shape, dtype = target._storage, target._access, target._shape, target.dtype
    contents = read_as(call, value, dtype)
    if 0 in shape:
        return
    size = math.prod(shape)
    if call.selections:
        call.selections.detach()
    if value._shape != shape:
        contents = call.record("broadcast", (contents,), (), shape, dtype)
    # As a value of its own, it is no view of memory that another write may change first.
    order = layout.order_of(target) if access else storage.order
    contents = call.record("copy", (contents,), (("order", order),), shape, dtype)
    version = _replaced(call, storage.version, storage.shape, storage.dtype, access, contents)
    if access and call.tape[version][0] in VIEWS:
        version = call.record("copy", (version,), (("order", storage.order),), storage.shape, storage.dtype)
    if scattered is not None:
        write = scattered._replace(access=access, version=version)
    elif size * dtype.itemsize == storage.nbytes and storage.dtype.names is None:
        write = Write((), version, version)
    else:
        write = Write(access, contents, version)
    storage.has_readers = True
    call.evaluator.note_write(storage, write, share * size / math.prod(storage.shape))


def _replaced(call: Call, old: int, shape: Shape, dtype: DType, access: Access, new: int) -> int:
    """`old`, with `new` for the elements of its view `access`."""
    if not access:
        return new
    (name, attributes, inner), rest = access[0], access[1:]
    if rest:
        inner_dtype = view_dtype(dtype, name, attributes)
        new = _replaced(call, call.record(name, (old,), attributes, inner, inner_dtype), inner, inner_dtype, rest, new)
    if name == "transpose":
        axes = attributes[0][1]
        return call.record(name, (new,), (("axes", tuple(map(axes.index, range(len(axes))))),), shape, dtype)
    if name == "reshape":
        return call.record(name, (new,), (), shape, dtype)
    if name in PARTS:
        return call.record("update_part", (old, new), (("part", name),), shape, dtype)
    if name != "slice":
        return call.record(f"update_{name}", (old, new), attributes, shape, dtype)
    box = tuple(
        [item if type(item) is range else range(item, item + 1) for item in attributes[0][1] if item is not None]
    )
    extents = tuple(map(len, box))
    if extents != inner:
        new = call.record("reshape", (new,), (), extents, dtype)
    if extents == shape:  # It can only reverse axes, which is its own inverse.
        return call.record(name, (new,), (("key", box),), shape, dtype)
    return call.record("update", (old, new), (("box", box),), shape, dtype)


def deliver(result: Lazy, out: Any) -> Any:
    """The result of a reduction or contraction, through its `out=`."""
    if out is None:
        return result
    if not isinstance(out, np.ndarray) or out.dtype != result.dtype or out.shape != result.shape:
        raise UnsupportedError("with an `out=` of another dtype or shape")
    overwrite(out, result)
    return out


def converted(target: Lazy, value: Any, shape: Shape | None = None) -> Lazy:
    """What an assignment to `target` makes of `value`. NumPy converts scalars and lists itself, with its errors.

    `shape` is that of the elements that are assigned, if they are picked by arrays.
    """
    call = target._call
    if isinstance(value, Lazy) and value._call is call and shape is None and value._shape in (target._shape, ()):
        return value
    if (type(value) is float or type(value) is int) and (dtype := target.dtype).kind == "f" and dtype.isnative:
        return call.new_scalar(dtype.type(value))
    if not isinstance(value, Lazy | np.ndarray):
        if isinstance(value, list | tuple) and any(isinstance(each, Lazy) for each in value):
            value = np.stack(value)
        else:
            concrete = np.empty(np.shape(value), target.dtype)
            concrete[...] = value
            value = concrete if concrete.ndim else concrete[()]
    source, wanted = arrays(target, value)[1], target.shape if shape is None else shape
    while source.ndim > len(wanted) and source.shape[0] == 1:
        source = source[0]
    if not layout.broadcasts_to(source.shape, wanted):
        given, needed = layout.spell(source.shape), layout.spell(wanted)
        if shape is None:
            raise ValueError(f"could not broadcast input array from shape {given} into shape {needed}")
        raise ValueError(
            f"shape mismatch: value array of shape {given} could not be broadcast to indexing result of shape {needed}"
        )
    return source


def overwrite_where(target: Lazy, mask: Any, value: Lazy) -> None:
    call = target._call
    value = call.new(read_as(call, value, target.dtype), value.shape, target.dtype, layout.order_of(value))
    overwrite(target, np.where(mask, value, target))  # type: ignore[arg-type]


@implements(operator.setitem)
def setitem(x: Lazy, key: Any, value: Any) -> None:
    if not x._writeable:
        raise ValueError("assignment destination is read-only")
    basic = type(value) is not selection.Selection and (type(key) is int or elements.is_view(x, key))
    if not basic and (_through_mask(x, key, value) or HANDLERS[ADVANCED](x, key, value) is not NotImplemented):
        return
    target, element = views.select(x, key)
    # Python ends `x[key] += y` by assigning the updated view to itself.
    if type(value) is LazyArray and value._storage is x._storage and value._access == target._access:
        return
    check_overwritable(target, "assignment destination")
    if element and type(value) not in WEAK and type(value) is not LazyScalar and np.ndim(value):
        raise UnsupportedError("where it puts a sequence in one element")
    overwrite(target, converted(target, value))


def _through_mask(x: Lazy, key: Any, value: Any) -> bool:
    """Assign as a select, if the value does not depend on how many elements the mask has."""
    place = selection.masked(x, key)
    if type(value) is selection.Selection:
        if place is None:
            raise UnsupportedError
        source = x._call.selections.whole(value, place)
    elif place is None:
        return False
    else:
        view, after = place.view, place.axis + place.mask.ndim
        shape = (*view.shape[: place.axis], 1, *view.shape[after:])
        if not layout.broadcasts_to(np.shape(value), shape):
            return False
        source = views.broadcast(converted(view, value, shape), shape)
        source = views.reshape(source, (*view.shape[: place.axis], *[1] * place.mask.ndim, *view.shape[after:]))
    check_overwritable(place.view, "assignment destination")
    overwrite_where(place.view, place.spread(), source)
    return True


@implements("fill")
def fill(x: Lazy, value: Any, /) -> None:
    if np.ndim(value):
        raise UnsupportedError("with a sequence")
    setitem(x, ..., value)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target = lazy_target(call_of((dst, src, where)), dst, "assignment destination")
    if type(src) not in WEAK:
        src = arrays(target, src)[1]
    np.copyto(np.empty(0, dst.dtype), src if type(src) in WEAK else np.empty(0, src.dtype), casting)
    if where is True:
        overwrite(target, converted(target, src))
        return
    mask = arrays(target, where)[1]
    if mask.dtype != bool or not layout.broadcasts_to(mask.shape, target.shape):
        raise UnsupportedError("with such a `where=`")
    overwrite_where(target, mask, converted(target, src))


@implements(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    target = lazy_target(call_of((a, mask, values)), a, "putmask: output array")
    mask = arrays(target, mask)[1]
    if mask.size != target.size:
        raise ValueError("putmask: mask and data must be the same size")
    if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, target.dtype):
        raise UnsupportedError("with values of a wider dtype")
    if np.size(values):
        overwrite_where(target, views.reshape(mask, target.shape), repeated(target, values, target.shape))


def repeated(target: Lazy, values: Any, shape: Shape) -> Lazy:
    """Some values in C order, and again from the first, as often as it takes to fill `shape`."""
    flat, count = views.ravel(converted(target, values, np.shape(values))), math.prod(shape)
    if flat.size == 1:
        return flat[0]  # type: ignore[no-any-return]
    if flat.size < count:
        flat = views.ravel(views.broadcast(flat, (-(-count // flat.size), flat.size)))
    return views.reshape(flat[:count], shape)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = lazy_target(call_of((a, val)), a, "assignment destination")
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1) or (wrap and x.shape[0] > x.shape[1]):
        raise UnsupportedError("for this shape")
    extent = min(x.shape)
    if np.size(val):
        overwrite(views.tie(x[(slice(extent),) * x.ndim], [0] * x.ndim), repeated(x, val, (extent,)))


@implements("setflags")
def setflags(x: Lazy, /, write: Any = None) -> None:
    if write is not None and bool(write) != x._writeable:
        if x._origin is not None and x._call.computes:
            x._origin.setflags(write=write)
        elif write and (x._storage.pinned or x.nbytes != x._storage.nbytes):
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        x._writeable = bool(write)
        memory = x._storage.memory
        if write and x._origin is not None and isinstance(memory, np.ndarray):
            memory.flags.writeable = True
