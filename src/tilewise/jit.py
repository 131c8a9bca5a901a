"""`tw.jit` and `tw.einsum`: the entry points, with their options and their types.

The tracer is imported when the first function is jitted, so that `import tilewise` stays cheap.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

import numpy as np

from tilewise.options import OptionArguments, resolve, validate
from tilewise.runtime import locks

if TYPE_CHECKING:
    from tilewise.interop.torch.jit import TensorFunction
    from tilewise.schedule.report import Report
    from tilewise.trace.ahead.executable import Executable
    from tilewise.trace.routing import Router

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


def _router_for(function: Callable[..., Any]) -> Router:
    locks.require("tilewise.trace.ahead.repeats")  # And with it the rest of the tracer.
    from tilewise.trace.ahead.repeats import Repeater

    return Repeater(function)


def _is_traced_by_dynamo() -> bool:
    """If so, the body becomes part of the graph that Dynamo is making."""
    compiler = getattr(sys.modules["torch"], "compiler", None)
    return compiler is not None and bool(compiler.is_dynamo_compiling())


def _has_tensor(arguments: object) -> bool:
    """Whether a call is for PyTorch's front end, given that somebody has imported PyTorch."""
    from tilewise.trace import trees

    tensor = getattr(sys.modules["torch"], "Tensor", ())
    return any(isinstance(leaf, tensor) for leaf in trees.leaves(arguments))


class Jitted(Generic[P, R]):
    """A function that is traced when it is called, and whose array operations run as compiled code."""

    # Not in `__dict__`, which `functools.wraps` hands on to a wrapper, and from there to any `Jitted` of that.
    __slots__ = ("__dict__", "__weakref__", "_options", "_router", "_tensor_function", "_the_twin")

    __wrapped__: Callable[P, R]
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[P, R], options: Mapping[str, object]) -> None:
        functools.update_wrapper(self, function)
        self._router = _router_for(function)
        self._options = options
        self._tensor_function: TensorFunction | None = None
        self._the_twin: FunctionType | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R
        if "torch" in sys.modules and _is_traced_by_dynamo():
            result = self.__wrapped__(*args, **kwargs)
        elif "torch" in sys.modules and _has_tensor((args, kwargs)):
            result = self._on_tensors(args, kwargs)
        else:
            result = self._router(resolve(self._options), args, kwargs)
        return result

    @property
    def _on_tensors(self) -> TensorFunction:
        if self._tensor_function is None:
            from tilewise.interop.torch.jit import TensorFunction

            self._tensor_function = TensorFunction(self.__wrapped__, self._options)
        return self._tensor_function

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What a call would do, without computing anything. A `tw.spec` may stand for any array."""
        from tilewise.trace.ahead import preview

        if "torch" in sys.modules and _has_tensor((args, kwargs)):
            return self._on_tensors.explain(args, kwargs)
        return preview.explain(self._router, resolve(self._options), args, kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable[P, R]:
        """Compile for these shapes and dtypes. A `tw.spec` may stand for any array.

        Raises `GraphBreakError` if part of the function would have to be run by NumPy.
        """
        from tilewise.trace.ahead.executable import Executable

        return Executable(self._router, resolve(self._options), args, kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: Jitted[Concatenate[Any, Q], R], instance: object, owner: type | None = None) -> Jitted[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if _named(self.__module__, getattr(self, "__qualname__", "")) is not self:
            return Jitted, (self.__wrapped__, dict(self._options))
        # As a decorator it has taken the function's name, so that is the only way that either can be found.
        if self.__module__ != "__main__" or not isinstance(self.__wrapped__, FunctionType):
            return str(self.__qualname__)
        return _from_twin, (self._twin, self.__qualname__, dict(self._options))

    @property
    def _twin(self) -> FunctionType:
        """A copy of the function that is named after this attribute.

        joblib's and Dask's workers cannot import a script or a notebook, so cloudpickle must be given a plain
        function, which it sends whole. pickle must still find that function by its name.
        """
        function: Any = self.__wrapped__
        twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
        for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
            setattr(twin, name, getattr(function, name))
        twin.__qualname__ += "._twin"
        self._the_twin = self._the_twin or twin
        return self._the_twin

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"


def _named(module: str, qualname: str) -> Any:
    return functools.reduce(
        lambda found, name: getattr(found, name, None), qualname.split("."), sys.modules.get(module)
    )


def _from_twin(twin: FunctionType, qualname: str, options: Mapping[str, object]) -> Any:
    if getattr(found := _named("__main__", qualname), "_the_twin", None) is twin:
        return found
    twin.__qualname__ = qualname
    return Jitted(twin, options)


class _Bound:
    """A jitted method with its instance."""

    def __init__(self, method: Jitted[..., Any], instance: object) -> None:
        self.__func__, self.__self__ = method, instance
        self.__doc__ = method.__doc__

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(self.__func__.__wrapped__, self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Executable[..., Any]:
        from tilewise.trace.ahead.executable import Executable

        return Executable(_router_for(self.__wrapped__), resolve(self.__func__._options), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bound) and self.__func__ is other.__func__ and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bound, (self.__func__, self.__self__)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"


@overload
def jit(function: Callable[P, R], /, **options: Unpack[OptionArguments]) -> Jitted[P, R]: ...
@overload
def jit(**options: Unpack[OptionArguments]) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, **options: Unpack[OptionArguments]) -> Any:
    """Compile a NumPy function to fused native code that runs within a memory budget.

    Write `jit(f, ...)`, `@jit` or `@jit(...)`. The main options are `memory` and `strict`; `OptionArguments` has
    them all.

    >>> @jit(memory="64MB")
    ... def nearest(x, y):
    ...     return np.argmin(np.abs(x[:, None] - y), axis=1)
    >>> nearest(np.array([0.2, 1.9]), np.arange(3.0))
    array([0, 2])
    """
    validated = validate(options)

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if isinstance(function, Jitted):
            return Jitted(function.__wrapped__, {**function._options, **validated})
        if not callable(function):
            raise TypeError(f"jit takes a function, not {function!r}. Options are keywords, as in jit(memory='1GB').")
        return Jitted(function, validated)

    return decorate if function is None else decorate(function)


def _einsum(*operands: Any, **keywords: Any) -> Any:
    return np.einsum(*operands, **keywords)


@functools.cache
def _einsum_router() -> Router:
    return _router_for(_einsum)


def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = False,
    **options: Unpack[OptionArguments],
) -> Any:
    """`np.einsum`, compiled. It takes the options of `jit` as well. The order of contraction is always optimised.

    >>> einsum("ij,jk->ik", np.eye(2), np.ones((2, 3)), memory="64MB").shape
    (2, 3)
    """
    settled = resolve(validate(options))
    places = range(1, len(operands)) if operands and isinstance(operands[0], str) else range(0, len(operands) - 1, 2)
    given = tuple(np.asarray(x) if i in places and isinstance(x, list | tuple) else x for i, x in enumerate(operands))
    return _einsum_router()(
        settled, given, {"out": out, "dtype": dtype, "order": order, "casting": casting, "optimize": optimize}
    )
