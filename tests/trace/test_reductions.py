"""Reductions have NumPy's dtypes, shapes, memory order and errors."""

import itertools

import numpy as np
import pytest

from tests.trace.agreement import DTYPES, agree, layouts, lines, program, sample

NAMES = ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"]


@pytest.mark.parametrize("name", NAMES)
def test_reductions_match_for_every_dtype(reference, name):
    for dtype in DTYPES:
        agree(lambda x: (getattr(np, name)(x), getattr(x, name)(1)), sample((3, 4), dtype))


@pytest.mark.parametrize("name", NAMES)
def test_reductions_match_for_every_axis_and_layout(reference, name):
    axes = [None, 0, -1, 1, (0, 2), (2, 1), (), 3, (0, 0), 1.5]
    inputs = [*layouts(sample((2, 3, 4))), np.zeros((2, 0, 3)), np.array(2.0)]
    for x, axis, keepdims in itertools.product(inputs, axes, (False, True)):
        agree(lambda x, axis, keepdims: getattr(np, name)(x, axis=axis, keepdims=keepdims), x, axis, keepdims)


def test_norms_match(reference):
    orders = [None, 0, 1, 2, -1, 3, 0.5, np.inf, -np.inf, "fro", "nuc"]
    for shape, order, axis in itertools.product([5, (3, 4), (2, 3, 4)], orders, [None, -1, (0, 1), (1, 0)]):
        agree(np.linalg.norm, sample(shape, "f4"), order, axis, min_work=0)
        agree(np.linalg.norm, sample(shape, "i4"), order, axis, True, min_work=0)


@pytest.mark.parametrize(
    "source",
    lines("""
    x.sum(dtype="f4"), x.sum(0, "i1"), x.mean(dtype="f4"), x.astype(int).mean(0, int), x.var(ddof=1), x.std(0, ddof=9)
    np.add.reduce(x), np.multiply.reduce(x, 1), np.maximum.reduce(x, None), np.logical_or.reduce(x, axis=(0, 1))
    np.ptp(x, 0), np.count_nonzero(x, axis=1), np.amax(x), np.linalg.vector_norm(x, ord=1), np.linalg.norm(x, axis=1)
    np.linalg.norm(x), np.linalg.norm(x, 1), np.linalg.norm(x[0], np.inf), np.linalg.norm(x[0], 3)
    t = x[0] * 0; x.sum(0, out=t) is t, np.add.reduce(x, out=t[::-1]), t
    x.sum().sum(), x.max().mean(), x.min().argmax()
    """),
)
def test_reduction_forms_compile(reference, source):
    agree(program(source), sample((3, 4)))


def test_compiled_reductions_match():
    def reductions(x, k):
        floats = [getattr(x, name)(axis=1) for name in NAMES]
        return floats, k.sum(), k.mean(0), k.argmax(keepdims=True), (k > 0).sum(0), np.linalg.norm(x)

    agree(reductions, sample((37, 19), "f4"), sample((37, 19), "i1"))
