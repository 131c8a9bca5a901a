"""One traced call of a jitted function: its tape, its lazy arrays, and the way from an operation to either.

An operation goes to its handler, which records it. One that has no handler, or that its handler declines, goes to
`breaks`. Values are computed by the call's `Evaluator`.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tilewise.errors import Break, GraphBreakError, Location
from tilewise.options import Options
from tilewise.trace import breaks, constants, datasets, formats, inference, layout, printing, templates, trees
from tilewise.trace.activity import Activity
from tilewise.trace.evaluation import snapshots
from tilewise.trace.evaluation.cuts import Cutter
from tilewise.trace.evaluation.evaluator import Evaluator
from tilewise.trace.layout import Order, Shape
from tilewise.trace.lazy import Lazy, LazyArray, LazyRecords, LazyScalar
from tilewise.trace.location import user_line
from tilewise.trace.primitives import COMPILED_DTYPES, view_dtype
from tilewise.trace.recorder import Attributes, Op, Tracer
from tilewise.trace.registry import BY_SIGNATURE, Handler, UnsupportedError
from tilewise.trace.selection import Selection, Selections
from tilewise.trace.spec import Array, DType, Memory, Spec
from tilewise.trace.storage import Access, Storage, apply_access

T = TypeVar("T")


class Call(Tracer):
    """The tracer of a jitted function. `owner` identifies the function from one call to the next."""

    computes = True
    """Whether there are values. `explain` and `compile` trace without any."""
    cuts = True
    """Whether work may be done early for the sake of speed."""

    def __init__(self, options: Options, owner: Hashable) -> None:
        super().__init__()
        self.options = options
        self.owner = owner
        self.line = user_line()
        """Where the operation in progress was written."""
        self.breaks: dict[Break, int] = {}
        """Each with the number of times that it was met."""
        self.blind_breaks = 0
        """How many of them showed Python no value, not even as a shape."""
        self.operations = 0
        self.signatures: set[int] = set()
        """The hashes of those that `templates` has looked up."""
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
        self.has_warned = False
        """Tracing gave one of NumPy's warnings, which a repeat of this call would owe too."""
        self.activities: list[Activity] = []
        """The differentiations that are being traced, outermost first."""
        self.datasets = datasets.Datasets()
        self.may_meet_datasets = bool(formats.imported())
        self.evaluator = Evaluator(self)
        self.cutter = Cutter()
        self.selections = Selections()
        self.arrays: list[weakref.ref[Lazy]] = []
        """Each adds itself when it is made."""
        self._composing = False
        self._lock = threading.RLock()  # The body may share its arrays with other threads.

    @staticmethod
    def blank(options: Options) -> Call:
        """A call that belongs to no function."""
        return Call(options, None)

    # Operations.

    def dispatch(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        handler: Handler | None,
    ) -> Any:
        """The result of `function(*arguments, **keywords)`, lazy if `handler` can make it so."""
        if self.may_meet_datasets and datasets.are_among(arguments, keywords):
            traced = functools.partial(self.dispatch_arrays, function, handler=handler)
            return datasets.apply(self, function, arguments, keywords, traced)
        return self.dispatch_arrays(function, arguments, keywords, handler)

    def dispatch_arrays(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        handler: Handler | None,
    ) -> Any:
        with self._lock:
            if self._composing:
                return self.trace(arguments, keywords, handler)
            self.line = user_line(depth=3)  # This, `dispatch`, and a lazy array's method.
            self.operations += 1
            if not self.activities:  # A function is differentiated whole, so a loop around it sees one operation.
                marks = self.cutter.marks
                marks.append(len(self.tape))
                if len(marks) >= self.cutter.due and self.cuts and not self.closed:
                    self.cutter.consider(self)
            result = NotImplemented
            if self.selections:
                result = self.selections.intercept(self, function, arguments, keywords, handler)
            if result is NotImplemented and function is operator.getitem and not self.closed:
                result = self._select(*arguments)
            if result is NotImplemented:
                result = self.carry_out(function, arguments, keywords, handler)
            if self.evaluator.due:
                self.evaluator.write_through()
            return result

    def _select(self, array: Lazy, key: Any) -> Any:
        for item in key if type(key) is tuple else (key,):
            if type(item) is LazyArray or type(item) is np.ndarray:
                if constants.holds(array) and all(map(constants.holds, constants.lazy_operands([key], {}))):
                    break
                return self.trace((self, array, constants.with_values(self, key)), {}, self.selections.select)
        return NotImplemented

    def carry_out(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        handler: Handler | None,
    ) -> Any:
        """Trace one of the user's operations, or else break."""
        if self.closed:
            return breaks.run_on_values(self, function, arguments, keywords)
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
        result = breaks.run_in_numpy(self, function, arguments, keywords, breaks.reason(function, detail))
        self.blind_breaks += inference.is_static(function, arguments) and all(map(self.owns, trees.leaves(result)))
        return result

    def trace(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any], handler: Handler | None) -> Any:
        """Record an operation, or raise `UnsupportedError`."""
        if handler is None:
            raise UnsupportedError
        if handler in BY_SIGNATURE and (result := templates.record(self, handler, arguments, keywords)) is not None:
            return result
        return self.run_handler(handler, arguments, keywords)

    def run_handler(self, handler: Handler, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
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
            self.line = self.line if self._composing else user_line()
            return breaks.look_at(self, array, function, what)

    def text_of(self, array: Lazy, function: Callable[[Any], str]) -> str:
        return printing.text_of(self, array, function)

    def hand_out(self, array: Lazy, function: Callable[[Any], Any], what: str) -> Any:
        """A break whose result is not lazy, and may be a way to the array's memory."""
        with self._lock:
            if type(array) is Selection:
                self.selections.resolve(self)
            if self.closed:
                return breaks.run_on_values(self, function, (array,), {})
            self.line = user_line()
            if constants.holds(array):
                return constants.run(self, function, (array,), {}, None, what)
            return breaks.run_in_numpy(self, function, (array,), {}, f"{what} needs the value", what=what)

    def settle(self, storages: Sequence[Storage]) -> bool:
        """Put storages in memory if they fit. That is no break, since NumPy is not asked to do anything."""
        with self._lock:
            return self.evaluator.cut(storages)

    def close(self) -> None:
        self.closed = True
        self.evaluator.locks.keep(())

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
            if storage.volatile and storage.memory is not None:
                if not array._access or array.nbytes < storage.nbytes or storage.dtype not in COMPILED_DTYPES:
                    return snapshots.capture(self, self.value(array))
                # One feed serves all the transposes of an array.
                return self._viewed(snapshots.capture(self, storage.memory), storage.dtype, array._access)  # type: ignore[arg-type]
            storage.has_readers = True
            array._id = self.read_through(storage, array._access) if array._access else storage.version
            array._seen = storage.version
        return array._id

    def read_through(self, storage: Storage, access: Access) -> int:
        return self._viewed(storage.version, storage.dtype, access)

    def _viewed(self, value: int, dtype: DType, access: Access) -> int:
        for name, attributes, shape in access:
            dtype = view_dtype(dtype, name, attributes)
            value = self.record(name, (value,), attributes, shape, dtype)
        return value

    def type_of(self, value: int) -> tuple[Shape, DType]:
        feed = self.external_feeds.get(value)
        return self.tape[value][3:5] if feed is None else (feed.shape, feed.dtype)

    def id_of(self, value: object) -> int | None:
        if isinstance(value, Lazy) and value._call is self and value.dtype in COMPILED_DTYPES:
            return self.read(value)
        return super().id_of(value)

    # The arrays.

    def new(self, value: int, shape: Shape, dtype: DType, order: Order, scalar: bool = False) -> Lazy:
        """A fresh array that holds `value`. With `scalar`, one without axes is a scalar, as a ufunc's result is."""
        cls = LazyScalar if scalar and not shape else LazyArray
        return cls(self, Storage(value, shape, dtype, order), (), shape, layout.dense(shape, order, dtype.itemsize))

    def new_copy(self, value: int, shape: Shape, dtype: DType, order: Order, scalar: bool = False) -> Lazy:
        """As `new`, for a value that is a view or that another array has, and so cannot be a storage's own."""
        return self.new(self.record("copy", (value,), (("order", order),), shape, dtype), shape, dtype, order, scalar)

    def new_scalar(self, number: Any) -> Lazy:
        """For one of NumPy's scalars."""
        return self.new(self.constant(number), (), number.dtype, (), scalar=True)

    def copy(self, array: Lazy, letter: str = "K", scalar: bool = False) -> Lazy:
        shape, dtype = array.shape, array.dtype
        order = layout.copy_order(shape, array.strides, dtype.itemsize, letter)
        return self.new_copy(self.read(array), shape, dtype, order, scalar)

    def adopt(self, memory: Memory, *, pinned: bool = True, volatile: bool = False) -> Lazy:
        """A lazy array for one that exists."""
        if pinned and self.evaluator.unsaved:
            self.evaluator.save_overlapping(memory)
        order = layout.order_of(memory)
        storage = Storage(self.fresh_id(), memory.shape, memory.dtype, order)
        storage.pinned, storage.volatile = pinned, volatile
        cls = LazyRecords if isinstance(memory, np.recarray) else LazyArray
        array = cls(self, storage, (), memory.shape, memory.strides)
        if pinned and not isinstance(memory, Spec):
            array._origin, array._writeable = memory, self.evaluator.locks.was_writeable(memory)
            # The view keeps its shape, whatever is done to the user's object.
            if array._writeable and not memory.flags.writeable:
                with self.evaluator.locks.lifted():
                    memory = np.ndarray.view(memory, np.ndarray)
            else:
                memory = np.ndarray.view(memory, np.ndarray)
        storage.memory = self.external_feeds[storage.version] = memory
        return array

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

    def live_arrays(self) -> list[Lazy]:
        """The arrays that the program can still reach. The tape holds only ids, so it keeps none alive."""
        live = [array for reference in self.arrays if (array := reference()) is not None]
        self.arrays = list(map(weakref.ref, live))
        return live
