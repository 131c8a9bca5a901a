"""Compare a jitted function with the same function under NumPy."""

import warnings

import numpy as np
import pytest

import tilewise as tw

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]


def sample(shape, dtype="float64", seed=0):
    """Small whole numbers, so that sums are exact in any order."""
    kind = np.dtype(dtype).kind
    low, high = {"b": (0, 2), "u": (0, 6)}.get(kind, (-4, 6))
    rng = np.random.default_rng(seed)
    whole = rng.integers(low, high, shape)
    return np.asarray(whole + 1j * rng.integers(low, high, shape) if kind == "c" else whole).astype(dtype)


def layouts(x):
    """The same values under several kinds of strides."""
    spaced = np.zeros([2 * extent for extent in x.shape], x.dtype)[(slice(None, None, 2),) * x.ndim]
    spaced[...] = x
    rolled = np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0)
    return [x.copy(), np.asfortranarray(x), spaced, np.flip(np.flip(x).copy()), rolled]


def assert_same(actual, expected, order=True, rtol=None):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, order=order, rtol=rtol)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert actual == expected
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "fc":
            tolerance = 16 * np.finfo(expected.dtype).eps if rtol is None else rtol
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)
        if order and expected.size > 1:
            assert _memory_order(actual) == _memory_order(expected)
            assert actual.flags.writeable == expected.flags.writeable


def _memory_order(x):
    return sorted((axis for axis in range(x.ndim) if x.shape[axis] > 1), key=lambda axis: -abs(x.strides[axis]))


def _twin(x):
    """A copy with the same strides."""
    if type(x) is not np.ndarray:
        return x
    if x.base is None or not x.size:
        return x.copy(order="K")
    offset = x.ctypes.data - x.base.ctypes.data
    return np.ndarray(x.shape, x.dtype, x.base.ravel("K").copy(), offset, x.strides)


def agree(function, *arguments, order=True, rtol=None, **options):
    """Check results, errors and writes to arguments. Nothing may break, unless options are given."""
    theirs, ours = [_twin(x) for x in arguments], [_twin(x) for x in arguments]
    jitted = tw.jit(function, **(options or {"strict": True}))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            expected = function(*theirs)
        except Exception as error:
            with pytest.raises(type(error)):
                jitted(*ours)
        else:
            assert_same(jitted(*ours), expected, order, rtol)
    assert_same(ours, theirs, order=False, rtol=rtol)


def program(source):
    """A function of `x`, `y` and `z` from statements joined by semicolons. The last is its result."""
    *statements, result = source.split("; ")
    scope = {"np": np}
    exec("def f(x, y=None, z=None):\n    " + "\n    ".join([*statements, f"return {result}"]), scope)
    return scope["f"]


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]
