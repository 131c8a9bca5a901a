"""Attention by PyTorch's fused kernel, whose default scale is the programs' own."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def attention(q, k, v):
    # The fused kernel takes only four axes.
    return scaled_dot_product_attention(*(torch.from_numpy(x)[None] for x in (q, k, v)))[0].numpy()


def causal_attention(q, k, v):
    heads_first = (torch.from_numpy(x).flatten(2, -2).transpose(1, 2) for x in (q, k, v))
    result = scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return result.transpose(1, 2).reshape(q.shape).numpy()
