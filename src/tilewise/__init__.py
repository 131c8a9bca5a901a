"""Compile unchanged NumPy code to fused native code that runs within a memory budget."""

from tilewise import ir, schedule, trace
from tilewise.errors import Error, GraphBreakError, MemoryBudgetError
from tilewise.jit import einsum, jit
from tilewise.options import options
from tilewise.schedule.report import Report
from tilewise.schedule.work_warning import RecomputeWarning
from tilewise.trace.executable import Executable
from tilewise.trace.spec import spec

__version__ = "0.1.0"

__all__ = [
    "Error",
    "Executable",
    "GraphBreakError",
    "MemoryBudgetError",
    "RecomputeWarning",
    "Report",
    "__version__",
    "einsum",
    "ir",
    "jit",
    "options",
    "schedule",
    "spec",
    "trace",
]
