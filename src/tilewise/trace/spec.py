"""Arrays without contents, for `explain` and `compile`."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.trace import layout
from tilewise.trace.layout import Shape, Strides

Array = NDArray[Any]
DType = np.dtype[Any]


class Spec:
    """The shape, dtype and strides of an array. Make one with `tw.spec`."""

    __slots__ = ("__weakref__", "access", "base", "dtype", "offset_bytes", "shape", "source", "strides")

    def __init__(self, shape: Shape, dtype: DType, strides: Strides) -> None:
        self.shape = shape
        self.dtype = dtype
        self.strides = strides
        # The description of a view has the whole, the steps from there, and where its first element lies.
        self.base: Spec | None = None
        self.access: tuple[Any, ...] = ()
        self.offset_bytes = 0
        self.source: Any = None
        """Where the elements are, if in a file: see `files`."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        # Otherwise NumPy would take it for one element of an array of objects.
        raise TypeError(
            f"{self} has no contents. Give it to `explain` or `compile` as an argument, or inside a tuple, list, dict, "
            "dataclass or SimpleNamespace: in a global or another object it is not found."
        )

    def __repr__(self) -> str:
        return f"spec({self.shape}, {str(self.dtype)!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return (self.shape, self.dtype, self.strides) == (other.shape, other.dtype, other.strides)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype, self.strides))


Memory = Array | Spec
"""What holds a value: an array, or only its description when nothing is run."""


def whole_of(memory: Memory) -> Memory:
    """The spec that a spec is a view of. Anything else stands for itself."""
    return (memory.base or memory) if isinstance(memory, Spec) else memory


def spec(shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = np.float64) -> Spec:
    """Stand for a C-contiguous array in `explain` and `compile`. It may be far larger than the machine.

    >>> spec((10**6, 10**6), "float32").nbytes
    4000000000000
    """
    if isinstance(shape, np.ndarray) and (shape.ndim > 1 or shape.dtype.kind not in "iu"):
        raise TypeError("the shape of a spec is not the array itself. Write spec(x.shape, x.dtype), or just x.")
    if isinstance(dtype, int):
        raise TypeError(f"the shape of a spec is one argument. Write spec(({shape!r}, {dtype})).")
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"the shape of a spec is an integer or a sequence of integers, not {shape!r}.") from None
    if min(extents, default=0) < 0:
        raise ValueError(f"the shape of a spec cannot have a negative extent: {extents}.")
    element = np.dtype(dtype)
    return Spec(extents, element, layout.dense(extents, None, element.itemsize))


def describe(shape: Shape, dtype: DType) -> str:
    """An array as errors name it, such as `float64[20000, 3]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"
