"""What a package in a call's scope gets in place of a function, and the choice between tracing a call of it or not.

Outside that scope, in another thread, or after the call, a stand-in is its function.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import CellType, FrameType
from typing import Any, NamedTuple

import numpy as np

from tilewise.trace import breaks, constants, datasets, kinds, trees
from tilewise.trace.call import Call
from tilewise.trace.lazy import Lazy
from tilewise.trace.namespaces import package_of
from tilewise.trace.primitives import COMPILED_DTYPES
from tilewise.trace.reach import creation, natives
from tilewise.trace.recorder import current_tracer
from tilewise.trace.registry import HANDLERS

Function = Callable[..., Any]
Route = Callable[[Call, FrameType, Function, tuple[Any, ...], Mapping[str, Any]], Any]
"""Gives the result of a call that a frame in scope makes, or `NotImplemented` to have the function itself called."""

_MOST_ITEMS = 1024
"""A longer list is data, and is not searched for arrays."""


class Scope(NamedTuple):
    packages: frozenset[str]
    namespaces: list[dict[str, Any]]
    """The globals of the jitted functions."""
    cells: list[CellType]
    """Their closures."""
    root: FrameType
    """The frame that called the outermost body."""

    def covers(self, frame: FrameType) -> bool:
        namespace = frame.f_globals
        return id(namespace) in map(id, self.namespaces) or package_of(namespace.get("__name__")) in self.packages

    def outsider(self, frame: FrameType) -> str:
        """The package of a frame that `modules=` could add, or "" if there is none."""
        return "" if self.covers(frame) else package_of(frame.f_globals.get("__name__"))

    def callers(self, frame: FrameType | None) -> list[FrameType]:
        """A frame and those above it, within the call."""
        frames = []
        while frame is not None and frame is not self.root:
            frames.append(frame)
            frame = frame.f_back
        return frames


def current_scope() -> Scope | None:
    return getattr(current_tracer(), "scope", None)


class StandIn:
    """Compares, hashes, prints and pickles as its function does."""

    __slots__ = ("__wrapped__", "route")

    def __init__(self, function: Function, route: Route) -> None:
        self.__wrapped__, self.route = function, route

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        call: Any = current_tracer()
        scope, frame = getattr(call, "scope", None), sys._getframe().f_back
        if scope is not None and frame is not None and scope.covers(frame):
            if call.may_meet_datasets and datasets.are_among(arguments, keywords):
                routed = functools.partial(self._routed, call, frame)
                return datasets.apply(call, self.__wrapped__, arguments, keywords, routed)
            return self._routed(call, frame, arguments, keywords)
        return self.__wrapped__(*arguments, **keywords)

    def _routed(self, call: Call, frame: FrameType, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        result = self.route(call, frame, self.__wrapped__, arguments, keywords)
        return self.__wrapped__(*arguments, **keywords) if result is NotImplemented else result

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        return StandIn(value, _lifted) if (self.__wrapped__, name) in HANDLERS else value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is StandIn else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter((self.__wrapped__,)),)


STAND_INS: dict[int, StandIn] = {}
"""By the `id` of the function."""

CASTS: dict[int, StandIn] = {}
"""For NumPy's scalar types, as in `np.float32(x)`. A type has many other uses, so these are only for calling."""


def register_numpy() -> None:
    """Give a stand-in to each of NumPy's functions that can stay lazy."""
    functions = [key for key in HANDLERS if callable(key) and not isinstance(key, type) and is_numpys(key)]
    routes: dict[Any, Route] = dict.fromkeys(functions, _lifted)
    routes |= dict.fromkeys(creation.CREATORS, _created) | dict.fromkeys(creation.CONVERTERS, _converted)
    for function, route in routes.items():
        STAND_INS.setdefault(id(function), StandIn(function, route))
    CASTS.update({id(dtype.type): StandIn(dtype.type, _cast) for dtype in COMPILED_DTYPES})


def is_numpys(function: Function) -> bool:
    if isinstance(function, np.ufunc):
        return getattr(np, function.__name__, None) is function
    return package_of(getattr(function, "__module__", None)) == "numpy"


def is_importing(call: Call, frame: FrameType) -> bool:
    """What a module makes while it is imported lasts as long as the process, so it must be real."""
    return any(caller.f_code.co_name == "<module>" for caller in call.scope.callers(frame))


def _feeds_routine(call: Call, frame: FrameType) -> bool:
    """Whether an array that is made here may go to compiled code that accepts only a real one."""
    package = package_of(frame.f_globals.get("__name__"))
    return any(
        natives.may_call_routine(caller, call.scope.cells, STAND_INS)
        for caller in call.scope.callers(frame)
        if package_of(caller.f_globals.get("__name__")) == package
    )


def _created(
    call: Call, frame: FrameType, function: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    if is_importing(call, frame):
        return NotImplemented
    return creation.create(call, function, arguments, keywords, functools.partial(_feeds_routine, call, frame))


def _converted(
    call: Call, frame: FrameType, function: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    if not arguments or is_importing(call, frame):
        return NotImplemented
    return creation.convert(call, function, arguments, keywords, functools.partial(_feeds_routine, call, frame))


def _cast(
    call: Call, frame: FrameType, function: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    if len(arguments) != 1 or keywords or not call.owns(arguments[0]):
        return NotImplemented
    array = _converted(call, frame, np.asarray, (*arguments, function), keywords)
    return array if array is NotImplemented or array.ndim else array[()]


def _lifted(
    call: Call, frame: FrameType, function: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    """Make one operand lazy, if none is. NumPy then hands the call over."""
    first, bound = None, 1
    for value in (*arguments, *keywords.values()):
        for item in value[:_MOST_ITEMS] if type(value) is tuple or type(value) is list else (value,):
            cls = type(item)
            if cls is int:
                bound *= max(abs(item), 1)
            elif issubclass(cls, Lazy) or kinds.has_own_semantics(item):
                return NotImplemented
            elif issubclass(cls, np.ndarray):
                first, bound = item if first is None else first, bound * item.size
    if first is None or constants.stays_plain(call, bound) or is_importing(call, frame) or _feeds_routine(call, frame):
        return NotImplemented
    has_out = isinstance(function, np.ufunc) and len(arguments) > function.nin
    if has_out or any(target is not None for target in breaks.written(function, arguments, keywords)):
        return NotImplemented
    lazy = constants.borrow(call, first)
    arguments, keywords = trees.map_leaves(lambda leaf: lazy if leaf is first else leaf, (arguments, keywords))
    result = function(*arguments, **keywords)
    return first if result is lazy else result
