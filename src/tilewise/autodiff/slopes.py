"""The derivative of each scalar operation, with respect to each of its operands.

A slope is a function of the result and then the operands. None is a slope of zero. At a kink the slope is JAX's. Those
of complex operations are the complex derivatives, not their conjugates.
"""

import math
from collections.abc import Callable

from tilewise.autodiff.products import Operand, Product
from tilewise.autodiff.products import apply as f

Slope = Callable[..., Operand]

SLOPES: dict[str, tuple[Slope | None, ...]] = {}

_LN2, _LN10 = math.log(2), math.log(10)


def _define(names: str, *slopes: Slope | None) -> None:
    SLOPES.update(dict.fromkeys(names.split(), slopes))


def _symmetric(names: str, slope: Slope) -> None:
    _define(names, slope, lambda z, x, y: slope(z, y, x))


def indicator(condition: Product, like: Product) -> Product:
    """1 where the condition holds, and otherwise 0."""
    return f("where", condition, like.number(1), 0)


def _one_minus_square(x: Product) -> Product:
    return (1 - x) * (1 + x)  # Without the cancellation of `1 - x * x`.


def _chosen(z: Product, x: Product, y: Product) -> Product:
    """Operands that tie share the cotangent."""
    return f("where", f("equal", x, z), f("where", f("equal", y, z), z.number(0.5), 1), 0)


def _sign_bit(x: Product) -> Product:
    return f("copysign", 1, x)


def _by_base(z: Product, x: Product, y: Product) -> Product:
    # `x ** 0` is flat also at zero, where `x ** -1` is infinite.
    flat = f("logical_and", f("equal", y, 0), f("equal", x, 0))
    return y * f("power", x, f("where", flat, 1, y - 1))


def _share(exponential: str) -> Slope:
    # Equal infinities would give NaN for their difference.
    return lambda z, x, y: 1 / (1 + f(exponential, f("where", f("equal", x, y), 0, y - x)))


def _over_squares(x: Product, y: Product) -> Product:
    """`x / (x * x + y * y)`, without overflow."""
    return x / f("hypot", x, y) / f("hypot", x, y)


_define("floor ceil trunc rint sign spacing", None)
_define("floor_divide", None, None)
_define("positive round_to_half fractional_part", lambda z, x: 1)
_define("negative", lambda z, x: -1)
_define("add accumulate", lambda z, x, y: 1, lambda z, x, y: 1)
_define("subtract", lambda z, x, y: 1, lambda z, x, y: -1)
_symmetric("multiply", lambda z, x, y: y)
_define("divide", lambda z, x, y: 1 / y, lambda z, x, y: -z / y)
_define("square", lambda z, x: 2 * x)
_define("reciprocal", lambda z, x: -z * z)
_define("sqrt", lambda z, x: 0.5 / z)
_define("cbrt", lambda z, x: (1 / 3) / z / z)
_define("power float_power", _by_base, lambda z, x, y: z * f("log", f("where", f("equal", x, 0), 1, x)))
_define("fabs", lambda z, x: f("where", f("greater_equal", x, 0), x.number(1), -1))
_define("copysign", lambda z, x, y: _sign_bit(x) * _sign_bit(y), None)
_symmetric("maximum minimum fmax fmin", _chosen)
_symmetric("hypot", lambda z, x, y: x / f("where", f("equal", z, 0), 1, z))
_define("heaviside", None, lambda z, x, y: indicator(f("equal", x, 0), z))
_define("nextafter", lambda z, x, y: 1, None)
_define("remainder", lambda z, x, y: 1, lambda z, x, y: -f("floor_divide", x, y))
_define("fmod", lambda z, x, y: 1, lambda z, x, y: f("rint", (z - x) / y))
_define("deg2rad radians", lambda z, x: math.pi / 180)
_define("rad2deg degrees", lambda z, x: 180 / math.pi)
_define("scale", lambda z, x, n: f("scale", 1, n), None)
_define("significand", lambda z, x: f("scale", 1, -f("exponent", x).cast(x.dtype)))

_define("exp", lambda z, x: z)
_define("exp2", lambda z, x: z * _LN2)
_define("expm1", lambda z, x: f("exp", x))
_define("log", lambda z, x: 1 / x)
_define("log2", lambda z, x: (1 / _LN2) / x)
_define("log10", lambda z, x: (1 / _LN10) / x)
_define("log1p", lambda z, x: 1 / (1 + x))
_define("erf", lambda z, x: 2 / math.sqrt(math.pi) * f("exp", -(x * x)))
_define("erfc", lambda z, x: -2 / math.sqrt(math.pi) * f("exp", -(x * x)))
_define("expit", lambda z, x: z * (1 - z))
_symmetric("logaddexp", _share("exp"))
_symmetric("logaddexp2", _share("exp2"))

_define("sin", lambda z, x: f("cos", x))
_define("cos", lambda z, x: -f("sin", x))
_define("tan", lambda z, x: 1 + z * z)
_define("arcsin", lambda z, x: 1 / f("sqrt", _one_minus_square(x)))
_define("arccos", lambda z, x: -1 / f("sqrt", _one_minus_square(x)))
_define("arctan", lambda z, x: 1 / (1 + x * x))
_define("arctan2", lambda z, y, x: _over_squares(x, y), lambda z, y, x: -_over_squares(y, x))
_define("sinh", lambda z, x: f("cosh", x))
_define("cosh", lambda z, x: f("sinh", x))
_define("tanh", lambda z, x: _one_minus_square(z))
_define("arcsinh", lambda z, x: 1 / f("cosh", z))
_define("arccosh", lambda z, x: 1 / f("sinh", z))
_define("arctanh", lambda z, x: 1 / _one_minus_square(x))
