"""Ufuncs that are not NumPy's. A few of `scipy.special` compile, and any other is run on tiles.

SciPy is never imported here: if one of its ufuncs has been called, the user has imported it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.trace.functions import elementwise
from tilewise.trace.registry import HANDLERS, Handler, UnsupportedError


def _zero_times(logarithm: np.ufunc) -> Callable[..., Any]:
    return lambda x, y: np.where((x == 0) & ~np.isnan(y), 0, x * logarithm(y))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "xlogy": _zero_times(np.log),
    "xlog1py": _zero_times(np.log1p),
    "log_expit": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
    "entr": lambda x: np.where(x < 0, -np.inf, np.where(x == 0, 0, -x * np.log(x))),
}
"""For real operands of the result's dtype."""


def _handler(ufunc: np.ufunc) -> Handler | None:
    name = ufunc.__name__
    scipy = sys.modules.get("scipy.special._ufuncs")
    if getattr(scipy, name, None) is not ufunc:
        return None if ufunc.signature else functools.partial(elementwise.apply_ufunc, ufunc)
    if name in ("erf", "erfc", "expit"):
        elementwise.OPERATIONS[ufunc] = name
    elif name in _FORMULAS:
        elementwise.COMPOSITIONS[ufunc] = elementwise.of_reals(_FORMULAS[name])

    def handler(*inputs: Any, **keywords: Any) -> Any:
        if _reports(scipy):
            raise UnsupportedError("under a `scipy.special.errstate` that reports")
        return elementwise.apply_ufunc(ufunc, *inputs, **keywords)

    return handler


def _reports(scipy: Any) -> bool:
    return any(action != "ignore" for kind, action in scipy.geterr().items() if kind != "memory")


HANDLERS[np.ufunc] = functools.lru_cache(maxsize=1024)(_handler)
