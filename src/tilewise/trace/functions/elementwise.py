"""Ufuncs, Python's operators, `where` and `clip`.

NumPy itself chooses each ufunc's loop, so promotion is its own. Operands are then cast to that loop's dtypes.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise.graph import complex as cx
from tilewise.graph.scalar import OPS
from tilewise.trace import layout
from tilewise.trace.call import Call
from tilewise.trace.functions import copies, views, writes
from tilewise.trace.functions.operands import (
    WEAK,
    Operand,
    arrays,
    call_of,
    compiled,
    operand,
    order_letter,
    read_as,
    require_quiet_errors,
)
from tilewise.trace.lazy import Lazy, LazyArray, LazyScalar
from tilewise.trace.primitives import COMPILED_DTYPES
from tilewise.trace.recorder import Attributes
from tilewise.trace.registry import HANDLERS, Handler, UnsupportedError, implements
from tilewise.trace.spec import DType

Loop = tuple[DType, ...]
"""The dtypes of the operands, then of the result."""

_BOOL = np.dtype(bool)
_COMPARISONS = frozenset({np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal})

_POWERS_BY_SQUARING = frozenset({-2, 3, 4})
"""These stay within 2 ULP. A float32 power can go further, by way of float64."""
_MAX_SQUARED_POWER = 64

with np.errstate(invalid="ignore"):
    _POWER_TAKES_ROOTS = bool(np.isnan(np.power(np.full(2, -np.inf), 0.5)).all())
    """Whether `np.power(x, 0.5)` is `sqrt`, as `x ** 0.5` is. It depends on NumPy's version, and shows at -inf."""


def _record(
    call: Call, name: str, operands: Sequence[Operand], loop: Loop, attributes: Attributes = (), scalar: bool = True
) -> Lazy:
    shape, order = layout.elementwise(*[(x._shape, x._strides) for x in operands if isinstance(x, Lazy)])
    values = tuple([read_as(call, x, dtype) for x, dtype in zip(operands, loop, strict=False)])
    return call.new(call.record(name, values, attributes, shape, loop[-1]), shape, loop[-1], order, scalar)


@functools.lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, types: tuple[Any, ...], dtype: DType | None, casting: Any) -> tuple[Loop, bool]:
    """NumPy's choice, and whether there is code for it."""
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, dtype)}
    loop = ufunc.resolve_dtypes(types, casting=casting, **signature)  # type: ignore[arg-type]
    names = [COMPILED_DTYPES[compiled(each)] for each in loop]
    if loop[0].char == "e" and ufunc in (np.nextafter, np.spacing):  # float32 has other neighbours.
        return loop, False
    if loop[0].kind == "c":
        return loop, ufunc.__name__ in cx.UFUNCS
    return loop, OPS[ufunc.__name__].result_dtype(*names[:-1]) == names[-1]


def apply_ufunc(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
    where: Any = True,
) -> Any:
    if where is not True:
        raise UnsupportedError("with where=")
    call = call_of(inputs)
    operands = [operand(call, value) for value in inputs]
    (target,) = out or (None,)
    if target is not None:
        writes.check_overwritable(target)
    types: list[Any] = [type(x) if type(x) in WEAK else x.dtype for x in operands]  # type: ignore[union-attr]
    types.append(None if target is None else target.dtype)
    loop, has_code = _loop(ufunc, tuple(types), None if dtype is None else np.dtype(dtype), casting)

    result = None
    if ufunc is np.power and loop[0].kind != "c":
        has_code = loop[0].kind != "i"
        result = _constant_power(call, *operands, loop[-1])  # type: ignore[call-arg, arg-type]
    elif loop[0].kind in "iu" and ufunc in _COMPARISONS:
        result = _compare_integers(ufunc, *operands, loop)  # type: ignore[call-arg, arg-type]
    if result is None:
        if not has_code:
            raise UnsupportedError(f"for {loop[0]}")
        if loop[-1] != _BOOL:
            require_quiet_errors()
        result = _record(call, ufunc.__name__, operands, loop)

    if target is not None:
        if not layout.broadcasts_to(result.shape, target.shape):
            shapes = layout.spell(target.shape), layout.spell(layout.broadcast(result.shape, target.shape))
            raise ValueError(
                "non-broadcastable output operand with shape {} doesn't match the broadcast shape {}".format(*shapes)
            )
        writes.overwrite(target, result)
        return target
    if order != "K" and (letter := order_letter(order, "K")) != "K":
        fortran = letter == "F" or (
            letter == "A" and all(x.flags.f_contiguous for x in operands if isinstance(x, Lazy))
        )
        result = call.copy(result, "F" if fortran else "C", scalar=True)
    return result


def _compare_integers(ufunc: np.ufunc, left: Any, right: Any, loop: Loop) -> Any:
    """NumPy compares integers by value, also where no dtype holds both. None if one does."""
    for weak, other in ((left, right), (right, left)):
        if type(weak) is int and other.dtype.kind in "iu" and not _holds(loop[0], weak):
            answer = ufunc(np.zeros((), loop[0]), weak) if weak is right else ufunc(weak, np.zeros((), loop[0]))
            return _scalar_if_0d(copies.full_like(other, answer, bool))
    if loop[0] == loop[1]:
        return None
    signed_first = loop[0].kind == "i"
    left, right = arrays(left, right)
    if_negative = ufunc(-1, 0) if signed_first else ufunc(0, -1)
    as_unsigned = ufunc(left.astype(np.uint64), right.astype(np.uint64))
    return _scalar_if_0d(where((left if signed_first else right) < 0, if_negative, as_unsigned))


def _scalar_if_0d(x: Lazy) -> Lazy:
    return x if x.ndim else views.getitem(x, ())


def _holds(dtype: DType, value: int) -> bool:
    bits = 8 * dtype.itemsize
    return 0 <= value + (2 ** (bits - 1) if dtype.kind == "i" else 0) < 2**bits


def _constant_power(call: Call, base: Operand, exponent: Any, dtype: DType) -> Lazy | None:
    """A power by cheaper operations, if the exponent is a constant that allows it."""
    if isinstance(exponent, Lazy) or not isinstance(base, Lazy):
        return None
    require_quiet_errors()
    power, loop, floating = dtype.type(exponent).item(), (dtype, dtype), dtype.kind == "f"
    if power < 0 and not floating and base.size:
        raise ValueError("Integers to negative integer powers are not allowed.")
    if power == 0:
        return _scalar_if_0d(copies.ones_like(base, dtype))
    if power == 1:
        return _record(call, "positive", [base], loop)
    if power == 0.5 and _POWER_TAKES_ROOTS:
        return _record(call, "sqrt", [base], loop)
    if abs(power) > _MAX_SQUARED_POWER or not float(power).is_integer() or (power < 0 and not floating):
        return None
    exact_enough = not floating or power in (-1, 2) or power in _POWERS_BY_SQUARING
    if not exact_enough and dtype.itemsize == 8:
        return None
    within = COMPILED_DTYPES[dtype] if exact_enough else "float64"
    return _record(call, "integer_power", [base], loop, (("exponent", int(power)), ("within", within)))


def _power_operator(base: Any, exponent: Any, out: Any = None) -> Any:
    """`**` has shortcuts of its own on arrays, and is the C library's `pow` on scalars."""
    if type(base) is LazyArray:
        if type(exponent) is int and exponent == 2:
            return apply_ufunc(np.square, base, out=out)
        if type(exponent) is float and exponent == 0.5 and base.dtype.kind == "f":
            return apply_ufunc(np.sqrt, base, out=out)
    elif type(base) is LazyScalar and base.dtype.kind == "f" and type(exponent) is float and exponent == 0.5:
        return _record(base._call, "power", [base, exponent], (base.dtype,) * 3)
    elif type(base) is LazyScalar and base.dtype.kind == "c" and type(exponent) is int and exponent == 2:
        return apply_ufunc(np.square, base)
    return apply_ufunc(np.power, base, exponent, out=out)


def _outer(ufunc: np.ufunc, left: Any, right: Any, /, **keywords: Any) -> Any:
    left, right = arrays(left, right)
    return ufunc(views.select(left, (..., *[None] * right.ndim))[0], right, **keywords)


@implements(np.divmod, divmod)
def quotient_and_remainder(left: Any, right: Any, /) -> tuple[Any, Any]:
    return apply_ufunc(np.floor_divide, left, right), apply_ufunc(np.remainder, left, right)


@implements("conj", "conjugate")
def conjugate_method(x: Lazy, /) -> Lazy:
    return apply_ufunc(np.conjugate, x) if x.dtype.kind == "c" else x


@implements(np.where)
def where(condition: Any, x: Any, y: Any, /) -> Lazy:
    call = call_of((condition, x, y))
    test, *choices = (operand(call, value) for value in (condition, x, y))
    dtype = compiled(np.result_type(*(c if type(c) in WEAK else c.dtype for c in choices)))  # type: ignore[union-attr]
    # Unlike a ufunc, `where` has its own idea of a Python integer that does not fit.
    converted: list[Any] = [np.where(True, c, dtype.type(0))[()] if type(c) is int else c for c in choices]
    return _record(call, "where", [test, *converted], (_BOOL, dtype, dtype, dtype), scalar=False)


@implements("clip")
def clip_method(x: Any, /, min: Any = None, max: Any = None, out: Any = None) -> Any:
    call = call_of((x, min, max))
    x = arrays(x, *(bound for bound in (min, max) if isinstance(bound, Lazy)))[0]
    bounds = {}
    for ufunc, bound, sign in ((np.maximum, min, -1), (np.minimum, max, 1)):
        # NumPy ignores a Python integer that is beyond every element.
        beyond = type(bound) is int and x.dtype.kind in "iu" and sign * bound > 0 and not _holds(x.dtype, bound)
        if bound is not None and not beyond:
            bounds[ufunc] = operand(call, bound)
    dtype = np.result_type(x, *bounds.values())
    steps: list[tuple[Any, ...]] = [*bounds.items()] or [(np.positive,)]
    for number, (ufunc, *bound) in enumerate(steps, start=1):
        x = apply_ufunc(ufunc, x, *bound, dtype=dtype, out=(out,) if number == len(steps) else None)
    return x


@implements(np.clip)
def clip(a: Any, a_min: Any = ..., a_max: Any = ..., out: Any = None, *, min: Any = ..., max: Any = ...) -> Any:
    if a_min is ... and a_max is ...:
        return clip_method(a, None if min is ... else min, None if max is ... else max, out)
    if a_min is ... or a_max is ...:
        raise TypeError(f"clip() missing 1 required positional argument: '{'a_min' if a_min is ... else 'a_max'}'")
    if min is not ... or max is not ...:
        raise ValueError("Passing `min` or `max` keyword argument when `a_min` and `a_max` are provided is forbidden.")
    return clip_method(a, a_min, a_max, out)


def _multiply_operator(left: Any, right: Any) -> Any:
    # `[0] * n` repeats the list, where `n` is a scalar.
    if LazyArray not in (type(left), type(right)) and (
        isinstance(left, list | tuple) or isinstance(right, list | tuple)
    ):
        raise UnsupportedError("between a scalar and a sequence")
    return apply_ufunc(np.multiply, left, right)


def _in_place(apply: Callable[..., Any]) -> Handler:
    return lambda target, other: apply(target, other, out=(target,))


def _register() -> None:
    HANDLERS[np.ufunc] = lambda ufunc: None
    for name in OPS:
        if isinstance(ufunc := getattr(np, name, None), np.ufunc):
            HANDLERS[ufunc] = functools.partial(apply_ufunc, ufunc)
            if ufunc.nin == 2:
                HANDLERS[ufunc, "outer"] = functools.partial(_outer, ufunc)
    arithmetic = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "truediv": np.divide,
        "mod": np.remainder,
        "floordiv": np.floor_divide,
        "lshift": np.left_shift,
        "rshift": np.right_shift,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }
    others = {
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "eq": np.equal,
        "ne": np.not_equal,
        "neg": np.negative,
        "pos": np.positive,
        "abs": np.absolute,
        "invert": np.invert,
    }
    for name, ufunc in (arithmetic | others).items():
        HANDLERS[getattr(operator, f"__{name}__")] = HANDLERS[ufunc]
    for name, ufunc in arithmetic.items():
        HANDLERS[getattr(operator, f"__i{name}__")] = _in_place(HANDLERS[ufunc])
    HANDLERS[operator.mul] = _multiply_operator
    HANDLERS[operator.pow], HANDLERS[operator.ipow] = _power_operator, _in_place(_power_operator)


_register()
