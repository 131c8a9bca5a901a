"""Run functions in a fresh process with empty caches, in the environment that every system is to see.

An exception, a crash, a timeout or a lack of memory there is a `WorkerError` here. Between requests the process
sleeps, and after it has died the next request starts another.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

# These override OpenBLAS's choice of kernel, which would slow NumPy down.
_UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# But code that is held to an older processor's vectors is measured beside the kernel for that processor.
_KERNEL_VARIABLES = {"haswell": {"OPENBLAS_CORETYPE": "Haswell"}}
_CACHE_DIRECTORY_VARIABLES = ("XDG_CACHE_HOME", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TILEWISE_CACHE_DIR")
_SET_VARIABLES = {
    "TILEWISE_CACHE_SIZE": "0",
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
    # NumPy asks for huge pages by default. Without them PyTorch spends much of a short call on page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
}


class WorkerError(Exception):
    """Says in one line why a request failed."""


class Worker:
    def __init__(self, timeout_seconds: float, variables: Mapping[str, str] | None = None) -> None:
        """The timeout is for each request. `variables` override the process's environment."""
        self._timeout_seconds = timeout_seconds
        self._variables = dict(variables or {})
        self._resources = contextlib.ExitStack()
        self._process: subprocess.Popen | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def run(self, function: Callable, *arguments: object) -> Any:
        """Call a module's function there. The arguments and the result are pickled."""
        process = self._process or self._start()
        overran = threading.Event()
        timer = threading.Timer(self._timeout_seconds, lambda: (overran.set(), process.kill()))
        timer.start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            failure = f"timed out after {self._timeout_seconds:g} s" if overran.is_set() else self._cause(status)
            self._stop()
        finally:
            timer.cancel()
        if failure is not None:
            raise WorkerError(failure)
        return result

    def _start(self) -> subprocess.Popen:
        keep = self._resources.enter_context
        directory = keep(tempfile.TemporaryDirectory(prefix="tilewise-bench-", ignore_cleanup_errors=True))
        environment = {name: value for name, value in os.environ.items() if name not in _UNSET_VARIABLES}
        environment |= _KERNEL_VARIABLES.get(os.environ.get("TILEWISE_CPU", ""), {})
        environment |= _SET_VARIABLES | dict.fromkeys(_CACHE_DIRECTORY_VARIABLES, directory) | self._variables
        self._log = Path(directory) / "log"
        self._process = keep(
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker"],
                cwd=Path(__file__).parent.parent,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=keep(self._log.open("wb")),
            )
        )
        self._resources.callback(self._process.kill)
        return self._process

    def _stop(self) -> None:
        self._process = None
        # Closing the pipe flushes it, and its reader is gone.
        with contextlib.suppress(OSError):
            self._resources.close()

    def _cause(self, status: int) -> str:
        if status < 0:
            return signal.strsignal(-status) + (", probably out of memory" if -status == signal.SIGKILL else "")
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit status {status}"


def run_fresh(timeout_seconds: float, function: Callable, *arguments: object) -> Any:
    """One call in a process of its own."""
    with Worker(timeout_seconds) as worker:
        return worker.run(function, *arguments)


@contextlib.contextmanager
def shared_toolchain() -> Iterator[dict[str, str]]:
    """Variables with which workers share what PyTorch and KeOps learn of the C++ compiler, and the headers they build.

    That takes several times as long as compiling a program, and a user waits for it once.
    """
    with tempfile.TemporaryDirectory(prefix="tilewise-bench-", ignore_cleanup_errors=True) as directory:
        yield dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "KEOPS_CACHE_FOLDER"), directory) | {
            "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "0",
            "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
            "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
        }


def _serve() -> None:
    # If memory runs out, Linux is to kill this process and not another of the user's.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # Whatever a library prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):
        pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _answer(function: Callable, arguments: tuple) -> tuple[str | None, object]:
    try:
        return None, function(*arguments)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {summary}", None


if __name__ == "__main__":
    _serve()
