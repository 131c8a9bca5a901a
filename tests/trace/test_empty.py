"""Every function that is traced gives NumPy's result for arrays without elements, and for those without axes."""

import itertools

import numpy as np
import pytest

from tests.trace.agreement import agree
from tilewise.trace.registry import HANDLERS

FUNCTIONS = [
    function
    for function in HANDLERS
    if getattr(function, "__module__", "").startswith("numpy")
    and not isinstance(function, np.ufunc | type)
    and function not in (np.empty_like, np.can_cast)  # The first has no values, and the second takes no array twice.
]
CALLS = (lambda f, x: f(x), lambda f, x: f(x, x), lambda f, x: f(x, 0), lambda f, x: f([x, x]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: f"{function.__module__}.{function.__name__}")
def test_what_numpy_accepts_gives_its_result(reference, function):
    for call, shape in itertools.product(CALLS, [(0,), (0, 3), (3, 0), ()]):
        x = np.full(shape, 1.5)
        try:
            call(function, x * 1)
        except (IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError):
            continue
        agree(lambda x, call=call: call(function, x * 1), x, order=False, min_work=0)
