"""One traced call of a jitted function: its tape, its lazy arrays, and the way from an operation to either.

An operation goes to its handler, which records it. One that has no handler, or that its handler declines, goes to
`breaks`. Values are computed by the call's `Evaluator`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from tilewise.errors import Break, GraphBreakError, Location
from tilewise.options import Options
from tilewise.trace import breaks, constants, layout
from tilewise.trace.evaluator import Evaluator
from tilewise.trace.layout import Order, Shape
from tilewise.trace.lazy import Lazy, LazyArray, LazyRecords, LazyScalar, Storage, apply_access
from tilewise.trace.location import user_line
from tilewise.trace.primitives import COMPILED_DTYPES, view_dtype
from tilewise.trace.recorder import Attributes, Op, Tracer
from tilewise.trace.registry import Handler, UnsupportedError
from tilewise.trace.spec import Array, DType, Memory, Spec

T = TypeVar("T")


class Call(Tracer):
    """The tracer of a jitted function. `owner` identifies the function from one call to the next."""

    computes = True
    """Whether there are values. `explain` and `compile` trace without any."""

    def __init__(self, options: Options, owner: Hashable) -> None:
        super().__init__()
        self.options = options
        self.owner = owner
        self.line = user_line()
        """Where the operation in progress was written."""
        self.breaks: dict[Break, int] = {}
        """Each with the number of times that it was met."""
        self.elements_touched = 0
        self.last_row: tuple[weakref.ref[Lazy], Hashable] | None = None
        """The row that an integer index gave last, and the instruction that asked for it."""
        self.closed = False
        """The function has returned, so the arrays that are left stand for their values."""
        self.inherited_obstacle: tuple[Op, str] | None = None
        """That of the recording which this call replays."""
        self.scope: Any = None
        """The packages in which NumPy's functions are traced without a lazy argument, while the body runs."""
        self.has_constants = False
        self.evaluator = Evaluator(self)
        self._arrays: list[weakref.ref[Lazy]] = []
        self._composing = False
        self._lock = threading.RLock()  # The body may share its arrays with other threads.

    # Operations.

    def dispatch(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        handler: Handler | None,
    ) -> Any:
        """The result of `function(*arguments, **keywords)`, lazy if `handler` can make it so."""
        with self._lock:
            if self.closed:
                return breaks.run_on_values(self, function, arguments, keywords)
            if self._composing:
                return self.trace(arguments, keywords, handler)
            self.line = user_line()
            if self.has_constants:
                kinds = set(map(constants.holds, constants.lazy_operands(arguments, keywords)))
                if kinds == {True}:
                    return constants.run(self, function, arguments, keywords, handler)
                if True in kinds:
                    arguments = constants.mixed(self, function, arguments, keywords)
            try:
                return self.trace(arguments, keywords, handler)
            except UnsupportedError as declined:
                detail = str(declined)
            return breaks.run_in_numpy(self, function, arguments, keywords, breaks.reason(function, detail))

    def trace(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any], handler: Handler | None) -> Any:
        """Record an operation, or raise `UnsupportedError`."""
        if handler is None:
            raise UnsupportedError
        composing, self._composing = self._composing, True
        try:
            return handler(*arguments, **keywords)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            # The handler was never entered, so it lacks one of these parameters.
            raise UnsupportedError(breaks.unknown_arguments(handler, keywords)) from None
        finally:
            self._composing = composing

    def look_at(self, array: Lazy, function: Callable[[Any], T], what: str) -> T:
        """A break for Python to see a value. `function` neither writes to it nor keeps it."""
        with self._lock:
            if constants.holds(array):
                return function(self.value(array))
            self.line = user_line()
            return breaks.look_at(self, array, function, what)

    def text_of(self, array: Lazy, function: Callable[[Any], str]) -> str:
        return self.look_at(array, function, "printing")

    def hand_out(self, array: Lazy, function: Callable[[Any], Any], what: str) -> Any:
        """A break whose result is not lazy, and may be a way to the array's memory."""
        with self._lock:
            if self.closed:
                return breaks.run_on_values(self, function, (array,), {})
            self.line = user_line()
            if constants.holds(array):
                return constants.run(self, function, (array,), {}, None, what)
            return breaks.run_in_numpy(self, function, (array,), {}, f"{what} needs the value", what=what)

    def note_break(self, reason: str, line: tuple[str, int] | None = None) -> None:
        met = Break(*(line or self.line), reason)
        if self.options.strict:
            raise GraphBreakError(
                f"{Location(met.file, met.line)}: {reason}. With strict=True nothing may be handed to NumPy."
            )
        self.breaks[met] = self.breaks.get(met, 0) + 1

    def foresee_break(self, reason: str) -> None:
        """The operation in progress may yet turn out to be a break. Only a report has to know."""

    def call_numpy(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        """Run a break whose operands have been computed."""
        return breaks.call_with_values(self, function, arguments, keywords)

    # The tape.

    def record(self, name: str, operands: tuple[int, ...], attributes: Attributes, shape: Shape, dtype: DType) -> int:
        value = self.fresh_id()
        self.tape[value] = (name, operands, attributes, shape, dtype, self.line)
        return value

    def constant(self, scalar: np.generic) -> int:
        return self.record("constant", (), (("value", scalar),), (), scalar.dtype)

    def read(self, array: Lazy) -> int:
        """The id of what an array holds now."""
        storage = array._storage
        if array._seen != storage.version:
            if array.dtype not in COMPILED_DTYPES:
                raise UnsupportedError(f"for {array.dtype}")
            if storage.volatile:
                return self.evaluator.capture(self.value(array))
            value, storage.has_readers = storage.version, True
            if self.breaks and isinstance(storage.memory, np.ndarray) and array.nbytes < storage.nbytes:
                # Probably a loop that breaks on each round. As a feed, the slice leaves its position out of the key.
                value = self.evaluator.window(array)
            else:
                dtype = storage.dtype
                for name, attributes, shape in array._access:
                    dtype = view_dtype(dtype, name, attributes)
                    value = self.record(name, (value,), attributes, shape, dtype)
            array._id, array._seen = value, storage.version
        return array._id

    def id_of(self, value: object) -> int | None:
        if isinstance(value, Lazy) and value._call is self and value.dtype in COMPILED_DTYPES:
            return self.read(value)
        return super().id_of(value)

    # The arrays.

    def new(self, value: int, shape: Shape, dtype: DType, order: Order, scalar: bool = False) -> Lazy:
        """A fresh array that holds `value`. With `scalar`, one without axes is a scalar, as a ufunc's result is."""
        cls = LazyScalar if scalar and not shape else LazyArray
        return cls(self, Storage(value, shape, dtype, order), (), shape, layout.dense(shape, order, dtype.itemsize))

    def copy(self, array: Lazy, letter: str = "K", scalar: bool = False) -> Lazy:
        shape, dtype = array.shape, array.dtype
        order = layout.copy_order(shape, array.strides, dtype.itemsize, letter)
        value = self.record("copy", (self.read(array),), (("order", order),), shape, dtype)
        return self.new(value, shape, dtype, order, scalar)

    def adopt(self, memory: Memory, *, pinned: bool = True, volatile: bool = False) -> Lazy:
        """A lazy array for one that exists."""
        order = layout.copy_order(memory.shape, memory.strides, memory.dtype.itemsize, "K")
        storage = Storage(self.fresh_id(), memory.shape, memory.dtype, order)
        storage.pinned, storage.volatile = pinned, volatile
        cls = LazyRecords if isinstance(memory, np.recarray) else LazyArray
        array = cls(self, storage, (), memory.shape, memory.strides)
        if pinned and not isinstance(memory, Spec):
            array._origin, array._writeable = memory, self.evaluator.locks.was_writeable(memory)
            memory = np.ndarray.view(memory, np.ndarray)  # Its shape stays, whatever is done to the user's object.
        storage.memory = self.external_feeds[storage.version] = memory
        return array

    def scalar_of(self, array: Lazy) -> Lazy:
        return LazyScalar(self, array._storage, array._access, (), ())

    def value(self, array: Lazy) -> Any:
        """The NumPy array or scalar that an array stands for, once its storage is in memory."""
        if array._origin is not None:
            return array._origin
        view = self.view_of(array)
        if type(array) is LazyRecords:
            return view.view(np.recarray)
        return view[()] if type(array) is LazyScalar else view

    def view_of(self, array: Lazy) -> Array:
        memory = array._storage.memory
        assert isinstance(memory, np.ndarray)
        return apply_access(memory, array._access, array._writeable)

    def owns(self, value: object) -> bool:
        return isinstance(value, Lazy) and value._call is self

    def watch(self, array: Lazy) -> None:
        self._arrays.append(weakref.ref(array))

    def live_arrays(self) -> list[Lazy]:
        """The arrays that the program can still reach. The tape holds only ids, so it keeps none alive."""
        live = [array for reference in self._arrays if (array := reference()) is not None]
        self._arrays = list(map(weakref.ref, live))
        return live
