"""Arithmetic, comparisons, activations, and the operators that make a tensor from numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import (
    BOOL,
    INT64,
    Number,
    Operand,
    Value,
    apply,
    constant,
    full,
    iota,
    recording,
    where,
)

_SAME_NAME = "ceil cos cosh erf erfc exp exp2 expm1 floor log log10 log1p log2 reciprocal sin sinh sqrt tan tanh trunc"
_RENAMED = {
    **{name: name for name in f"{_SAME_NAME} maximum minimum fmax fmin hypot logaddexp".split()},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"bitwise_{name}.Tensor bitwise_{name}.Scalar": f"bitwise_{name}" for name in ("and", "or", "xor")},
    "abs": "absolute",
    "neg": "negative",
    "bitwise_not": "invert",
    "mul.Tensor mul.Scalar": "multiply",
    "div.Tensor div.Scalar": "divide",
}
for _names, _name in _RENAMED.items():
    operator(_names, "result")(functools.partial(apply, _name))

_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
for _short, _name in (_COMPARISONS | {"gt": "greater", "ge": "greater_equal"}).items():
    operator(f"{_short}.Tensor {_short}.Scalar", "common")(functools.partial(apply, _name))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    operator(_name, "result")(functools.partial(apply, _name))
for _name in ("isnan", "isinf", "signbit"):
    operator(_name, obstacle=lambda x: None if x.is_floating_point() else "of integers")(
        functools.partial(apply, _name)
    )


def scaled(x: Operand, factor: Number) -> Operand:
    # Not `factor == 1`, which would compile in what may vary.
    return x if type(factor) in (int, float) and factor == 1 else apply("multiply", x, factor)


@operator("add.Tensor add.Scalar", "result")
def _add(x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return apply("add", x, scaled(y, alpha))


@operator("sub.Tensor sub.Scalar", "result")
def _subtract(x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return apply("subtract", x, scaled(y, alpha))


def _has_float(*operands: Any) -> bool:
    return any(isinstance(each, float) or getattr(each, "is_floating_point", bool)() for each in operands)


def _may_divide_by_zero(x: Any, y: Any, rounding_mode: str | None = "floor") -> str | None:
    """PyTorch raises for integers, which compiled code cannot."""
    known = isinstance(y, int) and y != 0
    return None if _has_float(x, y) or known or rounding_mode is None else "of integers by what may be zero"


@operator("div.Tensor_mode div.Scalar_mode", "result", _may_divide_by_zero)
def _divide(x: Value, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return apply("floor_divide", x, y)
    if rounding_mode is None:
        return x / y
    return apply("trunc", x / y) if x.dtype.kind == "f" else apply("floor_divide", x - apply("fmod", x, y), y)


operator("floor_divide floor_divide.Scalar", "result", _may_divide_by_zero)(functools.partial(apply, "floor_divide"))
for _name in ("remainder", "fmod"):
    operator(f"{_name}.Tensor {_name}.Scalar", "result", _may_divide_by_zero)(functools.partial(apply, _name))


def _is_integer_power(x: Any, y: Any) -> str | None:
    return None if _has_float(x, y) or (isinstance(y, int) and y >= 0 and x.dtype.is_signed) else "of integers"


@operator("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", "result", _is_integer_power)
def _power(x: Operand, y: Operand) -> Value:
    """PyTorch has the same special cases."""
    if isinstance(x, Value) and type(y) in (int, float):
        match y:
            case 0:
                return full(x.shape, 1, x.dtype)
            case 1:
                return x
            case 2 | 3:
                return x * x if y == 2 else x * x * x
            case 0.5:
                return apply("sqrt", x)
            case -0.5:
                return rsqrt(x)
            case -1 | -2:
                return 1 / (x if y == -1 else x * x)
    return apply("power", x, y)


@operator("rsqrt", "result")
def rsqrt(x: Value) -> Value:
    return 1 / apply("sqrt", x)


@operator("sign", "result")
def _sign(x: Value) -> Value:
    return x if x.dtype == BOOL else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@operator("round", "result")
def _round(x: Value) -> Value:
    return apply("rint", x) if x.dtype.kind == "f" else x


@operator("where.self")
def _where(condition: Value, x: Value, y: Value) -> Value:
    dtype = recording().result_dtype
    return where(condition, x.cast(dtype), y.cast(dtype))


@operator("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, constant(value, x.dtype), x)


@operator("clamp clamp.Tensor", "result")
def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


@operator("hardtanh", "result")
def _hardtanh(x: Value, low: Number = -1, high: Number = 1) -> Value:
    return _clamp(x, low, high)


# Activations. The others are decomposed into the operators above.


@operator("relu", "result")
def _relu(x: Value) -> Value:
    return where(x < 0, 0, x)


@operator("sigmoid", "result")
def _sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


@operator("silu", "result")
def _silu(x: Value) -> Value:
    return x / (1 + apply("exp", -x))


_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_step(x: Value, approximate: str) -> Value:
    """What rises from -1 to 1."""
    if approximate == "tanh":
        return apply("tanh", _GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))
    return apply("erf", x * math.sqrt(0.5))


@operator("gelu", "result")
def _gelu(x: Value, approximate: str = "none") -> Value:
    return 0.5 * x * (1 + _gelu_step(x, approximate))


@operator("gelu_backward", "result")
def _gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    step = _gelu_step(x, approximate)
    if approximate == "tanh":
        slope = (1 - step * step) * (0.5 * _GELU_SLOPE + (1.5 * _GELU_SLOPE * _GELU_CUBIC) * (x * x))
    else:
        slope = apply("exp", -0.5 * (x * x)) * (0.5 * _GELU_SLOPE)
    return grad * (0.5 * (1 + step) + x * slope)


@operator("tanh_backward", "result")
def _tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@operator("threshold_backward", "result")
def _threshold_backward(grad: Value, x: Value, threshold: Number) -> Value:
    return where(x <= threshold, 0, grad)


# Copies and new tensors. Their dtypes and memory formats are those of the node's result.


@operator("clone _to_copy lift_fresh_copy prims::convert_element_type", "result")
def _same(x: Value, *dtype: object, **options: object) -> Value:
    return x


@operator("copy", "result")
def _copy(old: Value, new: Value, non_blocking: bool = False) -> Value:
    return new.broadcast(old.shape)


@operator("full")
def _full(shape: Sequence[int], number: Number, **options: object) -> Value:
    return full(shape, number, recording().result_dtype)


@operator("full_like fill.Scalar fill.Tensor")
def _full_like(x: Value, number: Operand, **options: object) -> Value:
    return full(x.shape, number, recording().result_dtype)


@operator("empty.memory_format empty_strided empty_permuted")
def _empty(shape: Sequence[int], *layout: object, **options: object) -> Value:
    return _full(shape, 0)


@operator("scalar_tensor")
def _scalar_tensor(number: Number, **options: object) -> Value:
    return _full((), number)


@operator("arange arange.start arange.start_step")
def _arange(*limits: Number, **options: object) -> Value:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    dtype = recording().result_dtype
    # PyTorch rounds fractional limits before it counts only for int64.
    count = len(range(int(start), int(end), int(step))) if dtype == INT64 else max(math.ceil((end - start) / step), 0)
    if dtype.kind != "f":
        return _iota(count, start=start, step=step)
    return (iota(count).cast(np.dtype("float64")) * step + start).cast(dtype)


@operator("prims::iota")
def _iota(length: int, start: Number, step: Number, **options: object) -> Value:
    counted = constant(scaled(iota(length), step), INT64)
    return counted if type(start) is int and start == 0 else counted + start
