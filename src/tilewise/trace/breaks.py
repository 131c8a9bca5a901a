"""Hand an operation to NumPy, and go on tracing.

Its lazy operands are computed, pending readers of whatever it writes to are made safe, and the arrays that it returns
become lazy again. Memory that it lets untraced code reach is volatile from then on.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilewise.errors import Error
from tilewise.trace import activity, feeds, kinds, trees
from tilewise.trace.evaluation import snapshots
from tilewise.trace.lazy import BINARY_OPERATORS, Lazy, Method
from tilewise.trace.recorder import current_tracer, set_current_tracer
from tilewise.trace.registry import Handler

if TYPE_CHECKING:
    from tilewise.trace.call import Call

T = TypeVar("T")
Function = Callable[..., Any]

_IN_PLACE = {getattr(operator, f"__i{name}__"): f"`{symbol}=`" for name, symbol in BINARY_OPERATORS.items()}
_OPERATORS = {
    **{getattr(operator, f"__{name}__"): f"`{symbol}`" for name, symbol in BINARY_OPERATORS.items()},
    operator.lt: "`<`",
    operator.le: "`<=`",
    operator.gt: "`>`",
    operator.ge: "`>=`",
    operator.eq: "`==`",
    operator.ne: "`!=`",
    operator.neg: "`-`",
    operator.pos: "`+`",
    operator.invert: "`~`",
    operator.abs: "abs()",
    divmod: "divmod()",
    operator.getitem: "indexing",
    operator.setitem: "assignment",
    **_IN_PLACE,
}
_WRITING_FUNCTIONS = {
    *_IN_PLACE,
    *(operator.setitem, np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal),
}
_WRITING_METHODS = frozenset({"sort", "partition", "fill", "put", "resize", "setfield", "byteswap"})
_IMMUTABLE: tuple[type, ...] = (type(None), bool, int, float, complex, str, bytes, np.dtype, type)
_IMMUTABLE += (np.bool_, np.number, np.datetime64)  # Not `np.void`: one record is a view.


def name_of(function: Function) -> str:
    """An operation as the user wrote it."""
    if isinstance(function, Method):
        return f"ndarray.{function.name}"
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{name_of(ufunc)}.{function.__name__}"
    if isinstance(function, np.ufunc):
        return f"np.{function.__name__}" if getattr(np, function.__name__, None) is function else function.__name__
    return _OPERATORS.get(function) or f"{function.__module__}.{function.__name__}".replace("numpy.", "np.", 1)


def is_arithmetic(function: Function) -> bool:
    """Whether an operation is one of Python's operators that work element by element."""
    return function in _OPERATORS and function not in (operator.getitem, operator.setitem, operator.matmul)


def is_in_place_operator(function: Function) -> bool:
    return function in _IN_PLACE


def returns_nothing(function: Function) -> bool:
    """Whether an operation does nothing but write to the elements of its first argument."""
    if isinstance(function, Method):
        return function.name in _WRITING_METHODS - {"byteswap", "resize"}
    return function in _WRITING_FUNCTIONS or getattr(function, "__name__", None) == "at"


def reason(function: Function, detail: str) -> str:
    return f"{name_of(function)} is not compiled {detail}".rstrip()


def unknown_arguments(handler: Handler, keywords: Mapping[str, Any]) -> str:
    unknown = [f"{name}=" for name in keywords if name not in inspect.signature(handler).parameters]
    return f"with {', '.join(unknown) or 'these arguments'}"


def look_at(call: Call, array: Lazy, function: Callable[[Any], T], what: str) -> T:
    if call.closed:
        return run_on_values(call, function, (array,), {})  # type: ignore[no-any-return]
    if activity.holders(call, [array._storage]):
        return activity.look_at(call, array, lambda copy: look_at(call, copy, function, what), what)
    call.note_break(f"{what} needs the value")
    (part,) = call.evaluator.parts([array], share=False)
    call.evaluator.compute_for_break([part], what)
    return call.call_numpy(function, (part,), {})  # type: ignore[no-any-return]


def run_on_values(call: Call, function: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """An operation on arrays that have outlived their call."""
    if not call.computes:
        raise Error("this array was made by `explain` or `compile`, which compute nothing, so it has no value.")
    for array in _operands(call, arguments, keywords):
        if array._storage.memory is None:
            (part,) = call.evaluator.parts([array])
            call.evaluator.compute([part._storage], scratch=False)
            array._become(part)
        # Its memory is the user's from here on, so the arrays that are still lazy must not depend on it.
        if call.tape:
            snapshots.protect(call, [array._storage.memory], None)  # type: ignore[list-item]
        if isinstance(value := call.value(array), np.ndarray):
            array._origin = value
    return call_with_values(call, function, arguments, keywords)


def run_in_numpy(
    call: Call,
    function: Function,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    why: str | None,
    what: str | None = None,
) -> Any:
    """The break itself. The results stay NumPy's own if `what` names a conversion.

    Without a `why` the operands are constants. Then it is no break, and it runs even where nothing else has values.
    """
    operands = _operands(call, arguments, keywords)
    targets = trees.leaves(written(function, arguments, keywords))
    if why is not None and activity.holders(call, (array._storage for array in operands)):
        if what is not None or any(target is not None for target in targets):
            raise activity.refusal(call.line, why)
        return activity.run_detached(call, functools.partial(run_in_numpy, call, function), arguments, keywords, why)
    if why is not None:
        call.note_break(why)
    evaluator, name = call.evaluator, what or name_of(function)
    call.selections.detach()
    parts = evaluator.parts(operands, whole={target._storage for target in targets if call.owns(target)})
    evaluator.compute_for_break(parts, name)
    memories = [t._storage.memory if call.owns(t) else t for t in targets if call.owns(t) or _is_array(t)]
    if memories:
        snapshots.protect(call, memories, name)

    substitutes = {id(array): part for array, part in zip(operands, parts, strict=True) if part is not array}
    if substitutes:
        for part in substitutes.values():
            part._writeable = False  # A write through a view that NumPy returns would not reach the storage.
        arguments, keywords = trees.map_leaves(lambda leaf: substitutes.get(id(leaf), leaf), (arguments, keywords))
    if why is None:
        result = call_with_values(call, function, arguments, keywords)
    else:
        result = call.call_numpy(function, arguments, keywords)
        if not call.computes:
            return result
    given = [leaf for leaf in trees.leaves((arguments, keywords)) if _is_array(leaf)]
    return _resume(call, result, list(zip(operands, parts, strict=True)), given, lazy=what is None)


def call_with_values(call: Call, function: Function, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """Call with each lazy array's value in its place. One that is written to and returned is itself again."""
    with call.evaluator.locks.lifted(), untraced():
        values = {id(array): call.value(array) for array in _operands(call, arguments, keywords)}
        if not values:
            # They are in a sequence of some other kind. NumPy's own code will ask for them one by one.
            function = getattr(function, "__wrapped__", function)
        plain_arguments, plain_keywords = trees.map_leaves(lambda x: values.get(id(x), x), (arguments, keywords))
        result = function(*plain_arguments, **plain_keywords)
    if call.closed:
        return result
    targets = {id(values[id(t)]): t for t in trees.leaves(written(function, arguments, keywords)) if call.owns(t)}
    return trees.map_leaves(lambda leaf: targets.get(id(leaf), leaf), result) if targets else result


def written(function: Function, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """The arguments that an operation may write to."""
    name = getattr(function, "name", None) if isinstance(function, Method) else getattr(function, "__name__", None)
    if isinstance(function, Method):
        writes_first = name in _WRITING_METHODS
        function = getattr(np, function.name, function)
    else:
        writes_first = function in _WRITING_FUNCTIONS or name == "at"
    named = dict(zip(_parameters(function) if len(arguments) > 1 else (), arguments, strict=False)) | dict(keywords)
    writes_first |= bool(named.get("overwrite_input")) or (function is np.nan_to_num and not named.get("copy", True))
    first = (arguments or [*keywords.values()])[:1] if writes_first else []
    return [*first, named.get("out")]


def _parameters(function: Function) -> tuple[str, ...]:
    # A ufunc's `out` always arrives as a keyword.
    return _signature(function) if hasattr(function, "__wrapped__") else ()


@functools.lru_cache(maxsize=1024)
def _signature(function: Function) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Before NumPy 2.4 its C functions have none. Those with an `out` take it third.
        return ("", "", "out") if function in (np.dot, np.concatenate) else ()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return tuple(parameter.name for parameter in parameters if parameter.kind in positional)


def _resume(call: Call, result: Any, operands: Sequence[tuple[Lazy, Lazy]], given: Sequence[Any], lazy: bool) -> Any:
    """Account for what NumPy returned, and make its arrays lazy. `given` are the operands that were never lazy."""
    returned = [leaf for leaf in trees.leaves(result) if not isinstance(leaf, (Lazy, *_IMMUTABLE))]
    owners = Counter(id(feeds.owner(leaf)) for leaf in returned if _is_array(leaf))
    replacements: dict[int, Lazy] = {}
    for leaf in returned:
        # An object of unknown make, such as an iterator or a buffer, may lead to any operand.
        sources = [pair for pair in operands if not _is_array(leaf) or feeds.overlap(leaf, _memory(pair[1]))]
        for array, part in sources:
            array._storage.pinned = part._storage.pinned = True
        if _is_array(leaf) and not sources:
            if any(feeds.overlap(leaf, other) for other in given):
                continue
            call.evaluator.scratch.add(leaf)
        if not (lazy and kinds.is_plain(leaf)) or _is_to_be_tagged(leaf, operands):
            _expose(call, leaf, [_memory(part) for _, part in sources])
        elif same := [array for array, _ in sources if array._origin is leaf]:
            replacements[id(leaf)] = same[0]
        else:
            alone = type(leaf) is np.ndarray and owners[id(feeds.owner(leaf))] == 1 and not sources
            pinned = not (alone and leaf.flags.writeable and _is_dense(leaf))
            volatile = any(part._storage.volatile for _, part in sources)
            replacements[id(leaf)] = call.adopt(leaf, pinned=pinned, volatile=volatile)
            call.evaluator.cheap_bytes = max(call.evaluator.cheap_bytes, feeds.snapshot_bytes(leaf))
    return trees.map_leaves(lambda leaf: replacements.get(id(leaf), leaf), result)


def _is_to_be_tagged(array: Any, operands: Sequence[tuple[Lazy, Lazy]]) -> bool:
    """An array that has just been given a subclass is about to get attributes, which a lazy one cannot take."""
    cls = type(array)
    return cls not in (np.ndarray, np.recarray) and all(type(operand._origin) is not cls for operand, _ in operands)


def _is_dense(array: Any) -> bool:
    return bool(array.transpose(np.argsort(array.strides)).flags.f_contiguous)


def _expose(call: Call, way_in: Any, memories: Sequence[Any]) -> None:
    """Untraced code can now write to `memories`, through `way_in`."""
    if not memories:
        return
    at_risk = snapshots.protect(call, memories, None)
    for feed in at_risk:
        call.evaluator.locks.add(feed, way_in if _is_array(way_in) else call.external_feeds[feed])
    for array in call.live_arrays():
        storage = array._storage
        if storage.memory is not None and any(feeds.overlap(storage.memory, memory) for memory in memories):
            storage.pinned = storage.volatile = True
            if storage.version in at_risk:
                storage.version = call.fresh_id()  # So that the lock ends with the old version's last reader.
                call.external_feeds[storage.version] = storage.memory


def _operands(call: Call, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[Lazy]:
    return list({id(leaf): leaf for leaf in trees.leaves((arguments, keywords)) if call.owns(leaf)}.values())


def _memory(array: Lazy) -> Any:
    return array._storage.memory


def _is_array(value: object) -> bool:
    return issubclass(type(value), np.ndarray)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A jitted function that NumPy calls back has to return values."""
    tracer = current_tracer()
    set_current_tracer(None)
    try:
        yield
    finally:
        set_current_tracer(tracer)
