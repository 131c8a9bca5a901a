"""Tensors as the runtime sees them: NumPy arrays over the same memory. Nothing here copies."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewise.trace.spec import Array, DType, Spec

HALVES = (torch.bfloat16, torch.float16)
"""These are stored as uint16 and computed in float32."""

STORED: dict[torch.dtype, DType] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
} | dict.fromkeys(HALVES, np.dtype("uint16"))
COMPUTED: dict[torch.dtype, DType] = STORED | dict.fromkeys(HALVES, np.dtype("float32"))

_HUGE_PAGE_BYTES = 2**21


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why compiled code cannot read or write such a tensor."""
    if tensor.device.type != "cpu":
        return f"on the device {str(tensor.device)!r}"
    if tensor.layout != torch.strided:
        return f"for {tensor.layout}"
    return None if tensor.dtype in STORED and not tensor.is_neg() else f"for {tensor.dtype}"


def spec_of(tensor: torch.Tensor) -> Spec:
    dtype = STORED[tensor.dtype]
    return Spec(tuple(tensor.shape), dtype, tuple(stride * dtype.itemsize for stride in tensor.stride()))


class _Lent:
    """`Tensor.numpy` would refuse gradients and bfloat16, and would leave the tensor unable to be resized."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: torch.Tensor, spec: Spec) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": spec.shape,
            "strides": spec.strides,
            "typestr": spec.dtype.str,
            "version": 3,
        }


def as_array(tensor: torch.Tensor, spec: Spec) -> Array:
    """`spec` is `spec_of(tensor)`, which the caller has at hand."""
    return np.asarray(_Lent(tensor, spec)) if 0 not in spec.shape else np.empty(spec.shape, spec.dtype)


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A result. A large one asks for huge pages, as NumPy's do, since small ones would take longer than its work."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if sys.platform == "linux" and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES:
        gap = -tensor.data_ptr() % _HUGE_PAGE_BYTES
        with contextlib.suppress(AttributeError):
            start, length = ctypes.c_void_p(tensor.data_ptr() + gap), ctypes.c_size_t(tensor.nbytes - gap)
            _library.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


_library: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
