"""What `explain` returns."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.schedule.listing import format_plan
from tilewise.schedule.plan import Plan


class Break(NamedTuple):
    """A place where NumPy ran instead of compiled code."""

    file: str
    line: int
    reason: str


class Report:
    """The plans of one call."""

    def __init__(self, plans: Sequence[Plan], breaks: Sequence[Break], stopped: str | None = None, held_bytes: int = 0) -> None:
        self.plans, self.breaks, self.stopped = tuple(plans), tuple(breaks), stopped
        self.peak_bytes = held_bytes + max((plan.peak_bytes for plan in plans), default=0)
        self.result_bytes = sum(output.nbytes for plan in plans[-1:] for output in plan.graph.outputs)

    def __str__(self) -> str:
        return "\n".join(map(format_plan, self.plans))
