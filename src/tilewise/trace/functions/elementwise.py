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
from tilewise.trace import layout, ranges
from tilewise.trace.call import Call
from tilewise.trace.functions import copies, making, tiled, views, writes
from tilewise.trace.functions.making import scalar_if_0d
from tilewise.trace.functions.operands import (
    UFUNCS,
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
from tilewise.trace.limits import Limits
from tilewise.trace.primitives import COMPILED_DTYPES
from tilewise.trace.recorder import Attributes
from tilewise.trace.registry import HANDLERS, Handler, UnsupportedError, by_signature, implements
from tilewise.trace.spec import DType

Loop = tuple[DType, ...]
"""The dtypes of the operands, then of the results."""

Composition = Callable[[Call, Sequence[Operand], Loop], Any]
"""Gives a ufunc's result or results, or None where it does not apply."""

OPERATIONS: dict[np.ufunc, str] = {ufunc: ufunc.__name__ for ufunc in UFUNCS if ufunc.__name__ in OPS}
COMPOSITIONS: dict[np.ufunc, Composition] = {}
"""These are tried first. A ufunc that has neither a composition nor an operation for its loop is run on tiles."""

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
def _loop(ufunc: np.ufunc, types: tuple[Any, ...], dtype: DType | None, casting: Any) -> tuple[Loop, str | None]:
    """NumPy's choice, and the primitive for it if there is one."""
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, *[dtype] * ufunc.nout)}
    loop = ufunc.resolve_dtypes(types, casting=casting, **signature)  # type: ignore[arg-type]
    names, name = [COMPILED_DTYPES[compiled(each)] for each in loop], OPERATIONS.get(ufunc)
    if name is None or (loop[0].char == "e" and name in ("nextafter", "spacing")):  # float32 has other neighbours.
        return loop, None
    has_code = name in cx.UFUNCS if loop[0].kind == "c" else OPS[name].result_dtype(*names[:-1]) == names[-1]
    return loop, name if has_code else None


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
    targets = out or (None,) * ufunc.nout
    call = call_of((*inputs, *targets, where))
    operands = [operand(call, value) for value in inputs]
    types: list[Any] = [type(x) if type(x) in WEAK else x.dtype for x in operands]  # type: ignore[union-attr]
    for target in targets:
        if target is not None:
            writes.check_overwritable(target)
        types.append(None if target is None else target.dtype)
    loop, name = _loop(ufunc, tuple(types), None if dtype is None else np.dtype(dtype), casting)
    mask = None if where is True else making.mask(call, where)
    if mask is not None and ufunc is np.power and loop[1].kind == "i":  # An exponent that is left out is no error.
        operands[1] = np.where(mask, _typed(call, operands[1], loop[1]), 0)  # type: ignore[call-overload]

    result = COMPOSITIONS[ufunc](call, operands, loop) if ufunc in COMPOSITIONS else None
    if result is None and name is None:
        result = _on_tiles(call, ufunc, operands, loop)
    elif result is None:
        if loop[-1] != _BOOL:
            require_quiet_errors()
        result = _record(call, str(name), operands, loop)
    if ufunc.nout == 1:
        return _deliver(result, targets[0], mask, order, operands)
    return tuple([_deliver(each, target, mask, order, operands) for each, target in zip(result, targets, strict=True)])


def _deliver(result: Any, target: Any, mask: Any, order: Any, operands: Sequence[Operand]) -> Any:
    if mask is not None:
        # Without a target, NumPy leaves what is masked out uninitialised.
        kept = result.dtype.type(0) if target is None else target
        result = scalar_if_0d(np.where(mask, result.astype(kept.dtype, copy=False), kept))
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
        result = result._call.copy(result, "F" if fortran else "C", scalar=True)
    return result


def _typed(call: Call, x: Operand, dtype: DType) -> Any:
    if isinstance(x, Lazy):
        return x.astype(dtype, copy=False)
    return call.new(read_as(call, x, dtype), (), dtype, (), scalar=True)


def _on_tiles(call: Call, ufunc: np.ufunc, operands: Sequence[Operand], loop: Loop) -> Any:
    typed = [_typed(call, x, dtype) for x, dtype in zip(operands, loop, strict=False)]
    order = layout.elementwise(*[(x.shape, x.strides) for x in typed])[1]
    # Transposed, so that the library's inner loop runs along memory.
    aligned = [(x[(*[None] * (len(order) - x.ndim), ...)].transpose(order), 0) for x in typed]
    try:
        made = tiled.run(ufunc, aligned, {})
    except UnsupportedError as declined:
        raise UnsupportedError(str(declined) or f"for {loop[0]}") from None
    back = np.argsort(order).tolist()
    results = [scalar_if_0d(making.arranged(x.transpose(back), order)) for x in (made if ufunc.nout > 1 else [made])]
    return results if ufunc.nout > 1 else results[0]


def of_reals(formula: Callable[..., Any]) -> Composition:
    """A formula of lazy arrays that have the dtypes of a loop that is not complex."""

    def compose(call: Call, operands: Sequence[Operand], loop: Loop) -> Any:
        if loop[0].kind == "c":
            return None
        return scalar_if_0d(formula(*(_typed(call, x, dtype) for x, dtype in zip(operands, loop, strict=False))))

    return compose


def _each_of(*names: str) -> Composition:
    """For a ufunc with several results, which has a primitive for each."""

    def compose(call: Call, operands: Sequence[Operand], loop: Loop) -> Any:
        require_quiet_errors()
        inputs, outputs = loop[: len(operands)], loop[len(operands) :]
        return [_record(call, name, operands, (*inputs, dtype)) for name, dtype in zip(names, outputs, strict=True)]

    return compose


def _ldexp(x: Any, n: Any) -> Any:
    require_quiet_errors()
    dtype = np.promote_types(x.dtype, np.float32)
    return _record(x._call, "scale", [x, n.clip(-(2**12), 2**12)], (dtype,) * 3).astype(x.dtype, copy=False)


def _power(call: Call, operands: Sequence[Operand], loop: Loop) -> Any:
    base, exponent = operands
    if not isinstance(exponent, Lazy):
        if not isinstance(base, Lazy):
            return None
        return (_complex_power if loop[0].kind == "c" else _constant_power)(call, base, exponent, loop[-1])
    if loop[0].kind != "i" or not np.size(base):
        return None
    base = _typed(call, base, loop[0])
    limits = Limits(0, 2**63 - 1, "ValueError", "Integers to negative integer powers are not allowed.")
    return _record(call, "power", [base, ranges.checked(_typed(call, exponent, loop[1]), limits)[0]], loop)


def _complex_power(call: Call, base: Lazy, exponent: Any, dtype: DType) -> Any:
    """By repeated squaring, where NumPy does that."""
    if exponent.imag or not 0 < abs(exponent) < 100 or exponent.real % 1:
        return None
    x = square = _typed(call, base, dtype)
    factors = []
    for number, digit in enumerate(reversed(f"{int(abs(exponent)):b}")):
        square = square * square if number else square
        factors += [square] * int(digit)
    product = functools.reduce(operator.mul, factors)
    return +product if exponent.real > 0 else scalar_if_0d(np.where(x == 0, complex(np.nan, np.nan), 1 / product))


def _compare_integers(ufunc: np.ufunc, call: Call, operands: Sequence[Any], loop: Loop) -> Any:
    """NumPy compares integers by value, also where no dtype holds both. None if one does."""
    if loop[0].kind not in "iu":
        return None
    left, right = operands
    for weak, other in ((left, right), (right, left)):
        if type(weak) is int and other.dtype.kind in "iu" and not _holds(loop[0], weak):
            answer = ufunc(np.zeros((), loop[0]), weak) if weak is right else ufunc(weak, np.zeros((), loop[0]))
            return scalar_if_0d(copies.full_like(other, answer, bool))
    if loop[0] == loop[1]:
        return None
    signed_first = loop[0].kind == "i"
    if_negative = ufunc(-1, 0) if signed_first else ufunc(0, -1)
    left, right = (_typed(call, x, dtype) for x, dtype in zip(operands, loop, strict=False))
    as_unsigned = ufunc(left.astype(np.uint64), right.astype(np.uint64))
    return scalar_if_0d(where((left if signed_first else right) < 0, if_negative, as_unsigned))


def _holds(dtype: DType, value: int) -> bool:
    bits = 8 * dtype.itemsize
    return 0 <= value + (2 ** (bits - 1) if dtype.kind == "i" else 0) < 2**bits


def _constant_power(call: Call, base: Lazy, exponent: Any, dtype: DType) -> Any:
    """A power by cheaper operations, if the exponent is a constant that allows it."""
    require_quiet_errors()
    power, loop, floating = dtype.type(exponent).item(), (dtype, dtype), dtype.kind == "f"
    if power < 0 and not floating and base.size:
        raise ValueError("Integers to negative integer powers are not allowed.")
    if power == 0:
        return scalar_if_0d(copies.ones_like(base, dtype))
    if power == 1:
        return _record(call, "positive", [base], loop)
    if power == 0.5 and _POWER_TAKES_ROOTS:
        return _record(call, "sqrt", [base], loop)
    if abs(power) > _MAX_SQUARED_POWER or not float(power).is_integer() or (power < 0 and not floating):
        return None
    exact_enough = not floating or power in (-1, 2) or power in _POWERS_BY_SQUARING
    if not exact_enough and dtype.itemsize != 4:
        return None
    within = COMPILED_DTYPES[dtype] if exact_enough else "float64"
    return _record(call, "integer_power", [base], loop, (("exponent", int(power)), ("within", within)))


def _power_operator(base: Any, exponent: Any, out: Any = None) -> Any:
    """`**` has shortcuts of its own on arrays, and is the C library's `pow` on scalars."""
    if type(base) is LazyArray:
        if type(exponent) is int and exponent == 2:
            return apply_ufunc(np.square, base, out=out)
        if type(exponent) is float and exponent == 0.5 and base.dtype.kind in "fc":
            return apply_ufunc(np.sqrt, base, out=out)
        if type(exponent) is int and exponent == -1 and base.dtype.kind == "c":
            return apply_ufunc(np.reciprocal, base, out=out)
    elif type(base) is LazyScalar and base.dtype.kind == "f" and type(exponent) is float and exponent == 0.5:
        return _record(base._call, "power", [base, exponent], (base.dtype,) * 3)
    elif type(base) is LazyScalar and base.dtype.kind == "c" and type(exponent) is int and exponent == 2:
        return apply_ufunc(np.square, base)
    return apply_ufunc(np.power, base, exponent, out=out)


def _outer(ufunc: np.ufunc, left: Any, right: Any, /, **keywords: Any) -> Any:
    left, right = arrays(left, right)
    return ufunc(views.select(left, (..., *[None] * right.ndim))[0], right, **keywords)


@implements("conj", "conjugate")
def conjugate_method(x: Lazy, /) -> Lazy:
    return apply_ufunc(np.conjugate, x) if x.dtype.kind == "c" else x


@implements(np.where)
@by_signature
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
    for ufunc in UFUNCS:
        HANDLERS[ufunc] = functools.partial(apply_ufunc, ufunc)
        if ufunc.nin == 2:
            HANDLERS[ufunc, "outer"] = functools.partial(_outer, ufunc)
    HANDLERS[divmod] = HANDLERS[np.divmod]
    COMPOSITIONS.update({ufunc: functools.partial(_compare_integers, ufunc) for ufunc in _COMPARISONS})
    COMPOSITIONS[np.power], COMPOSITIONS[np.ldexp] = _power, of_reals(_ldexp)
    COMPOSITIONS[np.divmod] = _each_of("floor_divide", "remainder")
    COMPOSITIONS[np.modf] = _each_of("fractional_part", "trunc")
    COMPOSITIONS[np.frexp] = _each_of("significand", "exponent")
    for ufunc in (OPERATIONS.keys() - COMPOSITIONS.keys()) | _COMPARISONS:
        by_signature(HANDLERS[ufunc])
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
