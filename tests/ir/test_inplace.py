"""Editing in place: exactly what is uniquely owned, and with the same result as copying.

Objects are tracked by `id`, since a reference would make them shared. For the same reason rewrites stay out of
`assert` statements, where pytest keeps the operands.
"""

import random
import sys

import pytest

from tests.ir.trees import ALLOW, DISALLOW, INT, Bind, Double, Frozen, Leaf, Noted, Pair, needs_exact_counts
from tilewise import ir
from tilewise.ir import ownership


class Descend(Double):
    """Passes its mode down in each of the ways that a handler can."""

    @ir.handles(Pair)
    def pair(self, node, inplace):
        left, right = self.apply(node.left, inplace), self.apply(node.right, inplace)
        if inplace is DISALLOW:
            return Pair(left, right)
        node.left, node.right = left, right
        return node

    @ir.handles(Noted, Frozen)
    def children(self, node, inplace):
        return self.mutate_children(node, inplace)

    @ir.handles(Leaf)
    def inherited(self, node, inplace):
        return super().leaf(node, inplace)


class Override(Double):
    def mutate(self, value, inplace=DISALLOW):
        return super().mutate(value, inplace)


class OverrideTwice(Override, Descend):
    def mutate(self, value, inplace=DISALLOW):
        return super().mutate(value, inplace)


MUTATORS = [Double, Descend, Override, OverrideTwice]


@needs_exact_counts
@pytest.mark.parametrize("cls", MUTATORS)
@pytest.mark.parametrize("method", ["mutate", "apply", "try_mutate", "mutate_children", "apply_children"])
def test_a_unique_tree_is_edited_in_place(cls, method):
    def ids():
        return id(tree.left), id(tree.left[0]), id(tree.left[0]["a"]), id(tree.right), id(tree.right.value[0])

    tree, mutator = Pair([{"a": Leaf(1)}], Noted((Leaf(2),))), cls()
    before = ids()
    result = getattr(mutator, method)(tree, ALLOW)
    assert getattr(result, "value", result) is tree
    assert ids() == before
    assert ir.structural_equal(tree, Pair([{"a": Leaf(2)}], Noted((Leaf(4),))))
    assert mutator.modes == [ALLOW, ALLOW]


@pytest.mark.parametrize("cls", MUTATORS)
@pytest.mark.parametrize("method", ["mutate", "apply", "try_mutate", "mutate_children", "apply_children"])
def test_a_second_reference_to_the_root_makes_everything_copied(cls, method):
    tree, mutator = Pair([Leaf(1)]), cls()
    alias = tree
    getattr(mutator, method)(tree, ALLOW)
    assert alias.left[0].n == 1
    assert mutator.modes == [DISALLOW]


def test_claiming_allow_for_the_shared_node_in_hand_gains_nothing():
    told = []

    class Record(Double):
        def mutate(self, value, inplace=DISALLOW):
            told.append(inplace)
            return super().mutate(value, ALLOW)

    class Claim(Record):
        def mutate(self, value, inplace=DISALLOW):
            return super().mutate(value, ALLOW)

        @ir.handles(Pair)
        def pair(self, node, inplace):
            return self.mutate_children(node, ALLOW)

    tree = Pair([Leaf(1)])
    Claim().apply(tree)
    assert tree.left[0].n == 1
    assert set(told) == {DISALLOW}


@pytest.mark.parametrize("cls", MUTATORS)
def test_nothing_is_edited_unless_the_caller_allows_it(cls):
    tree, mutator = Pair([Leaf(1)]), cls()
    mutator.apply(tree)
    assert tree.left[0].n == 1
    assert mutator.modes == [DISALLOW]


@needs_exact_counts
def test_below_a_shared_object_all_is_copied_and_above_it_all_is_edited():
    shared, double = [Pair(Leaf(1))], Double()
    tree = Pair(shared, Leaf(2))
    result = double.apply(tree, ALLOW)
    assert result is tree
    assert (shared[0].left.n, tree.left[0].left.n) == (1, 2)
    assert double.modes == [DISALLOW, ALLOW]


@needs_exact_counts
def test_an_owned_tuple_is_replaced_in_its_owner():
    tree = Pair((Leaf(1), Leaf(2)))
    second = tree.left[1]
    Double().apply(tree, ALLOW)
    assert ([leaf.n for leaf in tree.left], second.n) == ([2, 4], 2)


@needs_exact_counts
def test_a_variable_with_no_uses_is_unique_where_it_is_defined():
    modes = []

    class Record(ir.Mutator):
        @ir.handles(ir.Var)
        def var(self, node, inplace):
            modes.append(inplace)
            return ir.UNCHANGED

    Record().apply(Bind(ir.Var("x", INT), Bind([ir.Var("y", INT)], None)), ALLOW)
    assert modes == [ALLOW, ALLOW]


def test_an_untouched_tree_is_reported_unchanged():
    result = Double().mutate(Pair([Pair(1)]), ALLOW)
    assert result is ir.UNCHANGED


@pytest.mark.parametrize("cls", MUTATORS)
@pytest.mark.parametrize("method", ["apply", "apply_children"])
def test_an_interned_node_and_all_below_it_are_copied(cls, method):
    tree, mutator = Frozen([Leaf(1)]), cls()
    getattr(mutator, method)(tree, ALLOW)
    assert tree.left[0].n == 1
    assert mutator.modes == [DISALLOW]


def test_everything_is_copied_where_reference_counts_cannot_be_trusted(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
        count = ownership._choose_counter()
    monkeypatch.setattr(ownership, "count", count)
    tree = Pair(Leaf(1))
    result = Double().apply(tree, ALLOW)
    unique = ir.is_unique(tree)
    assert (tree.left.n, result.left.n, unique) == (1, 2, False)


@needs_exact_counts
def test_is_unique_allows_one_reference_to_an_editable_object():
    tree = Pair([1], Frozen(object()))
    before = [ir.is_unique(tree), ir.is_unique(tree.left), ir.is_unique(tree.right)]
    aliases = [tree, tree.left]
    after = [ir.is_unique(tree), ir.is_unique(tree.left)]
    del aliases
    assert (before, after) == ([True, True, False], [False, False])


@needs_exact_counts
def test_a_handler_skips_a_level_by_testing_it():
    class Skip(Double):
        @ir.handles(Pair)
        def pair(self, node, inplace):
            mode = inplace if ir.is_unique(node.left) else DISALLOW
            return self.apply(node.left[0], mode)

    shared, skip = [Leaf(1)], Skip()
    skip.apply([Pair([Leaf(1)]), Pair(shared)], ALLOW)
    assert skip.modes == [ALLOW, DISALLOW]
    assert shared[0].n == 1


@pytest.mark.parametrize("inplace", [DISALLOW, ALLOW])
def test_post_init_runs_again_after_a_change(inplace):
    class Total(ir.Node):
        leaves: list
        total: int = ir.field(default=0, ignored=True)

        def __post_init__(self):
            self.total = sum(leaf.n for leaf in self.leaves)

    result = Double().apply(Total([Leaf(1), Leaf(2)]), inplace)
    assert result.total == 6


BUILDERS = [
    Pair,
    Pair,
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"a": a, "b": b},
    lambda a, b: Noted([a, b]),
    lambda a, b: Bind((), (a, b)),
    Frozen,
]


def random_tree(seed):
    """Return a tree with some parts used twice in it, and a list of other parts that are held from outside."""
    rng = random.Random(seed)
    reusable, outside = [], []

    def grow(depth):
        if reusable and rng.random() < 0.1:
            return rng.choice(reusable)
        if depth == 0 or rng.random() < 0.1:
            value = Leaf(rng.randrange(1, 100))
        else:
            value = rng.choice(BUILDERS)(grow(depth - 1), grow(depth - 1))
        reusable.append(value)
        if rng.random() < 0.08:
            outside.append(value)
        return value

    tree = grow(5)
    reusable.clear()
    return tree, outside.copy()


def parts(value):
    if isinstance(value, ir.Node):
        return [getattr(value, name) for name in value.__match_args__]
    return list(value.values()) if isinstance(value, dict) else list(value) if isinstance(value, list | tuple) else []


def snapshot(value):
    """The identity and contents of everything reachable, without a reference to any of it."""
    return value if isinstance(value, int | None) else (id(value), [snapshot(part) for part in parts(value)])


def reachable(value, found):
    if not isinstance(value, int | None) and id(value) not in found:
        found[id(value)] = value
        for part in parts(value):
            reachable(part, found)
    return found


def owned_ids(tree, outside):
    """The objects that may be edited, from the edges of the graph and not from reference counts."""
    targets = [id(part) for owner in [outside, *reachable(tree, {}).values()] for part in parts(owner)] + [id(tree)]
    owned, stack = set(), [tree]
    while stack:
        value = stack.pop()
        if targets.count(id(value)) == 1 and not isinstance(value, Frozen | int | None):
            owned.add(id(value))
            stack += parts(value)
    return owned


@pytest.mark.parametrize("cls", MUTATORS)
def test_in_place_equals_copying_and_never_changes_what_is_shared(cls):
    for seed in range(100):
        expected = cls().apply(random_tree(seed)[0])
        tree, outside = random_tree(seed)
        before = snapshot(outside)
        result = cls().apply(tree, ALLOW)
        assert snapshot(outside) == before, seed
        assert ir.structural_equal(result, expected), seed
        assert len(reachable(result, {})) == len(reachable(expected, {})), seed


@pytest.mark.parametrize("cls", MUTATORS)
def test_sharing_any_one_object_protects_all_below_it(cls):
    for seed in range(4):
        for position in range(len(reachable(random_tree(seed)[0], {}))):
            tree = random_tree(seed)[0]
            held = list(reachable(tree, {}).values())[position]
            before = snapshot(held)
            cls().apply(tree, ALLOW)
            assert snapshot(held) == before, (seed, position)


@needs_exact_counts
@pytest.mark.parametrize("base", MUTATORS)
def test_a_handler_is_told_allow_exactly_when_its_node_is_owned(base):
    allowed = set()

    class Record(base):
        @ir.handles(Leaf)
        def record(self, node, inplace):
            if inplace is ALLOW:
                allowed.add(id(node))
            return Leaf(0)

    total = 0
    for seed in range(100):
        tree, outside = random_tree(seed)
        expected = owned_ids(tree, outside) & {id(node) for node in ir.walk(tree) if isinstance(node, Leaf)}
        allowed.clear()
        Record().apply(tree, ALLOW)
        assert allowed == expected, seed
        total += len(expected)
    assert total > 300
