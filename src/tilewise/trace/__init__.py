"""The front end: a recorder that any array library can write to, and the lazy arrays that record NumPy's operations.

The recorder and `forest` are public. In the order in which a call meets them, the other modules are:

    routing             whether to trace at all
    boundary            arguments in, results out
    lazy, call          the arrays, and the dispatch of their operations
    functions           NumPy's functions in terms of `primitives`
    reach, constants    those functions without a lazy argument, in the call's own packages
    breaks              the rest of NumPy
    evaluator, feeds    what to compute and what to keep, under the budget
    sorts               which sorts compile
    segment, cache      from the tape to a graph, and from a graph to its code

`preview`, `executable` and `replay` take the same steps without values.
"""

from tilewise.trace import functions as _functions  # noqa: F401  Importing them registers them.
from tilewise.trace import placement as _placement  # noqa: F401
from tilewise.trace.graphs import forest
from tilewise.trace.recorder import Op, OpOutput, Tracer, current_tracer, op_scope, set_current_tracer

__all__ = ["Op", "OpOutput", "Tracer", "current_tracer", "forest", "op_scope", "set_current_tracer"]
