"""Scalar operations: one record each, with its types, its cost and its code.

A name that NumPy has means NumPy's ufunc, on operands that are already promoted. Code is written in the primitives
of `ir.code`; transcendental ones are expanded later, by `loops.vector_math`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewise.graph import nodes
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
    cost: float = 1.0
    predicate: bool = False
    """The result is bool."""
    conditions: int = 0
    """How many leading operands are bool, whatever the dtype of the others."""

    def result_dtype(self, *dtypes: str) -> str | None:
        """The dtype of the result, or None if there is no code for these operands."""
        conditions, (dtype, *others) = dtypes[: self.conditions], dtypes[self.conditions :]
        if set(conditions) - {"bool"} or set(others) - {dtype} or dtype not in DTYPES or dtype[0] not in self.code:
            return None
        return "bool" if self.predicate else dtype

    def emit(self, b: Builder, *operands: Term) -> Term:
        return self.code[operands[-1].dtype[0]](b, *operands)


OPS: dict[str, ScalarOp] = {}


def formula_cost(elements: tuple[nodes.Element, ...]) -> float:
    """About how many instructions some formulas take, with what they share counted once."""
    return sum(OPS[node.op].cost for node in nodes.formula(elements) if type(node) is nodes.Apply)


def _define(name: str, cost: float = 1.0, *, predicate: bool = False, conditions: int = 0, **code: Code) -> None:
    """Each keyword spells the kinds of dtype that its code serves."""
    OPS[name] = ScalarOp(name, {k: c for kinds, c in code.items() for k in kinds}, cost, predicate, conditions)


def _primitive(name: str) -> Code:
    return lambda b, *operands: b.op(name, *operands)


def _same(b: Builder, x: Term) -> Term:
    return x


def _bits(x: Term) -> int:
    return 8 * np.dtype(x.dtype).itemsize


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
        within = count.cast(f"uint{_bits(x)}") < _bits(x)
        count = b.select(within, count, _bits(x) - 1)
        if left:
            return b.select(within, x << count, 0)
        return x >> count if x.dtype[0] == "i" else b.select(within, x >> count, 0)

    return code


def _float_sign(b: Builder, x: Term) -> Term:
    return b.select(x > 0, b.term(1, x.dtype), b.select(x < 0, -1, b.select(x.eq(0), 0, x)))


def _logaddexp(b: Builder, x: Term, y: Term) -> Term:
    # Equal infinities would give NaN for their difference.
    gap = b.select(x.eq(y), 0, b.op("abs", x - y))
    return b.maximum(x, y) + b.op("log1p", b.op("exp", -gap))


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
_define("reciprocal", 8, f=lambda b, x: 1 / x)
_define("sqrt", 12, f=_primitive("sqrt"))
_define("copysign", 2, f=_primitive("copysign"))
_define("sign", 4, iu=lambda b, x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype), f=_float_sign)
_define("maximum", 3, biu=Builder.maximum, f=lambda b, x, y: b.select(x.ne(x), x, b.maximum(x, y)))
_define("minimum", 3, biu=Builder.minimum, f=lambda b, x, y: b.select(x.ne(x), x, b.minimum(x, y)))
_define("fmax", 3, biu=Builder.maximum, f=lambda b, x, y: b.select(y.ne(y), x, b.maximum(x, y)))
_define("fmin", 3, biu=Builder.minimum, f=lambda b, x, y: b.select(y.ne(y), x, b.minimum(x, y)))
_define("where", conditions=1, biuf=Builder.select)

for _part, _name in enumerate(("floor_divide", "remainder")):
    _define(
        _name,
        200,
        i=lambda b, x, y, part=_part: _signed_divmod(b, x, y)[part],
        u=lambda b, x, y, part=_part: _unsigned_divmod(b, x, y)[part],
        f=lambda b, x, y, part=_part: _float_divmod(b, x, y)[part],
    )

for _name in ("floor", "ceil", "trunc"):
    _define(_name, biu=_same, f=_primitive(_name))
_define("rint", f=_primitive("rint"))

for _name, _op in {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}.items():
    _define(_name, predicate=True, biuf=_primitive(_op))

_define("isnan", predicate=True, biu=_always(False), f=lambda b, x: x.ne(x))
_define("isinf", 2, predicate=True, biu=_always(False), f=lambda b, x: b.op("abs", x).eq(np.inf))
_define("isfinite", 2, predicate=True, biu=_always(True), f=lambda b, x: b.op("abs", x) < np.inf)
_define("signbit", predicate=True, f=lambda b, x: x.bitcast(f"int{_bits(x)}") < 0)

for _op in ("and", "or", "xor"):
    _define(f"bitwise_{_op}", biu=_primitive(_op))
    _define(f"logical_{_op}", predicate=True, biuf=lambda b, x, y, op=_op: b.op(op, x.cast("bool"), y.cast("bool")))
_define("invert", biu=_primitive("not"))
_define("logical_not", predicate=True, biuf=lambda b, x: ~x.cast("bool"))
_define("left_shift", 4, iu=_shift(left=True))
_define("right_shift", 4, iu=_shift(left=False))

# These are inlined, except for `tan` and `power` in float64.
_EXPONENTIALS = {"exp": 15, "exp2": 14, "expm1": 21, "sinh": 28, "cosh": 24, "tanh": 18}
_LOGARITHMS = {"log": 26, "log2": 27, "log10": 28, "log1p": 26}
for _name, _cost in (_EXPONENTIALS | _LOGARITHMS | {"sin": 16, "cos": 19, "tan": 19}).items():
    _define(_name, _cost, f=_primitive(_name))
_define("arctan", 22, f=_primitive("atan"))
_define("power", 102, f=_primitive("pow"))
_define("logaddexp", 47, f=_logaddexp)

# These call the C library for each lane.
for _name, _op in {
    "fmod": "fmod",
    "hypot": "hypot",
    "arctan2": "atan2",
    "cbrt": "cbrt",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "sinh", "cosh", "tanh")},
}.items():
    _define(_name, 500, f=_primitive(_op))

# A step of a sum: unlike `add`, it may fuse with a product in its second operand.
_define("accumulate", b=_primitive("or"), iuf=_primitive("add"))
# Its result's dtype is chosen by the node, so the code generator converts and this only passes the operand on.
_define("cast", biuf=_same)
