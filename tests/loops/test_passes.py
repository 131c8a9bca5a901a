"""The loop passes, on small functions."""

import pytest

from tilewise import ir
from tilewise.ir.builder import Builder
from tilewise.loops.passes import Hoist, Simplify, Unroll
from tilewise.loops.staggering import Stagger


def kinds(statement):
    return [s.value.op if isinstance(getattr(s, "value", None), ir.Op) else type(s).__name__ for s in statement.body]


def scaling(kind=ir.LoopKind.UNROLLED):
    """`out[i + u] = x[i + u] * (x[0] * 2)`, for two copies `u`."""
    b = Builder()
    x, out, n = b.param("x", "ptr"), b.param("out", "ptr"), b.param("n", "int64")
    with b.unrolled(2, kind) as u, b.loop(0, n, 16) as i:
        where = i + u * 8
        b.store(out, where, b.load(x, where, "float64") * (b.load(x, 0, "float64") * 2))
    return b.function("scaling")


def test_unrolling_interleaves_the_copies_and_shares_what_they_have_in_common():
    (loop,) = Unroll().apply(scaling()).body.body
    assert kinds(loop.body) == ["add", "Let", "Let", "Let", "mul", "mul", "mul", "Store", "Store"]


def test_jamming_shares_the_loop_but_keeps_each_copys_statements_together():
    (loop,) = Unroll().apply(scaling(ir.LoopKind.JAMMED)).body.body
    assert kinds(loop.body) == ["Let", "Let", "mul", "mul", "Store", "add", "Let", "mul", "Store"]


@pytest.mark.parametrize(("stop", "left"), [(0, []), (8, ["Store"]), (9, ["For"])])
def test_a_loop_that_is_known_to_run_at_most_once_is_no_loop(stop, left):
    b = Builder()
    out = b.param("out", "ptr")
    with b.loop(0, b.minimum(b.term(stop), 16), 8) as i:
        b.store(out, i * 8, i)
    assert kinds(Simplify().apply(b.function("counting")).body) == left


def test_hoisting_moves_a_load_only_from_constant_memory():
    function = scaling()
    assert kinds(Hoist([function.params[0]]).apply(function).body) == ["Let", "mul", "For"]
    assert kinds(Hoist([]).apply(function).body) == ["For"]


def test_hoisting_leaves_what_depends_on_a_variable_that_changes():
    b = Builder()
    total = b.declare(b.term(1.0, "float64"))
    with b.loop(0, 10):
        b.assign(total, total * 2)
    function = b.function("doubling")
    assert Hoist([]).apply(function) is function


def test_simplifying_folds_indices_and_drops_branches_that_are_not_taken():
    b = Builder()
    out, i = b.param("out", "ptr"), b.param("i", "int64")
    with b.when(b.term(2) * 3 > 7):
        b.store(out, 0, i)
    with b.otherwise():
        b.store(out, i * 1 + b.term(5) * 0, i)
    (store,) = Simplify().apply(b.function("f")).body.body
    assert store.index is i.expr


def test_a_copy_of_a_changing_variable_is_not_propagated():
    b = Builder()
    out, counter = b.param("out", "ptr"), b.declare(b.term(0))
    before = counter + 0
    b.assign(counter, 1)
    b.store(out, 0, before)
    assert Simplify().apply(b.function("f")).body.body[-1].value is not counter.expr


def test_a_pass_edits_in_place_only_a_function_that_it_owns():
    function = scaling()
    text, identity = ir.format_tree(function), id(function)
    copied = Hoist(function.params[:1]).apply(function)
    assert ir.format_tree(function) == text
    function = Hoist(function.params[:1]).apply(function, ir.InplaceMode.ALLOW)
    assert ir.structural_equal(function, copied)
    assert id(function) == identity or not ir.is_unique([])


def chain(length):
    """`x[i]` is squared so many times, and stored to `out[i]`."""
    b = Builder()
    x, out, n = b.param("x", "ptr"), b.param("out", "ptr"), b.param("n", "int64")
    with b.loop(0, n, 8, kind=ir.LoopKind.STAGGERED) as i:
        value = b.load(x, i, "float64")
        for _ in range(length):
            value = value * value
        b.store(out, i, value)
    return b.function("chain")


def staggered_loops(function, registers=32):
    guard = Stagger(function.params[:1], registers).apply(function).body.body[-1]
    return [each.body for each in guard.body.body if isinstance(each, ir.For)]


def test_staggering_cuts_a_long_chain_into_even_stages_of_which_only_the_last_stores():
    early, main = map(kinds, staggered_loops(chain(20)))
    assert (early.count("mul"), early.count("Store")) == (15, 0)
    assert (main.count("mul"), main.count("Store")) == (20, 1)


@pytest.mark.parametrize("risky", ["lookup", "division"])
def test_staggering_keeps_what_may_trap_from_the_made_up_values_of_the_first_rounds(risky):
    b = Builder()
    x, out, n = b.param("x", "ptr"), b.param("out", "ptr"), b.param("n", "int64")
    with b.loop(0, n, 32, kind=ir.LoopKind.STAGGERED) as i:
        value = b.load(x, i, "int64", 4)
        for number in range(30):
            value = value * value
            if number == 19:
                value = b.load(x, value, "int64", 4) if risky == "lookup" else 7 / value
        b.store(out, i, value)
    early, _ = staggered_loops(b.function("risky"))
    # The second stage starts by reading what was carried, after all twenty products and the risky step.
    copies = [
        n for n, let in enumerate(early.body) if getattr(getattr(let, "value", None), "name", "")[:7] == "carried"
    ]
    assert kinds(early)[: min(copies, default=None)].count("mul") >= 20


def test_staggering_leaves_a_short_chain_and_one_from_memory_that_may_change():
    short, long = chain(5), chain(20)
    assert Stagger(short.params[:1], 32).apply(short) is short
    assert Stagger([], 32).apply(long) is long
