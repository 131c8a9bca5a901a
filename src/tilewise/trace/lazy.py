"""Lazy arrays: what a jitted function's body works on.

A lazy array is a `Storage` and an access map. This module gives them the face of `np.ndarray`; everything that they are
asked to do goes to their `Call`.
"""

from __future__ import annotations

import copy
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.trace import elements
from tilewise.trace.flags import Flags
from tilewise.trace.layout import Shape, Strides
from tilewise.trace.location import calling_instruction, user_frame
from tilewise.trace.primitives import view_dtype
from tilewise.trace.registry import HANDLERS
from tilewise.trace.spec import Array, DType
from tilewise.trace.storage import STALE, Access, Storage

if TYPE_CHECKING:
    from tilewise.trace.call import Call

NO_KEYWORDS: Mapping[str, Any] = {}

BINARY_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}
"""Those of Python that can be reflected and done in place, with their symbols."""


class Lazy:
    """What lazy arrays and scalars share. Its state is private to this package, so as to add no names to NumPy's."""

    __slots__ = (
        "__weakref__",
        "_access",
        "_call",
        "_id",
        "_origin",
        "_seen",
        "_shape",
        "_storage",
        "_strides",
        "_writeable",
    )

    def __init__(
        self, call: Call, storage: Storage, access: Access, shape: Shape, strides: Strides, writeable: bool = True
    ) -> None:
        self._call = call
        self._storage = storage
        self._access = access
        self._shape = shape
        self._strides = strides
        self._writeable = writeable
        self._origin: Any = None  # The NumPy array that this very object stands for.
        self._id = self._seen = STALE  # Its own value on the tape, and the storage's version that this was read from.
        call.arrays.append(weakref.ref(self))

    def _become(self, other: Lazy) -> None:
        self._storage, self._access, self._seen = other._storage, other._access, STALE
        self._shape, self._strides = other._shape, other._strides

    # What is known without computing.

    @property
    def shape(self) -> Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._call.dispatch(_set_shape, (self, shape), NO_KEYWORDS, _set_lazy_shape)

    @property
    def dtype(self) -> DType:
        dtype = self._storage.dtype
        if self._access and dtype.kind in "cV":
            for name, attributes, _ in self._access:
                dtype = view_dtype(dtype, name, attributes)
        return dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        view = self.view(dtype)
        if self._origin is not None and self._call.computes:
            self._origin.dtype = dtype
        if isinstance(view, Lazy):
            self._become(view)

    @property
    def strides(self) -> Strides:
        return self._strides

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> Flags:
        return Flags(self)

    @property
    def device(self) -> str:
        return "cpu"

    def to_device(self, device: str, /, *, stream: None = None) -> Lazy:
        np.empty(0).to_device(device, stream=stream)  # type: ignore[arg-type]
        return self

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        return np.empty(0).__array_namespace__(api_version=api_version)

    # NumPy's protocols.

    __array_priority__ = 0.0

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__":
            return self._call.dispatch(ufunc, inputs, keywords, HANDLERS.get(ufunc) or HANDLERS[np.ufunc](ufunc))
        return self._call.dispatch(getattr(ufunc, method), inputs, keywords, HANDLERS.get((ufunc, method)))

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self._call.dispatch(function, arguments, keywords, HANDLERS.get(function))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        what, scope = "conversion to a NumPy array", self._call.scope
        if scope is not None and (package := scope.outsider(user_frame())):
            what += f' in {package}, without modules=["{package}"],'
        return self._call.hand_out(self, lambda value: np.array(value, dtype, copy=copy), what)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._call.hand_out(self, lambda value: value.__dlpack__(**keywords), "export through DLPack")

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    # Methods and attributes. A method's handler is registered under its name.

    def _method(self, name: str, arguments: tuple[Any, ...], keywords: Mapping[str, Any] = NO_KEYWORDS) -> Any:
        return self._call.dispatch(Method(name), (self, *arguments), keywords, HANDLERS.get(name))

    def __getitem__(self, key: Any) -> Any:
        return self._call.dispatch(operator.getitem, (self, key), NO_KEYWORDS, HANDLERS[operator.getitem])

    @property
    def T(self) -> Any:  # noqa: N802
        return self._method("transpose", ())

    @property
    def mT(self) -> Any:  # noqa: N802
        return np.matrix_transpose(self)

    @property
    def real(self) -> Any:
        return np.real(self)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        return np.imag(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    @property
    def flat(self) -> Any:
        return self._call.hand_out(self, operator.attrgetter("flat"), "ndarray.flat")

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    def __copy__(self) -> Any:
        return self._method("copy", ("K",))

    def __deepcopy__(self, memo: object) -> Any:
        return copy.copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._call.look_at(self, lambda value: copy.copy(value).__reduce_ex__(protocol), "pickling")

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            model = self.dtype.type if type(self) is LazyScalar else np.ndarray
            if callable(getattr(model, name, None)):
                return lambda *arguments, **keywords: self._method(name, arguments, keywords)
            if hasattr(model, name):
                return self._call.hand_out(self, operator.attrgetter(name), f"ndarray.{name}")
        if not name.startswith("__") and name not in Lazy.__slots__ and self._origin is not None:
            return getattr(self._origin, name)  # What a subclass carries.
        raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute {name!r}")


class LazyArray(Lazy):
    """Stands for an `np.ndarray`."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if self._origin is None else type(self._origin)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of unsized object")
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self._shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(self._shape[0]))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, key: Any) -> Any:
        call, storage = self._call, self._storage
        if elements.is_view(self, key) and not call.closed and storage.constant_version != storage.version:
            with call._lock:
                item = HANDLERS[slice](self, key)
        elif (memory := elements.memory_for(self, key)) is not None:
            return memory[key]
        else:
            item = Lazy.__getitem__(self, key)
        if type(key) is int and type(item) is LazyArray:
            self._call.last_row = weakref.ref(item), calling_instruction()
        return item

    def __setitem__(self, key: Any, value: Any) -> None:
        memory = elements.memory_for(self, key)
        if memory is not None and not isinstance(value, Lazy) and elements.is_unread(self._call):
            memory[key] = value
            return
        if type(key) is int and type(value) is LazyArray and value._storage is self._storage:
            self._keep_row_being_swapped(value)
        self._call.dispatch(operator.setitem, (self, key, value), NO_KEYWORDS, HANDLERS[operator.setitem])

    def _keep_row_being_swapped(self, value: Lazy) -> None:
        """C code such as `Generator.shuffle` takes a lazy array for a list, and swaps rows as if they were values.

        It shows itself by fetching a row and storing one within a single Python instruction.
        """
        if self._call.last_row is not None:
            reference, instruction = self._call.last_row
            row = reference()
            if row is not None and row is not value and instruction == calling_instruction(depth=2):
                row._become(row.copy())

    def __delitem__(self, key: Any) -> None:
        raise ValueError("cannot delete array elements")

    __hash__ = None  # type: ignore[assignment]


class LazyRecords(LazyArray):
    """Stands for an `np.recarray`, whose fields are attributes too."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.recarray

    def _is_field(self, name: str) -> bool:
        return name not in Lazy.__slots__ and not hasattr(np.recarray, name) and name in (self.dtype.fields or ())

    def __getattr__(self, name: str) -> Any:
        return self[name] if self._is_field(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_field(name):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def field(self, attr: int | str, val: Any = None) -> Any:
        name = (self.dtype.names or ())[attr] if isinstance(attr, int) else attr
        return self[name] if val is None else self.__setitem__(name, val)


class LazyScalar(Lazy):
    """Stands for a NumPy scalar, such as the result of a full reduction. It cannot be written to."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    __iter__ = None

    def __hash__(self) -> int:
        return self._call.look_at(self, hash, "hash()")

    def __round__(self, digits: int | None = None) -> Any:
        return self._call.look_at(self, lambda value: round(value, digits), "round()")

    def __trunc__(self) -> Any:
        return self._call.look_at(self, math.trunc, "math.trunc()")


class Method:
    """A method of arrays, as a function of whichever array or scalar it is given."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, array: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(array, self.name)(*arguments, **keywords)


def _set_shape(array: Array, shape: Any) -> None:
    array.shape = shape


def _set_lazy_shape(array: Lazy, shape: Any) -> None:
    view = array.reshape(shape)
    if view._storage is not array._storage:
        raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()` to make a copy.")
    array._become(view)
    if array._origin is not None and array._call.computes:
        array._origin.shape = view.shape


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """A break runs Python's operator and not the ufunc, so that the other operand has its say, as it does in NumPy."""

    def method(self: Lazy, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        return self._call.dispatch(function, operands, NO_KEYWORDS, HANDLERS.get(function))

    return method


def _conversion(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    def method(self: Lazy, *arguments: Any, **keywords: Any) -> Any:
        return self._call.look_at(self, lambda value: function(value, *arguments, **keywords), what)

    return method


def _text(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: Lazy, *arguments: Any) -> str:
        return self._call.text_of(self, lambda value: function(value, *arguments))

    return method


def _add_operators() -> None:
    for name in BINARY_OPERATORS:
        function = getattr(operator, f"__{name}__")
        setattr(Lazy, f"__{name}__", _operator(function))
        setattr(Lazy, f"__r{name}__", _operator(function, reflected=True))
        setattr(LazyArray, f"__i{name}__", _operator(getattr(operator, f"__i{name}__")))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
        setattr(Lazy, f"__{name}__", _operator(getattr(operator, name)))
    for name, reflected in (("__divmod__", False), ("__rdivmod__", True)):
        setattr(Lazy, name, _operator(divmod, reflected))
    for function in (bool, int, float, complex, operator.index):
        setattr(Lazy, f"__{function.__name__}__", _conversion(function, f"{function.__name__}()"))
    for name in ("item", "tolist", "tobytes", "tofile", "dump", "dumps"):
        setattr(Lazy, name, _conversion(Method(name), f"ndarray.{name}"))
    for function in (repr, str, format):
        setattr(Lazy, f"__{function.__name__}__", _text(function))


_add_operators()
