"""Ctrl-C ends any call soon, and leaves nothing behind."""

import _thread
import contextlib
import itertools
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import tilewise as tw
from support import integers
from tilewise.llvm import machine
from tilewise.runtime import arena, pool
from tilewise.trace import cache


def ones(*shape, dtype="float64"):
    return np.broadcast_to(np.ones((), dtype), shape)


def softmax_of_all_pairs(x):
    scores = x[:, None] * x
    return np.exp(scores - scores.max()).sum()


ENDLESS = {
    "a sum of all pairs": (lambda x: np.sin(x[:, None] - x).sum(), np.zeros(5_000_000)),
    "long rows": (lambda x: np.sin(x[:, None] - x).sum(axis=1), np.zeros(5_000_000)),
    "one long axis": (lambda x: (x * x).sum(), ones(10**13)),
    "short rows": (lambda x: (x % 7).max(axis=0), ones(10**11, 40, dtype="int64")),
    "a streamed softmax": (softmax_of_all_pairs, np.zeros(10**6)),
    "a large product": (lambda a: np.maximum(a @ (a + 1), 0).sum(), ones(30_000, 30_000)),
}


def cpu_seconds_to_stop(call):
    """From a Ctrl-C in mid-call to its exception. Unlike the time on the clock, this does not grow with load."""
    start, pressed = time.process_time(), []

    def press():
        while time.process_time() < start + 0.1:
            time.sleep(0.01)
        pressed.append(time.process_time())
        _thread.interrupt_main()

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        call()
    return time.process_time() - pressed[0], caught


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", ENDLESS)
def test_ctrl_c_ends_a_call_of_hours_within_200_ms_and_leaves_the_function_usable(case, threads):
    body, endless = ENDLESS[case]
    function = tw.jit(body, strict=True, threads=threads, memory="128MB")
    function.compile(endless)
    seconds, _ = cpu_seconds_to_stop(lambda: function(endless))
    assert seconds < 0.2 * threads
    small = endless[:300, :300] if endless.ndim == 2 else endless[:300]
    np.testing.assert_array_equal(function(small), body(small))


def test_scratch_is_freed_although_the_traceback_is_kept(monkeypatch):
    body, endless = ENDLESS["a large product"]
    function, taken, take = tw.jit(body, strict=True), [], arena.take
    monkeypatch.setattr(arena, "take", lambda n: taken.append(weakref.ref(each := take(n))) or each)
    function.compile(endless)
    _, caught = cpu_seconds_to_stop(lambda: function(endless))
    assert caught.tb is not None
    assert [reference() for reference in taken] == [None]
    assert not arena._claims


def test_an_interrupted_write_touches_only_its_own_part_and_nothing_afterwards():
    def update(u, x):
        u[::2] += np.cos(x[:, None] - x).sum(axis=1)

    u, x = np.full(4_000_000, 0.5), np.zeros(2_000_000)
    function = tw.jit(update, strict=True, threads=2)
    function.compile(u, x)
    cpu_seconds_to_stop(lambda: function(u, x))
    left = u.copy()
    time.sleep(0.1)
    np.testing.assert_array_equal(u, left)
    assert (u[1::2] == 0.5).all()
    assert not x.any()


def test_ctrl_c_does_not_wait_for_llvm(monkeypatch):
    optimised, may_go_on = machine._optimised, threading.Event()

    def slow(*arguments):
        if not may_go_on.is_set():
            _thread.interrupt_main()
            assert threading.current_thread() is not threading.main_thread()
            may_go_on.wait()
        return optimised(*arguments)

    def body(x):
        return np.tan(np.sin(x) * np.log(x) + np.tanh(x) ** x).sum(axis=0)

    monkeypatch.setattr(machine, "_optimised", slow)
    function, x = tw.jit(body, strict=True), np.full((50, 50), 0.5)
    try:
        with pytest.raises(KeyboardInterrupt):
            function(x)
    finally:
        may_go_on.set()
    np.testing.assert_allclose(function(x), body(x))


def test_an_interruption_at_any_point_of_the_runtime_leaves_it_whole():
    def body(x):
        return np.maximum(x @ x.T, 0) @ x

    x, directory = integers(700, 100), os.path.dirname(pool.__file__)  # noqa: PTH120
    cache.clear()
    function, wanted = tw.jit(body, threads=2).compile(x), body(x)

    def interrupt_at(countdown):
        # Python looks for signals when a function starts and when one in C returns.
        def profile(frame, event, argument):
            if event in ("call", "c_return") and frame.f_code.co_filename.startswith(directory) and not next(countdown):
                raise KeyboardInterrupt

        return profile

    for point in itertools.count():
        countdown = itertools.count(point, -1)
        sys.setprofile(interrupt_at(countdown))
        with contextlib.suppress(KeyboardInterrupt):
            function(x)
        sys.setprofile(None)
        assert all(call.work is None for call in pool._calls)
        np.testing.assert_array_equal(function(x), wanted)
        if next(countdown) >= 0:
            break
    assert point > 20


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_a_first_call_can_be_interrupted_again_and_again_as_it_imports_and_compiles(python):
    script = """
        import itertools, signal

        signal.signal(signal.SIGPROF, signal.default_int_handler)
        sys.unraisablehook = lambda ignored: None  # Python drops an interruption that falls in a finaliser.
        x = np.arange(900.0).reshape(30, 30)
        for tries in itertools.count(1):
            try:
                signal.setitimer(signal.ITIMER_PROF, 0.004 * 1.3**tries)
                result = tw.jit(lambda x: np.einsum("ij,jk,kl->il", x, x, x).max(0), strict=True)(x)
                signal.setitimer(signal.ITIMER_PROF, 0)
                break
            except KeyboardInterrupt:
                pass
            except RuntimeError as error:  # Python 3.11 wraps one that falls in the making of a class.
                assert isinstance(error.__cause__, KeyboardInterrupt)
        print(tries > 3, np.array_equal(result, (x @ x @ x).max(0)))
    """
    assert python(script) == "True True"
