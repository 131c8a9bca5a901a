"""Dispatch, the structural fallback, variables and errors in a `Mutator`."""

import collections
import copy
import dataclasses
import pickle
import weakref

import pytest

from tests.ir.trees import ALLOW, DISALLOW, INT, Bind, Double, Frozen, Leaf, Noted, Pair, Twig, chain, const, op
from tilewise import ir
from tilewise.errors import Error, Location


class Spy(Double):
    def __init__(self):
        super().__init__()
        self.seen = []

    def mutate(self, value, inplace=DISALLOW):
        self.seen.append(value)
        return super().mutate(value, inplace)


@pytest.mark.parametrize("cls", [Double, Spy])
def test_mutate_gives_unchanged_where_apply_gives_the_value(cls):
    for value in [Pair(1, ["a"]), [1], (), {"a": None}, object(), ir.LoopKind.UNROLLED]:
        assert cls().mutate(value) is ir.UNCHANGED
        assert cls().mutate_children(value) is ir.UNCHANGED
        assert cls().apply(value) is value
        assert cls().apply_children(value) is value


@pytest.mark.parametrize("cls", [Double, Spy])
@pytest.mark.parametrize("value", [1, 2.5, 1j, True, "a", None])
def test_numbers_strings_and_none_are_returned_as_they_are(cls, value):
    assert cls().mutate(value) is value
    assert cls().apply(value) is value
    assert cls().try_mutate(value).value is value


def test_a_mode_that_is_not_an_inplace_mode_is_refused():
    with pytest.raises(TypeError, match="InplaceMode"):
        Double().apply(Leaf(1), True)


def test_a_handler_does_not_serve_subclasses():
    result = Double().apply([Leaf(1), Twig(1), Twig(Leaf(1))])
    assert ir.structural_equal(result, [Leaf(2), Twig(1), Twig(Leaf(2))])


def test_one_handler_may_serve_several_types():
    class Drop(ir.Mutator):
        @ir.handles(Leaf, Twig)
        @ir.handles(Pair)
        def drop(self, node, inplace):
            return None

    assert Drop().apply([Leaf(1), Twig(1), Pair(1)]) == [None, None, None]


def test_a_subclass_adds_and_replaces_handlers_without_affecting_its_parent():
    class Adds(Double):
        @ir.handles(Twig)
        def twig(self, node, inplace):
            return "twig"

    class Replaces(Adds):
        @ir.handles(Leaf)
        def other_name(self, node, inplace):
            return super().leaf(node, inplace).n + 1

    class Overrides(Adds):
        def leaf(self, node, inplace):
            return "leaf"

    tree = [Leaf(1), Twig(1)]
    assert Replaces().apply(tree) == [3, "twig"]
    assert Overrides().apply(tree) == ["leaf", "twig"]
    assert ir.structural_equal(Adds().apply(tree), [Leaf(2), "twig"])
    assert ir.structural_equal(Double().apply(tree), [Leaf(2), Twig(1)])


def test_handlers_of_several_parents_follow_the_method_resolution_order():
    class Left(Double):
        @ir.handles(Twig)
        def twig(self, node, inplace):
            return "left"

    class Right(Double):
        @ir.handles(Leaf, Twig)
        def both(self, node, inplace):
            return "right"

    class Both(Left, Right):
        pass

    assert Both().apply([Leaf(1), Twig(1)]) == ["right", "left"]


def test_the_table_is_fixed_when_the_class_is_made():
    class Late(Double):
        pass

    Late.leaf = Late.twig = ir.handles(Leaf, Twig)(lambda self, node, inplace: "late")
    assert ir.structural_equal(Late().apply([Leaf(1), Twig(1)]), [Leaf(2), Twig(1)])


def test_two_handlers_for_one_type_are_an_error_when_the_class_is_made():
    with pytest.raises(TypeError, match="handles Leaf twice: in first and second"):

        class Twice(ir.Mutator):
            @ir.handles(Leaf)
            def first(self, node, inplace): ...

            @ir.handles(Pair, Leaf)
            def second(self, node, inplace): ...


@pytest.mark.parametrize("types", [(), (int,), (Leaf(1),), (lambda: None,)])
def test_handles_takes_only_node_classes(types):
    with pytest.raises(TypeError, match="node classes"):
        ir.handles(*types)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickle.dumps])
def test_mutators_cannot_be_copied(clone):
    with pytest.raises(TypeError, match="cannot be copied"):
        clone(Double())


def test_a_mutator_may_be_a_dataclass():
    @dataclasses.dataclass
    class Scale(ir.Mutator):
        factor: int

        @ir.handles(Leaf)
        def leaf(self, node, inplace):
            return node.n * self.factor

    assert Scale(3).apply([Leaf(2)]) == [6]


def test_containers_keep_their_type():
    table = collections.defaultdict(list, a=Leaf(1))
    result = Double().apply([(Leaf(1),), Location("a", Leaf(1)), table])
    assert ir.structural_equal(result, [(Leaf(2),), Location("a", Leaf(2)), collections.defaultdict(a=Leaf(2))])
    assert result[2].default_factory is list
    assert table["a"].n == 1


def test_dict_keys_and_ignored_fields_are_kept_and_not_visited():
    key, location = Leaf(1), Leaf(2)
    result = Double().apply(Noted({key: Leaf(3)}, location))
    assert (result.value[key].n, key.n) == (6, 1)
    assert result.location is location


def test_an_override_sees_every_descendant():
    tree = Pair([1, Leaf(2)], Noted({"key": "a"}, location="hidden"))
    spy = Spy()
    spy.apply(tree)
    assert spy.seen == [tree, tree.left, 1, tree.left[1], tree.right, tree.right.value, "a"]


def test_an_override_may_replace_scalars():
    class Increment(ir.Mutator):
        def mutate(self, value, inplace=DISALLOW):
            return value + 1 if type(value) is int else super().mutate(value, inplace)

    assert ir.structural_equal(Increment().mutate(Pair(1, [2, "a"])), Pair(2, [3, "a"]))


def test_super_mutate_skips_the_override_for_its_argument_alone():
    class Skip(Spy):
        @ir.handles(Noted)
        def noted(self, node, inplace):
            return Double.mutate(self, node.value)

    skipped = Pair(Leaf(1))
    tree, skip = Noted(skipped), Skip()
    assert skip.apply(tree).left.n == 2
    assert skip.seen == [tree, skipped.left, None]


def test_overrides_in_subclasses_and_mixins_each_run_once():
    calls = []

    class Mixin:
        def mutate(self, value, inplace=DISALLOW):
            calls.append(value)
            return super().mutate(value, inplace)

    class Mixed(Mixin, Spy):
        pass

    class Last(Mixed):
        pass

    tree, last = Pair(Leaf(1)), Last()
    assert last.mutate(tree).left.n == 2
    assert calls == last.seen == [tree, tree.left, None]


def test_only_the_path_to_a_change_is_rebuilt():
    tree = Pair([Pair(1), Leaf(1), {"a": ()}], Pair([2]))
    result = Double().apply(tree)
    assert (tree.left[1].n, result.left[1].n) == (1, 2)
    assert result.right is tree.right
    assert result.left[0] is tree.left[0]
    assert result.left[2] is tree.left[2]


def test_a_handler_that_returns_its_node_changes_nothing():
    class Same(ir.Mutator):
        @ir.handles(Leaf)
        def leaf(self, node, inplace):
            return self.apply_children(node, inplace)

    assert Same().mutate(Pair([Leaf(1)])) is ir.UNCHANGED


def test_mutate_children_skips_the_handler_of_the_node_itself():
    assert ir.structural_equal(Double().mutate_children(Leaf(Leaf(1))), Leaf(Leaf(2)))


def test_the_types_of_expressions_are_rewritten_like_any_other_child():
    narrow = ir.PrimType("int32")

    class Narrow(ir.Mutator):
        @ir.handles(ir.PrimType)
        def prim_type(self, node, inplace):
            return narrow

    result = Narrow().apply(op("add", 1, 2))
    assert [expr.ty for expr in (*result.args, result)] == [narrow] * 3


def test_a_rebuilt_interned_node_is_interned():
    result = Double().apply(Frozen(Leaf(1), 2))
    assert result is Frozen(result.left, 2)


def test_results_are_remembered_for_one_outermost_call():
    leaf, double = Leaf(1), Double()
    first = double.apply([leaf, leaf])
    assert first[0] is first[1] is not double.apply(leaf)
    alive = weakref.ref(leaf)
    del leaf
    assert alive() is None


def test_a_temporary_container_is_not_mistaken_for_an_earlier_one():
    class Wrap(Double):
        @ir.handles(Twig)
        def twig(self, node, inplace):
            return self.apply([Leaf(node.n)])[0].n

    assert Wrap().apply([Twig(n) for n in range(20)]) == list(range(0, 40, 2))


class Rename(ir.Mutator):
    @ir.handles(ir.Var)
    def var(self, node, inplace):
        return ir.Var(node.name + "'", node.ty)


class RenameInOverride(ir.Mutator):
    def mutate(self, value, inplace=DISALLOW):
        return ir.Var(value.name + "'", value.ty) if isinstance(value, ir.Var) else super().mutate(value, inplace)


@pytest.mark.parametrize("cls", [Rename, RenameInOverride])
@pytest.mark.parametrize("inplace", [DISALLOW, ALLOW])
def test_a_variable_replaced_where_it_is_defined_is_replaced_at_its_uses(cls, inplace):
    x, y, rename = ir.Var("x", INT), ir.Var("y", INT), cls()
    result = rename.apply(Bind(x, Bind([y], Pair(x, y))), inplace)
    assert result.body.body.left is result.var is rename.remap_get(x) is not x
    assert result.body.body.right is result.body.var[0] is rename.remap_get(y) is not y


def test_the_remap_table_is_by_identity_and_belongs_to_one_mutator():
    x, mutator, value = ir.Var("x", INT), ir.Mutator(), const(1)
    mutator.remap_set(x, value)
    assert mutator.remap_get(x) is value
    assert mutator.remap_get(ir.Var("x", INT)) is None
    assert ir.Mutator().remap_get(x) is None
    mutator.remap_set(x, None)
    assert mutator.apply(x) is x


def test_a_remap_key_must_be_a_node():
    mutator = ir.Mutator()
    with pytest.raises(TypeError, match="only a node"):
        mutator.remap_get("x")
    with pytest.raises(TypeError, match="only a node"):
        mutator.remap_set([], 1)
    for result in (mutator.try_remap_get("x"), mutator.try_remap_set("x", 1)):
        assert not result.ok
        assert isinstance(result.error, ir.InternalError)
        assert isinstance(result.error.__cause__, TypeError)


def test_the_try_forms_of_remap_succeed_with_a_value():
    x, mutator = ir.Var("x", INT), ir.Mutator()
    assert mutator.try_remap_get(x).ok
    assert mutator.try_remap_set(x, 1).ok
    assert mutator.try_remap_get(x).value == 1


@pytest.mark.parametrize("cls", [Double, Spy])
def test_a_replacement_is_not_rewritten_again(cls):
    x, mutator = ir.Var("x", INT), cls()
    value = Pair(x, Leaf(1))
    mutator.remap_set(x, value)
    assert mutator.apply([x]) == [value]


def test_a_definition_takes_a_variable_but_not_an_expression():
    x, y, z = (ir.Var(name, INT) for name in "xyz")
    mutator, one = ir.Mutator(), const(1)
    mutator.remap_set(x, one)
    mutator.remap_set(y, z)
    both = (x, y)
    result = mutator.apply([Bind(x, x), Bind(y, y), Bind(both, both)])
    assert [(bind.var, bind.body) for bind in result] == [(x, one), (z, z), ((x, z), (one, z))]


@pytest.mark.parametrize("base", [ir.Mutator, Spy])
def test_a_shared_subtree_follows_each_new_replacement_of_its_variables(base):
    class Unroll(base):
        @ir.handles(Bind)
        def bind(self, node, inplace):
            copies = []
            for value in range(2):
                self.remap_set(node.var, value)
                copies.append(self.apply(node.body))
            self.remap_set(node.var, None)
            return copies

    i, j = ir.Var("i", INT), ir.Var("j", INT)
    assert Unroll().apply(Bind(i, Bind(j, (j, i)))) == [[(0, 0), (1, 0)], [(0, 1), (1, 1)]]


def test_a_result_that_read_the_remap_table_is_redone_when_the_entry_changes():
    x = ir.Var("x", INT)

    class Read(ir.Mutator):
        @ir.handles(Leaf)
        def leaf(self, node, inplace):
            return self.remap_get(x)

        @ir.handles(Twig)
        def twig(self, node, inplace):
            self.remap_set(x, node.n)
            return node.n

    leaf = Leaf(0)
    assert Read().apply([leaf, Twig(1), leaf, Twig(2), leaf]) == [None, 1, 1, 2, 2]


def test_a_use_that_skipped_the_override_follows_a_new_replacement():
    x = ir.Var("x", INT)

    class Skip(Spy):
        @ir.handles(Twig)
        def twig(self, node, inplace):
            self.remap_set(x, node.n)
            return Double.mutate(self, x)

    assert Skip().apply([Twig(1), Twig(2)]) == [1, 2]


def test_remapping_a_variable_not_yet_used_keeps_earlier_results_shared():
    class Inline(Double):
        @ir.handles(ir.Let)
        def let(self, node, inplace):
            self.remap_set(node.var, node.value)

    x, leaf, value = ir.Var("x", INT), Leaf(1), op("add", 1, 2)
    first, _, use, last = Inline().apply([leaf, ir.Let(x, value), x, leaf])
    assert first is last
    assert use is value


class Fail(ir.Mutator):
    def __init__(self, error):
        super().__init__()
        self.error = error

    @ir.handles(Leaf)
    def leaf(self, node, inplace):
        raise self.error

    @ir.handles(Noted)
    def noted(self, node, inplace):
        return self.apply(node.value, inplace)

    @ir.handles(Twig)
    def twig(self, node, inplace):
        return self.apply_children(node, inplace)


def test_try_mutate_returns_what_mutate_does():
    result = Double().try_mutate(Leaf(1))
    assert (result.ok, result.value.n, result.error) == (True, 2, None)
    assert Double().try_mutate(Pair(1)).value is ir.UNCHANGED


def test_try_mutate_keeps_a_tilewise_error_as_the_same_object():
    error = Error("no")
    result = Fail(error).try_mutate(Pair(Leaf(1)))
    assert (result.ok, result.value, result.error) == (False, None, error)


def test_try_mutate_wraps_any_other_exception_as_the_cause():
    error = KeyError("no")
    wrapped = Fail(error).try_mutate(Pair(Leaf(1))).error
    assert isinstance(wrapped, ir.InternalError)
    assert isinstance(wrapped, Error)
    assert wrapped.__cause__ is error
    assert [str(step) for step in ir.error_path(wrapped)] == ["Leaf", "Pair.left"]


def test_try_mutate_lets_an_interrupt_through():
    with pytest.raises(KeyboardInterrupt):
        Fail(KeyboardInterrupt()).try_mutate(Leaf(1))


def test_an_error_carries_the_path_to_the_failure_innermost_first():
    leaf = Leaf(1)
    twig = Twig({"key": leaf})
    noted = Noted(twig)
    tree = Pair(Pair(1), [0, (noted,)])
    with pytest.raises(ValueError, match="no") as caught:
        Fail(ValueError("no")).mutate(tree)
    assert ir.error_path(caught.value) == ((leaf, None), (twig, "n['key']"), (noted, "value"), (tree, "right[1][0]"))
    notes = ["while rewriting Leaf, in Twig.n['key'], in Noted.value, in Pair.right[1][0]"]
    assert caught.value.__notes__ == pickle.loads(pickle.dumps(caught.value)).__notes__ == notes


def test_the_path_continues_through_a_mutator_that_runs_another():
    class Outer(ir.Mutator):
        @ir.handles(Bind)
        def bind(self, node, inplace):
            return Fail(Error()).apply(node.body)

    error = Outer().try_mutate(Pair(Bind((), Leaf(1)))).error
    assert error.__notes__ == ["while rewriting Leaf, in Bind.body, in Pair.left"]


def test_an_error_at_the_bottom_of_a_deep_tree_has_a_whole_path_and_a_short_note():
    error = Error()
    assert Fail(error).try_mutate(chain(3000, Leaf(1))).error is error
    assert len(ir.error_path(error)) == 3001
    assert error.__notes__[0].endswith("in Pair.left, in 2989 more")


def test_a_mutator_works_again_after_an_error():
    double, shared = Double(), Leaf(1)
    assert not double.try_mutate([shared, Leaf(None)]).ok
    shared.n = 5
    assert double.apply(shared).n == 10
