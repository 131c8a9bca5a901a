"""Each rewrite keeps the graph's meaning, and does what it is for."""

import math

import numpy as np
import pytest

import random_programs
import tilewise as tw
from support import assert_exact, integers, normal, specs
from tilewise.graph import nodes
from tilewise.graph.einsum import Pairwise
from tilewise.graph.evaluate import evaluate
from tilewise.graph.nodes import Reduce
from tilewise.graph.pushdown import push_slices
from tilewise.graph.siblings import share_passes
from tilewise.graph.simplify import Simplify
from tilewise.graph.streaming import stream
from tilewise.schedule.fuse import fuse
from tilewise.schedule.strategies import lay_out
from tilewise.target import named
from tilewise.trace.graphs import traced_graph

STAGES = {
    "push_slices": push_slices,
    "pairwise": lambda graph: Pairwise().apply(graph),
    "stream": stream,
    "simplify": lambda graph: Simplify().apply(graph),
    "share_passes": share_passes,
    "fuse": fuse,
    "lay_out": lambda graph: lay_out(graph, named("haswell")).graph,
}


def reductions(graph):
    return [node for node in nodes.operations(graph) if isinstance(node, Reduce)]


def points(graph):
    return sum(math.prod(node.extents) for node in nodes.operations(graph))


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_every_stage_keeps_the_values_of_a_random_program(seed):
    program = random_programs.generate(seed)
    graph = traced_graph(lambda *arrays: (program(*arrays), [x.copy() for x in arrays]), *program.inputs)
    arguments = program.inputs
    wanted = evaluate(graph, arguments)
    for name, stage in STAGES.items():
        graph = stage(graph)
        for got, expected in zip(evaluate(graph, arguments), wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6, err_msg=name)


def test_a_repeated_subexpression_is_one_node():
    graph = tw.trace.forest(lambda x: np.exp(x) + np.exp(x), *specs((9,)))
    assert len(nodes.operations(graph)) == 2


def test_equal_contractions_are_shared_whatever_their_letters_and_operand_order():
    def twice(a, b):
        return np.einsum("ik,kj->ij", a, b) + np.einsum("pq,rp->qr", b, a).T

    assert len(reductions(Pairwise().apply(traced_graph(twice, *specs((20, 30), (30, 40)))))) == 1


def test_a_chain_of_products_is_contracted_in_the_cheapest_order():
    graph = traced_graph(lambda a, b, v: np.einsum("ij,jk,k->i", a, b, v), *specs((300, 300), (300, 300), (300,)))
    assert [node.extents for node in reductions(Pairwise().apply(graph))] == [(300, 300), (300, 300)]


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda a: (a @ a)[3:13, ::50], 10 * 4),
        (lambda a: np.trace(a @ a), 200),
        (lambda a: (a @ a)[0] + (a @ a)[:, -1], 2 * 200),
        (lambda a: np.exp(a @ a)[1:] - np.exp(a @ a)[:-1], 200 * 200),
    ],
)
def test_only_the_elements_that_a_result_needs_are_computed(function, kept):
    a = integers(200, 200) / 64
    graph = push_slices(traced_graph(function, a))
    assert sum(node.size for node in reductions(graph) if node.shape) == kept
    np.testing.assert_allclose(evaluate(graph, [a])[0], function(a), rtol=1e-12)


def test_reductions_over_the_same_elements_share_a_pass():
    graph = traced_graph(lambda x: (np.exp(x).sum(1), np.exp(x).max(1), x.argmin(1)), *specs((50, 60)))
    (shared,) = reductions(share_passes(graph))
    assert [fold.reducer for fold in shared.folds] == ["sum", "max", "argmin"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_total_is_taken_by_rows_to_share_the_pass_of_row_sums(axis):
    def function(x, y):
        terms = (x[:, None] - y) ** 2
        return terms.max(), (terms * y).sum(axis)

    args = integers(1100), integers(1000)
    graph = share_passes(traced_graph(function, *args))
    assert sorted(node.points for node in reductions(graph)) == [len(args[1 - axis]), 1100 * 1000]
    for got, wanted in zip(evaluate(graph, args), function(*args), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_reduction_that_needs_another_does_not_share_its_pass():
    graph = traced_graph(lambda x: (x * (x - x.sum(1, keepdims=True))).sum(1), *specs((50, 60)))
    assert len(reductions(share_passes(graph))) == 2


def test_streaming_leaves_a_difference_that_could_cancel():
    def centred(z, w):
        d = z - z.max(axis=1, keepdims=True)
        return (np.exp(d) * (d - w[:, None])).sum(axis=1)

    graph = traced_graph(centred, normal(100, 4096), normal(100))
    assert stream(graph) is graph


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x + 1])
def test_a_long_chain_of_reshaped_transposes_compiles(between):
    def shuffled(a, b):
        x = np.einsum("ij,j->i", a, b)
        for _ in range(16):
            x = between(x.reshape(6, 35).T.reshape(10, 21).T)
        return x[:3].sum(axis=1)

    assert_exact(shuffled, integers(210, 20), integers(20))
