"""The text of a lazy array.

NumPy shows only the corners of a large array, so of one that the budget has no room for, only those are computed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.trace.lazy import Lazy, LazyArray

if TYPE_CHECKING:
    from tilewise.trace.call import Call


def text_of(call: Call, array: Lazy, function: Callable[[Any], str]) -> str:
    settings = np.get_printoptions()
    is_pending = type(array) is LazyArray and array._storage.memory is None and not call.closed
    if not is_pending or array.size <= settings["threshold"] or call.evaluator.can_spare(array.nbytes):
        return call.look_at(array, function, "printing")
    edge = settings["edgeitems"]
    # One more element lies between the edges, for NumPy to leave out.
    shown = (np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.arange(n) for n in array.shape)
    corners = array[np.ix_(*shown)]
    with np.printoptions(threshold=0):
        text = call.look_at(corners, function, "printing")
    return text.replace(f"shape={corners.shape}", f"shape={array.shape}")
