"""A repeated call of a pure function is not traced, and nobody can tell."""

import gc
import math
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import scipy.special
from numpy import tanh

import tilewise as tw
from benchmarks.programs import PROGRAMS
from support import normal
from tilewise.trace import Tracer, boundary, cache
from tilewise.trace.purity import bindings_of
from tilewise.trace.reach.stand_ins import register_numpy

WEIGHTS, NUMBERS, CONSTANTS = np.ones(5), [2.0], (2.0, (3, "ij"), np.float32(4), np.dtype("f4"))
python_ufunc = np.frompyfunc(print, 1, 1)


@pytest.fixture
def traced(monkeypatch):
    """Has an item for each call that was traced, even while coverage is measured."""
    calls, run = [], boundary.run
    monkeypatch.setattr(boundary, "run", lambda *given: calls.append(1) or run(*given))
    monkeypatch.setattr(sys, "gettrace", lambda: None)
    return calls


def settled(function, *arguments, traced, **keywords):
    """Jitted, and called until it is no longer traced."""
    jitted = tw.jit(function, strict=True)
    for _ in range(4):
        traced.clear()
        jitted(*arguments, **keywords)
    assert not traced
    return jitted


def defined(source, **names):
    namespace = {"np": np, "__name__": "formulas", **names}
    exec(source, namespace)
    return namespace


def helper(x, power=2, *, scale=0.5):
    return scale * x**power


def uses_helpers(x):
    if x.ndim != 1 and not isinstance(x, np.ndarray):
        raise ValueError(f"not {x.shape}")
    parts = [helper(x[n:][:3], n) for n in range(1, 3)]
    parts.append(tanh(x[:3]) * math.pi * CONSTANTS[0] + np.finfo(x.dtype).eps)
    return sum(np.linalg.norm(part) for part in parts) + np.add.reduce(scipy.special.erf(x), axis=0)


def prints(x):
    print()


def counts(x):
    counts.calls = 1


def assigns(x):
    global assigned  # noqa: PLW0603
    assigned = x


def imports(x):
    import time

    return time


def catches(x):
    try:
        return x + 1
    except ValueError:
        return x


def counter():
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return x * count

    return step


def marked(x):
    return x * marked.size


marked.size = 1


@pytest.mark.parametrize("function", [uses_helpers, *(each.fn for each in PROGRAMS.values())])
def test_formulas_are_pure(function):
    register_numpy()
    assert bindings_of(function) is not None


@pytest.mark.parametrize(
    "function",
    [
        *(prints, counts, assigns, imports, catches, counter(), marked, print, "".join),
        lambda x: x + np.random.random(),  # noqa: NPY002
        lambda x: x + np.random.default_rng().random(),
        lambda x: x * WEIGHTS,
        lambda x: x * NUMBERS[0],
        lambda x, seen=[]: seen.append(x),
        lambda x, *, seen=NUMBERS: seen[0],
        lambda x: x.tofile("x"),
        lambda x: x.base,
        lambda x: x.__class__,
        lambda x: np.save("x", x),
        lambda x: np.seterr(all="raise"),
        lambda x: (x if x.ndim else np).random,
        lambda x: (np if x.ndim else x).random,
        lambda x: helper.__globals__,
        lambda x: x + id(x),
        lambda x: [prints(row) for row in x],
        lambda x: lambda: prints(x),
        lambda x: python_ufunc(1),
        lambda x: undefined,  # noqa: F821
        (lambda held: lambda x: x * held)(WEIGHTS),
    ],
)
def test_whatever_has_state_or_effects_is_not(function):
    register_numpy()
    assert bindings_of(function) is None


def test_a_repeat_sees_new_contents_and_gives_fresh_results(traced):
    def f(x, y, scale=1.0):
        return np.exp(x[:, None] - y).sum(axis=1) * scale, x[::2], x.sum(), x

    x, y = normal(40), normal(30)
    jitted = settled(f, x, y, scale=2.0, traced=traced)
    first = jitted(x, y, scale=2.0)
    x = x + 1
    second = jitted(x, y, scale=2.0)
    assert not traced
    for got, wanted in zip(second, f(x, y, 2.0), strict=True):
        assert type(got) is type(wanted)
        np.testing.assert_allclose(got, wanted)
    assert not np.shares_memory(first[0], second[0])
    assert np.shares_memory(second[1], x)
    assert second[3] is x


@pytest.mark.parametrize(
    "change",
    [
        "SCALE = 3.0",
        "settings.SHIFT = 5",
        "helper.__defaults__ = (7,)",
        "helper.__kwdefaults__['sign'] = 3",
        "helper.__code__ = (lambda x, n=0, *, sign=0: x * x).__code__",
        "helper = np.cos",
        "abs = np.negative",
        "inner.__closure__[0].cell_contents = 9",
        "SCALE = np.arange(6.0)",
    ],
)
def test_a_change_to_anything_that_the_body_reads_is_seen(change, traced):
    source = """
SCALE, inner = 2.0, (lambda k: lambda x: x - k)(1)
def helper(x, n=1, *, sign=1):
    return sign * x + n
def f(x):
    return abs(inner(helper(x))) * SCALE + settings.SHIFT
"""
    settings, x = types.ModuleType("settings"), normal(6)
    settings.SHIFT = 1
    names = defined(source, settings=settings)
    jitted, before = settled(names["f"], x, traced=traced), names["f"](x)
    exec(change, names)
    for _ in range(10):
        np.testing.assert_allclose(jitted(x), names["f"](x))
    assert not np.allclose(before, names["f"](x))


def test_other_arguments_are_traced(traced):
    def f(x, y, c):
        return (x if x is y else x - y) * c, x[1:]

    x, y, frozen = normal(6), normal(6) + 1, normal(6)
    frozen.flags.writeable = False
    jitted = settled(f, x, y, 0.0, traced=traced)
    others = [(x, x, 0.0), (x, y, -0.0), (x, y, 0), (x[::-1], y, 0.0), (x.astype("f4"), y, 0.0), (frozen, y, 0.0)]
    for arguments in others * 4 + [(x, y, 0.0)]:
        (got, view), (wanted, wanted_view) = jitted(*arguments), f(*arguments)
        assert got.tobytes() == wanted.tobytes()
        assert view.flags.writeable == wanted_view.flags.writeable


def test_writes_happen_in_every_call_also_where_arguments_overlap(traced):
    def f(x, y):
        x += 2 * y

    got, wanted = normal(12), normal(12)
    jitted = settled(f, normal(6), normal(6), traced=traced)
    for start in 6, 6, 3, 6:
        jitted(got[start : start + 6], got[:6])
        f(wanted[start : start + 6], wanted[:6])
    np.testing.assert_array_equal(got, wanted)


def test_an_index_out_of_range_raises_in_any_call():
    x, jitted = normal(6), tw.jit(lambda x, at: x[at] * 2, strict=True)
    for at in [[0, 1, 2]] * 4 + [[5, 0, -1]]:
        np.testing.assert_array_equal(jitted(x, np.array(at)), x[at] * 2)
    with pytest.raises(IndexError):
        jitted(x, np.array([0, 6, 1]))


def test_a_branch_on_a_value_and_a_constant_result_are_made_anew():
    branching = tw.jit(lambda x: x + 1 if x.sum() > 0 else x - 1, min_work=0)
    constant = tw.jit(lambda x: (x * 2, np.array([1.0, 2.0])), strict=True)
    for sign in 1, 1, 1, 1, -1:
        assert branching(np.full(4, sign))[0] == 2 * sign
        _, made = constant(normal(4))
        assert made[0] == 1
        made[0] = 7


def test_the_state_around_a_call_counts(traced, monkeypatch):
    x = np.zeros(6)
    jitted = settled(lambda x: 1 / x, x, traced=traced)
    with np.errstate(divide="raise"), pytest.raises(tw.GraphBreakError):
        jitted(x)
    with Tracer():
        jitted(x)
    with tw.options(fastmath=True):
        jitted(x)
    with monkeypatch.context() as debugger:
        debugger.setattr(sys, "gettrace", lambda: print)
        jitted(x)
    jitted(x)
    assert len(traced) == 4
    cache.clear()
    jitted(x)
    assert len(traced) == 5


@pytest.mark.parametrize("function", [lambda x: (x * 1j).astype(float), lambda x: np.var(x, ddof=6)])
def test_a_warning_comes_once_in_every_call(function):
    jitted = tw.jit(function, strict=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(5):
            jitted(normal(6))
    assert len(caught) == 5


def test_no_argument_is_kept(traced):
    x = normal(6)
    jitted, alive = settled(lambda x: x * np.array([1, 2, 3, 4, 5, 7]), x, traced=traced), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    assert jitted(np.ones(6)).sum() == 22
