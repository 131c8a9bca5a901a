"""The tape that every front end records on, and each thread's slot for it.

The tape maps the id of a value to the flat tuple of the operation that made it. An operand always has a smaller id
than its reader. `Op` objects are built only for those who ask to see the graph.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, Unpack

from tilewise.options import OptionArguments
from tilewise.trace.layout import Shape
from tilewise.trace.location import user_line

if TYPE_CHECKING:
    from tilewise.trace.ahead.executable import Executable

Attributes = tuple[tuple[str, Any], ...]
Entry = tuple[str, tuple[int, ...], Attributes, Shape, Any, tuple[str, int]]
"""The name, operands, attributes, shape, dtype and the user's line."""

ABSENT = -1
"""The id of an input that is `None`."""


class OpOutput(NamedTuple):
    """One result of an operation."""

    id: int
    shape: Shape
    dtype: Any
    device: Any


class Op(NamedTuple):
    """A recorded operation. It is `pending` if it was entered and never wired."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[OpOutput, ...]
    attrs: Mapping[str, Any]
    file: str
    line: int
    pending: bool = False


class RecordedGraph(NamedTuple):
    """What a tracer had recorded when it was asked."""

    ops: tuple[Op, ...]


class _Entered(NamedTuple):
    """What the hooks know of a node beyond its entry."""

    outputs: tuple[OpOutput, ...]
    pending: bool


class Tracer:
    """Records the operations of one thread while it is in that thread's slot."""

    def __init__(self) -> None:
        self.tape: dict[int, Entry] = {}
        self.external_feeds: dict[int, Any] = {}
        """The arrays that no operation made, by id."""
        self.fresh_id: Callable[[], int] = itertools.count().__next__
        self.entered: dict[int, _Entered] = {}
        self._known: dict[int, tuple[Callable[[], object], int]] = {}

    def on_op_enter(self, name: str, device: Any, dtype: Any, shape: Sequence[int]) -> None:
        """Append a node with no inputs yet and one output."""
        output = OpOutput(self.fresh_id(), tuple(shape), dtype, device)
        self.tape[output.id] = (name, (), (), output.shape, dtype, user_line())
        self.entered[output.id] = _Entered((output,), pending=True)

    def on_op_io(self, inputs: Sequence[Any], output: Any) -> None:
        """Wire the newest node. `output` is an array or a sequence of arrays."""
        if not self.entered:
            return
        node = next(reversed(self.entered))
        operands = tuple(ABSENT if value is None else self._operand(value) for value in inputs)
        name, _, attributes, shape, dtype, line = self.tape[node]
        self.tape[node] = (name, operands, attributes, shape, dtype, line)
        first = self.entered[node].outputs[0]
        values = list(output) if isinstance(output, list | tuple) else [output]
        others = [
            OpOutput(self.fresh_id(), tuple(getattr(v, "shape", shape)), getattr(v, "dtype", dtype), first.device)
            for v in values[1:]
        ]
        self.entered[node] = _Entered((first, *others), pending=False)
        for value, made in zip(values, (first, *others), strict=False):
            self._remember(value, made.id)

    def on_op_attr(self, key: str, value: Any) -> None:
        """Set an attribute of the newest node."""
        if self.entered:
            node = next(reversed(self.entered))
            name, operands, attributes, shape, dtype, line = self.tape[node]
            self.tape[node] = (name, operands, tuple((dict(attributes) | {key: value}).items()), shape, dtype, line)

    @property
    def graph(self) -> RecordedGraph:
        return RecordedGraph(tuple(map(self._op, self.tape)))

    def compile(self, outputs: Any, **options: Unpack[OptionArguments]) -> Executable[..., Any]:
        """Compile what `outputs` depend on: one recorded array, or a container of them.

        The arguments of the result are the feeds, in the order of `external_feeds`. A node's name is that of a NumPy
        function, and its attributes are that function's keywords.
        """
        from tilewise.trace.ahead.replay import compile_recording  # The front end above this module does the work.

        return compile_recording(self, outputs, options)

    def obstacle(self) -> tuple[Op, str] | None:
        """The first node that keeps the graph from being compiled, and why."""
        for node, (outputs, pending) in self.entered.items():
            if pending:
                return self._op(node), f"the operation {self.tape[node][0]!r} was entered and never wired"
            if str(device := outputs[0].device) != "cpu":
                return self._op(node), f"the operation {self.tape[node][0]!r} is on the device {str(device)!r}"
        return None

    def id_of(self, value: object) -> int | None:
        """The id of a recorded output or a feed."""
        reference, known = self._known.get(id(value), (None, None))
        return known if reference is not None and reference() is value else None

    def _operand(self, value: object) -> int:
        known = self.id_of(value)
        if known is None:
            known = self.fresh_id()
            self.external_feeds[known] = value
            self._remember(value, known)
        return known

    def _remember(self, value: object, known: int) -> None:
        try:
            self._known[id(value)] = weakref.ref(value), known
        except TypeError:  # A scalar. Keeping it is cheap, and is the only way to keep its address from reuse.
            self._known[id(value)] = lambda: value, known

    def _op(self, node: int) -> Op:
        name, operands, attributes, shape, dtype, line = self.tape[node]
        outputs, pending = self.entered.get(node) or ((OpOutput(node, shape, dtype, "cpu"),), False)
        return Op(name, operands, outputs, MappingProxyType(dict(attributes)), *line, pending)

    def __enter__(self) -> Self:
        _slot.outer.append(_slot.tracer)
        _slot.tracer = self
        return self

    def __exit__(self, *exception: object) -> None:
        _slot.tracer = _slot.outer.pop()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a Tracer cannot be copied or pickled: it knows arrays by their identity.")


class _Slot(threading.local):
    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self.outer: list[Tracer | None] = []


_slot = _Slot()


def current_tracer() -> Tracer | None:
    """The tracer in this thread's slot."""
    return _slot.tracer


def set_current_tracer(tracer: Tracer | None) -> None:
    """Put a tracer in this thread's slot, or empty it."""
    if tracer is not None and not isinstance(tracer, Tracer):
        raise TypeError(f"expected a Tracer or None, not {type(tracer).__name__}.")
    _slot.tracer = tracer


class OpScope:
    """One operation, on its way to the tracer that was current when it began."""

    __slots__ = ("_header", "_tracer")

    def __init__(self, name: str, device: Any, dtype: Any, shape: Sequence[int]) -> None:
        self._header = name, device, dtype, shape
        self._tracer: Tracer | None = None

    def __enter__(self) -> Self:
        self._tracer = _slot.tracer
        if self._tracer is not None:
            self._tracer.on_op_enter(*self._header)
        return self

    def __exit__(self, *exception: object) -> None:
        self._tracer = None

    def set_attr(self, key: str, value: Any) -> None:
        if self._tracer is not None:
            self._tracer.on_op_attr(key, value)

    def set_io(self, inputs: Sequence[Any], output: Any) -> None:
        if self._tracer is not None:
            self._tracer.on_op_io(inputs, output)


def op_scope(name: str, device: Any, dtype: Any, shape: Sequence[int]) -> OpScope:
    """Record one operation in a `with` block. Without a current tracer it does nothing."""
    return OpScope(name, device, dtype, shape)
