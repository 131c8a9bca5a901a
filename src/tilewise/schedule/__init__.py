"""From a graph, a budget and a target to a plan.

The names here are public: they say what may sit inside which tile loop, and in how many passes.
"""

from tilewise.schedule.legality import CellLegality, LegalitySchedule, Role, TilePolicy, analyze_legality, cells_of
from tilewise.schedule.order import OrderedSchedule, build_ordered_schedule

__all__ = [
    "CellLegality",
    "LegalitySchedule",
    "OrderedSchedule",
    "Role",
    "TilePolicy",
    "analyze_legality",
    "build_ordered_schedule",
    "cells_of",
]
