"""h5py datasets and Zarr arrays in a traced call.

Each has a storage whose memory is the file, which the body never sees: as in those libraries, reading gives a new
array, and only an assignment changes the file. So any operation on a dataset works on a lazy copy of its contents,
and one that writes to it then assigns that copy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.trace import breaks, constants, formats, trees
from tilewise.trace.elements import BASIC
from tilewise.trace.encoding import COMPILED_DTYPES
from tilewise.trace.evaluation import snapshots
from tilewise.trace.lazy import NO_KEYWORDS, Lazy, LazyArray
from tilewise.trace.location import user_line
from tilewise.trace.registry import HANDLERS
from tilewise.trace.spec import Spec

if TYPE_CHECKING:
    from tilewise.trace.call import Call

_ARRAY_FIRST = frozenset({"astype"})
"""The names that a dataset has too, with a meaning that the array's covers."""
_LONGEST_LIST = 1024
_USUAL = frozenset({LazyArray, np.ndarray, int, float, bool, str, type(None)})
"""The types of most arguments, which are quickly told from datasets."""


class Datasets:
    """Those that one call has met. Several objects for one dataset share a storage."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, Lazy] = {}

    def stand_in(self, call: Call, dataset: Any, is_held: bool) -> Any:
        """A `LazyDataset`, or the dataset itself if its elements cannot be traced."""
        call.evaluator.compiled = True  # The body must not be given the dataset itself next time.
        file = formats.as_file(dataset)
        if file is None or file.dtype not in COMPILED_DTYPES:
            return dataset
        if (array := self._arrays.get(key := (file.identity, file.shape))) is None:
            memory = Spec(file.shape, file.dtype, file.strides)
            array = self._arrays[key] = call.adopt(memory)
            call.evaluator.cheap_bytes = max(call.evaluator.cheap_bytes, memory.nbytes)
        if array._origin is None or file.writeable:
            _memory(array).source, array._origin = file, dataset
        return LazyDataset(call, dataset, array, file.writeable, is_held)

    def clear(self) -> None:
        """A cycle through the call would keep the files open."""
        self._arrays.clear()

    def settle(self, call: Call, concerns: Callable[[Any], bool], changes: str | None) -> None:
        """Save the writes to the datasets of concern, before their library does something with them.

        If it `changes` them, in a step of that name, nothing is left to read them either.
        """
        with call._lock:
            if arrays := [array for array in self._arrays.values() if concerns(array._origin)]:
                call.line = user_line()
                if unsaved := [array._storage for array in arrays if array._storage.memory is None]:
                    call.evaluator.compute_for_write(unsaved)
                if changes is not None:
                    snapshots.protect(call, [*map(_memory, arrays)], changes)


def _memory(array: Lazy) -> Any:
    return array._storage.memory or array._storage.home


class LazyDataset:
    """Stands for a dataset, and adds the methods and operators of an array.

    One that `is_held` is within reach of code that is not traced, so each write to it is carried out at once.
    """

    __slots__ = ("_array", "_call", "_dataset", "_is_held", "_writeable")

    def __init__(self, call: Call, dataset: Any, array: Lazy, writeable: bool, is_held: bool) -> None:
        self._call, self._dataset, self._array = call, dataset, array
        self._writeable, self._is_held = writeable, is_held

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dataset)

    def __repr__(self) -> str:
        return repr(self._dataset)

    def __hash__(self) -> int:
        return id(self._dataset)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self[...].__array__(dtype)

    def __getitem__(self, key: Any) -> Any:
        call = self._call
        if call.closed:
            return self._dataset[key]
        key = constants.with_values(call, key)
        if not is_basic(key):
            return self._by_library(operator.getitem, key)
        return call.dispatch(operator.getitem, (self._current(), key), NO_KEYWORDS, _read)

    def __setitem__(self, key: Any, value: Any) -> None:
        call = self._call
        if call.closed:
            self._dataset[key] = value
            return
        if not self._writeable:
            raise ValueError(f"assignment destination is read-only: {_memory(self._array).source.name}")
        key, value = constants.with_values(call, key), _contents(call, value)
        if not is_basic(key):
            self._by_library(operator.setitem, key, value)
            return
        array = self._current()
        call.dispatch(operator.setitem, (array, key, value), NO_KEYWORDS, HANDLERS[operator.setitem])
        if self._is_held:
            self._settle(None)

    def __getattr__(self, name: str) -> Any:
        if hasattr(np.ndarray, name) and (name in _ARRAY_FIRST or not hasattr(self._dataset, name)) and name[0] != "_":
            if callable(getattr(np.ndarray, name)):
                return lambda *arguments, **keywords: self._method(name, arguments, keywords)
            return getattr(_contents(self._call, self), name)
        return getattr(self._dataset, name)

    def _current(self) -> Lazy:
        if self._array.shape != self._dataset.shape:  # It has been resized.
            self._array = self._call.datasets.stand_in(self._call, self._dataset, self._is_held)._array
        return self._array

    def _settle(self, changes: str | None) -> None:
        origin = self._array._origin
        self._call.datasets.settle(self._call, lambda dataset: dataset is origin, changes)

    def _by_library(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """It reads only the chunks that have the elements, and its rules for such an index are its own."""
        call = self._call
        with call._lock:
            call.line = user_line()
            if call.selections:
                call.selections.resolve(call)
            why = breaks.reason(function, "for a file with an array, a list or a mask")
            return breaks.run_in_numpy(call, function, (self._current(), *arguments), NO_KEYWORDS, why)


def _borrow_operators() -> None:
    """Each hands its operands to the call, which finds the dataset among them."""
    names = {"__array_ufunc__", "__array_function__", "_method"}
    for cls in (Lazy, LazyArray):
        for name, method in vars(cls).items():
            if name in names or getattr(method, "__qualname__", "").startswith("_operator."):
                setattr(LazyDataset, name, method)


_borrow_operators()


def is_basic(key: Any) -> bool:
    items = key if type(key) is tuple else (key,)
    return all(type(item) in BASIC or issubclass(type(item), np.integer) for item in items)


def _read(array: Lazy, key: Any) -> Any:
    part = HANDLERS[operator.getitem](array, key)
    return array._call.copy(part) if part._storage is array._storage else part


def is_any(value: Any) -> bool:
    return type(value) is LazyDataset or formats.is_dataset(value)


def are_among(arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> bool:
    for value in (*arguments, *keywords.values()):
        if (cls := type(value)) in _USUAL:
            continue
        if any(map(is_any, value[:_LONGEST_LIST])) if cls is tuple or cls is list else is_any(value):
            return True
    return False


def lifted(call: Call, value: Any, is_held: bool = True) -> Any:
    """What stands for a value, if it is a dataset."""
    if type(value) is LazyDataset and value._call is not call:
        value = value._dataset
    return call.datasets.stand_in(call, value, is_held) if formats.is_dataset(value) else value


def released(value: Any) -> Any:
    return value._dataset if type(value) is LazyDataset else value


def _contents(call: Call, value: Any, writeable: bool = False) -> Any:
    """A write through a view of the copy would not reach the file, so it is refused."""
    if type(value := lifted(call, value)) is not LazyDataset:
        return value
    contents = value[...]
    if isinstance(contents, Lazy):
        contents._writeable = writeable
    return contents


def apply(
    call: Call,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    on_arrays: Callable[[tuple[Any, ...], Mapping[str, Any]], Any],
) -> Any:
    """An operation with datasets among its operands, given the way to do it without."""
    if call.closed:
        arguments, keywords = trees.map_leaves(released, (arguments, keywords))
        return function(*arguments, **keywords)
    outputs = arguments[function.nin :] if isinstance(function, np.ufunc) else ()
    written = trees.leaves([outputs, breaks.written(function, arguments, keywords)])
    targets = {id(leaf): leaf for leaf in written if is_any(leaf)}
    copies = {
        id(leaf): _contents(call, leaf, id(leaf) in targets)
        for leaf in trees.leaves((arguments, keywords))
        if is_any(leaf)
    }
    arguments, keywords = trees.map_leaves(lambda leaf: copies.get(id(leaf), leaf), (arguments, keywords))
    result = on_arrays(arguments, keywords)
    for key, target in targets.items():
        if copies[key] is not target:
            lifted(call, target)[...] = copies[key]
    returned = {id(copies[key]): target for key, target in targets.items()}
    return trees.map_leaves(lambda leaf: returned.get(id(leaf), leaf), result)
