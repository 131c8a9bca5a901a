"""Kernels that look for cancellation as they go compute what the others do."""

import numpy as np
import pytest

import tilewise as tw
from support import normal
from tilewise.loops import shaping
from tilewise.trace import cache


def every_kind_of_loop(x, y):
    d = x[:, None] - y
    return np.sin(d), (d * d).sum(), np.exp(d).sum(0), d.max((1, 2)), np.abs(d).argmin(1), x.T + 1, (x * x).sum(1)


@pytest.mark.parametrize("instructions", [2**6, 2**11, 2**16])
def test_polling_changes_no_bit(monkeypatch, instructions):
    x, y = normal(37, 301), normal(19, 301)
    function = tw.jit(every_kind_of_loop, strict=True)
    wanted = function(x, y)
    cache.clear()
    monkeypatch.setattr(shaping, "_INSTRUCTIONS_PER_POLL", instructions)
    got = function(x, y)
    cache.clear()
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(a, b)
