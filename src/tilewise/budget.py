"""Plan in what is left of a budget, and word the error for one that is too small."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from tilewise.errors import Location, MemoryBudgetError
from tilewise.options import Options
from tilewise.units import format_budget, format_bytes

T = TypeVar("T")

PLAN_RESERVE_BYTES = 2**20
"""Left for tiles when a budget is suggested for a plan that has not been made."""

_ADVICE = "\nThe budget is "


def refusal(cause: str, budget_bytes: int, needed_bytes: int) -> MemoryBudgetError:
    """
    >>> print(refusal("f.py:3: it is too large.", 10**6, 2_450_000))
    f.py:3: it is too large.
    The budget is 1.0 MB. It would fit with memory="2.5MB".
    """
    advice = f'{_ADVICE}{format_bytes(budget_bytes)}. It would fit with memory="{format_budget(needed_bytes)}".'
    return MemoryBudgetError(cause + advice, needed_bytes)


def cause_of(error: MemoryBudgetError) -> str:
    """What `refusal` was given, for a caller that holds memory of its own and so has other figures to give."""
    return str(error).rpartition(_ADVICE)[0]


def left_in_steps(options: Options, held_bytes: int, steps: int) -> int:
    """What is left, rounded down to one of so many steps, so that work which holds about as much shares a plan."""
    left_bytes = options.memory - held_bytes
    return left_bytes - left_bytes % max(options.memory // steps, 1)


def plan_beside(
    plan: Callable[[Options], T], options: Options, held_bytes: int, steps: int, line: tuple[str, int]
) -> T:
    """Plan for `left_in_steps`, or else for all that is left. A refusal counts only what the plan needs."""
    cause, needed_bytes = f"{Location(*line)}: there is no room left to compute in.", PLAN_RESERVE_BYTES
    for memory in dict.fromkeys((left_in_steps(options, held_bytes, steps), options.memory - held_bytes)):
        try:
            if memory > 0:
                return plan(dataclasses.replace(options, memory=memory))
        except MemoryBudgetError as error:
            cause, needed_bytes = cause_of(error), error.needed_bytes
    raise refusal(cause, options.memory, needed_bytes)
