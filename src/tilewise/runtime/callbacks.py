"""Calls from generated code back into Python, to compute one tile.

The code passes a record of words: the number of the callback, the first and last position on each axis, and then for
each array its address and a stride for each axis. The last array is the result.
"""

import ctypes
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.runtime.files import File, Reader, Writer
from tilewise.transfer import Transfer

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class Callback(NamedTuple):
    """`function(tile, *arrays)`, where the tile has `rank` ranges and the arrays have these dtypes."""

    function: Callable[..., None]
    rank: int
    dtypes: tuple[str, ...]


class Callbacks:
    """Those of one call. The first exception stops the call, and is kept for its caller to raise.

    Each tile holds on to `scratch`, the arguments and the results, since a traceback may outlive the call.
    """

    def __init__(
        self,
        callbacks: Sequence[Callback],
        stop: Callable[[], None],
        arguments: Sequence[Any],
        results: Sequence[Any],
        scratch: object,
    ) -> None:
        errors: list[BaseException] = []
        callbacks = [each._replace(function=_bound(each.function, arguments, results)) for each in callbacks]
        self.need_caller = any(isinstance(each, File) and each.is_locked_by_caller() for each in (*arguments, *results))
        """No other thread could make them."""
        self._writers = [each.function for each in callbacks if isinstance(each.function, Writer)]

        def enter(record: Any) -> None:
            try:
                if not errors:
                    _run(callbacks[record[0]], record, (arguments, results, scratch))
            except BaseException as error:
                errors.append(error)
                stop()

        self._errors, self._entry = errors, _ENTRY(enter)
        # Not by `ctypes.cast`, which makes a cycle that would keep the call's files open.
        self.address = ctypes.c_void_p.from_address(ctypes.addressof(self._entry)).value or 0

    def finish(self) -> None:
        if self._errors:
            raise self._errors[0]
        for writer in self._writers:
            writer.finish()


def _bound(function: Callable[..., None], arguments: Sequence[Any], results: Sequence[Any]) -> Callable[..., None]:
    """A transfer is done by this call's file."""
    if not isinstance(function, Transfer):
        return function
    file = (results if function.writes else arguments)[function.position]
    return function if not isinstance(file, File) else Writer(file) if function.writes else Reader(file)


def _run(callback: Callback, record: Any, owner: object) -> None:
    function, rank, dtypes = callback
    words = record[1 : 1 + 2 * rank + len(dtypes) * (1 + rank)]
    tile = tuple(range(words[2 * axis], words[2 * axis + 1] + 1) for axis in range(rank))
    arrays = []
    for number, dtype in enumerate(dtypes):
        if isinstance(function, (Reader, Writer)[bool(number)]):  # The file has no memory.
            continue
        address, *strides = words[2 * rank + number * (1 + rank) :][: 1 + rank]
        data = address, number < len(dtypes) - 1
        arrays.append(_array(data, tuple(map(len, tile)), tuple(strides), dtype, owner))
    with np.errstate(all="ignore"):  # As silent as the compiled code around it.
        function(tile, *arrays)


def _array(
    data: tuple[int, bool], shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, owner: object
) -> NDArray[Any]:
    """`data` is the address, and whether it is read-only."""
    layout = {"shape": shape, "strides": strides or None, "typestr": np.dtype(dtype).str}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": data, **layout}, owner=owner))
