"""The table of NumPy's functions that stay lazy.

A handler has its function's signature, or the part of it that it supports. It composes other NumPy functions on lazy
arrays, or records a primitive. It raises NumPy's error for a wrong call, and `UnsupportedError` for a right one that it
cannot trace; then the whole of the user's operation is a break.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

HANDLERS: dict[object, Handler] = {}
"""By function or ufunc, and by `(ufunc, method)` for a ufunc's methods.

Under `np.ufunc` is a function that gives the handler of any other ufunc, such as one of SciPy's.
"""

BY_SIGNATURE: set[Handler] = set()
"""The handlers that read each of their arrays whole, and ask nothing of it but its layout. See `templates`."""


class UnsupportedError(Exception):
    """Why an operation has to be run by NumPy. It never reaches the user."""


def implements(*functions: object) -> Callable[[H], H]:
    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def by_signature(handler: H) -> H:
    BY_SIGNATURE.add(handler)
    return handler
