"""Warn where a budget makes a plan repeat much of its work, and find a budget that would not."""

import math
import warnings
from collections.abc import Callable

from tilewise.errors import Location, MemoryBudgetError
from tilewise.graph import nodes
from tilewise.schedule.plan import Plan
from tilewise.schedule.work import Work, count_work, recompute
from tilewise.units import format_budget, format_bytes, parse_bytes

MOST_RECOMPUTE = 4

_CLOSE_TO_BEST = 1.5
_ROOM_FOR_TILES_BYTES = 2**28
_LARGEST_BUDGET_BYTES = 10**17


class RecomputeWarning(UserWarning):
    """To fit its budget, a plan does more than four times the program's work. `better_bytes` would avoid that."""

    better_bytes: int


def warn_of_recomputation(plan: Plan, replan: Callable[[int], Plan]) -> None:
    """`replan` plans the same graph for another budget. If no budget helps, there is nothing for the user to do."""
    work = count_work(plan)
    if _ratio(work) <= MOST_RECOMPUTE or (found := _better_budget(plan, replan)) is None:
        return
    better_bytes, better_ratio = found
    value = max(nodes.operations(plan.graph), key=lambda v: work.flops_of[v] * (1 - 1 / (work.times_computed(v) or 1)))
    warning = RecomputeWarning(
        f"to fit in {format_bytes(plan.budget_bytes)}, recomputing takes {_ratio(work):,.1f} times the work of the "
        f"program as written: {value.dtypes[0]}{list(value.shape)} is computed {work.times_computed(value):,.1f} "
        f'times. With memory="{format_budget(better_bytes)}" it would take {better_ratio:.1f} times the work.'
    )
    warning.better_bytes = better_bytes
    # The line that made the value has long returned, so no `stacklevel` leads to it.
    warnings.warn_explicit(warning, RecomputeWarning, *(value.locations or [Location("<tilewise>", 0)])[-1])


def recomputes_much(plan: Plan) -> bool:
    return _ratio(count_work(plan)) > MOST_RECOMPUTE


def _ratio(work: Work) -> float:
    return recompute(work.flops, work.needed_flops)


def _better_budget(plan: Plan, replan: Callable[[int], Plan]) -> tuple[int, float] | None:
    """A budget that does nearly as well as an ample one, at most about twice one that does not; and its ratio.

    Halving the gap between their logarithms takes at most seven plans.
    """

    def ratio_at(budget_bytes: int) -> float:
        try:
            return _ratio(count_work(replan(budget_bytes)))
        except MemoryBudgetError:
            return math.inf

    stored_bytes = sum(value.size * value.element_bytes for value in nodes.operations(plan.source))
    low, high = plan.budget_bytes, _round(min(2 * stored_bytes + _ROOM_FOR_TILES_BYTES, _LARGEST_BUDGET_BYTES))
    if high <= low or (best := ratio_at(high)) > MOST_RECOMPUTE:
        return None
    goal = min(_CLOSE_TO_BEST * best, MOST_RECOMPUTE)
    while high > 2 * low + 1:
        middle = _round(math.isqrt(low * high) + 1)
        if (ratio := ratio_at(middle)) <= goal:
            high, best = middle, ratio
        else:
            low = middle
    return high, best


def _round(count_bytes: int) -> int:
    """Plans do not improve steadily with the budget, so the one that is tried must be the one that is printed."""
    return parse_bytes(format_budget(count_bytes))
