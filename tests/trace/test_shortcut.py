"""The quick way to call an `Executable` gives what the function does, and leaves the rest to the general way."""

import copy
import dataclasses

import numpy as np
import pytest

import tilewise as tw
from support import integers
from tilewise.trace import trees

A, B, TABLE = integers(4, 4), integers(4, 4, seed=1), np.arange(4.0)


@dataclasses.dataclass
class Pair:
    left: np.ndarray
    right: np.ndarray


def step(u, v):
    u += 2 * v
    return v.sum()


def shift(u, v):
    u[1:] = v[:-1] * 2


USUAL = {
    "a map": (lambda a, b: a * b + TABLE, (A, B), {}),
    "scalars and views": (lambda a, k: ((a * k).sum(), (a + 1).T[::2], a[1], None, 3), (A, 0.5), {}),
    "keywords": (lambda a, *, b, axis: {"x": [(a @ b).max(axis)]}, (A,), {"b": B, "axis": 1}),
    "containers": (lambda p, d: p.left * d["w"][1] - p.right, (Pair(A, B), {"w": [B, A + 1]}), {}),
    "complex numbers": (lambda z: z * z.T, (A + 1j * B,), {}),
    "a write": (step, (A, B), {}),
    "a write to a part": (shift, (A, B), {}),
}


def assert_same(got, wanted):
    got, wanted = dict(trees.paths(got)), dict(trees.paths(wanted))
    assert got.keys() == wanted.keys()
    for path, value in wanted.items():
        assert type(got[path]) is type(value)
        np.testing.assert_array_equal(got[path], value, strict=True)


@pytest.mark.parametrize("case", USUAL)
def test_a_usual_call_takes_the_shortcut_and_has_the_functions_effects(case):
    function, *given = USUAL[case]
    (args, kwargs), theirs = copy.deepcopy(given), copy.deepcopy(given)
    executable = tw.jit(function).compile(*args, **kwargs)
    executable._leaves = None  # The general way starts there.
    for _ in range(2):
        assert_same((executable(*args, **kwargs), args), (function(*theirs[0], **theirs[1]), theirs[0]))


def test_other_spellings_and_layouts_are_left_to_the_general_way():
    executable = tw.jit(lambda a, b, k: a * b + k).compile(A, B, 0.0)
    assert_same(executable(A, k=0.0, b=B), A * B)
    assert_same(executable(A.T, B[::-1], 0.0), A.T * B[::-1])
    with pytest.raises(ValueError, match="`k`"):
        executable(A, B, -0.0)
    with pytest.raises(TypeError, match="int64"):
        executable(A.view("int64"), B, 0.0)
    with pytest.raises(TypeError, match="unexpected"):
        executable(A, B, 0.0, extra=1)


def test_a_written_argument_that_is_shared_or_read_only_is_left_to_the_general_way():
    executable, ours, theirs = tw.jit(shift).compile(A, B), A.copy(), A.copy()
    executable(ours, ours)
    shift(theirs, theirs)
    assert_same(ours, theirs)
    ours.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        executable(ours, B)
