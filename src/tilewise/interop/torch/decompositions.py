"""The operators that PyTorch is asked to write in terms of others, before the graph is handed over.

That serves the long tail. It also gives the parts of a few operators nodes of their own, so that the backward pass
can be handed a part, such as a row's maximum or a seed, without the whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tilewise.interop.torch.operators import OPERATORS, random

aten = torch.ops.aten

_BEYOND_THE_CORE = """
    _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional batch_norm_backward elu leaky_relu native_batch_norm
    upsample_bilinear2d upsample_nearest2d
"""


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


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    extra = [getattr(aten, name) for name in _BEYOND_THE_CORE.split() if hasattr(aten, name)]
    known = {**core_aten_decompositions(), **get_decompositions(extra)}
    own: dict[Any, Any] = {aten.native_dropout.default: _dropout, aten.bernoulli.p: _bernoulli}
    own[aten.diagonal_scatter.default] = _diagonal_scatter
    return {target: function for target, function in known.items() if str(target) not in OPERATORS} | own
