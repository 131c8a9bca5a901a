"""Prove from its bytecode that a function is *pure*: its work depends on its arguments alone, and it has no effects.

Every instruction, attribute and outside value has to be on a list of the harmless, so whatever is unknown here makes
a function impure. The proof holds for as long as each name that the function reads is bound as it was.
"""

import dis
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tilewise.trace.namespaces import contents_of
from tilewise.trace.reach.stand_ins import STAND_INS, is_numpys

Binding = tuple[Callable[[], object], object]
"""How to read something that could be changed, and what it has to be."""

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# The first words of the instructions that touch only the frame and what is on its stack, in Python 3.11 and later.
_INSTRUCTIONS = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_COMMON_CONSTANT"),
    *("STORE_FAST", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "DELETE_FAST", "UNPACK_", "SWAP", "COPY"),
    *("BINARY_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL", "FORMAT_", "CONVERT_VALUE"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_STRING"),
    *("LIST_", "MAP_ADD", "DICT_", "MAKE_FUNCTION", "MAKE_CELL", "SET_FUNCTION_ATTRIBUTE"),
    *("CALL", "PRECALL", "KW_NAMES", "PUSH_NULL", "RETURN_", "YIELD_VALUE", "RAISE_VARARGS", "RERAISE"),
    "LOAD_ASSERTION_ERROR",
    *("JUMP_", "POP_JUMP_", "POP_TOP", "POP_ITER", "GET_ITER", "FOR_ITER", "END_FOR", "RESUME", "NOP", "NOT_TAKEN"),
)
_ATTRIBUTES = frozenset(
    {
        *("T", "mT", "real", "imag", "shape", "ndim", "size", "dtype", "itemsize", "nbytes", "astype", "copy", "fill"),
        *("reshape", "ravel", "flatten", "squeeze", "transpose", "swapaxes", "diagonal", "take", "repeat", "trace"),
        *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "all", "any", "cumsum", "cumprod"),
        *("dot", "conj", "conjugate", "clip", "round", "sort", "argsort"),
        *("reduce", "accumulate", "outer", "at", "type", "kind", "eps", "tiny", "append", "extend", "pop"),
    }
)
"""Of arrays, ufuncs, dtypes and lists. None leads to an address, a file or a namespace."""
_VALUES = (bool, int, float, complex, str, type(None), type(...))
_CALLABLES = frozenset(
    map(
        id,
        (
            *(abs, all, any, divmod, enumerate, isinstance, len, map, max, min, pow, range, reversed, round, sorted),
            *(sum, zip, bool, complex, dict, float, int, list, slice, tuple, ValueError, TypeError),
            *(np.dtype, np.finfo, np.iinfo, np.ndarray, *(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")),
        ),
    )
)
_UNBOUND = object()


def bindings_of(function: object) -> list[Binding] | None:
    """On which the function is pure, or `None` if it may not be."""
    proof = _Proof()
    return proof.bindings if type(function) is FunctionType and proof.is_inert(function) else None


class _Proof:
    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        self._functions: set[FunctionType] = set()
        self._names: set[tuple[int, str]] = set()

    def is_inert(self, value: Any) -> bool:
        """Whether a value cannot change, and calling it does no more than give a result."""
        if id(value) in STAND_INS and is_numpys(value):
            return True
        kind = type(value)
        if kind is FunctionType:
            return self._is_pure(value)
        if kind is tuple:
            return all(map(self.is_inert, value))
        if kind is np.ufunc:  # One that has only a loop for objects calls Python.
            return any("O" not in types for types in value.types)
        is_number = id(kind) in _CALLABLES and issubclass(kind, np.generic)
        is_of_math = kind is BuiltinFunctionType and value.__self__ is math
        return kind in _VALUES or id(value) in _CALLABLES or is_number or is_of_math or issubclass(kind, np.dtype)

    def _is_pure(self, function: FunctionType) -> bool:
        if function in self._functions:
            return True
        self._functions.add(function)
        code, defaults, by_name = (
            self._read(partial(getattr, function, name)) for name in ("__code__", "__defaults__", "__kwdefaults__")
        )
        held = [self._entry(by_name, name) for name in by_name or ()]
        held += [self._read(partial(contents_of, cell)) for cell in function.__closure__ or ()]
        if vars(function) or type(function.__globals__) is not dict or not self.is_inert((defaults, *held)):
            return False
        for step, attributes in _steps(code):
            if step.opname == "LOAD_GLOBAL":
                if not self._is_inert_global(function, step.argval, attributes):
                    return False
            elif not (step.opname.startswith(_INSTRUCTIONS) and _ATTRIBUTES.issuperset(attributes)) or (
                step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            ):
                return False
        return True

    def _is_inert_global(self, function: Any, name: str, attributes: list[str]) -> bool:
        """A module may only be asked for a name, which is then a binding too."""
        if (value := self._entry(function.__globals__, name)) is _UNBOUND:
            value = self._entry(function.__builtins__, name)
        while type(value) is ModuleType and attributes:
            value, attributes = self._entry(vars(value), attributes[0]), attributes[1:]
        return self.is_inert(value) and _ATTRIBUTES.issuperset(attributes)

    def _entry(self, namespace: Mapping[str, object], name: str) -> Any:
        if (id(namespace), name) in self._names:
            return namespace.get(name, _UNBOUND)
        self._names.add((id(namespace), name))
        return self._read(partial(namespace.get, name, _UNBOUND))

    def _read(self, read: Callable[[], object]) -> Any:
        self.bindings.append((read, value := read()))
        return value


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, list[str]]]:
    """The instructions, with those of inner functions. Each comes with the attributes that are loaded right after it.

    An attribute that a jump leads to may be of any value, so it goes with the function's first instruction.
    """
    steps: list[tuple[dis.Instruction, list[str]]] = []
    has_joined = False
    for step in dis.get_instructions(code):
        has_joined |= step.is_jump_target
        if step.opname in _ATTRIBUTE_LOADS:
            steps[0 if has_joined else -1][1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            steps.append((step, []))
            has_joined = False
    yield from steps
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _steps(constant)
