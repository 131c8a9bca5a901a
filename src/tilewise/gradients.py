"""`tw.grad`, `tw.value_and_grad` and `tw.vjp`: the entry points of differentiation, with their types.

The pass is imported on first use, so that `import tilewise` stays cheap.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

from tilewise.jit import Jitted
from tilewise.runtime import locks

P = ParamSpec("P")


def grad(function: Callable[P, Any], /, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Jitted[P, Any]:
    """The gradient of a function that returns one real number, with respect to the arguments at `argnums`.

    It is a jitted function, with the options of `function` if that is one too. With `has_aux`, `function` returns
    `(number, aux)`, and its gradient returns `(gradient, aux)`.

    >>> import numpy as np
    >>> grad(lambda x: np.sum(x**2))(np.arange(3.0))
    array([0., 2., 4.])
    """
    return _gradient("grad", function, argnums, has_aux)


def value_and_grad(
    function: Callable[P, Any], /, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Jitted[P, tuple[Any, Any]]:
    """As `grad`, but it returns `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`.

    >>> value_and_grad(lambda x, y: x * y, argnums=(0, 1))(2.0, 3.0)
    (np.float64(6.0), (np.float64(3.0), np.float64(2.0)))
    """
    return _gradient("value_and_grad", function, argnums, has_aux)


def vjp(function: Callable[..., Any], /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(function(*primals), pullback)`, or with `has_aux`, `(result, pullback, aux)`.

    `pullback` takes a cotangent with the structure of the result, and returns a tuple with one for each primal.

    >>> import numpy as np
    >>> y, pullback = vjp(np.cumsum, np.zeros(3))
    >>> pullback(np.ones(3))
    (array([3., 2., 1.]),)
    """
    options = _options_of("vjp", function)
    from tilewise.autodiff.functions import Vjp

    return Jitted(Vjp(function, has_aux, options), options)(*primals)


def _gradient(name: str, function: Callable[P, Any], argnums: Any, has_aux: bool) -> Jitted[P, Any]:
    options = _options_of(name, function)
    from tilewise.autodiff.functions import Gradient

    try:
        places = tuple(map(operator.index, argnums)) if isinstance(argnums, Sequence) else operator.index(argnums)
    except TypeError:
        raise TypeError(f"argnums is an integer or a sequence of integers, not {argnums!r}.") from None
    return Jitted(Gradient(function, places, has_aux, with_value=name != "grad"), options)


def _options_of(name: str, function: object) -> Mapping[str, object]:
    if not callable(function):
        raise TypeError(f"{name} takes a function, not {function!r}.")
    locks.require("tilewise.autodiff.functions")
    jitted = getattr(function, "__func__", function)
    return jitted._options if isinstance(jitted, Jitted) else {}
