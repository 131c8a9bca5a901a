"""Opaque operations: those that have no code here, but are independent along some axes, their *batch*.

They stay in the graph, and their own library runs them on each tile. That hands an operation to NumPy, so
`strict=True` refuses it. The library itself says what shapes and dtypes come out, or raises, for a batch of nothing.
"""

import functools
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tilewise.graph.opaque import SPARE
from tilewise.trace import layout, trees
from tilewise.trace.functions import making, views
from tilewise.trace.functions.operands import array, arrays, compiled, require_quiet_errors
from tilewise.trace.layout import Shape
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import UnsupportedError, implements
from tilewise.trace.spec import DType

Function = Callable[..., Any]

_USUAL_COPIES = 2.5
_COPIES: dict[Function, float] = {np.nanmedian: 4.5, np.i0: 5, np.unwrap: 3.5}
"""How many copies of its operands and results a function may hold at once, in double precision whatever it is given."""


@dataclass(frozen=True, repr=False)
class _OnTile:
    """A function with its other arguments. Several results are joined, so that it runs once for all of them."""

    function: Function
    keywords: bytes
    """Pickled, which freezes them and tells 1 from 1.0."""
    operands: tuple[tuple[Shape, DType], ...]
    """Each one's shape without the batch, and its own dtype, since a tile of float16 comes as float32."""

    def apply(self, *tiles: Any) -> Any:
        own = (tile.astype(dtype, copy=False) for tile, (_, dtype) in zip(tiles, self.operands, strict=True))
        return self.function(*own, **pickle.loads(self.keywords))

    def __call__(self, *tiles: Any) -> Any:
        result = self.apply(*map(np.asarray, tiles))
        if not isinstance(result, tuple):
            return result
        batch = tiles[0].shape[: tiles[0].ndim - len(self.operands[0][0])]
        return np.concatenate([np.reshape(each, (*batch, -1)) for each in result], -1)

    def __repr__(self) -> str:
        return str(getattr(self.function, "__name__", self.function))


@functools.lru_cache(maxsize=1024)
def _for_no_batch(function: _OnTile) -> Any:
    return function.apply(*(np.empty((0, *core), dtype) for core, dtype in function.operands))


def _spare(function: Function, arrays: Sequence[tuple[int, DType]]) -> float:
    """How many times the bytes of some arrays, given by size and dtype, a function of them allocates."""
    if isinstance(getattr(function, "__self__", function), np.ufunc):
        return SPARE
    copies = _COPIES.get(getattr(function, "function", function), _USUAL_COPIES)
    double_bytes = sum(size * np.promote_types(dtype, np.float64).itemsize for size, dtype in arrays)
    return copies * double_bytes / max(sum(size * dtype.itemsize for size, dtype in arrays), 1)


def run(
    function: Function, operands: Sequence[tuple[Lazy, int]], keywords: Mapping[str, Any], may_raise: bool = False
) -> Any:
    """`function(*operands, **keywords)`. Each operand comes with the number of its last axes that are needed whole.

    An error that depends on values could not be caught at its line. So a function that `may_raise` one runs on tiles
    only if a break would take too much of the budget.
    """
    call = operands[0][0]._call
    fixed = trees.map_leaves(making.known, dict(keywords))
    if call.options.strict or any(isinstance(leaf, Lazy) for leaf in trees.leaves(fixed)):
        raise UnsupportedError
    require_quiet_errors()
    batch = layout.broadcast(*(x.shape[: x.ndim - rank] for x, rank in operands))
    cores = [x.shape[x.ndim - rank :] for x, rank in operands]
    if not all(x.size for x, _ in operands) or (math.prod(batch) == 1 and any(cores)):
        raise UnsupportedError
    described = tuple((core, compiled(x.dtype)) for core, (x, _) in zip(cores, operands, strict=True))
    on_tile = _OnTile(function, pickle.dumps(fixed), described)
    model = _for_no_batch(on_tile)
    parts = model if isinstance(model, tuple) else (model,)
    dtype, sizes = compiled(np.result_type(*parts)), [math.prod(part.shape[1:]) for part in parts]
    spare = _spare(function, [*((math.prod(core), each) for core, each in described), (sum(sizes), dtype)])
    whole_bytes = sum(x.nbytes for x, _ in operands) + math.prod(batch) * sum(sizes) * dtype.itemsize
    if may_raise and call.evaluator.can_spare(math.ceil(spare * whole_bytes)):
        raise UnsupportedError

    spread = [views.broadcast(x, batch + core) for core, (x, _) in zip(cores, operands, strict=True)]
    shape = batch + ((sum(sizes),) if isinstance(model, tuple) else model.shape[1:])
    attributes = ("function", on_tile), ("batch", len(batch)), ("spare", spare)
    value = call.record("opaque", tuple(map(call.read, spread)), attributes, shape, dtype)
    result: Any = call.new(value, shape, dtype, layout.c_order(len(shape)))
    if not isinstance(model, tuple):
        return result.astype(model.dtype, copy=False)  # It may have the other byte order.
    results, start = [], 0
    for part, size in zip(parts, sizes, strict=True):
        piece = result[..., start : start + size].reshape(batch + part.shape[1:])
        results.append(making.arranged((piece if part.dtype.kind == "c" else piece.real).astype(part.dtype)))
        start += size
    return getattr(type(model), "_make", tuple)(results)


def last(x: Lazy, axes: Sequence[int]) -> tuple[Lazy, int]:
    """An operand of `run` that is needed whole along `axes`."""
    return views.moveaxis(x, axes, range(-len(axes), 0)), len(axes)


def restored(result: Lazy, axes: Sequence[int], like: Lazy | None) -> Any:
    """The inverse of `last`, in the memory order of `like`, or in C's."""
    moved = views.moveaxis(result, range(-len(axes), 0), axes)
    return making.arranged(moved, None if like is None else layout.order_of(like))


def along_axis(function: Function, a: Any, axis: Any, keeps_order: bool = True, **keywords: Any) -> Any:
    """For a function of each line along one axis, which by default it takes to be the last."""
    x = array(a)
    if axis is None or not x.ndim:
        raise UnsupportedError
    axes = (normalize_axis_index(axis, x.ndim),)
    return restored(run(function, [last(x, axes)], keywords), axes, x if keeps_order else None)


def _partition(function: Function) -> None:
    @implements(function, *([function.__name__] if function is np.argpartition else []))
    def handler(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: None = None) -> Any:
        if axis is None or not np.ndim(a) or not np.size(a):
            raise UnsupportedError
        extent = np.shape(a)[normalize_axis_index(axis, np.ndim(a))]
        if np.any(np.abs(making.known(kth) + np.float64(0.5)) > extent):
            raise ValueError(f"kth(={kth}) out of bounds ({extent})")
        return along_axis(function, a, axis, function is np.partition, kth=kth, kind=kind, order=order)


_partition(np.partition)
_partition(np.argpartition)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Any:
    return along_axis(np.unwrap, p, axis, discont=discont, period=period)


def _transform(function: Function) -> None:
    @implements(function)
    def handler(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
        return along_axis(function, a, axis, n=n, norm=norm)


def _transform_over_axes(function: Function, default: tuple[int, ...] | None) -> None:
    @implements(function)
    def handler(a: Any, s: Any = None, axes: Any = default, norm: Any = None) -> Any:
        x = array(a)
        if axes is None or not x.ndim or len({axis % x.ndim for axis in axes}) != len(axes):
            raise UnsupportedError
        axes = normalize_axis_tuple(axes, x.ndim)
        keywords = {"s": s, "axes": tuple(range(-len(axes), 0)), "norm": norm}
        return restored(run(function, [last(x, axes)], keywords), axes, x)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _transform(getattr(np.fft, _name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    _transform_over_axes(getattr(np.fft, f"{_name}2"), (-2, -1))
    _transform_over_axes(getattr(np.fft, f"{_name}n"), None)


@dataclass(frozen=True)
class _OfLines:
    """A statistic of the last axis, with the axes of its `q` moved behind the batch."""

    function: Function

    def __call__(self, x: Any, **keywords: Any) -> Any:
        if not x.size:  # Some refuse a batch of nothing.
            return self(np.zeros((1, 1), x.dtype), **keywords)[:0]
        result = self.function(x, axis=-1, **keywords)
        added = result.ndim - x.ndim + 1
        return np.moveaxis(result, range(added), range(-added, 0))

    def __repr__(self) -> str:
        return self.function.__name__


def _order_statistic(function: Function, a: Any, axis: Any, out: Any, keepdims: Any, **keywords: Any) -> Any:
    x = array(a)
    if axis is None or out is not None:
        raise UnsupportedError
    axes = normalize_axis_tuple(axis, x.ndim)
    moved, rank = last(x, axes)[0], x.ndim - len(axes)
    lines = views.reshape(moved, (*moved.shape[:rank], math.prod(moved.shape[rank:])))
    result = run(_OfLines(function), [(lines, 1)], keywords)
    added = result.ndim - rank
    result = making.arranged(views.moveaxis(result, range(rank, result.ndim), range(added)))
    return views.expand_dims(result, [added + each for each in axes]) if making.flag(keepdims) else result


def _median(function: Function) -> None:
    @implements(function)
    def handler(a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False) -> Any:
        return _order_statistic(function, a, axis, out, keepdims)


def _quantile(function: Function) -> None:
    @implements(function)
    def handler(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        method: Any = "linear",
        keepdims: Any = False,
    ) -> Any:
        return _order_statistic(function, a, axis, out, keepdims, q=q, method=method)


for _prefix in ("", "nan"):
    _median(getattr(np, f"{_prefix}median"))
    _quantile(getattr(np, f"{_prefix}quantile"))
    _quantile(getattr(np, f"{_prefix}percentile"))


def _of_matrices(name: str, *parameters: str, may_raise: bool = True) -> None:
    function = getattr(np.linalg, name)

    @implements(function)
    def handler(a: Any, /, *arguments: Any, **keywords: Any) -> Any:
        keywords |= dict(zip(parameters, arguments, strict=False))
        tolerances = any(np.ndim(value) for value in keywords.values())
        if np.ndim(a) < 3 or len(arguments) > len(parameters) or tolerances or keywords.get("mode") == "raw":
            raise UnsupportedError
        return run(function, [(array(a), 2)], keywords, may_raise)


_of_matrices("det", may_raise=False)
_of_matrices("slogdet", may_raise=False)
_of_matrices("qr", "mode", may_raise=False)
_of_matrices("inv")
_of_matrices("cholesky")
_of_matrices("eigh", "UPLO")
_of_matrices("eigvalsh", "UPLO")
_of_matrices("svd", "full_matrices", "compute_uv", "hermitian")
_of_matrices("svdvals")
_of_matrices("pinv", "rcond", "hermitian")
_of_matrices("cond", "p")
_of_matrices("matrix_rank", "tol", "hermitian")


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    if np.ndim(a) < 3 or not np.ndim(b):  # One matrix would be factorised again for every tile.
        raise UnsupportedError
    a, b = arrays(a, b)
    result = run(np.linalg.solve, [(a, 2), (b[:, None] if b.ndim == 1 else b, 2)], {}, may_raise=True)
    return result[..., 0].copy() if b.ndim == 1 else result


@dataclass(frozen=True)
class _InTables:
    """A function of each element and of some tables, which come repeated along the batch."""

    function: Any

    def __call__(self, x: Any, *tables: Any, **keywords: Any) -> Any:
        rows = [table[(0,) * x.ndim] if x.size else np.zeros(table.shape[-1], table.dtype) for table in tables]
        return self.function(*([*rows, x] if self.function is np.searchsorted else [x, *rows]), **keywords)

    def __repr__(self) -> str:
        return str(self.function.__name__)


def _look_up(function: Function, x: Any, *tables: Any, may_raise: bool = False, **keywords: Any) -> Any:
    x, *rows = arrays(x, *tables)
    if any(row.ndim != 1 for row in rows) or any(each.dtype.char in "eFD" or not each.dtype.isnative for each in rows):
        raise UnsupportedError
    return run(_InTables(function), [(x, 0), *((row, 1) for row in rows)], keywords, may_raise)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    return _look_up(np.interp, x, xp, fp, left=left, right=right, period=period)


@implements(np.searchsorted, "searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    return _look_up(np.searchsorted, v, a, side=side)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    if not isinstance(edges := making.known(bins), Lazy):
        np.digitize(np.empty(0, arrays(x, bins)[0].dtype), edges)  # With its error for edges that are out of order.
    return _look_up(np.digitize, x, bins, may_raise=isinstance(edges, Lazy), right=right)


@implements(np.i0)
def i0(x: Any) -> Any:
    return run(np.i0, [(array(x), 0)], {})
