"""The front end: a recorder that any array library can write to, and the lazy arrays that record NumPy's operations.

The recorder and `forest` are public. In the order in which a call meets them, the other modules are:

    routing                     whether to trace at all
    boundary                    arguments in, results out
    lazy, call, selection       the arrays, and the dispatch of their operations
    functions                   NumPy's functions in terms of `primitives` and `placement`
    reach, constants            those functions without a lazy argument, in the call's own packages
    breaks                      the rest of NumPy
    ranges, limits              errors that depend on computed integers
    cuts, activity              where a long loop is cut, and what a gradient keeps on the tape
    evaluator, feeds, windows   what to compute and what to keep, under the budget
    files, formats, datasets    feeds and destinations that lie in files
    writeback, stages, script   writes that go straight into memory, and `reruns` for those of a loop
    sorts, capacity             which sorts compile, and what is too large to
    segment, encoding, cache    from the tape to a graph, and from a graph to its code

`preview`, `executable` and `replay` take the same steps without values. `exporting`, `staging` and `outlines` describe
an executable as a native library.
"""

from tilewise.trace import functions as _functions  # noqa: F401  Importing them registers them.
from tilewise.trace import placement as _placement  # noqa: F401
from tilewise.trace.graphs import forest
from tilewise.trace.recorder import Op, OpOutput, Tracer, current_tracer, op_scope, set_current_tracer

__all__ = ["Op", "OpOutput", "Tracer", "current_tracer", "forest", "op_scope", "set_current_tracer"]
