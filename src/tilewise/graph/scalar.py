"""Scalar operations: one record each, with its types, its cost and its code.

A name that NumPy has means NumPy's ufunc, on operands that are already promoted. Code is written in the primitives
of `ir.code`; transcendental ones are expanded later, by `loops.vector_math`.
"""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.graph import bitwise, nodes
from tilewise.graph.bitwise import width
from tilewise.ir.builder import Builder, Term

DTYPES = frozenset(
    {"bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
)
"""The dtypes that compile."""

Code = Callable[..., Term]


@dataclass(frozen=True)
class ScalarOp:
    """An operation on operands of one dtype.

    `code` has an entry for each kind of dtype that it takes (NumPy's letters `b`, `i`, `u` and `f`), which is
    called with a builder and the operands. `cost` is about the number of vector instructions in float32.
    """

    name: str
    code: dict[str, Code]
    function: Callable[..., Any]
    """What it means, on NumPy's arrays."""
    cost: float = 1.0
    returns: str | None = None
    """The dtype of the result, if that is not the operands'."""
    conditions: int = 0
    """How many leading operands are bool, whatever the dtype of the others."""

    def result_dtype(self, *dtypes: str) -> str | None:
        """The dtype of the result, or None if there is no code for these operands."""
        conditions, (dtype, *others) = dtypes[: self.conditions], dtypes[self.conditions :]
        if set(conditions) - {"bool"} or set(others) - {dtype} or dtype not in DTYPES or dtype[0] not in self.code:
            return None
        return self.returns or dtype

    def emit(self, b: Builder, *operands: Term) -> Term:
        return self.code[operands[-1].dtype[0]](b, *operands)


OPS: dict[str, ScalarOp] = {}


def formula_cost(elements: tuple[nodes.Element, ...], shares: Mapping[Any, float] = {}) -> float:
    """About how many instructions some formulas take, with what they share counted once.

    `shares` has the nodes that only some of the points need.
    """
    applied = (node for node in nodes.formula(elements) if type(node) is nodes.Apply)
    return sum(OPS[node.op].cost * shares.get(node, 1) for node in applied)


def _define(
    name: str,
    cost: float = 1.0,
    function: Callable[..., Any] | None = None,
    *,
    returns: str | None = None,
    conditions: int = 0,
    **code: Code,
) -> None:
    """Each further keyword spells the kinds of dtype that its code serves."""
    by_kind = {kind: each for kinds, each in code.items() for kind in kinds}
    OPS[name] = ScalarOp(name, by_kind, function or getattr(np, name), cost, returns, conditions)


def _primitive(name: str) -> Code:
    return lambda b, *operands: b.op(name, *operands)


def _same(b: Builder, x: Term) -> Term:
    return x


def _always(value: bool) -> Code:
    return lambda b, x: b.term(value, "bool")


def _signed_divmod(b: Builder, x: Term, y: Term) -> tuple[Term, Term]:
    # The processor traps on a zero divisor and on `MIN / -1`; NumPy gives 0 and wraps.
    divisor = b.select(y.eq(0) | y.eq(-1), 1, y)
    quotient = x / divisor
    rest = x - quotient * divisor
    floor = rest.ne(0) & ((rest ^ y) < 0)
    quotient = b.select(y.eq(-1), -x, quotient - floor.cast(x.dtype))
    return b.select(y.eq(0), 0, quotient), b.select(floor, rest + y, rest)


def _unsigned_divmod(b: Builder, x: Term, y: Term) -> tuple[Term, Term]:
    divisor = b.select(y.eq(0), 1, y)
    return b.select(y.eq(0), 0, x / divisor), x % divisor


def _float_divmod(b: Builder, x: Term, y: Term) -> tuple[Term, Term]:
    """Python's `divmod`, which starts from the exact remainder: `1.0 // 0.1` is 9."""
    rest = b.op("fmod", x, y)
    floor = rest.ne(0) & ((y < 0) ^ (rest < 0))
    quotient = (x - rest) / y - floor.cast(x.dtype)
    whole = b.op("floor", quotient)
    whole = b.select(quotient - whole > 0.5, whole + 1, whole)
    whole = b.select(quotient.eq(0), b.op("copysign", 0, x / y), whole)
    rest = b.select(rest.eq(0), b.op("copysign", 0, y), b.select(floor, rest + y, rest))
    return b.select(y.eq(0), x / y, whole), rest


def _shift(left: bool) -> Code:
    def code(b: Builder, x: Term, count: Term) -> Term:
        # LLVM leaves a shift by the width or more undefined; NumPy shifts every bit out.
        within = count.cast(f"uint{width(x)}") < width(x)
        count = b.select(within, count, width(x) - 1)
        if left:
            return b.select(within, x << count, 0)
        return x >> count if x.dtype[0] == "i" else b.select(within, x >> count, 0)

    return code


def _float_sign(b: Builder, x: Term) -> Term:
    return b.select(x > 0, b.term(1, x.dtype), b.select(x < 0, -1, b.select(x.eq(0), 0, x)))


def _logaddexp(exponential: str, log_of_e: float) -> Code:
    def code(b: Builder, x: Term, y: Term) -> Term:
        # Equal infinities would give NaN for their difference.
        gap = b.select(x.eq(y), 0, b.op("abs", x - y))
        return b.maximum(x, y) + b.op("log1p", b.op(exponential, -gap)) * log_of_e

    return code


def _times(numerator: float, denominator: float) -> Code:
    """NumPy rounds the factor to the dtype at each step of working it out."""
    return lambda b, x: x * float(np.dtype(x.dtype).type(numerator) / denominator)


def _magnitude(b: Builder, x: Term) -> Term:
    """As an unsigned integer, which holds that of the most negative number too."""
    return b.select(x < 0, -x, x).cast(f"uint{width(x)}")


def _variables(b: Builder, *values: Term) -> list[Term]:
    lanes = max(value.lanes for value in values)
    return [b.declare(value.broadcast(lanes)) for value in values]


def _gcd(b: Builder, x: Term, y: Term) -> Term:
    larger, smaller = _variables(b, _magnitude(b, x), _magnitude(b, y))
    going = b.declare(b.any(smaller.ne(0)))
    with b.repeat(going):
        rest = _unsigned_divmod(b, larger, smaller)[1]
        b.assign(larger, b.select(smaller.eq(0), larger, smaller))
        b.assign(smaller, rest)
        b.assign(going, b.any(rest.ne(0)))
    return (larger + 0).cast(x.dtype)


def _lcm(b: Builder, x: Term, y: Term) -> Term:
    x_size, y_size = _magnitude(b, x), _magnitude(b, y)
    return (_unsigned_divmod(b, x_size, _gcd(b, x_size, y_size))[0] * y_size).cast(x.dtype)


def _integer_power(b: Builder, x: Term, y: Term) -> Term:
    """A negative exponent is the front end's to refuse."""
    result, base, digits = _variables(b, b.term(1, x.dtype), x, y.cast(f"uint{width(y)}"))
    going = b.declare(b.any(digits.ne(0)))
    with b.repeat(going):
        b.assign(result, b.select((digits & 1).ne(0), result * base, result))
        b.assign(base, base * base)
        b.assign(digits, digits >> 1)
        b.assign(going, b.any(digits.ne(0)))
    return result + 0


def _integer_reciprocal(b: Builder, x: Term) -> Term:
    # NumPy divides in floating point, so zero gives whatever an infinity is cast to.
    with np.errstate(all="ignore"):
        of_zero = int(np.reciprocal(np.zeros(1, x.dtype))[0])
    return b.select(x.eq(0), of_zero, b.select(_magnitude(b, x).eq(1), x, 0))


def _special(name: str, of_one_number: Callable[[float], float]) -> Callable[..., Any]:
    """SciPy's function where the user has it, and otherwise a slow one."""

    def function(x: Any) -> Any:
        special = sys.modules.get("scipy.special")
        return getattr(special, name)(x) if special else np.vectorize(of_one_number, [x.dtype])(x)

    return function


def _fractional_part(b: Builder, x: Term) -> Term:
    return b.op("copysign", b.select(b.op("abs", x).eq(np.inf), 0, x - b.op("trunc", x)), x)


_define("add", b=_primitive("or"), iuf=_primitive("add"))
_define("subtract", iuf=_primitive("sub"))
_define("multiply", b=_primitive("and"), iuf=_primitive("mul"))
_define("divide", 8, f=_primitive("div"))
_define("negative", iuf=_primitive("neg"))
_define("positive", 0, iuf=_same)
_define("conjugate", 0, iuf=_same)
_define("absolute", bu=_same, i=lambda b, x: b.select(x < 0, -x, x), f=_primitive("abs"))
_define("fabs", f=_primitive("abs"))
_define("square", iuf=lambda b, x: x * x)
_define("reciprocal", 8, iu=_integer_reciprocal, f=lambda b, x: 1 / x)
_define("sqrt", 12, f=_primitive("sqrt"))
_define("copysign", 2, f=_primitive("copysign"))
_define("sign", 4, iu=lambda b, x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype), f=_float_sign)
_define("maximum", 3, biu=Builder.maximum, f=lambda b, x, y: b.select(x.ne(x), x, b.maximum(x, y)))
_define("minimum", 3, biu=Builder.minimum, f=lambda b, x, y: b.select(x.ne(x), x, b.minimum(x, y)))
_define("fmax", 3, biu=Builder.maximum, f=lambda b, x, y: b.select(y.ne(y), x, b.maximum(x, y)))
_define("fmin", 3, biu=Builder.minimum, f=lambda b, x, y: b.select(y.ne(y), x, b.minimum(x, y)))
_define("where", conditions=1, biuf=Builder.select)
_define("heaviside", 4, f=lambda b, x, y: b.select(x.eq(0), y, b.select(x.ne(x), x, (x > 0).cast(x.dtype))))
for _name in ("deg2rad", "radians"):
    _define(_name, f=_times(math.pi, 180))
for _name in ("rad2deg", "degrees"):
    _define(_name, f=_times(180, math.pi))
_define("gcd", 2000, iu=_gcd)
_define("lcm", 2200, iu=_lcm)

for _part, _name in enumerate(("floor_divide", "remainder")):
    _define(
        _name,
        50,
        i=lambda b, x, y, part=_part: _signed_divmod(b, x, y)[part],
        u=lambda b, x, y, part=_part: _unsigned_divmod(b, x, y)[part],
        f=lambda b, x, y, part=_part: _float_divmod(b, x, y)[part],
    )

for _name in ("floor", "ceil", "trunc"):
    _define(_name, biu=_same, f=_primitive(_name))
_define("rint", f=_primitive("rint"))
_define("fractional_part", 6, lambda x: np.modf(x)[0], f=_fractional_part)

for _name, _op in {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}.items():
    _define(_name, returns="bool", biuf=_primitive(_op))

_define("isnan", returns="bool", biu=_always(False), f=lambda b, x: x.ne(x))
_define("isinf", 2, returns="bool", biu=_always(False), f=lambda b, x: b.op("abs", x).eq(np.inf))
_define("isfinite", 2, returns="bool", biu=_always(True), f=lambda b, x: b.op("abs", x) < np.inf)
_define("signbit", returns="bool", f=lambda b, x: x.bitcast(f"int{width(x)}") < 0)

for _op in ("and", "or", "xor"):
    _define(f"bitwise_{_op}", biu=_primitive(_op))
    _define(f"logical_{_op}", returns="bool", biuf=lambda b, x, y, op=_op: b.op(op, x.cast("bool"), y.cast("bool")))
_define("invert", biu=_primitive("not"))
_define("logical_not", returns="bool", biuf=lambda b, x: ~x.cast("bool"))
_define("left_shift", 4, iu=_shift(left=True))
_define("right_shift", 4, iu=_shift(left=False))
_define("bitwise_count", 8, returns="uint8", iu=lambda b, x: b.op("ctpop", _magnitude(b, x)).cast("uint8"))

_define("nextafter", 12, f=bitwise.nextafter)
_define("spacing", 6, f=bitwise.spacing)
_define("scale", 24, lambda x, n: np.ldexp(x, n.astype(np.int32)), f=bitwise.ldexp)
_define("significand", 10, lambda x: np.frexp(x)[0], f=lambda b, x: bitwise.frexp(b, x)[0])
_define("exponent", 12, lambda x: np.frexp(x)[1], returns="int32", f=lambda b, x: bitwise.frexp(b, x)[1])
_define("byteswap", 1, np.ndarray.byteswap, iuf=bitwise.byteswap)
_define("from_half", 10, lambda x: x.view("float16").astype("float32"), returns="float32", u=bitwise.from_half)
_define("to_half", 12, lambda x: x.astype("float16").view("uint16"), returns="uint16", f=bitwise.to_half)
_define("round_to_half", 10, lambda x: x.astype("float16").astype(x.dtype), f=bitwise.round_to_half)
_define(
    "from_bfloat16", 2, lambda x: (x.astype("uint32") << 16).view("float32"), returns="float32", u=bitwise.from_bfloat16
)
_define("to_bfloat16", 7, bitwise.nearest_bfloat16, returns="uint16", f=bitwise.to_bfloat16)

# These are inlined, by `loops.vector_math`.
_EXPONENTIALS = {"exp": 15, "exp2": 14, "expm1": 21, "sinh": 28, "cosh": 24, "tanh": 18}
_LOGARITHMS = {"log": 26, "log2": 27, "log10": 28, "log1p": 26}
for _name, _cost in (_EXPONENTIALS | _LOGARITHMS | {"sin": 16, "cos": 19, "tan": 27, "cbrt": 50, "hypot": 30}).items():
    _define(_name, _cost, f=_primitive(_name))
for _name, _cost in {"sin": 37, "cos": 39, "tan": 29, "tan2": 54, "sinh": 80, "cosh": 76, "tanh": 57}.items():
    _define(f"arc{_name}", _cost, f=_primitive(f"a{_name}"))
_define("exp_nonpositive", 12, np.exp, f=_primitive("exp_nonpositive"))
_define("power", 102, iu=_integer_power, f=_primitive("pow"))
_define("multiplied_power", 30, np.power, f=_primitive("multiplied_power"))  # Its exponent is a literal.
_define("float_power", 102, f=_primitive("pow"))
_define("logaddexp", 47, f=_logaddexp("exp", 1))
_define("logaddexp2", 47, f=_logaddexp("exp2", math.log2(math.e)))
_define("erf", 26, _special("erf", math.erf), f=_primitive("erf"))
_define("erfc", 82, _special("erfc", math.erfc), f=_primitive("erfc"))
_define("expit", 38, _special("expit", lambda x: np.exp(min(x, 0)) / (1 + np.exp(-abs(x)))), f=_primitive("expit"))
_define(
    "fmod",
    24,
    i=lambda b, x, y: x % b.select(y.eq(0) | y.eq(-1), 1, y),
    u=lambda b, x, y: _unsigned_divmod(b, x, y)[1],
    f=_primitive("fmod"),
)

# A step of a sum: unlike `add`, it may fuse with a product in its second operand.
_define("accumulate", 1, np.add, b=_primitive("or"), iuf=_primitive("add"))
# Its result's dtype is chosen by the node, so the code generator converts and this only passes the operand on.
_define("cast", 1, np.asarray, biuf=_same)
