"""The shapes and dtypes that a break would return, without running it at its true size.

NumPy is run on small stand-ins, and only for functions that are known to have no side effects and results whose
shapes do not depend on values. Each long extent is given a short one of its own; that is done twice, which tells an
extent that is carried through from one that is computed.
"""

import contextlib
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewise.trace import layout, trees
from tilewise.trace.lazy import Lazy, Method
from tilewise.trace.registry import HANDLERS
from tilewise.trace.spec import Spec

_UFUNC_METHODS = frozenset({"accumulate", "outer", "reduce"})
_SHAPED_BY_VALUES = frozenset({"bincount", "compress", "histogram", "ix_"})
_SHAPED_BY_SECOND = frozenset(
    {"delete", "insert", "pad", "repeat", "resize", "tile", "array_split", "split", "dsplit", "hsplit", "vsplit"}
)
"""The values of their second argument decide the shape, and a stand-in for an array has others."""
_SHORT_EXTENT = 12
_MAX_ELEMENTS = 2**18


def is_static(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the shapes of an operation's results are known to follow from those of its operands."""
    name = function.name if isinstance(function, Method) else getattr(function, "__name__", "")
    if function is operator.getitem:
        return not any(getattr(leaf, "dtype", None) == np.bool_ for leaf in trees.leaves(arguments[1]))
    if function is np.where:
        return len(arguments) == 3
    if name in _SHAPED_BY_SECOND:
        return len(arguments) > 1 and not any(isinstance(x, Lazy | np.ndarray) for x in trees.leaves(arguments[1]))
    if name in _SHAPED_BY_VALUES:
        return False
    library = getattr(function, "__module__", None) in ("numpy.linalg", "numpy.fft") and name != "lstsq"
    known = name in _UFUNC_METHODS or name in HANDLERS or function in HANDLERS
    return library or isinstance(function, np.ufunc) or known


def infer(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """The result with a `Spec` for each array and a zero for each scalar, or None if it cannot be known."""
    if not is_static(function, arguments):
        return None
    shapes = [leaf.shape for leaf in trees.leaves((arguments, keywords)) if isinstance(leaf, Lazy | np.ndarray)]
    long = sorted({extent for shape in shapes for extent in shape if extent > _SHORT_EXTENT})
    if np.prod(long, dtype=float) <= _MAX_ELEMENTS and sum(np.prod(s, dtype=float) for s in shapes) <= _MAX_ELEMENTS:
        long = []
    scales = [{extent: _SHORT_EXTENT + step * rank for rank, extent in enumerate(long, start=1)} for step in (1, 3)]
    if sum(np.prod([scales[1].get(n, n) for n in shape], dtype=float) for shape in shapes) > 16 * _MAX_ELEMENTS:
        return None
    extents = {(scales[0][extent], scales[1][extent]): extent for extent in long}

    # Whatever goes wrong with stand-ins says nothing about the true operands.
    with contextlib.suppress(Exception), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        first, second = (_run(function, arguments, keywords, scale) for scale in scales)
        others = iter(trees.leaves(second))

        def described(leaf: Any) -> Any:
            pairs = zip(leaf.shape, next(others).shape, strict=True)
            shape = tuple(a if a == b else extents[a, b] for a, b in pairs)
            order = layout.order_of(leaf)
            return leaf if np.isscalar(leaf) else Spec(shape, leaf.dtype, layout.dense(shape, order, leaf.itemsize))

        return trees.map_leaves(described, first)
    return None


def _run(function: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any], scale: Mapping[int, int]) -> Any:
    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Lazy | np.ndarray):
            return leaf
        array = np.zeros([scale.get(extent, extent) for extent in leaf.shape], leaf.dtype)
        if array.ndim > 1 and array.dtype.kind in "fc":
            array += np.eye(*array.shape[-2:])  # So that it can be factorised.
        return array[()] if np.isscalar(leaf) else array

    arguments, keywords = trees.map_leaves(stand_in, (arguments, keywords))
    return function(*arguments, **keywords)
