"""Threads, interruption and the arena."""

import _thread
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewise as tw
from support import integers
from tilewise.runtime.code import CodeCache


def distances(x, y):
    return np.abs(x[:, None] - y).sum(axis=2).min(axis=1)


def test_calls_from_many_threads_do_not_disturb_each_other():
    function = tw.jit(distances, strict=True, threads=3)
    pairs = [(integers(300 + n % 3, 16, seed=n), integers(200, 16, seed=n)) for n in range(32)]
    with ThreadPoolExecutor(8) as pool:
        for pair, got in zip(pairs, pool.map(lambda pair: function(*pair), pairs), strict=True):
            np.testing.assert_array_equal(got, distances(*pair))


def test_ctrl_c_ends_a_call_of_hours_and_leaves_the_function_usable():
    function = tw.jit(lambda x: np.sin(x[:, None] - x).sum(), strict=True)
    endless = np.zeros(5_000_000)
    function.compile(endless)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        function(endless)
    assert function(np.zeros(1000)) == 0


def test_workers_are_reused():
    function, x = tw.jit(distances, strict=True, threads=2), integers(400, 16)
    function(x, x)
    count = threading.active_count()
    for _ in range(10):
        function(x, x)
    assert threading.active_count() <= count


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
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
