"""`x[mask]`, for as long as nothing needs its shape.

A selection remembers how it was made: by a mask, and then by elementwise operations with scalars or with selections
by the same mask. If it is stored through that mask, the operations are applied to the whole of `x` and the write is a
select. Any other use makes it an ordinary array, by the indexing that was put off.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.trace import breaks, constants, feeds, trees
from tilewise.trace.elements import BASIC
from tilewise.trace.lazy import NO_KEYWORDS, Lazy, LazyArray, LazyScalar
from tilewise.trace.primitives import COMPILED_DTYPES
from tilewise.trace.registry import HANDLERS, Handler, UnsupportedError

if TYPE_CHECKING:
    from tilewise.trace.call import Call

_LONGEST_CHAIN = 64
_set_class = vars(object)["__class__"].__set__


@dataclass(eq=False)
class Masked:
    """`view[:, ..., :, mask]`, with `axis` colons. A mask that is not lazy is a private copy."""

    view: Lazy
    axis: int
    mask: Any
    line: tuple[str, int]
    detached: bool = False

    def spread(self) -> Any:
        """The mask, with axes that broadcast against the view."""
        return self.mask[(..., *[None] * (self.view.ndim - self.axis - self.mask.ndim))]

    def matches(self, other: Masked) -> bool:
        if (self.view.shape, self.axis, self.mask.shape) != (other.view.shape, other.axis, other.mask.shape):
            return False
        if not isinstance(self.mask, Lazy) or not isinstance(other.mask, Lazy):
            return type(self.mask) is type(other.mask) and feeds.same_bits(self.mask, other.mask)
        call = self.view._call
        return _same_value(call, call.read(self.mask), call.read(other.mask), _LONGEST_CHAIN)


def masked(x: Lazy, key: Any) -> Masked | None:
    """For a key of one mask that fits, among integers and slices. With integers, the mask's axes have to be first."""
    items = key if type(key) is tuple else (key,)
    others = [place for place, item in enumerate(items) if type(item) not in BASIC]
    if len(others) != 1 or type(mask := items[others[0]]) not in (LazyArray, np.ndarray):
        return None
    if mask.dtype.kind != "b" or not mask.ndim or (isinstance(mask, Lazy) and mask._call is not x._call):
        return None
    before, after = items[: others[0]], items[others[0] + 1 :]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    named = mask.ndim + sum(item is not None and item is not Ellipsis for item in before + after)
    if named > x.ndim or len(ellipses) > 1:
        return None
    axis = sum(x.ndim - named if item is Ellipsis else type(item) is not int for item in before)
    if axis and int in map(type, items):
        return None
    view = x[(*before, *[slice(None)] * mask.ndim, *after)]
    if view.shape[axis : axis + mask.ndim] != mask.shape:
        return None
    return Masked(view, axis, mask[...], x._call.line)


@dataclass(eq=False)
class _Applied:
    function: Callable[..., Any]
    handler: Handler
    operands: Sequence[Any]
    line: tuple[str, int]
    size: int


_Recipe = Masked | _Applied


class Selection(LazyArray):
    """Its state is unset, so that the first look at it is seen. From then on it is a plain `LazyArray`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        self._call.selections.resolve(self._call)
        if type(self) is Selection:
            raise AttributeError(f"the selection has no {name!r}, since making it failed")
        return getattr(self, name)


class Selections(dict[int, tuple["weakref.ref[Lazy]", _Recipe]]):
    """The recipes of one call's live selections, by their `id`."""

    def defer(self, call: Call, recipe: _Recipe) -> Lazy:
        array = object.__new__(Selection)
        array._call, array._origin = call, None
        key = id(array)
        self[key] = weakref.ref(array, lambda _: self.pop(key, None)), recipe
        return array

    def select(self, call: Call, x: Lazy, key: Any) -> Any:
        """`x[key]` if it is a selection that can be put off, and otherwise `NotImplemented`."""
        if x._storage.volatile or x.dtype not in COMPILED_DTYPES or (found := masked(x, key)) is None:
            return NotImplemented
        if not isinstance(found.mask, Lazy) and call.evaluator.can_spare(found.mask.nbytes):
            found.mask = found.mask.copy()
            call.evaluator.scratch.add(found.mask)
        elif not isinstance(found.mask, Lazy) or found.mask._storage.volatile:
            return NotImplemented
        return self.defer(call, found)

    def intercept(
        self,
        call: Call,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        handler: Handler | None,
    ) -> Any:
        """An operation's result if it can be put off too. Otherwise `NotImplemented`, and its operands are arrays."""
        if not any(type(leaf) is Selection for leaf in trees.leaves((arguments, keywords))):
            return NotImplemented
        if not call.closed and not keywords and handler is not None:
            try:
                if function is operator.setitem and Selection not in map(type, trees.leaves(arguments[:2])):
                    place = constants.mixed(call, function, arguments[:2], keywords)
                    return call.trace((*place, arguments[2]), keywords, handler)
                if _is_elementwise(function):
                    return call.trace((call, function, handler, arguments), keywords, self._apply)
            except UnsupportedError:
                pass
        self.resolve(call)
        return NotImplemented

    def _apply(self, call: Call, function: Callable[..., Any], handler: Handler, arguments: tuple[Any, ...]) -> Lazy:
        in_place = breaks.is_in_place_operator(function)
        operands = [self[id(x)][1] if type(x) is Selection else x for x in arguments]
        scalars = (x for x in operands if not isinstance(x, _Recipe))
        size = 1 + sum(x.size for x in operands if isinstance(x, _Applied))
        recipe = _Applied(function, handler, operands, call.line, size)
        if size > _LONGEST_CHAIN or not all(type(x) is LazyScalar or np.isscalar(x) for x in scalars):
            raise UnsupportedError
        first, *others = _sources(recipe)
        if not all(map(first.matches, others)):
            raise UnsupportedError
        _whole(recipe)  # For NumPy's errors, at this line.
        if not in_place:
            return self.defer(call, recipe)
        self[id(arguments[0])] = self[id(arguments[0])][0], recipe
        return arguments[0]  # type: ignore[no-any-return]

    def whole(self, selection: Lazy, place: Masked) -> Lazy:
        """What a selection would be if its mask, which has to be that of `place`, were true everywhere."""
        recipe = self[id(selection)][1]
        if not place.matches(next(_sources(recipe))):
            raise UnsupportedError
        return _whole(recipe)

    def detach(self) -> None:
        """Something is about to be written, which the selections must not see."""
        for _, recipe in list(self.values()):
            for source in _sources(recipe):
                if not source.detached:
                    copy = source.view._call.copy
                    source.view, source.detached = copy(source.view), True
                    source.mask = copy(source.mask) if isinstance(source.mask, Lazy) else source.mask

    def resolve(self, call: Call) -> None:
        """Make every selection an array. An error leaves the rest as they were."""
        pending, made, line = dict(self), dict[_Recipe, Lazy](), call.line
        self.clear()
        try:
            for key, (reference, recipe) in list(pending.items()):
                if (array := reference()) is not None:
                    value = _selected(call, recipe, made)
                    _set_class(array, LazyArray)
                    if isinstance(value, Lazy):
                        state = value._storage, value._access, value._shape, value._strides
                    else:
                        state = call.adopt(value)._storage, (), value.shape, value.strides
                    Lazy.__init__(array, call, *state)
                del pending[key]
        finally:
            self.update(pending)
            call.line = line


def _is_elementwise(function: Callable[..., Any]) -> bool:
    if isinstance(function, np.ufunc):
        return function.signature is None and function.nout == 1
    return breaks.is_arithmetic(function) and function not in (operator.imatmul, divmod)


def _sources(recipe: _Recipe) -> Iterator[Masked]:
    if isinstance(recipe, Masked):
        yield recipe
    else:
        for operand in recipe.operands:
            if isinstance(operand, _Recipe):
                yield from _sources(operand)


def _whole(recipe: _Recipe) -> Lazy:
    if isinstance(recipe, Masked):
        return recipe.view
    first, *others = (_whole(x) if isinstance(x, _Recipe) else x for x in recipe.operands)
    first = first.copy("K") if breaks.is_in_place_operator(recipe.function) else first
    return recipe.handler(first, *others)  # type: ignore[no-any-return]


def _selected(call: Call, recipe: _Recipe, made: dict[_Recipe, Lazy]) -> Lazy:
    if recipe not in made:
        if isinstance(recipe, Masked):
            function, handler = operator.getitem, HANDLERS[operator.getitem]
            operands = [recipe.view, (*[slice(None)] * recipe.axis, recipe.mask) if recipe.axis else recipe.mask]
        else:
            function, handler = recipe.function, recipe.handler
            operands = [_selected(call, x, made) if isinstance(x, _Recipe) else x for x in recipe.operands]
            if breaks.is_in_place_operator(function):
                operands[0] = operands[0].copy("K")  # type: ignore[union-attr]
        call.line = recipe.line
        made[recipe] = call.carry_out(function, tuple(operands), NO_KEYWORDS, handler)
    return made[recipe]


def _same_value(call: Call, first: int, second: int, depth: int) -> bool:
    """Whether two ids are known to be equal, as those of `x > 0` written twice are."""
    tape, known = call.tape, call.external_feeds
    pairs = [(first, second)]
    for _ in range(depth):
        if not pairs:
            return True
        pair = list(pairs.pop())
        for side in (0, 1):
            while pair[side] not in known and tape[pair[side]][0] == "copy":
                pair[side] = tape[pair[side]][1][0]
        if pair[0] != pair[1]:
            if pair[0] in known or pair[1] in known:
                return False
            one, other = tape[pair[0]], tape[pair[1]]
            # Scalars that compare equal, such as 0.0 and -0.0, are told apart by their text.
            if (one[0], one[3:5], len(one[1]), repr(one[2])) != (other[0], other[3:5], len(other[1]), repr(other[2])):
                return False
            pairs += zip(one[1], other[1], strict=True)
    return not pairs
