"""Compile unchanged NumPy code to fused native code that runs within a memory budget.

Importing it loads no stage of the compiler. A public name that needs one goes in `_LAZY`, in the imports for type
checkers, and in `__all__`.
"""

import importlib
from typing import TYPE_CHECKING

from tilewise.errors import Error, ExportError, GraphBreakError, MemoryBudgetError, RecompileWarning
from tilewise.gradients import grad, value_and_grad, vjp
from tilewise.jit import einsum, jit
from tilewise.options import cluster_spec, options
from tilewise.runtime import locks as _locks
from tilewise.runtime import thread_limit as _thread_limit
from tilewise.version import VERSION as __version__  # noqa: N811

_LAZY = {
    "Executable": "tilewise.trace.ahead.executable:Executable",
    "RecomputeWarning": "tilewise.schedule.work_warning:RecomputeWarning",
    "Report": "tilewise.schedule.report:Report",
    "formula": "tilewise.trace.reach.formulas:formula",
    "ir": "tilewise.ir",
    "layout": "tilewise.layout",
    "load": "tilewise.loading:load",
    "schedule": "tilewise.schedule",
    "spec": "tilewise.trace.spec:spec",
    "trace": "tilewise.trace",
}

if TYPE_CHECKING:
    from tilewise import ir, layout, schedule, trace
    from tilewise.loading import load
    from tilewise.schedule.report import Report
    from tilewise.schedule.work_warning import RecomputeWarning
    from tilewise.trace.ahead.executable import Executable
    from tilewise.trace.reach.formulas import formula
    from tilewise.trace.spec import spec
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
        module, _, attribute = _LAZY[name].partition(":")
        # A module that is being imported may ask for a package, and must not wait for a thread that waits for it.
        if attribute:
            _locks.require(module)
        found = importlib.import_module(module)
        globals()[name] = getattr(found, attribute) if attribute else found
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_LAZY})


__all__ = [
    "Error",
    "Executable",
    "ExportError",
    "GraphBreakError",
    "MemoryBudgetError",
    "RecompileWarning",
    "RecomputeWarning",
    "Report",
    "__version__",
    "cluster_spec",
    "einsum",
    "formula",
    "grad",
    "ir",
    "jit",
    "layout",
    "load",
    "options",
    "schedule",
    "spec",
    "trace",
    "value_and_grad",
    "vjp",
]

_thread_limit.register()
