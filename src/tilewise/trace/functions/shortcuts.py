"""A quicker way to record the commonest operations: `+ - * /` on floats of one dtype.

The tape gets just what the general handler would have put there. A long loop's speed is often that of its tracing.
"""

import operator
from typing import Any

import numpy as np

from tilewise.trace import errstate, layout
from tilewise.trace.functions import elementwise as elementwise  # Its handlers have to be there first.
from tilewise.trace.lazy import LazyArray
from tilewise.trace.registry import HANDLERS, Handler
from tilewise.trace.storage import Storage

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def _shortcut(name: str, general: Handler) -> Handler:
    def handler(left: Any, right: Any) -> Any:
        array, other = (left, right) if type(left) is LazyArray else (right, left)
        if type(array) is not LazyArray or not array._shape:
            return general(left, right)
        call, dtype, kind = array._call, array._storage.dtype, type(other)
        if call.closed or (dtype is not _DOUBLE and dtype is not _SINGLE) or not errstate.is_quiet():
            return general(left, right)
        if kind is LazyArray and other._call is call and other._storage.dtype is dtype:
            shape, order = layout.elementwise((left._shape, left._strides), (right._shape, right._strides))
            operands = call.read(left), call.read(right)
        elif kind is float or kind is int:
            shape, order = layout.elementwise((array._shape, array._strides))
            if array is left:
                operands = call.read(array), call.constant(dtype.type(other))
            else:
                operands = call.constant(dtype.type(other)), call.read(array)
        else:
            return general(left, right)
        storage = Storage(call.record(name, operands, (), shape, dtype), shape, dtype, order)
        return LazyArray(call, storage, (), shape, layout.dense(shape, order, dtype.itemsize))

    return handler


_NAMES = {operator.add: "add", operator.sub: "subtract", operator.mul: "multiply", operator.truediv: "divide"}
HANDLERS.update({function: _shortcut(name, HANDLERS[function]) for function, name in _NAMES.items()})
