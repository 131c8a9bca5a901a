"""Walking, comparing and hashing trees."""

import random

import numpy as np
import pytest

from tests.ir.trees import INT, Bind, Leaf, Noted, Pair, Twig, chain, diamonds
from tilewise import ir
from tilewise.ir import structural


def test_walk_yields_each_node_once_with_children_before_parents():
    a, b, c = Leaf(1), Leaf(2), Leaf(3)
    inner = Pair(b, a)
    root = Pair([a, (inner,)], {"key": c})
    assert list(ir.walk(root)) == [a, b, inner, c, root]
    assert list(ir.walk([b, a, b])) == [b, a]
    assert list(ir.walk(1)) == []


def test_ignored_fields_and_dict_keys_are_not_traversed():
    node = Noted({Leaf(1): 2}, location=Leaf(3))
    assert list(ir.walk(node)) == [node]
    assert ir.children(node) == []


def test_walk_yields_but_does_not_descend_where_enter_is_false():
    closed, leaf = Pair(Leaf(1)), Leaf(2)
    root = Pair(closed, leaf)
    assert list(ir.walk(root, enter=lambda node: node is not closed)) == [closed, leaf, root]
    assert list(ir.walk(root, enter=lambda node: False)) == [root]


def test_walk_takes_deep_shared_and_cyclic_graphs():
    assert sum(1 for _ in ir.walk(chain(100_000, None))) == 100_000
    assert sum(1 for _ in ir.walk(diamonds(60, None))) == 60
    assert sum(1 for _ in ir.walk(diamonds(60, Leaf(1), lambda *both: list(both)))) == 1
    loop = Pair([])
    loop.left += [loop, loop.left]
    assert list(ir.walk(loop)) == ir.children(loop) == [loop]


def test_children_looks_through_containers_but_not_through_nodes():
    a, b = Leaf(Leaf(1)), Leaf(2)
    assert ir.children(Pair([1, (a, {"key": b})], a)) == [a, b, a]


def assert_equal(left, right):
    assert ir.structural_equal(left, right)
    assert ir.structural_equal(right, left)
    assert ir.structural_hash(left) == ir.structural_hash(right)


def assert_different(left, right):
    assert not ir.structural_equal(left, right)
    assert not ir.structural_equal(right, left)
    assert ir.structural_hash(left) != ir.structural_hash(right)


def test_values_are_equal_only_with_the_same_classes_shapes_and_bits():
    def values():
        scalars = [1, 1.0, True, 0.0, -0.0, float("nan"), "1", None, np.float32(1), ir.LoopKind.UNROLLED, {1}, {2}]
        containers = [[], (), {}, [1], [1, 1], [[1], 1], [[1, 1]], {"a": 1}, {"b": 1}, {"a": 2}, {Leaf(1): 1}]
        return [*scalars, *containers, Leaf(1), Twig(1), Pair(1, 2), Pair(2, 1)]

    for i, left in enumerate(values()):
        for j, right in enumerate(values()):
            (assert_equal if i == j else assert_different)(Leaf(left), Leaf(right))


def test_ignored_fields_sharing_and_the_order_of_scalar_keys_do_not_matter():
    leaf = Leaf(1)
    assert_equal(Noted(1, location="here"), Noted(1, location="there"))
    assert_equal(Pair(leaf, leaf), Pair(Leaf(1), Leaf(1)))
    assert_equal({"a": 1, 2: 3}, {2: 3, "a": 1})


def test_unhashable_objects_compare_by_identity():
    array = np.zeros(3)
    assert_equal(Leaf(array), Leaf(array))
    assert_different(Leaf(array), Leaf(np.zeros(3)))


def test_defined_variables_may_be_renamed_one_for_one():
    x, y, a, b = (ir.Var(name, INT) for name in "xyab")
    assert_equal(Bind((x, y), [x, y]), Bind((a, b), [a, b]))
    assert_equal(Bind((x, y), [x, y]), Bind((y, x), [y, x]))
    assert_equal(Bind(x, {x: 1}), Bind(y, {y: 1}))
    assert_different(Bind((x, y), [x, y]), Bind((a, b), [b, a]))
    assert_different(Bind((x, y), [x, y]), Bind((a, a), [a, a]))
    assert_different(Bind(x, 1), Bind(ir.Var("x", "int32"), 1))


def test_a_free_variable_equals_only_itself():
    x, twin = ir.Var("x", INT), ir.Var("x", INT)
    assert_equal(Leaf(x), Leaf(x))
    assert_different(Leaf(x), Leaf(twin))
    assert_different(Bind(x, x), Bind(twin, x))


def test_a_subtree_on_both_sides_is_still_compared_under_the_renaming():
    x, y = ir.Var("x", INT), ir.Var("y", INT)
    body = Pair(x, y)
    assert_different(Bind((x, y), body), Bind((y, x), body))


def test_a_definition_may_be_declared_after_the_fields_that_use_it():
    class Where(ir.Node):
        body: object
        var: ir.Var = ir.field(defines=True)

    x, y = ir.Var("x", INT), ir.Var("y", INT)
    assert_equal(Where(Leaf(x), x), Where(Leaf(y), y))


def test_comparison_takes_deep_and_shared_graphs():
    assert_equal(chain(10_000, 1), chain(10_000, 1))
    assert not ir.structural_equal(chain(10_000, 1), chain(10_000, 2))
    assert_equal(diamonds(60, 1), diamonds(60, 1))
    assert_different(diamonds(60, 1), diamonds(60, 2))


def test_comparison_is_linear_when_the_two_sides_share_differently(monkeypatch):
    def graph(seed, width=30, levels=30):
        rng = random.Random(seed)
        level = [Leaf(1) for _ in range(width)]
        for _ in range(levels):
            level = [Pair(rng.choice(level), rng.choice(level)) for _ in range(width)]
        return level[0]

    left, right, opened = graph(1), graph(2), []
    parts = structural._parts
    monkeypatch.setattr(structural, "_parts", lambda *args: opened.append(None) or parts(*args))
    assert ir.structural_equal(left, right)
    assert len(opened) <= 2 * len(list(ir.walk([left, right])))


def test_cycles_compare_but_do_not_hash():
    first, second = Pair(1), Pair(1)
    first.right, second.right = first, second
    assert ir.structural_equal(first, second)
    with pytest.raises(ValueError, match="contains itself"):
        ir.structural_hash(first)
