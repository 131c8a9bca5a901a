"""The fields of structured arrays.

Only a field has a value on the tape. So in a field's access map the fields come first, and the views that were taken
of the records follow, widened to the axes of a sub-array.
"""

from typing import Any

import numpy as np

from tilewise.trace import layout
from tilewise.trace.layout import Shape
from tilewise.trace.lazy import Lazy, LazyArray, LazyRecords
from tilewise.trace.registry import UnsupportedError
from tilewise.trace.storage import Access


def field(x: Lazy, name: str) -> Lazy:
    element = np.empty(0, x.dtype)[name].dtype  # With NumPy's error for a name that it lacks.
    inner = x.dtype[name].shape
    name = next(each for each in x.dtype.names or () if x.dtype.fields[each] == x.dtype.fields[name])  # type: ignore[index]
    depth = sum(step[0] == "field" for step in x._access)
    fields, views = x._access[:depth], x._access[depth:]
    outer = fields[-1][2] if fields else x._storage.shape
    access = (*fields, ("field", (("name", name),), outer + inner), *_widened(views, inner))
    strides = x._strides + layout.dense(inner, None, element.itemsize)
    cls = LazyRecords if type(x) is LazyRecords and element.names is not None else LazyArray
    return cls(x._call, x._storage, access, x._shape + inner, strides, x._writeable)


def _widened(views: Access, inner: Shape) -> Access:
    """The same steps for an array with the further axes `inner`, which they leave alone."""
    steps = []
    for name, attributes, shape in views:
        keywords: dict[str, Any] = dict(attributes)
        if name == "slice":
            keywords["key"] += tuple(map(range, inner))
        elif name in ("transpose", "diagonal"):
            keywords["axes"] += tuple(range(len(shape), len(shape + inner)))
        elif inner and name not in ("reshape", "broadcast"):
            raise UnsupportedError("for a sub-array of such a view")
        steps.append((name, tuple(keywords.items()), shape + inner))
    return tuple(steps)
