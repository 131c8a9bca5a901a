"""Copies, conversions, and new arrays that are modelled on another."""

from typing import Any

import numpy as np

from tilewise.trace import layout
from tilewise.trace.functions import making, views, writes
from tilewise.trace.functions.operands import array, compiled, integers, order_letter, read_as, require_quiet_errors
from tilewise.trace.lazy import Lazy, LazyScalar
from tilewise.trace.registry import UnsupportedError, implements


@implements(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Lazy:
    return array(a)._call.copy(a, order_letter(order, "K"))


@implements("copy")
def copy_method(x: Lazy, /, order: Any = "C") -> Lazy:
    return x._call.copy(x, order_letter(order, "C"), scalar=type(x) is LazyScalar)


@implements("astype")
def astype(
    x: Lazy, /, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Lazy:
    if casting == "same_value":
        raise UnsupportedError("with casting='same_value'")
    wanted = compiled(np.empty(0, compiled(x.dtype)).astype(dtype, casting=casting).dtype)
    letter, scalar = order_letter(order, "K"), type(x) is LazyScalar
    if wanted == x.dtype:
        suits = letter == "K" or (x.flags.forc if letter == "A" else x.flags[letter])
        return x if suits and not copy else x._call.copy(x, letter, scalar)
    if x.dtype.kind in "fc":
        require_quiet_errors()
    axes = layout.copy_order(x.shape, x.strides, x.itemsize, letter)
    if x.dtype.kind == "c" and wanted.kind not in "bc":  # The trial conversion above gave NumPy's warning.
        x._call.has_warned = True
        x = x._call.copy(views.real(x))
    return x._call.new(read_as(x._call, x, wanted), x.shape, wanted, axes, scalar)


@implements(np.astype)
def astype_function(x: Lazy, dtype: Any, /, *, copy: bool = True, device: None = None) -> Lazy:
    return astype(x, dtype, copy=copy)


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Lazy:
    x, letter = array(a).to_device(device or "cpu"), order_letter(order, "K")
    element = compiled(x.dtype if dtype is None else np.dtype(dtype))
    extents = x.shape if shape is None else integers(shape)
    if min(extents, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    axes = layout.copy_order(x.shape, x.strides, x.itemsize, letter)
    if len(extents) != x.ndim:
        axes = layout.c_order(len(extents))[:: -1 if letter == "F" or (letter == "A" and x.flags.fnc) else 1]
    result: Lazy = making.filled(x._call, extents, 0, element, axes)
    writes.copyto(views.alias(result), fill_value, "unsafe")
    return result


@implements(np.zeros_like, np.empty_like)
def zeros_like(
    a: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Lazy:
    return full_like(a, 0, dtype, order, subok, shape, device=device)


@implements(np.ones_like)
def ones_like(
    a: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Lazy:
    return full_like(a, 1, dtype, order, subok, shape, device=device)


@implements(np.imag)
def imag(val: Lazy) -> Lazy:
    if val.dtype.kind == "c":
        return views.part(val, "imag")
    zeros = zeros_like(val)
    zeros._writeable = False
    return zeros[()] if type(val) is LazyScalar else zeros
