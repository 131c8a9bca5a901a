"""The roles of values in tile loops, and the passes that follow from them."""

import numpy as np
import pytest

import tilewise as tw
from support import specs
from tilewise.graph.nodes import Apply, Map
from tilewise.schedule import Role, TilePolicy, analyze_legality, build_ordered_schedule, cells_of


def traced(function, *shapes):
    """The forest, and its maps by the name of their operation."""
    forest = tw.trace.forest(function, *specs(*shapes))
    return forest, {c.body.op: c for c in cells_of(forest) if isinstance(c, Map) and isinstance(c.body, Apply)}


def analysed(forest, **axes):
    legality = analyze_legality(cells_of(forest), forest, TilePolicy(axes))
    return legality, build_ordered_schedule(legality)


def test_an_all_pairs_value_is_local_and_its_product_takes_one_pass():
    forest, named = traced(lambda x, y, w: (x[:, None] - y) @ w, (50,), (50,), (50,))
    k, r = named["subtract"], forest.outputs[0].value
    legality, order = analysed(forest, i=(k, 0), j=(k, 1))
    assert legality[k].per_axis == {"i": Role.LOOP_LOCAL, "j": Role.LOOP_LOCAL}
    assert legality[k].home_floor == legality[k].build_site == ("i", "j")
    assert legality[r].per_axis == {"i": Role.LOOP_CARRIED, "j": Role.REDUCTION}
    assert legality[r].build_site == ("i", "j")
    assert order.passes == ((k, r),)


def test_a_value_of_one_point_set_is_invariant_on_the_other_and_computed_once():
    def function(x, y, w):
        return (x[:, None] - np.tanh(y)) @ w

    forest, named = traced(function, (50,), (50,), (50,))
    legality, _ = analysed(forest, i=(named["subtract"], 0), j=(named["subtract"], 1))
    assert legality[named["tanh"]].per_axis["i"] is Role.LOOP_INVARIANT
    assert legality[named["tanh"]].build_site == ("j",)
    assert tw.jit(function, strict=True, memory="1MB").explain(*specs(*[(20000,)] * 3)).recompute == 1


def test_reversed_reads_carry_their_values_into_later_passes():
    forest, named = traced(lambda x: np.cos(np.sin(np.exp(x)[::-1])[::-1]), (50,))
    a, b, c = named["exp"], named["sin"], named["cos"]
    legality, order = analysed(forest, i=(a, 0))
    assert legality[a].per_axis == legality[b].per_axis == {"i": Role.LOOP_CARRIED}
    assert legality[a].forced_split_axes == legality[b].forced_split_axes == ("i",)
    assert order.passes == ((a,), (b,), (c,))


def test_one_read_at_another_index_is_enough_to_carry_a_value():
    forest, named = traced(lambda x: np.exp(x) + np.exp(x)[::-1], (50,))
    legality, order = analysed(forest, i=(named["add"], 0))
    assert legality[named["exp"]].per_axis == {"i": Role.LOOP_CARRIED}
    assert len(order.passes) == 2


def test_a_local_value_stays_local_when_a_later_pass_reads_it():
    forest, named = traced(lambda x: np.exp(x) / np.sqrt(np.exp(x).sum()), (50,))
    e, p = named["exp"], named["divide"]
    legality, order = analysed(forest, i=(e, 0))
    assert legality[e].per_axis == {"i": Role.LOOP_LOCAL}
    assert legality[named["sqrt"]].build_site == ()
    assert (order.pass_of[e], order.pass_of[p]) == (0, 1)
    assert order.crossing == (e,)


def test_a_step_is_delayed_to_its_earliest_reader():
    forest, named = traced(lambda x, y: np.exp(x)[::-1] + np.sin(y), (50,), (50,))
    _, order = analysed(forest, i=(named["add"], 0))
    assert order.passes == ((named["exp"],), (named["sin"], named["add"]))


def test_a_value_read_with_its_transpose_is_carried_on_both_loops():
    forest, named = traced(lambda x: np.exp(x) + np.exp(x).T, (50, 50))
    legality, _ = analysed(forest, i=(named["add"], 0), j=(named["add"], 1))
    assert legality[named["exp"]].ties == {"i": 0, "j": 1}
    assert legality[named["exp"]].forced_split_axes == ("i", "j")


def test_loops_of_the_same_length_are_tied_only_by_data_flow():
    forest, named = traced(lambda x: (np.exp(x), np.sin(x)), (50,))
    legality, _ = analysed(forest, i=(named["exp"], 0))
    assert legality[named["sin"]].per_axis == {"i": Role.LOOP_INVARIANT}


def test_a_forest_with_2_to_the_60_paths_is_analysed():
    def doubling(x):
        for _ in range(60):
            x = x + x[::-1]
        return x

    forest, named = traced(doubling, (50,))
    assert len(analysed(forest, i=(named["add"], 0))[1].passes) == 60


def test_a_policy_that_names_no_axis_of_the_forest_is_an_error():
    (forest, named), (_, other) = traced(np.exp, (5,)), traced(np.sin, (5,))
    with pytest.raises(ValueError, match="'i' is axis 1 of a value that has 1 axes"):
        analysed(forest, i=(named["exp"], 1))
    with pytest.raises(ValueError, match="not among the cells"):
        analysed(forest, i=(other["sin"], 0))
    with pytest.raises(ValueError, match="not in the forest"):
        analyze_legality([other["sin"]], forest, TilePolicy({}))
