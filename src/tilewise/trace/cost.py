"""What it takes NumPy to run a segment, and how much of that compiled code could save."""

import math
from typing import Any, NamedTuple

import numpy as np

from tilewise.trace.layout import Shape
from tilewise.trace.primitives import PRIMITIVES, Labels, Site
from tilewise.trace.segment import Structure, result_types

_BLAS_CHARACTERS = "fdFD"

_BLAS_TERMS = 256
"""So many terms of a product that BLAS does count as one element operation.

BLAS is threaded and about as fast as compiled code, which has the fixed cost of a traced call to make up for. With
this the default `min_work` is a product of some milliseconds, beside which that cost does not show.
"""
_BLAS_CALL = 128
"""The element operations that NumPy does in the time that it takes to call BLAS, as it does for each of a stack."""

_STREAMED = frozenset(
    {"add", "subtract", "multiply", "divide", "negative", "absolute", "square", "maximum", "minimum", "cast"}
    | {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "sum", "max", "min", "argmax", "argmin"}
)
"""NumPy does these at the speed of memory, in rows of `_LONG_ROW` or more. Alone, one can gain only from threads."""
_LONG_ROW = 64
_STREAMED_ELEMENTS = 8
"""So many elements of such an operation then count as one element operation."""


class Cost(NamedTuple):
    work: int
    """In element operations."""
    avoidable_work: int
    """The same, with little for what NumPy does as well as compiled code."""
    operations: int
    scratch_bytes: int
    axes: int
    """The most that a feed or a result has, with one for the parts of a complex number."""


def measure(structure: Structure) -> Cost:
    shapes = [shape for shape, _, _ in structure.feeds] + [()] * len(structure.scalars)
    work = avoidable_work = operations = scratch_bytes = 0
    results, streams = dict(structure.results), False
    for name, operands, attributes, shape, dtype in structure.steps:
        given, named = [shapes[i] for i in operands], dict(attributes)
        count = avoidable = elements = PRIMITIVES[name].work(Site(shape, dtype), *given, **named)
        if name == "einsum" and dtype.char in _BLAS_CHARACTERS and _is_for_blas(given, **named):
            touched = sum(map(math.prod, (*given, shape)))  # NumPy may have to copy the operands.
            stored = 0 if len(shapes) in results else math.prod(shape)  # Fusion could save an intermediate.
            avoidable, elements = min(count, _beside_blas(count, given, **named) + stored), min(count, touched)
        if count:
            row = max(given, key=math.prod, default=())[-1:]
            streams = name in _STREAMED and dtype.char != "e" and row >= (_LONG_ROW,)
        shapes.append(shape)
        work += count
        avoidable_work += avoidable
        operations += count > 0
        scratch_bytes += elements * dtype.itemsize
    if operations == 1 and streams:
        avoidable_work //= _STREAMED_ELEMENTS
    # NumPy needs all of a file's feed in memory, however little of it is used.
    loaded_bytes = sum(medium.pass_bytes for _, medium in structure.media[0]) if structure.media else 0
    ends = [*(feed[:2] for feed in structure.feeds), *result_types(structure)]
    axes = max((len(shape) + (dtype.kind == "c") for shape, dtype in ends), default=0)
    loading = loaded_bytes // 8
    return Cost(work + loading, avoidable_work + loading, operations, scratch_bytes + loaded_bytes, axes)


def _is_for_blas(shapes: list[Shape], labels: Labels, numpy: tuple[Any, ...], **hints: object) -> bool:
    """Whether NumPy hands a product of floats to BLAS. `numpy` is the user's function, and then its keywords."""
    function, *keywords = numpy
    if len(shapes) != 2 or not set(labels[0]).intersection(labels[1]).difference(labels[2]):
        return False
    if function is np.einsum:
        return bool(dict(keywords).get("optimize"))
    return max(map(len, shapes)) <= 2 or function not in (np.dot, np.inner)


def _beside_blas(terms: int, shapes: list[Shape], labels: Labels, numpy: tuple[Any, ...], **hints: object) -> int:
    """The avoidable work of such a product: NumPy's loop over a stack, or its copies of tensors into matrices."""
    extents = {name: n for each in zip(labels, shapes, strict=False) for name, n in zip(*each, strict=True) if n != 1}
    if numpy[0] is np.matmul:  # Its own axes are labelled 0, 1 and 2.
        stack, copied = [name for name in labels[2] if name > 2], 0
    else:
        stack = [name for name in labels[2] if name in labels[0] and name in labels[1]]
        copied = sum(math.prod(shape) for shape in shapes if len(shape) > 2)
    calls = math.prod(extents.get(name, 1) for name in stack)
    return terms // _BLAS_TERMS + calls * _BLAS_CALL + copied
