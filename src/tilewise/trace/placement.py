"""The primitives that put elements in other places. Like all primitives, they take checked operands of one dtype.

| Name | Operands | Attributes | Result |
| --- | --- | --- | --- |
| `iota` | any scalar, unused | `start`, `step`: ints | `start + step * arange(n)`, in int64 |
| `update` | old, new | `box`: a range for each axis | old, with new at the box, whose shape it has |
| `update_diagonal` | old, new | `axes`, as of `diagonal` | old, with new on that diagonal |
| `update_part` | old, new | `part`: `real` or `imag` | complex old, with new for that part |
| `update_field` | old, new | `name` | the records old, with new for that field |
| `concatenate` | the pieces | `axis` | |
| `gather` | table, positions... | | `table[positions]`; the positions have one shape and take the leading axes |
| `scatter` | positions, values | `reducer` | `result[j, ...]` takes `values[i, ...]` if `positions[i, ...] == j` |
| `scan` | the terms | `reducer`, `axis` | every prefix, reduced |
| `opaque` | any | `function`, `batch` | `function(*operands)`, which its own library computes tile by tile |

The operands of `opaque` may differ in dtype. They and its result have the same first `batch` axes, along which the
function, a pure and hashable one, is independent. `spare`, if given, is how many times their bytes it may allocate.

A reducer is `sum`, `prod`, `max` or `min`. Positions are int64, count from zero, and are clamped into range. Those of
`scatter` have the shape of its values, and may be a broadcast. A bin with no terms has the reducer's initial value.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.graph import build, conditions, lookup, opaque, pieces
from tilewise.graph import index as ix
from tilewise.graph.complex import Pair
from tilewise.graph.nodes import Apply, Iota
from tilewise.graph.reducers import REDUCERS
from tilewise.graph.view import View
from tilewise.trace.layout import Shape
from tilewise.trace.primitives import COMPILED_DTYPES, PART_DTYPES, PRIMITIVES, Primitive, Site

_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _lower_iota(site: Site, _: object, start: int, step: int) -> View:
    return View(site.shape, Iota(ix.axis(0, site.shape[0]) * step + start, "int64"))


def _run_iota(site: Site, _: object, start: int, step: int) -> Any:
    return np.arange(site.shape[0], dtype=np.int64) * step + start


def _lower_update(site: Site, old: View, new: View, box: tuple[range, ...]) -> View:
    return pieces.update(old, box, new, site.location)


def _run_update(site: Site, old: Any, new: Any, box: tuple[range, ...]) -> Any:
    result = np.array(old)
    PRIMITIVES["slice"].run(site, result, box)[...] = new
    return result


def _lower_update_diagonal(site: Site, old: View, new: View, axes: tuple[int, ...]) -> View:
    if not new.size:
        return old
    variables = ix.axes(site.shape)
    body = new.reindex(site.shape, [variables[axes.index(axis)] for axis in range(len(new.shape))]).element
    for variable, axis in zip(variables, axes, strict=True):
        if variable is not (first := variables[axes.index(axis)]):
            body = Apply("where", (conditions.within(variable - first, 1), body, old.element), old.dtype)
    return build.tabulate(View(site.shape, body), site.location)


def _run_update_view(name: str, site: Site, old: Any, new: Any, **attributes: Any) -> Any:
    result = np.array(old)
    PRIMITIVES[name].run(Site(new.shape, new.dtype), result, **attributes)[...] = new
    return result


def _run_update_field(old: Any, new: Any, name: str) -> Any:
    result = np.array(old)
    result[name] = new
    return result


def _lower_update_part(site: Site, old: Pair, new: View, part: str) -> Pair:
    return Pair(new, old.stored, old.conjugated) if part == "real" else Pair(old.real, new)


def _lower_concatenate(site: Site, *views: View, axis: int) -> View:
    return pieces.concatenate(views, axis, site.location)


def _lower_gather(site: Site, table: View, *positions: View) -> View:
    return lookup.gather(table, positions, site.location)


def _run_gather(site: Site, table: Any, *positions: Any) -> Any:
    if not math.prod(site.shape) or not table.size:
        return np.zeros(site.shape, site.dtype)
    return np.array(table[tuple(np.clip(each, 0, n - 1) for each, n in zip(positions, table.shape, strict=False))])


def _lower_scatter(site: Site, positions: View, values: View, reducer: str) -> View:
    return lookup.scatter(reducer, site.shape[0], positions, values, site.location)


def _run_scatter(site: Site, positions: Any, values: Any, reducer: str) -> Any:
    result = np.full(site.shape, REDUCERS[reducer].initial(site.dtype.name)[0], site.dtype)
    if result.size:
        others = np.indices(values.shape, sparse=True)[1:]
        _UFUNCS[reducer].at(result, (np.clip(positions, 0, site.shape[0] - 1), *others), values)
    return result


def _scatter_work(site: Site, positions: Shape, values: Shape, reducer: str) -> int:
    return math.prod(site.shape) + math.prod(values)


def _lower_scan(site: Site, terms: View, reducer: str, axis: int) -> View:
    return build.scan(reducer, terms, axis, site.location)


def _run_scan(site: Site, terms: Any, reducer: str, axis: int) -> Any:
    return _UFUNCS[reducer].accumulate(terms, axis, site.dtype)


@dataclass(frozen=True)
class _OnParts:
    """A function of complex arrays, as one of real arrays with a last axis for the parts."""

    function: Callable[..., Any]
    complex_operands: tuple[bool, ...]
    complex_result: bool

    def __call__(self, *arrays: Any) -> Any:
        pairs = zip(arrays, self.complex_operands, strict=True)
        whole = [np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0] if pair else x for x, pair in pairs]
        result = np.asarray(self.function(*whole))
        return result[..., None].view(result.real.dtype) if self.complex_result else result

    def __str__(self) -> str:
        return str(self.function)


def _lower_opaque(
    site: Site, *operands: View | Pair, function: Callable[..., Any], batch: int, spare: float = opaque.SPARE
) -> Any:
    views = [each.interleaved(site.location) if isinstance(each, Pair) else each for each in operands]
    is_complex = site.dtype.kind == "c"
    if is_complex or any(isinstance(each, Pair) for each in operands):
        function = _OnParts(function, tuple(isinstance(each, Pair) for each in operands), is_complex)
    shape, dtype = ((*site.shape, 2), PART_DTYPES[site.dtype]) if is_complex else (site.shape, site.dtype)
    made = opaque.batched(function, views, batch, shape, COMPILED_DTYPES[dtype], site.location, spare)
    return Pair.of(made) if is_complex else made


def _opaque_work(site: Site, first: Shape, *others: Shape, spare: float = opaque.SPARE, **hints: object) -> int:
    """One operation for each element that it allocates. Later operands may be tables, which are only broadcast."""
    return math.ceil(spare * (math.prod(first) + math.prod(site.shape)))


def _run_opaque(site: Site, *operands: Any, function: Callable[..., Any], **hints: object) -> Any:
    return np.array(function(*operands), site.dtype)


def _by_parts(lower: Any, run: Any, **others: Any) -> Primitive:
    """A primitive that treats real and imaginary parts alike. Of the reducers, only a sum does."""

    def lower_complex(site: Site, *operands: View | Pair, **attributes: Any) -> Pair:
        real = [each.real if isinstance(each, Pair) else each for each in operands]
        imag = [each.imag(site.location) if isinstance(each, Pair) else each for each in operands]
        return Pair(lower(site, *real, **attributes), lower(site, *imag, **attributes))

    return Primitive(lower, run, lower_complex=lower_complex, **others)


PRIMITIVES.update(
    iota=Primitive(_lower_iota, _run_iota),
    update=_by_parts(_lower_update, _run_update),
    update_diagonal=_by_parts(_lower_update_diagonal, functools.partial(_run_update_view, "diagonal")),
    update_part=Primitive(
        lambda site, old, new, part: new,
        lambda site, old, new, part: _run_update_view(part, site, old, new),
        lower_complex=_lower_update_part,
    ),
    update_field=Primitive(
        lambda site, old, new, name: old | {name: new},
        lambda site, old, new, name: _run_update_field(old, new, name),
    ),
    concatenate=_by_parts(_lower_concatenate, lambda site, *arrays, axis: np.concatenate(arrays, axis)),
    gather=_by_parts(_lower_gather, _run_gather),
    scatter=_by_parts(_lower_scatter, _run_scatter, work=_scatter_work),
    scan=_by_parts(_lower_scan, _run_scan),
    opaque=Primitive(_lower_opaque, _run_opaque, _opaque_work, _lower_opaque),
)
