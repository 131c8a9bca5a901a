"""Bring what the user passed into the forms that handlers work on."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewise.trace import errstate, kinds
from tilewise.trace.call import Call
from tilewise.trace.layout import Shape
from tilewise.trace.lazy import Lazy
from tilewise.trace.primitives import COMPILED_DTYPES
from tilewise.trace.registry import UnsupportedError
from tilewise.trace.spec import DType

Operand = Lazy | np.generic | int | float | complex
"""A Python number is weak: it takes the dtype of the arrays that it meets."""

WEAK = (int, float, complex)

UFUNCS = tuple(dict.fromkeys(x for x in vars(np).values() if isinstance(x, np.ufunc) and x.signature is None))
"""NumPy's elementwise ones."""


def call_of(values: Iterable[Any]) -> Call:
    for value in values:
        if isinstance(value, Lazy) and not value._call.closed:
            return value._call
    raise UnsupportedError("with `out=`, unless an operand is traced")


def operand(call: Call, value: Any) -> Operand:
    if isinstance(value, Lazy):
        if value._call is call:
            return value
    elif type(value) in WEAK:
        return value  # type: ignore[no-any-return]
    elif kinds.has_own_semantics(value):
        raise UnsupportedError(f"for {kinds.name_of(value)}")
    elif isinstance(value, np.ndarray):
        return call.adopt(value, volatile=True)
    converted: Any = np.asarray(value)
    compiled(converted.dtype)
    return call.adopt(converted, volatile=True) if converted.ndim else converted[()]


def arrays(*values: Any) -> list[Lazy]:
    """The values as lazy arrays of one call. Python scalars get their default dtypes, as in `np.asarray`."""
    call = call_of(values)
    result = []
    for value in values:
        value = operand(call, np.asarray(value)[()] if type(value) in WEAK else value)
        if not isinstance(value, Lazy):
            scalar: Any = value
            value = call.new(call.constant(scalar), (), compiled(np.asarray(scalar).dtype), (), scalar=True)
        result.append(value)
    return result


def array(value: Any) -> Lazy:
    return value if isinstance(value, Lazy) and not value._call.closed else arrays(value)[0]


def compiled(dtype: DType) -> DType:
    if dtype not in COMPILED_DTYPES:
        raise UnsupportedError(f"for {dtype}")
    return dtype


def read_as(call: Call, value: Operand, dtype: DType) -> int:
    """The id of an operand, converted to `dtype`."""
    if isinstance(value, Lazy) and value.dtype == dtype:
        return call.read(value)
    if dtype.kind not in "bc" and _is_complex(value):
        raise UnsupportedError("where it discards an imaginary part")  # NumPy has a warning to give.
    if not isinstance(value, Lazy):
        return call.constant(dtype.type(value))
    return call.record("cast", (call.read(value),), (), value._shape, dtype)


def _is_complex(value: Any) -> bool:
    return type(value) is complex if type(value) in WEAK else bool(value.dtype.kind == "c")


def require_quiet_errors() -> None:
    """Compiled code cannot report floating-point errors, so NumPy runs what has been asked to."""
    if not errstate.is_quiet():
        raise UnsupportedError("under an `np.errstate` that raises or calls")


def order_letter(order: Any, default: str) -> str:
    np.empty(0).copy(order)
    return default if order is None else str(order.decode() if isinstance(order, bytes) else order).upper()


def integers(values: Any) -> Shape:
    """A shape or some axes, given as a sequence or as one integer."""
    if np.iterable(values):
        return tuple(map(operator.index, values))
    return (operator.index(values),)
