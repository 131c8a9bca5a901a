"""NumPy's functions that make an array from numbers, or convert something to one.

A creator has its function's signature. It checks the arguments without allocating, and returns a `Recipe`. NumPy makes
what is small, so that has NumPy's very bits. NumPy also gets every call that a creator cannot make sense of, and so
it is NumPy that raises.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.trace import constants, kinds, layout, trees
from tilewise.trace.call import Call
from tilewise.trace.functions import making, views
from tilewise.trace.functions.operands import arrays, compiled, integers, order_letter
from tilewise.trace.layout import Shape
from tilewise.trace.lazy import NO_KEYWORDS, Lazy, LazyArray, LazyScalar
from tilewise.trace.registry import UnsupportedError
from tilewise.trace.spec import DType

Function = Callable[..., Any]

_UNUSUAL = (UnsupportedError, TypeError, ValueError, ArithmeticError)


class Recipe(NamedTuple):
    shape: Shape
    dtype: DType
    make: Callable[[Call], Any]


def create(
    call: Call,
    function: Function,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    feeds_routine: Callable[[], bool],
) -> Any:
    """The result of a creator, or `NotImplemented` where NumPy's own is wanted."""
    named = _on_this_device(keywords)
    try:
        recipe: Recipe = CREATORS[function](*arguments, **named)
        size, dtype = math.prod(recipe.shape), compiled(recipe.dtype)
    except _UNUSUAL:
        return NotImplemented
    count_bytes = size * dtype.itemsize
    if min(recipe.shape, default=0) < 0 or count_bytes > np.iinfo(np.intp).max:
        return NotImplemented
    if not any(call.owns(x) and not constants.holds(x) for x in (*arguments, *named.values())):
        if not size or constants.stays_plain(call, size):
            return NotImplemented
        fits = size <= constants.TINY_SIZE or call.evaluator.can_spare(count_bytes)
        if fits and feeds_routine():
            return constants.counted(call, function(*arguments, **keywords))
        if fits and size <= constants.SMALL_WORK and function is not np.fromfunction:
            return trees.map_leaves(lambda leaf: constants.keep(call, leaf), function(*arguments, **keywords))
    made = recipe.make(call)
    if dtype.isnative or function is np.fromfunction:
        return made
    # Scalars and arithmetic have the machine's byte order.
    return trees.map_leaves(lambda leaf: leaf.astype(dtype, copy=False) if type(leaf) is LazyArray else leaf, made)


def _on_this_device(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Without a `device=` that means the CPU. Any other is left, so that the call goes to NumPy."""
    return {name: value for name, value in keywords.items() if name != "device" or value not in (None, "cpu")}


def _filled(call: Call, shape: Shape, value: Any, letter: str) -> Any:
    order = layout.c_order(len(shape))[:: -1 if letter == "F" else 1]
    return call.dispatch(np.full, (), NO_KEYWORDS, lambda: making.filled(call, shape, value, value.dtype, order))


def _letter(order: Any) -> str:
    np.empty(0, order=order)
    return order_letter(order, "C")


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Recipe:
    extents, letter = integers(shape), _letter(order)
    if not isinstance(fill_value, Lazy) and kinds.has_own_semantics(fill_value):
        raise UnsupportedError
    given = fill_value if isinstance(fill_value, Lazy) else np.asarray(fill_value)
    element = given.dtype if dtype is None else np.dtype(dtype)

    def make(call: Call) -> Any:
        if not isinstance(given, Lazy) and not given.ndim:
            return _filled(call, extents, np.full((), fill_value, element)[()], letter)
        result = _filled(call, extents, element.type(0), letter)
        np.copyto(result, given, "unsafe")
        return result

    return Recipe(extents, element, make)


def _zeros(shape: Any, dtype: Any = None, order: Any = "C") -> Recipe:
    return _full(shape, 0, np.dtype(dtype), order)


def _ones(shape: Any, dtype: Any = None, order: Any = "C") -> Recipe:
    return _full(shape, 1, np.dtype(dtype), order)


def _real_numbers(*values: Any) -> list[Any]:
    """Python's or NumPy's own. A lazy one is a break, as the length depends on it."""
    numbers = [
        value.dtype.type(value.item()) if isinstance(value, Lazy) and not value.ndim else value for value in values
    ]
    if not all(isinstance(number, int | float | np.integer | np.floating) for number in numbers):
        raise UnsupportedError
    return numbers


def _arange(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None) -> Recipe:
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = _real_numbers(start, stop, 1 if step is None else step)
    element = np.result_type(np.intp, *map(np.asarray, (start, stop, step))) if dtype is None else np.dtype(dtype)
    if element.kind not in "iuf" or element == np.float16 or not step:
        raise UnsupportedError
    count = max(math.ceil((stop - start) / step), 0)
    # NumPy makes the first two, and continues their difference.
    first, second = pair = np.array([start, start + step], element)

    def make(call: Call) -> Any:
        positions = making.positions(call, count)
        values, difference = positions.astype(element, copy=False), np.diff(pair)[0]
        values = values if difference == 1 else values * difference
        values = values if first == 0 and difference > 0 else values + first
        exact = element.kind != "f" or first + difference == second
        return values if exact else np.where(positions == 1, second, values)

    return Recipe((count,), element, make)


def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, retstep: Any = False, dtype: Any = None, axis: Any = 0
) -> Recipe:
    count = operator.index(num)
    if np.ndim(start) or np.ndim(stop) or axis not in (0, -1) or count < 2:
        raise UnsupportedError
    working = np.result_type(start, stop, float(count))
    element, intervals = working if dtype is None else np.dtype(dtype), count - bool(endpoint)

    def make(call: Call) -> Any:
        positions, length = making.positions(call, count), np.subtract(stop, start, dtype=working)
        steps, step = positions.astype(working), length / intervals
        underflows = step == 0
        if isinstance(underflows, Lazy):
            values = np.where(underflows, steps / intervals * length, steps * step) + start
        else:
            values = (steps / intervals * length if underflows else steps * step) + start
        values = np.where(positions == count - 1, stop, values) if endpoint else values
        values = (np.floor(values) if element.kind in "iu" else values).astype(element, copy=False)
        return (values, step) if retstep else values

    return Recipe((count,), element, make)


def _band(compare: np.ufunc, rows: Any, columns: Any, k: Any, dtype: Any, order: Any) -> Recipe:
    shape = integers((rows, rows if columns is None else columns))
    offset, element, letter = operator.index(k), np.dtype(dtype), _letter(order)

    def make(call: Call) -> Any:
        down, across = (making.positions(call, extent) for extent in shape)
        return compare(down[:, None] + offset, across).astype(element, letter)

    return Recipe(shape, element, make)


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C") -> Recipe:  # noqa: N803
    return _band(np.equal, N, M, k, dtype, order)


def _identity(n: Any, dtype: Any = None) -> Recipe:
    return _eye(n, dtype=dtype)


def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Recipe:  # noqa: N803
    return _band(np.greater_equal, N, M, k, dtype, "C")


def _axes(call: Call, shape: Shape, dtype: DType) -> list[Any]:
    """The positions along each axis, shaped to broadcast against each other."""
    return [
        making.positions(call, extent)
        .astype(dtype)
        .reshape([extent if other == axis else 1 for other in range(len(shape))])
        for axis, extent in enumerate(shape)
    ]


def _indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Recipe:
    shape, element = tuple(map(operator.index, dimensions)), np.dtype(dtype)
    if sparse:
        return Recipe((sum(shape),), element, lambda call: tuple(_axes(call, shape, element)))

    def make(call: Call) -> Any:
        return np.stack([np.broadcast_to(axis, shape) for axis in _axes(call, shape, element)]).copy("C")

    return Recipe((len(shape), *shape), element, make)


def _fromfunction(function: Function, shape: Any, *, dtype: Any = float, **keywords: Any) -> Recipe:
    extents, element = tuple(map(operator.index, shape)), np.dtype(dtype)
    if "like" in keywords or math.prod(extents) <= constants.SMALL_WORK:
        raise UnsupportedError

    def make(call: Call) -> Any:
        return function(*(np.broadcast_to(axis, extents).copy() for axis in _axes(call, extents, element)), **keywords)

    return Recipe(extents, element, make)


CREATORS: dict[Function, Callable[..., Recipe]] = {
    np.zeros: _zeros,
    np.empty: _zeros,
    np.ones: _ones,
    np.full: _full,
    np.arange: _arange,
    np.linspace: _linspace,
    np.eye: _eye,
    np.identity: _identity,
    np.tri: _tri,
    np.indices: _indices,
    np.fromfunction: _fromfunction,
}


class Conversion(NamedTuple):
    """The arguments of `np.array`."""

    source: Any
    dtype: Any
    copy: Any
    order: Any
    subok: Any = False
    ndmin: Any = 0


def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: Any = False, ndmin: Any = 0
) -> Conversion:
    return Conversion(object, dtype, copy, order, subok, ndmin)


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Conversion:
    return Conversion(a, dtype, copy, order)


def _asanyarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Conversion:
    return Conversion(a, dtype, copy, order, subok=True)


CONVERTERS: dict[Function, Callable[..., Conversion]] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asanyarray,
    np.ascontiguousarray: lambda a, dtype=None: Conversion(a, dtype, None, "C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: Conversion(a, dtype, None, "F", ndmin=1),
}

_COPY_MODES = {"ALWAYS": True, "NEVER": False, "IF_NEEDED": None}
_MOST_STACKED = 256
"""A longer list of lazy arrays would be that many steps of one program, and is left to a break."""


def convert(
    call: Call,
    function: Function,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    feeds_routine: Callable[[], bool],
) -> Any:
    """The result of a converter, or `NotImplemented` where NumPy's own is wanted."""
    named = _on_this_device(keywords)
    try:
        wanted = CONVERTERS[function](*arguments, **named)
        if wanted.dtype is not None:
            compiled(np.dtype(wanted.dtype))
    except _UNUSUAL:
        return NotImplemented
    source = wanted.source
    if kinds.is_plain(source):
        if constants.stays_plain(call, source.size) or feeds_routine():
            return NotImplemented
        return _conform(constants.borrow(call, source), wanted)
    lazy = [source] if call.owns(source) else [leaf for leaf in _items(source) if call.owns(leaf)]
    if not lazy:
        result = function(*arguments, **keywords)
        if not kinds.is_plain(result) or constants.stays_plain(call, result.size) or feeds_routine():
            return result
        fresh = type(source) in (list, tuple, range) or np.isscalar(source)  # Any other object may give its own memory.
        return constants.keep(call, result) if fresh else constants.borrow(call, result)
    pending_bytes = sum(array.nbytes for array in lazy if array._storage.memory is None)
    may_break = not call.options.strict or all(map(constants.holds, lazy))
    if may_break and call.evaluator.can_spare(pending_bytes) and feeds_routine():
        return NotImplemented
    if call.owns(source):
        return _conform(source, wanted)
    if len(lazy) > _MOST_STACKED or all(map(constants.holds, lazy)) or wanted.copy is False or not _is_regular(source):
        return NotImplemented
    return _conform(_stacked(source, lazy[0]).copy("C"), wanted._replace(copy=None))


def _items(value: Any) -> Sequence[Any]:
    """The leaves of nested lists, unless they are plainly data."""
    if type(value) not in (list, tuple) or len(value) > _MOST_STACKED:
        return ()
    return [leaf for item in value for leaf in (_items(item) if type(item) in (list, tuple) else (item,))]


def _is_regular(value: Any) -> bool:
    """Whether nested lists hold numbers and arrays that make one array."""

    def shape(item: Any) -> Shape:
        if type(item) in (list, tuple):
            (inner,) = {shape(each) for each in item}
            return (len(item), *inner)
        compiled(item.dtype if isinstance(item, Lazy) or kinds.is_plain(item) else np.asarray(item).dtype)
        if not isinstance(item, Lazy) and kinds.has_own_semantics(item):
            raise UnsupportedError
        return tuple(np.shape(item))

    try:
        shape(value)
    except _UNUSUAL:
        return False
    return True


def _stacked(value: Any, member: Lazy) -> Any:
    if type(value) not in (list, tuple):
        return arrays(member, value)[1]
    return np.stack([_stacked(item, member) for item in value])


def _conform(x: Any, wanted: Conversion) -> Any:
    copy = _COPY_MODES[wanted.copy.name] if isinstance(wanted.copy, np._CopyMode) else wanted.copy
    letter, dtype = order_letter(wanted.order, "K"), x.dtype if wanted.dtype is None else np.dtype(wanted.dtype)
    suits = type(x) is not LazyScalar and dtype == x.dtype and (letter in "KA" or x.flags[letter])
    if not suits and copy is not None and not copy:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if type(x) is LazyScalar:
        x = x[...]
    if copy or not suits:
        x = x.astype(dtype, letter)
        if constants.holds(x) or not isinstance(x, Lazy):  # NumPy made it, and kept the subclass.
            x = x if wanted.subok or x.__class__ is np.ndarray else x.view(np.ndarray)
    elif not wanted.subok and x.__class__ is not np.ndarray:
        x = views.alias(x)
    return x if x.ndim >= wanted.ndmin else x[(None,) * (wanted.ndmin - x.ndim)]
