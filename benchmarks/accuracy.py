"""Say in one number how far a system's results are from NumPy's.

For floats it is the largest difference over the largest magnitude, since an element that is a sum near zero has no
relative accuracy under any order of summation. For integers it is the share of elements that differ.
"""

import numpy as np


class MismatchError(Exception):
    """The results differ in a way that no rounding explains."""


def error_against(results: list[np.ndarray], references: list[np.ndarray]) -> float:
    """The error of the worst result."""
    if _describe(results) != _describe(references):
        raise MismatchError(f"returned {_describe(results)}, and NumPy {_describe(references)}")
    return max(map(_error, results, references))


def checked_error(results: list[np.ndarray], references: list[np.ndarray]) -> float:
    """The same for floats, of which two thirds of the digits must agree."""
    error = error_against(results, references)
    if error > max(np.finfo(reference.dtype).eps for reference in references) ** (2 / 3):
        raise MismatchError(f"differs from NumPy by {error:.1e} of the largest magnitude")
    return error


def _describe(arrays: list[np.ndarray]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)


def _error(result: np.ndarray, reference: np.ndarray) -> float:
    if reference.dtype.kind not in "fc":
        return np.count_nonzero(result != reference) / max(1, reference.size)
    finite = np.isfinite(reference)
    if not np.isfinite(result[finite]).all() or not np.array_equal(result[~finite], reference[~finite], equal_nan=True):
        raise MismatchError("its NaNs and infinities are not NumPy's")
    difference = float(np.abs(result[finite] - reference[finite]).max(initial=0))
    return difference / (float(np.abs(reference[finite]).max(initial=0)) or 1.0)
