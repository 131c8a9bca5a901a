"""The bodies of `grad`, `value_and_grad` and `vjp`, which run inside a traced call.

Each differentiated array is replaced by a copy, which is a source of the derivative. So an array that is passed twice
has two gradients, and a write to it does not reach the caller.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.autodiff import tape
from tilewise.autodiff.program import INPUT
from tilewise.options import resolve
from tilewise.trace import kinds, layout, routing, trees
from tilewise.trace.activity import Activity, Differentiating
from tilewise.trace.call import Call
from tilewise.trace.functions.operands import read_as
from tilewise.trace.layout import Order, Shape
from tilewise.trace.lazy import Lazy, LazyScalar
from tilewise.trace.location import user_line
from tilewise.trace.primitives import COMPILED_DTYPES
from tilewise.trace.spec import DType, describe


class _Kind:
    """What a cotangent has in common with its array. It is no container, so it can be a leaf."""

    def __init__(self, array: Lazy) -> None:
        self.shape: Shape = array.shape
        self.dtype: DType = array.dtype
        self.order: Order = layout.order_of(array)
        self.scalar = type(array) is LazyScalar

    def array(self, call: Call, value: int | None) -> Lazy:
        if value is None:
            value = call.record("broadcast", (call.constant(self.dtype.type(0)),), (), self.shape, self.dtype)
        return call.new_copy(value, self.shape, self.dtype, self.order, self.scalar)


class _Wrapper(Differentiating):
    def __init__(self, function: Callable[..., Any], name: str, has_aux: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name, self._has_aux = name, has_aux

    @contextlib.contextmanager
    def _differentiating(
        self, call: Call, arguments: Sequence[Any], places: Sequence[int]
    ) -> Iterator[tuple[Activity, list[Any], tuple[Any, ...]]]:
        """Gives the arguments with sources at these places, and trees that describe those."""
        sources: list[Lazy] = []

        def source(path: trees.Path, leaf: Any) -> Lazy:
            array = _lazy(call, leaf)
            if array is None or array.dtype.kind not in "fc" or array.dtype not in COMPILED_DTYPES:
                what = f"`{trees.spell(path)}` is {_spell(leaf)}"
                raise TypeError(f"{self._name} differentiates floating-point and complex arrays, and {what}.")
            if not array.dtype.isnative:
                array = array.astype(array.dtype.newbyteorder())
            sources.append(call.copy(array, scalar=type(array) is LazyScalar))
            return sources[-1]

        given = list(arguments)
        for place in places:
            given[place] = _map(source, arguments[place], ((tuple, f"args[{place}]"),))
        described = _map(lambda path, leaf: _Kind(leaf), tuple(given[place] for place in places))
        active = Activity(map(call.read, sources))
        call.activities.append(active)
        try:
            yield active, given, described
        finally:
            call.activities.remove(active)

    def _split(self, returned: Any) -> tuple[Any, tuple[Any, ...]]:
        if not self._has_aux:
            return returned, ()
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"with has_aux=True the function must return a pair, and it returned {_spell(returned)}.")
        return returned[0], (returned[1],)


class Gradient(_Wrapper):
    """`argnums` is one position or a tuple of them, and the gradient is then one tree or a tuple."""

    def __init__(
        self, function: Callable[..., Any], argnums: int | tuple[int, ...], has_aux: bool, with_value: bool
    ) -> None:
        super().__init__(function, "value_and_grad" if with_value else "grad", has_aux)
        self._argnums, self._with_value = argnums, with_value

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        call = _current_call(arguments, keywords)
        with self._differentiating(call, arguments, self._places(len(arguments))) as (active, given, described):
            value, aux = self._split(self.__wrapped__(*given, **keywords))
            result = _lazy(call, value)
            if result is None or result.shape or result.dtype.kind != "f":
                several = isinstance(value, tuple) and len(value) == 2
                advice = "Pass has_aux=True to return more." if several else "Reduce it to one, or use vjp."
                raise TypeError(
                    f"{self._name} takes a function that returns one real floating-point number, "
                    f"and it returned {_spell(value)}. {advice}"
                )
            cotangents = tape.pull_back(call, active, [call.read(result)])
        gradients = _filled(call, described, cotangents)
        gradient = gradients if isinstance(self._argnums, tuple) else gradients[0]
        if self._with_value:
            return ((value, *aux) if aux else value), gradient
        return (gradient, *aux) if aux else gradient

    def _places(self, count: int) -> list[int]:
        places = self._argnums if isinstance(self._argnums, tuple) else (self._argnums,)
        if not all(-count <= place < count for place in places):
            raise TypeError(f"argnums={self._argnums} is out of range: the call has {count} positional arguments.")
        if len({place % count for place in places}) < len(places):
            raise ValueError(f"argnums={self._argnums} names an argument twice.")
        return [place % count for place in places]

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradient, (self.__wrapped__, self._argnums, self._has_aux, self._with_value)

    def __repr__(self) -> str:
        return f"<{self._name} of {self.__wrapped__!r}>"


class Vjp(_Wrapper):
    """`options` are those for a pullback that is called outside any jitted function."""

    def __init__(self, function: Callable[..., Any], has_aux: bool, options: Mapping[str, object]) -> None:
        super().__init__(function, "vjp", has_aux)
        self._given_options = options

    def __call__(self, /, *primals: Any) -> tuple[Any, ...]:
        call = _current_call(primals, {})
        with self._differentiating(call, primals, range(len(primals))) as (active, given, described):
            value, aux = self._split(self.__wrapped__(*given))
            leaves = {keys: _lazy(call, leaf) for keys, leaf in _by_keys(value).items()}
            results = {keys: x for keys, x in leaves.items() if x is not None and x.dtype.kind in "fc"}
            derivation, values = tape.derive(call, active, [*map(call.read, results.values())], True, complete=True)
        inputs = [(each, step) for each, step in zip(values, derivation.forward, strict=True) if step[0] == INPUT]
        saved = tuple(_saved(call, each, shape, dtype) for each, (*_, shape, dtype) in inputs)
        kinds_of_results = dict.fromkeys(leaves) | {keys: _Kind(x) for keys, x in results.items()}
        body = _Backward(self.__wrapped__, derivation, described, kinds_of_results, self._given_options)
        return value, Pullback(body, saved), *aux


def _saved(call: Call, value: int, shape: Shape, dtype: DType) -> Any:
    """A copy that has the memory order of what it copies, if that is in memory."""
    source = call.tape[value][1][0] if value in call.tape and call.tape[value][0] == "copy" else value
    if value not in call.external_feeds and call.tape[value][0] == "constant":
        return call.tape[value][2][0][1]
    memory = call.external_feeds.get(source)
    return call.new_copy(value, shape, dtype, layout.c_order(len(shape)) if memory is None else layout.order_of(memory))


class _Backward(Differentiating):
    """All of a pullback but its arrays. `results` has None for a result that has no cotangent."""

    def __init__(
        self,
        function: Callable[..., Any],
        derivation: tape.Derivation,
        primals: tuple[Any, ...],
        results: Mapping[tuple[Any, ...], _Kind | None],
        options: Mapping[str, object],
    ) -> None:
        self.__wrapped__ = function
        self.derivation, self.primals, self.results, self.options = derivation, primals, results, options

    def __call__(self, saved: Sequence[Any], cotangent: Any) -> tuple[Any, ...]:
        call, given = _current_call((saved, cotangent), {}), _by_keys(cotangent)
        wanted = {keys: kind for keys, kind in self.results.items() if kind is not None}
        if not wanted.keys() <= given.keys() <= self.results.keys():
            ours, theirs = (", ".join(map(_spell_keys, each)) or "nothing" for each in (self.results, given))
            raise TypeError(f"the cotangent must have the structure of the result, {ours}, and it has {theirs}.")
        seeds = []
        for keys, kind in wanted.items():
            array = _lazy(call, given[keys])
            if array is None or array.shape != kind.shape or not np.can_cast(array.dtype, kind.dtype, "same_kind"):
                error = TypeError if array is None or array.shape == kind.shape else ValueError
                expected = describe(kind.shape, kind.dtype)
                raise error(f"{_spell_keys(keys)} is {expected}, and its cotangent is {_spell(given[keys])}.")
            seeds.append(read_as(call, array, kind.dtype))
        inputs = [call.read(each) if call.owns(each) else call.constant(each) for each in saved]
        forward = tape.record_forward(call, self.derivation, inputs)
        return _filled(call, self.primals, tape.record_backward(call, self.derivation, forward, seeds))


@dataclass(frozen=True, eq=False, repr=False)
class Pullback:
    """From a cotangent of the result to one for each primal.

    It is a container of the arrays that the function read, so it can be returned from a jitted function, or passed
    to one.
    """

    _body: _Backward
    _saved: tuple[Any, ...]

    def __call__(self, cotangent: Any, /) -> tuple[Any, ...]:
        router = routing.Router(self._body)
        return router(resolve(self._body.options), (self._saved, cotangent), {})  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<pullback of {self._body.__wrapped__!r}>"


def _current_call(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
    call = routing.open_call(trees.leaves((arguments, keywords)))
    assert call is not None, "a router traces every `Differentiating` function"
    call.line = user_line()
    return call


def _lazy(call: Call, leaf: Any) -> Lazy | None:
    """None if it is neither a number nor an array of numbers."""
    if isinstance(leaf, Lazy):
        return leaf if call.owns(leaf) else _lazy(call, np.asarray(leaf))
    if kinds.is_plain(leaf):
        return call.adopt(leaf, volatile=True)
    if isinstance(leaf, int | float | complex | np.number | np.bool_) and np.asarray(leaf).dtype in COMPILED_DTYPES:
        return call.new_scalar(np.asarray(leaf)[()])
    return None


def _map(
    function: Callable[[trees.Path, Any], Any], tree: Any, path: trees.Path = (), above: Sequence[int] = ()
) -> Any:
    """A copy of a tree, in which None stays. A container that occurs twice is copied twice, as JAX would."""
    if (before := trees.items(tree)) is None:
        return None if tree is None else function(path, tree)
    if id(tree) in above:
        raise ValueError(f"`{trees.spell(path)}` contains itself, so it cannot be differentiated.")
    after = {key: _map(function, x, (*path, (type(tree), key)), (*above, id(tree))) for key, x in before.items()}
    return trees.copied(tree, before, after)


def _filled(call: Call, described: tuple[Any, ...], cotangents: Sequence[int | None]) -> tuple[Any, ...]:
    values = iter(cotangents)
    return _map(lambda path, kind: kind.array(call, next(values)), described)  # type: ignore[no-any-return]


def _by_keys(tree: Any) -> dict[tuple[Any, ...], Any]:
    """A list will do for a tuple, and a dict may have another order."""
    return {tuple(key for _, key in path): leaf for path, leaf in trees.paths(tree)}


def _spell_keys(keys: Sequence[Any]) -> str:
    return "`result" + "".join(f"[{key!r}]" for key in keys) + "`"


def _spell(value: Any) -> str:
    if isinstance(value, Lazy | np.generic) or kinds.is_plain(value):
        return describe(value.shape, value.dtype)
    return repr(value) if value is None or type(value) in (bool, int, float, complex, str) else kinds.name_of(value)
