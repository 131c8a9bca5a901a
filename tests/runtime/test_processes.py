"""Imports, forks, other processes, and the end of this one."""

import os

import pytest

import tilewise as tw

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_importing_tilewise_loads_no_stage_of_the_compiler(python):
    loaded = python("print(*sys.modules)").split()
    stages = [f"tilewise.{name}" for name in ("ir", "graph", "trace", "schedule", "loops", "llvm", "pipeline")]
    assert {*stages, "llvmlite", "opt_einsum", "tqdm", "platformdirs"}.isdisjoint(loaded)


def test_every_public_name_is_listed_and_can_be_reached():
    assert {*tw._LAZY} <= {*tw.__all__} <= {*dir(tw)}
    assert all(getattr(tw, name) is not None for name in tw.__all__)
    assert (type(tw.jit), type(tw.options)) == (type(lambda: None),) * 2
    with pytest.raises(AttributeError, match="'jitt'"):
        _ = tw.jitt


@needs_fork
def test_a_child_works_whatever_another_thread_was_doing_at_the_fork(python):
    script = """
        import faulthandler
        import numpy.random  # A fork can catch any import half done, and this one is not tilewise's.

        def body(x):
            return np.abs(x[:, None] - x).sum(axis=2) @ x

        def works(rows):
            x = np.random.default_rng(rows).integers(0, 9, (rows, 16)).astype(float)
            return np.array_equal(tw.jit(body, strict=True, threads=2)(x), body(x))

        def import_compile_and_run():
            for rows in (200, 201, 202, 203):
                assert works(rows)
            endless = tw.jit(lambda x: np.sin(x[:, None] - x).sum())
            endless.compile(x := np.zeros(5_000_000))
            compiled.set()
            endless(x)

        def fork():
            if (child := os.fork()) == 0:
                faulthandler.dump_traceback_later(30, exit=True)
                os._exit(0 if works(200) and works(300) else 1)
            return child

        compiled, children = threading.Event(), []
        threading.Thread(target=import_compile_and_run, daemon=True).start()
        for delay in (0.005, 0.05, 0.05, 0.02):
            time.sleep(delay)
            children.append(fork())
        compiled.wait()
        time.sleep(0.05)
        assert works(200)
        children.append(fork())
        print({os.waitpid(child, 0)[1] for child in children})
    """
    assert python(script) == "{0}"


def test_functions_of_a_script_run_in_spawned_processes_and_under_joblib(python):
    script = """
        import multiprocessing, pickle
        import joblib

        @tw.jit(strict=True)
        def squares(x, times=1):
            return (x * x).sum() if times == 1 else squares(x, times=times - 1) + 1

        if __name__ == "__main__":
            x = np.arange(4.0)
            assert pickle.loads(pickle.dumps(squares)) is squares
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(squares, (x,)))
            jobs = [joblib.delayed(squares)(x, 3), joblib.delayed(tw.jit(lambda x: x.max(), strict=True))(x)]
            print(*joblib.Parallel(n_jobs=2)(jobs))
    """
    assert python(script).split() == ["14.0", "16.0", "3.0"]


@pytest.mark.parametrize("moment", ["importing", "compiling", "running", "calling again and again"])
def test_the_process_ends_cleanly_while_a_daemon_thread_is(python, moment):
    script = """
        moment, reached = sys.argv[1], threading.Event()

        def wide(x):
            return [np.sin(x * n).sum(axis=n % 2) + np.exp(x).max() ** n for n in range(12)]

        def work():
            if moment == "importing":
                reached.set()
            if moment == "compiling":
                from tilewise.llvm import machine
                optimised = machine._optimised
                machine._optimised = lambda *arguments: (optimised(*arguments), reached.set())[0]
                tw.jit(wide, strict=True)(np.ones((99, 99)))
            x = np.zeros(5_000_000 if moment == "running" else 300)
            function = tw.jit(lambda x: np.sin(x[:, None] - x).sum(), threads=3).compile(x)
            reached.set()
            while True:
                function(x)

        threading.Thread(target=work, daemon=True).start()
        reached.wait()
        time.sleep(0.02)
    """
    assert python(script, moment) == ""


def test_a_function_can_be_compiled_and_called_while_python_exits(python):
    script = """
        import atexit

        x = np.ones(4000)
        function = tw.jit(lambda x: np.cos(x[:, None] - x).sum(), threads=2)

        class Last:
            def __del__(self, function=function, x=x, write=os.write):
                write(1, b"%d" % function(x))

        last = Last()
        atexit.register(lambda: print(int(function(x)), flush=True))
    """
    assert python(script).split() == ["16000000"] * 2
