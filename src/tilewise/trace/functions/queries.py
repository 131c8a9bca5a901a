"""Questions about an array that its shape and dtype answer."""

from typing import Any

import numpy as np

from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import Handler, implements


@implements(np.shape)
def shape(a: Lazy) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def ndim(a: Lazy) -> int:
    return a.ndim


@implements(np.size)
def size(a: Lazy, axis: Any = None) -> int:
    return a.size if axis is None else int(np.size(np.broadcast_to(False, a.shape), axis))


def _by_shape(function: Handler) -> Handler:
    return lambda arr, *arguments, **keywords: function(np.broadcast_to(False, arr.shape), *arguments, **keywords)


def _by_dtype(function: Handler) -> Handler:
    def handler(*arguments: Any, **keywords: Any) -> Any:
        return function(*(np.empty(0, x.dtype) if isinstance(x, Lazy) else x for x in arguments), **keywords)

    return handler


for _function in (np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj):
    implements(_function)(_by_dtype(_function))
for _of_shape in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    implements(_of_shape)(_by_shape(_of_shape))
