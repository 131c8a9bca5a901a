"""An exponential is narrowed only where its argument is never positive."""

import numpy as np
import pytest

import tilewise as tw
from support import normal
from tilewise.graph import nodes
from tilewise.graph.simplify import Simplify
from tilewise.trace.graphs import traced_graph

NEVER_POSITIVE = {
    "gaussian": lambda x: -0.5 * ((x[:, None] - x) ** 2).sum(axis=-1),
    "root": lambda x: -np.sqrt(np.abs(x)) / 3 - x * x,
    "less the maximum of a row": lambda x: x - x.max(axis=1, keepdims=True),
    "less the maximum of all": lambda x: x.T - x.max(),
}
MAYBE_POSITIVE = {
    "negated": lambda x: -x,
    "two signs": lambda x: -np.abs(x) * -2,
    "difference of squares": lambda x: x * x - x.T**2,
    "divided by a negative zero": lambda x: -np.abs(x) / np.sqrt(-0.0 * np.abs(x)),
    "less another row's maximum": lambda x: x - x.max(axis=1),
    "less the maximum of a part": lambda x: x - x[:, :5].max(axis=1, keepdims=True),
    "less the maximum of the diagonal": lambda x: x - np.diagonal(x).max(),
    "less the minimum": lambda x: x - x.min(axis=1, keepdims=True),
    "squares that wrap": lambda x: -(((x * 300).astype(np.int32) ** 2).astype(np.int8).astype(np.float32)),
}


@pytest.mark.parametrize("name", NEVER_POSITIVE | MAYBE_POSITIVE)
def test_the_sign_is_known_only_where_it_is_certain(name):
    def function(x):
        return np.exp((NEVER_POSITIVE | MAYBE_POSITIVE)[name](x))

    x = 100 * normal(20, 20, dtype="float32")
    x = x / 100 if name == "gaussian" else x
    last = nodes.operations(Simplify().apply(traced_graph(function, x)))[-2]
    assert last.body.op == ("exp_nonpositive" if name in NEVER_POSITIVE else "exp")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(tw.jit(function, strict=True)(x), function(x), rtol=2e-5, atol=1e-44)


ON_THE_UNIT_CIRCLE = {
    "product": lambda x: 1j * x,
    "scaled": lambda x: -2j * np.pi * x * x.T / 7,
    "sum of products": lambda x: (1j * x[:, :3]) @ x[:3],
}
OFF_THE_UNIT_CIRCLE = {
    "damped": lambda x: 1j * x - 0.01 * abs(x),
    "turned twice": lambda x: 1j * (1j * x) / 100,
    "divided by a complex number": lambda x: 1j * x / (100 + 1j),
}


@pytest.mark.parametrize("name", ON_THE_UNIT_CIRCLE | OFF_THE_UNIT_CIRCLE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_a_phase_factor_is_made_without_an_exponential(name, dtype):
    def function(x):
        return np.exp((ON_THE_UNIT_CIRCLE | OFF_THE_UNIT_CIRCLE)[name](x))

    x = normal(40, 40, dtype=dtype)
    x[5, 5:10] = 0.0, -0.0, np.inf, -np.inf, np.nan
    formulas = (nodes.formula(each.elements) for each in nodes.operations(traced_graph(function, x)))
    has_exponential = any(getattr(node, "op", None) == "exp" for formula in formulas for node in formula)
    assert has_exponential == (name in OFF_THE_UNIT_CIRCLE)
    with np.errstate(all="ignore"):
        got, wanted = tw.jit(function, strict=True)(x), function(x)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(got), part(wanted), atol=50 * np.finfo(dtype).eps)
