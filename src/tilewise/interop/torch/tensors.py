"""Tensors as the runtime sees them: NumPy arrays over the same memory. Nothing here copies."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewise.target import HUGE_PAGE_BYTES
from tilewise.trace.spec import Array, DType, Spec

HALVES = (torch.bfloat16, torch.float16)
"""These are stored as uint16 and computed in float32."""

STORED: dict[torch.dtype, DType] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
} | dict.fromkeys(HALVES, np.dtype("uint16"))
COMPUTED: dict[torch.dtype, DType] = STORED | dict.fromkeys(HALVES, np.dtype("float32"))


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

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, address: int, spec: Spec, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": spec.shape,
            "strides": spec.strides,
            "typestr": spec.dtype.str,
            "version": 3,
        }


def as_array(tensor: torch.Tensor, spec: Spec) -> Array:
    """`spec` is `spec_of(tensor)`, which the caller has at hand."""
    return _array_at(tensor.data_ptr(), spec, tensor)


def _array_at(address: int, spec: Spec, owner: object) -> Array:
    return np.asarray(_Lent(address, spec, owner)) if 0 not in spec.shape else np.empty(spec.shape, spec.dtype)


class Lender:
    """`as_array` for one call after another. A tensor that has not moved, such as a weight, gets its last array."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._specs = specs
        self._tensors: list[torch.Tensor] = []
        self._addresses = [-1] * len(specs)
        self._arrays: list[Any] = [None] * len(specs)

    def lend(self, tensors: Sequence[torch.Tensor]) -> list[Array]:
        """Arrays that keep the tensors alive until `take_back`, and must not be used after it."""
        self._tensors += tensors
        for at, tensor in enumerate(tensors):
            if (address := tensor.data_ptr()) != self._addresses[at]:
                self._addresses[at], self._arrays[at] = address, _array_at(address, self._specs[at], self._tensors)
        return self._arrays

    def take_back(self) -> None:
        self._tensors.clear()


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A result. A large one asks for huge pages, as NumPy's do, since small ones would take longer than its work."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if sys.platform == "linux" and tensor.nbytes >= 2 * HUGE_PAGE_BYTES:
        gap = -tensor.data_ptr() % HUGE_PAGE_BYTES
        with contextlib.suppress(AttributeError):
            start, length = ctypes.c_void_p(tensor.data_ptr() + gap), ctypes.c_size_t(tensor.nbytes - gap)
            _library.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


_library: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
