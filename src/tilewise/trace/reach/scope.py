"""The packages in which a traced call reaches NumPy's functions: the jitted function's own, and `modules=`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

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


@contextlib.contextmanager
def running(call: Call, function: Callable[..., Any], modules: Iterable[str]) -> Iterator[None]:
    """Run the body of `function` within this. A nested function adds its packages to those of its caller."""
    outer: Scope | None = call.scope
    layers = _layers(function)
    packages = frozenset({*modules, *(package_of(getattr(layer, "__module__", None)) for layer in layers)} - _NEVER)
    # A script's or a doctest's globals belong to no module that can be found by name.
    own = [
        namespace
        for layer in layers
        if (namespace := getattr(layer, "__globals__", None)) is not None
        and (namespace.get("__name__") is None or package_of(namespace["__name__"]) in packages)
    ]
    cells = [cell for layer in layers for cell in getattr(layer, "__closure__", None) or ()]
    scope = Scope(packages, own, cells, sys._getframe(2))
    if outer is not None:
        scope = Scope(packages | outer.packages, own + outer.namespaces, cells + outer.cells, outer.root)
    if not (packages or own):
        with held.watched():
            yield
        return
    with patches.applied(packages | formulas.holders(scope.packages), own, cells), held.watched():
        call.scope = scope
        try:
            yield
        except TypeError as error:
            if outer is None and any(sign in str(error) for sign in _SIGNS_OF_A_TYPE_CHECK):
                error.add_note(_ADVICE)
            raise
        finally:
            call.scope = outer


def _layers(function: Any) -> list[Any]:
    """The function, and those that it wraps."""
    layers: list[Any] = []
    while function is not None and not any(function is layer for layer in layers):
        layers.append(function)
        function = function.func if type(function) is functools.partial else getattr(function, "__wrapped__", None)
    return layers
