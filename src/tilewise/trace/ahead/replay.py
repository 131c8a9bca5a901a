"""Compile what a front end recorded through the hooks.

The recording is turned back into a NumPy function, so that its operations are checked, promoted and compiled exactly
as those of a jitted function are.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from tilewise.errors import Error, GraphBreakError, Location
from tilewise.options import Options, resolve, validate
from tilewise.trace import kinds, trees
from tilewise.trace.ahead.executable import Executable
from tilewise.trace.call import Call
from tilewise.trace.lazy import Lazy
from tilewise.trace.primitives import PRIMITIVES, Site
from tilewise.trace.recorder import ABSENT, Op, Tracer, current_tracer
from tilewise.trace.routing import Router
from tilewise.trace.spec import describe


class _Eager(Executable[..., Any]):
    """A recording that cannot be compiled whole, so its operations are dispatched one by one on every call."""

    obstacle: str
    """The break, with its line."""

    def _compile(self, arguments: Any, keywords: Any) -> None:
        self._expected = self._leaves(*self._examples)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check(self._leaves(args, kwargs))
        return self._router(self._options, args, kwargs)

    def export(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphBreakError(self.obstacle)


def compile_recording(tracer: Tracer, outputs: Any, options: Mapping[str, object]) -> Executable[..., Any]:
    settled: Options = resolve(validate(options))
    results = trees.map_leaves(functools.partial(_id_of, tracer), outputs, trees.copied)
    feeds = dict(tracer.external_feeds)
    needed = set(trees.leaves(results))
    steps: list[tuple[Op, Callable[..., Any]]] = []
    for op in reversed(tracer.graph.ops):
        if any(output.id in needed and output.id not in feeds for output in op.outputs):
            needed.update(op.inputs)
            steps.append((op, _function(op, op.outputs[0].id in tracer.entered)))
    obstacle = tracer.obstacle()

    def recording(*arrays: Any) -> Any:
        if obstacle is not None and isinstance(call := current_tracer(), Call):
            call.inherited_obstacle = obstacle
        given = [np.asarray(array) if _is_foreign(array) else array for array in arrays]
        values = {ABSENT: None} | dict(zip(feeds, given, strict=True))
        for op, function in reversed(steps):
            made = function(*(values[operand] for operand in op.inputs), **op.attrs)
            for output, value in zip(op.outputs, made if isinstance(made, tuple | list) else [made], strict=True):
                if np.shape(value) != output.shape:
                    raise ValueError(
                        f"{Location(op.file, op.line)}: {op.name!r} was recorded with the shape {output.shape}, "
                        f"and NumPy's gives {describe(np.shape(value), np.result_type(value))}."
                    )
                values[output.id] = value
        return trees.map_leaves(values.__getitem__, results, trees.copied)

    arguments = tuple(np.asarray(feed) if _is_foreign(feed) else feed for feed in feeds.values())
    try:
        return Executable(Router(recording), settled, arguments, {})
    except GraphBreakError as error:
        if settled.strict:
            raise
        eager = _Eager(Router(recording), settled, arguments, {})
        eager.obstacle = str(error)
    return eager


def _is_foreign(value: Any) -> bool:
    return not isinstance(value, Lazy | np.ndarray) and kinds.has_own_semantics(value)


def _id_of(tracer: Tracer, output: Any) -> int:
    known = tracer.id_of(output)
    if known is None:
        raise ValueError(f"{kinds.name_of(output)} among the outputs was not recorded by this tracer.")
    return known


def _function(op: Op, entered: bool) -> Callable[..., Any]:
    if not entered:
        site = Site(op.outputs[0].shape, op.outputs[0].dtype)
        return (lambda value: value) if op.name == "constant" else functools.partial(PRIMITIVES[op.name].run, site)
    function: Any = np
    for name in op.name.split("."):
        function = getattr(function, name, None)
    if not callable(function):
        raise Error(
            f"{Location(op.file, op.line)}: the operation {op.name!r} is not a NumPy function, so it cannot be run."
        )
    if function is np.einsum:
        return lambda *operands, subscripts, **keywords: np.einsum(subscripts, *operands, **keywords)
    if function in (np.concatenate, np.stack):
        return lambda *operands, **keywords: function(operands, **keywords)
    return function  # type: ignore[no-any-return]
