"""The front end: a recorder that any array library can write to, and the lazy arrays that record NumPy's operations.

The `recorder` is public, and so is `forest`, from `graphs`. In the order in which a call meets them, the others are:

    routing, kinds                  whether to trace at all, and which arguments can be
    boundary, trees                 arguments in and results out, through the user's containers
    lazy, storage, selection        the arrays: their face, their elements, and `x[mask]`; with `flags` and `printing`
    call, registry                  the dispatch of their operations, and `templates` for those that were met before
    functions/                      NumPy's functions, in terms of `primitives` and `placement`
    reach/, constants               those functions without a lazy argument, in the call's own packages
    breaks, elements                the rest of NumPy, and loops over single elements; `inference` foresees a break
    ranges, limits                  errors that depend on computed integers
    activity                        what a gradient keeps on the tape
    evaluation/                     what to compute and what to keep, under the budget
    feeds                           the memory that is read; `files`, `formats` and `datasets` for what lies in files
    segment, encoding               from the tape to a graph
    cost                            whether NumPy would be sooner
    cache, recompiles               from a graph to its code

`ahead/` takes the same steps without values, for `explain`, `compile` and `export`, with a `spec` for each array.
It also spares the tracing of repeated calls, where `purity` allows.
All of them lean on `layout` for NumPy's rules of strides, `location` for the user's line, `errstate` and
`namespaces`.
"""

from tilewise.trace import functions as _functions  # noqa: F401  Importing them registers them.
from tilewise.trace import placement as _placement  # noqa: F401
from tilewise.trace.graphs import forest
from tilewise.trace.recorder import Op, OpOutput, Tracer, current_tracer, op_scope, set_current_tracer

__all__ = ["Op", "OpOutput", "Tracer", "current_tracer", "forest", "op_scope", "set_current_tracer"]
