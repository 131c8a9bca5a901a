"""Counts and sums by bin. Each is a scatter, so the array that is counted need never be whole."""

import operator
from typing import Any

import numpy as np

from tilewise.trace import ranges
from tilewise.trace.functions import making, views
from tilewise.trace.functions.operands import arrays, read_as
from tilewise.trace.lazy import Lazy
from tilewise.trace.limits import Limits
from tilewise.trace.registry import UnsupportedError, implements


def _sums(bins: Lazy, weights: Lazy | None, length: int) -> Any:
    call = bins._call
    terms = making.filled(call, bins.shape, 1, making.INDEX) if weights is None else weights
    operands = read_as(call, bins, making.INDEX), call.read(terms)
    value = call.record("scatter", operands, (("reducer", "sum"),), (length,), terms.dtype)
    return call.new(value, (length,), terms.dtype, (0,))


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    """A break for one number, unless the largest bin is in memory or is known to be below `minlength`."""
    bins: Any = arrays(x, *([] if weights is None else [weights]))[0]
    length = operator.index(minlength)
    if bins.ndim != 1:
        raise ValueError(f"object {'too deep' if bins.ndim else 'of too small depth'} for desired array")
    if length < 0:
        raise ValueError("'minlength' must not be negative")
    if not bins.size or bins.dtype.kind not in "biu":
        raise UnsupportedError(f"for {bins.dtype}" if bins.size else "for an empty array")
    if weights is not None:
        weights = arrays(bins, weights)[1].astype(np.float64, casting="safe", copy=False)
        if weights.shape != bins.shape:
            raise ValueError("The weights and list don't have the same length.")
    limits = Limits(0, 2**63 - 2, "ValueError", "'list' argument must have no negative elements")
    bins, (_, highest) = ranges.checked(bins, limits)
    if highest >= length and not isinstance(bins._storage.memory, np.ndarray):
        highest = bins._call.look_at(bins.max(), int, "the length of np.bincount")
    return _sums(bins, weights, max(length, highest + 1))


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Any, Any]:
    """Without a `range` or edges, it is a break for the two extremes."""
    x, *given = arrays(a, *([] if weights is None else [weights]))
    bins, range = making.known(bins), None if range is None else tuple(map(making.known, range))
    odd = isinstance(bins, str) or any(isinstance(each, Lazy) for each in (bins, *(range or ())))
    if odd or not x.size or any(each.dtype.kind not in "iuf" or each.shape != x.shape for each in (x, *given)):
        raise UnsupportedError("with these arguments")
    values: Any = views.ravel(x)
    extremes = np.empty(0, x.dtype)
    if range is None and not np.ndim(bins):
        extremes = x._call.look_at(np.stack([values.min(), values.max()]), np.array, "the range of np.histogram")  # type: ignore[arg-type]
    edges = np.histogram_bin_edges(extremes, bins, range)
    count, table = len(edges) - 1, making.held(x._call, edges.copy())
    if np.ndim(bins):
        inside = (values >= edges[0]) & (values <= edges[-1])
        found = np.minimum(np.searchsorted(table, values, "right") - 1, count - 1)
    else:
        first, last = range if range is not None and range[0] != range[1] else edges[[0, -1]]
        inside, values = (values >= first) & (values <= last), values.astype(edges.dtype)
        # Rounding can put the estimate one bin out.
        scale = count / (np.float64(edges[-1]) - edges[0])
        found = np.where(inside, (values - np.float64(edges[0])) * scale, 0).astype(np.intp).clip(0, count - 1)
        found = (found - (values < table[found]) + (values >= table[found + 1])).clip(0, count - 1)
    terms = (
        views.ravel(given[0]).astype(np.float64 if given[0].dtype.kind == "f" else given[0].dtype) if given else None
    )
    sums = _sums(np.where(inside, found, count), terms, count + 1)[:count]  # type: ignore[arg-type]
    sums = sums.astype(given[0].dtype if given else np.intp)
    return (sums / np.diff(edges).astype(float) / sums.sum() if density else sums), edges.copy()
