"""Native types as bindings see them: the classifier's byte facts, with what each field holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewise.layout import Field, TypeFacts


@dataclass(frozen=True)
class Scalar:
    """A bool, an integer, a float32 or a float64 by its name in NumPy, or a `char` of text."""

    name: str

    @property
    def size(self) -> int:
        return 1 if self.name == "char" else np.dtype(self.name).itemsize


@dataclass(frozen=True)
class Pointer:
    target: Scalar | None = None


@dataclass(frozen=True)
class Named:
    """Another type, held by value."""

    key: str


@dataclass(frozen=True)
class Repeated:
    item: "Content"
    count: int


Content = Scalar | Pointer | Named | Repeated


@dataclass(frozen=True)
class Member(Field):
    """`content` is None where no language here has a type for it, as for a float16. Accessors then give its bytes."""

    content: Content | None = None
    writable: bool = True


@dataclass(frozen=True)
class NativeType(TypeFacts):
    """An object lives on another library's heap, so it is reached only through pointers. Any other type is a value."""

    fields: Sequence[Member]
    is_object: bool = False
    dtype: "np.dtype[np.void] | None" = None
    """Of a record."""


def words(size: int, alignment: int) -> Content:
    """Bytes whose meaning is not known, in their alignment."""
    width = alignment if alignment in (2, 4, 8) and size % alignment == 0 else 1
    return Repeated(Scalar(f"uint{8 * width}"), size // width)
