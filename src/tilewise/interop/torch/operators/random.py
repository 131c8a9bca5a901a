"""Random masks that are a function of a seed and a position, so that one is the same wherever it is computed.

PyTorch's generator draws the seed, so `torch.manual_seed` makes a run repeat. The masks are not those of eager PyTorch.
"""

import math
from collections.abc import Sequence

import torch

from tilewise.interop.torch.operators.registry import operator
from tilewise.interop.torch.values import BOOL, UINT32, Value, full, iota

_NAME = "tilewise::bernoulli"
torch.library.define(_NAME, "(Tensor seed, SymInt[] shape, float p) -> Tensor")
torch.library.register_fake(_NAME, lambda seed, shape, p: seed.new_empty(shape, dtype=torch.bool))


def mask(shape: Sequence[int], p: float) -> torch.Tensor:
    """While a graph is being made: each element is true with the probability `p`."""
    seed = torch.randint(2**32, (2,), device="cpu")
    return torch.ops.tilewise.bernoulli(seed, shape, p)  # type: ignore[no-any-return]


def is_seed(node: torch.fx.Node) -> bool:
    return bool(node.users) and all(str(user.target) == "tilewise.bernoulli.default" for user in node.users)


def _mixed(x: Value) -> Value:
    """MurmurHash3's finaliser: a bijection in which each bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@operator(_NAME)
def _bernoulli(seed: Value, shape: Sequence[int], p: float) -> Value:
    """Each row has two keys, so that no row is a shifted copy of another."""
    if not 0 < p < 1:
        return full(shape, p > 0, BOOL)
    *outer, length = shape or (1,)
    row = iota(math.prod(outer)).reshape((*outer, 1))
    first, second = (seed.slice(0, range(part, part + 1)).cast(UINT32) for part in range(2))
    low = _mixed(_mixed(row.cast(UINT32) ^ first) + second)
    high = _mixed(_mixed((row >> 32).cast(UINT32) ^ second) + (low ^ first))
    bits = _mixed(_mixed(iota(length).cast(UINT32) + low) ^ high)
    return (bits < int(p * 2**32)).reshape(shape)
