"""The operators that PyTorch is asked to write in terms of others, before the graph is handed over.

That serves the long tail. It also gives the parts of a few operators nodes of their own, so that the backward pass
can be handed a part, such as a row's maximum or a seed, without the whole.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from tilewise.interop.torch.operators import OPERATORS, random

aten = torch.ops.aten

_BEYOND_THE_CORE = """
    _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional batch_norm_backward elu leaky_relu native_batch_norm
    upsample_bilinear2d upsample_nearest2d
"""
_PADDING_MASK = 1
"""The `mask_type` of a mask over the batch and the keys. The others broadcast as they are."""


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if x.device.type != "cpu" or train is False:
        return NotImplemented
    kept = random.mask(x.shape, 1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _bernoulli(x: torch.Tensor, p: float, *, generator: object = None) -> Any:
    if x.device.type != "cpu" or generator is not None:
        return NotImplemented
    return random.mask(x.shape, p).to(x.dtype)


def _diagonal_scatter(x: torch.Tensor, source: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """Above the main diagonal an element's row is its place in `source`, and below it its column is."""
    matrices, own = x.movedim((dim1, dim2), (-2, -1)), -2 if offset >= 0 else -1
    rows, columns = (torch.arange(extent, device=x.device) for extent in matrices.shape[-2:])
    padded = torch.nn.functional.pad(source, (0, matrices.shape[own] - source.shape[-1]))
    chosen = torch.where(columns - rows[:, None] == offset, padded.unsqueeze(-3 - own), matrices)
    return chosen.movedim((-2, -1), (dim1, dim2)).contiguous()


def _multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    features: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """What `nn.MultiheadAttention` calls in inference. Any nonzero element of a mask hides its key."""
    if query.device.type != "cpu" or query.is_nested:
        return NotImplemented
    queries, keys, values = (
        torch.unflatten(functional.linear(x, weight, bias), -1, (heads, features // heads)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = (queries / math.sqrt(features // heads)) @ keys.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ values).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_zeros(0)
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    x: torch.Tensor,
    features: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: torch.Tensor,
    first_shift: torch.Tensor,
    second_scale: torch.Tensor,
    second_shift: torch.Tensor,
    up_weight: torch.Tensor,
    up_bias: torch.Tensor,
    down_weight: torch.Tensor,
    down_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    if x.device.type != "cpu" or x.is_nested:
        return NotImplemented

    def attend(x: torch.Tensor) -> Any:
        projections = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, features, heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: torch.Tensor) -> Any:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        norm = functools.partial(functional.layer_norm, normalized_shape=[features], weight=scale, bias=shift, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    extra = [getattr(aten, name) for name in _BEYOND_THE_CORE.split() if hasattr(aten, name)]
    known = {**core_aten_decompositions(), **get_decompositions(extra)}
    own: dict[Any, Any] = {aten.native_dropout.default: _dropout, aten.bernoulli.p: _bernoulli}
    own[aten.diagonal_scatter.default] = _diagonal_scatter
    own[aten._native_multi_head_attention.default] = _multi_head_attention
    own[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return {target: function for target, function in known.items() if str(target) not in OPERATORS} | own
