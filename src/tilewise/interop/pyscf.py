"""Formulas for the contractions that PySCF runs in C."""

from typing import Any

import numpy as np
from pyscf import lib

from tilewise.trace.reach.formulas import formula


def _scaled(product: Any, alpha: Any, beta: Any, out: Any) -> Any:
    """`alpha * product + beta * out`, in `out` if there is one. As in BLAS, `out` is not read when `beta` is zero."""
    if not _is_number(alpha, 1):
        product = product * alpha
    if out is None:
        return product
    if _is_number(beta, 0):
        out[...] = product
        return out
    if not _is_number(beta, 1):
        out *= beta
    out += product
    return out


def _is_number(value: Any, number: int) -> bool:
    return type(value) in (int, float, complex) and value == number


def _are_arrays(*values: Any) -> bool:
    """PySCF also takes HDF5 datasets, which it reads itself."""
    return all(isinstance(value, np.ndarray) for value in values)


@formula(lib.einsum)
def einsum(scripts: str, *tensors: Any, alpha: Any = 1, beta: Any = 0, out: Any = None, **others: Any) -> Any:
    # PySCF ignores the scaling of three operands or more, which nobody can mean.
    scales_many = len(tensors) > 2 and not (_is_number(alpha, 1) and out is None)
    if others.keys() - {"optimize"} or scales_many or not _are_arrays(*tensors):
        return NotImplemented
    return _scaled(np.einsum(scripts.replace(" ", ""), *tensors, optimize=len(tensors) > 1), alpha, beta, out)


@formula(lib.dot)
def dot(a: Any, b: Any, alpha: Any = 1, c: Any = None, beta: Any = 0) -> Any:
    if not _are_arrays(a, b) or a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        return NotImplemented
    # With any other `c`, PySCF takes it for a bare buffer, or writes to a part of it.
    layout = (a.shape[0], b.shape[1]), np.result_type(a, b), True
    if c is not None and (c.shape, c.dtype, c.flags.c_contiguous) != layout:
        return NotImplemented
    return _scaled(np.dot(a, b), alpha, beta, c)


@formula(lib.ddot)
def ddot(a: Any, b: Any, alpha: Any = 1, c: Any = None, beta: Any = 0) -> Any:
    return dot(a, b, alpha, c, beta) if _are_arrays(a, b) and a.dtype == b.dtype == np.float64 else NotImplemented


@formula(lib.zdot)
def zdot(a: Any, b: Any, alpha: Any = 1, c: Any = None, beta: Any = 0) -> Any:
    return dot(a, b, alpha, c, beta) if _are_arrays(a, b) and a.dtype == b.dtype == np.complex128 else NotImplemented
