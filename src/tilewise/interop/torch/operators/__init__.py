"""The ATen operators that compile. Each is a short composition of `values`, with the parameters of its schema."""

from tilewise.interop.torch.operators import (  # noqa: F401  Importing them registers them.
    attention,
    elementwise,
    indexing,
    products,
    random,
    reductions,
    views,
    windows,
)
from tilewise.interop.torch.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
