"""The packages in which a traced call reaches NumPy's functions: the jitted function's own, and `modules=`."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any

from tilewise.trace import formats
from tilewise.trace.call import Call
from tilewise.trace.namespaces import package_of
from tilewise.trace.reach import formulas, held, patches
from tilewise.trace.reach.stand_ins import Scope

_NEVER = frozenset({"", "builtins", "functools", "numpy", "tilewise"})
"""The front end and NumPy are built on the real functions."""

_SIGNS_OF_A_TYPE_CHECK = ("LazyArray", "buffer API", "No matching signature", "incompatible function arguments")
"""What CPython, Cython and pybind11 say."""
_ADVICE = (
    "tilewise: a compiled routine may have been given a lazy array. "
    "`x.__array__()` gives a real one, and so does `np.asarray(x)` in a package that is not in `modules=`."
)


class Running:
    """Run the body of `function` within this. A nested function adds its packages to those of its caller."""

    def __init__(self, call: Call, function: Callable[..., Any], modules: Iterable[str]) -> None:
        self._call, self._outer = call, call.scope
        self._layers = _layers(function)
        self._packages = {*modules}
        for layer in self._layers:
            self._packages.add(package_of(getattr(layer, "__module__", None)))
        self._packages -= _NEVER
        self._patches: list[patches.Patch] = []
        self._libraries: list[str] = []

    def __enter__(self) -> None:
        packages, outer = frozenset(self._packages), self._outer
        own, cells = [], list[CellType]()
        for layer in self._layers:
            # A script's or a doctest's globals belong to no module that can be found by name.
            namespace = getattr(layer, "__globals__", None)
            if namespace is not None and ((name := namespace.get("__name__")) is None or package_of(name) in packages):
                own.append(namespace)
            cells += getattr(layer, "__closure__", None) or ()
        try:
            if packages or own:
                scope = Scope(packages, own, cells, sys._getframe(1))
                if outer is not None:
                    scope = Scope(packages | outer.packages, own + outer.namespaces, cells + outer.cells, outer.root)
                patches.apply(packages | formulas.holders(scope.packages), own, cells, self._patches)
                self._call.scope = scope
            if libraries := formats.imported():
                held.count_users(libraries, 1)
                self._libraries = libraries
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._libraries:
                held.count_users(self._libraries, -1)
        finally:
            if self._patches:
                self._call.scope = self._outer
                patches.undo(self._patches)
        is_outermost = self._patches and self._outer is None
        if is_outermost and isinstance(error, TypeError) and any(sign in str(error) for sign in _SIGNS_OF_A_TYPE_CHECK):
            error.add_note(_ADVICE)


def _layers(function: Any) -> list[Any]:
    """The function, and those that it wraps."""
    layers: list[Any] = []
    while function is not None and id(function) not in map(id, layers):
        layers.append(function)
        function = function.func if type(function) is functools.partial else getattr(function, "__wrapped__", None)
    return layers
