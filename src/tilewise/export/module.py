"""The part of a library that is not the plan's own code, while it is being written: functions, tables and texts."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from tilewise import ir
from tilewise.export import abi
from tilewise.export.abi import Status
from tilewise.ir.builder import Builder, Operand, Term
from tilewise.llvm import data
from tilewise.llvm.text import module_text
from tilewise.runtime.abi import WORD_BYTES

_NUMBERS = 3
_DIGITS = 20
_LONGEST_SUBJECT_BYTES, _LONGEST_COMPLAINT_BYTES = 270, 160
"""With their numbers, the two fit in a message."""

NUMBER = "\x01"
"""In a complaint, it stands for the next number."""


class Module:
    def __init__(self, name: str) -> None:
        self.name = name
        self.functions: list[ir.Function] = []
        self.definitions: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._write_messages()

    def llvm_text(self) -> str:
        return module_text(self.functions, False, self.definitions)

    @contextlib.contextmanager
    def function(self, symbol: str, returns: str | None, **params: str) -> Iterator[tuple[Builder, list[Term]]]:
        b = Builder()
        yield b, [b.param(name, dtype) for name, dtype in params.items()]
        self.functions.append(b.function(symbol, returns))

    def table(self, values: Sequence[int | str], writable: bool = False) -> str:
        """The symbol of a new table of words, in which a string is the address of that symbol."""
        symbol = f"table{len(self.definitions)}"
        self.definitions[symbol] = data.words(symbol, values, writable)
        return symbol

    def text(self, value: str) -> str:
        """The symbol of a C string."""
        if value not in self._texts:
            self._texts[value] = symbol = f"text{len(self._texts)}"
            self.definitions[symbol] = data.text(symbol, value)
        return self._texts[value]

    def subject(self, words: str = "") -> str:
        """The symbol of the start of a message, which may hold users' names."""
        return self.text(_cut(f"{self.name}: {words}", _LONGEST_SUBJECT_BYTES))

    def complaint(self, words: str) -> str:
        """The symbol of the rest of a message."""
        return self.text(_cut(words, _LONGEST_COMPLAINT_BYTES))

    def fail(
        self,
        b: Builder,
        context: Term,
        status: Operand,
        complaint: str | Term,
        *numbers: Operand,
        subject: Term | None = None,
    ) -> None:
        """Return from the function with a status and a message. In a complaint that is a string, `#` is `NUMBER`."""
        if isinstance(complaint, str):
            complaint = b.address(self.complaint(complaint.replace("#", NUMBER)))
        start = b.address(self.subject()) if subject is None else subject
        values = [b.term(number).cast("int64") for number in (*numbers, *[0] * (_NUMBERS - len(numbers)))]
        b.call(b.address("write_message"), context, start, complaint, *values)
        b.store(context, abi.Context.status.offset, b.term(status, "int32"))
        b.leave(b.term(status, "int32"))

    def _write_messages(self) -> None:
        with self.function("append_number", "ptr", end="ptr", number="int64") as (b, (end, number)):
            b.store(end, 0, b.term(ord("-"), "uint8"))
            start = b.offset(end, (number < 0).cast("int64"))
            left = b.declare(b.select(number < 0, -number, number).cast("uint64"))
            digits, count, more = b.call_for("ptr", "stack", _DIGITS), b.declare(b.term(0)), b.declare(true(b))
            with b.repeat(more):
                b.store(digits, count, (left % 10).cast("uint8") + ord("0"))
                b.assign(count, count + 1)
                b.assign(left, left / 10)
                b.assign(more, left.ne(0))
            with b.loop(0, count) as position:
                b.store(start, position, b.load(digits, count - 1 - position, "uint8"))
            b.leave(b.offset(start, count))

        numbers = {f"number{position}": "int64" for position in range(_NUMBERS)}
        with self.function("write_message", None, context="ptr", subject="ptr", complaint="ptr", **numbers) as (
            b,
            given,
        ):
            context, subject, complaint, *values = given
            waiting = [b.declare(value) for value in values]
            end = b.declare(c_call(b, "ptr", "stpcpy", b.offset(context, abi.Context.message.offset), subject))
            with b.loop(0, c_call(b, "int64", "strlen", complaint) + 1) as position:
                character = b.load(complaint, position, "uint8")
                with b.when(character.eq(ord(NUMBER))):
                    b.assign(end, b.call_for("ptr", b.address("append_number"), end, waiting[0]))
                    for this, following in itertools.pairwise(waiting):
                        b.assign(this, following)
                with b.otherwise():
                    b.store(end, 0, character)
                    b.assign(end, b.offset(end, 1))


def _cut(text: str, most_bytes: int) -> str:
    encoded = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return (
        encoded.decode() if len(encoded) <= most_bytes else encoded[: most_bytes - 4].decode(errors="ignore") + "... "
    )


def word(b: Builder, row: Term, field: int, dtype: str = "int64") -> Term:
    return b.load(row, field * WORD_BYTES, dtype)


def c_call(b: Builder, returns: str, name: str, *operands: Operand) -> Term:
    """Call a function of the C library, or of this module. A Python number is passed in 64 bits."""
    return b.call_for(returns, b.address(name), *operands)


def int32(b: Builder, value: int) -> Term:
    return b.term(value, "int32")


def true(b: Builder) -> Term:
    return b.term(True, "bool")


def null(b: Builder) -> Term:
    return b.term(0).cast("ptr")


def is_null(pointer: Term) -> Term:
    return pointer.cast("int64").eq(0)


def pass_on_failure(b: Builder, status: Term) -> None:
    with b.when(status.ne(Status.OK)):
        b.leave(status)
