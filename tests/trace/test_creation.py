"""In a call's packages NumPy's functions are lazy without a lazy argument, and nowhere else."""

import functools
import hashlib
import importlib
import pickle
import sys
import textwrap
import threading
import tracemalloc
import types

import numpy as np
import pytest
import scipy.cluster.hierarchy
import scipy.fft
import scipy.interpolate
import scipy.spatial
from numpy import arange, zeros
from numpy import subtract as minus

import tilewise as tw
from tests.trace.agreement import agree, assert_same, lines, program, sample

HUGE = 10**6
"""A square of this side is 8 TB."""


def is_lazy(x):
    return isinstance(x, np.ndarray) and not issubclass(type(x), np.ndarray)


def is_unpatched():
    namespaces = type(np), type(np.linalg), type(globals()["zeros"]), type(globals()["minus"])
    return namespaces == (types.ModuleType, types.ModuleType, types.BuiltinFunctionType, np.ufunc)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Write a package's modules, and give its name."""
    name = f"package_{tmp_path.name}"
    monkeypatch.syspath_prepend(tmp_path)

    def write(**sources):
        (tmp_path / name).mkdir()
        for module, source in ({"__init__": ""} | sources).items():
            (tmp_path / name / f"{module}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return name

    yield write
    for module in [module for module in sys.modules if module.startswith(name)]:
        del sys.modules[module]


CREATIONS = """
    np.zeros((n, 3))
    np.ones((2, n), np.int8, "F")
    np.zeros(shape=[n], dtype=complex, device="cpu")
    np.full((n, 2), 2.5, np.int32)
    np.full((n, 3), [1, 2, 3])
    np.full((n, 3), x)
    np.full(n, x.sum())
    np.arange(n)
    np.arange(n, 0, -1, dtype=np.uint8)
    np.arange(0.1, 0.1 * n, 0.1)
    np.arange(-3, n, dtype=np.float32)
    np.arange(0.7, 0.3 * n, 0.3, dtype=np.float32)
    np.arange(stop=n, step=np.int8(1))
    np.linspace(0.1, 7, n)
    np.linspace(np.float32(1), -2, n, endpoint=False, retstep=True)
    np.linspace(0, 1e-320, n)
    np.linspace(-50, 50, n, dtype=int)
    np.linspace(x.min(), x.max(), n)
    np.eye(n, 3, -1, order="F")
    np.identity(int(n**0.5), bool)
    np.tri(3, n, 1, np.int16)
    np.indices((n, 2), sparse=True)
    np.indices((n, 2), np.float32)
    np.fromfunction(lambda i, j: i * 2 - j, (n, 2), dtype=int)
"""


@pytest.mark.parametrize("source", lines(CREATIONS))
@pytest.mark.parametrize("n", [9, 70_001])
def test_a_created_array_has_numpys_bits_dtype_and_order(source, n, reference):
    agree(program(f"n = y; {source}"), sample(3), n, rtol=0)


@pytest.mark.parametrize(
    "source",
    lines("""
    np.zeros((-1, 100_000))
    np.zeros(1e6)
    np.zeros(100_000, order="K")
    np.zeros(100_000, device="gpu")
    np.zeros((2**40, 2**40))
    np.ones(100_000, "no such type")
    np.full(100_000, 300, np.uint8)
    np.full(100_000, [1, 2])
    np.arange(0, 100_000, 0)
    np.arange()
    np.linspace(0, 1, 1e5)
    np.eye(-1000)
    np.asarray(x, np.float32, copy=False)
    np.asarray(x, order="Z")
    np.array(x, colour=1)
    """),
)
def test_a_wrong_creation_raises_numpys_error(source):
    agree(program(source), sample(3))


@pytest.mark.parametrize(
    "source",
    lines("""
    np.asarray(x) is x, np.asanyarray(x, float) is x, np.array(x) is x, np.array(x, copy=None) is x
    a = x * 2; b = np.asarray(a); c = np.array(a); b += 1; a, b, c
    np.asarray(x.T, order="C"), np.ascontiguousarray(x.T), np.asfortranarray(x, np.float32), np.array(x.T)
    np.array(x, ndmin=4), np.asarray(x.sum()), np.ascontiguousarray(x.sum()), np.array(x[0], complex)
    np.array([x, x * 2]), np.array([[x.sum(), 1], [2.5, x.max()]], np.float32), np.asarray((x[0], [1, 2, 3]))
    np.asarray(np.arange(3), float) + x, np.array(np.ones(3), ndmin=2) * x, np.array(2) * x
    np.float32(x), np.int8(x.sum()), np.float64(x) is x, np.float32(2) * x, np.float32.__name__, [np.int8][0] is np.int8
    total = np.array([0.0, 1.0, 2.0]); total += x.sum(axis=0); total
    total = np.copy(np.ones((2, 3, 4)).transpose(1, 0, 2)) * 2; total += x.sum(); total
    """),
)
def test_a_conversion_stays_lazy_and_shares_what_numpys_does(source, reference):
    agree(program(source), sample((2, 3)))


@pytest.mark.parametrize(
    "source",
    [
        "np.array(['a', 'b']), np.zeros(100_000, object)[:2].tolist(), np.zeros(2, 'M8[s]'), np.empty((0, 3))",
        "np.sum(np.ma.masked_array([1.0, 50.0] * 50, [0, 1] * 50)), type(np.asanyarray(np.ma.ones(99))).__name__",
        "np.sqrt(2.0), np.prod((3, 4)), np.result_type(np.ones(2, 'f4'), 1.0) == 'f4'",
    ],
)
def test_what_is_not_an_array_of_numbers_is_numpys_own(source):
    agree(program(source), sample(3))


def test_a_large_array_of_zeros_that_is_added_to_is_never_allocated():
    @tw.jit(memory="1MB", strict=True)
    def accumulate(x):
        total = np.zeros((len(x), len(x)))
        total += x[:, None] * x
        return total.sum()

    x = sample(3000)
    accumulate(x)
    tracemalloc.start()
    try:
        assert accumulate(x) == x.sum() ** 2
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_functions_are_found_however_they_were_imported():
    from numpy import ones as enclosed

    @tw.jit(strict=True)
    def found():
        import numpy.linalg
        from numpy import full

        square = (HUGE, HUGE)
        made = zeros(square), enclosed(square), full(square, 1), numpy.empty(square), np.eye(HUGE)
        outer = minus.outer(plain, plain), np.add.outer(plain, plain), numpy.linalg.norm(column, axis=1)
        return [is_lazy(each) for each in (*made, *outer, arange(1000)[:, None] - plain)]

    plain, column = np.ones(HUGE), np.ones((HUGE, 1))
    assert all(found())
    assert is_unpatched()
    assert enclosed is np.ones


def test_arrays_that_an_object_holds_are_traced_from_their_first_use():
    class Points:
        def __init__(self):
            self.x, self.y = sample((2000, 3)), sample((1500, 3), seed=1)

        def spread(self):
            return np.einsum("ik,jk->ij", self.x, self.y).max() + np.abs(np.asarray(self.x)[:, None] - self.y).sum()

    points = Points()
    jitted = tw.jit(points.spread, memory="1MB", strict=True)
    assert jitted() == points.spread()
    assert jitted.explain().numpy_bytes > 50 * 10**6
    points.x[0] = 9
    assert jitted() == points.spread()


def test_a_converted_array_is_still_the_objects_own():
    holder = types.new_class("Holder")()

    def update(x):
        seen = np.asarray(holder.values)
        before = x + seen
        seen[0] = 7
        holder.values[1] = 8
        return before, x + seen, np.asarray(holder.values)

    holder.values = np.zeros(100)
    before, after, values = tw.jit(update, strict=True)(np.ones(100))
    assert (before.sum(), after.sum()) == (100, 115)
    assert values is holder.values


SMALL_CONSTANTS = """
    steps = np.arange(5) * 2; x * (2 if steps.sum() > 3 and steps[1] else 3) + float(np.ones(40).sum())
    x[:, : int(np.linspace(0, 4, 100).mean())].reshape(np.array([2, 2])).transpose(np.argsort(np.array([2, 1])))
    x @ np.linalg.inv(np.eye(3) * 2)[0] + np.unique(np.arange(50) % 3).size
    table = np.zeros(900); [table.__setitem__(i, table[i - 1] + i) for i in range(900)]; x + table[-3:]
    table = np.ones(3); first = x * table; table[0] = 5; second = x * table; table[1:] = 7; first, second, x * table
    sum(x * weight for weight in np.arange(20.0)), str(np.arange(3)), np.arange(30).tolist()
"""


@pytest.mark.parametrize("source", lines(SMALL_CONSTANTS))
def test_small_constants_reach_python_and_numpy_without_a_break(source):
    function, x = program(source), sample((2, 3))
    agree(function, x)
    assert not tw.jit(function).explain(x).breaks
    assert_same(tw.jit(function).compile(x)(x), function(x))


def test_an_index_that_was_created_is_checked_at_its_own_line():
    def caught(x):
        try:
            return x[np.arange(40) + 1]
        except IndexError:
            return x[np.arange(40) % 2 == 0]

    agree(caught, sample(40), min_work=0)


def test_a_constant_warns_as_it_does_in_numpy():
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        tw.jit(lambda x: x + 1 / np.zeros(3), strict=True)(np.ones(3))


def test_an_executable_returns_a_new_constant_each_time():
    executable = tw.jit(lambda x: (x + 1, np.zeros(40))).compile(np.ones(2))
    executable(np.ones(2))[1][:] = 1
    assert not executable(np.ones(2))[1].any()


def test_compiled_routines_that_take_only_real_arrays_get_them():
    def digest(x):
        return hashlib.sha1(np.arange(100)).hexdigest(), x + 1

    def draw(x):
        noise, order = np.empty(len(x)), np.arange(len(x))
        rng = np.random.default_rng(0)
        rng.random(out=noise)
        rng.shuffle(order)
        return x + noise + order

    def view(x):
        return memoryview(np.ascontiguousarray(x * 2)).nbytes

    agree(digest, sample(100))
    agree(draw, sample(100))
    agree(view, sample(100), min_work=0)


def test_compiled_code_that_looks_up_numpys_functions_gets_the_real_ones():
    rng = np.random.default_rng(0)
    assert tw.jit(lambda: type(rng.normal(size=100_000)), strict=True)() is np.ndarray


def test_scipys_own_compiled_code_works_with_scipy_in_scope():
    def nearest(x):
        return scipy.spatial.KDTree(x * 2).query(x + 1)[0], scipy.spatial.ConvexHull(x * 3).volume

    agree(nearest, np.random.default_rng(0).random((50, 2)), min_work=0, modules=["scipy"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: scipy.interpolate.CubicSpline(np.arange(len(x)), x * 2)(np.linspace(0, 9, 50)),
        lambda x: scipy.fft.dct(x * 2),
        lambda x: scipy.spatial.transform.Rotation.from_rotvec(x * 2).apply(x + 1),
        lambda x: scipy.cluster.hierarchy.linkage(x * 2),
    ],
    ids=["attribute", "argument", "back end", "inner function"],
)
def test_a_library_that_reaches_its_routines_indirectly_gets_real_arrays(function):
    agree(function, np.random.default_rng(0).random((20, 3)), min_work=10**9, modules=["scipy"])


def test_a_routine_that_refuses_a_lazy_array_is_explained():
    with pytest.raises(TypeError) as raised:
        tw.jit(lambda x: hashlib.sha1(x * 2), min_work=0)(np.ones(3))
    assert "x.__array__()" in raised.value.__notes__[0]


def test_an_array_can_be_given_a_subclass_and_attributes():
    class Tagged(np.ndarray):
        pass

    def tag(x):
        tagged = np.asarray(x * 2).view(Tagged)
        vars(tagged).update(total=x.sum())
        tagged.unit = "m"
        return tagged + 1, tagged.unit

    agree(tag, sample(5), min_work=0)


def test_a_stand_in_passes_for_its_function():
    def probe(given):
        kept = [np.add]
        checks = (
            given is np.add,
            given == kept[0],
            kept[0] in {given, len},
            isinstance(kept[0], np.ufunc),
            np.add.nin == 2,
        )
        return all(checks), repr(kept[0]), pickle.loads(pickle.dumps(kept[0])) is given, kept

    *facts, kept = tw.jit(probe, strict=True)(np.add)
    assert facts == [True, repr(np.add), True]
    assert type(kept[0](np.ones(99), 1)) is np.ndarray


LIBRARY = """
    import numpy as np
    from numpy import ones

    def make():
        return [type(made) is np.ndarray for made in (np.zeros(100), ones(100))]
"""


def test_another_package_sees_plain_numpy_unless_it_is_in_modules(package, monkeypatch):
    name = package(inner=LIBRARY)
    inner = importlib.import_module(f"{name}.inner")

    def call():
        return inner.make()

    assert tw.jit(call, strict=True)() == [True, True]
    for modules in (name, [name], [inner], (f"{name}.inner", "scipy")):
        assert tw.jit(call, strict=True, modules=modules)() == [False, False]
    with tw.options(modules=[name]):
        assert tw.jit(call, strict=True)() == [False, False]
    assert tw.jit(functools.partial(inner.make), strict=True)() == [False, False]
    monkeypatch.setenv("TILEWISE_MODULES", f"scipy, {name}")
    assert tw.jit(call, strict=True)() == [False, False]
    assert inner.ones is np.ones


def test_modules_must_name_packages():
    with pytest.raises(ValueError, match="no package is named 'scpy'"):
        tw.jit(abs, modules=["scpy.special"])
    with pytest.raises(TypeError, match="expected packages or their names, not int"):
        tw.jit(abs, modules=[3])


def test_a_nested_function_brings_its_package_for_as_long_as_it_runs(package):
    inner = importlib.import_module(f"{package(inner=LIBRARY)}.inner")
    nested = tw.jit(inner.make)
    assert tw.jit(lambda: (nested(), inner.make(), is_lazy(zeros(9))), strict=True)() == ([False] * 2, [True] * 2, True)
    assert inner.ones is np.ones


def test_a_module_that_forwards_to_numpy_is_followed(package):
    name = package(
        backend="import numpy\ndef __getattr__(name):\n    return getattr(numpy, name)",
        user="from . import backend as xp\ndef make():\n    return type(xp.zeros(100))",
    )
    assert tw.jit(importlib.import_module(f"{name}.user").make, strict=True)() is not np.ndarray


def test_a_module_that_is_imported_during_a_call_keeps_real_arrays_and_functions(package):
    name = package(late=textwrap.dedent(LIBRARY) + "TABLE = np.zeros(100)\nMADE = make()\nalias = np.zeros")
    late = tw.jit(lambda: importlib.import_module(f"{name}.late"), strict=True, modules=[name])()
    assert (type(late.TABLE), late.MADE) == (np.ndarray, [True, True])
    assert late.ones is np.ones
    assert late.alias is np.zeros


def test_nothing_stays_patched_after_an_exception():
    @tw.jit(strict=True)
    def fail(depth):
        assert is_lazy(zeros(100))
        raise KeyboardInterrupt if not depth else fail(depth - 1)

    for attempt in (fail, fail.explain, fail.compile):
        with pytest.raises(KeyboardInterrupt):
            attempt(2)
        assert is_unpatched()


def test_calls_that_overlap_in_two_threads_are_both_lazy_and_a_third_thread_is_not():
    entered, left, seen = threading.Barrier(3), threading.Event(), {}

    @tw.jit(strict=True)
    def body(name):
        entered.wait(60)
        entered.wait(60)
        if name == "last":
            left.wait(60)
        seen[name] = is_lazy(np.zeros(100)), is_lazy(zeros(100))

    threads = [threading.Thread(target=body, args=(name,)) for name in ("first", "last")]
    for thread in threads:
        thread.start()
    entered.wait(60)
    seen["outside"] = type(np.zeros) is not types.BuiltinFunctionType, is_lazy(zeros(100))
    entered.wait(60)
    threads[0].join()
    left.set()
    threads[1].join()
    assert seen == {"outside": (False, False), "first": (True, True), "last": (True, True)}
    assert is_unpatched()


def test_a_call_that_goes_straight_to_numpy_patches_nothing():
    jitted = tw.jit(lambda x: is_unpatched())
    assert [jitted(np.ones(3)) for _ in range(2)] == [False, True]


def test_a_loop_over_tiny_arrays_soon_gets_numpys_own():
    made = tw.jit(lambda: [is_lazy(np.array([1.0, step])) for step in range(1000)], min_work=0)()
    assert made[0]
    assert not any(made[500:])


def test_the_copy_of_a_held_array_leaves_the_budget_if_the_array_has_not_changed():
    holder = types.new_class("Holder")()

    def scaled(x, change):
        total = (x * holder.table + np.transpose(holder.table)).sum(axis=0)
        holder.table[0, 0] += change
        return total

    holder.table = sample((800, 800))
    jitted, x = tw.jit(scaled, memory="12MB", strict=True), sample(800)
    assert jitted.explain(x, 0).peak_bytes < 10**6
    assert holder.table.nbytes <= jitted.explain(x, 1).peak_bytes < 2 * holder.table.nbytes
    for change in (0, 1):
        expected = scaled(x, 0)
        assert_same(jitted(x, change), expected)
