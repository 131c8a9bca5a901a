"""NumPy's functions in terms of the tape's primitives. Importing this package fills `registry.HANDLERS`."""

from tilewise.trace.functions import (  # noqa: F401
    compositions,
    contractions,
    copies,
    counting,
    einsum,
    elementwise,
    indexing,
    joining,
    patterns,
    queries,
    reductions,
    scans,
    scatters,
    shortcuts,
    sorting,
    special,
    statistics,
    tiled,
    views,
    writes,
)
