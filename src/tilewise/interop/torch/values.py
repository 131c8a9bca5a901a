"""Arrays that are being recorded, and the tape's primitives as their methods.

Each operation goes through the hooks of this thread's tracer, which is a `Recording`. PyTorch has checked the shapes
and chosen the dtypes already, so nothing is checked or promoted here: a Python number takes the other operand's dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewise.graph.build import position_dtype
from tilewise.graph.scalar import OPS
from tilewise.trace.layout import Order, Shape, broadcast
from tilewise.trace.recorder import Tracer, current_tracer, op_scope
from tilewise.trace.spec import DType

BOOL, INT64, UINT32, FLOAT32 = map(np.dtype, ("bool", "int64", "uint32", "float32"))

Number: TypeAlias = bool | int | float


class Recording(Tracer):
    """A tracer that is told which node of a graph it is recording."""

    def __init__(self) -> None:
        super().__init__()
        self.line = ("", 0)
        self.result_dtype: DType = FLOAT32
        """What the node's first result is computed in."""
        self.symbolic = False
        """Whether the node depends on a length that may change between calls."""

    def on_op_enter(self, name: str, device: Any, dtype: Any, shape: Sequence[int]) -> None:
        super().on_op_enter(name, device, dtype, shape)
        node = next(reversed(self.tape))
        self.tape[node] = (*self.tape[node][:5], self.line)


def recording() -> Recording:
    tracer = current_tracer()
    assert isinstance(tracer, Recording)
    return tracer


class VaryingInt(int):
    """A number that may differ in the next call, and so is not to be compiled into code."""


class VaryingFloat(float):
    """As `VaryingInt`."""


def varying(number: Any) -> Any:
    return {int: VaryingInt, float: VaryingFloat}.get(type(number), lambda same: same)(number)


def from_lengths(number: Number) -> Any:
    """Mark a number that was worked out from the lengths of the node's axes."""
    return varying(number) if recording().symbolic else number


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: apply(name, other, self) if reflected else apply(name, self, other)


class Value:
    """An array without contents. `order` is how its axes had best lie in memory, if that is not as in C."""

    __slots__ = ("__weakref__", "dtype", "order", "shape")

    def __init__(self, shape: Sequence[int], dtype: DType, order: Order | None = None) -> None:
        self.shape: Shape = tuple(map(int, shape))
        self.dtype, self.order = dtype, order

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        """PyTorch lets a tensor without axes be given 0 or -1."""
        return dim % max(self.ndim, 1)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __rshift__, equals = _operator("right_shift"), _operator("equal")

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __invert__(self) -> Value:
        return apply("invert", self)

    def cast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return _in_order([self], lambda x: record("cast", [x], x.shape, dtype))

    # Views.

    def transpose(self, axes: Sequence[int]) -> Value:
        axes = tuple(axes)
        if axes == tuple(range(self.ndim)):
            return self
        result = record("transpose", [self], [self.shape[axis] for axis in axes], self.dtype, axes=axes)
        return result if self.order is None else result.lying(tuple(map(axes.index, self.order)))

    def lying(self, order: Order | None) -> Value:
        """Set the `order` of a value that has just been made."""
        self.order = None if order == tuple(range(self.ndim)) else order
        return self

    def move(self, source: int, destination: int) -> Value:
        axes = [axis for axis in range(self.ndim) if axis != source % self.ndim]
        axes.insert(destination % self.ndim, source % self.ndim)
        return self.transpose(axes)

    def reshape(self, shape: Sequence[int]) -> Value:
        return self if tuple(shape) == self.shape else record("reshape", [self], shape, self.dtype)

    def broadcast(self, shape: Sequence[int]) -> Value:
        return self if tuple(shape) == self.shape else record("broadcast", [self], shape, self.dtype)

    def along(self, axis: int, rank: int) -> Value:
        """A vector, as one of `rank` axes."""
        return self.reshape([self.size if each == axis else 1 for each in range(rank)])

    def box(self, key: Sequence[range]) -> Value:
        if tuple(key) == tuple(map(range, self.shape)):
            return self
        return record("slice", [self], list(map(len, key)), self.dtype, key=tuple(key)).lying(self.order)

    def slice(self, axis: int, positions: range) -> Value:
        return self.box([positions if each == axis else range(n) for each, n in enumerate(self.shape)])

    def windows(self, axes: Sequence[int], spans: Sequence[int]) -> Value:
        """As `np.lib.stride_tricks.sliding_window_view`."""
        shape = [n - spans[axes.index(axis)] + 1 if axis in axes else n for axis, n in enumerate(self.shape)]
        return record("window", [self], (*shape, *spans), self.dtype, axes=tuple(axes))

    # The rest.

    def reduce(self, reducer: str, axes: Collection[int], keep: bool = False) -> Value:
        axes = tuple(sorted(axis % self.ndim for axis in axes)) if self.ndim else ()
        dtype = INT64 if reducer.startswith("arg") else self.dtype
        shape = [1 if axis in axes else n for axis, n in enumerate(self.shape) if keep or axis not in axes]
        if not axes:
            return full((), 0, dtype) if reducer.startswith("arg") else self
        return record(reducer, [self], shape, dtype, axes=axes)

    def sum(self, axes: Collection[int], keep: bool = False) -> Value:
        return self.reduce("sum", axes, keep)

    def count(self, axes: Collection[int]) -> int:
        """The number of terms of a reduction."""
        return from_lengths(math.prod(self.shape[axis] for axis in axes if self.ndim))  # type: ignore[no-any-return]

    def mean(self, axes: Collection[int], keep: bool = False) -> Value:
        return self.sum(axes, keep) / self.count(axes)

    def updated(self, box: Sequence[range], new: Value) -> Value:
        new = new.broadcast(list(map(len, box)))
        axes = self.order or new.order or tuple(range(self.ndim))
        old, new, moved = self.transpose(axes), new.transpose(axes), tuple(box[axis] for axis in axes)
        return restored(record("update", [old, new], old.shape, self.dtype, box=moved), axes)

    def padded(self, widths: Sequence[tuple[int, int]], fill: Number) -> Value:
        """With `fill` before and after each axis. A negative width crops."""
        pairs = list(zip(widths, self.shape, strict=True))
        shape = [before + n + after for (before, after), n in pairs]
        kept = [range(n)[max(-before, 0) : max(n + min(after, 0), 0)] for (before, after), n in pairs]
        if not all(kept):
            return full(shape, fill, self.dtype)
        if list(map(len, kept)) == shape:
            return self.box(kept)
        box = [range(k.start + before, k.stop + before) for k, (before, _) in zip(kept, widths, strict=True)]
        return full(shape, fill, self.dtype).updated(box, self.box(kept))


Operand: TypeAlias = Value | Number


class Parameter(Value):
    """A number that reaches the code as an argument."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        super().__init__((), array.dtype)
        self.array = array


def record(name: str, operands: Sequence[Value], shape: Sequence[int], dtype: DType, **attributes: Any) -> Value:
    """Put one of the tape's primitives on the tape."""
    result = Value(shape, dtype)
    with op_scope(name, "cpu", dtype, result.shape) as op:
        for key, value in attributes.items():
            op.set_attr(key, value)
        op.set_io(operands, result)
    return result


def constant(number: Operand, dtype: DType) -> Value:
    if isinstance(number, Value):
        return number.cast(dtype)
    varies = isinstance(number, VaryingInt | VaryingFloat)
    with np.errstate(all="ignore"):
        array = np.array(int(number) if isinstance(number, VaryingInt) else number).astype(dtype)
    return Parameter(array) if varies else record("constant", [], (), dtype, value=array[()])


def full(shape: Sequence[int], number: Operand, dtype: DType) -> Value:
    return constant(number, dtype).broadcast(shape)


def iota(extent: int) -> Value:
    return record("iota", [constant(0, INT64)], (extent,), INT64, start=0, step=1)


def positions(shape: Shape, axis: int) -> Value:
    """Each element's position along `axis`."""
    return iota(shape[axis]).cast(np.dtype(position_dtype(shape[axis]))).along(axis, len(shape))


def apply(name: str, *operands: Operand) -> Value:
    """One of the graph's scalar operations."""
    conditions = OPS[name].conditions
    dtype = next((x.dtype for x in operands[conditions:] if isinstance(x, Value)), recording().result_dtype)
    values = [constant(x, BOOL if place < conditions else dtype) for place, x in enumerate(operands)]
    result = np.dtype(OPS[name].returns or dtype)
    return _in_order(values, lambda *xs: record(name, xs, broadcast(*(x.shape for x in xs)), result))


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return apply("where", condition, chosen, otherwise)


def _in_order(operands: Sequence[Value], make: Callable[..., Value]) -> Value:
    """An elementwise result lies as its operands do. The scheduler's first guess is an operation's last axis."""
    rank = max(x.ndim for x in operands)
    axes = next((x.order for x in operands if x.order and x.ndim == rank), None)
    if axes is None:
        return make(*operands)
    moved = [x.reshape((1,) * (rank - x.ndim) + x.shape).transpose(axes) if x.ndim else x for x in operands]
    return restored(make(*moved), axes)


def restored(moved: Value, axes: Sequence[int]) -> Value:
    """The value whose transpose by `axes` is `moved`, which has just been made and had best lie as in C."""
    return moved.transpose([axes.index(axis) for axis in range(len(axes))]).lying(tuple(axes))


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    first = pieces[0]
    shape = [sum(x.shape[axis] for x in pieces) if each == axis else n for each, n in enumerate(first.shape)]
    axes = first.order or tuple(range(first.ndim))
    moved = [x.transpose(axes) for x in pieces]
    return restored(record("concatenate", moved, [shape[a] for a in axes], first.dtype, axis=axes.index(axis)), axes)


def einsum(subscripts: str, *operands: Value) -> Value:
    names = subscripts.replace("->", ",").split(",")
    letters = list(dict.fromkeys("".join(names)))
    extents: dict[str, int] = {}
    for name, operand in zip(names, operands, strict=False):
        extents |= {letter: n for letter, n in zip(name, operand.shape, strict=True) if extents.get(letter, 1) == 1}
    labels = tuple(tuple(map(letters.index, name)) for name in names)
    shape = [extents[letter] for letter in names[-1]]
    return record("einsum", operands, shape, operands[0].dtype, labels=labels, numpy=(np.einsum,))


def gather(table: Value, chosen: Sequence[Value]) -> Value:
    """`table[*chosen]`."""
    leading = broadcast(*(each.shape for each in chosen))
    operands = [table, *(each.cast(INT64).broadcast(leading) for each in chosen)]
    return record("gather", operands, leading + table.shape[len(chosen) :], table.dtype)


def scatter(reducer: str, extent: int, bins: Value, terms: Value) -> Value:
    """`result[j, ...]` reduces those of `terms[i, ...]` that have `bins[i, ...] == j`."""
    operands = [bins.cast(INT64).broadcast(terms.shape), terms]
    return record("scatter", operands, (extent, *terms.shape[1:]), terms.dtype, reducer=reducer)
