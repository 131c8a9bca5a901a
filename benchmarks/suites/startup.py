"""What tilewise adds to an import, to a first call with a warm disk cache, and to each call of an `Executable`.

Each figure is the median over fresh processes, which have compiled bytecode, as an installed package does. A first
call counts all that follows the import, `tw.jit` included, less the time of a later call. An `Executable` is given
arrays so small that its whole time is counted as overhead.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import format_seconds
from benchmarks.suites import Row, Settings, attempt
from benchmarks.worker import WorkerError

_COLUMNS = "{:>10}{:>10}  {}"
HEADER = _COLUMNS.format("added", "target", "")
_PROCESSES = 5

_PREAMBLE = """
import sys, time, timeit
import numpy as np
start = time.perf_counter()
import tilewise as tw
seconds = time.perf_counter() - start
"""

_FIRST_CALL = """
{setup}
start = time.perf_counter()
function = tw.jit(body, strict=True, memory="1GB")
result = function(*arguments)
first = time.perf_counter()
function(*arguments)
seconds = (first - start) - (time.perf_counter() - first)
assert warming or "tilewise.pipeline" not in sys.modules, "the program was compiled again"
"""

_CALL = """
{setup}
executable = tw.jit(body, strict=True).compile(*arguments)
np.testing.assert_allclose(executable(*arguments), body(*arguments))
seconds = min(timeit.repeat(lambda: executable(*arguments), number=500, repeat=50)) / 500
"""

_KERNEL_SUM = """
body = lambda x, y, w: np.exp(-np.sum((x[:, None] - y) ** 2, axis=-1)) @ w
arguments = np.ones(({n}, 3)), np.ones(({n}, 3)), np.ones({n})
"""

_LAYERS = """
def body(x, weights):
    for w in weights:
        x = np.maximum((x - x.mean(axis=1, keepdims=True)) @ w, 0)
    return x
arguments = np.ones((64, 32)), [np.ones((32 + n, 33 + n)) for n in range(50)]
"""

_TWO_RESULTS = """
body = lambda a, b, scale: ((a @ b).sum() * scale, (a + b).max())
arguments = np.ones((4, 4)), np.ones((4, 4)), 0.5
"""

# The script, and the target in seconds.
CASES = {
    "import": ("", 0.1),
    "warm first call, kernel sum": (_FIRST_CALL.format(setup=_KERNEL_SUM.format(n=1000)), 0.25),
    "warm first call, 50 layers": (_FIRST_CALL.format(setup=_LAYERS), 0.25),
    "Executable, one map": (_CALL.format(setup="body, arguments = lambda x: x * 2 + 1, [np.ones(8)]"), 15e-6),
    "Executable, kernel sum": (_CALL.format(setup=_KERNEL_SUM.format(n=4)), 15e-6),
    "Executable, two results": (_CALL.format(setup=_TWO_RESULTS), 15e-6),
}


def rows(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="tilewise-bench-") as directory:
        yield from (attempt(case, _measure, settings, Path(directory)) for case in settings.select(CASES))


def closing(rows: list[Row]) -> str:
    shares = {row.case: row.figures["seconds"] / row.figures["target_seconds"] for row in rows}
    worst = max(shares, key=shares.get)
    return f"At worst {shares[worst]:.2f} times the target ({worst})."


def _measure(case: str, settings: Settings, directory: Path) -> Row:
    script, target_seconds = CASES[case]
    _run(script, settings, directory, warming=True)
    count = max(1, round(_PROCESSES * min(settings.scale, 1)))
    seconds = statistics.median(_run(script, settings, directory, warming=False) for _ in range(count))
    mark = "SLOW" if seconds > target_seconds else ""
    cells = _COLUMNS.format(format_seconds(seconds), format_seconds(target_seconds), mark)
    return Row(case, cells, {"seconds": seconds, "target_seconds": target_seconds})


def _run(script: str, settings: Settings, directory: Path, warming: bool) -> float:
    unset = ("PYTHONDONTWRITEBYTECODE", "TILEWISE_CACHE_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment["TILEWISE_CACHE_DIR"] = str(directory)
    command = [sys.executable, "-c", f"{warming=}\n{_PREAMBLE}{script}\nprint(seconds)"]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=settings.timeout_seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise WorkerError(f"timed out after {settings.timeout_seconds:g} s") from None
    if done.returncode:
        raise WorkerError((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])
    return float(done.stdout)
