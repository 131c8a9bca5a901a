"""Products of matrices and tensors. Each checks its shapes as NumPy does, and names its axes for `contract`."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tilewise.trace import layout
from tilewise.trace.functions import views, writes
from tilewise.trace.functions.operands import arrays, compiled, integers, read_as, require_quiet_errors
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import UnsupportedError, by_signature, implements
from tilewise.trace.spec import DType

_SMALLEST_REORDERED = 2**16


def contract(
    operands: Sequence[Lazy],
    labels: Sequence[Sequence[int]],
    result: Sequence[int],
    numpy: tuple[Any, ...],
    dtype: DType | None = None,
    scalar: bool = True,
    any_order: bool = False,
) -> Lazy:
    """Sum the operands' product over the labels that `result` lacks. It is in C order, unless `any_order` will do.

    `numpy` is the function that does the same to the promoted operands, followed by its keywords as pairs.
    """
    call = operands[0]._call
    dtype = compiled(np.result_type(*[x.dtype for x in operands]) if dtype is None else dtype)
    if dtype.kind in "fc":
        require_quiet_errors()
    extents: dict[int, int] = {}
    for x, names in zip(operands, labels, strict=True):
        for name, extent in zip(names, x._shape, strict=True):
            if extents.get(name, 1) == 1:
                extents[name] = extent
    shape = tuple([extents[name] for name in result])
    values = tuple([read_as(call, x, dtype) for x in operands])
    natural = any_order and len(operands) == 2 and math.prod(shape) >= _SMALLEST_REORDERED
    order = _natural_order(operands, labels, result) if natural else layout.c_order(len(shape))
    attributes = ("labels", (*map(tuple, labels), tuple(result))), ("numpy", numpy), ("order", order)
    return call.new(call.record("einsum", values, attributes, shape, dtype), shape, dtype, order, scalar)


def _natural_order(operands: Sequence[Lazy], labels: Sequence[Sequence[int]], result: Sequence[int]) -> layout.Order:
    """The order in which a matrix product writes long runs: shared axes, one operand's own, and then the other's.

    The last are the product's columns, which are packed. They go to an operand that is contiguous along its own
    axes, and otherwise to the smaller one.
    """
    outermost_first = [
        [name for _, name in sorted(zip(x.strides, names, strict=True), key=lambda pair: -abs(pair[0]))]
        for x, names in zip(operands, labels, strict=True)
    ]
    shared = [name for name in result if name in labels[0] and name in labels[1]]
    own = [
        [name for name in dict.fromkeys(names) if name in result and name not in shared] for names in outermost_first
    ]
    rows, columns = sorted((0, 1), key=lambda n: (outermost_first[n][-1:] == own[n][-1:], -operands[n].size))
    return tuple(map(list(result).index, shared + own[rows] + own[columns]))


def _gufunc(ufunc: np.ufunc, a: Lazy, b: Lazy, cores: tuple[Sequence[int], Sequence[int]], dtype: Any, out: Any) -> Any:
    """A product over the core axes labelled 1, with 0 and 2 kept, and the leading axes broadcast."""
    signature = {} if dtype is None else {"signature": (None, None, np.dtype(dtype))}
    common = ufunc.resolve_dtypes((a.dtype, b.dtype, None), **signature)[-1]  # type: ignore[arg-type]
    for number, (x, core) in enumerate(zip((a, b), cores, strict=True)):
        if x.ndim < len(core):
            raise ValueError(
                f"{ufunc.__name__}: Input operand {number} does not have enough dimensions "
                f"(has {x.ndim}, gufunc core with signature {ufunc.signature} requires {len(core)})"
            )
    left, right = a.shape[-1], b.shape[-len(cores[1])]
    if left != right:
        raise ValueError(
            f"{ufunc.__name__}: Input operand 1 has a mismatch in its core dimension 0, "
            f"with gufunc signature {ufunc.signature} (size {right} is different from {left})"
        )
    stacks = [x.shape[: x.ndim - len(core)] for x, core in zip((a, b), cores, strict=True)]
    leading = range(3, 3 + len(layout.broadcast(*stacks)))
    labels = [(*leading[len(leading) - len(stack) :], *core) for stack, core in zip(stacks, cores, strict=True)]
    kept = [label for core in cores for label in core if label != 1]
    return writes.deliver(contract((a, b), labels, (*leading, *kept), (ufunc,), common), out and out[0])


@implements(np.matmul, operator.matmul, np.linalg.matmul)
@by_signature
def matmul(x1: Any, x2: Any, /, *, out: Any = None, dtype: Any = None) -> Any:
    a, b = arrays(x1, x2)
    return _gufunc(np.matmul, a, b, ((0, 1) if a.ndim > 1 else (1,), (1, 2) if b.ndim > 1 else (1,)), dtype, out)


@implements(operator.imatmul)
def matmul_in_place(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x2) < 2:
        raise UnsupportedError("with a vector")
    return matmul(x1, x2, out=(x1,))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1, out: Any = None, dtype: Any = None) -> Any:
    a, b = (views.moveaxis(x, axis, -1) if x.ndim else x for x in arrays(x1, x2))
    return _gufunc(np.vecdot, a, b, ((1,), (1,)), dtype, out)


def _paired(a: Lazy, b: Lazy, pairs: dict[int, int], numpy: tuple[Any, ...], scalar: bool = True) -> Lazy:
    """Sum over some axes of `b`, each with the axis of `a` that it maps to. The others are kept in order."""
    right = [pairs.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *right) if label not in pairs.values()]
    return contract((a, b), (range(a.ndim), right), kept, numpy, scalar=scalar)


def _along_last(function: Any, a: Lazy, b: Lazy, axis: int) -> Any:
    if not a.ndim or not b.ndim:
        return np.multiply(a, b)
    if a.shape[-1] != b.shape[axis]:
        shapes = f"shapes {layout.spell(a.shape)} and {layout.spell(b.shape)}"
        raise ValueError(f"{shapes} not aligned: {a.shape[-1]} (dim {a.ndim - 1}) != {b.shape[axis]} (dim {axis})")
    return _paired(a, b, {axis: a.ndim - 1}, (function,))


@implements(np.dot, "dot")
@by_signature
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = arrays(a, b)
    if isinstance(out, np.ndarray) and not (out.flags.c_contiguous and out.ndim):
        raise UnsupportedError("with this `out=`")
    return writes.deliver(_along_last(np.dot, a, b, max(b.ndim - 2, 0)), out)


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = arrays(a, b)
    return _along_last(np.inner, a, b, b.ndim - 1)


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    a, b = arrays(a, b)
    if a.size != b.size:
        raise ValueError(f"cannot reshape array of size {b.size} into shape ({a.size},)")
    return _paired(views.reshape(a, -1), views.reshape(b, -1), {0: 0}, (np.vdot,))


@implements(np.tensordot, np.linalg.tensordot)
@by_signature
def tensordot(a: Any, b: Any, axes: Any = 2) -> Lazy:
    a, b = arrays(a, b)
    given = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = map(integers, given)
    if len(set(left)) < len(left) or len(set(right)) < len(right):
        raise ValueError("duplicate axes are not allowed in tensordot")
    if len(left) != len(right) or any(a.shape[i] != b.shape[j] for i, j in zip(left, right, strict=True)):
        raise ValueError("shape-mismatch for sum")
    pairs = {normalize_axis_index(j, b.ndim): normalize_axis_index(i, a.ndim) for i, j in zip(left, right, strict=True)}
    if not len(pairs) == len(set(pairs.values())) == len(left):
        raise ValueError("duplicate axes are not allowed in tensordot")
    return _paired(a, b, pairs, (np.tensordot, ("axes", (left, right))), scalar=False)


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    a, b = arrays(a, b)
    return np.multiply(views.ravel(a)[:, None], views.ravel(b)[None, :], out=out)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = arrays(a, b)
    if not a.ndim or not b.ndim:
        return np.multiply(a, b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    product = a.reshape([n for extent in left for n in (extent, 1)]) * b.reshape([n for e in right for n in (1, e)])
    return product.reshape(list(map(operator.mul, left, right)))


@implements(np.linalg.multi_dot)
def multi_dot(arrays_: Any, /, *, out: Any = None) -> Any:
    if len(arrays_) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(arrays_) == 2:
        return dot(*arrays_, out=out)  # type: ignore[misc]
    chain = arrays(*arrays_)
    labels = [[link, link + 1] for link in range(len(chain))]
    if chain[0].ndim == 1:
        del labels[0][0]
    if chain[-1].ndim == 1:
        del labels[-1][1]
    for x, names in zip(chain, labels, strict=True):
        if x.ndim != len(names):
            raise np.linalg.LinAlgError(f"{x.ndim}-dimensional array given. Array must be two-dimensional")
    for a, b in itertools.pairwise(chain):
        if a.shape[-1] != b.shape[0]:
            raise ValueError(f"shapes {layout.spell(a.shape)} and {layout.spell(b.shape)} not aligned")
    if out is not None and len(labels[0]) + len(labels[-1]) < 4:
        raise UnsupportedError("with vectors and `out=`")
    return writes.deliver(contract(chain, labels, labels[0][:-1] + labels[-1][1:], (_chain_product,)), out)


def _chain_product(*chain: Any) -> Any:
    return np.linalg.multi_dot(chain)
