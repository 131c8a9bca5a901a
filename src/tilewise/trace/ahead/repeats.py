"""Spare the tracing of a call that repeats an earlier one, where nobody could tell that the body did not run.

That is so if the body is pure (see `purity`), its work was one program, and it traces to that same program without the
arguments' values. The call then goes by the `shortcut` of an `Executable`. Whatever is in doubt is traced.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise import programs
from tilewise.options import Options
from tilewise.trace import cache, errstate, files, purity, trees
from tilewise.trace.ahead.executable import Executable
from tilewise.trace.ahead.shortcut import DECLINED, Result, Shortcut
from tilewise.trace.call import Call
from tilewise.trace.recorder import current_tracer
from tilewise.trace.routing import PLAIN, Router
from tilewise.trace.spec import Spec

_MOST_SIGNATURES = 32
_MOST_CONSTANT_BYTES = 2**16
"""Of the arrays that a body makes and its program reads. They are kept from call to call."""
_PATIENCE = 4
"""Each attempt at a shortcut waits for so many times as many traced calls as the last, since it takes a trace too."""


@dataclass
class _Signature:
    options: Options
    """Keeps its `id` in use."""
    traced: int = 0
    due: int = 2
    repeat: tuple[list[purity.Binding], Shortcut] | None = None


# `typing` would keep a subscripted class, and through it the user's globals, alive past the end of the interpreter.
class _Recalled(Executable):  # type: ignore[type-arg]
    """One that compiles nothing."""

    _obtain = staticmethod(cache.recalled)

    def repeatable(self) -> Shortcut | None:
        """Its shortcut, unless that would hold much memory, or give the same array as two calls' results."""
        if self._shortcut is None or self._shortcut.constant_bytes > _MOST_CONSTANT_BYTES:
            return None
        sources = (leaf.source for _, leaf in trees.paths(self._result) if type(leaf) is Result)
        return self._shortcut if all(type(source) is Spec for source in sources) else None


class Repeater(Router):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._signatures: dict[Hashable, _Signature] = {}
        self._has_repeats = False

    def __call__(self, options: Options, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        known = self._signatures.get(_key(options, arguments, keywords)) if self._has_repeats else None
        if known is not None and (repeat := known.repeat) is not None:
            bindings, shortcut = repeat
            if not _hold(bindings):
                known.repeat = None
            elif (result := shortcut(tuple(arguments), keywords)) is not DECLINED:
                return result
        return super().__call__(options, arguments, keywords)

    def note_traced(self, call: Call, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        is_one_program = call.evaluator.compiled and call.evaluator.pieces == 1 and not call.breaks
        if not is_one_program or call.has_warned or (key := _key(call.options, arguments, keywords)) is None:
            return
        if key not in self._signatures and len(self._signatures) >= _MOST_SIGNATURES:
            self._signatures.clear()
        known = self._signatures.setdefault(key, _Signature(call.options))
        known.traced += 1
        if known.traced >= known.due:
            known.due *= _PATIENCE
            known.repeat = self._repeat(call.options, arguments, keywords)
            self._has_repeats |= known.repeat is not None

    def _repeat(
        self, options: Options, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[purity.Binding], Shortcut] | None:
        if (bindings := purity.bindings_of(self.function)) is None:
            return None
        bindings.append((cache.generation, cache.generation()))
        try:
            shortcut = _Recalled(self, options, arguments, keywords).repeatable()
        except Exception:  # The call has its result, and the next is traced as this one was.
            return None
        return (bindings, shortcut) if shortcut is not None and _hold(bindings) else None


def _hold(bindings: list[purity.Binding]) -> bool:
    for read, value in bindings:  # noqa: SIM110  A generator would take twice the time.
        if read() is not value:
            return False
    return True


def _key(options: Options, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Hashable:
    """All else that a pure body's trace depends on, or `None` for a call that has to be traced."""
    if current_tracer() is not None or options.executor is not None or not errstate.is_quiet() or _is_debugged():
        return None
    key: list[object] = [id(options), programs.settings(), *keywords]
    arrays = set[int]()
    for leaf in (*arguments, *keywords.values()):
        if type(leaf) is np.ndarray:
            if id(leaf) in arrays or files.is_on_file(leaf):
                return None
            arrays.add(id(leaf))
            key.append((leaf.shape, leaf.strides, leaf.dtype, leaf.flags.writeable))
        elif type(leaf) in PLAIN:
            key.append((type(leaf), leaf))
        else:
            return None
    return tuple(key)


def _is_debugged() -> bool:
    """A breakpoint in the body has to be met."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.gettrace() is not None or bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))
