"""A function compiled for one signature, which runs without its Python body."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar

import numpy as np

from tilewise.errors import GraphBreakError, Location
from tilewise.options import Options
from tilewise.runtime import locks
from tilewise.trace import boundary, cache, constants, datasets, feeds, files, formats, kinds, routing, trees
from tilewise.trace.ahead import preview, shortcut
from tilewise.trace.ahead.shortcut import Result
from tilewise.trace.call import Call
from tilewise.trace.evaluation import script
from tilewise.trace.evaluation.evaluator import Evaluator
from tilewise.trace.lazy import Lazy, LazyScalar
from tilewise.trace.reach import scope
from tilewise.trace.recorder import current_tracer
from tilewise.trace.segment import Segment
from tilewise.trace.spec import Array, Memory, Spec, describe

if TYPE_CHECKING:
    from tilewise.schedule.report import Report

P = ParamSpec("P")
R = TypeVar("R")
_Obtain = Callable[[Segment, Options, Hashable], cache.Compiled]


class _Compiler(Evaluator):
    """Keeps the work instead of doing it."""

    def __init__(self, call: Call, obtain: _Obtain) -> None:
        super().__init__(call)
        self._obtain = obtain
        self._copies: dict[Hashable, Memory] = {}
        self.script: list[script.Action] = []

    def prepare(self, piece: Segment, held_bytes: int) -> cache.Compiled:
        self.note_obstacle(piece, held_bytes)
        return self.within_budget(lambda left: self._obtain(piece, left, self.call.owner), held_bytes)

    def perform(self, actions: script.Script, wanted: Sequence[Memory], held_bytes: int) -> Sequence[Memory]:
        for action in actions:
            if not all(type(memory) is Spec for memory in action.destinations):
                self.call.note_break("the function writes to an array that is neither an argument nor its own")
            self.script.append(action.reading(self._kept))
        return wanted

    def _kept(self, feed: Memory) -> Memory:
        """An array that was only locked is the user's to change again, and a constant is the body's."""
        if isinstance(feed, Spec) or not feeds.can_change(feed):
            return feed
        key = feeds.address(feed), feed.shape, feed.strides, feed.dtype
        if key not in self._copies or not feeds.same_bits(np.asarray(self._copies[key]), feed):
            self._copies[key] = feeds.snapshot(feed)
        return self._copies[key]


class _Compilation(Call):
    computes = False
    evaluator: _Compiler

    def __init__(self, options: Options, owner: Hashable, obtain: _Obtain) -> None:
        super().__init__(options, owner)
        self.evaluator = _Compiler(self, obtain)

    def note_break(self, reason: str, line: tuple[str, int] | None = None) -> NoReturn:
        raise GraphBreakError(
            f"{Location(*(line or self.line))}: {reason}. An Executable has no Python body to fall back on: "
            "call the jitted function itself."
        )


class Executable(Generic[P, R]):
    """A function compiled for the shapes and dtypes of some arguments. Get one from `f.compile(...)`.

    Calling it does not run the Python body. So whatever else the body read is as it was at compilation, and arguments
    that are not arrays must be the same as they were.
    """

    _obtain: _Obtain = staticmethod(cache.compiled)

    def __init__(
        self, router: routing.Router, options: Options, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._router, self._options = router, options
        self._name = getattr(router.function, "__qualname__", type(router.function).__name__)
        try:
            self._signature: inspect.Signature | None = inspect.signature(router.function)
        except ValueError:
            self._signature = None
        self._examples = trees.map_leaves(_described, (arguments, keywords), trees.copied)
        self._compile(arguments, keywords)

    def _compile(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        call = _Compilation(self._options, self._router.owner, self._obtain)
        if (reason := routing.foreign_reason(trees.leaves((arguments, keywords)))) is not None:
            call.note_break(reason)
        lent = boundary.Arguments(arguments, keywords, lambda leaf: preview.lift_description(call, leaf))
        given = trees.map_leaves(
            lambda leaf: leaf._storage.memory if call.owns(leaf) else leaf,
            (lent.positional, lent.keywords),
            trees.copied,
        )
        self._expected = self._leaves(*given)
        try:
            with call, scope.Running(call, self._router.function, self._options.modules):
                result = self._router.function(*lent.positional, **lent.keywords)
            if lent.changed():
                call.note_break("the function changes a container among its arguments")
            result = constants.with_values(call, result)
            parts = boundary.compute_results(call, result)
        finally:
            call.close()

        recipes = {key: _recipe(part) for key, part in parts.items()}
        self._result = trees.map_leaves(lambda leaf: recipes.get(id(leaf)) or _fresh(leaf), result, trees.copied)
        self._script = call.evaluator.script
        self._returned = {id(recipe.source) for recipe in recipes.values()}
        written = {id(feeds.owner(memory)) for action in self._script for memory in action.destinations}
        self._written = [path for path, expected in self._expected.items() if id(expected) in written]
        self._shortcut = shortcut.make(given, self._script, self._result)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._shortcut is not None and current_tracer() is None:
            result: R = self._shortcut(args, kwargs)
            if result is not shortcut.DECLINED:
                return result
        given = self._leaves(args, kwargs)
        self._check(given)
        if (outer := routing.open_call(list(given.values()))) is not None:
            return boundary.run_nested(outer, self._router.function, args, kwargs, self._options.modules)  # type: ignore[no-any-return]
        memory: dict[int, Any] = {
            id(expected): boundary.settled(given[path])
            for path, expected in self._expected.items()
            if type(expected) is Spec
        }
        if any(formats.is_dataset(array) or files.is_on_file(array) for array in memory.values()):
            # The plan depends on how a file is stored.
            return self._router(self._options, args, kwargs)  # type: ignore[no-any-return]
        arrays = {key: np.asarray(array) for key, array in memory.items()}
        if not self._suits(arrays):
            return self._router(self._options, args, kwargs)  # type: ignore[no-any-return]
        script.perform(self._script, arrays, self._returned)
        memory = arrays | memory
        values: dict[int, Any] = {}

        def make(leaf: Any) -> Any:
            if type(leaf) is Result and id(leaf) not in values:
                values[id(leaf)] = leaf.of(memory.get(id(leaf.source), leaf.source))
            return values[id(leaf)] if type(leaf) is Result else _fresh(leaf)

        return trees.map_leaves(make, self._result, trees.copied)  # type: ignore[no-any-return]

    def _suits(self, arrays: Mapping[int, Array]) -> bool:
        """Whether the arguments lie as the work takes for granted. A program adapts to the strides of what it reads."""
        described = [expected for expected in self._expected.values() if type(expected) is Spec]
        for path in self._written:
            target = self._expected[path]
            array = arrays[id(target)]
            if not array.flags.writeable:
                raise ValueError(f"{self._name} writes to `{trees.spell(path)}`, which is read-only.")
            if any(other is not target and feeds.overlap(arrays[id(other)], array) for other in described):
                return False
        if len(self._script) <= 1 and not self._written:
            return True
        return all(arrays[id(expected)].strides == expected.strides for expected in described)

    def explain(self) -> Report:
        """The plan. The Python body is traced again to make it."""
        return preview.explain(self._router, self._options, *self._examples)

    def export(self, directory: str | os.PathLike[str], *, cpu: str | None = None, name: str | None = None) -> Path:
        """Write a native library, its C header and its manifest, which `tw.load` reads. Returns the library's path.

        `cpu` is a level or a processor, such as "x86-64-v3". The defaults are this machine and the function's name.
        """
        with locks.compiler:
            from tilewise.trace.ahead import exporting

            def described(leaf: Any) -> Any:
                return exporting.Returned(leaf.source, leaf.access, leaf.scalar) if type(leaf) is Result else leaf

            name = self._name.rpartition(".")[2] if name is None else name
            result = trees.map_leaves(described, self._result, trees.copied)
            source = exporting.Source(
                name, self._signature, self._examples, self._expected, self._script, result, self._options
            )
            return exporting.export(source, Path(directory), cpu)

    def __repr__(self) -> str:
        arguments = (f"{trees.spell(path)}: {_spell(leaf)}" for path, leaf in self._expected.items())
        return f"<Executable {self._name}({', '.join(arguments)})>"

    def _leaves(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[trees.Path, Any]:
        if self._signature is None:
            return dict(trees.paths({"args": tuple(arguments), **keywords}))
        try:
            return dict(trees.paths(dict(self._signature.bind(*arguments, **keywords).arguments)))
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def _check(self, given: Mapping[trees.Path, Any]) -> None:
        if given.keys() != self._expected.keys():
            wanted, got = (", ".join(map(trees.spell, paths)) or "nothing" for paths in (self._expected, given))
            other = "other kinds of container" if wanted == got else got
            raise TypeError(f"{self._name} was compiled for the arguments {wanted}, and was given {other}.")
        for path, expected in self._expected.items():
            value = given[path]
            if type(expected) is not Spec:
                error = None if shortcut.same_constant(value, expected) else ValueError
            elif not _is_array(value) or value.dtype != expected.dtype:
                error = TypeError  # type: ignore[assignment]
            else:
                error = None if value.shape == expected.shape else ValueError
            if error is not None:
                advice = "" if type(expected) is Spec else " To let a number vary, pass it as a 0-d array."
                spelt = "a Spec, which has no contents" if type(value) is Spec else _spell(value)
                raise error(
                    f"{self._name} was compiled for `{trees.spell(path)}` as {_spell(expected)}, "
                    f"and was given {spelt}.{advice}"
                )


def _recipe(array: Lazy) -> Result:
    return Result(array._storage.memory, array._access, type(array) is LazyScalar, array._writeable)


def _described(leaf: Any) -> Any:
    return Spec(leaf.shape, leaf.dtype, leaf.strides) if kinds.is_plain(leaf) else leaf


def _is_array(value: Any) -> bool:
    return kinds.is_plain(value) or isinstance(value, Lazy) or datasets.is_any(value)


def _fresh(leaf: Any) -> Any:
    return copy.copy(leaf) if issubclass(type(leaf), np.ndarray) else leaf


def _spell(value: Any) -> str:
    if _is_array(value) or isinstance(value, Spec):
        return describe(value.shape, value.dtype)
    return repr(value) if np.isscalar(value) or value is None else kinds.name_of(value)
