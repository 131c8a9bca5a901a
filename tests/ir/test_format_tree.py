"""Printing trees."""

import textwrap

import pytest

from tests.ir.trees import INT, Bind, Leaf, Noted, Pair, Twig, chain, const, op
from tilewise import ir
from tilewise.errors import Location

i, j, x = ir.Var("i", INT), ir.Var("j", INT), ir.Var("x", "ptr")


class Empty(ir.Node):
    pass


def assert_prints(value, expected, **options):
    assert ir.format_tree(value, **options) == textwrap.dedent(expected).strip("\n")


def folded(value, **options):
    return ir.format_tree(Noted(value), fold=[(Noted, "value")], **options).removeprefix("Noted(value=")[:-1]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.0, "1.0"),
        ("a\nb", "'a\\nb'"),
        (None, "None"),
        (object(), "<object>"),
        (ir.LoopKind.UNROLLED, "LoopKind(UNROLLED)"),
        (Empty(), "Empty()"),
        (Pair("a", ir.LoopKind.UNROLLED), "Pair(left='a', right=LoopKind(UNROLLED))"),
        (Pair(Empty(), 2), "Pair(right=2)\n└── left: Empty()"),
        (Leaf(object()), "Leaf\n└── n: <object>"),
        ([], "[]"),
        ([1, (2,)], "list\n├── [0]: 1\n└── [1][0]: 2"),
        ({"a": 1}, "dict\n└── ['a']: 1"),
    ],
)
def test_headers_hold_scalars_and_enums(value, text):
    assert ir.format_tree(value) == text


def test_long_lines_are_not_cut():
    assert ir.format_tree(Leaf("a" * 5000)) == f"Leaf(n='{'a' * 5000}')"


def test_other_fields_hang_on_edges_and_sequences_flatten():
    assert_prints(
        Pair(Pair(Leaf(1), [[], (1, Leaf(Leaf(2)))]), [Leaf({}), [Leaf(Leaf(3))]]),
        """
        Pair
        ├── left: Pair
        │   ├── left: Leaf(n=1)
        │   ├── right[0]: []
        │   ├── right[1][0]: 1
        │   └── right[1][1]: Leaf
        │       └── n: Leaf(n=2)
        ├── right[0]: Leaf
        │   └── n: {}
        └── right[1][0]: Leaf
            └── n: Leaf(n=3)
        """,
    )


def test_scalar_keys_sort_by_type_and_then_text():
    assert_prints(
        Leaf({"b": 0, 2: 1, "a": 2, 10: 3, 3.5: 4}),
        """
        Leaf
        ├── n[3.5]: 4
        ├── n[10]: 3
        ├── n[2]: 1
        ├── n['a']: 2
        └── n['b']: 0
        """,
    )


def test_other_keys_keep_their_order_as_pairs():
    assert_prints(
        Leaf({Leaf(2): 1, "a": 2}),
        """
        Leaf
        ├── n[0][0]: Leaf(n=2)
        ├── n[0][1]: 1
        ├── n[1][0]: 'a'
        └── n[1][1]: 2
        """,
    )


def test_a_variable_at_the_root_is_spelled_out():
    assert ir.format_tree(i) == "i = Var(ty=int64)"
    assert ir.format_tree(i, expand=[(ir.Var, "ty")]) == "i = Var\n└── ty: PrimType(dtype=int64)"
    assert ir.format_tree(ir.Var("v", ir.PrimType("float32", 8))) == "v = Var(ty=float32x8)"


def test_each_definition_is_spelled_out_and_each_use_is_a_name():
    assert_prints(
        Bind(i, Bind([i], i)),
        """
        Bind
        ├── var: i = Var(ty=int64)
        └── body: Bind
            ├── var[0]: i = Var(ty=int64)
            └── body: i
        """,
    )
    assert folded(Bind(i, i)) == "Bind(var=i, body=i)"


def test_expanding_a_field_spells_out_the_variables_directly_in_it():
    assert_prints(
        Pair([i, Leaf(i)], i),
        """
        Pair
        ├── left[0]: i = Var(ty=int64)
        ├── left[1]: Leaf
        │   └── n: i
        └── right: i
        """,
        expand=["left"],
    )


SHOWN = {"hide": "Twig()", "fold": "Twig(n=[1])", "expand": "Twig\n└── n[0]: 1"}


@pytest.mark.parametrize("selector", ["n", (Twig, "n"), (Leaf, "n"), (ir.Node, "n")])
def test_a_selector_matches_by_name_or_in_a_class_and_its_subclasses(selector):
    assert ir.format_tree(Twig([1]), fold=[selector]) == SHOWN["fold"]


def test_a_selector_matches_no_other_class_and_no_dict_key():
    assert ir.format_tree(Leaf(1), hide=[(Twig, "n"), (Pair, "n"), "m"]) == "Leaf(n=1)"
    assert ir.format_tree({"n": 1, "location": 2}, hide=["n"]) == "dict\n├── ['location']: 2\n└── ['n']: 1"


@pytest.mark.parametrize("winner", SHOWN)
@pytest.mark.parametrize(("specific", "general"), [((Twig, "n"), (Leaf, "n")), ((ir.Node, "n"), "n")])
def test_the_more_specific_class_wins(winner, specific, general):
    options = {name: [specific if name == winner else general] for name in SHOWN}
    assert ir.format_tree(Twig([1]), **options) == SHOWN[winner]


def test_a_more_specific_default_wins_over_the_caller():
    assert ir.format_tree(i, hide=["ty", (ir.Expr, "ty")]) == "i = Var(ty=int64)"
    assert ir.format_tree(const(1), fold=["ty"]) == "Const(value=1)"


def test_for_one_selector_the_caller_replaces_the_default():
    assert ir.format_tree(i, hide=[(ir.Var, "ty")]) == "i = Var()"
    assert ir.format_tree(const(1), fold=[(ir.Expr, "ty")]) == "Const(value=1, ty=int64)"
    assert ir.format_tree(Noted(1, Location("a/b.py", 3)), fold=["location"]) == "Noted(value=1, location=b.py:3)"


def test_for_one_selector_expand_beats_fold_which_beats_hide():
    assert ir.format_tree(Twig([1]), expand=["n"], fold=["n"], hide=["n"]) == SHOWN["expand"]
    assert ir.format_tree(Twig([1]), fold=["n"], hide=["n"]) == SHOWN["fold"]


@pytest.mark.parametrize("nothing", [None, []])
def test_selecting_nothing_switches_no_default_off(nothing):
    text = ir.format_tree([Noted(1, "here"), ir.Load(x, i, INT)], fold=nothing, expand=nothing, hide=nothing)
    assert text == "list\n├── [0]: Noted(value=1)\n└── [1]: Load(source=x, index=i)"


def test_the_defaults_make_code_readable():
    body = [
        ir.Let(j, op("add", i, 1)),
        ir.Assign(j, ir.Load(x, op("add", op("mul", i, 4), j), INT)),
        ir.Store(x, j, const(0)),
        ir.Call("poll", ()),
    ]
    assert_prints(
        ir.Function("f", (x,), ir.For(i, const(0), op("mul", 2, 3), ir.Seq(body)), INT, {"inline": True}),
        """
        Function(name='f')
        ├── params[0]: x = Var(ty=ptr)
        └── body: For(start=0, stop=(2 * 3))
            ├── var: i = Var(ty=int64)
            └── body: Seq
                ├── body[0]: Let
                │   ├── var: j = Var(ty=int64)
                │   └── value: Op(op='add')
                │       ├── args[0]: i
                │       └── args[1]: Const(value=1)
                ├── body[1]: Assign(destination=j)
                │   └── value: Load(source=x, index=(i * 4 + j))
                ├── body[2]: Store(destination=x, index=j)
                │   └── value: Const(value=0)
                └── body[3]: Call(callee='poll')
                    └── args: []
        """,
    )


def test_the_defaults_are_read_only_and_no_call_changes_them_or_its_arguments():
    for selectors in (ir.DEFAULT_FOLD, ir.DEFAULT_HIDE, ir.DEFAULT_EXPAND):
        assert isinstance(selectors, tuple)
    with pytest.raises(TypeError):
        ir.DEFAULT_FOLD_FORMATTERS[Leaf] = str
    table, hide, formatters = {"b": i, "a": 1}, [(ir.Var, "ty")], {ir.Var: lambda var: "?"}
    assert folded(table, hide=hide, fold_formatters=formatters) == "{'a': 1, 'b': ?}"
    assert (list(table), hide, list(formatters)) == (["b", "a"], [(ir.Var, "ty")], [ir.Var])
    assert (folded(i), ir.format_tree(i)) == ("i", "i = Var(ty=int64)")


def test_a_fold_holds_its_whole_visible_subtree_and_nothing_in_it_expands():
    tree = Pair(Noted([i, (), {Empty(): object()}], location="hidden"))
    assert folded(tree, expand=["left"]) == "Pair(left=Noted(value=[i, [], {Empty(): <object>}]))"
    assert folded(Pair(1, 2), hide=["left"]) == "Pair(right=2)"
    assert folded(op("add", i, j), hide=["args"]) == "Op(op='add')"


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        (op("add", op("mul", i, 4), j), "(i * 4 + j)"),
        (op("mul", op("add", i, 4), j), "((i + 4) * j)"),
        (op("add", op("add", i, j), 1), "(i + j + 1)"),
        (op("add", i, op("add", j, 1)), "(i + (j + 1))"),
        (op("eq", op("lt", i, j), op("lt", j, 1)), "((i < j) == (j < 1))"),
        (op("neg", op("sub", i, j)), "-(i - j)"),
        (op("select", op("lt", i, j), i, 0.5), "select(i < j, i, 0.5)"),
        (op("add", i), "add(i)"),
        (op("cast", x), "cast(x, int64)"),
        (op("ramp"), "ramp()"),
        (ir.Load(x, op("add", i, 1), INT), "x[i + 1]"),
        (ir.Load(op("add", x, 8), i, INT, mask=j), "(x + 8)[i, mask=j]"),
    ],
)
def test_folded_expressions_have_only_the_parentheses_that_they_need(expr, text):
    assert folded(expr) == ir.DEFAULT_FOLD_FORMATTERS[type(expr)](expr) == text


def test_formatters_override_the_defaults_class_by_class_and_most_specific_first():
    formatters = {ir.Node: lambda node: "node", Leaf: lambda node: "leaf", ir.Const: lambda node: "c"}
    assert folded([Twig(1), Pair(1), op("add", i, 1)], fold_formatters=formatters) == "[leaf, node, (i + c)]"


def test_formatters_apply_only_inside_folds():
    formatters = {Leaf: lambda node: "leaf", int: lambda n: "int"}
    text = ir.format_tree(Pair([Leaf(1), 1], Leaf(1)), fold=["left"], fold_formatters=formatters)
    assert text == "Pair(left=[leaf, int])\n└── right: Leaf(n=1)"


def test_a_field_with_its_default_value_appears_only_on_request():
    assert ir.format_tree(Pair(1)) == "Pair(left=1)"
    assert ir.format_tree(Pair(1), show_defaults=True) == "Pair(left=1, right=None)"
    assert ir.format_tree(Pair(1), fold=["right"]) == "Pair(left=1, right=None)"
    assert ir.format_tree(Pair(1), expand=["right"]) == "Pair(left=1)\n└── right: None"
    assert ir.format_tree(Noted(1, "here"), show_defaults=True) == "Noted(value=1)"


def test_default_values_are_compared_structurally():
    class Tuned(ir.Node):
        n: object = 1
        leaf: object = Leaf(i)

    assert ir.format_tree(Tuned(1, Leaf(i))) == "Tuned()"
    assert [ir.format_tree(Tuned(n)) for n in (1.0, True)] == ["Tuned(n=1.0)", "Tuned(n=True)"]
    assert folded(Tuned(1, Leaf(ir.Var("i", INT)))) == "Tuned(leaf=Leaf(n=i))"


def test_a_loop_leaves_out_only_a_sequential_kind_no_annotations_and_an_int32_step_of_one():
    def loop(**fields):
        return ir.For(i, const(0), j, None, **fields)

    def text(node, **options):
        return ir.format_tree(node, hide=["var", "body"], **options)

    assert text(loop(step=ir.Const(1, ir.PrimType("int32")))) == "For(start=0, stop=j)"
    assert text(loop(step=const(1))) == "For(start=0, stop=j, step=1)"
    assert text(loop(kind=ir.LoopKind.UNROLLED)) == "For(start=0, stop=j, kind=LoopKind(UNROLLED))"
    assert text(loop(annotations={"a": 1})) == "For(start=0, stop=j)\n└── annotations['a']: 1"
    everything = "For(start=0, stop=j, step=1, kind=LoopKind(SEQUENTIAL))\n└── annotations: {}"
    assert text(loop(), show_defaults=True) == everything


@pytest.mark.parametrize(
    ("max_depth", "text"),
    [
        (0, "Pair(...)"),
        (1, "Pair\n├── left: Leaf(...)\n└── right: [...]"),
        (2, "Pair\n├── left: Leaf(n=1)\n├── right[0]: Leaf(...)\n└── right[1]: Empty()"),
        (3, "Pair\n├── left: Leaf(n=1)\n├── right[0]: Leaf(n=2)\n└── right[1]: Empty()"),
    ],
)
def test_each_step_into_a_node_or_container_adds_one_to_the_depth(max_depth, text):
    assert ir.format_tree(Pair(Leaf(1), [Leaf(2), Empty()]), max_depth=max_depth) == text


def test_the_depth_limit_reaches_into_folds_and_definitions():
    assert folded(Pair(Leaf(1), {"a": 1}), max_depth=2) == "Pair(left=Leaf(...), right={...})"
    assert folded(op("add", op("mul", i, 4), j), max_depth=3) == "(... * ... + j)"
    assert ir.format_tree(i, max_depth=0) == "i = Var(...)"


def test_a_shared_child_is_printed_each_time():
    shared = [Leaf(1)]
    assert ir.format_tree(Pair(shared, shared)) == "Pair\n├── left[0]: Leaf(n=1)\n└── right[0]: Leaf(n=1)"
    assert folded([shared, shared]) == "[[Leaf(n=1)], [Leaf(n=1)]]"


def test_a_node_or_container_that_is_its_own_ancestor_shows_cycle():
    node = Leaf([])
    node.n += [node, node.n]
    assert ir.format_tree(node) == "Leaf\n├── n[0]: <cycle>\n└── n[1]: <cycle>"
    assert ir.format_tree(node, fold=["n"]) == "Leaf(n=[<cycle>, <cycle>])"
    expr = op("neg", i)
    expr.args = (expr,)
    assert folded(expr) == "-<cycle>"


def test_a_tree_2000_deep_is_printed():
    lines = ir.format_tree(chain(2000, Leaf(1))).splitlines()
    assert len(lines) == 2001
    assert lines[-1] == "    " * 1999 + "└── left: Leaf(n=1)"
    assert folded(chain(2000, 1)) == "Pair(left=" * 2000 + "1" + ")" * 2000
    assert folded(chain(2000, i, lambda below: op("add", below, 1))) == "(i" + " + 1" * 2000 + ")"


@pytest.mark.parametrize("max_depth", [-1, 1.0, True, False, "1"])
def test_a_bad_depth_is_a_value_error(max_depth):
    with pytest.raises(ValueError, match="max_depth"):
        ir.format_tree(1, max_depth=max_depth)


@pytest.mark.parametrize("argument", ["fold", "expand", "hide"])
@pytest.mark.parametrize(
    "selectors", ["n", 1, (Leaf, "n"), [1], [(Leaf,)], [("Leaf", "n")], [(int, "n")], [(Leaf, 1)], [[Leaf, "n"]]]
)
def test_a_malformed_selector_is_a_type_error(argument, selectors):
    with pytest.raises(TypeError, match=argument):
        ir.format_tree(1, **{argument: selectors})


@pytest.mark.parametrize(
    "formatters", [[str], {"Leaf": str}, {Leaf: "text"}, {Leaf: lambda node: 1}, {Leaf: lambda node: "a\n"}]
)
def test_a_malformed_formatter_is_a_type_error(formatters):
    with pytest.raises(TypeError, match="formatter"):
        folded(Leaf(1), fold_formatters=formatters)
