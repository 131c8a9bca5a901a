"""A plan as text: its steps as bindings, and then each phase as a tree."""

from typing import Any

from tilewise import ir
from tilewise.graph import listing, nodes
from tilewise.schedule.layout import LoopOrder
from tilewise.schedule.plan import Loop, Phase, Plan, Space, Step, Storage
from tilewise.schedule.regions import Span
from tilewise.schedule.twins import Twins

_FOLD = ["value", "span", "extents", "sources", "results", "source", "destination", "rows", "columns", "order"]
_RARE = ["slot", "mirrored", "twins"]
_HIDE = ["region", "axes", "extent", "seconds", "scratch_offset"]


def _storage(storage: Storage) -> str:
    if storage.space in (Space.ARGUMENT, Space.RESULT):
        return storage.name
    return f"{storage.name}@{storage.space.name.lower()}+{storage.position}"


def _span(span: Span) -> str:
    text = str(span)
    for depth in span.loops:
        text = text.replace(f"i{2 * depth + 1}", f"last{depth}").replace(f"i{2 * depth}", f"first{depth}")
    return text


def _order(order: LoopOrder) -> str:
    marks = {order.vector: f"x{order.lanes}", order.woven: ":woven"}
    return " ".join(f"i{axis}{marks.get(axis, '')}" for axis in order.axes) or "()"


def _folded(phase: Phase) -> list[str]:
    """A folded field is shown even when it is empty, so these are folded only where some step has them."""
    steps = [
        node for node in ir.walk(phase, enter=lambda node: isinstance(node, Phase | Loop)) if isinstance(node, Step)
    ]
    return _FOLD + [name for name in _RARE if any(getattr(step, name, ()) for step in steps)]


def format_plan(plan: Plan) -> str:
    formatters: dict[type, Any] = {**listing.formatters(plan.names), Storage: _storage, Span: _span, LoopOrder: _order}
    formatters[Twins] = lambda twins: f"{plan.names[twins.host]} with i{twins.pair[0]} and i{twins.pair[1]} swapped"
    trees = [
        ir.format_tree(phase, fold=_folded(phase), hide=_HIDE, fold_formatters=formatters) for phase in plan.phases
    ]
    return "\n".join([*listing.bindings(nodes.operations(plan.graph), plan.names), *trees])
