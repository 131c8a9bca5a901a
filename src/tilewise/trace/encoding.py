"""How NumPy's arrays appear to a graph, whose values are real, native and at least as wide as float32.

| In NumPy | In memory, to the graph | As a value |
| --- | --- | --- |
| complex | A real array with a last axis for the parts | A `Pair` |
| float16 | uint16 | float32, rounded after each operation |
| Another byte order | The native dtype | Swapped as it is read and written |
| Records | One input for each field of numbers | A dict by the names of the fields |
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewise.errors import Location
from tilewise.graph import build
from tilewise.graph import complex as cx
from tilewise.graph.complex import Pair
from tilewise.graph.nodes import Output
from tilewise.graph.scalar import DTYPES
from tilewise.graph.view import View
from tilewise.trace import layout
from tilewise.trace.layout import Shape, Strides
from tilewise.trace.spec import Array, DType

COMPILED_DTYPES: dict[DType, str] = {
    dtype: "float32" if name == "float16" else name
    for name in (*DTYPES, *cx.PART_DTYPES, "float16")
    for dtype in (np.dtype(name), np.dtype(name).newbyteorder())
}
"""With the names of their values' dtypes. Asking a dtype for its name costs more than tracing an operation."""

PART_DTYPES: dict[DType, DType] = {
    whole: np.empty(0, whole).real.dtype for whole in COMPILED_DTYPES if whole.kind == "c"
}

_STORED_AS: dict[DType, DType] = {
    dtype: stored
    for dtype in COMPILED_DTYPES
    if (stored := np.dtype("uint16") if dtype.char == "e" else PART_DTYPES.get(dtype, dtype).newbyteorder("=")) != dtype
}


class Piece(NamedTuple):
    """The part of an array's memory that one input of a graph reads, `offset_bytes` from its first element."""

    shape: Shape
    dtype: str
    strides: Strides
    offset_bytes: int = 0


def pieces(shape: Shape, dtype: DType, strides: Strides, offset_bytes: int = 0) -> Iterator[Piece]:
    """The inputs that stand for one array, in order."""
    if dtype.names is not None:
        for name in dtype.names:
            field, start = dtype.fields[name][:2]  # type: ignore[index]
            inner = layout.dense(field.shape, None, field.base.itemsize)
            yield from pieces(shape + field.shape, field.base, strides + inner, offset_bytes + start)
    elif dtype in COMPILED_DTYPES:
        if dtype.kind == "c":
            shape, strides = (*shape, 2), (*strides, dtype.itemsize // 2)
        yield Piece(shape, _STORED_AS.get(dtype, dtype).name, strides, offset_bytes)


def arguments(arrays: Iterable[Array]) -> list[Array]:
    """The `pieces` of each array, as views."""
    views = []
    for array in arrays:
        if (dtype := array.dtype) in COMPILED_DTYPES:
            views.append(as_stored(array))
        elif dtype.names is not None:
            views += arguments(array[name] for name in dtype.names)
    return views


def is_plain(dtype: DType) -> bool:
    """Whether an array of it is its own one piece."""
    return dtype in COMPILED_DTYPES and dtype not in _STORED_AS


def as_stored(array: Array) -> Array:
    """The one piece of an array of numbers."""
    if (stored := _STORED_AS.get(array.dtype)) is None:
        return array
    return (array[..., None] if array.dtype.kind == "c" else array).view(stored)


def from_stored(array: Array, dtype: DType) -> Array:
    """The inverse of `as_stored`."""
    if dtype not in _STORED_AS:
        return array
    return array.view(dtype)[..., 0] if dtype.kind == "c" else array.view(dtype)


def decode(dtype: DType, inputs: Iterator[View]) -> Any:
    """The value of an array, from the next of the `inputs` that stand for its pieces."""
    if dtype.names is not None:
        return {name: decode(dtype[name].base, inputs) for name in dtype.names}
    if dtype not in COMPILED_DTYPES:
        return None
    view = next(inputs)
    view = view if dtype.isnative else build.apply("byteswap", view)
    return Pair.of(view) if dtype.kind == "c" else build.apply("from_half", view) if dtype.char == "e" else view


def literal(scalar: Any) -> View | Pair:
    if scalar.dtype.kind == "c":
        dtype = COMPILED_DTYPES[PART_DTYPES[scalar.dtype]]
        return Pair(build.literal(scalar.real, dtype), build.literal(scalar.imag, dtype))
    return build.literal(scalar, COMPILED_DTYPES[scalar.dtype])


def output(value: View | Pair, dtype: DType, strides: Strides, location: Location | None) -> Output:
    if isinstance(value, Pair):
        value, strides = value.interleaved(location), (*strides, dtype.itemsize // 2)
    if dtype.char == "e":
        value = build.apply("to_half", value, location=location)
    if not dtype.isnative:
        value = build.apply("byteswap", value, location=location)
    return build.strided_output(value, strides, location)
