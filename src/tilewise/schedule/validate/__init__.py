"""Check a plan before it runs, sharing no logic with the search that made it.

The time is about linear in the number of steps, and does not depend on extents or on trip counts.

Proved for all iterations, from the form of the plan:

- Each read follows writes of the same value, in the same iteration of every loop that they share. Accumulation
  follows a `Clear` that lies outside all loops over its terms, and panels were packed for the very tile at hand.
- Those writes, over their own loops, cover one box, with each point and each term of a reduction exactly once, orbits
  included. For a result the box is the whole array. All partial results are cleared, and all are merged.
- No two tasks of a phase write the same shared bytes, and nothing writes to an argument. Where a result shares memory
  with one, no byte is read after it has been written. Nor is a value that a result's memory holds for a while.
- Twins, which run as one loop, are neighbours, and have the same tiles the other way round.
- Each buffer's elements are distinct and lie within its bytes. Storages that are live together do not overlap. They
  lie within their thread's area or the arena, and the arena within the budget.

The rest are inequalities between indices: that a region lies within its axis and its `extents`, a write within its
buffer and within what was cleared, and a read within the written box. Unless the two sides are the same expression,
they are evaluated on the first two and the last two iterations of each loop that they depend on, in up to 256
combinations. That is a proof for affine indices under at most four loops of constant span, since their extremes lie
there. With divisions or clamps, or loops whose span moves, or more loops, it is a sample.

The graph is taken as given: that fusing and simplifying kept its meaning, and that an index with a division or
a lookup stays within its value. So are each step's inner loop order and the generated code.
"""

from tilewise.schedule.plan import Plan
from tilewise.schedule.validate.faults import InvalidPlanError
from tilewise.schedule.validate.flow import check_flow
from tilewise.schedule.validate.guests import check_guests
from tilewise.schedule.validate.memory import check_arena
from tilewise.schedule.validate.overwrites import check_overwrites
from tilewise.schedule.validate.successions import check_successions

__all__ = ["InvalidPlanError", "validate"]


def validate(plan: Plan) -> None:
    """Raise `InvalidPlanError` for the first fault found, or `OverwriteError` if results need memory of their own."""
    check_flow(plan)
    check_guests(plan)
    check_successions(plan)
    check_arena(plan)
    check_overwrites(plan)
