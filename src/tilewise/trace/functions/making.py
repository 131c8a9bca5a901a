"""The arrays that compositions make along the way."""

from typing import Any

import numpy as np

from tilewise.trace import layout, ranges
from tilewise.trace.call import Call
from tilewise.trace.functions.operands import compiled, operand
from tilewise.trace.layout import Order, Shape
from tilewise.trace.lazy import NO_KEYWORDS, Lazy
from tilewise.trace.limits import Limits
from tilewise.trace.spec import DType

INDEX = np.dtype(np.int64)


def arange(call: Call, count: int) -> Any:
    value = call.record("iota", (call.constant(INDEX.type(0)),), (("start", 0), ("step", 1)), (count,), INDEX)
    return call.new(value, (count,), INDEX, (0,))


def positions(call: Call, count: int) -> Any:
    """`arange`, for code that is not itself within an operation of the call."""
    return call.dispatch(np.arange, (), NO_KEYWORDS, lambda: arange(call, count))


def positions_along(call: Call, shape: Shape, axis: int) -> Any:
    """`arange(shape[axis])`, on that axis of as many as `shape` has."""
    return arange(call, shape[axis]).reshape([extent if other == axis else 1 for other, extent in enumerate(shape)])


def filled(call: Call, shape: Shape, value: Any, dtype: DType, order: Order | None = None) -> Any:
    order = layout.c_order(len(shape)) if order is None else order
    spread = call.record("broadcast", (call.constant(compiled(dtype).type(value)),), (), shape, dtype)
    return call.new_copy(spread, shape, dtype, order)


def arranged(x: Any, order: Order | None = None) -> Any:
    """A copy whose axes lie in memory in `order`. The default is C's."""
    call, order = x._call, layout.c_order(x.ndim) if order is None else order
    return call.new_copy(call.read(x), x.shape, x.dtype, order)


def c_or_fortran(x: Lazy) -> Order:
    """Fortran's order for an array that has only that, and otherwise C's."""
    return layout.c_order(x.ndim)[:: -1 if x.flags.fnc else 1]


def held(call: Call, fresh: Any) -> Any:
    """A lazy array for one that nothing else refers to."""
    call.evaluator.scratch.add(fresh)
    return call.adopt(fresh, pinned=False)


def known(value: Any) -> Any:
    """The contents of an array that is in memory, for a shape that depends on them. Anything else is unchanged."""
    if isinstance(value, Lazy) and isinstance(value._storage.memory, np.ndarray):
        return value._call.view_of(value)
    return value


def along(x: Any, axis: int, item: Any) -> Any:
    """`x[:, ..., :, item]`, with `item` at `axis`."""
    return x[(*[slice(None)] * axis, item, ...)]


NOTHING: Any = np._NoValue
"""NumPy's mark for an argument that was not given, which other libraries pass on."""


def flag(value: Any) -> bool:
    return value is not NOTHING and bool(value)


def mask(call: Call, where: Any) -> Any:
    """The argument `where=`, as a lazy array."""
    if not isinstance(where, Lazy | np.ndarray):
        return held(call, np.array(where, bool))
    np.empty(0, where.dtype).astype(bool, casting="safe")
    return operand(call, where)


def from_parts(real: Lazy, imag: Lazy) -> Any:
    """Unlike `real + 1j * imag`, this keeps an infinity in one part out of the other."""
    call, dtype = real._call, np.result_type(real.dtype, 1j)
    value = call.record("complex", (call.read(real), call.read(imag)), (), real.shape, dtype)
    return call.new(value, real.shape, dtype, layout.order_of(real), scalar=True)


def scalar_if_0d(x: Any) -> Any:
    return x if x.ndim else x[()]


def provided(result: Any, holds: Any, error: str, message: str) -> Any:
    """`result`, whose evaluation raises the built-in `error` unless `holds` is true everywhere."""
    ones: Any = ranges.checked(holds.all().astype(np.int8), Limits(1, 1, error, message))[0]
    return scalar_if_0d(np.where(ones, result, result.dtype.type(0)))
