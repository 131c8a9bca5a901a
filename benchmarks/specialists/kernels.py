"""Numba's decorators, and the functions that its loops need in order to vectorise.

Numba calls libm for `exp`, `log` and `sin`, one element at a time, unless it was built with Intel's SVML. Nor does
LLVM vectorise a reduction by Python's `min` or `max`. The functions here cover only the ranges that they state.
"""

import math

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

serial = numba.njit(fastmath=True, error_model="numpy", nogil=True)
parallel = numba.njit(fastmath=True, error_model="numpy", parallel=True)
# Without reassociation, which would undo the rounding that these functions rely on.
_inlined = numba.njit(fastmath={"contract", "nnan", "ninf", "nsz"}, error_model="numpy", forceinline=True)
f32 = np.float32

_LN2 = math.log(2)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4
_PI_LOW = 1.2246467991473532e-16
_ROUNDER = 1.5 * 2**52
"""Adding it rounds to a whole number, which is then the low bits of the sum."""

_fit = np.polynomial.Chebyshev.interpolate(np.exp, 5, [-_LN2 / 2, _LN2 / 2])
_EXP32 = tuple(f32(_fit.convert(kind=np.polynomial.Polynomial).coef))
_EXP64 = tuple(1 / math.factorial(n) for n in range(13))
_SIN64 = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(10))
_ATANH64 = tuple(2 / (2 * n + 1) for n in range(10))
_ATANH32 = tuple(f32(_ATANH64[:4]))
_SAME_BITS = {numba.float32: numba.int32, numba.float64: numba.int64}
_SAME_BITS |= {integer: real for real, integer in _SAME_BITS.items()}


@intrinsic
def _bitcast(context, value):
    def generate(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return _SAME_BITS[value](value), generate


def _binary_intrinsic(name):
    def generate(context, builder, signature, arguments):
        real = arguments[0].type
        function = builder.module.declare_intrinsic(name, [real], ir.FunctionType(real, [real, real]))
        return builder.call(function, arguments, fastmath=("fast",))

    return intrinsic(lambda context, a, b: (a(a, a), generate))


lesser, greater = _binary_intrinsic("llvm.minnum"), _binary_intrinsic("llvm.maxnum")


@_inlined
def _polynomial(coefficients, x):
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@_inlined
def exp32(x):
    """For x below 88. It is never less than exp(-60), so that no product with it is subnormal."""
    x = max(x, f32(-60))
    n = np.rint(x * f32(1 / _LN2))
    power = _bitcast(np.int32((np.int32(n) + 127) << 23))
    return power * _polynomial(_EXP32, x - n * f32(_LN2_HIGH) - n * f32(_LN2_LOW))


@_inlined
def exp64(x):
    """For x below 709."""
    x = max(x, -600.0)
    rounded = x * (1 / _LN2) + _ROUNDER
    n, power = rounded - _ROUNDER, _bitcast((_bitcast(rounded) + 1023) << 52)
    return power * _polynomial(_EXP64, x - n * _LN2_HIGH - n * _LN2_LOW)


@_inlined
def log32(x):
    """For positive, normal x."""
    n = np.int32(np.int32(_bitcast(x) - _bitcast(f32(0.5**0.5))) >> 23)
    mantissa = _bitcast(np.int32(_bitcast(x) - (n << 23)))
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    return f32(n) * f32(_LN2) + s * _polynomial(_ATANH32, s * s)


@_inlined
def log1p64(x):
    """For x from 0 to 1."""
    halved = x > 2**0.5 - 1
    s = (x - 1.0 if halved else x) / (x + (3.0 if halved else 2.0))
    return (_LN2 if halved else 0.0) + s * _polynomial(_ATANH64, s * s)


@_inlined
def sin64(x):
    """For x of moderate size, on a processor that fuses multiply-adds."""
    rounded = x * (1 / math.pi) + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * math.pi - n * _PI_LOW
    return _bitcast(_bitcast(r * _polynomial(_SIN64, r * r)) ^ (_bitcast(rounded) << 63))


@serial
def greatest(values):
    top = values[0]
    for j in range(len(values)):
        top = greater(top, values[j])
    return top
