"""Reductions, scans and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

from tilewise.interop.torch.operators.elementwise import rsqrt
from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import BOOL, Number, Value, apply, from_lengths, record, where

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> Sequence[int]:
    """An empty list means all of them."""
    return [dims] if isinstance(dims, int) else dims or range(x.ndim)


def _reduction(reducer: str) -> Any:
    def reduce(x: Value, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
        return x.reduce(reducer, _axes(x, dims), keepdim)

    return reduce


operator("sum sum.dim_IntList", "result")(_reduction("sum"))
operator("prod prod.dim_int", "result")(_reduction("prod"))
operator("amax max")(_reduction("max"))
operator("amin min")(_reduction("min"))
operator("argmax")(_reduction("argmax"))
operator("argmin")(_reduction("argmin"))


@operator("any any.dim any.dims")
def _any(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return x.cast(BOOL).reduce("sum", _axes(x, dims) if dims is None or isinstance(dims, int) else dims, keepdim)


@operator("max.dim")
def _max(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return x.reduce("max", [dim], keepdim), x.reduce("argmax", [dim], keepdim)


@operator("min.dim")
def _min(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return x.reduce("min", [dim], keepdim), x.reduce("argmin", [dim], keepdim)


@operator("mean mean.dim", "result")
def _mean(x: Value, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
    return x.mean(_axes(x, dims), keepdim)


@operator("var_mean.correction", "result")
def _var_mean(x: Value, dims: Dims = None, correction: Number | None = None, keepdim: bool = False) -> list[Value]:
    axes = _axes(x, dims)
    mean = x.mean(axes, keep=True)
    centred = x - mean
    freedom = from_lengths(max(x.count(axes) - (1 if correction is None else correction), 0))
    variance = (centred * centred).sum(axes, keepdim) / freedom
    return [variance, mean.reshape(variance.shape)]


@operator("var.correction", "result")
def _var(x: Value, dims: Dims = None, correction: Number | None = None, keepdim: bool = False) -> Value:
    return _var_mean(x, dims, correction, keepdim)[0]


@operator("linalg_vector_norm", "result")
def _norm(x: Value, order: Number = 2, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
    axes, size = _axes(x, dims), apply("absolute", x)
    if order == 2:
        return apply("sqrt", (x * x).sum(axes, keepdim))
    if math.isinf(order):
        return size.reduce("max" if order > 0 else "min", axes, keepdim)
    if order in (0, 1):
        return (size if order else x.cast(BOOL).cast(x.dtype)).sum(axes, keepdim)
    return apply("power", apply("power", size, order).sum(axes, keepdim), 1 / order)


def _scan(reducer: str) -> Any:
    def scan(x: Value, dim: int, dtype: object = None) -> Value:
        return record("scan", [x], x.shape, x.dtype, reducer=reducer, axis=x.axis(dim)) if x.ndim else x

    return scan


operator("cumsum", "result")(_scan("sum"))
operator("cumprod", "result")(_scan("prod"))


@operator("_softmax", "result")
def _softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    weights = apply("exp", x - x.reduce("max", [dim], keep=True))
    return weights / weights.sum([dim], keep=True)


@operator("_safe_softmax", "result")
def _safe_softmax(x: Value, dim: int, dtype: object = None) -> Value:
    """A row that is masked whole has no weight."""
    return where(x.reduce("max", [dim], keep=True).equals(-float("inf")), 0, _softmax(x, dim, False))


@operator("native_layer_norm")
def _layer_norm(x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> list[Value]:
    variance, mean = _var_mean(x, range(x.ndim - len(shape), x.ndim), 0, keepdim=True)
    scale = rsqrt(variance + eps)
    result = (x - mean) * scale
    result = result if weight is None else result * weight
    return [result if bias is None else result + bias, mean, scale]


@operator("native_layer_norm_backward")
def _layer_norm_backward(
    grad: Value, x: Value, shape: Sequence[int], mean: Value, scale: Value, weight: Value | None, *_: object
) -> list[Value]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    normal = (x - mean) * scale
    weighted = grad if weight is None else grad * weight
    kept = weighted - weighted.mean(inner, keep=True) - normal * (weighted * normal).mean(inner, keep=True)
    return [kept * scale, (grad * normal).sum(outer), grad.sum(outer)]


@operator("native_group_norm")
def _group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: int, channels: int, places: int, groups: int, eps: float
) -> list[Value]:
    grouped = x.reshape((batch, groups, channels // groups, places))
    normal, mean, scale = _layer_norm(grouped, grouped.shape[2:], None, None, eps)
    result = normal.reshape(x.shape) if weight is None else normal.reshape(x.shape) * weight.along(1, x.ndim)
    result = result if bias is None else result + bias.along(1, x.ndim)
    return [result, mean.reshape((batch, groups)), scale.reshape((batch, groups))]


@operator("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, momentum: float, eps: float
) -> list[Value]:
    """With the running statistics. Its other two results are empty."""
    scale = rsqrt(variance + eps) if weight is None else rsqrt(variance + eps) * weight
    shift = -(mean * scale) if bias is None else bias - mean * scale
    nothing = mean.slice(0, range(0))
    return [x * scale.along(1, x.ndim) + shift.along(1, x.ndim), nothing, nothing]
