"""The backward pass has the cheap forms where they hold, and only there."""

import numpy as np
import pytest

import tilewise as tw
from benchmarks.workloads import attention, mlp_block
from differences import assert_gradient
from support import normal, specs
from tilewise.graph import nodes

Z = normal(6, 6)


def _top(z):
    return z.max(axis=1, keepdims=True)


def _normalised(e):
    return e / e.sum(axis=1, keepdims=True)


def _compares(function):
    """Whether the gradient looks for the place of a maximum."""
    graph = tw.trace.forest(tw.grad(lambda z: np.sum(np.sin(function(z)))), Z)
    formulas = (nodes.formula(operation.elements) for operation in nodes.operations(graph))
    return any(getattr(node, "op", None) == "equal" for formula in formulas for node in formula)


@pytest.mark.parametrize(
    ("function", "cancels"),
    [
        (lambda z: _normalised(np.exp(z - _top(z))), True),
        (lambda z: _normalised(np.exp((z - _top(z)) / 0.3)), True),
        (lambda z: (m := z.max(1)) + np.log(np.exp(z - m[:, None]).sum(1)), True),
        (lambda z: (e := np.exp(z - _top(z))) @ z / e.sum(1)[:, None], True),
        (lambda z: (m := _top(z * z)) * np.sqrt(np.sum((z / m) ** 2, 1, keepdims=True)), True),
        (lambda z: np.log(np.exp(z - _top(z)).sum(1)), False),
        (lambda z: 2 * (m := _top(z)) + np.log(np.exp(z - m).sum(1, keepdims=True)), False),
        (lambda z: (m := _top(z)).T + np.log(np.exp(z - m).sum(1, keepdims=True)), False),
        (lambda z: (e := np.exp(z - _top(z))) / e.sum(0), False),
        (lambda z: (e := np.exp(z - _top(z))) / e.sum(1), False),
        (lambda z: (e := np.exp(z - _top(z))) / (e.sum(1, keepdims=True) + 1), False),
        (lambda z: np.exp((d := z - _top(z)) / 2) / np.exp(d / 3), False),
        (lambda z: _normalised(np.exp((z - _top(z)) * z)), False),
        (lambda z: _normalised(np.exp(z - (m := _top(z)))) * m, False),
    ],
)
def test_a_maximum_gets_no_cotangent_exactly_where_it_cancels(function, cancels):
    assert _compares(function) != cancels
    assert_gradient(function, Z)


def _products(function, shapes, flops_of_one, memory):
    gradient = tw.jit(tw.grad(function, range(len(shapes))), memory=memory, threads=2)
    return round(gradient.explain(*specs(*shapes)).flops / flops_of_one)


def test_attention_in_little_memory_takes_the_seven_products_of_flash_attention():
    shapes, flops = [(8, 4096, 64)] * 3, 2 * 8 * 4096**2 * 64
    assert _products(lambda q, k, v: np.sum(attention(q, k, v) ** 2), shapes, flops, "32MB") <= 7


def test_a_symmetric_product_takes_one_product_forward_and_one_backward():
    assert _products(lambda x: np.sum(np.tanh(x @ x.T)), [(20000, 256)], 2 * 20000**2 * 256, "16MB") == 2


def test_the_sum_of_a_product_has_a_gradient_without_a_product():
    assert _products(lambda a, b: np.mean(a @ b), [(2000, 2000)] * 2, 2 * 2000**3 / 100, "16MB") == 0


def test_a_wide_layer_takes_five_products_where_there_is_room_for_one_task_a_thread():
    shapes = [(8192, 512), (512, 2048), (2048, 512), (8192, 512)]
    gradient = tw.grad(lambda x, up, down, weights: np.sum(mlp_block(x, up, down) * weights), (0, 1, 2))
    report = tw.jit(gradient, memory="64MB", threads=2).explain(*(tw.spec(shape, "float32") for shape in shapes))
    assert report.recompute < 1.1
