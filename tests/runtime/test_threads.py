"""Calls from many threads, and the pool that serves them."""

import _thread
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import tilewise as tw
from support import integers, plan_of
from tilewise import host, pipeline
from tilewise.runtime import arena, pool

options = sys.modules["tilewise.options"]  # The package's name for it is taken by the function.


def distances(x, y):
    return np.abs(x[:, None] - y).sum(axis=2).min(axis=1)


@pytest.fixture
def defaults(monkeypatch):
    """Let a test choose what the host had at first use."""

    def choose(**values):
        for name, value in values.items():
            monkeypatch.delenv(f"TILEWISE_{name.upper()}", raising=False)
            monkeypatch.setitem(options._DEFAULTS, name, lambda value=value: value)
        options._settle.cache_clear()

    yield choose
    options._settle.cache_clear()


@pytest.fixture
def threads_used(monkeypatch):
    """Call `distances` with some options, and return how many threads were put to work."""
    x, numbers, share = integers(600, 16), set(), pool._Share
    monkeypatch.setattr(pool, "_Share", lambda call, number, worker: numbers.add(number) or share(call, number, worker))

    def count(**given):
        numbers.clear()
        np.testing.assert_array_equal(tw.jit(distances, strict=True, **given)(x, x[::-1] + 1), wanted)
        return len(numbers | {0})

    wanted = distances(x, x[::-1] + 1)
    return count


def test_a_helper_does_a_whole_call_with_its_serial_phases_if_the_first_thread_is_late(monkeypatch):
    x, run, finished, in_time = integers(600, 16), pool.run, threading.Event(), []
    assert 1 in [phase.threads for phase in plan_of(distances, x, x + 1, threads=2).phases]

    def with_a_late_first_thread(work, stop, threads, ceiling, tick):
        def held_back(thread):
            if thread == 0:
                in_time.append(finished.wait(30))
            work(thread)
            finished.set()

        run(held_back, stop, threads, threads, tick)

    monkeypatch.setattr(pool, "run", with_a_late_first_thread)
    np.testing.assert_array_equal(tw.jit(distances, strict=True, threads=2)(x, x + 1), distances(x, x + 1))
    assert in_time == [True]


def test_sixteen_threads_make_their_first_calls_at_once_and_compile_each_program_once(python):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from tilewise import programs

        plans, make_plan, barrier = [], programs.make_plan, threading.Barrier(16)
        programs.make_plan = lambda *arguments: plans.append(1) or make_plan(*arguments)
        bodies = [lambda x: x @ x.T, lambda x: np.abs(x[:, None] - x).max(1), lambda x: (x * x).sum(0), lambda x: -x.T]

        def first_calls(n):
            body, x = bodies[n % 4], np.random.default_rng(n).integers(0, 9, (150, 40)).astype(float)
            barrier.wait()
            function = tw.jit(body, strict=True)
            return all(np.array_equal(function(x), body(x)) for _ in range(5))

        with ThreadPoolExecutor(16) as threads:
            print(all(threads.map(first_calls, range(16))), len(plans))
    """
    assert python(script) == "True 4"


def test_calls_of_one_function_from_many_threads_do_not_disturb_each_other():
    function = tw.jit(distances, strict=True, threads=3)
    pairs = [(integers(300 + n % 3, 16, seed=n), integers(200, 16, seed=n)) for n in range(48)]
    with ThreadPoolExecutor(16) as threads:
        for pair, got in zip(pairs, threads.map(lambda pair: function(*pair), pairs), strict=True):
            np.testing.assert_array_equal(got, distances(*pair))


def test_python_goes_on_while_another_thread_is_in_native_code(python):
    script = """
        x = np.zeros(5_000_000)
        endless = tw.jit(lambda x: np.sin(x[:, None] - x).sum(), threads=1).compile(x)
        thread = threading.Thread(target=endless, args=(x,), daemon=True)
        thread.start()
        while time.process_time() - time.thread_time() < 0.2:
            time.sleep(0.01)
        print(thread.is_alive())
    """
    assert python(script) == "True"


def test_workers_are_reused():
    function, x = tw.jit(distances, strict=True, threads=2), integers(400, 16)
    function(x, x)
    count = threading.active_count()
    for _ in range(10):
        function(x, x)
    assert threading.active_count() <= count


def worker_seconds():
    workers = (thread for thread in threading.enumerate() if thread.name == "tilewise")
    return {thread: time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in workers}


needs_thread_clocks = pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs threads' CPU clocks")


@needs_thread_clocks
def test_idle_workers_use_no_cpu(threads_used):
    assert threads_used(threads=3) == 3
    before = sum(worker_seconds().values())
    time.sleep(0.3)
    assert sum(worker_seconds().values()) - before < 0.005


@needs_thread_clocks
def test_a_worker_with_no_task_in_a_long_phase_sleeps():
    x = np.zeros(5_000_000)
    image = pipeline.make_image(plan_of(lambda x: np.sin(x[:, None] - x).sum(), x, threads=1))
    assert all(phase.tasks == 1 and not phase.thread_bytes for phase in image.phases)
    program = pipeline.load(image._replace(phases=tuple(phase._replace(threads=2) for phase in image.phases)))
    before, used = worker_seconds(), []

    def watch():
        while max(used, default=0) < 0.8:
            time.sleep(0.05)
            used[:] = sorted(now - before.get(thread, 0) for thread, now in worker_seconds().items())
        _thread.interrupt_main()

    threading.Thread(target=watch).start()
    with pytest.raises(KeyboardInterrupt):
        program([x])
    assert used[-2] < used[-1] / 2


def test_threadpoolctl_limits_the_pool_until_its_block_ends(threads_used):
    assert threads_used(threads=4) == 4
    with threadpoolctl.threadpool_limits(2):
        assert threads_used(threads=4) == 2
        with threadpoolctl.threadpool_limits(1, user_api="tilewise"):
            assert threads_used(threads=4) == 1
        assert threads_used(threads=4) == 2
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        assert threads_used(threads=4) == 4


def test_threadpoolctl_finds_the_pool_although_it_was_used_before_the_import():
    script = "import numpy, threadpoolctl as t; t.threadpool_info(); import tilewise; print(t.threadpool_info())"
    assert "'user_api': 'tilewise'" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_the_default_pool_follows_the_host_as_it_changes(threads_used, defaults, monkeypatch):
    defaults(threads=4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(host, "_affinity_cpus", lambda: 4)
    monkeypatch.setattr(host, "_recent_cgroup_cpus", lambda period: [])
    assert threads_used() == 4
    monkeypatch.setattr(host, "_recent_cgroup_cpus", lambda period: [3])
    assert threads_used() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert threads_used() == 2
    monkeypatch.setattr(host, "_affinity_cpus", lambda: 1)
    assert (threads_used(), threads_used(threads=4)) == (1, 4)


@pytest.mark.skipif(len(host.affinity() or ()) < 2, reason="needs affinity to two CPUs")
def test_workers_run_where_their_caller_may():
    def affinity_of_a_worker():
        seen = []
        pool.run(lambda thread: seen.append(os.sched_getaffinity(0)), lambda: None, 1, 1, tick=lambda: None)
        return seen[0]

    allowed = affinity_of_a_worker()
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert affinity_of_a_worker() == {min(allowed)}
    finally:
        os.sched_setaffinity(0, allowed)
    assert affinity_of_a_worker() == allowed


def test_concurrent_calls_share_the_cpus_and_a_call_takes_up_those_that_come_free():
    first_started, second_started, first_may_end, helped = (threading.Event() for _ in range(4))

    def first(thread):
        first_started.set()
        first_may_end.wait()

    def second(thread):
        (helped if thread else second_started).set()
        assert helped.wait(60)

    with ThreadPoolExecutor(2) as threads:
        threads.submit(pool.run, first, lambda: None, 2, 2, None)
        first_started.wait()
        later = threads.submit(pool.run, second, lambda: None, 2, 2, None)
        second_started.wait()
        helped_early = helped.wait(0.1)
        first_may_end.set()
        later.result()
    assert not helped_early


def test_a_call_runs_alone_if_no_thread_can_be_started(threads_used, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pool, "_idle", [])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert threads_used(threads=4) == 1


def stores_a_matrix(x):
    t = np.maximum(x @ x.T, 0)
    return np.maximum(t @ t, 1).sum(axis=0)


def test_concurrent_calls_share_the_default_budget(defaults, monkeypatch):
    defaults(memory=2**24)
    function, x = tw.jit(stores_a_matrix, strict=True), integers(800, 200)
    assert function.explain(x).peak_bytes > 2**22
    live, totals, take = weakref.WeakKeyDictionary(), [], arena.take

    def counting(nbytes):
        live[taken := take(nbytes)] = nbytes
        totals.append(sum(size for each, size in list(live.items()) if not each._memory.closed))
        return taken

    monkeypatch.setattr(arena, "take", counting)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(function, [x] * 8))
    np.testing.assert_array_equal(results, [stores_a_matrix(x)] * 8)
    assert len(totals) == 8
    assert max(totals) <= 2**24


def test_a_call_from_within_a_call_does_not_wait_for_it():
    outer, nested = arena.Claim(100, 100), []
    nested.append(arena.Claim(100, 100))
    pool.run(lambda thread: nested.append(arena.Claim(100, 100)), lambda: None, 1, 1, tick=lambda: None)
    assert {outer, *nested} == set(arena._claims)
