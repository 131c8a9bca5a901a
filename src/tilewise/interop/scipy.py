"""Formulas for what SciPy runs in C."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import distance

from tilewise.trace.reach.formulas import formula


def _total(terms: Any, w: Any) -> Any:
    return np.sum(terms if w is None else terms * w, axis=-1)


def _sqeuclidean(x: Any, y: Any, w: Any = None) -> Any:
    return _total((x - y) ** 2, w)


def _euclidean(x: Any, y: Any, w: Any = None) -> Any:
    return np.sqrt(_sqeuclidean(x, y, w))


def _cityblock(x: Any, y: Any, w: Any = None) -> Any:
    return _total(np.abs(x - y), w)


def _chebyshev(x: Any, y: Any) -> Any:
    gaps = np.abs(x - y)
    return np.max(np.where(gaps > 0, gaps, 0.0), axis=-1)  # SciPy passes over NaN.


def _minkowski(x: Any, y: Any, p: Any = 2.0, w: Any = None) -> Any:
    if type(p) not in (int, float) or not 0 < p < np.inf:
        return NotImplemented
    if p in (1, 2):
        return _cityblock(x, y, w) if p == 1 else _euclidean(x, y, w)
    return _total(np.abs(x - y) ** p, w) ** (1 / p)


def _cosine(x: Any, y: Any) -> Any:
    lengths = np.sqrt(np.sum(x * x, axis=-1)) * np.sqrt(np.sum(y * y, axis=-1))
    return 1.0 - np.minimum(np.maximum(x[:, 0] @ y[0].T / lengths, -1.0), 1.0)


def _correlation(x: Any, y: Any) -> Any:
    return _cosine(x - np.mean(x, axis=-1, keepdims=True), y - np.mean(y, axis=-1, keepdims=True))


def _braycurtis(x: Any, y: Any, w: Any = None) -> Any:
    return _total(np.abs(x - y), w) / _total(np.abs(x + y), w)


def _canberra(x: Any, y: Any, w: Any = None) -> Any:
    sizes = np.abs(x) + np.abs(y)
    return _total(np.abs(x - y) / (sizes + (sizes == 0)), w)


def _hamming(x: Any, y: Any) -> Any:
    return np.mean(x != y, axis=-1)


_METRICS: dict[str, tuple[Callable[..., Any], set[str]]] = {
    "braycurtis": (_braycurtis, {"w"}),
    "canberra": (_canberra, {"w"}),
    "chebyshev": (_chebyshev, set()),
    "cityblock": (_cityblock, {"w"}),
    "correlation": (_correlation, set()),
    "cosine": (_cosine, set()),
    "euclidean": (_euclidean, {"w"}),
    "hamming": (_hamming, set()),
    "minkowski": (_minkowski, {"p", "w"}),
    "sqeuclidean": (_sqeuclidean, {"w"}),
}
"""Each takes points that broadcast to all pairs, and the keywords beside it."""


@formula(distance.cdist)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **keywords: Any) -> Any:  # noqa: N803
    keywords = {name: value for name, value in keywords.items() if value is not None or name != "w"}
    if not isinstance(metric, str) or metric.lower() not in _METRICS:
        return NotImplemented
    measure, accepted = _METRICS[metric.lower()]
    x, y = (points if isinstance(points, np.ndarray) else np.asarray(points) for points in (XA, XB))
    if keywords.keys() - accepted or not (_are_points(x) and _are_points(y)) or x.shape[1] != y.shape[1]:
        return NotImplemented
    if out is not None and (out.shape, out.dtype, out.flags.c_contiguous) != ((len(x), len(y)), np.float64, True):
        return NotImplemented
    if "w" in keywords:
        w = keywords["w"] if isinstance(keywords["w"], np.ndarray) else np.asarray(keywords["w"])
        # SciPy refuses negative weights, so these have to be looked at.
        if w.shape != x.shape[1:] or w.dtype.kind not in "iuf" or np.any(w < 0):
            return NotImplemented
        keywords["w"] = w.astype(np.float64, copy=False)
    result = measure(x.astype(np.float64, copy=False)[:, None], y.astype(np.float64, copy=False)[None], **keywords)
    if result is NotImplemented:
        return result
    if out is None:
        return result.astype(np.float64, "C", copy=False)
    out[...] = result
    return out


def _are_points(x: Any) -> bool:
    return bool(x.ndim == 2 and x.size and np.can_cast(x.dtype, np.float64))
