"""Arrays that are lazy only in case something large is made of them.

In a call's scope `np.arange(n)` is lazy, since `i[:, None] - i` may follow. But it may as well go on to an `if` or a C
routine, and that should cost what it does in NumPy. So an array that is in memory and owes nothing to the arguments is
a *constant*. NumPy runs an operation on constants at once, unless it is large and can be traced, and that is no break.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.trace import breaks, cache, kinds, segment, trees
from tilewise.trace.functions import making
from tilewise.trace.lazy import Lazy
from tilewise.trace.registry import Handler, UnsupportedError
from tilewise.trace.storage import STALE

if TYPE_CHECKING:
    from tilewise.trace.call import Call

Function = Callable[..., Any]

TINY_SIZE = 16
"""An array of so few elements is a shape, a point or some coefficients. It is lazy only so that it can be written."""

_MOST_TINY_ARRAYS = 256
"""A call that makes more is looping over points, and gets the rest as NumPy's own, which are much quicker."""

SMALL_WORK = 2**16
"""NumPy does so many element operations in about the time that it takes to trace one."""

_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge, np.less, np.less_equal, np.greater, np.greater_equal)


def holds(value: Any) -> bool:
    """Whether a value is a constant."""
    return isinstance(value, Lazy) and value._storage.constant_version == value._storage.version


def stays_plain(call: Call, size: int) -> bool:
    """Whether an array that is about to be made is better not lazy."""
    if size > TINY_SIZE or call.options.strict:
        return False
    _tiny_arrays[call] = count = _tiny_arrays.get(call, 0) + 1
    return count > _MOST_TINY_ARRAYS


_tiny_arrays: weakref.WeakKeyDictionary[Call, int] = weakref.WeakKeyDictionary()


def borrow(call: Call, array: Any) -> Lazy:
    """A constant for an array that others can reach."""
    return _mark(call.adopt(array, volatile=True))


def keep(call: Call, array: Any) -> Any:
    """A constant for an array that NumPy has just made."""
    if not kinds.is_plain(array):
        return array
    call.evaluator.scratch.add(array)
    return _mark(call.adopt(array, pinned=False))


def counted(call: Call, result: Any) -> Any:
    """Take the arrays that NumPy has just made off the budget."""
    for leaf in trees.leaves(result):
        if type(leaf) is np.ndarray:
            call.evaluator.scratch.add(leaf)
    return result


def _mark(array: Lazy) -> Lazy:
    array._storage.constant_version = array._storage.version
    array._call.has_constants = True
    return array


def lazy_operands(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Lazy]:
    found = []
    for value in (*arguments, *keywords.values()):
        if isinstance(value, Lazy):
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            found += lazy_operands(value, {})
    return found


def run(
    call: Call,
    function: Function,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    handler: Handler | None,
    what: str | None = None,
) -> Any:
    """An operation on constants alone. The results stay NumPy's if `what` names a conversion."""
    operands = lazy_operands(arguments, keywords)
    writes = any(target is not None for target in breaks.written(function, arguments, keywords))
    if function is operator.setitem and _is_unread(arguments[0]):  # Filling a table, so it has to be quick.
        return operator.setitem(*with_values(call, arguments))
    if handler is not None and not writes and not _is_plainly_small(call, function, arguments):
        try:
            result = call.trace(_with_positions(call, function, arguments), keywords, handler)
        except UnsupportedError:
            pass
        else:
            if not _is_small(call, [leaf for leaf in trees.leaves(result) if call.owns(leaf)]):
                return result
    result = breaks.run_in_numpy(call, function, arguments, keywords, None, what)
    if function is operator.setitem and isinstance(arguments[0], Lazy):
        arguments[0]._storage.has_readers = False  # They have been given a copy.
    given = {array._storage for array in map(_mark, operands)}

    def settle(leaf: Any) -> Any:
        if not call.owns(leaf) or leaf._storage in given:
            return leaf
        return call.value(leaf) if not leaf._storage.pinned and stays_plain(call, leaf.size) else _mark(leaf)

    return trees.map_leaves(settle, result)


def _with_positions(call: Call, function: Function, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """If a large mask compares two ranges, they become formulas, from which the compiler can tell what it hides.

    They are known by their values, since a range may have been sliced, shifted or made before the call.
    """
    if function not in _ORDERINGS or len(arguments) != 2 or not all(map(holds, arguments)):
        return arguments
    if any(x.dtype != np.intp or x.size < 2 or x.size != max(x.shape) for x in arguments):
        return arguments
    ranges = [call.value(x).ravel() for x in arguments]
    if arguments[0].shape == arguments[1].shape or any((np.diff(values) != 1).any() for values in ranges):
        return arguments

    def formula(operand: Lazy, start: int) -> Any:
        positions = making.positions(call, operand.size)
        return (positions + start if start else positions).reshape(operand.shape)

    return tuple(formula(x, int(values[0])) for x, values in zip(arguments, ranges, strict=True))


def _is_unread(array: Any) -> bool:
    return isinstance(array, Lazy) and not (array._storage.has_readers or array._storage.pinned)


def _is_plainly_small(call: Call, function: Function, arguments: Sequence[Any]) -> bool:
    """Whether an elementwise operation is known to be small without being traced."""
    if not (breaks.is_arithmetic(function) or (isinstance(function, np.ufunc) and function.signature is None)):
        return False
    shapes = {x.shape for x in arguments if isinstance(x, np.ndarray)}
    size = math.prod(map(math.prod, shapes))
    return size <= SMALL_WORK and call.evaluator.can_spare(size * np.dtype(complex).itemsize)


def _is_small(call: Call, results: Sequence[Lazy]) -> bool:
    """Whether NumPy should make these instead. Views and answers that need no array are kept as they are."""
    pending = [array._storage for array in results if array._storage.memory is None]
    if not pending:
        return False
    cost = cache.interned(segment.cut(call.tape, call.external_feeds, [(s.version, s.order) for s in pending])).cost
    count_bytes = sum(storage.nbytes for storage in pending)
    return cost.work <= SMALL_WORK and (count_bytes <= 8 * TINY_SIZE or call.evaluator.can_spare(count_bytes))


def mixed(call: Call, function: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments of an operation on constants and other lazy arrays.

    Integers and masks get their values, so that an index is checked at its own line, and shapes that depend on them
    are known.
    """
    for target in trees.leaves(breaks.written(function, arguments, keywords)):
        if holds(target):
            target._storage.constant_version = STALE
    if isinstance(function, np.ufunc) or breaks.is_arithmetic(function):
        return arguments

    def shown(leaf: Any) -> Any:
        return call.value(leaf) if holds(leaf) and leaf.dtype.kind in "biu" else leaf

    return arguments[:1] + trees.map_leaves(shown, arguments[1:])  # type: ignore[no-any-return]


def with_values(call: Call, tree: Any) -> Any:
    """A tree with its constants' values, which are only to be read."""
    return trees.map_leaves(lambda leaf: call.value(leaf) if holds(leaf) else leaf, tree)
