"""NumPy's functions in terms of the tape's primitives. Importing this package fills `registry.HANDLERS`."""

from tilewise.trace.functions import (
    contractions,
    copies,
    einsum,
    elementwise,
    indexing,
    joining,
    patterns,
    queries,
    reductions,
    scans,
    sorting,
    views,
    writes,
)

__all__ = [
    "contractions",
    "copies",
    "einsum",
    "elementwise",
    "indexing",
    "joining",
    "patterns",
    "queries",
    "reductions",
    "scans",
    "sorting",
    "views",
    "writes",
]
