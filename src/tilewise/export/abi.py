"""The C ABI of an exported library. Users keep their libraries, so nothing here may change: it can only be added to.

    int32_t tilewise_<identifier>_call(const tw_tensor *const *tensors, int32_t count, tw_context *context);
    int32_t tilewise_<identifier>_cancellable(tensors, count, context, int64_t *control);
    const char tilewise_<identifier>_build[];

`control` is the manifest's `control_bytes` of zeros. Another thread stops the call by storing 1 in its first word.
"""

import ctypes
import enum
from typing import Any, NamedTuple

import numpy as np

CPU_DEVICE = 1
MESSAGE_BYTES = 504

_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_WIDEST_BYTES = {"i": 8, "u": 8, "f": 8, "c": 16, "b": 1}


class Status(enum.IntEnum):
    OK = 0
    COUNT = 1
    NULL = 2
    DEVICE = 3
    DTYPE = 4
    SHAPE = 5
    STRIDES = 6
    OVERLAP = 7
    CPU = 8
    MEMORY = 9
    INDEX = 10
    VALUE = 11
    CANCELLED = 12


EXCEPTIONS: dict[Status, type[Exception]] = dict.fromkeys(Status, ValueError) | {
    Status.COUNT: TypeError,
    Status.DTYPE: TypeError,
    Status.CPU: RuntimeError,
    Status.MEMORY: MemoryError,
    Status.INDEX: IndexError,
    Status.CANCELLED: RuntimeError,
}
"""What each status is in Python, and in tvm-ffi."""


class Device(ctypes.Structure):
    """DLPack's DLDevice."""

    _fields_ = (("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class Dtype(ctypes.Structure):
    """DLPack's DLDataType."""

    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class Tensor(ctypes.Structure):
    """DLPack's DLTensor. Strides count elements, and null strides mean row-major order without gaps."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", Device),
        ("ndim", ctypes.c_int32),
        ("dtype", Dtype),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Context(ctypes.Structure):
    """A call reads `threads`, the most that it may use or 0 for no limit, and writes `status` and `message`."""

    _fields_ = (("threads", ctypes.c_int32), ("status", ctypes.c_int32), ("message", ctypes.c_char * MESSAGE_BYTES))


class Complex64(ctypes.Structure):
    """An element of NumPy's complex64."""

    _fields_ = (("re", ctypes.c_float), ("im", ctypes.c_float))


class Complex128(ctypes.Structure):
    """An element of NumPy's complex128."""

    _fields_ = (("re", ctypes.c_double), ("im", ctypes.c_double))


STRUCTS = (Device, Dtype, Tensor, Context, Complex64, Complex128)


class Form(NamedTuple):
    """An array as DLPack describes it."""

    code: int
    bits: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def symbol(identifier: str, role: str) -> str:
    return f"tilewise_{identifier}_{role}"


def is_number(dtype: np.dtype[Any]) -> bool:
    """Whether DLPack has a name for it."""
    return dtype.isnative and dtype.itemsize <= _WIDEST_BYTES.get(dtype.kind, -1)


def form(dtype: np.dtype[Any], shape: tuple[int, ...], strides_bytes: tuple[int, ...]) -> Form:
    """DLPack has no records, so they travel as their bytes, along one more axis.

    >>> form(np.dtype("f8,i4"), (10,), (12,))
    Form(code=1, bits=8, shape=(10, 12), strides=(12, 1))
    """
    if dtype.names is not None:
        return Form(_DLPACK_CODES["u"], 8, (*shape, dtype.itemsize), (*strides_bytes, 1))
    strides = tuple(stride // dtype.itemsize for stride in strides_bytes)
    return Form(_DLPACK_CODES[dtype.kind], 8 * dtype.itemsize, shape, strides)


def span(shape: tuple[int, ...], strides_bytes: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The bytes that an array reaches, counted from its first element, without the end."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides_bytes, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize
