"""Index arithmetic agrees with integer arithmetic, and reaches its normal forms."""

import numpy as np
import pytest

from tilewise import ir
from tilewise.graph import index as ix
from tilewise.graph.evaluate import evaluate_index
from tilewise.graph.nodes import Input
from tilewise.graph.view import View


@pytest.mark.parametrize("seed", range(10))
def test_random_indices_have_the_values_and_bounds_of_integer_arithmetic(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        extents = [int(n) for n in rng.choice([1, 2, 3, 4, 6, 8, 12], 3)]
        grid = np.indices(extents)
        pool = list(zip(ix.axes(extents), grid, strict=True))
        for _ in range(8):
            (a, x), (b, y) = (pool[n] for n in rng.integers(len(pool), size=2))
            n = int(rng.choice([1, 2, 3, 4, 6, 8, 24]))
            made = [(a * n + b, x * n + y), (b - a + n, y - x + n), (a // n, x // n), (a % n, x % n)]
            pool.append(made[rng.integers(4)])
        for index, values in pool:
            np.testing.assert_array_equal(np.broadcast_to(evaluate_index(index, grid), extents), values)
            low, high = ix.bounds(index)
            assert low <= values.min() <= values.max() <= high
            assert all(ix.bounds(atom.dividend)[0] >= 0 for atom in ir.walk(index) if hasattr(atom, "dividend"))


@pytest.mark.parametrize("via", [(120,), (4, 30), (10, 12), (3, 5, 8)])
def test_reshaping_there_and_back_leaves_no_division(via):
    view = View.of(Input((4, 5, 6), "float32", (120, 24, 4), 0))
    assert view.reshape(via).reshape(view.shape) == view
