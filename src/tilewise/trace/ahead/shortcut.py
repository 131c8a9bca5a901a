"""The usual call of an `Executable`, with everything that is the same each time worked out beforehand.

It serves work that is one program, for arguments that are passed, nested and laid out as they were at compilation. It
raises no error of its own: whatever it does not recognise, it declines, and the general way then deals with it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.trace import trees
from tilewise.trace.evaluation import script
from tilewise.trace.feeds import owner
from tilewise.trace.spec import Array, Memory, Spec, whole_of
from tilewise.trace.storage import Access, apply_access

DECLINED = object()

Slots = list[Any]
"""A call's arrays: the arguments, the constants that the work reads, and then what the program returns."""

_Matcher = Callable[[Any, Slots], bool]
_Getter = Callable[[Slots], Any]
_IMMUTABLE = (bool, int, str, bytes, type(None), float, complex, np.generic)


class Result:
    """How to make one returned array: as a view of an argument, a feed or one of the program's results."""

    def __init__(self, source: Any, access: Access, scalar: bool, writeable: bool) -> None:
        self.source, self.access, self.scalar, self.writeable = source, access, scalar, writeable

    def of(self, memory: Array) -> Any:
        view = apply_access(memory, self.access, self.writeable)
        return view[()] if self.scalar else view


class _UnusualError(Exception):
    pass


class Shortcut:
    """`given` is the arguments and the keywords, with a `Spec` for each array. `returned` has a `Result` for each."""

    def __init__(self, given: Any, actions: script.Script, returned: Any) -> None:
        if len(actions) != 1 or not isinstance(run := actions[0], script.Run):
            raise _UnusualError
        self._slots: dict[int, int] = {}
        self._matches, self._matches_keywords = (self._matcher(part) for part in (tuple(given[0]), dict(given[1])))
        self._has_keywords, arguments = bool(given[1]), len(self._slots)
        self._constants = [*{id(feed): feed for feed in run.piece.feeds if not isinstance(feed, Spec)}.values()]
        self.constant_bytes = sum(owner(constant).nbytes for constant in self._constants)
        for constant in self._constants:
            self._slots[id(constant)] = len(self._slots)
        self._code, self._scalars = run.code, run.piece.scalars
        self._feeds = [*map(self._getter, run.piece.feeds)]

        fresh = {at: each for at, each in enumerate(run.destinations) if id(whole_of(each)) not in self._slots}
        self._targets = {at: self._getter(each) for at, each in enumerate(run.destinations) if at not in fresh}
        written = {self._slots[id(whole_of(run.destinations[at]))] for at in self._targets}
        self._written = [(slot, [other for other in range(arguments) if other != slot]) for slot in written]
        if any(
            whole_of(each) is not each or each.strides != script.fresh_like(each).strides for each in fresh.values()
        ):
            raise _UnusualError
        first = len(self._slots)
        self._slots |= {id(each): first + at for at, each in fresh.items()}
        arrays = [leaf for _, leaf in trees.paths(returned) if type(leaf) is Result]
        if len(set(map(id, arrays))) < len(arrays):  # An array that is returned twice is one object.
            raise _UnusualError
        self._result = self._builder(returned)

    def __call__(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        """The function's result, or `DECLINED` before anything is done."""
        slots: Slots = []
        if not self._matches(arguments, slots):
            return DECLINED
        if (keywords or self._has_keywords) and not self._matches_keywords(keywords, slots):
            return DECLINED
        targets = None
        if self._written:
            for slot, others in self._written:
                if not slots[slot].flags.writeable or any(np.may_share_memory(slots[slot], slots[n]) for n in others):
                    return DECLINED
            targets = {at: get(slots) for at, get in self._targets.items()}
        slots += self._constants
        slots += self._code([get(slots) for get in self._feeds], self._scalars, targets)
        return self._result(slots)

    def _matcher(self, expected: Any, above: Sequence[int] = ()) -> _Matcher:
        """What tells whether a value is as expected, and adds its arrays to the slots."""
        if type(expected) is Spec:
            if id(expected) in self._slots:
                raise _UnusualError
            self._slots[id(expected)] = len(self._slots)
            return _array_matcher(expected)
        if (children := trees.items(expected)) is None:
            return lambda value, slots: value is expected or same_constant(value, expected)
        if id(expected) in above:
            raise _UnusualError
        kind, keys = type(expected), list(children)
        matchers = [self._matcher(child, (*above, id(expected))) for child in children.values()]
        is_sequence = kind is tuple or kind is list

        def matches(value: Any, slots: Slots) -> bool:
            if type(value) is not kind:
                return False
            if not is_sequence:
                if list(items := trees.items(value) or {}) != keys:
                    return False
                value = items.values()
            if len(value) != len(matchers):
                return False
            for matcher, child in zip(matchers, value):  # noqa: B905, SIM110  Either would cost a third of the time.
                if not matcher(child, slots):
                    return False
            return True

        return matches

    def _getter(self, memory: Memory) -> _Getter:
        if (slot := self._slots.get(id(whole_of(memory)))) is None:
            raise _UnusualError
        if isinstance(memory, Spec) and (access := memory.access):
            return lambda slots: apply_access(slots[slot], access, writeable=True)
        return operator.itemgetter(slot)

    def _builder(self, returned: Any) -> _Getter:
        if type(returned) is Result:
            if (slot := self._slots.get(id(returned.source))) is None:
                raise _UnusualError
            if returned.access or not (returned.scalar or returned.writeable):
                return lambda slots: returned.of(slots[slot])
            return (lambda slots: slots[slot][()]) if returned.scalar else operator.itemgetter(slot)
        if isinstance(returned, _IMMUTABLE):
            return lambda slots: returned
        if (children := trees.items(returned)) is None or type(returned) not in (tuple, list, dict):
            raise _UnusualError
        kind, builders = type(returned), {key: self._builder(child) for key, child in children.items()}
        if kind is dict:
            return lambda slots: {key: build(slots) for key, build in builders.items()}
        return lambda slots: kind([build(slots) for build in builders.values()])


def make(given: Any, actions: script.Script, returned: Any) -> Shortcut | None:
    try:
        return Shortcut(given, actions, returned)
    except (_UnusualError, RecursionError):  # The second comes of a result that holds itself.
        return None


def same_constant(value: Any, expected: Any) -> bool:
    if value is expected or type(value) is not type(expected):
        return value is expected
    if type(value) is float and value:  # Only zeros have two spellings.
        return value == expected or (value != value and expected != expected)
    if isinstance(value, float | complex | np.generic):
        return np.asarray(value).tobytes() == np.asarray(expected).tobytes()
    return (value == expected) is True


def _array_matcher(expected: Spec) -> _Matcher:
    shape, dtype, strides, plain = expected.shape, expected.dtype, expected.strides, np.ndarray

    def matches(value: Any, slots: Slots) -> bool:
        slots.append(value)
        return type(value) is plain and value.shape == shape and value.strides == strides and value.dtype == dtype

    return matches
