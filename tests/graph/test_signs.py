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
