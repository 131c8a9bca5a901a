"""Scaled dot-product attention, as its formula. It is the scheduler that keeps the scores from being stored.

The axes are batch, group of heads, head within its group, query (`i`) or key (`j`), and feature. The heads of a group
share their keys and values.
"""

import math

from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import Value, apply, einsum, positions, where


def _grouped(x: Value, groups: int) -> Value:
    return x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _scale(query: Value, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(query: Value, key: Value, is_causal: bool, mask: Value | None, scale: float) -> Value:
    batch, groups, heads, *lengths = (*query.shape[:4], key.shape[2])
    scores = einsum("bghie,bgje->bghij", query, key) * scale
    if mask is not None:
        scores += _grouped(mask.broadcast((batch, groups * heads, *lengths)), groups)
    if is_causal:
        scores = where(positions(scores.shape, 4) <= positions(scores.shape, 3), scores, -math.inf)
    return scores


@operator("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value]:
    """The result, and the logarithm of each query's total weight. Both are zero for a query that sees no key."""
    scores = _scores(_grouped(query, key.shape[1]), key, is_causal, attn_mask, _scale(query, scale))
    top = scores.reduce("max", [4], keep=True)
    weights = apply("exp", scores - top)
    total = weights.sum([4], keep=True)
    result, logarithm = einsum("bghij,bgje->bghie", weights, value) / total, top + apply("log", total)
    if attn_mask is not None:
        result, logarithm = (where(top.equals(-math.inf), 0, each) for each in (result, logarithm))
    return result.reshape((*query.shape[:3], value.shape[3])), logarithm.reshape(query.shape[:3])


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    logarithm: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value, Value]:
    shape, scale = query.shape, _scale(query, scale)
    logarithm = logarithm.reshape((*logarithm.shape, 1))
    grad, query, result, logarithm = (_grouped(each, key.shape[1]) for each in (grad, query, result, logarithm))
    weights = apply("exp", _scores(query, key, is_causal, attn_mask, scale) - logarithm)
    of_scores = weights * (einsum("bghie,bgje->bghij", grad, value) - (grad * result).sum([4], keep=True)) * scale
    return (
        einsum("bghij,bgje->bghie", of_scores, key).reshape(shape),
        einsum("bghij,bghie->bgje", of_scores, query),
        einsum("bghij,bghie->bgje", weights, grad),
    )
