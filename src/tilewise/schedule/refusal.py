"""The error for a budget that no plan fits."""

from tilewise import budget
from tilewise.errors import MemoryBudgetError
from tilewise.graph.nodes import Operation
from tilewise.schedule.plan import Plan
from tilewise.schedule.tiles import Choice
from tilewise.units import format_bytes


def refusal(least: Plan, choices: list[Choice], budget_bytes: int) -> MemoryBudgetError:
    """`least` is the plan with the least memory, and `choices` its nests."""
    value = _most_demanding(least, choices)
    where = f"{value.locations[-1]}: " if value.locations else ""
    what = f"{value.dtypes[-1]}{list(value.shape)} and what it depends on"
    cause = f"{where}the least memory found for {what} is {format_bytes(least.peak_bytes)}."
    return budget.refusal(cause, budget_bytes, least.peak_bytes)


def _most_demanding(least: Plan, choices: list[Choice]) -> Operation:
    """The largest stored intermediate, or the value with the largest tile if its nest takes more."""
    results = {output.value for output in least.graph.outputs}
    demands: dict[Operation, int] = {}
    for skeleton, _, estimate in choices:
        demands[estimate.largest[0].value if estimate.largest else skeleton.nest.roots[0]] = estimate.nbytes
        demands |= {root: root.size * root.element_bytes for root in skeleton.nest.roots if root not in results}
    return max(demands, key=demands.__getitem__)
