"""Where tiles cut the axis of the lanes to slivers, the search lays the graph out again."""

import numpy as np

import tilewise as tw
from benchmarks.workloads import triples
from support import assert_exact, integers, plan_of, steps_of
from tilewise.schedule import slivers
from tilewise.schedule.plan import Compute


def symmetrised(left, right):
    w = np.einsum("iafb,kjcf->ijkabc", left, right)
    w = sum(np.einsum(f"ijkabc->{order}", w) for order in ("ijkabc", "ikjacb", "jikbac", "jkibca", "kijcab", "kjicba"))
    return np.max(w * (w - 2 * np.einsum("ijkabc->kjiabc", w)))


def lane_axes(plan):
    """Of the steps that compute values with six axes."""
    return {step.order.vector for step in steps_of(plan, Compute) if len(step.value.extents) == 6}


def triples_specs(o, v):
    return [tw.spec(shape) for shape in [(o, o, v, v), (o, v, v, v), (o, o, o, v), (o,), (v,)]]


def test_the_lanes_leave_the_axes_that_the_budget_cuts_short():
    assert lane_axes(plan_of(triples, *triples_specs(24, 96), memory="64MB")) <= {0, 1, 2}


def test_the_lanes_stay_on_long_axes_that_are_whole():
    assert lane_axes(plan_of(triples, *triples_specs(6, 160), memory="4GB")) <= {3, 4, 5}


def test_an_orbit_that_lost_for_its_layout_gets_another():
    assert lane_axes(plan_of(symmetrised, tw.spec((24, 72, 72, 72)), tw.spec((24, 24, 72, 72)), memory="64MB")) == {2}


def test_the_second_layout_gives_the_same_result(monkeypatch):
    monkeypatch.setattr(slivers, "_LEAST_CYCLES", 0)
    args = [integers(*shape, bound=1) for shape in [(8, 29, 29, 29), (8, 8, 29, 29)]]
    assert lane_axes(plan_of(symmetrised, *args, memory="800kB")) == {2}
    assert_exact(symmetrised, *args, memory="800kB", threads=2)
