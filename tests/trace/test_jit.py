"""`tw.jit` as a decorator: containers, methods, nesting, routing and the cache."""

import collections
import dataclasses
import inspect
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import tilewise as tw
from tests.trace.agreement import assert_same, sample
from tilewise.trace import cache

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object
    label: str = "a"


@dataclasses.dataclass
class Model:
    weights: np.ndarray

    @tw.jit(strict=True)
    def step(self, x):
        self.weights = self.weights + x
        return self

    @tw.jit(strict=True)
    def apply(self, x):
        return self.weights * x

    @tw.jit
    @staticmethod
    def double(x):
        return x * 2


@tw.jit(memory="8MB")
def decorated(x: np.ndarray, scale: float = 2.0) -> np.ndarray:
    """Scale."""
    return x * scale


def is_traced(x):
    return type(x) is not np.ndarray and isinstance(x, np.ndarray) and tw.trace.current_tracer() is not None


def test_importing_the_package_loads_no_compiler():
    code = "import sys, tilewise; print({'llvmlite', 'opt_einsum'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_the_version_is_the_distributions():
    try:
        assert tw.__version__ == metadata.version("tilewise")
    except metadata.PackageNotFoundError:
        pytest.skip("tilewise is on the path without being installed")


def test_a_jitted_function_keeps_its_name_and_signature_and_pickles():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scale.")
    assert inspect.signature(decorated) == inspect.signature(decorated.__wrapped__)
    assert list(inspect.signature(Model(0).apply).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(Model(2).apply))(3) == 6
    with pytest.raises(tw.GraphBreakError):
        pickle.loads(pickle.dumps(tw.jit(np.sort, strict=True)))(np.ones(2))


def test_bad_options_are_refused_where_they_are_written():
    with pytest.raises(ValueError, match="memory='lots'"):
        tw.jit(memory="lots")
    with pytest.raises(TypeError, match="Options are keywords"):
        tw.jit("64MB")
    with pytest.raises(TypeError, match="only to `explain` and `compile`"):
        decorated(tw.spec(3))


def test_arrays_are_traced_inside_containers_and_come_back_in_them(reference):
    @tw.jit(strict=True)
    def shuffle(pair, *, table):
        assert is_traced(table["k"][0].value)
        return {"pair": Pair(pair.right + 1, None), "frozen": [Frozen(table["k"][0].value * pair.left, "b")]}

    x = np.arange(3.0)
    result = shuffle(Pair(2, x), table=collections.OrderedDict(k=[Frozen(x)]))
    assert_same(result["pair"], Pair(x + 1, None))
    assert_same(result["frozen"][0].value, x * 2)


def test_changes_to_containers_reach_the_caller(reference):
    @tw.jit(strict=True)
    def step(state, log):
        state["x"] = state["x"] + 1
        del state["old"]
        log.append(state["x"].sum())
        return state

    x = np.zeros(2)
    state, log = {"x": x, "old": 1, "same": (x,)}, []
    assert step(state, log) is state
    assert_same((state, log), ({"x": x + 1, "same": (x,)}, [np.float64(2)]))
    assert state["same"][0] is x


def test_methods_are_jitted(reference):
    model = Model(np.ones(2))
    assert model.step(np.ones(2)) is model
    assert_same(model.apply(model.double(np.ones(2))), np.full(2, 4.0))
    assert_same(model.apply.compile(tw.spec(2))(np.ones(2)), np.full(2, 2.0))


def test_a_nested_call_joins_the_outer_one(programs):
    outer = tw.jit(lambda x: decorated(x + 1).sum() + decorated(np.ones(3)), strict=True)
    assert_same(outer(np.ones(3)), np.full(3, 14.0))
    assert len(programs) == 1


def test_threads_may_share_a_function_and_the_arrays_of_one_call():
    def spread(x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda k: decorated(x, float(k)), range(4)))

    jitted = tw.jit(spread, strict=True)
    with ThreadPoolExecutor(4) as pool:
        for k, result in enumerate(pool.map(lambda k: jitted(np.full(5, k, float)), range(8))):
            assert_same(result, np.full(5, 6.0 * k))


def test_a_call_keeps_nothing_alive():
    x = np.ones(5)
    references = [weakref.ref(x), weakref.ref(tw.jit(lambda x: np.sort(x + 1) * 2, min_work=0)(x))]
    del x
    assert [reference() for reference in references] == [None, None]


def test_a_small_call_runs_its_body_once_compiles_nothing_and_has_numpys_bits(programs):
    traced = []

    def body(x):
        traced.append(is_traced(x))
        return np.exp(x) ** 3 @ x.T, np.einsum("ij,kj,kl", x, x, x), x.var(0), x.mean(), np.linalg.norm(x)

    x = np.random.default_rng(0).random((7, 9), "f4")
    expected, jitted = body(x), tw.jit(body)
    for _ in range(3):
        assert_same(jitted(x), expected, rtol=0, order=False)
    assert (traced[1:], programs) == ([True, False, False], [])


def test_small_arguments_with_much_work_are_compiled_every_time(programs):
    traced = []

    @tw.jit
    def pairs(x):
        traced.append(is_traced(x))
        return abs(x[:, None] - x).sum()

    for size in (10, 10, 2000, 2000):
        pairs(np.ones(size))
    assert (traced, len(programs)) == ([True, False, True, True], 1)


@pytest.mark.parametrize(
    ("body", "shapes", "memory", "compiles"),
    [
        (np.matmul, [(1000, 1000), (1000,)], "1GB", False),
        (lambda v, a: np.tanh(v.dot(a)), [(1000,), (1000, 1000)], "1GB", False),
        (lambda a, b: np.einsum("ij,kj", a, b, optimize=True), [(300, 300)] * 2, "8MB", False),
        (np.add, [(10**6,)] * 2, "1GB", False),
        (lambda a, b: np.einsum("ij,kj", a, b), [(300, 300)] * 2, "1GB", True),
        (np.matmul, [(600, 600)] * 2, "1GB", True),
        (np.matmul, [(30_000, 3, 3)] * 2, "1GB", True),
        (lambda a, v: (a @ a.T) @ v, [(700, 3), (700,)], "2MB", True),
        (lambda a, v: (a @ a.T) @ v, [(1000, 3), (1000,)], "1GB", True),
        (lambda a, b: a * b + a, [(10**6,)] * 2, "1GB", True),
        (lambda a: a.sum(1), [(300_000, 3)], "1GB", True),
        (np.exp, [(10**6,)], "1GB", True),
    ],
)
def test_what_numpy_does_as_fast_is_left_to_it(body, shapes, memory, compiles):
    arrays = [*map(np.ones, shapes)]
    with mock.patch.object(cache, "compiled", side_effect=InterruptedError) as compiled, suppress(InterruptedError):
        assert_same(tw.jit(body, memory=memory)(*arrays), body(*arrays), order=False)
    assert compiled.called == compiles


def test_a_loop_over_elements_is_not_compiled(programs):
    def recurrence(x):
        first, total = x[0] * 1, sum(a * a for a in x)
        for i in range(1, len(x)):
            x[i] += x[i - 1]
        x[0] = 7
        return first, total, type(x[5])

    x = np.ones(3000)
    assert tw.jit(recurrence)(x) == (1, 3000, np.float64)
    assert (x[-1], programs) == (3000, [])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_inputs_with_their_own_semantics_run_in_numpy():
    seen = []
    jitted = tw.jit(lambda a, x: seen.append((a, x)), min_work=0)
    x = np.ones(2)
    for a in (np.matrix(x), np.ma.array(x), x.astype(object), x.astype(str), x.astype("M8[s]"), scipy.sparse.eye(2)):
        jitted(a, x)
        assert seen.pop() == (a, x)
        assert "semantics of its own" in jitted.explain(a, x).breaks[0].reason
        with tw.options(strict=True), pytest.raises(tw.GraphBreakError):
            jitted(a, x)


def test_a_subclass_that_only_carries_attributes_is_traced(reference, tmp_path):
    class Tagged(np.ndarray):
        pass

    tagged = np.ones(3).view(Tagged)
    tagged.scale = 3
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=3)
    assert_same(tw.jit(lambda t, m: t * t.scale + m, strict=True)(tagged, mapped), np.full(3, 3.0))


def test_code_is_found_again_by_structure_layout_and_options(reference, programs):
    x = sample((4, 4))
    for argument in (x, x + 1, x.T, x.astype("f4"), x[:2], x):
        tw.jit(lambda x: x + x, strict=True)(argument)
    assert len(programs) == 4
    tw.jit(lambda y: y + y, strict=True)(x)
    tw.jit(lambda y: y + y, strict=True, threads=7)(x)
    assert len(programs) == 5


def test_a_scalar_that_changes_becomes_an_argument_and_the_others_stay_in_the_code(programs):
    step = tw.jit(lambda x, dt: x * dt + 0.5, strict=True)
    for dt in np.linspace(0, 1, 20).tolist():
        assert_same(step(np.ones(3), dt), np.full(3, dt + 0.5))
    assert [len(plan.graph.inputs) for plan in programs] == [1, 2]


def test_the_cache_forgets_what_was_used_longest_ago(reference, programs):
    negate = tw.jit(np.negative, strict=True)
    for size in range(2, cache.MAX_PROGRAMS + 3):
        negate(np.ones(1))
        negate(np.ones(size))
    count = len(programs)
    negate(np.ones(1))
    assert len(programs) == count
    negate(np.ones(2))
    assert len(programs) == count + 1


def test_a_small_call_is_traced_again_when_a_float_argument_makes_it_large(programs):
    @tw.jit
    def spectrum(x, step):
        return np.cos(x[:, None] * np.arange(0, 1, step)).sum(axis=1)

    for step in (0.1, 0.11, np.float32(0.1)):
        spectrum(np.ones(100), step)
    assert not programs
    spectrum(np.ones(100), 1e-4)
    assert len(programs) == 1
