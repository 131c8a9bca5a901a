"""Reach the datasets that a call is not passed: those that objects hold, and globals.

While a call is traced, the methods by which h5py and Zarr touch an array's elements first ask it. A read that is too
large for the budget, or a write of a lazy array, is then traced. Before anything else, pending work is made safe.
For any other thread the methods do what they always do.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from tilewise.runtime import locks
from tilewise.trace import breaks, constants, datasets, formats
from tilewise.trace.call import Call
from tilewise.trace.lazy import Lazy
from tilewise.trace.recorder import current_tracer

Method = Callable[..., Any]

_SELECTIONS = ("basic", "orthogonal", "mask", "coordinate", "block")
_READERS = {
    "h5py": ("__array__", "read_direct"),
    "zarr": tuple(f"get_{kind}_selection" for kind in _SELECTIONS),
}
_WRITERS = {
    "h5py": ("write_direct", "resize"),
    "zarr": ("resize", "append", *(f"set_{kind}_selection" for kind in _SELECTIONS)),
}

_EAGER_SHARE = 4
"""A read happens at once, and so cannot be overtaken, if so many like it could be spared."""

_lock = locks.table_lock()
_users: dict[str, int] = {}


def count_users(libraries: list[str], change: int) -> None:
    """A call starts or ends. A library is watched for as long as it has users."""
    with _lock:
        for library in libraries:
            before = _users.get(library, 0)
            _users[library] = before + change
            for cls, name, plain, watchful in _methods(library) if not before or not _users[library] else ():
                old, new = (watchful, plain) if before else (plain, watchful)
                if vars(cls)[name] is old:
                    setattr(cls, name, new)


@functools.cache
def _methods(library: str) -> list[tuple[type, str, Method, Method]]:
    module = sys.modules[library]
    cls = getattr(module, formats.LIBRARIES[library][0])
    hooks: list[tuple[type, str, Method]] = [(cls, "__getitem__", _get), (cls, "__setitem__", _set)]
    hooks += [(cls, name, functools.partial(_settle, None)) for name in _READERS[library]]
    hooks += [(cls, name, functools.partial(_settle, f"`{name}`")) for name in _WRITERS[library]]
    # `__exit__` calls `close` under h5py's lock, where only one thread could work.
    hooks += [(module.File, name, _close) for name in ("close", "__exit__")] if library == "h5py" else []
    return [(c, name, vars(c)[name], _watchful(vars(c)[name], hook)) for c, name, hook in hooks if name in vars(c)]


def _watchful(plain: Method, hook: Method) -> Method:
    @functools.wraps(plain)
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        call = current_tracer()
        if not isinstance(call, Call) or call.closed:
            return plain(self, *arguments, **keywords)
        in_scope = call.scope is not None and call.scope.covers(sys._getframe(1))
        return hook(call, self, functools.partial(plain, self, *arguments, **keywords), arguments, in_scope)

    return method


def _get(call: Call, dataset: Any, plain: Method, arguments: tuple[Any, ...], in_scope: bool) -> Any:
    key = constants.with_values(call, arguments[0])
    if in_scope and datasets.is_basic(key) and (stand_in := datasets.lifted(call, dataset)) is not dataset:
        part = stand_in[key]
        if not call.evaluator.can_spare(_EAGER_SHARE * math.prod(part.shape) * part.itemsize):
            return part
        del part
        return constants.counted(call, _settle(None, call, dataset, plain))
    return _settle(None, call, dataset, plain)


def _set(call: Call, dataset: Any, plain: Method, arguments: tuple[Any, ...], in_scope: bool) -> Any:
    key, value = arguments
    is_lazy = (isinstance(value, Lazy) and not constants.holds(value)) or (in_scope and datasets.is_any(value))
    if is_lazy and (stand_in := datasets.lifted(call, dataset)) is not dataset:
        return stand_in.__setitem__(key, value)
    return _settle("assignment", call, dataset, plain)


def _settle(changes: str | None, call: Call, dataset: Any, plain: Method, *unused: object) -> Any:
    call.datasets.settle(call, functools.partial(_is_same, dataset), changes)
    with breaks.untraced():
        return plain()


def _is_same(dataset: Any, other: Any) -> bool:
    if dataset is other or type(dataset) is not type(other) or not getattr(getattr(other, "id", None), "valid", True):
        return dataset is other
    files = formats.as_file(dataset), formats.as_file(other)
    return files[0] is not None and files[1] is not None and files[0].identity == files[1].identity


def _close(call: Call, file: Any, plain: Method, *unused: object) -> Any:
    def is_in_file(dataset: Any) -> bool:
        return bool(
            file.id.valid and hasattr(dataset, "id") and dataset.id.valid and dataset.id.fileno == file.id.fileno
        )

    try:
        call.datasets.settle(call, is_in_file, "closing its file")
    finally:
        plain()
