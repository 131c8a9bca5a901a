"""What a call and the caches take, and what happens when there is no more."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime import arena
from tilewise.runtime.code import CodeCache
from tilewise.target import HUGE_PAGE_BYTES
from tilewise.trace import cache, recompiles

linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")

STATUS = """
        import re

        def status_bytes(field):
            return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@linux
def test_resident_scratch_stays_within_the_plan_in_a_fresh_process():
    script = """
import numpy as np, tilewise as tw
from tilewise.resident import PeakMeter
x = np.random.default_rng(0).random((4000, 64))
f = tw.jit(lambda x: np.tanh(x @ (x + 1).T) @ np.exp(x), memory="6MB", strict=True)
f.compile(x)
planned = f.explain(x).peak_bytes
meter = PeakMeter()
print(meter.scratch_bytes(f(x).nbytes), planned)
"""
    measured, planned = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert measured <= planned + 10**6
    assert planned <= 6 * 10**6


def test_the_code_cache_loads_only_what_it_lacks_and_forgets_the_oldest():
    cache, loaded = CodeCache(capacity=2), []

    def loader(keys):
        loaded.append(keys)
        return [key.upper() for key in keys]

    assert cache.get("aba", loader) == {"a": "A", "b": "B"}
    cache.get("bc", loader)
    cache.get("ca", loader)
    assert loaded == [["a", "b"], ["c"], ["a"]]


@linux
def test_new_shapes_add_little_resident_memory_and_repeated_calls_add_none(python):
    script = """
        import warnings

        warnings.simplefilter("ignore", tw.RecompileWarning)
        function, x = tw.jit(lambda x: np.exp(x * 2).sum(axis=0), strict=True, threads=2), np.ones((500, 70))

        def rise_bytes(lengths):
            before = status_bytes("VmRSS")
            for length in lengths:
                function(x[:length])
            return status_bytes("VmRSS") - before

        rise_bytes(range(1, 301))
        print(rise_bytes(range(301, 401)) // 100, rise_bytes([400] * 3000))
    """
    for_a_shape, for_all_calls = map(int, python(STATUS + script).split())
    assert for_a_shape < 100_000
    assert for_all_calls < 100_000


@linux
def test_under_any_address_space_limit_a_call_works_or_raises_memory_error(python):
    script = """
        import resource

        x = np.arange(2.0**20).reshape(1024, 1024) % 3
        function = tw.jit(lambda x: np.maximum(x @ x.T, 9).sum(axis=0), threads=2)
        wanted = function.__wrapped__(x)

        def outcome(room_bytes):
            if (child := os.fork()) == 0:
                limit_bytes = status_bytes("VmSize") + room_bytes
                resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
                try:
                    os._exit(0 if np.array_equal(function(x), wanted) else 1)
                except MemoryError:
                    os._exit(77)
            return {0: "works", 77: "MemoryError"}.get(code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), code)

        print(*(outcome(megabytes * 2**20) for megabytes in (8, 100, 170, 200, 500)))
        import tilewise.pipeline
        print(*(outcome(megabytes * 2**20) for megabytes in (2, 16, 36, 48, 64, 128, 200)))
    """
    for line in python(STATUS + script).splitlines():
        assert set(line.split()) == {"MemoryError", "works"}


@linux
def test_the_default_budget_follows_an_address_space_limit(python):
    script = """
        import resource
        from tilewise.options import resolve

        limit_bytes = status_bytes("VmSize") + 600 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
        print(resolve({}).memory)
    """
    assert int(python(STATUS + script)) == 256 * 2**20


def test_a_result_or_an_arena_that_cannot_be_had_is_a_memory_error():
    function = tw.jit(lambda x: x[:, None] + x, strict=True)
    with pytest.raises(MemoryError):
        function(np.broadcast_to(1.0, 2**27))
    with pytest.raises(MemoryError, match="scratch"):
        arena.take(2**60)
    assert function(np.ones(2)).sum() == 8


def test_the_kept_arena_is_replaced_only_for_a_call_that_fills_another_huge_page():
    arena._kept.clear()
    (small := arena.take(1000)).give_back()
    assert (small.huge_bytes, arena.take(HUGE_PAGE_BYTES - 1)) == (0, small)
    small.give_back()
    (larger := arena.take(HUGE_PAGE_BYTES + 1000)).give_back()
    assert (larger.huge_bytes, arena.take(1000)) == (HUGE_PAGE_BYTES, larger)


def window(x, start):
    return x[start : start + 2] + 1


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        (lambda n: (np.ones((2, n)), 0), lambda n: {}, r"shapes vary: float64\[2, 4\], then float64\[2, 5\]"),
        (lambda n: (np.ones(2 * n)[::n], 0), lambda n: {}, r"strides vary: \(32,\), then \(40,\)"),
        (lambda n: (np.ones(20), n), lambda n: {}, r"operations vary: slice\(.*range\(4, 6\).*range\(5, 7\)"),
        (lambda n: (np.ones(2), 0), lambda n: {"threads": n}, "options vary: threads=4, then threads=5"),
    ],
)
def test_a_function_that_keeps_recompiling_gets_one_warning_that_says_what_varies(
    monkeypatch, arguments, options, complaint
):
    monkeypatch.setattr(recompiles, "MOST_PROGRAMS", 4)
    monkeypatch.setattr(recompiles, "_functions", {})
    cache.clear()
    with pytest.warns(tw.RecompileWarning, match=f"`window`.*{complaint}") as caught:  # noqa: PT031
        for n in range(1, 12):
            tw.jit(window, strict=True, **options(n))(*arguments(n))
    assert [(warning.filename, warning.lineno) for warning in caught] == [
        (__file__, window.__code__.co_firstlineno + 1)
    ]


def test_a_changing_scalar_or_a_program_at_each_of_many_lines_is_no_cause_for_a_warning(monkeypatch):
    def stages(x, step):
        x = x * step * float((x + 1).sum())
        x = x * float((x * x).max())
        x = x * float((x - 1).min())
        x = x / float((-x).max())
        x = x / float(abs(x).max())
        return x * float((x / 2).sum())

    monkeypatch.setattr(recompiles, "MOST_PROGRAMS", 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(1, 9):
            x = np.full(3, 2.0)
            np.testing.assert_array_equal(tw.jit(stages, min_work=0)(x, step / 8), stages(x, step / 8))
