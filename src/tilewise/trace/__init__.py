"""The front end: a recorder that any array library can write to, and the lazy arrays that record NumPy's operations.

The recorder and `forest` are public. In the order in which a call meets them, the other modules are: `routing` (whether to
trace), `boundary` (arguments and results), `lazy` and `call` (the arrays and their dispatch), `functions` (NumPy in
terms of `primitives`), `breaks` (the rest of NumPy), `evaluator` (what to compute, under the budget), `segment` (from
the tape to a graph) and `cache`. `preview` and `executable` do the same without values.
"""

from tilewise.trace import functions as _functions  # noqa: F401  Importing them registers them.
from tilewise.trace.graphs import forest
from tilewise.trace.recorder import Op, OpOutput, Tracer, current_tracer, op_scope, set_current_tracer

__all__ = ["Op", "OpOutput", "Tracer", "current_tracer", "forest", "op_scope", "set_current_tracer"]
