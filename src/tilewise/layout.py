"""Decide from byte facts alone which types may be mirrored as native structs.

A mirror that misses a byte corrupts memory, so a type is `complete` only when every byte of it is a field, a part of
its parent, or padding that alignment explains. Any other type is `opaque`. This module knows no target language.

>>> point = TypeFacts("Point", None, 16, [Field("x", 0, 8, 8), Field("tag", 8, 4, 4)])
>>> verdict = classify([point])["Point"]
>>> verdict.verdict, verdict.padding
('complete', [[12, 16]])
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

__all__ = ["Field", "TypeFacts", "Verdict", "classify", "report"]

Reason = Literal[
    "layout-unknown", "parent-opaque", "field-overlap", "uncovered-bytes", "unrenderable-field", "by-directive"
]
Range = list[int]
"""`[start, end]` in bytes, without the end."""

_HEADER_ALIGNMENT = 8


@dataclass(frozen=True)
class Field:
    """A member of a type. `offset` counts from the start of the whole object, and `None` is an unknown fact."""

    name: str
    offset: int | None
    size: int | None
    alignment: int | None


@dataclass(frozen=True)
class TypeFacts:
    """What is known of a type. `fields` are its own, without its ancestors', in any order."""

    key: str
    parent: str | None
    total_size: int | None
    fields: Sequence[Field]
    is_final: bool | None = None


@dataclass(frozen=True)
class Verdict:
    """The decision on one type, with its evidence."""

    verdict: Literal["complete", "opaque"]
    reason: Reason | None
    detail: str
    parent: str | None
    ancestors: list[str]
    """From the root to the parent."""
    total_size: int | None
    is_final: bool | None
    own_bytes: Range | None
    """What its own fields have to fill. Unknown without a size, and under an opaque parent."""
    fields: list[Field]
    """By offset."""
    uncovered: list[Range]
    padding: list[Range]


def classify(
    types: Iterable[TypeFacts],
    *,
    field_renderable: Callable[[Field], bool] | None = None,
    forced_opaque: Iterable[str] = (),
) -> dict[str, Verdict]:
    """A verdict for each type, by key, with parents before their children.

    `types` come in any order. A missing ancestor is a `KeyError`. A key that is given twice, or a type that is its own
    ancestor, is a `ValueError`.
    """
    if isinstance(forced_opaque, str):
        raise TypeError(f"forced_opaque is a collection of keys, such as [{forced_opaque!r}], not one key.")
    forced, renderable = set(forced_opaque), field_renderable or (lambda field: True)
    known: dict[str, TypeFacts] = {}
    for facts in types:
        if facts.key in known:
            raise ValueError(f"the type {facts.key!r} is given twice.")
        known[facts.key] = facts

    verdicts: dict[str, Verdict] = {}
    alignments: dict[str | None, int] = {None: 1}
    for key in known:
        for facts in _unjudged_lineage(key, known, verdicts):
            alignments[facts.key] = max(alignments[facts.parent], _own_alignment(facts))
            verdict = _by_bytes(facts, None if facts.parent is None else verdicts[facts.parent], alignments[facts.key])
            if verdict.reason is None and (names := [repr(f.name) for f in verdict.fields if not renderable(f)]):
                verdict = _opaque(verdict, "unrenderable-field", f"The target cannot mirror {', '.join(names)}.")
            if verdict.reason is None and facts.key in forced:
                verdict = _opaque(verdict, "by-directive", f"It is opaque on request. {verdict.detail}")
            verdicts[facts.key] = verdict
    return verdicts


def report(verdicts: Mapping[str, Verdict]) -> dict[str, dict[str, Any]]:
    """The verdicts as JSON's data, sorted by key."""

    def entry(verdict: Verdict) -> dict[str, Any]:
        # A caller's subclass of Field may hold more than byte facts.
        fields = [Field(field.name, field.offset, field.size, field.alignment) for field in verdict.fields]
        return dataclasses.asdict(dataclasses.replace(verdict, fields=fields))

    return {key: entry(verdicts[key]) for key in sorted(verdicts)}


def _unjudged_lineage(key: str, known: Mapping[str, TypeFacts], verdicts: Mapping[str, Verdict]) -> list[TypeFacts]:
    """The type and its ancestors that have no verdict yet, the eldest first."""
    lineage: dict[str, TypeFacts] = {}
    ancestor: str | None = key
    while ancestor is not None and ancestor not in verdicts:
        if ancestor in lineage:
            raise ValueError(f"the type {ancestor!r} is its own ancestor.")
        if ancestor not in known:
            raise KeyError(f"{ancestor!r}, an ancestor of {key!r}, is not among the types")
        lineage[ancestor] = known[ancestor]
        ancestor = known[ancestor].parent
    return [*reversed(lineage.values())]


def _by_bytes(facts: TypeFacts, parent: Verdict | None, alignment: int) -> Verdict:
    ancestors = [] if parent is None or facts.parent is None else [*parent.ancestors, facts.parent]
    fields = sorted(facts.fields, key=lambda field: (field.offset is None, field.offset or 0, field.size or 0))
    size = facts.total_size
    verdict = Verdict("complete", None, "", facts.parent, ancestors, size, facts.is_final, None, fields, [], [])

    if size is None or size < 0:
        return _opaque(verdict, "layout-unknown", "It has no size of its own.")
    if names := [repr(field.name) for field in fields if not _has_byte_facts(field)]:
        return _opaque(verdict, "layout-unknown", f"There is no offset, size or alignment for {', '.join(names)}.")
    if parent is not None and parent.reason is not None:
        return _opaque(verdict, "parent-opaque", f"Its parent {facts.parent!r} is opaque: {parent.reason}.")
    if _is_header(facts):
        return dataclasses.replace(verdict, own_bytes=[size, size], detail=f"The C ABI owns its {size} bytes.")
    start = 0 if parent is None else parent.total_size or 0
    return _filled(dataclasses.replace(verdict, own_bytes=[start, size]), start, size, alignment)


def _filled(verdict: Verdict, start: int, end: int, tail_alignment: int) -> Verdict:
    """Account for each byte from `start` to `end`."""
    uncovered: list[Range] = []
    padding: list[Range] = []
    position, before = start, "the start of the type" if verdict.parent is None else "the end of its parent"

    def gap(until: int, alignment: int) -> None:
        if position < until:
            (padding if until == position + -position % alignment else uncovered).append([position, until])

    for field in verdict.fields:
        offset, size = field.offset or 0, field.size or 0
        if offset < position:
            return _opaque(verdict, "field-overlap", f"{field.name!r} starts at {offset}, before {before}, {position}.")
        gap(offset, field.alignment or 1)
        position, before = offset + size, f"the end of {field.name!r}"
    if position > end:
        return _opaque(verdict, "field-overlap", f"Its size is {end}, and {before} is at {position}.")
    gap(end, tail_alignment)

    verdict = dataclasses.replace(verdict, uncovered=uncovered, padding=padding)
    if uncovered:
        return _opaque(verdict, "uncovered-bytes", f"Neither a field nor padding accounts for {_spell(uncovered)}.")
    but = f", with padding at {_spell(padding)}" if padding else ""
    return dataclasses.replace(verdict, detail=f"Its fields fill [{start}, {end}){but}.")


def _has_byte_facts(field: Field) -> bool:
    known = field.offset is not None and field.size is not None and field.alignment is not None
    return known and (field.size or 0) >= 0 and (field.alignment or 0) > 0


def _is_header(facts: TypeFacts) -> bool:
    return facts.parent is None and not facts.fields


def _own_alignment(facts: TypeFacts) -> int:
    if _is_header(facts):
        return _HEADER_ALIGNMENT
    return max((field.alignment or 1 for field in facts.fields), default=1)


def _opaque(verdict: Verdict, reason: Reason, detail: str) -> Verdict:
    return dataclasses.replace(verdict, verdict="opaque", reason=reason, detail=detail)


def _spell(ranges: Iterable[Range]) -> str:
    return ", ".join(f"[{start}, {end})" for start, end in ranges)
