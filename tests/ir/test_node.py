"""Declaring and interning nodes."""

import copy
import gc
import pickle
import threading
import typing
import weakref
from typing import ClassVar

import numpy as np
import pytest

from tests.ir.trees import Frozen, Leaf, Noted, Pair, chain, diamonds
from tilewise import ir
from tilewise.errors import Location


def test_fields_hold_the_very_objects_given():
    items = [1]
    assert Pair(items).left is items
    assert Pair(right=items, left=0).right is items
    assert Pair(0).right is None


def test_nodes_compare_and_hash_by_identity():
    assert Leaf(1) != Leaf(1)
    assert len({Leaf([]), Leaf([])}) == 2


def test_a_misspelt_field_cannot_be_assigned():
    with pytest.raises(AttributeError):
        Leaf(1).m = 2


@pytest.mark.parametrize("cls", [Pair, Frozen])
def test_wrong_arguments_name_the_class(cls):
    for args, kwargs in [((), {}), ((1, 2, 3), {}), ((1,), {"middle": 2})]:
        with pytest.raises(TypeError, match=cls.__name__):
            cls(*args, **kwargs)


def test_inherited_fields_come_first_and_keep_their_place_when_redeclared():
    class Triple(Pair):
        last: int = 3
        right: object = 2

    match Triple(1):
        case Triple(first, second, third):
            assert (first, second, third) == (1, 2, 3)
        case _:
            pytest.fail("no match")
    assert Pair(1).right is None


@pytest.mark.parametrize("interned", [False, True])
def test_keyword_only_fields_may_precede_required_ones(interned):
    class Base(ir.Node, interned=interned):
        note: str = ir.field(default="", kw_only=True)

    class Child(Base):
        n: int

    node = ir.replace(Child(1, note="a"), n=2)
    assert (node.n, node.note, Child.__match_args__) == (2, "a", ("n",))


def test_a_default_factory_runs_for_each_node():
    class Bag(ir.Node):
        items: list = ir.field(default_factory=list)

    assert Bag().items == []
    assert Bag().items is not Bag().items


def test_annotations_are_not_evaluated_and_class_variables_are_not_fields():
    class Odd(ir.Node):
        a: ClassVar[int] = 1
        b: "ClassVar[int]" = 2
        c: "typing.ClassVar[int]" = 3
        d: typing.ClassVar = 4
        self: "Undefined[1 / 0]"  # noqa: F821
        type: "list[ClassVar]"

    assert Odd.__match_args__ == ("self", "type")
    assert (Odd.a, Odd.b, Odd.c, Odd.d, Odd(self=5, type=6).self) == (1, 2, 3, 4, 5)


def test_methods_properties_and_super_work():
    class Base(ir.Node):
        n: int

        def size(self):
            return self.n

    class Child(Base):
        @property
        def twice(self):
            return 2 * super().size()

    assert Child(4).twice == 8


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"__annotations__": {"extra": int}}, "needs a default"),
        ({"extra": ir.field(default=1)}, "needs an annotation"),
        ({"right": 1}, "hides an inherited field"),
        ({"__init__": lambda self: None}, "__post_init__"),
        ({"__eq__": lambda self, other: True}, "identity"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(body, message):
    with pytest.raises(TypeError, match=message):
        type(Pair)("Bad", (Pair,), body)


@pytest.mark.parametrize(
    "options", [{"default": []}, {"default": 1, "default_factory": int}, {"defines": True, "ignored": True}]
)
def test_contradictory_field_options_are_refused(options):
    with pytest.raises(ValueError, match=r"default|ignored"):
        ir.field(**options)


def test_replace_keeps_the_other_fields_and_the_original():
    node = Noted([1], location=Location("a.py", 1))
    changed = ir.replace(node, value=2)
    assert (changed.value, node.value) == (2, [1])
    assert changed.location is node.location
    assert ir.replace(Frozen(1, 2), left=3) is Frozen(3, 2)
    with pytest.raises(TypeError, match="no field `m`"):
        ir.replace(node, m=1)


def test_repr_is_short_for_huge_graphs():
    assert repr(Pair(Leaf(1), "a")) == "Pair(left=Leaf(n=1), right='a')"
    assert len(repr(diamonds(60, 1))) < 1000


def test_variables_with_one_name_differ_and_take_a_dtype_by_name():
    first, second = ir.Var("x", "float32"), ir.Var("x", ir.PrimType("float32"))
    assert first != second
    assert first.ty is second.ty is ir.PrimType("float32", lanes=1)


def test_a_type_needs_a_name_and_positive_lanes():
    with pytest.raises(TypeError, match="name of a dtype"):
        ir.Var("x", np.float32)
    with pytest.raises(ValueError, match="lanes"):
        ir.PrimType("float32", 0)


def test_interning_ignores_how_the_arguments_are_passed():
    assert Frozen(1) is Frozen(1, None) is Frozen(right=None, left=1)


def test_interning_is_inherited_and_keeps_classes_apart():
    class Child(Frozen):
        pass

    assert Child(1) is Child(1)
    assert Child(1) is not Frozen(1)
    with pytest.raises(TypeError, match="interned too"):
        type(Frozen)("Bad", (Frozen,), {}, interned=False)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: (0, (x,)), lambda x: frozenset([x]), slice])
def test_interning_tells_scalars_apart_by_type_and_bits(wrap):
    def values():
        python = [0, 1, False, True, float("0"), float("-0"), float("1"), float("nan"), "1", b"1", None]
        numpy = [np.float32(0), np.float32("-0"), np.float32("nan"), np.float64(0), np.int64(1), np.True_]
        return [*python, *numpy, complex(0, 0.0), complex(0, -0.0), (bool, True), ("a", 1), Location("a", 1)]

    nodes = [Frozen(wrap(value)) for value in values()]
    assert len(set(nodes)) == len(nodes)
    assert [Frozen(wrap(value)) for value in values()] == nodes


def test_interning_keys_children_by_identity_and_other_objects_by_their_own_hash():
    leaf, array = Leaf(1), np.zeros(2)
    assert Frozen(leaf) is Frozen(leaf)
    assert Frozen(leaf) is not Frozen(Leaf(1))
    assert Frozen(array) is Frozen(array)
    assert Frozen(array) is not Frozen(np.zeros(2))
    assert Frozen(range(3)) is Frozen(range(3))


def test_the_first_value_of_an_ignored_field_wins():
    class Placed(ir.Node, interned=True):
        n: int
        location: object = ir.field(default=None, ignored=True)

    first = Placed(1, "here")
    assert Placed(1, "there") is first
    assert first.location == "here"


def test_an_interned_node_is_read_only():
    with pytest.raises(AttributeError, match="interned"):
        Frozen(1).left = 2


def test_interning_uses_the_fields_as_post_init_leaves_them():
    class Sorted(ir.Node, interned=True):
        items: tuple

        def __post_init__(self):
            self.items = tuple(sorted(self.items))

    assert Sorted([2, 1]) is Sorted((1, 2))


def test_the_intern_table_keeps_nothing_alive():
    bottom = Leaf(1)
    alive = weakref.ref(bottom)
    top = chain(20_000, bottom, Frozen)
    del bottom, top
    gc.collect()
    assert alive() is None


def test_threads_that_build_the_same_node_get_one_object():
    barrier = threading.Barrier(4, timeout=30)

    class Slow(ir.Node, interned=True):
        n: int

        def __post_init__(self):
            # Every thread has now missed in the table, and none has published.
            barrier.wait()

    built = []
    threads = [threading.Thread(target=lambda: built.append(Slow(1))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert built == [built[0]] * 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_sharing_and_interning(clone):
    leaf = Leaf(Frozen(1, (2.0,)))
    twin = clone(Pair(leaf, leaf))
    assert twin.left is twin.right is not leaf
    assert twin.left.n is leaf.n
