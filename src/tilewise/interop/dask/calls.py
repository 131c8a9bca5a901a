"""Trace a function that is given `dask.array`s, and return its arrays as `dask.array`s too.

The body sees read-only lazy arrays. Each array that it returns is written to a file that stands for a `dask.array`, so
its pieces stay on the workers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import dask.array as da

from tilewise.errors import GraphBreakError
from tilewise.interop.dask.arrays import Distributed
from tilewise.trace import boundary, trees
from tilewise.trace.call import Call
from tilewise.trace.encoding import COMPILED_DTYPES
from tilewise.trace.lazy import Lazy
from tilewise.trace.reach import scope
from tilewise.trace.recorder import current_tracer
from tilewise.trace.spec import Spec


def on_files(function: Callable[..., Any]) -> Callable[..., Any]:
    """The body to trace in the function's place. `results` makes arrays of what it returns."""

    @functools.wraps(function)
    def body(*arguments: Any, **keywords: Any) -> Any:
        call = current_tracer()
        assert isinstance(call, Call)
        lifted: dict[int, Lazy] = {}
        made: dict[int, Any] = {}

        def lift(leaf: Any) -> Any:
            if isinstance(leaf, da.Array) and id(leaf) not in lifted:
                array = lifted[id(leaf)] = _argument(call, leaf)
                made[id(array)] = leaf
            return lifted.get(id(leaf), leaf)

        def settle(leaf: Any) -> Any:
            is_new = call.owns(leaf) and leaf._origin is None and leaf.dtype in COMPILED_DTYPES
            if is_new and id(leaf) not in made:
                made[id(leaf)] = file = Distributed(call.options.executor, leaf.shape, leaf.dtype)
                _adopted(call, file)[...] = leaf
            return made.get(id(leaf), leaf)

        lent = boundary.Arguments(arguments, keywords, lift)
        with scope.Running(call, function, call.options.modules):
            result = function(*lent.positional, **lent.keywords)
        return lent.restore(result, settle)

    return body


def results(returned: Any) -> Any:
    def made(leaf: Any) -> Any:
        if not isinstance(leaf, Distributed):
            return leaf
        return da.empty(leaf.shape, dtype=leaf.dtype) if leaf.array is None else leaf.array

    return trees.map_leaves(made, returned)


def _argument(call: Call, array: Any) -> Lazy:
    if any(map(math.isnan, array.shape)):
        raise ValueError("a dask.array has chunks of unknown size. Find them first with its compute_chunk_sizes().")
    if array.dtype not in COMPILED_DTYPES or type(array._meta).__name__ != "ndarray":
        kind = f"{type(array._meta).__name__} chunks of {array.dtype}"
        raise GraphBreakError(f"a dask.array with {kind} cannot be compiled. Call the function without an executor.")
    contents = call.copy(_adopted(call, Distributed(call.options.executor, array.shape, array.dtype, array)))
    contents._writeable = False
    return contents


def _adopted(call: Call, file: Distributed) -> Any:
    memory = Spec(file.shape, file.dtype, file.strides)
    memory.source = file
    return call.adopt(memory)
