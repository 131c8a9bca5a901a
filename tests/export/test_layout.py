"""The layout classifier, on made-up facts."""

import json
import random

import pytest

import tilewise as tw
from tilewise.layout import Field, TypeFacts, classify, report

HEADER = TypeFacts("Object", None, 24, [])


def verdict_of(size, *fields, parent="Object", others=(), **keywords):
    facts = TypeFacts("T", parent, size, [Field(f"f{n}", *each) for n, each in enumerate(fields)])
    return classify([facts, HEADER, *others], **keywords)["T"]


def test_the_toolkit_is_an_attribute_of_the_package():
    assert tw.layout.classify is classify


def test_a_root_with_a_size_and_no_fields_is_a_complete_header():
    verdict = classify([HEADER])["Object"]
    assert (verdict.verdict, verdict.reason, verdict.own_bytes, verdict.ancestors) == ("complete", None, [24, 24], [])


def test_a_root_with_fields_fills_from_byte_zero():
    assert verdict_of(8, (0, 4, 4), (4, 4, 4), parent=None).own_bytes == [0, 8]
    assert verdict_of(16, (8, 8, 8), parent=None).uncovered == [[0, 8]]


def test_a_gap_that_ends_where_alignment_puts_the_next_field_is_padding():
    verdict = verdict_of(48, (24, 1, 1), (32, 8, 8), (40, 2, 2))
    assert (verdict.verdict, verdict.padding, verdict.uncovered) == ("complete", [[25, 32], [42, 48]], [])


@pytest.mark.parametrize(("second", "gap"), [((40, 8, 8), [25, 40]), ((30, 8, 8), [25, 30]), ((32, 4, 4), [25, 32])])
def test_any_other_gap_is_uncovered_as_a_whole(second, gap):
    verdict = verdict_of(48, (24, 1, 1), second)
    assert (verdict.verdict, verdict.reason, verdict.uncovered[0]) == ("opaque", "uncovered-bytes", gap)
    assert f"[{gap[0]}, {gap[1]})" in verdict.detail


def test_the_tail_pads_to_the_largest_alignment_among_the_ancestors():
    assert verdict_of(32, (24, 1, 1)).padding == [[25, 32]]
    assert verdict_of(8, (0, 1, 1), parent=None).uncovered == [[1, 8]]
    wide = [TypeFacts("Wide", "Object", 48, [Field("v", 32, 16, 16)]), TypeFacts("Middle", "Wide", 48, [])]
    assert verdict_of(64, (48, 1, 1), parent="Middle", others=wide).padding == [[49, 64]]
    assert verdict_of(40, (24, 1, 1)).uncovered == [[25, 40]]


def test_a_child_without_fields_is_complete_only_if_it_adds_no_bytes():
    assert verdict_of(24).verdict == "complete"
    assert verdict_of(32).uncovered == [[24, 32]]


@pytest.mark.parametrize(
    ("size", "fields"),
    [(None, []), (32, [(None, 8, 8)]), (32, [(24, None, 8)]), (32, [(24, 8, None)]), (32, [(24, 8, 0)])],
)
def test_a_missing_fact_leaves_the_layout_unknown(size, fields):
    verdict = verdict_of(size, *fields)
    assert (verdict.reason, verdict.own_bytes) == ("layout-unknown", None)


@pytest.mark.parametrize(
    ("size", "fields"), [(32, [(16, 8, 8)]), (40, [(24, 8, 8), (28, 4, 4)]), (32, [(24, 16, 8)]), (16, [])]
)
def test_a_field_inside_its_parent_or_its_neighbour_or_past_the_end_overlaps(size, fields):
    assert verdict_of(size, *fields).reason == "field-overlap"


def test_the_first_reason_that_applies_wins():
    holey = [TypeFacts("Holey", "Object", 32, [])]
    never = {"field_renderable": lambda field: False, "forced_opaque": ["T"], "others": holey}
    assert verdict_of(None, (0, 8, 8), parent="Holey", **never).reason == "layout-unknown"
    assert verdict_of(64, (0, 8, 8), parent="Holey", **never).reason == "parent-opaque"
    assert verdict_of(64, (40, 8, 8), (44, 4, 4), **never).reason == "field-overlap"
    assert verdict_of(64, (24, 8, 8), **never).reason == "uncovered-bytes"
    assert verdict_of(32, (24, 8, 8), **never).reason == "unrenderable-field"
    assert verdict_of(32, (24, 8, 8), forced_opaque=["T"]).reason == "by-directive"


@pytest.mark.parametrize("demotion", [{"forced_opaque": {"P"}}, {"field_renderable": lambda field: field.name != "p"}])
def test_the_children_of_a_demoted_type_are_opaque_too(demotion):
    parent = TypeFacts("P", "Object", 32, [Field("p", 24, 8, 8)])
    verdict = verdict_of(40, (32, 8, 8), parent="P", others=[parent], **demotion)
    assert (verdict.reason, verdict.own_bytes, verdict.ancestors) == ("parent-opaque", None, ["Object", "P"])


def test_types_and_fields_come_in_any_order_and_to_any_depth():
    types = [HEADER]
    for depth in range(1500):
        end = types[-1].total_size
        types.append(TypeFacts(f"T{depth}", types[-1].key, end + 8, [Field("b", end + 4, 4, 4), Field("a", end, 4, 4)]))
    deepest = classify(reversed(types))["T1499"]
    assert (deepest.verdict, [field.name for field in deepest.fields]) == ("complete", ["a", "b"])
    few = types[:20]
    assert classify(random.Random(0).sample(few, len(few))) == classify(few)


def test_facts_that_make_no_hierarchy_are_refused():
    with pytest.raises(KeyError, match="Lost"):
        classify([TypeFacts("T", "Lost", None, [])])
    with pytest.raises(ValueError, match="its own ancestor"):
        classify([TypeFacts("A", "B", 8, []), TypeFacts("B", "A", 8, [])])
    with pytest.raises(ValueError, match="given twice"):
        classify([HEADER, HEADER])
    with pytest.raises(TypeError, match="collection of keys"):
        classify([HEADER], forced_opaque="Object")


def test_the_report_is_json_sorted_by_key():
    entries = json.loads(
        json.dumps(report(classify([HEADER, TypeFacts("A", "Object", 32, [Field("x", 24, 4, 4)], True)])))
    )
    assert list(entries) == ["A", "Object"]
    assert entries["A"] == {
        "verdict": "complete",
        "reason": None,
        "detail": "Its fields fill [24, 32), with padding at [28, 32).",
        "parent": "Object",
        "ancestors": ["Object"],
        "total_size": 32,
        "is_final": True,
        "own_bytes": [24, 32],
        "fields": [{"name": "x", "offset": 24, "size": 4, "alignment": 4}],
        "uncovered": [],
        "padding": [[28, 32]],
    }
